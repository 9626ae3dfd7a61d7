"""Running a command: its help, its configuration, and an exit without a traceback."""

import atexit
import gc
import os
import sys
import textwrap
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from fedwin.configs.compose import compose_values, group_options, groups_of, read_arguments, to_yaml
from fedwin.errors import UserError

T = TypeVar("T")


def run_command(
    schema: type[T],
    action: Callable[[T], int | None],
    usage: str | None,
    arguments: Sequence[str] | None = None,
    configure: Callable[[type[T], dict[str, Any]], T] = compose_values,
) -> int:
    """Call `action` with the configuration that `arguments` describe, and return the exit status."""
    if arguments is None:  # a last collection of PyTorch's objects would delay the exit by a second
        atexit.register(gc.freeze)
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        if "--help" in arguments or "-h" in arguments:
            print(_help(schema, usage or ""))
            return 0
        config = configure(schema, read_arguments(schema, [a for a in arguments if a != "--cfg"]))
        if "--cfg" in arguments:
            print(to_yaml(config), end="")
            return 0
        return action(config) or 0
    except UserError as error:
        if os.environ.get("FEDWIN_TRACEBACK"):
            raise
        print(f"Error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nStopped.", file=sys.stderr)
        return 130
    except BrokenPipeError:  # as in `--help | head`; Python would complain again as it flushes at exit
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _help(schema: type, usage: str) -> str:
    parts = [usage.strip()]
    if groups := groups_of(schema):
        lines = (f"{group}= {', '.join(group_options(group))}" for group in groups)
        wrapped = (
            textwrap.fill(line, 100, initial_indent="  ", subsequent_indent="      ") for line in lines
        )
        parts.append("Groups of settings:\n" + "\n".join(wrapped))
    parts.append("Keys and their defaults (set one as a.b=value; --cfg prints the result without running):")
    defaults = compose_values(schema, {}) if groups else schema()
    return "\n\n".join(parts) + "\n" + textwrap.indent(to_yaml(defaults), "  ").rstrip()
