"""`model.tune`: which tensors learn, and LoRA's adapters.

The marks are left on modules, since a method may then move or replace those. What it adds has no mark,
so it learns at `train.lr` and travels.
"""

import copy
import hashlib
import re
from contextlib import ExitStack

import numpy as np
import torch
from torch import Tensor, nn

from fedwin.configs.data_schema import AugmentConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import ModelConfig
from fedwin.errors import UserError
from fedwin.models.parts import backbone_modules

LORA_ALPHA = 8  # an update is scaled by this over the rank, so that one learning rate suits any rank
_BACKBONE, _HELD = "_fedwin_backbone", "_fedwin_held"

MOST_BYTES = 2**30  # of remembered features, in each worker
_HARMLESS = {"crop", "fixed_crop", "twice", "second_gamma"}


def tune_network(network: nn.Module, plan: Plan) -> None:
    """Freeze and adapt a network that has its starting weights. Its outputs stay as they are."""
    settings = plan.model
    if settings.tune == "full" and plan.train.backbone_lr is None:
        return
    backbone = backbone_modules(network)
    for module in backbone.values():
        setattr(module, _BACKBONE, True)
    if settings.tune == "full":
        return
    fixed = list(backbone.values())
    learning = {parameter for parameter in network.parameters() if parameter.requires_grad}
    if settings.tune == "lora":
        factors = _add_adapters(network, _targets(network, backbone, plan), settings, plan.seed)
        fixed += [] if settings.lora_train_a else factors
    for parameter in learning:  # PEFT freezes the head too
        parameter.requires_grad_(True)
    for module in fixed:
        names = [name for name, parameter in module.named_parameters(recurse=False)]
        for name in names:
            module.get_parameter(name).requires_grad_(False)
        if settings.tune == "head" or not hasattr(module, "running_mean"):
            names += [name for name, _ in module.named_buffers(recurse=False)]
        if settings.weights_sha256:
            setattr(module, _HELD, names)


def held_names(model: nn.Module) -> set[str]:
    """The frozen tensors that the server and each site make for themselves, from their own copy of a file."""
    return {
        f"{path}.{name}".removeprefix(".")
        for path, module in model.named_modules(remove_duplicate=False)
        for name in vars(module).get(_HELD, ())
        if isinstance(tensor := getattr(module, name, None), Tensor) and not tensor.requires_grad
    }


def backbone_parameters(model: nn.Module) -> set[nn.Parameter]:
    """Those that `train.backbone_lr` is for: not the head's, the adapters' or a method's."""
    marked = (module for module in model.modules() if _BACKBONE in vars(module))
    return {parameter for module in marked for parameter in module.parameters(recurse=False)}


def start_training(model: nn.Module, settings: ModelConfig) -> None:
    """`model.train()`. With `tune=head`, the backbone keeps its statistics and drops nothing."""
    model.train()
    if settings.tune == "head":
        for module in model.modules():
            if _BACKBONE in vars(module) and module is not model:
                module.training = False


def merged_adapters(model: nn.Module) -> nn.Module:
    """A copy in which each adapter is folded into its layer's weight."""
    from peft.tuners.lora import LoraLayer

    model = copy.deepcopy(model)
    for parent in list(model.modules()):
        for name, layer in list(parent.named_children()):
            if isinstance(layer, LoraLayer):
                layer.merge()
                setattr(parent, name, layer.get_base_layer())
    return model


def _targets(network: nn.Module, backbone: dict[str, nn.Module], plan: Plan) -> list[str]:
    """`model.lora_layers`, or attention's projections, or else all linear layers, or else convolutions."""
    layers = {
        path: module
        for path, module in backbone.items()
        if type(module) is nn.Linear or (type(module) in (nn.Conv2d, nn.Conv3d) and module.groups == 1)
    }
    if any(type(module).__module__.startswith(("timm.", "transformers.")) for module in backbone.values()):
        layers = _called(network, layers, plan.data.input_shape)
    if endings := plan.model.lora_layers:
        found = {end: [path for path in layers if f".{path}".endswith(f".{end}")] for end in endings}
        if absent := [end for end in endings if not found[end]]:
            known = sorted({path.rpartition(".")[2] for path in layers})
            raise UserError(
                f"model.lora_layers: no layer's name ends in {', '.join(absent):.200}. "
                f"Choose from {', '.join(known)}."
            )
        return sorted({path for paths in found.values() for path in paths})
    linear = [path for path, module in layers.items() if isinstance(module, nn.Linear)]
    blocks = tuple(f"{path}." for path, module in backbone.items() if "Attention" in type(module).__name__)
    if not layers:
        raise UserError("model.tune=lora: the backbone has no linear layer or convolution to adapt.")
    return [path for path in linear if path.startswith(blocks)] or linear or list(layers)


def _called(network: nn.Module, layers: dict[str, nn.Module], shape: tuple[int, ...]) -> dict[str, nn.Module]:
    """Some blocks read a layer's weight and never call it. An adapter there would have no effect."""
    called, training = set[nn.Module](), network.training
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers.values():
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: called.add(module)))
        network.eval()(torch.zeros(1, *shape))
    network.train(training)
    return {path: layer for path, layer in layers.items() if layer in called}


def _add_adapters(
    network: nn.Module, targets: list[str], settings: ModelConfig, seed: int
) -> list[nn.Module]:
    """Each target becomes W + BA, with B zero. It returns the layers A."""
    from peft import LoraConfig, inject_adapter_in_model

    pattern = "|".join(map(re.escape, targets))
    config = LoraConfig(r=settings.lora_rank, lora_alpha=LORA_ALPHA, target_modules=pattern)
    inject_adapter_in_model(config, network)
    factors = [network.get_submodule(f"{path}.lora_A.default") for path in targets]
    for number, factor in enumerate(factors):
        weight = factor.get_parameter("weight").detach()
        # Signs from a hash are the same on every machine and release, which a library's draws are not.
        draws = np.frombuffer(hashlib.shake_128(f"{seed}/{number}".encode()).digest(weight.numel()), np.uint8)
        weight.copy_(
            torch.from_numpy(np.where(draws % 2, 1.0, -1.0) / weight[0].numel() ** 0.5).view(weight.shape)
        )
    return factors


def changes_images(augment: AugmentConfig) -> bool:
    others = augment.used(*vars(augment).keys() - _HARMLESS)
    return augment.crop < 1 or bool(others) or bool(augment.twice and augment.second_gamma)


class RememberedFeatures:
    """Takes the place of `model.forward` under a head that learns alone, where features never change.

    Each image's are computed once. An image is known by a hash of its values.
    """

    def __init__(self, model: nn.Module, head: nn.Linear, *, in_training: bool) -> None:
        self.model, self.head, self.whole, self.in_training = model, head, model.forward, in_training
        self._features: dict[tuple[bool, int, int], Tensor] = {}
        self._multipliers: Tensor | None = None
        self._usable = True

    def __call__(self, images: Tensor) -> Tensor:
        if not self._usable or (self.model.training and not self.in_training):
            return self.whole(images)
        keys = self._keys(images)
        rows = list({key: row for row, key in enumerate(keys) if key not in self._features}.values())
        fresh = {}
        if rows:
            if (features := self._compute(images[rows])) is None:
                self._usable = False
                return self.whole(images)
            fresh = {keys[row]: found for row, found in zip(rows, features, strict=True)}
            if len(self._features) * features[0].nbytes < MOST_BYTES:
                self._features |= fresh
        return self.head(torch.stack([fresh[key] if key in fresh else self._features[key] for key in keys]))

    @torch.no_grad()
    def _compute(self, images: Tensor) -> Tensor | None:
        """What the head reads, if the logits are just the head's output."""
        calls: list[tuple[Tensor, Tensor]] = []
        with self.head.register_forward_hook(lambda _, inputs, output: calls.append((inputs[0], output))):
            logits = self.whole(images)
        return calls[0][0].clone() if len(calls) == 1 and calls[0][1] is logits else None

    def _keys(self, images: Tensor) -> list[tuple[bool, int, int]]:
        """Two sums of the values' bits times random odd numbers, modulo 2^64."""
        bits = images.float().flatten(1).contiguous().view(torch.int32).long()
        if self._multipliers is None or self._multipliers.shape[1] != bits.shape[1]:
            drawn = torch.randint(2**62, (2, bits.shape[1]), generator=torch.Generator().manual_seed(0))
            self._multipliers = (2 * drawn + 1).to(bits.device)
        first, second = ((bits * multipliers).sum(1).tolist() for multipliers in self._multipliers)
        rounded = torch.is_autocast_enabled(images.device.type)
        return [(rounded, *pair) for pair in zip(first, second, strict=True)]


def remember_features(model: nn.Module, learning: set[str], augment: AugmentConfig) -> bool:
    """Cache the head's input if only one linear layer is `learning`. Returns whether training uses it."""
    paths = {name.rpartition(".")[0] for name in learning}
    if len(paths) != 1 or not isinstance(head := model.get_submodule(paths.pop()), nn.Linear):
        return False
    in_training = not changes_images(augment)
    vars(model)["forward"] = RememberedFeatures(model, head, in_training=in_training)
    return in_training
