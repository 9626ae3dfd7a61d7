"""Predicted masks as PNG files, whose palette indices are the classes."""

import io
import itertools
import os
from pathlib import Path

import numpy as np
from matplotlib.colors import to_rgb
from PIL import Image

from fedwin.data.walk import stem_of
from fedwin.files import write_atomically
from fedwin.reports.plotting import COLOURS


def mask_png(mask: np.ndarray, classes: int) -> bytes:
    """The background is black. One class is white, and several have colours."""
    colours = ["white"] if classes == 2 else itertools.islice(itertools.cycle(COLOURS[:-1]), classes - 1)
    picture, content = Image.fromarray(mask), io.BytesIO()
    picture.putpalette([round(255 * part) for colour in ("black", *colours) for part in to_rgb(colour)])
    picture.save(content, "PNG")
    return content.getvalue()


class MaskFolder:
    """A new folder beside the predictions file, laid out as the images under `root` are."""

    def __init__(self, predictions: Path, root: Path, classes: int) -> None:
        names = (f"{predictions.stem}{f'-{n}' * (n > 1)}_masks" for n in itertools.count(1))
        self.path = next(path for name in names if not os.path.lexists(path := predictions.with_name(name)))
        self._root, self._classes = root if root.is_dir() else root.parent, classes

    def write(self, image: str, mask: np.ndarray) -> str:
        """Return the file's path from the predictions' folder. `a.jpg` and `a.png` get a file each."""
        place = self.path / Path(image).relative_to(self._root)
        stems = itertools.chain([stem_of(place.name)], (f"{place.name}-{n}" for n in itertools.count(2)))
        path = next(path for stem in stems if not (path := place.with_name(f"{stem}.png")).exists())
        write_atomically(path, mask_png(mask, self._classes))
        return path.relative_to(self.path.parent).as_posix()
