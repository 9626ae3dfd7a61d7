"""DCN's inference on the kernels: two launches and the auto-encoders' products, and one more to regress."""

from typing import Any

import torch
import triton
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.nn import functional

from fedwin.nn.kernels.cuda import arithmetic, functions
from fedwin.nn.kernels.inference import Inference, Inferred
from fedwin.nn.statistics import widen


def _launch(kernel: Any, like: Tensor, *args: Any, **named: Any) -> None:
    images, channels = like.shape
    grid = images, triton.cdiv(channels, arithmetic.BLOCK.value)
    functions.launch(kernel, grid, *args, channels=channels, **named)


class _Infer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, given: Inference, layout: dict[str, int], *inputs: Any
    ) -> tuple[Tensor | None, ...]:
        """`inputs` are the first seven arguments of `arithmetic.infer`."""
        mean, errors = inputs[0], None
        used = mean.new_empty(5, *mean.shape)
        _launch(arithmetic.infer, mean, *inputs, used, **layout)
        if given.target:
            errors = torch.empty_like(used)
            arguments = used, *given.target, errors, float(given.eps)
            _launch(arithmetic.regress, mean, *arguments, scale_free=given.scale_free)
        ctx.save_for_backward(*inputs, errors)
        ctx.layout, ctx.own_affine = layout, bool(given.affine)
        *statistics, weight = used.unbind()
        ctx.mark_non_differentiable(weight)
        return *statistics, None if errors is None else errors[4].sum(), weight

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Any) -> tuple[Tensor | None, ...]:
        *inputs, errors = ctx.saved_tensors
        mean, d_used = inputs[0], [part.contiguous() for part in gradients[:4]]
        d_inputs = mean.new_empty(4, *mean.shape)
        d_outputs = [None if part is None else torch.empty_like(part) for part in inputs[5:]]
        arguments = *inputs, *d_used, errors, gradients[4], d_inputs, *d_outputs
        _launch(arithmetic.differentiate_inference, mean, *arguments, **ctx.layout)
        d_affine = d_inputs[2:].sum(1) if ctx.own_affine else (None, None)
        return None, None, d_inputs[0], d_inputs[1], None, *d_affine, *d_outputs


def _autoencode(inputs: Tensor, matrices: list[Tensor]) -> Tensor | None:
    if not matrices:
        return None
    encoder, decoder = matrices
    return functional.pad((inputs @ encoder).relu_(), (0, 1), value=1.0) @ decoder


def infer(mean: Tensor, var: Tensor, given: Inference) -> Inferred:
    """As `reference.infer`, for float32."""
    (images, channels), bank = mean.shape, given.bank.contiguous()
    rows, row_stride = len(bank), bank.shape[1] * channels
    sources = [part.contiguous() for part in given.affine] or [bank[:, 2], bank[:, 3]]
    layout = {"rows": rows, "image_stride": 0, "row_stride": row_stride}
    layout["source_stride"] = 0 if given.affine else row_stride
    if given.noise is not None:
        bank = torch.stack(widen(bank[:, 0], bank[:, 1], given.noise[:, :, None], bank[:, 1].mean(0)), 2)
        layout |= {"image_stride": 2 * rows * channels, "row_stride": 2 * channels}
    inputs = mean.contiguous(), var.contiguous(), bank, *sources
    distances = mean.new_empty(images * rows, channels + 1)
    features = mean.new_empty(2, images * rows, 2 * channels + 1)
    arguments = *inputs, distances, features, float(given.eps)
    _launch(arithmetic.encoder_inputs, mean, *arguments, scale_free=given.scale_free, **layout)
    logits, factors = (
        _autoencode(distances, given.standardiser.matrices),
        _autoencode(features, given.rescaler.matrices),
    )
    mean, var, scale, shift, error, weight = _Infer.apply(given, layout, *inputs, logits, factors)
    return Inferred(mean, var, scale, shift, error, weight, distances.view(images, rows, -1)[:, :, :-1])
