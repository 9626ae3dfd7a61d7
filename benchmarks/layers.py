"""What WIN, FedWIN and DCN cost against batch norm in its faster memory format.

Run `python -m benchmarks.layers`. The networks are the command's, with random weights, and the inputs
are noise. Everything runs eagerly: `benchmarks.gpu` has the graphs.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import cross_entropy

import fedwin
from benchmarks.timing import HEADING, Work, format_row, interleaved_ratio
from fedwin import nn as layers
from fedwin.clients.learner import keep_freed_memory

CLASSES = 5
BATCH = 16
LAST = torch.channels_last
FORMATS = (LAST, torch.contiguous_format)

Sides = tuple[Work, list[Work]]


def network(
    model: str, method: str, x: Tensor, layout: torch.memory_format = LAST
) -> tuple[nn.Module, Tensor]:
    keys = f"model={model}", f"method={method}", f"data.image_size={x.shape[2]}"
    built, x = placed(fedwin.network(*keys, outputs=CLASSES), x, layout)
    give_bank(built, x)
    return built, x


def placed(model: nn.Module, x: Tensor, layout: torch.memory_format) -> tuple[nn.Module, Tensor]:
    return model.to(x.device, memory_format=layout), x.clone(memory_format=layout)  # type: ignore[call-overload]


def layer_pass(layer: nn.Module, x: Tensor) -> Work:
    inputs, gradient = (x.requires_grad_(), *layer.parameters()), torch.randn_like(x)
    return lambda: torch.autograd.grad(layer(x), inputs, gradient)


def plain_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    return cross_entropy(model(x), labels)


def two_view_loss(model: nn.Module, x: Tensor, labels: Tensor) -> Tensor:
    site, unseen, regression = layers.forward_views(model, x)
    return layers.win_win_loss(unseen, site, partial(cross_entropy, target=labels)) + 0.01 * regression


def training_step(
    model: nn.Module, x: Tensor, loss: Callable[[nn.Module, Tensor, Tensor], Tensor] = plain_loss
) -> Work:
    """Forward, backward, and a step of SGD; auto-encoders take a step of Adam."""
    labels = torch.randint(CLASSES, (len(x),), device=x.device)
    autoencoders = layers.autoencoder_parameters(model)
    apart = set(autoencoders)
    rest = [parameter for parameter in model.parameters() if parameter not in apart]
    optimisers: list[torch.optim.Optimizer] = [torch.optim.SGD(rest, 1e-3, momentum=0.9, fused=True)]
    if autoencoders:
        optimisers.append(torch.optim.Adam(autoencoders, 1e-3, fused=True))
    layers.seed_layers(model, 0)

    def step() -> None:
        loss(model, x, labels).backward()
        for optimiser in optimisers:
            optimiser.step()
            optimiser.zero_grad()

    return step


def prediction(model: nn.Module, x: Tensor) -> Work:
    return partial(torch.inference_mode()(model.eval()), x)


def give_bank(model: nn.Module, x: Tensor) -> None:
    """Put any two-view layers in the unseen view, with a bank of one row."""
    if layers.conditioned_layers(model):
        layers.calibrate(model, [x])
        summaries = layers.summarise(model, [x])
        layers.set_bank(
            model, {name: layers.summary_row(summary)[None] for name, summary in summaries.items()}
        )
        layers.set_view(model, "unseen")


def win_layer(shape: tuple[int, ...], device: str) -> Sides:
    x, layer = torch.randn(shape, device=device), layers.WindowNorm2d(shape[1])
    layers.seed_layers(layer, 0)
    baselines = [layer_pass(*placed(nn.BatchNorm2d(shape[1]), x, layout)) for layout in FORMATS]
    return layer_pass(*placed(layer, x, LAST)), baselines


def win_step(model: str, size: int, device: str) -> Sides:
    x = torch.randn(BATCH // 2 if device == "cpu" else BATCH, 3, size, size, device=device)
    work = training_step(*network(model, "win", x))
    return work, [training_step(*network(model, "fedavg", x, layout)) for layout in FORMATS]


def fedwin_step(model: str, size: int, device: str) -> Sides:
    x = torch.randn(BATCH, 3, size, size, device=device)
    work = training_step(*network(model, "fedwin", x), two_view_loss)
    return work, [training_step(*network(model, "fedavg", x, layout)) for layout in FORMATS]


def dcn_prediction(model: str, size: int, device: str) -> Sides:
    x = torch.randn(1, 3, size, size, device=device)
    return prediction(*network(model, "fedwin", x)), [
        prediction(*network(model, "fedavg", x, layout)) for layout in FORMATS
    ]


# A row's name, its target, and what builds its two sides.
ROWS: list[tuple[str, float, Callable[[str], Sides]]] = [
    ("WIN layer, 32x64x56x56", 1.0, partial(win_layer, (32, 64, 56, 56))),
    ("WIN layer, 32x256x14x14", 1.0, partial(win_layer, (32, 256, 14, 14))),
    ("WIN step, ResNet-18, 224 px", 1.0, partial(win_step, "resnet18", 224)),
    ("FedWIN step, ResNet-18, 128 px", 2.1, partial(fedwin_step, "resnet18", 128)),
    ("FedWIN step, small net, 64 px", 2.5, partial(fedwin_step, "small", 64)),
    ("DCN prediction, ResNet-18, 224 px", 1.15, partial(dcn_prediction, "resnet18", 224)),
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--threads", type=int, nargs="+", help="default: 1 and 2 on a CPU, 1 on a GPU")
    parser.add_argument("--only", default="", help="run the rows whose name contains this")
    parser.add_argument("--seconds", type=float, default=4.0, help="the least time spent on a row")
    parser.add_argument("--cpu-time", action="store_true", help="time the process, for a busy machine")
    options = parser.parse_args()
    on_gpu = torch.device(options.device).type == "cuda"
    if on_gpu and not torch.cuda.is_available():
        parser.error("this machine has no CUDA device")
    wait: Work = partial(torch.cuda.synchronize, options.device) if on_gpu else lambda: None
    clock = time.process_time if options.cpu_time else time.perf_counter
    keep_freed_memory()  # as a hospital does; otherwise page faults, which either side may get, decide a row
    print(HEADING)
    for threads in options.threads or ([1] if on_gpu else [1, 2]):
        torch.set_num_threads(threads)
        for name, target, build in ROWS:
            if options.only in name:
                torch.manual_seed(0)
                work, baselines = build(options.device)
                ratio = interleaved_ratio(work, baselines, seconds=options.seconds, wait=wait, clock=clock)
                print(format_row(name, threads, ratio, target), flush=True)


if __name__ == "__main__":
    main()
