"""Dividing a site's rows, always with a patient, and the copies of a picture, on one side."""

import copy
import heapq
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace

import numpy as np
import pandas as pd

from fedwin.configs.data_schema import OWN_LAYOUTS, TEST_SITE
from fedwin.data.duplicates import copies_among
from fedwin.data.labels import id_in, in_order, name_key
from fedwin.data.site import Site
from fedwin.errors import UserError
from fedwin.seeding import derive_seed
from fedwin.words import counted

_FEWEST_DEALT = 16  # images, so that a site keeps the ten that a summary needs once some validate


def _kin(patients: Iterable[str], copies: list[list[int]]) -> np.ndarray:
    """For each row, a number that it shares with its patient's other rows, its copies, and theirs."""
    keys = [patient.casefold() or row for row, patient in enumerate(patients)]
    numbers = pd.factorize(np.array(keys, dtype=object))[0]
    if not copies:
        return numbers
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    one, other = numbers[np.array([(group[0], row) for group in copies for row in group])].T
    links = coo_array((np.ones(len(one), bool), (one, other)), shape=(len(keys), len(keys)))
    return connected_components(links, directed=False)[1][numbers]


def _evident_patients(site: Site) -> Iterable[str]:
    """Where no patient is given, the ids that the paths hold, if each class has several."""
    table = site.table
    if table["patient"].any() or "patient" in site.data.columns:
        return table["patient"]
    ids = table["path"].str[len(site.folder) :].map(id_in)
    return ids if ids.groupby(site.strata).nunique().min() > 2 else table["patient"]


def _copies(site: Site) -> list[list[int]]:
    """As rows of its listing."""
    return [[row for _, row in group] for group in copies_among([site])] if site.data.join_copies else []


def _shuffled(rows: Iterable[int], kin: np.ndarray, seed: int) -> list[list[int]]:
    """The rows, in the groups that must stay together."""
    groups: dict[int, list[int]] = {}
    for row in rows:
        groups.setdefault(kin[row], []).append(row)
    found = list(groups.values())
    return [found[place] for place in np.random.default_rng(seed).permutation(len(found))]


def _strata(site: Site) -> list[str]:
    """A row's class or, with findings, the rarest one that it shows."""
    if not site.findings:
        return [name_key(label) for label in site.strata]
    positive = site.table[site.findings].to_numpy() == 1
    rarity = np.where(positive, positive.sum(axis=0), len(site) + 1)
    return np.where(positive.any(axis=1), rarity.argmin(axis=1), -1).astype(str).tolist()


def _validation_rows(groups: list[list[int]], strata: list[str], fraction: float) -> list[int]:
    """Take each patient who brings the classes nearer to their shares, and never a class's last image."""
    total = Counter(strata[row] for group in groups for row in group)
    target = {name: min(max(1, round(fraction * count)), count - 1) for name, count in total.items()}
    taken: Counter[str] = Counter()
    chosen: list[int] = []

    def cost(group: list[int]) -> float:
        """The change in squared distance from the targets."""
        change = 0.0
        for name, count in Counter(strata[row] for row in group).items():
            if taken[name] + count == total[name]:
                return np.inf
            change += count * (count + 2 * (taken[name] - target[name])) / total[name]
        return change

    def take(group: list[int]) -> None:
        chosen.extend(group)
        taken.update(strata[row] for row in group)

    left = []
    for group in groups:
        if cost(group) < 0:
            take(group)
        else:
            left.append(group)
    for name in sorted(total):  # a class whose patients are all too large still gets its smallest
        holders = [] if taken[name] else [g for g in left if any(strata[row] == name for row in g)]
        if holders and cost(best := min(holders, key=cost)) < np.inf:
            take(best)
            left.remove(best)
    return chosen


def _drawn_by_name(site: Site, kin: np.ndarray, fraction: float, seed: int) -> np.ndarray:
    """Whether each row validates. The name of its patient, or of its file, decides alone."""
    start, table = len(site.folder), site.table
    names = table["patient"].str.casefold().where(table["patient"] != "", table["path"].str[start:])
    first = names.str.replace(os.sep, "/").groupby(kin).transform("min")
    return np.array([derive_seed(seed, site.name, "split", name) < fraction * 2**63 for name in first])


def split_site(
    site: Site, *, val_fraction: float, seed: int, by_name: bool = False
) -> tuple[np.ndarray, np.ndarray]:
    """The rows to train on and to validate on, each in order. A tiny site may have none of the second.

    A given split is kept, and `test` rows are in neither. Where it has no `val`, that is drawn from the rest.
    Unless it is a public set's, a patient whom it puts in several goes wholly to `test`, or else to `train`.
    `by_name` gives up even shares of the classes, so that one patient more or less moves no other.
    """
    table = site.table
    split = table["split"].to_numpy().copy()
    copies = [rows for group in _copies(site) if (rows := site.table_rows(group))]
    kin = _kin(table["patient"], copies)
    for side in ("test", "train") if site.data.strict and site.data.layout in OWN_LAYOUTS else ():
        split[np.isin(kin, kin[split == side])] = side
    for side in ("test", "val"):  # a row with no split follows its patient, or its copy
        split[(split == "") & np.isin(kin, kin[split == side])] = side
    train, val = np.flatnonzero((split == "train") | (split == "")), np.flatnonzero(split == "val")
    if not len(train):
        raise UserError(f"Site {site.name} has no training images. Hold it out, or change its split.")
    if len(val) or val_fraction <= 0:
        return train, val
    if by_name:
        drawn = _drawn_by_name(site, kin, val_fraction, seed)[train]
        return (train, val) if drawn.all() else (train[~drawn], train[drawn])
    # Evident patients, and then copies, part only if nothing else could validate.
    evident = _evident_patients(site) if site.data.strict else table["patient"]
    for together in (_kin(evident, copies), kin, _kin(table["patient"], [])):
        groups = _shuffled(train.tolist(), together, derive_seed(seed, site.name, "split"))
        if len(val := np.array(sorted(_validation_rows(groups, _strata(site), val_fraction)), np.int64)):
            break
    return np.setdiff1d(train, val), val


def divide_sites(sites: dict[str, Site], clients: int, seed: int) -> dict[str, Site]:
    """`clients` sites in all: each further one goes to the site whose parts are largest."""
    groups = {
        name: _shuffled(
            range(len(site.listing.table)),
            _kin(site.listing.table["patient"], _copies(site)),
            derive_seed(seed, name, "clients"),
        )
        for name, site in sites.items()
    }
    if clients > (most := sum(map(len, groups.values()))):
        raise UserError(
            f"num_clients={clients} is more than the {counted(most, 'patient')} of the training sites."
        )
    shares = dict.fromkeys(sites, 1)
    for _ in range(clients - len(sites)):
        divisible = (name for name in sites if shares[name] < len(groups[name]))
        shares[max(divisible, key=lambda name: len(sites[name].listing.table) / shares[name])] += 1
    divided: dict[str, Site] = {}
    for name, site in sites.items():
        if shares[name] == 1:
            divided[name] = site
            continue
        for number, rows in enumerate(_dealt(groups[name], site.listing.table, shares[name]), 1):
            part = f"{name}.{number:0{len(str(shares[name]))}d}"
            divided[part] = site.part(part, rows, first=number == 1)
    return divided


def _dealt(groups: list[list[int]], table: pd.DataFrame, count: int) -> list[np.ndarray]:
    """Large patients first, class by class, each to the smallest part, so the parts come out alike."""
    kinds = list(zip(table["split"], map(name_key, table["label"]), strict=True))
    parts: list[tuple[int, int, list[int]]] = [(0, number, []) for number in range(count)]
    for group in sorted(groups, key=lambda group: (-len(group), kinds[group[0]])):
        size, number, rows = parts[0]
        rows += group
        heapq.heapreplace(parts, (size + len(group), number, rows))
    return [np.sort(rows) for _, _, rows in sorted(parts, key=lambda part: part[1])]


def deal_out(site: Site, clients: int) -> tuple[dict[str, Site], Site]:
    """Set a test site aside, and deal the other patients to `clients` sites by `data.partition`.

    The test site depends on neither their number nor the partition, so that scores can be compared.
    """
    data, table, strata = site.data, site.table, _strata(site)
    kin = _kin(_evident_patients(site), [rows for group in _copies(site) if (rows := site.table_rows(group))])
    groups = _shuffled(range(len(table)), kin, derive_seed(data.partition_seed, "test"))
    split = table["split"].to_numpy().copy()
    if given := next((side for side in ("test", "val") if (split == side).any()), None):
        is_test = np.isin(kin, kin[split == given])
    else:
        is_test = np.isin(np.arange(len(table)), _validation_rows(groups, strata, data.test_fraction))
    split[is_test] = ""  # as at any held-out site, every image is scored
    groups = [group for group in groups if not is_test[group[0]]]
    if not is_test.any():
        raise UserError("data.partition can set no patient aside for the test: each class has only one.")
    trains = [group for group in groups if (split[group] != "val").all()]
    if clients > len(trains):
        raise UserError(
            f"num_clients={clients} is more than the {counted(len(trains), 'patient')} left to train on "
            "once the test site is set aside."
        )
    if data.partition == "iid":
        parts = _dealt(trains, table, clients)
    else:
        parts = _dirichlet(trains, strata, clients, data.alpha, derive_seed(data.partition_seed, "clients"))
    owners = np.where(is_test, -1, 0)
    for number, part in enumerate(parts):
        owners[part] = number
    rng = np.random.default_rng(derive_seed(data.partition_seed, "validation"))
    holders: dict[str, list[int]] = {}
    for group in trains:
        holders.setdefault(strata[group[0]], []).append(owners[group[0]])
    for group in (group for group in groups if (split[group] == "val").any()):
        among = holders.get(strata[group[0]], range(clients))  # it validates where its class is trained on
        owners[group] = among[rng.integers(len(among))]

    # Rows that cannot be read are in the listing alone, and the first site answers for them.
    listed = site.listing.table["path"].isin(table["path"]).to_numpy()
    places, splits = np.zeros(len(listed), int), site.listing.table["split"].to_numpy().copy()
    places[listed], splits[listed] = owners, split
    whole = copy.copy(site)
    whole.listing = replace(
        site.listing, table=site.listing.table.assign(split=pd.Series(splits, dtype=object))
    )
    dealt = {}
    for number in range(clients):
        name = f"client_{number + 1:0{len(str(clients))}d}"
        dealt[name] = whole.part(name, np.flatnonzero(places == number), first=number == 0)
        if not (site.has_masks or site.has_numbers):  # one dealt none of a class has no other name for it
            dealt[name].classes = in_order(set(table["label"][~is_test]) - {""})
    return dealt, whole.part(TEST_SITE, np.flatnonzero(places < 0), first=False)


def _dirichlet(
    groups: list[list[int]], strata: list[str], count: int, alpha: float, seed: int
) -> list[np.ndarray]:
    """Cut each class's patients into shares drawn from Dirichlet(`alpha`), and top up the tiny parts."""
    rng = np.random.default_rng(seed)
    classes: dict[str, list[list[int]]] = {}
    for group in groups:
        classes.setdefault(Counter(strata[row] for row in group).most_common(1)[0][0], []).append(group)
    parts: list[list[list[int]]] = [[] for _ in range(count)]
    for name in sorted(classes):
        sizes = np.array([*map(len, classes[name])])
        middles = (sizes.cumsum() - sizes / 2) / sizes.sum()
        owners = np.searchsorted(rng.dirichlet([alpha] * count).cumsum()[:-1], middles)
        for group, owner in zip(classes[name], owners, strict=True):
            parts[owner].append(group)
    held = np.array([sum(map(len, part)) for part in parts])
    least = min(_FEWEST_DEALT, max(held.sum() // count // 2, 1))  # any more would undo the skew
    while held[needy := int(held.argmin())] < least:
        rich = int(np.where([len(part) > 1 for part in parts], held, -1).argmax())
        if len(parts[rich]) < 2 or held[rich] - len(parts[rich][-1]) <= held[needy]:
            break
        parts[needy].append(group := parts[rich].pop())
        held[needy] += len(group)
        held[rich] -= len(group)
    return [np.array([row for group in part for row in group], int) for part in parts]
