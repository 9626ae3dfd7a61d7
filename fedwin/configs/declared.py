"""What a data set says of itself: in its `dataset.json`, and in the names of its files."""

import json
import os
import re
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from fedwin.configs.data_schema import MOST_MASK_CLASSES
from fedwin.errors import UserError, os_errors
from fedwin.files import read_small

DATASET_FILE = "dataset.json"  # of the Medical Segmentation Decathlon and nnU-Net

VOLUME_SUFFIX = r"\.(?:(?:nii|hdr|mgh)(?:\.gz)?|mgz|nrrd|nhdr|mha|mhd)"
MASK_WORD = r"(?:seg|segmentations?|masks?|labels?|gt|truth)"

# What ends the name of a sequence's file, as in BraTS, and which sequence that is. Channels take this order.
SEQUENCES = {
    **dict.fromkeys(("flair", "t2f"), "flair"),
    **dict.fromkeys(("t1", "t1n", "t1w"), "t1"),
    **dict.fromkeys(("t1ce", "t1c", "t1gd"), "t1ce"),
    **dict.fromkeys(("t2", "t2w"), "t2"),
    **{name: name for name in ("pd", "dwi", "adc", "ct")},
    **dict.fromkeys(("pet", "pt", "suv"), "pet"),
}
SEQUENCE_FILE = re.compile(
    rf"(?P<case>(?:.*[_ ./\\-])?)(?P<sequence>{'|'.join(SEQUENCES)})(?P<suffix>{VOLUME_SUFFIX})",
    re.IGNORECASE | re.DOTALL,
)
_CASE_FILE = re.compile(rf"(.*?)(?:[_ .-]?{MASK_WORD})*{VOLUME_SUFFIX}", re.IGNORECASE | re.DOTALL)


@dataclass(frozen=True)
class Declared:
    """A folder's `dataset.json`. Whatever it lacks, or holds in an unknown form, is empty."""

    channels: list[str]  # their names, in order
    labels: dict[str, list[int]]  # the mask values of each name but the background
    void: int | None  # the mask value to ignore

    @classmethod
    def of(cls, folder: Path) -> Self:
        stored = _stored(folder / DATASET_FILE)
        labels = _labels(stored.get("labels"))
        void = labels.pop("ignore", [None])[0]
        return cls(_channels(stored.get("channel_names") or stored.get("modality")), labels, void)

    @classmethod
    def above(cls, file: str) -> Self:
        """Read the one that lies beside the file's folder, such as `imagesTr` or `labelsTr`."""
        return cls.of(Path(file).parent.parent)

    @property
    def regions(self) -> dict[str, list[int]]:
        """Every label, as `data.structures` can name it, if any of them joins several classes."""
        classes = [number for numbers in self.labels.values() for number in numbers]
        are_regions = len(classes) > len(self.labels) and max(classes) < MOST_MASK_CLASSES
        named = {re.sub(r"[^\w-]+", "_", name): numbers for name, numbers in self.labels.items()}
        return named if are_regions else {}


def kinds_of(names: Iterable[str]) -> list[str]:
    """Return `data.volumes.channels` for channels of these names."""
    return ["ct" if name.lower() == "ct" else "mr" for name in names]


def usual_sequences(files: list[Path]) -> list[str]:
    """Return the sequences that most cases have, among those whose sequences share one mask."""
    cases: dict[tuple[Path, str], set[str]] = {}
    masked = set()
    for file in files:
        if found := SEQUENCE_FILE.fullmatch(file.name):
            case = found["case"].rstrip("_ .-")
            cases.setdefault((file.parent, case), set()).add(SEQUENCES[found["sequence"].lower()])
        elif found := _CASE_FILE.fullmatch(file.name):
            masked.add(found[1])
    counts = Counter(frozenset(found) for (_, case), found in cases.items() if case in masked)
    usual = max(counts, key=lambda found: (counts[found], len(found)), default=frozenset())
    return [name for name in dict.fromkeys(SEQUENCES.values()) if name in usual]


def _stored(path: Path) -> dict[str, Any]:
    remedy = "Copy it again, or remove it."
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises where it may not look)
        return {}
    with os_errors(f"Cannot read {path}", remedy):
        content = read_small(path)
    try:
        stored = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: it is not JSON. {remedy}") from error
    return stored if isinstance(stored, dict) else {}


def _channels(names: Any) -> list[str]:
    """Numbers as keys give the order. With words as keys, it is the order in the file."""
    if isinstance(names, dict):
        with suppress(ValueError):
            names = {key: names[key] for key in sorted(names, key=int)}
        names = [*names.values()]
    is_known = isinstance(names, list) and all(isinstance(name, str) for name in names)
    return [name.strip() for name in names] if is_known else []


def _labels(entries: Any) -> dict[str, list[int]]:
    """nnU-Net gives each name its values, and the Decathlon each value its name."""
    labels: dict[str, list[int]] = {}
    for name, values in entries.items() if isinstance(entries, dict) else ():
        if name.isdecimal() and isinstance(values, str):
            name, values = values, name
        with suppress(ValueError, TypeError, OverflowError):
            numbers = [*map(int, values if isinstance(values, list) else [values])]
            if (numbers := [number for number in numbers if number > 0]) and name.strip():
                name = "ignore" if name.strip().lower() == "ignore" else name.strip()
                labels[name] = sorted({*labels.get(name, []), *numbers})
    return labels
