"""Real worker processes."""

import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from runtime import faults

from fedwin.errors import UserError
from fedwin.runtime import simulation
from fedwin.runtime.local import launch
from fedwin.runtime.local.processes import local_workers
from fedwin.store.run_folder import RunFolder

forks = pytest.mark.skipif(
    sys.platform != "linux" or torch.accelerator.is_available(), reason="workers are never forked here"
)
ENVIRONMENT = {"PYTHONPATH": str(Path(__file__).parents[1])}

# It has no `__main__` guard, and its network is its own.
SCRIPT = """
import sys
from fedwin.models.small import SmallNet
from fedwin.simulate import main

class Own(SmallNet):
    pass

print("script ran")
sys.exit(main(["model._target_=__main__.Own", *sys.argv[1:]]))
"""


@pytest.fixture
def stalled(tiny, in_process, tmp_path):
    """Start a script's run, and give it once a worker is stuck in training, with its workers' ids."""
    (tmp_path / "script.py").write_text(SCRIPT)
    orders = tmp_path / "orders"
    arguments = [*tiny, *faults.arguments(orders), "workers=2", f"out={tmp_path / 'run'}"]
    (orders / "stall").touch()
    driver = subprocess.Popen(
        [sys.executable, tmp_path / "script.py", *arguments],
        env=os.environ | ENVIRONMENT,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    workers = []
    with driver:
        try:
            faults.eventually(lambda: faults.takers(orders) or driver.poll() is not None)
            assert driver.poll() is None, driver.stdout.read()
            workers += map(int, Path(f"/proc/{driver.pid}/task/{driver.pid}/children").read_text().split())
            assert len(workers) == 2
            assert faults.takers(orders)[0] in workers
            yield driver, workers
        finally:
            driver.kill()
            for pid in filter(faults.alive, workers):
                os.kill(pid, signal.SIGKILL)


@forks
def test_workers_end_with_a_killed_driver_and_never_hold_its_lock(stalled, tmp_path):
    driver, workers = stalled
    for pid in workers:
        assert ".lock" not in {path.resolve().name for path in Path(f"/proc/{pid}/fd").iterdir()}
    driver.kill()
    driver.wait()
    with RunFolder(tmp_path / "run").lock():
        assert faults.eventually(lambda: not any(map(faults.alive, workers)))


@forks
def test_ctrl_c_prints_no_traceback(stalled):
    driver, workers = stalled
    os.killpg(driver.pid, signal.SIGINT)
    output = driver.communicate(timeout=300)[0]
    assert driver.returncode == 130
    assert "Traceback" not in output
    assert output.count("script ran") == 1
    assert not any(map(faults.alive, workers))


@forks
def test_a_dead_worker_is_replaced_and_changes_nothing(simulate, assert_same, tmp_path, monkeypatch, caplog):
    """The first workers are forked and the replacement is a new interpreter, so both kinds train."""
    monkeypatch.setattr(simulation, "may_fork", lambda threads: True)
    arguments = faults.arguments(tmp_path / "orders")
    (tmp_path / "orders" / "die").touch()
    assert_same(simulate(tmp_path / "run", "workers=2", *arguments))
    assert "exited with status 9. A new one repeats its job" in caplog.text


@forks
def test_a_stuck_client_is_left_behind_at_the_deadline(first_round, resume, tmp_path, monkeypatch):
    """The deadline falls once every other client has replied."""
    from fedwin.strategies import release, rounds

    def send(grid, messages, deadline):
        waiting, replies = set(grid.push_messages(messages)), []
        while len(replies) < len(waiting) - 1:
            replies += grid.pull_messages(waiting)
        return replies

    first_round(tmp_path / "run", *faults.arguments(tmp_path / "orders"))
    (tmp_path / "orders" / "stall").touch()
    monkeypatch.setattr(simulation, "may_fork", lambda threads: True)
    for module in (rounds, release):
        monkeypatch.setattr(module, "send", send)
    notes = resume(tmp_path / "run", "workers=2").summary()["notes"]
    assert any("did not reply before the deadline" in note for note in notes)
    assert not faults.alive(faults.takers(tmp_path / "orders")[0])


@forks
def test_workers_start_inside_another_pools_worker(simulate, assert_same, tmp_path):
    arguments = (tmp_path / "run", "workers=3")
    outer = multiprocessing.get_context("fork").Process(target=simulate, args=arguments, daemon=True)
    outer.start()
    outer.join(300)
    outer.kill()
    assert outer.exitcode == 0
    assert_same(RunFolder(tmp_path / "run"))


def test_a_new_interpreter_ends_when_its_pipe_closes():
    with launch.spawn("") as worker:
        worker.stdin.close()
        assert worker.wait(300) == 0


def test_a_worker_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(launch, "_BOOTSTRAP", "raise SystemExit(3)")
    with pytest.raises(UserError, match="exited with status 3 as it started"), local_workers(["cpu"], False):
        pass


def test_nothing_is_forked_beside_openmp_a_gpu_or_another_thread(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
    assert launch.may_fork(1)
    assert not launch.may_fork(2)
    for owner, name, value in [
        (sys, "platform", "darwin"),
        (torch.accelerator, "is_available", lambda: True),
        (threading, "enumerate", lambda: [threading.Thread()]),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert not launch.may_fork(1)


def test_a_plug_in_that_new_interpreters_cannot_import_is_refused(simulate, tmp_path):
    with pytest.raises(UserError, match=r"Workers cannot import __main__\.Own"):
        simulate(tmp_path / "run", "workers=2", "threads=2", "model._target_=__main__.Own")
