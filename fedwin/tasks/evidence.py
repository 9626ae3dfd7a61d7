"""What a report needs of a site besides its scores, and the rules that keep small counts out of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Protocol, Self

import numpy as np
from pydantic import Field

MOST_STEPS = 50  # of a curve that leaves a site
STEPS_A_DEVIATION = 16  # to which a draw is rounded

Tally = Annotated[int, Field(ge=0, le=10**9)]
Name = Annotated[str, Field(max_length=1000)]


def is_small(count: int, least: int) -> bool:
    return 0 < abs(count) < least


def without_small(counts: Sequence[int], least: int) -> list[int | None]:
    """Return the parts of a known total, with None for each that is withheld.

    Those are the small ones, and then the smallest others until what is withheld adds up to `least`.
    """
    stated: list[int | None] = [*counts]
    hidden = 0
    for place in sorted(range(len(counts)), key=counts.__getitem__):
        if counts[place] and (is_small(counts[place], least) or is_small(hidden, least)):
            stated[place], hidden = None, hidden + counts[place]
    # A zero beside them would tell which cells they are in.
    return [count or None for count in stated] if hidden else stated


@dataclass(frozen=True)
class Curve:
    """One class against the rest, in steps from the highest probability down.

    A step has its images' mean probability, and the number that are and are not of the class.
    """

    steps: list[tuple[Annotated[float, Field(ge=0, le=1)], Tally, Tally]]

    @classmethod
    def of(cls, truth: np.ndarray, chance: np.ndarray, called: np.ndarray, least: int = 1) -> Self | None:
        """Count a step for each probability or, if `least` is above 1, for each range that has no small cell.

        `called` are the images that the model gave the class. There is no curve without `least` of each kind.
        """
        if min(truth.sum(), (~truth).sum()) < least:
            return None
        levels, level = np.unique(-chance, return_inverse=True)
        counts = np.stack([np.bincount(level[rows], minlength=len(levels)) for rows in (truth, ~truth)], 1)
        means = -levels
        if least > 1:
            starts = _starts(counts, [int((called & rows).sum()) for rows in (truth, ~truth)], least)
            sums = np.add.reduceat(means * counts.sum(axis=1), starts)
            counts = np.add.reduceat(counts, starts)
            means = (sums / counts.sum(axis=1)).round(3)
        return cls(list(zip(means.tolist(), *counts.T.tolist(), strict=True)))

    def mirrored(self) -> "Curve":
        """Return the curve of the other of two classes."""
        return Curve([(1 - chance, others, own) for chance, own, others in reversed(self.steps)])

    def images(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the truth and the probability of stand-in images that have this curve."""
        chances, *counts = (np.array(column) for column in zip(*self.steps, strict=True))
        truth = np.repeat([True, False], [count.sum() for count in counts])
        return truth, np.concatenate([chances.repeat(count) for count in counts])


def _starts(counts: np.ndarray, called: list[int], least: int) -> list[int]:
    """Choose the levels at which steps begin.

    Neither kind's count above a cut may be near its count above the last cut, its total, or its count among
    the `called`, which a confusion matrix or a sensitivity tells: the difference would be a small cell.
    """
    above, totals = counts.cumsum(axis=0).tolist(), counts.sum(axis=0).tolist()
    starts, last = [0], [0, 0]
    for place, now in enumerate(above[:-1], 1):
        near = any(
            is_small(count - before, least)
            or is_small(total - count, least)
            or (0 < count < total and is_small(count - said, least))
            for count, before, total, said in zip(now, last, totals, called, strict=True)
        )
        if not near and (sum(now) - sum(last)) * MOST_STEPS >= sum(totals):
            starts.append(place)
            last = now
    return starts


@dataclass(frozen=True)
class Counts:
    """The counts behind a site's curves and its confusion matrix.

    `matrix` has a row for each of `classes`, or none. Its columns are the classes that the model said or, if
    `multilabel`, the images found, missed, falsely alarmed at and cleared. None is withheld.
    """

    classes: list[Name] = field(default_factory=list)
    multilabel: bool = False
    curves: dict[Name, Curve] = field(default_factory=dict)
    matrix: list[list[Tally | None]] = field(default_factory=list)

    def counts(self) -> Self:
        return self


class Countable(Protocol):
    """A site's table of per-image scores, or the `Counts` that it sent in that table's place."""

    def counts(self) -> Counts: ...


@dataclass(frozen=True)
class Drawn:
    """A metric's `value`, and its bootstrap draws: each a signed byte, in `step`s from the value.

    Exact draws could be solved for each patient's part, even under secret weights.
    """

    value: float
    step: Annotated[float, Field(ge=0, le=1e100)] = 0.0
    draws: Annotated[str, Field(pattern=r"^([0-9a-f]{2})*$")] = ""

    @classmethod
    def of(cls, values: np.ndarray) -> Self:
        """Round `values`, which are the metric and then its draws. Too many undefined ones leave no draws."""
        value, offsets = float(values[0]), values[1:] - values[0]
        if np.isfinite(offsets).mean() <= 0.975:
            return cls(value)
        offsets = np.nan_to_num(offsets)  # how often a class is not drawn would tell its size
        # R² has no lower bound, and a few wild draws must not round all the others to one value.
        reach = np.ptp(np.quantile(offsets, [0.025, 0.975])) / 2
        deviation = min(offsets.std(), reach) if reach > 1e-12 else offsets.std()
        step = float(f"{deviation / STEPS_A_DEVIATION:.2g}") if deviation > 1e-12 else 0.0
        rounded = (offsets / (step or np.inf)).round().clip(-127, 127)
        return cls(value, step, rounded.astype(np.int8).tobytes().hex())

    def values(self, resamples: int) -> np.ndarray:
        """Return [1 + resamples]: the metric, and then its draws, which are NaN where there are none."""
        found = np.full(1 + resamples, np.nan)
        offsets = np.frombuffer(bytes.fromhex(self.draws), np.int8)[:resamples]
        found[: 1 + len(offsets)] = self.value + self.step * np.r_[0, offsets]
        return found


@dataclass(frozen=True)
class Group:
    """The headline metric over the images that have one value in a column."""

    images: Tally
    score: Drawn


@dataclass(frozen=True)
class Evidence:
    """What a real site sends with its final scores. Two with one `pairing` have the same resamples."""

    pairing: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    metrics: dict[Name, Drawn] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    groups: dict[Name, dict[Name, Group]] = field(default_factory=dict)  # by column, and by value

    def problem(self, classes: list[str], images: int) -> str | None:
        """Say why these cannot be the counts of so many images of a run with these classes."""
        counts, width = self.counts, 4 if self.counts.multilabel else len(classes)
        fits = (
            counts.classes in ([], classes)
            and counts.curves.keys() <= set(counts.classes)
            and len(counts.matrix) in (0, len(counts.classes))
            and all(len(row) == width for row in counts.matrix)
        )
        for curve in counts.curves.values():
            own, others = (sum(step[kind] for step in curve.steps) for kind in (1, 2))
            fits = fits and own > 0 and others > 0 and own + others <= images
        return None if fits else "it sent impossible counts for its curves or its confusion matrix"
