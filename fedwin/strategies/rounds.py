"""The ServerApp, the same on every runtime: one run over a grid, from its last checkpoint to its summary.

Its run configuration holds `run`, the run's folder, and where sites must connect, `wait`, `grace` and
`start_with`.
"""

import dataclasses
import logging
from dataclasses import replace
from pathlib import Path

import torch
from flwr.app import Context
from flwr.serverapp import Grid, ServerApp

from fedwin.configs.plan import Plan
from fedwin.configs.schema import ProbeConfig, RunConfig
from fedwin.errors import UserError
from fedwin.federation.concerns import WITHOUT
from fedwin.probes.backbone import fetch_weights
from fedwin.reports.live_page import Watch
from fedwin.reports.tracking import Tracking, track_finished
from fedwin.store.bundle.files import stored_probes
from fedwin.store.checkpoint import ServerState, load_checkpoint, save_checkpoint
from fedwin.store.run_folder import RunFolder
from fedwin.store.summary import NO_REPLY, write_metrics, write_summary
from fedwin.strategies.alone import server_for
from fedwin.strategies.attendance import Attendance, Census, revoked_sites
from fedwin.strategies.delivery import deliver, recipients
from fedwin.strategies.exchange import Exchange
from fedwin.strategies.probing import KEPT_TOTAL, hand_over
from fedwin.strategies.progress import RoundLog
from fedwin.strategies.server import Release, Server, first_state
from fedwin.tasks import Decision
from fedwin.tasks.metrics import mean

logger = logging.getLogger(__name__)

app = ServerApp()


def run_rounds(grid: Grid, folder: RunFolder, attendance: Attendance) -> None:
    """Start, resume or finish the run in `folder`. The grid stays open, and can serve another run."""
    config, roster, saved = folder.config(), folder.roster(), load_checkpoint(folder.path)
    torch.set_num_threads(config.threads)
    exchange = Exchange(
        grid, roster.run_id, config.deadline, None if roster.simulated else folder.record_receipt
    )
    if folder.finished:
        if saved is None:
            raise UserError(f"{folder.path} has no checkpoint, and scoring another site needs it.")
        _serve_late_sites(Server(config, roster, saved, exchange, attendance), folder)
        track_finished(folder)
        return
    with Watch(folder, exchange.connected, saved) as watch:
        server = _start(folder, saved, exchange, attendance)
        _finish(server, folder, watch)
    deliver(server, folder)


def _start(
    folder: RunFolder, saved: ServerState | None, exchange: Exchange, attendance: Attendance
) -> Server:
    """Meet the sites, and return the server at its `saved` state or else at its first checkpoint."""
    config, roster = folder.config(), folder.roster()
    if state := saved:
        attendance.gather(exchange, roster.clients, config.min_sites, patient=True)
    else:
        census = Census(exchange, config, roster)
        reports = census.describe(attendance.gather_first(exchange, roster.clients, config.min_sites))
        state = first_state(config, census.agree(reports), config.model)
        if roster.method_is_default and any(site["synthetic"] for site in state.sites.values()):
            config = _without_probes(config)
            folder.store_config(config)
    if config.probe.enabled:
        fetch_weights(config.probe)  # so that a server without internet stops before it trains
    server = server_for(config, roster, state, exchange, attendance)
    server.summary()
    if saved is None:
        server.begin()
        save_checkpoint(folder.path, server.state, server.roles.frozen)
    return server


def _finish(server: Server, folder: RunFolder, watch: Watch) -> None:
    """Hold any rounds, release the model, and write the summary."""
    watch.begin(server.config, server.metric, server.state, server.last_round)
    with Tracking(folder) as tracking:
        if server.last_round:
            _train(server, folder, tracking, watch)
        summary = server.release(folder.bundle, folder)
        write_metrics(folder, server.state)
        folder.store_undelivered(recipients(folder, summary))
        write_summary(folder, server.plan, summary)
        (folder.path / KEPT_TOTAL).unlink(missing_ok=True)
        tracking.finish()


def _without_probes(config: RunConfig) -> RunConfig:
    """The default settings for synthetic images, for which nothing is fetched."""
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


def _train(server: Server, folder: RunFolder, tracking: Tracking, watch: Watch) -> None:
    """Hold the rounds that are left, and commit each."""
    config, log = server.config, RoundLog(server.config, server.metric, server.state.latest.round)
    tracking.catch_up(server.state.history)
    log.start(server.last_round)
    while server.state.latest.round < server.last_round:
        trained, validated = server.round()
        save_checkpoint(folder.path, server.state, server.roles.frozen)
        write_metrics(folder, server.state)
        tracking.catch_up(server.state.history)
        log.ended(server.state.latest.round, trained.get("train_loss"), validated.get("score"))
        watch.round_ended(server.state, server.last_round)

    done, best = server.state.latest.round, server.state.best
    if done < config.rounds:
        log.stopped_early(done)
    if best.score is None and done > 1 and (config.select != "last" or config.patience):
        server.note(
            "There was no validation score to choose a round by, so the last is kept. A training site needs "
            f"min_images={config.min_images} validation images, of two classes or more."
        )
    idle = sorted(set(server.clients) - best.accepted.keys())
    if config.sites_per_round and idle:
        server.note(
            f"With sites_per_round={config.sites_per_round}, {', '.join(idle)} had not trained by round "
            f"{best.round}, whose model is kept."
        )


def unscored(folder: RunFolder) -> list[str]:
    """The unseen sites of a finished run that have not answered yet, with those that never came to train."""
    sites, roster = folder.summary()["sites"], folder.roster()
    if folder.summary().get("alone"):
        return []
    never_trained = [name for name in roster.clients if name in sites and sites[name]["role"] == "unseen"]
    unseen = [*roster.unseen, *never_trained]
    return [name for name in unseen if name not in sites or sites[name]["reason"] == NO_REPLY]


def _serve_late_sites(server: Server, folder: RunFolder) -> None:
    """Score the sites that a finished run lacks, and bring them its model. The others need not be there."""
    new, sites = unscored(folder), folder.summary()["sites"]
    away = sorted(set(folder.undelivered()) - revoked_sites(server.exchange.grid) - set(new))
    if not (new or away):
        return
    present = server.attendance.gather(server.exchange, [*new, *away], 1, patient=True)
    missed = [name for name in away if name in present and sites[name]["reason"] == NO_REPLY]
    if names := [*new, *(missed if folder.bundle.exists() else [])]:
        scored = _score_late_sites(server, folder, names)
        if not scored and not set(away) & set(present):
            raise UserError(f"No score came from {', '.join(names)}. The summary is unchanged.")
    deliver(server, folder)


def _score_late_sites(server: Server, folder: RunFolder, names: list[str]) -> list[str]:
    """Add these sites' scores to a finished run's summary, and return the sites that sent one."""
    summary = folder.summary()
    if server.state.best.round != summary["selected_round"]:
        raise UserError(
            f"The checkpoint in {folder.path} is not that of its model. Restore it from a backup."
        )
    decision = Decision(**{key.name: summary[key.name] for key in dataclasses.fields(Decision)})
    probes = stored_probes(folder.bundle) if summary.get("probes") else {}
    if probes and (trained := [name for name in names if name in server.clients]):
        hand_over(server.exchange, server.state.best.round, server.plan.probe, trained, unseen=False)
    entries = server.score(Release(decision, probes), names, quorum=False, folder=folder)
    scored = [name for name in names if entries[name]["reason"] != NO_REPLY]
    if not scored:
        return []
    sites = summary["sites"] | {name: summary["sites"].get(name, {}) | entries[name] for name in entries}
    outdated = tuple(f"Scoring {WITHOUT} {name}: " for name in scored)
    notes = dict.fromkeys([*summary["notes"], *server.state.notes])
    for role in ("train", "unseen"):
        summary[f"{role}_mean"] = mean([site["score"] for site in sites.values() if site["role"] == role])
    summary |= {"sites": sites, "notes": [note for note in notes if not note.startswith(outdated)]}
    folder.store_undelivered([*folder.undelivered(), *scored])
    write_summary(folder, server.plan, summary)
    logger.info(f"Added {', '.join(scored)} to the summary.")
    return scored


@app.main()
def main(grid: Grid, context: Context) -> None:
    keys = context.run_config
    wait, grace, first = (float(keys.get(key, 0)) for key in ("wait", "grace", "start_with"))
    attendance = Attendance(wait, grace, start_with=int(first))
    run_rounds(grid, RunFolder(Path(str(keys["run"]))), attendance)
