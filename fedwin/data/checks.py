"""Finding what would spoil a study: in the tables, in the decoded pixels, and among copies."""

import logging
import re
from collections import Counter
from collections.abc import Callable, Iterator
from itertools import permutations
from statistics import median

import numpy as np

from fedwin.configs.data_schema import OWN_LAYOUTS
from fedwin.data.duplicates import copies_among
from fedwin.data.federation import DEALT, Federation
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.labels import (
    PERSON,
    are_measurements,
    id_in,
    look_alikes,
    match_classes,
    merge_classes,
    name_key,
    site_key,
)
from fedwin.data.listing import some
from fedwin.data.masks import without_void
from fedwin.data.names import name_problems, names_disagree
from fedwin.data.remarks import MASK_LIKE, MOST_LIKE_MASKS, ODD_FILES, Flag, Meaning, of_kind
from fedwin.data.site import Site, lost_structures, own_doubts, shared_doubts
from fedwin.data.walk import NO_IMAGE
from fedwin.errors import raise_problems
from fedwin.words import counted

FEW_IMAGES = 10
FAR_OUT = 5  # times the range of the middle 80% of a site's labels
OTHER_UNIT = 8  # times another site's median label
SHARED_PATIENTS = "A training site has patient ids of the held-out"  # how such a note starts

_ID = re.compile(rf"{PERSON}|(p|id)[_ -]?\d+|[a-z]{{0,6}}[_ -]?\d{{3,}}", re.IGNORECASE)
_NUMBERED_CLASSES = ("market1501", "cifar", "medmnist")

Ids = Callable[[list[str]], str]  # how a message gives patients' ids

_REMEDY = f"Say what each means with data.mask_values, or {site_key('SITE', 'mask_values')}."
_NOTES = {
    Flag.VOID: "255 beside class numbers is taken for void, as is the ignore label of a dataset.json, and is "
    "neither trained on nor scored. If it is a class, set data.mask_values",
    Flag.SOFT_EDGE: "a thin line of 128 is taken for a soft edge, and joins the structure. "
    "data.snap_masks=true says so; if it is a class, set data.mask_values",
    Flag.RESAMPLED: "the grid is not the image's, so the mask is resampled to it by nearest neighbour",
}

ACROSS_SITES = "Duplicate images across"  # how such a description starts
OF_HELD_OUT = "so a training site has images of the held-out"

log = logging.getLogger(__name__)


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
    found += [*_patients_as_classes(sites, ids), *_units_disagree(sites)]
    if not any(site.has_masks for site in sites.values()):
        found += _classes(federation)
    return [*found, *_shared(sites, "patient", ids), *_shared(sites, "path", ids)]


def vanished_classes(federation: Federation) -> Iterator[str]:
    for name, site in {**federation.train, **federation.unseen}.items():
        listed = {*site.listing.lost_classes, *site.listing.table["label"]}
        if not site.has_numbers and (lost := sorted(listed - {"", *site.table["label"]})):
            yield f"{name}: the class {some(lost)} vanishes here, as none of its images can be used."
    training = [site.table for site in federation.train.values()]
    trained = {name_key(label) for t in training for label in {*t["label"][t["split"].isin(["", "train"])]}}
    classes = merge_classes([*{*site.class_labels} - {""}] for site in federation.train.values())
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
        metric = "kappa" if site.data.label_kind == "grades" else "AUC"
        yield f"every image is {site.classes[0]}, so its {metric} is undefined."
    if site.has_numbers:
        yield from _odd_numbers(site)
    if unseen := [finding for finding in site.findings if not {0, 1} <= set(table[finding])]:
        yield f"{some(unseen)} is never present or never absent, so its AUC is undefined."


def _odd_numbers(site: Site) -> Iterator[str]:
    """Labels that never vary, or that lie far from the rest, as a code for "unknown" or a slip does."""
    values = site.table["label"].to_numpy(float)
    if len(values) < FEW_IMAGES:
        return
    if np.ptp(values) == 0:
        yield "every image has the same label, so its R² is undefined."
    low, high = np.quantile(values, [0.1, 0.9])
    if high > low and (far := np.abs(values - (low + high) / 2) > FAR_OUT * (high - low)).any():
        yield (
            f"labels that lie far from the rest, and would rule its R²: {some(site.table['path'][far], 3)}. "
            "If one is a code for a missing value, leave it out, as in data.label_map={999:null}."
        )


def _units_disagree(sites: dict[str, Site]) -> Iterator[str]:
    """Sites whose labels differ in size as years and months do, or percentages and fractions."""
    sizes = {
        name: size
        for name, site in sites.items()
        if site.has_numbers and len(site) and (size := median(np.abs(site.table["label"].to_numpy(float))))
    }
    if sizes and max(sizes.values()) > OTHER_UNIT * min(sizes.values()):
        small, large = min(sizes, key=sizes.__getitem__), max(sizes, key=sizes.__getitem__)
        yield f"The labels at {large} are over {OTHER_UNIT} times those at {small}. Are their units the same?"


def _patients_as_classes(sites: dict[str, Site], ids: Ids) -> Iterator[str]:
    """By their names, or because they are many and tiny. Four will do where no other site has them."""
    holders = Counter(name_key(label) for site in sites.values() for label in set(site.table["label"]))
    for name, site in sites.items():
        counts = Counter(site.class_labels)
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


def decoded_notes(sites: list[Site]) -> Iterator[str]:
    """Yield the guesses that were made about masks."""
    for site in sites:
        for flag, text in _NOTES.items():
            rows = site.decoded.remarks.get(flag)
            if rows and not (flag is Flag.VOID and site.data.mask_values):
                yield f"{site.name}: in {counted(len(rows), 'mask')}, {text}."


def decoded_problems(sites: list[Site]) -> Iterator[str]:
    for site in sites:
        yield from (f"{site.name}: {problem}" for problem in _pixel_problems(site))
    yield from masks_disagree(sites)
    yield from name_problems(sites)
    shown = {site.name: set(site.mask_counts) for site in sites if site.has_masks and not site.synthetic}
    for name, own in shown.items():
        if absent := sorted(set().union(*shown.values(), [1]) - own):
            yield f"{name}: no mask has class {some(map(str, absent))}. Is it another value here? {_REMEDY}"


def _pixel_problems(site: Site) -> Iterator[str]:
    remarks, total = site.decoded.remarks, len(site.decoded.pixels)
    yield from own_doubts(site, site.decoded)
    yield from shared_doubts(site, site.decoded)
    rows = remarks.get(Flag.LIKE_A_MASK, [])
    if 0 < len(rows) <= MOST_LIKE_MASKS * total:
        yield f"{MASK_LIKE}: {site.named(rows)}. Leave them out, as in data.exclude=[*_lesion.png,labels]."
    yield from (
        f"{text}: {site.named(remarks[flag])}." for flag, text in ODD_FILES.items() if flag in remarks
    )
    yield from (text for text, _ in lost_structures(site))
    if site.has_masks and not site.synthetic and total > 1:
        drawn = without_void(site.decoded.pixels[:: max(1, total // 50), ..., 3]) > 0
        if drawn.mean() > 0.5 and np.mean(drawn != drawn[0]) < 0.03:
            yield "its masks are large and all alike. If they are the field of view, set data.mask_folder."


def masks_disagree(sites: list[Site]) -> Iterator[str]:
    """Yield each value or colour that is not one class everywhere, and each class of several colours."""
    holders: dict[Meaning, list[str]] = {}
    for site in sites:
        for meaning in of_kind(Meaning, site.decoded.remarks):
            holders.setdefault(meaning, []).append(site.name)
    classes: dict[str, dict[int, str]] = {}
    colours: dict[int, dict[str, str]] = {}
    for meaning, at in holders.items():
        classes.setdefault(meaning.look, {})[meaning.number] = some(at)
        if "/" in meaning.look:
            colours.setdefault(meaning.number, {})[meaning.look] = some(at)
    for look, read in classes.items():
        if len(read) > 1:
            ways = ", and ".join(f"class {number} at {names}" for number, names in read.items())
            yield f"In the masks, the {'colour' if '/' in look else 'value'} {look} is {ways}. {_REMEDY}"
    for number, drawn in colours.items():
        if len(drawn) > 1 and all(len(classes[look]) == 1 for look in drawn):
            ways = ", and ".join(f"{look} at {names}" for look, names in drawn.items())
            yield f"In the masks, class {number} has the colour {ways}. {_REMEDY}"


def copies_by_kind(federation: Federation) -> dict[str, list[list[str]]]:
    """Return the groups of paths that show one picture, under descriptions that hold no path."""
    sites = [*federation.train.values(), *federation.unseen.values()]
    names = ["path", "label", "split"]
    tables = [{key: s.listing.table[key].to_numpy() for key in (*names, *s.findings)} for s in sites]
    kinds: dict[str, list[list[str]]] = {}
    for group in copies_among(sites):
        paths, labels, splits = ([tables[which][key][row] for which, row in group] for key in names)
        holders = list(dict.fromkeys(sites[which].name for which, _ in group))
        kind = [f"across {some(holders)}" if len(holders) > 1 else f"within {holders[0]}"]
        if (unseen := [name for name in holders if name in federation.unseen]) and len(unseen) < len(holders):
            kind.append(f"{OF_HELD_OUT} {some(unseen)}")
        if len(different := merge_classes([labels])) > 1:
            kind.append("under different labels" + ("" if sites[0].has_numbers else f" ({some(different)})"))
        readings = {name: {tables[which][name][row] for which, row in group} for name in sites[0].findings}
        if different := [name for name, values in readings.items() if values >= {0, 1}]:
            kind.append(f"with different findings ({some(different)})")
        if _masks_differ([(sites[which], row) for which, row in group]):
            kind.append("with different masks")
        if len(set(splits) - {""}) > 1:
            kind.append("in different splits")
        kinds.setdefault(f"Duplicate images {', '.join(kind)}", []).append(paths)
    return kinds


def _masks_differ(group: list[tuple[Site, int]]) -> bool:
    def masks() -> Iterator[np.ndarray]:
        for site, row in group:
            yield site.decoded.pixels[row - sum(failed < row for failed in site.decoded.failures), ..., 3]

    if not all(site.has_masks for site, _ in group):
        return False
    first = next(masks())
    return any((mask != first).sum() > 0.1 * (np.maximum(mask, first) > 0).sum() for mask in masks())


def warn_of_data(federation: Federation) -> list[str]:
    """Stop at any doubt, and log every warning. Returns notes for a report, which name no file or patient."""
    sites = [*federation.train.values(), *federation.unseen.values()]
    real = [site for site in sites if not site.synthetic]
    for site in real:
        site.require_settled(Preprocessing.of(site.data))
        if site.name in federation.train:
            site.require_learnable()
        for text in site.listing.asked:
            log.info(f"{site.name}: {text}")
    raise_problems("The masks disagree", masks_disagree([site for site in real if site.data.strict]))
    raise_problems("The names disagree", names_disagree([site for site in real if site.data.strict]))
    warnings = [*quick_problems(federation), *decoded_notes(real), *decoded_problems(real)]
    notes = [f"{site.name}: {left_out(site)}." for site in sites if site.skipped]
    notes += vanished_classes(federation)
    notes += [note for note in federation.notes if note.startswith(DEALT)]
    notes += [f"Reading {note}" for note in federation.notes if note.startswith(f"passed over {NO_IMAGE}")]
    others = len(warnings) - len(notes)
    notes += held_out_patients(federation)
    for kind, groups in copies_by_kind(federation).items():
        warnings.append(f"{kind}: {some((' = '.join(paths[:3]) for paths in groups), 3)}.")
        count = f"{sum(map(len, groups))} files show {counted(len(groups), 'picture')}"
        notes.append(f"{kind}: {count}.")
    for warning in warnings:
        log.warning(warning)
    return [*notes, "The data drew other warnings, which fedwin.check lists."] if others > 0 else notes
