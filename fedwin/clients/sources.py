"""A client's images, split and encoded. They stay loaded from one request to the next."""

import dataclasses
import functools
import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from fedwin.clients.caches import latest_by_thread
from fedwin.clients.setup import Setup
from fedwin.configs.data_schema import DataConfig
from fedwin.configs.plan import Plan
from fedwin.configs.typed import parse
from fedwin.data import Preprocessing, Site, open_federation, open_site, split_site
from fedwin.data.volumes.cached import Volumes
from fedwin.devices.rows import DeviceRows
from fedwin.errors import UserError
from fedwin.federation.accounting import Unit
from fedwin.tasks import Task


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
    def unit(self) -> Unit:
        """What a new private run protects here."""
        return "patient" if (self.site.table["patient"] != "").any() else "image"

    def train_units(self, unit: Unit) -> list[np.ndarray]:
        """The training rows of each unit. An image without a patient is a unit of its own."""
        patients, rows = _patients(self.site), dict[str | int, list[int]]()
        for row in self.train.tolist():
            rows.setdefault((unit == "patient" and patients[row]) or row, []).append(row)
        return [*map(np.array, rows.values())]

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


Opener = Callable[[Setup, Plan, str], list[Source]]  # as `open_sources`


def load_source(site: Site, data: DataConfig, seed: int, private: bool = False) -> Source:
    """In a `private` run, no training image decides which others validate, and no patient does both."""
    images = site.images(Preprocessing.of(data))
    train, validation = split_site(site, val_fraction=data.val_fraction, seed=seed, by_name=private)
    if private:
        patients = _patients(site)
        trained = set(patients[train]) - {""}
        validation = validation[[patient not in trained for patient in patients[validation]]]
    return Source(site, images, train, validation)


def _patients(site: Site) -> np.ndarray:
    return site.table["patient"].str.casefold().to_numpy()


class _Sites:
    """The sites that one request's data keys open, each loaded on first use."""

    def __init__(self, sites: dict[str, Site], data: DataConfig, seed: int, private: bool) -> None:
        self.sites, self.data, self.seed, self.private = sites, data, seed, private
        self.loaded: dict[str, Source] = {}

    def source(self, name: str) -> Source:
        if name not in self.sites:
            raise UserError(f"The site {name} is not in the data on this machine.")
        if name not in self.loaded:
            self.loaded[name] = load_source(self.sites[name], self.data, self.seed, self.private)
        return self.loaded[name]


def open_sources(setup: Setup, plan: Plan, run: str) -> list[Source]:
    """The client's sites: one, unless it trains on several pooled. Each run reads the disk afresh."""
    data = json.dumps(dataclasses.asdict(plan.site_data(setup.data)))
    private = plan.privacy.epsilon is not None
    if (simulated := setup.simulated) is None:
        return [_own_site(run, data, plan.seed, private, setup.name).source(setup.name)]
    sites = _all_sites(run, data, plan.seed, private, simulated.num_clients, tuple(simulated.held_out))
    return [sites.source(name) for name in simulated.sites]


@latest_by_thread
def _own_site(run: str, data_keys: str, seed: int, private: bool, name: str) -> _Sites:
    data = parse(DataConfig, json.loads(data_keys))
    return _Sites({name: open_site(data, name)}, data, seed, private)


@latest_by_thread
def _all_sites(
    run: str, data_keys: str, seed: int, private: bool, num_clients: int | None, held_out: tuple[str, ...]
) -> _Sites:
    data = parse(DataConfig, json.loads(data_keys))
    federation = open_federation(data, seed=seed, num_clients=num_clients, held_out=list(held_out))
    return _Sites(federation.train | federation.unseen, data, seed, private)
