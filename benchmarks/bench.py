"""Timing whole processes, with their peak memory. Linux only."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.timing import Ratio

ROOT = Path(__file__).resolve().parents[1]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


Side = Callable[[], Cost]


@dataclass(frozen=True)
class Bench:
    """`folder` is for inputs and outputs, and `turns` says how often the slower jobs run."""

    folder: Path
    turns: int = 1

    def new(self, name: str = "out") -> Path:
        """A path that is not in use."""
        return Path(tempfile.mkdtemp(dir=self.folder), name)

    def python(self, *arguments: object, **variables: str) -> Cost:
        """Time Python from start to exit."""
        words, start = list(map(str, arguments)), time.perf_counter()
        with (
            (self.folder / "output").open("w") as output,
            (self.folder / "errors").open("w") as errors,
            subprocess.Popen(
                [sys.executable, *words], cwd=ROOT, env=os.environ | variables, stdout=output, stderr=errors
            ) as process,
            watching_memory(process.pid) as samples,
        ):
            process.wait()
            seconds = time.perf_counter() - start
        if process.returncode:
            raise SystemExit(
                f"python {' '.join(words)} failed:\n{(self.folder / 'errors').read_text()[-3000:]}"
            )
        return Cost(seconds, max(samples))

    def command(self, name: str, *keys: object) -> Cost:
        """Time one of fedwin's commands, with a new `out`."""
        suffix = {"predict": ".csv", "export": ".onnx", "check": ".png"}.get(name, "")
        return self.python("-m", f"fedwin.{name}", *keys, f"out={self.new('out' + suffix)}")

    def call(self, function: str, *arguments: object) -> tuple[Any, float]:
        """Return what `module.function(*arguments)` gives in a new process, and that one's peak memory."""
        module, _, name = function.rpartition(".")
        program = f"import json, fedwin, {module} as m; print(json.dumps(m.{name}(*{arguments!r})))"
        peak = self.python("-c", program).megabytes
        return json.loads((self.folder / "output").read_text().splitlines()[-1]), peak

    def self_timed(self, function: str, *arguments: object) -> Cost:
        """As `call`, for a function that returns the seconds of the part that counts."""
        return Cost(*self.call(function, *arguments))

    def ratio(self, work: Side, baseline: Side, turns: int | None = None) -> Ratio:
        """Run the two in turns, each first as often as the other, and take the median ratio."""
        own: list[Cost] = []
        other: list[Cost] = []
        for turn in range(turns or self.turns):
            for side, costs in [(work, own), (baseline, other)][:: -1 if turn % 2 else 1]:
                costs.append(side())
        value = statistics.median(a.seconds / b.seconds for a, b in zip(own, other, strict=True))
        seconds = (statistics.median(cost.seconds for cost in costs) for costs in (own, other))
        peaks = (max(cost.megabytes for cost in costs) for costs in (own, other))
        return Ratio(*seconds, value, len(own), *peaks)


def in_sequence(*costs: Cost) -> Cost:
    return Cost(sum(cost.seconds for cost in costs), max(cost.megabytes for cost in costs))


def anonymous_memory(pid: int) -> float:
    """MB in a process and its descendants, without mapped files. A page that they share counts once."""
    total = 0.0
    with suppress(OSError):  # it has just ended
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                total += int(line.split()[1]) * 1024 / 1e6
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(anonymous_memory(int(child)) for child in path.read_text().split())
    return total


@contextmanager
def watching_memory(pid: int) -> Iterator[list[float]]:
    """Sample `anonymous_memory`, as often as a fiftieth of one core allows."""
    samples, done = [anonymous_memory(pid)], threading.Event()

    def watch() -> None:
        pause = 0.05
        while not done.wait(pause):
            start = time.thread_time()
            samples.append(anonymous_memory(pid))
            pause = max(0.05, 50 * (time.thread_time() - start))

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield samples
    finally:
        done.set()
