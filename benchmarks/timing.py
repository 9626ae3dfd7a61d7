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


HEADING = f"{'work':<46}{'threads':>8}{'ms':>10}{'baseline':>10}{'ratio':>8}{'at most':>9}"


def format_row(name: str, threads: int | str, ratio: Ratio, target: float) -> str:
    """A line under `HEADING`."""
    return (
        f"{name:<46}{threads:>8}{1e3 * ratio.seconds:>10.2f}{1e3 * ratio.baseline_seconds:>10.2f}"
        f"{ratio.value:>8.3f}{target:>9.2f}  {'met' if ratio.value <= target else 'MISSED'}"
    )
