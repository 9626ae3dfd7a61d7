"""One hospital's images and what is known about them."""

import os
import warnings
from bisect import bisect
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd
from PIL import Image

from fedwin.configs.data_schema import OWN_STEPS, DataConfig
from fedwin.data import traits
from fedwin.data.cache import Cache, Decoded, cache_folder, decoding_code, digest
from fedwin.data.doubts import lost_structures, own_doubts, shared_doubts
from fedwin.data.duplicates import Place, cached_duplicates
from fedwin.data.fingerprints import Stamp, file_hashes, fingerprint_of
from fedwin.data.images.pixels import looks_like_mask
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import describe, open_image
from fedwin.data.labels import in_order
from fedwin.data.listing import SEPARATOR, Listing, some
from fedwin.data.masks.meaning import VOID, without_void
from fedwin.data.masks.values import MaskReader
from fedwin.errors import UserError, raise_problems

SKIP_HINT = "data.skip_bad=true goes on without them"


class Site:
    """A table with a row for each image, and the pixels that go with it, row for row.

    Nothing is decoded until `images` is called, except under `data.skip_bad`: then the first use
    of the table decodes the site, to leave out the rows that cannot be. PACS is read likewise, since its
    archive comes with one unreadable file.
    """

    synthetic = False
    awaits_keys = False  # as a node's does before a run, whose keys may yet settle a doubt

    def __init__(self, name: str, listing: Listing, data: DataConfig, skipped: int = 0) -> None:
        self.name = name
        self.findings = list(data.findings)
        self.listing = listing
        self.has_masks = "mask" in listing.table and (
            data.masks or not (data.findings or listing.table["label"].any())
        )
        self._data = data
        self._skipped = skipped
        self._cache = Cache(data.cache, data.decode_threads)
        self._decoded: dict[Preprocessing, Decoded] = {}
        self._settled: set[Preprocessing] = set()

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"<Site {self.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the cache itself, and is not sent the pixels."""
        return {**self.__dict__, "_decoded": {}}

    @cached_property
    def _unreadable(self) -> dict[int, str]:
        if not (self._data.skip_bad or self._data.layout == "pacs"):
            return {}
        return self.decoded.failures if self._data.skip_bad or len(self.decoded.failures) == 1 else {}

    @property
    def data(self) -> DataConfig:
        """The keys by which it is read."""
        return self._data

    @property
    def decoded(self) -> Decoded:
        """Under the preprocessing of those keys."""
        return self.decode(Preprocessing.of(self._data))

    def table_rows(self, listed: Sequence[int]) -> list[int]:
        """Where these rows of the listing are in the table, if they are."""
        return [row - bisect(self._left_out, row) for row in listed if row not in self._unreadable]

    @cached_property
    def _left_out(self) -> list[int]:
        return sorted(self._unreadable)

    @cached_property
    def table(self) -> pd.DataFrame:
        """`path`, `label`, `patient` and `split` as text ("" for unknown), then any findings and extras."""
        return self.listing.table.drop(index=list(self._unreadable)).reset_index(drop=True)

    @cached_property
    def classes(self) -> list[str]:
        """Its labels or, with masks, the numbers from 0 to the highest class in them or in a structure."""
        if not self.has_masks:
            return in_order(set(self.table["label"]) - {""})
        named = [number for classes in self._data.structures.values() for number in classes]
        highest = max(named or [1, *self.mask_counts])
        return [str(number) for number in range(max(highest, 1) + 1)]

    @cached_property
    def mask_counts(self) -> Counter[int]:
        """How many masks show each class."""
        masks = self.masks(Preprocessing.of(self._data)) if len(self) else np.empty(0)
        return Counter(number for mask in masks for number in np.flatnonzero(np.bincount(mask.flat)).tolist())

    def counts(self) -> dict[str, int]:
        """How many images there are of each class, or that show each finding or class of a mask."""
        if self.has_masks:
            return {name: self.mask_counts[number] for number, name in enumerate(self.classes) if number}
        labels = Counter(self.table["label"])
        findings = {name: int((self.table[name] == 1).sum()) for name in self.findings}
        return {name: labels[name] for name in self.classes} | findings

    @property
    def skipped(self) -> int:
        """How many rows and files `data.skip_bad` left out."""
        return self._skipped + len(self._unreadable)

    @property
    def problems(self) -> list[str]:
        """Why they were left out."""
        return [*self.listing.problems, *self._unreadable.values()]

    def images(self, preprocessing: Preprocessing) -> np.ndarray:
        """uint8 [N, H, W, 3], read-only and memory-mapped."""
        return self._pixels(preprocessing)[..., :3]

    def read(self, row: int, preprocessing: Preprocessing) -> np.ndarray:
        """One row of `images`, decoded now and not cached, for sizes at which the cache would be large."""
        steps = self._own_steps(preprocessing)
        image = open_image(self.listing.store.fetch(self.table["path"].iat[row]), steps, traits.DOUBTS)
        return steps.apply(image.picture, image.aspect)[0]

    def masks(self, preprocessing: Preprocessing) -> np.ndarray:
        """uint8 [N, S, S]: each pixel's class. A void pixel is in no structure, so it is 0 here."""
        if not self.has_masks:
            raise UserError(f"Site {self.name} has no masks: its data hold a class for each image.")
        masks = self._pixels(preprocessing)[..., 3]
        return without_void(masks) if traits.VOID in self.decode(preprocessing).traits else masks

    def masks_with_void(self, preprocessing: Preprocessing) -> np.ndarray:
        """As `masks`, but an undecided pixel is `VOID`, so that losses and scores can leave it out."""
        has_void = self._data.strict and traits.VOID in self.decode(preprocessing).traits
        return self._pixels(preprocessing)[..., 3] if has_void else self.masks(preprocessing)

    def previews(self, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray | None]:
        """Pictures to look at, and any masks of theirs: as `images` and `masks`, even for volumes."""
        return self.images(preprocessing), self.masks(preprocessing) if self.has_masks else None

    def spacings(self, preprocessing: Preprocessing) -> np.ndarray:
        """[N, 2]: the height and width in mm of a pixel of each of `masks`, or NaN where it is unknown."""
        spacings = np.full((len(self), 2), np.nan)
        for trait, rows in ({} if self.synthetic else self.decode(preprocessing).traits).items():
            if trait.startswith(traits.SPACING):
                spacings[self.table_rows(rows)] = [*map(float, trait.split()[1:])]
        return spacings

    def described(self) -> list[tuple[str, str]]:
        """Each image's size and depth, from its header."""
        side, fetch = max(self._data.image_shape), self.listing.store.fetch
        with warnings.catch_warnings(action="ignore"):  # decoders remark on files that they read well
            found = [
                (side, side, "8-bit RGB") if self.synthetic else describe(fetch(path))
                for path in self.table["path"]
            ]
        return [(f"{width} x {height}", depth) for width, height, depth in found]

    def named(self, rows: list[int], column: str = "path", most: int = 5) -> str:
        """The first few of these rows of the listing, for a message."""
        return some(self.listing.table[column].to_numpy()[rows], most)

    def require_settled(self, preprocessing: Preprocessing) -> None:
        """Stop at whatever reading had to guess, unless `data.strict` is off."""
        if self._data.strict and preprocessing not in self._settled:
            decoded = self.decode(preprocessing)
            doubts = [*own_doubts(self, decoded), *([] if self.awaits_keys else shared_doubts(self, decoded))]
            raise_problems(f"At {self.name}", doubts)
            self._settled.add(preprocessing)

    def require_learnable(self) -> None:
        """Stop if resizing erases a structure that this site would train on."""
        if self._data.strict and not self.awaits_keys:
            raise_problems(f"At {self.name}", (text for text, often in lost_structures(self) if often))

    def _pixels(self, preprocessing: Preprocessing) -> np.ndarray:
        decoded = self.decode(preprocessing)
        failures = (cause for row, cause in decoded.failures.items() if row not in self._unreadable)
        raise_problems(
            f"Site {self.name} has images{' or masks' * self.has_masks} that cannot be read ({SKIP_HINT})",
            failures,
        )
        self.require_settled(preprocessing)
        if len(decoded.pixels) > len(self):  # some that were skipped do decode with this preprocessing
            rows = np.delete(np.arange(len(self.listing.table)), list(decoded.failures))
            return decoded.pixels[~np.isin(rows, list(self._unreadable))]
        if not len(self):
            raise_problems(f"Site {self.name} has no readable image", self.problems)
        return decoded.pixels

    def decode(self, preprocessing: Preprocessing) -> Decoded:
        """The pixels of the listing's rows, and the rows that fail, which raise nothing here.

        A mask is a fourth channel.
        """
        preprocessing = self._own_steps(preprocessing)
        if preprocessing not in self._decoded:
            self._decoded[preprocessing] = self._decode(preprocessing)
        return self._decoded[preprocessing]

    def _own_steps(self, preprocessing: Preprocessing) -> Preprocessing:
        own = {key: value for key in OWN_STEPS if (value := getattr(self._data, key)) is not None}
        return replace(preprocessing, **own)

    def _decode(self, preprocessing: Preprocessing) -> Decoded:
        paths, store = self.listing.table["path"].tolist(), self.listing.store
        masks = self.listing.table["mask"].tolist() if self.has_masks else []
        reader = MaskReader(self.name, masks, self._data, preprocessing.frame)

        def read(row: int) -> tuple[np.ndarray, list[str]]:
            image = open_image(store.fetch(paths[row]), preprocessing, traits.DOUBTS)
            pixels, placement = preprocessing.apply(image.picture, image.aspect)
            found = image.doubts + [traits.LIKE_A_MASK] * looks_like_mask(image.picture)
            if not masks:
                return pixels, found
            whole, noticed = reader.read(masks[row], image)
            mask = placement.squared(whole, Image.Resampling.NEAREST)
            before, after = (set(np.flatnonzero(one.histogram()).tolist()) for one in (whole, mask))
            lost = [f"{traits.LOST}{number}" for number in before - after - {0, VOID}]
            if image.spacing:
                found.append(traits.SPACING + " ".join(map(str, placement.spacing(image.spacing))))
            return np.dstack([pixels, np.asarray(mask)]), [*dict.fromkeys(found + noticed + lost)]

        return self._cache.get(
            slot=digest([self.folder, self.name, preprocessing, masks and reader.settings]),
            state=self._state(self._contents()),
            rows=len(paths),
            shape=(*preprocessing.shape, 4 if masks else 3),
            decode=read,
            title=f"Reading {self.name}",
        )

    @cached_property
    def folder(self) -> str:
        """What every path starts with, up to a separator."""
        start = os.path.commonprefix(self.listing.table["path"].tolist())  # noqa: RUF071
        return start[: start.rfind(os.sep) + 1]

    def _contents(self) -> list[str]:
        """For each row of the listing, a digest of the bytes of its image and of its masks."""
        table, store = self.listing.table, self.listing.store
        masks = table["mask"] if self.has_masks else [""] * len(table)
        rows = [
            store.files(path) + mask.split(SEPARATOR) * bool(mask)
            for path, mask in zip(table["path"], masks, strict=True)
        ]
        index = cache_folder(self._data.cache) / f"{digest([self.folder, self.name])[:32]}-files.json"
        hashes = file_hashes(chain.from_iterable(rows), index)
        return [digest(map(hashes.get, files)) for files in rows]

    def _state(self, contents: list[str]) -> str:
        """What the cached pixels rest on, beside the keys."""
        names = self.listing.table[["path", *["mask"] * self.has_masks]].itertuples(False, None)
        return digest(chain([decoding_code()], names, contents))

    def fingerprint(self) -> str:
        """Changes with the images' and masks' bytes, names, labels, patients and splits, not their place.

        `same_data` compares two.
        """

        def size(path: str) -> int:
            return sum(Stamp.of(file).size for file in self.listing.store.files(path))

        rows = self.table[["path", "label", "patient", "split", *self.findings]].itertuples(False, None)
        images = ((path[len(self.folder) :].replace(os.sep, "/"), size(path), *rest) for path, *rest in rows)
        masks = (
            path for cell in (self.table["mask"] if self.has_masks else ()) for path in cell.split(SEPARATOR)
        )
        contents = (content for row, content in enumerate(self._contents()) if row not in self._unreadable)
        return fingerprint_of(chain(images, map(size, masks)), contents)

    def part(self, name: str, rows: np.ndarray, *, first: bool) -> "Site":
        """Some of the listing's rows as a site of their own. The first part answers for the skipped ones."""
        listing = replace(self.listing, table=self.listing.table.iloc[rows].reset_index(drop=True))
        if not first:
            listing.problems, listing.notes, listing.doubts, listing.asked = [], [], [], []
        kind = type(self) if self._data.volumes.enabled else Site
        return kind(name, listing, self._data, self._skipped if first else 0)


def copies_among(sites: Sequence[Site]) -> list[list[Place]]:
    """The groups of images that show one picture, as (which site, which row of its listing)."""
    real = [which for which, site in enumerate(sites) if not site.synthetic and len(site.listing.table)]
    if not real:
        return []
    decoded = [sites[which].decoded for which in real]
    rows = [np.delete(np.arange(len(one.pixels) + len(one.failures)), [*one.failures]) for one in decoded]
    groups = cached_duplicates(decoded, sites[real[0]].data.cache)
    return [[(real[which], int(rows[which][row])) for which, row in group] for group in groups]
