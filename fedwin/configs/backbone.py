"""Telling from a model's name where its weights are, and which architecture they fit."""

import re
from pathlib import Path

from fedwin import plugins
from fedwin.configs.published import Card, Published
from fedwin.configs.schema import HUB, OWN_MODELS, WEIGHT_SUFFIXES, ModelConfig, is_local, is_plain
from fedwin.errors import UserError

_REPOSITORY = re.compile(r"\w[\w.-]*/[\w.-]+(@[\w./-]+)?")
_NOT_ARCHITECTURE = re.compile(r"_.*|architectures|(torch_)?dtype|stage_names|out_(features|indices)")


def probe_wording(error: UserError) -> str:
    """Reword a message about the model's keys, as one about the probes'."""
    text = re.sub(r"\bmodel\.(?=(pretrained|args)\b)", "probe.", str(error))
    return text.replace("model.name", "probe.model").replace("data.image_size", "probe.image_size")


def is_plug_in(model: ModelConfig) -> bool:
    return bool(model._target_) or model.name in plugins.installed("model")


def known_source(model: ModelConfig) -> str | None:
    """Return the source of the model's weights. None also if timm lacks it, which the loader will say."""
    return None if model.pretrained is True and not _in_timm(model.name) else model.weights_source or None


def look_up(model: ModelConfig, *, chose_weights: bool) -> Card:
    """Return the card of the model's weights, and fill its architecture into `model`.

    A name that is a folder or a repository becomes the source of the weights, unless the user chose those.
    """
    name = model.name
    if name in OWN_MODELS or is_plug_in(model):
        return Card()
    if name.endswith(WEIGHT_SUFFIXES):
        raise UserError(
            f"model.name={name} is a file of weights, which does not say what network it fits. "
            "Name the network, and give the file as model.pretrained."
        )
    place = _place(name)
    if place and (model.pretrained is True or not chose_weights):
        model.pretrained = place
    source = known_source(model)
    card = Published(source).card() if source else Card()
    if place is None:
        if card.transformers and not Path(str(source)).expanduser().is_file():
            raise UserError(f"{source} is a model of transformers, not of timm. Give it as model.name.")
        bare_weights = source and is_local(source) and not card.timm
        return Published(name).card() if bare_weights and _in_timm(name) else card
    if not (card.timm or card.transformers):
        card = Published(place).card()
    if card.timm:
        model.name, model.args = card.timm, card.args | model.args
    elif card.transformers:
        model.name = Path(place).name if is_local(place) else place.removeprefix(HUB)
        model.architecture = model.architecture or {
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
