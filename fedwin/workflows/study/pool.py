"""A study's runs on the local workers, one run a worker. A worker that dies loses only its own run."""

import dataclasses
import logging
import queue
import traceback
from collections import deque
from collections.abc import Callable, Generator
from concurrent.futures import Future
from dataclasses import dataclass

from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.runtime.local.launch import may_fork
from fedwin.runtime.local.processes import ProcessWorker, local_workers
from fedwin.runtime.local.warm_up import preload
from fedwin.runtime.pool import WorkerLost
from fedwin.store.study_folder import RunKey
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
    jobs: dict[RunKey, RunConfig], devices: list[str]
) -> Generator[tuple[RunKey, Progress | Ended], None, None]:
    """Do the jobs in order, with a worker for each entry of `devices`, and yield what happens."""
    if not jobs:
        return
    waiting = deque(jobs)
    events: queue.SimpleQueue[tuple[ProcessWorker, RunKey, Progress | Future]] = queue.SimpleQueue()

    def begin(worker: ProcessWorker, job: RunKey) -> None:
        config = dataclasses.replace(jobs[job], device=worker.device)
        future = worker.call(_in_worker, config, report=lambda step: events.put((worker, job, step)))
        future.add_done_callback(lambda done: events.put((worker, job, done)))

    if fork := may_fork(max(config.threads for config in jobs.values())):
        preload()
    with local_workers(devices[: len(jobs)], fork) as workers:
        for worker in workers:
            begin(worker, waiting.popleft())
        for _ in jobs:
            worker, job, event = events.get()
            while isinstance(event, Progress):
                yield job, event
                worker, job, event = events.get()
            try:
                ended = worker.result(event)
                unfit = bool(ended.details)  # after an unexpected error, the next run gets a fresh process
            except WorkerLost as lost:
                ended, unfit = Ended(f"its worker {lost}. If memory ran out, lower workers=."), True
            if waiting:
                if unfit:
                    worker.restart()
                begin(worker, waiting.popleft())
            yield job, ended


def _in_worker(config: RunConfig, report: Callable[[Progress], None]) -> Ended:
    """Of a run's log, only its progress goes on. Its notes stand in its summary."""

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if progress := getattr(record, "progress", None):
                report(Progress(*progress))

    logger = logging.getLogger("fedwin")
    logger.handlers, logger.propagate = [Forward()], False
    logger.setLevel(logging.INFO)
    return attempt(config)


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
