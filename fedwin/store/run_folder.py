"""A run's folder: what is in it, who may write to it, and how its server is watched and stopped."""

import dataclasses
import json
import secrets
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any, ClassVar, Self

from filelock import FileLock, Timeout

from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import field_types, parse
from fedwin.errors import UserError, os_errors
from fedwin.files import append_line, make_folder, read_json, safe_name, write_atomically, write_json
from fedwin.migrations import upgrade_settings
from fedwin.store.checkpoint import LATEST, PREVIOUS
from fedwin.trees import read_yaml, to_yaml

FORMAT = 1
REPORT, UNDELIVERED = "report.html", "undelivered.json"

SERVER_FORMAT = 1
STATUS, STOP, LOG, LOCK = "status.json", "stop", "server.log", ".serving.lock"
ALIVE = ("running", "stopping")


def hold(folder: Path, if_held: str) -> AbstractContextManager[object]:
    """Keep a second process out for as long as this one lives. That one is told `if_held`."""
    try:
        return FileLock(folder / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise UserError(if_held) from error


@dataclass(frozen=True)
class Roster:
    """Who takes part in a run. It is fixed when the run starts, except that unseen sites may join."""

    clients: dict[str, list[str]]  # each training client's sites: itself, unless pooled
    unseen: list[str]
    simulated: bool
    fingerprints: dict[str, str] = field(default_factory=dict)  # of each simulated site's data
    run_id: str = field(default_factory=lambda: secrets.token_hex(8))
    notes: list[str] = field(default_factory=list)  # on the simulated sites' data, for the report
    authority: str = ""  # for secure aggregation: the CA's certificate, and those of the training sites
    certificates: dict[str, str] = field(default_factory=dict)
    method_is_default: bool = False  # of a deployed run: the user asked for no probes, and still it has them


@dataclass(frozen=True)
class OutputFolder:
    """The folder `out=` of a run or a study. One process at a time works in it."""

    path: Path

    MARK: ClassVar[str]  # the file without which the folder holds nothing to resume
    PREFIX: ClassVar[str] = ""

    @classmethod
    def named(cls, out: str | None) -> Self:
        """Return `out`, or else a new folder under `runs/` whose name sorts by time."""
        name = f"{cls.PREFIX}{datetime.now():%Y-%m-%d_%H-%M-%S}_{secrets.token_hex(2)}"
        return cls(Path("runs", name) if out is None else Path(out).expanduser())

    @property
    def started(self) -> bool:
        return (self.path / self.MARK).is_file()

    def lock(self) -> AbstractContextManager[object]:
        with os_errors(f"Cannot write to {self.path}"):
            make_folder(self.path)
            return hold(self.path, f"Another process is working in {self.path}. Let it finish, or stop it.")

    def _entries(self) -> set[str]:
        """Name what the folder holds, less the lock and the half-written mark that a failed start leaves."""
        return {entry.name for entry in self.path.glob("*")} - {".lock", f".{self.MARK}.partial"}


class RunFolder(OutputFolder):
    MARK = "run.json"

    @classmethod
    def unused(cls, out: str | None) -> Self:
        """Return the folder for a new run, which must be absent or empty."""
        folder = cls.named(out)
        folder._require_unused()
        return folder

    def start(self, config: RunConfig, roster: Roster) -> None:
        """Write what a resume needs. `run.json` comes last: a folder with it holds a run."""
        self._require_unused()
        self.store_config(config)
        self.store_roster(roster)

    def store_roster(self, roster: Roster) -> None:
        write_json(self.path / self.MARK, {"format": FORMAT, **dataclasses.asdict(roster)})

    def store_config(self, config: RunConfig) -> None:
        keys = {key: getattr(config, key) for key in field_types(RunConfig) if key not in ("out", "resume")}
        write_atomically(self.path / "config.yaml", to_yaml(RunConfig(**keys)))

    @property
    def finished(self) -> bool:
        return (self.path / "summary.json").is_file()

    @property
    def has_trained(self) -> bool:
        """Whether it has stored a round. The first checkpoint holds only the starting weights."""
        return self.finished or (self.path / PREVIOUS).exists()

    def forget_start(self) -> None:
        """Have a run that has not trained make its starting weights anew."""
        if not self.has_trained:
            (self.path / LATEST).unlink(missing_ok=True)

    @property
    def bundle(self) -> Path:
        return self.path / "model"

    def bundle_at(self, site: str) -> Path:
        """The model that a simulated site uses: the run's, or its own if the sites trained alone."""
        own = self.site(site) / "models" / self.roster().run_id
        return own if self.config().trains_alone else self.bundle

    @property
    def evaluation(self) -> Path:
        """The folder of the bundle's scores on `evaluate_on`."""
        return self.path / "evaluation"

    def record_receipt(self, entry: dict[str, Any]) -> None:
        """Add a line to `received.jsonl`, the server's side of the sites' audit logs."""
        path = self.path / "received.jsonl"
        with os_errors(f"Cannot write {path}"):
            append_line(path, json.dumps({"format": FORMAT, **entry}).encode() + b"\n")

    def undelivered(self) -> list[str]:
        """The nodes that have yet to get the finished model and write their report."""
        path = self.path / UNDELIVERED
        return read_json(path, FORMAT)["sites"] if path.exists() else []

    def store_undelivered(self, sites: list[str]) -> None:
        if sites:
            write_json(self.path / UNDELIVERED, {"format": FORMAT, "sites": sorted(set(sites))})
        else:
            (self.path / UNDELIVERED).unlink(missing_ok=True)

    def site(self, name: str) -> Path:
        """Where a simulated site keeps its private files."""
        return self.path / "sites" / safe_name(name)

    def config(self) -> RunConfig:
        if not self.started:
            raise UserError(f"{self.path} holds no run: it has no run.json. Start one with out={self.path}.")
        path = self.path / "config.yaml"
        return parse(RunConfig, upgrade_settings(read_yaml(path)), f"Invalid {path}")

    def roster(self) -> Roster:
        values = read_json(self.path / self.MARK, FORMAT)
        del values["format"]
        return Roster(**values)

    def summary(self) -> dict[str, Any]:
        return read_json(self.path / "summary.json", FORMAT)

    def _require_unused(self) -> None:
        if self.started:
            raise UserError(
                f"{self.path} already holds a run. Continue it with resume={self.path}, or change out=."
            )
        if self.path.exists() and not self.path.is_dir():
            raise UserError(f"out={self.path} is a file. Name a new folder.")
        # A start that was cut short may leave its configuration beside its lock.
        ours = {"config.yaml", ".config.yaml.partial"} if (self.path / ".lock").exists() else set()
        if self._entries() - ours:
            raise UserError(f"out={self.path} is not empty, and nothing is overwritten. Name a new folder.")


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
