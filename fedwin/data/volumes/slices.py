"""Axial slices as radiologists see them: the front at the top, the patient's right on the left."""

import numpy as np
from PIL import Image

from fedwin.data.images.pixels import scaled
from fedwin.data.volumes.cached import Volume
from fedwin.data.volumes.grid import Grid


def shown(plane: np.ndarray, grid: Grid, side: int, resampling: Image.Resampling) -> np.ndarray:
    """Fit uint8 [y, x], which covers the extent of `grid`, into a square in true proportions."""
    extent = np.multiply(grid.shape, grid.spacing)[:0:-1]
    width, height = np.maximum(1, np.rint(extent * side / extent.max())).astype(int).tolist()
    square = Image.new("L", (side, side))
    picture = Image.fromarray(np.ascontiguousarray(plane[::-1, ::-1])).resize((width, height), resampling)
    square.paste(picture, ((side - width) // 2, (side - height) // 2))
    return np.asarray(square)


def grey(plane: np.ndarray, grid: Grid, side: int) -> np.ndarray:
    """As `shown`, from values between 0 and 1 to RGB."""
    return np.dstack([shown(scaled(plane, 0, 1), grid, side, Image.Resampling.BICUBIC)] * 3)


def preview(volume: Volume, side: int) -> np.ndarray:
    """uint8 [S, S, 3]: the middle slice. With a mask it is the fullest, and the mask is a fourth channel."""
    place = (
        int(np.count_nonzero(volume.mask, axis=(1, 2)).argmax()) if volume.classes else volume.shape[0] // 2
    )
    pixels = grey(volume.image[0, place], volume.grid, side)
    if not volume.masks:
        return pixels
    return np.dstack([pixels, shown(volume.mask[place], volume.grid, side, Image.Resampling.NEAREST)])
