"""Stop a server so that its run can be resumed, and wait until it has ended. The nodes wait for its return.

  python -m fedwin.stop run=RUN              once the round under way has closed, so that no work is lost
  python -m fedwin.stop run=RUN now=true     at once, as Ctrl-C and SIGTERM do; that round is held again

It leaves its request in the run's folder, so run it on the server's machine, as the server's user.
"""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedwin.cli import console, run_command
from fedwin.configs.typed import Keys
from fedwin.store.run_folder import ALIVE, ServerFiles


@dataclass
class StopConfig(Keys):
    run: str | None = None
    """The run's folder: the server's `out`."""
    now: bool = False
    """Give up the round under way."""

    def conflicts(self) -> Iterator[str]:
        if self.run is None:
            yield "run= is needed: the folder that fedwin serve writes to"


def _stop(config: StopConfig) -> None:
    files = ServerFiles(Path(str(config.run)).expanduser())
    if files.status().get("state") in ALIVE:
        files.ask_to_stop(now=config.now)
        if not config.now:
            console.print("The server stops before its next round. now=true stops it at once.")
        while files.is_served():
            time.sleep(0.1)
    state = files.status().get("state")
    console.print(f"No server works in {files.folder} now. Its state: {state}.")
    if state != "finished":
        console.print(f"To go on: fedwin serve kit=KITS/server resume={files.folder}")


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(StopConfig, _stop, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
