"""How long the rest of a study will take."""

import time
from collections.abc import Callable

import numpy as np

from fedwin.store.study_folder import RunKey


class TimeLeft:
    """A method's finished runs time its others. Until one has finished, rounds in progress do."""

    def __init__(self, jobs: list[RunKey], workers: int, clock: Callable[[], float] = time.monotonic) -> None:
        self.left, self.workers, self.clock = set(jobs), workers, clock
        self.starts: dict[RunKey, tuple[float, float]] = {}  # when a run was first seen, and how far it was
        self.done: dict[RunKey, float] = {}
        self.seconds: dict[RunKey, float] = {}  # of a whole run, measured or extrapolated

    def advance(self, job: RunKey, fraction: float) -> None:
        since, start = self.starts.setdefault(job, (self.clock(), fraction))
        self.done[job] = fraction
        if fraction > start:
            self.seconds[job] = (self.clock() - since) / (fraction - start)

    def end(self, job: RunKey, finished: bool) -> None:
        if finished:
            self.advance(job, 1)
        else:
            self.seconds.pop(job, None)
        self.left.discard(job)

    def remaining(self) -> float | None:
        """Seconds, or None while nothing has been timed."""
        if not self.seconds:
            return None
        timed: dict[str, list[float]] = {}
        for job, seconds in self.seconds.items():
            timed.setdefault(job.method, []).append(seconds)
        typical = {method: float(np.median(values)) for method, values in timed.items()}
        other = float(np.mean(list(typical.values())))
        work = [typical.get(job.method, other) * (1 - self.done.get(job, 0)) for job in self.left]
        return max([sum(work) / self.workers, *work])
