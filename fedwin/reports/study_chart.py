"""A study's main chart: each method's score at unseen sites, and its difference from the reference."""

from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from fedwin.analysis.intervals import Estimate
from fedwin.analysis.study import Analysis
from fedwin.reports import plotting
from fedwin.reports.for_print import printed_names
from fedwin.reports.plotting import COLOURS, GREY, INK, legend, pictures, plot_style, shortened
from fedwin.reports.study_tables import sections
from fedwin.tasks.metrics import LABELS

_MARKERS = "os^DvPX<>"  # with more columns than these, they are drawn alike
_SIGNS = {1: "#00694c", -1: "#b03a00", 0: GREY}
_ROW = 0.34  # inches


@plot_style()
def main_chart(analysis: Analysis) -> dict[str, bytes]:
    """As "png", "svg" and "pdf", about as wide as a page of a paper."""
    rows, headings = _rows(analysis)
    names = printed_names(rows)
    columns, depth = analysis.columns(), max(rows.values()) + 1
    figure = Figure(figsize=(7.5, 1.5 + _ROW * depth))
    figure.set_layout_engine("constrained", w_pad=0.1, h_pad=0.1)
    grid = figure.add_gridspec(1, 2, width_ratios=[5, 3]) if analysis.reference else figure.add_gridspec(1, 1)
    scores = figure.add_subplot(grid[0])
    named = len(columns) <= len(_MARKERS)
    styles: dict[str, dict[str, Any]] = {
        name: {
            "marker": _MARKERS[i * named],
            "color": COLOURS[i * named % 7],
            "linestyle": "",
            "markersize": 4,
        }
        for i, name in enumerate(columns)
    }
    for name, places in columns.items():
        values = {y: analysis.score(method, places=places).value for method, y in rows.items()}
        points = {y + 0.3: value for y, value in values.items() if value is not None}
        scores.plot([*points.values()], [*points], alpha=0.85, markeredgewidth=0, **styles[name])
    for method, y in rows.items():
        _interval(scores, analysis.score(method), y, INK, ".3f")
    scores.set_yticks(list(rows.values()), [shortened(names[method]) for method in rows])
    data = " (synthetic data)" * analysis.design.synthetic
    _frame(scores, depth, f"Mean {LABELS[analysis.metric]} at unseen sites{data}")
    if analysis.reference:
        gains = figure.add_subplot(grid[1], yticks=[])
        gains.axvline(0, color=INK, linewidth=0.8)
        for method, y in rows.items():
            gain = analysis.gain(method)
            _interval(gains, gain, y, _SIGNS[gain.sign], "+.3f")
        _frame(gains, depth, f"Difference from {shortened(names[analysis.reference])}")
    for heading, y in headings.items():
        for axes in figure.axes:
            axes.axhspan(y - 0.35, y + 0.35, color="#f4f6f9", zorder=2.5, linewidth=0)
        where = scores.get_yaxis_transform()
        scores.text(0.01, y, heading, transform=where, va="center", color="#5b6572", size=8, style="italic")
    shown = styles if named else {"each site or fold": next(iter(styles.values()))}
    mean = {"marker": "o", "color": INK, "markersize": 6}
    legend(figure, {"mean, 95% interval": mean} | shown, loc="outside lower center", ncols=5)
    return pictures(figure, ["png", *plotting.FOR_PRINT], dpi=200)


def _rows(analysis: Analysis) -> tuple[dict[str, int], dict[str, int]]:
    """The line of each method, best first within its section, and of each section's heading."""
    rows: dict[str, int] = {}
    headings: dict[str, int] = {}
    for heading, methods in sections(analysis).items():
        if heading:
            headings[heading] = len(rows) + len(headings)
        for method in analysis.ranked(methods) or methods:
            rows[method] = len(rows) + len(headings)
    return rows, headings


def _interval(axes: Axes, found: Estimate, y: int, colour: str, form: str) -> None:
    if found.value is None:
        return
    if found.low is not None and found.high is not None:
        axes.plot([found.low, found.high], [y, y], color=colour, linewidth=1.5)
    axes.plot([found.value], [y], "o", color=colour, markersize=6)
    axes.text(
        1.02, y, f"{found.value:{form}}", transform=axes.get_yaxis_transform(), va="center", color=colour
    )


def _frame(axes: Axes, depth: int, title: str) -> None:
    axes.set_ylim(depth - 0.35, -0.55)
    axes.set_title(title, loc="left")
    axes.xaxis.set_major_locator(MaxNLocator(5, steps=[1, 2, 5, 10]))
    axes.grid(axis="x")
    axes.tick_params(axis="y", length=0)
    axes.spines["left"].set_visible(False)
