"""Plain values into the schema's dataclasses, with every key and type checked.

Settings from a server or a bundle come through here and not through OmegaConf, which would
resolve `${...}` in them.
"""

import dataclasses
import difflib
import functools
import types
import typing
from collections.abc import Iterable
from typing import Any, TypeVar

from fedwin.errors import raise_problems

T = TypeVar("T")


def field_types(schema: Any) -> dict[str, Any]:
    return _field_types(schema)


@functools.cache
def _field_types(schema: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(schema)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type that is not a union."""
    return typing.get_args(hint) if typing.get_origin(hint) in (typing.Union, types.UnionType) else (hint,)


def unknown_key(key: str, known: Iterable[str]) -> str:
    close = difflib.get_close_matches(key, list(known), n=1, cutoff=0.7)
    return f"{key} is not a key" + (f"; did you mean {close[0]}?" if close else "; --help lists them")


def parse(schema: type[T], values: Any, heading: str = "Invalid configuration") -> T:
    """An instance of `schema`. Unknown keys, wrong types and impossible values are all named at once."""
    problems: list[str] = []
    result = _convert(schema, values, "", problems)
    raise_problems(heading, problems)
    if hasattr(result, "problems"):
        raise_problems(heading, result.problems())
    return result


def _convert(hint: Any, value: Any, key: str, problems: list[str]) -> Any:
    for option in alternatives(hint):
        kind, parts = typing.get_origin(option) or option, typing.get_args(option)
        if kind is Any:
            return value
        if dataclasses.is_dataclass(kind) and isinstance(value, dict):
            return _convert_fields(kind, value, f"{key}." if key else "", problems)
        if kind is list and isinstance(value, list | tuple):
            return [_convert(parts[0], item, key, problems) for item in value]
        if kind is dict and isinstance(value, dict):
            return {name: _convert(parts[1], item, f"{key}.{name}", problems) for name, item in value.items()}
        if type(value) is kind:
            return value
        if kind is float and type(value) is int:
            return float(value)
    problems.append(f"{key or 'the whole'}={value!r:.60} must be {describe(hint)}")
    return None


def _convert_fields(schema: Any, values: dict[str, Any], prefix: str, problems: list[str]) -> Any:
    hints = field_types(schema)
    known = [prefix + name for name in hints]
    problems += [unknown_key(f"{prefix}{name}", known) for name in values if name not in hints]
    names = [name for name in values if name in hints]
    return schema(**{name: _convert(hints[name], values[name], prefix + name, problems) for name in names})


def describe(hint: Any) -> str:
    words = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a [list]"}
    words[type(None)] = "null"
    kinds = (typing.get_origin(option) or option for option in alternatives(hint))
    return " or ".join(words.get(kind, "a group of keys") for kind in kinds)


def flatten(values: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested keys as dotted ones."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nested(values: dict[str, Any]) -> dict[str, Any]:
    """Dotted keys as nested ones."""
    tree: dict[str, Any] = {}
    for key, value in values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merged(tree, value)
    return tree


def merged(tree: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    both = {key for key in changes if isinstance(changes[key], dict) and isinstance(tree.get(key), dict)}
    return tree | changes | {key: merged(tree[key], changes[key]) for key in both}
