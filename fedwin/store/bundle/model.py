"""The model that a bundle describes, built without trusting it, and how unfamiliar an image is to it."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedwin import plugins
from fedwin.configs.plan import PLUG_IN_KINDS, Plan
from fedwin.configs.schema import OWN_MODELS
from fedwin.errors import UserError, raise_problems
from fedwin.federation.bank import layer_widths, load_bank
from fedwin.federation.tensors import Tensors, mismatch
from fedwin.methods import built_in, held_weights, shared_weights
from fedwin.models import count_parameters, from_timm
from fedwin.nn import conditioned_layers, kernels, record_conditioning
from fedwin.nn.base import AnyBatchNorm
from fedwin.nn.statistics import relative
from fedwin.probes.backbone import Backbone
from fedwin.probes.model import Probed, WithProbes
from fedwin.recipe import Recipe
from fedwin.store.bundle.metadata import REMEDY, BundleMetadata


def read_plan(
    description: BundleMetadata, path: Path, targets: dict[str, str], args: dict[str, dict[str, Any]]
) -> Plan:
    """Read the bundle's settings. Only `targets` and `args`, given on this machine, name code or a file."""
    plan = Plan.from_dict(description.architecture | {"classes": description.classes}, str(path), targets)
    if description.settings_sha256 != description.checksum():
        raise UserError(f"{path} is damaged: its settings are not those it was written with. {REMEDY}.")
    plan.data.positive_class = description.positive_class
    raise_problems(f"Refused settings from {path}", _unconfirmed_text(plan, args))
    for kind, values in args.items():
        getattr(plan, kind).args |= values
    return plan


def restore_model(
    recipe: Recipe, weights: Tensors, bank: Tensor | None, folder: Path, domains: int
) -> nn.Module:
    """Build the trained network, and load the bundle's weights and bank if they fit it."""
    plan, method = recipe.plan, recipe.method
    misfit = f"The weights in {folder} do not fit the architecture that it describes"
    if plan.has_network:
        _require_enough_weights(plan, sum(tensor.numel() for tensor in weights.values()), misfit)
    model = recipe.model(domains)
    expected = shared_weights(model, method) | held_weights(model, method)
    if problem := mismatch(weights, expected) or _bank_problem(bank, model):
        raise UserError(f"{misfit}: {problem}.")
    model.load_state_dict(weights, strict=False)
    load_bank(model, bank)
    return model


def _require_enough_weights(plan: Plan, stored: int, misfit: str) -> None:
    """Refuse a network far larger than the `stored` numbers, before its memory is taken."""
    if plan.model.name in OWN_MODELS and not plan.model._target_:
        if sum(width**2 for width in plan.model.args.get("widths", [])) > stored:  # a width costs its square
            raise UserError(f"{misfit}: model.args.widths is too wide.")
    elif not plan.model._target_ and (
        plan.model.architecture or (plan.model.args and from_timm(plan.model.name))
    ):
        # A method may drop a few parameters, as WIN does batch norm's, but never half.
        needed = count_parameters(plan.model, len(plan.classes), plan.data.image_size)
        if needed > 2 * stored:
            raise UserError(f"{misfit}: that has {needed:,} parameters.")


def restore_probes(plan: Plan, probes: Tensors, backbone: Tensors, folder: Path) -> Probed:
    """Build the frozen network under its probes."""
    settings = plan.probe
    try:
        if not settings.enabled:
            raise UserError("it describes no probes.")
        if settings.model in plugins.installed("model") and _holds_text([*settings.args.values()]):
            raise UserError("probe.args holds a text for a plug-in, which could name a file or code.")
        needed = count_parameters(settings.backbone, 2, settings.image_size)
        if needed > 2 * sum(tensor.numel() for tensor in backbone.values()):
            raise UserError(f"its frozen network has {needed:,} parameters.")
        return Probed(plan, Backbone(settings, backbone), probes)
    except UserError as error:
        raise UserError(
            f"The weights in {folder} do not fit the architecture that it describes: {error}"
        ) from error


def _unconfirmed_text(plan: Plan, confirmed: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yield each text that a bundle would give a plug-in, which might open or import what that names."""
    ours = {
        "model": plan.model.name not in plugins.installed("model"),
        "method": plan.method.name in built_in(),
    }
    for kind in PLUG_IN_KINDS:
        settings = getattr(plan, kind)
        for name, value in settings.args.items() if settings._target_ or not ours[kind] else ():
            if _holds_text(value) and name not in confirmed.get(kind, {}):
                yield (
                    f"{kind}.args.{name:.60} is the text {value!r:.80}, which could name a file or code. "
                    f"If you trust it, give it yourself as {kind}.args.{name:.60}=VALUE."
                )


def _holds_text(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_holds_text, value))
    return isinstance(value, str | dict)


def _bank_problem(bank: Tensor | None, model: nn.Module) -> str | None:
    if bank is None:
        return None
    channels = sum(layer_widths(model).values())
    if not channels:
        return "there is a bank, and the method uses none"
    if bank.dtype != torch.float32 or bank.shape[1:] not in ((2, channels), (4, channels)) or not len(bank):
        return f"the bank is {bank.dtype} {list(bank.shape)}, not float32 [rows, 2 or 4, {channels}]"
    if not bank.isfinite().all() or (bank[:, 1] < 0).any():
        return "the bank holds NaN, infinity or a negative variance"
    return None


def logits_and_distance(model: nn.Module, images: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return the logits, and the probes' distance or else, in the unseen view, that from any bank.

    DCN's rescaler reads two numbers for each channel: the image's mean in deviations from the
    bank's, and the log of its variance over the bank's. Ordinary batch norm gives the same two against
    its running values. Each has a root mean square, in which every layer weighs the same, and the
    distance is the geometric mean of both, so that their different sizes do not matter.
    """
    if isinstance(model, WithProbes):
        return model.logits_and_distance(images)
    layers = {name: layer.unseen for name, layer in conditioned_layers(model).items()}
    banks = {name: layer.bank.mean(0) for name, layer in layers.items() if layer.bank is not None}
    if not banks:
        return model(images).float(), None
    with record_conditioning(model) as seen, _record_batch_norms(model) as by_area:
        logits = model(images).float()
    if not seen:  # the model is in the site view
        return logits, None
    found = [
        relative(own.mean, own.var, banks[name][0], banks[name][1], layers[name].eps)
        for name, own in seen.items()
    ]
    # The last stage's moments say what an image shows, more than how it looks.
    found += [pair for area in sorted(by_area)[1:] for pair in by_area[area]]
    squares = torch.stack([torch.stack(pair).square().mean(2) for pair in found]).mean(0)
    return logits, (squares[0] * squares[1]).pow(0.25)


@contextmanager
def _record_batch_norms(model: nn.Module) -> Iterator[dict[int, list[tuple[Tensor, Tensor]]]]:
    """Record `relative` at each ordinary batch norm, by the area of its map."""
    by_area: dict[int, list[tuple[Tensor, Tensor]]] = {}

    def note(bn: AnyBatchNorm, inputs: tuple[Tensor]) -> None:
        area = math.prod(inputs[0].shape[2:])
        if area > 1 and bn.running_mean is not None and bn.running_var is not None:
            pair = relative(*kernels.moments(inputs[0]), bn.running_mean, bn.running_var, bn.eps)
            by_area.setdefault(area, []).append(pair)

    with ExitStack() as hooks:
        for module in model.modules():
            if isinstance(module, AnyBatchNorm):
                hooks.enter_context(module.register_forward_pre_hook(note))
        yield by_area
