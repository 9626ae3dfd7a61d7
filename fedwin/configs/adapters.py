"""Merging a LoRA adapter that PEFT saved into the weights of its base."""

import re
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from fedwin.errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

MERGE_FIRST = "Merge it where it was trained, with PEFT's merge_and_unload(), and give the result."

_SCALING = ("lora_alpha", "alpha_pattern", "use_rslora", "use_dora")
_KEEPING_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")  # other starts change its weights
_OTHER_VARIANTS = ("layer_replication", "target_parameters", "alora_invocation_tokens", "use_qalora")
_PEFTS_OWN = re.compile(r"^base_model\.model\.|\b(base_layer|modules_to_save(\.default)?)\.")
_HEAD = re.compile(r"(\w*classifier|score|head|fc|pooler|visual_projection)\.")  # a run starts its own


def merge_settings(config: dict[str, Any], source: str) -> dict[str, Any]:
    """Return the keys of an `adapter_config.json` that decide the merged weights. PEFT gets no others."""
    unfit = [key for key in _OTHER_VARIANTS if config.get(key)]
    if config.get("init_lora_weights", True) not in _KEEPING_THE_BASE:
        unfit = ["init_lora_weights"]
    if config.get("peft_type") != "LORA":
        unfit = ["peft_type"]
    if unfit:
        raise UserError(
            f"{source} is an adapter with {unfit[0]}={config.get(unfit[0])!r:.60}, and not plain LoRA. "
            + MERGE_FIRST
        )
    return {key: config[key] for key in _SCALING if config.get(key) is not None}


def merged(
    base: dict[str, "Tensor"], adapter: dict[str, "Tensor"], settings: dict[str, Any], model_type: str | None
) -> dict[str, "Tensor"]:
    """Return the base's tensors, under their own names, with the adapter's changes.

    Raises `ValueError` if a part of the adapter, other than a head, does not fit.
    """
    common = _naming(model_type)
    names = {common(name): name for name in base}
    weights = dict(base)
    factors: dict[str, dict[str, Tensor]] = {}
    for name, tensor in adapter.items():
        if ".original_module." in name:  # the untrained twin of a layer that was trained whole
            continue
        name = _PEFTS_OWN.sub("", name)
        path, found, rest = name.partition(".lora_")
        if found:
            factors.setdefault(path, {})[f"lora_{rest}"] = tensor
        elif (own := names.get(common(name))) and base[own].shape == tensor.shape:  # it was trained whole
            weights[own] = tensor
        elif not _HEAD.match(common(name)):
            raise ValueError(f"its base has no place for {name}")
    for path, tensors in factors.items():
        try:
            own = names[common(f"{path}.weight")]
            weights[own] = _merged_layer(weights[own], tensors, _for_layer(settings, path))
        except (LookupError, RuntimeError, ValueError, TypeError, AttributeError, re.error) as error:
            if not _HEAD.match(common(f"{path}.weight")):
                raise ValueError(f"its base has no layer that fits {path}") from error
    return weights


def _naming(model_type: str | None) -> Callable[[str], str]:
    """Return what gives a tensor one name, whichever task's class and whichever release saved it."""
    if model_type is None:
        return lambda name: name.removeprefix("timm_model.")
    import transformers
    from transformers.conversion_mapping import get_checkpoint_conversion_mapping
    from transformers.core_model_loading import WeightRenaming, rename_source_key

    prefixes, renamings = ["vision_model"], []
    if model_type in transformers.CONFIG_MAPPING and (
        kind := transformers.MODEL_MAPPING.get(transformers.CONFIG_MAPPING[model_type], None)
    ):
        steps = get_checkpoint_conversion_mapping(kind.__name__) or get_checkpoint_conversion_mapping(
            model_type
        )
        renamings = [step for step in steps or [] if isinstance(step, WeightRenaming)]
        prefixes.append(kind.base_model_prefix)
    wrapper = re.compile(rf"^(({'|'.join(prefixes)})\.)+")
    return lambda name: rename_source_key(wrapper.sub("", name), renamings, [])[0]


def _for_layer(settings: dict[str, Any], path: str) -> dict[str, Any]:
    from peft.utils.other import get_pattern_key

    keys = dict(settings)
    alphas = keys.pop("alpha_pattern", {})
    if (key := get_pattern_key(list(alphas), path)) in alphas:
        keys["lora_alpha"] = alphas[key]
    return keys


def _merged_layer(weight: "Tensor", factors: dict[str, "Tensor"], keys: dict[str, Any]) -> "Tensor":
    """Have PEFT merge one layer. In float64, so that the result's digest is the same on other machines."""
    import torch
    from peft import LoraConfig, inject_adapter_in_model, set_peft_model_state_dict
    from torch import nn

    outputs, inputs, *kernel = weight.shape
    rank = len(factors["lora_A.weight"])
    with torch.random.fork_rng(devices=[]):
        layer = nn.Conv2d(inputs, outputs, (kernel[0], kernel[1])) if kernel else nn.Linear(inputs, outputs)
        layer.weight = nn.Parameter(weight.to(torch.float64, copy=True))
        holder: Any = nn.ModuleDict({"layer": layer.double()})
        inject_adapter_in_model(LoraConfig(r=rank, target_modules=["layer"], **keys), holder)
    report = set_peft_model_state_dict(holder, {f"layer.{name}": value for name, value in factors.items()})
    if report.unexpected_keys or any(".lora_" in name for name in report.missing_keys):
        raise ValueError("these are not the tensors of plain LoRA")
    holder.layer.merge()
    return layer.weight.detach().float()
