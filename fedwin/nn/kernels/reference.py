"""The two operations that touch a feature map, and DCN between them: the kernels' plain oracle."""

from typing import NamedTuple

import torch
from torch import Tensor

from fedwin.nn.autoencoders import Rescaler, Standardiser
from fedwin.nn.draws import Mix
from fedwin.nn.statistics import rescaling_error, standardisation_error, widen


class Inference(NamedTuple):
    """One pass of DCN with a bank."""

    bank: Tensor  # [rows, 2 or 4, C]
    noise: Tensor | None  # [2, N, C], by which each image's bank is widened
    affine: list[Tensor]  # the layer's scale and shift, unless the bank's rows have their own
    standardiser: Standardiser
    rescaler: Rescaler
    target: list[Tensor]  # the mean, variance, scale and shift of Eq. 9 and 12, if there is a regression
    scale_free: bool
    eps: float


class Inferred(NamedTuple):
    """What normalises each image, all [N, C]; Eq. 9 + 12; w [N, C]; and Eq. 8 [N, rows, C]."""

    mean: Tensor
    var: Tensor
    scale: Tensor
    shift: Tensor
    error: Tensor | None
    weight: Tensor
    distance: Tensor


def planar(x: Tensor) -> Tensor:
    """A volume with its slices end to end, [N, C, D x H, W]: a view, channels first or last."""
    return x.flatten(2, 3) if x.ndim == 5 else x


def shaped_like(x: Tensor, y: Tensor) -> Tensor:
    """Undo `planar(x)` for its result `y`."""
    return y.unflatten(2, x.shape[2:4]) if x.ndim == 5 else y


def _precise(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def moments(x: Tensor, mix: Mix | None) -> tuple[Tensor, Tensor]:
    """Mean and variance [N, C] of each map (WIN Eq. 5), mixed with its region's if given (Eq. 6-8)."""
    x = _precise(x)
    mean = x.mean((2, 3))
    centred = x - mean[:, :, None, None]
    var = centred.square().mean((2, 3))
    if mix is None:
        return mean, var
    weights = mix.region.to(x.dtype) / mix.area
    offset = (centred * weights).sum((2, 3))
    region_var = ((centred - offset[:, :, None, None]).square() * weights).sum((2, 3))
    if mix.speckle is not None:
        offset, region_var = (mean + offset) * mix.speckle[0] - mean, region_var * mix.speckle[1].square()
    share = mix.share.to(x.dtype)
    return (
        mean if mix.moments == "variance" else mean + share * offset,
        var if mix.moments == "mean" else share * region_var + (1 - share) * var,
    )


def normalise(x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """WIN Eq. 1 and 2. The moments are [N, C]; the scale and shift are [C] or [N, C]."""
    factor = scale * (var + eps).rsqrt()
    y = (_precise(x) - mean[..., None, None]) * factor[..., None, None] + shift[..., None, None]
    return y.to(x.dtype)


def window_norm(x: Tensor, scale: Tensor, shift: Tensor, mix: Mix | None, eps: float) -> Tensor:
    """Normalise each map by its own moments."""
    return normalise(x, *moments(x, mix), scale, shift, eps)


def infer(mean: Tensor, var: Tensor, given: Inference) -> Inferred:
    """DCN Eq. 6-12, from each image's own moments."""
    bank, standardiser, blend = given.bank.to(mean.dtype), given.standardiser, given.standardiser.blend
    bank_mean, bank_var = bank[:, 0], bank[:, 1]
    if given.noise is not None:
        noise = given.noise.to(mean.dtype)[:, :, None]
        bank_mean, bank_var = widen(bank_mean, bank_var, noise, bank[:, 1].mean(0))
    distance = standardiser.distance(mean, var, bank_mean, bank_var)
    weight = standardiser.weigh(distance)
    sources = [part[None] for part in given.affine] or [bank[:, 2], bank[:, 3]]
    scale, shift = given.rescaler(mean, var, bank_mean, bank_var, *sources)
    error = None
    if given.target:
        goal = [part.detach().clone() for part in given.target]
        # Eq. 9 fits the auto-encoder; it does not pull the features towards the target.
        fitted = blend(weight, mean.detach(), bank_mean), blend(weight, var.detach(), bank_var)
        error = standardisation_error(*fitted, goal[0], goal[1], given.scale_free, given.eps)
        error = error + rescaling_error(scale, shift, goal[2], goal[3])
    mean, var = blend(weight, mean, bank_mean), blend(weight, var, bank_var)
    return Inferred(mean, var, scale, shift, error, weight.detach().mean(1), distance)
