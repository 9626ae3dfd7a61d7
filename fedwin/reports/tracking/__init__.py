"""Experiment trackers: finding those that `track` names, and telling them of a run."""

import dataclasses
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self

from fedwin import plugins
from fedwin.errors import UserError, require_extra
from fedwin.files import load_json, read_file, write_json
from fedwin.store.checkpoint import Measurement, load_checkpoint
from fedwin.store.run_folder import RunFolder
from fedwin.tasks.metrics import mean
from fedwin.tracker import Tracker
from fedwin.trees import flatten

logger = logging.getLogger(__name__)

BUILT_IN = {  # each one's class, and the modules that its extra installs
    "tensorboard": (f"{__name__}.tensorboard.TensorBoard", ["tensorboard"]),
    "mlflow": (f"{__name__}.mlflow.MLflow", ["mlflow", "sqlalchemy", "alembic"]),
}
FORMAT, TRACKED = 1, "tracked.json"  # it names the trackers that hold a run's final scores
_SECTIONS = {"unseen": "validation", "site": "validation_site_view", "": "train"}  # by a measurement's view


def tracker_class(name: str) -> type[Tracker]:
    target, modules = BUILT_IN.get(name, (name, []))
    require_extra(name, f"track={name}", *modules)
    if "." not in target:
        raise UserError(f"track={name} must be {', '.join(BUILT_IN)}, or the import path of a Tracker.")
    found = plugins.by_target("track", target)
    if not (isinstance(found, type) and issubclass(found, Tracker)):
        raise UserError(f"track={name} is not a subclass of fedwin.Tracker.")
    return found


class Tracking:
    """A run's trackers, open inside `with`."""

    def __init__(self, folder: RunFolder, names: list[str] | None = None) -> None:
        """Without `names`, those of the run's own `track`."""
        self.folder, self.names = folder, dict.fromkeys(folder.config().track if names is None else names)
        self._open: dict[str, Tracker] = {}
        self._told: dict[str, int] = {}  # the last round that each one holds
        self._finished: set[str] = set()

    def __enter__(self) -> Self:
        for name in self.names:
            with self._guarded(name):
                settings = flatten(dataclasses.asdict(self.folder.config()))
                self._open[name] = tracker = tracker_class(name)()
                self._told[name] = tracker.start(self.folder.path, settings) or 0
        return self

    def __exit__(self, *error: object) -> None:
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.close()
                if name in self._finished:  # only now, since a tracker may write as it closes
                    names = sorted({name, *_tracked(self.folder)})
                    write_json(self.folder.path / TRACKED, {"format": FORMAT, "trackers": names})

    def catch_up(self, history: list[Measurement]) -> None:
        """Send each tracker the rounds that it lacks."""
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                rounds = by_round(row for row in history if row.round > self._told[name])
                for number, metrics in rounds.items():
                    tracker.log_round(number, metrics)
                    self._told[name] = number

    def finish(self) -> None:
        for name, tracker in list(self._open.items()):
            with self._guarded(name):
                tracker.finish(final_scores(summary := self.folder.summary()), summary)
                self._finished.add(name)

    @contextmanager
    def _guarded(self, name: str) -> Iterator[None]:
        """Hours of training must not end for a dashboard's sake."""
        try:
            yield
        except Exception as error:
            logger.warning(
                f"track={name} failed, and is told no more: {type(error).__name__}: {error}. "
                "metrics.csv holds every figure."
            )
            if tracker := self._open.pop(name, None):
                with self._guarded(name):
                    tracker.close()


def track_finished(folder: RunFolder, names: list[str] | None = None) -> None:
    """Bring trackers up to date with a run that has finished."""
    with Tracking(folder, names) as tracking:
        if tracking.names:
            tracking.catch_up(state.history if (state := load_checkpoint(folder.path)) else [])
            tracking.finish()


def track_afterwards(folder: RunFolder, names: list[str]) -> None:
    """Tell of a finished run those of `names` that lack its final scores, as new ones do, or after a kill."""
    if new := [name for name in names if name not in _tracked(folder)]:
        for name in new:
            tracker_class(name)
        track_finished(folder, new)


def _tracked(folder: RunFolder) -> list[str]:
    path = folder.path / TRACKED
    return load_json(read_file(path), FORMAT, path).get("trackers", []) if path.exists() else []


def by_round(history: Iterable[Measurement]) -> dict[int, dict[str, float]]:
    """`<section>/<metric>` is the mean over the sites, and `<section>/<metric>/<site>` one site's."""
    rounds: dict[int, dict[str, list[float | None]]] = defaultdict(lambda: defaultdict(list))
    for row in history:
        name = f"{_SECTIONS[row.view]}/{row.metric.removeprefix('train_')}"
        for each in [name, f"{name}/{row.site}"] if row.site else [name]:
            rounds[row.round][each].append(row.value)
    return {
        number: {name: value for name, values in named.items() if (value := mean(values)) is not None}
        for number, named in sorted(rounds.items())
    }


def final_scores(summary: dict[str, Any]) -> dict[str, float]:
    scores = {key: summary[key] for key in ("selected_round", "validation_mean", "train_mean", "unseen_mean")}
    scores |= {f"{site['role']}/{name}": site["score"] for name, site in summary["sites"].items()}
    return {f"final/{name}": float(score) for name, score in scores.items() if score is not None}
