"""From groups, a file and single keys to one checked configuration, with `${...}` resolved last."""

import dataclasses
import re
import typing
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedwin.configs.added_keys import with_added_keys
from fedwin.configs.arguments import ALIASES, read_arguments
from fedwin.configs.backbone import backbone_keys, probe_keys
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.groups import BUILT_IN, GROUPS, compose_groups, group_options, groups_of
from fedwin.configs.privacy_schema import PRIVATE_TRAINING
from fedwin.configs.schema import PROBING_METHODS, MethodConfig, RunConfig
from fedwin.configs.typed import (
    alternatives,
    field_types,
    flatten,
    hint_of,
    merged,
    nested,
    parse,
    unknown_key,
    without,
)
from fedwin.configs.volume_defaults import volume_defaults
from fedwin.configs.yaml_files import read_yaml, to_yaml
from fedwin.errors import UserError, raise_problems

__all__ = [
    "compose",
    "compose_values",
    "file_beside",
    "group_options",
    "read_arguments",
    "read_config",
    "to_yaml",
]

T = TypeVar("T")

MASK_SIZE = 128  # the default size of images with masks: at a classifier's, thin structures vanish
STUDY_KEYS = {"methods", "seeds", "protocol", "sources", "splits", "variants", "sweep", "compare_to"}
STUDY_KEYS |= {"resamples", "report_only"}
_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # a number to Hydra, and text to PyYAML


def compose(schema: type[T], arguments: Sequence[str] = ()) -> T:
    """The configuration that command-line `arguments` describe."""
    return compose_values(schema, read_arguments(schema, arguments))


def compose_values(schema: type[T], values: dict[str, Any], stored: dict[str, Any] | None = None) -> T:
    """Defaults, the chosen groups, the `experiment`, the file `config`, then the other keys in `values`.

    A resumed run's `stored` keys take the file's place, and are taken literally.
    """
    values = {ALIASES.get(key, key): value for key, value in values.items()}
    path, folder = values.pop("config", None), values.pop("config_dir", None)
    file = stored or ({} if path is None else read_config(schema, Path(path)))
    if "defaults" in values:  # those of a study's file
        file = file | {"defaults": values.pop("defaults")}
    if path and "defaults" in file:
        folder = folder or str(Path(path).parent)
    _keep_both_forms_of_sites(values, file)
    chosen = {group: values.pop(group) for group in groups_of(schema) if isinstance(values.get(group), str)}
    whole = is_whole(file)
    base = dataclasses.asdict(schema())  # type: ignore[call-overload]
    unknown = (k for k in [*values, *file.keys() - {"defaults", "out", "resume"}] if _hint(schema, k) is None)
    raise_problems("Invalid configuration", (unknown_key(str(key), flatten(base)) for key in unknown))
    if "method" in groups_of(schema):
        base["method"] = dataclasses.asdict(MethodConfig())

    def means_a_key(name: str) -> bool:
        return name.startswith(".") or name.split(".")[0] in base or OmegaConf.has_resolver(name)

    file = _escaped(file_beside(schema, file, chosen), (lambda _: False) if stored else means_a_key)
    keys = _escaped(nested({key: values[key] for key in values if not key.startswith("~")}), means_a_key)
    defaults = {group: GROUPS[group] for group in groups_of(schema)}
    if whole and "method" in defaults:  # its method must not inherit the default one's arguments
        defaults["method"] = None
    tree = merged(compose_groups(defaults, chosen, file, folder), keys)
    masks = isinstance(tree.get("data"), dict) and tree["data"].get("masks")
    if "task" in base and tree.get("task", masks and "segmentation") == "segmentation":
        base = merged(base, {"task": "segmentation", "data": {"image_size": MASK_SIZE}})
        if "model" in defaults:
            file = merged(_method_for_masks(tree.get("method")), file)
            tree = merged(compose_groups(defaults | {"model": "unet"}, chosen, file, folder), keys)
    if "train" in base and isinstance(tree.get("privacy"), dict) and tree["privacy"].get("epsilon"):
        base = merged(base, {"train": PRIVATE_TRAINING})
        if "weighting" in base:  # the counts are noisy, so they must not set the shares
            base = merged(base, {"weighting": "equal"})
    if "probe" in base and flatten(tree).get("method.name") in PROBING_METHODS:
        base = merged(base, {"probe": {"enabled": True}})
    if "task" in base:
        found = volume_defaults(tree, tree.get("task", base["task"]))
        base = merged(base, {key: value for key, value in found.items() if key in base})
    for key in (key[1:] for key in values if key.startswith("~")):
        if key not in flatten(tree):
            raise UserError(f"~{key}: no group or file sets that key, so there is nothing to remove.")
        tree = without(tree, nested({key: flatten(tree)[key]}))
    foreign = (STUDY_KEYS | field_types(RunConfig).keys()) - base.keys()  # an experiment serves any command
    keys = _resolved(merged(base, tree))
    if "model" in defaults and not stored:
        typed = flatten(nested(values)) | chosen
        implied, model = backbone_keys(keys, tree, typed, whole=whole, given={*typed, *flatten(file)})
        keys = (_resolved(merged(merged(base, implied), tree)) if implied else keys) | {"model": model}
        keys["probe"] = probe_keys(keys["probe"], typed, whole=whole)
    return parse(schema, {key: value for key, value in keys.items() if key not in foreign})


def _method_for_masks(method: Any) -> dict[str, Any]:
    """FedWIN's settings for segmentation, for the keys that are still at a classifier's default."""
    if not isinstance(method, dict) or method.get("name") != "fedwin":
        return {}
    now, usual = flatten(method), flatten(dataclasses.asdict(RunConfig().method))
    wanted = flatten(read_yaml(BUILT_IN / "fedwin_for_masks.yaml"))
    return {"method": nested({key: value for key, value in wanted.items() if now.get(key) == usual[key]})}


def _keep_both_forms_of_sites(values: dict[str, Any], file: dict[str, Any]) -> None:
    """`data.sites` as a list chooses sites, and as a mapping gives their keys. Neither may undo the other."""
    stored = file["data"].get("sites") if isinstance(file.get("data"), dict) else None
    dotted = any(key.startswith("data.sites.") for key in values)
    if dotted or isinstance(stored, dict) or isinstance(values.get("data.sites"), dict):
        if isinstance(values.get("data.sites"), list):
            values["data.only"] = values.pop("data.sites")
        elif stored and isinstance(stored, list):
            values.setdefault("data.only", stored)


def read_config(schema: type, path: Path) -> dict[str, Any]:
    values = _with_numbers(schema, read_yaml(path.expanduser()))
    return with_added_keys(values) if is_whole(values) else values


def is_whole(file: dict[str, Any]) -> bool:
    """Only a file that a run or `--cfg` wrote has all of these."""
    return {"out", "resume", "train"} <= file.keys()


def file_beside(schema: type, file: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """What a file adds to the chosen groups: not another model's or method's keys, nor mere defaults."""
    kept = {key: value for key, value in file.items() if key not in ("out", "resume")}
    for group in (group for group in groups_of(schema) if isinstance(given.get(group), str)):
        section, option = kept.get(group), given[group]
        if not isinstance(section, dict) or section.get("name", option) != option:
            kept.pop(group, None)
            if group == "method" and is_whole(file):  # a method that is named gets no probes unasked
                kept["probe"] = {key: value for key, value in kept["probe"].items() if key != "enabled"}
        elif group == "data" and is_whole(file):
            kept[group] = without(section, dataclasses.asdict(DataConfig()))
    return kept


def _hint(schema: type, key: Any) -> Any:
    return hint_of(schema, str(key).lstrip("~").split("."))


def _with_numbers(hint: Any, value: Any) -> Any:
    """`1e-3` as a number, unless the key takes text, as a site's name or a label does."""
    if isinstance(value, dict):
        return {k: v if k == "label_map" else _with_numbers(hint_of(hint, [k]), v) for k, v in value.items()}
    if isinstance(value, list):
        return [_with_numbers((typing.get_args(hint) or [hint])[0], item) for item in value]
    wanted = {float, Any} & set(alternatives(hint))
    return float(value) if wanted and isinstance(value, str) and _EXPONENT.fullmatch(value) else value


def _escaped(value: Any, is_live: Callable[[str], bool]) -> Any:
    """Keep as text each `${name` that is not live, as in a folder's name."""
    if isinstance(value, dict):
        return {key: _escaped(item, is_live) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_escaped(item, is_live) for item in value]
    if not isinstance(value, str):
        return value
    return re.sub(r"(\\*)\$\{(?=([\w.]*))", lambda m: m[0] if is_live(m[2]) else m[1] * 2 + r"\${", value)


def _resolved(tree: dict[str, Any]) -> dict[str, Any]:
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(tree), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Invalid configuration: {error.full_key}: {str(error).splitlines()[0]}") from error
    return typing.cast(dict[str, Any], resolved)
