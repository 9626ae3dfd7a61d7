"""Bootstrap intervals of a site's metrics, whole and by group, and the p-values of differences."""

import functools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, pairwise
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import stdtrit

from fedwin.configs.schema import GroupBy, columns_of
from fedwin.data.labels import in_order, spellings
from fedwin.errors import UserError
from fedwin.seeding import derive_seed
from fedwin.tasks.metrics import BY_PATIENT, Weights, largest, smallest
from fedwin.tasks.scores import ScoreTable

RESAMPLES = 2000
FEWEST_PATIENTS = 5  # with fewer, resampling says too little for an interval
_BLOCK = 4_000_000  # counts held at once

# A quantity by seed, as `resampled_metrics` gives it: on the images, then on each resample.
Draws = dict[int, np.ndarray]

MOST_GROUPS = 12
BLANK, OTHERS = "(blank)", "(others)"
_IDENTIFYING = ("path", "patient", "mask")


@dataclass(frozen=True)
class Estimate:
    """`value` is the mean over `seeds` seeds and `sd` their sample deviation. None is undefined."""

    value: float | None = None
    low: float | None = None
    high: float | None = None
    sd: float | None = None
    seeds: int = 0
    ranks: bool = True  # False for a difference from which nothing may be concluded
    p: float | None = None  # of a difference: two-sided, against its being zero

    @property
    def sign(self) -> int:
        """1 or -1 if the whole interval lies on that side of zero, and it `ranks`. Otherwise 0."""
        if self.low is None or self.high is None or not self.ranks:
            return 0
        return int(self.low > 1e-12) - int(self.high < -1e-12)


UNDEFINED = Estimate()


def resampled_metrics(
    table: ScoreTable,
    site: str = "",
    resamples: int = RESAMPLES,
    seed: int = 0,
    only: str | None = None,
    rows: np.ndarray | None = None,
) -> dict[str, np.ndarray]:
    """Each metric, or `only` one, as [1 + resamples]: on the images, then on each resample of the patients.

    NaN is undefined. The resamples depend only on `site`, `seed` and the number of patients, so methods
    share them. So do groups: with `rows`, the metrics are of these images in the whole site's resamples.
    """
    patients = table.patients()
    count = int(patients.max(initial=-1)) + 1
    if rows is not None:
        table, patients = table.only(rows), patients[rows]
    blocks = [table.measure(Weights(patients, each), only) for each in _counts(site, seed, count, resamples)]
    metrics = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    if len(set(patients)) < FEWEST_PATIENTS:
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
    return estimates_from(resampled_metrics(table, site, resamples, seed))


def estimates_from(metrics: Mapping[str, np.ndarray]) -> dict[str, Estimate]:
    """The same from what `resampled_metrics` gives."""
    return {
        name: estimate({0: values}, bounded=True, least=smallest(name), most=largest(name))
        for name, values in metrics.items()
    }


def patient_estimate(
    table: ScoreTable, metric: str, site: str, resamples: int = RESAMPLES, seed: int = 0
) -> dict[str, Estimate]:
    draws = patient_draws(table, metric, site, resamples, seed)
    return {
        name: estimate({0: values}, bounded=True, least=smallest(metric)) for name, values in draws.items()
    }


def estimate(
    draws: Draws, *, bounded: bool = False, least: float = 0.0, most: float = 1.0, among: int = 1
) -> Estimate:
    """The mean over seeds, and the percentile interval of its resamples plus the seeds' Student-t error.

    With one seed that is the plain percentile bootstrap; where resampling changes nothing, it is the
    t interval over seeds. `bounded` is for a score: its interval stays within `least` and `most`, and is
    withheld if it has no width, as when every image is right, because that would claim certainty. Any
    other interval, such as that of two scores' difference, stays within their distance either side of 0,
    and has the p-value at which it would just reach 0. For a quantity picked from `among` several, both
    have Bonferroni's correction.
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
    ends = np.quantile(defined, [0.025 / among, 1 - 0.025 / among], method="hazen")
    low, high = ends.clip(*((least, most) if bounded else (least - most, most - least))).tolist()
    if bounded and high - low < 1e-12:
        return Estimate(value, sd=sd, seeds=len(rows))
    beyond = min((defined <= 1e-12).sum(), (defined >= -1e-12).sum())
    p = min(2 * among * float(beyond + 1) / (len(defined) + 1), 1.0)
    return Estimate(value, low, high, sd, len(rows), p=None if bounded else p)


def holm(differences: Sequence[Estimate]) -> list[float | None]:
    """Their p-values with Holm's correction. One that has none, or does not rank, is not counted."""
    tested = sorted(
        (one.p, place) for place, one in enumerate(differences) if one.p is not None and one.ranks
    )
    corrected: list[float | None] = [None] * len(differences)
    floor = 0.0
    for rank, (p, place) in enumerate(tested):
        corrected[place] = floor = min(max(floor, p * (len(tested) - rank)), 1.0)
    return corrected


def predictive_values(sensitivity: Draws, specificity: Draws, prevalence: float) -> tuple[Draws, Draws]:
    """The positive and the negative predictive value by Bayes' rule. That of an answer never given is NaN."""
    positive, negative = {}, {}
    for seed in _shared_seeds([sensitivity, specificity]):
        found, cleared = sensitivity[seed] * prevalence, specificity[seed] * (1 - prevalence)
        missed, alarmed = (1 - sensitivity[seed]) * prevalence, (1 - specificity[seed]) * (1 - prevalence)
        with np.errstate(invalid="ignore"):
            positive[seed], negative[seed] = found / (found + alarmed), cleared / (cleared + missed)
    return positive, negative


class Gap(NamedTuple):
    """The two groups whose scores lie furthest apart, and the difference."""

    higher: str = ""
    lower: str = ""
    size: Estimate = UNDEFINED


def widest_gap(sites: Sequence[Mapping[str, Draws]], most: float = 1.0) -> Gap:
    """Compare each two groups within the sites that have both, so that no site's ease passes for a gap.

    Only pairs that have an interval count. It allows for the widest having been picked from among them.
    """
    pairs = {}
    for one, other in combinations(dict.fromkeys(name for site in sites for name in site), 2):
        draws = mean_of([difference(s[one], s[other]) for s in sites if s.get(one) and s.get(other)])
        if (found := estimate(draws)).value is not None and found.low is not None:
            names = (one, other) if found.value >= 0 else (other, one)
            pairs[names] = abs(found.value), draws if found.value >= 0 else {s: -d for s, d in draws.items()}
    if not pairs:
        return Gap()
    names = max(pairs, key=lambda names: pairs[names][0])
    return Gap(*names, estimate(pairs[names][1], most=most, among=len(pairs)))


def mean_of(parts: Sequence[Draws]) -> Draws:
    """The unweighted mean, for the seeds at which every part is defined."""
    return {seed: np.mean([part[seed] for part in parts], axis=0) for seed in _shared_seeds(parts)}


def difference(one: Draws, other: Draws) -> Draws:
    """Paired: seed by seed, and resample by resample."""
    return {seed: one[seed] - other[seed] for seed in _shared_seeds([one, other])}


def compared(one: Draws, other: Draws, least: float) -> tuple[Estimate, Estimate, Estimate]:
    """Two scores, which cannot be under `least`, and their paired difference, on the seeds that both have."""
    gain = difference(one, other)
    first, second = (estimate({s: own[s] for s in gain}, bounded=True, least=least) for own in (one, other))
    return first, second, estimate(gain, least=least)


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
    return _drawn(seed, patients, start, width).astype(float)


@functools.lru_cache(maxsize=16)  # as bytes, so that all the blocks of some 30,000 patients fit in 64 MB
def _drawn(seed: int, patients: int, start: int, width: int) -> np.ndarray:
    """Columns `start` onwards. Column 0 counts each patient once."""
    drawn = np.random.default_rng([seed, start]).integers(max(patients, 1), size=(patients, width))
    flat = np.bincount((drawn * width + np.arange(width)).ravel(), minlength=patients * width)
    counts = flat.reshape(patients, width).astype(np.uint8)
    if start == 0:
        counts[:, 0] = 1
    return counts


@functools.cache
def _student(freedom: int, count: int) -> np.ndarray:
    """Evenly spaced quantiles of Student's t, shuffled: random draws would blur its long tails."""
    return np.random.default_rng(0).permutation(stdtrit(freedom, (np.arange(count) + 0.5) / count))


def check_column(group_by: GroupBy, columns: Iterable[str]) -> None:
    """`columns` are those of every site together."""
    usable = [name for name in dict.fromkeys(columns) if name not in _IDENTIFYING]
    for name in columns_of(group_by):
        if name in _IDENTIFYING:
            raise UserError(f"group_by={name} would identify patients. Choose from {', '.join(usable)}.")
        if name not in usable:
            raise UserError(f"group_by={name} is not a column of the data. Choose from {', '.join(usable)}.")


class Grouping:
    """The groups of one or more columns. With several, a group's name starts with its column's."""

    def __init__(self, values: Mapping[str, Sequence[str]]) -> None:
        self._values, self.column = values, " and ".join(values)
        self.names = [self.name(column, value) for column in values for value in values[column]]

    def name(self, column: str, value: str) -> str:
        return f"{column}: {value}" if len(self._values) > 1 else value

    def gaps(self, sites: Sequence[Mapping[str, Draws]], most: float = 1.0) -> dict[str, Gap]:
        """Each column's widest gap, from each site's scores by group. Blanks are no group of patients."""
        found = {}
        for column, values in self._values.items():
            names = {value: self.name(column, value) for value in values if value != BLANK}
            own = [{value: site.get(name, {}) for value, name in names.items()} for site in sites]
            found[column] = widest_gap(own, most)
        return found


class Groups(Grouping):
    """The groups that the sites' per-image scores fall into."""

    def __init__(self, group_by: GroupBy, sites: Sequence[ScoreTable]) -> None:
        check_column(group_by, (name for site in sites for name in site.columns))
        self._columns = {name: _Column(name, sites) for name in columns_of(group_by)}
        super().__init__({name: column.names for name, column in self._columns.items()})

    def rows(self, scores: ScoreTable) -> dict[str, np.ndarray]:
        """The rows of each group that has images here."""
        return {
            self.name(name, value): rows
            for name, column in self._columns.items()
            for value, rows in column.rows(scores).items()
        }

    def divide(self, scores: ScoreTable) -> dict[str, ScoreTable]:
        """The groups that have images here."""
        return {name: scores.only(rows) for name, rows in self.rows(scores).items()}


class _Column:
    """Each value is a group. Too many become quartiles if they are numbers, or else the commonest stay."""

    def __init__(self, column: str, sites: Sequence[ScoreTable]) -> None:
        self.column = column
        values = [value for site in sites for value in self._values(site)]
        filled = [value for value in values if value.strip()]
        self.group_of = spellings(filled)
        self.names = in_order(set(self.group_of.values()))
        if len(self.names) > MOST_GROUPS:
            self._merge(filled)
        if len(filled) < len(values):
            self.names.append(BLANK)

    def rows(self, scores: ScoreTable) -> dict[str, np.ndarray]:
        groups = np.array([self.group_of.get(value, BLANK) for value in self._values(scores)], dtype=object)
        return {name: np.flatnonzero(groups == name) for name in self.names if name in groups}

    def _values(self, scores: ScoreTable) -> Iterable[str]:
        return scores.columns.get(self.column, [""] * len(scores))

    def _merge(self, values: list[str]) -> None:
        numbers = pd.to_numeric(pd.Series(values, dtype=object), errors="coerce").to_numpy(float)
        finite = numbers[np.isfinite(numbers)]
        if len(np.unique(finite)) > MOST_GROUPS:
            edges = np.unique(np.quantile(finite, [0, 0.25, 0.5, 0.75, 1], method="inverted_cdf"))
            texts = [f"{edge:g}" for edge in edges]
            if len(set(texts)) < len(texts) or abs(edges).max() >= 1e6:  # six digits do not tell dates apart
                texts = [np.format_float_positional(edge, trim="-") for edge in edges]
            self.names = [f"over {low} to {high}" for low, high in pairwise(texts)]
            self.names[0] = self.names[0].removeprefix("over ")
            places = np.searchsorted(edges[1:-1], numbers)
            self.group_of = {
                value: self.names[place] if np.isfinite(number) else OTHERS
                for value, number, place in zip(values, numbers, places, strict=True)
            }
        else:
            top = dict(Counter(self.group_of[value] for value in values).most_common(MOST_GROUPS - 1))
            self.names = in_order(top)
            self.group_of = {value: name if name in top else OTHERS for value, name in self.group_of.items()}
        if OTHERS in self.group_of.values():
            self.names.append(OTHERS)
