"""The problems that spoil studies and show in the tables alone."""

import re
from collections import Counter
from collections.abc import Iterator
from itertools import permutations
from statistics import median

from fedwin.data.federation import Federation
from fedwin.data.labels import look_alikes, match_classes, merge_classes, name_key, reads_as_unknown
from fedwin.data.listing import some
from fedwin.data.site import Site

FEW_IMAGES = 10

_PERSON = r"(patient|pat|pt|subject|subj|sub|case|participant)[_ -]?\d+"
_ID = re.compile(rf"{_PERSON}|(p|id)[_ -]?\d+|[a-z]{{0,6}}[_ -]?\d{{3,}}", re.IGNORECASE)
_ID_IN_PATH = re.compile(rf"(?<![a-z]){_PERSON}", re.IGNORECASE)
_NUMBERED_CLASSES = ("market1501", "cifar", "medmnist")


def quick_problems(federation: Federation) -> list[str]:
    """Warnings to print before training. They change nothing about what is trained."""
    sites = {**federation.train, **federation.unseen}
    found = [note if note.startswith("data.") else f"Reading: {note}" for note in federation.notes]
    for name, site in sites.items():
        if site.skipped:
            found.append(f"{name}: {left_out(site)}. The first: {site.problems[0]}")
        found += [f"{name}: {note}" for note in site.listing.notes]
    return found + table_problems(federation)


def left_out(site: Site) -> str:
    cause = "that data.skip_bad left out" if site.data.skip_bad else "left out, as they cannot be read"
    return f"images {cause}: {site.skipped}"


def table_problems(federation: Federation) -> list[str]:
    sites = {**federation.train, **federation.unseen}
    found = [*federation.doubts, *vanished_classes(federation), *_similar_sites([*sites])]
    for name, site in sites.items():
        found += [f"{name}: {text}" for text in (*site.listing.doubts, *_within(site), *_patients(site))]
    found += _patients_as_classes(sites)
    if not any(site.has_masks for site in sites.values()):
        found += _classes(federation)
    return [*found, *_shared(sites, "patient"), *_shared(sites, "path")]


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
    if unknown := [label for label in site.classes if reads_as_unknown(label)]:
        yield f"{some(unknown)} is read as a class. If it means no label, map it to null in data.label_map."
    if unseen := [finding for finding in site.findings if not {0, 1} <= set(table[finding])]:
        yield f"{some(unseen)} is never present or never absent, so its AUC is undefined."


def _patients_as_classes(sites: dict[str, Site]) -> Iterator[str]:
    """By their names, or because they are many and tiny. Four will do where no other site has them."""
    holders = Counter(name_key(label) for site in sites.values() for label in set(site.table["label"]))
    for name, site in sites.items():
        counts = Counter(site.table["label"])
        if site.data.layout in _NUMBERED_CLASSES or len(counts) < 2:
            continue
        many = len(counts) >= (8 if any(holders[name_key(label)] > 1 for label in counts) else 4)
        if all(map(_ID.fullmatch, counts)) or (many and median(counts.values()) < 5):
            yield (
                f"{name}: the classes {some(site.classes, 3)} look like patients. List each image's label "
                "and patient in a manifest, or take them from the files' names with data.pattern."
            )


def _patients(site: Site) -> Iterator[str]:
    table = site.table
    spelt: dict[str, str] = {}
    patients = [spelt.setdefault(patient.casefold(), patient) for patient in table["patient"]]
    if len(site) > 1 and len(spelt) == 1 and "" not in spelt:
        yield f"every image is of the patient {patients[0]}, so none can be set aside for validation."
    pairs = {pair for pair in zip(patients, table["split"], strict=True) if all(pair)}
    if torn := sorted(name for name, count in Counter(name for name, _ in pairs).items() if count > 1):
        yield f"a patient is in two splits, which flatters validation: {some(torn)}."
    if alike := [" and ".join(group) for group in look_alikes(filter(None, spelt.values()))]:
        yield f"these count as different patients, and may be one: {some(alike)}."
    if not any(spelt) and "patient" not in site.data.columns:
        ids = (_ID_IN_PATH.search(path[len(site.folder) :]) for path in table["path"])
        if repeated := [name for name, count in Counter(i[0] for i in ids if i).items() if count > 1]:
            yield (
                f"no patient is known, and several paths hold {some(repeated, 3)}. To keep a patient on one "
                "side of a split, take the id from the path with data.pattern."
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


def _shared(sites: dict[str, Site], column: str) -> Iterator[str]:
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
            yield f"A patient is at both {one} and {other}, unless each numbers its own: {some(values)}."
