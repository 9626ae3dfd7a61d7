"""The reports' plots and heat tables."""

import base64
import io
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from PIL import Image

from fedwin.files import write_atomically
from fedwin.reports import plotting
from fedwin.reports.plotting import GREY, legend, line_style, pictures, plot_style, shortened
from fedwin.store.image_scores import AnyScores, ImageScores
from fedwin.tasks.metrics import label_of

MOST_PANELS = 12
MOST_CLASSES = 30  # a larger confusion matrix cannot be read
_RATES = np.linspace(0, 1, 201)

Lines = Mapping[str, Mapping[Any, float]]  # each line's points, x: y


@dataclass(frozen=True)
class Heat:
    """A matrix as a table. `shades` run from 0 to 1."""

    title: str
    rows: list[str]
    columns: list[str]
    texts: list[list[str]]
    shades: list[list[float]]


@dataclass(frozen=True)
class Panel:
    title: str
    x: str
    y: str
    lines: Lines
    limits: tuple[float, float] | None = None


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def keep_for_print(stem: Path, files: Mapping[str, bytes]) -> None:
    for kind in files.keys() - {"png"}:
        write_atomically(stem.with_suffix(f".{kind}"), files[kind])


def _inline(figure: Figure, keep: Path | None) -> str:
    """For the page. It is also kept in files of the stem `keep`."""
    files = pictures(figure, plotting.FOR_PRINT if keep else ["svg"])
    if keep:
        keep_for_print(keep, files)
    return data_uri(files["svg"], "svg+xml")


def thumbnail(pixels: np.ndarray, side: int = 160) -> str:
    content, image = io.BytesIO(), Image.fromarray(np.array(pixels))
    image.thumbnail((side, side))
    image.save(content, "PNG")
    return data_uri(content.getvalue(), "png")


def roc_by_class(scores: AnyScores) -> dict[str, np.ndarray]:
    """The sensitivity at each of `_RATES`, for each class or finding that has a curve."""
    if not isinstance(scores, ImageScores):
        return {}
    curves = {}
    for index in range(len(scores.classes)) if scores.positive is None else [scores.positive]:
        truth = scores.targets[:, index] if scores.multilabel else (scores.targets == index).astype(int)
        chance, truth = scores.probabilities[truth >= 0, index], truth[truth >= 0]
        if 0 < truth.sum() < len(truth):
            levels, level = np.unique(-chance, return_inverse=True)
            false, true = (np.r_[0, np.bincount(level, truth == k, len(levels)).cumsum()] for k in (0, 1))
            curves[scores.classes[index]] = np.interp(_RATES, false / false[-1], true / true[-1])
    return curves


def mean_roc(runs: Sequence[AnyScores]) -> np.ndarray | None:
    curves = [curve for scores in runs for curve in roc_by_class(scores).values()]
    return np.mean(curves, axis=0) if curves else None


@plot_style()
def roc_figure(
    panels: Mapping[str, Mapping[str, np.ndarray | None]],
    positive: str | None = None,
    keep: Path | None = None,
) -> str | None:
    """A square for each panel that has a curve. A name has one colour throughout."""
    drawn = {title: {k: v for k, v in curves.items() if v is not None} for title, curves in panels.items()}
    drawn = dict([(title, curves) for title, curves in drawn.items() if curves][:MOST_PANELS])
    if not drawn:
        return None
    names = dict.fromkeys(name for curves in drawn.values() for name in curves)
    styles = {name: line_style(index) for index, name in enumerate(names)}
    across = min(len(drawn), 4 if len(drawn) % 3 else 3)
    down, side = -(-len(drawn) // across), 2.3 if across > 2 else 3.1
    figure = Figure(figsize=(side * across + 1.7, side * down + 0.3), layout="constrained")
    for index, (title, curves) in enumerate(drawn.items()):
        axes = figure.add_subplot(down, across, index + 1, xlim=(-0.02, 1), ylim=(0, 1.02))
        axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, linestyle=":")
        for name, curve in curves.items():
            axes.plot(np.r_[0, _RATES], np.r_[0, curve], linewidth=1.4, **styles[name])
        xlabel = "1 - specificity" if positive else "false positive rate"
        axes.set(title=shortened(title), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel=xlabel)
        ylabel = label_of("sensitivity", shortened(positive)) if positive else "recall"
        axes.set_ylabel("" if index % across else ylabel)
    legend(figure, dict(list(styles.items())[:16]), loc="outside right upper")
    return _inline(figure, keep)


@plot_style()
def line_figure(panels: Sequence[Panel], order: Sequence[str] = (), keep: Path | None = None) -> str | None:
    """The panels that have a point, side by side. Names take their colours in `order`."""
    if not (panels := [panel for panel in panels if any(panel.lines.values())]):
        return None
    names = [name for panel in panels for name, points in panel.lines.items() if points]
    styles = {name: line_style(i) for i, name in enumerate(dict.fromkeys([*order, *names])) if name in names}
    figure = Figure(figsize=(4.1 * len(panels) + 1.7, 3.1), layout="constrained")
    for index, panel in enumerate(panels):
        axes = figure.add_subplot(
            1, len(panels), index + 1, title=panel.title, xlabel=panel.x, ylabel=panel.y
        )
        for name, points in panel.lines.items():
            if points:
                axes.plot([*points], [*points.values()], marker=".", linewidth=1.4, **styles[name])
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y")
        if panel.limits:
            axes.set_ylim(panel.limits)
    legend(figure, dict(list(styles.items())[:16]), loc="outside right upper")
    return _inline(figure, keep)


def confusion(title: str, scores: Sequence[AnyScores]) -> Heat | None:
    """Images by true class (rows) and predicted class, summed over runs and shaded within each row.

    Folds that train on different sites may know different classes: those of the first run count.
    """
    runs = [one for one in scores if isinstance(one, ImageScores)]
    runs = [one for one in runs if one.classes == runs[0].classes]
    if not runs or (size := len(classes := runs[0].classes)) > MOST_CLASSES:
        return None
    targets, predicted = (np.concatenate([getattr(s, key) for s in runs]) for key in ("targets", "predicted"))
    if runs[0].multilabel:
        columns = ["found", "missed", "false alarm", "cleared"]
        pairs = [[(1, 1), (1, 0)], [(0, 1), (0, 0)]]
        cells = [[((targets == truth) & (predicted == said)).sum(0) for truth, said in two] for two in pairs]
        counts = np.array(cells).transpose(2, 0, 1)
    else:
        columns = classes
        counts = np.bincount(targets * size + predicted, minlength=size * size).reshape(size, 1, size)
    shades = (counts / np.maximum(counts.sum(axis=2, keepdims=True), 1)).reshape(size, -1)
    return Heat(title, classes, columns, counts.reshape(size, -1).astype(str).tolist(), shades.tolist())
