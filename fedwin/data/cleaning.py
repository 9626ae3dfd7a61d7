"""From a site's rows as listed to its table. Nothing here looks at another site."""

import re
import warnings
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd

from fedwin.configs.data_schema import DataConfig
from fedwin.data.images import dicom
from fedwin.data.labels import name_key, patient_named, spellings, tidy
from fedwin.data.listing import Listing
from fedwin.data.walk import PICTURE_SUFFIXES, suffix_of

_LIST_MARKS = re.compile(r"[,;|\t\r\n\uff0c\uff1b\u3001]")
_JOINERS = re.compile(r"[/+&]| and | or ", re.IGNORECASE)


def site_entries(setting: Mapping[Any, Any], site: str) -> dict[Any, Any]:
    """Of {key: value} and {site: {key: value}}, the entries for every site, then this site's own."""
    entries = {key: value for key, value in setting.items() if not isinstance(value, Mapping)}
    for name, own in setting.items():
        if isinstance(own, Mapping) and name_key(str(name)) == name_key(site):
            entries.update(own)
    return entries


def label_map_of(data: DataConfig, site: str) -> dict[str, str | None]:
    """None drops a label."""
    entries = site_entries(data.label_map, site)
    return {name_key(str(label)): None if to is None else str(to) for label, to in entries.items()}


def cleaned(name: str, listing: Listing, data: DataConfig) -> tuple[Listing, int]:
    """The listing with labels mapped, bad rows out and the rest in order of path; and how many were bad."""
    result = Listing(listing.table, listing.origin, [*listing.problems], [*listing.notes], listing.store)
    bad = len(listing.problems) + _map_labels(result, label_map_of(data, name))
    bad += _drop_repeats(result, data.findings)
    paths = result.table["path"].tolist()
    order = sorted(range(len(paths)), key=lambda row: paths[row].replace("\\", "/"))
    table = result.table.iloc[order].reset_index(drop=True)
    spelt = spellings(table["label"])
    table["label"] = pd.Series([spelt[label] for label in table["label"]], dtype=object)
    with warnings.catch_warnings(action="ignore"):  # pydicom remarks on headers that it reads well
        table["patient"] = pd.Series(map(_patient, table["path"], table["patient"]), dtype=object)
    result.table, result.origin = table, ""
    return result, bad


def _patient(path: str, given: str) -> str:
    if given or suffix_of(path) in PICTURE_SUFFIXES:
        return given
    return patient_named(dicom.text_of(path, "PatientID"))


def _holds_two(label: str, keys: set[str]) -> bool:
    """A list mark always joins labels; a slash or an "and" does when each side is a label too."""
    if _LIST_MARKS.search(label) and not tidy(label).isdigit():
        return True
    parts = _JOINERS.split(label)
    return len(parts) > 1 and all(name_key(part) in keys - {""} for part in parts)


def _map_labels(listing: Listing, mapping: dict[str, str | None]) -> int:
    table = listing.table
    counts = Counter(table["label"])
    keys = {name_key(label) for label in counts}
    double = {
        label
        for label in counts
        if listing.origin and name_key(label) not in mapping and _holds_two(label, keys)
    }
    for row, label in table["label"].items() if double else ():
        if label in double:
            listing.problems.append(
                f"{listing.where(row)}: {label!r} is more than one label. Keep one, list findings in "
                "data.findings, or make it a class with data.label_map."
            )
    mapped = {label: None if label in double else mapping.get(name_key(label), label) for label in counts}
    if dropped := sum(counts[label] for label in counts.keys() - double if mapped[label] is None):
        listing.notes.append(f"images that data.label_map drops: {dropped}.")
    labels = pd.Series([mapped[label] for label in table["label"]], index=table.index, dtype=object)
    listing.table = table.assign(label=labels)[labels.notna()]
    return sum(counts[label] for label in double)


def _drop_repeats(listing: Listing, findings: list[str]) -> int:
    """An image listed twice is kept once if its rows agree, and is a problem if they do not."""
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
    for path, group in groups.items():
        rows, *columns = zip(*group, strict=True)
        for name, values in zip(compared, columns, strict=True):
            if len({name_key(str(value)) for value in values}) > 1:
                options = " and ".join(repr(value) for value in dict.fromkeys(values))
                listing.problems.append(f"{listing.where(*rows)}: {path} is listed with {name} {options}.")
                bad += rows
                break
        else:
            again += rows[1:]
    if again:
        listing.notes.append(f"rows that repeat an earlier one are read once: {listing.where(*again)}.")
    listing.table = table[~np.isin(table.index, bad + again)]
    return len(bad)
