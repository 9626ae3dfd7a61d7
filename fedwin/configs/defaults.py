"""The defaults that depend on other keys. A file and the user's own keys outrank them all.

So do the groups, except that `fedwin_for_masks` replaces values of FedWIN's own preset.

They apply in this order: masks, privacy, probes and volumes, which `for_data` finds from the keys and the
files' names; then `for_weights`, which looks up what comes with the model's and the probes' weights, so that
nodes and bundles need look nothing up. A new run that names no method gets `default_method`.
"""

import glob
import itertools
import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from fedwin.configs.declared import VOLUME_SUFFIX, Declared, kinds_of, usual_sequences
from fedwin.configs.hub import Published, is_plug_in, known_source, look_up, probe_wording
from fedwin.configs.schema import (
    DEFAULT_BACKBONE,
    OWN_MODELS,
    PROBING_METHODS,
    ModelConfig,
    ProbeConfig,
    RunConfig,
    is_local,
)
from fedwin.configs.starting_bundle import StartingBundle
from fedwin.configs.typed import validate
from fedwin.errors import UserError
from fedwin.trees import Tree, flatten, nested, read_yaml
from fedwin.words import name_key

_VOLUME = re.compile(rf"{VOLUME_SUFFIX}\b", re.IGNORECASE)
_PICTURE = re.compile(r"\.(jpe?g|png|tiff?|bmp|p[pgbn]m|webp|gif|jp2|dcm|dicom|ima)\b", re.IGNORECASE)
_FILES_SEEN, _MANIFEST_BYTES = 500, 1 << 16

MASKS = {"task": "segmentation", "data.image_size": 128}  # at a classifier's size, thin structures vanish
MODEL_FOR_MASKS = "unet"
# On retinal vessels, WIN alone in the early stages scored higher than the classifiers' settings.
FEDWIN_FOR_MASKS = {
    "method.early_win": True,
    "method.keep_last": 2,
    "method.dcn.start_weight": 0.2,
    "method.episodes.every": 5,
    "method.episodes.steps": 30,
    "method.episodes.lr": 0.001,
    "method.episodes.shift": "fixed",
}
# The sites' counts are noisy, so they must not set the shares.
PRIVATE = {"train.batch_size": 64, "train.lr": 0.2, "train.clip": 0.0, "weighting": "equal"}
# For a pretrained network. They are common practice, and untuned.
FINE_TUNING = {
    "train.optimizer": "adamw",
    "train.lr": 0.001,
    "train.backbone_lr": 0.0001,
    "train.weight_decay": 0.01,
    "train.autoencoder_lr": 0.0003,
}
# timm's default ResNet weights are about 0.24 in size. Adam's steps do not grow with a weight, so the usual
# rate hardly moves them.
LARGE_WEIGHTS_TAG, LARGE_WEIGHTS_RATE = "a1_in1k", 0.003
IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
USUAL_SIZE = 224  # for weights that do not state theirs
_LOOKED_UP = ("architecture", "mean", "std", "weights_sha256")


def for_volumes(keys: Tree, *, masks: bool) -> Tree:
    """Return the dotted defaults for volumes if the dotted `keys` ask for those, or name their files."""
    held_out = [name_key(str(n)) for n in keys["held_out"]] if isinstance(keys.get("held_out"), list) else []
    paths = [
        Path(os.path.expanduser(value))  # noqa: PTH111  (Path.expanduser raises on "~name")
        for key, value in keys.items()
        if (found := re.fullmatch(r"data\.(?:sites\.([^.]+)\.)?path", key))
        and name_key(found[1] or "") not in held_out
        and isinstance(value, str)
        and value
    ]
    enabled = keys.get("data.volumes.enabled")
    if not (any(map(_holds_volumes, paths)) if enabled is None else enabled):
        return {}
    declared = [Declared.of(folder) for path in paths for folder in _site_folders(path, held_out)]
    names = next((one.channels for one in declared if one.channels), [])
    if masks and not names:
        folders = [path for path in paths if not glob.glob("manifest.*", root_dir=path)]  # noqa: PTH207
        names = usual_sequences([file for path in folders for file in _first_files(path, held_out)])
        names = names if len(names) > 1 else []
    channels = keys.get("data.volumes.channels") or kinds_of(names) or ["mr"]
    defaults: Tree = {"data.volumes.enabled": True, "data.volumes.channels": channels}
    if masks:
        defaults["train.epochs"] = 4  # an epoch takes one patch of each volume
        regions = next((one.regions for one in declared if one.regions), None)
        if regions and not any(key.startswith(("data.structures", "data.mask_values")) for key in keys):
            defaults["data.structures"] = regions
    else:
        defaults["data.volumes.patch"] = [64, 64, 32]
    if keys.get("model._target_") or keys.get("model.name", "unet") not in ("unet", "small"):
        defaults["data.volumes.shrink_patch"] = False  # MONAI's networks take only multiples of their strides
    if isinstance(channels, list) and "ct" in channels:  # a Hounsfield unit is the same at every hospital
        defaults |= {f"data.augment.{key}": 0.05 for key in ("brightness", "contrast", "second_gamma")}
        defaults["data.augment.channel_gain"] = 0.0
    return defaults


def _site_folders(path: Path, held_out: Collection[str]) -> list[Path]:
    with suppress(OSError):
        return [path, *sorted(one for one in path.iterdir() if name_key(one.name) not in held_out)]
    return []


def _holds_volumes(path: Path) -> bool:
    """Whether most of the first files that a manifest or a folder names are volumes."""
    with suppress(OSError):
        manifest = next(filter(Path.is_file, (path, path / "manifest.csv", path / "manifest.tsv")), None)
        if manifest and manifest.suffix.lower() != ".xlsx":
            with manifest.open("rb") as file:
                names = file.read(_MANIFEST_BYTES).replace(b"\0", b"").decode("latin-1")  # ASCII will do
        else:
            names = "\n".join(file.name for file in _first_files(path.parent if manifest else path, ()))
        return len(_VOLUME.findall(names)) > len(_PICTURE.findall(names))
    return False


def _first_files(root: Path, held_out: Collection[str]) -> list[Path]:
    found: list[Path] = []
    for folder, folders, files in itertools.islice(os.walk(root, followlinks=True), _FILES_SEEN):
        folders[:] = sorted(name for name in folders if name[0] != "." and name_key(name) not in held_out)
        found += [Path(folder, name) for name in sorted(files)[: _FILES_SEEN - len(found)]]
        if len(found) == _FILES_SEEN:
            break
    return found


@dataclass(frozen=True)
class Given:
    """What was set, as dotted keys."""

    keys: Tree  # by a group, the file or the user
    own: set[str]  # by the file or the user
    typed: set[str]  # by the user, with the groups that they chose
    whole: bool  # the file is a run's, so it holds all that was looked up for that run


def has_masks(keys: Tree) -> bool:
    """Whether the dotted `keys` ask for segmentation."""
    return keys["task"] == "segmentation" if "task" in keys else bool(keys.get("data.masks"))


def for_data(keys: Tree) -> Tree:
    """Return the defaults that masks, differential privacy, bags, probes and volumes change."""
    defaults: Tree = {}
    if has_masks(keys):
        defaults |= MASKS
    if keys.get("privacy.epsilon"):
        defaults |= PRIVATE
    if any(re.fullmatch(r"data\.(sites\..+\.)?columns\.bag", key) and keys[key] for key in keys):
        defaults["data.bags"] = True
    if keys.get("method.name") in PROBING_METHODS:
        defaults["probe.enabled"] = True
    return nested(defaults | for_volumes(keys, masks=has_masks(keys)))


def fedwin_for_masks(given: Given) -> Tree:
    """Return what replaces FedWIN's preset in segmentation, where nothing else has changed that preset."""
    if given.keys.get("method.name") != "fedwin" or not has_masks(given.keys):
        return {}
    preset = flatten(asdict(RunConfig().method), "method.")
    untouched = (key for key in FEDWIN_FOR_MASKS.keys() - given.own if given.keys.get(key) == preset[key])
    return nested({key: FEDWIN_FOR_MASKS[key] for key in untouched})


def for_weights(values: Tree, given: Given) -> tuple[Tree, Tree]:
    """Return the defaults that the model's weights imply, and the sections `model` and `probe` made whole.

    `values` has every key, resolved. A section with a mistake is left as it is, for the schema to name.
    """
    defaults, sections = {}, {}
    model, probe = validate(ModelConfig, values["model"])[0], validate(ProbeConfig, values["probe"])[0]
    if model and isinstance(values["data"], dict):
        if not given.whole or given.typed & {"model", "model.name", "model.pretrained"}:
            defaults = _complete_model(model, given, masks=values["data"]["masks"] or has_masks(values))
        if model.tune != "full" and not model.weights_sha256 and (source := known_source(model)):
            model.weights_sha256 = Published(source).sha256()
        sections["model"] = asdict(model)
    if probe and probe.enabled:
        sections["probe"] = asdict(_completed_probe(probe, given))
    return nested(defaults), sections


def _complete_model(model: ModelConfig, given: Given, *, masks: bool) -> Tree:
    """Fill in what comes with the model's weights, and return the defaults that they imply."""
    _forget(model, "model", _LOOKED_UP, given)
    if not (given.whole and "model.convert_synced" in given.keys):
        model.convert_synced = is_plug_in(model)
    if bundle := StartingBundle.of(model):
        vars(model).update(vars(bundle.network(model, given.typed)))
        is_own = model.name in OWN_MODELS or model._target_
        return bundle.sizes() | ({} if is_own else _fine_tuning(None, given))
    card = look_up(model, chose_weights="model.pretrained" in given.keys)
    for key, usual in IMAGENET.items():
        if getattr(model, key) is None and (found := getattr(card, key)) != usual:
            setattr(model, key, found)
    if not model.pretrained or model.name in OWN_MODELS or model._target_:
        return {}
    sides = list(card.size) if isinstance(card.size, tuple) else card.size
    size = {"data.image_size": sides} if isinstance(card.size, int | tuple) and not masks else {}
    return size | _fine_tuning(known_source(model), given)


def _fine_tuning(source: str | None, given: Given) -> Tree:
    """Return the optimiser's defaults. A user's own optimiser gets none, and their rate is the backbone's."""
    if given.own & {"train.optimizer", "experiment"}:
        return {}
    if "train.lr" in given.own:
        return FINE_TUNING | {"train.backbone_lr": None}
    if source and Published(source).card().tag == LARGE_WEIGHTS_TAG:
        return FINE_TUNING | {"train.backbone_lr": LARGE_WEIGHTS_RATE}
    return FINE_TUNING


def _completed_probe(probe: ProbeConfig, given: Given) -> ProbeConfig:
    if given.whole and "probe.model" in given.typed:
        _forget(probe, "probe", ("pretrained", "image_size", *_LOOKED_UP), given)
    elif given.whole and "probe.pretrained" in given.typed:
        _forget(probe, "probe", ("weights_sha256",), given)
    elif probe.weights_sha256 and probe.pretrained and probe.image_size:
        return probe
    if probe.model == DEFAULT_BACKBONE:
        known = read_yaml(Path(__file__).parent / "default_backbone.yaml")
        if probe.pretrained not in (None, known["pretrained"]):
            del known["weights_sha256"]
            card = Published(str(probe.pretrained)).card()  # a fine-tuned copy may expect other levels
            levels = {key: getattr(card, key) for key in IMAGENET}
            known |= {} if levels == IMAGENET else levels
        probe = replace(probe, **{key: known[key] for key in known if getattr(probe, key) is None})
    else:
        try:
            probe = _looked_up_probe(probe)
        except UserError as error:
            raise UserError(probe_wording(error)) from error
    source = str(probe.pretrained)
    probe.pretrained = str(Path(source).expanduser().absolute()) if is_local(source) else source
    probe.weights_sha256 = probe.weights_sha256 or Published(probe.pretrained).safetensors_sha256()
    return probe


def _looked_up_probe(probe: ProbeConfig) -> ProbeConfig:
    model = replace(probe.backbone, pretrained=probe.pretrained or True)
    card = look_up(model, chose_weights=bool(probe.pretrained))
    if (source := known_source(model)) is None:
        raise UserError(
            f"probe.model={probe.model} has no published weights. Name a network of timm or of Hugging "
            "Face, or give probe.pretrained=FILE."
        )
    size = probe.image_size or (card.size if isinstance(card.size, int) else USUAL_SIZE)
    levels = {key: getattr(probe, key) or getattr(card, key) for key in IMAGENET}
    network: Tree = {"model": model.name, "args": model.args, "architecture": model.architecture}
    return replace(probe, pretrained=source, image_size=size, **network, **levels)


def _forget(section: Any, name: str, keys: tuple[str, ...], given: Given) -> None:
    """Unset what a run's file had looked up for other weights, unless the user gives it anew."""
    for key in keys:
        if given.whole and f"{name}.{key}" not in given.typed:
            setattr(section, key, None)


def default_method(config: RunConfig, own: Tree) -> str | None:
    """Return the method with probes that a new run gets, or None where FedWIN alone stays the default.

    The images must be real and suit probes, and the user's `own` dotted keys, with the groups that those
    bring in, must neither settle the method nor touch the model.
    """
    named = own.keys() & {"method", "method.name", "method._target_", "experiment"}
    in_defaults_list = re.search("method|model|experiment", str(own.get("defaults")))
    changed = config.method.name != "fedwin" or config.model != ModelConfig()
    model_keys = any(key.partition(".")[0] == "model" for key in own)
    has_chosen = named or in_defaults_list or changed or model_keys or own.get("probe.enabled") is False
    if has_chosen or not (config.expects_real_images and config.data.suits_probes):
        return None
    return "fedwin_plus" if config.privacy.epsilon is None else "probe"  # DP cannot train FedWIN's network
