"""Finds a network's parts: its head, its backbone, its classifier and its residual blocks."""

from types import UnionType

from torch import nn

from fedwin.configs.data_schema import BLENDS
from fedwin.configs.schema import RunConfig
from fedwin.errors import UserError
from fedwin.nn import find_stages
from fedwin.nn.base import AnyBatchNorm

Head = nn.Linear | nn.Conv2d | nn.Conv3d


def head_paths(network: nn.Module) -> list[str]:
    """A decoder, timm's classifier, a `head`, the last linear layer, or the last convolution."""
    if hasattr(network, "segmentation_head"):
        return ["decoder", "segmentation_head"]
    paths = {module: path for path, module in network.named_modules()}
    if named := getattr(network, "pretrained_cfg", {}).get("classifier"):
        named = [named] if isinstance(named, str) else list(named)
        if found := [path for path in named if path in paths.values()]:
            return found
    if isinstance(getattr(network, "head", None), Head):
        return ["head"]
    for kind in (nn.Linear, Head):
        if found := [path for module, path in paths.items() if isinstance(module, kind)]:
            return found[-1:]
    raise UserError("The model has no linear layer or convolution that could be its head.")


def within(name: str, paths: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{path}.") for path in paths)


def backbone_modules(network: nn.Module) -> dict[str, nn.Module]:
    head = head_paths(network)
    return {path: module for path, module in network.named_modules() if not within(path, head)}


def find_classifier(network: nn.Module, method: str) -> tuple[str, nn.Linear]:
    """Its path, and the layer."""
    linear = [(path, module) for path, module in network.named_modules() if isinstance(module, nn.Linear)]
    if not linear:
        raise UserError(
            f"method={method} works on the input of a network's last nn.Linear, and this one has none. "
            "method=fedavg takes any network."
        )
    return linear[-1]


def require_batch_norm(
    model: nn.Module, method: str, purpose: str, nearest: str, kind: type | UnionType = AnyBatchNorm
) -> None:
    """Refuse a network on which a method has no meaning."""
    if not any(isinstance(module, kind) for module in model.modules()):
        raise UserError(
            f"method={method} {purpose}, and this network has no batch norm that learns. "
            f"The nearest method that suits it is {nearest}."
        )


def require_one_class(config: RunConfig, cause: str, nearest: str) -> None:
    """Refuse findings, masks, numbers and mixed labels. `cause` completes "It ..."."""
    has_classes = config.task in ("classification", "ordinal")
    unfit = config.data.augment.used(*BLENDS) if has_classes else [f"task={config.task}"]
    if unfit:
        raise UserError(
            f"method={config.method.name} {cause}, so it cannot serve {unfit[0]}. "
            f"The nearest that can is method={nearest}."
        )


def residual_stages(network: nn.Module, image_size: int) -> list[list[nn.Module]]:
    """The blocks of each stage, from the highest resolution down.

    A block is a module, other than a plain sequence, with two batch norms or more of its own. A
    decoder's blocks, which return to a higher resolution, are left out.
    """
    found = find_stages(network, image_size).items()
    stage_of = {name: stage for name, stage in found if isinstance(network.get_submodule(name), AnyBatchNorm)}
    stages: dict[int, list[nn.Module]] = {}
    for path, module in network.named_modules():
        own = [stage_of[key] for name, _ in module.named_children() if (key := f"{path}.{name}") in stage_of]
        if len(own) >= 2 and not isinstance(module, nn.Sequential) and own[-1] >= max(stages, default=0):
            stages.setdefault(own[-1], []).append(module)
    if not stages:
        raise UserError(
            "This method needs a network of residual blocks, such as model=small or model=resnet18."
        )
    return [stages[stage] for stage in sorted(stages)]


def children_of(block: nn.Module, kind: type[nn.Module] | UnionType) -> list[str]:
    return [name for name, child in block.named_children() if isinstance(child, kind)]
