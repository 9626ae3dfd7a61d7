"""Federated learning between hospitals, for models that work at a hospital that took no part.

These functions import PyTorch and Flower only when they are called, so `fedwin.nn` needs no Flower.
"""

import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedwin.loading import importing
from fedwin.tracker import Tracker as Tracker

if TYPE_CHECKING:
    from torch import nn

    from fedwin.store.bundle.metadata import Adaptation
    from fedwin.store.bundle.predictor import Bundle
    from fedwin.workflows.api import FinishedRun, FinishedStudy

__version__ = "0.2.0"

# These libraries call home unless told not to, and read their switches on import.
os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION="1",
    RAY_USAGE_STATS_ENABLED="0",
    ORT_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_HUB_DISABLE_UPDATE_CHECK="1",
    MLFLOW_DISABLE_TELEMETRY="true",
)


def run(*arguments: str, **keys: Any) -> "FinishedRun":
    """Do what `fedwin.simulate` does, and return the finished run.

    Keys come as text, as on the command line, or as keywords, with a dict for a group's keys:

        fedwin.run("data.path=images", held_out=["north"], method="fedavg", train={"lr": 0.02})

    `data` may also be a DataFrame with a manifest's columns, a dict from site names to Datasets, or one
    Dataset to deal out. `model` may be a function from the number of outputs to a network.
    """
    with importing():
        from fedwin.workflows.api import run

    return run(arguments, keys)


def run_study(*arguments: str, **keys: Any) -> "FinishedStudy":
    """Do what `fedwin.study` does, and return its tables as DataFrames.

    Keys come as for `run`. A second call with the same `out` does only the runs that are missing:

        study = fedwin.run_study("data.path=images", methods=["fedavg", "fedwin"], seeds=[0, 1], out="study")
        study.tables["unseen_sites"]

    If a run fails, the others finish and the report is written, and then a `UserError` names it.
    """
    with importing():
        from fedwin.workflows.api import study

    return study(arguments, keys)


def adapt_bundle(*arguments: str, **keys: Any) -> "Adaptation":
    """Do what `fedwin.adapt` does, and return what it found. Keys come as for `run`.

    fedwin.adapt_bundle(bundle="model", data={"path": "labelled"}, out="adapted").changes
    """
    with importing():
        from fedwin.workflows.api import adapt

    return adapt(arguments, keys)


def network(*arguments: str, outputs: int = 2, **keys: Any) -> "nn.Module":
    """The network that `run` would train with the same keys, at its starting weights, on the CPU.

    fedwin.network("model=resnet18", "data.image_size=224", outputs=5)
    """
    with importing():
        from fedwin.workflows.api import network

    return network(arguments, keys, outputs)


def load(bundle: str | Path, *, model: "Callable[..., nn.Module] | None" = None, **options: Any) -> "Bundle":
    """Open a bundle (`RUN/model`) to predict with: `fedwin.load(bundle).predict(image)`.

    `options` are `Bundle`'s, such as `device=` and `site_state=`. A bundle never names code to run:
    if its model or method came from a `_target_`, repeat that, as `targets={"model": "package.Net"}`.
    If its model was a function, give that again as `model`.
    """
    with importing():
        from fedwin.plugins import hold_model
        from fedwin.store.bundle.predictor import Bundle

    if model is not None:
        options["targets"] = (options.get("targets") or {}) | {"model": hold_model(model, f"{id(model):x}")}
    return Bundle(bundle, **options)
