"""Estimates with 95% intervals, which cover the sample of patients and the choice of seeds."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from scipy.special import stdtrit

from fedwin.seeding import derive_seed
from fedwin.tasks.metrics import BY_PATIENT, Weights, largest
from fedwin.tasks.scores import ScoreTable

RESAMPLES = 2000
FEWEST_PATIENTS = 5  # with fewer, resampling says too little for an interval
_BLOCK = 4_000_000  # counts held at once

# A quantity by seed, as `resampled_metrics` gives it: on the images, then on each resample.
Draws = dict[int, np.ndarray]


@dataclass(frozen=True)
class Estimate:
    """`value` is the mean over `seeds` seeds and `sd` their sample deviation. None is undefined."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    sd: float | None = None
    seeds: int = 0
    ranks: bool = True  # False for a difference from which nothing may be concluded

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of zero, and it `ranks`. Otherwise 0."""
        if self.low is None or self.high is None or not self.ranks:
            return 0
        return int(self.low > 1e-12) - int(self.high < -1e-12)


def resampled_metrics(
    table: ScoreTable, site: str = "", resamples: int = RESAMPLES, seed: int = 0, only: str | None = None
) -> dict[str, np.ndarray]:
    """Each metric, or `only` one, as [1 + resamples]: on the images, then on each resample of the patients.

    NaN is undefined. The resamples depend only on `site`, `seed` and the number of patients, so methods
    share them.
    """
    patients = table.patients()
    count = int(patients.max(initial=-1)) + 1
    blocks = [table.measure(Weights(patients, each), only) for each in _counts(site, seed, count, resamples)]
    metrics = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    if count < FEWEST_PATIENTS:
        for values in metrics.values():
            values[1:] = np.nan
    return metrics


def patient_draws(
    table: ScoreTable, metric: str, site: str = "", resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, np.ndarray]:
    """`metric` by patient under the name `BY_PATIENT`, or nothing if no patient is known."""
    if not table.has_patients:
        return {}
    return {BY_PATIENT: resampled_metrics(table.by_patient(), site, resamples, seed, metric)[metric]}


def estimates_of(
    table: ScoreTable, site: str, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Estimate]:
    """Every metric with its interval, by the names in `Scores.metrics`."""
    metrics = resampled_metrics(table, site, resamples, seed)
    return {name: estimate({0: values}, bounded=True, most=largest(name)) for name, values in metrics.items()}


def patient_estimate(
    table: ScoreTable, metric: str, site: str, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Estimate]:
    draws = patient_draws(table, metric, site, resamples, seed)
    return {name: estimate({0: values}, bounded=True) for name, values in draws.items()}


def estimate(draws: Draws, *, bounded: bool = False, most: float = 1.0) -> Estimate:
    """The mean over seeds, and the percentile interval of its resamples plus the seeds' Student-t error.

    With one seed that is the plain percentile bootstrap; where resampling changes nothing, it is the
    t interval over seeds. `bounded` is for a score: its interval stays within 0 and `most`, and is withheld
    if it has no width, as when every image is right, because that would claim certainty. Any other
    interval, such as that of two scores' difference, stays within `most` either side of 0.
    """
    rows = np.array([values for values in draws.values() if np.isfinite(values[0])])
    if not len(rows):
        return Estimate()
    value, replicates, sd = float(rows[:, 0].mean()), rows[:, 1:].mean(axis=0), None
    if len(rows) > 1:
        sd = float(rows[:, 0].std(ddof=1))
        replicates = replicates + sd / np.sqrt(len(rows)) * _student(len(rows) - 1, len(replicates))
    defined = replicates[np.isfinite(replicates)]
    if len(defined) <= 0.975 * len(replicates):  # the undefined ones could fill a tail
        return Estimate(value, sd=sd, seeds=len(rows))
    ends = np.quantile(defined, [0.025, 0.975], method="hazen")
    low, high = ends.clip(0 if bounded else -most, most).tolist()
    if bounded and high - low < 1e-12:
        return Estimate(value, sd=sd, seeds=len(rows))
    return Estimate(value, low, high, sd, len(rows))


def mean_of(parts: Sequence[Draws]) -> Draws:
    """The unweighted mean, for the seeds at which every part is defined."""
    return {seed: np.mean([part[seed] for part in parts], axis=0) for seed in _shared_seeds(parts)}


def difference(one: Draws, other: Draws) -> Draws:
    """Paired: seed by seed, and resample by resample."""
    return {seed: one[seed] - other[seed] for seed in _shared_seeds([one, other])}


def mean_corrected_auc(aucs: Sequence[Draws], deepall: Sequence[Draws]) -> Draws:
    """The WIN paper's m-cAUC: the mean over unseen sites of the AUC divided by DeepAll's AUC there."""
    ratios = [
        {seed: own[seed] / np.where(top[seed] > 0, top[seed], np.nan) for seed in _shared_seeds([own, top])}
        for own, top in zip(aucs, deepall, strict=True)
    ]
    return mean_of(ratios)


def _shared_seeds(parts: Sequence[Draws]) -> list[int]:
    seeds = parts[0] if parts else []
    return [seed for seed in seeds if all(seed in part and np.isfinite(part[seed][0]) for part in parts)]


def _counts(site: str, seed: int, patients: int, resamples: int) -> Iterator[np.ndarray]:
    """How often each patient is drawn, [patients, resamples], in blocks of columns."""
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


@functools.cache
def _student(freedom: int, count: int) -> np.ndarray:
    """Evenly spaced quantiles of Student's t, shuffled: random draws would blur its long tails."""
    return np.random.default_rng(0).permutation(stdtrit(freedom, (np.arange(count) + 0.5) / count))
