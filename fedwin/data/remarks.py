"""What decoding notices about an image or a volume, and what a user is told of it."""

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass
from enum import StrEnum, auto
from typing import Any, TypeVar


class Flag(StrEnum):
    """A remark that carries no value."""

    LIKE_A_MASK = auto()
    # Of a volume
    UNPLACED = auto()
    NOT_FINITE = auto()
    UNLIKE_CT = auto()
    TWO_AFFINES = auto()
    LOCALISER = auto()
    UNEVEN = auto()
    SHOWN_NEGATIVE = auto()
    # Of a mask
    INVERTED = auto()
    SOFT_EDGE = auto()
    TURNED = auto()
    VOID = auto()
    RESAMPLED = auto()
    # Readings that would be a guess, as `GUESSES` explains them
    NO_DEPTH = auto()
    TOO_DEEP = auto()
    NO_RANGE = auto()
    PAGES = auto()
    FRAMES = auto()
    LIKE_CT = auto()
    NOT_CT = auto()


@dataclass(frozen=True)
class Spacing:
    """The size, in mm, of a pixel that the model sees."""

    height: float
    width: float


@dataclass(frozen=True)
class Meaning:
    """A mask's value or colour, and the class that it was read as."""

    look: str
    number: int


@dataclass(frozen=True)
class Marked:
    """A class in the mask against which predictions are scored."""

    number: int


@dataclass(frozen=True)
class Lost:
    """A class that the mask has, and no longer has once it is resized."""

    number: int


@dataclass(frozen=True)
class Segment:
    """What a mask's own file calls one of its values."""

    name: str
    value: int


Remark = Flag | Spacing | Meaning | Marked | Lost | Segment
Kind = TypeVar("Kind")

_KINDS = {kind.__name__: kind for kind in (Flag, Spacing, Meaning, Marked, Lost, Segment)}

# Each guess stops a command, with the key that settles it.
GUESSES: dict[Remark, str] = {
    Flag.NO_DEPTH: "it has more than 8 bits, and its brightness depends on how many it uses; give them, "
    "such as 12 or 16, in data.bit_depth (bit_depth= for predict)",
    Flag.TOO_DEEP: "its values lie far above the given depth; correct data.bit_depth "
    "(bit_depth= for predict)",
    Flag.NO_RANGE: "its values have no usual range; give that as data.window=[centre,width] "
    "(window= for predict)",
    Flag.PAGES: "it has several pages; save each as a file, or set data.frame=first (frame= for predict)",
    Flag.FRAMES: "it has several frames; choose one with data.frame=middle or first (frame= for predict)",
    Flag.LIKE_CT: "it looks like CT, and would be scaled as MRI; CT needs a run with "
    "data.volumes.channels=[ct], and other data with negative values [other]",
    Flag.NOT_CT: "it has no negative Hounsfield unit, so it does not look like CT; correct "
    "data.volumes.channels, or give the range of its values as data.window=[centre,width] "
    "(window= for predict)",
}
# Files that are read, with a warning that names them.
ODD_FILES: dict[Remark, str] = {
    Flag.UNPLACED: "volumes whose header gives no orientation, so that their sides are a guess",
    Flag.NOT_FINITE: "volumes with NaN or infinite voxels, which get the lowest value",
    Flag.UNLIKE_CT: "volumes with a channel that is taken for CT and has no negative Hounsfield unit of air "
    "or fat. If it is PET or MRI, call it other in data.volumes.channels",
    Flag.TWO_AFFINES: "volumes whose two affines, the qform and the sform, differ in the image or in its "
    "mask. The sform is used, unless only a qform puts the mask on its image's voxels. Check their sides, "
    "and save them with one affine",
    Flag.LOCALISER: "series with a localiser, which is left out",
    Flag.UNEVEN: "series whose slices change their spacing, and which are resampled to the finer one",
    Flag.SHOWN_NEGATIVE: "CT or PET series that are MONOCHROME1, and which keep their units and are not "
    "inverted",
}
MASK_LIKE = "files that look like masks, and are read as images"
MOST_LIKE_MASKS = 0.95  # where more of a site's images have few values, that is what its images are like


def of_kind(kind: type[Kind], rows: Mapping[Remark, list[int]]) -> dict[Kind, list[int]]:
    """Select the remarks of one kind, with their rows."""
    return {remark: found for remark, found in rows.items() if isinstance(remark, kind)}


def to_json(remark: Remark) -> list[Any]:
    """Return the remark's kind, then its values."""
    values: Iterable[Any] = [remark.value] if isinstance(remark, Flag) else astuple(remark)
    return [type(remark).__name__, *values]


def from_json(stored: list[Any]) -> Remark:
    """Undo `to_json`."""
    kind, *values = stored
    return _KINDS[kind](*values)
