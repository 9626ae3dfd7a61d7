"""From logits to a decision, and how the server chooses one from training sites' aggregates."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.special import expit

from fedwin.tasks.scores import FEWEST_OF_A_CLASS

# The candidates that training sites score, in aggregate, for the server to choose from.
TEMPERATURES = np.geomspace(0.25, 4, 17)
MARGINS = np.linspace(-4, 4, 17)  # thresholds, as the positive class's logit less the other's


@dataclass(frozen=True)
class Decision:
    """Probabilities come from `logits / temperature + offsets`, and predictions from the thresholds.

    `threshold` is the positive class's, of two. `thresholds` has one for each finding; or, with no
    positive class, the class wins whose probability is the highest multiple of its own. An image
    whose distance from the training images is above `unfamiliar_above` is flagged.
    """

    threshold: float = 0.5
    temperature: float = 1.0
    thresholds: dict[str, float] = field(default_factory=dict)
    offsets: dict[str, float] = field(default_factory=dict)
    unfamiliar_above: float | None = None

    def __post_init__(self) -> None:
        if not all(0 <= value <= 1 for value in (self.threshold, *self.thresholds.values())):
            raise ValueError("a threshold must be from 0 to 1")
        if not 1e-3 <= self.temperature <= 1e3:
            raise ValueError("the temperature must be from 0.001 to 1000")
        if not all(map(math.isfinite, self.offsets.values())):
            raise ValueError("an offset must be finite")
        if self.unfamiliar_above is not None and not 0 <= self.unfamiliar_above < math.inf:
            raise ValueError("unfamiliar_above must be 0 or more")

    def calibrated(self, logits: np.ndarray, classes: list[str]) -> np.ndarray:
        offsets = np.array([self.offsets.get(name, 0.0) for name in classes])
        return logits.astype(np.float64) / self.temperature + offsets

    def cuts(self, classes: list[str]) -> np.ndarray:
        return np.array([self.thresholds.get(name, self.threshold) for name in classes])


@dataclass(frozen=True)
class Tuning:
    """What a training site says of its validation images, so that the server can choose a `Decision`."""

    loss: list[float]  # at each of TEMPERATURES; masks have none
    balanced_accuracy: list[float] = field(default_factory=list)  # at each of MARGINS, for two classes
    findings: dict[str, list[float]] = field(default_factory=dict)  # for each finding, or each of two classes

    def problem(self) -> str | None:
        curves = [*filter(None, [self.balanced_accuracy]), *self.findings.values()]
        if len(self.loss) not in (0, len(TEMPERATURES)) or any(
            len(curve) != len(MARGINS) for curve in curves
        ):
            return "it scored other thresholds than those asked for"
        if not all(0 <= value <= 1 for curve in curves for value in curve):
            return "it sent a score outside 0 to 1"
        if not all(0 <= value < 1e30 for value in self.loss):
            return "it sent an impossible loss"
        return None


def threshold_curve(truth: np.ndarray, margins: np.ndarray) -> list[float]:
    """The balanced accuracy at each of `MARGINS`, or nothing if either side has too few images."""
    if min(truth.sum(), (~truth).sum()) < FEWEST_OF_A_CLASS:
        return []
    called = margins[:, None] >= MARGINS
    return ((called[truth].mean(axis=0) + (~called[~truth]).mean(axis=0)) / 2).tolist()


def decide(tunings: list[Tuning], classes: Sequence[str] = ()) -> Decision:
    """The temperature and thresholds that do best in the unweighted mean over sites.

    Ties go to the candidate nearest to no change.
    """
    losses = [tuning.loss for tuning in tunings if tuning.loss]
    temperature = float(TEMPERATURES[_best(-np.mean(losses, axis=0))]) if losses else 1.0

    def threshold(curves: list[list[float]]) -> float:
        margin = MARGINS[_best(np.mean(curves, axis=0))] if curves else 0.0
        return float(expit(margin / temperature))

    by_finding = {name: [t.findings[name] for t in tunings if name in t.findings] for name in classes}
    return Decision(
        threshold=threshold([tuning.balanced_accuracy for tuning in tunings if tuning.balanced_accuracy]),
        temperature=temperature,
        thresholds={name: threshold(curves) for name, curves in by_finding.items() if curves},
    )


def _best(values: np.ndarray) -> int:
    tied = np.flatnonzero(values >= values.max() - 1e-9)
    return int(tied[np.abs(tied - len(values) // 2).argmin()])
