"""A run from the server's side: agree on classes, calibrate, train round by round, and score."""

import logging
from dataclasses import replace

import torch
from flwr.app import ArrayRecord, ConfigRecord, MetricRecord
from flwr.serverapp import Grid

from fedwin.configs.plan import Plan
from fedwin.configs.schema import ProbeConfig, RunConfig
from fedwin.errors import UserError
from fedwin.federation.classes import run_classes
from fedwin.federation.protocol import SiteFacts
from fedwin.federation.tensors import Tensors
from fedwin.methods import build_method, build_model, shared_weights
from fedwin.probes.backbone import fetch_weights
from fedwin.reports.tracking import Tracking, track_finished
from fedwin.store.checkpoint import ServerState, Snapshot, load_checkpoint, save_checkpoint
from fedwin.store.run_folder import RunFolder
from fedwin.store.summary import write_metrics, write_summary
from fedwin.strategies.absentees import absentees, joined, only, take_in, unseen_at_the_end
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.describing import agreed_sites, describe_sites
from fedwin.strategies.exchange import Exchange, send
from fedwin.strategies.fedwin import FedWinStrategy, SitesLost
from fedwin.strategies.latecomers import score_latecomers
from fedwin.strategies.narration import RoundLog
from fedwin.strategies.probing import KEPT_TOTAL
from fedwin.strategies.release import release_model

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
        reports = describe_sites(grid, config, present, exchange)
        sites = agreed_sites(grid, config, present, exchange, reports, everyone=present == roster)
        state = first_state(config, sites)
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
            folder.path / KEPT_TOTAL,
        )
        write_metrics(folder, strategy.state)
        write_summary(folder, strategy.plan, summary)
        (folder.path / KEPT_TOTAL).unlink(missing_ok=True)
        tracking.finish()


def _without_probes(config: RunConfig) -> RunConfig:
    """The default of synthetic images, for which nothing is fetched."""
    if config.privacy.epsilon is not None:
        raise UserError(
            "The nodes' images are synthetic, so name the method of this private run: method=win."
        )
    config = replace(config, method=replace(config.method, name="fedwin"), probe=ProbeConfig())
    logger.info(
        "The nodes' images are synthetic, so the run is one of method=fedwin, without probes.\n"
        f"Hash of those settings: {Plan.of(config).digest()}"
    )
    return config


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
        take_in(grid, strategy, roster)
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


def first_state(
    config: RunConfig, sites: dict[str, SiteFacts], weights: Tensors | None = None
) -> ServerState:
    """The classes, and the first weights: from `weights`, if the user has the network's."""
    classes = run_classes(config.data, {name: facts.classes for name, facts in sites.items()})
    method = build_method(config.method)
    model = build_model(Plan.of(config, classes), method, start=weights or config.model)
    start = Snapshot(round=0, weights=shared_weights(model, method))
    return ServerState(classes, {name: facts.model_dump() for name, facts in sites.items()}, start, start)
