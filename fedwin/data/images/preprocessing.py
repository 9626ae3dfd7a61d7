"""From a decoded picture to the pixels that a model sees."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Self

import numpy as np
from PIL import Image

from fedwin.configs.data_schema import OWN_STEPS, DataConfig, height_and_width
from fedwin.configs.typed import parse
from fedwin.errors import UserError

_BORDER_LEVEL = 0.1  # of a picture's bright level: darker pixels may be border
_CONTENT_SHARE = 0.05  # of a row or column: fewer bright pixels are a caption or noise
_REDUCING_GAP = 3  # blocks are averaged down to this multiple of the size, which is eight times as fast
_LATER = ("clip_strays", "reduce_large")  # the steps that 0.1.0 lacked. Its runs and bundles go without them

Box = tuple[int, int, int, int]  # left, top, right, bottom


@dataclass(frozen=True)
class Placement:
    """The part `source` of a picture of `size` (width, height) fills `target` in the model's input.

    That is a square of `side`, unless it has another `width`.
    """

    size: tuple[int, int]
    source: Box
    side: int
    target: Box
    width: int | None = None

    def squared(
        self, picture: Image.Image, resampling: Image.Resampling, gap: float | None = None
    ) -> Image.Image:
        part = picture if _size(self.source) == picture.size else picture.crop(self.source)
        canvas = Image.new(picture.mode, (self.width or self.side, self.side))
        canvas.paste(part.resize(_size(self.target), resampling, reducing_gap=gap), self.target[:2])
        return canvas

    def spacing(self, own: tuple[float, float]) -> tuple[float, float]:
        """The height and width of a pixel of the model's input, from those of the picture's."""
        (width, height), (across, down) = _size(self.source), _size(self.target)
        return own[0] * height / down, own[1] * width / across

    def restored(self, chances: np.ndarray) -> np.ndarray:
        """From [classes, S, S] to each pixel's likeliest class in the picture. What was cut off is 0."""
        (left, top, right, bottom), classes = self.source, np.zeros(self.size[::-1], np.uint8)
        best = np.full((bottom - top, right - left), -np.inf, np.float32)
        for index, plane in enumerate(chances.astype(np.float32)):
            part = Image.fromarray(plane).crop(self.target)
            chance = np.asarray(part.resize(_size(self.source), Image.Resampling.BILINEAR))
            classes[top:bottom, left:right][chance > best] = index
            np.maximum(best, chance, out=best)
        return classes


@dataclass(frozen=True)
class Preprocessing:
    """What is done to every image, in training and in prediction. A bundle stores it."""

    image_size: int | Sequence[int] = 48  # a square's side, or (height, width)
    fit: str = "stretch"
    trim_border: bool = False
    greyscale: bool = False
    frame: str | None = None
    window: tuple[float, float] | None = None
    bit_depth: int | None = None
    clip_strays: bool = True  # whether hot pixels stay out of a DICOM frame's own range; 0.1.0 let them in
    reduce_large: bool = True  # whether a large picture is first averaged over blocks, which 0.1.0 did not do

    def __post_init__(self) -> None:
        object.__setattr__(self, "window", self.window and tuple(map(float, self.window)))
        height, width = self.shape
        object.__setattr__(self, "image_size", height if height == width else (height, width))

    @property
    def shape(self) -> tuple[int, int]:
        return height_and_width(self.image_size)

    def to_dict(self) -> dict[str, Any]:
        """Return the steps that are set, so that a release which lacks the others can read them."""
        steps = asdict(self) | {"window": self.window and list(self.window)}
        steps |= {key: steps[key] or None for key in _LATER}
        if not isinstance(self.image_size, int):
            steps["image_size"] = list(self.shape)
        return {key: value for key, value in steps.items() if value is not None}

    @classmethod
    def of(cls, data: DataConfig) -> Self:
        steps = {field.name: getattr(data, field.name) for field in fields(cls) if field.name not in _LATER}
        return cls(**steps, clip_strays=data.strict, reduce_large=data.strict)

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        """Undo `to_dict`, checking values that came from elsewhere."""
        heading = "The stored preprocessing cannot be used"
        if not isinstance(stored, Mapping) or "image_size" not in stored:
            raise UserError(f"{heading}: it gives no image_size.")
        kinds = {field.name: type(field.default) for field in fields(cls)} | {
            "window": list,
            "bit_depth": int,
            "frame": str,
        }
        optional = (*OWN_STEPS, "volumes")
        stored = {key: value for key, value in stored.items() if value is not None or key not in optional}
        for key, value in stored.items():
            if key not in kinds:
                raise UserError(f"{heading}: this release does not know the step {key!r}. Upgrade fedwin.")
            if type(value) is not kinds[key] and (key, type(value)) != ("image_size", list):
                raise UserError(f"{heading}: {key}={value!r} is not of type {kinds[key].__name__}.")
        later = {key: stored.pop(key, False) for key in _LATER}
        parse(DataConfig, dict(stored), heading)
        return cls(**stored, **later)

    def with_own(self, keys: Any) -> Self:
        """Return these steps with the window, depth and frame that a site's or a command's `keys` set."""
        own = {key: getattr(keys, key) for key in OWN_STEPS if getattr(keys, key) is not None}
        return replace(self, **own)

    def apply(self, picture: Image.Image, aspect: float = 1.0) -> tuple[np.ndarray, Placement]:
        """An 8-bit grey or RGB picture as uint8 [H, W, 3], and how it was placed there.

        `aspect` is a pixel's height over its width.
        """
        if self.greyscale:
            picture = picture.convert("L")
        placement, gap = self._place(picture, aspect), _REDUCING_GAP if self.reduce_large else None
        return np.array(placement.squared(picture, Image.Resampling.BICUBIC, gap).convert("RGB")), placement

    def _place(self, picture: Image.Image, aspect: float) -> Placement:
        left, top, right, bottom = _field(picture) if self.trim_border else (0, 0, *picture.size)
        (rows, columns), width, height = self.shape, right - left, bottom - top
        across, down = columns, rows
        if self.fit == "pad":
            shape = width, height * aspect
            room, needed = (columns, width) if width * rows >= shape[1] * columns else (rows, shape[1])
            across, down = (max(1, round(length * room / needed)) for length in shape)
        elif self.fit == "crop":
            kept = min(width, height * aspect * (columns / rows))
            wide, high = max(1, round(kept)), max(1, round(kept / (columns / rows) / aspect))
            left, top = left + (width - wide) // 2, top + (height - high) // 2
            right, bottom = left + wide, top + high
        x, y = (columns - across) // 2, (rows - down) // 2
        target = x, y, x + across, y + down
        return Placement(
            picture.size, (left, top, right, bottom), rows, target, None if rows == columns else columns
        )


def _field(picture: Image.Image) -> Box:
    """All but the dark margin that a fundus camera leaves."""
    grey = np.asarray(picture.convert("L"))
    bright = grey > _BORDER_LEVEL * np.percentile(grey[::4, ::4], 95)
    rows = np.flatnonzero(bright.mean(axis=1) > _CONTENT_SHARE)
    columns = np.flatnonzero(bright.mean(axis=0) > _CONTENT_SHARE)
    if not len(rows) or not len(columns):
        return 0, 0, *picture.size
    return int(columns[0]), int(rows[0]), int(columns[-1]) + 1, int(rows[-1]) + 1


def _size(box: Box) -> tuple[int, int]:
    return box[2] - box[0], box[3] - box[1]
