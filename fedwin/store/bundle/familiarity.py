"""How far an image lies from what the training sites showed the model."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from fedwin.nn import conditioned_layers, kernels, record_conditioning
from fedwin.nn.base import AnyBatchNorm
from fedwin.nn.statistics import relative
from fedwin.probes.model import WithProbes


def logits_and_distance(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the logits, and the probes' distance or else, in the unseen view, that from any bank.

    DCN's rescaler reads two numbers for each channel: the image's mean in deviations from the
    bank's, and the log of its variance over the bank's. Ordinary batch norm gives the same two against
    its running values. Each has a root mean square, in which every layer weighs the same, and the
    distance is the geometric mean of both, so that their different sizes do not matter.
    """
    if isinstance(model, WithProbes):
        return model.logits_and_distance(images)
    layers = {name: layer.unseen for name, layer in conditioned_layers(model).items()}
    banks = {name: layer.bank.mean(0) for name, layer in layers.items() if layer.bank is not None}
    if not banks:
        return model(images).float(), None
    with record_conditioning(model) as seen, _record_batch_norms(model) as by_area:
        logits = model(images).float()
    if not seen:  # the model is in the site view
        return logits, None
    found = [
        relative(own.mean, own.var, banks[name][0], banks[name][1], layers[name].eps)
        for name, own in seen.items()
    ]
    # The last stage's moments say what an image shows, more than how it looks.
    found += [pair for area in sorted(by_area)[1:] for pair in by_area[area]]
    squares = torch.stack([torch.stack(pair).square().mean(2) for pair in found]).mean(0)
    return logits, (squares[0] * squares[1]).pow(0.25)


@contextmanager
def _record_batch_norms(model: nn.Module) -> Iterator[dict[int, list[tuple[Tensor, Tensor]]]]:
    """Record `relative` at each ordinary batch norm, by the area of its map."""
    by_area: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def note(bn: AnyBatchNorm, inputs: tuple[Tensor]) -> None:
        area = math.prod(inputs[0].shape[2:])
        if area > 1 and bn.running_mean is not None and bn.running_var is not None:
            pair = relative(*kernels.moments(inputs[0]), bn.running_mean, bn.running_var, bn.eps)
            by_area.setdefault(area, []).append(pair)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, AnyBatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(note))
        yield by_area
