"""Reading files within bounds, and writing them privately, crash-safe, and so that text stays text."""

import csv
import errno
import hashlib
import io
import itertools
import json
import os
import re
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from fedwin.errors import UserError, os_errors

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")
_TEXT_OR_BRACKET = re.compile(rb'"(?:[^"\\]++|\\.)*+"?|([][{}])')
MOST_LEVELS = 50
SMALL, LONGEST_HEADER = 2**24, 2**26  # bytes: of a file of settings, and of a safetensors header


def open_regular(path: Path) -> BinaryIO:
    """Open a file to read. A pipe or a device, which may block or never end, raises `OSError`."""
    if not stat.S_ISREG(path.stat().st_mode):
        raise OSError(errno.EINVAL, "it is a folder, a pipe or a device, and not a file", str(path))
    return path.open("rb")


def read_small(path: Path, most: int = SMALL) -> bytes:
    """The bytes of a file. Raises `OSError` for a pipe, over `most` bytes, or JSON that nests too deeply."""
    with open_regular(path) as file:
        if (size := os.fstat(file.fileno()).st_size) > most:
            raise OSError(errno.EFBIG, f"it is over {most // 2**20} MB, too long for its kind", str(path))
        content = file.read(size)
    if _nests_too_deeply(content):
        raise OSError(errno.EINVAL, f"it is not JSON of {MOST_LEVELS} levels or fewer", str(path))
    return content


def _nests_too_deeply(content: bytes) -> bool:
    if not re.match(rb"(\xef\xbb\xbf)?\s*[\[{]", content):
        return False
    steps = (1 if found[1] in b"[{" else -1 for found in _TEXT_OR_BRACKET.finditer(content) if found[1])
    return any(level > MOST_LEVELS for level in itertools.accumulate(steps))


def read_tensor_file(path: Path) -> bytes:
    """The bytes of a safetensors file. A long one that its header does not explain reads as empty."""
    with open_regular(path) as file:
        size = os.fstat(file.fileno()).st_size
        if size > SMALL and size != _stated_size(file):
            return b""  # which any loader finds damaged
        file.seek(0)
        return file.read(size)


def _stated_size(file: BinaryIO) -> int | None:
    length = int.from_bytes(file.read(8), "little")
    try:
        header = json.loads(file.read(min(length, LONGEST_HEADER)))
        ends = [entry["data_offsets"][1] for name, entry in header.items() if name != "__metadata__"]
        return 8 + length + max(ends, default=0)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return None


def read_file(path: Path) -> bytes:
    """As `read_small`, with a failure as a `UserError`."""
    with os_errors(f"Cannot read {path}"):
        return read_small(path)


def owner_only(path: str, flags: int) -> int:
    """An `opener` for `open`: a file that it creates is its owner's alone from the start."""
    return os.open(path, flags, 0o600)


def make_folder(path: Path) -> None:
    """Make the folder and those above it that are missing, for their owner alone: names may be patients'."""
    for folder in reversed([path, *itertools.takewhile(lambda above: not above.exists(), path.parents)]):
        folder.mkdir(mode=0o700, exist_ok=True)


@contextmanager
def replacing(path: Path, keep_old_as: Path | None = None) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` in one step: after a crash or a full disk it is the old or the new.

    Only its owner can read it. With `keep_old_as`, the old file moves there once the new one is on disk.
    """
    partial = path.with_name(f".{path.name}.partial")
    make_folder(path.parent)
    partial.unlink(missing_ok=True)  # one that a crash left would keep its permissions
    try:
        with open(partial, "xb", opener=owner_only) as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(path: Path, content: bytes | str, keep_old_as: Path | None = None) -> None:
    """Write `content` through `replacing`, and raise a failure as a `UserError`."""
    intact = "What was there before is intact."
    with os_errors(f"Cannot write {path}", intact), replacing(path, keep_old_as) as file:
        file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)


def append_line(path: Path, line: bytes) -> None:
    """Add a line, and wait until it is on disk. Only its owner can read a new file.

    A last line that a crash cut short is ended first, so that it spoils no other.
    """
    with open(path, "a+b", opener=owner_only) as file:
        file.seek(max(file.tell() - 1, 0))
        is_ended = file.read(1) in (b"", b"\n")
        file.write(line if is_ended else b"\n" + line)
        file.flush()
        os.fsync(file.fileno())


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def load_json(content: bytes | str, supported: int, path: Path) -> dict[str, Any]:
    """A stored JSON file's keys, once its format number is checked."""
    try:
        values = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: it is not JSON.") from error
    check_format(values.get("format") if isinstance(values, dict) else None, supported, path)
    return values


def read_json(path: Path, supported: int) -> dict[str, Any]:
    """Read a stored JSON file, whose format number must be `supported` or older."""
    return load_json(read_file(path), supported, path)


def check_format(found: object, supported: int, path: Path | str) -> None:
    """Refuse a stored file whose format number is missing or newer than this release reads."""
    if isinstance(found, str | float):
        raise UserError(
            f"{path} has the format {found!r:.40}. Write a whole number, without quotes: format: 1"
        )
    if not isinstance(found, int) or found < 1:
        raise UserError(f"{path} is damaged: it has no format number.")
    if found > supported:
        raise UserError(
            f"{path} has format {found}, and this fedwin reads up to {supported}. Upgrade fedwin."
        )


def safe_name(name: str) -> str:
    """`name` as one path component. A name that had to change gets a hash, so two never collide."""
    plain = re.sub(r"[^\w .()+=,-]", "_", name).strip(". ")[:50]
    if plain and plain == name:
        return name
    return f"{plain}-{hashlib.sha256(name.encode(errors='surrogateescape')).hexdigest()[:8]}".lstrip("-")


def _is_formula(text: str) -> bool:
    return text.lstrip("'").startswith(_FORMULA_STARTS) and not _NUMBER.fullmatch(text)


def csv_cell(value: object) -> object:
    """Put an apostrophe before text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and _is_formula(value) else value


def plain_cell(text: str) -> str:
    """Undo `csv_cell`."""
    return text[1:] if text.startswith("'") and _is_formula(text) else text


def csv_text(header: Sequence[str], rows: Iterable[Iterable[object]]) -> str:
    """A CSV file's text. `None` is an empty cell."""
    return csv_line(header) + "".join(map(csv_line, rows))


def csv_line(row: Iterable[object]) -> str:
    """One row of `csv_text`. The writer quotes a carriage return only if its own lines end in one."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\r\n").writerow(map(csv_cell, row))
    return text.getvalue()[:-2] + "\n"
