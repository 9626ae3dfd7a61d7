"""Chooses how a layer computes: fused kernels where they apply, else the plain-PyTorch reference."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from fedwin.nn.draws import Mix
from fedwin.nn.kernels import reference

FEWEST_CPU_CHANNELS = 8  # one vector

_reference_only = ContextVar("reference_only", default=False)


@contextmanager
def use_reference() -> Iterator[None]:
    """Make every layer in this thread take the plain-PyTorch path."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)


def _may_fuse(x: Tensor) -> bool:
    """Kernels need real values: tracing, compiling and `torch.func` have none to give."""
    return not (
        torch.compiler.is_compiling()
        or _reference_only.get()
        or type(x) is not Tensor
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or x.numel() == 0
    )


def on_numba(x: Tensor, weight: Tensor | None = None) -> bool:
    """Whether the CPU kernels take this map, for a layer with this weight."""
    return (
        _may_fuse(x)
        and x.is_cpu
        and x.dtype == torch.float32
        and (weight is None or (weight.dtype == torch.float32 and weight.is_cpu))
        and x.shape[1] >= FEWEST_CPU_CHANNELS
        and not torch.is_autocast_enabled("cpu")
    )


def moments(x: Tensor, mix: Mix | None = None) -> tuple[Tensor, Tensor]:
    """Mean and variance per image and channel, in float32 or better."""
    if mix is None and not x.requires_grad and on_numba(x):
        from fedwin.nn.kernels.cpu import functions

        return functions.moments(x)
    return reference.moments(x, mix)


def normalise(x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Standardise by `mean` and `var` [N, C], then apply `scale` and `shift` ([C] or [N, C])."""
    return reference.scale_shift(x, mean, scale * (var + eps).rsqrt(), shift.expand_as(mean))


def window_norm(x: Tensor, scale: Tensor, shift: Tensor, mix: Mix | None, eps: float) -> Tensor:
    """Normalise each map by its own moments, mixed if `mix` is given."""
    if on_numba(x, scale):
        from fedwin.nn.kernels.cpu import functions

        return functions.window_norm(x, scale, shift, mix, eps, False)
    return normalise(x, *moments(x, mix), scale, shift, eps)
