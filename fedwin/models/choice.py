"""The network that a plan calls for, whose built-in names serve images and volumes alike."""

from collections.abc import Callable
from functools import partial

from torch import nn

from fedwin import plugins
from fedwin.configs.plan import Plan
from fedwin.errors import UserError
from fedwin.models import build_network
from fedwin.models.synced_norms import hide_synced_norms
from fedwin.models.unet import SmallNet3d, UNet3d


def network_for(plan: Plan) -> nn.Module:
    settings, data, outputs = plan.model, plan.data, len(plan.classes)
    own: dict[str, Callable[..., nn.Module]] = {
        "small": partial(SmallNet3d, channels=data.volume_channels),
        "unet": partial(UNet3d, channels=data.volume_channels, spacing=data.volumes.spacing[::-1]),
    }
    if data.volumes.enabled and settings.name in own and not settings._target_:
        if others := sorted(settings.args.keys() - {"widths"}):
            raise UserError(f"model.args.{others[0]}: for volumes, model={settings.name} takes only widths.")
        return plugins.call("model.args", own[settings.name], outputs, **settings.args)
    network = build_network(settings, outputs, data.image_size)
    if not settings.convert_synced:
        hide_synced_norms(network)
    if data.volumes.enabled and not any(isinstance(layer, nn.Conv3d) for layer in network.modules()):
        raise UserError(
            f"The model {settings._target_ or settings.name} has no 3D convolution, so it cannot take "
            "volumes. Use model=unet, model=small, or a 3D network of your own."
        )
    return network
