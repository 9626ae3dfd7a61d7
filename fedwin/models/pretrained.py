"""Loading starting weights, whole or not at all."""

from collections.abc import Collection

from torch import Tensor, nn

from fedwin.configs.hub import Published
from fedwin.configs.schema import ModelConfig
from fedwin.errors import UserError
from fedwin.models import hugging_face, timm_networks
from fedwin.models.parts import head_paths, within

MOST_NAMED = 8
_DERIVED = ("num_batches_tracked", "relative_position_index", "attn_mask", "position_ids")  # not weights


def load_pretrained(network: nn.Module, settings: ModelConfig) -> None:
    """Load `model.pretrained` into every layer but the head, which starts afresh."""
    source = settings.weights_source
    if source is None:
        return
    published = Published(source)
    check_digest(published, settings)
    load_weights(network, published.tensors(), settings)


def load_weights(network: nn.Module, weights: dict[str, Tensor], settings: ModelConfig) -> None:
    """Load tensors, under the names that they were published with, into every layer but the head."""
    if isinstance(network, hugging_face.Classifier):
        _load(network.backbone, *hugging_face.renamed(network.backbone, weights), [], settings)
    elif settings.decoder:
        _load_encoder(network.get_submodule("encoder.model"), weights, settings)
    else:
        _load_backbone(network, weights, settings)


def check_digest(published: Published, settings: ModelConfig) -> None:
    if settings.weights_sha256 and (found := published.sha256()) != settings.weights_sha256:
        raise UserError(
            f"{published.source} is not the weights that this run is built on: its SHA-256 is {found}, and "
            f"model.weights_sha256 is {settings.weights_sha256}. Give the right ones as model.pretrained."
        )


def _load_backbone(network: nn.Module, weights: dict[str, Tensor], settings: ModelConfig) -> None:
    if not hasattr(network, "pretrained_cfg"):  # not timm's
        linear = [path for path, module in network.named_modules() if isinstance(module, nn.Linear)]
        return _load(network, weights, [], linear[-1:] or ["head"], settings)
    head = head_paths(network)
    if _unfit(network, weights, head):
        weights = timm_networks.converted(network, weights)
    known = {*network.state_dict(), *dict(network.named_buffers())}
    spare = [name for name in weights if name not in known and not within(name, head)]
    _load(network, weights, spare, head, settings)


def _load_encoder(encoder: nn.Module, weights: dict[str, Tensor], settings: ModelConfig) -> None:
    """By way of the classifier that the weights are for. As an encoder, timm flattens or wraps its stages."""
    size = next(
        (vars(module)["img_size"] for module in encoder.modules() if "img_size" in vars(module)), None
    )
    whole = timm_networks.build_timm(settings, 2, size[0] if isinstance(size, tuple) else size)
    _load_backbone(whole, weights, settings)
    tensors = whole.state_dict()
    tensors |= {key: value for n, value in tensors.items() for key in (n.replace(".", "_", 1), f"model.{n}")}
    _load(encoder, tensors, [], [], settings)


def _load(
    network: nn.Module, weights: dict[str, Tensor], spare: list[str], head: list[str], settings: ModelConfig
) -> None:
    """`spare` tensors are a fault if they lie inside one of the network's parts, as a further block does."""
    parts = [name for name, child in network.named_children() if child.state_dict()]
    parts = [part for part in parts if not any(within(path, [part]) for path in head)]
    spare = [name for name in spare if within(name, parts) and not name.endswith(_DERIVED)]
    faults = {"missing or of another shape": _unfit(network, weights, head), "left over": spare}
    if found := [f"{_listed(names)} {fault}" for fault, names in faults.items() if names]:
        raise UserError(
            f"model.pretrained={settings.weights_source} does not fit {settings.name}: {'; '.join(found)}."
        )
    network.load_state_dict({name: weights[name] for name in _wanted(network, head)}, strict=False)


def _wanted(network: nn.Module, head: list[str]) -> dict[str, Tensor]:
    return {
        name: tensor
        for name, tensor in network.state_dict().items()
        if not within(name, head) and not name.endswith("num_batches_tracked")
    }


def _unfit(network: nn.Module, weights: dict[str, Tensor], head: list[str]) -> list[str]:
    wanted = _wanted(network, head)
    return [name for name in wanted if name not in weights or weights[name].shape != wanted[name].shape]


def _listed(names: Collection[str]) -> str:
    more = f" and {len(names) - MOST_NAMED} more" if len(names) > MOST_NAMED else ""
    return f"{', '.join(sorted(names)[:MOST_NAMED])}{more} {'is' if len(names) == 1 else 'are'}"
