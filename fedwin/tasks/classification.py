"""One class an image."""

from dataclasses import replace

import numpy as np
import torch
from scipy.special import log_softmax, softmax
from torch import Tensor

from fedwin.data import Site, default_positive, match_classes
from fedwin.errors import UserError
from fedwin.tasks import metrics
from fedwin.tasks.base import Scores, Task, threshold_curve, withheld_metrics
from fedwin.tasks.decision import TEMPERATURES, Decision, Tuning


class Classification(Task):
    """The headline metric is AUC for two classes, and balanced accuracy for more.

    Of two classes of which neither is known to be the positive one, each has a threshold and a recall.
    """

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
        return targets >= 0

    def prior(self, targets: np.ndarray, balance: bool) -> Tensor:
        """The site's log class prior. It explains its mix of classes, so the shared weights need not."""
        counts = torch.bincount(torch.from_numpy(targets), minlength=len(self.classes)) + 0.5
        return (counts / counts.sum()).log() if balance else super().prior(targets, balance)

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

    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        log_probabilities = log_softmax(logits.astype(np.float64), axis=1)
        return float(-log_probabilities[np.arange(len(targets)), targets].mean())

    def score(self, logits: np.ndarray, targets: np.ndarray, decision: Decision | None = None) -> Scores:
        probabilities = self.probabilities(logits, decision or Decision())
        predicted = self.predicted(probabilities, decision or Decision())
        if len(self.classes) > 2:
            score = metrics.balanced_accuracy(targets, predicted)
        else:
            ranked = 1 if self.positive is None else self.positive
            score = metrics.auc(targets == ranked, probabilities[:, ranked])
        return Scores(
            images=len(targets),
            score=score,
            reason="one class only" if score is None else None,
            loss=self.mean_loss(logits, targets),
            metrics=self.measure(probabilities, predicted, targets) if decision else {},
        )

    def disclosed(self, scores: Scores, targets: np.ndarray, min_images: int) -> Scores:
        if len(self.classes) > 2 or not scores.metrics:
            return scores
        withheld = withheld_metrics(
            targets == 1, min_images, metrics.recall_names(self.classes, self.positive)
        )
        return replace(scores, metrics=scores.metrics | dict.fromkeys(withheld))

    def measure(
        self, probabilities: np.ndarray, predicted: np.ndarray, targets: np.ndarray
    ) -> dict[str, float | None]:
        return metrics.measure(probabilities, predicted, targets, self.positive, self.classes)

    def tuning(self, logits: np.ndarray, targets: np.ndarray) -> Tuning:
        loss = [self.mean_loss(logits / temperature, targets) for temperature in TEMPERATURES]
        if len(self.classes) > 2:
            return Tuning(loss)
        curves = [threshold_curve(targets == own, logits[:, own] - logits[:, 1 - own]) for own in range(2)]
        if self.positive is not None:
            return Tuning(loss, curves[self.positive])
        return Tuning(loss, findings=dict(zip(self.classes, curves, strict=True)) if curves[0] else {})
