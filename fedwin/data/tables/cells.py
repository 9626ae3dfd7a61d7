"""A manifest's cells, column by column, which takes far less memory than row by row."""

import re
import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field

from fedwin.data.labels import name_key
from fedwin.data.listing import some
from fedwin.data.tables.headings import Columns
from fedwin.data.tables.workbook import UNSAVED, Row
from fedwin.files import plain_cell
from fedwin.words import counted

_ERROR = re.compile(r"#(REF!|VALUE!|DIV/0!|NAME\?|NUM!|NULL!|N/A|SPILL!|CALC!|ERROR!)|Err:5\d\d")


@dataclass
class Cells:
    columns: dict[str, list[str]]  # by role, then by heading
    headings: dict[str, str]  # of the roles
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    faults: dict[int, list[str]] = field(default_factory=dict)  # by place in the columns
    notes: list[str] = field(default_factory=list)
    doubts: list[str] = field(default_factory=list)
    questions: list[str] = field(default_factory=list)  # the doubts that stop a command
    _void: set[int] = field(default_factory=set)

    @classmethod
    def gather(cls, header: list[str], rows: Iterable[Row], found: Columns) -> "Cells":
        places = found.roles | found.others
        cells = cls({name: [] for name in places}, {role: header[i] for role, i in found.roles.items()})
        for number, row in rows:
            if row == header:  # files that were joined repeat it
                continue
            if any(row[len(header) :]):
                cause = f"it has {counted(len(row), 'cell')} under {counted(len(header), 'heading')}."
                cause += " Is a quotation mark missing?"
                cells.fault(len(cells.numbers), cause)
            cells.numbers.append(number)
            for name, place in places.items():
                text = row[place] if place < len(row) else ""
                cells.columns[name].append(text if name == "path" else sys.intern(plain_cell(text)))
        return cells

    @property
    def extras(self) -> dict[str, list[str]]:
        used = {*self.headings, *self.headings.values()}
        return {name: column for name, column in self.columns.items() if name not in used}

    def use(self, role: str, heading: str) -> None:
        self.columns[role], self.headings[role] = list(self.columns[heading]), heading
        self.notes.append(f"the {role} is taken from the column {heading!r} (data.columns.{role} chooses).")

    def fault(self, place: int, cause: str, *, alone: bool = False) -> None:
        """Record a row's fault. After one that stands `alone`, others would only be its consequences."""
        if place not in self._void:
            self.faults.setdefault(place, []).append(cause)
        if alone:
            self._void.add(place)

    def blank_errors(self, name: str, mapped: set[str]) -> None:
        """Blank a spreadsheet's errors, but for those that `data.label_map` has among the `mapped` labels."""
        column = self.columns[name]
        errors = {text for text in set(column) if text == UNSAVED or _ERROR.fullmatch(text)}
        unknown = []
        for place, text in enumerate(column) if errors else ():
            if text not in errors or name_key(text) in mapped:
                continue
            column[place] = ""
            if text == "#N/A" and name in ("patient", "split"):
                unknown.append(str(self.numbers[place]))
                continue
            cause = f"holds the spreadsheet error {text}."
            if text == UNSAVED:
                cause = "is a formula with no stored value. Open the file in a spreadsheet, and save it."
            self.fault(place, f"the {name} {cause}", alone=True)
        if unknown:
            self.doubts.append(f"the {name} is the error #N/A, and so unknown, in rows {some(unknown, 20)}.")
