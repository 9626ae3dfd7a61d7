"""The frozen network's published weights, on the machine that is allowed to fetch them."""

import hashlib

import safetensors.torch

from fedwin.configs.backbone import probe_wording
from fedwin.configs.published import Published, Unfetched
from fedwin.configs.schema import ProbeConfig
from fedwin.errors import UserError
from fedwin.probes.backbone import Backbone, identity

_checked: set[tuple[str, str | None]] = set()  # a study asks for each of its runs


def fetch_weights(settings: ProbeConfig) -> bytes:
    """As one safetensors file, from the hub's cache, the hub or a folder. It has the settings' digest."""
    try:
        content = Published(str(settings.pretrained)).safetensors()
    except Unfetched as error:
        raise UserError(
            f"{error.cause} There are two ways on: copy that model's folder to this machine and give "
            "probe.model=FOLDER (with resume=, probe.pretrained=FOLDER), or start a new run without probes: "
            "method=fedwin, or under privacy.epsilon method=win."
        ) from error
    except UserError as error:
        raise UserError(probe_wording(error)) from error
    if (found := hashlib.sha256(content).hexdigest()) != settings.weights_sha256:
        raise UserError(
            f"{settings.pretrained} is not the weights that this run is built on: its SHA-256 is {found}, "
            f"and probe.weights_sha256 is {settings.weights_sha256}. Give the right ones as probe.pretrained."
        )
    return content


def check_weights(settings: ProbeConfig) -> None:
    """Raise a `UserError` unless the weights can be had, and fit the network."""
    if (key := (identity(settings), settings.pretrained)) not in _checked:
        Backbone(settings, safetensors.torch.load(fetch_weights(settings)))
        _checked.add(key)
