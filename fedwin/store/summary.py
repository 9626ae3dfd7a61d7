"""`summary.json` and `metrics.csv`, with the concerns that head a run's summary and card."""

import csv
import dataclasses
import io
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any

from fedwin.configs.plan import Plan
from fedwin.configs.schema import columns_of
from fedwin.data.checks import ACROSS_SITES, OF_HELD_OUT, SHARED_PATIENTS
from fedwin.data.listing import some
from fedwin.errors import os_errors
from fedwin.federation.concerns import (
    BAD_UPDATE,
    DIVERGED,
    NO_PROBES,
    NOT_FINITE,
    SENTENCES,
    SKIPPED,
    THE_PROBES,
    WITHOUT,
    Concern,
)
from fedwin.files import csv_text, open_regular, write_atomically, write_json
from fedwin.store.bundle.files import record_run
from fedwin.store.bundle.metadata import ProbesRecord
from fedwin.store.checkpoint import Measurement, ServerState
from fedwin.store.image_scores import read_evidence, scores_path
from fedwin.store.run_folder import FORMAT, RunFolder
from fedwin.tasks import Decision, Scores, build_task
from fedwin.tasks.metrics import mean
from fedwin.words import counted

NO_OVERLAP = 0.01  # a Dice below this is that of masks that hold nothing but background

NO_REPLY = "no reply"  # a stored `reason`: such a site can still be scored later


def concerns(summary: dict[str, Any], folder: RunFolder | None = None) -> list[str]:
    """What would change a reader's trust in the model, in sentences. `folder` is the run's, if any."""
    return [sentence for _, sentence in _concerns(summary, folder)]


def concerns_by_site(summary: dict[str, Any], folder: RunFolder) -> dict[str, list[Concern]]:
    """Name the concerns about the model that each site keeps. If it trained alone, that is its own."""

    def named(part: dict[str, Any]) -> list[Concern]:
        return [*dict.fromkeys(concern for concern, _ in _concerns(summary | part, folder) if concern)]

    if not summary.get("alone"):
        return dict.fromkeys(summary["sites"], named({}))
    return {name: named({"sites": {name: own}, "data_notes": []}) for name, own in summary["sites"].items()}


def _concerns(summary: dict[str, Any], folder: RunFolder | None) -> Iterator[tuple[Concern | None, str]]:
    """Yield each sentence after its name for the hospitals. One about attendance has none."""
    sites, data_notes = summary["sites"], summary.get("data_notes", [])
    if diverged(summary):
        yield "diverged", SENTENCES["diverged"]
    if blind := [name for name in sites if predicts_one_class(folder, summary, [name])]:
        yield "one_answer", f"The model gives one answer for every image at {some(blind, 10)}."
    if idle := [name for name, site in sites.items() if site.get("rounds_trained") == 0]:
        names = some(idle, 10)
        yield "idle_site", f"The network learnt nothing from {names}, which trained in none of its rounds."
    for name, missed in absences(summary).items():
        yield None, f"{name} failed or was absent in: {some(missed, 5)}."
    if skipped := sum(SKIPPED in note for note in summary["notes"]):
        yield "skipped_round", f"{counted(skipped, 'round')} left the model as it was."
    for note in summary["notes"]:
        if note.startswith(NO_PROBES):
            yield "no_probes", note
        elif note.startswith(THE_PROBES):
            yield "partial_probes", note
    for note in data_notes:
        if note.startswith(ACROSS_SITES):
            yield "shared_data", f"{note} Its score is no independent test." if OF_HELD_OUT in note else note
    yield from (("shared_data", note) for note in data_notes if note.startswith(SHARED_PATIENTS))


def diverged(summary: dict[str, Any]) -> bool:
    """Whether the server noted that a loss exploded, or that an update was not finite."""
    return any(sign in note for note in summary["notes"] for sign in (DIVERGED, NOT_FINITE, BAD_UPDATE))


def absences(summary: dict[str, Any]) -> dict[str, list[str]]:
    """For each site that the run went on without, the rounds and the other steps in which it did."""
    missed: dict[str, dict[str, None]] = {}
    for note in summary["notes"]:
        when, _, rest = note.partition(f" {WITHOUT} ")
        for name in (name for name in summary["sites"] if rest.startswith(f"{name}: ")):
            missed.setdefault(name, {})[when.lower()] = None
    return {name: list(steps) for name, steps in missed.items()}


def saw_held_out_images(summary: dict[str, Any]) -> bool:
    """Whether a training site has copies of a held-out site's images."""
    return any(OF_HELD_OUT in note for note in summary.get("data_notes", []))


def predicts_one_class(folder: RunFolder | None, summary: dict[str, Any], sites: Iterable[str]) -> bool:
    """Whether each of `sites` that has a score got one answer for all its images."""
    scored = [site for site in sites if summary["sites"][site]["score"] is not None]
    return bool(scored) and all(_one_class_at(folder, summary, site) for site in scored)


def _one_class_at(folder: RunFolder | None, summary: dict[str, Any], site: str) -> bool:
    entry = summary["sites"][site]
    if summary["metric"] == "dice":
        return entry["score"] < NO_OVERLAP
    if folder is None or not (path := scores_path(folder, site)).is_file():
        sent = read_evidence(folder, site) if folder else None
        matrix = sent.counts.matrix if sent and not sent.counts.multilabel else []
        return _is_guessing(entry, len(summary["classes"]), matrix)
    with (
        os_errors(f"Cannot read {path}"),
        io.TextIOWrapper(open_regular(path), "latin-1", newline="") as file,
    ):
        answers = (row.get("prediction") for row in csv.DictReader(file))
        first = next(answers, None)
        return all(answer == first for answer in answers)


def _is_guessing(entry: dict[str, Any], classes: int, matrix: list[list[int | None]]) -> bool:
    """Whether a site's aggregates are exactly those of one answer for all images.

    A site may lack classes. Without a row of its confusion `matrix`, it is taken to have them all.
    """
    metrics = entry["metrics"]
    by_finding = [value for name, value in metrics.items() if name.startswith("balanced_accuracy/")]
    if stated := [value for value in by_finding if value is not None]:
        return all(value == 0.5 for value in stated)
    recalls = [
        metrics[name] for name in metrics if name.startswith(("recall/", "sensitivity", "specificity"))
    ]
    if (balanced := metrics.get("balanced_accuracy")) is None or not {*recalls} <= {0, 1, None}:
        return False
    answers = [*{said for row in matrix if any(row) for said, count in enumerate(row) if count != 0}]
    if len(answers) != 1:
        return not answers and balanced == 1 / classes
    # Rows may be withheld, so the metrics must show that no image of another class was right.
    right = round((metrics.get("accuracy") or 0) * entry["images"])
    by_chance = [0, *(1 / present for present in range(2, classes + 1))]
    return balanced in by_chance and matrix[answers[0]][answers[0]] in (right, None)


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
    if not plan.trains_alone:
        record_run(folder.bundle, plan, summary, ", ".join(columns_of(folder.config().group_by)) or None)
    write_json(folder.path / "summary.json", summary)
