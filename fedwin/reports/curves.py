"""The ROC curve, the precision-recall curve and the reliability diagram, each as a section of a page."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedwin.reports.page import Section
from fedwin.reports.plotting import MOST_PANELS, Curve, print_files, shortened, square_figure
from fedwin.tasks.evidence import Countable, Counts
from fedwin.tasks.metrics import CALIBRATION_BINS, label_of

STEMS = ("roc", "precision_recall", "reliability")  # of the figures' files
GRID = np.linspace(0, 1, 201)  # the false positive rates, or the recalls, at which curves are averaged
BIN_IMAGES = 15  # a reliability diagram has fewer bins, down to two, rather than smaller ones


class Readings(NamedTuple):
    """What a model says of one class or finding, image by image, in any order."""

    truth: np.ndarray  # whether the image has it
    chance: np.ndarray
    called: tuple[int, int] | None  # the images that the model gave it, rightly and wrongly, if known


Panels = Mapping[str, Mapping[str, Sequence[Readings]]]  # by panel and line: what the line is the mean of


def readings_by_class(scores: Countable) -> dict[str, Readings]:
    """Return those of each class or finding that has a curve. A real site's are stand-ins for its counts."""
    counts = scores.counts()
    return {name: Readings(*curve.images(), _called(counts, name)) for name, curve in counts.curves.items()}


def _called(counts: Counts, name: str) -> tuple[int, int] | None:
    """Read `Readings.called` from the confusion matrix, unless a cell that it needs is withheld."""
    if not counts.matrix:
        return None
    index, cells = counts.classes.index(name), np.array(counts.matrix, float)
    if counts.multilabel:
        right, wrong = cells[index, [0, 2]]
    else:
        right, wrong = cells[index, index], np.delete(cells[:, index], index).sum()
    return None if np.isnan(right + wrong) else (int(right), int(wrong))


def roc(runs: Sequence[Readings]) -> Curve:
    """Return the mean sensitivity at each false positive rate, and the mean operating point."""
    from sklearn.metrics import roc_curve

    heights = [np.interp(GRID, *roc_curve(one.truth, one.chance)[:2]) for one in runs]
    return Curve(np.r_[0, GRID], np.r_[0, np.mean(heights, axis=0)], _ring(runs, "alarms", "recall"))


def precision_recall(runs: Sequence[Readings]) -> Curve:
    """Return the mean precision where each recall is first reached, with the operating point."""
    from sklearn.metrics import precision_recall_curve

    heights = []
    for one in runs:
        precision, recall, _ = precision_recall_curve(one.truth, one.chance)
        precision, recall = precision[-2::-1], recall[-2::-1]  # by rising recall, less the point of no image
        heights.append(precision[np.searchsorted(recall, np.maximum(GRID - 1e-9, 1e-9))])
    return Curve(GRID, np.mean(heights, axis=0), _ring(runs, "recall", "precision"))


def _ring(runs: Sequence[Readings], *rates: str) -> tuple[float, float] | None:
    """Return the mean of two rates at the model's own decisions, if every run has them."""
    points = []
    for one in runs:
        right, wrong = one.called or (np.nan, np.nan)
        found = {
            "recall": right / one.truth.sum(),
            "alarms": wrong / (~one.truth).sum(),
            "precision": right / (right + wrong or np.nan),
        }
        points.append([found[rate] for rate in rates])
    x, y = np.mean(points, axis=0)
    return None if np.isnan(x + y) else (x, y)


def reliability(runs: Sequence[Readings]) -> Curve:
    """Return the mean probability and the share of positives in equally full bins of all the readings."""
    from sklearn.calibration import calibration_curve

    truth, chance = np.concatenate([one.truth for one in runs]), np.concatenate([one.chance for one in runs])
    bins = int(np.clip(len(runs[0].truth) // BIN_IMAGES, 2, CALIBRATION_BINS))
    observed, predicted = calibration_curve(truth, chance, n_bins=bins, strategy="quantile")
    return Curve(predicted, observed, marker=".")


def site_sections(scores: Mapping[str, Countable], positive: str | None) -> list[Section]:
    """Show one model's curves at these sites. With a positive class the sites share one panel."""
    sites = {name: readings_by_class(scores[name]) for name in list(scores)[:MOST_PANELS]}
    if positive is not None:
        return curve_sections({"": {name: [*own.values()] for name, own in sites.items()}}, positive)
    panels = {site: {name: [one] for name, one in own.items()} for site, own in sites.items()}
    return curve_sections(panels, None, "Each class or finding is set against the rest.")


def curve_sections(
    panels: Panels, positive: str | None, note: str = "", where: str = "", folder: Path | None = None
) -> list[Section]:
    """Draw the three figures, and write them for print into any `folder`. `where` ends each title."""
    of = f" {shortened(positive)}" if positive else ""
    recall = label_of("sensitivity", shortened(positive)) if positive else "recall"
    kinds = [
        (
            "ROC curves",
            roc,
            ("1 - specificity" if positive else "false positive rate", recall),
            "A ring marks the operating point: where the model's own decisions lie.",
        ),
        (
            "Precision-recall curves",
            precision_recall,
            (recall, "precision"),
            "A ring marks the operating point. Precision depends on how common the class is at the site.",
        ),
        (
            "Reliability diagrams",
            reliability,
            (f"predicted probability{f' of{of}' if of else ''}", f"share that is{of or ' positive'}"),
            "Each point is one of several equally large sets of images, sorted by probability. Under the "
            "diagonal, the probabilities are too high.",
        ),
    ]
    sections = []
    for stem, (title, draw, labels, meaning) in zip(STEMS, kinds, strict=True):
        curves = {
            panel: {name: draw(runs) for name, runs in lines.items() if runs}
            for panel, lines in panels.items()
        }
        files = print_files(folder / stem) if folder else []
        picture = square_figure(curves, *labels, files, diagonal=draw is not precision_recall)
        sections.append(Section(title + where, picture=picture, note=f"{meaning} {note}".strip()))
    return sections
