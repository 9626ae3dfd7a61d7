"""Any number of findings an image, as on a chest X-ray."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from fedwin.data import Site
from fedwin.tasks import metrics
from fedwin.tasks.base import SEPARATOR, Scores, Task, threshold_curve, withheld_metrics
from fedwin.tasks.decision import TEMPERATURES, Decision, Tuning

UNKNOWN = -1


class Multilabel(Task):
    """`classes` are the findings. A target is 1, 0 or `UNKNOWN`, which neither loss nor metrics count.

    The headline metric is the mean AUC over the findings for which it is defined.
    """

    metric = "auc"

    def targets(self, site: Site) -> np.ndarray:
        targets = np.full((len(site), len(self.classes)), UNKNOWN, np.int64)
        for index, finding in enumerate(self.classes):
            if finding in site.findings:
                targets[:, index] = site.table[finding]
        return targets

    def known(self, targets: np.ndarray) -> np.ndarray:
        return (targets != UNKNOWN).any(axis=1)

    def reportable(self, targets: np.ndarray, min_images: int) -> np.ndarray:
        return np.where((targets != UNKNOWN).sum(axis=0) >= min_images, targets, UNKNOWN)

    def prior(self, targets: np.ndarray, balance: bool) -> Tensor:
        """The site's log odds. They explain how common a finding is there, so the shared weights need not."""
        odds = torch.from_numpy(((targets == 1).sum(0) + 0.5) / ((targets == 0).sum(0) + 0.5)).float()
        return odds.log() if balance else super().prior(targets, balance)

    def loss_with(self, prior: Tensor, balance: bool) -> Callable[[Tensor, Tensor], Tensor]:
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

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        losses = np.logaddexp(0, np.where(targets == 1, -1.0, 1.0) * logits)
        return float(losses[targets != UNKNOWN].mean())

    def probabilities(self, logits: np.ndarray, decision: Decision) -> np.ndarray:
        return expit(decision.calibrated(logits, self.classes))

    def predicted(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        """Whether each image shows each finding."""
        return probabilities >= decision.cuts(self.classes)

    def names(self, predicted: np.ndarray) -> list[str]:
        return [SEPARATOR.join(self.classes[index] for index in np.flatnonzero(row)) for row in predicted]

    def score(self, logits: np.ndarray, targets: np.ndarray, decision: Decision | None = None) -> Scores:
        probabilities = self.probabilities(logits, decision or Decision())
        score = metrics.mean(
            [metrics.auc(truth, probabilities[rows, index]) for index, rows, truth in _labelled(targets)]
        )
        return Scores(
            images=len(targets),
            score=score,
            reason="one class only" if score is None else None,
            loss=self.mean_loss(logits, targets),
            metrics=self.measure(probabilities, self.predicted(probabilities, decision), targets)
            if decision
            else {},
        )

    def disclosed(self, scores: Scores, targets: np.ndarray, min_images: int) -> Scores:
        """A mean over findings goes with any of its parts, which would follow from it and the rest."""
        withheld = {
            name: None
            for index, _, truth in _labelled(targets)
            for metric in withheld_metrics(truth, min_images)
            for name in (metric, f"{metric}/{self.classes[index]}")
        }
        return replace(scores, metrics=scores.metrics | withheld) if scores.metrics else scores

    def measure(
        self, probabilities: np.ndarray, predicted: np.ndarray, targets: np.ndarray
    ) -> dict[str, float | None]:
        """Each metric's mean over findings, then `<metric>/<finding>`."""
        values: dict[str, dict[str, float | None]] = {}
        for index, rows, truth in _labelled(targets):
            chance, called = probabilities[rows, index], predicted[rows, index]
            both = np.stack([1 - chance, chance], axis=1)
            for metric, value in metrics.measure(both, called, truth, positive=1).items():
                values.setdefault(metric, {})[f"{metric}/{self.classes[index]}"] = value
        means = {metric: metrics.mean(list(each.values())) for metric, each in values.items()}
        return means | {name: value for each in values.values() for name, value in each.items()}

    def tuning(self, logits: np.ndarray, targets: np.ndarray) -> Tuning:
        curves = {
            self.classes[index]: threshold_curve(truth, logits[rows, index])
            for index, rows, truth in _labelled(targets)
        }
        return Tuning(
            loss=[self.mean_loss(logits / temperature, targets) for temperature in TEMPERATURES],
            findings={name: curve for name, curve in curves.items() if curve},
        )


def _labelled(targets: np.ndarray) -> Iterator[tuple[int, np.ndarray, np.ndarray]]:
    """Each finding's index, the rows where it is known, and whether those show it."""
    for index, column in enumerate(targets.T):
        rows = np.flatnonzero(column != UNKNOWN)
        yield index, rows, column[rows] == 1
