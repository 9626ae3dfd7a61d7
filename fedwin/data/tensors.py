"""Batches of images as the model's input, plain or augmented.

torchvision's transforms draw once for a whole batch. Here every image has its own draw, and all
the geometry is one resampling and all the linear colour changes are one matrix.
"""

import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from fedwin.configs.data_schema import AugmentConfig

MEAN = (0.485, 0.456, 0.406)  # ImageNet's
STD = (0.229, 0.224, 0.225)

_LUMA = torch.tensor([0.299, 0.587, 0.114])
_TO_GREY = _LUMA.expand(3, 3)
_TO_YIQ = torch.tensor([[0.299, 0.587, 0.114], [0.596, -0.274, -0.322], [0.211, -0.523, 0.312]])
_QUARTER_TURN = _TO_YIQ.inverse() @ torch.tensor([[0.0, 0, 0], [0, 0, -1], [0, 1, 0]]) @ _TO_YIQ
_LARGEST_ASPECT = 4 / 3
_DRAWS = 18  # for each image

Device = torch.device | str


def _on_device(images: np.ndarray | Tensor, device: Device) -> Tensor:
    """float32 [N, S, S, 3], from 0 to 255."""
    if isinstance(images, np.ndarray):
        images = torch.from_numpy(np.require(images, requirements=["C", "W"]))
    return images.to(device).to(torch.float32, memory_format=torch.contiguous_format, copy=True)


def _normalised(pixels: Tensor) -> Tensor:
    """In place, a row of pixels at a time: broadcasting over three channels alone is slow."""
    count, height, width, _ = pixels.shape
    mean, std = (pixels.new_tensor(values * width) for values in (MEAN, STD))
    pixels.view(count, height, width * 3).sub_(255 * mean).div_(255 * std)
    return pixels.permute(0, 3, 1, 2)


def to_tensor(images: np.ndarray | Tensor, device: Device) -> Tensor:
    """uint8 [N, S, S, 3] as normalised float32 [N, 3, S, S], channels last in memory."""
    return _normalised(_on_device(images, device))


def augment(
    images: np.ndarray | Tensor, config: AugmentConfig, generator: torch.Generator, device: Device
) -> Tensor:
    """`to_tensor` with random changes. The draws are made on the CPU, so every device gets the same."""
    return _augmented(images, torch.rand(len(images), _DRAWS, generator=generator), config, device)


def augment_with_masks(
    images: np.ndarray | Tensor,
    masks: Tensor,
    config: AugmentConfig,
    generator: torch.Generator,
    device: Device,
) -> tuple[Tensor, Tensor]:
    """As `augment`, and the masks [N, S, S] moved with their images."""
    draws = torch.rand(len(images), _DRAWS, generator=generator)
    moved = _moved(masks.to(device)[:, None].float(), draws, config, "nearest")
    return _augmented(images, draws, config, device), moved[:, 0].long()


def _augmented(images: np.ndarray | Tensor, draws: Tensor, config: AugmentConfig, device: Device) -> Tensor:
    if config.rand_augment:
        images = _rand_augmented(images, draws[:, 17] < config.rand_augment)
    pixels = _on_device(images, device)
    count, height, width, _ = pixels.shape
    planes = _moved(pixels.permute(0, 3, 1, 2), draws, config, "bilinear")
    if config.blur:
        planes = _blurred(planes, (draws[:, 7] < config.blur).to(device))
    flat = planes.flatten(2)
    matrix, offset = (part.to(device) for part in _colour(draws[:, 8:16], config))
    shift = (offset @ flat.mean(dim=2, keepdim=True)).transpose(1, 2)
    pixels = torch.baddbmm(shift, flat.transpose(1, 2), matrix.transpose(1, 2)).clamp_(0, 255)
    if config.gamma:
        exponent = torch.exp(config.gamma * (2 * draws[:, 16] - 1)).to(device)
        pixels.div_(255).pow_(exponent[:, None, None]).mul_(255)
    return _normalised(pixels.view(count, height, width, 3))


def _geometry(draws: Tensor, config: AugmentConfig) -> Tensor:
    """[N, 2, 3]: from a place in the result to its place in the image, both from -1 to 1."""
    area, aspect, across, down, turn, mirror, upend = draws.unbind(1)
    if config.fixed_crop:
        area, aspect = torch.ones_like(area), torch.full_like(aspect, 0.5)
    area = 1 - (1 - config.crop) * area
    aspect = torch.exp((2 * aspect - 1) * (-area.log()).clamp(max=math.log(_LARGEST_ASPECT)))
    width, height = (area * aspect).sqrt(), (area / aspect).sqrt()
    left, top = (2 * across - 1) * (1 - width), (2 * down - 1) * (1 - height)
    if config.flip:
        width = torch.where(mirror < 0.5, -width, width)
    if config.vertical_flip:
        height = torch.where(upend < 0.5, -height, height)
    angle = (2 * turn - 1) * math.radians(config.rotation)
    cos, sin = angle.cos(), angle.sin()
    return torch.stack([width * cos, -height * sin, left, width * sin, height * cos, top], 1).view(-1, 2, 3)


def _moved(planes: Tensor, draws: Tensor, config: AugmentConfig, mode: str) -> Tensor:
    if not (config.crop < 1 or config.rotation or config.flip or config.vertical_flip):
        return planes
    geometry = _geometry(draws[:, :7], config).to(planes.device)
    count, _, height, width = planes.shape
    y, x = ((torch.arange(side, device=planes.device) * 2 + 1) / side - 1 for side in (height, width))
    places = torch.stack([x.repeat(height), y.repeat_interleave(width), x.new_ones(height * width)])
    grid = (geometry @ places).transpose(1, 2).reshape(count, height, width, 2)
    return F.grid_sample(planes, grid, mode, padding_mode="reflection", align_corners=False)


def _rand_augmented(images: np.ndarray | Tensor, chosen: Tensor) -> Tensor:
    """torchvision's RandAugment, an image at a time. It draws from torch's own generator."""
    from torchvision.transforms.v2 import RandAugment

    result, transform = torch.tensor(np.asarray(images)), RandAugment()
    for row in chosen.nonzero().flatten().tolist():
        result[row] = transform(result[row].permute(2, 0, 1)).permute(1, 2, 0)
    return result


def _blurred(planes: Tensor, chosen: Tensor) -> Tensor:
    """A 3 x 3 binomial blur of the chosen images."""
    soft = F.pad(planes[chosen], (1, 1, 1, 1), mode="replicate")
    soft = soft[..., :-2] + 2 * soft[..., 1:-1] + soft[..., 2:]
    planes[chosen] = (soft[..., :-2, :] + 2 * soft[..., 1:-1, :] + soft[..., 2:, :]) / 16
    return planes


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
