"""Pixel values of any depth, as an 8-bit picture.

Pillow holds only the high byte of 16-bit colour, which would leave 12-bit data almost black, and opens few
TIFFs of floating-point or 64-bit numbers. imagecodecs reads these.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from fedwin.data.remarks import Flag, Remark

MOST_PIXELS = 80_000_000
_DEPTHS = (8, 10, 12, 14, 16)
_OVERSHOOT = 0.1  # of the range, at either end: resampling leaves fractions a little outside it
_STRAY = 0.01  # of an image's pixels: so few may be hot, and say nothing of its depth

Window = tuple[float, float]  # centre and width

Tags = Mapping[int, Any]

_PAGES_SEEN = 32


@dataclass
class Opened:
    """An 8-bit grey or RGB picture, and what was made of its file to get it."""

    picture: Image.Image
    guesses: list[Remark] = field(default_factory=list)  # what reading it had to guess
    aspect: float = 1.0  # a pixel's height over its width
    orientation: int = 1  # the EXIF orientation that was applied
    spacing: tuple[float, float] | None = None  # a pixel's height and width in the patient, in mm


def check_size(width: int, height: int) -> None:
    """Refuse an image from its header, before it is decoded."""
    if width * height > MOST_PIXELS:
        raise ValueError(
            f"it is {width} x {height} pixels, past the limit of {MOST_PIXELS // 10**6} megapixels; "
            "cut it into patches or scale it down"
        )


def scaled(values: np.ndarray, black: float, white: float) -> np.ndarray:
    """uint8, with `black` at 0 and `white` at 255."""
    if white <= black:
        return np.zeros(values.shape, np.uint8)
    levels = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    return np.rint(levels.clip(0, 255)).astype(np.uint8)


def _guessed_range(values: np.ndarray) -> tuple[float, float, Flag | None]:
    """Return black, white, and why they are a guess if they are.

    Fractions run from 0 to 1. Files seldom say that their 16 bits carry 12, so whole numbers are beyond doubt
    only if they fill 16 bits. The guess is the least usual depth that holds them, or else their own range.
    """
    low, high, kind = float(values.min()), float(values.max()), values.dtype.kind
    slack = _OVERSHOOT * (kind == "f")
    if kind in "fb" and -slack <= low and high <= 1 + slack:
        return 0, 1, None
    if kind == "f" and high < 32 and (values != values.round()).any():  # as 8 bits, it would be black
        return min(low, 0), high, Flag.NO_RANGE
    for depth in _DEPTHS:
        if -slack * high <= low and high <= 2**depth * (1 + slack):  # some sensors saturate at 2**depth
            return 0, 2**depth - 1, None if depth == 16 and _exceeds(values, 14) else Flag.NO_DEPTH
    return low, high, Flag.NO_RANGE


def _exceeds(values: np.ndarray, depth: int) -> bool:
    return bool(np.mean(values > 2**depth * (1 + _OVERSHOOT)) > _STRAY)


def from_array(values: np.ndarray, bit_depth: int | None = None, window: Window | None = None) -> Opened:
    """Convert an array [H, W] or [H, W, channels]."""
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))):
        raise ValueError(f"its shape is {values.shape}, not [height, width] or [height, width, 1, 3 or 4]")
    if values.dtype.kind not in "buif":
        raise ValueError(f"it holds {values.dtype} values, not real numbers")
    check_size(values.shape[1], values.shape[0])
    if values.dtype == np.uint8:
        return from_picture(Image.fromarray(values))
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are not finite numbers")
    black, white, guess = _guessed_range(values)
    if bit_depth and white != 1:
        black, white, guess = 0, 2**bit_depth - 1, Flag.TOO_DEEP if _exceeds(values, bit_depth) else None
    elif window and guess == Flag.NO_RANGE:
        black, white, guess = window[0] - window[1] / 2, window[0] + window[1] / 2, None
    picture = from_picture(Image.fromarray(scaled(values, black, white))).picture
    return Opened(picture, [guess] if guess else [])


def from_picture(picture: Image.Image, bit_depth: int | None = None, window: Window | None = None) -> Opened:
    """Convert a picture of any mode. What is transparent becomes black."""
    if picture.mode.startswith(("I", "F")):
        return from_array(np.asarray(picture), bit_depth, window)
    if picture.has_transparency_data:
        black = Image.new("RGBA", picture.size, "black")
        picture = Image.alpha_composite(black, picture.convert("RGBA"))
    return Opened(picture if picture.mode in ("L", "RGB") else picture.convert("RGB"))


def turned(picture: Image.Image, orientation: int) -> Image.Image:
    """Turn the picture as an EXIF orientation asks."""
    picture.getexif()[ExifTags.Base.Orientation] = orientation
    return ImageOps.exif_transpose(picture)


def looks_like_mask(picture: Image.Image) -> bool:
    """Whether it has two to four values or, as JPEG leaves those, is white on black and little else."""
    if values := picture.getcolors(4):
        return len(values) > 1
    levels = picture.resize((32, 32), Image.Resampling.NEAREST).convert("L").histogram()
    black, white = sum(levels[:16]), sum(levels[240:])
    return black > white > 0 and black + white > 0.97 * 32**2


def has_deep_colour(picture: ImageFile.ImageFile) -> bool:
    if picture.mode not in ("RGB", "RGBA") or not picture.tile:
        return False
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        return 16 in picture.tag_v2.get(Tag.BitsPerSample, ())
    arguments = picture.tile[0].args
    if picture.format == "PPM":
        return picture.tile[0].codec_name == "ppm" and isinstance(arguments, tuple) and arguments[-1] == 65535
    return picture.format == "PNG" and str(arguments).endswith(";16B")


def colour_values(picture: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """The values of a picture in deep colour, and None for any other."""
    is_jpeg_2000 = picture.format == "JPEG2000" and picture.mode in ("RGB", "RGBA")  # Pillow hides its depth
    if not (is_jpeg_2000 or has_deep_colour(picture)):
        return None
    import imagecodecs

    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        return tiff_values(path, picture.tag_v2)
    if picture.format == "PPM":
        width, height = picture.size
        values = np.fromfile(path, ">u2", width * height * 3, offset=picture.tile[0].offset)
        if values.size < width * height * 3:
            raise ValueError("image file is truncated")
        return values.reshape(height, width, 3)
    values = (imagecodecs.jpeg2k_decode if is_jpeg_2000 else imagecodecs.png_decode)(path.read_bytes())
    return None if values.dtype == np.uint8 else _without_alpha(values)


def tiff_tags(path: Path) -> Tags:
    """Those of the first page. A file that is no TIFF has none."""
    tags = next(_pages(path), {})
    return tags if Tag.ImageWidth in tags and Tag.ImageLength in tags else {}


def has_more_pages(path: Path, picture: Image.Image | None = None) -> bool:
    """Whether a TIFF or an animation holds a further picture, other than a smaller copy or a transparency."""
    if picture and picture.format != "TIFF":  # a JPEG's further pictures are previews and depth maps
        return picture.format != "MPO" and getattr(picture, "is_animated", False)
    later = islice(_pages(path), 1, _PAGES_SEEN)
    return any(Tag.ImageWidth in tags and not tags.get(Tag.NewSubfileType, 0) & 5 for tags in later)


def _pages(path: Path) -> Iterator[Tags]:
    with path.open("rb") as file:
        head = file.read(16)
        if head[:4] not in TiffImagePlugin.PREFIXES or len(head) < 16:
            return
        tags = TiffImagePlugin.ImageFileDirectory_v2(head if head[2] == 43 else head[:8])  # 43 is BigTIFF
        while place := tags.next:
            file.seek(place)
            tags.load(file)
            yield dict(tags)
            if tags.next == place:  # the file ends within this page's tags
                return


def tiff_values(path: Path, tags: Tags) -> np.ndarray:
    import imagecodecs

    check_size(tags[Tag.ImageWidth], tags[Tag.ImageLength])
    if (channels := tags.get(Tag.SamplesPerPixel, 1)) > 4:
        raise ValueError(f"it has {channels} channels; save it as grey or RGB")
    if channels > 1 and tags.get(Tag.PhotometricInterpretation) != 2:
        raise ValueError(f"its {channels} channels are not red, green and blue; save it as grey or RGB")
    values = np.asarray(imagecodecs.tiff_decode(path.read_bytes()))
    if values.ndim == 3 and tags.get(Tag.PlanarConfiguration) == 2:
        values = np.moveaxis(values, 0, -1)
    return _without_alpha(values)


def _without_alpha(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 2 else values[..., : 3 if values.shape[2] > 2 else 1]
