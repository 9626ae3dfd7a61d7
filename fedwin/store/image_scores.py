"""A site's per-image scores: a CSV file that stays in its own folder."""

import csv
import io
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from fedwin.data import Site, match_classes
from fedwin.errors import UserError, os_errors
from fedwin.files import csv_text, plain_cell, read_small, safe_name
from fedwin.store.run_folder import RunFolder
from fedwin.tasks import Classification, Segmentation, Task
from fedwin.tasks.metrics import IN_MM, patient_numbers


def scores_name(client: str, site: str) -> str:
    """The file's name in the client's folder. A pooled client has one for each of its sites."""
    return "scores.csv" if client == site else f"scores-{safe_name(site)}.csv"


def image_scores_text(site: Site, rows: np.ndarray, ours: dict[str, list[object]]) -> str:
    """The site's own columns for `rows`, then those of `Task.columns`."""
    table = site.table.iloc[rows]
    header = [f"manifest_{column}" if column in ours else column for column in table.columns]
    cells = zip(table.itertuples(index=False), *ours.values(), strict=True)
    return csv_text([*header, *ours], ([*own, *values] for own, *values in cells))


class _Images:
    columns: dict[str, np.ndarray]  # the site's own columns, as text

    def __len__(self) -> int:
        raise NotImplementedError

    def patients(self) -> np.ndarray:
        return patient_numbers(self.columns.get("patient", [""] * len(self)))


@dataclass(frozen=True)
class ImageScores(_Images):
    """The images of a scores file that have a known target.

    `targets` and `predicted` are class indices, [N]. With findings they are [N, findings], and a target
    is 1, 0 or -1 for unknown. `positive` is set for two classes only.
    """

    classes: list[str]
    positive: int | None
    targets: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray
    columns: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    def only(self, rows: np.ndarray) -> "ImageScores":
        return replace(
            self,
            targets=self.targets[rows],
            predicted=self.predicted[rows],
            probabilities=self.probabilities[rows],
            columns={name: column[rows] for name, column in self.columns.items()},
        )


@dataclass(frozen=True)
class MaskScores(_Images):
    """`values` has each image's `dice/<structure>` and `hd95/<structure>`, NaN where undefined."""

    values: dict[str, np.ndarray]
    columns: dict[str, np.ndarray]

    def __len__(self) -> int:
        return len(next(iter(self.values.values())))

    def only(self, rows: np.ndarray) -> "MaskScores":
        return MaskScores(*({k: v[rows] for k, v in part.items()} for part in (self.values, self.columns)))


AnyScores = ImageScores | MaskScores


def scores_path(folder: RunFolder, site: str) -> Path:
    """Where a simulated site's scores are."""
    clients = folder.roster().clients
    client = next((client for client, sites in clients.items() if site in sites), site)
    return folder.site(client) / scores_name(client, site)


def withheld_scores(folder: RunFolder, task: Task) -> dict[str, AnyScores]:
    """Of each simulated unseen site that has too few volumes to send a score, as is usual with volumes."""
    if not (folder.roster().simulated and folder.config().data.volumes.enabled):
        return {}
    return {
        name: read_image_scores(path, task)
        for name, site in folder.summary()["sites"].items()
        if (site["role"], site["reason"]) == ("unseen", "too few images")
        and (path := scores_path(folder, name)).is_file()
    }


def read_image_scores(path: Path, task: Task, min_images: int = 1) -> AnyScores:
    """Undo `image_scores_text`. A finding or structure with fewer than `min_images` images is left out."""
    with os_errors(f"Cannot read {path}"):
        text = read_small(path, 2**30).decode(errors="surrogateescape")
    return parse_image_scores(text, task, min_images, path)


def parse_image_scores(text: str, task: Task, min_images: int, path: Path | str) -> AnyScores:
    columns, classes = _read_columns(text, path), task.classes
    try:
        if isinstance(task, Segmentation):
            return _mask_scores(columns, task, min_images)
        probabilities = np.stack([columns.pop(f"p_{name}").astype(float) for name in classes], axis=1)
        called = columns.pop("prediction")
        if isinstance(task, Classification):
            targets, predicted = match_classes(columns["label"], classes), match_classes(called, classes)
            found = ImageScores(classes, task.positive, targets, predicted, probabilities, columns)
            return found.only(targets >= 0)
        targets = np.full(probabilities.shape, -1)
        for heading, place in zip(list(columns), match_classes(columns, classes), strict=True):
            if place >= 0:
                targets[:, classes.index(heading) if heading in classes else place] = columns[heading]
    except (KeyError, ValueError) as error:
        raise UserError(f"{path} is damaged, or holds another model's scores: {error}") from error
    targets[:, (targets >= 0).sum(axis=0) < min_images] = -1
    predicted = np.array([[f"|{name}|" in f"|{cell}|" for name in classes] for cell in called], dtype=int)
    found = ImageScores(classes, None, targets, predicted.reshape(targets.shape), probabilities, columns)
    return found.only(targets.max(axis=1) >= 0)


def _mask_scores(columns: dict[str, np.ndarray], task: Segmentation, min_images: int) -> MaskScores:
    known, values = columns.pop("loss") != "", {}
    for name in task.measured:
        if name.startswith(IN_MM) and name.replace("/", "_", 1) not in columns:  # no spacing was known
            continue
        column = np.array([float(cell or "nan") for cell in columns.pop(name.replace("/", "_", 1))])
        values[name] = column if np.isfinite(column).sum() >= min_images else np.full(len(column), np.nan)
    return MaskScores(values, columns).only(known)


def _read_columns(text: str, path: Path | str) -> dict[str, np.ndarray]:
    try:
        header, *rows = csv.reader(io.StringIO(text, newline=""))
        cells = np.array([[plain_cell(c) if c[:1] == "'" else c for c in row] for row in rows], dtype=object)
        return dict(zip(map(plain_cell, header), cells.reshape(len(rows), len(header)).T, strict=True))
    except (ValueError, csv.Error) as error:
        raise UserError(f"{path} is damaged: it is not a table of scores.") from error
