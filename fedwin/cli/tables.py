"""A finished run, as a table by hospital."""

from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table
from rich.text import Text

from fedwin.cli.console import console
from fedwin.tasks.metrics import LABELS


def print_run(summary: dict[str, Any], folder: Path) -> None:
    label = LABELS[summary["metric"]]
    table = Table("hospital", "role", box=box.SIMPLE_HEAD)
    for heading in ("images scored", label):
        table.add_column(heading, justify="right")
    for role in ("train", "unseen"):
        sites = {name: site for name, site in summary["sites"].items() if site["role"] == role}
        for name, site in sites.items():
            table.add_row(Text(name), role, str(site["images"]), _score(site["score"], site["reason"]))
        if sites:
            table.add_row("mean", role, "", _score(summary[f"{role}_mean"]), style="bold", end_section=True)
    data = " on synthetic data" if summary["synthetic"] else ""
    console.print(f"\n{summary['method']}{data}, round {summary['selected_round']}")
    console.print(table)
    console.print(
        "Training hospitals are scored on their validation images, unseen ones on all their images."
    )
    console.print(f"Model: {folder / 'model'}\nPlot:  {folder / 'learning_curve.png'}")


def _score(value: float | None, reason: str | None = None) -> str:
    return f"{value:.3f}" if value is not None else f"undefined ({reason})" if reason else "undefined"
