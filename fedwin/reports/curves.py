"""The learning-curve plot."""

import csv
import io
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedwin.errors import UserError
from fedwin.files import plain_cell, read_small, write_atomically
from fedwin.reports.plotting import COLOURS, picture, plot_style
from fedwin.store.checkpoint import Measurement
from fedwin.store.run_folder import RunFolder
from fedwin.tasks.metrics import LABELS


def read_history(folder: RunFolder) -> list[Measurement]:
    """The rows of the run's `metrics.csv`."""
    path = folder.path / "metrics.csv"
    try:
        with io.StringIO(read_small(path, 2**30).decode(errors="surrogateescape"), newline="") as file:
            return [
                Measurement(int(number), plain_cell(site), view, metric, float(value) if value else None)
                for number, site, view, metric, value in list(csv.reader(file))[1:]
            ]
    except OSError as error:
        raise UserError(f"Cannot read {path}: {error.strerror}.") from error
    except (ValueError, csv.Error) as error:
        raise UserError(
            f"{path} is damaged: its columns are not {', '.join(Measurement._fields)}."
        ) from error


def mean_by_round(history: list[Measurement], metric: str, view: str = "") -> dict[int, float]:
    values: dict[int, list[float]] = defaultdict(list)
    for row in history:
        if (row.metric, row.view) == (metric, view) and row.value is not None:
            values[row.round].append(row.value)
    return {number: float(np.mean(values[number])) for number in sorted(values)}


def learning_curves(history: list[Measurement], metric: str, selected_round: int) -> Figure:
    """Training loss and validation score by round: a thin line a site, and their mean."""
    figure = Figure(figsize=(9, 3.6))
    loss, score = figure.subplots(
        1, 2, gridspec_kw={"left": 0.07, "right": 0.98, "bottom": 0.14, "top": 0.86}
    )
    _draw(loss, history, "train_loss", "", "#555555", "mean over training sites")
    _draw(score, history, metric, "site", COLOURS[1], "site view")
    _draw(score, history, metric, "unseen", COLOURS[0], "unseen view (chooses the round)")
    score.axvline(selected_round, color="black", linestyle=":", linewidth=1, label="round kept")
    loss.set(title="Training", ylabel="loss")
    score.set(title="Validation at the training sites", ylabel=LABELS[metric])
    for axes in (loss, score):
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        if axes.get_legend_handles_labels()[0]:
            axes.legend()
    return figure


@plot_style()
def write_curves(folder: RunFolder) -> bytes:
    """Write `learning_curve.png`, and return its content."""
    summary = folder.summary()
    figure = learning_curves(read_history(folder), summary["metric"], summary["selected_round"])
    if summary["synthetic"]:
        figure.suptitle("Synthetic data")
    content = picture(figure, "png")
    write_atomically(folder.path / "learning_curve.png", content)
    return content


def _draw(axes: Axes, history: list[Measurement], metric: str, view: str, colour: str, label: str) -> None:
    sites: dict[str, dict[int, float]] = defaultdict(dict)
    for row in history:
        if (row.metric, row.view) == (metric, view) and row.value is not None:
            sites[row.site][row.round] = row.value
    for values in sites.values():
        axes.plot(list(values), list(values.values()), color=colour, linewidth=0.6, alpha=0.25)
    if means := mean_by_round(history, metric, view):
        axes.plot(list(means), list(means.values()), color=colour, linewidth=2, marker=".", label=label)
