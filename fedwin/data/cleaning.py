"""From a site's rows as listed to its table: names, labels and repeats. It looks at no other site."""

import os
import re
import warnings
from collections import Counter
from dataclasses import replace
from fnmatch import fnmatch

import numpy as np
import pandas as pd

from fedwin.configs.data_schema import DataConfig, name_pattern
from fedwin.data.images import dicom
from fedwin.data.labels import (
    JOINERS,
    LIST_MARKS,
    are_measurements,
    in_order,
    is_number,
    keys_at,
    merge_classes,
    name_key,
    numbers_of,
    patient_named,
    site_key,
    spellings,
    tidy,
)
from fedwin.data.listing import SEPARATOR, Listing, some
from fedwin.data.walk import PICTURE_SUFFIXES, absolute, first_slice, is_excluded, stem_of, suffix_of


def fields_of(pattern: str | None) -> set[str]:
    return {"patient", "label"} & {*name_pattern(pattern).groupindex} if pattern else set()


def read_names(listing: Listing, data: DataConfig, site: str = "") -> None:
    """Drop the excluded rows. Then fill the patients and labels that the listing leaves blank.

    Each name that does not fit the pattern is a problem. Where most of a `site`'s do not, that is one.
    """
    if data.exclude:
        _drop_excluded(listing, data)
    if not data.pattern:
        return
    pattern, fields, table = name_pattern(data.pattern), sorted(fields_of(data.pattern)), listing.table
    rows, misfits, example = {}, [], ""
    for row, path, *given in table[["path", *fields]].itertuples(name=None):
        if all(given):
            rows[row] = given
        elif (found := _match(pattern, path)) and all(found[name] for name in fields):
            taken = [patient_named(found[name]) if name == "patient" else found[name] for name in fields]
            rows[row] = [old or new for old, new in zip(given, taken, strict=True)]
            example = example or f"{path} has {' and '.join(f'the {name} {found[name]}' for name in fields)}"
        else:
            misfits.append(row)
    if site and len(misfits) > max(len(rows), 1):
        listing.misfits = len(misfits)
        listing.problems.append(
            f"{site}: data.pattern={data.pattern} does not fit {len(misfits)} of its {len(table)} names, "
            f"such as {table.at[misfits[0], 'path']}. Correct the pattern, or give this site its own with "
            f"{site_key(site, 'pattern')}, where null means none."
        )
    else:
        listing.problems += [
            f"{listing.where(row)}: its name does not fit data.pattern={data.pattern}." for row in misfits
        ]
    filled = pd.DataFrame(list(rows.values()), list(rows), fields, dtype=object)
    listing.table = table.loc[filled.index].assign(**filled)
    listing.example = example and f"by data.pattern, {example}."


def _drop_excluded(listing: Listing, data: DataConfig) -> None:
    """Drop the rows, and name the files that stay only because a pattern is one name."""
    root = absolute((listing.origin and data.image_root) or data.path or "")
    excluded = listing.table["path"].map(lambda path: is_excluded(path, data.exclude, root)).astype(bool)
    if excluded.any():
        listing.asked.append(f"images that data.exclude leaves out: {excluded.sum()}.")
    listing.table = listing.table[~excluded]
    masks = SEPARATOR.join(listing.table.get("mask", [])).split(SEPARATOR)
    files = [*listing.table["path"], *filter(None, masks)]
    for pattern in (pattern.strip("/") for pattern in data.exclude if "*" in pattern):
        wide = f"*/{pattern}/*".casefold()
        near = (f for f in files if fnmatch(f"/{f.removeprefix(str(root))}/".casefold(), wide))
        if kept := [file for file in near if not is_excluded(file, data.exclude, root)]:
            listing.doubts.append(
                f"a * stays within one name, so {pattern} does not leave out {some(kept, 2)}. "
                "If it should, name the folder in data.exclude, or write */ for each level."
            )


def _match(pattern: re.Pattern[str], path: str) -> re.Match[str] | None:
    """In the file's name, or else with as few of its folders as will do."""
    parts = path.replace(os.sep, "/").split("/")
    for count in range(1, len(parts) + 1):
        end = "/".join(parts[-count:])
        if found := pattern.search(stem_of(end)) or pattern.search(end):
            return found
    return None


def label_map_of(data: DataConfig, site: str) -> dict[str, str | None]:
    """None drops a label."""
    entries = keys_at(data, site).label_map
    return {name_key(str(label)): None if to is None else str(to) for label, to in entries.items()}


def cleaned(name: str, listing: Listing, data: DataConfig) -> tuple[Listing, int]:
    """The listing with labels mapped, bad rows out and the rest in order of path; and how many were bad."""
    result = replace(listing, problems=[*listing.problems], notes=[*listing.notes], asked=[*listing.asked])
    mapping, has_classes = label_map_of(data, name), not (data.masks or data.findings)
    has_classes = has_classes and data.label_kind != "numbers"
    if data.label_kind == "grades":
        _write_decimals_alike(result, mapping)
    bad = len(listing.problems) + max(listing.misfits - 1, 0) + _map_labels(result, mapping, has_classes)
    if data.label_kind == "numbers":
        bad += _read_numbers(result)
    elif not has_classes:  # labels served only to choose rows
        result.table = result.table.assign(label=pd.Series("", result.table.index, object))
    bag = ["bag"] if data.bags and "bag" in result.table else []
    bad += _drop_repeats(result, data.findings + bag)
    paths = result.table["path"].tolist()
    order = sorted(range(len(paths)), key=lambda row: paths[row].replace("\\", "/"))
    table = result.table.iloc[order].reset_index(drop=True)
    spelt = spellings(table["label"])
    table["label"] = pd.Series([spelt[label] for label in table["label"]], dtype=object)
    with warnings.catch_warnings(action="ignore"):  # pydicom remarks on headers that it reads well
        table["patient"] = pd.Series(map(patient_of, table["path"], table["patient"]), dtype=object)
    result.table, result.origin = table, ""
    listed = {*listing.lost_classes, *listing.table["label"]} if has_classes else set()
    named = {mapping.get(name_key(label), label) or "" for label in listed if not LIST_MARKS.search(label)}
    kept = {"", *map(name_key, spelt)}
    result.lost_classes = in_order(label for label in named if name_key(label) not in kept)
    return result, bad


def patient_of(path: str, given: str) -> str:
    """Return the `given` patient, or else that of a DICOM file or series, or ""."""
    if given or suffix_of(path) in PICTURE_SUFFIXES:
        return given
    return patient_named(dicom.text_of(first_slice(path), "PatientID"))


def _holds_two(label: str, keys: set[str]) -> bool:
    """A list mark always joins labels; a slash or an "and" does when each side is a label too."""
    if LIST_MARKS.search(label) and not tidy(label).isdigit():
        return True
    parts = JOINERS.split(label)
    return len(parts) > 1 and all(name_key(part) in keys - {""} for part in parts)


def _map_labels(listing: Listing, mapping: dict[str, str | None], has_classes: bool) -> int:
    table = listing.table
    counts = Counter(table["label"])
    keys = {name_key(label) for label in counts}
    may_be_lists = listing.origin and has_classes and not are_measurements(counts)  # such as 0,35
    double = {
        label
        for label in counts
        if may_be_lists and name_key(label) not in mapping and _holds_two(label, keys)
    }
    parts = {part.strip() for label in counts for part in LIST_MARKS.split(label)} if double else set()
    parts = {
        part.strip() for label in parts for part in (JOINERS.split(label) if label in double else [label])
    }
    findings = [
        p
        for p in merge_classes([[*parts]])
        if p and name_key(p) not in ("no finding", "no findings", "normal")
    ]
    for row, label in table["label"].items() if double else ():
        if label in double:
            listing.problems.append(
                f"{listing.where(row)}: {label!r} is more than one label. Keep one, make it a class with "
                "data.label_map, or score each finding: "
                f'task=multilabel "data.findings=[{",".join(findings[:30])}]".'
                + (" If it is a number, set task=regression or task=ordinal." if is_number(label) else "")
            )
    mapped = {label: None if label in double else mapping.get(name_key(label), label) for label in counts}
    if dropped := in_order(label for label in counts.keys() - double if mapped[label] is None):
        count = sum(counts[label] for label in dropped)
        listing.asked.append(f"images that data.label_map drops: {count} ({some(dropped)}).")
    labels = pd.Series([mapped[label] for label in table["label"]], index=table.index, dtype=object)
    listing.table = table.assign(label=labels)[labels.notna()]
    return sum(counts[label] for label in double)


def _write_decimals_alike(listing: Listing, mapping: dict[str, str | None]) -> None:
    """Make one grade of `0,5`, `0.5` and `0.50`, unless `data.label_map` names it as it is."""
    labels = listing.table["label"]
    decimals = numbers_of(label for label in set(labels) if {*",."} & {*label})
    written = {label: str(number) for label, number in decimals.items() if name_key(label) not in mapping}
    listing.table = listing.table.assign(label=labels.map(lambda label: written.get(label, label)))


def _read_numbers(listing: Listing) -> int:
    """Write each label as Python does. One that is no number is a problem; it returns how many are."""
    table = listing.table
    numbers = numbers_of(set(table["label"]))
    is_read = table["label"].isin(numbers)
    for row, label in table["label"][~is_read].items():
        cause = "may have a decimal mark, or a mark of thousands" if is_number(label) else "is not a number"
        listing.problems.append(
            f"{listing.where(row)}: the label {label!r:.60} {cause}. Write it plainly, as in 1250 or 1.25, "
            "or have data.label_map give it a number, or null to leave it out."
        )
    written = pd.Series(
        [str(numbers[label]) for label in table["label"][is_read]], table.index[is_read], object
    )
    listing.table = table[is_read].assign(label=written)
    return int((~is_read).sum())


def _drop_repeats(listing: Listing, findings: list[str]) -> int:
    """An image listed twice is kept once, with its masks joined, if its rows agree. Else it is a problem."""
    table = listing.table
    repeated = table["path"].duplicated(keep=False).to_numpy()
    if not repeated.any():
        return 0
    compared = ["label", *findings, "patient", "split", *(["mask"] if "mask" in table else [])]
    groups: dict[str, list[tuple]] = {}
    for row, path, *values in table.loc[repeated, ["path", *compared]].itertuples(name=None):
        groups.setdefault(path, []).append((row, *values))
    bad: list[int] = []
    again: list[int] = []
    further: list[int] = []
    joined: dict[int, str] = {}
    for path, group in groups.items():
        rows, *columns = zip(*group, strict=True)
        for name, values in zip(compared, columns, strict=True):
            if name != "mask" and len({name_key(str(value)) for value in values}) > 1:
                options = " and ".join(repr(value) for value in dict.fromkeys(values))
                listing.problems.append(f"{listing.where(*rows)}: {path} is listed with {name} {options}.")
                bad += rows
                break
        else:
            files = dict.fromkeys(SEPARATOR.join(columns[-1]).split(SEPARATOR)) if "mask" in table else {}
            if len(set(columns[-1])) > 1 and len(files) > 1:
                joined[rows[0]] = SEPARATOR.join(files)
                further += rows[1:]
            else:
                again += rows[1:]
    if again:
        listing.notes.append(f"rows that repeat an earlier one are read once: {listing.where(*again)}.")
    if joined:
        listing.notes.append(f"rows that give an image a further mask are joined: {listing.where(*further)}.")
        masks = [joined.get(row, cell) for row, cell in table["mask"].items()]
        table = table.assign(mask=pd.Series(masks, table.index, object))
    listing.table = table[~np.isin(table.index, bad + again + further)]
    return len(bad)
