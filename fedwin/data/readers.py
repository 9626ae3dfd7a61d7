"""Choosing the reader for `data.path`."""

from pathlib import Path

from fedwin.configs.data_schema import DataConfig
from fedwin.data.folders import read_folders
from fedwin.data.listing import Catalogue
from fedwin.data.manifest import read_manifest
from fedwin.data.walk import absolute, entries
from fedwin.errors import UserError

_MANIFESTS = ("manifest.csv", "manifest.tsv", "manifest.xlsx")


def read_catalogue(data: DataConfig, alone: str | None = None) -> Catalogue:
    """The sites at `data.path`. With `alone`, data that name no site are the site of that name."""
    if not data.path:
        raise UserError("data.path is empty. Name a folder or a manifest.")
    path = absolute(data.path)
    if not path.exists():
        raise UserError(f"data.path={data.path} does not exist.")
    if path.is_file():
        return read_manifest(path, data, alone)
    manifests = [Path(entry.path) for entry in entries(path) if entry.name.lower() in _MANIFESTS]
    if data.layout == "auto" and manifests:
        if len(manifests) > 1:
            raise UserError(f"{path} holds {' and '.join(m.name for m in manifests)}. Name one as data.path.")
        return read_manifest(manifests[0], data, alone)
    if data.findings:
        raise UserError(f"data.findings names a manifest's columns, and {path} is read as class folders.")
    return read_folders(path, alone, guess=data.layout == "auto")
