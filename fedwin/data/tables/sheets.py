"""The rows of a CSV, TSV or xlsx file as text, however it was saved."""

import codecs
import csv
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from fedwin.data.tables.workbook import HEADER_WITHIN, Row, Score, workbook_rows
from fedwin.errors import UserError

MOST_BYTES = 1 << 30  # of an xlsx file, unpacked
MOST_ROWS = 5_000_000
_LONGEST_LINE = 1 << 20
_DELIMITERS = ",;\t|"
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


@dataclass
class Sheet:
    header: list[str]
    rows: Iterator[Row]  # those below the header
    notes: list[str]  # complete once the rows have been read


def open_sheet(path: Path, score: Score, *, sheet: str | None, encoding: str | None) -> Sheet:
    """Open a table. Its header is the first of the early rows with the highest `score`."""
    try:
        if path.exists() and not path.is_file():  # opening a pipe would wait for ever
            raise UserError(f"{path} is not an ordinary file.")
        _check_bytes(path, path.stat().st_size)
        with path.open("rb") as file:
            head = file.read(4096)
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from error
    if head.startswith(b"\xd0\xcf\x11\xe0"):
        raise UserError(f"{path} is an old .xls or a password-protected workbook. Save it as .xlsx or CSV.")
    notes: list[str] = []
    if head.startswith(b"PK\3\4"):
        rows = workbook_rows(path, score, sheet, _check_bytes)
    else:
        rows = _text_rows(path, score, encoding or _encoding(path, head), notes)
    early = list(islice(rows, HEADER_WITHIN))
    if not early:
        raise UserError(f"{path} is empty.")
    place = max(range(len(early)), key=lambda index: (score(early[index][1]), -index))
    return Sheet(early[place][1], _limited(path, early[place + 1 :], rows), notes)


def _check_bytes(path: Path, size: int) -> None:
    if size > MOST_BYTES:
        raise UserError(f"{path} holds {size:,} bytes, past a manifest's limit of {MOST_BYTES:,}.")


def _limited(path: Path, early: list[Row], rest: Iterator[Row]) -> Iterator[Row]:
    yield from early
    for number, cells in rest:
        if number > MOST_ROWS:
            raise UserError(f"{path} is past a manifest's limit of {MOST_ROWS:,} rows.")
        yield number, cells


def _encoding(path: Path, head: bytes) -> str:
    for mark, encoding in _MARKS:
        if head.startswith(mark):
            return encoding
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 8 and min(even, odd) <= len(head) / 32:
        return "utf-16-be" if even > odd else "utf-16-le"
    if b"\0" in head and any(byte in head for byte in range(1, 9)):
        raise UserError(f"{path} is not a CSV, TSV or xlsx manifest. data.path is a manifest or a folder.")
    return "utf-8-sig"


def _lines(path: Path, encoding: str, notes: list[str]) -> Iterator[str]:
    """Each line that is not UTF-8 is taken as Windows-1252, so files that were joined read well too."""
    errors = "surrogateescape" if encoding == "utf-8-sig" else "strict"
    try:
        with path.open(encoding=encoding, errors=errors, newline="") as file:
            while line := file.readline(_LONGEST_LINE):
                if len(line) == _LONGEST_LINE:
                    raise UserError(f"{path} has a line past the limit of {_LONGEST_LINE:,} characters.")
                if not line.isascii():
                    raw = line.encode(errors="surrogateescape")
                    try:
                        line = raw.decode()
                    except UnicodeDecodeError:
                        line = raw.decode("cp1252", errors="replace")
                        notes[:] = [f"{path.name} was read as Windows-1252; data.encoding names another."]
                yield line.lstrip("\ufeff").rstrip("\x1a").replace("\0", "")
    except LookupError as error:
        raise UserError(f"data.encoding={encoding} is not a text encoding. Try utf-8 or cp1252.") from error
    except UnicodeError as error:
        raise UserError(f"{path} is not valid {encoding}. Set data.encoding, or save it as UTF-8.") from error


def _text_rows(path: Path, score: Score, encoding: str, notes: list[str]) -> Iterator[Row]:
    early = list(islice(filter(str.strip, _lines(path, encoding, notes)), HEADER_WITHIN))

    def fit(delimiter: str) -> tuple[int, int]:
        rows = (
            next(csv.reader([line[:100_000]], delimiter=delimiter, skipinitialspace=True)) for line in early
        )
        return max(((score(cells), len(cells)) for cells in rows), default=(0, 0))

    delimiter, number = max(_DELIMITERS, key=fit), 0
    reader = csv.reader(
        _lines(path, encoding, notes), delimiter=delimiter, skipinitialspace=True, strict=True
    )
    try:
        for number, cells in enumerate(reader, 1):
            if any(cells := [cell.strip() for cell in cells]):
                yield number, cells
    except csv.Error as error:
        raise UserError(
            f"{path}, row {number + 1}: a quotation mark is not closed, or text follows it ({error})."
        ) from error
