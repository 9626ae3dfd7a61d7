"""Knowing data by their content: images, masks and volumes alike."""

import hashlib
import os
import stat
import time
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from fedwin.data.cache import digest, locked, progress, read_index, write_index

_OUTLINE, _MARK = 31, "-"
_FINE_TICK, _COARSE_TICK = 0.02, 2.0  # seconds, within which a file system may stamp two writes alike


class Stamp(NamedTuple):
    """What changes when a file does, and is known without reading it."""

    size: int = -1  # -1 for what is missing, or is no regular file
    modified: int = 0
    changed: int = 0
    inode: int = 0

    @classmethod
    def of(cls, file: str) -> "Stamp":
        try:
            status = os.stat(file)  # noqa: PTH116  (a Path for every image is measurably slow)
        except OSError:
            return cls()
        if not stat.S_ISREG(status.st_mode):
            return cls()
        return cls(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)


def file_hashes(files: Iterable[str], index: Path) -> dict[str, str]:
    """The SHA-256 of each file, or "" if it cannot be read. `index` spares reading an unchanged one again."""
    with locked(index):
        known, hashes, kept = read_index(index), {}, {}
        report = progress("Reading files", len(distinct := dict.fromkeys(files)))
        for done, file in enumerate(distinct, 1):
            stamp = Stamp.of(file)
            key = f"{file} {tuple(stamp)}"
            hashes[file] = known.get(key) or _hash(file, stamp)
            if hashes[file]:
                kept[key] = hashes[file]
            report(done)
        if kept.keys() - known.keys():
            write_index(index, kept)
    return hashes


def _hash(file: str, stamp: Stamp) -> str:
    """A file that has just been written is read once a further write would change its stamp."""
    if stamp.size < 0:
        return ""
    latest = max(stamp.modified, stamp.changed)
    tick = _FINE_TICK if stamp.modified % 10**9 or stamp.changed % 10**9 else _COARSE_TICK
    if 0 <= (age := time.time() - latest / 1e9) < tick:
        time.sleep(tick - age)
    try:
        with open(file, "rb", buffering=0) as opened:  # noqa: PTH123
            return hashlib.file_digest(opened, "sha256").hexdigest()
    except OSError:
        return ""


def fingerprint_of(outline: Iterable[object], contents: Iterable[object]) -> str:
    """A digest of the rows' names, sizes and labels, then one of their files' bytes."""
    return f"{digest(outline)[:_OUTLINE]}{_MARK}{digest(contents)[:32]}"


def same_data(one: str, other: str) -> bool:
    """Whether two fingerprints agree. One that release 0.1.0 stored is of the outline alone."""
    return one == other if _MARK in one and _MARK in other else one[:_OUTLINE] == other[:_OUTLINE]
