"""Ratios of run times, from interleaved runs, so that a machine's drift affects every side alike."""

import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

Work = Callable[[], object]


@dataclass(frozen=True)
class Ratio:
    """Median seconds of the work and of its fastest baseline, and the median of their ratio by turn."""

    seconds: float
    baseline_seconds: float
    value: float
    turns: int
    megabytes: float | None = None  # the peak of each side, where they run in processes of their own
    baseline_megabytes: float | None = None


def interleaved_ratio(
    work: Work,
    baselines: Sequence[Work],
    *,
    seconds: float = 5.0,
    fewest_turns: int = 5,
    warm_up: int = 1,
    wait: Work = lambda: None,
    clock: Callable[[], float] = time.perf_counter,
) -> Ratio:
    """Run everything once a turn, in rotating order, for about `seconds`.

    `wait` is called before each reading of the clock: give it `torch.cuda.synchronize` on a GPU.
    """
    sides = [work, *baselines]
    for side in sides * warm_up:
        side()
    times: list[list[float]] = [[] for _ in sides]
    deadline, turns = time.perf_counter() + seconds, 0
    while turns < fewest_turns or time.perf_counter() < deadline:
        for place in range(len(sides)):
            index = (turns + place) % len(sides)
            wait()
            start = clock()
            sides[index]()
            wait()
            times[index].append(clock() - start)
        turns += 1
    own, fastest = times[0], min(times[1:], key=statistics.median)
    value = statistics.median(mine / theirs for mine, theirs in zip(own, fastest, strict=True))
    return Ratio(statistics.median(own), statistics.median(fastest), value, turns)


HEADING = f"{'work':<66}{'seconds':>9}{'against':>9}{'ratio':>7}{'MB':>7}{'against':>9}{'at most':>9}"


def format_row(name: str, ratio: Ratio, target: float | None = None) -> str:
    """A line under `HEADING`."""
    own, other = (
        "" if peak is None else f"{peak:.0f}" for peak in (ratio.megabytes, ratio.baseline_megabytes)
    )
    line = (
        f"{name:<66}{ratio.seconds:>9.3g}{ratio.baseline_seconds:>9.3g}{ratio.value:>7.2f}{own:>7}{other:>9}"
    )
    if target is None:
        return line.rstrip()
    return f"{line}{target:>9.2f}  {'met' if ratio.value <= target else 'MISSED'}"
