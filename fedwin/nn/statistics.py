"""Arithmetic on means and variances that the layers and the server's episodes share."""

import torch
from torch import Tensor

EPS = 1e-5
LIMIT = 3.0  # scale-free quantities are clamped to this, so that a dead channel cannot dominate
MEAN_SPREAD = 0.5
LOG_VAR_SPREAD = 0.7
LARGEST_LOG_VAR = 60.0  # keeps a variance, and a sum of them, finite in float32


def relative(
    mean: Tensor, var: Tensor, base_mean: Tensor, base_var: Tensor, eps: float = EPS
) -> tuple[Tensor, Tensor]:
    """The mean in deviations from a base, and the log of the variance ratio, both clamped."""
    base_var = base_var + eps
    offset = (mean - base_mean) * base_var.rsqrt()
    return offset.clamp(-LIMIT, LIMIT), ((var + eps) / base_var).log().clamp(-LIMIT, LIMIT)


def standardisation_error(
    mean: Tensor,
    var: Tensor,
    target_mean: Tensor,
    target_var: Tensor,
    scale_free: bool = True,
    eps: float = EPS,
) -> Tensor:
    """DCN Eq. 9 as a mean over images and channels, in the units of `relative` if `scale_free`."""
    if scale_free:
        mean_error, var_error = relative(mean, var, target_mean, target_var, eps)
    else:
        mean_error, var_error = mean - target_mean, var - target_var
    return (mean_error.square() + var_error.square()).mean()


def rescaling_error(scale: Tensor, shift: Tensor, target_scale: Tensor, target_shift: Tensor) -> Tensor:
    """DCN Eq. 12 as a mean over images and channels."""
    return ((scale - target_scale).square() + (shift - target_shift).square()).mean()


def scale_shift_draws(reach: Tensor, normal: Tensor, strength: float) -> Tensor:
    """A shift [2, N, C] from uniform draws [N, 1] and standard normal draws [2, N, C]."""
    shift = normal * reach
    shift[0] *= MEAN_SPREAD * strength
    shift[1] *= LOG_VAR_SPREAD * strength
    return shift


def draw_shift(
    images: int, channels: int, strength: float = 1.0, generator: torch.Generator | None = None
) -> Tensor:
    """A random change of domain for each image, [2, images, channels], to give to `widen`.

    With k ~ U(0, 1) per image, row 0 is 0.5 k N(0, 1) and row 1 is 0.7 k N(0, 1), times `strength`.
    """
    reach = torch.rand(images, 1, generator=generator)
    return scale_shift_draws(reach, torch.randn(2, images, channels, generator=generator), strength)


def widen(mean: Tensor, var: Tensor, shift: Tensor, unit_var: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Move the mean by `shift[0]` deviations and the log-variance by `shift[1]`.

    The deviation is the root of `unit_var`, by default `var`. Give two calls the same `unit_var` to move
    an image's moments and their target by the same amount.
    """
    deviation = (var if unit_var is None else unit_var).sqrt()
    return mean + shift[0] * deviation, var * shift[1].exp()


def summary_row(summary: Tensor) -> Tensor:
    """A site's mean and variance, [2, C], from its summary, [4, C].

    By the law of total variance, with per-image variances taken as log-normal.
    """
    mean, mean_deviation, log_var, log_var_deviation = summary
    within = (log_var + log_var_deviation.square() / 2).clamp(max=LARGEST_LOG_VAR).exp()
    return torch.stack([mean, within + mean_deviation.square()])


def with_row(summary: Tensor, mean: Tensor, var: Tensor) -> Tensor:
    """The summary of the same images, shifted and scaled so that its row is `mean` and `var`."""
    tiny = torch.finfo(summary.dtype).tiny
    log_ratio = var.clamp(min=tiny).log() - summary_row(summary)[1].clamp(min=tiny).log()
    return torch.stack([mean, summary[1] * (log_ratio / 2).exp(), summary[2] + log_ratio, summary[3]])
