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
    share = mix.share.to(x.dtype)
    return mean + share * offset, share * region_var + (1 - share) * var


def scale_shift(x: Tensor, centre: Tensor, scale: Tensor, shift: Tensor) -> Tensor:
    """`(x - centre) * scale + shift`, each of them [N, C]."""
    y = (_precise(x) - centre[:, :, None, None]) * scale[:, :, None, None] + shift[:, :, None, None]
    return y.to(x.dtype)
