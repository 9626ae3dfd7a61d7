"""The sums that probes are solved from. Added over sites, they are exactly those of the pooled images."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

Chunks = Iterable[tuple[Tensor, Tensor]]  # some images' features [N, D], and their `groups_of` [N, groups]


def groups_of(targets: np.ndarray, classes: int) -> Tensor:
    """Which groups each image is in, as 0 or 1: its class, or "absent" and "present" for each finding."""
    labels = torch.from_numpy(targets)[..., None]
    return (labels == torch.arange(classes if targets.ndim == 1 else 2)).flatten(1).double()


def outside_small_groups(groups: Tensor, findings: bool, least: int) -> Tensor:
    """Which images can stay, if no group, nor the images that lack a finding's label, may be so few."""
    if findings:
        groups = torch.cat([groups, 1 - groups.unflatten(1, (-1, 2)).sum(2)], 1)
    kept = torch.ones(len(groups), dtype=torch.bool)
    while (rare := kept & (groups[:, groups[kept].sum(0) < least].sum(1) > 0)).any():
        kept &= ~rare
    return kept


@dataclass(frozen=True)
class Sums:
    """Row 0 of `counts` and of `first` is over all images, and the others are by group."""

    sites: int
    counts: Tensor  # [1 + groups]
    first: Tensor  # [1 + groups, all widths]
    second: list[Tensor]  # for each probe, [width, width]


@dataclass(frozen=True)
class SumsLayout:
    """The place of each sum in one flat float64 vector, which is what travels and is added."""

    widths: list[int]  # of the probes
    classes: int
    findings: bool

    @property
    def groups(self) -> int:
        return self.classes * (2 if self.findings else 1)

    @property
    def sizes(self) -> list[int]:
        """Of the count of sites, the counts, the first moments, and each second moment's upper triangle."""
        rows = 1 + self.groups
        return [1, rows, rows * sum(self.widths), *(width * (width + 1) // 2 for width in self.widths)]

    @property
    def size(self) -> int:
        return sum(self.sizes)

    def flat(self, sums: Sums) -> Tensor:
        sites, triangles = sums.counts.new_tensor([sums.sites]), (m[_upper(len(m))] for m in sums.second)
        return torch.cat([sites, sums.counts, sums.first.flatten(), *triangles])

    def read(self, flat: Tensor) -> Sums:
        sites, counts, first, *triangles = flat.split(self.sizes)
        second = []
        for width, triangle in zip(self.widths, triangles, strict=True):
            upper = flat.new_zeros(width, width).masked_scatter_(_upper(width), triangle)
            second.append(upper + upper.triu(1).T)
        return Sums(round(sites.item()), counts, first.view(len(counts), -1), second)


def sums_of(chunks: Chunks, layout: SumsLayout) -> Sums:
    """One site's sums, with one chunk in memory at a time."""
    sums = layout.read(torch.zeros(layout.size, dtype=torch.float64))
    for features, groups in chunks:
        features, rows = features.double(), functional.pad(groups, (1, 0), value=1)
        sums.counts.add_(rows.sum(0))
        sums.first.addmm_(rows.T, features)
        for second, vectors in zip(sums.second, features.split(layout.widths, 1), strict=True):
            second.addmm_(vectors.T, vectors)
    return replace(sums, sites=1)


def _upper(width: int) -> Tensor:
    return torch.ones(width, width, dtype=torch.bool).triu_()
