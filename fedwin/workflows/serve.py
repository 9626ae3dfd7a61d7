"""Deployed runs, new or resumed: the ServerApp against real nodes, and the supervisor beside it."""

import contextlib
import dataclasses
import logging
import os
import threading
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from flwr.app import Context, RecordDict

from fedwin.clients.audit import timestamp
from fedwin.configs.command_schema import ServeConfig
from fedwin.configs.data_schema import OWN_STEPS, SHARED_KEYS, DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import OR_PLAIN, DataKeys
from fedwin.errors import UserError
from fedwin.federation.protocol import SiteOverview, Study
from fedwin.files import append_line, read_file
from fedwin.methods import build_method
from fedwin.reports.run_page import write_run_report
from fedwin.runtime.grpc.kits import CERTIFICATE, Registry, Reminder, ServerKit, site_endings
from fedwin.runtime.grpc.superlink import SuperLinkGrid, open_superlink
from fedwin.runtime.grpc.vouching import with_certificates
from fedwin.runtime.stock import write_flower_app
from fedwin.store.run_folder import LOG, Roster, RunFolder, ServerFiles
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.exchange import Exchange, Rejection
from fedwin.strategies.overview import ask_overviews
from fedwin.strategies.rounds import app as server_app
from fedwin.strategies.secure import collector_of
from fedwin.words import counted
from fedwin.workflows.run import (
    check_model,
    check_probes,
    check_rounds,
    open_folder,
    with_absolute_paths,
    with_vouchers,
    working_in,
)

logger = logging.getLogger(__name__)

LOOK = 0.25  # seconds between looks at the kit, the sites and a request to stop
SHOWN_WARNINGS = 5
OVERVIEW_DEADLINE = 3600.0  # seconds, in which a site may have to decode its images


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


class Link(NamedTuple):
    """The server's open connection to its nodes. It can carry one run after another."""

    kit: ServerKit
    address: str
    grid: SuperLinkGrid


class PreparedRun(NamedTuple):
    """A run that has passed every check. Nothing of it is stored yet."""

    folder: RunFolder
    config: ServeConfig
    roster: Roster


def run_deployment(config: ServeConfig) -> RunFolder:
    """Train and score. Whatever can be checked is checked before the folder is made."""
    with open_journal() as journal:
        kit = ServerKit.open(str(config.kit))
        run = prepare_run(config, kit.registry().names)
        with open_link(kit, config.listen) as link:
            logger.info(f"Hash of the settings, for approved_config: {Plan.of(run.config).digest()}")
            conduct_run(run, link, journal)
    return run.folder


@contextmanager
def open_link(kit: ServerKit, listen: str | None) -> Iterator[Link]:
    """Listen for the kit's nodes, on its own address unless `listen` is another."""
    address = listen or kit.listen
    with open_superlink(kit, address) as grid:
        yield Link(kit, address, grid)


def conduct_run(run: PreparedRun, link: Link, journal: Journal) -> None:
    """Take one run to its report. The `journal` becomes that run's `server.log`."""
    folder, config, grid = run.folder, run.config, link.grid
    with (
        working_in(*run),
        Supervisor(link.kit, grid, folder, journal, partial(_with_newcomers, config)).watching(),
    ):
        logger.info(f"Run folder: {folder.path}\nListening on {link.address}")
        server_app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), _run_config(folder, config)))
        write_run_report(folder, group_by=config.group_by, prevalence=config.prevalence)


def overviews_over(
    link: Link,
    keys: DataKeys,
    sites: list[str],
    attendance: Attendance,
    studies: dict[str, Study] | None = None,
) -> tuple[dict[str, SiteOverview], dict[str, Rejection]]:
    """Wait for these sites, and return each one's overview, or why it gave none. A study needs them all."""
    roster = with_certificates(Roster({name: [name] for name in sites}, [], simulated=False), link.kit.folder)
    exchange = Exchange(link.grid, roster.run_id, OVERVIEW_DEADLINE)
    attendance.gather(exchange, sites, len(sites) if studies else 0, patient=True)
    return ask_overviews(exchange, keys, roster, studies)


def prepare_flower_app(config: ServeConfig) -> Path:
    """Make the run's folder, and in it an app that `flwr run` starts on a stock federation."""
    names = (
        ServerKit.open(config.kit).registry().names
        if config.kit
        else [*config.data.chosen_sites, *config.held_out]
    )
    run = prepare_run(config, sorted(set(names)))
    with working_in(*run):
        return write_flower_app(run.folder.path / "flower", _run_config(run.folder, run.config))


def prepare_run(config: ServeConfig, registered: list[str]) -> PreparedRun:
    """Check a new or resumed run among the `registered` sites, and settle its roster and its quorum."""
    folder, method_is_default, config = (
        open_folder(config),
        config.method_is_default,
        with_absolute_paths(config),
    )
    if config.resume:
        roster = _resumed_roster(folder, config, registered)
    else:
        roster = dataclasses.replace(_new_roster(config, registered), method_is_default=method_is_default)
        _check(config, roster)
    if not folder.finished:
        roster = with_vouchers(config, roster, config.kit)
    config = dataclasses.replace(config, min_sites=_quorum(config, len(roster.clients)))
    if config.start_with:
        _check_start(config, config.start_with, len(roster.clients))
    return PreparedRun(folder, config, roster)


def _quorum(config: ServeConfig, training: int) -> int:
    """The usable replies that a round needs."""
    wanted = config.min_sites or (config.sites_per_round or training) // 2 + 1
    if wanted > training:
        raise UserError(f"min_sites={wanted} is more than the {training} that train.")
    threshold = collector_of(config).fewest_sites(config, training)
    needed = f"too few for a secure sum, which needs min_sites={threshold} of these {training}"
    if (config.start_with or threshold) < threshold:
        raise UserError(f"start_with={config.start_with} is {needed}. Raise it, or {OR_PLAIN}.")
    if config.min_sites and wanted < threshold:
        logger.warning(f"min_sites={wanted} is {needed}, so that holds.")
    return max(wanted, threshold)


def _check_start(config: ServeConfig, first: int, training: int) -> None:
    if first > training:
        raise UserError(f"start_with={first} is more than the {training} that train.")
    if first < (config.min_sites or 0):
        raise UserError(
            f"start_with={first} is too few for a round, which needs min_sites={config.min_sites}. Raise "
            "the one, or lower the other."
        )
    check_rounds(config, first)


def _new_roster(config: ServeConfig, registered: list[str]) -> Roster:
    require_registered([*config.data.chosen_sites, *config.held_out], registered)
    training = sorted(set(config.data.chosen_sites or registered) - set(config.held_out))
    if not training:
        raise UserError(f"No site is left to train on, of {', '.join(registered)}. Name fewer in held_out.")
    if config.num_clients not in (None, len(training)):
        raise UserError(f"num_clients={config.num_clients}, but these sites train: {', '.join(training)}.")
    return Roster({name: [name] for name in training}, sorted(set(config.held_out)), simulated=False)


def _resumed_roster(folder: RunFolder, config: ServeConfig, registered: list[str]) -> Roster:
    roster = folder.roster()
    if roster.simulated:
        raise UserError(f"{folder.path} is a simulated run. Resume it with fedwin.simulate.")
    if trained := sorted(roster.clients.keys() & set(config.held_out)):
        raise UserError(f"held_out names {', '.join(trained)}, and a site that has trained is not unseen.")
    require_registered(sorted(set(config.held_out) - set(folder.config().held_out)), registered)
    return _with_newcomers(config, roster, registered)


def _with_newcomers(config: ServeConfig, roster: Roster, registered: list[str]) -> Roster:
    """Sites that are added to the kit join as unseen ones, unless `data.sites` chose who takes part.

    A revoked one leaves, so that nobody waits for it.
    """
    unseen = {*roster.unseen, *config.held_out, *([] if config.data.chosen_sites else registered)}
    return dataclasses.replace(roster, unseen=sorted(unseen.intersection(registered) - roster.clients.keys()))


def require_registered(names: list[str], registered: list[str]) -> None:
    if unknown := sorted(set(names) - set(registered)):
        raise UserError(
            f"{', '.join(unknown)}: no such site. The kit's sites are {', '.join(registered)}; "
            "fedwin.provision add=[NAME] adds one."
        )


def _check(config: ServeConfig, roster: Roster) -> None:
    method, count = build_method(config.method), len(roster.clients)
    check_rounds(config, count)
    if "bank" in method.reads and count < config.min_contributors:
        logger.warning(
            f"{counted(count, 'site is', 'sites are')} under "
            f"min_contributors={config.min_contributors}: no bank is made."
        )
    own, default = vars(config.data), vars(DataConfig())
    allowed = (*SHARED_KEYS, *OWN_STEPS, "only", *([] if config.data.site_keys else ["sites"]))
    if keys := [key for key in own if key not in allowed and own[key] != default[key]]:
        logger.warning(f"No node is sent data.{', data.'.join(keys)}: each site sets its own.")
    # The classes come from the sites. Any two show whether the model can be built.
    check_model(config, [config.data.positive_class or "one", "another class"])
    if not roster.method_is_default:  # which fetches nothing until the sites have proved to be real
        check_probes(config)


def _run_config(folder: RunFolder, config: ServeConfig) -> dict[str, bool | int | float | str]:
    waiting = {"wait": config.wait, "grace": config.grace, "start_with": config.start_with or 0}
    return {"run": str(folder.path.absolute()), **waiting}
