"""The learning-curve plot."""

import io
from collections import defaultdict

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedwin.files import write_atomically
from fedwin.results.checkpoint import Measurement, load_checkpoint
from fedwin.results.run_folder import RunFolder
from fedwin.tasks.metrics import LABELS


def learning_curves(history: list[Measurement], metric: str, selected_round: int) -> Figure:
    """Training loss and validation score by round: a thin line a site, and their mean."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    loss, score = figure.subplots(1, 2)
    _draw(loss, history, "train_loss", "", "#555555", "mean over training sites")
    _draw(score, history, metric, "site", "#e08214", "site view")
    _draw(score, history, metric, "unseen", "#2166ac", "unseen view (chooses the round)")
    score.axvline(selected_round, color="black", linestyle=":", linewidth=1, label="round kept")
    loss.set(title="Training", ylabel="loss")
    score.set(title="Validation at the training sites", ylabel=LABELS[metric])
    for axes in (loss, score):
        axes.set_xlabel("round")
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.spines[["top", "right"]].set_visible(False)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(frameon=False, fontsize="small")
    return figure


def write_curves(folder: RunFolder) -> None:
    summary, state = folder.summary(), load_checkpoint(folder.path)
    figure = learning_curves(state.history if state else [], summary["metric"], summary["selected_round"])
    if summary["synthetic"]:
        figure.suptitle("Synthetic data")
    image = io.BytesIO()
    figure.savefig(image, format="png", dpi=130)
    write_atomically(folder.path / "learning_curve.png", image.getvalue())


def _draw(axes: Axes, history: list[Measurement], metric: str, view: str, colour: str, label: str) -> None:
    sites: dict[str, dict[int, float]] = defaultdict(dict)
    for row in history:
        if (row.metric, row.view) == (metric, view) and row.value is not None:
            sites[row.site][row.round] = row.value
    for values in sites.values():
        axes.plot(list(values), list(values.values()), color=colour, linewidth=0.6, alpha=0.25)
    if rounds := sorted({number for values in sites.values() for number in values}):
        means = [np.mean([values[n] for values in sites.values() if n in values]) for n in rounds]
        axes.plot(rounds, means, color=colour, linewidth=2, marker=".", label=label)
