"""The strategy: averaging, the bank, the choice of round, and replies that must not count."""

import dataclasses
import math

import pytest
import torch
from support import identical, tap, weights_of

from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.aggregators import average
from fedwin.federation.bank import Bank
from fedwin.store.checkpoint import ServerState, Snapshot, load_checkpoint, save_checkpoint

HEAD = "head.bias"


def test_average_on_three_numbers():
    weights = {
        "b": {"w": torch.tensor([4.0, 0.0, -2.0]), "steps": torch.tensor(7)},
        "a": {"w": torch.tensor([0.0, 8.0, 2.0]), "steps": torch.tensor(100)},
    }
    result = average(weights, {"a": 10, "b": 30, "absent": 60})
    assert result["w"].tolist() == [3.0, 2.0, -1.0]  # a quarter of a, three quarters of b
    assert (result["steps"].item(), result["steps"].dtype) == (100, torch.int64)


def test_bank_pools_the_rows_of_the_others():
    def summary(mean, deviation, log_var, log_var_deviation):
        return torch.tensor([[mean], [deviation], [log_var], [log_var_deviation]])

    bank = Bank(
        {"a": summary(1.0, 2, 0, 0), "b": summary(3.0, 0, 0, 2), "c": summary(8.0, 1, 0, 0)}, "pooled"
    )
    # Variances are exp(m + s^2 / 2) + the variance of means: 1 + 4, e^2 + 0 and 1 + 1.
    assert bank.without("c").flatten().tolist() == pytest.approx([2, (5 + math.e**2) / 2])
    assert bank.without(None).flatten().tolist() == pytest.approx([4, (7 + math.e**2) / 3])
    assert Bank({"a": summary(1.0, 2, 0, 0)}, "pooled").without("a") is None


def test_a_checkpoint_holds_a_tensor_that_two_rounds_have_in_common(tmp_path):
    """A frozen weight is one, and so is the summary of a bank that is not rebuilt."""
    common = {"w": torch.ones(3)}
    latest, best = (Snapshot(round=number, weights=common, values={"n": number}) for number in (2, 1))
    save_checkpoint(tmp_path, ServerState([], {}, latest, best))
    found = load_checkpoint(tmp_path)
    assert identical(found.latest.weights, common) and identical(found.best.weights, common)
    assert (found.latest.values, found.best.round) == ({"n": 2}, 1)


def with_weights(reply, **changes):
    weights = {name: tensor for name, tensor in (reply.weights | changes).items() if tensor is not None}
    return dataclasses.replace(reply, weights=weights)


FAULTS = {
    f"{HEAD} holds NaN": lambda r: with_weights(r, **{HEAD: torch.tensor([0, math.nan])}),
    f"{HEAD} has the shape [1], not [2]": lambda r: with_weights(r, **{HEAD: torch.zeros(1)}),
    f"{HEAD} has the type torch.float64": lambda r: with_weights(r, **{HEAD: torch.zeros(2).double()}),
    f"1 missing tensor, such as '{HEAD}'": lambda r: with_weights(r, **{HEAD: None}),
    "1 unexpected tensor": lambda r: with_weights(r, extra=torch.zeros(1)),
    "its summary holds NaN": lambda r: dataclasses.replace(
        r, statistics={n: s * math.inf for n, s in r.statistics.items()}
    ),
    "a summary for a site that is not its own": lambda r: dataclasses.replace(
        r, statistics={"hospital_01": torch.zeros(1)}
    ),
    "nonce": lambda r: dataclasses.replace(r, header=r.header.model_copy(update={"nonce": "stale"})),
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_bad_reply_is_named_and_the_round_goes_on_without_it(simulate, tmp_path, monkeypatch, cause):
    def spoil(exchanged):
        if (exchanged.client, exchanged.kind, exchanged.request.header.round) == (
            "hospital_02",
            protocol.TRAIN,
            1,
        ):
            return FAULTS[cause](exchanged.reply)
        return None

    seen = tap(monkeypatch, spoil)
    folder = simulate(tmp_path, "weighting=equal")
    [note] = [note for note in folder.summary()["notes"] if "without" in note]
    assert note.startswith("Round 1 goes on without hospital_02")
    assert cause in note

    trained = {(e.client, e.request.header.round): e for e in seen if e.kind == protocol.TRAIN}
    good = (trained["hospital_01", 1].reply.weights[HEAD] + trained["hospital_03", 1].reply.weights[HEAD]) / 2
    again = trained["hospital_02", 2].request
    torch.testing.assert_close(again.weights[HEAD], good)
    assert again.header.state_round == 0  # it starts from the last state that the server accepted


def test_too_few_good_replies_end_the_run_at_its_checkpoint(simulate, tmp_path, monkeypatch):
    def spoil(exchanged):
        late = exchanged.kind == protocol.TRAIN and exchanged.request.header.round == 2
        return FAULTS[f"{HEAD} holds NaN"](exchanged.reply) if late else None

    tap(monkeypatch, spoil)
    with pytest.raises(UserError, match=r"(?s)Round 2 has 0 usable replies.*hospital_03.*lower train\.lr"):
        simulate(tmp_path)
    assert load_checkpoint(tmp_path).latest.round == 1


def test_by_default_only_the_last_quarter_of_the_rounds_competes(simulate, tmp_path, monkeypatch):
    def rescore(exchanged):
        if exchanged.kind != protocol.VALIDATE:
            return None
        header, score = exchanged.reply.header, (1.0, 0.9, 0.6, 0.5)[exchanged.request.header.round - 1]
        site = header.sites[exchanged.client]
        site = site.model_copy(update={"unseen": dataclasses.replace(site.unseen, score=score)})
        return protocol.Packet(header.model_copy(update={"sites": {exchanged.client: site}}))

    tap(monkeypatch, rescore)
    assert simulate(tmp_path, "rounds=4", "method=fedavg").summary()["selected_round"] == 3


def test_the_round_kept_has_the_best_mean_in_the_unseen_view(simulate, tmp_path, monkeypatch):
    unseen_view = {1: (0.9, 0.1, 0.5), 2: (0.6, 0.6, 0.6), 3: (0.5, 0.5, 0.7)}

    def rescore(exchanged):
        if exchanged.kind != protocol.VALIDATE:
            return None
        name, header, number = exchanged.client, exchanged.reply.header, exchanged.request.header.round
        site = header.sites[name]
        scores = {
            "unseen": dataclasses.replace(site.unseen, score=unseen_view[number][int(name[-1]) - 1]),
            "site": dataclasses.replace(site.site, score=1.0 if number == 3 else 0.0),
        }
        return protocol.Packet(header.model_copy(update={"sites": {name: site.model_copy(update=scores)}}))

    seen = tap(monkeypatch, rescore)
    folder = simulate(tmp_path, "rounds=3", "select=best")
    assert (folder.summary()["selected_round"], folder.summary()["validation_mean"]) == (
        2,
        pytest.approx(0.6),
    )
    second = next(e.request for e in seen if e.kind == protocol.VALIDATE and e.request.header.round == 2)
    assert identical(
        {name: tensor for name, tensor in weights_of(folder).items() if name != "/bank"}, second.weights
    )
    assert {e.request.header.state_round for e in seen if e.kind == protocol.SCORE} == {2, None}
