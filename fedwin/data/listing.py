"""What a reader finds, before labels are mapped and rows are checked against each other."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import pandas as pd

from fedwin.errors import UserError

CORE_COLUMNS = ("path", "label", "patient", "split")
SEPARATOR = "\n"  # between the masks of an image that has several, a lesion each

Passed = Counter[tuple[str, str]]  # what was passed over, and its name where that is worth giving


class OneSiteError(UserError):
    """A federation was asked for, and the data are one site's."""


class Store:
    """Where a site's pixels are. This one has a file for each image."""

    def fetch(self, path: str) -> str | np.ndarray:
        """What `read_image` takes."""
        return path

    def files(self, path: str) -> list[str]:
        """The files that hold it."""
        return [path]

    def mask_files(self, path: str) -> list[str]:
        """The files that decide how a mask is read."""
        return [path]


@dataclass
class Listing:
    """One site's rows. With an `origin`, they are a manifest's, and the index holds their row numbers."""

    table: pd.DataFrame
    origin: str = ""
    problems: list[str] = field(default_factory=list)  # why rows are not in the table, as a rule one for each
    notes: list[str] = field(default_factory=list)
    store: Store = field(default_factory=Store)
    doubts: list[str] = field(default_factory=list)  # what may have been misread, and the key that settles it
    lost_classes: list[str] = field(default_factory=list)  # labels that only bad rows have
    asked: list[str] = field(default_factory=list)  # what the user's own keys left out, which is no warning
    example: str = ""  # of what `data.pattern` takes from a name. It may give a patient's id
    misfits: int = 0  # if `data.pattern` fits few names, the rows that it does not. They share one problem

    def where(self, *rows: int) -> str:
        if not self.origin:
            return str(self.table.at[rows[0], "path"])
        return f"{self.origin}, {'rows' if len(rows) > 1 else 'row'} {some(map(str, rows), 20)}"


@dataclass
class Catalogue:
    """Every site under one path, with the problems and notes that belong to none of them."""

    sites: dict[str, Listing]
    problems: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)


def text_table(columns: Mapping[str, Sequence[str]], index: Sequence[int] | None = None) -> pd.DataFrame:
    """The core columns, blank where not given, then the rest. Any file name fits a Python string."""
    blank = [""] * len(columns["path"])
    return pd.DataFrame(dict.fromkeys(CORE_COLUMNS, blank) | dict(columns), index=index, dtype=object)


def some(names: Iterable[str], most: int = 5) -> str:
    """The first few names, and how many more there are."""
    found = list(names)
    return ", ".join(found[:most]) + (f" and {len(found) - most} more" if len(found) > most else "")


def passed_over(passed: Passed) -> list[str]:
    notes = []
    for what, group in groupby(sorted(passed), key=lambda key: key[0]):
        keys = list(group)
        names = some((name for _, name in keys if name), 10)
        notes.append(f"passed over {what}: {sum(passed[key] for key in keys)}{names and f' ({names})'}.")
    return notes
