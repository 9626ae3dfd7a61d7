"""A site's per-image scores, which stay in its own folder, and the evidence that it sends in their place."""

import csv
import dataclasses
import io
import logging
from pathlib import Path

import numpy as np
from pydantic import TypeAdapter, ValidationError

from fedwin.configs.plan import Plan
from fedwin.data import Site
from fedwin.errors import UserError, os_errors
from fedwin.files import csv_text, load_json, plain_cell, read_small, safe_name, write_json
from fedwin.store.run_folder import RunFolder
from fedwin.tasks import Task, build_task
from fedwin.tasks.evidence import Evidence
from fedwin.tasks.metrics import LABELS
from fedwin.tasks.scores import Columns, ScoreTable
from fedwin.words import counted

logger = logging.getLogger(__name__)

EVIDENCE_FORMAT = 1
_EVIDENCE = TypeAdapter(Evidence)


def scores_name(client: str, site: str) -> str:
    """The file's name in the client's folder. A pooled client has one for each of its sites."""
    return "scores.csv" if client == site else f"scores-{safe_name(site)}.csv"


def scores_path(folder: RunFolder, site: str) -> Path:
    """Where a simulated site's scores are."""
    clients = folder.roster().clients
    client = next((client for client, sites in clients.items() if site in sites), site)
    return folder.site(client) / scores_name(client, site)


def site_columns(site: Site, rows: np.ndarray) -> Columns:
    """The site's own columns for `rows`, as text."""
    return {name: cells.astype(str).to_numpy(object) for name, cells in site.table.iloc[rows].items()}


def image_scores_text(own: Columns, added: dict[str, list[object]]) -> str:
    """The file's text: the site's `own` columns, then those of `Task.file_columns`."""
    header = [f"manifest_{name}" if name in added else name for name in own]
    return csv_text([*header, *added], zip(*own.values(), *added.values(), strict=True))


def read_image_scores(path: Path, task: Task, min_images: int = 1) -> ScoreTable:
    """Undo `image_scores_text`, and keep what `ScoreTable.reportable` keeps."""
    with os_errors(f"Cannot read {path}"):
        text = read_small(path, 2**30).decode(errors="surrogateescape")
    try:
        header, *rows = csv.reader(io.StringIO(text, newline=""))
        cells = np.array([[plain_cell(cell) for cell in row] for row in rows], dtype=object)
        columns = dict(zip(map(plain_cell, header), cells.reshape(len(rows), len(header)).T, strict=True))
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path} is damaged: it is not a table of scores.") from error
    try:
        return task.read_table(columns).reportable(min_images)
    except (KeyError, ValueError) as error:
        raise UserError(f"{path} is damaged, or holds another model's scores: {error}") from error


def _evidence_path(folder: RunFolder, site: str) -> Path:
    return folder.path / "evidence" / f"{safe_name(site)}.json"


def store_evidence(folder: RunFolder, sent: dict[str, Evidence | None]) -> None:
    """Keep what each of these real sites sent with its scores, in place of anything earlier."""
    for site, evidence in sent.items():
        if evidence is None:
            _evidence_path(folder, site).unlink(missing_ok=True)
        else:
            write_json(
                _evidence_path(folder, site), {"format": EVIDENCE_FORMAT, **dataclasses.asdict(evidence)}
            )


def read_evidence(folder: RunFolder, site: str) -> Evidence | None:
    """Return what a real site sent with its scores, if it sent any."""
    if not (path := _evidence_path(folder, site)).is_file():
        return None
    with os_errors(f"Cannot read {path}"):
        values = load_json(read_small(path, 2**26).decode(errors="replace"), EVIDENCE_FORMAT, path)
    try:
        return _EVIDENCE.validate_python(values)
    except ValidationError as error:
        raise UserError(f"{path} is damaged. Restore it, or delete it to report without it.") from error


def withheld_scores(folder: RunFolder, task: Task) -> dict[str, ScoreTable]:
    """The table of each simulated unseen site that was too small to send a score."""
    return {
        name: read_image_scores(path, task)
        for name, site in folder.summary()["sites"].items()
        if (site["role"], site["reason"]) == ("unseen", "too few images")
        and folder.roster().simulated
        and (path := scores_path(folder, name)).is_file()
    }


def log_withheld_scores(folder: RunFolder) -> None:
    """Tell the user those sites' scores, as their folders are the user's. The summary stays what was sent."""
    config = folder.config()
    task = build_task(Plan.of(config, folder.summary()["classes"]))
    for name, table in withheld_scores(folder, task).items():
        value = table.point_values(task.metric)[task.metric]
        if value is not None and len(table) < config.min_images:
            logger.warning(
                f"{LABELS[task.metric]} at {name} is {value:.3f}, by its own {scores_path(folder, name)}. "
                f"It sent no score, as it has {counted(len(table), task.unit)}, under "
                f"min_images={config.min_images}: min_images={len(table)} puts it in the summary."
            )
