"""The error that a user can put right."""

import importlib.util
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

MOST_PROBLEMS_SHOWN = 50


class UserError(ValueError):
    """A mistake in the input. The message names the file, key or site and the remedy.

    Commands print it without a traceback.
    """


@contextmanager
def os_errors(failure: str, remedy: str = "") -> Iterator[None]:
    """Raise the block's `OSError` as a `UserError`: "<failure>: <the system's cause>. <remedy>"."""
    try:
        yield
    except OSError as error:
        raise UserError(f"{failure}: {error.strerror or error}. {remedy}".rstrip()) from error


def require_extra(extra: str, purpose: str, *modules: str) -> None:
    """Refuse `purpose` unless the optional dependencies `modules` are installed."""
    if missing := [module for module in modules if importlib.util.find_spec(module) is None]:
        raise UserError(f"{purpose} needs {', '.join(missing)}. Run: pip install 'fedwin[{extra}]'")


def raise_problems(heading: str, problems: Iterable[str]) -> None:
    """Raise one `UserError` that lists every problem, if there is any."""
    found = list(problems)
    if len(found) == 1:
        raise UserError(f"{heading}: {found[0]}")
    if found:
        lines = [f"  - {problem}" for problem in found[:MOST_PROBLEMS_SHOWN]]
        if len(found) > MOST_PROBLEMS_SHOWN:
            lines.append(f"  ... and {len(found) - MOST_PROBLEMS_SHOWN} more")
        raise UserError("\n".join([f"{heading}:", *lines]))
