"""Finds a network's norms, its stages, and the blocks of a transformer or a ConvNeXt.

A stage is a resolution at which norms work.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedwin.errors import UserError
from fedwin.nn.base import AnyBatchNorm, InstanceNorm, Norm2d, evaluating, sides

ImageSize = int | tuple[int, ...] | None  # a side, (H, W) or (D, H, W)
DEFAULT_IMAGE_SIZE = 224
DEFAULT_VOLUME_SIZE = 64
# A map that is still 1 x 1 beyond an image of this side, or so many voxels, comes after global pooling.
LARGEST_PROBE = 256
LARGEST_VOLUME_PROBE = 64**3
BATCH_NORM_VALUES = ("weight", "bias", "running_mean", "running_var")

_Volumetric = nn.Conv3d | nn.BatchNorm3d | nn.InstanceNorm3d

STAGES = 4
MOST_SPECIAL_TOKENS = 16  # class, distillation and register tokens

_Convolution = nn.Conv2d | nn.Conv3d


@dataclass(frozen=True)
class NormPosition:
    """Where a norm sits. If its map is 1 x 1, `needs` is an image size at which it is not."""

    stage: int
    needs: tuple[int, ...] | None


def is_frozen_batch_norm(module: nn.Module) -> bool:
    """torchvision, timm and transformers each have a class of their own, with all four values as buffers."""
    return all(module._buffers.get(name) is not None for name in BATCH_NORM_VALUES)


def replaceable_norms(model: nn.Module) -> dict[str, nn.Module]:
    """The batch norms; or in a network without any, the frozen ones; or else the instance norms."""
    modules = dict(model.named_modules())
    return (
        {name: module for name, module in modules.items() if isinstance(module, AnyBatchNorm)}
        or {name: module for name, module in modules.items() if is_frozen_batch_norm(module)}
        or {name: module for name, module in modules.items() if isinstance(module, InstanceNorm)}
    )


def blank_images(model: nn.Module, image_size: ImageSize) -> Tensor:
    """One image or volume of zeros that suits the model's first convolution."""
    kinds = nn.Conv2d | _Volumetric | AnyBatchNorm | InstanceNorm | Norm2d
    first = next((module for module in model.modules() if isinstance(module, kinds)), None)
    volumetric = isinstance(first, _Volumetric)
    if image_size is None:
        image_size = DEFAULT_VOLUME_SIZE if volumetric else DEFAULT_IMAGE_SIZE
    size = (image_size,) * (3 if volumetric else 2) if isinstance(image_size, int) else image_size
    if isinstance(first, nn.Conv2d | nn.Conv3d):
        return first.weight.new_zeros(1, first.in_channels, *size)
    return next(model.parameters(), torch.zeros(())).new_zeros(1, getattr(first, "num_features", 3), *size)


@contextmanager
def probing(model: nn.Module, images: Tensor) -> Iterator[ExitStack]:
    """Yield a stack for hooks, and then run the model on `images`, leaving no trace."""
    with evaluating(model), torch.no_grad(), ExitStack() as hooks:
        yield hooks
        try:
            model(images)
        except (RuntimeError, AssertionError, ValueError) as error:
            raise UserError(
                f"The model does not run on an image of {sides(images.shape[1:])}: give an image_size that "
                f"it accepts. It said: {error}"
            ) from error


def _map_areas(model: nn.Module, images: Tensor) -> dict[str, int]:
    areas: dict[str, int] = {}

    def note(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        if inputs[0].ndim > 3:  # a SyncBatchNorm may be given vectors
            areas.setdefault(name, math.prod(inputs[0].shape[2:]))

    with probing(model, images) as hooks:
        for name, module in replaceable_norms(model).items():
            hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
    return areas


def _may_grow(size: tuple[int, ...]) -> bool:
    return min(size) <= LARGEST_PROBE if len(size) == 2 else math.prod(size) <= LARGEST_VOLUME_PROBE


def place_layers(model: nn.Module, image_size: ImageSize) -> dict[str, NormPosition]:
    """Probe the model, and again with larger images while any map is 1 x 1."""
    if not replaceable_norms(model):
        return {}
    images = blank_images(model, image_size)
    size = tuple(images.shape[2:])
    areas = _map_areas(model, images)
    needs: dict[str, tuple[int, ...]] = {}
    with suppress(UserError):  # the model may take only one size
        while 1 in areas.values() and _may_grow(size):
            size = tuple(2 * side for side in size)
            larger = _map_areas(model, blank_images(model, size))
            grown = [name for name, area in larger.items() if area > 1 and areas.get(name) == 1]
            needs.update(dict.fromkeys(grown, size))
            areas = larger
    resolutions = sorted(set(areas.values()) - {1}, reverse=True)
    return {
        name: NormPosition(resolutions.index(area), needs.get(name))
        for name, area in areas.items()
        if area > 1
    }


def find_stages(model: nn.Module, image_size: ImageSize = None) -> dict[str, int]:
    """The stage of each norm that `convert` can replace, by name; 0 is the highest resolution.

    Those after global pooling, and those that eval mode never runs, are in no stage.
    """
    return {name: position.stage for name, position in place_layers(model, image_size).items()}


@dataclass(frozen=True)
class Layout:
    """How a block's input holds a map: as tokens [N, special + patches, C], or with the map's own axes."""

    channels: int
    grid: tuple[int, ...]
    channel_axis: int = -1
    special: int = 0

    def apply(self, change: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        """Give `change` the map [N, C, ...]. It may return both views of each image."""
        if x.ndim > 3:
            return change(x.movedim(self.channel_axis, 1)).movedim(1, self.channel_axis)
        special, patches = x[:, : self.special], x[:, self.special :]
        # The grid of an image of another size is unknown: a window is then a run of patches.
        grid = self.grid if patches.shape[1] == math.prod(self.grid) else (1, patches.shape[1])
        patches = change(patches.unflatten(1, grid).movedim(-1, 1)).movedim(1, -1).flatten(1, -2)
        return torch.cat([for_each_view(special, patches), patches], 1)


@dataclass(frozen=True)
class Block:
    module: nn.Module
    layout: Layout
    stage: int

    def prepend(self, name: str, layer: nn.Module) -> None:
        """Run `layer` on the block's input. It becomes the block's child, so no tensor changes its name."""
        self.module.add_module(name, layer.train(self.module.training))
        self.module.register_forward_pre_hook(partial(_before, name, self.layout), with_kwargs=True)


def for_each_view(x: Tensor, result: Tensor) -> Tensor:
    """`x`, twice over if the two views parted on the way to `result`."""
    return x if x.shape[0] == result.shape[0] else torch.cat([x, x])


def _input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return next(iter(args or kwargs.values()), None)


def _before(
    name: str, layout: Layout, block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    x = layout.apply(getattr(block, name), _input(args, kwargs))
    return ((x, *args[1:]), kwargs) if args else (args, kwargs | {next(iter(kwargs)): x})


def find_blocks(model: nn.Module, image_size: ImageSize = None) -> list[Block]:
    """The blocks whose input has two patches or more, in the order in which they run.

    A block is an innermost member of a list or sequence that has a norm and two linear layers or
    convolutions, and keeps the shape of its input. The last of the four stages is the second half of the
    blocks, the one before it the second quarter, and the first two share the first quarter.
    """
    grids: list[tuple[int, ...]] = []
    layouts: dict[nn.Module, Layout] = {}

    def note(block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        x, y = _input(args, kwargs), output[0] if isinstance(output, tuple) else output
        keeps_shape = isinstance(x, Tensor) and isinstance(y, Tensor) and x.shape == y.shape
        if keeps_shape and layouts.keys().isdisjoint(block.modules()) and (found := _layout(block, x, grids)):
            layouts[block] = found

    if not (candidates := set(_candidates(model))):
        return []
    with probing(model, blank_images(model, image_size)) as hooks:
        for module in model.modules():
            if isinstance(module, _Convolution):
                hooks.enter_context(
                    module.register_forward_hook(lambda *call: grids.append(call[2].shape[2:]))
                )
            elif module in candidates:
                hooks.enter_context(module.register_forward_hook(note, with_kwargs=True))
    starts = [max(1, len(layouts) >> halvings) for halvings in range(1, STAGES)]
    return [
        Block(block, layout, sum(index >= start for start in starts))
        for index, (block, layout) in enumerate(layouts.items())
        if math.prod(layout.grid) > 1
    ]


def _candidates(model: nn.Module) -> Iterator[nn.Module]:
    for parent in model.modules():
        for module in parent if isinstance(parent, nn.ModuleList | nn.Sequential) else ():
            layers = sum(isinstance(part, nn.Linear | _Convolution) for part in module.modules())
            if layers >= 2 and _norm_widths(module) and not isinstance(module, nn.Sequential):
                yield module


def _norm_widths(block: nn.Module) -> set[int]:
    """Libraries have many classes of layer norm and RMS norm. All have one weight for each channel."""
    weights = (part._parameters.get("weight") for part in block.modules())
    return {len(weight) for weight in weights if weight is not None and weight.ndim == 1}


def _layout(block: nn.Module, x: Tensor, grids: list[tuple[int, ...]]) -> Layout | None:
    """For the input of one image, after convolutions whose outputs had the sizes `grids`."""
    if x.ndim not in (3, 4, 5) or len(x) != 1:
        return None
    first, last = (x.shape[axis] in _norm_widths(block) for axis in (1, -1))
    if x.ndim == 3:
        return token_layout(x, grids) if last else None
    if first and (not last or any(isinstance(part, _Convolution) for part in block.modules())):
        return Layout(x.shape[1], tuple(x.shape[2:]), channel_axis=1)
    return Layout(x.shape[-1], tuple(x.shape[1:-1])) if last else None


def token_layout(x: Tensor, grids: list[tuple[int, ...]]) -> Layout | None:
    """Find the grid of the patches among tokens [N, tokens, C], after convolutions with these `grids`."""
    known = _with_mergers(grids or [(math.isqrt(x.shape[1]),) * 2])
    grid = max((one for one in known if math.prod(one) <= x.shape[1]), key=math.prod, default=(0,))
    special = x.shape[1] - math.prod(grid)
    return Layout(x.shape[2], grid, special=special) if special <= MOST_SPECIAL_TOKENS else None


def _with_mergers(grids: list[tuple[int, ...]]) -> Iterator[tuple[int, ...]]:
    """Each grid, and what is left of it each time that neighbouring patches merge, as in Swin."""
    for grid in grids:
        for halvings in range(max(grid).bit_length() + 1):
            yield tuple(-(-side >> halvings) for side in grid)
