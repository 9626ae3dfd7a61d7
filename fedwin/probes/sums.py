"""The sums that probes are solved from, exact or with noise.

Added over sites, the exact sums are those of the pooled images.

With differential privacy, the release is four Gaussian mechanisms on one probe, whose features have length 1:
the counts; the sum, which gives the site's centre; then, of the features less that centre and scaled to
length 1 again, the sums by group and the second moment. With shares of 1 / noise^2 that add up to one, they
cost what one Gaussian mechanism of that noise does (Gaussian differential privacy: Dong, Roth and Su, 2022).

In that release the weights of a patient's images add up to one, so the patient moves no sum further than one
image could. A label that is a number counts as no further out than the ends of `data.label_range`.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedwin.configs.data_schema import LabelKind

Chunks = Iterable[tuple[Tensor, Tensor]]  # some images' features [N, D], and their `groups_of` [N, groups]

COUNTS, CENTRE, GROUPS, SECOND = 0.02, 0.15, 0.6, 0.23  # shares of the budget
REACH = 2.0  # deviations of a label that is a number, from the middle of `data.label_range` to an end

Normal = Callable[[tuple[int, ...]], Tensor]  # secret draws from N(0, 1)
WeighedChunks = Iterable[tuple[Tensor, Tensor, Tensor]]  # as `Chunks`, with each image's weight [N]


def groups_of(targets: np.ndarray, classes: int) -> Tensor:
    """Which groups each image is in, as 0 or 1: its class, or "absent" and "present" for each finding.

    Numbers, as `Task.coded` gives them, have one group, and an image is in it by its number over `REACH`.
    """
    labels = torch.from_numpy(targets)[..., None]
    if labels.is_floating_point():
        return labels.double() / REACH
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
    labels: LabelKind = "classes"

    @property
    def fewest_known(self) -> int:
        """How many of the outputs the sums must teach, for probes to be of use."""
        return 1 if self.findings or self.labels == "numbers" else 2

    def members(self, groups: Tensor) -> Tensor:
        """What counts as a number of images: `groups` or their sums, or for numbers nothing."""
        return groups[..., :0] if self.labels == "numbers" else groups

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


def noisy_sums(chunks: Callable[[], WeighedChunks], layout: SumsLayout, noise: float, normal: Normal) -> Sums:
    """Row 0 of `first` holds the features as they came. The rest is about the site's own centre."""

    def noised(exact: Tensor, sensitivity: float, share: float) -> Tensor:
        noisy = exact + normal(tuple(exact.shape)) * (noise * sensitivity / math.sqrt(share))
        return noisy.float().double()  # rounding hides the gaps between the possible draws

    def sums_about(centre: Tensor | float) -> Sums:
        sums = layout.read(torch.zeros(layout.size, dtype=torch.float64))
        for features, groups, weights in chunks():
            x = functional.normalize(features.double() - centre)
            rows = functional.pad(groups.clamp(-1, 1), (1, 0), value=1) * weights[:, None]
            sums.counts.add_(rows.sum(0))
            sums.first.addmm_(rows.T, x)
            sums.second[0].addmm_(x.T * weights, x)
        return sums

    plain = sums_about(0)
    counts = noised(plain.counts, math.sqrt(1 + _memberships(layout)), COUNTS)
    whole = noised(plain.first[0], 1, CENTRE)
    centred = sums_about(_centre(whole, counts[0]))
    by_group = noised(centred.first[1:], math.sqrt(_memberships(layout)), GROUPS)
    second = noised(centred.second[0], 1, SECOND)  # a unit adds a matrix of Frobenius norm 1 at most
    return Sums(1, counts, torch.cat([whole[None], by_group]), [(second + second.T) / 2])


def centre_of(total: Sums) -> Tensor:
    """What a prediction takes from an image's features, in place of its own site's centre."""
    return _centre(total.first[0], total.counts[0])


def denoised(total: Sums, noise: float) -> tuple[Tensor, float]:
    """The features' covariance, less the eigenvalues that noise alone could give; and that bound."""
    width, images = len(total.second[0]), max(total.counts[0].item(), 1)
    bound = math.sqrt(2 * width * total.sites / SECOND) * noise / images
    values, vectors = torch.linalg.eigh(total.second[0] / images)
    # Under such noise, a true eigenvalue v shows as v + bound^2 / 4v. None is above the trace, which is 1.
    true = ((values + (values.square() - bound**2).clamp(min=0).sqrt()) / 2).clamp(max=1)
    return (vectors * torch.where(values > 1.03 * bound, true, 0)) @ vectors.T, bound


def group_variance(total: Sums, layout: SumsLayout, noise: float) -> Tensor:
    """Of the noise on each number of each group's mean: [groups]."""
    return total.sites * noise**2 * _memberships(layout) / GROUPS / total.counts[1:].clamp(min=1).square()


def _memberships(layout: SumsLayout) -> int:
    """The most groups that one image is in."""
    return layout.classes if layout.findings else 1


def _centre(whole: Tensor, images: Tensor) -> Tensor:
    """The mean of vectors of length 1, which is no longer than that."""
    mean = whole / images.clamp(min=1)
    return mean / mean.norm().clamp(min=1)
