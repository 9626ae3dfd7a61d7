"""What a task provides: targets, a loss, probabilities and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedwin.data import Site
from fedwin.data.augmentation import Device
from fedwin.models.running import joined
from fedwin.nn import symmetric_kl
from fedwin.tasks import metrics
from fedwin.tasks.decision import MARGINS, Decision, Tuning

# Why a score is undefined. The set is closed, so that no free text leaves a hospital.
Reason = Literal["one class only", "too few images"]

# With fewer, a curve of thresholds would show where one image's score lies.
FEWEST_OF_A_CLASS = 3

SEPARATOR = "|"  # between the findings or structures of a prediction


@dataclass(frozen=True)
class Scores:
    """Aggregate metrics over one site's images. `score` is the task's headline metric."""

    images: int
    score: float | None = None
    reason: Reason | None = None
    loss: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)
    patients: int | None = None  # with `patient_score`, where they are known and there are enough
    patient_score: float | None = None


@dataclass(frozen=True)
class Criterion:
    """A batch's losses, for a method to combine: `criterion(logits)` is the task loss."""

    task: Callable[[Tensor, Tensor], Tensor]
    consistency: Callable[[Tensor, Tensor], Tensor]
    targets: Tensor
    second: Tensor | None = None  # with `data.augment.twice`, the batch's images under a second draw

    def __call__(self, logits: Tensor) -> Tensor:
        return self.task(logits.float(), self.targets)


class Task(ABC):
    """`classes` are the federation's, in the order of the model's outputs."""

    metric: str
    positive: int | None = None  # the index of the positive class, where there are two and it is known

    def __init__(self, classes: list[str], positive_class: str | None = None) -> None:
        self.classes = classes

    @property
    def positive_class(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    @abstractmethod
    def targets(self, site: Site) -> np.ndarray:
        """The target of each of the site's images."""

    @abstractmethod
    def known(self, targets: np.ndarray) -> np.ndarray:
        """Which images have a target that the model can be scored against."""

    def reportable(self, targets: np.ndarray, min_images: int) -> np.ndarray:
        """`targets`, without any part whose own metrics would rest on fewer than `min_images` images."""
        return targets

    def disclosed(self, scores: Scores, targets: np.ndarray, min_images: int) -> Scores:
        """`scores`, without any metric of a class that has fewer than `min_images` images."""
        return scores

    def collect(self, batches: Iterable[Tensor], targets: np.ndarray, thorough: bool = True) -> np.ndarray:
        """What scoring needs of batches of logits, a row an image: for every metric, if `thorough`."""
        return joined(batches) if len(targets) else np.zeros((0, len(self.classes)), np.float32)

    def scorable(
        self, outputs: np.ndarray, targets: np.ndarray, min_images: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The collected outputs and the targets of the images that count."""
        targets = self.reportable(targets, min_images)
        known = self.known(targets)
        return outputs[known], targets[known]

    def columns(self, outputs: np.ndarray, decision: Decision) -> dict[str, list[object]]:
        """The collected outputs as columns of a site's per-image scores."""
        probabilities = self.probabilities(outputs, decision)
        chances = {f"p_{name}": probabilities[:, index].tolist() for index, name in enumerate(self.classes)}
        return {"prediction": [*self.predictions(probabilities, decision)], **chances}

    def loss(
        self, targets: np.ndarray, balance: bool, device: Device = "cpu"
    ) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss of (logits, targets) at a site that trains on `targets`."""
        return self.loss_with(self.prior(targets, balance).to(device), balance)

    def prior(self, targets: np.ndarray, balance: bool) -> Tensor:
        """What a site that trains on `targets` adds to its logits: [classes]."""
        return torch.zeros(len(self.classes))

    def loss_with(self, prior: Tensor, balance: bool) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss of (logits, targets), given a site's prior or each image's."""
        return lambda logits, targets: functional.cross_entropy(logits + prior, targets)

    def consistency(self, logits: Tensor, other: Tensor) -> Tensor:
        """How far two views of the same images disagree."""
        return symmetric_kl(logits.float(), other.float())

    @abstractmethod
    def probabilities(self, logits: np.ndarray, decision: Decision) -> np.ndarray: ...

    @abstractmethod
    def predicted(self, probabilities: np.ndarray, decision: Decision) -> np.ndarray:
        """The predictions, shaped as targets are."""

    @abstractmethod
    def names(self, predicted: np.ndarray) -> list[str]:
        """The predictions as text."""

    def predictions(self, probabilities: np.ndarray, decision: Decision) -> list[str]:
        return self.names(self.predicted(probabilities, decision))

    @abstractmethod
    def mean_loss(self, logits: np.ndarray, targets: np.ndarray) -> float:
        """The negative log-likelihood, with no balancing."""

    @abstractmethod
    def score(self, logits: np.ndarray, targets: np.ndarray, decision: Decision | None = None) -> Scores:
        """The headline score and the loss; with a `decision`, every other metric too."""

    @abstractmethod
    def tuning(self, logits: np.ndarray, targets: np.ndarray) -> Tuning: ...


def withheld_metrics(
    truth: np.ndarray, min_images: int, recalls: Mapping[str, int] = metrics.OF_A_FINDING
) -> list[str]:
    """Of two classes: a small one's recall, and the metrics from which that would follow."""
    counts = {name: int((truth == index).sum()) for name, index in recalls.items()}
    small = [name for name, count in counts.items() if 0 < count < min_images]
    follows = len(small) == 1 or (bool(small) and min(counts.values()) < FEWEST_OF_A_CLASS)
    return small + ["accuracy", "balanced_accuracy"] * follows


def threshold_curve(truth: np.ndarray, margins: np.ndarray) -> list[float]:
    """The balanced accuracy at each of `MARGINS`, or nothing if either side has too few images."""
    if min(truth.sum(), (~truth).sum()) < FEWEST_OF_A_CLASS:
        return []
    return [metrics.balanced_accuracy(truth, margins >= cut) or 0.0 for cut in MARGINS]
