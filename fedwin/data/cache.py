"""Knowing files by their content, and keeping what is decoded from them outside the data folder."""

import hashlib
import json
import logging
import math
import os
import stat
import sys
import time
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
from filelock import FileLock

from fedwin.data.remarks import Remark, from_json, to_json
from fedwin.data.walk import absolute
from fedwin.errors import UserError, os_errors
from fedwin.files import replacing

_CHUNK_BYTES = 1 << 20
_DECODERS = ("pillow", "pydicom", "imagecodecs", "nibabel", "monai", "SimpleITK", "highdicom")

log = logging.getLogger(__name__)

Item = TypeVar("Item")
Made = TypeVar("Made")
Index = dict[str, Any]
Result = np.ndarray | tuple[np.ndarray, list[Remark]]  # a row's pixels, perhaps with remarks on them
Decode = Callable[[int], Result]  # or it raises a UserError

_OUTLINE, _MARK = 31, "-"
_FINE_TICK, _COARSE_TICK = 0.02, 2.0  # seconds, within which a file system may stamp two writes alike


def cache_folder(chosen: str | None) -> Path:
    if chosen := chosen or os.environ.get("FEDWIN_CACHE"):
        return absolute(chosen)
    base = os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA")
    return absolute(base or ("~/Library/Caches" if sys.platform == "darwin" else "~/.cache")) / "fedwin"


def digest(parts: Iterable[object]) -> str:
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(ascii(part).encode() + b"\n")
    return hashed.hexdigest()


@cache
def decoding_code() -> str:
    """Return a digest of this package and its decoders, so that no pixels outlive the code that made them."""
    files = sorted(Path(__file__).parent.rglob("*.py"))
    libraries = [found.version for name in _DECODERS for found in metadata.distributions(name=name)]
    return digest([*(hashlib.sha256(file.read_bytes()).digest() for file in files), *libraries])


@dataclass(frozen=True)
class Entry:
    """Files that were made from one state of their sources, and an index that vouches for them."""

    base: Path
    suffixes: tuple[str, ...] = ()

    def file(self, suffix: str) -> Path:
        return self.base.with_name(f"{self.base.name}.{suffix}")

    @contextmanager
    def current(
        self,
        state: str,
        make: Callable[[], Index],
        stale: Callable[[Index], bool] | None = None,
        needs: str = "",
    ) -> Iterator[Index]:
        """Lock the entry and give its index, after `make` has written the files unless they are of `state`.

        The index is renamed into place last, so an entry that has one is whole whatever killed its writer.
        """
        with locked(self.base, needs):
            index = read_index(self.file("json"))
            is_whole = index.get("state") == state and index["crc32"] == self._checksums()
            if not is_whole or (stale and stale(index)):
                self.file("json").unlink(missing_ok=True)
                index = make() | {"state": state, "crc32": self._checksums()}
                write_index(self.file("json"), index)
            yield index

    def _checksums(self) -> list[int] | None:
        checksums = [0] * len(self.suffixes)
        with suppress(OSError):
            for place, suffix in enumerate(self.suffixes):
                with self.file(suffix).open("rb") as file:
                    while piece := file.read(_CHUNK_BYTES):
                        checksums[place] = zlib.crc32(piece, checksums[place])
            return checksums
        return None


@dataclass
class Decoded:
    """The rows of a listing, decoded."""

    pixels: np.ndarray  # of the rows that could be decoded, read-only
    failures: dict[int, str]  # the other rows, with the cause
    remarks: dict[Remark, list[int]] = field(default_factory=dict)  # and the rows that each applies to
    slot: str = ""
    state: str = ""  # it changes whenever the pixels do
    volumes: Any = None  # the `Volumes` of which the pixels show a slice each

    @property
    def rows(self) -> np.ndarray:
        """The listing's row for each of `pixels`."""
        return np.delete(np.arange(len(self.pixels) + len(self.failures)), list(self.failures))


@dataclass(frozen=True)
class Cache:
    """Entries that hold one array each, whose rows are decoded in threads."""

    folder: str | None = None
    threads: int = 0

    def get(
        self, slot: str, state: str, rows: int, shape: tuple[int, ...], decode: Decode, title: str
    ) -> Decoded:
        """Return the pixels in `slot`, decoded now unless they are stored for this `state` of their files."""
        entry = Entry(cache_folder(self.folder) / slot[:32], ("u8",))

        def make() -> Index:
            results = self._in_parallel(decode, rows, math.prod(shape))
            return _write_rows(entry.file("u8"), results, progress(title, rows))

        def reads_now(index: Index) -> bool:
            """Whether a file that failed can be read now, for instance since its decoder was installed."""
            return any(not isinstance(_attempt(decode, row), str) for row, _ in index["failures"])

        needs = f"It needs {rows * math.prod(shape) / 1e6:,.0f} MB. "
        with warnings.catch_warnings(action="ignore"), entry.current(state, make, reads_now, needs) as index:
            failures = dict(index["failures"])
            whole = (rows - len(failures), *shape)
            pixels = (
                np.memmap(entry.file("u8"), "u1", "r", shape=whole) if whole[0] else np.empty(whole, "u1")
            )
        remarks = {from_json(remark): found for remark, found in index["remarks"]}
        return Decoded(pixels, failures, remarks, entry.base.name, digest([state, index["crc32"], failures]))

    def _in_parallel(self, decode: Decode, rows: int, row_bytes: int) -> Iterator[Result | str]:
        """Yield each row or why it failed, with a few chunks in memory. Decoders release the global lock."""
        threads = self.threads or usual_threads()
        step = max(1, min(64, _CHUNK_BYTES // row_bytes, rows // threads))

        def chunk(start: int) -> list[Result | str]:
            return [_attempt(decode, row) for row in range(start, min(start + step, rows))]

        return chain.from_iterable(read_ahead(chunk, range(0, rows, step), threads, threads))


def _attempt(decode: Decode, row: int) -> Result | str:
    try:
        return decode(row)
    except UserError as error:
        return str(error)


def _write_rows(path: Path, results: Iterable[Result | str], report: Callable[[int], None]) -> Index:
    failures: list[tuple[int, str]] = []
    remarks: dict[Remark, list[int]] = {}
    with replacing(path) as file:
        for row, result in enumerate(results):
            if isinstance(result, str):
                failures.append((row, result))
            else:
                pixels, found = result if isinstance(result, tuple) else (result, [])
                file.write(pixels.tobytes())
                for remark in dict.fromkeys(found):
                    remarks.setdefault(remark, []).append(row)
            report(row + 1)
    return {"failures": failures, "remarks": [(to_json(remark), rows) for remark, rows in remarks.items()]}


def usual_threads() -> int:
    return min(8, os.cpu_count() or 1)


def read_ahead(
    read: Callable[[Item], Made], items: Iterable[Item], threads: int, ahead: int
) -> Iterator[Made]:
    """Yield `read(item)` for each item in order, while threads work on the next `ahead` of them."""
    with ThreadPoolExecutor(threads) as pool:
        pending: deque[Future[Made]] = deque()
        for item in items:
            pending.append(pool.submit(read, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def locked(entry: Path, needs: str = "") -> Iterator[None]:
    """Keep other processes from an entry of the cache, and say what to do if it cannot be written."""
    remedy = f"{needs}Choose another folder with data.cache."
    with os_errors(f"Cannot write the cache in {entry.parent}", remedy):
        entry.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with FileLock(entry.with_suffix(".lock"), mode=0o600):
            yield


def write_index(path: Path, index: dict[str, Any]) -> None:
    """Write it as JSON, with a checksum."""
    text = json.dumps(index)
    with replacing(path) as file:
        file.write(f"[{zlib.crc32(text.encode())},{text}]".encode())


def read_index(path: Path) -> dict[str, Any]:
    """Return what `write_index` wrote, or nothing if it is absent or damaged."""
    try:
        checksum, _, text = path.read_bytes()[1:-1].partition(b",")
        return json.loads(text) if int(checksum) == zlib.crc32(text) else {}
    except (OSError, ValueError):
        return {}


def progress(title: str, total: int) -> Callable[[int], None]:
    """Return a logger of the count done: often for a terminal, seldom for a file, never for a short job."""
    interval = 0.5 if sys.stderr and sys.stderr.isatty() else 30.0
    start = last = time.monotonic()

    def report(done: int) -> None:
        nonlocal last
        if time.monotonic() - last > interval or (done == total and last > start):
            last = time.monotonic()
            log.info("%s: %d%%", title, 100 * done // total, extra={"progress": (done, total)})

    return report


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
