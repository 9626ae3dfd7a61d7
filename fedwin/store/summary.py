"""`summary.json` and `metrics.csv`."""

import dataclasses
from typing import Any

from fedwin.configs.plan import Plan
from fedwin.files import csv_text, write_atomically, write_json
from fedwin.store.checkpoint import Measurement, ServerState
from fedwin.store.run_folder import FORMAT, RunFolder
from fedwin.tasks import Decision, Scores, build_task
from fedwin.tasks.metrics import mean

NO_REPLY = "no reply"  # a stored `reason`: such a site can still be scored later


def write_metrics(folder: RunFolder, state: ServerState) -> None:
    write_atomically(folder.path / "metrics.csv", csv_text(Measurement._fields, state.history))


def site_entry(role: str, scores: Scores | None, **more: Any) -> dict[str, Any]:
    """A site's part of the summary. `scores` is None for a site that did not answer."""
    if scores is None:
        return {"role": role, "images": 0, "score": None, "reason": NO_REPLY, "metrics": {}, **more}
    return {"role": role, **dataclasses.asdict(scores), **more}


def write_summary(
    folder: RunFolder, plan: Plan, state: ServerState, decision: Decision, sites: dict[str, dict[str, Any]]
) -> None:
    """Write the summary, which marks the run as finished."""
    means = {
        f"{role}_mean": mean([site["score"] for site in sites.values() if site["role"] == role])
        for role in ("train", "unseen")
    }
    summary = {
        "format": FORMAT,
        "method": plan.method._target_ or plan.method.name,
        "metric": build_task(plan).metric,
        "selected_round": state.best.round,
        **means,
        "validation_mean": state.best.score,
        "synthetic": any(site["synthetic"] for site in state.sites.values()),
        "classes": plan.classes,
        **dataclasses.asdict(decision),
        "sites": sites,
        "notes": state.notes,
    }
    write_json(folder.path / "summary.json", summary)
