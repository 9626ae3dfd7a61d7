"""Bags: slides or examinations that have one label for many pictures. A bag is one row of its site."""

import os
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import torch
from PIL import Image
from torch import Tensor

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, Decoded, digest
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.labels import name_key
from fedwin.data.listing import Listing, Store, some
from fedwin.data.remarks import Flag, Remark
from fedwin.data.site import Site
from fedwin.errors import UserError

BAG = "bag"  # the column of a site's table that names it
NO_COLUMN = "has no bag column. Name the one that gives the slide or examination: data.columns.bag=HEADING."
BAGS_NOTE = (
    "The labels belong to bags of pictures, such as slides. Every count of images is a count of bags, and "
    "every score is over bags."
)

Pool = Callable[[Tensor], Tensor]  # from the logits of a bag's pictures to the bag's, [1, classes]


@dataclass(frozen=True)
class Bags:
    """A site's bags, in the place of an array of images. Each of `members` lists rows of `pictures`."""

    pictures: np.ndarray
    members: Sequence[np.ndarray]

    def __len__(self) -> int:
        return len(self.members)

    def __getitem__(self, rows: Any) -> "Bags":
        return Bags(self.pictures, [self.members[row] for row in np.arange(len(self))[rows].ravel()])


@dataclass(frozen=True)
class BagBatches:
    """Bags for a network. Iterating gives one picture of each, from which statistics are taken."""

    members: Sequence[np.ndarray]
    read: Callable[[np.ndarray], Tensor]  # from rows of pictures to the network's input
    pool: Pool
    size: int

    def __iter__(self) -> Iterator[Tensor]:
        return self.of(np.array([rows[len(rows) // 2] for rows in self.members], int))

    def of(self, rows: np.ndarray) -> Iterator[Tensor]:
        """Yield these pictures, a batch at a time."""
        return (self.read(rows[start : start + self.size]) for start in range(0, len(rows), self.size))

    def whole(self, predict: Callable[[Tensor], Sequence[Tensor]]) -> Iterator[Sequence[Tensor]]:
        """Yield for each bag its pooled logits, and the mean of any other number that `predict` gives."""
        for rows in self.members:
            logits, *numbers = map(torch.cat, zip(*map(predict, self.of(rows)), strict=True))
            yield [self.pool(logits), *(kind.mean(0, keepdim=True) for kind in numbers)]


@dataclass
class BagStore(Store):
    """A bag goes by the path of its first picture, and its files are those of all its `pictures`."""

    listed: Store
    pictures: dict[str, list[str]]

    def fetch(self, path: str) -> str | np.ndarray:
        return self.listed.fetch(path)

    def files(self, path: str) -> list[str]:
        return [file for picture in self.pictures[path] for file in self.listed.files(picture)]


class BagSite(Site):
    """A site with a row for each bag, so that splits, counts, scores and privacy all go by bag."""

    def __init__(self, name: str, listing: Listing, data: DataConfig, skipped: int, pictures: Site) -> None:
        super().__init__(name, listing, data, skipped)
        self._pictures = pictures

    @property
    def pictures(self) -> Site:
        self._pictures.awaits_keys = self.awaits_keys
        return self._pictures

    @property
    def skipped(self) -> int:
        return self._skipped + self.pictures.skipped

    @property
    def problems(self) -> list[str]:
        return [*self.listing.problems, *self.pictures.problems]

    @cached_property
    def members(self) -> list[np.ndarray]:
        """Each bag's rows in the table of `pictures`."""
        rows = self.pictures.table.groupby(BAG).indices
        return [rows[name] for name in self.table[BAG]]

    def images(self, preprocessing: Preprocessing) -> Bags:
        return Bags(self.pictures.images(preprocessing), self.members)

    def described(self) -> list[tuple[str, str]]:
        """Return the size and depth of each bag's first picture."""
        paths = self.pictures.table["path"].iloc[[rows[0] for rows in self.members]]
        return self.inputs.described(self.decoded, map(self.listing.store.fetch, paths))

    def named(self, rows: list[int], column: str = "path", most: int = 5) -> str:
        return some((f"the bag {name}" for name in self.listing.table[BAG].to_numpy()[rows]), most)

    def part(self, name: str, rows: np.ndarray, *, first: bool) -> "BagSite":
        part = super().part(name, rows, first=first)
        own = np.flatnonzero(self.pictures.listing.table[BAG].isin(part.listing.table[BAG]))
        pictures = self.pictures.part(name, own, first=False)
        return BagSite(name, part.listing, self.data, self._skipped if first else 0, pictures)

    def _decode(self, steps: Preprocessing) -> Decoded:
        """Decode the pictures, and make of each bag a mosaic, which stands for it in checks and reports."""
        whole, names = self.pictures.decode(steps), self.listing.table[BAG].tolist()
        owners, readable = self.pictures.listing.table[BAG], whole.rows
        listed = owners.groupby(owners).indices

        def read(row: int) -> np.ndarray:
            rows = listed[names[row]]
            failed = [one for one in rows.tolist() if one in whole.failures]
            if failed and (len(failed) == len(rows) or not self.data.skip_bad):
                raise UserError(whole.failures[failed[0]])
            return _mosaic(whole.pixels, readable.searchsorted(np.setdiff1d(rows, failed)))

        decoded = Cache(self.data.cache, 1).get(
            slot=digest([whole.slot, "bags"]),
            state=digest([whole.state, self.data.skip_bad, *owners]),
            rows=len(names),
            shape=(*steps.shape, 3),
            decode=read,
            title=f"Reading {self.name}",
        )
        places = {name: row for row, name in enumerate(names)}
        remarks: dict[Remark, list[int]] = {
            remark: sorted({places[name] for name in owners.iloc[rows]})
            for remark, rows in whole.remarks.items()
            if remark != Flag.LIKE_A_MASK  # as the empty tiles of any slide are
        }
        return replace(decoded, remarks=remarks)


def _mosaic(pixels: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return four of the pictures, from the first to the last, in the size of one."""
    four = pixels[rows[np.linspace(0, len(rows) - 1, 4).round().astype(int)]]
    return np.asarray(Image.fromarray(np.vstack([np.hstack(four[:2]), np.hstack(four[2:])])).reduce(2))


def site_in_bags(name: str, listing: Listing, data: DataConfig, skipped: int) -> Site:
    """Make a site of a cleaned listing, with a row for each bag if `data.bags` is on.

    If it is off, a bag that is named stands in for an unknown patient, so its pictures still stay together.
    """
    table = listing.table
    if not data.bags or table.empty:
        if data.columns.get(BAG) and BAG in table:
            table["patient"] = table["patient"].where(table["patient"] != "", table[BAG])
        return Site(name, listing, data, skipped)
    table = table.assign(bag=_bag_names(name, listing))
    rows, files, problems = [], {}, []
    for bag, group in table.groupby(BAG, sort=False):
        if faults := [*_faults(str(bag), group, data.findings)]:
            problems += faults
        else:
            rows.append(_row_of(group))
            files[rows[-1]["path"]] = group["path"].tolist()
    bags = pd.DataFrame(rows, columns=table.columns, dtype=object).astype(dict.fromkeys(data.findings, int))
    kept = table[table[BAG].isin(bags[BAG])].reset_index(drop=True)
    pictures = Site(name, Listing(kept, store=listing.store), replace(data, bags=False))
    problems = [*listing.problems, *(f"{name}: {problem}" for problem in problems)]
    listing = replace(listing, table=bags, problems=problems, store=BagStore(listing.store, files))
    return BagSite(name, listing, data, skipped + len(table) - len(kept), pictures)


def _bag_names(site: str, listing: Listing) -> pd.Series:
    """Return each picture's bag: from the manifest, whatever its case, or else the folder that holds it."""
    table = listing.table
    if BAG in table:
        return table[BAG].groupby(table[BAG].str.casefold()).transform("first").astype(object)
    folders = table["path"].map(os.path.dirname)
    if folders.nunique() <= len(table[["label", "split"]].drop_duplicates()):
        raise UserError(
            f"data.bags=true, and {site} has no folder for each bag, as in CLASS/BAG/1.png. Make those, or "
            "list the pictures in a manifest and set data.columns.bag=HEADING."
        )
    top = os.path.commonpath(folders.unique().tolist())
    return folders.map(lambda folder: os.path.relpath(folder, top).replace(os.sep, "/")).astype(object)


def _faults(bag: str, pictures: pd.DataFrame, findings: list[str]) -> Iterator[str]:
    """Yield what the pictures of a bag disagree on. A blank patient or split disagrees with nothing."""
    if not bag:
        yield f"the bag is blank for {some(pictures['path'], 3)}."
        return
    for column in ("label", *findings, "patient", "split"):
        firsts = pictures.drop_duplicates(column)
        key = str.casefold if column == "patient" else name_key
        given = zip(firsts[column], firsts["path"], strict=True)
        values = {key(str(value)): f"{value!r} ({path})" for value, path in given if value != ""}
        if len(values) > 1:
            what = f"value of {column}" if column in findings else column
            yield f"the bag {bag!r} must have one {what}, and has {' and '.join([*values.values()][:2])}."


def _row_of(pictures: pd.DataFrame) -> dict[str, Any]:
    """Return a bag's row: the path of its first picture, and each value that its pictures agree on."""
    row = {}
    for column, cells in pictures.items():
        given = [cell for cell in cells.unique() if cell != ""]
        agreed = len(given) == 1 or (given and column in ("path", "patient"))
        row[str(column)] = given[0] if agreed else ""
    return row
