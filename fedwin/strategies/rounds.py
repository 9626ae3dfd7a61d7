"""A run from the server's side: agree on classes, calibrate, train round by round, and score."""

import logging
from dataclasses import replace

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from fedwin.configs.plan import Plan
from fedwin.configs.schema import ProbeConfig, RunConfig
from fedwin.data import merge_classes
from fedwin.errors import UserError, raise_problems
from fedwin.federation import protocol
from fedwin.federation.protocol import DataReport, Packet
from fedwin.federation.tensors import Tensors
from fedwin.methods import build_method, build_model, shared_weights
from fedwin.probes.weights import fetch_weights
from fedwin.reports.tracking import Tracking, track_finished
from fedwin.store.checkpoint import ServerState, Snapshot, load_checkpoint, save_checkpoint
from fedwin.store.run_folder import Roster, RunFolder
from fedwin.store.summary import write_metrics, write_summary
from fedwin.strategies.absentees import absentees, joined, only, take_in, unseen_at_the_end
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.exchange import Exchange, send
from fedwin.strategies.fedwin import FedWinStrategy, SitesLost
from fedwin.strategies.latecomers import score_latecomers
from fedwin.strategies.narration import RoundLog
from fedwin.strategies.release import release_model
from fedwin.strategies.replies import description_problem

logger = logging.getLogger(__name__)

REPEATS = 2  # of a round that broken connections spoil


def run_rounds(grid: Grid, folder: RunFolder, attendance: Attendance) -> None:
    """Take the run in `folder` from its last checkpoint to its summary."""
    config, roster = folder.config(), folder.roster()
    torch.set_num_threads(config.threads)
    saved = load_checkpoint(folder.path)
    exchange = Exchange(None if roster.simulated else folder.record_receipt)
    if folder.finished:
        if saved is None:
            raise UserError(f"{folder.path} has no checkpoint, and scoring another site needs it.")
        score_latecomers(
            grid, folder, FedWinStrategy(config, joined(roster, saved), saved, exchange), attendance
        )
        track_finished(folder)
        return
    if state := saved:
        attendance.gather(grid, roster.clients, config.min_sites, patient=True)
    else:
        present = only(roster, attendance.gather_first(grid, roster.clients, config.min_sites))
        state = first_state(config, describe_sites(grid, config, present, exchange))
        if roster.method_is_default and any(site["synthetic"] for site in state.sites.values()):
            folder.store_config(config := _without_probes(config))
    if config.probe.enabled:
        fetch_weights(config.probe)  # so that a server without internet stops before it trains
    strategy = FedWinStrategy(config, joined(roster, state), state, exchange)
    strategy.summary()
    if saved is None:
        if absent := absentees(roster, strategy):
            strategy.note(f"The run starts without {', '.join(absent)}.")
        strategy.calibrate(grid, config.deadline)
        _commit(folder, strategy)

    with Tracking(folder) as tracking:
        if config.has_network:
            _train_to_the_end(grid, folder, strategy, attendance, tracking)
        summary = release_model(  # unseen sites may have joined the roster since the start
            grid,
            strategy,
            attendance,
            folder.bundle,
            lambda: unseen_at_the_end(grid, folder.roster(), strategy),
        )
        write_metrics(folder, strategy.state)
        write_summary(folder, strategy.plan, summary)
        tracking.finish()


def _without_probes(config: RunConfig) -> RunConfig:
    """The default of synthetic images, for which nothing is fetched."""
    if config.privacy.epsilon is not None:
        raise UserError(
            "The nodes' images are synthetic, so name the method of this private run: method=win."
        )
    logger.info("The nodes' images are synthetic, so the run is one of method=fedwin, without probes.")
    return replace(config, method=replace(config.method, name="fedwin"), probe=ProbeConfig())


def _commit(folder: RunFolder, strategy: FedWinStrategy) -> None:
    save_checkpoint(folder.path, strategy.state, strategy.method.roles(strategy.model).frozen)


def _train_to_the_end(
    grid: Grid, folder: RunFolder, strategy: FedWinStrategy, attendance: Attendance, tracking: Tracking
) -> None:
    config, number, roster = strategy.config, strategy.state.latest.round, folder.roster()
    arrays, log = strategy.packed(strategy.state.latest), RoundLog(config, strategy.metric, number)
    tracking.catch_up(strategy.state.history)
    log.start(strategy.selection.last_round(number))
    while number < strategy.selection.last_round(number):
        number += 1
        take_in(grid, strategy, roster, describe_sites)
        arrays, trained = _train(grid, strategy, number, arrays, attendance)
        requests = strategy.configure_evaluate(number, arrays, ConfigRecord(), grid)
        validated = strategy.aggregate_evaluate(number, send(grid, requests, config.deadline))
        _commit(folder, strategy)
        write_metrics(folder, strategy.state)
        tracking.catch_up(strategy.state.history)
        log.ended(number, trained.get("train_loss"), validated.get("score"))
    if number < config.rounds:
        log.stopped_early(number)
    if strategy.state.best.score is None and number > 1 and (config.select != "last" or config.patience):
        strategy.note(
            "There was no validation score to choose a round by, so the last is kept. A training site needs "
            f"min_images={config.min_images} validation images, of two classes or more."
        )
    if config.sites_per_round and (
        idle := sorted(strategy.roster.clients.keys() - strategy.state.best.accepted)
    ):
        strategy.note(
            f"With sites_per_round={config.sites_per_round}, {', '.join(idle)} had not trained by round "
            f"{strategy.state.best.round}, whose model is kept."
        )


def _train(
    grid: Grid, strategy: FedWinStrategy, number: int, arrays: ArrayRecord, attendance: Attendance
) -> tuple[ArrayRecord, MetricRecord]:
    """A round that lost its quorum to broken connections is held again, once enough sites are back."""
    config = strategy.config

    def attempt() -> tuple[ArrayRecord, MetricRecord]:
        attendance.gather(grid, strategy.roster.clients, config.min_sites)
        requests = strategy.configure_train(number, arrays, ConfigRecord(), grid)
        return strategy.aggregate_train(number, send(grid, requests, config.deadline))

    for _ in range(0 if strategy.roster.simulated else REPEATS):
        try:
            return attempt()
        except SitesLost as error:
            logger.warning(f"{error}\nIt will be held again.")
    return attempt()


def describe_sites(
    grid: Grid,
    config: RunConfig,
    roster: Roster,
    exchange: Exchange,
    *,
    known: bool = True,
    heading: str = "The run cannot start",
) -> dict[str, DataReport]:
    """Ask the training sites, and only those, what they hold. Unless they are `known`, also their names."""
    plan = Plan.of(config).to_json()
    exchange.open(grid)
    requests = [
        message
        for client in roster.clients
        for message in exchange.ask(
            client, protocol.DESCRIBE, None, {}, run=roster.run_id, round=0, plan=plan
        )
    ]

    def check(client: str, packet: Packet[DataReport]) -> str | None:
        return description_problem(packet.header, roster.clients[client] if known else None)

    found = exchange.sort(send(grid, requests, config.deadline), DataReport, check)
    raise_problems(heading, (f"{client}: {reason}" for client, reason in found.rejected.items()))
    return {client: packet.header for client, packet in found.accepted.items()}


def first_state(
    config: RunConfig, reports: dict[str, DataReport], weights: Tensors | None = None
) -> ServerState:
    """Agree on the classes, and make the first weights: from `weights`, if the user has the network's."""
    sites = {name: facts for report in reports.values() for name, facts in report.sites.items()}
    if 0 < len(synthetic := sorted(name for name in sites if sites[name].synthetic)) < len(sites):
        raise UserError(
            f"The run cannot start: {', '.join(synthetic)} would train on synthetic images, and the others "
            "on real ones. Give every node its data.path."
        )
    classes = merge_classes([sites[name].classes for name in sorted(sites)])
    method = build_method(config.method)
    model = build_model(Plan.of(config, classes), method, start=weights or config.model)
    start = Snapshot(round=0, weights=shared_weights(model, method))
    return ServerState(classes, {name: facts.model_dump() for name, facts in sites.items()}, start, start)
