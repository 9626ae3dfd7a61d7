"""The typed schema of the `data.*` keys."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import AfterValidator, Field, TypeAdapter

from fedwin.configs.typed import Keys, Number, Positive, Share, Whole, must_be, unknown_key, validate
from fedwin.trees import flatten

MOST_CHANNELS = 16
MOST_VOXELS = 256**3  # in a patch

Spacing = Annotated[
    list[Annotated[Number, Field(ge=0.01, le=100)]],
    Field(min_length=3, max_length=3),
    must_be("[x,y,z], each from 0.01 to 100 mm"),
]
Patch = Annotated[
    list[Annotated[Whole, Field(ge=1, le=512)]],
    Field(min_length=3, max_length=3),
    must_be("[x,y,z], each from 1 to 512 voxels"),
]
Channels = Annotated[
    list[Literal["mr", "ct", "other"]],
    Field(min_length=1, max_length=MOST_CHANNELS),
    must_be(f"a [list] with mr, ct or other for each of 1 to {MOST_CHANNELS} channels"),
]

# What the federation fixes, and a server may send to its nodes. Every other key is a site's own.
SHARED_KEYS = (
    "image_size",
    "fit",
    "trim_border",
    "greyscale",
    "augment",
    "val_fraction",
    "classes",
    "positive_class",
    "label_kind",
    "label_range",
    "findings",
    "masks",
    "structures",
    "volumes",
    "bags",
)
# Preprocessing that the federation may set, and in which a site's own value wins.
OWN_STEPS = ("window", "bit_depth", "frame")
# What `data.sites.NAME` can set.
READING_KEYS = (
    *("path", "layout", "reader", "_target_", "columns", "image_root", "sheet", "encoding", "pattern"),
    *("exclude", "label_map", "mask_values", "snap_masks", "mask_folder", "mask_orientation", "skip_bad"),
    *OWN_STEPS,
)

Window = Annotated[
    list[Number],
    Field(min_length=2, max_length=2),
    AfterValidator(lambda pair: [pair[0], TypeAdapter(Positive).validate_python(pair[1])]),
    must_be("[centre,width], with a width above 0"),
]
LabelKind = Literal["classes", "grades", "numbers"]
LARGEST_LABEL = 1e12
LabelRange = Annotated[
    list[Annotated[Number, Field(ge=-LARGEST_LABEL, le=LARGEST_LABEL)]],
    Field(min_length=2, max_length=2),
    must_be("[lowest,highest]"),
]
_Side = Annotated[Whole, Field(ge=8, le=2048)]
ImageSize = Annotated[
    _Side | Annotated[list[_Side], Field(min_length=2, max_length=2)],
    must_be("a side or [height,width], from 8 to 2,048 pixels"),
]
BitDepth = Annotated[Whole, Field(ge=1, le=32)]
Frame = Literal["middle", "first", "refuse"]
Sites = Annotated[
    list[str] | dict[str, dict[str, Any]],
    must_be("a [list] of names, or keys under each site's name as text"),
]
Layout = Literal[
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
]
OWN_LAYOUTS = ("auto", "folders")  # the others are public sets'
BLENDS = ("mixup", "cutmix")  # the augmentations that mix the images of a batch
_MOVING = ("rand_augment", "auto_augment", "aug_mix", "cutmix")  # those that cannot move a mask
COLUMN_ROLES = ("path", "site", "label", "patient", "split", "mask")
TEST_SITE = "test"  # the one that `data.partition` holds out
MOST_SYNTHETIC_SITES = 100
MOST_MASK_CLASSES = 127  # higher values are grey levels


@dataclass
class VolumesConfig(Keys):
    """How CT and MRI volumes are read. x runs from left to right, y from back to front, and z upwards."""

    enabled: bool = False
    """Read 3D volumes. It is on unasked where `data.path` holds NIfTI, NRRD, MetaImage or MGH files."""
    channels: Channels = field(default_factory=lambda: ["mr"])
    """Each channel's kind: `mr` and `other` are scaled for each volume, and `ct` by `data.window`."""
    spacing: Spacing = field(default_factory=lambda: [1.0, 1.0, 3.0])
    """The voxel, in mm, to which volumes are resampled for segmentation."""
    patch: Patch = field(default_factory=lambda: [96, 96, 16])
    """The voxels that the network sees at once. For classification, the whole volume is resized to this."""
    shrink_patch: bool = True
    """Shrink the patch to a volume that is smaller. Off, as for a network of your own, it is padded."""
    foreground: Share = 0.5
    """The share of training patches that are centred on a structure."""

    def conflicts(self) -> Iterator[str]:
        if math.prod(self.patch) > MOST_VOXELS:
            yield f"data.volumes.patch={self.patch} must hold at most {MOST_VOXELS:,} voxels"


def _label_map_problems(key: str, entries: dict[Any, Any], *, per_site: bool) -> Iterator[str]:
    for label, to in entries.items():
        if isinstance(label, bool) or isinstance(to, bool):
            yield f"{key}.{label}: put yes, no, true and false in quotes, or they are read as switches."
        elif isinstance(to, dict) and per_site:
            yield from _label_map_problems(f"{key}.{label}", to, per_site=False)
        elif to is not None and not (isinstance(to, str | int | float) and str(to).strip()):
            yield f"{key}.{label}={to} must be a class's name, or null to drop the label."


def height_and_width(size: int | Sequence[int]) -> tuple[int, int]:
    return (size, size) if isinstance(size, int) else (size[0], size[1])


def mask_value(text: str) -> tuple[int, ...] | None:
    """A key of `data.mask_values`: one number, or a colour as red/green/blue."""
    if not re.fullmatch(r"[0-9]{1,5}|[0-9]{1,3}/[0-9]{1,3}/[0-9]{1,3}", text):
        return None
    numbers = tuple(map(int, text.split("/")))
    return numbers if len(numbers) == 1 or max(numbers) < 256 else None


def name_pattern(text: str) -> re.Pattern[str]:
    """`data.pattern`: a regular expression with named groups, or a name with `{field}` and `*` in it."""
    if "(?P<" in text:
        return re.compile(text)
    parts = re.split(r"(\{\w*\}|\*)", text)
    wild = {"*": "[^/]*?", "{patient}": "(?P<patient>[^/]+?)", "{label}": "(?P<label>[^/]+?)"}
    body = "".join(wild.get(p, "[^/]+?") if place % 2 else re.escape(p) for place, p in enumerate(parts))
    return re.compile(f"^{body}$", re.IGNORECASE)


def _pattern_problems(key: str, text: str) -> Iterator[str]:
    try:
        if not {"patient", "label"} & {*name_pattern(text).groupindex}:
            yield f"{key}={text} must hold {{patient}} or {{label}}, as in {{patient}}_{{label}}_*."
    except re.error as error:
        yield f"{key}={text} is not a pattern: {error.msg}."


def place_of(key: str) -> str | None:
    """Return the last part of a dotted key that names a file or folder, and None for any other."""
    found = re.fullmatch(r"data\.(?:sites\..+(?<!\.columns)\.)?(path|image_root|cache)", key)
    return found[1] if found else None


def _mask_values_problems(key: str, entries: dict[Any, Any], *, per_site: bool) -> Iterator[str]:
    for value, number in entries.items():
        if isinstance(number, dict) and per_site:
            yield from _mask_values_problems(f"{key}.{value}", number, per_site=False)
        elif mask_value(str(value)) is None:
            yield f"{key} names {value}, which is neither a whole number nor a colour such as 255/0/0."
        elif number is not None and (type(number) is not int or not 0 <= number < MOST_MASK_CLASSES):
            yield f"{key}.{value}={number} must be null, or a class from 0 to {MOST_MASK_CLASSES - 1}."


@dataclass
class TransformConfig:
    """Your own augmentation: a torchvision v2 transform, which gets each 8-bit image, and any mask."""

    name: str | None = None
    """An installed plug-in."""
    _target_: str | None = None
    """The import path of its class, or of a function that returns it."""
    args: dict[str, Any] = field(default_factory=dict)
    """Its keywords."""

    @property
    def label(self) -> str | None:
        return self._target_ or self.name


@dataclass
class AugmentConfig:
    """Random changes to training images, drawn for each image. 0 switches one off; for `crop`, 1 does."""

    crop: Annotated[Number, Field(ge=0.01, le=1)] = 0.7
    """The least share of the area that is kept; 1 is off."""
    fixed_crop: bool = False
    """Always keep just that share, as a square."""
    flip: Annotated[bool | Literal["auto"], must_be("auto, true or false")] = "auto"
    """Mirror left to right. `auto` leaves out masks, volumes, private runs and classes that have a side."""
    vertical_flip: bool = False
    """Mirror top to bottom."""
    rotation: Annotated[Number, Field(ge=0, le=180)] = 15.0
    """Degrees either way; corners are reflected."""
    brightness: Share = 0.3
    """A factor within this of 1."""
    contrast: Share = 0.3
    """A factor within this of 1."""
    saturation: Share = 0.3
    """A factor within this of 1."""
    hue: Annotated[Number, Field(ge=0, le=0.5)] = 0.05
    """The share of the colour circle, either way."""
    channel_gain: Share = 0.1
    """A factor within this of 1, for each channel."""
    gamma: Share = 0.0
    """The largest logarithm of the exponent."""
    grey: Share = 0.0
    """The probability of dropping colour."""
    blur: Share = 0.0
    """The probability of a 3 x 3 blur."""
    rand_augment: Share = 0.0
    """The probability of RandAugment, on the CPU. Not with masks."""
    twice: bool = True
    """Train on two draws of each image, which must agree. They share a mask's geometry."""
    second_gamma: Share = 0.3
    """As `gamma`, for each channel of the second draw."""
    auto_augment: Share = 0.0
    """The probability of AutoAugment's ImageNet policy, on the CPU. Not with masks."""
    aug_mix: Share = 0.0
    """The probability of AugMix, on the CPU. Not with masks."""
    random_erasing: Share = 0.0
    """The probability that a rectangle turns grey, on the CPU."""
    mixup: Annotated[Number, Field(ge=0, le=100)] = 0.0
    """The alpha of mixup's Beta distribution, drawn for each batch."""
    cutmix: Annotated[Number, Field(ge=0, le=100)] = 0.0
    """The same for CutMix. With both, a batch gets either. Not with masks."""
    transform: TransformConfig = field(default_factory=TransformConfig)

    def used(self, *keys: str) -> list[str]:
        """The full names of those of `keys` that are on."""
        values = vars(self) | {"transform": self.transform.label}
        return [f"data.augment.{key}" for key in keys if values[key]]


@dataclass
class SyntheticConfig(Keys):
    """The generated hospitals that stand in when `data.path` is unset."""

    seed: Whole = 0
    """Gives other hospitals."""
    unseen: Annotated[Whole, Field(ge=0, le=MOST_SYNTHETIC_SITES)] = 2
    """Hospitals that take no part, unless `held_out` names them."""
    min_images: Annotated[Whole, Field(ge=2, le=100_000)] = 150
    """The smallest hospital's size."""
    max_images: Annotated[Whole, Field(ge=2, le=100_000)] = 300
    """The largest hospital's size."""

    def conflicts(self) -> Iterator[str]:
        if self.min_images > self.max_images:
            yield (
                f"data.synthetic.min_images={self.min_images} must not exceed "
                f"data.synthetic.max_images={self.max_images}."
            )


@dataclass
class DataConfig(Keys):
    """Where the images are, how they are read, and what the model sees of them."""

    path: str | None = None
    """A folder or a manifest. Unset, the synthetic hospitals."""
    sites: Sites = field(default_factory=list)
    """Use only these sites; or, under a site's name, its own reading keys."""
    layout: Layout = "auto"
    """`folders` ignores a manifest; or a public set's name."""
    reader: str | None = None
    """An installed reader's name."""
    _target_: str | None = None
    """The import path of your own reader."""
    columns: dict[str, str] = field(default_factory=dict)
    """The manifest's heading for each role. Unset, detected."""
    image_root: str | None = None
    """Where a manifest's paths start. Unset, its own folder."""
    sheet: str | None = None
    """Of an xlsx manifest."""
    encoding: str | None = None
    """Of a text manifest, such as `shift_jis`. Unset, detected."""
    label_map: dict[Any, Any] = field(default_factory=dict)
    """The class of each label, or `null` to drop it; for all sites, or under a site's name."""
    mask_values: dict[Any, Any] = field(default_factory=dict)
    """The class of each mask value, or `null` for void; for all sites, or under a site's name."""
    snap_masks: bool = False
    """Move a mask's values to the nearest known one, as is done for JPEG."""
    skip_bad: bool = False
    """Leave out bad rows and files, and count them."""
    guess_columns: bool = True  # stored only: cells settle the roles that headings leave open
    join_copies: bool = True  # stored only: the copies of a picture stay on one side of a split
    strict: bool = True
    """Stop at doubts, ignore void, and keep a patient in one split. Runs of 0.1.0 resume without."""
    cache: str | None = None
    """The folder of decoded images. Unset, `$FEDWIN_CACHE` or the user's cache folder."""
    decode_threads: Annotated[Whole, Field(ge=0, le=256)] = 0
    """0 is one a core, up to 8."""

    image_size: ImageSize = 48
    """The side of the square that the model sees, or `[height,width]`."""
    fit: Literal["stretch", "pad", "crop"] = "stretch"
    """Stretch the image to that shape, pad it with black, or crop its centre."""
    trim_border: bool = False
    """Cut off a dark margin."""
    greyscale: bool = False
    """Drop colour."""
    frame: Frame | None = None
    """Of multi-frame DICOM, or `first` of a picture's pages. Unset, such a file stops the command."""

    val_fraction: Annotated[Number, Field(ge=0, le=0.9)] = 0.2
    """The share of each class that a training site sets aside for validation."""
    classes: list[str] = field(default_factory=list)
    """In the outputs' order, or grades from the lowest. Unset, the labels that two training sites have."""
    positive_class: str | None = None
    """Of two classes, the one that sensitivity is of. Unset, only where the names leave no doubt."""
    label_kind: LabelKind = "classes"
    """What a label is. `task` sets this."""
    label_range: LabelRange | None = None
    """With `task=regression`, the labels' usual `[lowest,highest]`. Unset, the sites' labels give a scale."""
    findings: list[str] = field(default_factory=list)
    """With `task=multilabel`, the manifest's column for each finding."""
    masks: bool = False
    """Each image has one. `task=segmentation` sets this."""
    structures: dict[str, list[Whole]] = field(default_factory=dict)
    """The mask classes that make up each scored structure. Unset, one a class."""
    augment: AugmentConfig = field(default_factory=AugmentConfig)
    synthetic: SyntheticConfig = field(default_factory=SyntheticConfig)

    only: list[str] = field(default_factory=list)
    """The list form of `data.sites`, for use beside its mapping."""
    pattern: str | None = None
    """Takes the patient or the label from a file's name: `{patient}_{label}_*`."""
    exclude: list[str] = field(default_factory=list)
    """Files and folders to leave out, below the data's own folder, with `*` and `?`."""
    mask_folder: str | None = None
    """Which of several folders holds the masks."""
    mask_orientation: Literal["shown", "stored"] | None = None
    """How masks fit images that have an EXIF orientation."""
    window: Window | None = None
    """`[centre,width]` for DICOM, CT and signed values. Unset, a file's own; `[0,2000]` for volumes."""
    bit_depth: BitDepth | None = None
    """The bits that deep images use. Unset, they stop the command, unless they fill 16 bits."""
    partition: Literal["iid", "dirichlet"] | None = None
    """Deal one site's data out to `num_clients` sites, alike or with skewed classes, and hold out `test`."""
    alpha: Annotated[Number, Field(ge=0.001, le=1_000_000)] = 0.5
    """Of `partition=dirichlet`. The lower it is, the fewer classes a site has."""
    test_fraction: Annotated[Number, Field(ge=0.01, le=0.9)] = 0.2
    """The share of each class that `partition` holds out, unless the data have a split of their own."""
    partition_seed: Whole = 0
    """Gives another deal, and another test site."""
    bags: bool = False
    """A label belongs to a bag of pictures, such as a slide. `data.columns.bag` switches it on."""
    volumes: VolumesConfig = field(default_factory=VolumesConfig)

    REPEATED_IN: ClassVar[str] = "sites"  # whose entries take this class's own keys

    @property
    def site_keys(self) -> dict[str, dict[str, Any]]:
        """Each site's own keys, where `sites` is a mapping."""
        return self.sites if isinstance(self.sites, dict) else {}

    @property
    def chosen_sites(self) -> list[str]:
        """The only sites to use; empty for all."""
        return self.only or (self.sites if isinstance(self.sites, list) else [])

    @property
    def volume_channels(self) -> int:
        """The number of a volume's channels, or 0 for images."""
        return len(self.volumes.channels) if self.volumes.enabled else 0

    @property
    def suits_probes(self) -> bool:
        """Whether these are 2D images to classify, which is all that probes do."""
        return not (self.masks or self.volumes.enabled)

    @property
    def noun(self) -> str:
        """What a message calls one input."""
        return "volume" if self.volumes.enabled else "bag" if self.bags else "image"

    @property
    def input_size(self) -> Any:
        """What the network sees: a square's side, (height, width), or a patch as (z, y, x)."""
        if self.volumes.enabled:
            return tuple(self.volumes.patch[::-1])
        return self.image_size if isinstance(self.image_size, int) else self.image_shape

    @property
    def input_shape(self) -> tuple[int, ...]:
        """The shape of the network's input for one image: the channels, then `input_size`."""
        return (self.volume_channels, *self.input_size) if self.volumes.enabled else (3, *self.image_shape)

    @property
    def image_shape(self) -> tuple[int, int]:
        return height_and_width(self.image_size)

    @property
    def is_synthetic(self) -> bool:
        return self.path is None and not self.site_keys

    def _site_conflicts(self, name: str, keys: dict[str, Any]) -> Iterator[str]:
        prefix = f"data.sites.{name}"
        for key in keys.keys() - READING_KEYS:
            if key in self.__dataclass_fields__:
                yield f"{prefix}.{key} cannot differ between sites. Set data.{key}."
            else:
                yield unknown_key(f"{prefix}.{key}", (f"{prefix}.{known}" for known in READING_KEYS))
        if not keys.get("path", self.path):
            yield f"{prefix}.path is needed, or data.path."
        for key in (key for key in OWN_STEPS if keys.get(key, "") is None and getattr(self, key)):
            yield f"{prefix}.{key} cannot undo data.{key}. Set it at each of the other sites instead."
        own = {"path": "."} | {key: keys[key] for key in READING_KEYS if key in keys}
        for problem in validate(DataConfig, own, "data")[1]:
            yield problem.replace("data", prefix, 1)

    def conflicts(self) -> Iterator[str]:
        for role in self.columns:
            if role not in (roles := (*COLUMN_ROLES, "bag")):
                yield f"data.columns.{role} is not a column's role. The roles are {', '.join(roles)}."
        if self.bags and (self.masks or self.volumes.enabled):
            yield "data.bags gives one label to many 2D pictures, so it serves neither masks nor volumes."
        if self.reader and self._target_:
            yield "data.reader and data._target_ both name a reader. Give one."
        for name, keys in self.site_keys.items():
            yield from self._site_conflicts(name, keys)
        if self.partition and (self.path is None or self.site_keys):
            yield "data.partition deals out the data at data.path. Give that, and no data.sites.NAME keys."
        if self.alpha != DataConfig.alpha and not self.partition:
            yield "data.alpha needs data.partition=dirichlet."
        if self.label_range and not self.label_range[1] - self.label_range[0] >= 1 / LARGEST_LABEL:
            yield f"data.label_range={self.label_range} must have the lower number first."
        if self.pattern:
            yield from _pattern_problems("data.pattern", self.pattern)
        if self.is_synthetic and (self.layout != "auto" or self.reader or self._target_):
            yield "data.path is needed with data.layout, data.reader, data._target_ or a public data set."
        if len({finding.strip().casefold() for finding in self.findings}) < len(self.findings):
            yield "data.findings names a column twice."
        for finding in self.findings:
            if finding in COLUMN_ROLES or not finding.strip():
                yield f"data.findings cannot name a column {finding!r}. Rename it in the manifest."
        yield from _label_map_problems("data.label_map", self.label_map, per_site=True)
        yield from _mask_values_problems("data.mask_values", self.mask_values, per_site=True)
        for name, classes in self.structures.items():
            if not name.strip():
                yield f"data.structures needs a name as text, not {name!r}."
            if not classes or not all(0 < number < MOST_MASK_CLASSES for number in classes):
                yield f"data.structures.{name}={classes} must list classes from 1 to {MOST_MASK_CLASSES - 1}."
        if self.volumes.enabled:
            for key in self.augment.used(*_MOVING, "random_erasing", "mixup", "transform"):
                yield f"{key} is for images, not volumes. Switch it off."
        elif self.masks:
            for key in self.augment.used(*_MOVING):
                yield f"{key} would move an image and not its mask. Set it to 0."
        if self.augment.transform.args and not self.augment.transform.label:
            yield "data.augment.transform.args needs data.augment.transform._target_."
        if any("_target_" in key for key in flatten(self.augment.transform.args)):
            yield "data.augment.transform.args cannot hold a _target_. Name a function that builds the whole."
