"""Every metric of a site, on its images and on resamples of its patients.

A resample is a column of counts, one for each patient. Every metric is a function of weighted sums, so a
sparse product gives it for all resamples at once. `fedwin.tasks.metrics` is the slow reference.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from scipy import sparse

from fedwin.seeding import derive_seed
from fedwin.store.image_scores import AnyScores, MaskScores
from fedwin.tasks.metrics import CALIBRATION_BINS, recall_names

RESAMPLES = 2000
FEWEST_PATIENTS = 5  # with fewer, resampling says too little for an interval
_BLOCK = 4_000_000  # counts held at once


def resampled_metrics(
    scores: AnyScores, site: str = "", resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, np.ndarray]:
    """Each metric as [1 + resamples]: on the images themselves, then on each resample. NaN is undefined.

    The resamples depend only on `site`, `seed` and the number of patients, so methods share them.
    """
    patients = scores.patients()
    count = int(patients.max(initial=-1)) + 1
    blocks = [weighted_metrics(scores, patients, counts) for counts in _counts(site, seed, count, resamples)]
    metrics = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    if count < FEWEST_PATIENTS:
        for values in metrics.values():
            values[1:] = np.nan
    return metrics


def weighted_metrics(scores: AnyScores, patients: np.ndarray, counts: np.ndarray) -> dict[str, np.ndarray]:
    """Each metric, for each column of `counts`: [patients, resamples]."""
    if isinstance(scores, MaskScores):
        return _mask_means(scores.values, _Weights(patients, counts))
    if not scores.multilabel:
        arrays = scores.targets, scores.predicted, scores.probabilities
        return _one_class_each(*arrays, scores.positive, _Weights(patients, counts), scores.classes)
    findings = {}
    for index, name in enumerate(scores.classes):
        known = scores.targets[:, index] >= 0
        chance = scores.probabilities[known, index]
        arrays = scores.targets[known, index], scores.predicted[known, index], np.c_[1 - chance, chance]
        findings[name] = _one_class_each(*arrays, 1, _Weights(patients[known], counts))
    metrics = list(findings[scores.classes[0]])
    means = {metric: _mean(np.stack([one[metric] for one in findings.values()])) for metric in metrics}
    return means | {f"{metric}/{name}": one[metric] for metric in metrics for name, one in findings.items()}


class _Weights:
    def __init__(self, patients: np.ndarray, counts: np.ndarray) -> None:
        self.patients, self.counts = patients, counts

    def sums(self, groups: np.ndarray, size: int, values: np.ndarray | float = 1.0) -> np.ndarray:
        """[size, resamples]: the weighted sum of the images' `values` in each group."""
        entries = np.broadcast_to(values, groups.shape).astype(float)
        shape = (size, len(self.counts))
        return sparse.csr_array((entries, (groups, self.patients)), shape=shape) @ self.counts

    def auc(self, is_positive: np.ndarray, chance: np.ndarray) -> np.ndarray:
        """The weighted share of positive-negative pairs that are in order. A tie counts a half."""
        levels, level = np.unique(chance[is_positive], return_inverse=True)
        positives = _Weights(self.patients[is_positive], self.counts).sums(level, len(levels))
        # Half of a negative lies below the levels from its left place on, and half from its right place on.
        places = [np.searchsorted(levels, chance[~is_positive], side) for side in ("left", "right")]
        twice = _Weights(np.tile(self.patients[~is_positive], 2), self.counts)
        below = twice.sums(np.concatenate(places), len(levels) + 1, 0.5)
        for row in range(1, len(below)):  # several times faster than cumsum along this axis
            below[row] += below[row - 1]
        return _ratio(np.einsum("lr,lr->r", positives, below[:-1]), positives.sum(axis=0) * below[-1])


def _mask_means(values: dict[str, np.ndarray], weights: _Weights) -> dict[str, np.ndarray]:
    each: dict[str, dict[str, np.ndarray]] = {}
    for name, column in values.items():
        defined = np.isfinite(column).astype(int)
        total, images = weights.sums(defined, 2, np.nan_to_num(column))[1], weights.sums(defined, 2)[1]
        each.setdefault(name.partition("/")[0], {})[name] = _ratio(total, images)
    means = {metric: _mean(np.stack([*parts.values()])) for metric, parts in each.items()}
    return means | {name: found for parts in each.values() for name, found in parts.items()}


def _one_class_each(
    targets: np.ndarray,
    predicted: np.ndarray,
    probabilities: np.ndarray,
    positive: int | None,
    weights: _Weights,
    classes: Sequence[str] = (),
) -> dict[str, np.ndarray]:
    size, confidence = probabilities.shape[1], probabilities.max(axis=1)
    members, hits = weights.sums(targets, size), weights.sums(targets, size, predicted == targets)
    recalls, total = _ratio(hits, members), members.sum(axis=0)
    bins = np.minimum((confidence * CALIBRATION_BINS).astype(int), CALIBRATION_BINS - 1)
    gaps = weights.sums(bins, CALIBRATION_BINS, (probabilities.argmax(axis=1) == targets) - confidence)
    against_rest = range(size) if positive is None else [positive]
    metrics = {
        "auc": _mean(np.stack([weights.auc(targets == k, probabilities[:, k]) for k in against_rest])),
        "accuracy": _ratio(hits.sum(axis=0), total),
        "balanced_accuracy": _mean(recalls) if len(np.unique(targets)) > 1 else np.full_like(total, np.nan),
    }
    metrics |= {name: recalls[index] for name, index in recall_names(classes, positive).items()}
    return metrics | {"calibration_error": _ratio(np.abs(gaps).sum(axis=0), total)}


def _counts(site: str, seed: int, patients: int, resamples: int) -> Iterator[np.ndarray]:
    width = max(_BLOCK // max(patients, 1), 1)
    for start in range(0, resamples + 1, width):
        yield _block(derive_seed(seed, site, "bootstrap"), patients, start, min(width, resamples + 1 - start))


@functools.lru_cache(maxsize=2)
def _block(seed: int, patients: int, start: int, width: int) -> np.ndarray:
    """Columns `start` onwards. Column 0 counts each patient once."""
    drawn = np.random.default_rng([seed, start]).integers(max(patients, 1), size=(patients, width))
    flat = np.bincount((drawn * width + np.arange(width)).ravel(), minlength=patients * width)
    counts = flat.reshape(patients, width).astype(float)
    if start == 0:
        counts[:, 0] = 1
    return counts


def _ratio(above: np.ndarray, below: np.ndarray) -> np.ndarray:
    return np.divide(above, below, out=np.full(above.shape, np.nan), where=below > 0)


def _mean(values: np.ndarray) -> np.ndarray:
    """Over the rows that are defined."""
    return _ratio(np.nansum(values, axis=0), np.isfinite(values).sum(axis=0))
