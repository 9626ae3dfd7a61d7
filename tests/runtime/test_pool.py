"""Scheduling, with workers whose jobs end when the test says so."""

import contextlib
from concurrent.futures import Future

import pytest
import torch
from flwr.app import Context, Message, RecordDict

from fedwin.clients.folder import ContextFolder
from fedwin.clients.setup import Setup
from fedwin.errors import UserError
from fedwin.runtime import grid as simulated
from fedwin.runtime import pool
from fedwin.runtime.grid import CarryingGrid, SimulationGrid
from fedwin.runtime.pool import Pool, Worker, WorkerLost

SIZES = {"a": 10, "b": 30, "c": 20}


@pytest.fixture(autouse=True)
def no_waiting(monkeypatch):
    monkeypatch.setattr(pool, "PATIENCE", 0)


class Manual(Worker):
    def __init__(self):
        super().__init__("cpu")
        self.started, self.restarts = [], 0

    def submit(self, function, device, message, context):
        self.message, self.context, self.future = message, context, Future()
        self.started.append(f"{Setup.of(context).name}{message.metadata.group_id}")
        return self.future

    def finish(self, files=None):
        after = Context(1, 1, {}, RecordDict(), {})
        for name, content in (files or {}).items():
            ContextFolder(after).write(name, content)
        self.future.set_result((Message(RecordDict(), reply_to=self.message), after.state))

    def die(self):
        self.future.set_exception(WorkerLost("was killed by signal 9"))

    def restart(self):
        self.restarts += 1


def grid_on(*workers):
    return SimulationGrid([Setup(name=name) for name in SIZES], Pool(workers), SIZES)


def ask(grid, clients, number=1):
    nodes = {node.name: node.node_id for node in grid.get_nodes()}
    ids = grid.push_messages(
        [Message(RecordDict(), nodes[c], "train", group_id=str(number)) for c in clients]
    )
    assert grid.pull_messages(ids) == []
    return ids


def answered(grid, ids):
    """The second look starts the jobs that the first made room for."""
    replies = grid.pull_messages(ids) + grid.pull_messages(ids)
    return [reply.metadata.reply_to_message_id for reply in replies]


def test_a_free_worker_takes_the_largest_client():
    first, second = Manual(), Manual()
    grid = grid_on(first, second)
    ids = ask(grid, "abc")
    second.finish()
    assert answered(grid, ids) == [ids[2]]
    assert (first.started, second.started) == (["b1"], ["c1", "a1"])


def test_a_late_client_finishes_before_its_next_job_and_its_late_reply_is_dropped():
    late, other = Manual(), Manual()
    grid = grid_on(late, other)
    ask(grid, "b")
    ids = ask(grid, "b", 2)
    assert (late.started, other.started) == (["b1"], [])
    late.finish()
    assert answered(grid, ids) == []
    late.finish()
    assert answered(grid, ids) == ids
    assert late.started == ["b1", "b2"]


def test_a_job_that_missed_its_deadline_in_the_queue_never_starts():
    worker = Manual()
    grid = grid_on(worker)
    ask(grid, "ab")
    ids = ask(grid, "a", 2)
    worker.finish()
    answered(grid, ids)
    assert worker.started == ["b1", "a2"]


def test_a_lost_job_is_repeated_once():
    worker = Manual()
    grid = grid_on(worker)
    ids = ask(grid, "a")
    worker.die()
    assert answered(grid, ids) == []
    assert (worker.restarts, worker.started) == (1, ["a1", "a1"])
    worker.die()
    with pytest.raises(UserError, match="same job for a: the second was killed by signal 9"):
        grid.pull_messages(ids)


def test_a_late_job_that_is_lost_gives_way_to_the_next(caplog):
    worker = Manual()
    grid = grid_on(worker)
    ask(grid, "a")
    ids = ask(grid, "a", 2)
    worker.die()
    assert answered(grid, ids) == []
    assert (worker.restarts, worker.started) == (1, ["a1", "a2"])
    assert "signal 9, after the deadline" in caplog.text


def test_carried_files_come_from_the_folder_and_are_saved_before_the_reply_is_seen(tmp_path):
    (tmp_path / "state").mkdir()
    (tmp_path / "state" / "old").write_bytes(b"1")
    worker = Manual()
    grid = CarryingGrid([Setup(name="a", folder=str(tmp_path))], Pool([worker]), SIZES)
    ids = ask(grid, "a")
    assert Setup.of(worker.context).folder is None
    assert dict(ContextFolder(worker.context).files) == {"state/old": b"1"}
    worker.finish({"state/new": b"2"})
    assert answered(grid, ids) == ids
    assert {path.name: path.read_bytes() for path in tmp_path.glob("state/*")} == {"new": b"2"}
    ask(grid, "a", 2)
    assert dict(ContextFolder(worker.context).files) == {"state/new": b"2"}


def test_a_client_computes_on_its_workers_device(monkeypatch):
    selected = []
    monkeypatch.setattr(torch.cuda, "device", lambda name: selected.append(name) or contextlib.nullcontext())
    monkeypatch.setattr(simulated, "client_app", lambda message, context: Setup.of(context).device)
    context = Context(1, 2, Setup(name="a").node_config(), RecordDict(), {})
    assert simulated.answer_on("cuda:1", None, context)[0] == "cuda:1"
    assert selected == ["cuda:1"]
    assert Setup.of(context).device == "auto"
