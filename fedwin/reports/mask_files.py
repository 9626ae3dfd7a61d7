"""A file for each predicted image, beside the predictions: a mask, or another picture."""

import io
import itertools
import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageColor

from fedwin.data.volumes.reader import mask_file
from fedwin.data.walk import absolute, is_nifti, parts_of, stem_of
from fedwin.files import write_atomically
from fedwin.reports import COLOURS

LONGEST_STEM = 220  # bytes: a file's name may have 255


def mask_png(mask: np.ndarray, classes: int) -> bytes:
    """Encode a mask whose palette indices are classes: black, and then white or, for several, colours."""
    colours = ["white"] if classes == 2 else itertools.islice(itertools.cycle(COLOURS[:-1]), classes - 1)
    picture, content = Image.fromarray(mask), io.BytesIO()
    picture.putpalette([part for colour in ("black", *colours) for part in ImageColor.getrgb(colour)])
    picture.save(content, "PNG")
    return content.getvalue()


class PictureFolder:
    """A new folder beside the predictions file, laid out as the images under `root` are."""

    def __init__(self, predictions: Path, root: Path, suffix: str) -> None:
        numbers = itertools.chain([""], (f"-{n}" for n in itertools.count(2)))
        paths = (predictions.with_name(f"{predictions.stem}{number}{suffix}") for number in numbers)
        self.path = next(path for path in paths if not os.path.lexists(path))
        self._root = root if root.is_dir() else root.parent

    def save(self, image: str, content: bytes, kind: str = "png") -> str:
        """Return the file's path from the predictions' folder. `a.jpg` and `a.png` get a file each."""
        inside = Path(image) != self._root and Path(image).is_relative_to(self._root)  # or it is a series
        place = self.path / (Path(image).relative_to(self._root) if inside else absolute(image).name)
        stem, name = (os.fsencode(text)[:LONGEST_STEM] for text in (stem_of(place.name), place.name))
        stems = itertools.chain([stem], (b"%s-%d" % (name, n) for n in itertools.count(2)))
        paths = (place.with_name(f"{each.decode(errors='ignore')}.{kind}") for each in stems)
        path = next(path for path in paths if not path.exists())
        write_atomically(path, content)
        return path.relative_to(self.path.parent).as_posix()


class MaskFolder(PictureFolder):
    def __init__(self, predictions: Path, root: Path, classes: int) -> None:
        super().__init__(predictions, root, "_masks")
        self._classes = classes

    def write(self, image: str, mask: np.ndarray, affine: np.ndarray | None = None) -> str:
        """Save an image's mask as PNG, or with `affine` a volume's as NIfTI."""
        if affine is None:
            return self.save(image, mask_png(mask, self._classes))
        first = parts_of(image, 1)[0]
        return self.save(first, mask_file(mask, affine, first if is_nifti(first) else None), "nii.gz")
