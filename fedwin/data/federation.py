"""Opening the sites of a run."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from fedwin.configs.data_schema import MOST_SYNTHETIC_SITES, DataConfig
from fedwin.data.cleaning import cleaned
from fedwin.data.labels import in_order, name_key
from fedwin.data.listing import Catalogue, some
from fedwin.data.readers import read_catalogue
from fedwin.data.site import SKIP_HINT, Site
from fedwin.data.splits import divide_sites
from fedwin.data.synthetic.hospitals import DEFAULT_HOSPITALS, SyntheticSite, hospital_names
from fedwin.errors import UserError, raise_problems


@dataclass
class Federation:
    train: dict[str, Site]
    unseen: dict[str, Site]
    notes: list[str] = field(default_factory=list)  # what reading passed over, outside any one site


def open_federation(
    data: DataConfig, *, seed: int, num_clients: int | None, held_out: list[str]
) -> Federation:
    """The training and unseen sites. `seed` matters only where `num_clients` divides sites."""
    if data.path is None:
        return _synthetic_federation(data, num_clients, held_out)
    catalogue = read_catalogue(data)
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
    return Federation(train, {name: sites[name] for name in unseen}, notes + unused_entries(data, catalogue))


def open_site(data: DataConfig, name: str) -> Site:
    """One site alone. Where the data hold several, it is the one called `name`, or that of `data.sites`."""
    if data.path is None:
        return SyntheticSite(name, data)
    catalogue = read_catalogue(data, alone=name)
    names = in_order(catalogue.sites)
    found = [other for other in names if name_key(other) == name_key(name) or len(names) == 1]
    found = found or matched_sites("data.sites", data.sites, names)
    if len(found) != 1:
        raise_problems(f"{data.path} has bad rows", [] if names else catalogue.problems)
        raise UserError(
            f"{data.path} holds the sites {some(names, 30)}, and none is {name!r}. Name one site's folder or "
            "manifest, or choose with data.sites=[NAME]. If these are classes, set data.layout=folders."
        )
    listing = catalogue.sites[found[0]]
    listing.problems += catalogue.problems
    listing.notes += catalogue.notes
    site = _opened(Catalogue({found[0]: listing}), found, data)[found[0]]
    site.name = name
    return site


def site_names(data: DataConfig) -> list[str]:
    """Every site that a run could train on or hold out."""
    if data.path is None:
        return in_order(data.sites) or hospital_names(DEFAULT_HOSPITALS + data.synthetic.unseen)
    return chosen_names(data, read_catalogue(data))


def chosen_names(data: DataConfig, catalogue: Catalogue) -> list[str]:
    names = in_order(catalogue.sites)
    if not names:
        raise_problems(f"{data.path} names no site", catalogue.problems)
    return matched_sites("data.sites", data.sites, names) or names


def unused_entries(data: DataConfig, catalogue: Catalogue) -> list[str]:
    """A note for each label in `data.label_map` that no image has. An unknown site is an error."""
    labels = {
        name: {name_key(label) for label in set(s.table["label"])} for name, s in catalogue.sites.items()
    }
    unused = []
    matched_sites(
        "data.mask_values", [k for k, v in data.mask_values.items() if isinstance(v, Mapping)], [*labels]
    )
    for key, value in data.label_map.items():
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


def _opened(catalogue: Catalogue, names: list[str], data: DataConfig) -> dict[str, Site]:
    sites = {}
    for name in names:
        listing, bad = cleaned(name, catalogue.sites[name], data)
        sites[name] = Site(name, listing, data, bad)
    if not data.skip_bad:
        problems = [problem for site in sites.values() for problem in site.listing.problems]
        raise_problems(f"Some images cannot be used ({SKIP_HINT})", catalogue.problems + problems)
    for name, site in sites.items():
        if site.listing.table.empty:
            causes = site.listing.problems + site.listing.notes or ["it lists none."]
            raise_problems(f"Site {name} has no usable image (data.sites chooses the sites)", causes)
    return sites


def _synthetic_federation(data: DataConfig, num_clients: int | None, held_out: list[str]) -> Federation:
    if num_clients is not None and not 1 <= num_clients <= MOST_SYNTHETIC_SITES:
        raise UserError(
            f"num_clients={num_clients} must be from 1 to {MOST_SYNTHETIC_SITES} for synthetic data."
        )
    count = num_clients or DEFAULT_HOSPITALS
    names = in_order(data.sites) or hospital_names(count + max(data.synthetic.unseen, len(set(held_out))))
    unseen = matched_sites("held_out", held_out, names)
    train = [name for name in names if name not in unseen]
    if not data.sites:
        train, unseen = train[:count], unseen or train[count:]
    elif not train:
        raise UserError(f"held_out names every site ({some(names, 30)}). Leave at least one to train on.")
    elif num_clients not in (None, len(train)):
        raise UserError(f"num_clients={num_clients}, but data.sites leaves {len(train)} hospitals to train.")
    return Federation(
        {name: SyntheticSite(name, data) for name in train},
        {name: SyntheticSite(name, data) for name in unseen},
    )
