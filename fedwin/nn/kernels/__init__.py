"""Chooses how a layer computes: fused kernels where they apply, else the plain-PyTorch reference.

Numba and Triton are imported when a map first needs them. Every path sees a volume as one tall image.
"""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from fedwin.nn.draws import Mix
from fedwin.nn.kernels import reference
from fedwin.nn.kernels.reference import planar, shaped_like

FEWEST_CPU_CHANNELS = 8  # one vector
LARGEST_CUDA_IMAGE = 1 << 30  # offsets within one image are 32-bit
TRITON_DEVICE = "cuda"
TRITON_TYPES = (torch.float32, torch.float16, torch.bfloat16)

_reference_only = ContextVar("reference_only", default=False)


@contextmanager
def use_reference() -> Iterator[None]:
    """Make every layer in this thread take the plain-PyTorch path."""
    token = _reference_only.set(True)
    try:
        yield
    finally:
        _reference_only.reset(token)


def _may_fuse(x: Tensor, mix: Mix | None) -> bool:
    """Whether any kernel may take this map. Tracing, compiling and `torch.func` give no real values."""
    return not (
        torch.compiler.is_compiling()
        or _reference_only.get()
        or type(x) is not Tensor
        or torch.jit.is_tracing()
        or torch._C._are_functorch_transforms_active()
        or x.numel() == 0
        or (mix is not None and mix.rare)
    )


def on_numba(x: Tensor, weight: Tensor | None = None, mix: Mix | None = None) -> bool:
    """Whether the CPU kernels take this map, for a layer with this weight."""
    return (
        _may_fuse(x, mix)
        and x.is_cpu
        and x.dtype == torch.float32
        and (weight is None or (weight.dtype == torch.float32 and weight.is_cpu))
        and x.shape[1] >= FEWEST_CPU_CHANNELS
        and not torch.is_autocast_enabled("cpu")
    )


@cache
def triton_works(device: torch.device) -> bool:
    """Whether Triton can build a kernel for this device, and gets a small map's moments right.

    It needs a C compiler and a card that it knows. If it fails, it warns once.
    """
    x = torch.arange(24.0, dtype=torch.float32, device=device).view(1, 2, 3, 4)
    try:
        from fedwin.nn.kernels import cuda

        torch.testing.assert_close(cuda.moments(x, None), reference.moments(x, None))
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # Triton, its compiler and the driver each raise their own
        warnings.warn(
            f"The Triton kernels do not work on {device}, so the layers use plain PyTorch, which is "
            f"slower. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _operations(x: Tensor, mix: Mix | None = None) -> ModuleType:
    """The Triton kernels if they take this map, else the reference: both have the same three functions."""
    if (
        _may_fuse(x, mix)
        and x.device.type == TRITON_DEVICE
        and x.dtype in TRITON_TYPES
        and x.numel() <= LARGEST_CUDA_IMAGE * x.shape[0]
        and triton_works(x.device)
    ):
        from fedwin.nn.kernels import cuda

        return cuda
    return reference


def moments(x: Tensor, mix: Mix | None = None) -> tuple[Tensor, Tensor]:
    """Mean and variance per image and channel, in float32 or better."""
    if mix is None and not x.requires_grad and on_numba(x):
        from fedwin.nn.kernels import cpu

        return cpu.moments(planar(x))
    return _operations(x, mix).moments(planar(x), mix)


def normalise(x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    """Standardise by `mean` and `var` [N, C], then apply `scale` and `shift` ([C] or [N, C])."""
    return shaped_like(x, _operations(x).normalise(planar(x), mean, var, scale, shift, eps))


def window_norm(x: Tensor, scale: Tensor, shift: Tensor, mix: Mix | None, eps: float) -> Tensor:
    """Normalise each map by its own moments."""
    if on_numba(x, scale, mix):
        from fedwin.nn.kernels import cpu

        return shaped_like(x, cpu.window_norm(planar(x), scale, shift, mix, eps))
    return shaped_like(x, _operations(x, mix).window_norm(planar(x), scale, shift, mix, eps))
