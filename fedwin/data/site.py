"""One hospital's images and what is known about them."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import PIL

from fedwin import __version__
from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, Decoded, digest
from fedwin.data.images import read_image
from fedwin.data.labels import in_order
from fedwin.data.listing import Listing
from fedwin.data.preprocessing import Preprocessing
from fedwin.errors import UserError, raise_problems

SKIP_HINT = "data.skip_bad=true goes on without them"


class Site:
    """A table with a row for each image, and the pixels that go with it, row for row.

    Nothing is decoded until `images` is called, except under `data.skip_bad`: then the first use
    of the table decodes the site, to leave out the rows that cannot be.
    """

    synthetic = False

    def __init__(self, name: str, listing: Listing, data: DataConfig, skipped: int = 0) -> None:
        self.name = name
        self.findings = list(data.findings)
        self.listing = listing
        self._data = data
        self._skipped = skipped
        self._cache = Cache(data.cache, data.decode_threads)
        self._decoded: dict[Preprocessing, Decoded] = {}

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"<Site {self.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the cache itself, and is not sent the pixels."""
        return {**self.__dict__, "_decoded": {}}

    @cached_property
    def _unreadable(self) -> dict[int, str]:
        return self.decode(Preprocessing.of(self._data)).failures if self._data.skip_bad else {}

    @cached_property
    def table(self) -> pd.DataFrame:
        """`path`, `label`, `patient` and `split` as text ("" for unknown), then any findings and extras."""
        return self.listing.table.drop(index=list(self._unreadable)).reset_index(drop=True)

    @cached_property
    def classes(self) -> list[str]:
        return in_order(set(self.table["label"]) - {""})

    @property
    def skipped(self) -> int:
        """How many rows and files `data.skip_bad` left out."""
        return self._skipped + len(self._unreadable)

    @property
    def problems(self) -> list[str]:
        """Why they were left out."""
        return [*self.listing.problems, *self._unreadable.values()]

    def images(self, preprocessing: Preprocessing) -> np.ndarray:
        """uint8 [N, S, S, 3], read-only and memory-mapped."""
        decoded = self.decode(preprocessing)
        failures = (cause for row, cause in decoded.failures.items() if row not in self._unreadable)
        raise_problems(f"Site {self.name} has images that cannot be read ({SKIP_HINT})", failures)
        if len(decoded.pixels) > len(self):  # some that were skipped do decode with this preprocessing
            rows = np.delete(np.arange(len(self.listing.table)), list(decoded.failures))
            return decoded.pixels[~np.isin(rows, list(self._unreadable))]
        if not len(self):
            raise_problems(f"Site {self.name} has no readable image", self.problems)
        return decoded.pixels

    def masks(self, preprocessing: Preprocessing) -> np.ndarray:
        """uint8 [N, S, S]: 0 background, 1 rim, 2 cup."""
        raise UserError(f"Site {self.name} has no masks: only the synthetic hospitals come with them.")

    def decode(self, preprocessing: Preprocessing) -> Decoded:
        """The pixels of the listing's rows, and the rows that fail, which raise nothing here."""
        if preprocessing not in self._decoded:
            self._decoded[preprocessing] = self._decode(preprocessing)
        return self._decoded[preprocessing]

    def _decode(self, preprocessing: Preprocessing) -> Decoded:
        paths, store = self.listing.table["path"].tolist(), self.listing.store

        def state() -> Iterator[object]:
            yield __version__, PIL.__version__
            yield from ((path, store.stamp(path)) for path in paths)

        return self._cache.get(
            slot=digest([self._folder, self.name, preprocessing]),
            state=digest(state()),
            rows=len(paths),
            shape=(preprocessing.image_size, preprocessing.image_size, 3),
            decode=lambda row: read_image(store.fetch(paths[row]), preprocessing),
            title=f"Reading {self.name}",
        )

    @cached_property
    def _folder(self) -> str:
        """What every path starts with, up to a separator."""
        start = os.path.commonprefix(self.listing.table["path"].tolist())  # noqa: RUF071
        return start[: start.rfind(os.sep) + 1]

    def fingerprint(self) -> str:
        """Changes with the images' names, sizes, labels, patients and splits, but not with their place."""
        rows = self.table[["path", "label", "patient", "split", *self.findings]].itertuples(False, None)
        start, store = len(self._folder), self.listing.store
        return digest(
            (path[start:].replace(os.sep, "/"), store.stamp(path)[0], *rest) for path, *rest in rows
        )

    def part(self, name: str, rows: np.ndarray, *, first: bool) -> "Site":
        """Some of the listing's rows as a site of their own. The first part answers for the skipped ones."""
        listing = replace(self.listing, table=self.listing.table.iloc[rows].reset_index(drop=True))
        if not first:
            listing.problems, listing.notes = [], []
        return Site(name, listing, self._data, self._skipped if first else 0)
