"""Fit a model bundle to one hospital's few labelled images, on its own machine, with no download.

  python -m fedwin.adapt bundle=RUN/model data.path=FEW out=DIR      FEW/<class>/<image>, or a manifest

DIR becomes a new bundle. Probes are solved again in seconds, and a network is fine-tuned.
Cross-validation by patient decides how far to move, and keeps the old model unless a move scores better.
docs/adapt.md has the steps.
"""

import sys
from collections.abc import Sequence

from rich import box
from rich.table import Table

from fedwin.cli import console, run_command, show_progress
from fedwin.configs.command_schema import AdaptConfig
from fedwin.loading import importing


def _adapt(config: AdaptConfig) -> None:
    with importing():
        from fedwin.store.bundle.model_card import adaptation_scores, adaptation_sentences
        from fedwin.workflows.adapt import adapt_bundle

    with show_progress():
        record = adapt_bundle(config)
    header, *rows = adaptation_scores(record)
    table = Table(*header, box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    console.print(table)
    console.print("\n".join(adaptation_sentences(record, quoted=str)))
    console.print(f"Bundle: {config.out}")


def main(arguments: Sequence[str] | None = None) -> int:
    return run_command(AdaptConfig, _adapt, __doc__, arguments)


if __name__ == "__main__":
    sys.exit(main())
