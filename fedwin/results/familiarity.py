"""How far an image lies from what the training sites showed the model."""

import math
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.models.running import Collect, joined
from fedwin.nn import conditioned_layers, record_conditioning
from fedwin.nn.statistics import relative

SMALLEST_DISTANCE = 1e-6  # keeps a logarithm finite


def logits_and_distance(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """One pass in the unseen view. Without a bank there is no distance.

    DCN's rescaler reads two numbers for each channel: the image's mean in deviations from the
    bank's, and the log of its variance over the bank's. The distance is their root mean square,
    with every layer weighing the same.
    """
    layers = {name: layer.unseen for name, layer in conditioned_layers(model).items()}
    banks = {name: layer.bank.mean(0) for name, layer in layers.items() if layer.bank is not None}
    if not banks:
        return model(images).float(), None
    with record_conditioning(model) as seen:
        logits = model(images).float()
    squares = []
    for name, own in seen.items():
        offset, log_ratio = relative(own.mean, own.var, banks[name][0], banks[name][1], layers[name].eps)
        squares.append((offset.square() + log_ratio.square()).mean(1) / 2)
    return logits, torch.stack(squares).mean(0).sqrt()


@torch.no_grad()
def outputs_of(
    model: nn.Module, batches: Iterable[Tensor], collect: Collect = joined
) -> tuple[np.ndarray, np.ndarray | None]:
    """`logits_and_distance` over batches, as arrays."""
    distances: list[Tensor] = []

    def logits(batch: Tensor) -> Tensor:
        found, distance = logits_and_distance(model, batch)
        distances.extend([] if distance is None else [distance])
        return found

    return collect(map(logits, batches)), joined(distances) if distances else None


def log_spread(distances: np.ndarray) -> list[float]:
    """The mean and deviation of the log distances: all that a site says of them."""
    logs = np.log(np.maximum(distances.astype(np.float64), SMALLEST_DISTANCE))
    spread = [float(logs.mean()), float(logs.std())]
    return spread if all(map(math.isfinite, spread)) else []
