"""The Triton kernels as autograd functions. Nothing here reads a value back from the device."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedwin.nn.draws import Mix
from fedwin.nn.kernels import cuda_sweeps

MOST_STEPS = 16


class _Measured(NamedTuple):
    """What the gradient through the moments needs."""

    region: Tensor | None
    share: Tensor | None
    centres: Tensor | None
    area: Tensor | None


_NOT_MEASURED = _Measured(None, None, None, None)


def _dense(x: Tensor) -> Tensor:
    return x if x.is_contiguous(memory_format=torch.channels_last) else x.contiguous()


def _like(x: Tensor, dy: Tensor) -> Tensor:
    return dy.contiguous(memory_format=torch.contiguous_format if x.is_contiguous() else torch.channels_last)


def _plan(x: Tensor) -> tuple[tuple[int, int, int], dict[str, int]]:
    """A sweep's grid, and the arguments that describe its map."""
    images, channels, height, width = x.shape
    pixels = height * width
    tiles = triton.cdiv(pixels, cuda_sweeps.BLOCK_PIXELS.value)
    steps = min(MOST_STEPS, triton.next_power_of_2(tiles))
    stride_p, stride_c = (1, pixels) if x.is_contiguous() else (channels, 1)
    grid = images, triton.cdiv(channels, cuda_sweeps.BLOCK_CHANNELS.value), triton.cdiv(tiles, steps)
    return grid, {
        "pixels": pixels,
        "channels": channels,
        "stride_p": stride_p,
        "stride_c": stride_c,
        "steps": steps,
    }


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **named: Any) -> None:
    with torch.cuda.device_of(args[0]):
        kernel[grid](*args, **named)


def _floats(x: Tensor, *shape: int) -> Tensor:
    return x.new_empty(shape, dtype=torch.float32)


def _affine_stride(scale: Tensor | None) -> int:
    return scale.shape[1] if scale is not None and scale.ndim == 2 else 0


def _measure(x: Tensor, mix: Mix | None) -> tuple[Tensor, Tensor, _Measured]:
    images, channels, height, width = x.shape
    grid, shape = _plan(x)
    mixed, per_pixel = mix is not None, 1 / (height * width)
    measured = _Measured(None, None, _floats(x, images, 2, channels), None)
    if mix is not None:
        measured = _Measured(mix.region.contiguous().view(torch.uint8), mix.share, measured.centres, mix.area)
    origin = _floats(x, images, channels).copy_(x[:, :, height // 2, width // 2])
    sums = _floats(x, images, grid[2], 4, channels)
    launch(cuda_sweeps.sum_moments, grid, x, origin, measured.region, sums, mixed=mixed, **shape)
    mean, var = _floats(x, images, channels), _floats(x, images, channels)
    arrays = sums.sum(1) if grid[2] > 1 else sums, origin, measured.share, mean, var, measured.centres
    launch(cuda_sweeps.finish_moments, grid[:2], *arrays, per_pixel, measured.area, channels, mixed=mixed)
    return mean, var, measured


def _apply(x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    grid, shape = _plan(x)
    y = torch.empty_like(x)
    launch(cuda_sweeps.apply, grid, x, mean, var, scale, shift, y, eps, _affine_stride(scale), **shape)
    return y


def _differentiate_statistics(
    x: Tensor, dy: Tensor, mean: Tensor, var: Tensor, scale: Tensor, eps: float
) -> tuple[Tensor, ...]:
    grid, shape = _plan(x)
    sums = _floats(x, 4, x.shape[0], grid[2], x.shape[1])
    launch(
        cuda_sweeps.differentiate_statistics,
        grid,
        x,
        dy,
        mean,
        var,
        scale,
        sums,
        eps,
        _affine_stride(scale),
        **shape,
    )
    sums = sums.sum(2) if grid[2] > 1 else sums[:, :, 0]
    return sums[0], sums[1], *(sums[2:] if scale.ndim == 2 else sums[2:].sum(1))


def _differentiate_input(
    x: Tensor,
    direct: tuple[Tensor, Tensor, Tensor] | None,
    eps: float,
    measured: _Measured = _NOT_MEASURED,
    d_moments: tuple[Tensor, Tensor] | None = None,
) -> Tensor:
    """`direct` is (dy, variance, scale), and `d_moments` the gradient of the own mean and variance."""
    grid, shape = _plan(x)
    dx = torch.empty_like(x)
    dy, var, scale = direct or (None, None, None)
    arrays = (
        x,
        dy,
        var,
        scale,
        measured.region,
        measured.share,
        measured.centres,
        *(d_moments or (None, None)),
        dx,
    )
    numbers = eps, _affine_stride(scale), 1 / shape["pixels"], measured.area
    flags = {
        "direct": dy is not None,
        "through_moments": d_moments is not None,
        "mixed": measured.share is not None,
    }
    launch(cuda_sweeps.differentiate_input, grid, *arrays, *numbers, **shape, **flags)
    return dx


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, mix: Mix | None) -> tuple[Tensor, Tensor]:
        mean, var, ctx.measured = _measure(x, mix)
        ctx.save_for_backward(x)
        return mean, var

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_mean: Tensor, d_var: Tensor) -> tuple[Tensor | None, ...]:
        d_moments = d_mean.contiguous(), d_var.contiguous()
        return _differentiate_input(ctx.saved_tensors[0], None, 0.0, ctx.measured, d_moments), None


class _Normalise(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, shift: Tensor, eps: float
    ) -> Tensor:
        ctx.save_for_backward(x, mean, var, scale)
        ctx.eps = eps
        return _apply(x, mean, var, scale, shift, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, var, scale = ctx.saved_tensors
        dy = _like(x, dy)
        d_used = _differentiate_statistics(x, dy, mean, var, scale, ctx.eps)
        return _differentiate_input(x, (dy, var, scale), ctx.eps), *d_used, None


class _WindowNorm(torch.autograd.Function):
    """Both of the above, with one sweep for the input's gradient where they take two and a sum."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, scale: Tensor, shift: Tensor, mix: Mix | None, eps: float) -> Tensor:
        mean, var, ctx.measured = _measure(x, mix)
        ctx.save_for_backward(x, mean, var, scale)
        ctx.eps = eps
        return _apply(x, mean, var, scale, shift, eps)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, mean, var, scale = ctx.saved_tensors
        dy = _like(x, dy)
        d_mean, d_var, d_scale, d_shift = _differentiate_statistics(x, dy, mean, var, scale, ctx.eps)
        dx = _differentiate_input(x, (dy, var, scale), ctx.eps, ctx.measured, (d_mean, d_var))
        return dx, d_scale, d_shift, None, None


def moments(x: Tensor, mix: Mix | None) -> tuple[Tensor, Tensor]:
    return _Moments.apply(_dense(x), mix)


def normalise(x: Tensor, mean: Tensor, var: Tensor, scale: Tensor, shift: Tensor, eps: float) -> Tensor:
    statistics = (part.contiguous() for part in (mean, var, *torch.broadcast_tensors(scale, shift)))
    return _Normalise.apply(_dense(x), *statistics, float(eps))


def window_norm(x: Tensor, scale: Tensor, shift: Tensor, mix: Mix | None, eps: float) -> Tensor:
    return _WindowNorm.apply(_dense(x), scale.contiguous(), shift.contiguous(), mix, float(eps))
