"""One round, private, secure or plain, against other libraries'. Each side has one process and thread."""

import logging
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

from benchmarks.bench import Bench
from benchmarks.timing import format_row
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig

COMMON = ["device=cpu", "workers=1", "train.optimizer=sgd", "data.augment.twice=false"]
COMMON += ["data.val_fraction=0", "data.synthetic.unseen=0"]
OWN = "benchmarks.rounds.round_seconds"


def sites_of(count: int, images: int) -> list[str]:
    return [f"num_clients={count}", *(f"data.synthetic.{end}_images={images}" for end in ("min", "max"))]


class Timed(Exception):
    """The rounds are over, and the run need not be scored."""


class Stopwatch(logging.Handler):
    """It reads the clock whenever the run has finished a round."""

    def __init__(self) -> None:
        super().__init__()
        self.marks: list[float] = []

    def emit(self, record: logging.LogRecord) -> None:
        done, rounds = getattr(record, "progress", (None, None))
        if done and record.name.startswith("fedwin.strategies"):
            self.marks.append(time.perf_counter())
            if done == rounds:
                raise Timed


def round_seconds(keys: list[str]) -> float:
    """The median time of a run's rounds after the first, with their checks, records and checkpoint."""
    from fedwin.workflows.run import run_simulation

    logger, watch = logging.getLogger("fedwin"), Stopwatch()
    logger.setLevel(logging.INFO)
    logger.addHandler(watch)
    with tempfile.TemporaryDirectory() as place, suppress(Timed):
        run_simulation(compose(RunConfig, [*keys, f"out={place}/run"]), plots=False)
    return statistics.median(end - start for start, end in pairwise(watch.marks))


def private(bench: Bench) -> Iterator[str]:
    for model, images, rounds in (("small", 64, 6), ("small", 640, 3), ("resnet18", 64, 2)):
        keys = [*COMMON, *sites_of(3, images), f"model={model}", "method=group_norm", f"rounds={rounds}"]
        keys += ["privacy.epsilon=8", "privacy.secure_aggregation=false"]
        peer = partial(bench.self_timed, "benchmarks.peers.opacus_loop.round_seconds", keys)
        ratio = bench.ratio(partial(bench.self_timed, OWN, keys), peer)
        yield format_row(f"Private round, {model}, 3 sites of {images} images / Opacus", ratio, 0.8)


def secure(bench: Bench) -> Iterator[str]:
    """A site trains ResNet-18 on one small batch, so a round is nearly all work on the weights."""
    flower = "benchmarks.peers.secagg.round_seconds"
    for count, rounds in ((7, 4), (50, 2)):
        keys = [*COMMON, *sites_of(count, 16), "model=resnet18", "method=fedavg", "data.image_size=32"]
        keys += [f"rounds={rounds}"]
        for masked, kind, peer, target in (
            (False, "Plain", "FedAvg", None),
            (True, "Secure", "SecAgg+", 0.5),
        ):
            own = [*keys, f"privacy.secure_aggregation={masked}"]
            ratio = bench.ratio(partial(bench.self_timed, OWN, own), partial(bench.self_timed, flower, own))
            yield format_row(f"{kind} round, ResNet-18, {count} sites / Flower's {peer}", ratio, target)
