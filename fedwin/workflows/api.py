"""What `fedwin.run` and `fedwin.network` do and return."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
from torch import nn

from fedwin.compat import former_names
from fedwin.configs.compose import read_arguments
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_run
from fedwin.configs.schema import RunConfig
from fedwin.files import plain_cell
from fedwin.methods import build_method, build_model
from fedwin.workflows.run import run_simulation


@dataclass(frozen=True)
class FinishedRun:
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


def run(arguments: Sequence[str], keys: dict[str, Any]) -> FinishedRun:
    folder = run_simulation(compose_keys(arguments, keys))
    return FinishedRun(folder.path, folder.summary())


def network(arguments: Sequence[str], keys: dict[str, Any], outputs: int) -> nn.Module:
    config = compose_keys(arguments, keys)
    plan = Plan.of(config, [str(number) for number in range(outputs)])
    return build_model(plan, build_method(config.method), start=config.model)


def compose_keys(arguments: Sequence[str], keys: dict[str, Any]) -> RunConfig:
    values = read_arguments(RunConfig, arguments) | {key: _plain(value) for key, value in keys.items()}
    return compose_run(RunConfig, values)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return os.fspath(value) if isinstance(value, os.PathLike) else value


__getattr__ = former_names(Run=FinishedRun)
