"""The two operations that touch a feature map, in plain PyTorch: the oracle for every kernel."""

import torch
from torch import Tensor

from fedwin.nn.draws import Mix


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
    weights = mix.region_on(x.device).to(x.dtype) / mix.area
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
