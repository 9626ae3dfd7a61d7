"""Listing the images to predict, with their patients: a file, a folder, or a manifest without labels."""

import logging
import os
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from fedwin.configs.data_schema import DataConfig
from fedwin.data.bags import BAG, NO_COLUMN
from fedwin.data.cleaning import patient_of, read_names
from fedwin.data.labels import name_key, patient_named, spellings
from fedwin.data.listing import Listing, Passed, passed_over, some, text_table
from fedwin.data.tables.columns import (
    Cells,
    find_columns,
    header_score,
    listed,
    settle_path,
    settle_patient,
    settle_site,
)
from fedwin.data.tables.locate import Locator
from fedwin.data.tables.sheets import open_sheet
from fedwin.data.walk import CHANNEL_MARK, absolute, suffix_of, walk
from fedwin.errors import UserError, raise_problems

_TABLES = ("csv", "tsv", "xlsx", "xls")
_UNUSED = dict.fromkeys(("label", "split", "mask"), "")

logger = logging.getLogger(__name__)


class Item(NamedTuple):
    """An image or a volume. With a `problem`, it is a manifest's row that leads to none."""

    path: str
    patient: str = ""
    site: str = ""  # only where a manifest has several, since each numbers its own patients
    problem: str = ""
    bag: str | None = None  # where a manifest has that column
    pictures: tuple[str, ...] = ()  # of a whole bag, whose `path` is its name or its folder


def read_inbox(images: str, data: DataConfig, site: str | None, ignored: str) -> tuple[Path, list[Item]]:
    """Return the folder under which `images` lie, and an item for each, in the order of a site's table.

    `site` chooses among a manifest's. Subfolders whose names end in `ignored` are left out.
    """
    given = Path(os.path.expanduser(images))  # noqa: PTH111  (Path.expanduser raises on "~name")
    if not (given.exists() or (data.volume_channels and CHANNEL_MARK in images)):
        raise UserError(f"images={images} does not exist.")
    if given.is_dir():
        root, items = given, _in_folder(given, data, ignored)
    elif suffix_of(given.name) in _TABLES:
        root, items = _root_of(given, data), _in_manifest(given, data, site)
    else:
        root, items = given.parent, [Item(str(given))]
    items = _with_patients(sorted(items, key=lambda item: item.path.replace("\\", "/")), data)
    return root, _in_bags(given, items) if data.bags else items


def _in_bags(given: Path, items: list[Item]) -> list[Item]:
    """Join the pictures of each bag: as a manifest names it, or else of each folder."""
    by_manifest = any(item.bag is not None for item in items)
    if not by_manifest and suffix_of(given.name) in _TABLES:
        raise UserError(f"The model predicts bags, and {given} {NO_COLUMN}")
    if by_manifest and (loose := [item.path for item in items if not item.bag]):
        raise UserError(f"The manifest at {given} gives no bag for {some(loose, 3)}.")
    groups: dict[tuple[str, str], list[Item]] = {}
    for item in items:
        key = (item.site, item.bag.casefold()) if item.bag else ("", str(Path(item.path).parent))
        groups.setdefault(key, []).append(item)
    bags = []
    for (site, folder), own in groups.items():
        name = f"{own[0].bag} ({site})" if site else own[0].bag or folder
        patients = [*{one.patient.casefold(): one.patient for one in own if one.patient}.values()]
        if len(patients) > 1:
            raise UserError(f"The bag {name!r} must have one patient, and has {some(map(repr, patients))}.")
        problem = next((one.problem for one in own if one.problem), "")
        bags.append(Item(name, "".join(patients), site, problem, pictures=tuple(one.path for one in own)))
    return bags


def _in_folder(folder: Path, data: DataConfig, ignored: str) -> list[Item]:
    """List every image. A manifest among them only names their patients."""
    passed = Passed()
    paths = [
        path
        for path in walk(folder, passed, channels=data.volume_channels)
        if not any(part.endswith(ignored) for part in Path(path).relative_to(folder).parts[:-1])
    ]
    if not paths:
        raise UserError(" ".join([f"images={folder} holds no image.", *passed_over(passed)]))
    for note in passed_over(passed):
        logger.warning(f"{folder}: {note}")
    known: dict[str, Item] = {}
    for manifest in filter(Path.is_file, (folder / f"manifest.{suffix}" for suffix in _TABLES)):
        try:
            known |= {item.path: item for item in _in_manifest(manifest, data, None) if not item.problem}
        except UserError as error:
            if data.bags:  # the folders may not be the bags that it names
                raise
            logger.warning(f"No patient is taken from {manifest}: {error}")
    return [known.get(str(absolute(path)), Item(path))._replace(path=path) for path in paths]


def _root_of(manifest: Path, data: DataConfig) -> Path:
    if not (root := absolute(data.image_root or manifest.parent)).is_dir():
        raise UserError(f"data.image_root={root} is not a folder.")
    return root


def _in_manifest(path: Path, data: DataConfig, site: str | None) -> list[Item]:
    """List each file once, however many rows name it."""
    cells = _cells(path, replace(data, columns=_UNUSED | data.columns))
    blank = [""] * len(cells.numbers)
    sites, patients = cells.columns.get("site", blank), cells.columns.get("patient", blank)
    spelt = spellings(sites)
    names = {*spelt.values()} - {""}
    if site and len(names) > 1 and name_key(site) not in map(name_key, names):
        raise UserError(f"site={site} is not among the sites of {path}: {some(sorted(names), 30)}.")
    locator, items = Locator(_root_of(path, data), spelt, channels=data.volume_channels), dict[str, Item]()
    for place, text in enumerate(cells.columns["path"]):
        if site and len(names) > 1 and name_key(sites[place]) != name_key(site):
            continue
        row, own = f"row {cells.numbers[place]} of {path.name}", spelt[sites[place]]
        item = Item(text, patient_named(patients[place]), own if len(names) > 1 and not site else "")
        item = item._replace(bag=cells.columns[BAG][place] if data.bags and BAG in cells.columns else None)
        try:
            if place in cells.faults or not text:
                raise LookupError(" ".join(cells.faults.get(place, ["the path is blank"])))
            item = item._replace(path=locator.find(text, own))
        except LookupError as error:
            items[row] = item._replace(problem=f"{row}: {str(error).rstrip('.')}")
            continue
        earlier = items.setdefault(item.path, item)
        if earlier.patient.casefold() != item.patient.casefold():
            both = f"{earlier.patient!r} and {item.patient!r}"
            raise UserError(f"{path} lists {item.path} under the patients {both}. Mend {row}.")
        if earlier.bag != item.bag:
            raise UserError(f"{path} lists {item.path} in two bags. Mend {row}.")
    return [*items.values()]


def _cells(path: Path, data: DataConfig) -> Cells:
    """Read a manifest's columns, which are found as they are for training."""
    sheet = open_sheet(path, lambda row: header_score(row, data), sheet=data.sheet, encoding=data.encoding)
    cells = Cells.gather(sheet.header, sheet.rows, find_columns(str(path), sheet.header, data))
    if not cells.numbers:
        raise UserError(f"{path} has no rows below its header.")
    if "site" in cells.headings and "site" not in data.columns:
        settle_site(cells)
    if "path" not in data.columns:
        sites = {*cells.columns.get("site", [])}
        settle_path(cells, Locator(_root_of(path, data), sites, channels=data.volume_channels))
    if "patient" not in data.columns:
        settle_patient(cells)
    if "path" not in cells.headings:
        remedy = "Name it with data.columns.path=HEADING."
        raise UserError(f"{path} has no path column. {listed(sheet.header)} {remedy}")
    for role in cells.headings:
        cells.blank_errors(role, set())
    raise_problems(f"In {path}", cells.questions)
    for note in (*sheet.notes, *cells.notes, *cells.doubts):
        logger.warning(f"{path}: {note}")
    return cells


def _with_patients(items: list[Item], data: DataConfig) -> list[Item]:
    """Fill the unknown patients from `data.pattern`, or else from DICOM's PatientID."""
    listing = Listing(
        text_table({"path": [one.path for one in items], "patient": [one.patient for one in items]})
    )
    read_names(listing, data)
    if listing.problems:
        logger.warning(f"{listing.problems[0]} Names that do not fit: {len(listing.problems)}.")
    named = listing.table["patient"].to_dict()
    with warnings.catch_warnings(action="ignore"):  # pydicom remarks on headers that it reads well
        return [
            item._replace(patient=patient_of(item.path, named.get(row, item.patient)))
            for row, item in enumerate(items)
        ]
