"""Choosing what `fedwin.evaluate` measures, and the folder of a measure that has no per-image scores."""

import logging
import os
from typing import Any

from fedwin.configs.command_schema import EvaluateConfig
from fedwin.data.layouts.public import GALLERY, QUERY, corrupted_folder, people_folder
from fedwin.data.walk import absolute
from fedwin.errors import UserError
from fedwin.files import write_json
from fedwin.reports.page import Page
from fedwin.reports.table import Table
from fedwin.workflows.corruption import measure_corruption
from fedwin.workflows.evaluate import FORMAT, evaluate_site
from fedwin.workflows.receiving import new_folder, open_bundle
from fedwin.workflows.retrieval import measure_retrieval

logger = logging.getLogger(__name__)

_MEASURES = {"corruption": measure_corruption, "retrieval": measure_retrieval}
HEADLINES = {
    "mce": "mean corruption error",
    "partial_error": "mean error over some corruptions",
    "mAP": "mean average precision",
}


def measure_of(path: str, asked: str = "auto") -> str:
    """`auto` tells CIFAR-C and Market-1501 by their files."""
    root = absolute(path)
    if not os.path.exists(root):  # noqa: PTH110  (Path.exists raises where it may not look)
        raise UserError(f"{path} does not exist, or may not be read.")
    if asked != "auto" or not root.is_dir():
        return "scores" if asked == "auto" else asked
    if (corrupted_folder(root) / "labels.npy").is_file():
        return "corruption"
    return (
        "retrieval" if all((people_folder(root) / part).is_dir() for part in (QUERY, GALLERY)) else "scores"
    )


def evaluate_bundle(config: EvaluateConfig) -> tuple[dict[str, Any], Table | None]:
    """Write the folder `out`. Return its summary and, for corruption and retrieval, their table."""
    measure = measure_of(config.data.path, config.measure) if config.data.path else "scores"
    if measure == "scores":
        return evaluate_site(config), None
    if unused := [key for key in ("refit", "group_by", "example_images") if getattr(config, key)]:
        raise UserError(f"{unused[0]} does not apply to measure={measure}.")
    bundle = open_bundle(config)
    with new_folder(config.out, bundle) as folder:
        found, table = _MEASURES[measure](config, bundle, absolute(str(config.data.path)))
        summary = {"format": FORMAT, "model_hash": bundle.model_hash, **found}
        for note in summary["notes"]:
            logger.warning(note)
        facts = {
            "images scored": summary["images"],
            "model hash": bundle.model_hash,
            "method": bundle.plan.method.name,
        }
        headline = {HEADLINES[summary["metric"]]: summary["score"]}
        page = Page(f"The model on {summary['site']}", facts, [table], summary["notes"], headline=headline)
        page.write(folder / "report.html")
        write_json(folder / "summary.json", summary)
    return summary, table
