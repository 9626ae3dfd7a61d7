"""Choosing what `fedwin.evaluate` measures, and writing its folder."""

import logging
import os
from pathlib import Path
from typing import Any

from fedwin.configs.command_schema import EvaluateConfig
from fedwin.data.layouts.public import GALLERY, QUERY, corrupted_folder, people_folder
from fedwin.data.walk import absolute
from fedwin.errors import UserError
from fedwin.files import write_json
from fedwin.reports.page import Page
from fedwin.reports.table import Table
from fedwin.store.bundle.predictor import Bundle
from fedwin.workflows.corruption import measure_corruption
from fedwin.workflows.evaluate import evaluate_site
from fedwin.workflows.receiving import new_folder, open_bundle
from fedwin.workflows.retrieval import measure_retrieval

logger = logging.getLogger(__name__)

FORMAT = 1
_MEASURES = {"corruption": measure_corruption, "retrieval": measure_retrieval}
HEADLINES = {
    "mce": "mean corruption error",
    "partial_error": "mean error over some corruptions",
    "mAP": "mean average precision",
}


def measure_of(path: str, asked: str = "auto") -> str:
    """The measure for the data at `path`. `auto` tells CIFAR-C and Market-1501 by their files."""
    root = absolute(path)
    if not os.path.exists(root):  # noqa: PTH110  (Path.exists raises where it may not look)
        raise UserError(f"{path} does not exist, or may not be read.")
    if asked != "auto":
        return asked
    if root.is_dir() and (corrupted_folder(root) / "labels.npy").is_file():
        return "corruption"
    if root.is_dir() and all((people_folder(root) / part).is_dir() for part in (QUERY, GALLERY)):
        return "retrieval"
    return "scores"


def evaluate_bundle(config: EvaluateConfig) -> tuple[dict[str, Any], Table | None]:
    """Write the folder `out`, whole or not at all. Return its summary and a benchmark's table."""
    measure = measure_of(config.data.path, config.measure) if config.data.path else "scores"
    unused = [key for key in ("refit", "group_by", "example_images") if getattr(config, key)]
    if unused and measure != "scores":
        raise UserError(f"{unused[0]} does not apply to measure={measure}.")
    bundle, table = open_bundle(config), None
    with new_folder(config.out, bundle) as folder:
        if measure == "scores":
            found = evaluate_site(config, bundle, folder)
        else:
            found, table = _MEASURES[measure](config, bundle, absolute(str(config.data.path)))
            _write_benchmark_report(folder, found, table, bundle)
        summary = {"format": FORMAT, "model_hash": bundle.model_hash, **found}
        for note in (*summary["notes"], *summary.get("data_notes", [])):
            logger.warning(note)
        write_json(folder / "summary.json", summary)
    return summary, table


def _write_benchmark_report(folder: Path, summary: dict[str, Any], table: Table, bundle: Bundle) -> None:
    facts = {
        "images scored": summary["images"],
        "model hash": bundle.model_hash,
        "method": bundle.plan.method.name,
    }
    headline = {HEADLINES[summary["metric"]]: summary["score"]}
    page = Page(f"The model on {summary['site']}", facts, [table], summary["notes"], headline=headline)
    page.write(folder / "report.html")
