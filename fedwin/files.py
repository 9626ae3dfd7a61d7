"""Writing files so that a crash loses nothing, and so that users' text stays text."""

import csv
import errno
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from fedwin.errors import UserError, os_errors

_NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?")
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


def read_small(path: Path, most: int = 2**24) -> bytes:
    """The bytes of a file of settings. One far too long for that is refused unread."""
    with path.open("rb") as file:
        content = file.read(most + 1)
    if len(content) > most:
        raise OSError(errno.EFBIG, f"it is over {most // 2**20} MB, too long for a file of settings")
    return content


def read_file(path: Path) -> bytes:
    with os_errors(f"Cannot read {path}"):
        return read_small(path)


def write_atomically(path: Path, content: bytes | str, keep_old_as: Path | None = None) -> None:
    """Replace `path` in one step: after a crash or a full disk it is the old file or the new one.

    With `keep_old_as`, the old file moves there first, once the new one is safely on disk.
    """
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            file.write(content.encode(errors="surrogateescape") if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        if keep_old_as and path.exists():
            path.replace(keep_old_as)
        partial.replace(path)
    except OSError as error:
        if partial.exists():
            partial.unlink()
        raise UserError(f"Cannot write {path}: {error.strerror}. What was there before is intact.") from error


def append_line(path: Path, line: bytes) -> None:
    """A last line that a crash cut short is ended first, so that it spoils no other."""
    with path.open("a+b") as file:
        file.seek(max(file.tell() - 1, 0))
        file.write(b"\n" * (file.read(1) not in (b"", b"\n")) + line)


def write_json(path: Path, value: Any) -> None:
    write_atomically(path, json.dumps(value, indent=2, ensure_ascii=False, allow_nan=False) + "\n")


def load_json(content: bytes | str, supported: int, path: Path) -> dict[str, Any]:
    """A stored JSON file's keys, once its format number is checked."""
    try:
        values = json.loads(content)
    except ValueError as error:
        raise UserError(f"{path} is damaged: it is not JSON.") from error
    check_format(values.get("format") if isinstance(values, dict) else None, supported, path)
    return values


def check_format(found: object, supported: int, path: Path | str) -> None:
    """Refuse a stored file whose format number is missing or newer than this release reads."""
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
