"""Segmentation masks as they come, as class numbers: 0 is the background, and `VOID` undecided.

One file seldom says what its values mean, so they are read in the light of all the site's masks.
"""

import threading
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from fedwin.configs.data_schema import MOST_MASK_CLASSES, DataConfig, mask_value
from fedwin.configs.declared import Declared
from fedwin.data.images.pixels import Opened, has_more_pages, tiff_tags, tiff_values, turned
from fedwin.data.images.reader import open_picture, unreadable
from fedwin.data.labels import site_entries, site_key
from fedwin.data.listing import SEPARATOR, some
from fedwin.data.remarks import Flag, Meaning, Remark
from fedwin.errors import UserError

COLOUR = 1 << 24  # a colour is this plus its 24 bits; smaller values are grey levels or palette indices

_GREYS = (0, 128, 255)
_NEAR = 48  # a lossy file's flat areas lie this near to their value

VOID = 255  # beside class numbers, it marks pixels that were left undecided, and is read as itself
MIDDLE = (127, 128)

_ENOUGH = 5  # masks, among which a class that only one has is taken for a mistake

_MOST_ARE_CLASSES = 8  # more unknown values than this in one file come from blending


@dataclass
class Stored:
    values: np.ndarray  # [H, W]
    colours: dict[int, int] = field(default_factory=dict)  # of each value, if those are a palette's indices
    orientation: int = 1
    has_more_pages: bool = False


def read_stored(path: str, levels: Collection[int], *, snap: bool, by_colour: bool, turn: bool) -> Stored:
    """`levels` are the values that the user named, if any. `turn` applies the file's own EXIF orientation."""
    try:
        try:
            file = open_picture(path)
        except UnidentifiedImageError:
            if not (tags := tiff_tags(Path(path))) or tags.get(Tag.SamplesPerPixel, 1) > 1:
                raise
            return Stored(_whole(tiff_values(Path(path), tags)), has_more_pages=has_more_pages(Path(path)))
        with file:
            kind, orientation = file.format, file.getexif().get(Tag.Orientation, 1)
            has_more = has_more_pages(Path(path), file)
            picture = ImageOps.exif_transpose(file) if turn else file.copy()
        if kind in ("JPEG", "MPO") or (snap and _may_be_soft(picture, levels)):
            stored = Stored(_snapped(np.asarray(picture.convert("RGB")), [*levels]))
        else:  # a GIF's writer numbers its colours afresh in each file
            stored = _exact(picture, by_colour or kind == "GIF" or max(levels, default=0) >= COLOUR)
        stored.orientation = orientation if orientation in range(2, 9) else 1
        stored.has_more_pages = has_more
        return stored
    except Exception as error:  # decoders raise almost anything on a damaged file
        raise unreadable(f"The mask {path}", path, error) from error


def packed(rgb: np.ndarray) -> np.ndarray:
    red, green, blue = np.moveaxis(rgb.astype(np.int32), -1, 0)
    return np.where((red == green) & (green == blue), red, COLOUR | red << 16 | green << 8 | blue)


def spelt(value: int) -> str:
    """As a key of `data.mask_values`."""
    return "/".join(map(str, _unpacked(value))) if value >= COLOUR else str(value)


def _unpacked(value: int) -> tuple[int, int, int]:
    return (value >> 16 & 255, value >> 8 & 255, value & 255) if value >= COLOUR else (value, value, value)


def _whole(values: np.ndarray) -> np.ndarray:
    if not (values.min() >= 0 and values.max() < COLOUR and (values == values.round()).all()):
        raise ValueError("its values are not whole numbers from 0 upwards")
    return values.astype(np.int32)


def _exact(picture: Image.Image, by_colour: bool) -> Stored:
    if picture.mode == "1":
        return Stored(np.asarray(picture, np.int32) * 255)
    if picture.mode == "L" or picture.mode.startswith(("I", "F")):
        return Stored(_whole(np.asarray(picture)))
    rgba = np.asarray(picture.convert("RGBA"))
    colours = packed(rgba[..., :3])
    if picture.mode == "P" and not by_colour:
        indices = np.asarray(picture, np.int32)
        used, first = np.unique(indices, return_index=True)
        palette = dict(zip(used.tolist(), colours.ravel()[first].tolist(), strict=True))
        if len({*palette.values()}) < len(palette):  # its colours do not tell its indices apart
            return Stored(indices)
        if not {*palette.values()} <= {*_GREYS, 127}:
            return Stored(indices, palette)
    elif picture.mode != "P" and rgba[..., 3].min() < rgba[..., 3].max() and colours.min() == colours.max():
        return Stored(rgba[..., 3].astype(np.int32))  # it is drawn in its transparency
    return Stored(colours)


def _may_be_soft(picture: Image.Image, levels: Collection[int]) -> bool:
    """Class numbers, with or without a void of 255, were never blended, and snapping would erase them."""
    values = np.asarray(picture if picture.mode == "P" else picture.convert("RGB"))
    if picture.mode == "P" and levels:
        return max(levels) >= _NEAR
    return bool(((values >= _NEAR) & ((values != 255) | bool(levels))).any())


def _snapped(rgb: np.ndarray, levels: list[int]) -> np.ndarray:
    """A lossy file's values, each moved to the nearest level. Ringing is thin, so a flat area stays put."""
    from scipy.ndimage import binary_erosion

    def solid(where: np.ndarray, side: int) -> np.ndarray:
        return binary_erosion(where, np.ones((side, side), bool))

    def distance(level: int) -> np.ndarray:
        return np.abs(rgb.astype(np.int16) - np.array(_unpacked(level), np.int16)).max(axis=2)

    def is_flat(level: int) -> bool:
        """A blurred edge passes through the level too, but has more pixels beside it than on it."""
        away = distance(level)
        return bool(2 * (away < _NEAR / 3).sum() > (away < _NEAR).sum())

    if 0 < rgb.max() < _NEAR:
        raise ValueError("its values are too near to each other to survive JPEG; save it as PNG")
    if not levels:
        has_middle = solid(distance(128) < _NEAR / 2, 4).any() and is_flat(128)
        levels = [level for level in _GREYS if level != 128 or has_middle]
    distances = np.stack([distance(level) for level in levels])
    values = np.array(levels, np.int32)[distances.argmin(axis=0)]
    if (strange := solid(distances.min(axis=0) > _NEAR, 5)).any():
        level = int(packed(np.quantile(rgb[strange], 0.5, axis=0, method="lower")))
        if level >= COLOUR or is_flat(level):
            values[strange] = level
    return values


@dataclass(frozen=True)
class Survey:
    values: frozenset[int]
    border: int  # the commonest value at the edge
    colours: dict[int, int]
    middle_is_a_class: bool

    @classmethod
    def of(cls, mask: Stored) -> "Survey":
        values = frozenset(np.unique(mask.values).tolist())
        border = Counter(edge_of(mask.values).tolist()).most_common(1)[0][0]
        return cls(values, border, mask.colours, bool(values & {*MIDDLE}) and not _is_soft(mask.values))


def without_void(classes: np.ndarray) -> np.ndarray:
    """With the background in the place of the undecided pixels."""
    return classes * (classes != VOID)


def edge_of(values: np.ndarray) -> np.ndarray:
    return np.concatenate([values[0], values[-1], values[:, 0], values[:, -1]])


def _is_soft(values: np.ndarray) -> bool:
    """Whether the middle grey is only a thin line between black and white, as smooth scaling leaves it."""
    from scipy.ndimage import maximum_filter, minimum_filter

    between = (minimum_filter(values, 5) == 0) & (maximum_filter(values, 5) == 255)
    return bool(between[np.isin(values, MIDDLE)].all())


def indices_mislead(masks: list[Survey]) -> bool:
    """Whether palettes put one colour at two indices, or a black background at another than 0."""
    pairs = {pair for mask in masks for pair in mask.colours.items() if pair[0] != VOID}
    misplaced = any(mask.border not in (0, VOID) and mask.colours.get(mask.border) == 0 for mask in masks)
    return misplaced or len({colour for _, colour in pairs}) < len(pairs)


def infer(masks: list[Survey], highest: int | None) -> dict[int, int]:
    """The class of each value whose meaning is beyond doubt. `highest` is the last class, if it is known."""
    counts = Counter(value for mask in masks for value in mask.values)
    borders = Counter(mask.border for mask in masks)
    drawn = sum(len(mask.values) > 1 for mask in masks)
    if 2 * (counts[127] + counts[128]) >= max(drawn, 1):  # three levels, of which either end may be outside
        outside = 255 if borders[255] > borders[0] else 0
        inside = 2 if (highest or 0) > 1 or any(mask.middle_is_a_class for mask in masks) else 1
        return {outside: 0, 127: 1, 128: 1, 255 - outside: inside}
    numbered = [mask for mask in masks if max(mask.values - {VOID}, default=0) in range(1, MOST_MASK_CLASSES)]
    has_void = 0 < counts[VOID] <= 2 * sum(VOID in mask.values for mask in numbered)
    if highest is None:
        highest = max((max(m.values - {VOID}) for m in numbered if has_void and m.colours), default=1)
        while counts[highest + 1] > (len(masks) >= _ENOUGH) and highest + 1 < MOST_MASK_CLASSES:
            highest += 1
    meaning = {index: index for index in range(highest + 1)}
    marks = [value for value, count in counts.items() if value > highest and 2 * count >= drawn]
    if has_void:
        meaning[VOID] = VOID
    elif len(marks) == 1 and (marks[0] in (255, 65535) or marks[0] >= COLOUR):
        inverted = borders[marks[0]] > 0.9 * len(masks)  # or the structure fills every image: who can say?
        if not inverted and not any(counts[index] for index in range(2, highest + 1)):
            meaning[marks[0]] = 1
    elif highest == 1 and not marks:
        meaning[255] = 1  # some 1-bit or 0/255 files among class numbers
    return meaning


class MaskReader:
    """Reads the masks of one site. `cells` are all of them, as its table names them."""

    def __init__(self, site: str, cells: Sequence[str], data: DataConfig, frame: str | None = None) -> None:
        self._site, self._frame = site, frame
        self._paths = [path for cell in cells for path in cell.split(SEPARATOR)]
        self._given = values_at(site, cells, data)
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


def values_at(site: str, cells: Sequence[str], data: DataConfig) -> dict[int, int]:
    """Return the class of each value by `data.mask_values`, or by a `dataset.json` that has one to ignore."""
    given = given_values(site_entries(data.mask_values, site))
    if given or not (cells and data.strict):
        return given
    declared = Declared.above(cells[0].split(SEPARATOR)[0])
    if declared.void is None:
        return {}
    highest = max([declared.void, *map(max, declared.labels.values())])
    return {value: value for value in range(min(highest + 1, MOST_MASK_CLASSES))} | {declared.void: VOID}


def given_values(entries: Mapping[Any, Any]) -> dict[int, int]:
    values = {
        mask_value(str(key)) or (0,): VOID if number is None else number for key, number in entries.items()
    }
    return {int(packed(np.array(key))) if len(key) == 3 else key[0]: values[key] for key in values}


def _listed(values: Iterable[int]) -> str:
    return some(map(spelt, sorted(values)))
