"""From groups, a file and single keys to one checked configuration, with `${...}` resolved last."""

import dataclasses
import re
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedwin.configs.arguments import ALIASES, read_arguments
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.defaults import MODEL_FOR_MASKS, Given, fedwin_for_masks, for_data, for_weights, has_masks
from fedwin.configs.groups import GROUPS, compose_groups, groups_of
from fedwin.configs.schema import MethodConfig
from fedwin.configs.study_schema import StudyConfig
from fedwin.configs.typed import alternatives, field_types, hint_of, parse, unknown_key
from fedwin.configs.yaml_files import read_yaml
from fedwin.errors import UserError, raise_problems
from fedwin.migrations import STORED_ONLY, upgrade_settings
from fedwin.trees import Tree, flatten, merged, nested, without

T = TypeVar("T")

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # a number to Hydra, and text to PyYAML


def compose(schema: type[T], arguments: Sequence[str] = ()) -> T:
    """Return the configuration that command-line `arguments` describe."""
    return compose_values(schema, read_arguments(schema, arguments))


def compose_values(schema: type[T], values: Tree, stored: Tree | None = None) -> T:
    """Lay over the defaults the chosen groups, the `experiment`, the file `config`, then the other `values`.

    A resumed run's `stored` keys take the file's place, and are taken literally.
    """
    base = dataclasses.asdict(schema())  # type: ignore[call-overload]
    if "method" in groups_of(schema):
        base["method"] = dataclasses.asdict(MethodConfig())
    foreign = field_types(StudyConfig).keys() - base.keys()  # a group or an experiment serves any command
    tree, given = _gather(schema, base, values, stored)
    if "task" in base:
        base, tree = merged(base, for_data(given.keys)), merged(tree, fedwin_for_masks(given))
    keys = _resolved(merged(base, tree))
    if "model" in groups_of(schema) and not stored:
        defaults, sections = for_weights(keys, given)
        keys = (_resolved(merged(base, defaults, tree)) if defaults else keys) | sections
    return parse(schema, {key: value for key, value in keys.items() if key not in foreign})


def _gather(schema: type, base: Tree, values: Tree, stored: Tree | None) -> tuple[Tree, Given]:
    """Return all that the groups, the file and the `values` set, unresolved, and which of them set what."""
    values = {ALIASES.get(key, key): value for key, value in values.items()}
    path, folder = values.pop("config", None), values.pop("config_dir", None)
    file = stored or ({} if path is None else read_config(schema, Path(path)))
    if "defaults" in values:  # those of a study's file
        file = file | {"defaults": values.pop("defaults")}
    if path and "defaults" in file:
        folder = folder or str(Path(path).parent)
    _keep_both_forms_of_sites(values, file)
    chosen = {group: values.pop(group) for group in groups_of(schema) if isinstance(values.get(group), str)}
    names = [*values, *(str(key) for key in file if key not in ("defaults", "out", "resume"))]
    unknown = (name for name in names if hint_of(schema, name.lstrip("~").split(".")) is None)
    raise_problems("Invalid configuration", (unknown_key(name, flatten(base)) for name in unknown))

    def means_a_key(name: str) -> bool:
        return name.startswith(".") or name.split(".")[0] in base or OmegaConf.has_resolver(name)

    whole = is_whole(file)
    file = _escaped(file_beside(schema, file, chosen), (lambda _: False) if stored else means_a_key)
    keys = _escaped(nested({key: values[key] for key in values if not key.startswith("~")}), means_a_key)
    groups = {group: GROUPS[group] for group in groups_of(schema)}
    if whole and "method" in groups:  # its method must not inherit the default one's arguments
        groups["method"] = None
    tree = merged(compose_groups(groups, chosen, file, folder), keys)
    if "model" in groups and has_masks(flatten(tree)):  # a group may set the task, so only now is it known
        tree = merged(compose_groups(groups | {"model": MODEL_FOR_MASKS}, chosen, file, folder), keys)
    for key in (key[1:] for key in values if key.startswith("~")):
        if key not in flatten(tree):
            raise UserError(f"~{key}: no group or file sets that key, so there is nothing to remove.")
        tree = without(tree, nested({key: flatten(tree)[key]}))
    typed = {*flatten(keys), *chosen}
    given = Given(flatten(tree), typed | flatten(file).keys(), typed, whole)
    raise_problems("Invalid configuration", _stored_only(given, flatten(base)))
    return tree, given


def _stored_only(given: Given, defaults: Tree) -> Iterator[str]:
    """Name the keys that only a run's file may set. What `--cfg` printed may repeat their defaults."""
    for key in sorted(defaults.keys() & STORED_ONLY):
        is_changed = given.keys.get(key, defaults[key]) != defaults[key]
        if key in given.typed or (is_changed and not given.whole):
            yield f"{key} can no longer be set: only a stored run or bundle keeps its own. Leave it out"


def _keep_both_forms_of_sites(values: Tree, file: Tree) -> None:
    """Move a list `data.sites`, which chooses sites, to `data.only` where a mapping would undo it."""
    stored = file["data"].get("sites") if isinstance(file.get("data"), dict) else None
    dotted = any(key.startswith("data.sites.") for key in values)
    if dotted or isinstance(stored, dict) or isinstance(values.get("data.sites"), dict):
        if isinstance(values.get("data.sites"), list):
            values["data.only"] = values.pop("data.sites")
        elif stored and isinstance(stored, list):
            values.setdefault("data.only", stored)


def read_config(schema: type, path: Path) -> Tree:
    """Return the keys of a file. That of an earlier release's run gains the keys that it lacks."""
    values = _with_numbers(schema, read_yaml(path.expanduser()))
    return upgrade_settings(values) if is_whole(values) else values


def is_whole(file: Tree) -> bool:
    """Whether a run or `--cfg` wrote the file: no other has all of these keys."""
    return {"out", "resume", "train"} <= file.keys()


def file_beside(schema: type, file: Tree, given: Tree) -> Tree:
    """Return what a file adds to the chosen groups: no other model's or method's keys, nor mere defaults."""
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


def _with_numbers(hint: Any, value: Any) -> Any:
    """Return `1e-3` as a number, unless the key takes text, as a site's name or a label does."""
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


def _resolved(tree: Tree) -> Tree:
    try:
        resolved = OmegaConf.to_container(OmegaConf.create(tree), resolve=True, throw_on_missing=True)
    except OmegaConfBaseException as error:
        raise UserError(f"Invalid configuration: {error.full_key}: {str(error).splitlines()[0]}") from error
    return typing.cast(Tree, resolved)
