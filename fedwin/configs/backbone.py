"""Filling in the keys that follow from a named backbone, so that nodes and bundles need look nothing up."""

import re
from pathlib import Path
from typing import Any

from fedwin import plugins
from fedwin.configs.groups import BUILT_IN
from fedwin.configs.published import Card, Published
from fedwin.configs.schema import (
    DEFAULT_BACKBONE,
    HUB,
    OWN_MODELS,
    WEIGHT_SUFFIXES,
    ModelConfig,
    ProbeConfig,
    is_local,
    is_plain,
)
from fedwin.configs.typed import merged, validate
from fedwin.configs.yaml_files import read_yaml
from fedwin.errors import UserError

IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
FOUND_KEYS = ("architecture", "mean", "std", "weights_sha256")
# timm's default ResNet weights are about 0.24 in size. Adam's steps do not grow with a weight, so the usual
# rate hardly moves them.
LARGE_WEIGHTS_TAG, LARGE_WEIGHTS_RATE = "a1_in1k", 0.003
USUAL_SIZE = 224  # for weights that do not state theirs
_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_NOT_ARCHITECTURE = re.compile(r"_.*|architectures|(torch_)?dtype|stage_names|out_(features|indices)")


def backbone_keys(
    keys: dict[str, Any], tree: dict[str, Any], typed: dict[str, Any], *, whole: bool, given: set[str]
) -> tuple[dict[str, Any], Any]:
    """The defaults that the model's weights imply, and the model's keys made whole.

    Of all the `keys`, `tree` were set and `typed` are on the command line. A `whole` file already holds what
    was implied, unless they name other weights. `given` are the user's own keys, from anywhere.
    """
    if validate(ModelConfig, keys["model"])[1] or not isinstance(keys["data"], dict):
        return {}, keys["model"]  # the schema names the mistake
    model = dict(keys["model"])
    implied: dict[str, Any] = {}
    if not whole or typed.keys() & {"model", "model.name", "model.pretrained"}:
        if whole:
            model |= {key: None for key in FOUND_KEYS if f"model.{key}" not in typed}
        if _is_plug_in(model) and "convert_synced" not in tree.get("model", {}):
            model["convert_synced"] = True
        card = _describe(model, chosen="pretrained" in tree.get("model", {}))
        for key, usual in IMAGENET.items():
            if model[key] is None and (found := _channels(getattr(card, key))) != usual:
                model[key] = found
        if model["pretrained"] and model["name"] not in OWN_MODELS and not model["_target_"]:
            implied = _recipe(given, _source(model))
            if isinstance(card.size, int) and not keys["data"]["masks"] and keys["task"] != "segmentation":
                implied = implied | {"data": {"image_size": card.size}}
    if model["tune"] in ("lora", "head") and model["weights_sha256"] is None and (source := _source(model)):
        model["weights_sha256"] = Published(source).sha256()
    return implied, model


def probe_keys(given: Any, typed: dict[str, Any], *, whole: bool) -> Any:
    """The keys under `probe.` made whole, as `backbone_keys` makes the model's."""
    if validate(ProbeConfig, given)[1] or not given["enabled"]:
        return given
    probe = dict(given)
    if whole and typed.keys() & {"probe.model", "probe.pretrained"}:
        found = ("pretrained", "image_size", *FOUND_KEYS) if "probe.model" in typed else ("weights_sha256",)
        probe |= {key: None for key in found if f"probe.{key}" not in typed}
    elif probe["weights_sha256"] and probe["pretrained"] and probe["image_size"]:
        return probe
    if probe["model"] == DEFAULT_BACKBONE:
        known = read_yaml(BUILT_IN / "default_backbone.yaml")
        if probe["pretrained"] not in (None, known["pretrained"]):
            del known["weights_sha256"]
        probe |= {key: value for key, value in known.items() if probe[key] is None}
    else:
        try:
            probe |= _looked_up(probe)
        except UserError as error:
            raise UserError(probe_wording(error)) from error
    if is_local(probe["pretrained"]):
        probe["pretrained"] = str(Path(probe["pretrained"]).expanduser().absolute())
    probe["weights_sha256"] = probe["weights_sha256"] or Published(probe["pretrained"]).safetensors_sha256()
    return probe


def probe_wording(error: UserError) -> str:
    """A message about the model's keys, as one about the probes'."""
    text = re.sub(r"\bmodel\.(?=(pretrained|args)\b)", "probe.", str(error))
    return text.replace("model.name", "probe.model").replace("data.image_size", "probe.image_size")


def _looked_up(probe: dict[str, Any]) -> dict[str, Any]:
    """The probes' keys that follow from the config that comes with the weights."""
    model = vars(ProbeConfig(**probe).backbone) | {"pretrained": probe["pretrained"] or True}
    card = _describe(model, chosen=bool(probe["pretrained"]))
    if (source := _source(model)) is None:
        raise UserError(
            f"probe.model={probe['model']} has no published weights. Name a network of timm or of Hugging "
            "Face, or give probe.pretrained=FILE."
        )
    levels = {key: probe[key] or _channels(getattr(card, key)) for key in IMAGENET}
    size = probe["image_size"] or (card.size if isinstance(card.size, int) else USUAL_SIZE)
    found = {"model": model["name"], "args": model["args"], "architecture": model["architecture"]}
    return found | levels | {"pretrained": source, "image_size": size}


def _recipe(given: set[str], source: str | None) -> dict[str, Any]:
    """A user's own optimiser gets none of it, and a user's own rate is the backbone's too."""
    if given & {"train.optimizer", "experiment"}:
        return {}
    recipe = read_yaml(BUILT_IN / "fine_tuning.yaml")
    if "train.lr" in given:
        return merged(recipe, {"train": {"backbone_lr": None}})
    if source and Published(source).card().tag == LARGE_WEIGHTS_TAG:
        return merged(recipe, {"train": {"backbone_lr": LARGE_WEIGHTS_RATE}})
    return recipe


def _is_plug_in(model: dict[str, Any]) -> bool:
    return bool(model["_target_"]) or model["name"] in plugins.installed("model")


def _describe(model: dict[str, Any], chosen: bool) -> Card:
    """Read the weights' config. A name that is a place gives way to the architecture that is found there."""
    name = model["name"]
    if name in OWN_MODELS or _is_plug_in(model):
        return Card()
    if name.endswith(WEIGHT_SUFFIXES):
        raise UserError(
            f"model.name={name} is a file of weights, which does not say what network it fits. "
            "Name the network, and give the file as model.pretrained."
        )
    place = _place(name)
    if place and (model["pretrained"] is True or not chosen):
        model["pretrained"] = place
    source = _source(model)
    card = Published(source).card() if source else Card()
    if place is None:
        if card.transformers and not Path(str(source)).expanduser().is_file():
            raise UserError(f"{source} is a model of transformers, not of timm. Give it as model.name.")
        return (
            card
            if card.timm or not (source and is_local(source) and _in_timm(name))
            else Published(name).card()
        )
    if not (card.timm or card.transformers):
        card = Published(place).card()
    if card.timm:
        model |= {"name": card.timm, "args": card.args | model["args"]}
    elif card.transformers:
        model["name"] = Path(place).name if is_local(place) else place.removeprefix(HUB)
        model["architecture"] = model["architecture"] or {
            key: value
            for key, value in card.transformers.items()
            if is_plain(value) and not _NOT_ARCHITECTURE.fullmatch(key)
        }
    else:
        raise UserError(
            f"model.name={name} has no config.json of timm or transformers. Name the network, and give "
            "its weights as model.pretrained."
        )
    return card


def _place(name: str) -> str | None:
    """The folder or the hub's repository that a name stands for. None for timm's own names."""
    folder = Path(name).expanduser()
    if name.startswith(HUB):
        return name
    if folder.is_dir() and (is_local(name) or not _in_timm(name)):
        return str(folder.absolute())
    if _REPOSITORY.fullmatch(name):
        return HUB + name
    if "/" in name:
        raise UserError(f"model.name={name}: there is no such folder.")
    return None


def _in_timm(name: str) -> bool:
    import timm

    return timm.is_model(name)


def _source(model: dict[str, Any]) -> str | None:
    if model["pretrained"] is True:
        return model["name"] if _in_timm(model["name"]) else None  # the loader names the mistake
    return model["pretrained"] or None


def _channels(levels: Any) -> Any:
    if isinstance(levels, int | float):
        return [levels] * 3
    return list(levels) if isinstance(levels, list | tuple) else levels
