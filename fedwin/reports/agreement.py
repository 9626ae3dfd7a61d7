"""The Bland-Altman plot: how predictions of a number agree with their labels."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.colors import LinearSegmentedColormap, to_rgba
from matplotlib.figure import Figure

from fedwin.reports import COLOURS
from fedwin.reports.page import Section
from fedwin.reports.plotting import GREY, INK, plot_style, publish, shortened
from fedwin.tasks.evidence import Countable
from fedwin.tasks.regression import ValueScores

DEVIATIONS = 1.96  # either side of the bias, they hold 95% of normally distributed errors
CELLS = 24  # across a panel
NOTE = (
    "The solid line is the bias, which is the mean of the prediction less the label. The dashed lines are "
    f"the limits of agreement, {DEVIATIONS} standard deviations either side, in the label's own units. "
    "A darker cell holds more images."
)


def limits_of_agreement(errors: np.ndarray) -> tuple[float, float, float]:
    """Return the lower limit, the bias and the upper limit."""
    bias, reach = float(errors.mean()), DEVIATIONS * float(errors.std(ddof=1))
    return bias - reach, bias, bias + reach


def agreement_section(sites: Mapping[str, Sequence[Countable]], whose: str = "") -> Section:
    """Draw a panel for each site whose labels are numbers, with the images of all its runs."""
    pairs = {
        name: np.concatenate([np.c_[one.targets, one.predicted] for one in tables])
        for name, runs in sites.items()
        if (tables := [one for one in runs if isinstance(one, ValueScores) and len(one) > 1])
    }
    return Section(f"Bland-Altman plot{whose}", picture=_figure(pairs) if pairs else None, note=NOTE)


@plot_style()
def _figure(pairs: Mapping[str, np.ndarray]) -> str:
    """Images are counted in cells, so that a report which is passed on holds no one's exact label."""
    across = min(len(pairs), 2 if len(pairs) == 4 else 3)
    down = math.ceil(len(pairs) / across)
    figure = Figure(figsize=(max(3.5 * across, 5), 3.1 * down), layout="constrained")
    shades = LinearSegmentedColormap.from_list("", [to_rgba(COLOURS[0], alpha) for alpha in (0.1, 1)])
    for index, (name, pair) in enumerate(pairs.items()):
        axes, errors = figure.add_subplot(down, across, index + 1), pair[:, 1] - pair[:, 0]
        axes.hexbin(pair.mean(1), errors, gridsize=CELLS, mincnt=1, vmin=0, cmap=shades, linewidths=0)
        axes.axhline(0, color=GREY, linewidth=0.6, linestyle=":")
        for level, dashes in zip(limits_of_agreement(errors), ("--", "-", "--"), strict=True):
            axes.axhline(level, color=INK, linewidth=1, linestyle=dashes)
            axes.text(1.01, level, f"{level:+.3g}", transform=axes.get_yaxis_transform(), va="center", size=8)
        axes.set(title=shortened(name), xlabel="mean of prediction and label")
        axes.set_ylabel("" if index % across else "prediction less label")
    return publish(figure)
