"""Opening the sites of a run, each with the reader that its keys choose."""

import logging
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import pandas as pd

from fedwin import plugins
from fedwin.configs.data_schema import MOST_SYNTHETIC_SITES, OWN_STEPS, TEST_SITE, DataConfig
from fedwin.data.bags import site_in_bags
from fedwin.data.cleaning import cleaned, fields_of, read_names
from fedwin.data.labels import in_order, keys_at, name_key, own_keys, site_key
from fedwin.data.layouts.folders import read_folders, read_mask_folders, unlabelled_catalogue
from fedwin.data.layouts.public import PUBLIC_LAYOUTS, read_medmnist
from fedwin.data.listing import Catalogue, Listing, OneSiteError, some
from fedwin.data.site import SKIP_HINT, Site
from fedwin.data.splits import deal_out, divide_sites
from fedwin.data.synthetic.hospitals import DEFAULT_HOSPITALS, SyntheticSite, hospital_names
from fedwin.data.tables.manifest import catalogue_of_rows, read_manifest
from fedwin.data.walk import absolute, entries, suffix_of
from fedwin.errors import UserError, raise_problems
from fedwin.words import counted

_MANIFESTS = ("manifest.csv", "manifest.tsv", "manifest.xlsx")
_ANY_SITES = {"manifest", "labels", "metadata", "data", "images", "train", "val", "test"}  # files' names
_AFTER_LISTING = {"mask_values", "snap_masks", "mask_orientation", "skip_bad", *OWN_STEPS}

DEALT = "data.partition="  # how the note on dealt sites starts

log = logging.getLogger(__name__)


def read_catalogue(data: DataConfig, alone: str | None = None) -> Catalogue:
    """The sites at `data.path`, and those with a path of their own.

    With `alone`, only that site's keys count, and data that name no site are the site of that name.
    """
    if alone is not None:
        return _read(keys_at(data, alone), alone)
    own: dict[str, Listing] = {}
    seen: set[str] = set()  # at the common path
    for name, keys in data.site_keys.items():
        try:
            if keys.get("path"):
                catalogue = _read(keys_at(data, name), name)
                own[name] = one_listing(catalogue, only_site(catalogue, name, keys_at(data, name)))
            elif keys.keys() - _AFTER_LISTING:
                catalogue = _read(keys_at(data, name), None)
                seen |= {*map(name_key, catalogue.sites)}
                for found in (found for found in catalogue.sites if name_key(found) == name_key(name)):
                    own[found] = catalogue.sites[found]
        except UserError as error:
            raise UserError(f"At {name}, whose own keys are {site_key(name, '*')}: {error}") from error
    replaced = {*map(name_key, own)}
    try:
        catalogue = Catalogue({}) if data.path is None and own else _read(data, None)
    except UserError:
        if not seen or seen - replaced:  # or else no site needs the common keys to do
            raise
        catalogue = Catalogue({})
    catalogue.sites = {n: s for n, s in catalogue.sites.items() if name_key(n) not in replaced} | own
    return catalogue


def only_site(catalogue: Catalogue, name: str, data: DataConfig, chosen: Sequence[str] = ()) -> str:
    """Which of the catalogue's sites is meant by `name`: the only one, its namesake, or the `chosen` one."""
    names = in_order(catalogue.sites)
    found = [other for other in names if name_key(other) == name_key(name) or len(names) == 1]
    found = found or [other for other in names if name_key(other) in map(name_key, chosen)]
    if len(found) != 1:
        raise_problems(f"{data.path} has bad rows", [] if names else catalogue.problems)
        raise UserError(
            f"{data.path} holds the sites {some(names, 30)}, and none is {name!r}. Name one site's folder or "
            "manifest, or choose with data.sites=[NAME]. If these are classes, set data.layout=folders; if "
            "they are a column that names no hospital, data.columns.site= ignores it."
        )
    return found[0]


def one_listing(catalogue: Catalogue, name: str) -> Listing:
    """A site that answers for the whole catalogue."""
    listing = catalogue.sites[name]
    listing.problems += catalogue.problems
    listing.notes += catalogue.notes
    listing.doubts += catalogue.doubts
    return listing


def _read(data: DataConfig, alone: str | None) -> Catalogue:
    catalogue = _listed(data, alone)
    for name, listing in catalogue.sites.items():
        read_names(listing, data, name)
    return catalogue


def _listed(data: DataConfig, alone: str | None) -> Catalogue:
    if not data.path:
        raise UserError("data.path is empty. Name a folder or a manifest.")
    path = absolute(data.path)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises where it may not look)
        raise UserError(f"data.path={data.path} does not exist, or may not be read.")
    if data.reader or data._target_:
        return _plugged_in(path, data, alone)
    if data.layout == "medmnist" or (path.is_file() and suffix_of(path.name) == "npz"):
        return read_medmnist(path, data)
    if manifest := _manifest_at(path, data.layout):
        return read_manifest(manifest, data, alone)
    if data.findings:
        raise UserError(f"data.findings names a manifest's columns, and {path} has no manifest in use.")
    if data.layout in PUBLIC_LAYOUTS:
        return PUBLIC_LAYOUTS[data.layout](path, replace(data, columns={}))
    if data.masks:
        return read_mask_folders(path, alone, data)
    if "label" in fields_of(data.pattern):
        return unlabelled_catalogue(path, alone, data.volume_channels)
    return read_folders(path, alone, guess=data.layout == "auto", channels=data.volume_channels)


def _manifest_at(path: Path, layout: str) -> Path | None:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"data.path={path} is neither a file nor a folder.")
        return path
    found = [entry.name for entry in entries(path) if entry.name.lower() in _MANIFESTS and layout == "auto"]
    if len(found) > 1:
        raise UserError(f"{path} holds {' and '.join(found)}. Name one as data.path.")
    return path / found[0] if found else None


def _plugged_in(path: Path, data: DataConfig, alone: str | None) -> Catalogue:
    """A reader takes the path and gives a manifest's rows, which are checked as a manifest's are."""
    name = data.reader or data._target_ or ""
    reader = plugins.by_name("reader", name) if data.reader else plugins.by_target("data._target_", name)
    if not callable(reader):
        raise UserError(f"The reader {name} must be a function that takes data.path.")
    rows = reader(path)
    if not isinstance(rows, pd.DataFrame):
        rows = list(rows) if isinstance(rows, Iterable) else [rows]
        if not all(isinstance(row, dict) for row in rows):
            raise UserError(f"The reader {name} must give a DataFrame, or a dict for each image.")
        rows = pd.DataFrame(rows, dtype=object)
    cells = (
        ["" if pd.isna(cell) is True else str(cell).strip() for cell in row] for row in rows.itertuples(False)
    )
    root = path if path.is_dir() else path.parent
    return catalogue_of_rows(f"The reader {name}", root, [*map(str, rows)], enumerate(cells, 1), data, alone)


@dataclass
class Federation:
    train: dict[str, Site]
    unseen: dict[str, Site]
    notes: list[str] = field(default_factory=list)  # what reading passed over, outside any one site
    doubts: list[str] = field(default_factory=list)  # what it may have misread there


def open_federation(
    data: DataConfig, *, seed: int, num_clients: int | None, held_out: list[str]
) -> Federation:
    """Open the training and unseen sites. `seed` matters only where `num_clients` divides sites."""
    if data.is_synthetic:
        return _synthetic_federation(data, num_clients, held_out)
    if data.partition:
        return _dealt_federation(data, num_clients or 1, held_out)
    try:
        catalogue = read_catalogue(data)
    except OneSiteError as error:
        raise OneSiteError(
            f"{error} To deal it out to sites, add data.partition=iid num_clients=N."
        ) from error
    names = chosen_names(data, catalogue)
    unseen = matched_sites("held_out", held_out, names)
    if len(unseen) == len(names):
        raise UserError(f"held_out names every site ({some(names, 30)}). Leave at least one to train on.")
    sites = _opened(catalogue, names, data)
    train = {name: site for name, site in sites.items() if name not in unseen}
    if num_clients is not None and num_clients < len(train):
        raise UserError(
            f"num_clients={num_clients} is fewer than the {len(train)} training sites ({some(train, 30)}). "
            "Name the sites to use with data.sites=[...], or those to leave unseen with held_out=[...]."
        )
    if num_clients is not None and num_clients > len(train):
        train = divide_sites(train, num_clients, seed)
        if len(train) < num_clients or train.keys() & unseen:
            raise UserError(
                "num_clients calls a site's parts <site>.1, <site>.2, ...: rename the site so called."
            )
    notes = catalogue.notes + [f"data.skip_bad left out {problem}" for problem in catalogue.problems]
    notes += unused_entries(data, catalogue)
    return Federation(train, {name: sites[name] for name in unseen}, notes, catalogue.doubts)


def _dealt_federation(data: DataConfig, clients: int, held_out: list[str]) -> Federation:
    """Deal one site's data out to `clients` sites, and hold out a test site."""
    if {*map(name_key, held_out)} - {TEST_SITE}:
        raise UserError(f"data.partition holds out its own site, {TEST_SITE}. Leave held_out out.")
    catalogue = read_catalogue(data, alone="all")
    if len(names := chosen_names(data, catalogue)) > 1:
        raise UserError(
            f"data.partition deals out one site's data, and {data.path} holds {some(names, 30)}. Choose one "
            "with data.sites=[NAME], or leave data.partition out. If these are classes, set "
            "data.layout=folders; data.columns.site= ignores a manifest's sites."
        )
    (whole,) = _opened(Catalogue({names[0]: one_listing(catalogue, names[0])}), names, data).values()
    train, test = deal_out(whole, clients)
    how = f"dirichlet with data.alpha={data.alpha:g}" if data.partition == "dirichlet" else "iid"
    note = (
        f"{DEALT}{how} dealt these sites out of one data set, so they are not real hospitals. The site "
        f"{TEST_SITE} was set aside first and chose nothing. Its score is that of new patients from the same "
        "source, and says nothing about another hospital."
    )
    return Federation(train, {TEST_SITE: test}, [note, *unused_entries(data, catalogue)])


def name_by_path(data: DataConfig) -> str:
    """What to call data that name no site: after their folder, or their file if its name is its own."""
    path = absolute(str(data.path))
    if not os.path.isfile(path):  # noqa: PTH113  (Path.is_file raises where it may not look)
        return path.name
    return path.parent.name if path.stem.lower() in _ANY_SITES else path.stem


def open_site(data: DataConfig, called: str | None) -> Site:
    """Open one site. Where the data hold several, it is the one so `called`, or that of `data.sites`.

    Without `called`, it has the name that its data give it, or else that of their path.
    """
    name = called or name_by_path(data)
    if data.partition:
        raise UserError("data.partition is for a simulation or a study. Here the data are one site's.")
    if data.is_synthetic:
        return SyntheticSite(name, data)
    if data.site_keys and not own_keys(data, name):
        if data.path is None:
            raise UserError(f"data.sites has keys for {some(data.site_keys, 30)}, and none for {name!r}.")
        log.warning(f"data.sites has keys for {some(data.site_keys, 30)}. None apply to {name}.")
    catalogue = read_catalogue(data, alone=name)
    found = only_site(catalogue, name, keys_at(data, name), data.chosen_sites)
    if own_keys(data, name):
        data = keys_at(data, name)
    site = _opened(Catalogue({found: one_listing(catalogue, found)}), [found], data)[found]
    site.name = called or found
    return site


def chosen_names(data: DataConfig, catalogue: Catalogue) -> list[str]:
    names = in_order(catalogue.sites)
    if not names:
        raise_problems(f"{data.path} names no site", catalogue.problems)
    matched_sites("data.sites", data.site_keys, names)
    return matched_sites("data.sites", data.chosen_sites, names) or names


def unused_entries(data: DataConfig, catalogue: Catalogue) -> list[str]:
    """A note for each label in `data.label_map` that no image has. An unknown site is an error."""
    labels = {
        name: {name_key(label) for label in set(s.table["label"])} for name, s in catalogue.sites.items()
    }
    unused = []
    matched_sites(
        "data.mask_values", [k for k, v in data.mask_values.items() if isinstance(v, Mapping)], [*labels]
    )
    own = [(name, keys["label_map"]) for name, keys in data.site_keys.items() if "label_map" in keys]
    for key, value in [*data.label_map.items(), *own]:
        if isinstance(value, Mapping):
            (site,) = matched_sites("data.label_map", [key], in_order(labels))
            unused += [f"{label} at {site}" for label in value if name_key(str(label)) not in labels[site]]
        elif not any(name_key(str(key)) in found for found in labels.values()):
            unused.append(str(key))
    return [f"data.label_map names labels that no image has: {some(unused)}."] if unused else []


def matched_sites(key: str, asked: Iterable[object], names: list[str]) -> list[str]:
    """The sites that a setting names, in their own order and spelling."""
    keys = {name_key(str(name)): str(name) for name in asked}
    known = {name_key(name) for name in names}
    if unknown := [name for found, name in keys.items() if found not in known]:
        raise UserError(f"{key} names {some(unknown)}, but the sites are {some(names, 110)}.")
    return [name for name in names if name_key(name) in keys]


def site_of(name: str, listing: Listing, data: DataConfig, **over: Any) -> Site:
    """Make a site of the listing, cleaned under the keys that hold at that site."""
    keys = replace(keys_at(data, name), **over)
    listing, bad = cleaned(name, listing, keys)
    return site_in_bags(name, listing, keys, bad)


def _opened(catalogue: Catalogue, names: list[str], data: DataConfig) -> dict[str, Site]:
    sites = {name: site_of(name, catalogue.sites[name], data) for name in names}
    problems = [] if data.skip_bad else [*catalogue.problems]
    problems += [text for site in sites.values() if not site.data.skip_bad for text in site.listing.problems]
    hint = "" if any(site.listing.misfits for site in sites.values()) else f" ({SKIP_HINT})"
    raise_problems(f"Some images cannot be used{hint}", problems)
    for name, site in sites.items():
        if site.listing.table.empty:
            causes = site.listing.problems + site.listing.notes + site.listing.asked or ["it lists none."]
            raise_problems(f"Site {name} has no usable image (data.sites chooses the sites)", causes)
    return sites


def _synthetic_federation(data: DataConfig, num_clients: int | None, held_out: list[str]) -> Federation:
    if num_clients is not None and not 1 <= num_clients <= MOST_SYNTHETIC_SITES:
        raise UserError(
            f"num_clients={num_clients} must be from 1 to {MOST_SYNTHETIC_SITES} for synthetic data."
        )
    count = num_clients or DEFAULT_HOSPITALS
    names = in_order(data.chosen_sites) or hospital_names(
        count + max(data.synthetic.unseen, len(set(held_out)))
    )
    unseen = matched_sites("held_out", held_out, names)
    train = [name for name in names if name not in unseen]
    if not data.chosen_sites:
        train, unseen = train[:count], unseen or train[count:]
    elif not train:
        raise UserError(f"held_out names every site ({some(names, 30)}). Leave at least one to train on.")
    elif num_clients not in (None, len(train)):
        raise UserError(
            f"num_clients={num_clients}, but data.sites leaves {counted(len(train), 'hospital')} to train."
        )
    return Federation(
        {name: SyntheticSite(name, data) for name in train},
        {name: SyntheticSite(name, data) for name in unseen},
    )
