"""What a GPU is worth: steps and predictions against batch norm, a run against the CPU, and time busy.

Run `python -m benchmarks.gpu` on an idle machine. Both sides of a step are replayed as CUDA graphs, and both
sides of a prediction run eagerly. A step that cannot be captured says so in a warning.

The networks and the step are the command's own; the images are noise, or synthetic for the runs.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import fedwin
from benchmarks import inputs
from benchmarks.bench import Bench, Cost
from benchmarks.layers import prediction, step
from benchmarks.timing import HEADING, Ratio, Work, format_row, interleaved_ratio
from fedwin.configs.compose import compose
from fedwin.configs.schema import RunConfig
from fedwin.devices.graphs import WARM_UP
from fedwin.strategies.server import Server

SETTLED = WARM_UP + 1  # calls, after which a graph is only replayed
# Resampling the images would add the same time to both sides.
PLAIN = ["model=resnet18", "data.augment.twice=false"]
PLAIN += ["data.augment.crop=1", "data.augment.rotation=0", "data.augment.flip=false"]


def in_bf16(keys: list[str], images: int, size: int, device: torch.device) -> Work:
    return torch.autocast(device.type, torch.bfloat16)(prediction(keys, images, size, device))


def against_batch_norm(device: torch.device, images: int, size: int, seconds: float) -> Iterator[str]:
    """With one draw of each image, so that FedWIN's step has two passes and batch norm's has one."""
    rows: list[tuple[str, float, Callable[..., Work], str, int]] = [
        ("WIN step", 1.0, step, "win", images),
        ("FedWIN step", 2.0, step, "fedwin", images),
        ("DCN prediction", 1.2, in_bf16, "fedwin", images),
        ("DCN prediction", 1.2, in_bf16, "fedwin", 1),
        ("DCN prediction, float32", 1.2, prediction, "fedwin", 1),
    ]
    wait = partial(torch.get_device_module(device).synchronize, device)
    for name, target, build, method, count in rows:
        work, baseline = (
            build([*PLAIN, f"method={side}"], count, size, device) for side in (method, "fedavg")
        )
        ratio = interleaved_ratio(work, [baseline], seconds=seconds, warm_up=SETTLED, wait=wait)
        yield format_row(f"{name}, ResNet-18, {count} x {size} px / batch norm's", ratio, target)


def against_the_cpu(device: torch.device, bench: Bench, keys: list[str]) -> Iterator[str]:
    """Runs from start to exit, each with an empty cache. A short one first leaves the kernels on disk."""
    real = f"data.path={inputs.sites(bench, 200, 224)}", "held_out=[d]"
    rows: list[tuple[str, float | None, Sequence[str]]] = [
        ("The default run", None, ["num_clients=7"]),
        (
            "A ResNet-18 run, 128 px",
            0.1,
            ["num_clients=7", "model=resnet18", "data.image_size=128", "rounds=10"],
        ),
        ("Probes on 800 images", None, [*real, "method=probe"]),
    ]
    bench.command("simulate", "num_clients=2", *keys, "rounds=1", f"device={device}")

    def run(own: Sequence[str], where: object) -> Cost:
        return bench.command("simulate", *own, *keys, f"device={where}", f"data.cache={bench.new()}")

    for name, target, own in rows:
        ratio = bench.ratio(partial(run, own, device), partial(run, own, "cpu"))
        yield format_row(f"{name} / this machine's CPU", ratio, target)


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def idle(device: torch.device, bench: Bench, keys: list[str]) -> Iterator[str]:
    """In the last round, from the requests to the last reply: loading, steps, summaries and saving."""
    keys = ["model=resnet18", "data.image_size=128", "train.batch_size=32", f"rounds={SETTLED + 1}", *keys]
    last, moments = compose(RunConfig, keys).rounds, []
    profiler = profile(activities=[ProfilerActivity.CUDA if device.type == "cuda" else ProfilerActivity.CPU])
    configure, aggregate = Server.configure_train, Server.aggregate_train

    def starting(strategy: Server, number: int, *more: Any) -> Any:
        if number == last:
            profiler.start()
            moments.append(time.perf_counter())
        return configure(strategy, number, *more)

    def ending(strategy: Server, number: int, *more: Any) -> Any:
        if number == last:
            moments.append(time.perf_counter())
            profiler.stop()
        return aggregate(strategy, number, *more)

    with patch.multiple(Server, configure_train=starting, aggregate_train=ending):
        fedwin.run(*keys, f"device={device}", out=bench.new())
    kernels = (event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA)
    busy, total = covered((span.start, span.end) for span in kernels) / 1e6, moments[1] - moments[0]
    ratio = Ratio(total - busy, total, 1 - busy / total, 1)
    yield format_row("GPU idle / a ResNet-18 round's training", ratio, 0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only shows that the benchmark runs")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--seconds", type=float, default=4.0, help="the least time spent on a row")
    parser.add_argument("keys", nargs="*", help="for the runs, as key=value")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this machine has no CUDA device")
    print(HEADING)
    for line in against_batch_norm(device, options.images, options.size, options.seconds):
        print(line, flush=True)
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("FEDWIN_CACHE", str(Path(folder, "cache")))
        for measure in (idle, against_the_cpu):
            for line in measure(device, Bench(Path(folder)), options.keys):
                print(line, flush=True)


if __name__ == "__main__":
    main()
