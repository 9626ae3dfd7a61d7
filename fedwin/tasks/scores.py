"""The table of a site's per-image scores, its aggregates, and which of those may leave the site."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd

from fedwin.tasks.evidence import Counts
from fedwin.tasks.metrics import Weights, mean_defined

# Why a score is undefined. The set is closed, so that no free text leaves a hospital.
Reason = Literal["one class only", "one value only", "too few images"]

# With fewer, a curve of thresholds would show where one image's score lies.
FEWEST_OF_A_CLASS = 3

Columns = dict[str, np.ndarray]  # text, by heading
Metric = Callable[[Weights], np.ndarray]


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


class ScoreTable(ABC):
    """A row for each of a site's images, from which every metric is computed.

    Each task has its own dataclass of arrays. A part is a finding or a structure, which is scored by itself.
    """

    columns: Columns  # the site's own
    undefined: Reason = "one class only"  # why the headline metric can be

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def metrics(self) -> dict[str, Metric] | dict[str, dict[str, Metric]]:
        """Each metric by name or, if there are parts, by name and part."""

    @abstractmethod
    def mean_loss(self) -> float | None:
        """The mean of the images' losses, if the table has them."""

    @abstractmethod
    def reportable(self, min_images: int) -> Self:
        """The images that have a known target, without the parts that count in fewer than `min_images`."""

    @abstractmethod
    def by_patient(self) -> Self:
        """A row a patient, so that one with twenty images counts no more than one with a single image."""

    @abstractmethod
    def gap(self) -> str | None:
        """A sentence on the classes or parts of which these images say nothing, if there are any."""

    def class_counts(self) -> dict[str, dict[str, int]]:
        """The number of images behind each metric of one class: by part, or under "" if there are none."""
        return {}

    def counts(self, min_images: int = 1) -> Counts:
        """The counts behind curves and a confusion matrix, if it has any. None tells of fewer images."""
        return Counts()

    def only(self, rows: np.ndarray) -> Self:
        def taken(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: column[rows] for name, column in value.items()}
            return value[rows] if isinstance(value, np.ndarray) else value

        return type(self)(**{name: taken(value) for name, value in vars(self).items()})

    @property
    def has_patients(self) -> bool:
        return any(self.columns.get("patient", []))

    def patients(self) -> np.ndarray:
        return patient_numbers(self.columns.get("patient", [""] * len(self)))

    def measure(self, weights: Weights, only: str | None = None) -> dict[str, np.ndarray]:
        """Every metric, or `only` one. With parts it is their mean, and each has `<metric>/<part>`."""
        whole, parts = {}, dict[str, np.ndarray]()
        for name, metric in self.metrics().items():
            if only not in (None, name):
                continue
            if isinstance(metric, dict):
                each = {f"{name}/{part}": of_part(weights) for part, of_part in metric.items()}
                whole[name] = mean_defined(each.values())
                parts |= each
            else:
                whole[name] = metric(weights)
        return whole | parts

    def point_values(self, only: str | None = None) -> dict[str, float | None]:
        """As `measure`, with each image counted once. A metric that is undefined is None."""
        found = self.measure(Weights(np.zeros(len(self), int), np.ones((1, 1))), only)
        return {name: None if np.isnan(value) else float(value) for name, (value,) in found.items()}


def patient_numbers(names: Iterable[str]) -> np.ndarray:
    """Each image's patient, numbered from 0. An image of no known patient stands alone."""
    keys = [name.casefold() or row for row, name in enumerate(names)]
    return pd.factorize(np.array(keys, dtype=object))[0]


def group_means(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """The mean of each group's rows, without NaN, in the order of the groups' numbers."""
    return pd.DataFrame(values).groupby(groups.ravel()).mean().to_numpy().reshape(-1, *values.shape[1:])


def score(table: ScoreTable, metric: str, min_images: int = 1, thorough: bool = True) -> Scores:
    """The headline `metric`, also by patient if they are known, the loss and, if `thorough`, every metric.

    This decides what a site withholds: whatever rests on fewer than `min_images` images or patients. A
    metric of one class counts that class's images. A mean over parts is withheld with any of its parts,
    which would follow from it and the rest.
    """
    table = table.reportable(min_images)
    if len(table) < min_images:
        return Scores(len(table), reason="too few images")
    values = table.point_values(None if thorough else metric)
    reason = table.undefined if values[metric] is None else None
    scores = Scores(len(table), values[metric], reason, table.mean_loss())
    if not thorough:
        return scores
    for part, counts in table.class_counts().items():
        for name in _of_small_classes(counts, min_images):
            values |= dict.fromkeys([name, f"{name}/{part}"] if part else [name])
    if not reason and table.has_patients and (patients := len(set(table.patients()))) >= min_images:
        by_patient = table.by_patient().point_values(metric)[metric]
        scores = replace(scores, patients=patients, patient_score=by_patient)
    return replace(scores, metrics=values)


def _of_small_classes(counts: dict[str, int], min_images: int) -> list[str]:
    """Of two classes, the recall of a small one, and the metrics from which that would follow."""
    small = [name for name, count in counts.items() if 0 < count < min_images]
    if len(small) == 1 or (small and min(counts.values()) < FEWEST_OF_A_CLASS):
        return [*small, "accuracy", "balanced_accuracy"]
    return small
