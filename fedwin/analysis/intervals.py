"""Estimates with 95% intervals, which cover the sample of patients and the choice of seeds."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.special import stdtrit

from fedwin.analysis.bootstrap import RESAMPLES, resampled_metrics
from fedwin.analysis.patients import patient_draws
from fedwin.store.image_scores import AnyScores, read_image_scores
from fedwin.tasks import Task
from fedwin.tasks.metrics import largest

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


def site_intervals(
    path: Path, task: Task, *, site: str = "", resamples: int = RESAMPLES, seed: int = 0, min_images: int = 1
) -> dict[str, Estimate]:
    """Every metric of one site's per-image scores file, by the names in `Scores.metrics`."""
    return estimates_of(read_image_scores(path, task, min_images), site, resamples, seed)


def estimates_of(
    scores: AnyScores, site: str, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Estimate]:
    metrics = resampled_metrics(scores, site, resamples, seed)
    return {name: estimate({0: values}, bounded=True, most=largest(name)) for name, values in metrics.items()}


def patient_estimate(
    scores: AnyScores, metric: str, site: str, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Estimate]:
    draws = patient_draws(scores, metric, site, resamples, seed)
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


@functools.cache
def _student(freedom: int, count: int) -> np.ndarray:
    """Evenly spaced quantiles of Student's t, shuffled: random draws would blur its long tails."""
    return np.random.default_rng(0).permutation(stdtrit(freedom, (np.arange(count) + 0.5) / count))
