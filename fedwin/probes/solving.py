"""From sums to probes, and from several probes to one linear map."""

from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor
from torch.nn import functional

from fedwin.errors import UserError
from fedwin.probes import sums as private
from fedwin.probes.sums import REACH, Sums, SumsLayout

RIDGE = 1.0  # times the scatter's own diagonal
DISTANCE_RIDGE = 0.3  # likewise
PRIVATE_RIDGE = 0.3  # times the largest eigenvalue that noise alone would give
NEVER = 30.0  # the logit against what no training image shows


@dataclass(frozen=True)
class Probes:
    """The weighed probes as one linear map on their features, end to end. It is all that a bundle gets."""

    weight: Tensor  # [classes, features]
    bias: Tensor
    centre: Tensor | None = None  # of a private run, whose features lose it and are scaled to length 1
    typical: Tensor | None = None  # the last probe's mean, for `distances`
    whitening: Tensor | None = None
    network_temperature: Tensor | None = None  # it calibrates the network, before the two are averaged
    network_share: Tensor | None = None  # its weight in that average

    def tensors(self) -> dict[str, Tensor]:
        held = {key.name: getattr(self, key.name) for key in fields(self)}
        return {name: tensor.float().contiguous() for name, tensor in held.items() if tensor is not None}

    def logits(self, features: Tensor) -> Tensor:
        if self.centre is not None:
            features = functional.normalize(features - self.centre)
        return functional.linear(features, self.weight, self.bias)

    def distances(self, features: Tensor) -> Tensor | None:
        """The Mahalanobis distance from the training images, as a root mean square over the channels."""
        if self.typical is None or self.whitening is None:
            return None
        offsets = features[:, -len(self.typical) :] - self.typical
        return (offsets @ self.whitening).square().mean(1).sqrt()


@dataclass(frozen=True)
class Candidates:
    """Each probe on its own. A class is `known` if it has images, and a finding if it has both kinds."""

    weights: list[Tensor]  # each [classes, width]
    biases: Tensor  # [probes, classes]
    known: Tensor  # [classes]
    common: Probes  # all but the weight. Its bias speaks for what is not known

    def logits(self, features: Tensor) -> Tensor:
        """[N, probes, classes]."""
        parts = features.split([weight.shape[1] for weight in self.weights], 1)
        each = (
            replace(self.common, weight=weight, bias=bias + self.common.bias).logits(part)
            for weight, bias, part in zip(self.weights, self.biases, parts, strict=True)
        )
        return torch.stack(list(each), 1)

    def weighed(self, shares: Tensor) -> Probes:
        """The sum of the probes' logits, each times its share."""
        weight = torch.cat([share * each for share, each in zip(shares, self.weights, strict=True)], 1)
        return replace(self.common, weight=weight, bias=shares @ self.biases + self.common.bias)


def solve(total: Sums, layout: SumsLayout, noise: float | None = None) -> Candidates:
    """Each probe, by ridge regression for numbers, and else by discriminant analysis with equal priors.

    `noise` is that of a private run.
    """
    if layout.labels == "numbers":
        return _regressions(total, layout, noise)
    counts, has_images = total.counts[1:], total.counts[1:] >= 0.5
    known = has_images.view(-1, 2).all(1) if layout.findings else has_images
    means = total.first[1:] / counts.clamp(min=1)[:, None]
    mean_noise = torch.zeros_like(counts) if noise is None else private.group_variance(total, layout, noise)
    if layout.labels == "grades" and known.sum() > 1:
        means, mean_noise = _on_a_line(means, mean_noise, counts * known)
        known = torch.ones_like(known)
    always = has_images[1::2] if layout.findings else torch.zeros_like(known)
    common = _common(total, layout, noise, torch.where(known, 0.0, torch.where(always, NEVER, -NEVER)))
    # Findings, each known for other images, share the scatter of all images.
    about = (_mean(total), total.counts[:1]) if layout.findings else (means, counts)
    scatters = _scatters(total, layout, noise, *about)
    discriminate = _findings if layout.findings else _classes
    solved = [
        discriminate(mean, scatter, factor, known, mean_noise)
        for mean, (scatter, factor) in zip(means.split(layout.widths, 1), scatters, strict=True)
    ]
    weights = [torch.where(known[:, None], weight, 0) for weight, _ in solved]
    return Candidates(
        weights, torch.stack([torch.where(known, bias, 0) for _, bias in solved]), known, common
    )


def _regressions(total: Sums, layout: SumsLayout, noise: float | None) -> Candidates:
    """Each probe gives a label's distance from the labels' mean, which is the common bias."""
    images = total.counts[0].clamp(min=1)
    label = REACH * total.counts[1:] / images
    mean = _mean(total)
    if noise is not None:  # each site has taken its own centre from its features
        mean, label = torch.zeros_like(mean), label.clamp(-REACH, REACH)
    covariances = (REACH * total.first[1:] / images - label * mean).split(layout.widths, 1)
    scatters = _scatters(total, layout, noise, mean, total.counts[:1])
    weights = [
        torch.cholesky_solve(covariance.T, factor).T
        for covariance, (_, factor) in zip(covariances, scatters, strict=True)
    ]
    biases = [-weight @ own for weight, own in zip(weights, mean[0].split(layout.widths), strict=True)]
    return Candidates(
        weights, torch.stack(biases), total.counts[:1] >= 0.5, _common(total, layout, noise, label)
    )


def _on_a_line(means: Tensor, mean_noise: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """The grades' means as evenly spaced points, by least squares over the images; and their noise.

    All grades then inform one direction, that of ridge regression, and a grade without images has a place.
    """
    grades, shares = torch.arange(len(counts)).to(counts), counts / counts.sum()
    offsets = grades - shares @ grades
    to_slope = shares * offsets / (shares @ offsets.square())
    fitted = shares @ means + offsets[:, None] * (to_slope @ means)
    noise = (to_slope.square() @ mean_noise) * (grades - grades.mean()).square()
    return fitted, noise / (
        1 - 2 / max(len(counts), 3)
    )  # as `_noise_in_lengths` takes the means for unrelated


def _common(total: Sums, layout: SumsLayout, noise: float | None, bias: Tensor) -> Probes:
    common = Probes(total.counts[:0], bias.double())
    if noise is not None:
        return replace(common, centre=private.centre_of(total))
    typical, whitening = _familiarity(total, layout)
    return replace(common, typical=typical, whitening=whitening)


def _mean(total: Sums) -> Tensor:
    """[1, all widths]: of all images."""
    return total.first[:1] / total.counts[0].clamp(min=1)


def _scatters(
    total: Sums, layout: SumsLayout, noise: float | None, means: Tensor, counts: Tensor
) -> list[tuple[Tensor, Tensor]]:
    """Each probe's scatter about the `means` of so many images, and its factor with the ridge.

    A private run has only the scatter about the sites' centres.
    """
    if noise is not None:
        covariance, bound = private.denoised(total, noise)
        floor = (1 - covariance.trace()).clamp(min=0.1) / len(covariance)  # what noise hides, spread evenly
        scatter = covariance + floor * torch.eye(len(covariance))
        return [(scatter, _factor(scatter + torch.full_like(scatter[0], PRIVATE_RIDGE * bound).diag()))]
    pairs = zip(total.second, means.split(layout.widths, 1), strict=True)
    scatters = [(second - (mean.T * counts) @ mean) / total.counts[0].clamp(min=1) for second, mean in pairs]
    return [(scatter, _factor(scatter + (RIDGE * _diagonal(scatter)).diag())) for scatter in scatters]


def _classes(
    means: Tensor, scatter: Tensor, factor: Tensor, known: Tensor, mean_noise: Tensor
) -> tuple[Tensor, Tensor]:
    """One probe. Its logits are divided by their deviation within classes, so that all are equally loud."""
    middle = means[known].mean(0)
    weight = torch.cholesky_solve((means - middle).T, factor).T
    lengths = ((means - middle) * weight).sum(1) - _noise_in_lengths(factor, mean_noise, known)
    deviation = ((weight @ scatter) * weight).sum(1)[known].mean().clamp(min=1e-12).sqrt()
    return weight / deviation, -(weight @ middle + lengths / 2) / deviation


def _findings(
    means: Tensor, scatter: Tensor, factor: Tensor, known: Tensor, mean_noise: Tensor
) -> tuple[Tensor, Tensor]:
    """One probe: for each finding, `_classes` of the images without it and with it, as their margin."""
    pair = torch.ones(2, dtype=torch.bool)
    solved = [
        _classes(both, scatter, factor, pair, noise)
        for both, noise in zip(means.split(2), mean_noise.split(2), strict=True)
    ]
    weights, biases = (torch.stack(part) for part in zip(*solved, strict=True))
    return weights[:, 1] - weights[:, 0], biases[:, 1] - biases[:, 0]


def _noise_in_lengths(factor: Tensor, mean_noise: Tensor, known: Tensor) -> Tensor:
    """What noise adds to each mean's squared length, less a constant. It would rule a small class out."""
    if not mean_noise.any():
        return mean_noise
    return torch.cholesky_inverse(factor).trace() * mean_noise * (1 - 2 / known.sum().clamp(min=2))


def _familiarity(total: Sums, layout: SumsLayout) -> tuple[Tensor, Tensor]:
    """The last probe's mean over all images, and the matrix that whitens its features."""
    images = total.counts[0].clamp(min=1)
    typical = total.first[0, -layout.widths[-1] :] / images
    covariance = total.second[-1] / images - typical.outer(typical)
    factor = _factor(covariance + (DISTANCE_RIDGE * _diagonal(covariance)).diag())
    return typical, torch.linalg.solve_triangular(factor, torch.eye(len(factor)).to(factor), upper=False).T


def _diagonal(scatter: Tensor) -> Tensor:
    """With a floor, for channels that never vary."""
    return scatter.diagonal().clamp(min=0) + 1e-4 * scatter.diagonal().mean().clamp(min=0) + 1e-8


def _factor(matrix: Tensor) -> Tensor:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if failed:
        raise UserError("The total of the probes' sums is impossible: a site's sums are not those of images.")
    return factor
