"""One grade an image, on a scale where a near miss is better than a far one."""

from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwin.tasks import metrics
from fedwin.tasks.base import Loss
from fedwin.tasks.classification import Classification, ImageScores
from fedwin.tasks.decision import Tuning

_EXCLUDED = -1e4  # the log-probability of a grade on the other side of a cut


class GradeScores(ImageScores):
    """A grade's number is its place in `classes`, so neighbours are one apart whatever their names."""

    def metrics(self) -> dict[str, Any]:
        targets, predicted = self.targets, self.predicted
        return {
            "kappa": partial(metrics.quadratic_kappa, targets, predicted),
            "mae": lambda weights: weights.mean(np.abs(predicted - targets)),
            "accuracy": lambda weights: weights.mean(predicted == targets),
            "balanced_accuracy": partial(metrics.balanced_accuracy, targets, predicted),
        }

    def class_counts(self) -> dict[str, dict[str, int]]:
        return {}


class Ordinal(Classification):
    """`classes` are the grades, from the lowest. The headline metric is quadratic weighted kappa.

    The most probable grade is predicted. The rounded mean has less squared error, but it shuns both ends of
    the scale, and kappa punishes that.
    """

    name = "ordinal"
    table_type = GradeScores

    def __init__(self, classes: list[str]) -> None:
        super().__init__(classes)
        self.metric, self.positive = "kappa", None

    def loss_with(self, prior: Tensor, balance: bool) -> Loss:
        """The log loss of "the grade is above k", summed over k.

        Probability that lies d grades from the truth is on the wrong side of d cuts.
        """

        def over_cuts(logits: Tensor, targets: Tensor) -> Tensor:
            grades = torch.arange(len(self.classes), device=logits.device)
            cuts = grades[:-1, None]
            on_true_side = (grades > cuts) == (targets[:, None, None] > cuts)  # [N, cuts, grades]
            chances = (logits + prior).log_softmax(1)[:, None]
            return -torch.where(on_true_side, chances, _EXCLUDED).logsumexp(2).sum(1).mean()

        return over_cuts

    def tuning(self, outputs: np.ndarray, targets: np.ndarray) -> Tuning:
        return Tuning(self.loss_by_temperature(outputs, targets))
