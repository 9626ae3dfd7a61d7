"""The typed schema of the `data.*` keys. docs/data.md explains each one."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from fedwin.configs.bounds import one_of, within

# What the federation fixes, and a server may send to its nodes. Every other key is a site's own.
SHARED_KEYS = (
    "image_size",
    "fit",
    "trim_border",
    "greyscale",
    "frame",
    "augment",
    "val_fraction",
    "positive_class",
    "findings",
    "masks",
    "structures",
)

FITS = ("stretch", "pad", "crop")
FRAMES = ("middle", "first", "refuse")
LAYOUTS = (
    "auto",
    "folders",
    "camelyon17",
    "pacs",
    "vlcs",
    "office_home",
    "digits_dg",
    "medmnist",
    "dofe",
    "cifar",
    "market1501",
)
COLUMN_ROLES = ("path", "site", "label", "patient", "split", "mask")
IMAGE_SIZES = (8, 2048)
MOST_SYNTHETIC_SITES = 100
MOST_MASK_CLASSES = 127  # higher values are grey levels


def _label_map_problems(key: str, entries: dict[Any, Any], *, per_site: bool) -> Iterator[str]:
    for label, to in entries.items():
        if isinstance(label, bool) or isinstance(to, bool):
            yield f"{key}.{label}: put yes, no, true and false in quotes, or they are read as switches."
        elif isinstance(to, dict) and per_site:
            yield from _label_map_problems(f"{key}.{label}", to, per_site=False)
        elif to is not None and not (isinstance(to, str | int | float) and str(to).strip()):
            yield f"{key}.{label}={to} must be a class's name, or null to drop the label."


def mask_value(text: str) -> tuple[int, ...] | None:
    """A key of `data.mask_values`: one number, or a colour as red/green/blue."""
    if not re.fullmatch(r"[0-9]{1,5}|[0-9]{1,3}/[0-9]{1,3}/[0-9]{1,3}", text):
        return None
    numbers = tuple(map(int, text.split("/")))
    return numbers if len(numbers) == 1 or max(numbers) < 256 else None


def _mask_values_problems(key: str, entries: dict[Any, Any], *, per_site: bool) -> Iterator[str]:
    for value, number in entries.items():
        if isinstance(number, dict) and per_site:
            yield from _mask_values_problems(f"{key}.{value}", number, per_site=False)
        elif mask_value(str(value)) is None:
            yield f"{key} names {value}, which is neither a whole number nor a colour such as 255/0/0."
        elif type(number) is not int or not 0 <= number < MOST_MASK_CLASSES:
            yield f"{key}.{value}={number} must be a class's number, from 0 to {MOST_MASK_CLASSES - 1}."


@dataclass
class AugmentConfig:
    """Random changes to training images, drawn for each image. 0 switches one off; for `crop`, 1 does."""

    crop: float = 0.7  # the smallest share of the area that is kept
    fixed_crop: bool = False  # always keep just that share, as a square
    flip: bool = True
    vertical_flip: bool = False
    rotation: float = 15.0  # degrees, either way
    brightness: float = 0.3
    contrast: float = 0.3
    saturation: float = 0.3
    hue: float = 0.05  # share of the colour circle, either way
    channel_gain: float = 0.1
    gamma: float = 0.0  # the largest logarithm of the exponent
    grey: float = 0.0  # probability
    blur: float = 0.0  # probability
    rand_augment: float = 0.0  # probability

    def problems(self) -> Iterator[str]:
        yield from within("data.augment.crop", self.crop, 0.01, 1)
        yield from within("data.augment.rotation", self.rotation, 0, 180)
        yield from within("data.augment.hue", self.hue, 0, 0.5)
        for name in (
            "brightness",
            "contrast",
            "saturation",
            "channel_gain",
            "gamma",
            "grey",
            "blur",
            "rand_augment",
        ):
            yield from within(f"data.augment.{name}", getattr(self, name), 0, 1)


@dataclass
class SyntheticConfig:
    """The generated hospitals that stand in when `data.path` is unset."""

    seed: int = 0
    unseen: int = 2
    min_images: int = 150
    max_images: int = 300

    def problems(self) -> Iterator[str]:
        yield from within("data.synthetic.unseen", self.unseen, 0, MOST_SYNTHETIC_SITES)
        yield from within("data.synthetic.min_images", self.min_images, 2, 100_000)
        yield from within("data.synthetic.max_images", self.max_images, 2, 100_000)
        if self.min_images > self.max_images:
            yield (
                f"data.synthetic.min_images={self.min_images} must not exceed "
                f"data.synthetic.max_images={self.max_images}."
            )


@dataclass
class DataConfig:
    """Where the images are, how they are read, and what the model sees of them."""

    path: str | None = None  # a folder or a manifest; unset, the synthetic hospitals
    sites: list[str] = field(default_factory=list)  # use only these; empty, all
    layout: str = "auto"
    reader: str | None = None  # an installed plug-in
    _target_: str | None = None  # your own reader's import path
    columns: dict[str, str] = field(default_factory=dict)  # role: the manifest's heading
    image_root: str | None = None  # where a manifest's paths start; unset, its own folder
    sheet: str | None = None  # of an xlsx manifest
    encoding: str | None = None  # of a text manifest; unset, detected
    label_map: dict[Any, Any] = field(default_factory=dict)  # {label: class} or {site: {label: class}}
    mask_values: dict[Any, Any] = field(default_factory=dict)  # {value: class} or {site: {value: class}}
    snap_masks: bool = False  # move a mask's values to the nearest known one, as is done for JPEG
    skip_bad: bool = False
    cache: str | None = None  # unset, $FEDWIN_CACHE or the user's cache folder
    decode_threads: int = 0  # 0: one a core, up to 8

    image_size: int = 48
    fit: str = "stretch"
    trim_border: bool = False
    greyscale: bool = False
    frame: str = "middle"

    val_fraction: float = 0.2
    positive_class: str | None = None
    findings: list[str] = field(default_factory=list)
    masks: bool = False  # each image has one; task=segmentation sets this
    structures: dict[str, list[int]] = field(default_factory=dict)  # {name: its classes}; unset, a class each
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    synthetic: SyntheticConfig = field(default_factory=SyntheticConfig)

    def problems(self) -> Iterator[str]:
        yield from within("data.image_size", self.image_size, *IMAGE_SIZES)
        yield from within("data.val_fraction", self.val_fraction, 0, 0.9)
        yield from within("data.decode_threads", self.decode_threads, 0, 256)
        yield from one_of("data.fit", self.fit, FITS)
        yield from one_of("data.frame", self.frame, FRAMES)
        yield from one_of("data.layout", self.layout, LAYOUTS)
        for role in self.columns:
            if role not in COLUMN_ROLES:
                yield f"data.columns.{role} is not a column's role. The roles are {', '.join(COLUMN_ROLES)}."
        if self.reader and self._target_:
            yield "data.reader and data._target_ both name a reader. Give one."
        if self.path is None and (self.layout != "auto" or self.reader or self._target_):
            yield "data.path is needed with data.layout, data.reader, data._target_ or a public data set."
        if len({finding.strip().casefold() for finding in self.findings}) < len(self.findings):
            yield "data.findings names a column twice."
        for finding in self.findings:
            if finding in COLUMN_ROLES or not finding.strip():
                yield f"data.findings cannot name a column {finding!r}. Rename it in the manifest."
        yield from _label_map_problems("data.label_map", self.label_map, per_site=True)
        yield from _mask_values_problems("data.mask_values", self.mask_values, per_site=True)
        for name, classes in self.structures.items():
            if not (isinstance(name, str) and name.strip()):
                yield f"data.structures needs a name as text, not {name!r}."
            if not classes or not all(0 < number < MOST_MASK_CLASSES for number in classes):
                yield f"data.structures.{name}={classes} must list classes from 1 to {MOST_MASK_CLASSES - 1}."
        if self.masks and self.augment.rand_augment:
            yield "data.augment.rand_augment would move an image and not its mask. Set it to 0."
        yield from self.augment.problems()
        yield from self.synthetic.problems()
