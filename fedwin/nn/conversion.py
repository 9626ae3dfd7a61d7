"""Replaces a network's batch norms, or inserts gated layers where it has none."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fedwin.errors import UserError
from fedwin.nn.base import DEFAULT_CONDITIONING, BatchNorm, Model, Norm2d, sides
from fedwin.nn.dcn import DomainConditionedNorm2d
from fedwin.nn.dsbn import DomainBatchNorm2d, DomainValues
from fedwin.nn.gated import HIDDEN, GatedNorm
from fedwin.nn.statistics import EPS
from fedwin.nn.structure import (
    BATCH_NORM_VALUES,
    STAGES,
    ImageSize,
    NormPosition,
    blank_images,
    find_blocks,
    is_frozen_batch_norm,
    place_layers,
)
from fedwin.nn.two_view import FedWinNorm2d
from fedwin.nn.win import WindowNorm2d
from fedwin.words import counted

Factory = Callable[[Any, int], nn.Module]  # from a norm and its stage

# A kind's layer, and how many stages of the lowest resolution keep their batch norm by default.
KINDS: dict[str, tuple[Callable[..., nn.Module], int]] = {
    "win": (WindowNorm2d, 0),
    "dsbn": (DomainBatchNorm2d, 0),
    "dcn": (partial(FedWinNorm2d, window=None), 1),
    "fedwin": (FedWinNorm2d, 1),
}


def convert(
    model: Model,
    kind: str | Factory,
    *,
    stages: Iterable[int] | None = None,
    keep_last: int | None = None,
    image_size: ImageSize = None,
    **layer_options: Any,
) -> Model:
    """Replace 2D, 3D and synchronised batch norms in place, keeping their values, and return the model.

    In a network without any, it replaces the frozen batch norms, or else the instance norms. Where
    there are none of those either, as in a transformer or a ConvNeXt, it puts a `GatedNorm` before each
    block, which starts as the identity.

    "fedwin" puts the two-view layer in all but the last stage. The command's `method=fedwin` keeps batch norm
    in the last three: `fedwin.network` builds that.

    Args:
        kind: "win", "dsbn", "dcn", "fedwin", or a function from a batch norm and its stage to the module
            that replaces it. A function that returns the batch norm itself leaves it.
        stages: the stages to convert, as `find_stages` numbers them. It overrides `keep_last`.
        keep_last: how many stages of the lowest resolution keep their batch norm.
        image_size: the size of the images to come, at which the model is probed: a side, (H, W) or
            (D, H, W). By default a side is 224, or 64 for volumes.
        layer_options: passed to each new layer, such as `window=`, `conditioning=` or `domains=`.
    """
    positions = place_layers(model, image_size)
    if not positions and kind in ("dcn", "fedwin"):
        conditioning = layer_options.get("conditioning", DEFAULT_CONDITIONING)
        layer_options["conditioning"] = replace(conditioning, hidden=conditioning.hidden or HIDDEN)
    factory, default_keep = _factory(kind, layer_options)
    count = 1 + max(position.stage for position in positions.values()) if positions else STAGES
    chosen = _choose(count, stages, default_keep if keep_last is None else keep_last)
    if positions:
        _replace(model, factory, positions, chosen, image_size)
    else:
        _insert(model, factory, chosen, image_size)
    return model


def _insert(model: nn.Module, factory: Factory, chosen: set[int], image_size: ImageSize) -> None:
    if any(isinstance(module, Norm2d) for module in model.modules()):
        raise UserError("This model is converted already, and has no BatchNorm2d left on a feature map.")
    blocks = find_blocks(model, image_size)
    if not blocks:
        raise UserError(
            "This model has no BatchNorm2d on a feature map, and no transformer or ConvNeXt block that gets "
            "two patches or more, so there is nothing to convert. Use larger images, or method=fedavg."
        )
    layers = []
    for block in (block for block in blocks if block.stage in chosen):
        stand_in = BatchNorm(block.layout.channels)
        if isinstance(norm := factory(stand_in, block.stage), Norm2d):
            layers.append((block, GatedNorm(norm)))
        elif norm is not stand_in:
            raise UserError(
                f"This model has no batch norm for {type(norm).__name__} to replace, and only the layers "
                "of fedwin.nn can be inserted."
            )
    if not layers:
        raise UserError(
            f"No block was chosen: this model's are in the stages {sorted({b.stage for b in blocks})}."
        )
    for block, layer in layers:
        like = next(block.module.parameters())
        block.prepend("gated", layer.to(like.device, like.dtype))


def _replace(
    model: nn.Module,
    factory: Factory,
    positions: dict[str, NormPosition],
    chosen: set[int],
    image_size: ImageSize,
) -> None:
    like = blank_images(model, 1)
    replacements: dict[nn.Module, nn.Module] = {}
    too_small: dict[str, tuple[int, ...]] = {}
    for name, position in positions.items():
        norm = model.get_submodule(name)
        bn = _thawed(norm) if is_frozen_batch_norm(norm) else norm
        if position.stage not in chosen or (layer := factory(bn, position.stage)) is bn:
            continue
        if position.needs and any(isinstance(part, Norm2d) and part.per_image for part in layer.modules()):
            too_small[name] = position.needs
        replacements[norm] = _inherit(layer, bn, like)
    if too_small:
        raise UserError(
            f"At image size {image_size}, {next(iter(too_small))} gets a 1 x 1 map, which has no variance. "
            f"Use images of {sides(max(too_small.values()))}, or keep batch norm in that stage."
        )
    for name, module in list(model.named_modules(remove_duplicate=False)):
        if module in replacements:
            if not name:
                raise UserError("convert works in place: put a lone BatchNorm2d in an nn.Sequential.")
            model.set_submodule(name, replacements[module])
    left = [name for name, module in model.named_modules() if is_frozen_batch_norm(module)]
    if left and not positions.keys() & left and not any(map(is_frozen_batch_norm, replacements)):
        warnings.warn(
            f"{len(left)} frozen batch norms, such as {left[0]}, stay as they are, since this network has "
            "ordinary ones too. Build it with ordinary batch norm throughout to have them converted.",
            stacklevel=3,
        )


def _thawed(frozen: Any) -> BatchNorm:
    """An ordinary batch norm with a frozen one's values, whose scale and shift take no gradient."""
    bn = BatchNorm(len(frozen.weight), getattr(frozen, "eps", EPS)).to(frozen.weight).train(frozen.training)
    _copy_values(bn, frozen)
    for name, child in frozen.named_children():  # timm's dropout and activation
        bn.add_module(name, child)
    return bn


def _factory(kind: str | Factory, options: dict[str, Any]) -> tuple[Factory, int]:
    if callable(kind):
        if options:
            raise UserError(f"convert cannot pass {', '.join(options)} to a function: set them inside it.")
        return kind, 0
    if kind not in KINDS:
        raise UserError(f"The kind {kind!r} is unknown: use one of {', '.join(KINDS)}, or a function.")
    layer, keep_last = KINDS[kind]
    return lambda bn, _: layer(bn.num_features, **{"eps": bn.eps, **options}), keep_last


def _choose(count: int, stages: Iterable[int] | None, keep_last: int) -> set[int]:
    if stages is None:
        if not 0 <= keep_last < count:
            raise UserError(
                f"keep_last must be from 0 to {count - 1}, as this model has "
                f"{counted(count, 'stage')}, not {keep_last}."
            )
        return set(range(count - keep_last))
    chosen = set(stages)
    if unknown := sorted(chosen - set(range(count))):
        raise UserError(f"This model has stages 0 to {count - 1}, not {unknown}.")
    return chosen


def _inherit(layer: nn.Module, bn: Any, like: Tensor) -> nn.Module:
    """Give `layer` the batch norm's device, type, values and mode, and timm's dropout and activation."""
    like = next((tensor for tensor in (bn.weight, bn.running_mean) if tensor is not None), like)
    layer.to(like.device, like.dtype)
    for part in layer.modules():
        if part is layer or isinstance(part, WindowNorm2d | DomainConditionedNorm2d | DomainValues):
            _copy_values(part, bn)
        if isinstance(part, DomainBatchNorm2d) and bn.momentum is not None:
            part.momentum = bn.momentum
    inside = (getattr(bn, "drop", None), getattr(bn, "act", None))
    after = [part for part in inside if isinstance(part, nn.Module) and not isinstance(part, nn.Identity)]
    if after and bn not in layer.modules():
        if isinstance(layer, Norm2d):
            layer.after = nn.Sequential(*after)
        else:
            layer = nn.Sequential(layer, *after)
    return layer.train(bn.training)


@torch.no_grad()
def _copy_values(layer: nn.Module, bn: nn.Module) -> None:
    for name in BATCH_NORM_VALUES:
        source, destination = getattr(bn, name), getattr(layer, name, None)
        if source is not None and isinstance(destination, Tensor) and destination.shape == source.shape:
            destination.copy_(source).requires_grad_(source.requires_grad)
