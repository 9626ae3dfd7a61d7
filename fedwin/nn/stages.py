"""Finds a network's norms, and its stages: the resolutions at which they work."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial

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
