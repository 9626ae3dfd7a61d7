"""Finds a model's layers by type, switches them all at once, and calibrates and summarises them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn

from fedwin.errors import UserError, raise_problems
from fedwin.nn import kernels
from fedwin.nn.autoencoders import Rescaler, Standardiser
from fedwin.nn.base import AnyBatchNorm, Norm2d, evaluating
from fedwin.nn.dcn import Conditioned, DomainConditionedNorm2d
from fedwin.nn.dsbn import DomainBatchNorm2d
from fedwin.nn.gated import GatedNorm
from fedwin.nn.two_view import FedWinNorm2d, View
from fedwin.nn.win import WindowNorm2d
from fedwin.seeding import derive_seed

Layer = TypeVar("Layer", bound=Norm2d)


def find_layers(model: nn.Module, kind: type[Layer]) -> dict[str, Layer]:
    """The outermost layers of a type, by name. Steps call this, so it does not look inside a layer."""
    found: dict[Layer, str] = {}

    def visit(module: nn.Module, name: str) -> None:
        if isinstance(module, kind):
            found.setdefault(module, name)
        elif not isinstance(module, Norm2d):
            for key, child in module._modules.items():
                if child is not None:
                    visit(child, f"{name}.{key}" if name else key)

    visit(model, "")
    return {name: layer for layer, name in found.items()}


def _parts(model: nn.Module, kind: type[Layer], view: View) -> dict[str, Layer]:
    """Layers of a type that stand alone or are a FedWIN layer's `view`, under the outer layer's name."""
    parts = {
        name: getattr(layer, view) if isinstance(layer, FedWinNorm2d) else layer
        for name, layer in find_layers(model, Norm2d).items()
    }
    return {name: part for name, part in parts.items() if isinstance(part, kind)}


def conditioned_layers(model: nn.Module) -> dict[str, FedWinNorm2d]:
    """The two-view layers, under the names that banks and summaries use."""
    return find_layers(model, FedWinNorm2d)


def gated_layers(model: nn.Module) -> dict[str, GatedNorm]:
    """The layers that `convert` inserted into a network without batch norm."""
    return {name: module for name, module in model.named_modules() if isinstance(module, GatedNorm)}


def set_view(model: nn.Module, view: View) -> None:
    """Choose the view that a plain call of the model computes."""
    if view not in ("site", "unseen"):
        raise UserError(f"The view {view!r} is unknown: use 'site' or 'unseen'.")
    for layer in conditioned_layers(model).values():
        layer.view = view


def set_domain(model: nn.Module, index: int) -> None:
    """Choose whose values every DSBN uses."""
    layers = _parts(model, DomainBatchNorm2d, "site")
    for name, layer in layers.items():
        if not 0 <= index < len(layer.domains):
            raise UserError(f"{name} has domains 0 to {len(layer.domains) - 1}, not {index}.")
    for layer in layers.values():
        layer.domain = index


def set_mixing(model: nn.Module, on: bool) -> None:
    """Switch window mixing in training mode, as WIN-WIN's second pass needs."""
    for layer in find_layers(model, Norm2d).values():
        if isinstance(layer, WindowNorm2d | FedWinNorm2d):
            layer.mixing = on


def set_bank(model: nn.Module, bank: Mapping[str, Tensor] | None) -> None:
    """Give each DCN layer its rows, [rows, 2 or 4, C], or with None take them away."""
    layers = _parts(model, DomainConditionedNorm2d, "unseen")
    if bank is not None:
        missing = [f"it has no rows for {name}" for name in layers if name not in bank]
        unknown = [f"the model has no DCN layer {name}" for name in bank if name not in layers]
        raise_problems("The bank is not this model's", missing + unknown)
        for name, layer in layers.items():
            layer.check_bank(bank[name], name)
    for name, layer in layers.items():
        layer.bank = None if bank is None else bank[name].detach().to(layer.weight).contiguous()


def bank_from_domains(model: nn.Module) -> None:
    """Give each two-view layer a bank with a row for each of its other domains' DSBN, where it has any."""
    names = ("running_mean", "running_var", "weight", "bias")
    for layer in conditioned_layers(model).values():
        others = [values for values in layer.site.domains if values is not layer.site.current]
        if others:
            layer.unseen.bank = torch.stack(
                [torch.stack([getattr(one, name).detach() for name in names]) for one in others]
            )


def private_names(model: nn.Module) -> set[str]:
    """The `state_dict` keys of every DSBN's scales, shifts and running values."""
    return {
        key
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, DomainBatchNorm2d)
        for key in module.domains.state_dict(prefix=f"{name}.domains." if name else "domains.")
    }


def autoencoder_parameters(model: nn.Module) -> list[nn.Parameter]:
    """The parameters of DCN's auto-encoders and of gates, which usually get an optimiser of their own."""
    return [
        parameter
        for module in model.modules()
        if isinstance(module, Standardiser | Rescaler | GatedNorm)
        for parameter in module.parameters(recurse=False)
    ]


def seed_layers(model: nn.Module, seed: int) -> None:
    """Give each layer its own stream of windows, lambdas and noise, keyed by `seed` and its name."""
    for name, module in model.named_modules():
        if isinstance(module, WindowNorm2d | FedWinNorm2d | DomainConditionedNorm2d):
            module.draws.seed(derive_seed(seed, name))


@contextmanager
def record_conditioning(model: nn.Module) -> Iterator[dict[str, Conditioned]]:
    """Yield a dict that holds, by layer, what the latest pass in the unseen view made of each image."""
    seen: dict[str, Conditioned] = {}
    layers = _parts(model, DomainConditionedNorm2d, "unseen")
    earlier = [layer.recorder for layer in layers.values()]
    for name, layer in layers.items():
        layer.recorder = partial(seen.__setitem__, name)
    try:
        yield seen
    finally:
        for layer, recorder in zip(layers.values(), earlier, strict=True):
            layer.recorder = recorder


@contextmanager
def record_features(model: nn.Module) -> Iterator[list[Tensor]]:
    """Yield a list that gains, with each pass, what the model's last linear layer reads: [N, D]."""
    linear = [module for module in model.modules() if isinstance(module, nn.Linear)]
    if not linear:
        raise UserError("Features are the input of a model's last nn.Linear, and this model has none.")
    features: list[Tensor] = []
    with linear[-1].register_forward_pre_hook(lambda _, inputs: features.append(inputs[0].flatten(1))):
        yield features


@contextmanager
def _site_pass(model: nn.Module) -> Iterator[ExitStack]:
    """The site view in eval mode without gradients, and a stack on which to put things back."""
    with evaluating(model), torch.no_grad(), ExitStack() as undo:
        for layer in conditioned_layers(model).values():
            undo.callback(setattr, layer, "view", layer.view)
            layer.view = "site"
        yield undo


def calibrate(model: nn.Module, batches: Iterable[Tensor]) -> None:
    """Set the current domain's DSBN running values to the mean over batches, weighted by their size.

    Ordinary BN normalises by the batch, as it will in training, and its running values do not change.
    """
    specific = [module for module in model.modules() if isinstance(module, DomainBatchNorm2d)]
    ordinary = [module for module in model.modules() if isinstance(module, AnyBatchNorm)]
    with _site_pass(model) as undo:
        for layer in specific:
            undo.callback(setattr, layer, "momentum", layer.momentum)
            layer.training = True
        for bn in ordinary:
            undo.callback(setattr, bn, "track_running_stats", bn.track_running_stats)
            bn.track_running_stats = False
        seen = 0
        for images in batches:
            seen += len(images)
            for layer in specific:
                layer.momentum = len(images) / seen
            for bn in ordinary:
                bn.training = len(images) > 1  # BN refuses one image with a 1 x 1 map
            model(images)


def summarise(model: nn.Module, batches: Iterable[Tensor]) -> dict[str, Tensor]:
    """For each two-view layer, [4, C] on the CPU, describing its input in the site view in eval mode.

    The rows are the mean and deviation of per-image means, then of per-image log-variances.
    """
    layers = conditioned_layers(model)
    seen: dict[str, list[Tensor]] = {name: [] for name in layers}

    def note(name: str, layer: FedWinNorm2d, inputs: tuple[Tensor]) -> None:
        mean, var = kernels.moments(inputs[0])
        seen[name].append(torch.stack([mean, (var + layer.eps).log()]))

    with _site_pass(model) as undo:
        for name, layer in layers.items():
            undo.enter_context(layer.register_forward_pre_hook(partial(note, name)))
        for images in batches:
            model(images)
    summaries = {}
    for name, parts in seen.items():
        if not parts:
            raise UserError(f"No image reached {name}: a summary needs at least one batch.")
        values = torch.cat(parts, 1).cpu().double()
        rows = torch.stack([values.mean(1), values.std(1, correction=0)], 1)
        summaries[name] = rows.flatten(0, 1).to(parts[0].dtype)
    return summaries
