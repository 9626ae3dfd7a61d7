"""Trees of keys: nested, dotted, and in YAML files. Nothing in them is resolved here."""

import dataclasses
import itertools
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from fedwin.errors import UserError
from fedwin.files import read_small

Tree = dict[str, Any]

MOST_BYTES = 2**20
MOST_LEVELS = 20
# A space that is not ASCII, as from a web page, in an indent, after a dash, or beside a key's colon.
_ODD_SPACE = re.compile(r"(?: *-?| *(?:- )?[\w.]+(?=\s*:) *:? *)[\xa0\u2000-\u200b\u202f\u3000]")


def flatten(values: Tree, prefix: str = "") -> Tree:
    """Return nested keys as dotted ones."""
    flat: Tree = {}
    for name, value in values.items():
        if isinstance(value, dict) and value:
            flat |= flatten(value, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


def nested(values: Tree) -> Tree:
    """Return dotted keys as nested ones."""
    tree: Tree = {}
    for key, value in values.items():
        for part in reversed(key.split(".")):
            value = {part: value}
        tree = merged(tree, value)
    return tree


def merged(tree: Tree, *later: Tree) -> Tree:
    """Return `tree` with the keys of each later one laid over it, at every depth."""
    for changes in later:
        both = {key for key in changes if isinstance(changes[key], dict) and isinstance(tree.get(key), dict)}
        tree = tree | changes | {key: merged(tree[key], changes[key]) for key in both}
    return tree


def without(tree: Tree, other: Tree) -> Tree:
    """Return `tree`, less the keys to which `other` gives the same value."""
    return {
        key: without(value, other[key])
        if isinstance(value, dict) and isinstance(other.get(key), dict)
        else value
        for key, value in tree.items()
        if key not in other or value != other[key]
    }


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        return load_yaml(read_small(path, MOST_BYTES), str(path))
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error


def load_yaml(content: bytes, name: str) -> dict[str, Any]:
    try:
        _check_spaces(content)
        _check_shape(yaml.compose(content, yaml.SafeLoader), 10_000 + len(content))
        values = yaml.safe_load(content)
    except RecursionError as error:
        raise UserError(f"{name} nests more than {MOST_LEVELS} levels deep.") from error
    except (yaml.YAMLError, ValueError) as error:
        raise UserError(f"{name} is not valid YAML: {' '.join(str(error).split())}") from error
    if not isinstance(values, dict | None):
        raise UserError(f"{name} must hold `key: value` lines.")
    return values or {}


def to_yaml(config: Any) -> str:
    values = config if isinstance(config, dict) else dataclasses.asdict(config)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def _check_spaces(content: bytes) -> None:
    """YAML would take such a space as part of a key or a value."""
    for number, line in enumerate(content.decode("utf-8-sig", "replace").split("\n"), 1):
        if _ODD_SPACE.match(line):
            raise ValueError(f"line {number} has a no-break or other special space. Type a plain one there.")


def _check_shape(root: yaml.Node, most_values: int) -> None:
    """Aliases let a few lines stand for billions of values, so count them before any is built."""
    level = [root]
    for _ in range(MOST_LEVELS + 1):
        level = list(itertools.islice((child for node in level for child in _children(node)), most_values))
        if (most_values := most_values - len(level)) <= 0:
            raise ValueError("its aliases stand for too many values")
    if level:
        raise RecursionError


def _children(node: yaml.Node) -> Iterator[yaml.Node]:
    if isinstance(node, yaml.SequenceNode):
        yield from node.value
    elif isinstance(node, yaml.MappingNode):
        names = Counter((key.tag, key.value) for key, _ in node.value if isinstance(key, yaml.ScalarNode))
        for (_, name), count in names.items():
            if count > 1 and name != "<<":
                raise ValueError(f"the key {name:.80} is given twice")
        yield from itertools.chain.from_iterable(node.value)
