"""Whether a finished run's model has failed, so that its score must decide nothing."""

import csv
import io
from collections.abc import Iterable
from typing import Any

from fedwin.errors import os_errors
from fedwin.files import open_regular
from fedwin.store.image_scores import scores_path
from fedwin.store.run_folder import RunFolder

NO_OVERLAP = 0.01  # a Dice below this is that of masks that hold nothing but background


def diverged(summary: dict[str, Any]) -> bool:
    """Whether the server noted that training diverged."""
    return any("has diverged" in note for note in summary["notes"])


def predicts_one_class(folder: RunFolder, summary: dict[str, Any], sites: Iterable[str]) -> bool:
    """Whether each of `sites` that has a score got one answer for all its images."""
    scored = [site for site in sites if summary["sites"][site]["score"] is not None]
    return bool(scored) and all(_one_class_at(folder, summary, site) for site in scored)


def _one_class_at(folder: RunFolder, summary: dict[str, Any], site: str) -> bool:
    entry = summary["sites"][site]
    if summary["metric"] == "dice":
        return entry["score"] < NO_OVERLAP
    if not (path := scores_path(folder, site)).is_file():  # guessing one class gives exactly this
        return entry["metrics"].get("balanced_accuracy") == 1 / len(summary["classes"])
    with (
        os_errors(f"Cannot read {path}"),
        io.TextIOWrapper(open_regular(path), "latin-1", newline="") as file,
    ):
        answers = (row.get("prediction") for row in csv.DictReader(file))
        first = next(answers, None)
        return all(answer == first for answer in answers)
