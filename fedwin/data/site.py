"""One hospital's images or volumes, what is known about them, and what they leave open."""

import os
from bisect import bisect
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import (
    Decoded,
    Stamp,
    cache_folder,
    digest,
    file_hashes,
    fingerprint_of,
    read_ahead,
    usual_threads,
)
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.images.reader import open_image
from fedwin.data.inputs import ImageInputs, SiteFiles, inputs_of
from fedwin.data.labels import are_measurements, in_order, name_key, placeholders, site_entries
from fedwin.data.listing import SEPARATOR, Listing, some
from fedwin.data.remarks import GUESSES, Flag, Lost, Marked, Spacing, of_kind
from fedwin.errors import UserError, raise_problems
from fedwin.words import counted

SKIP_HINT = "data.skip_bad=true goes on without them"
BANDS = ("lowest quarter", "second quarter", "third quarter", "highest quarter")
_MOST_LOST = 0.1  # of the masks that show a class


class Site:
    """A table with a row for each image, and the pixels that go with it, row for row.

    Nothing is decoded until `images` is called, except under `data.skip_bad`: then the first use
    of the table decodes the site, to leave out the rows that cannot be. PACS is read likewise, since its
    archive comes with one unreadable file.
    """

    synthetic = False
    awaits_keys = False  # as a node's does before a run, whose keys may yet settle a doubt

    def __init__(self, name: str, listing: Listing, data: DataConfig, skipped: int = 0) -> None:
        self.name, self.data, self.inputs = name, data, inputs_of(data)
        self.findings = list(data.findings)
        self.listing = replace(listing, store=self.inputs.store(listing.store))
        self.has_masks = "mask" in listing.table and (
            data.masks or not (data.findings or listing.table["label"].any())
        )
        self._skipped = skipped
        self._decoded: dict[Preprocessing, Decoded] = {}
        self._settled: set[Preprocessing] = set()

    def __len__(self) -> int:
        return len(self.table)

    def __repr__(self) -> str:
        return f"<Site {self.name!r}>"

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the cache itself, and is not sent the pixels."""
        return {**self.__dict__, "_decoded": {}}

    @property
    def pictures(self) -> "Site":
        """The site that has a row for each picture: this one, unless its rows are bags."""
        return self

    @cached_property
    def _unreadable(self) -> dict[int, str]:
        if not (self.data.skip_bad or self.data.layout == "pacs"):
            return {}
        return self.decoded.failures if self.data.skip_bad or len(self.decoded.failures) == 1 else {}

    @property
    def decoded(self) -> Decoded:
        """The listing's rows under the preprocessing of the site's own keys."""
        return self.decode(Preprocessing.of(self.data))

    def table_rows(self, listed: Sequence[int]) -> list[int]:
        """Return where these rows of the listing are in the table, if they are."""
        return [row - bisect(self._left_out, row) for row in listed if row not in self._unreadable]

    @cached_property
    def _left_out(self) -> list[int]:
        return sorted(self._unreadable)

    @cached_property
    def table(self) -> pd.DataFrame:
        """`path`, `label`, `patient` and `split` as text ("" for unknown), then any findings and extras."""
        return self.listing.table.drop(index=list(self._unreadable)).reset_index(drop=True)

    @property
    def has_numbers(self) -> bool:
        """Whether its labels are measurements, of which none may be told as a class's name is."""
        return self.data.label_kind == "numbers"

    @property
    def class_labels(self) -> list[str]:
        """Each row's label, or none where labels are numbers."""
        return [] if self.has_numbers else self.table["label"].tolist()

    @cached_property
    def strata(self) -> pd.Series:
        """Each row's label or, where that is a number, which of `BANDS` it lies in at this site."""
        labels = self.table["label"]
        if not self.has_numbers:
            return labels
        ranks = pd.to_numeric(labels).rank(method="min").fillna(1)
        return ranks.map(lambda rank: BANDS[int((rank - 1) * len(BANDS) / len(ranks))])

    @cached_property
    def classes(self) -> list[str]:
        """Its labels or, with masks, the numbers from 0 to the highest class in them or in a structure."""
        if not self.has_masks:
            return in_order(set(self.class_labels) - {""})
        named = [number for classes in self.data.structures.values() for number in classes]
        highest = max(named or [1, *self.mask_counts])
        return [str(number) for number in range(max(highest, 1) + 1)]

    @cached_property
    def mask_counts(self) -> Counter[int]:
        """How many masks show each class."""
        remarks = self._usable(Preprocessing.of(self.data)).remarks if len(self) else {}
        return Counter({marked.number: len(rows) for marked, rows in of_kind(Marked, remarks).items()})

    def counts(self) -> dict[str, int]:
        """Count the images of each class, or that show each finding or class of a mask."""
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

    def images(self, preprocessing: Preprocessing) -> Any:
        """Return uint8 [N, H, W, 3], read-only and memory-mapped, or `Volumes`."""
        return self.inputs.images(self._usable(preprocessing))

    def read(self, row: int, preprocessing: Preprocessing) -> np.ndarray:
        """Decode one row of `images` without the cache, for sizes at which that would be large."""
        steps = preprocessing.with_own(self.data)
        image = open_image(self.listing.store.fetch(self.table["path"].iat[row]), steps, may_guess=True)
        return steps.apply(image.picture, image.aspect)[0]

    def read_batches(self, batches: Iterable[Iterable[int]], steps: Preprocessing) -> Iterator[np.ndarray]:
        """`read` each batch of rows, while threads decode the next ones."""
        threads = self.data.decode_threads or usual_threads()
        return read_ahead(
            lambda rows: np.stack([self.read(row, steps) for row in rows]), batches, threads, threads
        )

    def masks(self, preprocessing: Preprocessing, keep_void: bool = False) -> Any:
        """Return each pixel's class, uint8 [N, H, W], or `Volumes`. A void pixel is 0 unless it is kept."""
        if not self.has_masks:
            raise UserError(f"Site {self.name} has no masks: its data hold a class for each image.")
        return self.inputs.masks(self._usable(preprocessing), keep_void)

    def masks_with_void(self, preprocessing: Preprocessing) -> np.ndarray:
        """As `masks`, but an undecided pixel is `VOID`, so that losses and scores can leave it out."""
        return self.masks(preprocessing, keep_void=self.data.strict)

    def previews(self, preprocessing: Preprocessing) -> tuple[np.ndarray, np.ndarray | None]:
        """Return a picture of each row, and any masks of those. That of a volume is one slice."""
        decoded, pictures = self._usable(preprocessing), ImageInputs(self.data)
        return pictures.images(decoded), pictures.masks(decoded, keep_void=False) if self.has_masks else None

    def spacings(self, preprocessing: Preprocessing) -> np.ndarray:
        """Return the height and width in mm of a pixel of each of `masks`, or NaN where it is unknown."""
        spacings = np.full((len(self), 2), np.nan)
        for spacing, rows in of_kind(Spacing, self.decode(preprocessing).remarks).items():
            spacings[self.table_rows(rows)] = spacing.height, spacing.width
        return spacings

    def described(self) -> list[tuple[str, str]]:
        """Return each image's size and depth, or each volume's size and voxels."""
        sources = map(self.listing.store.fetch, self.table["path"])
        return self.inputs.described(self._usable(Preprocessing.of(self.data)), sources) if len(self) else []

    def named(self, rows: list[int], column: str = "path", most: int = 5) -> str:
        """Name the first few of these rows of the listing, for a message."""
        return some(self.listing.table[column].to_numpy()[rows], most)

    def require_settled(self, preprocessing: Preprocessing) -> None:
        """Stop at whatever reading had to guess, unless `data.strict` is off."""
        if self.data.strict and preprocessing not in self._settled:
            decoded = self.decode(preprocessing)
            doubts = [*own_doubts(self, decoded), *([] if self.awaits_keys else shared_doubts(self, decoded))]
            raise_problems(f"At {self.name}", doubts)
            self._settled.add(preprocessing)

    def require_learnable(self) -> None:
        """Stop if resizing erases a structure that this site would train on."""
        if self.data.strict and not self.awaits_keys:
            raise_problems(f"At {self.name}", (text for text, often in lost_structures(self) if often))

    def _usable(self, preprocessing: Preprocessing) -> Decoded:
        """Return the table's rows, decoded, or stop at any that cannot be read or leaves a doubt."""
        decoded, files = self.decode(preprocessing), "images or masks" if self.has_masks else "images"
        failures = (cause for row, cause in decoded.failures.items() if row not in self._unreadable)
        raise_problems(f"Site {self.name} has {files} that cannot be read ({SKIP_HINT})", failures)
        self.require_settled(preprocessing)
        if len(decoded.pixels) > len(self):  # some that were skipped do decode with this preprocessing
            kept = ~np.isin(decoded.rows, self._left_out)
            return replace(
                decoded, pixels=decoded.pixels[kept], volumes=decoded.volumes and decoded.volumes[kept]
            )
        if not len(self):
            raise_problems(f"Site {self.name} has no readable image", self.problems)
        return decoded

    def decode(self, preprocessing: Preprocessing) -> Decoded:
        """Return the listing's rows, decoded. Those that fail raise nothing here."""
        steps = preprocessing.with_own(self.data)
        if steps not in self._decoded:
            self._decoded[steps] = self._decode(steps)
        return self._decoded[steps]

    def _decode(self, steps: Preprocessing) -> Decoded:
        table = self.listing.table
        paths, masks = table["path"].tolist(), table["mask"].tolist() if self.has_masks else []
        files = SiteFiles(self.name, self.folder, self.listing.store, paths, masks, self._contents())
        return self.inputs.decode(files, steps)

    @cached_property
    def folder(self) -> str:
        """What every path starts with, up to a separator."""
        start = os.path.commonprefix(self.listing.table["path"].tolist())  # noqa: RUF071
        return start[: start.rfind(os.sep) + 1]

    def _contents(self) -> list[str]:
        """Return, for each row of the listing, a digest of the bytes of its image and of its masks."""
        table, store = self.listing.table, self.listing.store
        masks = table["mask"] if self.has_masks else [""] * len(table)
        rows = [
            store.files(path)
            + [file for one in mask.split(SEPARATOR) if one for file in store.mask_files(one)]
            for path, mask in zip(table["path"], masks, strict=True)
        ]
        index = cache_folder(self.data.cache) / f"{digest([self.folder, self.name])[:32]}-files.json"
        hashes = file_hashes(chain.from_iterable(rows), index)
        return [digest(map(hashes.get, files)) for files in rows]

    def fingerprint(self) -> str:
        """Return a digest of the files' bytes, names, labels, patients and splits, but not of their place.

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
        """Make a site of some of the listing's rows. The first part answers for the skipped ones."""
        listing = replace(self.listing, table=self.listing.table.iloc[rows].reset_index(drop=True))
        if not first:
            listing.problems, listing.notes, listing.doubts, listing.asked = [], [], [], []
        return Site(name, listing, self.data, self._skipped if first else 0)


def own_doubts(site: Site, decoded: Decoded) -> Iterator[str]:
    """Yield what the data leave open and only the site's own keys settle. Each text names the key."""
    mapped = {name_key(str(label)) for label in site_entries(site.data.label_map, site.name).values()}
    counts = Counter(site.class_labels)
    for label in in_order(label for label in placeholders(counts) if name_key(label) not in mapped):
        typed = label.replace(" ", "\\ ")
        yield (
            f"{label!r} seems to mean that an image has no label. 'data.label_map={{{typed}:null}}' leaves "
            f"those out, and 'data.label_map={{{typed}:{typed}}}' makes it a class."
        )
    if are_measurements(counts) and not mapped >= {*map(name_key, counts)}:
        yield (
            f"the labels ({some(in_order(counts), 3)}) are decimal numbers, and a model learns classes. "
            "Set task=regression, group them with data.label_map, or choose another column with "
            "data.columns.label."
        )
    if rows := decoded.remarks.get(Flag.TURNED):
        yield (
            f"an image and its mask have different EXIF orientations: {site.named(rows)}. If the masks lie "
            "right in the picture of fedwin.check, set data.mask_orientation=shown; if they fit the stored "
            "pixels, data.mask_orientation=stored."
        )
    if site.synthetic or not (site.has_masks and len(site)) or site_entries(site.data.mask_values, site.name):
        return
    if rows := decoded.remarks.get(Flag.INVERTED):
        yield (
            "masks whose structure fills the image up to its edges, and which may be inverted: "
            f"{site.named(rows, 'mask')}. Correct them, or give their meaning in data.mask_values."
        )


def shared_doubts(site: Site, decoded: Decoded) -> Iterator[str]:
    """Yield what the data leave open and a key of the run may settle too."""
    for guess, text in GUESSES.items():
        if rows := decoded.remarks.get(guess):
            yield f"{site.named(rows, most=1)}: {text}."


def lost_structures(site: Site) -> Iterator[tuple[str, bool]]:
    """Yield a text for each class that resizing erases, and whether that is too often for it to be learnt."""
    remarks, size = site.decoded.remarks, site.inputs.size_key.format(site.data)
    for lost, rows in of_kind(Lost, remarks).items():
        drawn = {*rows, *remarks.get(Marked(lost.number), [])}
        text = (
            f"class {lost.number} vanishes from {counted(len(rows), 'mask')} when fitted to {size}: "
            f"{site.named(rows, 'mask', 3)}. Set that key finer, or null it in data.mask_values."
        )
        yield text, len(rows) > _MOST_LOST * len(drawn)
