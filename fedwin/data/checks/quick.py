"""The problems that spoil studies and show in the tables alone."""

from collections import Counter
from collections.abc import Iterator

from fedwin.data.federation import Federation
from fedwin.data.labels import match_classes, merge_classes, name_key, reads_as_unknown
from fedwin.data.listing import some
from fedwin.data.site import Site

FEW_IMAGES = 10


def quick_problems(federation: Federation) -> list[str]:
    """Warnings to print before training. They change nothing about what is trained."""
    sites = {**federation.train, **federation.unseen}
    found = [note if note.startswith("data.") else f"Reading: {note}" for note in federation.notes]
    for name, site in sites.items():
        if site.skipped:
            found.append(
                f"{name}: images that data.skip_bad left out: {site.skipped}. The first: {site.problems[0]}"
            )
        found += [f"{name}: {note}" for note in site.listing.notes]
    return found + table_problems(federation)


def table_problems(federation: Federation) -> list[str]:
    sites = {**federation.train, **federation.unseen}
    found = [f"{name}: {problem}" for name, site in sites.items() for problem in _within(site)]
    if any(site.has_masks for site in sites.values()):
        return [*found, *_shared(sites, "patient"), *_shared(sites, "path")]
    return [*found, *_classes(federation), *_shared(sites, "patient"), *_shared(sites, "path")]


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
    if len(site) > 1 and len(patients := set(table["patient"])) == 1 and "" not in patients:
        yield f"every image is of the patient {patients.pop()}, so none can be set aside for validation."
    pairs = {pair for pair in zip(table["patient"], table["split"], strict=True) if all(pair)}
    if torn := sorted(name for name, count in Counter(name for name, _ in pairs).items() if count > 1):
        yield f"a patient is in two splits, which flatters validation: {some(torn)}."


def _classes(federation: Federation) -> Iterator[str]:
    classes = merge_classes(site.classes for site in federation.train.values())
    keys = {name: set(map(name_key, site.classes)) for name, site in federation.train.items()}
    own: dict[str, list[str]] = {}
    for label in classes if len(keys) > 1 else ():
        if len(holders := [name for name in keys if name_key(label) in keys[name]]) == 1:
            own.setdefault(holders[0], []).append(label)
    for name, labels in own.items():
        yield f"The class {some(labels)} is only at {name}, so a model can learn the site in its place."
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
            if first.setdefault(value, name) != name:
                shared.setdefault((first[value], name), []).append(value)
    for (one, other), values in shared.items():
        if column == "path":
            yield f"The same file is listed at {one} and {other}: {some(values, 3)}."
        else:
            yield f"A patient is at both {one} and {other}, unless each numbers its own: {some(values)}."
