"""Batches of images as the model's input, plain or augmented.

torchvision's transforms draw once for a whole batch. Here every image has its own draw, all the geometry is
one resampling, and all the linear colour changes are one matrix. `Transforms` are those that torchvision or
the user's own code applies on the host. They draw from PyTorch's global generator, which each round seeds.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedwin import plugins
from fedwin.configs.data_schema import AugmentConfig, TransformConfig
from fedwin.devices import constant
from fedwin.errors import UserError

MEAN = (0.485, 0.456, 0.406)  # ImageNet's
STD = (0.229, 0.224, 0.225)
VOLUME_MEAN, VOLUME_STD = 0.5, 0.25

_LUMA = torch.tensor([0.299, 0.587, 0.114])
_TO_GREY = _LUMA.expand(3, 3)
_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_QUARTER_TURN = _TO_YIQ.inverse() @ torch.tensor([[0.0, 0, 0], [0, 0, -1], [0, 1, 0]]) @ _TO_YIQ
_LARGEST_ASPECT = 4 / 3
_DRAWS = 18  # for each image
# The columns of `draw_changes`.
GEOMETRY, MATRIX, OFFSET, EXPONENT, BLURRED, CHOSEN = slice(0, 6), slice(6, 15), slice(15, 24), 24, 25, 26
SECOND, CHANNEL_EXPONENTS = slice(27, 54), slice(54, 57)  # those that `with_second_draw` adds

Device = torch.device | str

KEY = "data.augment.transform"


@constant
def _levels(width: int) -> np.ndarray:
    """The mean and the deviation along a row of pixels."""
    return 255 * np.tile(np.array([MEAN, STD], np.float32), width)


@constant
def _places(height: int, width: int) -> Tensor:
    """[3, pixels]: each pixel's x and y, from -1 to 1, and a one."""
    y, x = ((torch.arange(side) * 2 + 1) / side - 1 for side in (height, width))
    return torch.stack([x.repeat(height), y.repeat_interleave(width), x.new_ones(height * width)])


@constant
def _unshearing(height: int, width: int) -> Tensor:
    """Factors that keep a turn a turn, where the two sides, both from -1 to 1, differ in length."""
    return torch.tensor([[1, height / width, 1], [width / height, 1, 1]])


def _floats(pixels: Tensor) -> Tensor:
    return pixels.to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _normalised(pixels: Tensor) -> Tensor:
    """In place, a row of pixels at a time: broadcasting over three channels alone is slow."""
    count, height, width, _ = pixels.shape
    mean, std = _levels(pixels.device, width)
    pixels.view(count, height, width * 3).sub_(mean).div_(std)
    return pixels.permute(0, 3, 1, 2)


def to_tensor(images: np.ndarray | Tensor, device: Device) -> Tensor:
    """Turn uint8 [N, H, W, 3] into normalised float32 [N, 3, H, W], channels last in memory.

    Volumes, [N, C, z, y, x] from about 0 to 1, keep their shape.
    """
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(np.require(images, requirements=["C", "W"]))
    images = images.to(device)
    return _centred(images.float()) if images.ndim == 5 else _normalised(_floats(images))


def draw_changes(count: int, config: AugmentConfig, generator: torch.Generator) -> Tensor:
    """Draw all that is random in each image's augmentation, on the CPU so that every device gets the same."""
    draws = torch.rand(count, _DRAWS, generator=generator)
    matrices = _geometry(draws[:, :7], config), *_colour(draws[:, 8:16], config)
    exponent = torch.exp(config.gamma * (2 * draws[:, 16] - 1))
    switches = draws[:, 7] < config.blur, draws[:, 17] < config.rand_augment
    return torch.column_stack([*(matrix.flatten(1) for matrix in matrices), exponent, *switches])


def with_second_draw(
    changes: Tensor, config: AugmentConfig, generator: torch.Generator, same_geometry: bool
) -> Tensor:
    """`changes`, and beside each row those of the image's second draw. A mask needs the `same_geometry`."""
    second = draw_changes(len(changes), config, generator)
    if same_geometry:
        second[:, GEOMETRY] = changes[:, GEOMETRY]
    exponents = torch.exp(config.second_gamma * (2 * torch.rand(len(changes), 3, generator=generator) - 1))
    return torch.column_stack([changes, second, exponents])


def apply_changes(pixels: Tensor, changes: Tensor, config: AugmentConfig) -> Tensor:
    """`to_tensor` with all of `changes` but RandAugment, on their device and without the host."""
    if pixels.ndim == 5:
        return _centred(_changed_patches(pixels, changes, config))
    return _normalised(_changed(pixels, changes, config))


def apply_second_draw(pixels: Tensor, changes: Tensor, config: AugmentConfig) -> Tensor:
    """As `apply_changes`, for the columns that `with_second_draw` added."""
    if pixels.ndim == 5:
        exponents = changes[:, CHANNEL_EXPONENTS][:, torch.arange(pixels.shape[1], device=pixels.device) % 3]
        return _centred(
            _changed_patches(pixels, changes[:, SECOND], config) ** exponents[..., None, None, None]
        )
    changed = _changed(pixels, changes[:, SECOND], config)
    if config.second_gamma:
        exponents = changes[:, CHANNEL_EXPONENTS].repeat(1, changed.shape[2])
        changed.flatten(2).div_(255).pow_(exponents[:, None]).mul_(255)
    return _normalised(changed)


def _changed(pixels: Tensor, changes: Tensor, config: AugmentConfig) -> Tensor:
    """float32 [N, H, W, 3], from 0 to 255."""
    count, height, width, _ = pixels.shape
    flat = _moved_and_blurred(_floats(pixels).permute(0, 3, 1, 2), changes, config).flatten(2)
    matrix, offset = (changes[:, columns].view(count, 3, 3) for columns in (MATRIX, OFFSET))
    shift = (offset @ flat.mean(dim=2, keepdim=True)).transpose(1, 2)
    pixels = torch.baddbmm(shift, flat.transpose(1, 2), matrix.transpose(1, 2)).clamp_(0, 255)
    if config.gamma:
        pixels.div_(255).pow_(changes[:, EXPONENT, None, None]).mul_(255)
    return pixels.view(count, height, width, 3)


def _changed_patches(patches: Tensor, changes: Tensor, config: AugmentConfig) -> Tensor:
    """Every axial slice moves as an image would, and each channel changes as a grey one's would."""
    flat = _moved_and_blurred(patches.float().flatten(1, 2), changes, config).reshape(*patches.shape[:2], -1)
    colours = torch.arange(patches.shape[1], device=flat.device) % 3
    gain, offset = (changes[:, part].view(-1, 3, 3).sum(2, True)[:, colours] for part in (MATRIX, OFFSET))
    flat = (gain * flat + offset * flat.mean(2, True)).clamp_(min=0)
    return (flat ** changes[:, EXPONENT, None, None] if config.gamma else flat).view(patches.shape)


def _centred(volumes: Tensor) -> Tensor:
    return (volumes - VOLUME_MEAN).div_(VOLUME_STD).contiguous(memory_format=torch.channels_last_3d)


def move_masks(masks: Tensor, changes: Tensor, config: AugmentConfig) -> Tensor:
    """The masks, [N, S, S] or [N, z, y, x], moved as `apply_changes` moves their images."""
    planes = masks.reshape(len(masks), -1, *masks.shape[-2:]).float()
    return _moved(planes, changes, config, "nearest").reshape(masks.shape).long()


def _geometry(draws: Tensor, config: AugmentConfig) -> Tensor:
    """[N, 2, 3]: from a place in the result to its place in the image, both from -1 to 1."""
    area, aspect, across, down, turn, mirror, upend = draws.unbind(1)
    if config.fixed_crop:
        area, aspect = torch.ones_like(area), torch.full_like(aspect, 0.5)
    area = 1 - (1 - config.crop) * area
    aspect = torch.exp((2 * aspect - 1) * (-area.log()).clamp(max=math.log(_LARGEST_ASPECT)))
    width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
    left, top = (2 * across - 1) * (1 - width), (2 * down - 1) * (1 - height)
    if config.flip is True:  # `settle_flip` decides `auto`
        width = torch.where(mirror < 0.5, -width, width)
    if config.vertical_flip:
        height = torch.where(upend < 0.5, -height, height)
    angle = (2 * turn - 1) * math.radians(config.rotation)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([width * cos, -height * sin, left, width * sin, height * cos, top], 1).view(-1, 2, 3)


def _moved(planes: Tensor, changes: Tensor, config: AugmentConfig, mode: str) -> Tensor:
    if not (config.crop < 1 or config.rotation or config.flip or config.vertical_flip):
        return planes
    count, _, height, width = planes.shape
    matrices = changes[:, GEOMETRY].view(count, 2, 3).contiguous()
    if height != width:
        matrices = matrices * _unshearing(planes.device, height, width)
    places = matrices @ _places(planes.device, height, width)
    grid = places.transpose(1, 2).reshape(count, height, width, 2)
    return F.grid_sample(planes, grid, mode, padding_mode="reflection", align_corners=False)


def rand_augmented(pixels: Tensor, chosen: Tensor) -> Tensor:
    """torchvision's RandAugment, an image at a time. It chooses its operations on the host."""
    from torchvision.transforms.v2 import RandAugment

    result, transform = pixels.clone(), RandAugment()
    for row in chosen.nonzero().flatten().tolist():
        result[row] = transform(result[row].permute(2, 0, 1)).permute(1, 2, 0)
    return result


def _moved_and_blurred(planes: Tensor, changes: Tensor, config: AugmentConfig) -> Tensor:
    """Move each image, and give those that were chosen for it a 3 x 3 binomial blur."""
    planes = _moved(planes, changes, config, "bilinear")
    if not config.blur:
        return planes
    soft = F.pad(planes, (1, 1, 1, 1), mode="replicate")
    soft = soft[..., :-2].add(soft[..., 1:-1], alpha=2).add_(soft[..., 2:])
    soft = soft[..., :-2, :].add(soft[..., 1:-1, :], alpha=2).add_(soft[..., 2:, :]).div_(16)
    return torch.where(changes[:, BLURRED, None, None, None] > 0, soft, planes)


def _colour(draws: Tensor, config: AugmentConfig) -> tuple[Tensor, Tensor]:
    """Two [N, 3, 3] matrices, for a pixel's colour and the image's mean colour. The products are added."""
    signed = (2 * draws - 1)[:, :, None, None]
    brightness = 1 + config.brightness * signed[:, 0]
    contrast = 1 + config.contrast * signed[:, 1]
    saturation = 1 + config.saturation * signed[:, 2]
    angle = 2 * math.pi * config.hue * signed[:, 3]
    gains = 1 + config.channel_gain * signed[:, 4:7, 0]
    chroma = angle.cos() * (torch.eye(3) - _TO_GREY) + angle.sin() * _QUARTER_TURN
    matrix = brightness * gains * contrast * (_TO_GREY + saturation * chroma)
    offset = brightness * gains * (1 - contrast) * _TO_GREY
    grey = (draws[:, 7] < config.grey)[:, None, None]
    return torch.where(grey, _TO_GREY @ matrix, matrix), torch.where(grey, _TO_GREY @ offset, offset)


class Transforms:
    """Each image has its own draw. They come before the crop and the colour changes, on 8-bit pixels."""

    def __init__(self, config: AugmentConfig) -> None:
        self.config = config
        self.own = own_transform(config.transform)
        self.steps: list[tuple[float, Callable[[Tensor], Tensor]]] = []
        if config.auto_augment or config.aug_mix or config.random_erasing:
            from torchvision.transforms import v2

            erasing = v2.RandomErasing(1.0, value=[255 * level for level in MEAN])
            shares = config.auto_augment, config.aug_mix, config.random_erasing
            steps = zip(shares, (v2.AutoAugment(), v2.AugMix(), erasing), strict=True)
            self.steps = [(share, step) for share, step in steps if share]

    def __call__(self, pixels: Tensor, masks: Tensor | None = None) -> tuple[Tensor, Tensor | None]:
        """For uint8 [N, H, W, 3], and any masks [N, H, W]."""
        if not (self.steps or self.own):
            return pixels, masks
        images = pixels.cpu().clone()
        moved = None if masks is None else masks.cpu().clone()
        for row, image in enumerate(images.permute(0, 3, 1, 2)):
            if self.own:
                self._apply_own(self.own, image, None if moved is None else moved[row])
            for share, step in self.steps:
                if torch.rand(()) < share:
                    image.copy_(step(image))
        return images.to(pixels.device), None if moved is None else moved.to(pixels.device)

    def _apply_own(self, transform: Callable[..., Any], image: Tensor, mask: Tensor | None) -> None:
        from torchvision import tv_tensors

        given = [tv_tensors.Image(image.contiguous()), *([] if mask is None else [tv_tensors.Mask(mask)])]
        name = self.config.transform.label
        try:
            found = [transform(*given)] if mask is None else [*transform(*given)]
        except Exception as error:  # a user's code raises its own
            what = "an image" if mask is None else "an image and its mask"
            raise UserError(f"{KEY}: {name} fails on {what} ({type(error).__name__}: {error}).") from error
        if [*map(_described, found)] != [*map(_described, given)]:
            raise UserError(
                f"{KEY}: {name} must return what it gets, {' and '.join(map(_described, given))}, and "
                f"returns {' and '.join(map(_described, found))}. Leave resizing and normalising to fedwin."
            )
        for old, new in zip((image, mask), found, strict=False):
            if old is not None:
                old.copy_(new)


def _described(value: Any) -> str:
    return f"{value.dtype} {list(value.shape)}" if isinstance(value, Tensor) else type(value).__name__


def own_transform(keys: TransformConfig) -> Callable[..., Any] | None:
    if keys._target_:
        factory = plugins.by_target(f"{KEY}._target_", keys._target_)
    elif keys.name:
        factory = plugins.by_name("transform", keys.name, KEY)
    else:
        return None
    try:
        return plugins.call(f"{KEY}.args", factory, **keys.args)
    except (TypeError, ValueError) as error:
        raise UserError(f"{KEY}.args: {keys.label} refuses them ({error}).") from error


def check_transforms(config: AugmentConfig, shape: tuple[int, int], masks: bool) -> None:
    """Raise now what the user's transform would raise in training."""
    if config.transform.label:
        with torch.random.fork_rng(devices=[]):
            pixels = torch.randint(256, (8, *shape, 3), dtype=torch.uint8)
            Transforms(config)(pixels, pixels[..., 0] % 2 if masks else None)


def draw_blend(config: AugmentConfig, height: int, width: int) -> Tensor:
    """[H, W]: the share of each pixel that a batch's images take from their partners.

    It is what torchvision's MixUp or CutMix makes of a black image beside a white one.
    """
    from torchvision.transforms import v2

    kinds = ((v2.MixUp, config.mixup), (v2.CutMix, config.cutmix))
    mixers = [kind(alpha=alpha, num_classes=2) for kind, alpha in kinds if alpha]
    pair = torch.arange(2.0).view(2, 1, 1, 1).expand(2, 1, height, width)
    return mixers[int(torch.randint(len(mixers), ()))](pair, torch.arange(2))[0][0, 0]
