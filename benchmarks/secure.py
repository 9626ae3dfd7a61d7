"""What secure aggregation costs: a round's CPU time against a plain round's, and the error in the weights.

    python -m benchmarks.secure [--turns 2] [--rounds 3] [key=value ...]

The server and seven synthetic sites run in this process. By default a site trains ResNet-18 on one batch of
32-pixel images. Masking costs the same however long a site trains, so the ratio errs high.
`--turns 1 num_clients=100` measures a large federation, in about 10 GB of memory.
"""

import argparse
import logging
import statistics
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from benchmarks.timing import HEADING, Ratio, format_row
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.federation.tensors import Tensors
from fedwin.store.checkpoint import load_checkpoint
from fedwin.workflows.run import run_simulation

TARGET = 1.3
KEYS = ["model=resnet18", "num_clients=7", "data.image_size=32", "workers=1", "device=cpu"]
KEYS += ["data.synthetic.min_images=20", "data.synthetic.max_images=20", "data.synthetic.unseen=0"]


class Timed(Exception):
    """The rounds are over, and the run need not be scored."""


class Stopwatch(logging.Handler):
    """It reads the CPU clock whenever the run reports its progress."""

    def __init__(self, run: Path) -> None:
        super().__init__()
        self.run, self.since = run, 0.0
        self.seconds: list[float] = []
        self.first: Tensors = {}

    def emit(self, record: logging.LogRecord) -> None:
        done, rounds = getattr(record, "progress", (None, None))
        if done:
            self.seconds.append(time.process_time() - self.since)
        if done == 1 and (state := load_checkpoint(self.run)):
            self.first = state.latest.weights
        if done and done == rounds:
            raise Timed
        if done is not None:
            self.since = time.process_time()


def timed(keys: list[str]) -> Stopwatch:
    logger = logging.getLogger("fedwin")
    logger.setLevel(logging.INFO)
    with tempfile.TemporaryDirectory() as place, suppress(Timed):
        logger.addHandler(watch := Stopwatch(Path(place, "run")))
        run_simulation(compose(RunConfig, [*keys, f"out={watch.run}"]), plots=False)
    logger.removeHandler(watch)
    return watch


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--turns", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3, help="the first warms up, and is not timed")
    parser.add_argument("keys", nargs="*")
    options = parser.parse_args()
    keys = [*KEYS, f"rounds={max(options.rounds, 2)}", *options.keys]
    seconds: dict[bool, list[float]] = {False: [], True: []}
    first = {}
    for turn in range(options.turns):
        for secure in (turn % 2 == 1, turn % 2 == 0):
            watch = timed([*keys, f"privacy.secure_aggregation={secure}"])
            seconds[secure] += watch.seconds[1:]
            first[secure] = watch.first
    paired = statistics.median(one / other for one, other in zip(seconds[True], seconds[False], strict=True))
    ratio = Ratio(statistics.median(seconds[True]), statistics.median(seconds[False]), paired, options.turns)
    print(HEADING, format_row("a secure round's CPU time, against a plain one", 1, ratio, TARGET), sep="\n")
    errors = {name: (tensor - first[False][name]).abs().max().item() for name, tensor in first[True].items()}
    worst = max(errors, key=lambda name: errors[name])
    typical = statistics.median(error for name, error in errors.items() if first[True][name].ndim > 1)
    print(f"After round 1 no number differs by more than {errors[worst]:.2g} (in {worst}).")
    print(f"In the median weight matrix, none differs by more than {typical:.2g}.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
