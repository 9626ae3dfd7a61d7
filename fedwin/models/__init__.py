"""Networks, with their usual normalisation: a method converts them."""

import re
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fedwin import plugins
from fedwin.configs.schema import ModelConfig
from fedwin.data.augmentation import MEAN, STD
from fedwin.errors import UserError
from fedwin.models.hugging_face import build_backbone, build_classifier
from fedwin.models.osnet import OSNet
from fedwin.models.pretrained import load_pretrained
from fedwin.models.small import SmallNet
from fedwin.models.timm_networks import build_segmenter, build_timm
from fedwin.models.unet import UNet

__all__ = ["OSNet", "SmallNet", "UNet", "build_network", "load_pretrained"]

_OWN: dict[str, Any] = {"small": SmallNet, "unet": UNet, "osnet": OSNet}


def expect_levels(network: nn.Module, settings: ModelConfig) -> None:
    """Batches come with ImageNet's mean and deviation. A hook converts them, so no tensor is renamed."""
    if settings.mean is None and settings.std is None:
        return
    mean, std = torch.tensor(settings.mean or MEAN), torch.tensor(settings.std or STD)
    network.register_buffer("input_scale", torch.tensor(STD) / std, persistent=False)
    network.register_buffer("input_shift", (torch.tensor(MEAN) - mean) / std, persistent=False)
    network.register_forward_pre_hook(_converted)


def _converted(network: nn.Module, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    images, *rest = inputs
    shape = (3,) + (1,) * (images.dim() - 2)
    scale, shift = (network.get_buffer(name).view(shape) for name in ("input_scale", "input_shift"))
    return images * scale + shift, *rest


def build_network(
    settings: ModelConfig, outputs: int, image_size: int | Sequence[int] | None = None
) -> nn.Module:
    """The architecture with random weights. It reads no file and downloads nothing."""
    network = _architecture(settings, outputs, image_size)
    expect_levels(network, settings)
    return network


def count_parameters(
    settings: ModelConfig, outputs: int, image_size: int | Sequence[int] | None = None
) -> int:
    """On PyTorch's meta device, where a network takes no memory."""
    try:
        with torch.device("meta"):
            if settings.architecture is None or settings._target_:
                network = _architecture(settings, outputs, image_size)
            else:  # its head's width is found by running it
                network = build_backbone(settings)
    except RuntimeError:
        if settings.args:
            raise
        network = _architecture(settings, outputs, image_size)  # a fixed one that reads values as it is built
    return sum(parameter.numel() for parameter in network.parameters())


def _architecture(settings: ModelConfig, outputs: int, image_size: int | Sequence[int] | None) -> nn.Module:
    if settings._target_:
        factory = plugins.by_target("model._target_", settings._target_)
    elif settings.name in _OWN:
        factory = _OWN[settings.name]
    elif settings.architecture is not None:
        return build_classifier(settings, outputs, image_size)
    elif from_timm(settings.name):
        return (build_segmenter if settings.decoder else build_timm)(settings, outputs, image_size)
    else:
        factory = plugins.by_name("model", settings.name)
    network = plugins.call("model.args", factory, outputs, **settings.args)
    if not isinstance(network, nn.Module):
        raise UserError(f"The model {settings.name} must be a torch.nn.Module, not {type(network).__name__}.")
    return network


def from_timm(name: str) -> bool:
    """Whether timm builds the model of this name. An installed plug-in outranks it."""
    if name in plugins.installed("model"):
        return False
    import timm

    return bool(re.fullmatch(r"[\w.-]+", name)) and timm.is_model(name)
