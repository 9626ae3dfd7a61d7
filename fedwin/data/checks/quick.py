"""The problems that spoil studies and show in the tables alone."""

import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import permutations
from statistics import median

from fedwin.configs.data_schema import OWN_LAYOUTS
from fedwin.data.federation import Federation
from fedwin.data.labels import (
    PERSON,
    are_measurements,
    id_in,
    look_alikes,
    match_classes,
    merge_classes,
    name_key,
)
from fedwin.data.listing import some
from fedwin.data.site import Site

FEW_IMAGES = 10
SHARED_PATIENTS = "A training site has patient ids of the held-out"  # how such a note starts

_ID = re.compile(rf"{PERSON}|(p|id)[_ -]?\d+|[a-z]{{0,6}}[_ -]?\d{{3,}}", re.IGNORECASE)
_NUMBERED_CLASSES = ("market1501", "cifar", "medmnist")

Ids = Callable[[list[str]], str]  # how a message gives patients' ids


def quick_problems(federation: Federation) -> list[str]:
    """Warnings to print before training. They give no patient's id."""
    sites = {**federation.train, **federation.unseen}
    found = [note if note.startswith("data.") else f"Reading: {note}" for note in federation.notes]
    for name, site in sites.items():
        if site.skipped:
            found.append(f"{name}: {left_out(site)}. The first: {site.problems[0]}")
        found += [f"{name}: {note}" for note in site.listing.notes]
    return found + table_problems(federation, lambda ids: f"{len(ids)}, which fedwin.check names")


def left_out(site: Site) -> str:
    cause = "that data.skip_bad left out" if site.data.skip_bad else "left out, as they cannot be read"
    return f"images {cause}: {site.skipped}"


def table_problems(federation: Federation, ids: Ids = some) -> list[str]:
    sites = {**federation.train, **federation.unseen}
    found = [*federation.doubts, *vanished_classes(federation), *_similar_sites([*sites])]
    for name, site in sites.items():
        found += [f"{name}: {text}" for text in (*site.listing.doubts, *_within(site), *_patients(site, ids))]
    found += _patients_as_classes(sites, ids)
    if not any(site.has_masks for site in sites.values()):
        found += _classes(federation)
    return [*found, *_shared(sites, "patient", ids), *_shared(sites, "path", ids)]


def vanished_classes(federation: Federation) -> Iterator[str]:
    for name, site in {**federation.train, **federation.unseen}.items():
        listed = {*site.listing.lost_classes, *site.listing.table["label"]}
        if lost := sorted(listed - {"", *site.table["label"]}):
            yield f"{name}: the class {some(lost)} vanishes here, as none of its images can be used."
    training = [site.table for site in federation.train.values()]
    trained = {name_key(label) for t in training for label in {*t["label"][t["split"].isin(["", "train"])]}}
    classes = merge_classes([*{*table["label"]} - {""}] for table in training)
    if untrained := [label for label in classes if name_key(label) not in trained]:
        yield f"The class {some(untrained)} is only in val and test rows, so it is never trained on."


def held_out_patients(federation: Federation) -> Iterator[str]:
    """A note for each held-out site whose patients may have been trained on."""
    trained = {patient.casefold() for site in federation.train.values() for patient in site.table["patient"]}
    for name, site in federation.unseen.items():
        if shared := trained & {patient.casefold() for patient in site.table["patient"] if patient}:
            yield (
                f"{SHARED_PATIENTS} {name} ({len(shared)}). Unless each site numbers its own, "
                "that score is no independent test."
            )


def _similar_sites(names: list[str]) -> Iterator[str]:
    keys = {name: name_key(name).rstrip(".") for name in names}
    shortened = [
        [one, other]
        for one, other in permutations(names[:300], 2)
        if len(keys[one]) > 4 and re.match(rf"{re.escape(keys[one])}(?<=[a-z]{{3}})[a-z]", keys[other])
    ]
    for group in look_alikes(names) + shortened:
        yield (
            f"The sites {' and '.join(map(repr, group))} may be one hospital, which would then train on "
            "itself when it is held out. If so, spell it one way."
        )


def _within(site: Site) -> Iterator[str]:
    table = site.table
    if len(site) < FEW_IMAGES:
        yield f"it has fewer than {FEW_IMAGES} images ({len(site)})."
    if len(site.classes) == 1:
        yield f"every image is {site.classes[0]}, so its AUC is undefined."
    if unseen := [finding for finding in site.findings if not {0, 1} <= set(table[finding])]:
        yield f"{some(unseen)} is never present or never absent, so its AUC is undefined."


def _patients_as_classes(sites: dict[str, Site], ids: Ids) -> Iterator[str]:
    """By their names, or because they are many and tiny. Four will do where no other site has them."""
    holders = Counter(name_key(label) for site in sites.values() for label in set(site.table["label"]))
    for name, site in sites.items():
        counts = Counter(site.table["label"])
        if site.data.layout in _NUMBERED_CLASSES or len(counts) < 2 or are_measurements(counts):
            continue
        many = len(counts) >= (8 if any(holders[name_key(label)] > 1 for label in counts) else 4)
        if all(map(_ID.fullmatch, counts)) or (many and median(counts.values()) < 5):
            yield (
                f"{name}: the classes ({ids(site.classes)}) look like patients. List each image's label "
                "and patient in a manifest, or take them from the files' names with data.pattern."
            )


def _patients(site: Site, ids: Ids) -> Iterator[str]:
    table = site.table
    spelt: dict[str, str] = {}
    patients = [spelt.setdefault(patient.casefold(), patient) for patient in table["patient"]]
    if len(site) > 1 and len(spelt) == 1 and "" not in spelt:
        yield "every image is of one patient, so none can be set aside for validation."
    pairs = {pair for pair in zip(patients, table["split"], strict=True) if all(pair)}
    if torn := sorted(name for name, count in Counter(name for name, _ in pairs).items() if count > 1):
        outcome = (
            "so a run moves them to one" if site.data.layout in OWN_LAYOUTS else "which flatters validation"
        )
        yield f"a patient is in two splits, {outcome}: {ids(torn)}."
    if alike := [" and ".join(group) for group in look_alikes(filter(None, spelt.values()))]:
        yield f"these count as different patients, and may be one: {ids(alike)}."
    if not any(spelt) and "patient" not in site.data.columns:
        found = Counter(id_in(path[len(site.folder) :]) for path in table["path"])
        if repeated := [name for name, count in found.items() if name and count > 1]:
            yield (
                f"no patient is known, and several paths hold one id ({ids(repeated)}). To score and protect "
                "by patient, take the id from the path with data.pattern."
            )


def _classes(federation: Federation) -> Iterator[str]:
    classes = merge_classes(site.classes for site in federation.train.values())
    keys = {name: set(map(name_key, site.classes)) for name, site in federation.train.items()}
    own: dict[str, list[str]] = {}
    for label in classes if len(keys) > 1 else ():
        if len(holders := [name for name in keys if name_key(label) in keys[name]]) == 1:
            own.setdefault(holders[0], []).append(label)
    for name, labels in own.items():
        yield f"The class {some(labels)} is only at {name}, so a model can learn the site in its place."
    every = merge_classes(site.classes for site in (federation.train | federation.unseen).values())
    for group in look_alikes(every):
        yield f"{' and '.join(map(repr, group))} are two classes. If they are one, use data.label_map."
    for name, site in federation.unseen.items():
        places = match_classes(site.classes, classes)
        if new := [label for label, place in zip(site.classes, places, strict=True) if place < 0]:
            yield f"{name}: no training site has the class {some(new)}. data.label_map renames or drops it."


def _shared(sites: dict[str, Site], column: str, ids: Ids) -> Iterator[str]:
    """Patients or files that two sites both list."""
    first: dict[str, str] = {}
    shared: dict[tuple[str, str], list[str]] = {}
    for name, site in sites.items():
        for value in filter(None, dict.fromkeys(site.table[column])):
            owner = first.setdefault(value.casefold() if column == "patient" else value, name)
            if owner != name:
                shared.setdefault((owner, name), []).append(value)
    for (one, other), values in shared.items():
        if column == "path":
            yield f"The same file is listed at {one} and {other}: {some(values, 3)}."
        else:
            yield f"A patient is at both {one} and {other}, unless each numbers its own: {ids(values)}."
