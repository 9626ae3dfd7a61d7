"""A finished run as a table by hospital, and a study as a table by method."""

from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from fedwin.cli.console import console
from fedwin.reports import table as results
from fedwin.tasks.metrics import LABELS


def print_run(summary: dict[str, Any], folder: Path) -> None:
    label = LABELS[summary["metric"]]
    table = Table("hospital", "role", box=box.SIMPLE_HEAD)
    by_patient = any(site.get("patient_score") is not None for site in summary["sites"].values())
    for heading in ("images scored", label, *["patients", f"{label} by patient"] * by_patient):
        table.add_column(heading, justify="right")
    for role in ("train", "unseen"):
        sites = {name: site for name, site in summary["sites"].items() if site["role"] == role}
        for name, site in sites.items():
            more = [str(site["patients"]), _score(site["patient_score"])] if site.get("patients") else []
            table.add_row(Text(name), role, str(site["images"]), _score(site["score"], site["reason"]), *more)
        if sites:
            table.add_row("mean", role, "", _score(summary[f"{role}_mean"]), style="bold", end_section=True)
    data = " on synthetic data" if summary["synthetic"] else ""
    kept = f", round {summary['selected_round']}" if summary["selected_round"] else ""
    console.print(f"\n{summary['method']}{data}{kept}")
    console.print(table)
    for concern in summary.get("concerns", []):
        console.print(Text(concern, "bold yellow"))
    console.print(
        "Training hospitals are scored on their validation images, unseen ones on all their images."
    )
    if positive := summary.get("positive_class"):
        console.print(f"The positive class is {positive}.")
    console.print(f"Model:  {folder / 'model'}")
    if (plot := folder / "learning_curve.png").is_file():
        console.print(f"Plot:   {plot}")
    console.print(f"Report: {folder / 'report.html'}")


def print_study(scores: results.Table, verdict: list[str], folder: Path) -> None:
    """Without the columns of single sites and of seeds, which would not fit."""
    shown = [index for index, column in enumerate(scores.columns) if column.style not in ("sd", "count")][:3]
    table = Table(box=box.SIMPLE_HEAD)
    for index in shown:
        table.add_column(Text(scores.columns[index].heading), overflow="fold")
    if verdict:
        console.print(Text(f"\n{' '.join(verdict)}", "bold"), soft_wrap=False)
    console.print(f"\n{scores.heading}")
    for section, rows in scores.sections():
        if section:
            table.add_section()
        for row in rows:
            cells = [row[index] for index in shown]
            texts = [Text(column.text(cell), "bold" if column.sign(cell) else "") for column, cell in cells]
            table.add_row(texts[0] + Text(" *" * bool(section)), *texts[1:])
    console.print(table)
    if any(row.section for row in scores.rows):
        console.print("* pools images, or needs many from the unseen site, or is not ranked.")
    console.print(scores.note, soft_wrap=False)
    console.print(f"Report: {folder / 'report.html'}\nTables: {folder / 'tables'}")
    console.print(f"Plots:  {folder / 'figures'}")
    console.print(f"Runs:   {folder / 'results.csv'}")


def print_table(figures: results.Table) -> None:
    table = Table(*(column.heading for column in figures.columns), box=box.SIMPLE_HEAD)
    for row in figures.rows:
        table.add_row(
            *(Text(column.text(cell)) for column, cell in zip(figures.columns, row.cells, strict=True))
        )
    console.print(f"\n{figures.heading}")
    console.print(table)


def _score(value: float | None, reason: str | None = None) -> str:
    return f"{value:.3f}" if value is not None else f"undefined ({reason})" if reason else "undefined"
