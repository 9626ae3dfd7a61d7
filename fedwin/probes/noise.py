"""A site's sums as one differentially private release, and what can be trusted of their total.

The release is four Gaussian mechanisms on one probe, whose features have length 1: the counts; the sum,
which gives the site's centre; then, of the features less that centre and scaled to length 1 again, the sums
by group and the second moment. With shares of 1 / noise^2 that add up to one, they cost what one Gaussian
mechanism of that noise does (Gaussian differential privacy: Dong, Roth and Su, 2022).

The weights of a patient's images add up to one, so the patient moves no sum further than one image could.
"""

import math
from collections.abc import Callable, Iterable

import torch
from torch import Tensor
from torch.nn import functional

from fedwin.probes.sums import Sums, SumsLayout

COUNTS, CENTRE, GROUPS, SECOND = 0.02, 0.15, 0.6, 0.23  # shares of the budget

Normal = Callable[[tuple[int, ...]], Tensor]  # secret draws from N(0, 1)
WeighedChunks = Iterable[tuple[Tensor, Tensor, Tensor]]  # as `Chunks`, with each image's weight [N]


def noisy_sums(chunks: Callable[[], WeighedChunks], layout: SumsLayout, noise: float, normal: Normal) -> Sums:
    """Row 0 of `first` holds the features as they came. The rest is about the site's own centre."""

    def noised(exact: Tensor, sensitivity: float, share: float) -> Tensor:
        noisy = exact + normal(tuple(exact.shape)) * (noise * sensitivity / math.sqrt(share))
        return noisy.float().double()  # rounding hides the gaps between the possible draws

    def sums_about(centre: Tensor | float) -> Sums:
        sums = layout.read(torch.zeros(layout.size, dtype=torch.float64))
        for features, groups, weights in chunks():
            x = functional.normalize(features.double() - centre)
            rows = functional.pad(groups, (1, 0), value=1) * weights[:, None]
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
