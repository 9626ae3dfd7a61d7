"""Segmentation masks as they come, as class numbers: 0 is the background, and `VOID` undecided."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image

from fedwin.configs.data_schema import MOST_MASK_CLASSES, DataConfig, mask_value
from fedwin.data.images.pixels import Opened, turned
from fedwin.data.listing import SEPARATOR, some
from fedwin.data.masks.meaning import MIDDLE, VOID, Survey, edge_of, indices_mislead, infer, without_void
from fedwin.data.masks.stored import Stored, packed, read_stored, spelt
from fedwin.data.remarks import Flag, Meaning, Remark
from fedwin.data.site_keys import site_entries, site_key
from fedwin.errors import UserError

_MOST_ARE_CLASSES = 8  # more unknown values than this in one file come from blending


class MaskReader:
    """Reads the masks of one site. `cells` are all of them, as its table names them."""

    def __init__(self, site: str, cells: Sequence[str], data: DataConfig, frame: str | None = None) -> None:
        self._site, self._frame = site, frame
        self._paths = [path for cell in cells for path in cell.split(SEPARATOR)]
        self._given = given_values(site_entries(data.mask_values, site))
        self._snap, self._orientation = data.snap_masks, data.mask_orientation
        self._highest = highest_class(data)
        self._inferred: dict[int, int] | None = None
        self._by_colour = False
        self._lock = threading.Lock()

    @property
    def settings(self) -> object:
        """All that decides how a file is read, beside the files."""
        return self._given, self._snap, self._highest, self._orientation

    def read(self, cell: str, image: Opened) -> tuple[Image.Image, list[Remark]]:
        """Return the classes of `image`, and remarks on its masks. Where masks overlap, the highest wins."""
        found: list[Remark] = []
        classes = np.maximum.reduce([self._classes(path, image, found) for path in cell.split(SEPARATOR)])
        if classes.max() == VOID:
            found.append(Flag.VOID)
        drawn = without_void(classes) > 0
        if edge_of(drawn).mean() > 0.75 and 0.5 < drawn.mean() < 1:
            found.append(Flag.INVERTED)
        return Image.fromarray(classes), found

    def _classes(self, path: str, image: Opened, noticed: list[Remark]) -> np.ndarray:
        meaning = self._given or self._meaning()
        mask = self._stored(path)
        if mask.has_more_pages and self._frame != "first":
            noticed.append(Flag.PAGES)
        values = self._aligned(mask, image, noticed)
        if values.shape[::-1] != image.picture.size:
            raise UserError(
                f"The mask {path} is {values.shape[1]} x {values.shape[0]} pixels, "
                f"and its image {image.picture.width} x {image.picture.height}."
            )
        unique, places = np.unique(values, return_inverse=True)
        found = unique.tolist()
        if unknown := [value for value in found if value not in meaning]:
            raise UserError(
                f"The mask {path} holds the unknown values {self._remedy(unknown, values, meaning)}"
            )
        classes = np.array([meaning[value] for value in found], np.uint8)
        if self._highest is not None and (highest := without_void(classes).max()) > self._highest:
            raise UserError(f"The mask {path} holds class {highest}, which data.structures lacks.")
        if not self._given:
            if 1 in found and classes.tolist().count(1) > 1:
                raise UserError(
                    f"The mask {path} holds {_listed(found)}, and this site's others mark one structure. "
                    "Correct it, or say what each value means with data.mask_values."
                )
            noticed += _readings(found, mask, meaning)
        return classes[places].reshape(values.shape)

    def _aligned(self, mask: Stored, image: Opened, noticed: list[Remark]) -> np.ndarray:
        """Some tools draw on an image as its EXIF orientation shows it, and some on its stored pixels."""
        as_stored = self._orientation == "stored"
        if self._orientation is None and mask.orientation != image.orientation:
            is_oblong = image.picture.width != image.picture.height
            if is_oblong and mask.orientation == 1 and image.orientation > 4:
                as_stored = mask.values.shape == image.picture.size  # only one way fits
            else:
                noticed.append(Flag.TURNED)
        return (
            np.asarray(turned(Image.fromarray(mask.values), image.orientation)) if as_stored else mask.values
        )

    def _remedy(self, unknown: list[int], values: np.ndarray, meaning: dict[int, int]) -> str:
        if self._given:
            cause = ", which data.mask_values lacks"
        elif self._by_colour:
            cause = ", as colours, since the order of the palette differs among this site's masks"
        else:
            cause = f", where this site's masks have {_listed(meaning)}"
        if len(unknown) > _MOST_ARE_CLASSES:
            remedy = "Name its classes' values with data.mask_values" if self._snap else ""
            remedy = remedy or "If it was scaled smoothly, data.snap_masks=true takes the nearest level"
            return f"{_listed(unknown)}{cause}. {remedy}."
        outside = int(np.median(edge_of(values)))
        found = sorted(np.unique(values).tolist(), key=lambda value: (value != outside, abs(value - outside)))
        numbers = found if max(found) < MOST_MASK_CLASSES else range(len(found))
        example = ",".join(f"{spelt(value)}:{number}" for value, number in zip(found, numbers, strict=True))
        soft = not self._snap and any(MOST_MASK_CLASSES <= value < 255 for value in unknown)
        edge = " For a soft edge, set data.snap_masks=true." if soft else ""
        return (
            f"{_listed(unknown)}{cause}. Give each value its class, in data.mask_values or for this site "
            f"alone, as in {site_key(self._site, 'mask_values')}={{{example}}}.{edge}"
        )

    def _stored(self, path: str) -> Stored:
        turn = self._orientation != "stored"
        return read_stored(path, self._given, snap=self._snap, by_colour=self._by_colour, turn=turn)

    def _meaning(self) -> dict[int, int]:
        with self._lock:
            if self._inferred is None:
                surveys = list(self._surveys())
                if indices_mislead(surveys):
                    self._by_colour = True
                    surveys = list(self._surveys())
                self._inferred = infer(surveys, self._highest)
            return self._inferred

    def _surveys(self) -> Iterator[Survey]:
        for path in self._paths:
            try:
                yield Survey.of(self._stored(path))
            except UserError:  # it is reported when its own turn comes
                continue


def _readings(found: list[int], mask: Stored, meaning: dict[int, int]) -> Iterator[Remark]:
    """How each value was read, so that sites can be compared."""
    for value in found:
        if value in MIDDLE and max(meaning.values()) == 1:
            yield Flag.SOFT_EDGE
        elif meaning[value] != VOID:
            yield Meaning(spelt(mask.colours.get(value, value)), meaning[value])


def highest_class(data: DataConfig) -> int | None:
    """Return the last class that `data.structures` names, if it is set."""
    return max((max(parts) for parts in data.structures.values()), default=None)


def given_values(entries: Mapping[Any, Any]) -> dict[int, int]:
    values = {
        mask_value(str(key)) or (0,): VOID if number is None else number for key, number in entries.items()
    }
    return {int(packed(np.array(key))) if len(key) == 3 else key[0]: values[key] for key in values}


def _listed(values: Iterable[int]) -> str:
    return some(map(spelt, sorted(values)))
