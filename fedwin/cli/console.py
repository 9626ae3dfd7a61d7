"""The terminal: the package's log as lines, and its progress records as a bar."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

# Markup is off, so that a site called [red] is shown as it is spelt.
console = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)


class _Handler(logging.Handler):
    """A record with `extra={"progress": (done, total)}` moves the bar; any other is printed."""

    def __init__(self, bar: Progress, timed: bool) -> None:
        super().__init__(logging.INFO)
        self.bar, self.timed = bar, timed
        self.task = bar.add_task("", visible=False)

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        when = f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%SZ} " if self.timed else ""
        progress = getattr(record, "progress", None)
        if progress and self.bar.console.is_terminal:
            self.bar.update(
                self.task, description=text, completed=progress[0], total=progress[1], visible=True
            )
        elif record.levelno >= logging.WARNING:
            self.bar.console.print(f"{when}Warning: {text}", style="yellow")
        else:
            self.bar.console.print(when + text)


@contextmanager
def show_progress(*, timed: bool = False) -> Iterator[None]:
    """Show the package's log and progress on standard error; if `timed`, each line after its UTC time."""
    errors = Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True)
    columns = (
        BarColumn(24),
        MofNCompleteColumn(),
        TimeRemainingColumn(),
        TextColumn("{task.description}", markup=False),
    )
    logger = logging.getLogger("fedwin")
    level = logger.level
    with Progress(*columns, console=errors, transient=True, disable=not errors.is_terminal) as bar:
        handler = _Handler(bar, timed)
        logger.addHandler(handler)
        logger.setLevel(logging.INFO)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.setLevel(level)
