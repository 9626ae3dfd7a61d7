"""Tables in the terminal: a finished run's by hospital, and a study's by method."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import rich.table
from rich import box
from rich.text import Text

from fedwin.cli.console import console
from fedwin.reports.table import Brief, Cell, Table, shown
from fedwin.tasks.metrics import LABELS


def print_table(table: Table, *, totals: bool = False) -> None:
    """Print it without its note. With `totals`, the last row of each section is bold."""
    drawn = rich.table.Table(box=box.SIMPLE_HEAD)
    for heading, is_text in zip(table.cells.columns, table.is_text(), strict=True):
        drawn.add_column(Text(heading), justify="left" if is_text else "right", overflow="fold")
    for _, rows in table.sections():
        for row in rows:
            texts = [Text(str(cell), "bold" if cell.sign else "") for cell in map(shown, row)]
            drawn.add_row(*texts, style="bold" if totals and row is rows[-1] else None)
        drawn.add_section()
    console.print(f"\n{table.heading}")
    console.print(drawn)


def print_run(summary: dict[str, Any], folder: Path) -> None:
    print_table(_by_hospital(summary), totals=True)
    for concern in summary.get("concerns", []):
        console.print(Text(concern, "bold yellow"))
    console.print(
        "Training hospitals are scored on their validation images, unseen ones on all their images."
    )
    if positive := summary.get("positive_class"):
        console.print(f"The positive class is {positive}.")
    model = "each site has its own, under models/ in its folder" if summary.get("alone") else folder / "model"
    console.print(f"Model:  {model}")
    if (plot := folder / "learning_curve.png").is_file():
        console.print(f"Plot:   {plot}")
    console.print(f"Report: {folder / 'report.html'}")


def print_study(tables: dict[str, Table], verdict: list[str], folder: Path) -> None:
    if "unseen_sites" in tables:
        _print_ranking(tables["unseen_sites"], verdict)
    if gain := tables.get("gain"):
        fitting = gain.cells.columns.intersection(["baseline", "site", "method", "gain"], sort=False)
        print_table(replace(gain, cells=gain.cells[fitting]) if "gain" in fitting else gain)
        console.print(Text(gain.note), soft_wrap=False)
    console.print(f"Report: {folder / 'report.html'}\nTables: {folder / 'tables'}")
    if "unseen_sites" in tables:
        console.print(f"Plots:  {folder / 'figures'}")
    console.print(f"Runs:   {folder / 'results.csv'}")


def _print_ranking(scores: Table, verdict: list[str]) -> None:
    """Print the verdict and the main table, less the columns of sites and seeds, which would not fit."""
    fitting = [index for index, cell in enumerate(scores.cells.iloc[0]) if not isinstance(cell, Brief | int)]
    cells = scores.cells.iloc[:, fitting[:3]].copy()
    cells.iloc[:, 0] = [f"{name} *" if section else name for section, name in cells.iloc[:, 0].items()]
    if verdict:
        console.print(Text(f"\n{' '.join(verdict)}", "bold"), soft_wrap=False)
    print_table(replace(scores, cells=cells))
    if any(cells.index):
        console.print("* pools images, or needs many from the unseen site, or is not ranked.")
    console.print(scores.note, soft_wrap=False)


def _by_hospital(summary: dict[str, Any]) -> Table:
    rows: list[list[Cell]] = []
    for role in ("train", "unseen"):
        sites = {name: site for name, site in summary["sites"].items() if site["role"] == role}
        for name, site in sites.items():
            patients = [site["patients"], _score(site["patient_score"])] if site.get("patients") else ["", ""]
            rows.append([name, role, site["images"], _score(site["score"], site["reason"]), *patients])
        if sites:
            rows.append(["mean", role, "", _score(summary[f"{role}_mean"]), "", ""])
    label = LABELS[summary["metric"]]
    headings = ["hospital", "role", "images scored", label]
    if any(site.get("patient_score") is not None for site in summary["sites"].values()):
        headings += ["patients", f"{label} by patient"]
    data = " on synthetic data" if summary["synthetic"] else ""
    kept = (
        f", round {summary['selected_round']}" if summary["selected_round"] and "alone" not in summary else ""
    )
    rows, roles = [row[: len(headings)] for row in rows], [str(row[1]) for row in rows]
    return Table.of(f"{summary['method']}{data}{kept}", headings, rows, sections=roles)


def _score(value: float | None, reason: str | None = None) -> Cell:
    if value is not None:
        return float(value)
    return f"undefined ({reason})" if reason else "undefined"
