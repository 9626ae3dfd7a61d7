"""The kernels' check of themselves, at first use on a device."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from fedwin.nn.autoencoders import Rescaler, Standardiser
from fedwin.nn.draws import Draws
from fedwin.nn.kernels import reference
from fedwin.nn.kernels.inference import Inference
from fedwin.nn.settings import Window
from fedwin.nn.statistics import EPS

TOLERANCES = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
SHAPE = (2, 35, 23, 25)  # more than one block of channels and one span of pixels, and neither is full


@cache
def kernels_work(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether the kernels build and agree with the reference. If not, it warns, once."""
    try:
        # Another thread has none of the caller's autocast, inference mode or checkpointing hooks.
        with ThreadPoolExecutor(1) as pool:
            for compare in (_compare, _compare_inference):
                pool.submit(compare, device, dtype).result()
    except Exception as error:  # Triton, its compiler and the driver each raise their own
        warnings.warn(
            f"The Triton kernels failed their check for {dtype} on {device}, so the layers use plain "
            f"PyTorch, which is slower. {type(error).__name__}: {error}",
            RuntimeWarning,
            stacklevel=2,
        )
        return False
    return True


def _compare(device: torch.device, dtype: torch.dtype) -> None:
    from fedwin.nn.kernels.cuda import functions

    generator = torch.Generator().manual_seed(0)
    x, dy = (torch.randn(SHAPE, generator=generator).to(device, dtype) for _ in range(2))
    scale, shift = torch.randn(2, SHAPE[1], generator=generator).to(device)
    draws = Draws()
    draws.seed(0)
    mix = draws.mix(Window(alpha=1.0), len(x), x)

    def results(source: ModuleType, layout: torch.memory_format, fused: bool) -> list[Tensor]:
        inputs = [
            part.detach().requires_grad_() for part in (x.contiguous(memory_format=layout), scale, shift)
        ]
        if fused:
            y = source.window_norm(*inputs, mix, EPS)
        else:
            y = source.normalise(inputs[0], *source.moments(inputs[0], mix), *inputs[1:], EPS)
        return [part.float() for part in (y, *torch.autograd.grad(y, inputs, dy))]

    expected = results(reference, torch.contiguous_format, fused=False)
    for layout, fused in (
        (torch.channels_last, True),
        (torch.channels_last, False),
        (torch.contiguous_format, True),
    ):
        _require_close(results(functions, layout, fused), expected, dtype)


def _compare_inference(device: torch.device, _: torch.dtype) -> None:
    from fedwin.nn.kernels.cuda import conditioning

    images, channels = SHAPE[:2]
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        coders = Standardiser(channels), Rescaler(channels)
        for coder in coders:
            torch.nn.init.normal_(coder.matrices[1], std=0.2)
        own, dy = (0.5 + torch.rand(2, 4, images, channels)).to(device)
        bank, target = (0.5 + torch.rand(2, 4, channels)).to(device)
    mean, var, *affine = (part.clone().requires_grad_() for part in (*own[:2], *own[2:, 0]))
    inputs = [mean, var, *affine, *(part for coder in coders for part in coder.to(device).matrices)]
    given = Inference(bank.view(2, 2, channels), None, affine, *coders, [*target], True, EPS)

    def results(source: ModuleType) -> list[Tensor]:
        found = source.infer(mean, var, given)
        return [*found, *torch.autograd.grad((torch.stack(found[:4]) * dy).mean() + found.error, inputs)]

    # The matrix products may run in TensorFloat-32, which is as coarse as float16.
    _require_close(results(conditioning), results(reference), torch.float16)


def _require_close(results: list[Tensor], expected: list[Tensor], dtype: torch.dtype) -> None:
    for found, wanted in zip(results, expected, strict=True):
        error = float((found - wanted).detach().abs().max() / wanted.detach().abs().max().clamp(min=1e-9))
        if not error <= TOLERANCES[dtype]:
            raise ArithmeticError(f"they differ from the reference by {error:.1e} of its largest value")
