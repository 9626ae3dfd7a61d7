"""A client's images, split and encoded. They stay loaded from one request to the next."""

import functools
import threading
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch

from fedwin.clients.setup import Setup
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.typed import parse
from fedwin.data import Preprocessing, Site, open_federation, open_site, split_site
from fedwin.data.volumes.volume import Volumes
from fedwin.devices import DeviceRows
from fedwin.errors import UserError
from fedwin.federation.accounting import Unit
from fedwin.tasks import Task

T = TypeVar("T")

_thread = threading.local()


def latest(slot: str, key: object, make: Callable[[], T]) -> T:
    """Return what this thread last made for `slot` if its `key` was equal, and else `make()` anew."""
    kept = vars(_thread)
    if slot not in kept or kept[slot][0] != key:
        kept.pop(slot, None)  # which frees the last before the next is made
        kept[slot] = key, make()
    return kept[slot][1]


@dataclass(frozen=True)
class Source:
    """One site's data. `train` and `validation` are rows of `site.table`, `images` and `targets`."""

    site: Site
    images: np.ndarray
    train: np.ndarray
    validation: np.ndarray
    _targets: dict[tuple[str, ...], np.ndarray] = field(default_factory=dict, init=False)
    _rows: dict[tuple[int, torch.device], DeviceRows] = field(default_factory=dict, init=False)

    @property
    def name(self) -> str:
        return self.site.name

    @functools.cached_property
    def fingerprint(self) -> str:
        return self.site.fingerprint()

    @property
    def patients(self) -> np.ndarray:
        """Each row's patient, whatever its case, or "" where none is named."""
        return self.site.table["patient"].str.casefold().to_numpy()

    @property
    def unit(self) -> Unit:
        """What a new private run protects here."""
        return "patient" if (self.site.table["patient"] != "").any() else "image"

    def train_units(self, unit: Unit) -> list[np.ndarray]:
        """Return the training rows of each unit. An image without a patient is a unit of its own."""
        patients, rows = self.patients, dict[str | int, list[int]]()
        for row in self.train.tolist():
            key = patients[row] if unit == "patient" and patients[row] else row
            rows.setdefault(key, []).append(row)
        return [np.array(group) for group in rows.values()]

    def targets(self, task: Task) -> np.ndarray:
        key = (type(task).__name__, *task.classes)
        if key not in self._targets:
            self._targets[key] = task.targets(self.site)
        return self._targets[key]

    def on(self, device: torch.device, array: np.ndarray | Volumes) -> Any:
        """`images` or `targets`, as `device` reads them in every round: `DeviceRows`, unless volumes."""
        if isinstance(array, Volumes):
            return array
        if (id(array), device) not in self._rows:
            self._rows[id(array), device] = DeviceRows(array, device)
        return self._rows[id(array), device]


Loader = Callable[[Site, DataConfig, int], Source]  # as `load_source`
Opener = Callable[[Setup, Plan, str, Loader], list[Source]]  # as `open_sources`


def load_source(site: Site, data: DataConfig, seed: int) -> Source:
    """Decode a site's images, and split them into training and validation rows."""
    images = site.images(Preprocessing.of(data))
    return Source(site, images, *split_site(site, val_fraction=data.val_fraction, seed=seed))


def forget_sites() -> None:
    """Have the next request read the disk afresh, though it is of the same run."""
    vars(_thread).pop("sites", None)


def open_sources(setup: Setup, plan: Plan, run: str, load: Loader) -> list[Source]:
    """Open the client's sites. Each run reads the disk afresh, and a worker's simulated sites share that."""
    keys, seed, simulated = plan.site_data(setup.data), plan.seed, setup.simulated

    def open_sites() -> tuple[DataConfig, dict[str, Site], dict[str, Source]]:
        data = parse(DataConfig, asdict(keys))  # the server's keys may conflict with the site's
        if simulated is None:
            return data, {setup.name: open_site(data, setup.name)}, {}
        count, held_out = simulated.num_clients, list(simulated.held_out)
        found = open_federation(data, seed=seed, num_clients=count, held_out=held_out)
        return data, found.train | found.unseen, {}

    whose = (simulated.num_clients, simulated.held_out) if simulated else setup.name
    data, sites, loaded = latest("sites", (run, keys, seed, load, whose), open_sites)
    names = simulated.sites if simulated else [setup.name]
    for name in names:
        if name not in sites:
            raise UserError(f"The site {name} is not in the data on this machine.")
        if name not in loaded:
            loaded[name] = load(sites[name], data, seed)
    return [loaded[name] for name in names]
