"""A class for each pixel of an image, or each voxel of a volume."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn import functional

from fedwin.data import Preprocessing, Site
from fedwin.data.listing import some
from fedwin.data.masks import VOID, without_void
from fedwin.data.synthetic.hospitals import MASK_CLASSES, STRUCTURES
from fedwin.errors import UserError
from fedwin.tasks.base import SEPARATOR, Loss, Task
from fedwin.tasks.decision import Decision
from fedwin.tasks.metrics import IN_MM, Weights, dice, hausdorff95
from fedwin.tasks.scores import Columns, Metric, ScoreTable, group_means

UNDEFINED = -1.0  # among outputs, where NaN means that training diverged


@dataclass(frozen=True)
class MaskScores(ScoreTable):
    """`values` has each image's `<measure>/<structure>`, and a metric is their mean. NaN is undefined."""

    values: dict[str, np.ndarray]
    columns: Columns
    losses: np.ndarray  # NaN for an image of a class that the model does not know

    undefined = "too few images"

    def __len__(self) -> int:
        return len(self.losses)

    def reported(self) -> dict[str, np.ndarray]:
        """`values`, without millimetres where no image has them and pixels stand in."""
        others = {name: column for name, column in self.values.items() if not name.startswith(IN_MM)}
        has_pixels = any(name.startswith("hd95/") for name in others)
        has_mm = any(np.isfinite(self.values[name]).any() for name in self.values.keys() - others)
        return others if has_pixels and not has_mm else self.values

    def metrics(self) -> dict[str, dict[str, Metric]]:
        found: dict[str, dict[str, Metric]] = {}
        for name, column in self.reported().items():
            measure, _, structure = name.partition("/")
            found.setdefault(measure, {})[structure] = partial(Weights.mean, values=column)
        return found

    def mean_loss(self) -> float:
        return float(self.losses.mean())

    def reportable(self, min_images: int) -> Self:
        values = {
            name: column if np.isfinite(column).sum() >= min_images else np.full(len(self), np.nan)
            for name, column in self.values.items()
        }
        return replace(self, values=values).only(np.isfinite(self.losses))

    def by_patient(self) -> Self:
        _, first, patients = np.unique(self.patients(), return_index=True, return_inverse=True)
        means = {name: group_means(column, patients) for name, column in self.values.items()}
        return replace(self.only(first), values=means)

    def gap(self) -> str | None:
        empty = (name.partition("/") for name, column in self.values.items() if np.isnan(column).all())
        absent = [structure for measure, _, structure in empty if measure == "dice"]
        return f"The means leave out {some(absent, 30)}: too few images show it." if absent else None


class SpacedMasks(np.ndarray):
    """Masks [N, S, S] with their `spacings`, [N, 2] in mm, which follow them when rows are taken."""

    spacings: np.ndarray | None = None

    def __getitem__(self, rows: Any) -> Any:
        part = super().__getitem__(rows)
        if self.spacings is not None and not isinstance(rows, tuple) and part.ndim == 3:
            part.spacings = self.spacings[rows]
        return part


class Segmentation(Task):
    """`classes` are the masks' numbers, from the background up. A structure is a set of them.

    Structures may overlap: the optic disc is its rim and its cup. The headline metric is the mean
    over structures of the mean Dice over images. A `VOID` pixel counts in no loss and no score.

    Logits are too large to keep, so `collect` reduces each image to a row: its loss, then each of
    `measured`. Distances in millimetres are reported only where an image's spacing is known.
    """

    name = "segmentation"
    metric = "dice"
    measures: tuple[str, ...] = ("dice", "hd95", IN_MM)

    def __init__(self, classes: list[str], structures: dict[str, list[int]], preprocessing: Preprocessing):
        super().__init__(classes)
        if not 2 <= len(classes) <= VOID:
            raise UserError(
                f"Segmentation needs a background and 1 to 254 classes, not {len(classes)} in all."
            )
        self.structures = structures or _default_structures(classes)
        self.preprocessing = preprocessing
        self.measured = [f"{measure}/{name}" for measure in self.measures for name in self.structures]
        self._blank = [UNDEFINED] * (1 + len(self.measured))

    def targets(self, site: Site) -> np.ndarray:
        masks, spacings = site.masks_with_void(self.preprocessing), site.spacings(self.preprocessing)
        if np.isnan(spacings).all():
            return masks
        spaced = masks.view(SpacedMasks)
        spaced.spacings = spacings
        return spaced

    def known(self, targets: np.ndarray) -> np.ndarray:
        highest = np.asarray(targets).max(axis=(1, 2))
        for row in np.flatnonzero(highest == VOID):
            highest[row] = without_void(np.asarray(targets)[row]).max()
        return highest < len(self.classes)

    def loss_with(self, prior: Tensor, balance: bool) -> Loss:
        """Cross-entropy. To balance, the soft Dice loss is added, in which a small class counts in full."""
        return _with_dice if balance else cross_entropy

    def probabilities(self, logits: np.ndarray, decision: Decision) -> np.ndarray:
        return softmax(logits, axis=1)

    def predicted(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        return probabilities.argmax(axis=1).astype(np.uint8)

    def areas(self, mask: np.ndarray) -> dict[str, float]:
        """The share of a mask that each structure covers."""
        return {
            name: float(np.isin(mask, classes, kind="sort").mean())
            for name, classes in self.structures.items()
        }

    def names(self, predicted: np.ndarray) -> list[str]:
        return [SEPARATOR.join(name for name, area in self.areas(mask).items() if area) for mask in predicted]

    def collect(self, batches: Iterable[Tensor], targets: np.ndarray, thorough: bool = True) -> np.ndarray:
        rows: list[list[float]] = []
        spacings = getattr(targets, "spacings", np.full((len(targets), 2), np.nan))
        for logits in batches:
            truths = np.array(targets[len(rows) : len(rows) + len(logits)])
            indices = torch.from_numpy(truths).to(logits.device).long()
            indices.masked_fill_(indices >= len(self.classes), VOID)
            sums = functional.cross_entropy(logits, indices, ignore_index=VOID, reduction="none").sum((1, 2))
            losses = (sums / (indices != VOID).sum((1, 2)).clamp(min=1)).tolist()
            masks = logits.max(1).indices.cpu().numpy()
            for loss, truth, mask, known in zip(losses, truths, masks, self.known(truths), strict=True):
                spacing = spacings[len(rows)]
                units = {"hd95": 1.0} if np.isnan(spacing).any() else {"hd95": 1.0, IN_MM: spacing}
                rows.append(self._row(loss, truth, mask, units if thorough else {}) if known else self._blank)
        return np.reshape(rows, (-1, len(self._blank)))

    def _row(self, loss: float, truth: np.ndarray, mask: np.ndarray, units: Mapping[str, Any]) -> list[float]:
        """One image's outputs. `units` has the size of a pixel for each distance that is to be measured."""
        mask[truth == VOID] = 0
        found = {}
        for name, classes in self.structures.items():
            pair = np.isin(truth, classes, kind="sort"), np.isin(mask, classes, kind="sort")
            if (overlap := dice(*pair)) is not None:
                found[f"dice/{name}"] = overlap
                found |= {f"{measure}/{name}": hausdorff95(*pair, unit) for measure, unit in units.items()}
        return [loss, *(found.get(name, UNDEFINED) for name in self.measured)]

    def table(self, outputs: np.ndarray, targets: Any, decision: Decision, columns: Columns) -> MaskScores:
        losses, *values = np.where(outputs == UNDEFINED, np.nan, outputs).T
        return MaskScores(dict(zip(self.measured, values, strict=True)), columns, losses)

    def file_columns(self, outputs: np.ndarray, decision: Decision) -> dict[str, list[object]]:
        table = self.table(outputs, None, decision, {})
        return {
            _heading(name): np.where(np.isnan(column), np.array(None), column).tolist()
            for name, column in {"loss": table.losses, **table.reported()}.items()
        }

    def read_table(self, columns: Columns) -> MaskScores:
        def numbers(name: str) -> np.ndarray:
            return np.array([float(cell or "nan") for cell in columns.pop(_heading(name))])

        stored = [name for name in self.measured if not name.startswith(IN_MM) or _heading(name) in columns]
        return MaskScores({name: numbers(name) for name in stored}, columns, numbers("loss"))


class VolumeSegmentation(Segmentation):
    """Its targets are `Volumes`, and each batch of logits is one whole volume's.

    A volume is scored on its own grid. The validation of each round, which is not `thorough`, stays on the
    network's.
    """

    unit = "volume"
    measures = ("dice", IN_MM)

    def targets(self, site: Site) -> Any:
        return site.masks(self.preprocessing)

    def known(self, targets: Any) -> np.ndarray:
        return np.array([max(volume.classes, default=0) < len(self.classes) for volume in targets], bool)

    def collect(self, batches: Iterable[Tensor], targets: Any, thorough: bool = True) -> np.ndarray:
        rows = []
        for logits, volume, known in zip(batches, targets, self.known(targets), strict=True):
            if not known:
                rows.append(self._blank)
                continue
            truth = np.array(volume.mask)
            loss = cross_entropy(logits, torch.from_numpy(truth)[None].long()).item()
            if thorough:
                mask = volume.on_own_grid(logits[0])
                rows.append(self._row(loss, volume.own_mask, mask, {IN_MM: volume.grid.spacing}))
            else:
                rows.append(self._row(loss, truth, logits[0].max(0).indices.byte().numpy(), {}))
        return np.reshape(rows, (-1, len(self._blank)))


def _heading(name: str) -> str:
    return name.replace("/", "_", 1)


def _default_structures(classes: list[str]) -> dict[str, list[int]]:
    if classes == MASK_CLASSES:
        return STRUCTURES
    return {"foreground": [1]} if len(classes) == 2 else {f"class {n}": [n] for n in range(1, len(classes))}


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    """The mean over the pixels that are not void, or 0 if all are."""
    return _mean_surprise(logits.log_softmax(1), targets)


def _mean_surprise(log_chances: Tensor, targets: Tensor) -> Tensor:
    decided = targets != VOID
    each = functional.nll_loss(log_chances, targets * decided, reduction="none")
    return (each * decided).sum() / decided.sum().clamp(min=1)


def _with_dice(logits: Tensor, targets: Tensor) -> Tensor:
    """The Dice loss is taken over the whole batch, so an image that lacks a class is no special case."""
    log_chances = logits.log_softmax(1)
    classes = torch.arange(1, logits.shape[1], device=logits.device)
    chances = log_chances[:, 1:].exp() * (targets != VOID)[:, None]
    truth, over = targets[:, None] == classes.view(-1, *[1] * (logits.ndim - 2)), (0, *range(2, logits.ndim))
    overlap, total = (chances * truth).sum(over), chances.sum(over) + truth.sum(over)
    return _mean_surprise(log_chances, targets) + 1 - ((2 * overlap + 1) / (total + 1)).mean()
