"""What files' names decide: patients and labels by `data.pattern`, and who is left out by `data.exclude`."""

import os
import re

import pandas as pd

from fedwin.configs.data_schema import DataConfig, name_pattern
from fedwin.data.labels import patient_named
from fedwin.data.listing import Listing
from fedwin.data.walk import is_excluded, stem_of


def fields_of(pattern: str | None) -> set[str]:
    return {"patient", "label"} & {*name_pattern(pattern).groupindex} if pattern else set()


def read_names(listing: Listing, data: DataConfig) -> None:
    """Drop the excluded rows. Then fill the patients and labels that the listing leaves blank."""
    if data.exclude:
        excluded = listing.table["path"].map(lambda path: is_excluded(path, data.exclude)).astype(bool)
        if excluded.any():
            listing.asked.append(f"images that data.exclude leaves out: {excluded.sum()}.")
        listing.table = listing.table[~excluded]
    if not data.pattern:
        return
    pattern, fields, table = name_pattern(data.pattern), sorted(fields_of(data.pattern)), listing.table
    rows, example = {}, ""
    for row, path, *given in table[["path", *fields]].itertuples(name=None):
        if all(given):
            rows[row] = given
        elif (found := _match(pattern, path)) and all(found[name] for name in fields):
            taken = [patient_named(found[name]) if name == "patient" else found[name] for name in fields]
            rows[row] = [old or new for old, new in zip(given, taken, strict=True)]
            example = example or f"{path} has {' and '.join(f'the {name} {found[name]}' for name in fields)}"
        else:
            listing.problems.append(
                f"{listing.where(row)}: its name does not fit data.pattern={data.pattern}."
            )
    filled = pd.DataFrame(list(rows.values()), list(rows), fields, dtype=object)
    listing.table = table.loc[filled.index].assign(**filled)
    listing.example = example and f"by data.pattern, {example}."


def _match(pattern: re.Pattern[str], path: str) -> re.Match[str] | None:
    """In the file's name, or else with as few of its folders as will do."""
    parts = path.replace(os.sep, "/").split("/")
    for count in range(1, len(parts) + 1):
        end = "/".join(parts[-count:])
        if found := pattern.search(stem_of(end)) or pattern.search(end):
            return found
    return None
