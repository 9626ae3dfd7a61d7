"""The protocol of one secure sum, without a model. The tests play a server that may lie."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from fedwin.federation.bank import ROW, Bank, SummedRows, episode_summaries, moments, others_bank
from fedwin.federation.episodes import moment_spread
from fedwin.federation.secure import cohort
from fedwin.federation.secure.cohort import context_of, threshold_of
from fedwin.federation.secure.layout import Layout, Numbers, OutOfRange
from fedwin.federation.secure.masks import Participant, unmask
from fedwin.federation.secure.messages import Breach, Rules, TooFew
from fedwin.runtime.grpc import keys as certificates
from fedwin.runtime.grpc.vouching import site_certificate, stand_in_keys

RULES = Rules(attempt="0" * 64, threshold=3, equal_shares=False, max_share=None)
CONTEXT = context_of("run", 1, "plan", RULES)
(AUTHORITY, ISSUED), KEYS = stand_in_keys(MANY := "abcdefghijklmnop")
CA = AUTHORITY.encode()


def joined(names, context=CONTEXT, keys=KEYS, **facts):
    facts = {"images": 10, "summary": True, "least": 3} | facts
    return {name: Participant.join(context, RULES, keys[name], name=name, **facts) for name in names}


def offers(sites):
    return [site.offer for site in sites.values()]


def masked(sites, starts=None):
    """Site number n masks the short numbers n and -n, and the long ones 1 and 10**n."""
    sealed = {name: site.share(offers(sites), ISSUED, CA) for name, site in sites.items()}
    sent = {}
    for number, (name, site) in enumerate(sites.items(), 1):
        site.receive({sender: shares[name] for sender, shares in sealed.items() if sender != name})
        sent[name] = Numbers.of(np.array([number, -number], np.int32), [1, 10**number])
        site.mask(sent[name], (starts or {}).get(name, "start"))
    return sent


def total_of(sites, sent, names):
    signatures = {name: sites[name].confirm([*names], KEYS[name]) for name in names}
    seeds, keys = zip(*(sites[name].reveal(signatures, CA) for name in names), strict=True)
    assert all(not one.keys() & other.keys() for one, other in zip(seeds, keys, strict=True))
    total = Numbers.of(np.zeros(2, np.int32), [0, 0])
    for name in names:
        total.add(sent[name])
    unmask(total, sites[names[0]].cohort, "start", seeds, keys)
    return total.short.tolist(), total.long_values()


def test_the_threshold_is_two_thirds_and_three_where_there_are_three():
    assert [threshold_of(sites) for sites in (2, 3, 4, 5, 6, 7, 9, 20)] == [2, 3, 3, 4, 4, 5, 6, 14]


@pytest.mark.parametrize(("names", "short", "long"), [("abcd", 10, 11110), ("acd", 8, 11010)])
def test_the_masks_cancel_exactly_whoever_drops_out(names, short, long):
    sites = joined("abcd")
    assert total_of(sites, masked(sites), names) == ([short, -short], [len(names), long])
    assert all(site.seed == site.mask_secret == site.seal_secret == b"" for site in sites.values())


def test_a_large_sum_has_few_masks_and_they_cancel_after_dropouts():
    sites = joined(MANY)
    sent = masked(sites)
    lost = sorted(sites["a"].cohort.neighbours("a"))
    assert len(lost) == 8
    left = [name for name in MANY if name not in lost[:3]]
    assert total_of(sites, sent, left)[0][0] == sum(MANY.index(name) + 1 for name in left)


def test_a_site_is_never_parted_from_its_neighbours():
    sites = joined(MANY)
    masked(sites)
    circle = sites["a"].cohort._circle
    with pytest.raises(TooFew, match="lost too many of the neighbours"):
        sites[circle[8]].confirm(circle[4:], KEYS[circle[8]])

    sites = joined(MANY)  # nor by keeping a neighbour's shares from it, while the others count on their mask
    sealed = {name: site.share(offers(sites), ISSUED, CA).get("a") for name, site in sites.items()}
    kept = {"a", min(sites["a"].cohort.neighbours("a"))}
    sites["a"].receive({name: share for name, share in sealed.items() if name not in kept})
    with pytest.raises(Breach, match="shares of a neighbour are missing"):
        sites["a"].mask(Numbers.of(np.zeros(0, np.int32), [1]), "start")


def test_a_policys_floor_widens_the_neighbourhood():
    sites = joined(MANY[1:]) | joined("a", least=10)
    sites["b"].share(offers(sites), ISSUED, CA)
    assert sites["b"].cohort.neighbours("b") == set(MANY) - {"b"}


def test_long_numbers_keep_their_sign_and_every_bit():
    values = [0.0, -1.0, 2.0**-48, -(2.0**100), 2.0**100 - 2.0**48, -12345.625, 2.0**-16 - 2.0**-48]
    assert Numbers.of(np.zeros(0, np.int32), values).long_values() == values


def test_a_site_that_was_given_other_weights_stays_masked():
    sites = joined("abc")
    with pytest.raises(Breach, match="do not cancel"):
        total_of(sites, masked(sites, {"a": "other weights"}), "abc")


def test_the_server_cannot_stand_in_for_a_site():
    (_, foreign), keys = stand_in_keys("c")
    impostor = joined("c", keys=keys)
    for listed, issued, cause in [
        (impostor, ISSUED | foreign, "no certificate from this federation's CA"),
        (impostor, ISSUED, "signature of 'c'"),
        (joined("c", keys={"c": KEYS["d"]}), ISSUED | {"c": ISSUED["d"]}, "is not that site's"),
        (joined("c", context_of("run", 2, "plan", RULES)), ISSUED, "signature of 'c'"),
        (joined("c", context_of("other", 1, "plan", RULES)), ISSUED, "signature of 'c'"),
        (joined("ac"), ISSUED, "lacks this site's own"),
    ]:
        sites = joined("ab")
        with pytest.raises(Breach, match=cause):
            sites["a"].share(offers(sites | listed), issued, CA)


def test_a_count_cannot_be_changed_on_its_way():
    sites = joined("abc")
    listed = [*offers(sites)[:2], sites["c"].offer.model_copy(update={"images": 10**9})]
    with pytest.raises(Breach, match="signature of 'c'"):
        sites["a"].share(listed, ISSUED, CA)


def test_only_a_sites_current_certificate_counts(monkeypatch):
    authority, key = certificates.new_key(), KEYS["a"].public_key()
    ca, name = certificates.authority_certificate(authority), "Hôpital " * 12
    with pytest.raises(Breach, match="is not that site's"):
        cohort.certified_key("a", certificates.server_certificate(key, authority, "a", 1).decode(), ca)
    issued = site_certificate(name, key, authority, 1)
    assert cohort.certified_key(name, issued, ca) == key
    later = datetime.now(UTC) + timedelta(days=2)
    monkeypatch.setattr(cohort, "datetime", SimpleNamespace(now=lambda _: later))
    with pytest.raises(Breach, match="is valid from"):
        cohort.certified_key(name, issued, ca)


def test_no_list_can_fall_under_the_threshold():
    for sites in (joined("ab"), joined("abc") | joined("d", least=5)):
        with pytest.raises(TooFew):
            sites["a"].share(offers(sites), ISSUED, CA)
    sites = joined("abcde")  # the server's 3 cannot lower two thirds of five
    with pytest.raises(Breach, match="named twice"):
        sites["e"].model_copy().share(offers(sites) * 2, ISSUED, CA)
    masked(sites)
    with pytest.raises(TooFew, match="threshold is 4"):
        sites["a"].confirm([*"abc"], KEYS["a"])


def test_shares_open_only_for_a_site_that_saw_the_same_list():
    sites = joined("abcd")
    sites["a"].share(offers(sites), ISSUED, CA)
    sealed = {name: sites[name].share(offers(sites)[:3], ISSUED, CA)["a"] for name in "bc"}
    with pytest.raises(Breach, match="not for this site and attempt"):
        sites["a"].receive(sealed)


def test_two_stories_of_who_dropped_out_reveal_nothing():
    sites = joined("abcd")
    masked(sites)
    told = {"a": "abcd", "b": "abc", "c": "abc", "d": "abcd"}
    signatures = {name: sites[name].confirm([*told[name]], KEYS[name]) for name in told}
    for site in sites.values():
        with pytest.raises(Breach, match=r"signature|not in the sum"):
            site.reveal(signatures, CA)


def test_each_step_is_taken_once():
    sites = joined("abcd")
    sent = masked(sites)
    with pytest.raises(Breach, match="out of turn"):
        sites["a"].mask(sent["a"], "start")
    total_of(sites, sent, "abcd")
    for again in (lambda site: site.confirm([*"abc"], KEYS["a"]), lambda site: site.reveal({}, CA)):
        with pytest.raises(Breach, match="out of turn"):
            again(sites["a"])


def test_a_sum_may_not_bare_two_summaries():
    sites = joined("abc") | joined("d", summary=False)
    masked(sites)
    with pytest.raises(TooFew, match="fewer than 3 summaries"):
        sites["a"].confirm([*"abd"], KEYS["a"])


def test_the_mean_is_within_the_stated_error_at_any_size():
    torch.manual_seed(0)
    model, fractions = nn.Sequential(nn.Linear(300, 300), nn.BatchNorm1d(300)), [0.1, 0.2, 0.7]
    start = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    start["0.weight"].zero_()
    layout, sent = Layout.of(model, start, {}, (0, 0)), []
    for _ in fractions:
        sent.append(start | {"0.weight": 0.01 * torch.randn(300, 300), "0.bias": start["0.bias"] + 30})
        sent[-1]["1.running_var"] = torch.logspace(-6, 29, 300) * (1 + torch.rand(300))
    total, *others = (layout.encode(each, {}, None, by) for each, by in zip(sent, fractions, strict=True))
    for numbers in others:
        total.add(numbers)
    found = layout.decode(total, 1.0)[0]
    for name, (rtol, atol) in {
        "0.weight": (0, 3 * 2**-27 + 2**-28),
        "0.bias": (2e-7, 0),
        "1.running_var": (1e-7, 0),
    }.items():
        exact = sum(each[name].double() * by for each, by in zip(sent, fractions, strict=True))
        torch.testing.assert_close(found[name].double(), exact, rtol=rtol, atol=atol)
    for value in (32, torch.nan):
        with pytest.raises(OutOfRange, match=r"0\.bias"):
            layout.encode(start | {"0.bias": start["0.bias"] + value}, {}, None, 0.1)


def test_summed_moments_give_the_same_banks_and_the_same_spread():
    torch.manual_seed(0)
    summaries = {name: torch.rand(4, 50) * torch.logspace(-2, 0.5, 50) for name in "abcd"}
    total = SummedRows(sum(map(moments, summaries.values())), [*summaries], 3).tensors()
    plain, secure = Bank(summaries, "pooled"), Bank(total, "pooled")
    assert secure.without(None).equal(plain.without(None))
    own = moments(summaries["b"])[:ROW]
    assert others_bank(secure.sent_to(["b"])["/sum"], own, 4).equal(plain.without("b"))
    assert secure.sent_to(["unseen"])["unseen"].equal(plain.without(None))
    invented = episode_summaries(total, 0)
    torch.testing.assert_close(moment_spread(invented), moment_spread(summaries))
    centres = [torch.stack([*each.values()]).mean(0)[[0, 2]] for each in (invented, summaries)]
    torch.testing.assert_close(*centres)
