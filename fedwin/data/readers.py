"""Choosing the reader for `data.path`."""

import os
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedwin import plugins
from fedwin.configs.data_schema import DataConfig
from fedwin.data.layouts.archives import read_medmnist
from fedwin.data.layouts.folders import read_folders
from fedwin.data.layouts.mask_folders import read_mask_folders
from fedwin.data.layouts.public import PUBLIC_LAYOUTS
from fedwin.data.listing import Catalogue
from fedwin.data.tables.manifest import catalogue_of_rows, read_manifest
from fedwin.data.walk import absolute, entries, suffix_of
from fedwin.errors import UserError

_MANIFESTS = ("manifest.csv", "manifest.tsv", "manifest.xlsx")


def read_catalogue(data: DataConfig, alone: str | None = None) -> Catalogue:
    """The sites at `data.path`. With `alone`, data that name no site are the site of that name."""
    if not data.path:
        raise UserError("data.path is empty. Name a folder or a manifest.")
    path = absolute(data.path)
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises where it may not look)
        raise UserError(f"data.path={data.path} does not exist, or may not be read.")
    if data.reader or data._target_:
        return _plugged_in(path, data, alone)
    if data.layout == "medmnist" or (path.is_file() and suffix_of(path.name) == "npz"):
        return read_medmnist(path, data)
    if manifest := _manifest_at(path, data.layout):
        return read_manifest(manifest, data, alone)
    if data.findings:
        raise UserError(f"data.findings names a manifest's columns, and {path} has no manifest in use.")
    if data.layout in PUBLIC_LAYOUTS:
        return PUBLIC_LAYOUTS[data.layout](path, replace(data, columns={}))
    if data.masks:
        return read_mask_folders(path, alone)
    return read_folders(path, alone, guess=data.layout == "auto")


def _manifest_at(path: Path, layout: str) -> Path | None:
    if not path.is_dir():
        if not path.is_file():
            raise UserError(f"data.path={path} is neither a file nor a folder.")
        return path
    found = [entry.name for entry in entries(path) if entry.name.lower() in _MANIFESTS and layout == "auto"]
    if len(found) > 1:
        raise UserError(f"{path} holds {' and '.join(found)}. Name one as data.path.")
    return path / found[0] if found else None


def _plugged_in(path: Path, data: DataConfig, alone: str | None) -> Catalogue:
    """A reader takes the path and gives a manifest's rows, which are checked as a manifest's are."""
    name = data.reader or data._target_ or ""
    reader = plugins.by_name("reader", name) if data.reader else plugins.by_target("data._target_", name)
    if not callable(reader):
        raise UserError(f"The reader {name} must be a function that takes data.path.")
    rows = reader(path)
    if not isinstance(rows, pd.DataFrame):
        rows = list(rows) if isinstance(rows, Iterable) else [rows]
        if not all(isinstance(row, dict) for row in rows):
            raise UserError(f"The reader {name} must give a DataFrame, or a dict for each image.")
        rows = pd.DataFrame(rows, dtype=object)
    cells = (
        ["" if pd.isna(cell) is True else str(cell).strip() for cell in row] for row in rows.itertuples(False)
    )
    root = path if path.is_dir() else path.parent
    return catalogue_of_rows(f"The reader {name}", root, [*map(str, rows)], enumerate(cells, 1), data, alone)
