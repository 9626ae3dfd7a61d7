"""What the commands share: arguments, help, errors and the terminal."""

from fedwin.cli.command import run_command
from fedwin.cli.console import console, show_progress

__all__ = ["console", "run_command", "show_progress"]
