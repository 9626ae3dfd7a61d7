"""Predictions, from start to exit, through the command and through Python."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks import inputs
from benchmarks.bench import Bench, Cost
from benchmarks.timing import format_row

SMALL = ("num_clients=3", "method=fedwin")
VOLUMES = ("task=segmentation", "data.volumes.channels=[ct]", "train.epochs=1")
IN_PYTHON = """
import fedwin, pathlib, sys
fedwin.load(sys.argv[1], device="cpu").predict_many(sorted(pathlib.Path(sys.argv[2]).iterdir()))
"""


def command(bench: Bench, bundle: Path, images: Path) -> Cost:
    return bench.command("predict", f"bundle={bundle}", f"images={images}", "device=cpu")


def in_python(bench: Bench, bundle: Path, images: Path) -> Cost:
    return bench.python("-c", IN_PYTHON, bundle, images)


INTERFACES = {"predict": command, "predict_many": in_python}


def one_image(bench: Bench) -> Iterator[str]:
    arguments = bench, inputs.bundle(bench, *SMALL), inputs.photographs(bench, 1)
    for name, interface in INTERFACES.items():
        interface(*arguments)  # Python compiles its modules at their first import
        ratio = bench.ratio(partial(interface, *arguments), partial(bench.python, "-c", "import torch"), 7)
        yield format_row(f"{name}, one image, small network / import torch", ratio, 1.3)


def photographs(bench: Bench) -> Iterator[str]:
    bundle = inputs.bundle(bench, *SMALL)
    for count in (200, 2000):
        folder = inputs.photographs(bench, count)
        peer = partial(bench.python, "-m", "benchmarks.peers.data_loader", bundle, folder, bench.new())
        for name, interface in INTERFACES.items():
            ratio = bench.ratio(partial(interface, bench, bundle, folder), peer)
            yield format_row(f"{name}, {count:,} photographs of 2,000 px / DataLoader", ratio, 0.7)


def volumes(bench: Bench) -> Iterator[str]:
    bundle = inputs.bundle(bench, f"data.path={inputs.volume_sites(bench, 3)}", *VOLUMES)
    for shape in ([192, 192, 64], [400, 400, 150]):
        image, size = bench.new("ct") / "ct.nii", " x ".join(map(str, shape))
        inputs.write_volume(image, bench.new("mask.nii"), shape)
        peer = partial(bench.python, "-m", "benchmarks.peers.sliding_window", image, bench.new("m.nii.gz"))
        for name, interface in INTERFACES.items():
            ratio = bench.ratio(partial(interface, bench, bundle, image.parent), peer)
            yield format_row(f"{name}, a CT of {size} / MONAI's sliding window", ratio, 1.1)
