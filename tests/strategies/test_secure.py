"""Whole runs under secure aggregation."""

import dataclasses
import json
import re
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from flwr.app import Error, Message
from support import identical, tap, weights_of

import fedwin
from fedwin import provision
from fedwin.cli.outgoing import print_dry_run
from fedwin.clients import handlers, masking, probing
from fedwin.clients.setup import Setup
from fedwin.configs.command_schema import NodeConfig
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.bank import SUM
from fedwin.federation.secure.cohort import Cohort
from fedwin.federation.secure.layout import MASKED, Layout, as_numbers
from fedwin.runtime import grid as simulated
from fedwin.store.checkpoint import load_checkpoint, save_checkpoint
from fedwin.strategies import rounds
from fedwin.strategies import secure as secure_sums
from fedwin.strategies.collector import PlainCollector
from fedwin.strategies.exchange import Exchange
from fedwin.strategies.secure import SecureCollector
from fedwin.strategies.selection import Selection
from fedwin.workflows.dry_run import dry_run

SECURE = "privacy.secure_aggregation=true"
FOUR = "num_clients=4", "method=fedavg", "rounds=1"
A, B, C, D = SITES = [f"hospital_0{number}" for number in range(1, 5)]
SUMMED = protocol.CALIBRATE, protocol.TRAIN


def assert_alike(run, other):
    torch.testing.assert_close(weights_of(run), weights_of(other), rtol=2e-7, atol=2e-7)


def cut(monkeypatch, sites, kind, number=1):
    """These sites' links fail from that request on, until the round is validated."""
    app, down = simulated.client_app, set()

    def linked(message, context):
        name, asked = Setup.of(context).name, message.metadata.message_type
        if asked == protocol.VALIDATE:
            down.clear()
        if name in sites and (asked, protocol.decode(message.content, protocol.Request).header.round) == (
            kind,
            number,
        ):
            down.add(name)
        return (
            Message(Error(protocol.Failure.LOST), reply_to=message) if name in down else app(message, context)
        )

    monkeypatch.setattr(simulated, "client_app", linked)


@pytest.fixture(scope="module")
def watched(simulate, tmp_path_factory):
    """FedWIN twice, with all that the server got, and what the secure run's sites held before masking."""
    folder, hidden, encode = tmp_path_factory.mktemp("watched"), [], Layout.encode

    def noted(*arguments):
        numbers = encode(*arguments)
        hidden.append((numbers.short.copy(), numbers.long_values()))
        return numbers

    with pytest.MonkeyPatch.context() as patch:
        in_clear = tap(patch)
        plain = simulate(folder / "plain", "select=last")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Layout, "encode", noted)
        seen = tap(patch)
        secure = simulate(
            folder / "secure", "select=last", SECURE, f"policies.{A}.require_secure_aggregation=true"
        )
    return SimpleNamespace(plain=plain, secure=secure, in_clear=in_clear, seen=seen, hidden=hidden)


def test_the_model_is_the_plain_one_until_the_episodes_which_still_run(watched):
    plain, secure = (
        next(one.request.weights for one in seen if one.kind == protocol.VALIDATE)
        for seen in (watched.in_clear, watched.seen)
    )
    torch.testing.assert_close(secure, plain, rtol=2e-7, atol=2e-7)
    plain, secure = (
        [row.value for row in load_checkpoint(run.path).history if row.metric == "episode_loss"]
        for run in (watched.plain, watched.secure)
    )
    assert len(secure) == 1 and secure == pytest.approx(plain, rel=0.5)
    assert not watched.secure.summary()["notes"]


def test_no_update_and_no_row_is_in_what_the_server_receives(watched):
    replies = [one.reply for one in watched.seen if one.kind in SUMMED]
    assert len(replies) == len(watched.hidden) == 9
    for reply, (short, long) in zip(replies, watched.hidden, strict=True):
        assert {*reply.weights, *reply.statistics} == {MASKED} and not reply.terms
        sent = as_numbers(reply.weights, reply.statistics)
        assert min(abs(np.subtract(sent.long_values(), long))) > 1e20
        if len(short):
            assert abs(np.corrcoef(sent.short, short)[0, 1]) < 6 / len(short) ** 0.5
            assert sent.short.std() == pytest.approx(2**32 / 12**0.5, rel=0.05)
    assert not any(
        one.reply.weights or one.reply.statistics for one in watched.seen if one.kind not in SUMMED
    )

    # Nor is a byte of the plain run's first round there, or in the server's files.
    tensors = (
        t for one in watched.seen for part in dataclasses.astuple(one.reply)[1:3] for t in part.values()
    )
    everything = b"".join(tensor.numpy().tobytes() for tensor in tensors)
    everything += b"".join(path.read_bytes() for path in watched.secure.path.iterdir() if path.is_file())
    for one in watched.in_clear:
        if one.kind in SUMMED and one.request.header.round < 2:
            for tensor in (
                *one.reply.statistics.values(),
                *(w for w in one.reply.weights.values() if w.ndim == 4),
            ):
                assert tensor.numpy().tobytes()[:16] not in everything
    stored = load_checkpoint(watched.secure.path).latest.summaries
    assert {name: tensor.ndim for name, tensor in stored.items()} == {SUM: 2, A: 0, B: 0, C: 0}


def test_the_spread_is_summed_only_for_episodes_and_every_key_is_fresh(watched):
    sizes = {
        one.request.header.round: len(one.reply.statistics[MASKED])
        for one in watched.seen
        if one.kind == "train"
    }
    channels = load_checkpoint(watched.secure.path).latest.summaries[SUM].shape[1]
    assert sizes[2] - sizes[1] == 5 * 20 * channels
    offers = [one.reply.header.offer for one in watched.seen if one.kind == protocol.KEYS]
    assert len({key for offer in offers for key in (offer.mask_key, offer.seal_key)}) == 18


def test_the_audit_log_tells_whose_shares_left_and_no_file_holds_one(watched):
    folder = watched.secure.site(A)
    entries = [json.loads(line) for line in (folder / "audit.jsonl").read_text().splitlines()]
    first = {entry["kind"]: entry for entry in entries if entry["round"] == 1}
    assert [*first] == [*protocol.STEPS[:2], protocol.TRAIN, *protocol.STEPS[2:], protocol.VALIDATE]
    assert first[protocol.CONFIRM]["header"]["summed"] == [A, B, C]
    assert first[protocol.UNMASK]["terms"] == {protocol.SEED_SHARES: dict.fromkeys((A, B, C), [36])}  # noqa: RUF024
    assert json.loads((folder / "ledger.json").read_text())["updates_sent"] == 2
    stored = b"".join(path.read_bytes() for path in watched.secure.path.rglob("*") if path.is_file())
    for one in (one for one in watched.seen if one.kind == protocol.UNMASK):
        for share in (tensor.numpy().tobytes() for tensor in one.reply.terms[protocol.SEED_SHARES].values()):
            assert share not in stored and share.hex().encode() not in stored


@pytest.mark.slow
def test_a_site_trains_with_the_bank_of_the_others(simulate, tmp_path):
    """The fourth withholds its summary, and so gets the pool of all."""
    keys = "num_clients=4", "rounds=1", f"policies.{D}.summaries=false"
    secure, plain = (simulate(tmp_path / name, *keys, *more) for name, more in (("s", [SECURE]), ("p", [])))
    assert_alike(secure, plain)
    assert load_checkpoint(secure.path).latest.summaries.keys() == {SUM, A, B, C}


@pytest.mark.slow
def test_too_few_summaries_are_never_unmasked(simulate, tmp_path, monkeypatch):
    cut(monkeypatch, [A], protocol.TRAIN)
    run = simulate(
        tmp_path, SECURE, "num_clients=4", "rounds=1", f"policies.{D}.summaries=false", "min_contributors=2"
    )
    assert {int(load_checkpoint(run.path).latest.summaries[site]) for site in (A, B, C)} == {0}
    assert any("keeps the last bank" in note for note in run.summary()["notes"])


def test_a_selected_round_that_kept_the_last_bank_can_be_scored_much_later(simulate, tmp_path, monkeypatch):
    cut(monkeypatch, [A], protocol.KEYS, number=2)
    monkeypatch.setattr(Selection, "replaces", lambda _, latest, best: latest.round <= 2)
    keys = "num_clients=4", "rounds=6", f"policies.{D}.summaries=false", "min_contributors=2"
    summary = simulate(tmp_path, SECURE, *keys).summary()
    assert summary["selected_round"] == 2
    assert any(note.startswith("Round 2 keeps the last bank") for note in summary["notes"])
    assert all(summary["sites"][site]["images"] for site in SITES)


@pytest.fixture(scope="module")
def plain(simulate, tmp_path_factory):
    """With all four sites, and with the second one lost."""
    whole = simulate(tmp_path_factory.mktemp("whole"), *FOUR)
    with pytest.MonkeyPatch.context() as patch:
        cut(patch, [B], protocol.TRAIN)
        return whole, simulate(tmp_path_factory.mktemp("three"), *FOUR)


@pytest.mark.parametrize(
    "kind",
    [
        protocol.SHARES,
        protocol.TRAIN,
        protocol.UNMASK,
        *(pytest.param(kind, marks=pytest.mark.slow) for kind in (protocol.KEYS, protocol.CONFIRM)),
    ],
)
def test_a_site_may_drop_out_at_any_step(simulate, plain, tmp_path, monkeypatch, kind):
    cut(monkeypatch, [B], kind)
    run, counted = simulate(tmp_path, SECURE, *FOUR), kind in (protocol.CONFIRM, protocol.UNMASK)
    assert_alike(run, plain[not counted])
    assert run.summary()["notes"] == plain[not counted].summary()["notes"]


class Killed(BaseException):
    pass


def killed_before_the_checkpoint(simulate, folder, monkeypatch):
    def save(path, state, *more):
        if state.latest.round:
            raise Killed
        keep(path, state, *more)

    keep = rounds.save_checkpoint
    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(rounds, "save_checkpoint", save)
        simulate(folder, SECURE, *FOUR)


@pytest.mark.slow
def test_a_resumed_round_has_fresh_masks_and_the_same_sum(simulate, plain, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    killed_before_the_checkpoint(simulate, tmp_path, monkeypatch)
    fedwin.run(resume=tmp_path)
    first, second = (
        one.reply.weights[MASKED] for one in seen if (one.client, one.kind) == (A, protocol.TRAIN)
    )
    assert (first != second).all()
    assert_alike(SimpleNamespace(bundle=tmp_path / "model"), plain[0])


def test_a_round_is_never_summed_over_two_sets_of_sites(simulate, tmp_path, monkeypatch):
    killed_before_the_checkpoint(simulate, tmp_path, monkeypatch)
    before = load_checkpoint(tmp_path).latest.weights
    cut(monkeypatch, [B], protocol.KEYS)
    seen = tap(monkeypatch)
    notes = fedwin.run(resume=tmp_path).summary["notes"]
    assert any(note.startswith("Round 1 leaves the model as it is: it was summed before") for note in notes)
    assert not any(one.kind in (protocol.CONFIRM, protocol.UNMASK) for one in seen)
    assert identical(load_checkpoint(tmp_path).latest.weights, before)


def test_a_round_is_never_summed_from_two_starts(simulate, tmp_path, monkeypatch):
    """The difference of the two sums would be one site's response to its other state."""
    killed_before_the_checkpoint(simulate, tmp_path, monkeypatch)
    state = load_checkpoint(tmp_path)
    others = dataclasses.replace(state.latest, accepted=dict.fromkeys((A, C, D), 0))
    save_checkpoint(tmp_path, dataclasses.replace(state, latest=others))
    notes = fedwin.run(resume=tmp_path).summary["notes"]
    assert any(note.startswith("Round 1 leaves the model as it is: it was summed before") for note in notes)


def shifted_bank(banks, header):
    return banks | {SUM: banks[SUM] + 1e4}, header


def bank_without_its_row(banks, header):
    return {name: tensor for name, tensor in banks.items() if name != B}, header


def bank_by_site(banks, header):
    return {B: banks[SUM].float()[None]}, header


def new_state(banks, header):
    return banks, header | {"state_round": None}


def new_state_in_its_own_list(banks, header):
    states = {name: number for name, number in header["masking"].states.items() if name != B}
    return new_state(banks, header | {"masking": header["masking"].model_copy(update={"states": states})})


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (shifted_bank, "other weights, banks or states"),
        (bank_by_site, "(masking)"),
        (new_state, "(masking)"),
        pytest.param(bank_without_its_row, "other weights, banks or states", marks=pytest.mark.slow),
        pytest.param(new_state_in_its_own_list, "other weights, banks or states", marks=pytest.mark.slow),
    ],
)
def test_a_site_with_inputs_of_its_own_is_not_summed(simulate, tmp_path, monkeypatch, change, cause):
    """Its `start` differs or it refuses, and test_secure_protocol shows that such masks stay on."""

    def changed(self, kind, number, asked):
        if kind == protocol.TRAIN:
            banks, header = change(asked[B]["statistics"], asked[B])
            asked = asked | {B: header | {"statistics": banks}}
        return requests(self, kind, number, asked)

    requests = Exchange.requests
    monkeypatch.setattr(Exchange, "requests", changed)
    with pytest.raises(UserError, match=rf"2 sites sent masked terms.*\n.*{B}: .*{re.escape(cause)}"):
        simulate(tmp_path, SECURE, "rounds=1")


def test_two_sites_are_masked_and_told_what_each_learns(simulate, tmp_path, monkeypatch):
    plain, seen = simulate(tmp_path / "plain", "num_clients=2", "rounds=1"), tap(monkeypatch)
    secure = simulate(tmp_path / "secure", SECURE, "num_clients=2", "rounds=1")
    assert_alike(secure, plain)
    assert {name for one in seen for name in (*one.reply.weights, *one.reply.statistics)} == {MASKED}
    assert sum("each can work out the other's weights" in note for note in secure.summary()["notes"]) == 1


@pytest.mark.parametrize(("sites", "note"), [(3, "the other's sums"), (2, "has no probes: too few sites")])
def test_the_probes_are_summed_without_a_site_that_withholds(
    simulate, backbone, tmp_path, monkeypatch, sites, note
):
    keys = "method=fedwin_plus", f"probe.model={backbone}", "rounds=1", f"policies.{B}.summaries=false"
    seen = tap(monkeypatch)
    summary = simulate(tmp_path, SECURE, *keys, f"num_clients={sites}").summary()
    assert any(note in each for each in summary["notes"]) and bool(summary.get("probes")) == (sites == 3)
    assert [[*one.reply.statistics] for one in seen if one.kind == protocol.SUMS] == [[MASKED]] * 3 * (
        sites - 2
    )


def test_an_impossible_total_of_the_probes_sums_is_refused(simulate, backbone, tmp_path, monkeypatch):
    def doubled_at_b(client, source):
        return probing._sums(client, source) * (1 + (source.name == B))

    monkeypatch.setitem(handlers.HANDLERS, protocol.SUMS, lambda client: probing.sums(client, doubled_at_b))
    with pytest.raises(UserError, match="their total is impossible"):
        simulate(tmp_path, SECURE, "method=probe", f"probe.model={backbone}")


@pytest.mark.slow
@pytest.mark.parametrize("kind", [protocol.SHARES, protocol.TRAIN])
def test_a_large_federation_sums_whoever_drops_out(simulate, tmp_path, monkeypatch, kind):
    """Four neighbours in the circle go, which leaves a gap and has the sum begun again."""
    keys, gone = ("num_clients=13", "method=fedavg", "rounds=1"), SITES
    monkeypatch.setattr(Cohort, "_circle", property(lambda cohort: sorted(cohort.offers)))
    with monkeypatch.context() as patch:
        cut(patch, gone, protocol.TRAIN)
        plain = simulate(tmp_path / "plain", *keys)
    cut(monkeypatch, gone, kind)
    seen = tap(monkeypatch)
    assert_alike(simulate(tmp_path / "secure", SECURE, *keys), plain)
    assert sum(one.kind == protocol.KEYS for one in seen) == 13 + 9


def test_under_the_threshold_the_run_stops_and_the_server_cannot_lower_it(simulate, tmp_path, monkeypatch):
    cut(monkeypatch, [A, B], protocol.TRAIN)
    with pytest.raises(
        UserError, match=rf"(?s)3 sites sent masked terms, and secure aggregation needs 4.*{B}"
    ):
        simulate(tmp_path, SECURE, *FOUR, "num_clients=5")
    monkeypatch.undo()
    monkeypatch.setattr(SecureCollector, "fewest_sites", lambda *_: 3)
    with pytest.raises(UserError, match=rf"{C}: its policy refuses the request \(min_summed_sites\)"):
        fedwin.run(resume=tmp_path)


def test_a_policy_refuses_every_plain_route(simulate, tmp_path, monkeypatch):
    demand, seen = f"policies.{A}.require_secure_aggregation=true", tap(monkeypatch)
    with pytest.raises(
        UserError, match=rf"{A}: its policy refuses the request \(require_secure_aggregation\)"
    ):
        simulate(tmp_path / "plain", demand)
    with pytest.raises(UserError, match=f"The policy of {A} has min_summed_sites=4"):
        simulate(tmp_path / "few", SECURE, f"policies.{A}.min_summed_sites=4")

    # A server whose settings promise masks, and which then asks as in a plain run.
    monkeypatch.setattr("fedwin.strategies.server.collector_of", lambda _: PlainCollector)
    with pytest.raises(UserError, match=rf"{A}: it cannot go on with this secure sum"):
        simulate(tmp_path / "unmasked", SECURE, demand)
    assert any(one.kind == protocol.CALIBRATE for one in seen)
    assert not any(one.reply.weights or one.reply.statistics for one in seen)


def test_an_approved_hash_fixes_the_shares_of_a_secure_sum(simulate, tiny, tmp_path, monkeypatch):
    def digests(*mode):
        rules = "weighting=images", "weighting=equal", "aggregation.max_share=0.5"
        plans = [Plan.of(compose(RunConfig, [*tiny, *mode, rule])) for rule in rules]
        return {Plan.of(Plan.from_dict(plan.to_dict(), "the server")).digest() for plan in plans}

    assert (len(digests()), len(digests(SECURE))) == (1, 3)
    rules = secure_sums.Rules
    monkeypatch.setattr(secure_sums, "Rules", lambda **keys: rules(**keys | {"max_share": 0.5}))
    with pytest.raises(UserError, match="shares are not those of the settings"):
        simulate(tmp_path, SECURE)


def test_a_dry_run_rehearses_the_sum_that_a_policy_demands(tiny, tmp_path, capsys):
    assert provision.main(["sites=[a]", "host=127.0.0.1", f"out={tmp_path}"]) == 0
    (kit := tmp_path / "sites/a").joinpath("policy.yaml").write_text(
        "format: 1\nrequire_secure_aggregation: true\nmin_summed_sites: 4"
    )
    plan = Plan.of(compose(RunConfig, [*tiny, SECURE]))
    (settings := tmp_path / "settings.json").write_text(plan.to_json())
    own, before = [key for key in tiny if key.startswith("data.synthetic.m")], (kit / "site.key").read_bytes()
    print_dry_run(dry_run(compose(NodeConfig, [f"kit={kit}", *own, "dry_run=true", f"settings={settings}"])))
    listing = capsys.readouterr().out
    assert (
        all(f"\n{kind}: " in listing for kind in (*protocol.KINDS, *protocol.STEPS))
        and "only the error" not in listing
    )
    assert listing.count("masked: ") == 2 and "summary of" not in listing
    assert (kit / "site.key").read_bytes() == before


def test_a_site_keeps_an_update_that_it_cannot_encode(simulate, plain, tmp_path, monkeypatch):
    def scaled(ins):
        reply, by = train(ins), 1000 if ins.setup.name == B else 1
        return dataclasses.replace(
            reply, weights={name: by * tensor for name, tensor in reply.weights.items()}
        )

    train = handlers.train
    monkeypatch.setitem(handlers.HANDLERS, protocol.TRAIN, scaled)
    run = simulate(tmp_path, SECURE, *FOUR)
    assert run.summary()["notes"] == [
        f"Round 1 goes on without {B}: its update is not finite, or too large to be masked (update_range)."
    ]
    assert_alike(run, plain[1])


@pytest.mark.parametrize(
    ("part", "cause"),
    [("weights", "mean update's norm"), pytest.param("statistics", "do not cancel", marks=pytest.mark.slow)],
)
def test_a_spoilt_sum_does_not_reach_the_model(simulate, tmp_path, monkeypatch, part, cause):
    def spoil(one):
        if (one.client, one.kind) != (B, protocol.TRAIN):
            return None
        return dataclasses.replace(one.reply, **{part: {MASKED: getattr(one.reply, part)[MASKED].flip(0)}})

    seen = tap(monkeypatch, spoil)
    run = simulate(tmp_path, SECURE, "method=fedavg", "rounds=1")
    [note] = run.summary()["notes"]
    assert note.startswith("Round 1 leaves the model as it is") and cause in note
    assert identical(weights_of(run), next(one.request.weights for one in seen if one.kind == protocol.TRAIN))


def test_terms_and_capped_shares_are_summed_in_worker_processes(simulate, tmp_path):
    keys = "method=scaffold", "aggregation.max_share=0.34", "rounds=1"
    secure, plain = simulate(tmp_path / "s", *keys, SECURE, "workers=2"), simulate(tmp_path / "p", *keys)
    assert_alike(secure, plain)
    controls = (load_checkpoint(run.path).latest.tensors for run in (secure, plain))
    torch.testing.assert_close(*controls, rtol=2e-7, atol=2e-7)


def test_with_differential_privacy_only_the_noisy_count_is_offered(simulate, tmp_path, monkeypatch):
    seen = tap(monkeypatch)
    summary = simulate(tmp_path, SECURE, "method=group_norm", "privacy.epsilon=2", "rounds=1").summary()
    offered = {one.client: one.reply.header.offer.images for one in seen if one.kind == protocol.KEYS}
    assert offered == {site: summary["sites"][site]["train_images"] for site in (A, B, C)}
    assert summary["privacy"]["secure_aggregation"] and 0 < summary["privacy"]["epsilon"] <= 2
    assert sum(one.kind == protocol.UNMASK for one in seen) == 3


@pytest.mark.slow
def test_a_node_that_restarts_has_no_secrets_and_drops_out(simulate, plain, tmp_path, monkeypatch):
    def forgetful(message, context):
        if (Setup.of(context).name, message.metadata.message_type) == (B, protocol.TRAIN):
            del context.state[masking.SECRETS]
        return app(message, context)

    app = simulated.client_app
    monkeypatch.setattr(simulated, "client_app", forgetful)
    assert_alike(simulate(tmp_path, SECURE, *FOUR), plain[1])


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["num_clients=1"], "one training site leaves nothing to sum"),
        (["sites_per_round=1", "method=fedavg"], "sites_per_round=1 leaves nothing to sum"),
        (["pooled=true"], "nothing to sum"),
        (["method.bank=per_site"], "each site's own row"),
        (["method=ga"], "method=ga sets each site's share"),
        (["aggregation.rule=median"], "rule=median reads each site's update"),
        (["aggregation.rule=trimmed_mean"], "rule=trimmed_mean reads each site's update"),
        (["aggregation.max_norm=1"], "max_norm reads each site's update"),
    ],
)
def test_what_needs_single_sites_is_refused_with_its_cause(simulate, tmp_path, keys, cause):
    with pytest.raises(UserError, match=f"{cause}.*privacy.secure_aggregation=false"):
        simulate(tmp_path / "run", SECURE, *keys)
    assert not (tmp_path / "run").exists()
