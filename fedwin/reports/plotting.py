"""The look that all figures share, the way from a figure to a page and to files, and the plots of curves."""

import base64
import io
import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from fedwin.files import write_atomically
from fedwin.reports import COLOURS

INK, GREY = "#1c2430", "#8a93a0"
FOR_PRINT = ("svg", "pdf")
MOST_PANELS, MOST_NAMES = 12, 16  # in a figure, and in its legend
_DASHES = ("-", "--", ":", "-.")
_RING: Any = {"markerfacecolor": "white", "markeredgewidth": 1.5, "zorder": 3, "clip_on": False}
_STAMPS = {"png": ["Software"], "svg": ["Date", "Creator"], "pdf": ["CreationDate", "Creator", "Producer"]}
_STYLE: Any = {
    "text.parse_math": False,  # a site called $x$ is text
    "text.usetex": False,
    "svg.fonttype": "none",  # the browser has glyphs that matplotlib's font lacks
    "svg.hashsalt": "fedwin",
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "font.size": 9,
    "axes.titlesize": 10,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "xtick.color": GREY,
    "ytick.color": GREY,
    "xtick.labelcolor": INK,
    "ytick.labelcolor": INK,
    "grid.color": "#e6e9ee",
    "legend.frameon": False,
    "legend.fontsize": 8,
}

Styles = dict[str, dict[str, Any]]  # the keywords of a line, by its name in the legend


@dataclass(frozen=True)
class Panel:
    """A plot of named lines. Each is the mean of its values at each x, the first level of their index."""

    title: str
    x: str
    y: str
    lines: Mapping[str, pd.Series]
    limits: tuple[float, float] | None = None
    by_site: bool = False  # also draws a thin line for each value of the index's second level
    mark: tuple[str, int] | None = None  # the name and the x of a vertical line


@dataclass(frozen=True)
class Curve:
    """A line within the unit square. `ring` is a point to mark beside it."""

    x: np.ndarray
    y: np.ndarray
    ring: tuple[float, float] | None = None
    marker: str = ""  # of each of its points


@contextmanager
def plot_style() -> Iterator[None]:
    """Set the shared look. Build and publish figures inside it, or use it as a decorator."""
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|constrained_layout not applied")
        yield


def publish(figure: Figure, files: Sequence[Path] = (), embed: str = "svg") -> str:
    """Write the figure to `files`, by their suffixes, and return it as a data URI of the kind `embed`.

    It is laid out once, and drawn once for each kind. The same figure gives the same bytes.
    """
    drawn = {}
    for kind in dict.fromkeys([embed, *(path.suffix[1:] for path in files)]):
        drawn[kind] = io.BytesIO()
        figure.savefig(drawn[kind], format=kind, dpi="figure", metadata=dict.fromkeys(_STAMPS[kind]))
        figure.set_layout_engine(None)
    for path in files:
        write_atomically(path, drawn[path.suffix[1:]].getvalue())
    return data_uri(drawn[embed].getvalue(), "svg+xml" if embed == "svg" else embed)


def data_uri(content: bytes, kind: str) -> str:
    return f"data:image/{kind};base64,{base64.b64encode(content).decode()}"


def print_files(stem: Path) -> list[Path]:
    """Return the files in which a paper takes a figure."""
    return [stem.with_suffix(f".{kind}") for kind in FOR_PRINT]


def legend(figure: Figure, styles: Styles, loc: Any = "outside right upper", columns: int = 1) -> None:
    """Add a legend. Each label starts with a space, or matplotlib would drop one like `_name`."""
    names = list(styles)[:MOST_NAMES]
    lines = [Line2D([], [], **styles[name]) for name in names]
    figure.legend(lines, [f" {shortened(name)}" for name in names], loc=loc, ncols=columns)


def shortened(name: str, most: int = 32) -> str:
    name = "".join(char if char.isprintable() else " " for char in name)
    return name if len(name) <= most else f"{name[: most - 1]}…"


def _line_styles(names: Sequence[str]) -> Styles:
    """Give each name a colour, and dashes once the colours run out."""
    return {
        name: {"color": COLOURS[index % len(COLOURS)], "linestyle": _DASHES[index // len(COLOURS) % 4]}
        for index, name in enumerate(dict.fromkeys(names))
    }


@plot_style()
def line_figure(
    panels: Sequence[Panel],
    order: Sequence[str] = (),
    files: Sequence[Path] = (),
    embed: str = "svg",
    title: str = "",
) -> str | None:
    """Publish the panels that have a point, side by side. Names take their colours in `order`."""
    names = [name for panel in panels for name, values in panel.lines.items() if len(values)]
    panels = [panel for panel in panels if any(len(values) for values in panel.lines.values())]
    if not panels:
        return None
    styles = {name: style for name, style in _line_styles([*order, *names]).items() if name in names}
    figure = Figure(figsize=(4.1 * len(panels) + 1.7, 3.3), dpi=130, layout="constrained")
    for axes, panel in zip(figure.subplots(1, len(panels), squeeze=False)[0], panels, strict=True):
        for name, values in panel.lines.items():
            if len(values) and panel.by_site:
                for _, own in values.groupby(level=1):
                    axes.plot(own.droplevel(1), linewidth=0.6, alpha=0.25, **styles[name])
            if len(values):
                axes.plot(values.groupby(level=0).mean(), marker=".", linewidth=1.6, **styles[name])
        if panel.mark:
            name, x = panel.mark
            styles[name] = {"color": INK, "linestyle": ":", "linewidth": 1}
            axes.axvline(x, **styles[name])
        axes.set(title=panel.title, xlabel=panel.x, ylabel=panel.y, ylim=panel.limits)
        axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
        axes.grid(axis="y")
    if title:
        figure.suptitle(title)
    legend(figure, styles)
    return publish(figure, files, embed)


@plot_style()
def square_figure(
    panels: Mapping[str, Mapping[str, Curve]],
    xlabel: str,
    ylabel: str,
    files: Sequence[Path] = (),
    diagonal: bool = True,
) -> str | None:
    """Publish a square for each panel that has a curve. A name has one colour throughout."""
    drawn = [(title, curves) for title, curves in panels.items() if curves][:MOST_PANELS]
    if not drawn:
        return None
    styles = _line_styles([name for _, curves in drawn for name in curves])
    across = min(len(drawn), 4 if len(drawn) % 3 else 3)
    down, side = math.ceil(len(drawn) / across), 2.3 if across > 2 else 3.1
    figure = Figure(figsize=(side * across + 1.7, side * down + 0.3), layout="constrained")
    for index, (title, curves) in enumerate(drawn):
        axes = figure.add_subplot(down, across, index + 1, xlim=(-0.02, 1.02), ylim=(-0.02, 1.02))
        if diagonal:
            axes.plot([0, 1], [0, 1], color=GREY, linewidth=0.6, linestyle=":")
        for name, curve in curves.items():
            axes.plot(curve.x, curve.y, linewidth=1.4, marker=curve.marker, **styles[name])
            if curve.ring:
                axes.plot(*curve.ring, "o", color=styles[name]["color"], **_RING)
        axes.set(title=shortened(title), xticks=[0, 0.5, 1], yticks=[0, 0.5, 1], xlabel=xlabel)
        axes.set_ylabel("" if index % across else ylabel)
    legend(figure, styles)
    return publish(figure, files)
