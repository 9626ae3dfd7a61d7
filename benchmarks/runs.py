"""What a whole run costs: against plain Flower, outside training, and as hospitals are added.

Run `python -m benchmarks.runs` on an idle Linux machine. Every run is a new process, with the synthetic
images drawn beforehand.
"""

import argparse
import dataclasses
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from statistics import median

from benchmarks.timing import interleaved_ratio
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig

HEADING = f"{'work':<52}{'threads':>8}{'measured':>12}{'against':>12}{'ratio':>8}{'at most':>9}"
ROOT = Path(__file__).resolve().parents[1]


@dataclass(frozen=True)
class Row:
    name: str
    measured: float
    against: float
    unit: str
    target: float | None = None
    paired: float | None = None  # the median ratio of interleaved runs

    def line(self, threads: int) -> str:
        ratio = self.paired or self.measured / self.against
        sides = "".join(f"{f'{value:.1f} {self.unit}':>12}" for value in (self.measured, self.against))
        text = f"{self.name:<52}{threads:>8}{sides}{ratio:>8.2f}"
        if self.target is None:
            return text
        return f"{text}{self.target:>9.2f}  {'met' if ratio <= self.target else 'MISSED'}"


@dataclass(frozen=True)
class Span:
    process: str
    kind: str
    start: float
    end: float


@dataclass(frozen=True)
class Bench:
    folder: Path
    keys: list[str]
    rounds: int | None
    turns: int

    def settings(self, *keys: str) -> RunConfig:
        return compose(RunConfig, [*self.keys, *keys])

    def draw(self, *keys: str) -> None:
        from fedwin.data import Preprocessing, open_federation

        config = self.settings(*keys)
        federation = open_federation(
            config.data, seed=config.seed, num_clients=config.num_clients, held_out=[]
        )
        for site in (federation.train | federation.unseen).values():
            site.images(Preprocessing.of(config.data))

    def simulate(self, *keys: str, watch: bool = False, **variables: str) -> float:
        out = tempfile.mkdtemp(dir=self.folder)
        return self.python(["-m", "fedwin.simulate", *self.keys, *keys, f"out={out}"], variables, watch)

    def probe(self, *keys: str, watch: bool = False) -> tuple[list[Span], float]:
        """A run's spans, in order of time, and with `watch` its peak memory."""
        spans = Path(tempfile.mkdtemp(dir=self.folder))
        peak = self.simulate(
            *keys, "model._target_=benchmarks.probe.SmallNet", watch=watch, BENCHMARK_PROBE=str(spans)
        )
        lines = (
            (path.name, *line.split()) for path in spans.iterdir() for line in path.read_text().splitlines()
        )
        found = (Span(process, kind, float(start), float(end)) for process, kind, start, end in lines)
        return sorted(found, key=lambda span: span.start), peak

    def python(self, arguments: list[str], variables: dict[str, str], watch: bool = False) -> float:
        """Run Python to its end, and with `watch` return the peak memory of its processes in MB."""
        log, peak = self.folder / "log", 0.0
        with (
            log.open("w") as file,
            subprocess.Popen(
                [sys.executable, *arguments], cwd=ROOT, env=os.environ | variables, stdout=file, stderr=file
            ) as process,
        ):
            while watch and process.poll() is None:
                peak = max(peak, anonymous_memory(process.pid))
                time.sleep(0.2)
        if process.returncode:
            raise SystemExit(f"python {' '.join(arguments)} failed:\n{log.read_text()[-3000:]}")
        return peak


def anonymous_memory(pid: int) -> float:
    """MB in a process and its descendants, with each page that they share counted once."""
    total = 0.0
    with suppress(OSError):  # it has just ended
        for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines():
            if line.startswith(("Pss_Anon:", "Pss_Shmem:")):
                total += int(line.split()[1]) * 1024 / 1e6
        for path in Path(f"/proc/{pid}/task").glob("*/children"):
            total += sum(anonymous_memory(int(child)) for child in path.read_text().split())
    return total


def warm_rounds(spans: list[Span]) -> list[tuple[float, float]]:
    """When each round began and the next did. The first, which loads code, is left out."""
    return list(pairwise(span.start for span in spans if span.kind == "round"))[1:]


def against_flower(bench: Bench) -> Iterator[Row]:
    """Wall time, from start to exit, of `fedwin.simulate num_clients=7 method=fedavg` and of the same job
    in `benchmarks.flower_app`. They take turns, and the ratio is the median over turns.
    """
    keys = ["num_clients=7", "method=fedavg", "train.optimizer=sgd", "data.augment.twice=false"]
    keys += [f"rounds={bench.rounds}"] if bench.rounds else []
    bench.draw(*keys)
    scores = bench.folder / "flower.json"

    def flower() -> None:
        scores.unlink(missing_ok=True)
        config = json.dumps(dataclasses.asdict(bench.settings(*keys)))
        program = "import fedwin, benchmarks.flower_app as app; app.main()"
        bench.python(["-c", program, str(scores)], {"BENCHMARK_CONFIG": config})
        if not scores.exists():
            raise SystemExit(f"The Flower app did not finish:\n{(bench.folder / 'log').read_text()[-3000:]}")

    ratio = interleaved_ratio(
        lambda: bench.simulate(*keys), [flower], seconds=0, fewest_turns=bench.turns, warm_up=0
    )
    yield Row(
        "FedAvg run, against plain Flower on Ray",
        ratio.seconds,
        ratio.baseline_seconds,
        "s",
        0.67,
        ratio.value,
    )


def overhead(bench: Bench) -> Iterator[Row]:
    """The share of a default run's round that its busiest worker spends neither training nor evaluating.

    Training is the steps and the forward pass that summarises the site; evaluation is the forward passes
    and the metrics. The busiest worker is found for each of the two. All else is overhead: messages,
    loading weights, saving states, checks, averaging, episodes and the checkpoint. Five rounds are timed,
    so one of them has episodes. A second line gives the share of the summaries.
    """
    bench.draw("num_clients=7")
    spans, _ = bench.probe("num_clients=7", f"rounds={bench.rounds or 7}")
    rounds, computing, summarising = warm_rounds(spans), 0.0, 0.0
    for start, end in rounds:
        for kinds in (("train", "summarise"), ("evaluate",)):
            inside = [span for span in spans if span.kind in kinds and start <= span.start < end]
            workers = (
                [span for span in inside if span.process == name] for name in {s.process for s in inside}
            )
            busiest = max(workers, key=seconds)
            computing += seconds(busiest)
            summarising += seconds([span for span in busiest if span.kind == "summarise"])
    total, scale = rounds[-1][1] - rounds[0][0], 1e3 / len(rounds)
    yield Row(
        "Outside training and evaluation, against the round",
        (total - computing) * scale,
        total * scale,
        "ms",
        0.1,
    )
    yield Row("  sites' summaries, counted as training", summarising * scale, total * scale, "ms")


def seconds(spans: list[Span]) -> float:
    return sum(span.end - span.start for span in spans)


def scaling(bench: Bench) -> Iterator[Row]:
    """70 hospitals against 7: the time of a round for each hospital, and the peak memory.

    Both runs have one worker, so that neither gains from filling the cores more evenly. Every hospital has
    64 images, a quarter of the usual, which makes overhead weigh more. Memory is sampled five times a second
    and leaves out mapped files: the images, and the libraries' code. The two take turns, and the ratio of
    times is the median over turns.
    """
    sizes = ["data.synthetic.min_images=64", "data.synthetic.max_images=64"]
    peaks = {70: 0.0, 7: 0.0}
    timed: list[float] = []  # each run adds its time for one hospital and round to the clock
    for hospitals in peaks:
        bench.draw(f"num_clients={hospitals}", *sizes)

    def run(hospitals: int, rounds: int) -> None:
        keys = [f"num_clients={hospitals}", *sizes, "workers=1", f"rounds={bench.rounds or rounds}"]
        spans, peak = bench.probe(*keys, watch=True)
        timed.append(median(end - start for start, end in warm_rounds(spans)) / hospitals)
        peaks[hospitals] = max(peaks[hospitals], peak)

    ratio = interleaved_ratio(
        lambda: run(70, 4),
        [lambda: run(7, 7)],
        seconds=0,
        fewest_turns=bench.turns,
        warm_up=0,
        clock=lambda: sum(timed),
    )
    name = "Time a hospital and round, 70 hospitals against 7"
    yield Row(name, 1e3 * ratio.seconds, 1e3 * ratio.baseline_seconds, "ms", 1.1, ratio.value)
    yield Row("Peak memory less images, 70 hospitals against 7", peaks[70], peaks[7], "MB", 1.5)


ROWS = {"flower": against_flower, "overhead": overhead, "scaling": scaling}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", default=[1], help="a hospital's threads")
    parser.add_argument("--only", choices=ROWS, nargs="+", default=list(ROWS))
    parser.add_argument("--rounds", type=int, help="of every run, at least 3; default: each row's own")
    parser.add_argument("--turns", type=int, default=2, help="of the Flower and scaling rows")
    options = parser.parse_args()
    if options.turns < 1 or (options.rounds is not None and options.rounds < 3):
        parser.error("give at least 1 turn and 3 rounds")
    print(HEADING)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("FEDWIN_CACHE", str(Path(folder, "cache")))
        for threads in options.threads:
            keys = [f"device={options.device}", f"threads={threads}"]
            bench = Bench(Path(folder), keys, options.rounds, options.turns)
            for name in options.only:
                for row in ROWS[name](bench):
                    print(row.line(threads), flush=True)


if __name__ == "__main__":
    main()
