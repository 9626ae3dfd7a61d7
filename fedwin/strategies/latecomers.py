"""Scoring the unseen sites that join once a run has finished."""

import dataclasses
import logging

from flwr.serverapp import Grid

from fedwin.errors import UserError
from fedwin.store.bundle.files import stored_probes
from fedwin.store.run_folder import RunFolder
from fedwin.store.summary import NO_REPLY, write_summary
from fedwin.strategies.attendance import Attendance
from fedwin.strategies.fedwin import FedWinStrategy, absence
from fedwin.strategies.release import score_at, unseen_entry
from fedwin.tasks import Decision
from fedwin.tasks.metrics import mean

logger = logging.getLogger(__name__)


def unscored(folder: RunFolder) -> list[str]:
    """The unseen sites of a finished run that have not answered yet."""
    sites, roster = folder.summary()["sites"], folder.roster()
    never_trained = [name for name in roster.clients if name in sites and sites[name]["role"] == "unseen"]
    return [
        name
        for name in (*roster.unseen, *never_trained)
        if name not in sites or sites[name]["reason"] == NO_REPLY
    ]


def score_latecomers(grid: Grid, folder: RunFolder, strategy: FedWinStrategy, attendance: Attendance) -> None:
    """Send the finished model to those sites and add their scores. The training sites need not be there."""
    if not (names := unscored(folder)):
        return
    summary, best = folder.summary(), strategy.state.best
    if best.round != summary["selected_round"]:
        raise UserError(
            f"The checkpoint in {folder.path} is not that of its model. Restore it from a backup."
        )
    decision = Decision(**{key.name: summary[key.name] for key in dataclasses.fields(Decision)})
    attendance.gather(grid, names, 1, patient=True)
    probes = stored_probes(folder.bundle) if summary.get("probes") else {}
    scored = score_at(grid, strategy, names, decision, probes)
    if not scored:
        raise UserError(f"No score came from {', '.join(names)}. The summary is unchanged.")
    sites = summary["sites"] | {name: unseen_entry(strategy, name, scored.get(name)) for name in names}
    outdated = tuple(absence("Scoring", name) for name in scored)
    notes = dict.fromkeys([*summary["notes"], *strategy.state.notes])
    summary |= {
        "unseen_mean": mean([site["score"] for site in sites.values() if site["role"] == "unseen"]),
        "sites": sites,
        "notes": [note for note in notes if not note.startswith(outdated)],
    }
    write_summary(folder, strategy.plan, summary)
    logger.info(f"Added {', '.join(scored)} to the summary.")
