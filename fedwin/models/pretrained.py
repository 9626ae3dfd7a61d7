"""Loading starting weights, whole or not at all."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import NamedTuple

from torch import Tensor, nn

from fedwin.configs.adapters import MERGE_FIRST
from fedwin.configs.hub import Published
from fedwin.configs.schema import ModelConfig
from fedwin.errors import UserError
from fedwin.models import hugging_face, timm_networks
from fedwin.models.parts import head_paths, within

logger = logging.getLogger(__name__)

MOST_NAMED = 8
MOST_PREFIXES = 24
_DERIVED = ("num_batches_tracked", "relative_position_index", "attn_mask", "position_ids")  # not weights
_WRAPPERS = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")  # at any depth
_ADAPTED = re.compile(r"(\b|_)lora[._]", re.IGNORECASE)
# Of two networks in a checkpoint, these are the ones that its training's own tools would not hand out.
_SECOND = re.compile(r"(\b|_)(student|ema|swa|momentum|encoder_k)(\b|_)")


class _Fit(NamedTuple):
    """Tensors under a network's own names, with the names that keep it from loading them."""

    tensors: dict[str, Tensor]
    unfit: list[str]
    spare: list[str]

    @property
    def faults(self) -> int:
        return len(self.unfit) + len(self.spare)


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
    adapted = [name for name in weights if _ADAPTED.search(name)]
    if adapted and not any(map(_ADAPTED.search, network.state_dict())):
        raise UserError(
            f"model.pretrained={settings.weights_source} holds an adapter, such as {adapted[0]:.100}, "
            f"without its adapter_config.json. {MERGE_FIRST}"
        )
    if isinstance(network, hugging_face.Classifier):
        backbone = network.backbone
        _load(backbone, weights, lambda part: _fit(backbone, *hugging_face.renamed(network, part)), settings)
    elif settings.decoder:
        _load_encoder(network.get_submodule("encoder.model"), weights, settings)
    else:
        _load(network, weights, lambda part: _fit_backbone(network, part), settings)


def check_digest(published: Published, settings: ModelConfig) -> None:
    if settings.weights_sha256 and (found := published.sha256()) != settings.weights_sha256:
        raise UserError(
            f"{published.source} is not the weights that this run is built on: its SHA-256 is {found}, and "
            f"model.weights_sha256 is {settings.weights_sha256}. Give the right ones as model.pretrained."
        )


def _fit_backbone(network: nn.Module, weights: dict[str, Tensor]) -> _Fit:
    weights = _for_colour(network, weights)
    if not hasattr(network, "pretrained_cfg"):  # not timm's
        linear = [path for path, module in network.named_modules() if isinstance(module, nn.Linear)]
        return _fit(network, weights, head=linear[-1:] or ["head"])
    head = head_paths(network)
    if _unfit(network, weights, head):
        weights = _for_colour(network, timm_networks.converted(network, weights))
    known = {*network.state_dict(), *dict(network.named_buffers())}
    spare = [name for name in weights if name not in known and not within(name, head)]
    return _fit(network, weights, spare, head)


def _for_colour(network: nn.Module, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Spread a grey network's first layer over the three colours, so that it reads their mean."""
    convolutions = {path: layer for path, layer in network.named_modules() if isinstance(layer, nn.Conv2d)}
    first = getattr(network, "pretrained_cfg", {}).get("first_conv") or [
        path for path, layer in convolutions.items() if layer.in_channels == 3
    ]
    weights = dict(weights)
    for path in convolutions.keys() & ([first] if isinstance(first, str) else first):
        grey = weights.get(f"{path}.weight")
        if grey is not None and grey.ndim == 4 and 3 * grey.shape[1] == convolutions[path].weight.shape[1]:
            share = 1 if "StdConv" in type(convolutions[path]).__name__ else 1 / 3  # it sets its own scale
            weights[f"{path}.weight"] = grey.float().repeat_interleave(3, 1) * share
            if f"{path}.gain" in weights:  # an NFNet's scale falls only with the root of the weight's size
                weights[f"{path}.gain"] = weights[f"{path}.gain"].float() / 3**0.5
    return weights


def _load_encoder(encoder: nn.Module, weights: dict[str, Tensor], settings: ModelConfig) -> None:
    """By way of the classifier that the weights are for. As an encoder, timm flattens or wraps its stages."""
    size = next(
        (vars(module)["img_size"] for module in encoder.modules() if "img_size" in vars(module)), None
    )
    whole = timm_networks.build_timm(settings, 2, size[0] if isinstance(size, tuple) else size)
    _load(whole, weights, lambda part: _fit_backbone(whole, part), settings)
    tensors = whole.state_dict()
    tensors |= {key: value for n, value in tensors.items() for key in (n.replace(".", "_", 1), f"model.{n}")}
    _load(encoder, tensors, lambda part: _fit(encoder, part), settings)


def _fit(
    network: nn.Module, weights: dict[str, Tensor], spare: Collection[str] = (), head: Collection[str] = ()
) -> _Fit:
    """`spare` tensors are a fault if they lie inside one of the network's parts, as a further block does."""
    parts = [name for name, child in network.named_children() if child.state_dict()]
    parts = [part for part in parts if not any(within(path, [part]) for path in head)]
    spare = [name for name in spare if within(name, parts) and not name.endswith(_DERIVED)]
    tensors = {name: weights[name] for name in _wanted(network, list(head)) if name in weights}
    return _Fit(tensors, _unfit(network, weights, list(head)), spare)


def _load(
    network: nn.Module,
    weights: dict[str, Tensor],
    fit: Callable[[dict[str, Tensor]], _Fit],
    settings: ModelConfig,
) -> None:
    """Load the tensors that `fit` the network: all of a checkpoint's, or those under one prefix."""
    source = f"model.pretrained={settings.weights_source}"
    if not any(map(_WRAPPERS.search, network.state_dict())):
        weights = {_WRAPPERS.sub("", name): tensor for name, tensor in weights.items()}
    tried: dict[str, _Fit] = {}
    whole: list[str] = []
    for prefix in _prefixes(weights, network):
        if not prefix.startswith(tuple(whole)):
            part = {name.removeprefix(prefix): weights[name] for name in weights if name.startswith(prefix)}
            tried[prefix] = fit(part)
            whole += [] if tried[prefix].faults else [prefix]
    if not whole:
        nearest = min(tried.values(), key=lambda each: each.faults)
        faults = {"missing or of another shape": nearest.unfit, "left over": nearest.spare}
        found = [f"{_listed(names)} {fault}" for fault, names in faults.items() if names]
        raise UserError(f"{source} does not fit {settings.name}: {'; '.join(found)}.")
    chosen, *others = [prefix for prefix in whole if not _SECOND.search(prefix)] or whole
    tensors = tried[chosen].tensors
    if any(not tensors[name].equal(tried[other].tensors[name]) for other in others for name in tensors):
        raise UserError(
            f"{source} holds several networks that fit, under {' and '.join(map(repr, whole)):.200}. "
            "Save the one that you want in a file of its own."
        )
    if len(whole) > 1:
        logger.info(f"{settings.weights_source} holds {len(whole)} networks that fit. {chosen!r} is used.")
    network.load_state_dict(tensors, strict=False)


def _prefixes(weights: dict[str, Tensor], network: nn.Module) -> list[str]:
    """Return the starts of names that have enough tensors to be the network, the shortest first."""
    counts = Counter(name[: dot.end()] for name in weights for dot in re.finditer(r"\.", name))
    fewest = len(list(network.parameters())) / 2
    found = [prefix for prefix, count in counts.items() if count >= fewest]
    return ["", *sorted(found, key=lambda prefix: prefix.count("."))[:MOST_PREFIXES]]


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
