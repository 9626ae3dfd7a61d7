"""The rows of an xlsx file, as a spreadsheet shows them."""

import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing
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


def workbook_rows(
    path: Path, score: Score, name: str | None, check_bytes: Callable[[Path, int], None]
) -> Iterator[Row]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_bytes(path, sum(member.file_size for member in archive.infolist()))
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
