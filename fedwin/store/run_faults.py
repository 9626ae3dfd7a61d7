"""What went wrong in a finished run, for the top of its card and summary, and for a study's ranking."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from fedwin.data.checks import ACROSS_SITES, OF_HELD_OUT, SHARED_PATIENTS
from fedwin.data.listing import some
from fedwin.errors import os_errors
from fedwin.files import open_regular
from fedwin.store.image_scores import scores_path
from fedwin.store.run_folder import RunFolder
from fedwin.words import counted

NO_OVERLAP = 0.01  # a Dice below this is that of masks that hold nothing but background
DIVERGENCE = ("has diverged", "holds NaN or infinity", "its update is not finite")  # in the server's notes


def concerns(summary: dict[str, Any], folder: RunFolder | None = None) -> list[str]:
    """What would change a reader's trust in the model, in sentences. `folder` is the run's, if any."""
    sites, found = summary["sites"], []
    if diverged(summary):
        found.append("Training diverged, so the model may be of no use.")
    if blind := [name for name in sites if predicts_one_class(folder, summary, [name])]:
        found.append(f"The model gives one answer for every image at {some(blind, 10)}.")
    if idle := [name for name, site in sites.items() if site.get("rounds_trained") == 0]:
        found.append(
            f"The network learnt nothing from {some(idle, 10)}, which trained in none of its rounds."
        )
    for name, missed in absences(summary).items():
        found.append(f"{name} failed or was absent in: {some(missed, 5)}.")
    if skipped := sum(" leaves the model as it is: " in note for note in summary["notes"]):
        found.append(f"{counted(skipped, 'round')} left the model as it was.")
    found += [
        note for note in summary["notes"] if note.startswith(("The model has no probes", "The probes "))
    ]
    for note in summary.get("data_notes", []):
        if note.startswith(ACROSS_SITES):
            found.append(f"{note} Its score is no independent test." if OF_HELD_OUT in note else note)
    return found + [note for note in summary.get("data_notes", []) if note.startswith(SHARED_PATIENTS)]


def diverged(summary: dict[str, Any]) -> bool:
    """Whether the server noted that a loss exploded, or that an update was not finite."""
    return any(sign in note for note in summary["notes"] for sign in DIVERGENCE)


def absences(summary: dict[str, Any]) -> dict[str, list[str]]:
    """For each site that the run went on without, the rounds and the other steps in which it did."""
    missed: dict[str, dict[str, None]] = {}
    for note in summary["notes"]:
        when, _, rest = note.partition(" goes on without ")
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
        return _is_guessing(entry["metrics"], len(summary["classes"]))
    with (
        os_errors(f"Cannot read {path}"),
        io.TextIOWrapper(open_regular(path), "latin-1", newline="") as file,
    ):
        answers = (row.get("prediction") for row in csv.DictReader(file))
        first = next(answers, None)
        return all(answer == first for answer in answers)


def _is_guessing(metrics: dict[str, float | None], classes: int) -> bool:
    """Whether a site's aggregates are exactly those of one answer for all images."""
    by_finding = [value for name, value in metrics.items() if name.startswith("balanced_accuracy/")]
    if stated := [value for value in by_finding if value is not None]:
        return all(value == 0.5 for value in stated)
    recalls = [
        metrics[name] for name in metrics if name.startswith(("recall/", "sensitivity", "specificity"))
    ]
    return metrics.get("balanced_accuracy") == 1 / classes and all(each in (0, 1, None) for each in recalls)
