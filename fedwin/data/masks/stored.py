"""The values that a mask's file holds, before anyone says what they mean."""

from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from fedwin.data.images.deep import has_more_pages, tiff_tags, tiff_values
from fedwin.data.images.reader import open_picture, unreadable

COLOUR = 1 << 24  # a colour is this plus its 24 bits; smaller values are grey levels or palette indices

_GREYS = (0, 128, 255)
_NEAR = 48  # a lossy file's flat areas lie this near to their value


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
