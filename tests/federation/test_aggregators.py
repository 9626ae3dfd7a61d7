"""The rules that combine sites' updates in the clear."""

import dataclasses

import pytest
import torch
from support import identical, tap, weights_of

from fedwin.configs.schema import AggregationConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.aggregators import Contribution, aggregator_of, capped, shortened
from fedwin.store.checkpoint import load_checkpoint

FEDAVG = "method=fedavg", "rounds=1"


def combined(values, shares=None, **keys):
    sent = {
        str(site): Contribution(
            {"w": torch.tensor([value, -value])}, {"term": {"w": torch.tensor(2 * value)}}
        )
        for site, value in enumerate(values)
    }
    shares = dict(zip(sent, shares or [1] * len(values), strict=True))
    result = aggregator_of(AggregationConfig(**keys))(sent, shares)
    value = result.weights["w"][0].item()
    assert (result.weights["w"][1], result.terms["term"]["w"], result.shares) == (-value, 2 * value, shares)
    return value


def test_the_rules_on_a_few_numbers():
    assert combined([1.0, 1000.0, 4.0], [1, 98, 1], rule="median") == 4
    assert combined([1.0, 1000.0, 4.0, 2.0], rule="median") == 3
    assert combined([1.0, 1000.0, 4.0], rule="trimmed_mean") == 4  # a fifth of three is still one
    seven = [0.0, 1.0, 2.0, 3.0, 7.0, 12.0, 1000.0]
    assert combined(seven, rule="trimmed_mean") == 5
    assert combined(seven, rule="trimmed_mean", trim=0.3) == 4
    assert combined([0.0, 8.0, 4.0], [90, 5, 5], max_share=0.5) == 3


def test_a_cap_cuts_only_the_largest_shares():
    assert capped({"a": 10**9, "b": 30, "c": 10}, 0.5) == {"a": 40, "b": 30, "c": 10}
    assert capped({"a": 900, "b": 90, "c": 10}, 0.4) == pytest.approx({"a": 20, "b": 20, "c": 10})
    assert capped({"a": 5, "b": 3, "c": 2}, 0.5) == {"a": 5, "b": 3, "c": 2}
    assert capped({"a": 5, "b": 3}, 0.4) == {"a": 1, "b": 1}


def test_a_shortened_update_keeps_its_direction_and_its_counters():
    start = {"w": torch.tensor([1.0, 1.0]), "steps": torch.tensor(2)}
    sent = Contribution(
        {"w": torch.tensor([7.0, 9.0]), "steps": torch.tensor(4)}, {"t": {"w": torch.ones(1)}}
    )
    short = shortened(sent, start, 0.5)
    assert (short.weights["w"].tolist(), short.weights["steps"], short.terms["t"]["w"]) == ([4, 5], 4, 0.5)


@pytest.fixture(scope="module")
def healthy(simulate, tmp_path_factory):
    return weights_of(simulate(tmp_path_factory.mktemp("healthy"), *FEDAVG))


def test_bounds_that_are_not_reached_change_nothing(simulate, healthy, tmp_path):
    run = simulate(tmp_path, *FEDAVG, "aggregation.max_norm=1000", "aggregation.max_share=0.5")
    assert identical(weights_of(run), healthy) and not run.summary()["notes"]
    assert sum(row.metric == "largest_update_norm" for row in load_checkpoint(run.path).history) == 1


@pytest.mark.parametrize("key", ["rule=median", "max_norm=0.25"])
def test_a_site_that_pulls_too_gently_to_be_rejected_is_contained(simulate, tmp_path, monkeypatch, key):
    def pull(one):
        if (one.client, one.kind) == ("hospital_02", protocol.TRAIN):
            return dataclasses.replace(
                one.reply, weights=one.reply.weights | {bias(one): torch.full((2,), 3.0)}
            )
        return None

    def bias(one):
        return next(name for name, tensor in one.reply.weights.items() if tensor.shape == (2,))

    seen = tap(monkeypatch, pull)
    run = simulate(tmp_path, *FEDAVG, f"aggregation.{key}")
    trained = next(one for one in seen if one.kind == protocol.TRAIN)
    moved = weights_of(run)[bias(trained)] - trained.request.weights[bias(trained)]
    assert moved.norm() <= 0.25  # the mean would move each by about 1
    noted = "aggregation.max_norm=0.25 has scaled down updates from hospital_02."
    assert (noted in run.summary()["notes"]) == (key != "rule=median")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        (["aggregation.rule=median", "num_clients=2"], "needs 3 sites in a round"),
        (["aggregation.rule=median", "method=ga"], "method=ga sets the sites' shares"),
        (["aggregation.rule=median", "aggregation.max_share=0.5"], "max_share is for rule=mean"),
        (["aggregation.max_share=0.3"], "under 1/3"),
    ],
)
def test_a_rule_that_cannot_hold_is_refused(simulate, tmp_path, keys, cause):
    with pytest.raises(UserError, match=cause):
        simulate(tmp_path / "run", *keys)
    assert not (tmp_path / "run").exists()
