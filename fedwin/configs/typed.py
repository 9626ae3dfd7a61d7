"""Plain values into the schema's dataclasses, checked by pydantic, with mistakes in a user's words.

Settings from a server or a bundle come through here and not through OmegaConf, which would
resolve `${...}` in them.
"""

import dataclasses
import difflib
import functools
import reprlib
import types
import typing
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, NamedTuple, Self, TypeVar

import yaml
from pydantic import ConfigDict, Field, GetPydanticSchema, TypeAdapter, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError, core_schema

from fedwin.errors import raise_problems
from fedwin.migrations import STORED_ONLY

T = TypeVar("T")


def must_be(words: str) -> GetPydanticSchema:
    """An annotation that words every failure of the type before it."""
    return GetPydanticSchema(
        lambda kind, build: core_schema.custom_error_schema(
            build(kind), "must_be", custom_error_message=words
        )
    )


Whole = Annotated[int, Field(strict=True)]
Natural = Annotated[Whole, Field(ge=0)]
Count = Annotated[Whole, Field(ge=1)]
Amount = Annotated[Count, Field(le=10_000)]  # a count that costs time or memory in proportion
Threads = Annotated[Count, Field(le=256)]
Number = Annotated[float, Field(strict=True, allow_inf_nan=False)]
NonNegative = Annotated[Number, Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(ge=0, le=1)]
Device = Annotated[
    str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$"), must_be("auto, cpu, cuda, cuda:N or mps")
]

_WANTED = {  # by the type of pydantic's error, or its first word
    "int": "a whole number",
    "float": "a number",
    "finite": "a finite number",
    "bool": "true or false",
    "string": "text",
    "list": "a [list]",
    "dict": "a group of keys",
    "dataclass": "a group of keys",
    "literal": "{expected}",
    "greater_than": "above {gt:g}",
    "greater_than_equal": "at least {ge:g}",
    "less_than_equal": "at most {le:,.10g}",
}


class Keys:
    """A dataclass of keys with rules that span several of them. A rule for one key is its annotation."""

    def conflicts(self) -> Iterator[str]:
        yield from ()

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if found := list(self.conflicts()):
            raise PydanticCustomError("conflicts", "keys conflict", {"found": found})
        return self


def parse(schema: type[T], values: Any, heading: str = "Invalid configuration") -> T:
    """Return an instance of `schema`. Unknown keys, wrong types and impossible values are named at once."""
    result, problems = validate(schema, values)
    raise_problems(heading, problems)
    return result


def validate(schema: Any, values: Any, prefix: str = "") -> tuple[Any, list[str]]:
    """Return an instance of the type `schema`, or what is wrong with the values under the key `prefix`."""
    try:
        return _adapter(schema).validate_python([values])[0], []
    except ValidationError as error:
        return None, [line for each in error.errors() for line in _worded(schema, each, prefix)]


@functools.cache
def _adapter(schema: Any) -> TypeAdapter:
    """Return a validator of a list: pydantic passes a `config` down to a dataclass, but takes none for it."""
    return TypeAdapter(list[schema], config=ConfigDict(extra="forbid", arbitrary_types_allowed=True))


def _worded(schema: Any, error: ErrorDetails, prefix: str) -> list[str]:
    kind, context = error["type"], error.get("ctx", {})
    path = [part for part in error["loc"] if isinstance(part, str)]
    key = ".".join([prefix, *path]).strip(".") or "the whole"
    if kind == "conflicts":
        return context["found"]
    if kind == "unexpected_keyword_argument":
        siblings = field_types(hint_of(schema, path[:-1]))
        return [unknown_key(key, (key.removesuffix(path[-1]) + name for name in siblings))]
    wanted = _WANTED.get(kind) or _WANTED.get(kind.split("_")[0])
    shown = f"{key:.200}={reprlib.repr(error['input']):.60}"
    if kind == "must_be":
        return [f"{shown} must be {error['msg']}"]
    return [f"{shown} must be {wanted.format(**context)}" if wanted else f"{shown}: {error['msg']}"]


def unknown_key(key: str, known: Iterable[str]) -> str:
    if key.split(".")[0] == "hydra":
        return f"{key:.200} is not a key: fedwin takes none of Hydra's own, and out= names where it writes"
    settable = [name for name in known if name not in STORED_ONLY]
    close = difflib.get_close_matches(key[:200], settable, n=1, cutoff=0.7)
    return f"{key:.200} is not a key" + (
        f"; did you mean {close[0]}?" if close else "; --help-all lists them"
    )


@functools.cache
def field_types(schema: Any) -> dict[str, Any]:
    """Return the type of each field of a dataclass, and nothing for any other type."""
    if not dataclasses.is_dataclass(schema):
        return {}
    hints = typing.get_type_hints(schema)
    return {field.name: hints[field.name] for field in dataclasses.fields(schema)}


def alternatives(hint: Any) -> tuple[Any, ...]:
    """The members of a union, or the one type that is not a union. A choice of words counts as text."""
    union = typing.get_origin(hint) in (typing.Union, types.UnionType)
    members = typing.get_args(hint) if union else (hint,)
    return tuple(str if typing.get_origin(member) is typing.Literal else member for member in members)


def hint_of(schema: Any, path: Iterable[str]) -> Any:
    """The type of a key, given as its parts, or None if there is no such key."""
    path = list(path)
    for place, part in enumerate(path):
        if part == getattr(schema, "REPEATED_IN", None) and len(path) > place + 2:
            return hint_of(schema, path[place + 2 :])
        if dataclasses.is_dataclass(schema):
            schema = field_types(typing.cast(type, schema)).get(part)
        elif schema is not Any:
            maps = [option for option in alternatives(schema) if typing.get_origin(option) is dict]
            schema = typing.get_args(maps[0])[1] if maps else None
    return schema


class Key(NamedTuple):
    """A key as `--help` and the manual show it."""

    name: str  # dotted
    default: str  # as YAML, on one line
    choices: tuple[str, ...]
    meaning: str


def describe(config: Any) -> Iterator[Key]:
    """Yield the keys of a dataclass instance, with its values as their defaults."""
    # Pydantic reads a field's docstring only in the class that declares it, so it gets the bases too.
    bases: Any = types.GenericAlias(tuple, tuple(filter(dataclasses.is_dataclass, type(config).__mro__)))
    adapter = TypeAdapter[Any](bases, config=ConfigDict(use_attribute_docstrings=True))
    return _described(config, adapter.json_schema()["$defs"], "")


def _described(config: Any, classes: dict[str, Any], prefix: str) -> Iterator[Key]:
    owners = [classes[base.__name__] for base in type(config).__mro__ if base.__name__ in classes]
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            yield from _described(value, classes, f"{prefix}{name}.")
        elif name in owners[0]["properties"] and prefix + name not in STORED_ONLY:
            entries = (owner["properties"].get(name, {}) for owner in owners)
            entry: dict[str, Any] = next((entry for entry in entries if "description" in entry), {})
            default = yaml.safe_dump([value], default_flow_style=True, width=10_000).strip()[1:-1]
            meaning = " ".join(entry.get("description", "").split())
            yield Key(prefix + name, default, tuple(entry.get("enum", ())), meaning)
