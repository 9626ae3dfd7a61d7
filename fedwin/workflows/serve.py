"""Deployed runs, new or resumed: the ServerApp against real nodes."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

from flwr.app import Context, RecordDict

from fedwin.configs.command_schema import ServeConfig
from fedwin.configs.data_schema import OWN_STEPS, SHARED_KEYS, DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.schema import OR_PLAIN
from fedwin.errors import UserError
from fedwin.methods import build_method
from fedwin.reports.run_page import write_run_report
from fedwin.runtime.grpc.kits import ServerKit
from fedwin.runtime.grpc.superlink import SuperLinkGrid, open_superlink
from fedwin.runtime.stock import write_flower_app
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.strategies.app import app as server_app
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
from fedwin.workflows.supervision import Journal, Supervisor, open_journal

logger = logging.getLogger(__name__)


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
        logger.info(f"Hash of the settings, for approved_config: {Plan.of(config).digest()}")
        server_app(grid, Context(grid.run.run_id, 0, {}, RecordDict(), _run_config(folder, config)))
        write_run_report(folder)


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
    _require_registered([*config.data.chosen_sites, *config.held_out], registered)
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
    _require_registered(sorted(set(config.held_out) - set(folder.config().held_out)), registered)
    return _with_newcomers(config, roster, registered)


def _with_newcomers(config: ServeConfig, roster: Roster, registered: list[str]) -> Roster:
    """Sites that are added to the kit join as unseen ones, unless `data.sites` chose who takes part.

    A revoked one leaves, so that nobody waits for it.
    """
    unseen = {*roster.unseen, *config.held_out, *([] if config.data.chosen_sites else registered)}
    return dataclasses.replace(roster, unseen=sorted(unseen.intersection(registered) - roster.clients.keys()))


def _require_registered(names: list[str], registered: list[str]) -> None:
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
