"""What a task provides: targets, a loss, probabilities and metrics."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from torch import Tensor

from fedwin.data import Site

# Why a score is undefined. The set is closed, so that no free text leaves a hospital.
Reason = Literal["one class only", "too few images"]

# The candidates that training sites score, in aggregate, for the server to choose from.
TEMPERATURES = np.geomspace(0.25, 4, 17)
MARGINS = np.linspace(-4, 4, 17)  # thresholds, as the positive class's logit less the other's


@dataclass(frozen=True)
class Decision:
    """How logits become probabilities and a prediction. The threshold applies to two classes."""

    threshold: float = 0.5
    temperature: float = 1.0


@dataclass(frozen=True)
class Scores:
    """Aggregate metrics over one site's images. `score` is the task's headline metric."""

    images: int
    score: float | None = None
    reason: Reason | None = None
    loss: float | None = None
    metrics: dict[str, float | None] = field(default_factory=dict)


@dataclass(frozen=True)
class Tuning:
    """A site's mean loss at each of `TEMPERATURES`, and its balanced accuracy at each of `MARGINS`."""

    loss: list[float]
    balanced_accuracy: list[float] = field(default_factory=list)


@dataclass(frozen=True)
class Criterion:
    """A batch's losses, for a method to combine: `criterion(logits)` is the task loss."""

    task: Callable[[Tensor, Tensor], Tensor]
    consistency: Callable[[Tensor, Tensor], Tensor]
    targets: Tensor

    def __call__(self, logits: Tensor) -> Tensor:
        return self.task(logits.float(), self.targets)


class Task(ABC):
    """`classes` are the federation's, in the order of the model's outputs."""

    metric: str

    def __init__(self, classes: list[str], positive_class: str | None = None) -> None:
        self.classes = classes

    @abstractmethod
    def targets(self, site: Site) -> np.ndarray:
        """The target of each of the site's images."""

    @abstractmethod
    def known(self, targets: np.ndarray) -> np.ndarray:
        """Which images have a target that the model can be scored against."""

    @abstractmethod
    def loss(self, targets: Tensor, balance: bool) -> Callable[[Tensor, Tensor], Tensor]:
        """The loss of (logits, targets) at a site that trains on `targets`."""

    @abstractmethod
    def consistency(self, logits: Tensor, other: Tensor) -> Tensor:
        """How far two views of the same images disagree."""

    @abstractmethod
    def probabilities(self, logits: np.ndarray, decision: Decision) -> np.ndarray: ...

    @abstractmethod
    def predictions(self, probabilities: np.ndarray, decision: Decision) -> list[str]: ...

    @abstractmethod
    def score(self, logits: np.ndarray, targets: np.ndarray, decision: Decision | None = None) -> Scores:
        """The headline score and the loss; with a `decision`, every other metric too."""

    @abstractmethod
    def tuning(self, logits: np.ndarray, targets: np.ndarray) -> Tuning: ...


def decide(tunings: list[Tuning]) -> Decision:
    """The temperature and threshold that do best in the unweighted mean over sites.

    Ties go to the candidate nearest to no change.
    """
    if not tunings:
        return Decision()
    loss = np.mean([tuning.loss for tuning in tunings], axis=0)
    temperature = float(TEMPERATURES[_best(-loss)])
    accuracies = [tuning.balanced_accuracy for tuning in tunings if tuning.balanced_accuracy]
    margin = MARGINS[_best(np.mean(accuracies, axis=0))] if accuracies else 0.0
    return Decision(threshold=float(1 / (1 + np.exp(-margin / temperature))), temperature=temperature)


def _best(values: np.ndarray) -> int:
    tied = np.flatnonzero(values >= values.max() - 1e-9)
    return int(tied[np.abs(tied - len(values) // 2).argmin()])
