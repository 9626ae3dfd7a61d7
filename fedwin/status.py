"""Show what a server is doing: its round, each site, its last warnings, and when its certificates end.

  python -m fedwin.status run=RUN                 RUN is the server's out=
  python -m fedwin.status run=RUN format=json

It reads the run's folder, so run it on the server's machine, as the server's user. It exits with 0 if the
server is at work or has finished, and with 3 if it was stopped, has failed or was killed.
"""

import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rich import box
from rich.table import Table
from rich.text import Text

from fedwin.cli import console, run_command
from fedwin.configs.typed import Keys
from fedwin.errors import UserError
from fedwin.store.run_folder import ALIVE, LOG, STATUS, ServerFiles


@dataclass
class StatusConfig(Keys):
    run: str | None = None
    """The run's folder: the server's `out`."""
    format: Literal["text", "json"] = "text"
    """`json` prints the status for a script."""

    def conflicts(self) -> Iterator[str]:
        if self.run is None:
            yield "run= is needed: the folder that fedwin serve writes to"


def _print(status: dict[str, Any], folder: Path) -> None:
    done = "" if status["round"] is None else f", after round {status['round']} of {status['rounds']}"
    console.print(f"{folder}: {status['state']}{done}", style="bold")
    console.print(
        f"Process {status['process']} started {status['started']}. Last change: {status['changed']}."
    )
    if status["state"] in ALIVE:
        console.print(status["last"])
        table = Table("site", "role", "now", box=box.SIMPLE_HEAD)
        for name, site in status["sites"].items():
            table.add_row(Text(name), site["role"], Text(site["doing"]))
        console.print(table)
    for text in status["warnings"]:
        console.print(f"Warning: {text}", style="yellow")
    if status["error"]:
        console.print(f"Error: {status['error']}", style="red")
    console.print(" ".join(f"{name} ends on {day}." for name, day in status["certificates_end"].items()))
    console.print(f"Log: {folder / LOG}")
    if status["state"] not in (*ALIVE, "finished"):
        console.print(f"To go on: fedwin serve kit=KITS/server resume={folder}")


def _status(config: StatusConfig) -> int:
    folder = Path(str(config.run)).expanduser()
    status = ServerFiles(folder).status()
    try:
        if config.format == "json":
            print(json.dumps(status, indent=2))
        else:
            _print(status, folder)
        return 0 if status["state"] in (*ALIVE, "finished") else 3
    except KeyError as error:
        raise UserError(f"{folder / STATUS} is damaged: it has no {error}.") from error
    except (TypeError, AttributeError) as error:
        raise UserError(f"{folder / STATUS} is damaged: a value is of the wrong kind.") from error


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(StatusConfig, _status, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
