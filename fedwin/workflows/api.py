"""What `fedwin.run`, `fedwin.run_study`, `fedwin.adapt_bundle` and `fedwin.network` do and return."""

import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

from fedwin import plugins
from fedwin.clients.sources import latest
from fedwin.configs.command_schema import AdaptConfig, StudyConfig
from fedwin.configs.compose import GROUPS, compose_values, read_arguments
from fedwin.configs.plan import Plan
from fedwin.configs.resume import compose_run, compose_study
from fedwin.configs.schema import RunConfig
from fedwin.configs.typed import hint_of
from fedwin.data import open_federation
from fedwin.data.cache import digest
from fedwin.data.datasets import is_dataset, stored_datasets, stored_frame
from fedwin.errors import UserError
from fedwin.files import plain_cell
from fedwin.methods import build_method, build_model
from fedwin.reports.study_page import study_verdict
from fedwin.store.bundle.metadata import Adaptation
from fedwin.store.run_folder import RunFolder
from fedwin.workflows.adapt import adapt_bundle
from fedwin.workflows.run import require_same_data, run_simulation
from fedwin.workflows.study import run_study
from fedwin.workflows.study.design import shared_config


@dataclass(frozen=True)
class FinishedRun:
    """What `fedwin.run` returns."""

    folder: Path
    """The run's folder."""
    summary: dict[str, Any] = field(repr=False)
    """Its `summary.json`: `unseen_mean`, `train_mean`, `validation_mean`, each site's scores, and more."""

    @property
    def bundle(self) -> Path:
        """The trained model's folder, for `fedwin.load`."""
        return self.folder / "model"

    @property
    def metrics(self) -> pd.DataFrame:
        """Its `metrics.csv`: round, site, view, metric, value."""
        return _read_csv(self.folder / "metrics.csv", "site", "view")


@dataclass(frozen=True, eq=False)
class FinishedStudy:
    """What `fedwin.run_study` returns. Its numbers are unrounded."""

    folder: Path
    """The study's folder, which also holds `report.html`, `tables/` and `figures/`."""
    verdict: str
    """Which method did best at unseen sites, and how sure that is. Empty unless two compete."""
    results: pd.DataFrame = field(repr=False)
    """`results.csv`, a row a run: method, held_out, seed, metric, score, and more."""
    estimates: pd.DataFrame = field(repr=False)
    """A row for each method, metric and held-out site, with its interval and paired difference."""
    tables: dict[str, pd.DataFrame] = field(repr=False)
    """The report's tables by name, such as `unseen_sites`."""

    def run(self, method: str, fold: str, seed: int = 0) -> FinishedRun:
        """One of its runs: in a sweep, the chosen one. A fold has the name of the site that it holds out."""
        rows = self.results
        found = rows[(rows["method"] == method) & (rows["fold"] == fold) & (rows["seed"] == seed)]
        if found.empty:
            known = (
                f"{key}s {', '.join(map(str, rows[key].unique()))}" for key in ("method", "fold", "seed")
            )
            raise UserError(
                f"The study has no run of {method}, {fold}, seed {seed}. It has {'; '.join(known)}."
            )
        folder = RunFolder(self.folder / found["run"].iloc[0])
        return FinishedRun(folder.path, folder.summary())


def run(arguments: Sequence[str], keys: dict[str, Any]) -> FinishedRun:
    config = compose_keys(arguments, _without_objects(arguments, keys))
    if _is_data(keys.get("data")):
        _check_finished_run(config)
    folder = run_simulation(config)
    return FinishedRun(folder.path, folder.summary())


def study(arguments: Sequence[str], keys: dict[str, Any]) -> FinishedStudy:
    outcome = run_study(_study_config(arguments, _without_objects(arguments, keys, _shared_config)))
    outcome.require_whole()
    path = outcome.folder.path
    return FinishedStudy(
        folder=path,
        verdict=" ".join(study_verdict(outcome.analysis)),
        results=_read_csv(path / "results.csv", "method", "held_out", "fold", "setting"),
        estimates=_read_csv(path / "tables" / "estimates.csv", "method", "fold", "site", "positive_class"),
        tables={name: table.frame() for name, table in outcome.tables.items()},
    )


def adapt(arguments: Sequence[str], keys: dict[str, Any]) -> Adaptation:
    return adapt_bundle(compose_values(AdaptConfig, read_arguments(AdaptConfig, arguments) | _plain(keys)))


def network(arguments: Sequence[str], keys: dict[str, Any], outputs: int) -> nn.Module:
    config = compose_keys(arguments, _without_objects(arguments, keys))
    plan = Plan.of(config, [str(number) for number in range(outputs)])
    return build_model(plan, build_method(config.method), start=config.model)


def compose_keys(arguments: Sequence[str], keys: dict[str, Any]) -> RunConfig:
    return compose_run(RunConfig, _listed(RunConfig, read_arguments(RunConfig, arguments) | _plain(keys)))


def _check_finished_run(config: RunConfig) -> None:
    """Refuse to give back a finished run for other data. An unfinished one compares its own."""
    if not (config.resume and (folder := RunFolder(Path(config.resume).expanduser())).finished):
        return
    found = open_federation(
        config.data, seed=config.seed, num_clients=config.num_clients, held_out=config.held_out
    )
    now = {name: site.fingerprint() for name, site in (found.train | found.unseen).items()}
    require_same_data(folder, now)


def _study_config(arguments: Sequence[str], keys: dict[str, Any]) -> StudyConfig:
    values = read_arguments(StudyConfig, arguments)
    for key, value in _plain(keys).items():  # a study knows a group's keys only one by one
        whole = isinstance(value, dict) and key in (*GROUPS, "train", "sweep", "variants", "splits")
        values |= {f"{key}.{name}": item for name, item in value.items()} if whole else {key: value}
    return compose_study(StudyConfig, _listed(StudyConfig, values))


def _shared_config(arguments: Sequence[str], keys: dict[str, Any]) -> RunConfig:
    return shared_config(_study_config(arguments, keys))


def _without_objects(
    arguments: Sequence[str], keys: dict[str, Any], compose: Callable[..., RunConfig] = compose_keys
) -> dict[str, Any]:
    """Return the keys with a `_target_` for a function `model`, and a manifest for `data` that are objects.

    The other keys are composed first: they say how the objects are read, and a mistake shows at once.
    """
    data, model = keys.get("data"), keys.get("model")
    objects = {}  # each with the key that will stand for it
    if _is_data(data):
        objects["data"] = "data.path"
    if callable(model):
        objects["model"] = "model._target_"
    if not objects:
        return keys
    keys = {key: value for key, value in keys.items() if key not in objects}
    named = {*keys, *(argument.partition("=")[0].lstrip("+") for argument in arguments)}
    for group, key in objects.items():
        if key in named:
            raise UserError(f"{group}= and {key} both name the {group}. Give one.")
    config = compose(arguments, keys | ({"data.path": os.devnull} if "data" in objects else {}))
    if callable(model):
        keys["model._target_"] = _model_target(model, config.model.args)
    if isinstance(data, pd.DataFrame):
        keys["data.path"] = stored_frame(data, config.data)
        keys["data.image_root"] = config.data.image_root or Path.cwd()
    elif "data" in objects:
        keys["data.path"] = stored_datasets(data, config.data)
    return keys


def _is_data(data: Any) -> bool:
    """Whether `data=` holds the data themselves, and not keys or a preset's name."""
    parts = data.values() if isinstance(data, dict) else [data]
    return isinstance(data, pd.DataFrame) or any(map(is_dataset, parts))


def _model_target(function: Callable[..., nn.Module], args: dict[str, Any]) -> str:
    """Return a module's function by its import path, and hold any other under a digest of its layers.

    By that digest a resume, or a study's second call, tells one lambda from another.
    """
    if isinstance(function, nn.Module):
        raise UserError(
            "model= takes a function from the number of outputs to a network, not the network itself: "
            "model=lambda outputs: network."
        )
    if (path := plugins.import_path(function)) and not path.startswith("__main__."):
        return path
    with torch.random.fork_rng(devices=[]):
        found = plugins.call(
            "model= is called with the number of outputs, then model.args", function, 2, **args
        )
    if not isinstance(found, nn.Module):
        raise UserError(f"model= must return a torch.nn.Module, not {type(found).__name__}.")
    layers = re.sub(r" at 0x\w+", "", repr(found))
    shapes = [(name, *tensor.shape) for name, tensor in found.named_parameters()]
    latest("learner", None, lambda: None)  # an earlier run's network may have these layers and other code
    return plugins.hold_model(function, digest([layers, shapes])[:8])


def _listed(schema: type, values: dict[str, Any]) -> dict[str, Any]:
    """One name stands for a list of one, as on the command line."""
    return {
        key: [value] if isinstance(value, str) and hint_of(schema, [key]) == list[str] else value
        for key, value in values.items()
    }


def _read_csv(path: Path, *names: str) -> pd.DataFrame:
    """The columns of `names` stay text, even for a site called 007 or NA."""
    blanks = {name: [""] for name in pd.read_csv(path, nrows=0) if name not in names}
    text = dict.fromkeys(names, plain_cell)
    return pd.read_csv(path, converters=text, keep_default_na=False, na_values=blanks)


def _plain(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple | range):
        return [_plain(item) for item in value]
    return os.fspath(value) if isinstance(value, os.PathLike) else value
