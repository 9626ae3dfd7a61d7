"""A table is a DataFrame with a caption. It is written as CSV, Markdown and LaTeX, and names stay text."""

import math
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from fedwin.analysis.intervals import Estimate, holm
from fedwin.files import csv_text

# The letters of \footnotesize that fit a column and a page of `article` with `twocolumn`.
COLUMN_LETTERS, PAGE_LETTERS = 56, 114
STACKED_LETTERS = 16  # in a line of a cell whose interval stands under its figure
MOST_SHRINKING = 1.2  # a table that is wider still goes on in another float
MOST_LINES = 42  # in one float, which cannot break across pages
_LATEX = {char: f"\\{char}" for char in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after \\ either would be read as its argument
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
}
INTERVALS = "In brackets: 95% bootstrap intervals, resampling patients where they are known and else images."


class Brief(Estimate):
    """An estimate whose interval is shown only where there is room: on a page and in CSV."""


class Difference(Estimate):
    """A paired difference. It is shown with its sign, and in bold if it is clear."""


class PValue(float):
    """A p-value. One that would round to zero is shown as under 0.001."""

    @classmethod
    def of(cls, p: float | None) -> "PValue | None":
        return None if p is None else cls(p)


@dataclass(frozen=True)
class Shaded:
    """A cell of a matrix on a page, with a `shade` from 0 to 1."""

    text: str
    shade: float


P_HEADINGS = ("p", "p (Holm)")
Cell = str | int | float | Estimate | Shaded | None  # None is undefined, and "" does not apply


class Shown(NamedTuple):
    """A cell as it is read. `sign` is 1 or -1 for a clear difference."""

    figure: str
    interval: str = ""
    sign: int = 0
    shade: float = 0

    def __str__(self) -> str:
        return f"{self.figure} {self.interval}" if self.interval else self.figure


def shown(cell: Cell, *, roomy: bool = False) -> Shown:
    """Round a cell. Only a `roomy` place shows the interval of a `Brief` estimate."""
    if isinstance(cell, str):
        return Shown(cell)
    if isinstance(cell, Shaded):
        return Shown(cell.text, shade=cell.shade)
    if isinstance(cell, int):
        return Shown(f"{cell:,}")
    if isinstance(cell, PValue) and cell < 0.001:
        return Shown("<0.001")
    found = cell if isinstance(cell, Estimate) else Estimate(cell)
    if found.value is None:
        return Shown("n/a")
    form = "+.3f" if isinstance(found, Difference) else ".3f"
    has_interval = found.low is not None and (roomy or not isinstance(found, Brief))
    interval = f"[{found.low:{form}}, {found.high:{form}}]" if has_interval else ""
    if isinstance(found, Difference):
        return Shown(f"{found.value:{form}}", interval, found.sign)
    spread = "" if found.sd is None else f" ± {found.sd:.3f}"
    return Shown(f"{found.value:{form}}{spread}", interval)


@dataclass(frozen=True)
class Table:
    """The index of `cells` names each row's section, or is "". Headings may repeat, as users name sites."""

    title: str
    cells: pd.DataFrame
    note: str = ""
    synthetic: bool = False

    @classmethod
    def of(
        cls,
        title: str,
        headings: Iterable[str],
        rows: Sequence[Sequence[Cell]],
        note: str = "",
        sections: Sequence[str] = (),
    ) -> "Table":
        """Build it from rows, whose cells keep their types."""
        index, columns = (pd.Index(names, dtype=object) for names in (sections or [""] * len(rows), headings))
        return cls(title, pd.DataFrame(rows, index, columns, dtype=object), note)

    @property
    def heading(self) -> str:
        return f"{self.title} (synthetic data)" if self.synthetic else self.title

    def is_text(self) -> list[bool]:
        """Say of each column whether it holds only text, which is aligned to the left."""
        return [all(isinstance(cell, str) for cell in column) for _, column in self.cells.items()]

    def sections(self) -> list[tuple[str, list[list[Cell]]]]:
        """Return each section's name and rows."""
        groups = groupby(self.cells.itertuples(name=None), key=lambda row: row[0])
        return [(name, [list(row[1:]) for row in rows]) for name, rows in groups]

    def csv(self) -> str:
        return csv_text(*self._unrounded())

    def frame(self) -> pd.DataFrame:
        """Return what `csv` holds, as plain numbers and text. An empty cell is missing."""
        header, rows = self._unrounded()
        return pd.DataFrame([[None if cell == "" else cell for cell in row] for row in rows], columns=header)

    def _unrounded(self) -> tuple[list[str], list[tuple[object, ...]]]:
        """Return a header and rows in which an estimate has a column for each number that some row has."""
        columns: list[tuple[str, Sequence[object]]] = []
        for heading, cells in self.cells.items():
            columns.append((heading, [cell.value if isinstance(cell, Estimate) else cell for cell in cells]))
            for part in ("sd", "low", "high"):
                values = [getattr(cell, part, None) for cell in cells]
                if any(value is not None for value in values):
                    columns.append((f"{heading} {part}", values))
        if any(self.cells.index):
            columns.append(("section", list(self.cells.index)))
        if self.synthetic:
            columns.append(("data", ["synthetic"] * len(self.cells)))
        return [name for name, _ in columns], list(zip(*(values for _, values in columns), strict=True))

    def markdown(self) -> str:
        lines = [
            [*map(_markdown, self.cells.columns)],
            ["---" if text else "---:" for text in self.is_text()],
        ]
        for name, rows in self.sections():
            if name:
                lines.append([f"*{_markdown(name)}*", *[""] * (self.cells.shape[1] - 1)])
            lines += [[*map(_markdown, row)] for row in rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"**{_markdown(self.heading)}**\n\n{body}\n\n{_markdown(self.note)}".rstrip() + "\n"

    def latex(self, label: str | None = None) -> str:
        """Return booktabs floats that fit a two-column article. The first is labelled `tab:<label>`.

        A table that is too wide for a column spans both. If that is not enough, intervals move under their
        figures. What is then too wide or too long for a page goes on in further floats.
        """
        letters = [[len(str(shown(cell))) for cell in [name, *cells]] for name, cells in self.cells.items()]
        longest, gaps = np.max(letters, axis=1), 2 * len(letters)
        stacked = longest.sum() + gaps > PAGE_LETTERS
        width = (longest.clip(max=STACKED_LETTERS) if stacked else longest).sum() + gaps
        blocks = np.array_split(range(1, len(letters)), math.ceil(width / PAGE_LETTERS / MOST_SHRINKING))
        step = MOST_LINES // 2 if stacked else MOST_LINES
        kind = "table*" if longest.sum() + gaps > COLUMN_LETTERS else "table"
        caption = rf"\caption{{{_latex(f'{self.heading}. {self.note}')}}}"
        caption += rf"\label{{tab:{label}}}" if label else ""
        lines = []
        for block in blocks:
            for start in range(0, max(len(self.cells), 1), step):
                piece = Table(self.title, self.cells.iloc[start : start + step, [0, *block]])
                lines += [rf"\begin{{{kind}}}[tp]", r"\centering", caption]
                lines += [r"\smallskip\footnotesize\setlength{\tabcolsep}{4pt}"]
                lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{% only shrinks"]
                lines += [piece._tabular(stacked).rstrip() + "}", rf"\end{{{kind}}}"]
                caption = rf"\caption{{{_latex(self.heading)}, continued.}}"
        return "\n".join([*lines, ""])

    def _tabular(self, stacked: bool) -> str:
        body = []
        for name, rows in self.sections():
            if name:
                body.append([rf"\addlinespace\rlap{{\emph{{{_latex(name)}}}}}", *[""] * (len(rows[0]) - 1)])
            for row in rows:
                lines = zip(*(_latex_cell(cell, stacked) for cell in row), strict=True)
                body += [list(line) for line in lines if any(line)]
        headings = [_latex_heading(heading, stacked) for heading in self.cells.columns]
        alignment = "".join("l" if text else "c" for text in self.is_text())
        styler = pd.DataFrame(body, columns=headings).style.hide()
        return styler.to_latex(column_format=f"@{{}}{alignment}@{{}}", hrules=True)


def p_columns(differences: Sequence[Estimate]) -> list[list[Cell]]:
    """Return each difference's p-value, as it is and with Holm's correction for all of them."""
    return [
        [None if corrected is None else PValue.of(one.p), PValue.of(corrected)]
        for one, corrected in zip(differences, holm(differences), strict=True)
    ]


def article(tables: Iterable[str], figures: Mapping[str, str]) -> str:
    """Return a LaTeX document that shows the files of the stems `tables`, and then files with captions."""
    lines = [r"\documentclass[twocolumn]{article}", r"\usepackage{booktabs,graphicx}", r"\begin{document}"]
    lines += [rf"\input{{{stem}}}" for stem in tables]
    for file, caption in figures.items():
        lines += [r"\begin{figure*}[tp]", r"\centering"]
        lines += [rf"\includegraphics[width=\linewidth,height=0.8\textheight,keepaspectratio]{{{file}}}"]
        lines += [rf"\caption{{{_latex(caption)}}}", r"\end{figure*}"]
    return "\n".join([*lines, r"\end{document}", ""])


def _markdown(cell: Cell) -> str:
    """Escape text, and round numbers. An underscore between letters or digits has no meaning, and stays."""
    if isinstance(cell, str):
        return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(cell.split()))
    number = shown(cell)
    return f"**{number}**" if number.sign else str(number)


def _latex(text: str) -> str:
    """Escape text. The escaping of pandas leaves out characters such as < and [."""
    words = "".join(char if char.isprintable() else " " for char in text).split()
    return "".join(_LATEX.get(char, char) for char in " ".join(words))


def _latex_heading(heading: str, stacked: bool) -> str:
    lines = textwrap.wrap(heading, STACKED_LETTERS, break_long_words=False) if stacked else []
    return r"\shortstack{" + r"\\".join(map(_latex, lines)) + "}" if len(lines) > 1 else _latex(heading)


def _latex_cell(cell: Cell, stacked: bool) -> tuple[str, str]:
    """Return the cell's line, and the line under it."""
    text = shown(cell)
    if not isinstance(cell, Estimate) or cell.value is None:
        return _latex(text.figure), ""
    upper, lower = (text.figure, text.interval) if stacked else (str(text), "")
    for plain, maths in (("±", r"\pm"), (" [", r"\ ["), (", +", ", {+}"), (", -", ", {-}")):
        upper, lower = upper.replace(plain, maths), lower.replace(plain, maths)
    return rf"\textbf{{\boldmath${upper}$}}" if text.sign else f"${upper}$", f"${lower}$" if lower else ""
