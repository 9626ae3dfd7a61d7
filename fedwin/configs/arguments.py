"""`key=value` arguments as values, in Hydra's grammar, except that text needs no quotes."""

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, get_origin

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Glob, RangeSweep
from hydra.errors import HydraException

from fedwin.configs.groups import group_options, groups_of
from fedwin.configs.typed import alternatives, hint_of
from fedwin.errors import UserError, raise_problems

MOST_JOBS = 1000  # of one --multirun; each is composed before the first starts
ALIASES = {"objective": "method.objective", "bank": "method.bank"}
_LIST_ITEM = re.compile(r"""\s*(?:'([^']*)'|"([^"]*)"|([^,]+?))\s*(?:,|$)""")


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
