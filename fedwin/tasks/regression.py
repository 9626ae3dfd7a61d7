"""One number an image, such as an age or a ratio."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Self

import numpy as np
from torch import Tensor
from torch.nn import functional

from fedwin.configs.plan import LabelScale
from fedwin.data import Site
from fedwin.errors import UserError
from fedwin.models.running import joined
from fedwin.tasks import metrics
from fedwin.tasks.base import Loss, Task
from fedwin.tasks.decision import Decision
from fedwin.tasks.scores import Columns, Metric, Reason, ScoreTable, group_means

SQUARED_WITHIN = 1.0  # deviations of the label. Further off, an error pulls no harder


@dataclass(frozen=True)
class ValueScores(ScoreTable):
    """`targets` and `predicted` are in the label's own units."""

    targets: np.ndarray
    predicted: np.ndarray
    columns: Columns
    losses: np.ndarray | None = None  # a file does not have them
    undefined: Reason = "one value only"

    def __len__(self) -> int:
        return len(self.targets)

    def metrics(self) -> dict[str, Metric]:
        errors = self.predicted - self.targets
        return {
            "r2": partial(metrics.r_squared, self.targets, self.predicted),
            "mae": lambda weights: weights.mean(np.abs(errors)),
            "bias": lambda weights: weights.mean(errors),
        }

    def mean_loss(self) -> float | None:
        return None if self.losses is None else float(self.losses.mean())

    def reportable(self, min_images: int) -> Self:
        return self

    def by_patient(self) -> Self:
        """A patient's mean prediction stands against the mean of their labels."""
        patients = self.patients()
        targets, predicted = group_means(np.c_[self.targets, self.predicted], patients).T
        first = np.unique(patients, return_index=True)[1]
        return replace(self.only(first), targets=targets, predicted=predicted)

    def gap(self) -> str | None:
        return "Every image has the same label, so R² is undefined." if np.ptp(self.targets) == 0 else None


class Regression(Task):
    """The one output is the label less `scale.mean`, over `scale.deviation`. The headline metric is R²."""

    name = "regression"
    metric = "r2"
    output = "value"

    def __init__(self, classes: list[str], scale: LabelScale) -> None:
        super().__init__(classes)
        self.scale = scale

    @property
    def outcomes(self) -> list[str]:
        return []

    def targets(self, site: Site) -> np.ndarray:
        try:
            return site.table["label"].to_numpy(np.float32, copy=True)
        except ValueError as error:
            raise UserError(f"Site {site.name} has labels that are not numbers.") from error

    def known(self, targets: np.ndarray) -> np.ndarray:
        return np.ones(len(targets), bool)

    def coded(self, values: np.ndarray) -> np.ndarray:
        return (values.astype(np.float64) - self.scale.mean) / self.scale.deviation

    def loss_with(self, prior: Tensor, balance: bool) -> Loss:
        """Huber's loss, so that neither a mistyped label nor a large rate throws the weights far."""

        def huber(logits: Tensor, targets: Tensor) -> Tensor:
            coded = (targets - self.scale.mean) / self.scale.deviation
            return functional.huber_loss(logits[:, 0].to(coded.dtype), coded, delta=SQUARED_WITHIN)

        return huber

    def consistency(self, logits: Tensor, other: Tensor) -> Tensor:
        """WIN Eq. 9 for two normal distributions of deviation 1."""
        return (logits.float() - other.float()).square().mean() / 2

    def activated(self, logits: Tensor) -> Tensor:
        return logits * self.scale.deviation + self.scale.mean

    def mixed(self, first: Tensor, second: Tensor, share: Tensor) -> Tensor:
        return share * first + (1 - share) * second

    def probabilities(self, logits: np.ndarray, decision: Decision) -> np.ndarray:
        """[N, 1]: in the place of probabilities, the values in the label's own units."""
        return logits.astype(np.float64) * self.scale.deviation + self.scale.mean

    def predicted(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        return probabilities[:, 0]

    def names(self, predicted: np.ndarray) -> list[str]:
        return [f"{value:.7g}" for value in predicted]

    def collect(self, batches: Iterable[Tensor], targets: np.ndarray, thorough: bool = True) -> np.ndarray:
        return joined(batches) if len(targets) else np.zeros((0, 1), np.float32)

    def table(
        self, outputs: np.ndarray, targets: np.ndarray, decision: Decision, columns: Columns
    ) -> ValueScores:
        losses = np.square(outputs[:, 0] - self.coded(targets)) / 2
        return ValueScores(
            targets.astype(float), self.probabilities(outputs, decision)[:, 0], columns, losses
        )

    def file_columns(self, outputs: np.ndarray, decision: Decision) -> dict[str, list[object]]:
        return {"prediction": self.probabilities(outputs, decision)[:, 0].tolist()}

    def read_table(self, columns: Columns) -> ValueScores:
        predicted = columns.pop("prediction").astype(float)
        return ValueScores(columns["label"].astype(np.float32).astype(float), predicted, columns)
