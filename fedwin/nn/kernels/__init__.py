"""Chooses how a layer computes: fused kernels where they apply, else the plain-PyTorch reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from torch import Tensor

from fedwin.nn.draws import Mix
from fedwin.nn.kernels import reference

_reference_only = ContextVar("reference_only", default=False)


@contextmanager
def use_reference() -> Iterator[None]:
    """Make every layer in this thread take the plain-PyTorch path."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)


def moments(x: Tensor, mix: Mix | None = None) -> tuple[Tensor, Tensor]:
    """Mean and variance per image and channel, in float32 or better."""
    return reference.moments(x, mix)


def normalise(x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Standardise by `mean` and `var` [N, C], then apply `scale` and `shift` ([C] or [N, C])."""
    return reference.scale_shift(x, mean, scale * (var + eps).rsqrt(), shift.expand_as(mean))
