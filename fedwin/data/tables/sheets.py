"""The rows of a CSV, TSV or xlsx file as text, however it was saved."""

import codecs
import csv
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any
from xml.etree.ElementTree import iterparse

from fedwin.errors import UserError

MOST_COLUMNS = 20_000
HEADER_WITHIN = 50
UNSAVED = "#FORMULA!"  # stands for a formula that no spreadsheet has worked out

Row = tuple[int, list[str]]  # its number as a spreadsheet shows it, and its cells
Score = Callable[[list[str]], int]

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


def _cell_text(cell: Any) -> str:
    """Return a cell's value as text, with the zeros that pad an id where the spreadsheet shows them."""
    value = cell.value
    if isinstance(value, int | float) and not isinstance(value, bool) and float(value).is_integer():
        pattern = cell.number_format or ""
        return str(int(value)).zfill(len(pattern) if set(pattern) == {"0"} else 0)
    return "" if value is None else str(value).strip()


def _sheet_rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # some programs store a wrong size
    for number, row in enumerate(sheet.iter_rows(), 1):
        if any(cells := [_cell_text(cell) for cell in row[:MOST_COLUMNS]]):
            yield number, cells


def _shown_rows(sheet: Any) -> Iterator[Row]:
    """Yield the rows, with the value of a cell that is merged over several in each."""
    merged, unsaved = _structure(sheet)
    filling: dict[int, tuple[int, str]] = {}  # by column: the last row, and the text
    for number, cells in _sheet_rows(sheet):
        filling = {column: fill for column, fill in filling.items() if fill[0] >= number}
        shown = dict.fromkeys(unsaved.get(number, []), UNSAVED) | {
            c: text for c, (_, text) in filling.items()
        }
        cells += [""] * (max(shown, default=-1) + 1 - len(cells))
        for column, text in shown.items():
            cells[column] = text
        filling |= {
            column: (last, cells[column]) for column, last in merged.get(number, []) if column < len(cells)
        }
        yield number, cells


def _structure(sheet: Any) -> tuple[dict[int, list[tuple[int, int]]], dict[int, list[int]]]:
    """By row: the (column, last row) of merged cells that start there; the columns of formulas with no value.

    openpyxl tells of these only when it holds the whole sheet in memory, and then not beside the values.
    """
    from openpyxl.utils import range_boundaries

    merged: dict[int, list[tuple[int, int]]] = {}
    unsaved: dict[int, list[int]] = {}
    with sheet._get_source() as source:
        for _, element in iterparse(source):
            tag = element.tag.rpartition("}")[2]
            if tag == "mergeCell":
                column, first, _, last = range_boundaries(element.attrib["ref"])
                merged.setdefault(first, []).append((column - 1, last))
            elif tag == "c" and len(element) and element[0].tag.endswith("}f") and "r" in element.attrib:
                value = element.findtext("{*}v")
                if value is None or not (value or element.get("t") == "str"):  # a formula may give ""
                    column, row, _, _ = range_boundaries(element.attrib["r"])
                    unsaved.setdefault(row, []).append(column - 1)
            elif tag == "row":
                element.clear()
    return merged, unsaved


def _chosen_sheet(path: Path, sheets: list[Any], score: Score, name: str | None) -> Any:
    if name is not None:
        for sheet in sheets:
            if sheet.title.casefold() == name.casefold():
                return sheet
        raise UserError(f"{path} has no sheet {name!r}. It has {', '.join(sheet.title for sheet in sheets)}.")
    shown = [sheet for sheet in sheets if sheet.sheet_state == "visible"]
    likely = [s for s in shown if any(score(row) > 1 for _, row in islice(_sheet_rows(s), HEADER_WITHIN))]
    if len(likely) > 1:
        titles = ", ".join(sheet.title for sheet in likely)
        raise UserError(f"{path} lists images on several sheets ({titles}). Choose one with data.sheet.")
    return (likely or shown)[0]


def workbook_rows(path: Path, score: Score, name: str | None) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            _check_bytes(path, sum(member.file_size for member in archive.infolist()))
        with path.open("rb") as file:
            with warnings.catch_warnings(action="ignore"):  # about styles, which do not matter here
                book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            with closing(book):
                yield from _shown_rows(_chosen_sheet(path, book.worksheets, score, name))
    except UserError:
        raise
    except Exception as error:  # zip and XML parsers raise almost anything on a damaged file
        raise UserError(
            f"{path} is not a readable xlsx workbook ({error}). Save it again, or as CSV."
        ) from error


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
        rows = workbook_rows(path, score, sheet)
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
