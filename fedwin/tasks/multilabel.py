"""Any number of findings an image, as on a chest X-ray."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from fedwin.data import Site, match_classes
from fedwin.data.listing import some
from fedwin.tasks.base import SEPARATOR, Loss
from fedwin.tasks.classification import UNKNOWN, ImageScores, Labelling
from fedwin.tasks.decision import Decision, Tuning, threshold_curve
from fedwin.tasks.evidence import Counts
from fedwin.tasks.metrics import Weights
from fedwin.tasks.scores import Columns, Metric


class FindingScores(ImageScores):
    """`targets` and `predicted` are [N, findings]. Each finding is scored as two classes are."""

    def _findings(self) -> Iterator[tuple[str, np.ndarray, ImageScores]]:
        """Each finding's name, the rows where it is known, and the table of those."""
        for index, name in enumerate(self.classes):
            rows = self.targets[:, index] != UNKNOWN
            truth, called, chance = (
                a[rows, index] for a in (self.targets, self.predicted, self.probabilities)
            )
            yield name, rows, ImageScores(["absent", name], 1, truth, called, np.c_[1 - chance, chance], {})

    def metrics(self) -> dict[str, dict[str, Metric]]:
        def where_known(rows: np.ndarray, metric: Metric, weights: Weights) -> np.ndarray:
            return metric(weights.only(rows))

        found: dict[str, dict[str, Metric]] = {}
        for finding, rows, table in self._findings():
            for name, metric in table.metrics().items():
                found.setdefault(name, {})[finding] = partial(where_known, rows, metric)
        return found

    def class_counts(self) -> dict[str, dict[str, int]]:
        return {name: table.class_counts()[""] for name, _, table in self._findings()}

    def counts(self, min_images: int = 1) -> Counts:
        each = [table.counts(min_images) for _, _, table in self._findings()]
        curves = {name: curve for counts in each for name, curve in counts.curves.items()}
        matrix = [[*counts.matrix[1][::-1], *counts.matrix[0][::-1]] for counts in each]
        return Counts(self.classes, True, curves, matrix)

    def reportable(self, min_images: int) -> Self:
        targets = Multilabel.reportable(self.targets, min_images)
        return replace(self, targets=targets).only(Multilabel.known(targets))

    def gap(self) -> str | None:
        if absent := [name for name, _, table in self._findings() if len(set(table.targets)) < 2]:
            return f"The means leave out {some(absent, 30)}: too few readings, or all the same."
        return None


class Multilabel(Labelling):
    """`classes` are the findings. A target is 1, 0 or `UNKNOWN`.

    The headline metric is the mean AUC over the findings for which it is defined.
    """

    name = "multilabel"
    metric = "auc"
    table_type = FindingScores

    def targets(self, site: Site) -> np.ndarray:
        targets = np.full((len(site), len(self.classes)), UNKNOWN, np.int64)
        for index, finding in enumerate(self.classes):
            if finding in site.findings:
                targets[:, index] = site.table[finding]
        return targets

    @staticmethod
    def known(targets: np.ndarray) -> np.ndarray:
        return (targets != UNKNOWN).any(axis=1)

    @staticmethod
    def reportable(targets: np.ndarray, min_images: int) -> np.ndarray:
        return np.where((targets != UNKNOWN).sum(axis=0) >= min_images, targets, UNKNOWN)

    def among(self, targets: np.ndarray, learnt: np.ndarray) -> np.ndarray:
        return np.where(learnt, targets, UNKNOWN)

    def prior(self, targets: np.ndarray, balance: bool) -> Tensor:
        """The site's log odds. They explain how common a finding is there, so the shared weights need not."""
        odds = torch.from_numpy(((targets == 1).sum(0) + 0.5) / ((targets == 0).sum(0) + 0.5)).float()
        return odds.log() if balance else super().prior(targets, balance)

    def loss_with(self, prior: Tensor, balance: bool) -> Loss:
        """Binary cross-entropy over the known targets."""

        def masked(logits: Tensor, batch_targets: Tensor) -> Tensor:
            known = (batch_targets != UNKNOWN).to(logits.dtype)
            total = functional.binary_cross_entropy_with_logits(
                logits + prior, (batch_targets == 1).to(logits.dtype), known, reduction="sum"
            )
            return total / known.sum().clamp(min=1)

        return masked

    def consistency(self, logits: Tensor, other: Tensor) -> Tensor:
        """WIN Eq. 9 for each finding's two outcomes, averaged."""
        logits, other = logits.float(), other.float()
        return ((logits.sigmoid() - other.sigmoid()) * (logits - other)).mean() / 2

    def losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return np.logaddexp(0, np.where(targets == 1, -1.0, 1.0) * logits)

    def activated(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def mixed(self, first: Tensor, second: Tensor, share: Tensor) -> Tensor:
        return super().mixed(first, second, share) - super().mixed(-first, -second, share)

    def probabilities(self, logits: np.ndarray, decision: Decision) -> np.ndarray:
        return expit(decision.calibrated(logits, self.classes))

    def predicted(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        """Whether each image shows each finding."""
        return probabilities >= decision.cuts(self.classes)

    def names(self, predicted: np.ndarray) -> list[str]:
        return [SEPARATOR.join(self.classes[index] for index in np.flatnonzero(row)) for row in predicted]

    def read_labels(self, columns: Columns, predictions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        targets = np.full((len(predictions), len(self.classes)), UNKNOWN)
        for heading, place in zip(columns, match_classes(columns, self.classes), strict=True):
            if place >= 0:
                targets[:, self.classes.index(heading) if heading in self.classes else place] = columns[
                    heading
                ]
        called = [[f"|{name}|" in f"|{cell}|" for name in self.classes] for cell in predictions]
        return targets, np.array(called, bool).reshape(targets.shape)

    def tuning(self, outputs: np.ndarray, targets: np.ndarray) -> Tuning:
        curves = {}
        for name, truth, logits in zip(self.classes, targets.T, outputs.T, strict=True):
            if curve := threshold_curve(truth[truth != UNKNOWN] == 1, logits[truth != UNKNOWN]):
                curves[name] = curve
        return Tuning(self.loss_by_temperature(outputs, targets), findings=curves)
