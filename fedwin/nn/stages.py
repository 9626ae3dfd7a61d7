"""Finds a network's stages: the resolutions at which its batch norms work."""

from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from fedwin.errors import UserError
from fedwin.nn.base import BatchNorm, Norm2d, evaluating

ImageSize = int | tuple[int, int]
DEFAULT_IMAGE_SIZE = 224
LARGEST_PROBE = 256  # a map that is still 1 x 1 beyond this size comes after global pooling


@dataclass(frozen=True)
class NormPosition:
    """Where a batch norm sits. If its map is 1 x 1, `needs` is an image size at which it is not."""

    stage: int
    needs: tuple[int, int] | None


Placement = NormPosition  # its name in the first release


def blank_images(model: nn.Module, image_size: ImageSize) -> Tensor:
    """One image of zeros that suits the model's first convolution."""
    height, width = (image_size, image_size) if isinstance(image_size, int) else image_size
    for module in model.modules():
        if isinstance(module, nn.Conv2d):
            return module.weight.new_zeros(1, module.in_channels, height, width)
        if isinstance(module, BatchNorm | Norm2d):
            like = next(model.parameters(), torch.zeros(()))
            return like.new_zeros(1, module.num_features, height, width)
    raise UserError("This model has no BatchNorm2d.")


def _map_areas(model: nn.Module, images: Tensor) -> dict[str, int]:
    areas: dict[str, int] = {}

    def note(name: str, _: nn.Module, inputs: tuple[Tensor]) -> None:
        areas.setdefault(name, inputs[0].shape[2] * inputs[0].shape[3])

    with evaluating(model), torch.no_grad(), ExitStack() as hooks:
        for name, module in model.named_modules():
            if isinstance(module, BatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(partial(note, name)))
        model(images)
    return areas


def place_layers(model: nn.Module, image_size: ImageSize) -> dict[str, NormPosition]:
    """Probe the model, and again with larger images while any map is 1 x 1."""
    images = blank_images(model, image_size)
    size = (images.shape[2], images.shape[3])
    try:
        areas = _map_areas(model, images)
    except (RuntimeError, AssertionError, ValueError) as error:
        raise UserError(
            f"The model does not run on an image of {list(images.shape[1:])}: give an image_size that it "
            f"accepts. It said: {error}"
        ) from error
    needs: dict[str, tuple[int, int]] = {}
    with suppress(RuntimeError, AssertionError, ValueError):  # the model may take only one size
        while 1 in areas.values() and min(size) <= LARGEST_PROBE:
            size = (2 * size[0], 2 * size[1])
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


def find_stages(model: nn.Module, image_size: ImageSize = DEFAULT_IMAGE_SIZE) -> dict[str, int]:
    """Each batch norm's stage, by name; 0 is the highest resolution.

    Those after global pooling, and those that eval mode never runs, are in no stage.
    """
    return {name: position.stage for name, position in place_layers(model, image_size).items()}
