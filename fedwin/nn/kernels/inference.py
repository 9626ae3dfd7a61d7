"""What a kernel needs of a DCN layer."""

from typing import NamedTuple

from torch import Tensor


class Inference(NamedTuple):
    """One pass of DCN with a bank. An auto-encoder is its two matrices, or none if it is switched off."""

    bank: Tensor  # [rows, 2 or 4, C]
    noise: Tensor | None  # [2, N, C], by which each image's bank is widened
    affine: list[Tensor]  # the layer's scale and shift, unless the bank's rows have their own
    standardiser: list[Tensor]
    rescaler: list[Tensor]
    target: list[Tensor]  # the mean, variance, scale and shift of Eq. 9 and 12, if there is a regression
    scale_free: bool
    eps: float
