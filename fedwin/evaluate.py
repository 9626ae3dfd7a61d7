"""Measure a model bundle on one hospital's labelled images, with no server.

  python -m fedwin.evaluate bundle=RUN/model data.path=DIR out=EVAL      DIR/<class>/<image>, or a manifest
  python -m fedwin.evaluate bundle=RUN/model data.path=DIR out=EVAL refit=true
  python -m fedwin.evaluate bundle=RUN/model data.path=CIFAR-10-C        or Market-1501: see docs/papers.md

Writes EVAL/summary.json, report.html and scores.csv. refit=true also fits the calibration and the
threshold to these images, as the new bundle EVAL/model. docs/new-hospital.md has the steps.
"""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich import box
from rich.table import Table

from fedwin.cli import console, run_command, show_progress
from fedwin.configs.command_schema import EvaluateConfig
from fedwin.loading import importing
from fedwin.words import counted


def _evaluate(config: EvaluateConfig) -> None:
    with importing():
        from fedwin.cli.tables import print_table
        from fedwin.workflows.evaluate import evaluate_bundle

    with show_progress():
        summary, table = evaluate_bundle(config)
    if table is None:
        _print(summary, Path(config.out))
    else:
        print_table(table)
        console.print(f"Report: {Path(config.out) / 'report.html'}")


def _print(summary: dict[str, Any], out: Path) -> None:
    from fedwin.tasks.metrics import BY_PATIENT, headings_of
    from fedwin.workflows.evaluate import with_interval

    columns = {"as received": summary, "refitted (cross-validated)": summary["refit"]}
    columns = {heading: part for heading, part in columns.items() if part}
    table = Table("(95% interval)", *columns, box=box.SIMPLE_HEAD)
    names = [*summary["metrics"]] if summary["patient_score"] is None else [*summary["metrics"], BY_PATIENT]
    for name, heading in headings_of(names, summary["metric"], summary["positive_class"]).items():
        cells = (with_interval(part, name) if name in part["intervals"] else "" for part in columns.values())
        table.add_row(heading, *cells, style="bold" if name == summary["metric"] else None)
    console.print(
        f"\nModel {summary['model_hash']} at {summary['site']}, on {counted(summary['images'], 'image')}"
    )
    console.print(table)
    if summary["unfamiliar"] is not None:
        console.print(f"Unfamiliar images: {summary['unfamiliar']:.1%}")
    console.print(f"Report: {out / 'report.html'}")
    if summary["refit"]:
        console.print(f"Refitted bundle: {out / 'model'}")


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(EvaluateConfig, _evaluate, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
