"""Warning of the keys under `method.` that a user has set, and that no method of theirs reads."""

import logging
from collections.abc import Collection, Iterable

from fedwin.configs.schema import MethodConfig
from fedwin.methods import build_method, built_in

logger = logging.getLogger(__name__)


def warn_of_ignored(methods: Iterable[tuple[MethodConfig, Collection[str]]]) -> None:
    """Each method comes with the keys that were set for it. A plug-in may read any."""
    ignored: dict[str, set[str]] = {}
    used = set()
    for settings, keys in (each for each in methods if each[1]):
        ours = settings.name in built_in() and not settings._target_
        reads = ("name", "_target_", "args", *build_method(settings).reads) if ours else None
        for key in keys:
            if reads is None or key.split(".")[1] in reads:
                used.add(key)
            else:
                ignored.setdefault(key, set()).add(settings.name)
    for key in sorted(ignored.keys() - used):
        logger.warning(f"{key} has no effect: method={', '.join(sorted(ignored[key]))} does not use it.")
