"""A run that starts without one of its training sites. Here the sites are simulated, and one is hidden."""

import pytest
import torch
from support import tap

from fedwin.clients.folder import SiteFolder
from fedwin.federation import protocol
from fedwin.federation.protocol import Packet
from fedwin.federation.tensors import under
from fedwin.runtime.grid import SimulationGrid
from fedwin.store.checkpoint import load_checkpoint
from fedwin.strategies import rounds
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.rounds import unscored

LATE = "hospital_02"


@pytest.fixture
def run_without(simulate, tmp_path, monkeypatch):
    """The site connects once the others have validated the round `until`."""

    def run(until, *keys, change=None):
        seen, nodes = tap(monkeypatch, change), SimulationGrid.get_nodes

        def connected(grid):
            come = any((one.kind, one.request.header.round) == (protocol.VALIDATE, until) for one in seen)
            return [node for node in nodes(grid) if come or node.name != LATE]

        monkeypatch.setattr(SimulationGrid, "get_nodes", connected)
        monkeypatch.setattr(rounds, "Attendance", lambda *_, **__: Attendance(start_with=2))
        return simulate(tmp_path / "run", "min_sites=2", *keys), seen

    return run


def test_a_late_site_gets_a_share_where_the_method_remembers_shares(run_without):
    folder, _ = run_without(1, "method=ga")
    assert load_checkpoint(folder.path).latest.values["shares"][LATE] == pytest.approx(0.25, abs=0.03)
    assert folder.summary()["sites"][LATE]["role"] == "train"


def test_a_late_site_joins_the_secure_sums_and_the_bank(run_without):
    folder, _ = run_without(1, "num_clients=4", "privacy.secure_aggregation=true")
    state = load_checkpoint(folder.path)
    assert state.latest.accepted == {f"hospital_0{number}": 2 for number in range(1, 5)}
    assert state.notes == [
        f"The run starts without {LATE}.",
        f"{LATE} was absent at the start, and takes part from round 2.",
    ]
    assert folder.summary()["sites"][LATE]["score"] is not None


def test_scaffolds_control_variate_stays_the_mean_of_the_sites(run_without):
    folder, _ = run_without(1, "method=scaffold")
    state, roster = load_checkpoint(folder.path), folder.roster()
    images = {name: facts["train_images"] for name, facts in state.sites.items()}
    own = {name: SiteFolder(folder.site(name)).state(roster.run_id, 2).memory for name in images}
    assert LATE in own
    for key, found in under("control_variates", state.latest.tensors).items():
        torch.testing.assert_close(found, sum(images[n] * own[n][key] for n in own) / sum(images.values()))


def test_a_late_site_that_does_not_fit_never_trains(run_without):
    def real(one):
        if (one.client, one.kind) == (LATE, protocol.DESCRIBE):
            sites = {LATE: one.reply.header.sites[LATE].model_copy(update={"synthetic": False})}
            return Packet(one.reply.header.model_copy(update={"sites": sites}))

    folder, seen = run_without(1, "method=fedavg", change=real)
    assert {one.client for one in seen if one.kind == protocol.TRAIN} == {"hospital_01", "hospital_03"}
    assert [note for note in folder.summary()["notes"] if "not taken in" in note] == [
        f"A site was not taken in: {LATE}: its images are real, and the others' are not.",
    ]


def test_a_site_that_never_came_can_be_scored_later_as_an_unseen_one(run_without):
    folder, _ = run_without(None, "method=fedavg", "rounds=1")
    assert folder.summary()["sites"][LATE]["role"] == "unseen"
    assert f"The run starts without {LATE}." in folder.summary()["notes"]
    assert unscored(folder) == [LATE]
