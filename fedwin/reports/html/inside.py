"""What the reports show of a method's insides, and of its settings."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from pathlib import PurePath
from typing import Any

import numpy as np

from fedwin.configs.data_schema import place_of
from fedwin.federation.bank import Bank, is_summed
from fedwin.reports.html.figures import Heat, Lines, Panel, line_figure
from fedwin.store.checkpoint import load_checkpoint
from fedwin.store.run_folder import RunFolder

MOST_SITES = 30  # a larger matrix cannot be read
_PLACES = ("evaluate_on", "out", "resume")


def distance_tables(runs: Sequence[RunFolder]) -> list[Heat]:
    """The DCN paper's Fig. 1, at the first layer and over all: the mean over runs that have both sites."""
    found: dict[str, dict[tuple[str, str], list[float]]] = {}
    for run in runs:
        state = load_checkpoint(run.path)
        if (
            state is None
            or is_summed(state.best.summaries)
            or not 1 < len(state.best.summaries) <= MOST_SITES
        ):
            continue
        bank, parts = Bank(state.best.summaries, "pooled"), {}
        layers = [layer for site in run.summary()["sites"].values() for layer in site.get("own_weight", {})]
        if layers and (scale := state.best.weights.get(f"{layers[0]}.unseen.weight")) is not None:
            parts["first layer"] = slice(len(scale))
        for title, channels in (parts | {"all layers": slice(None)}).items():
            matrix = distances(bank.rows[:, :2, channels].double().numpy())
            for (i, one), (j, other) in combinations(enumerate(bank.sites), 2):
                found.setdefault(title, {}).setdefault((one, other), []).append(matrix[i, j])
    return [_heat(title, {k: float(np.mean(v)) for k, v in pairs.items()}) for title, pairs in found.items()]


def distances(rows: np.ndarray) -> np.ndarray:
    """Between sites' [mean, variance] rows, [sites, 2, channels], in deviations of their pool."""
    points = np.stack([rows[:, 0], np.sqrt(rows[:, 1])], axis=1) / np.sqrt(rows[:, 1].mean(axis=0) + 1e-5)
    return np.array([np.sqrt(((points - point) ** 2).sum(axis=1).mean(axis=1)) for point in points])


def weight_by_depth(sites: Sequence[Mapping[str, Any]]) -> dict[int, float]:
    """DCN's w at each layer, numbered from 1: the mean over these entries of summaries."""
    weights = [list(site["own_weight"].values()) for site in sites if site.get("own_weight")]
    return dict(enumerate(np.mean(weights, axis=0).tolist(), 1)) if weights else {}


def conditioning_figure(weights: Lines, episodes: Lines, order: Sequence[str] = ()) -> str | None:
    """The DCN paper's Fig. 4, and the episodes' loss."""
    panels = [
        Panel("Weight on the image's own moments", "layer, from the input", "w", weights, (0, 1)),
        Panel("Meta-episodes at the server", "round", "loss", episodes),
    ]
    return line_figure(panels, order)


def shown_settings(keys: Mapping[str, Any]) -> dict[str, Any]:
    """Dotted keys that are set, without any path."""
    shown = {key: value for key, value in keys.items() if value not in (None, [], {})}
    shown = {key: value for key, value in shown.items() if key not in _PLACES and not place_of(key)}
    if not shown.get("probe.enabled"):
        shown = {key: value for key, value in shown.items() if not key.startswith("probe.")}
    for key in ("model.pretrained", "probe.pretrained"):
        if isinstance(shown.get(key), str):
            shown[key] = PurePath(shown[key]).name
    return shown


def model_of(keys: Mapping[str, Any]) -> str:
    name = keys.get("model._target_") or keys["model.name"]
    start = "pretrained" if keys["model.pretrained"] else "from scratch"
    if keys.get("data.volumes.enabled") and (patch := keys.get("data.volumes.patch")):
        return f"{name}, {start}, {' x '.join(map(str, patch))} voxels"
    return f"{name}, {start}, {keys['data.image_size']} px"


def _heat(title: str, pairs: dict[tuple[str, str], float]) -> Heat:
    sites, top = sorted({site for pair in pairs for site in pair}), max(*pairs.values(), 1e-9)
    values = [[pairs.get((min(one, other), max(one, other))) for other in sites] for one in sites]
    texts = [["" if value is None else f"{value:.2f}" for value in row] for row in values]
    return Heat(title, sites, sites, texts, [[(value or 0) / top for value in row] for row in values])
