"""Reading a manifest: a row for each image."""

import sys
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedwin.configs.data_schema import DataConfig
from fedwin.data.labels import name_key, patient_named, spellings, split_named
from fedwin.data.listing import Catalogue, Listing, OneSiteError, text_table
from fedwin.data.tables.headings import find_columns, header_score
from fedwin.data.tables.locate import Locator
from fedwin.data.tables.sheets import Row, open_sheet
from fedwin.data.walk import absolute
from fedwin.errors import UserError
from fedwin.files import plain_cell

_FINDING_VALUES = {
    **dict.fromkeys(("1", "true", "yes"), 1),
    **dict.fromkeys(("0", "-0", "false", "no"), 0),
    **dict.fromkeys(("", "-1", "na", "n/a", "nan"), -1),
}


@dataclass
class _Cells:
    """A manifest column by column, which takes far less memory than row by row."""

    columns: dict[str, list[str]]
    numbers: "array[int]" = field(default_factory=lambda: array("q"))
    faults: dict[int, list[str]] = field(default_factory=dict)  # by place in the columns

    def fault(self, place: int, cause: str) -> None:
        self.faults.setdefault(place, []).append(cause)


def read_manifest(path: Path, data: DataConfig, alone: str | None) -> Catalogue:
    sheet = open_sheet(
        path, lambda cells: header_score(cells, data), sheet=data.sheet, encoding=data.encoding
    )
    catalogue = catalogue_of_rows(str(path), path.parent, sheet.header, sheet.rows, data, alone)
    catalogue.notes += sheet.notes
    return catalogue


def catalogue_of_rows(
    origin: str, root: Path, header: list[str], rows: Iterable[Row], data: DataConfig, alone: str | None
) -> Catalogue:
    """The sites of a table whose paths start at `root`. With no site column, it is the site `alone`."""
    found = find_columns(origin, header, data)
    if "site" not in found.roles and alone is None:
        raise OneSiteError(
            f"{origin} has no site column. Add one, or name it with data.columns.site=HEADING."
        )
    cells = _gather(header, rows, found.roles | found.others)
    if not cells.numbers:
        raise UserError(f"{origin} has no rows below its header.")
    sites = cells.columns.pop("site", [])
    if alone is not None and not any(sites):
        sites = [alone] * len(cells.numbers)
    spelt = spellings(sites)
    root = absolute(data.image_root) if data.image_root else root
    if not root.is_dir():
        raise UserError(f"data.image_root={root} is not a folder.")
    _check_cells(cells, sites, Locator(root, spelt), data)
    if data.masks or not (data.findings or "label" in found.roles):
        _check_masks(cells, sites, Locator(root, spelt, masks=True))

    places: dict[str, list[int]] = {}
    for place, site in enumerate(sites):
        places.setdefault(spelt[site], []).append(place)

    def problems(among: list[int]) -> list[str]:
        faulty = (place for place in among if place in cells.faults)
        return [
            f"{origin}, row {cells.numbers[place]}: {' Also, '.join(cells.faults[place])}" for place in faulty
        ]

    catalogue = Catalogue({}, problems(places.pop("", [])))
    for site, among in places.items():
        good = [place for place in among if place not in cells.faults]
        columns = {name: [column[place] for place in good] for name, column in cells.columns.items()}
        table = text_table(columns, [cells.numbers[place] for place in good])
        for finding in data.findings:
            table[finding] = np.array(
                [_FINDING_VALUES[name_key(text)] for text in columns[finding]], np.int64
            )
        catalogue.sites[site] = Listing(table, origin, problems(among))
    return catalogue


def _gather(header: list[str], rows: Iterable[Row], places: dict[str, int]) -> _Cells:
    cells = _Cells({name: [] for name in places})
    for number, row in rows:
        if row == header:  # files that were joined repeat it
            continue
        if any(row[len(header) :]):
            cause = f"it has {len(row)} cells under {len(header)} headings. Is a quotation mark missing?"
            cells.fault(len(cells.numbers), cause)
        cells.numbers.append(number)
        for name, place in places.items():
            text = row[place] if place < len(row) else ""
            cells.columns[name].append(text if name == "path" else sys.intern(plain_cell(text)))
    return cells


def _check_cells(cells: _Cells, sites: list[str], locator: Locator, data: DataConfig) -> None:
    """Put paths, patients and splits in their standard form, and record each row's faults."""
    columns = cells.columns
    for place, (text, site) in enumerate(zip(columns["path"], sites, strict=True)):
        if not name_key(site):
            cells.fault(place, "the site is blank.")
        try:
            if not text:
                raise LookupError("the path is blank.")
            columns["path"][place] = locator.find(text, site)
        except LookupError as error:
            cells.fault(place, str(error))
    if data.findings or data.masks:
        columns.pop("label", None)
    for place, text in enumerate(columns.get("label", [])):
        if not name_key(text):
            cells.fault(place, "the label is blank.")
    for finding in data.findings:
        for place, text in enumerate(columns[finding]):
            if name_key(text) not in _FINDING_VALUES:
                cells.fault(place, f"{finding} is {text!r}, not 1, 0, -1 or blank.")
    splits = {text: split_named(text) for text in set(columns.get("split", []))}
    for place, text in enumerate(columns.get("split", [])):
        if splits[text] is None:
            cells.fault(
                place, f"the split {text!r} is not train, val or test (data.columns.split= ignores it)."
            )
        columns["split"][place] = splits[text] or ""
    if "patient" in columns:
        patients = {text: patient_named(text) for text in set(columns["patient"])}
        columns["patient"] = [patients[text] for text in columns["patient"]]


def _check_masks(cells: _Cells, sites: list[str], locator: Locator) -> None:
    masks = cells.columns["mask"]
    for place, (text, image, site) in enumerate(zip(masks, cells.columns["path"], sites, strict=True)):
        try:
            if not text:
                raise LookupError("the mask is blank.")
            masks[place] = locator.find(text, site)
            if masks[place] == image:
                raise LookupError(f"the mask {text} is the image itself.")
        except LookupError as error:
            cells.fault(place, str(error))
