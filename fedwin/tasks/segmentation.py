"""A class for each pixel."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor
from torch.nn import functional

from fedwin.data import Preprocessing, Site
from fedwin.data.masks import VOID, without_void
from fedwin.data.synthetic.hospitals import MASK_CLASSES, STRUCTURES
from fedwin.errors import UserError
from fedwin.tasks import metrics
from fedwin.tasks.base import SEPARATOR, Scores, Task
from fedwin.tasks.decision import Decision, Tuning

MEASURES = ("dice", "hd95", metrics.IN_MM)
UNDEFINED = -1.0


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

    Logits are too large to keep, so `collect` reduces each image to a row: its loss, then its Dice for
    each structure, then its Hausdorff distances. Those rows are what `score` and the rest take.
    Distances in millimetres are reported only where an image's spacing is known.
    """

    metric = "dice"
    measures: tuple[str, ...] = MEASURES

    def __init__(self, classes: list[str], structures: dict[str, list[int]], preprocessing: Preprocessing):
        super().__init__(classes)
        if not 2 <= len(classes) <= VOID:
            raise UserError(
                f"Segmentation needs a background and 1 to 254 classes, not {len(classes)} in all."
            )
        self.structures = structures or _default_structures(classes)
        self.preprocessing = preprocessing
        self.measured = [f"{measure}/{name}" for measure in self.measures for name in self.structures]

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

    def loss_with(self, prior: Tensor, balance: bool) -> Callable[[Tensor, Tensor], Tensor]:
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
        rows: list[list[float | None]] = []
        spacings = getattr(targets, "spacings", np.full((len(targets), 2), np.nan))
        for logits in batches:
            truths = np.array(targets[len(rows) : len(rows) + len(logits)])
            indices = torch.from_numpy(truths).to(logits.device).long()
            indices.masked_fill_(indices >= len(self.classes), VOID)
            sums = functional.cross_entropy(logits, indices, ignore_index=VOID, reduction="none").sum((1, 2))
            losses = (sums / (indices != VOID).sum((1, 2)).clamp(min=1)).tolist()
            for loss, truth, mask in zip(losses, truths, logits.max(1).indices.cpu().numpy(), strict=True):
                if without_void(truth).max() >= len(self.classes):
                    rows.append([None] * (1 + len(self.measured)))
                    continue
                mask[truth == VOID] = 0
                pairs = [(np.isin(truth, part), np.isin(mask, part)) for part in self.structures.values()]
                spacing = spacings[len(rows)].tolist()
                in_mm = thorough and not np.isnan(spacing).any()
                distances = [metrics.hausdorff95(*pair) if thorough else None for pair in pairs]
                distances += [metrics.hausdorff95(*pair, spacing) if in_mm else None for pair in pairs]
                rows.append([loss, *(metrics.dice(*pair) for pair in pairs), *distances])
        return self.as_array(rows)

    def as_array(self, rows: list[list[float | None]]) -> np.ndarray:
        values = [[UNDEFINED if value is None else value for value in row] for row in rows]
        return np.array(values).reshape(len(rows), 1 + len(self.measured))

    def scorable(
        self, outputs: np.ndarray, targets: np.ndarray, min_images: int
    ) -> tuple[np.ndarray, np.ndarray]:
        outputs, targets = super().scorable(outputs, targets, min_images)
        outputs[:, 1:][:, (outputs[:, 1:] != UNDEFINED).sum(axis=0) < min_images] = UNDEFINED
        return outputs, targets

    def columns(self, outputs: np.ndarray, decision: Decision) -> dict[str, list[object]]:
        return {
            name.replace("/", "_", 1): [None if value == UNDEFINED else value for value in column]
            for name, column in zip(["loss", *self.measured], outputs.T.tolist(), strict=True)
            if name.partition("/")[0] in ("loss", *self._reported(outputs))
        }

    def _reported(self, outputs: np.ndarray) -> tuple[str, ...]:
        """Without millimetres where no row has them, and pixels stand in."""
        in_mm = (outputs[:, -len(self.structures) :] != UNDEFINED).any()
        return self.measures if in_mm or "hd95" not in self.measures else self.measures[:-1]

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        return float(logits[:, 0].mean())

    def score(self, logits: np.ndarray, targets: np.ndarray, decision: Decision | None = None) -> Scores:
        reported = self._reported(logits)
        each = {
            name: metrics.mean(column[column != UNDEFINED].tolist())
            for name, column in zip(self.measured, logits.T[1:], strict=True)
            if name.partition("/")[0] in reported
        }
        means = {m: metrics.mean([each[f"{m}/{name}"] for name in self.structures]) for m in reported}
        return Scores(
            images=len(logits),
            score=means["dice"],
            reason="too few images" if means["dice"] is None else None,
            loss=self.mean_loss(logits, targets),
            metrics=means | each if decision else {},
        )

    def tuning(self, logits: np.ndarray, targets: np.ndarray) -> Tuning:
        """A pixel gets its likeliest class, so there is no threshold to choose."""
        return Tuning([])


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
