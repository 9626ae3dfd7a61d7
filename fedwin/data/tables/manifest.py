"""Reading a manifest: a row for each image."""

import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from fedwin.configs.data_schema import DataConfig
from fedwin.data.bags import BAG, NO_COLUMN
from fedwin.data.cleaning import fields_of
from fedwin.data.labels import LIST_MARKS, name_key, patient_named, spellings, split_named
from fedwin.data.listing import SEPARATOR, Catalogue, Listing, OneSiteError, some, text_table
from fedwin.data.tables.columns import (
    Cells,
    Columns,
    find_columns,
    findings_from_label,
    header_score,
    label_from,
    listed,
    settle_classes,
    settle_path,
    settle_patient,
    settle_site,
    settle_split,
)
from fedwin.data.tables.locate import Locator
from fedwin.data.tables.sheets import Row, open_sheet
from fedwin.data.walk import absolute, is_excluded
from fedwin.errors import UserError, raise_problems

_FINDING_VALUES = {
    **dict.fromkeys(("1", "true", "yes"), 1),
    **dict.fromkeys(("0", "-0", "false", "no"), 0),
    **dict.fromkeys(("", "-1", "na", "n/a", "nan"), -1),
}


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
    """List the sites of a table whose paths start at `root`. With no site column, it is the site `alone`."""
    found = find_columns(origin, header, data)
    cells = Cells.gather(header, rows, found)
    root = absolute(data.image_root) if data.image_root else root
    if not root.is_dir():
        raise UserError(f"data.image_root={root} is not a folder.")
    if cells.numbers:
        _settle_columns(origin, header, cells, found, root, data)
    _require_roles(origin, header, cells, data, alone)
    if data.strict:
        raise_problems(f"In {origin}", cells.questions)
    sites = cells.columns.pop("site", [])
    if alone is not None and not any(sites):
        sites = [alone] * len(cells.numbers)
    spelt = spellings(sites)
    _check_paths(cells, sites, Locator(root, spelt, channels=data.volume_channels), data)
    _check_cells(cells, sites, data)
    if data.masks or ("mask" in cells.headings and not (data.findings or _has_labels(cells, data))):
        _check_masks(cells, sites, Locator(root, spelt, masks=True, channels=data.volume_channels))

    places: dict[str, list[int]] = {}
    for place, site in enumerate(sites):
        places.setdefault(spelt[site], []).append(place)

    def problems(among: list[int]) -> list[str]:
        faulty = (place for place in among if place in cells.faults)
        return [
            f"{origin}, row {cells.numbers[place]}: {' Also, '.join(cells.faults[place])}" for place in faulty
        ]

    catalogue = Catalogue({}, problems(places.pop("", [])), cells.notes, cells.questions + cells.doubts)
    for site, among in places.items():
        good = [place for place in among if place not in cells.faults]
        columns = {name: [column[place] for place in good] for name, column in cells.columns.items()}
        table = text_table(columns, [cells.numbers[place] for place in good])
        for finding in data.findings:
            table[finding] = np.array(
                [_FINDING_VALUES[name_key(text)] for text in columns[finding]], np.int64
            )
        catalogue.sites[site] = Listing(table, origin, problems(among))
        labels = cells.columns.get("label", [])
        kept = {"", *map(name_key, set(table["label"]))}
        lost = {labels[place] for place in among if labels and name_key(labels[place]) not in kept}
        catalogue.sites[site].lost_classes = sorted(lost)
    return catalogue


def _settle_columns(
    origin: str, header: list[str], cells: Cells, found: Columns, root: Path, data: DataConfig
) -> None:
    """Fill the roles that neither a key nor a heading gives."""
    is_open = {"path", "site", "label", "patient", "split"} - {*data.columns} - fields_of(data.pattern)
    guessed = is_open if data.guess_columns else set()
    if "site" in guessed and "site" in cells.headings:
        settle_site(cells)
    if "path" in guessed:
        settle_path(cells, Locator(root, set(cells.columns.get("site", [])), channels=data.volume_channels))
    if "patient" in guessed:
        settle_patient(cells)
    if "split" in guessed and "split" not in cells.headings:
        settle_split(cells)
    mapped = {name_key(str(label)) for label in data.label_map}
    for name in [*cells.headings, *found.classes, *(name for name in data.findings if name in cells.columns)]:
        cells.blank_errors(name, mapped if name == "label" else set())
    if found.classes:
        label_from(cells, found.classes)
    elif data.findings and data.findings[0] not in cells.columns:
        named = findings_from_label(cells, data)
        if "label" in is_open and not any("1" in cells.columns[name] for name in data.findings):
            raise UserError(
                f"{origin} has no columns {some(map(repr, data.findings))}, which data.findings names, and "
                f"{cells.headings['label']!r} holds only {some(sorted(named), 20)}. {listed(header)}"
            )
    elif "label" in guessed and not (data.findings or data.masks or {"label", "mask"} & {*cells.headings}):
        settle_classes(cells)


def _has_labels(cells: Cells, data: DataConfig) -> bool:
    return "label" in cells.headings or "label" in fields_of(data.pattern)


def _require_roles(origin: str, header: list[str], cells: Cells, data: DataConfig, alone: str | None) -> None:
    def missing(role: str, more: str = "") -> UserError:
        remedy = f"Name it with data.columns.{role}=HEADING.{more}"
        return UserError(f"{origin} has no {role} column. {listed(header)} {remedy}")

    for role in ("path", "mask") if data.masks else ("path",):
        if role not in cells.headings:
            raise missing(role)
    masks_will_do = "mask" in cells.headings and data.label_kind == "classes"
    if not (data.findings or masks_will_do or _has_labels(cells, data)):
        raise missing(
            "label", " For a column a class, give A+B+C; for a column a finding, data.findings=[A,B,C]."
        )
    if data.bags and BAG not in cells.columns:
        raise UserError(f"{origin} {NO_COLUMN} {listed(header)}")
    if "site" not in cells.headings and alone is None:
        raise OneSiteError(
            f"{origin} has no site column. Add one, name it with data.columns.site=HEADING, or give the file "
            "as one site's with data.sites.NAME.path."
        )
    if not cells.numbers:
        raise UserError(f"{origin} has no rows below its header.")


def _check_paths(cells: Cells, sites: list[str], locator: Locator, data: DataConfig) -> None:
    paths, missing = cells.columns["path"], {}
    for place, (text, site) in enumerate(zip(paths, sites, strict=True)):
        try:
            if not text:
                raise LookupError("the path is blank.")
            paths[place] = locator.find(text, site)
        except LookupError as error:
            if not is_excluded(text, data.exclude, locator.root):  # `read_names` drops such a row
                missing[place] = str(error)
    if locator.moved:
        cells.notes.append(f"the paths start at {some(sorted(locator.moved))}, taken to be {locator.root}.")
    hint = (
        f" Most rows fail so: the paths are taken from the column {cells.headings['path']!r} "
        "(data.columns.path), and start at data.image_root."
    )
    for place, cause in missing.items():
        cells.fault(place, cause + hint if 2 * len(missing) > len(paths) else cause)
        hint = ""


def _check_cells(cells: Cells, sites: list[str], data: DataConfig) -> None:
    """Put patients and splits in their standard form, and record each row's faults."""
    columns = cells.columns
    for place, site in enumerate(sites):
        if not name_key(site):
            cells.fault(place, "the site is blank.")
    needs_label = not (data.findings or data.masks or "label" in fields_of(data.pattern))
    for place, text in enumerate(columns.get("label", []) if needs_label else []):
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


def _check_masks(cells: Cells, sites: list[str], locator: Locator) -> None:
    """Find each row's mask files. A cell may name several, a lesion each."""
    masks, used = cells.columns["mask"], set[str]()
    for place, (text, image, site) in enumerate(zip(masks, cells.columns["path"], sites, strict=True)):
        try:
            if not text:
                raise LookupError("the mask is blank.")
            try:
                files = [locator.find(text, site)]
            except LookupError:
                if len(names := [name for part in LIST_MARKS.split(text) if (name := part.strip())]) < 2:
                    raise
                files = [locator.find(name, site) for name in names]
            if image in files:
                raise LookupError(f"the mask {text} is the image itself.")
            masks[place] = SEPARATOR.join(files)
            used.update(files)
        except LookupError as error:
            cells.fault(place, str(error))
    if further := sorted(locator.numbered_after(used) - used - {*cells.columns["path"]}):
        cells.doubts.append(
            f"no row names {some(os.path.relpath(path, locator.root) for path in further)}, which may be "
            "more masks of a listed image. To join them, give each a row, or one cell as a.png;b.png."
        )
