"""Real worker processes."""

import functools
import logging
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from pathlib import Path

import joblib
import pytest
import torch
from runtime import faults

from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.models.small import SmallNet
from fedwin.runtime import simulation
from fedwin.runtime.pool import Job, Pool, WorkerLost
from fedwin.runtime.processes import ProcessWorker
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
BUSY_SCRIPT = """
import os, time
from fedwin.runtime.processes import ProcessWorker

worker = ProcessWorker("cpu", fork=False)
pid = worker.submit(os.getpid).result()
job = worker.submit(time.sleep, 600)
print(pid, flush=True)
job.result()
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
    monkeypatch.setattr(simulation, "_may_fork", lambda configs: True)
    arguments = faults.arguments(tmp_path / "orders")
    (tmp_path / "orders" / "die").touch()
    assert_same(simulate(tmp_path / "run", "workers=2", *arguments))
    assert "exited with status 9. A new one repeats its job" in caplog.text


@forks
def test_a_stuck_client_is_left_behind_at_the_deadline(first_round, resume, tmp_path, monkeypatch):
    """The deadline falls once every other client has replied."""
    from fedwin.strategies import exchange

    def send(grid, messages, deadline):
        waiting, replies = set(grid.push_messages(messages)), []
        while len(replies) < len(waiting) - 1:
            replies += grid.pull_messages(waiting)
        return replies

    first_round(tmp_path / "run", *faults.arguments(tmp_path / "orders"))
    (tmp_path / "orders" / "stall").touch()
    monkeypatch.setattr(simulation, "_may_fork", lambda configs: True)
    monkeypatch.setattr(exchange, "send", send)
    notes = resume(tmp_path / "run", "workers=2").summary()["notes"]
    assert any("did not reply before the deadline" in note for note in notes)
    assert not faults.alive(faults.takers(tmp_path / "orders")[0])


@forks
def test_a_daemonic_caller_does_the_work_itself(simulate, assert_same, tmp_path):
    arguments = (tmp_path / "run", "workers=3")
    outer = multiprocessing.get_context("fork").Process(target=simulate, args=arguments, daemon=True)
    outer.start()
    outer.join(300)
    outer.kill()
    assert outer.exitcode == 0
    assert_same(RunFolder(tmp_path / "run"))


def test_workers_start_inside_a_worker_of_joblib():
    def nested():
        with simulation.local_pool(["cpu"], [compose(RunConfig)]) as pool:
            return pool.workers[0].submit(os.getppid).result() == os.getpid()

    with joblib.externals.loky.ProcessPoolExecutor(1) as outer:
        assert outer.submit(nested).result()


def test_a_new_interpreter_ends_with_a_killed_driver_and_never_runs_its_script(tmp_path):
    (tmp_path / "script.py").write_text(BUSY_SCRIPT)
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], stdout=subprocess.PIPE) as driver:
        worker = int(driver.stdout.readline())
        driver.kill()
        assert faults.eventually(lambda: not faults.alive(worker), 60)


def test_a_worker_that_cannot_start_is_an_error(monkeypatch):
    monkeypatch.setattr(simulation, "_may_fork", lambda configs: False)
    monkeypatch.setattr(simulation, "load_training_code", functools.partial(os._exit, 3))
    with (
        pytest.raises(UserError, match="exited with status 3 as it started"),
        simulation.local_pool(["cpu"], []),
    ):
        pass


@pytest.fixture
def worker():
    with ProcessWorker("cpu", fork=False) as worker:
        yield worker


def test_a_worker_that_dies_while_idle_fails_its_next_job(worker):
    os.kill(worker.submit(os.getpid).result(), signal.SIGKILL)
    for _ in range(2):  # before the executor has noticed, and after
        with pytest.raises(WorkerLost, match="was killed by signal 9"):
            worker.result(worker.submit(os.getpid))


def test_a_worker_that_dies_in_mid_reply_is_lost(worker):
    def half_a_reply():
        def send(pipe, content):
            os.write(pipe.fileno(), (1000).to_bytes(4, "big"))
            os._exit(7)

        multiprocessing.connection.Connection.send_bytes = send

    with pytest.raises(WorkerLost, match="exited with status 7"):
        future = worker.submit(half_a_reply)
        future.exception(60)
        worker.result(future)


def test_a_worker_that_grows_stays_resident(worker):
    """loky replaces a worker that has grown by 300 MB, and looks once a second."""
    first = worker.submit(os.getpid).result()
    worker.submit(exec, "import sys, time; sys.model = b'x' * 400_000_000; time.sleep(1.1)").result()
    assert worker.submit(os.getpid).result(60) == first


def test_a_workers_log_reaches_the_driver(worker, caplog):
    pool = Pool([worker])
    pool.submit(Job("a", lambda device: logging.getLogger("fedwin.site").warning("on %s", device), ()))
    while not pool.step():
        pass
    assert caplog.messages == ["on cpu"]


def test_nothing_is_forked_beside_openmp_a_gpu_or_another_thread(monkeypatch):
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(threading, "enumerate", lambda: [threading.current_thread()])
    one, two = ([compose(RunConfig, [f"threads={threads}"])] for threads in (1, 2))
    assert simulation._may_fork(one)
    assert not simulation._may_fork(two)
    for owner, name, value in [
        (sys, "platform", "darwin"),
        (torch.accelerator, "is_available", lambda: True),
        (threading, "enumerate", lambda: [threading.Thread()]),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, name, value)
            assert not simulation._may_fork(one)


def test_a_plug_in_that_new_interpreters_cannot_import_stays_in_this_process(
    simulate, tmp_path, monkeypatch, caplog
):
    monkeypatch.setattr(sys.modules["__main__"], "Own", SmallNet, raising=False)
    assert simulate(tmp_path / "run", "workers=2", "threads=2", "model._target_=__main__.Own").finished
    assert "Workers cannot import __main__.Own unless it is in a module" in caplog.text


def test_a_missing_extra_is_named_before_the_folder_is_made(simulate, tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(UserError, match=r"pip install 'fedwin\[ray\]'"):
        simulate(tmp_path / "run", "runtime=ray")
    assert not (tmp_path / "run").exists()
