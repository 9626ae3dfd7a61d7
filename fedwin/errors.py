"""The error that a user can put right."""

from collections.abc import Iterable

MOST_PROBLEMS_SHOWN = 50


class UserError(ValueError):
    """A mistake in the input. The message names the file, key or site and the remedy.

    Commands print it without a traceback.
    """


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
