"""Sharing jobs among resident workers. A job is a site's message, or a whole run of a study."""

import importlib
import logging
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import FIRST_COMPLETED, Executor, Future, wait
from dataclasses import dataclass
from typing import Any

from fedwin.loading import importing

PATIENCE = 0.25  # seconds that one step may wait for a job to end


class WorkerLost(Exception):
    """A worker has ended. The text completes the sentence "The worker ..."."""


class Worker(Executor):
    """An executor that does one job at a time on one device. This plain one does it in the calling thread."""

    def __init__(self, device: str) -> None:
        self.device = device

    def submit(self, function: Callable[..., Any], /, *arguments: Any, **keys: Any) -> Future:
        future: Future = Future()
        try:
            future.set_result(function(*arguments, **keys))
        except Exception as error:
            future.set_exception(error)
        return future

    def result(self, future: Future) -> Any:
        """Return what a job returned. Raise what it raised, or `WorkerLost`."""
        return future.result()

    def records(self) -> Iterable[logging.LogRecord]:
        """Return what the worker has logged in a process of its own since the last call."""
        return ()

    def restart(self) -> None:
        """Replace the worker's process, and wait until the new one is ready."""


def load_training_code() -> None:
    """Import what every job needs. An optimiser loads Dynamo, which would slow a worker's first round."""
    with importing():
        for name in ("fedwin.clients.app", "torch._dynamo"):
            importlib.import_module(name)


def log_here(record: logging.LogRecord) -> None:
    """Log a worker's record as if this process had made it."""
    if (logger := logging.getLogger(record.name)).isEnabledFor(record.levelno):
        logger.handle(record)


@dataclass
class Job:
    """The call `function(device, *arguments)`, and once it has ended, its `result` or its `error`."""

    key: Any
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    size: int = 0
    log: Callable[[logging.LogRecord], None] = log_here
    result: Any = None
    error: Exception | None = None


class Pool:
    """A free worker takes the largest job that waits, or the first of equals. Jobs of a key take turns."""

    def __init__(self, workers: Sequence[Worker]) -> None:
        self.workers = workers
        self._idle = list(workers)
        self._failed: set[Worker] = set()
        self._waiting: dict[Any, Job] = {}
        self._running: dict[Future, tuple[Job, Worker]] = {}

    def submit(self, job: Job) -> None:
        """Queue the job, in place of any with the same key that has not started."""
        self._waiting[job.key] = job

    def step(self) -> list[Job]:
        """Start what can start, wait briefly, and return the jobs that have ended."""
        self._start_jobs()
        done, _ = wait(self._running, PATIENCE, FIRST_COMPLETED)
        for job, worker in self._running.values():
            for record in worker.records():
                job.log(record)
        return [self._end(future) for future in done]

    def _start_jobs(self) -> None:
        busy = {job.key for job, _ in self._running.values()}
        startable = [job for job in self._waiting.values() if job.key not in busy]
        for job in sorted(startable, key=lambda job: -job.size)[: len(self._idle)]:
            del self._waiting[job.key]
            worker = self._idle.pop(0)
            if worker in self._failed:  # it may be dead, or hold a broken GPU context
                self._failed.remove(worker)
                worker.restart()
            self._running[worker.submit(job.function, worker.device, *job.arguments)] = job, worker

    def _end(self, future: Future) -> Job:
        job, worker = self._running.pop(future)
        self._idle.insert(0, worker)
        try:
            job.result, job.error = worker.result(future), None
        except Exception as error:
            job.error = error
            self._failed.add(worker)
        return job
