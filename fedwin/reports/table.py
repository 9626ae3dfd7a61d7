"""A table of estimates, and its text as CSV, Markdown and LaTeX. Names stay text in each."""

import re
from dataclasses import dataclass, field
from itertools import groupby
from typing import Literal

from fedwin.analysis.intervals import Estimate
from fedwin.files import csv_text

Cell = str | int | Estimate
MISSING = "n/a"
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


@dataclass(frozen=True)
class Column:
    """`style` says what stands beside an estimate: its deviation over seeds, its interval, or both."""

    heading: str
    style: Literal["text", "count", "sd", "interval", "both", "difference"] = "text"

    def parts(self, cell: Cell) -> tuple[str, str]:
        """The cell's figure, and its interval or ""."""
        if not isinstance(cell, Estimate):
            return f"{cell:,}" if isinstance(cell, int) else cell, ""
        if cell.value is None:
            return MISSING, ""
        form = "+.3f" if self.style == "difference" else ".3f"
        spread = f" ± {cell.sd:.3f}" if cell.sd is not None and self.style in ("sd", "both") else ""
        interval = "" if cell.low is None else f"[{cell.low:{form}}, {cell.high:{form}}]"
        return f"{cell.value:{form}}{spread}", interval

    def text(self, cell: Cell) -> str:
        figure, interval = self.parts(cell)
        return f"{figure} {interval}" if interval and self.style != "sd" else figure

    def sign(self, cell: Cell) -> int:
        """Only a difference whose interval leaves out zero is marked."""
        return cell.sign if self.style == "difference" and isinstance(cell, Estimate) else 0


@dataclass(frozen=True)
class Row:
    cells: list[Cell]
    section: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[Row] = field(default_factory=list)
    note: str = ""
    synthetic: bool = False

    @property
    def heading(self) -> str:
        return self.title + " (synthetic data)" * self.synthetic

    def sections(self) -> list[tuple[str, list[list[tuple[Column, Cell]]]]]:
        return [
            (name, [list(zip(self.columns, row.cells, strict=True)) for row in rows])
            for name, rows in groupby(self.rows, key=lambda row: row.section)
        ]

    def csv(self) -> str:
        """Unrounded. An estimate has a column for each of its numbers that some row has."""
        columns: list[tuple[str, list[object]]] = []
        for index, column in enumerate(self.columns):
            cells = [row.cells[index] for row in self.rows]
            columns.append((column.heading, [c.value if isinstance(c, Estimate) else c for c in cells]))
            for part in ("sd", "low", "high"):
                if any(values := [getattr(cell, part, None) for cell in cells]) or 0 in values:
                    columns.append((f"{column.heading} {part}", values))
        if any(row.section for row in self.rows):
            columns.append(("section", [row.section for row in self.rows]))
        if self.synthetic:
            columns.append(("data", ["synthetic"] * len(self.rows)))
        return csv_text([name for name, _ in columns], zip(*(values for _, values in columns), strict=True))

    def markdown(self) -> str:
        lines = [
            [_markdown(column.heading) for column in self.columns],
            ["---" if column.style == "text" else "---:" for column in self.columns],
        ]
        for name, rows in self.sections():
            lines += [[f"*{_markdown(name)}*", *[""] * (len(self.columns) - 1)]] * bool(name)
            lines += [[_markdown_cell(*pair) for pair in row] for row in rows]
        body = "\n".join(f"| {' | '.join(line)} |" for line in lines)
        return f"**{_markdown(self.heading)}**\n\n{body}\n\n{_markdown(self.note)}".rstrip() + "\n"

    def latex(self) -> str:
        """A `table` environment. It shrinks to fit, and needs the packages booktabs and graphicx."""
        lines = [
            r"\begin{table}",
            r"\centering",
            rf"\caption{{{_latex(f'{self.heading}. {self.note}')}}}",
            r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%",
            rf"\begin{{tabular}}{{{''.join('l' if c.style == 'text' else 'r' for c in self.columns)}}}",
            r"\toprule",
            " & ".join(_latex(column.heading) for column in self.columns) + r" \\",
        ]
        for name, rows in self.sections():
            lines.append(r"\midrule")
            lines += [rf"\multicolumn{{{len(self.columns)}}}{{l}}{{\emph{{{_latex(name)}}}}} \\"] * bool(name)
            lines += [" & ".join(_latex_cell(*pair) for pair in row) + r" \\" for row in rows]
        return "\n".join([*lines, r"\bottomrule", r"\end{tabular}}", r"\end{table}", ""])


def _markdown(text: str) -> str:
    """An underscore between letters or digits has no meaning, and stays as it is."""
    return re.sub(r"[\\`*\[\]<>|&$~]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))


def _markdown_cell(column: Column, cell: Cell) -> str:
    text = _markdown(cell) if isinstance(cell, str) else column.text(cell)
    return f"**{text}**" if column.sign(cell) else text


def _latex(text: str) -> str:
    return "".join(_LATEX.get(char, char) for char in " ".join(text.split()))


def _latex_cell(column: Column, cell: Cell) -> str:
    text = _latex(cell) if isinstance(cell, str) else column.text(cell).replace("±", r"$\pm$")
    text = text.replace("-", "$-$") if isinstance(cell, Estimate) else text
    return rf"\textbf{{{text}}}" if column.sign(cell) else text
