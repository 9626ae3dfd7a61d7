"""Pixel values of any depth, as an 8-bit picture."""

import numpy as np
from PIL import Image

MOST_PIXELS = 80_000_000
_DEPTHS = (8, 10, 12, 14, 16)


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


def eight_bit(values: np.ndarray) -> np.ndarray:
    """Scale without clipping.

    Whole numbers are taken at the smallest usual depth that holds them, since files seldom say that
    their 16 bits carry 12. Fractions run from 0 to 1. Anything else is stretched over its own range.
    """
    if values.dtype == np.uint8:
        return values
    low, high = float(values.min()), float(values.max())
    if not np.isfinite([low, high]).all():
        raise ValueError("some of its pixels are not finite numbers")
    if low >= 0:
        whites = [2**depth - 1 for depth in _DEPTHS]
        for white in [1, *whites] if values.dtype.kind in "fb" else whites:
            if high <= white:
                return scaled(values, 0, white)
    return scaled(values, low, high)


def from_array(values: np.ndarray) -> Image.Image:
    """An array [H, W] or [H, W, channels] as an 8-bit grey or RGB picture."""
    if values.ndim == 3 and values.shape[2] == 1:
        values = values[..., 0]
    if not values.size or not (values.ndim == 2 or (values.ndim == 3 and values.shape[2] in (3, 4))):
        raise ValueError(f"its shape is {values.shape}, not [height, width] or [height, width, 1, 3 or 4]")
    if values.dtype.kind not in "buif":
        raise ValueError(f"it holds {values.dtype} values, not real numbers")
    check_size(values.shape[1], values.shape[0])
    return from_picture(Image.fromarray(eight_bit(values)))


def from_picture(picture: Image.Image) -> Image.Image:
    """A picture of any mode as 8-bit grey or RGB. What is transparent becomes black."""
    if picture.mode.startswith(("I", "F")):
        return Image.fromarray(eight_bit(np.asarray(picture)))
    if picture.has_transparency_data:
        black = Image.new("RGBA", picture.size, "black")
        picture = Image.alpha_composite(black, picture.convert("RGBA"))
    return picture if picture.mode in ("L", "RGB") else picture.convert("RGB")
