"""Decoded images, kept in memory-mapped files outside the data folder."""

import hashlib
import json
import logging
import math
import os
import sys
import time
import warnings
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from filelock import FileLock

from fedwin.data.walk import absolute
from fedwin.errors import UserError, os_errors

_CHUNK_BYTES = 1 << 20

log = logging.getLogger(__name__)

Result = np.ndarray | tuple[np.ndarray, list[str]]  # a row's pixels, perhaps with its traits
Decode = Callable[[int], Result]  # or it raises a UserError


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
    """Part of an entry's state, so that no pixels outlive a change to the code that made them."""
    here = Path(__file__).parent
    files = [file for folder in ("images", "masks", "volumes") for file in here.glob(f"{folder}/*.py")]
    files += [here / "site.py", here / "duplicates.py", here / "traits.py"]
    libraries = map(metadata.version, ("pillow", "pydicom", "imagecodecs"))
    return digest([*(file.read_bytes() for file in sorted(files)), *libraries])


@dataclass
class Decoded:
    pixels: np.ndarray  # of the rows that could be decoded, read-only
    failures: dict[int, str]  # the other rows, with the cause
    traits: dict[str, list[int]] = field(default_factory=dict)  # what decoding noticed, and in which rows
    slot: str = ""
    state: str = ""  # it changes whenever the pixels do


@dataclass(frozen=True)
class Cache:
    folder: str | None = None
    threads: int = 0

    def get(
        self, slot: str, state: str, rows: int, shape: tuple[int, ...], decode: Decode, title: str
    ) -> Decoded:
        """The pixels in `slot`, decoded now unless they were stored for this `state` of their files.

        The index is renamed into place last, so an entry that has one is whole whatever killed its writer.
        """
        base, needs = (
            cache_folder(self.folder) / slot[:32],
            f"It needs {rows * math.prod(shape) / 1e6:,.0f} MB. ",
        )
        with locked(base, needs), warnings.catch_warnings(action="ignore"):
            stored = _load(base, state, rows, shape)
            if stored and not any(_decodes(decode, row) for row in stored.failures):
                return stored
            return _entry(base, self._write(base, state, rows, shape, decode, title), rows, shape)

    def _write(
        self, base: Path, state: str, rows: int, shape: tuple[int, ...], decode: Decode, title: str
    ) -> dict[str, Any]:
        failures: dict[int, str] = {}
        traits: dict[str, list[int]] = {}
        checksum = 0
        base.with_suffix(".json").unlink(missing_ok=True)
        report = progress(title, rows)
        with private_file(base.with_suffix(".u8")) as file:
            for row, result in enumerate(self._in_parallel(decode, rows, math.prod(shape))):
                if isinstance(result, str):
                    failures[row] = result
                else:
                    pixels, found = result if isinstance(result, tuple) else (result, [])
                    file.write(content := pixels.tobytes())
                    checksum = zlib.crc32(content, checksum)
                    for trait in found:
                        traits.setdefault(trait, []).append(row)
                report(row + 1)
        index = {"state": state, "failures": failures, "traits": traits, "crc32": checksum}
        write_index(base.with_suffix(".json"), index)
        return index

    def _in_parallel(self, decode: Decode, rows: int, row_bytes: int) -> Iterator[Result | str]:
        """Results in order, with only a few chunks in memory. Decoders release the interpreter's lock."""
        threads = self.threads or min(8, os.cpu_count() or 1)
        step = max(1, min(64, _CHUNK_BYTES // row_bytes, rows // threads))

        def chunk(start: int) -> list[Result | str]:
            return [_attempt(decode, row) for row in range(start, min(start + step, rows))]

        with ThreadPoolExecutor(threads) as pool:
            pending: deque[Future[list[Result | str]]] = deque()
            for start in range(0, rows, step):
                pending.append(pool.submit(chunk, start))
                if len(pending) > threads:
                    yield from pending.popleft().result()
            for future in pending:
                yield from future.result()


def _attempt(decode: Decode, row: int) -> Result | str:
    try:
        return decode(row)
    except UserError as error:
        return str(error)


def _decodes(decode: Decode, row: int) -> bool:
    """A file that failed may read now, for instance once its decoder is installed."""
    return not isinstance(_attempt(decode, row), str)


def _entry(base: Path, index: dict[str, Any], rows: int, shape: tuple[int, ...]) -> Decoded:
    failures = {int(row): cause for row, cause in index["failures"].items()}
    shape = (rows - len(failures), *shape)
    pixels = (
        np.memmap(base.with_suffix(".u8"), np.uint8, "r", shape=shape) if shape[0] else np.empty(shape, "u1")
    )
    return Decoded(
        pixels, failures, index["traits"], base.name, digest([index["state"], index["crc32"], failures])
    )


def _load(base: Path, state: str, rows: int, shape: tuple[int, ...]) -> Decoded | None:
    try:
        index = read_index(base.with_suffix(".json"))
        if index["state"] != state:
            return None
        stored = _entry(base, index, rows, shape)
        return stored if zlib.crc32(stored.pixels.reshape(-1).data) == index["crc32"] else None
    except (OSError, ValueError, KeyError, TypeError):  # absent or damaged: it is made again
        return None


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
    with private_file(path) as file:
        file.write(f"[{zlib.crc32(text.encode())},{text}]".encode())


def read_index(path: Path) -> dict[str, Any]:
    """What `write_index` wrote, or nothing if it is absent or damaged."""
    try:
        checksum, _, text = path.read_bytes()[1:-1].partition(b",")
        return json.loads(text) if int(checksum) == zlib.crc32(text) else {}
    except (OSError, ValueError):
        return {}


@contextmanager
def private_file(path: Path) -> Iterator[BinaryIO]:
    """A file that only its owner can read, which replaces `path` once it is whole."""
    partial = path.with_suffix(".partial")
    try:
        with open(partial, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def progress(title: str, total: int) -> Callable[[int], None]:
    """Logs the count done: often for a terminal's bar, seldom for a log file, never for a short job."""
    interval = 0.5 if sys.stderr and sys.stderr.isatty() else 30.0
    start = last = time.monotonic()

    def report(done: int) -> None:
        nonlocal last
        if time.monotonic() - last > interval or (done == total and last > start):
            last = time.monotonic()
            log.info("%s: %d%%", title, 100 * done // total, extra={"progress": (done, total)})

    return report
