"""Starting a network from a bundle's weights, whichever method and adapters trained them."""

import hashlib

import safetensors.torch
from torch import Tensor, nn

from fedwin.configs.plan import Plan
from fedwin.configs.schema import ModelConfig
from fedwin.configs.starting_bundle import WEIGHTS, StartingBundle
from fedwin.errors import UserError, os_errors
from fedwin.files import read_tensor_file
from fedwin.models.parts import head_paths, within
from fedwin.models.pretrained import load_weights
from fedwin.models.tuning import LORA_ALPHA

BACKBONE = "/backbone/"  # before the names of the probes' frozen network


def load_bundle(
    network: nn.Module, bundle: StartingBundle, settings: ModelConfig, plan: Plan
) -> dict[str, Tensor]:
    """Load the bundle into a network that no method has converted, and return its tensors for `load_layers`.

    The head is loaded if the task and the classes are the bundle's.
    """
    stored = _read(bundle, settings)
    if not bundle.plan.has_network:
        frozen = {
            name.removeprefix(BACKBONE): one for name, one in stored.items() if name.startswith(BACKBONE)
        }
        load_weights(network, frozen, settings)
        return {}
    head = [path for path in head_paths(network) if path != "decoder"]
    stored = _without_adapters(stored, bundle.plan.model.lora_rank)
    if (bundle.plan.task, bundle.plan.classes) != (plan.task, plan.classes):
        stored = {name: one for name, one in stored.items() if not within(_plain(name), head)}
    loaded = _load_fitting(network, {_plain(name): one for name, one in stored.items()} | stored)
    # A norm that the bundle's method replaced starts afresh. A filter or a matrix never does.
    needed = (name for name, one in network.named_parameters() if one.ndim > 1 and not within(name, head))
    if unfit := [name for name in needed if name not in loaded]:
        raise UserError(
            f"model.pretrained={bundle.folder} does not fit this run's network: {unfit[0]} is missing or of "
            "another shape. Keep the bundle's model.args, its kind of task and the size of its images."
        )
    return stored


def load_layers(model: nn.Module, stored: dict[str, Tensor], settings: ModelConfig) -> None:
    """Load the method's own layers, as far as the bundle's method had the same."""
    if not stored:
        return
    _load_fitting(model, stored)
    replaced = {_plain(name).rpartition(".")[0] for name in stored if ".unseen." in name}
    if settings.tune == "head" and any(f"{path}.running_var" in model.state_dict() for path in replaced):
        raise UserError(
            "model.tune=head would keep batch norm's statistics, and the bundle's method has none. "
            "Use that method, or model.tune=full."
        )


def _read(bundle: StartingBundle, settings: ModelConfig) -> dict[str, Tensor]:
    path = bundle.folder / WEIGHTS
    with os_errors(f"Cannot read {path}", "Copy the bundle again."):
        content = read_tensor_file(path)
    digest = hashlib.sha256(content).hexdigest()
    if digest != bundle.weights_sha256:
        raise UserError(f"{path} is damaged: its hash is not the one beside it. Copy the bundle again.")
    if settings.weights_sha256 not in (None, digest):
        raise UserError(f"{path} is not the weights that this run is built on: see model.weights_sha256.")
    try:
        return safetensors.torch.load(content)
    except safetensors.SafetensorError as error:
        raise UserError(f"{path} is damaged: it is not a safetensors file. Copy the bundle again.") from error


def _without_adapters(stored: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
    """Fold each low-rank adapter into its layer's weight."""
    folded = {name.replace(".base_layer.", "."): one for name, one in stored.items() if ".lora_" not in name}
    for name, down in stored.items():
        if (path := name.removesuffix(".lora_A.default.weight")) != name:
            change = stored[f"{path}.lora_B.default.weight"].flatten(1) @ down.flatten(1)
            weight = folded[f"{path}.weight"]
            folded[f"{path}.weight"] = weight + LORA_ALPHA / rank * change.view(weight.shape)
    return folded


def _plain(name: str) -> str:
    """Return the name that a tensor had before HarmoFL wrapped its network, or DCN replaced its norm."""
    return name.removeprefix("network.").replace(".unseen.", ".")


def _load_fitting(network: nn.Module, tensors: dict[str, Tensor]) -> set[str]:
    own = network.state_dict()
    fitting = {name: one for name, one in tensors.items() if name in own and one.shape == own[name].shape}
    network.load_state_dict(fitting, strict=False)
    return set(fitting)
