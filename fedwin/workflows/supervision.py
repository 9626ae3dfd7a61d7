"""What goes on beside a server's rounds: it follows the kit, keeps a log and a status, and hears a stop."""

import contextlib
import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from fedwin.clients.audit import timestamp
from fedwin.errors import UserError
from fedwin.files import append_line, read_file
from fedwin.runtime.grpc.kits import CERTIFICATE, Registry, Reminder, ServerKit, site_endings
from fedwin.runtime.grpc.superlink import SuperLinkGrid
from fedwin.store.run_folder import LOG, Roster, RunFolder, ServerFiles

logger = logging.getLogger(__name__)

LOOK = 0.25  # seconds between looks at the kit, the sites and a request to stop
SHOWN_WARNINGS = 5


class Journal(logging.Handler):
    """`server.log`, and the latest of it for the status. Lines wait until the run has its folder."""

    def __init__(self) -> None:
        super().__init__(logging.INFO)
        self.folder: RunFolder | None = None
        self.latest: dict[str, Any] = {"round": None, "last": "", "warnings": []}
        self._warnings: deque[str] = deque(maxlen=SHOWN_WARNINGS)
        self._unwritten: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        text = record.getMessage()
        self.write(record.levelname, text)
        if record.levelno >= logging.WARNING:
            self._warnings.append(text)
            self.latest["warnings"] = list(self._warnings)
        else:
            self.latest["last"] = text
        if progress := getattr(record, "progress", None):
            self.latest["round"] = progress[0]

    def write(self, level: str, text: str) -> None:
        """The file is opened for each line, so it may be rotated. A full disk is reported elsewhere."""
        self._unwritten += [f"{timestamp()} {level} {line}\n" for line in text.splitlines()]
        if self.folder:
            lines, self._unwritten = "".join(self._unwritten), []
            with contextlib.suppress(OSError):
                append_line(self.folder.path / LOG, lines.encode(errors="backslashreplace"))


@contextlib.contextmanager
def open_journal() -> Iterator[Journal]:
    package, journal = logging.getLogger("fedwin"), Journal()
    level = package.level
    package.addHandler(journal)
    package.setLevel(min(package.getEffectiveLevel(), logging.INFO))
    try:
        yield journal
    finally:
        package.removeHandler(journal)
        package.setLevel(level)


class Supervisor:
    """It watches over one run from a thread of its own."""

    def __init__(
        self,
        kit: ServerKit,
        grid: SuperLinkGrid,
        folder: RunFolder,
        journal: Journal,
        update_roster: Callable[[Roster, list[str]], Roster],
    ) -> None:
        """`update_roster` is given the registered sites whenever they change."""
        self.kit, self.grid, self.folder, self.journal = kit, grid, folder, journal
        self.files, self._update_roster = ServerFiles(folder.path), update_roster
        self._roster, self._reminder = folder.roster(), Reminder()
        self._about = {"rounds": folder.config().rounds, "started": timestamp(), "process": os.getpid()}
        self._registry: Registry | None = None
        self._certificate = read_file(kit.folder / CERTIFICATE)
        self._ends, self._ends_read = kit.ends(), 0.0
        self._connected: list[str] = []
        self._stored: dict[str, Any] = {}

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """However the block ends, the log and the status say so."""
        self.journal.folder, ended = self.folder, threading.Event()

        def watch() -> None:
            while not ended.wait(LOOK):
                self._look()

        thread = threading.Thread(target=watch, daemon=True)
        with self.files.serving():
            self._look()
            thread.start()
            state, cause = "finished", ""
            try:
                yield
                self.journal.write("INFO", "The run has finished.")
            except KeyboardInterrupt:
                state = "stopped"
                logger.info(f"To go on from the last round that closed: resume={self.folder.path}")
                raise
            except Exception as error:
                state, cause = "failed", str(error) if isinstance(error, UserError) else repr(error)
                self.grid.warn_of_uploads()
                self.journal.write("ERROR", cause if isinstance(error, UserError) else traceback.format_exc())
                raise
            finally:
                ended.set()
                thread.join()
                with contextlib.suppress(UserError):  # a full disk, which must not hide the first error
                    self._publish(state, cause or None)

    def _look(self) -> None:
        """A file that cannot be read now, perhaps as it is being copied, is read again at the next look."""
        for task in (self._follow_registry, self._follow_certificate, self._hear_stop, self._show):
            try:
                task()
            except UserError as error:
                self._reminder.remind([str(error)])

    def _follow_registry(self) -> None:
        if (registry := self.kit.registry()) != self._registry:
            self._roster = self._update_roster(self._roster, registry.names)
            try:
                self.folder.store_roster(self._roster)
                self._registry = registry
            finally:
                self.grid.admit(registry)  # a full disk must not keep a revoked site in

    def _follow_certificate(self) -> None:
        renewed = (certificate := read_file(self.kit.folder / CERTIFICATE)) != self._certificate
        if renewed or time.time() > self._ends_read + 60:
            self._ends, self._ends_read = self.kit.ends(), time.time()
            self._reminder.remind([*self.kit.endings(), *site_endings(self._roster.certificates)])
        if renewed:
            self.grid.certify(*self.kit.identity())
            self._certificate = certificate
            logger.info(f"The renewed certificate is in use. It ends on {self._ends[CERTIFICATE]:%Y-%m-%d}.")

    def _hear_stop(self) -> None:
        if request := self.files.stop_request():
            first, self.grid.stopping = not self.grid.stopping, True
            self.grid.abandoned = bool(request.get("now"))
            if first:
                logger.info(f"Asked to stop {'now' if self.grid.abandoned else 'before the next round'}.")

    def _show(self) -> None:
        if (names := sorted(self.grid.activity())) != self._connected:
            self._connected = names
            logger.info(f"Connected: {', '.join(names) or 'no site'}")
        self._publish("stopping" if self.grid.stopping else "running")

    def _publish(self, state: str, cause: str | None = None) -> None:
        doing = dict.fromkeys(self.grid.revoked, "revoked") | self.grid.activity()
        roles = dict.fromkeys(self._roster.clients, "train") | dict.fromkeys(self._roster.unseen, "unseen")
        status = {
            "state": state,
            "error": cause,
            **self._about,
            **self.journal.latest,
            "sites": {
                name: {"role": role, "doing": doing.get(name, "absent")} for name, role in roles.items()
            },
            "certificates_end": {name: f"{end:%Y-%m-%d}" for name, end in self._ends.items()},
        }
        if status != self._stored:
            self.files.store_status(status | {"changed": timestamp()})
            self._stored = status
