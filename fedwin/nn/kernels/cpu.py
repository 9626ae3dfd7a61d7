"""The layers on the Numba kernels, each as one autograd function."""

import ctypes
import os
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor
from torch.autograd.function import once_differentiable

from fedwin.nn.draws import Mix
from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.kernels import cpu_sweeps
from fedwin.nn.kernels.cpu_rules import Batch, Inferred, Own, Rule, array
from fedwin.nn.kernels.reference import Inference, planar, shaped_like

VALUES_PER_THREAD = 1 << 18  # a smaller share costs more to hand over than to compute

_Body = ctypes.CFUNCTYPE(None, ctypes.py_object)
_forked = False

_LAST = torch.channels_last


def _note_fork() -> None:
    global _forked
    _forked = True  # GNU OpenMP would wait for ever for its parent's threads


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


@cache
def _parallel_region() -> Callable[..., None] | None:
    """`GOMP_parallel` of the OpenMP library that torch is linked to, if it has one."""
    try:
        function = ctypes.CDLL(torch._C.__file__).GOMP_parallel
    except (OSError, AttributeError):
        return None
    function.argtypes, function.restype = [_Body, ctypes.py_object, ctypes.c_uint, ctypes.c_uint], None
    return function


_call = _Body(lambda work: work())


def over_images(kernel: Any, images: int, values: int, *args: Any) -> None:
    """Call `kernel(start, stop, *args)` on ranges that cover `images`, which hold `values` in all.

    It uses torch's own OpenMP threads, as a second pool would compete with them: they keep spinning after
    each convolution. One thread computes an image from start to end, so no result depends on their number.
    """
    budget = torch.get_num_threads()
    parts = min(budget, images, values // VALUES_PER_THREAD)
    region = _parallel_region() if parts > 1 and not _forked and kernel.overloads else None
    if region is None:
        kernel(0, images, *args)
        return
    waiting, finished = iter(range(parts)), set()

    def work() -> None:
        for part in waiting:
            kernel(part * images // parts, (part + 1) * images // parts, *args)
            finished.add(part)

    region(_call, work, budget, 0)  # a smaller team would make OpenMP end its other threads
    if len(finished) < parts:  # ctypes prints an exception in a callback, and goes on
        raise RuntimeError("A normalisation kernel was interrupted.")


def _pixels(x: Tensor) -> ndarray:
    """[N, C, H, W] as [N, pixels, C]: a view if `x` is channels last, else a copy."""
    values = array(x.contiguous(memory_format=_LAST))
    return values.transpose(0, 2, 3, 1).reshape(len(values), -1, values.shape[1])


def _empty(images: int, like: Tensor) -> Tensor:
    return torch.empty((images, *like.shape[1:]), dtype=like.dtype, device=like.device, memory_format=_LAST)


@lru_cache(maxsize=64)
def _unmixed(pixels: int, channels: int) -> tuple[ndarray, int, ndarray]:
    return np.zeros(pixels, np.float32), pixels, np.empty((0, channels), np.float32)


def _mixing(mix: Mix | None, x: ndarray) -> tuple[ndarray, int, ndarray]:
    if mix is None:
        return _unmixed(*x.shape[1:])
    return array(mix.region).astype(np.float32).reshape(-1), int(mix.area), array(mix.share)


class _PerImage(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, mix: Mix | None, eps: float) -> Tensor:
        values = _pixels(x)
        images, _, channels = values.shape
        y = _empty(images, x)
        ctx.state = *_mixing(mix, values), *np.empty((2, images, 4, channels)), eps
        affine = array(weight), array(bias)
        over_images(cpu_sweeps.normalise_each, images, values.size, values, *ctx.state, *affine, _pixels(y))
        ctx.save_for_backward(x)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        values = _pixels(x)
        images, _, channels = values.shape
        dx, d_used = _empty(images, x), np.empty((images, 4, channels))
        over_images(
            cpu_sweeps.differentiate_each,
            images,
            values.size,
            values,
            *ctx.state,
            _pixels(dy),
            d_used,
            _pixels(dx),
        )
        d_weight, d_bias = map(torch.from_numpy, d_used[:, 2:].sum(0).astype(np.float32))
        return dx, d_weight, d_bias, None, None


def _apply_rules(
    x: Tensor, rules: Sequence[Rule], moments: ndarray, mix: Mix | None, eps: float
) -> tuple[Tensor, ndarray, tuple[ndarray, int, ndarray]]:
    """Fill `moments` [rules, N, 4, C]; return the maps, the statistics used and the mixing."""
    values, used = _pixels(x), np.empty(moments.shape)
    mixing = _mixing(mix, values)
    images = len(rules) * moments.shape[1]
    y, size = _empty(images, x), images * values[0].size
    over_images(cpu_sweeps.measure, images, size, values, *mixing, moments.reshape(images, 4, -1))
    for view, rule in enumerate(rules):
        rule.forward(moments[view], used[view])
    over_images(cpu_sweeps.apply, images, size, values, used.reshape(images, 4, -1), eps, _pixels(y))
    return y, used, mixing


def _error(like: Tensor, rule: Rule) -> Tensor | None:
    return None if rule.error is None else like.new_full((), rule.error)


class _Views(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        rules: Sequence[Rule],
        moments: ndarray,
        mix: Mix | None,
        eps: float,
        *parameters: Tensor,
    ) -> tuple[Tensor, Tensor | None]:
        y, used, mixing = _apply_rules(x, rules, moments, mix, eps)
        ctx.save_for_backward(x, *parameters)
        ctx.state = rules, moments, used, mixing, eps
        return y, _error(x, rules[-1])

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor, d_error: Tensor | None) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0]
        rules, moments, used, mixing, eps = ctx.state
        values, grads, d_used = _pixels(x), _pixels(dy), np.empty(used.shape)
        flat, error_weight = (len(grads), 4, -1), 0.0 if d_error is None else d_error.item()
        common = used.reshape(flat), eps, grads, d_used.reshape(flat)
        over_images(cpu_sweeps.differentiate_statistics, len(grads), grads.size, values, *common)
        gradients = [
            torch.from_numpy(gradient)
            for view, rule in enumerate(rules)
            for gradient in rule.backward(moments[view], used[view], d_used[view], error_weight)
        ]
        dx = _empty(len(values), x)
        arguments = values, *mixing, moments.reshape(flat), *common, _pixels(dx)
        over_images(cpu_sweeps.differentiate_input, len(values), grads.size, *arguments)
        return dx, None, None, None, None, *gradients


def _hand_over(y: Tensor, x: Tensor) -> Tensor:
    """`y` in the memory format of `x`, since a model that is not channels last may `view` its maps."""
    return y if x.stride(1) == 1 else y.contiguous()


def moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Each map's mean and variance, without a gradient."""
    values = _pixels(x)
    found = np.empty((len(values), 4, values.shape[2]))
    over_images(cpu_sweeps.measure, len(values), values.size, values, *_mixing(None, values), found)
    return torch.from_numpy(found[:, 0].astype(np.float32)), torch.from_numpy(found[:, 1].astype(np.float32))


def window_norm(x: Tensor, weight: Tensor, bias: Tensor, mix: Mix | None, eps: float) -> Tensor:
    """WIN, or without `mix` instance norm."""
    y = _PerImage.apply(x.contiguous(memory_format=_LAST), weight, bias, mix, float(eps))
    return _hand_over(y, x)


def normalise_views(
    x: Tensor, images: int, rules: Sequence[Rule], mix: Mix | None, eps: float
) -> tuple[Tensor, Tensor | None, ndarray]:
    """Normalise `images` maps by each rule in turn; `x` holds them all, or one set that the rules share.

    Returns the maps, and the regression error and moments of the last rule, which is the one that is mixed.
    """
    found = np.empty((len(rules), images, 4, x.shape[1]))
    if torch.is_grad_enabled():
        parameters = [parameter for rule in rules for parameter in rule.parameters]
        last = x.contiguous(memory_format=_LAST)
        y, error = _Views.apply(last, rules, found, mix, float(eps), *parameters)
    else:
        y, error = _apply_rules(x, rules, found, mix, float(eps))[0], _error(x, rules[-1])
    return _hand_over(y, x), error, found[-1]


def unseen_view(
    x: Tensor, mix: Mix | None, inference: Inference, observe: bool
) -> tuple[Tensor, Tensor | None, list[Tensor]]:
    """DCN's maps and any regression error. With `observe`, also the fields of `Conditioned`."""
    rule = Inferred(inference)
    y, error, moments = normalise_views(planar(x), x.shape[0], [rule], mix, inference.eps)
    return shaped_like(x, y), error, rule.observed(moments) if observe else []


def both_views(
    x: Tensor, images: int, mix: Mix | None, site: DomainBatchNorm2d, unseen: Inference | list[Tensor]
) -> tuple[Tensor, Tensor | None]:
    """Both views' maps and any regression error. Without a bank, `unseen` is a scale and a shift."""
    rule: Rule = Inferred(unseen) if isinstance(unseen, Inference) else Own(*unseen)
    y, error, _ = normalise_views(planar(x), images, [Batch(site, x.shape[2:].numel()), rule], mix, site.eps)
    return shaped_like(x, y), error
