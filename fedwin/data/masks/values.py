"""Segmentation masks as they come, as class numbers: 0 is the background.

One file seldom says what its values mean, so they are read in the light of all the site's masks.
"""

import threading
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from fedwin.configs.data_schema import MOST_MASK_CLASSES, DataConfig, mask_value
from fedwin.data.cleaning import site_entries
from fedwin.data.images.reader import open_picture, unreadable
from fedwin.data.listing import some
from fedwin.errors import UserError

SEPARATOR = "\n"  # between the files of an image that has several, a lesion each
COLOUR = 1 << 24  # a colour is this plus its 24 bits; smaller values are grey levels or palette indices

_GREYS = (0, 128, 255)
_NEAR = 48  # a lossy file's flat areas lie this near to their value
_ENOUGH = 5  # masks, among which a class that only one has is taken for a mistake
_REMEDY = (
    "Correct it, or say what each value means, as in data.mask_values={0:0,255:1} or {0/0/0:0,255/0/0:1}"
)


@dataclass(frozen=True)
class _Survey:
    values: frozenset[int]
    border: int  # the commonest value at the edge


class MaskReader:
    """Reads the masks of one site. `cells` are all of them, as its table names them."""

    def __init__(self, site: str, cells: Sequence[str], data: DataConfig) -> None:
        self._paths = [path for cell in cells for path in cell.split(SEPARATOR)]
        self._given = _given_values(site_entries(data.mask_values, site))
        self._snap = data.snap_masks
        self._highest = max((max(parts) for parts in data.structures.values()), default=None)
        self._inferred: dict[int, int] | None = None
        self._lock = threading.Lock()

    @property
    def settings(self) -> object:
        """All that decides how a file is read, beside the files."""
        return self._given, self._snap, self._highest

    def read(self, cell: str, size: tuple[int, int]) -> Image.Image:
        """The classes of an image whose (width, height) is `size`. Where masks overlap, the highest wins."""
        return Image.fromarray(np.maximum.reduce([self._classes(p, size) for p in cell.split(SEPARATOR)]))

    def _classes(self, path: str, size: tuple[int, int]) -> np.ndarray:
        values = self._values(path)
        if values.shape[::-1] != size:
            raise UserError(
                f"The mask {path} is {values.shape[1]} x {values.shape[0]} pixels, "
                f"and its image {size[0]} x {size[1]}."
            )
        meaning = self._given or self._meaning()
        found, places = np.unique(values, return_inverse=True)
        if unknown := [value for value in found.tolist() if value not in meaning]:
            known = f", where this site's masks have {_spelt(meaning)}" if meaning else ""
            raise UserError(f"The mask {path} holds the unknown values {_spelt(unknown)}{known}. {_REMEDY}.")
        classes = np.array([meaning[value] for value in found.tolist()], np.uint8)
        if self._highest is not None and classes.max() > self._highest:
            raise UserError(f"The mask {path} holds class {classes.max()}, which data.structures lacks.")
        return classes[places].reshape(values.shape)

    def _values(self, path: str) -> np.ndarray:
        try:
            with open_picture(path) as stored:
                kind, picture = stored.format, ImageOps.exif_transpose(stored)
            if kind in ("JPEG", "MPO") or self._snap:
                return _snapped(np.asarray(picture.convert("RGB")), [*self._given])
            # A GIF's writer numbers its colours afresh in each file.
            return _exact(picture, by_colour=kind == "GIF" or max(self._given, default=0) >= COLOUR)
        except Exception as error:  # decoders raise almost anything on a damaged file
            raise unreadable(f"The mask {path}", path, error) from error

    def _meaning(self) -> dict[int, int]:
        with self._lock:
            if self._inferred is None:
                self._inferred = _infer([*filter(None, map(self._survey, self._paths))], self._highest)
            return self._inferred

    def _survey(self, path: str) -> _Survey | None:
        try:
            values = self._values(path)
        except UserError:  # it is reported when its own turn comes
            return None
        edge = np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])
        return _Survey(frozenset(np.unique(values).tolist()), Counter(edge.tolist()).most_common(1)[0][0])


def _infer(masks: list[_Survey], highest: int | None) -> dict[int, int]:
    """The class of each value whose meaning is beyond doubt."""
    counts = Counter(value for mask in masks for value in mask.values)
    borders = Counter(mask.border for mask in masks)
    drawn = sum(len(mask.values) > 1 for mask in masks)
    if 2 * (counts[127] + counts[128]) >= max(drawn, 1):  # three levels, of which either end may be outside
        outside = 255 if borders[255] > borders[0] else 0
        return {outside: 0, 127: 1, 128: 1, 255 - outside: 2}
    if highest is None:
        highest = 1
        while counts[highest + 1] > (len(masks) >= _ENOUGH) and highest + 1 < MOST_MASK_CLASSES:
            highest += 1
    meaning = {index: index for index in range(highest + 1)}
    marks = [value for value, count in counts.items() if value > highest and 2 * count >= drawn]
    if len(marks) == 1 and (marks[0] == 255 or marks[0] >= COLOUR):
        inverted = borders[marks[0]] > 0.9 * len(masks)  # or the structure fills every image: who can say?
        if not inverted and not any(counts[index] for index in range(2, highest + 1)):
            meaning[marks[0]] = 1
    elif highest == 1 and not marks:
        meaning[255] = 1  # some 1-bit or 0/255 files among class numbers
    return meaning


def _exact(picture: Image.Image, by_colour: bool) -> np.ndarray:
    """A lossless file's values, [H, W]."""
    if picture.mode == "1":
        return np.asarray(picture, np.int32) * 255
    if picture.mode == "L" or picture.mode.startswith(("I", "F")):
        values = np.asarray(picture)
        if not (values.min() >= 0 and values.max() < COLOUR and (values == values.round()).all()):
            raise ValueError("its values are not whole numbers from 0 upwards")
        return values.astype(np.int32)
    rgba = np.asarray(picture.convert("RGBA"))
    colours = _packed(rgba[..., :3])
    if picture.mode == "P":
        greys = np.isin(colours, (*_GREYS, 127)).all()
        return colours if by_colour or greys else np.asarray(picture, np.int32)
    if rgba[..., 3].min() < rgba[..., 3].max() and colours.min() == colours.max():
        return rgba[..., 3].astype(np.int32)  # it is drawn in its transparency
    return colours


def _packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def _unpacked(value: int) -> tuple[int, int, int]:
    return (value >> 16 & 255, value >> 8 & 255, value & 255) if value >= COLOUR else (value, value, value)


def _snapped(rgb: np.ndarray, levels: list[int]) -> np.ndarray:
    """A lossy file's values, each moved to the nearest level. Ringing is thin, so a flat area stays put."""
    from scipy.ndimage import binary_erosion

    def solid(where: np.ndarray, side: int) -> np.ndarray:
        return binary_erosion(where, np.ones((side, side), bool))

    def distance(level: int) -> np.ndarray:
        return np.abs(rgb.astype(np.int16) - np.array(_unpacked(level), np.int16)).max(axis=2)

    if 0 < rgb.max() < _NEAR:
        raise ValueError("its values are too near to each other to survive JPEG; save it as PNG")
    if not levels:
        levels = [level for level in _GREYS if level != 128 or solid(distance(128) < _NEAR / 2, 4).any()]
    distances = np.stack([distance(level) for level in levels])
    values = np.array(levels, np.int32)[distances.argmin(axis=0)]
    if (strange := solid(distances.min(axis=0) > _NEAR, 5)).any():
        values[strange] = _packed(np.median(rgb[strange], axis=0))
    return values


def _given_values(entries: Mapping[Any, Any]) -> dict[int, int]:
    values = {mask_value(str(key)) or (0,): number for key, number in entries.items()}
    return {int(_packed(np.array(key))) if len(key) == 3 else key[0]: values[key] for key in values}


def _spelt(values: Sequence[int] | Mapping[int, int]) -> str:
    return some("/".join(map(str, _unpacked(v))) if v >= COLOUR else str(v) for v in sorted(values))
