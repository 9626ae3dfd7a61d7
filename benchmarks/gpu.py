"""What a GPU is worth: steps and predictions against batch norm, a run against the CPU, and time busy.

Run `python -m benchmarks.gpu` on an idle machine. Both sides of a step are replayed as CUDA graphs, and both
sides of a prediction run eagerly. A step that cannot be captured says so in a warning.

The networks and the step are the command's own; the images are noise, or synthetic for the runs.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
from torch.profiler import DeviceType, ProfilerActivity, profile

import fedwin
from benchmarks import runs
from benchmarks.layers import CLASSES, give_bank
from benchmarks.timing import HEADING, Work, format_row, interleaved_ratio
from fedwin.clients.learner import Learner
from fedwin.clients.step import Batch
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import to_tensor
from fedwin.data.augmentation import draw_changes
from fedwin.devices.graphs import WARM_UP
from fedwin.strategies.server import Server

SETTLED = WARM_UP + 1  # calls, after which a graph is only replayed
# Resampling the images would add the same time to both sides.
UNMOVED = ["data.augment.crop=1", "data.augment.rotation=0", "data.augment.flip=false"]


def prepared(method: str, images: int, size: int, device: torch.device) -> tuple[Learner, Batch]:
    keys = ["model=resnet18", f"method={method}", f"data.image_size={size}", *UNMOVED]
    config = compose(RunConfig, [*keys, "data.augment.twice=false"])  # which would double batch norm's step
    learner = Learner(Plan.of(config, [*map(str, range(CLASSES))]), 1, device)
    parts = (
        torch.randint(256, (images, size, size, 3), dtype=torch.uint8),
        torch.randint(CLASSES, (images,)),
        draw_changes(images, config.data.augment, torch.Generator()),
        torch.zeros(1, CLASSES),
    )
    batch = Batch(*(part.to(device) for part in parts))
    give_bank(learner.model, to_tensor(batch.pixels, device))
    return learner, batch


def step(method: str, images: int, size: int, device: torch.device) -> Work:
    learner, batch = prepared(method, images, size, device)
    learner.model.train()
    return partial(learner.step, learner.step.backpropagate, batch, torch.tensor(0.01, device=device))


def prediction(method: str, images: int, size: int, device: torch.device, bf16: bool = True) -> Work:
    learner, batch = prepared(method, images, size, device)
    model, x = learner.method.unseen_view(learner.model, list), to_tensor(batch.pixels, device)

    @torch.no_grad()
    def predict() -> torch.Tensor:
        with torch.autocast(device.type, torch.bfloat16, bf16):
            return model(x)

    return predict


def against_batch_norm(device: torch.device, images: int, size: int, seconds: float) -> Iterator[str]:
    rows: list[tuple[str, float, Callable[..., Work], str, int]] = [
        ("WIN step", 1.0, step, "win", images),
        ("FedWIN step", 2.0, step, "fedwin", images),
        ("DCN prediction", 1.2, prediction, "fedwin", images),
        ("DCN prediction", 1.2, prediction, "fedwin", 1),
        ("DCN prediction, float32", 1.2, partial(prediction, bf16=False), "fedwin", 1),
    ]
    for name, target, build, method, count in rows:
        work, baseline = (build(side, count, size, device) for side in (method, "fedavg"))
        wait = torch.get_device_module(device).synchronize
        ratio = interleaved_ratio(
            work, [baseline], seconds=seconds, warm_up=SETTLED, wait=partial(wait, device)
        )
        yield format_row(f"{name}, {count} x {size} px", 1, ratio, target)


def against_the_cpu(device: torch.device, folder: Path, keys: list[str]) -> runs.Row:
    """The default run, from start to exit. A first run of each leaves the compiled kernels on disk."""
    bench = runs.Bench(folder, ["num_clients=7", *keys], None, 1)
    own, cpu = (partial(bench.simulate, f"device={name}") for name in (device, "cpu"))
    ratio = interleaved_ratio(own, [cpu], seconds=0, fewest_turns=1)
    return runs.Row(
        "The default run, against this machine's CPU", ratio.seconds, ratio.baseline_seconds, "s", 0.25
    )


def covered(spans: Iterable[tuple[float, float]]) -> float:
    """The length of the spans' union."""
    total, reached = 0.0, float("-inf")
    for start, end in sorted(spans):
        total, reached = total + max(end - max(start, reached), 0), max(reached, end)
    return total


def idle(device: torch.device, folder: Path, keys: list[str]) -> runs.Row:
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
        fedwin.run(*keys, f"device={device}", out=folder / "busy")
    kernels = (event.time_range for event in profiler.events() if event.device_type == DeviceType.CUDA)
    busy, total = covered((span.start, span.end) for span in kernels) / 1e3, 1e3 * (moments[1] - moments[0])
    return runs.Row("GPU idle, against a ResNet-18 round's training", total - busy, total, "ms", 0.3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu only shows that the benchmark runs")
    parser.add_argument("--images", type=int, default=64)
    parser.add_argument("--size", type=int, default=224)
    parser.add_argument("--seconds", type=float, default=4.0, help="the least time spent on a row")
    parser.add_argument("keys", nargs="*", help="for the two runs, as key=value")
    options = parser.parse_args()
    device = torch.device(options.device)
    if device.type == "cuda" and not torch.cuda.is_available():
        parser.error("this machine has no CUDA device")
    print(f"ResNet-18, against batch norm\n{HEADING}")
    for line in against_batch_norm(device, options.images, options.size, options.seconds):
        print(line, flush=True)
    print(f"\n{runs.HEADING}")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.setdefault("FEDWIN_CACHE", str(Path(folder, "cache")))
        for measure in (against_the_cpu, idle):
            print(measure(device, Path(folder), options.keys).line(1), flush=True)


if __name__ == "__main__":
    main()
