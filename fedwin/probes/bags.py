"""A bag's features for the probes: a few statistics of its pictures' features, each a probe of its own."""

from collections.abc import Iterable

import torch
from torch import Tensor

STATISTICS = ("deviation", "highest", "mean")  # the last gives the distance


def bag_widths(widths: dict[str, int]) -> dict[str, int]:
    """Return the names and widths of a bag's probes, from those of a picture's."""
    return {f"{name}, bag's {kind}": width for kind in STATISTICS for name, width in widths.items()}


def as_bags_of_one(features: Tensor) -> Tensor:
    """Return the `STATISTICS`, end to end, of each picture alone."""
    return torch.cat([torch.zeros_like(features), features, features], 1)


def statistics_of(chunks: Iterable[Tensor]) -> list[Tensor]:
    """Return the `STATISTICS`, each [1, width], of a bag whose pictures' features come a chunk at a time."""
    count = 0
    first, second = torch.zeros(2, 1, 1, dtype=torch.float64)
    highest = torch.tensor(-torch.inf)
    for chunk in chunks:
        features, count = chunk.cpu().double(), count + len(chunk)
        first, second = first + features.sum(0), second + features.square().sum(0)
        highest = highest.maximum(features.amax(0, keepdim=True))
    mean = first / count
    deviation = (second / count - mean.square()).clamp(min=0).sqrt()
    return [deviation.float(), highest.float(), mean.float()]
