"""What goes into DCN's N x C arithmetic, and what comes out."""

from typing import NamedTuple

from torch import Tensor

from fedwin.nn.autoencoders import Rescaler, Standardiser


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
