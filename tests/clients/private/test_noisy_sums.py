"""The probes' one noisy release: its sensitivity, its noise, and what it costs."""

import math

import numpy as np
import pytest
import torch
from private_node import KEYS, Node, exact_epsilon
from support import identical

from fedwin.clients import dp
from fedwin.clients.folder import SiteFolder
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.federation import protocol
from fedwin.federation.accounting import Mechanism
from fedwin.federation.protocol import BACKBONE, DESCRIBE, EPISODE, SUMS
from fedwin.federation.secure.layout import as_tensor
from fedwin.probes import sums as noise
from fedwin.probes.backbone import Backbone, fetch_weights
from fedwin.probes.model import layout_of
from fedwin.probes.sums import SumsLayout, groups_of

LAYOUTS = pytest.mark.parametrize("layout", [SumsLayout([6], 3, False), SumsLayout([6], 3, True)])


@pytest.fixture(scope="module")
def config(backbone):
    return compose(RunConfig, ["method=probe", "privacy.epsilon=2", f"probe.model={backbone}"])


@pytest.fixture
def node(tmp_path, patients, config):
    node = Node(tmp_path, patients, Plan.of(config, ["ill", "well"]))
    node.ask(DESCRIBE)
    assert node.ask(BACKBONE, weights={protocol.FILE: as_tensor(fetch_weights(config.probe))}).header.holds
    return node


def parts(sums):
    """What each of the four mechanisms gives."""
    return [sums.counts, sums.first[0], sums.first[1:], sums.second[0]]


def deviations(layout):
    """Of each mechanism's noise, in a release whose noise is 1."""
    return [part.flatten()[0].item() for part in parts(noise.noisy_sums(list, layout, 1.0, torch.ones))]


@LAYOUTS
@pytest.mark.parametrize(("images", "alike"), [(1, True), (5, True), (5, False)])
def test_a_patient_moves_the_release_by_one_over_its_noise_at_most(layout, images, alike, monkeypatch):
    """Measured in each mechanism's own deviation, about a centre that is already public."""
    monkeypatch.setattr(noise, "_centre", lambda *_: torch.full((6,), 0.2))
    generator = torch.Generator().manual_seed(0)

    def unit(count, copies):
        targets = torch.randint(2, (count, 3) if layout.findings else (count,), generator=generator).numpy()
        drawn = 50 * torch.randn(count, 6, generator=generator), groups_of(targets, 3)
        weights = torch.full((count * copies,), 1 / count / copies, dtype=torch.float64)
        return *(each.repeat(copies, 1) for each in drawn), weights

    others, patient = [unit(2, 1), unit(1, 1)], unit(1, images) if alike else unit(images, 1)
    without, with_them = (
        parts(noise.noisy_sums(chunks.copy, layout, 1.0, torch.zeros))
        for chunks in (others, [*others, patient])
    )
    moves = ((a - b).norm() / size for a, b, size in zip(with_them, without, deviations(layout), strict=True))
    moved = math.hypot(*moves)
    assert moved == pytest.approx(1, abs=1e-5) if alike else moved < 1


def test_the_noise_has_the_size_that_is_paid_for():
    """The secret draws cannot be seeded, so each margin is over six deviations."""
    layout = SumsLayout([400], 399, False)
    counts, whole, by_group, second = parts(noise.noisy_sums(list, layout, 3.0, dp.normal))
    found = [part.square().mean().sqrt().item() for part in (counts, whole, by_group, second.diagonal())]
    assert found == pytest.approx([3 * size for size in deviations(layout)], rel=0.25)
    assert found[2] == pytest.approx(3 / 0.6**0.5, rel=0.02)
    assert second.std().item() == pytest.approx(3 / (2 * 0.23) ** 0.5, rel=0.02)  # two draws, averaged


def test_a_network_and_its_probes_share_one_budget(backbone):
    config = compose(RunConfig, [*KEYS, "probe.enabled=true", f"probe.model={backbone}"])
    used = Mechanism.of(config, 20)
    assert 3.99 < exact_epsilon(used.count_noise, used.probe_noise, *[used.noise_multiplier] * 2) <= 4


def test_the_release_costs_its_epsilon_once_and_counts_against_the_cap(node):
    first = node.ask(SUMS).statistics
    assert identical(node.ask(SUMS).statistics, first)
    assert node.ask(SUMS, classes=["well", "ill"]) == "already_paid"
    spent = node.ask(EPISODE, statistics={protocol.TOTAL: first["a"]}).header.sites["a"].spent
    assert 1.999 < exact_epsilon(spent.count_noise, spent.probe_noise) == pytest.approx(spent.epsilon)
    assert node.accounts()[0]["epsilon"] == spent.epsilon <= 2

    node.agrees(max_epsilon=2.9)
    assert node.ask(DESCRIBE, run=1) == "max_epsilon"
    node.agrees(max_epsilon=3.0)
    assert node.ask(DESCRIBE, run=1).header.sites
    node.agrees(max_epsilon=2.9)
    assert node.ask(SUMS, run=1) == "max_epsilon"


def test_the_sums_count_patients_and_an_episode_scores_no_training_image(node, monkeypatch):
    monkeypatch.setattr(dp, "normal", torch.zeros)
    own = node.ask(SUMS).statistics["a"]
    sums = layout_of(node.plan).read(own)
    assert [sums.counts[0], sums.second[0].trace()] == pytest.approx([8, 8])
    episode = node.ask(EPISODE, statistics={protocol.TOTAL: 2 * own}, summed=["a"]).header.sites["a"].episode
    assert (episode.images, episode.left_out) == (11, True)


def test_sums_that_were_not_paid_for_are_never_used(node, monkeypatch):
    def write(store, name, content, write=SiteFolder.write):
        if name == "privacy.json":
            raise UserError("Cannot write")
        write(store, name, content)

    with monkeypatch.context() as patch:
        patch.setattr(SiteFolder, "write", write)
        assert node.ask(SUMS) == "see the site's log"
    total = {protocol.TOTAL: torch.zeros(layout_of(node.plan).size, dtype=torch.float64)}
    assert node.ask(EPISODE, statistics=total, summed=["a"]) == "already_paid"
    assert node.ask(SUMS).statistics


def test_features_that_are_not_finite_do_not_betray_their_image(node, monkeypatch, tmp_path):
    forward = Backbone.forward
    monkeypatch.setenv("FEDWIN_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(Backbone, "forward", lambda *given: forward(*given) * np.inf)
    assert node.ask(SUMS).statistics["a"].isfinite().all()
    node.agrees(consents=["expose_private_images"])
    assert node.ask(SUMS, epsilon=None) == "see the site's log" and "not finite" in node.log()


def test_a_run_of_probes_states_its_unit_and_its_cost(simulate, backbone, patients, tmp_path):
    shared = f"data.sites={{a:{{path:{patients}}}}}"
    keys = ["method=probe", "privacy.epsilon=30", f"probe.model={backbone}", shared, "num_clients=1"]
    spent = simulate(tmp_path, *keys).summary()["sites"]["a"]["privacy"]
    assert (spent["unit"], spent["steps"]) == ("patient", 0) and 29.9 < spent["epsilon"] <= 30
