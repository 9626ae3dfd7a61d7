"""Whole runs and studies, from start to exit, against what they would take without fedwin."""

import dataclasses
import json
from collections.abc import Iterator
from functools import partial

from benchmarks import inputs
from benchmarks.bench import Bench, Cost, in_sequence
from benchmarks.timing import format_row
from fedwin.configs.compose import compose
from fedwin.configs.hub import Published
from fedwin.configs.schema import DEFAULT_BACKBONE, HUB, RunConfig

PLAIN = ["device=cpu", "train.optimizer=sgd", "data.augment.twice=false"]  # as the Flower app trains
TENTH = ["data.synthetic.min_images=15", "data.synthetic.max_images=30"]
STUDIED = ("fedavg", "fedprox")  # Flower has a stock strategy for each


def flower_app(bench: Bench, *keys: str) -> Cost:
    config = json.dumps(dataclasses.asdict(compose(RunConfig, list(keys))))
    program = "import fedwin, benchmarks.peers.flower_app as app; app.main()"
    return bench.python("-c", program, BENCHMARK_CONFIG=config)


def against_flower(bench: Bench) -> Iterator[str]:
    """A first short run draws the synthetic images into the cache, from which both sides read them."""
    for size, sizes in (("a tenth of its images", TENTH), ("the default size", [])):
        keys = ["num_clients=7", "method=fedavg", *PLAIN, *sizes]
        bench.command("simulate", *keys, "rounds=1")
        ratio = bench.ratio(partial(bench.command, "simulate", *keys), partial(flower_app, bench, *keys))
        yield format_row(f"FedAvg run, {size} / Flower on Ray", ratio, 0.45)
    program = f"import fedwin; fedwin.run(*{keys!r}, out=__import__('sys').argv[1])"
    ratio = bench.ratio(lambda: bench.python("-c", program, bench.new()), partial(flower_app, bench, *keys))
    yield format_row("  the same through fedwin.run", ratio, 0.45)


def studies(bench: Bench) -> Iterator[str]:
    for images in (30, 300):
        keys = [f"data.path={inputs.sites(bench, images)}", "rounds=10", *PLAIN]
        bench.command("check", keys[0])  # it decodes the images for both sides
        study = partial(bench.command, "study", *keys, f"methods=[{','.join(STUDIED)}]", "seeds=[0]")

        def apps(keys: list[str] = keys) -> Cost:
            runs = ([f"method={method}", f"held_out=[{site}]"] for method in STUDIED for site in inputs.SITES)
            return in_sequence(*(flower_app(bench, *keys, *run) for run in runs))

        name = f"Study, 2 methods x 4 folds, {images} images a site / 8 Flower apps"
        yield format_row(name, bench.ratio(study, apps), 0.3)


def probes(bench: Bench) -> Iterator[str]:
    """Each turn starts from an empty cache of features. Neither side's time includes a download."""
    yield f"Fetching {DEFAULT_BACKBONE} from huggingface.co, unless it is in the hub's cache."
    backbone = Published(HUB + DEFAULT_BACKBONE)
    backbone.card()
    backbone.files()
    for images in (20, 200):
        root = inputs.sites(bench, images, 224)

        def study(root: object = root) -> Cost:
            keys = [f"data.path={root}", "methods=[probe]", "device=cpu", f"data.cache={bench.new()}"]
            return bench.command("study", *keys)

        bare = partial(bench.python, "-m", "benchmarks.peers.bare_pass", DEFAULT_BACKBONE, root)
        ratio = bench.ratio(study, bare)
        yield format_row(f"Study of probes, 12 runs, {images} images a site / one bare pass", ratio)
