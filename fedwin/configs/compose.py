"""From arguments, Hydra's groups and a file to one checked configuration, with `${...}` resolved last."""

import copy
import dataclasses
import functools
import itertools
import math
import re
import threading
import typing
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast, get_origin

import hydra
import yaml
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, RangeSweep
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedwin.configs.command_schema import StudyConfig
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.defaults import MODEL_FOR_MASKS, Given, fedwin_for_masks, for_data, for_weights, has_masks
from fedwin.configs.schema import MethodConfig
from fedwin.configs.typed import alternatives, field_types, hint_of, parse, unknown_key
from fedwin.errors import UserError, raise_problems
from fedwin.migrations import STORED_ONLY, upgrade_settings
from fedwin.trees import Tree, flatten, merged, nested, read_yaml, without

BUILT_IN = Path(__file__).parent
GROUPS = {"data": "default", "model": "small", "method": "fedwin", "runtime": "local", "experiment": None}
_ONE_HYDRA = threading.Lock()

MOST_JOBS = 1000  # of one --multirun; each is composed before the first starts
ALIASES = {"objective": "method.objective", "bank": "method.bank"}
_LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+?))\s*(?:,|$)""")

T = TypeVar("T")

_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+")  # a number to Hydra, and text to PyYAML


def group_options(group: str, folder: str | None = None) -> list[str]:
    return sorted(
        {path.stem for root in (BUILT_IN, folder) if root for path in Path(root, group).glob("*.yaml")}
    )


def groups_of(schema: type) -> list[str]:
    """Return the groups that a command takes."""
    groups = [group for group in GROUPS if dataclasses.is_dataclass(field_types(schema).get(group))]
    return [*groups, "experiment"] if "model" in groups else groups


def compose_groups(
    defaults: dict[str, str | None], chosen: dict[str, str], primary: dict[str, Any], folder: str | None
) -> dict[str, Any]:
    """Lay the file `primary` over its groups, unresolved. It may change the `defaults`, not the `chosen`."""
    if primary or folder:
        return _compose(defaults, chosen, primary, folder)
    return copy.deepcopy(_built_in(tuple(defaults.items()), tuple(chosen.items())))


@functools.cache
def _built_in(
    defaults: tuple[tuple[str, str | None], ...], chosen: tuple[tuple[str, str], ...]
) -> dict[str, Any]:
    """Compose built-in groups once: Hydra takes a fifth of a second, and a study asks again and again."""
    return _compose(dict(defaults), dict(chosen), {}, None)


def _compose(
    defaults: dict[str, str | None], chosen: dict[str, str], primary: dict[str, Any], folder: str | None
) -> dict[str, Any]:
    root = Path(folder or BUILT_IN).expanduser().resolve()
    if not root.is_dir():
        raise UserError(f"config_dir={folder} is not a folder.")
    for group, option in chosen.items():
        if (own := root / group / f"{option}.yaml").is_file():
            read_yaml(own)  # Hydra would read a file of any size and depth
        elif option not in (options := group_options(group, folder)):
            raise UserError(f"{group}={option} does not exist. Choose from {', '.join(options)}.")
    # Hydra searches its main folder first, so that is the user's.
    node = primary | {
        "defaults": _defaults_list(defaults, primary.get("defaults", [])),
        "hydra": {"searchpath": ["pkg://fedwin.configs"] if folder else []},
    }
    options = [f'{group}="{option}"' for group, option in chosen.items()]
    with _ONE_HYDRA:
        outer = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
        GlobalHydra.instance().clear()
        try:
            ConfigStore.instance().store(name="fedwin_command", node=node)
            with hydra.initialize_config_dir(str(root), version_base="1.3"):
                composed = hydra.compose("fedwin_command", options)
            return cast(dict[str, Any], OmegaConf.to_container(composed))
        except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, RecursionError) as error:
            cause = " ".join(str(error).partition("\n\n")[0].split())
            raise UserError(f"Cannot compose the configuration: {cause:.600}") from error
        finally:
            GlobalHydra.instance().hydra = outer


def _defaults_list(defaults: dict[str, str | None], own: Any) -> list[Any]:
    """A file's own defaults list, with the groups that it leaves out. `_self_` is last unless it says."""
    if not isinstance(own, list):
        raise UserError("`defaults` must be a list, such as [{model: resnet18}, _self_].")
    groups, rest = dict(defaults), []
    for entry in own:
        name, option = next(iter(entry.items())) if isinstance(entry, dict) and entry else ("", None)
        if (group := str(name).removeprefix("override ").lstrip("/")) not in groups:
            rest.append(entry)
        elif "_self_" in rest:
            del groups[group]
            rest.append({group: option})
        else:
            groups[group] = option
    if "_self_" not in rest:
        rest.append("_self_")
    return [{group: option} for group, option in groups.items()] + rest


def read_arguments(schema: type, arguments: Sequence[str]) -> dict[str, Any]:
    """Dotted keys and their values. Where the schema wants text, text stays as typed."""
    values: dict[str, Any] = {}
    problems = []
    for argument in arguments:
        key, equals, text = argument.partition("=")
        key = ALIASES.get(key.lstrip("+"), key.lstrip("+"))
        if key.startswith("~"):
            values[key] = None
        elif not equals:
            problems.append(f"{argument} is not of the form key=value; --help lists the keys")
        elif key in ("config", "config_dir", *groups_of(schema)) and not text.startswith("{"):
            values[key] = text
        else:
            values[key] = _read_value(key, text, hint_of(schema, key.split(".")))
    raise_problems("Invalid arguments", problems)
    return values


def sweep(arguments: Sequence[str], folder: str | None = None) -> list[tuple[str, ...]]:
    """The arguments of each job of `--multirun`: every combination, with the last key changing fastest."""
    choices = [_choices(argument, folder) for argument in arguments]
    _require_few(math.prod(map(len, choices)), " ".join(arguments))
    return list(itertools.product(*choices))


def _require_few(jobs: float, arguments: str) -> None:
    if jobs > MOST_JOBS:
        raise UserError(f"--multirun {arguments:.200} makes over {MOST_JOBS:,} jobs. Sweep fewer values.")


def _choices(argument: str, folder: str | None) -> list[str]:
    key, _, text = argument.partition("=")
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException:
        return [argument]
    if not override.is_sweep_override():
        return [argument]
    if not override.is_discrete_sweep():
        raise UserError(f"{argument} has no end of values. List them, or use range(start,stop,step).")
    if isinstance(span := override.value(), RangeSweep):
        length = (span.stop or 0) - (span.start or 0)
        _require_few(length / span.step if span.step else math.inf, argument)
    if isinstance(glob := override.value(), Glob):
        values = glob.filter(group_options(key.lstrip("+"), folder))
    else:
        values = list(override.sweep_string_iterator())
    if not values:
        raise UserError(f"{argument} holds no value.")
    return [f"{key}={value}" for value in values]


def _read_value(key: str, text: str, hint: Any) -> Any:
    options = alternatives(hint)
    if text == "null" and type(None) in options:
        return None
    is_mapping = text.startswith("{") and any(get_origin(option) is dict for option in options)
    if list[str] in options and not is_mapping and not re.fullmatch(r"\$\{[\w.]+\}", text):
        inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return ["".join(item) for item in _LIST_ITEM.findall(inner.strip())]
    is_number = int in options and text.lstrip("-").isdigit()
    is_switch = bool in options and text.lower() in ("true", "false")
    if hint is None or (str in options and not is_number and not is_switch):
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except (HydraException, RecursionError) as error:
        raise UserError(
            f"{key}={text:.80} cannot be read. Quote text that has special characters."
        ) from error
    if override.is_sweep_override():
        raise UserError(
            f"{key}={text} holds several values. To sweep it, add --multirun or use fedwin.study."
        )
    return override.value()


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
    name = flatten(tree).get("method.name")
    if (
        groups.get("method") not in (None, name)
        and "method" not in chosen
        and name in group_options("method", folder)
    ):
        groups["method"] = name  # nor must one that is only named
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
