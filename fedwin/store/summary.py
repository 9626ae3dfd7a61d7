"""`summary.json` and `metrics.csv`."""

import dataclasses
from collections import Counter
from typing import Any

from fedwin.configs.plan import Plan
from fedwin.files import csv_text, write_atomically, write_json
from fedwin.store.bundle.files import record_run
from fedwin.store.bundle.metadata import ProbesRecord
from fedwin.store.checkpoint import Measurement, ServerState
from fedwin.store.run_faults import concerns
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


def _privacy(plan: Plan, sites: dict[str, dict[str, Any]]) -> dict[str, Any]:
    """`epsilon` is the most that any site has spent, and None without differential privacy."""
    spent = [site["privacy"]["epsilon"] for site in sites.values() if "privacy" in site]
    idle = {} if spent else dict.fromkeys(("delta", "clip"))
    return dataclasses.asdict(plan.privacy) | idle | {"epsilon": max(spent, default=None)}


def summary_of(
    plan: Plan,
    state: ServerState,
    decision: Decision,
    sites: dict[str, dict[str, Any]],
    probes: ProbesRecord | None = None,
) -> dict[str, Any]:
    """All that the server knows of a finished run. `sites` holds each one's `site_entry`."""
    trained = Counter(
        row.site for row in state.history if row.metric == "train_loss" and row.round <= state.best.round
    )
    if state.latest.round > 0 and trained.keys() <= sites.keys():  # as they are not in a pooled run
        sites = sites | {name: sites[name] | {"rounds_trained": trained[name]} for name in state.sites}
    means = {
        f"{role}_mean": mean([site["score"] for site in sites.values() if site["role"] == role])
        for role in ("train", "unseen")
    }
    validation = state.best.score
    if probes:  # which came after the round was chosen
        validation = mean([(site.get("unseen_view") or {}).get("score") for site in sites.values()])
    task = build_task(plan)
    summary = {
        "format": FORMAT,
        "concerns": [],
        "method": plan.method._target_ or plan.method.name,
        "metric": task.metric,
        "selected_round": state.best.round,
        "last_round": state.latest.round,
        **means,
        "validation_mean": validation,
        "synthetic": any(site["synthetic"] for site in state.sites.values()),
        "classes": plan.classes,
        "positive_class": task.positive_class,
        **dataclasses.asdict(decision),
        "privacy": _privacy(plan, sites),
        "sites": sites,
        "probes": probes and probes.model_dump(),
        "notes": state.notes,
    }
    return summary | {"concerns": concerns(summary)}


def write_summary(folder: RunFolder, plan: Plan, summary: dict[str, Any]) -> None:
    """Add what the run's folder knows, and write the card and then the summary, which ends the run."""
    summary = {**summary, "data_notes": summary.get("data_notes", folder.roster().notes)}
    summary = {"format": FORMAT, "concerns": []} | summary | {"concerns": concerns(summary, folder)}
    record_run(folder.bundle, plan, summary, folder.config().group_by)
    write_json(folder.path / "summary.json", summary)
