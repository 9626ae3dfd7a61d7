"""What leaves a site in a private run and what that costs, asked of its gate as a server would ask."""

import json
from dataclasses import replace

import numpy as np
import pytest
from private_node import KEYS, Node, exact_epsilon
from support import identical, tap, weights_of, write_sites

from fedwin.clients import dp, training
from fedwin.clients.policy import Policy, read_policy
from fedwin.configs.compose import compose
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import open_site, split_site
from fedwin.errors import UserError
from fedwin.federation.accounting import Gaussians, Mechanism, renyi_epsilon, tight_epsilon
from fedwin.federation.protocol import CALIBRATE, DESCRIBE, SCORE, TRAIN, VALIDATE


def test_the_accountant_gives_the_exact_cost_of_gaussians(plan):
    """With every image in every step, the run is one Gaussian mechanism."""
    mechanism = Mechanism.of(replace(plan, rounds=50), 20)
    assert (mechanism.sample_rate, mechanism.steps) == (1, 1)
    exact = exact_epsilon(*[mechanism.noise_multiplier] * 50, mechanism.count_noise)
    assert 3.99 < exact == pytest.approx(mechanism.epsilon(50))
    assert mechanism.epsilon(50) <= 4


def test_a_round_samples_each_image_once_an_epoch_on_average(plan):
    mechanism = Mechanism.of(replace(plan, train=replace(plan.train, epochs=2)), 640)
    assert (mechanism.sample_rate, mechanism.steps) == (0.1, 20)
    assert 0 < mechanism.epsilon(0) < mechanism.epsilon(1) < mechanism.epsilon(2) <= 4
    assert mechanism.epsilon(2) > 3.98
    assert renyi_epsilon(mechanism.releases(2), 1e-5) > 4.28


def test_the_cost_of_sampled_steps_is_a_close_bound():
    """Steps that take nearly every image cost nearly what those that take all do."""
    exact = exact_epsilon(*[3.0] * 8, 6.0)
    assert exact < tight_epsilon([Gaussians(3.0, 1 - 1e-6, 8), Gaussians(6.0)], 1e-5) < 1.01 * exact
    assert tight_epsilon(tiny := [Gaussians(3.0, 0.1, 8)], 1e-12) == renyi_epsilon(tiny, 1e-12)


def test_the_count_has_noise_that_is_drawn_once_and_paid_for(node, monkeypatch, images):
    monkeypatch.setattr(dp, "normal", lambda shape: np.array(4.0))
    true = len(split_site(open_site(node.setup.data, "a"), val_fraction=0.2, seed=0, by_name=True)[0])
    assert node.ask(DESCRIBE).header.sites["a"].train_images == true + 4 * 25 / 4
    monkeypatch.undo()
    assert node.ask(DESCRIBE).header.sites["a"].train_images == true + 25
    (account,) = node.accounts()
    assert account["rounds"] == 0
    assert 0.4 < account["epsilon"] < 0.8


def test_a_round_is_paid_for_once_and_no_run_trains_past_its_budget(node):
    node.ask(DESCRIBE)
    first = node.ask(TRAIN, 1)
    assert (first.header.train_loss, first.statistics, first.terms) == (None, {}, {})
    assert not identical(first.weights, node.weights)
    assert identical(node.ask(TRAIN, 1, train=replace(node.plan.train, graph=False)).weights, first.weights)
    assert node.ask(TRAIN, 1, weights=first.weights) == node.ask(TRAIN, 0) == "already_paid"
    assert node.ask(TRAIN, 1, train=replace(node.plan.train, lr=1.0)) == "already_paid"
    (node.folder / "private" / ("0" * 16) / "round-1.safetensors").unlink()
    assert node.ask(TRAIN, 1) == "already_paid"
    assert node.accounts()[0]["rounds"] == 1

    assert not identical(node.ask(TRAIN, 2, weights=first.weights).weights, first.weights)
    assert 3.99 < node.accounts()[0]["epsilon"] <= 4
    assert node.ask(TRAIN, 3) == node.ask(TRAIN, 3, rounds=3) == node.ask(VALIDATE, 1, seed=1) == "settings"


def test_a_round_of_empty_batches_still_sends_noise(node, monkeypatch):
    monkeypatch.setattr(training, "poisson_sample", lambda rows, rate: rows[:0])
    node.ask(DESCRIBE)
    sent = node.ask(TRAIN, 1).weights
    assert all((sent[name] - node.weights[name]).abs().max() > 1e-5 for name in sent)


def test_the_cap_demands_privacy(node):
    node.agrees(max_epsilon=6.0)
    for kind in (DESCRIBE, CALIBRATE, TRAIN):
        assert node.ask(kind, epsilon=None) == "max_epsilon"
    assert node.ask(DESCRIBE, epsilon=6.5) == "max_epsilon"
    assert node.ask(DESCRIBE, delta=1e-3) == "max_delta"


def test_runs_are_composed_at_the_policys_delta(node):
    """Four runs at 2 cost 4.38 together, and not 8. A fifth would make it 4.98."""
    node.agrees(max_epsilon=4.4)
    for run in range(4):
        keys = {"run": run, "seed": run, "epsilon": 2.0, "rounds": 1}
        node.ask(DESCRIBE, **keys)
        assert node.ask(TRAIN, 1, **keys).weights
    used = [account["mechanism"] for account in node.accounts()]
    total = exact_epsilon(*(each[key] for each in used for key in ("noise_multiplier", "count_noise")))
    assert node.ask(DESCRIBE, run=4, epsilon=2.0) == "max_epsilon"
    assert f"other runs have spent {total:.4g}" in node.log() and 4.3 < total < 4.4

    node.agrees(max_epsilon=5.0)
    assert node.ask(DESCRIBE, run=4, epsilon=2.0).header.sites
    node.agrees(max_epsilon=5.0, max_delta=1e-7)
    assert node.ask(DESCRIBE, run=5, epsilon=0.1, delta=1e-7) == "max_epsilon"
    node.agrees(max_epsilon=4.5)
    assert node.ask(TRAIN, 1, run=4, epsilon=2.0) == "max_epsilon"


def test_a_run_that_never_trained_costs_its_second_try_nothing_and_can_still_go_on(node):
    node.agrees(max_epsilon=4.0)
    assert node.ask(DESCRIBE).header == node.ask(DESCRIBE, run=1, rounds=1).header
    assert node.ask(TRAIN, 1, run=1, rounds=1).weights
    assert node.ask(TRAIN, 1) == "max_epsilon"
    node.agrees(max_epsilon=6.2)
    assert node.ask(TRAIN, 1).weights


def test_no_later_run_reads_the_training_images_without_noise(node):
    def validated(**keys):
        node.ask(DESCRIBE, **keys)
        assert node.ask(SCORE, **keys).header.sites
        return [line.split(",")[0] for line in (node.folder / "scores.csv").read_text().splitlines()]

    first = validated()
    assert node.ask(SCORE, run=1, unseen=True).header.sites  # nothing has trained yet
    node.ask(TRAIN, 1)
    assert (
        validated(run=2, seed=7) == validated(run=3, data=replace(node.plan.data, val_fraction=0.9)) == first
    )
    for keys in ({"unseen": True}, {"unseen": True, "epsilon": None}, {"epsilon": None}):
        assert node.ask(SCORE, run=4, **keys) == "private_images"
    assert node.ask(VALIDATE, epsilon=None) == node.ask(TRAIN, 1, run=4, epsilon=None) == "private_images"
    assert "expose_private_images" in node.log()

    node.agrees(roles=["train", "predict"])
    assert node.ask(SCORE, run=4, unseen=True).header.sites["a"].unseen is None
    node.agrees(consents=["expose_private_images"])
    assert node.ask(SCORE, run=4, unseen=True).header.sites["a"].unseen.images == 20


def test_a_node_checks_compliance_itself(tmp_path, images, plan):
    node = Node(tmp_path, images, replace(plan, method=replace(plan.method, name="fedavg", args={})))
    node.ask(DESCRIBE)
    assert node.ask(CALIBRATE) == node.ask(TRAIN, 1) == "settings"
    assert "batch norm" in (tmp_path / "site.log").read_text()


def test_a_policy_takes_a_delta_as_people_write_it():
    assert read_policy(b"format: 1\nmax_epsilon: 8\nmax_delta: 1e-6\n") == Policy(
        max_epsilon=8, max_delta=1e-6
    )
    with pytest.raises(UserError, match="max_delta='small' must be a number"):
        read_policy(b"format: 1\nmax_delta: small\n")
    with pytest.raises(UserError, match="without quotes: format: 1"):
        read_policy(b'format: "1"\n')


def test_a_training_image_more_or_less_moves_no_other(tmp_path):
    root = write_sites(tmp_path, {"a": {"ill": 20, "well": 20}}) / "a"

    def sides():
        site = open_site(DataConfig(path=str(root)), "a")
        split = split_site(site, val_fraction=0.3, seed=0, by_name=True)
        return [sorted(site.table["path"][rows]) for rows in split]

    train, validation = sides()
    assert 5 < len(validation) < 20
    (root / train[3]).unlink()
    assert sides() == [train[:3] + train[4:], validation]


def test_private_defaults_give_way_and_leave_other_runs_alone(plan):
    assert (plan.train.batch_size, plan.train.clip) == (64, 0)
    assert compose(RunConfig, [*KEYS, "train.batch_size=8"]).train.batch_size == 8
    assert Plan.of(compose(RunConfig, [*KEYS, "privacy.secure_aggregation=true"])).shares.equal
    assert (compose(RunConfig, KEYS).weighting, RunConfig().weighting) == ("equal", "images")
    assert compose(RunConfig, ["privacy.epsilon=null"]).train == RunConfig().train
    with pytest.raises(UserError, match=r"add privacy\.epsilon"):
        compose(RunConfig, ["privacy.clip=2"])


def test_a_run_states_what_it_spent_and_its_seed_does_not_repeat_it(simulate, tmp_path, monkeypatch):
    seen, keys = tap(monkeypatch), ["method=win_win", "privacy.epsilon=8", "data.image_size=16"]
    folder = simulate(tmp_path / "one", *keys, "sites_per_round=1", "rounds=2")
    summary = folder.summary()
    for name in folder.roster().clients:
        (account,) = json.loads((folder.site(name) / "privacy.json").read_text())["runs"].values()
        assert account["rounds"] == sum((e.client, e.kind) == (name, TRAIN) for e in seen)
        assert summary["sites"][name]["privacy"]["epsilon"] == account["epsilon"]
        assert summary["sites"][name]["privacy"]["unit"] == account["units"][name]
        assert summary["sites"][name]["train_images"] == account["images"][name]
    spent = [site["privacy"]["epsilon"] for site in summary["sites"].values() if site["role"] == "train"]
    assert min(spent) < 2 < summary["privacy"]["epsilon"] == max(spent) <= 8
    card = (folder.bundle / "MODEL_CARD.md").read_text()
    assert f"epsilon {max(spent):.3g} at delta 1e-05, for each training patient" in card
    assert "learnt without differential privacy" not in card
    other = simulate(tmp_path / "two", *keys, "sites_per_round=1", "rounds=2")
    assert not identical(weights_of(folder), weights_of(other))
