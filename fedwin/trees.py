"""Trees of keys: nested dictionaries, and the same with dotted names."""

from typing import Any

Tree = dict[str, Any]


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
