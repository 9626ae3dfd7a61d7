"""From `key=value` arguments to a checked configuration, through Hydra."""

import copy
import dataclasses
import re
import typing
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any, TypeVar

import yaml
from hydra import compose as hydra_compose
from hydra import initialize_config_module
from hydra.core.config_store import ConfigStore
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from fedwin.configs.added_keys import with_added_keys
from fedwin.configs.typed import alternatives, field_types, flatten, parse, unknown_key
from fedwin.errors import UserError, raise_problems

T = TypeVar("T")

GROUPS = {"data": "default", "model": "small", "method": "fedwin", "runtime": "local", "experiment": None}
MASK_SIZE = 128  # the default size of images with masks: at a classifier's, thin structures vanish
ALIASES = {"objective": "method.objective", "bank": "method.bank"}
_LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+?))\s*(?:,|$)""")


def group_options(group: str) -> list[str]:
    entries = (files("fedwin.configs") / group).iterdir()
    return sorted(entry.name.removesuffix(".yaml") for entry in entries if entry.name.endswith(".yaml"))


def groups_of(schema: type) -> list[str]:
    groups = [group for group in GROUPS if dataclasses.is_dataclass(field_types(schema).get(group))]
    return groups + ["experiment"] * ("model" in groups)


def compose(schema: type[T], arguments: Sequence[str] = ()) -> T:
    """The configuration that command-line `arguments` describe."""
    return compose_values(schema, read_arguments(schema, arguments))


def read_arguments(schema: type, arguments: Sequence[str]) -> dict[str, Any]:
    """`key=value` arguments as dotted keys and values. Where the schema wants text, text stays as typed."""
    values: dict[str, Any] = {}
    problems = []
    for argument in arguments:
        key, equals, text = argument.partition("=")
        key = ALIASES.get(key.lstrip("+"), key.lstrip("+"))
        if not equals:
            problems.append(f"{argument} is not of the form key=value; --help lists the keys")
        elif key in ("config", "config_dir", *groups_of(schema)) and not text.startswith("{"):
            values[key] = text
        else:
            values[key] = _read_value(key, text, _hint(schema, key))
    raise_problems("Invalid arguments", problems)
    return values


def compose_values(schema: type[T], values: dict[str, Any]) -> T:
    """Defaults, the chosen groups, the `experiment`, the file `config`, then the other keys in `values`."""
    values = {ALIASES.get(key, key): value for key, value in values.items()}
    file, folder = values.pop("config", None), values.pop("config_dir", None)
    chosen = {group: values.pop(group) for group in groups_of(schema) if isinstance(values.get(group), str)}
    defaults = {group: GROUPS[group] for group in groups_of(schema)}
    known = flatten(dataclasses.asdict(schema()))  # type: ignore[call-overload]
    raise_problems(
        "Invalid configuration", (unknown_key(k, known) for k in values if _hint(schema, k) is None)
    )

    stored = {} if file is None else read_config(Path(file))
    own = {key: value for key, value in stored.items() if key not in (*chosen, "out", "resume")}
    for key, value in values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        _merge(own, value)

    def layered(tree: dict[str, Any], defaults: dict[str, str | None]) -> dict[str, Any]:
        groups = _from_groups(defaults, chosen, folder)
        _merge(tree, {key: value for key, value in groups.items() if key in field_types(schema)})
        _merge(tree, copy.deepcopy(own))
        return tree

    tree = layered({}, defaults)
    data = tree["data"] if isinstance(tree.get("data"), dict) else {}
    if "model" in defaults and tree.get("task", data.get("masks") and "segmentation") == "segmentation":
        tree = layered(
            {"task": "segmentation", "data": {"image_size": MASK_SIZE}}, defaults | {"model": "unet"}
        )
    return parse(schema, tree)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        values = yaml.safe_load(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (yaml.YAMLError, UnicodeError) as error:
        raise UserError(f"{path} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict):
        raise UserError(f"{path} must hold `key: value` lines.")
    return values


def read_config(path: Path) -> dict[str, Any]:
    """A file of keys. Only a whole one, as a run or `--cfg` writes it, has both `out` and `resume`."""
    values = read_yaml(path)
    return with_added_keys(values) if {"out", "resume"} <= values.keys() else values


def to_yaml(config: Any) -> str:
    return yaml.safe_dump(dataclasses.asdict(config), sort_keys=False, allow_unicode=True)


def _from_groups(
    defaults: dict[str, str | None], chosen: dict[str, str], folder: str | None
) -> dict[str, Any]:
    """An experiment may change the `defaults`, but not what the user has `chosen`."""
    for group, option in chosen.items():
        own = [path.stem for path in Path(folder, group).glob("*.yaml")] if folder else []
        if option not in (options := [*group_options(group), *own]):
            raise UserError(f"{group}={option} does not exist. Choose from {', '.join(options)}.")
    if not defaults:
        return {}
    primary = {
        "defaults": [*({group: option} for group, option in defaults.items()), "_self_"],
        "hydra": {"searchpath": [f"file://{Path(folder).resolve()}"] if folder else []},
    }
    ConfigStore.instance().store(name="fedwin_command", node=primary)
    outer = GlobalHydra.instance().hydra  # the caller may be a Hydra application itself
    GlobalHydra.instance().clear()
    try:
        with initialize_config_module("fedwin.configs", version_base="1.3"):
            composed = hydra_compose("fedwin_command", [f'{key}="{value}"' for key, value in chosen.items()])
            return typing.cast(dict[str, Any], OmegaConf.to_container(composed, resolve=True))
    except (HydraException, OmegaConfBaseException, yaml.YAMLError) as error:
        raise UserError(f"Cannot compose the configuration: {' '.join(str(error).split())}") from error
    finally:
        GlobalHydra.instance().hydra = outer


def _merge(tree: dict[str, Any], changes: dict[str, Any]) -> None:
    for key, value in changes.items():
        if isinstance(value, dict) and isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value


def _hint(schema: Any, key: str) -> Any:
    """The type of a dotted key, or None if there is no such key."""
    for part in key.split("."):
        if dataclasses.is_dataclass(schema):
            schema = field_types(schema).get(part)
        elif schema is not Any:
            maps = [option for option in alternatives(schema) if typing.get_origin(option) is dict]
            schema = typing.get_args(maps[0])[1] if maps else None
    return schema


def _read_value(key: str, text: str, hint: Any) -> Any:
    options = alternatives(hint)
    if text == "null" and type(None) in options:
        return None
    if list[str] in options:
        inner = text[1:-1] if text.startswith("[") and text.endswith("]") else text
        return ["".join(item) for item in _LIST_ITEM.findall(inner.strip())]
    is_number = int in options and text.lstrip("-").isdigit()
    is_switch = bool in options and text.lower() in ("true", "false")
    if hint is None or (str in options and not is_number and not is_switch):
        return text[1:-1] if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"" else text
    try:
        override = OverridesParser.create().parse_override(f"key={text}")
    except HydraException as error:
        raise UserError(f"{key}={text} cannot be read. Quote text that has special characters.") from error
    if override.is_sweep_override():
        raise UserError(f"{key}={text} holds several values. To sweep a key, use fedwin.study.")
    return override.value()
