"""The metrics, and their names.

A metric takes `Weights`, and gives a value for each of their columns, or NaN where it is undefined. So one
function gives both a site's score and its bootstrap draws. The tests compare them with scikit-learn.
"""

import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

CALIBRATION_BINS = 10

LABELS = {
    "kappa": "quadratic weighted kappa",
    "r2": "R²",
    "mae": "mean absolute error",
    "bias": "bias",
    "auc": "AUC",
    "accuracy": "accuracy",
    "balanced_accuracy": "balanced accuracy",
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "recall": "recall",
    "calibration_error": "calibration error",
    "dice": "Dice",
    "hd95": "95% Hausdorff distance",
    "hd95_mm": "95% Hausdorff distance in mm",
}
IN_MM = "hd95_mm"
BY_PATIENT = "by_patient"  # the headline metric, with each patient counted once
_RANGES = {  # of the metrics that do not run from 0 to 1
    "kappa": (-1.0, 1.0),
    "r2": (-math.inf, 1.0),
    "bias": (-math.inf, math.inf),
    **dict.fromkeys(("mae", "hd95", IN_MM), (0.0, math.inf)),
}


def label_of(name: str, positive: str | None) -> str:
    """A metric's printed name. A sensitivity or a specificity names the `positive` class that it is of."""
    if name.startswith("recall/"):
        return name.replace("/", " of ", 1)
    if positive and name in ("sensitivity", "specificity"):
        return f"{LABELS[name]} for {positive}"
    return LABELS[name]


def headings_of(names: Collection[str], metric: str, positive: str | None) -> dict[str, str]:
    """The `names` that a table shows, in order, with their headings. That by patient follows `metric`."""
    headings = {}
    recalls = sorted(name for name in names if name.startswith("recall/"))
    for name in [*LABELS, *recalls]:
        if name in names:
            headings[name] = label_of(name, positive)
            if name == metric and BY_PATIENT in names:
                headings[BY_PATIENT] = f"{LABELS[name]} by patient"
    return headings


def largest(name: str) -> float:
    """The upper bound of `<metric>` or `<metric>/<part>`."""
    return _RANGES.get(name.partition("/")[0], (0.0, 1.0))[1]


def smallest(name: str) -> float:
    """The lower bound of `<metric>` or `<metric>/<part>`."""
    return _RANGES.get(name.partition("/")[0], (0.0, 1.0))[0]


def span(name: str) -> float:
    """The furthest apart that two values of the metric can lie."""
    return largest(name) - smallest(name)


def is_possible(name: str, value: float) -> bool:
    """Whether the metric can have this value, and sums of such values stay finite."""
    return max(smallest(name), -1e100) <= value <= min(largest(name), 1e100)


@dataclass(frozen=True)
class Weights:
    """How often each image counts, in each of several resamples: as often as its patient was drawn."""

    patients: np.ndarray  # [images]: rows of `counts`
    counts: np.ndarray  # [patients, resamples]

    def only(self, images: np.ndarray) -> "Weights":
        return Weights(self.patients[images], self.counts)

    def total(self, values: np.ndarray) -> np.ndarray:
        """[resamples]: the weighted sum of the images' `values`."""
        return np.bincount(self.patients, values, len(self.counts)) @ self.counts

    def mean(self, values: np.ndarray) -> np.ndarray:
        """[resamples]: the weighted mean of the images' `values` that are not NaN."""
        defined = ~np.isnan(values)
        return _ratio(self.total(np.where(defined, values, 0)), self.total(defined))

    def sums(self, groups: np.ndarray, size: int, values: np.ndarray | float = 1.0) -> np.ndarray:
        """[size, resamples]: the weighted sum of the images' `values` in each group."""
        from scipy.sparse import csr_array

        entries = np.broadcast_to(values, groups.shape).astype(float)
        return csr_array((entries, (groups, self.patients)), shape=(size, len(self.counts))) @ self.counts


def auc(is_positive: np.ndarray, chance: np.ndarray, weights: Weights) -> np.ndarray:
    """The share of positive-negative pairs that are in order. A tie counts a half."""
    levels, level = np.unique(chance[is_positive], return_inverse=True)
    positives = weights.only(is_positive).sums(level, len(levels))
    # Half of a negative lies below the levels from its left place on, and half from its right place on.
    negatives = np.flatnonzero(~is_positive)
    places = [np.searchsorted(levels, chance[negatives], side) for side in ("left", "right")]
    below = weights.only(np.tile(negatives, 2)).sums(np.concatenate(places), len(levels) + 1, 0.5)
    if below.shape[1] == 1:
        below = below.cumsum(axis=0)
    else:  # with many columns, several times faster than cumsum
        for row in range(1, len(below)):
            below[row] += below[row - 1]
    return _ratio(np.einsum("lr,lr->r", positives, below[:-1]), positives.sum(axis=0) * below[-1])


def recall(index: int, targets: np.ndarray, predicted: np.ndarray, weights: Weights) -> np.ndarray:
    """The share of the images of the class `index` that are predicted as it."""
    members = targets == index
    return weights.only(members).mean(predicted[members] == index)


def balanced_accuracy(targets: np.ndarray, predicted: np.ndarray, weights: Weights) -> np.ndarray:
    """The mean recall of the classes that a resample has, if the images have two or more."""
    present, place = np.unique(targets, return_inverse=True)
    if len(present) < 2:
        return np.full(weights.counts.shape[1], np.nan)
    hits, members = weights.sums(place, len(present), predicted == targets), weights.sums(place, len(present))
    return mean_defined(_ratio(hits, members))


def calibration_error(targets: np.ndarray, probabilities: np.ndarray, weights: Weights) -> np.ndarray:
    """Expected calibration error of the most probable class, over equal-width bins of confidence."""
    confidence = probabilities.max(axis=1)
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    gaps = weights.sums(bins, CALIBRATION_BINS, (probabilities.argmax(axis=1) == targets) - confidence)
    return _ratio(np.abs(gaps).sum(axis=0), weights.total(np.ones(len(targets))))


def quadratic_kappa(targets: np.ndarray, predicted: np.ndarray, weights: Weights) -> np.ndarray:
    """Cohen's kappa with quadratic weights: 1 less the squared error over that of shuffled predictions."""
    spread, shift = _variance(targets, weights), weights.mean(predicted - targets)
    by_chance = np.where(spread > 0, spread + _variance(predicted, weights) + shift**2, 0)
    return np.maximum(1 - _ratio(weights.mean(np.square(predicted - targets)), by_chance), -1)


def r_squared(targets: np.ndarray, predicted: np.ndarray, weights: Weights) -> np.ndarray:
    """1 less the squared error over that of the targets' own mean. It is below 0 where that does better."""
    return 1 - _ratio(weights.mean(np.square(predicted - targets)), _variance(targets, weights))


def _variance(values: np.ndarray, weights: Weights) -> np.ndarray:
    """Exactly 0 for a resample whose values are all the same."""
    values = values - values[:1].sum()  # about one of them, so that a large mean costs no digits
    squares = weights.mean(np.square(values))
    variance = squares - weights.mean(values) ** 2
    return np.where(variance > 1e-12 * squares, variance, 0)


def mean_defined(values: Iterable[np.ndarray]) -> np.ndarray:
    """For each resample, the mean of the `values` that are not NaN."""
    rows = np.stack(list(values))
    return _ratio(np.nansum(rows, axis=0), np.isfinite(rows).sum(axis=0))


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0)


def mean(values: list[float | None]) -> float | None:
    """The mean of the values that are defined."""
    defined = [value for value in values if value is not None]
    return float(np.mean(defined)) if defined else None


def dice(truth: np.ndarray, found: np.ndarray) -> float | None:
    """The Dice coefficient of two boolean masks. It is undefined if both are empty."""
    total = np.count_nonzero(truth) + np.count_nonzero(found)
    return float(2 * np.count_nonzero(truth & found) / total) if total else None


def hausdorff95(truth: np.ndarray, found: np.ndarray, spacing: Sequence[float] | float = 1.0) -> float:
    """The 95th percentile of the distances from one outline or surface to the other, whichever way is larger.

    It is in the unit of `spacing`. If a mask is empty it is the image's diagonal, so that a miss
    cannot improve a mean.
    """
    from scipy.ndimage import binary_erosion, find_objects
    from scipy.spatial import KDTree

    if not (truth.any() and found.any()):
        return math.hypot(*np.multiply(truth.shape, spacing))
    (box,) = find_objects((truth | found).view(np.uint8))  # most of a volume lies outside it
    one, other = (np.argwhere(mask & ~binary_erosion(mask)) * spacing for mask in (truth[box], found[box]))
    both_ways = (KDTree(to, leafsize=32).query(start)[0] for start, to in ((one, other), (other, one)))
    return float(max(np.percentile(distances, 95) for distances in both_ways))
