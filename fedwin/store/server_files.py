"""The files in a run's folder through which its server is watched and stopped. No port is opened for that."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from fedwin.errors import UserError, os_errors
from fedwin.files import read_json, write_atomically, write_json

SERVER_FORMAT = 1
STATUS, STOP, LOG, LOCK = "status.json", "stop", "server.log", ".serving.lock"
ALIVE = ("running", "stopping")


@dataclass(frozen=True)
class ServerFiles:
    folder: Path

    @contextmanager
    def serving(self) -> Iterator[None]:
        """Hold the lock that shows a live server. The system frees it however the server ends.

        It is not the run's own lock: a look at that one could turn a starting server away.
        """
        with os_errors(f"Cannot write to {self.folder}"):
            (self.folder / STOP).unlink(missing_ok=True)
            held = FileLock(self.folder / LOCK).acquire()
        with held:
            try:
                yield
            finally:
                (self.folder / STOP).unlink(missing_ok=True)

    def is_served(self) -> bool:
        with os_errors(f"Cannot tell whether a server works in {self.folder}", "Run this as its user."):
            try:
                with FileLock(self.folder / LOCK).acquire(timeout=0.1):  # another look holds it briefly
                    return False
            except Timeout:
                return True

    def store_status(self, status: dict[str, Any]) -> None:
        write_json(self.folder / STATUS, {"format": SERVER_FORMAT, **status})

    def status(self) -> dict[str, Any]:
        """Return the last status stored. A server that ended without a word has the state `killed`."""
        path = self.folder / STATUS
        if not path.exists():
            raise UserError(f"No server has worked in {self.folder}. Name the out= of fedwin serve.")
        status = read_json(path, SERVER_FORMAT)
        if status.get("state") in ALIVE and not self.is_served():
            status = read_json(path, SERVER_FORMAT)  # it may have ended just now
            if status["state"] in ALIVE:
                status["state"] = "killed"
        return status

    def ask_to_stop(self, *, now: bool) -> None:
        write_atomically(self.folder / STOP, json.dumps({"format": SERVER_FORMAT, "now": now}))

    def stop_request(self) -> dict[str, Any] | None:
        path = self.folder / STOP
        return read_json(path, SERVER_FORMAT) if path.is_file() else None
