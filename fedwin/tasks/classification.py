"""One class an image, and what that shares with any task that gives each class a probability."""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

import numpy as np
import torch
from scipy.special import log_softmax, softmax
from torch import Tensor
from torch.nn import functional

from fedwin.data import Site, default_positive, match_classes
from fedwin.data.listing import some
from fedwin.errors import UserError
from fedwin.models.running import joined
from fedwin.tasks import metrics
from fedwin.tasks.base import Loss, Task
from fedwin.tasks.decision import TEMPERATURES, Decision, Tuning, threshold_curve
from fedwin.tasks.evidence import Counts, Curve, without_small
from fedwin.tasks.scores import Columns, ScoreTable, group_means

UNKNOWN = -1  # a target that neither the loss nor a metric counts
MOST_IN_A_MATRIX = 30  # classes


@dataclass(frozen=True)
class ImageScores(ScoreTable):
    """`targets` and `predicted` are class indices. `positive` is set for two classes only."""

    classes: list[str]
    positive: int | None
    targets: np.ndarray
    predicted: np.ndarray
    probabilities: np.ndarray
    columns: Columns
    losses: np.ndarray | None = None  # shaped as `targets`; a file does not have them
    rule: Callable[[np.ndarray], np.ndarray] = lambda chances: chances.argmax(axis=1)  # gave `predicted`

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def multilabel(self) -> bool:
        return self.targets.ndim == 2

    def metrics(self) -> dict[str, Any]:
        """The AUC of more than two classes is the mean of each one's against the rest."""
        targets, predicted, chances = self.targets, self.predicted, self.probabilities
        ranked = [1 if self.positive is None else self.positive]
        if len(self.classes) > 2:
            ranked = list(range(len(self.classes)))
        return {
            "auc": lambda weights: metrics.mean_defined(
                metrics.auc(targets == index, chances[:, index], weights) for index in ranked
            ),
            "accuracy": lambda weights: weights.mean(predicted == targets),
            "balanced_accuracy": partial(metrics.balanced_accuracy, targets, predicted),
            **{name: partial(metrics.recall, at, targets, predicted) for name, at in self._recalls().items()},
            "calibration_error": partial(metrics.calibration_error, targets, chances),
        }

    def _recalls(self) -> dict[str, int]:
        """The name of each class's recall, if there are two. A sensitivity needs a `positive` one."""
        if self.positive is not None:
            return {"sensitivity": self.positive, "specificity": 1 - self.positive}
        return {f"recall/{name}": index for index, name in enumerate(self.classes) if len(self.classes) == 2}

    def class_counts(self) -> dict[str, dict[str, int]]:
        return {"": {name: int((self.targets == index).sum()) for name, index in self._recalls().items()}}

    def counts(self, min_images: int = 1) -> Counts:
        size, curves = len(self.classes), {}
        totals = without_small(np.bincount(self.targets, minlength=size).tolist(), min_images)
        for index in range(size) if size > 2 else [self.positive or 0]:
            truth, called = self.targets == index, self.predicted == index
            if totals[index] and (curve := Curve.of(truth, self.probabilities[:, index], called, min_images)):
                curves[self.classes[index]] = curve
        if curves and size == 2 and self.positive is None:  # other steps would cut across the first's
            curves[self.classes[1]] = curves[self.classes[0]].mirrored()
        matrix: list[list[int | None]] = []
        for index in range(size if size <= MOST_IN_A_MATRIX else 0):
            row = np.bincount(self.predicted[self.targets == index].astype(int), minlength=size).tolist()
            matrix.append([None] * size if totals[index] is None else without_small(row, min_images))
        return Counts(self.classes, False, curves, matrix)

    def mean_loss(self) -> float | None:
        return None if self.losses is None else float(self.losses[self.targets != UNKNOWN].mean())

    def reportable(self, min_images: int) -> Self:
        return self.only(self.targets != UNKNOWN)

    def by_patient(self) -> Self:
        """A patient whose images differ in their label, as two eyes may, has a row for each label."""
        keys = np.c_[self.patients(), self.targets]
        _, first, case = np.unique(keys, axis=0, return_index=True, return_inverse=True)
        chances = group_means(self.probabilities, case)
        return replace(self.only(first), probabilities=chances, predicted=self.rule(chances))

    def gap(self) -> str | None:
        absent = [name for index, name in enumerate(self.classes) if index not in self.targets]
        return f"No image is {some(absent, 30)}, so the metrics say nothing about that." if absent else None


class Labelling(Task):
    """A task whose outputs are the logits themselves, and whose decision can be tuned and refitted."""

    table_type = ImageScores

    @abstractmethod
    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        """The negative log-likelihood of each target."""

    @abstractmethod
    def read_labels(self, columns: Columns, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The targets in a site's own columns, and the `predictions` with `names` undone."""

    def collect(self, batches: Iterable[Tensor], targets: np.ndarray, thorough: bool = True) -> np.ndarray:
        return joined(batches) if len(targets) else np.zeros((0, len(self.classes)), np.float32)

    def table(
        self, outputs: np.ndarray, targets: np.ndarray, decision: Decision, columns: Columns
    ) -> ImageScores:
        chances = self.probabilities(outputs, decision)
        rule, losses = partial(self.predicted, decision=decision), self.losses(outputs, targets)
        return self.table_type(
            self.classes, self.positive, targets, rule(chances), chances, columns, losses, rule
        )

    def file_columns(self, outputs: np.ndarray, decision: Decision) -> dict[str, list[object]]:
        chances = self.probabilities(outputs, decision)
        by_class = {f"p_{name}": chances[:, index].tolist() for index, name in enumerate(self.classes)}
        return {"prediction": [*self.predictions(chances, decision)], **by_class}

    def read_table(self, columns: Columns) -> ImageScores:
        chances = np.stack([columns.pop(f"p_{name}").astype(float) for name in self.classes], axis=1)
        targets, predicted = self.read_labels(columns, columns.pop("prediction"))
        rule = partial(self.predicted, decision=Decision())  # a run has no thresholds that move its headline
        return self.table_type(self.classes, self.positive, targets, predicted, chances, columns, rule=rule)

    def mean_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float:
        return float(self.losses(outputs, targets)[targets != UNKNOWN].mean())

    def loss_by_temperature(self, logits: np.ndarray, targets: np.ndarray) -> list[float]:
        return [self.mean_loss(logits / temperature, targets) for temperature in TEMPERATURES]


class Classification(Labelling):
    """The headline metric is AUC for two classes, and balanced accuracy for more.

    Of two classes of which neither is known to be the positive one, each has a threshold and a recall.
    """

    name = "classification"

    def __init__(self, classes: list[str], positive_class: str | None = None) -> None:
        super().__init__(classes)
        if len(classes) < 2:
            raise UserError(f"Classification needs two classes, and the training sites have only {classes}.")
        self.metric = "auc" if len(classes) == 2 else "balanced_accuracy"
        if positive_class is not None and match_classes([positive_class], classes)[0] < 0:
            raise UserError(f"data.positive_class={positive_class} is not one of the classes {classes}.")
        if len(classes) == 2 and (name := positive_class or default_positive(classes)):
            self.positive = int(match_classes([name], classes)[0])

    def targets(self, site: Site) -> np.ndarray:
        if site.has_masks:
            raise UserError(f"Site {site.name} has masks and no labels. Add task=segmentation.")
        return match_classes(site.table["label"], self.classes).astype(np.int64)

    def known(self, targets: np.ndarray) -> np.ndarray:
        return targets != UNKNOWN

    def among(self, targets: np.ndarray, learnt: np.ndarray) -> np.ndarray:
        return np.where(learnt[targets] & self.known(targets), targets, UNKNOWN)

    def prior(self, targets: np.ndarray, balance: bool) -> Tensor:
        """The site's log class prior. It explains its mix of classes, so the shared weights need not."""
        counts = torch.bincount(torch.from_numpy(targets), minlength=len(self.classes)) + 0.5
        return (counts / counts.sum()).log() if balance else super().prior(targets, balance)

    def loss_with(self, prior: Tensor, balance: bool) -> Loss:
        return lambda logits, targets: functional.cross_entropy(logits + prior, targets)

    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return -log_softmax(logits.astype(np.float64), axis=1)[np.arange(len(targets)), targets]

    def probabilities(self, logits: np.ndarray, decision: Decision) -> np.ndarray:
        return softmax(decision.calibrated(logits, self.classes), axis=1)

    def predicted(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        """The index of each image's predicted class."""
        if self.positive is None:
            return (probabilities / np.maximum(decision.cuts(self.classes), 1e-12)).argmax(axis=1)
        return np.where(
            probabilities[:, self.positive] >= decision.threshold, self.positive, 1 - self.positive
        )

    def names(self, predicted: np.ndarray) -> list[str]:
        return [self.classes[index] for index in predicted]

    def read_labels(self, columns: Columns, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        return match_classes(columns["label"], self.classes), match_classes(predictions, self.classes)

    def tuning(self, outputs: np.ndarray, targets: np.ndarray) -> Tuning:
        loss = self.loss_by_temperature(outputs, targets)
        if len(self.classes) > 2:
            return Tuning(loss)
        curves = [threshold_curve(targets == own, outputs[:, own] - outputs[:, 1 - own]) for own in range(2)]
        if self.positive is not None:
            return Tuning(loss, curves[self.positive])
        return Tuning(loss, findings=dict(zip(self.classes, curves, strict=True)) if curves[0] else {})
