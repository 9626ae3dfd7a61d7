"""A study's runs on GPUs: each on a lane of this process, where its sites take turns."""

import dataclasses
import logging
import queue
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedwin.configs.schema import RunConfig
from fedwin.devices.lanes import THREAD_NAME, Lane, open_lanes
from fedwin.devices.memory import OutOfMemory, short_of_memory
from fedwin.runtime.local.placement import memory_advice
from fedwin.store.study_folder import RunKey
from fedwin.workflows.study.pool import Ended, Progress, attempt


def run_on_lanes(
    jobs: dict[RunKey, RunConfig], devices: list[str], folder: Path
) -> Generator[tuple[RunKey, Progress | Ended], None, None]:
    """As `run_jobs`. A lack of memory ends the study, since the runs that remain would meet it too."""
    events: queue.SimpleQueue[tuple[RunKey, Progress | Ended | BaseException]] = queue.SimpleQueue()
    waiting, running, thread = deque(jobs), {}, threading.local()

    def run(job: RunKey, device: str) -> None:
        thread.job = job
        try:
            with short_of_memory(memory_advice(jobs[job], len(devices), folder, "run")):
                events.put((job, attempt(dataclasses.replace(jobs[job], device=device), passing=OutOfMemory)))
        except BaseException as error:
            events.put((job, error))

    def begin(lane: Lane) -> None:
        if waiting:
            running[job := waiting.popleft()] = lane
            lane.submit(run, job, lane.device)

    with _logs_as_progress(lambda step: events.put((thread.job, step))), open_lanes(devices) as lanes:
        for lane in lanes:
            begin(lane)
        while running:
            job, event = events.get()
            if isinstance(event, BaseException):
                raise event
            if isinstance(event, Ended):
                begin(running.pop(job))
            yield job, event


@contextmanager
def _logs_as_progress(report: Callable[[Progress], None]) -> Iterator[None]:
    """Of what a lane logs, only what concerns the GPU is shown. A run's notes stand in its summary."""

    def shown(record: logging.LogRecord) -> bool:
        return not str(record.threadName).startswith(THREAD_NAME) or record.name.startswith("fedwin.devices")

    class Forward(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            if not shown(record) and (progress := getattr(record, "progress", None)):
                report(Progress(*progress))

    logger, forward = logging.getLogger("fedwin"), Forward()
    handlers = [*logger.handlers, *logging.getLogger().handlers]
    for handler in handlers:
        handler.addFilter(shown)
    logger.addHandler(forward)
    try:
        yield
    finally:
        logger.removeHandler(forward)
        for handler in handlers:
            handler.removeFilter(shown)
