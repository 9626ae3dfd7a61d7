"""Networks, with ordinary batch norm: a method converts them."""

from typing import Any

from torch import nn

from fedwin import plugins
from fedwin.configs.schema import ModelConfig
from fedwin.errors import UserError
from fedwin.models.pretrained import load_pretrained
from fedwin.models.small import SmallNet
from fedwin.models.unet import UNet

__all__ = ["SmallNet", "UNet", "build_network", "load_pretrained"]

_OWN: dict[str, Any] = {"small": SmallNet, "unet": UNet}


def build_network(settings: ModelConfig, outputs: int) -> nn.Module:
    """The architecture with random weights. It reads no file and downloads nothing."""
    if settings._target_:
        factory = plugins.by_target("model._target_", settings._target_)
    elif settings.name in _OWN:
        factory = _OWN[settings.name]
    elif from_timm(settings.name):
        if settings.args:  # timm's arguments include paths and downloads, and settings may come from afar
            raise UserError(f"model.args: {settings.name} takes no arguments.")
        import timm

        return timm.create_model(settings.name, pretrained=False, num_classes=outputs)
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

    return name in timm.list_models()
