"""What `fedwin.run` does and returns."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd

from fedwin.configs.compose import read_arguments
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.files import plain_cell
from fedwin.workflows.run import run_simulation


@dataclass(frozen=True)
class Run:
    """A finished run. `summary` is its `summary.json`."""

    folder: Path
    summary: dict[str, Any] = field(repr=False)

    @property
    def bundle(self) -> Path:
        return self.folder / "model"

    @property
    def metrics(self) -> pd.DataFrame:
        """Its `metrics.csv`: round, site, view, metric, value."""
        return pd.read_csv(self.folder / "metrics.csv", converters={"site": plain_cell, "view": str})


def run(arguments: Sequence[str], keys: dict[str, Any]) -> Run:
    values = read_arguments(RunConfig, arguments) | {key: _plain(value) for key, value in keys.items()}
    folder = run_simulation(compose_run(RunConfig, values))
    return Run(folder.path, folder.summary())


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value
