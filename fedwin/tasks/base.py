"""What a task provides, and the criterion through which a method uses its loss."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedwin.data import Site
from fedwin.data.augmentation import Device
from fedwin.nn import symmetric_kl
from fedwin.tasks.decision import Decision, Tuning
from fedwin.tasks.scores import Columns, Scores, ScoreTable, score

SEPARATOR = "|"  # between the findings or structures of a prediction
TINY = 1e-30  # keeps a logarithm finite

Loss = Callable[[Tensor, Tensor], Tensor]  # of logits and targets


@dataclass(frozen=True)
class Criterion:
    """A batch's losses, for a method to combine: `criterion(logits)` is the task loss."""

    task: Loss
    consistency: Callable[[Tensor, Tensor], Tensor]
    targets: Tensor
    second: Tensor | None = None  # with `data.augment.twice`, the batch's images under a second draw

    def __call__(self, logits: Tensor) -> Tensor:
        return self.task(logits.float(), self.targets)


class Task(ABC):
    """What is learnt of an image. `classes` are the federation's, in the order of the model's outputs."""

    name: str  # as in `task=`
    metric: str  # the headline, which chooses the round
    unit = "image"  # what a row of a site is
    output = "probabilities"  # the name of what `activated` gives, in an exported graph
    positive: int | None = None  # the index of the positive class, where there are two and it is known

    def __init__(self, classes: list[str]) -> None:
        self.classes = classes

    @property
    def positive_class(self) -> str | None:
        return None if self.positive is None else self.classes[self.positive]

    @property
    def outcomes(self) -> list[str]:
        """What a prediction gives a probability for."""
        return self.classes

    @abstractmethod
    def targets(self, site: Site) -> np.ndarray:
        """The target of each of the site's images."""

    @abstractmethod
    def known(self, targets: np.ndarray) -> np.ndarray:
        """Which images have a target that the model can be scored against."""

    def coded(self, values: np.ndarray) -> np.ndarray:
        """Targets or `probabilities` without any unit of the label's, as the network learns them."""
        return values

    def among(self, targets: np.ndarray, learnt: np.ndarray) -> np.ndarray:
        """`targets`, with those unknown that a model of only the `learnt` classes says nothing about."""
        return targets

    def reportable(self, targets: np.ndarray, min_images: int) -> np.ndarray:
        """`targets`, without any part that is known for fewer than `min_images` images."""
        return targets

    def scorable(
        self, outputs: np.ndarray, targets: np.ndarray, min_images: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """The collected outputs and the targets of the images that count."""
        targets = self.reportable(targets, min_images)
        known = self.known(targets)
        return outputs[known], targets[known]

    def loss(self, targets: np.ndarray, balance: bool, device: Device = "cpu") -> Loss:
        """The loss at a site that trains on `targets`."""
        return self.loss_with(self.prior(targets, balance).to(device), balance)

    def prior(self, targets: np.ndarray, balance: bool) -> Tensor:
        """What a site that trains on `targets` adds to its logits: [classes]."""
        return torch.zeros(len(self.classes))

    @abstractmethod
    def loss_with(self, prior: Tensor, balance: bool) -> Loss:
        """The loss, given a site's prior or each image's."""

    def consistency(self, logits: Tensor, other: Tensor) -> Tensor:
        """How far two views of the same images disagree."""
        return symmetric_kl(logits.float(), other.float())

    def activated(self, logits: Tensor) -> Tensor:
        """`probabilities` of calibrated logits, for a graph."""
        return logits.softmax(1)

    def mixed(self, first: Tensor, second: Tensor, share: Tensor) -> Tensor:
        """The logits of the mean of two models' predictions, in which the `first` has that `share`."""
        return (share * self.activated(first) + (1 - share) * self.activated(second) + TINY).log()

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
    def collect(self, batches: Iterable[Tensor], targets: np.ndarray, thorough: bool = True) -> np.ndarray:
        """Reduce batches of logits to outputs, a row an image: enough for every metric, if `thorough`."""

    @abstractmethod
    def table(
        self, outputs: np.ndarray, targets: np.ndarray, decision: Decision, columns: Columns
    ) -> ScoreTable:
        """The table of the collected outputs, with the site's own `columns`."""

    @abstractmethod
    def file_columns(self, outputs: np.ndarray, decision: Decision) -> dict[str, list[object]]:
        """The columns that the collected outputs add to a site's file of per-image scores."""

    @abstractmethod
    def read_table(self, columns: Columns) -> ScoreTable:
        """The table of such a file's columns. A damaged one raises `KeyError` or `ValueError`."""

    def mean_loss(self, outputs: np.ndarray, targets: np.ndarray) -> float | None:
        """The negative log-likelihood, with no balancing."""
        return self.table(outputs, targets, Decision(), {}).reportable(1).mean_loss()

    def score(
        self, outputs: np.ndarray, targets: np.ndarray, decision: Decision | None = None, min_images: int = 1
    ) -> Scores:
        """The headline score and the loss; with a `decision`, every other metric too."""
        table = self.table(outputs, targets, decision or Decision(), {})
        return score(table, self.metric, min_images, thorough=decision is not None)

    def tuning(self, outputs: np.ndarray, targets: np.ndarray) -> Tuning:
        """How well each candidate temperature and threshold does, if the task has any to choose."""
        return Tuning([])


class JointCriterion(Criterion):
    """For first draws followed by second ones: the mean of their task losses, plus their disagreement."""

    def __call__(self, logits: Tensor) -> Tensor:
        first, second = logits.chunk(2)
        return super().__call__(logits) + self.consistency(second, first)


def joined(images: Tensor, criterion: Criterion) -> tuple[Tensor, Criterion]:
    """Both draws in one batch, and its criterion. Without a second draw nothing changes."""
    if criterion.second is None:
        return images, criterion

    def task(logits: Tensor, targets: Tensor) -> Tensor:
        if len(logits) != 2 * len(images):  # one draw, or some of the images
            return criterion.task(logits, targets)
        first, second = map(criterion.task, logits.chunk(2), targets.chunk(2))  # a prior has a draw's rows
        return (second + first) / 2

    joint = JointCriterion(task, criterion.consistency, torch.cat([criterion.targets] * 2))
    return torch.cat([images, criterion.second]), joint


def apart(images: Tensor, criterion: Criterion) -> tuple[Tensor, Criterion]:
    """Undo `joined`, keeping what has been done to them since."""
    if not isinstance(criterion, JointCriterion):
        return images, criterion
    first, second = images.chunk(2)
    return first, Criterion(criterion.task, criterion.consistency, criterion.targets[: len(first)], second)
