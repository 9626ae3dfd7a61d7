"""What WIN, FedWIN and DCN cost against batch norm. With two draws of each image, every step has two passes.

The networks are the command's, with random weights, and the inputs are noise. `benchmarks.gpu` has the
same for a GPU.
"""

from collections.abc import Callable, Iterator
from dataclasses import astuple
from functools import partial

import torch
from torch import Tensor, nn

from benchmarks.bench import Bench
from benchmarks.timing import Ratio, Work, format_row, interleaved_ratio
from fedwin import nn as layers
from fedwin.clients.learner import Learner, keep_freed_memory
from fedwin.clients.step import Batch
from fedwin.configs.compose import compose
from fedwin.configs.plan import Plan
from fedwin.configs.schema import RunConfig
from fedwin.data import to_tensor
from fedwin.data.augmentation import draw_changes, with_second_draw

CLASSES = 5
CPU = torch.device("cpu")

Sides = tuple[Work, list[Work]]


def prepared(keys: list[str], images: int, size: int, device: torch.device) -> tuple[Learner, Batch]:
    """A hospital's own learner for these keys, and a batch."""
    config = compose(RunConfig, [*keys, f"data.image_size={size}"])
    learner = Learner(Plan.of(config, [*map(str, range(CLASSES))]), 1, device)
    changes = draw_changes(images, config.data.augment, torch.Generator())
    parts = (
        torch.randint(256, (images, size, size, 3), dtype=torch.uint8),
        torch.randint(CLASSES, (images,)),
        with_second_draw(changes, config.data.augment, torch.Generator(), same_geometry=False),
        torch.zeros(1, CLASSES),
    )
    batch = Batch(*(part.to(device) for part in parts))
    give_bank(learner.model, to_tensor(batch.pixels, device))
    return learner, batch


def give_bank(model: nn.Module, x: Tensor) -> None:
    """Put any two-view layers in the unseen view, with a bank of one row."""
    if layers.conditioned_layers(model):
        layers.calibrate(model, [x])
        summaries = layers.summarise(model, [x])
        layers.set_bank(
            model, {name: layers.summary_row(summary)[None] for name, summary in summaries.items()}
        )
        layers.set_view(model, "unseen")


def step(keys: list[str], images: int, size: int, device: torch.device = CPU) -> Work:
    """The whole training step: augmentation, both passes and the optimisers."""
    learner, batch = prepared(keys, images, size, device)
    learner.model.train()
    return partial(learner.step, learner.step.backpropagate, batch, torch.tensor(0.01, device=device))


def prediction(keys: list[str], images: int, size: int, device: torch.device = CPU) -> Work:
    learner, batch = prepared(keys, images, size, device)
    model = learner.method.unseen_view(learner.model, list)
    return partial(torch.no_grad()(model), to_tensor(batch.pixels, device))


def against_fedavg(work: Callable[..., Work], method: str, model: str, images: int, size: int) -> Sides:
    own, plain = (work([f"model={model}", f"method={name}"], images, size) for name in (method, "fedavg"))
    return own, [plain]


def win_layer(shape: tuple[int, ...]) -> Sides:
    """Batch norm runs in both memory formats, and the faster counts."""

    def both_passes(layer: nn.Module, layout: torch.memory_format) -> Work:
        x = torch.randn(shape).contiguous(memory_format=layout).requires_grad_()
        inputs, gradient = (x, *layer.parameters()), torch.randn_like(x)
        return lambda: torch.autograd.grad(layer(x), inputs, gradient)

    layer = layers.WindowNorm2d(shape[1])
    layers.seed_layers(layer, 0)
    formats = torch.channels_last, torch.contiguous_format
    return both_passes(layer, formats[0]), [both_passes(nn.BatchNorm2d(shape[1]), each) for each in formats]


# By a row's name: its target, and what builds its two sides.
ROWS: dict[str, tuple[float | None, Callable[[], Sides]]] = {
    "FedWIN step, small, 16 x 48 px / FedAvg's": (
        1.1,
        partial(against_fedavg, step, "fedwin", "small", 16, 48),
    ),
    "FedWIN step, small, 16 x 152 px / FedAvg's": (
        1.1,
        partial(against_fedavg, step, "fedwin", "small", 16, 152),
    ),
    "FedWIN step, ResNet-18, 16 x 128 px / FedAvg's": (
        1.1,
        partial(against_fedavg, step, "fedwin", "resnet18", 16, 128),
    ),
    "WIN step, ResNet-18, 16 x 128 px / FedAvg's": (
        None,
        partial(against_fedavg, step, "win", "resnet18", 16, 128),
    ),
    "DCN prediction, ResNet-18, 224 px / batch norm's": (
        None,
        partial(against_fedavg, prediction, "fedwin", "resnet18", 1, 224),
    ),
    "WIN layer, 32 x 64 x 56 x 56 / BatchNorm2d": (None, partial(win_layer, (32, 64, 56, 56))),
    "WIN layer, 32 x 256 x 14 x 14 / BatchNorm2d": (None, partial(win_layer, (32, 256, 14, 14))),
}


def measure(name: str) -> tuple:
    """On one thread, as a simulated hospital has."""
    keep_freed_memory()  # as a hospital does; otherwise page faults, which either side may get, decide a row
    torch.set_num_threads(1)
    torch.manual_seed(0)
    return astuple(interleaved_ratio(*ROWS[name][1](), seconds=3))[:4]


def against_batch_norm(bench: Bench) -> Iterator[str]:
    """Both sides of a row take turns in one process, whose peak memory is given."""
    for name, (target, _) in ROWS.items():
        figures, peak = bench.call("benchmarks.layers.measure", name)
        yield format_row(name, Ratio(*figures, peak), target)
