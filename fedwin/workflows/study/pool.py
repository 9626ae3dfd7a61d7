"""Resident worker processes, each doing one run at a time. One that dies loses only its own run."""

import contextlib
import dataclasses
import logging
import multiprocessing
import os
import signal
import sys
import threading
import traceback
from collections import deque
from collections.abc import Generator
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, cast

from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.store.study_folder import Job
from fedwin.workflows.run import run_simulation


@dataclass(frozen=True)
class Progress:
    round: int
    rounds: int


@dataclass(frozen=True)
class Ended:
    error: str | None = None
    details: str = ""


def run_jobs(
    jobs: dict[Job, RunConfig], devices: list[str]
) -> Generator[tuple[Job, Progress | Ended], None, None]:
    """Do the jobs in order, with a worker for each entry of `devices`, and yield what happens."""
    waiting, workers = deque(jobs), [_Worker(device) for device in devices]
    try:
        while True:
            for worker in workers:
                if worker.job is None and waiting:
                    job = waiting.popleft()
                    worker.begin(job, jobs[job])
            if not (busy := {worker.pipe: (worker, worker.job) for worker in workers if worker.job}):
                return
            for pipe in wait(list(busy)):
                worker, job = busy[cast(Connection, pipe)]
                yield job, worker.receive()
    finally:
        for worker in workers:
            worker.stop()


class _Worker:
    pipe: Connection

    def __init__(self, device: str) -> None:
        self.device = device
        self.job: Job | None = None
        self.process: Any = None

    def begin(self, job: Job, config: RunConfig) -> None:
        if self.process is None or not self.process.is_alive():
            self.stop()
            context = _context()
            self.pipe, theirs = context.Pipe()
            self.process = context.Process(target=_serve, args=(theirs, dict(os.environ)), daemon=True)
            self.process.start()
            theirs.close()
        self.job = job
        with contextlib.suppress(OSError):  # if it has just died, `receive` says so
            self.pipe.send(dataclasses.replace(config, device=self.device))

    def receive(self) -> Progress | Ended:
        try:
            event = self.pipe.recv()
        except (EOFError, OSError):
            self.process.join()
            advice = " If memory ran out, lower workers=." if self.process.exitcode == -9 else ""
            event = Ended(f"its process died with exit code {self.process.exitcode}.{advice}")
        if isinstance(event, Ended):
            self.job = None
            if event.details:  # after an unexpected error, the next run gets a fresh process
                self.stop()
        return event

    def stop(self) -> None:
        if self.process is not None:
            self.process.kill()
            self.process.join()
            self.pipe.close()
            self.process = None


def _context() -> Any:
    """On Linux, workers fork from one clean process that has done the imports."""
    if sys.platform != "linux":
        return multiprocessing.get_context("spawn")
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "sklearn.metrics"])
    return context


class _Forward(logging.Handler):
    def __init__(self, pipe: Connection) -> None:
        super().__init__()
        self.pipe = pipe

    def emit(self, record: logging.LogRecord) -> None:
        if progress := getattr(record, "progress", None):
            self.pipe.send(Progress(*progress))


def _serve(pipe: Connection, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the driver decides what Ctrl-C stops
    threading.Thread(target=_die_with_driver, daemon=True).start()
    logger = logging.getLogger("fedwin")
    logger.addHandler(_Forward(pipe))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    with contextlib.suppress(EOFError, OSError):
        while True:
            pipe.send(attempt(pipe.recv()))


def attempt(config: RunConfig, passing: type[Exception] | tuple[()] = ()) -> Ended:
    try:
        run_simulation(config, plots=False)
    except passing:
        raise
    except UserError as error:
        return Ended(str(error))
    except Exception as error:
        return Ended(f"{type(error).__name__}: {error}", traceback.format_exc())
    return Ended()


def _die_with_driver() -> None:
    if driver := multiprocessing.parent_process():
        driver.join()
        os._exit(1)
