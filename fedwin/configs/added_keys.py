"""Keys that release 0.1.0 did not have, each with the value that gives that release's behaviour.

A stored run, study or bundle that lacks such a key gets this value, whatever the default is now. At this
value the key stays out of a plan's JSON, so the digest that a site has approved stays the same.
"""

import copy
from typing import Any

from fedwin.configs.typed import merged, nested

AS_RELEASED: dict[str, Any] = {
    "train.graph": "auto",
}


def with_added_keys(stored: dict[str, Any]) -> dict[str, Any]:
    return merged(nested(copy.deepcopy(AS_RELEASED)), stored)


def without_added_keys(values: dict[str, Any], released: dict[str, Any] | None = None) -> dict[str, Any]:
    """`values`, less what `with_added_keys` would put back."""
    values = dict(values)
    for key, old in (nested(AS_RELEASED) if released is None else released).items():
        if isinstance(old, dict) and isinstance(values.get(key), dict) and old and values[key] != old:
            values[key] = without_added_keys(values[key], old)
        elif key in values and values[key] == old:
            del values[key]
    return values
