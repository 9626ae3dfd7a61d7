"""From a decoded picture to the square that a model sees."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
from PIL import Image

from fedwin.configs.data_schema import DataConfig
from fedwin.errors import UserError, raise_problems

_BORDER_LEVEL = 0.1  # of a picture's bright level: darker pixels may be border
_CONTENT_SHARE = 0.05  # of a row or column: fewer bright pixels are a caption or noise


@dataclass(frozen=True)
class Preprocessing:
    """What is done to every image, in training and in prediction. A bundle stores it."""

    image_size: int = 48
    fit: str = "stretch"
    trim_border: bool = False
    greyscale: bool = False
    frame: str = "middle"

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        return cls(**{field.name: getattr(data, field.name) for field in fields(cls)})

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """The inverse of `dataclasses.asdict`, for values that came from elsewhere."""
        heading = "The stored preprocessing cannot be used"
        if not isinstance(stored, Mapping) or "image_size" not in stored:
            raise UserError(f"{heading}: it gives no image_size.")
        kinds = {field.name: type(field.default) for field in fields(cls)}
        for key, value in stored.items():
            if key not in kinds:
                raise UserError(f"{heading}: this release does not know the step {key!r}. Upgrade fedwin.")
            if type(value) is not kinds[key]:
                raise UserError(f"{heading}: {key}={value!r} is not of type {kinds[key].__name__}.")
        raise_problems(heading, DataConfig(**stored).problems())
        return cls(**stored)

    def apply(self, picture: Image.Image) -> np.ndarray:
        """An 8-bit grey or RGB picture as uint8 [S, S, 3]."""
        if self.greyscale:
            picture = picture.convert("L")
        if self.trim_border:
            picture = _trimmed(picture)
        return np.array(self._squared(picture).convert("RGB"))

    def _squared(self, picture: Image.Image) -> Image.Image:
        size, (width, height) = self.image_size, picture.size
        if self.fit == "pad":
            inner = [max(1, round(side * size / max(width, height))) for side in (width, height)]
            canvas = Image.new(picture.mode, (size, size))
            resized = picture.resize((inner[0], inner[1]), Image.Resampling.BICUBIC)
            canvas.paste(resized, ((size - inner[0]) // 2, (size - inner[1]) // 2))
            return canvas
        if self.fit == "crop":
            side = min(width, height)
            left, top = (width - side) // 2, (height - side) // 2
            picture = picture.crop((left, top, left + side, top + side))
        return picture.resize((size, size), Image.Resampling.BICUBIC)


def _trimmed(picture: Image.Image) -> Image.Image:
    """Without the dark margin that a fundus camera leaves around its field."""
    grey = np.asarray(picture.convert("L"))
    bright = grey > _BORDER_LEVEL * np.percentile(grey[::4, ::4], 95)
    rows = np.flatnonzero(bright.mean(axis=1) > _CONTENT_SHARE)
    columns = np.flatnonzero(bright.mean(axis=0) > _CONTENT_SHARE)
    if not len(rows) or not len(columns):
        return picture
    return picture.crop((int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1))
