"""Moves an in-place ReLU into the CPU kernel of the layer before it."""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fedwin.nn.base import Norm2d, evaluating
from fedwin.nn.control import find_layers
from fedwin.nn.kernels import RECTIFIED, use_reference
from fedwin.nn.stages import DEFAULT_IMAGE_SIZE, ImageSize, blank_images

Model = TypeVar("Model", bound=nn.Module)


class ReLUOnce(nn.ReLU):
    """A ReLU that passes over a map which a kernel has just rectified."""

    def forward(self, input: Tensor) -> Tensor:
        if getattr(input, RECTIFIED, False):
            delattr(input, RECTIFIED)
            return input
        return super().forward(input)


class _FirstUses(TorchFunctionMode):
    """Notes, for each layer, the ReLU modules that take its output before anything else touches it."""

    def __init__(self) -> None:
        super().__init__()
        self.untouched: dict[int, tuple[Tensor, nn.Module]] = {}
        self.takers: dict[nn.Module, list[nn.Module | None]] = {}

    def note_output(self, layer: nn.Module, inputs: object, output: Tensor) -> None:
        self.untouched[id(output)] = output, layer
        self.takers.setdefault(layer, []).append(None)

    def note_relu(self, relu: nn.Module, inputs: tuple[Tensor]) -> None:
        if found := self.untouched.pop(id(inputs[0]), None):
            self.takers[found[1]][-1] = relu

    def _touch(self, value: object) -> None:
        self.untouched.pop(id(value), None)
        if isinstance(value, list | tuple):
            for item in value:
                self._touch(item)

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        self._touch([args, list((kwargs or {}).values())])
        return func(*args, **(kwargs or {}))


def fuse_relu(model: Model, image_size: ImageSize = DEFAULT_IMAGE_SIZE) -> Model:
    """Let each layer of a converted model apply the `nn.ReLU(inplace=True)` that comes straight after it.

    The model computes the same, and its `state_dict` is unchanged. But such a layer, called by itself or
    seen through a hook, may now give rectified output: do this last, and change no activation afterwards.
    """
    layers = list(find_layers(model, Norm2d).values())
    relus = [module for module in model.modules() if type(module) in (nn.ReLU, ReLUOnce) and module.inplace]
    uses, images = _FirstUses(), blank_images(model, image_size)
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(uses.note_output))
        for relu in relus:
            hooks.enter_context(relu.register_forward_pre_hook(uses.note_relu))
        with evaluating(model), torch.no_grad(), use_reference(), uses:
            model(images)
    for layer in layers:
        takers = uses.takers.get(layer, []) if layer.after is None else list(layer.after)
        layer.rectify = bool(takers) and all(taker in relus for taker in takers)
        if layer.rectify:
            for taker in takers:
                taker.__class__ = ReLUOnce
    return model
