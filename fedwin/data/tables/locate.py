"""From what a manifest's cell says to the file that it means."""

import os
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from fedwin.data.images.reader import VOLUMES_HINT
from fedwin.data.labels import name_key, split_named, tidy
from fedwin.data.layouts.folders import sort_files
from fedwin.data.listing import some
from fedwin.data.walk import CHANNEL_MARK, IMAGE_SUFFIXES, entries, is_folder, stem_of, suffix_of, walk
from fedwin.files import plain_cell

_ABSOLUTE = re.compile(r"/|[A-Za-z]:/")
_NUMBERED = re.compile(r"(.*[^\W\d_])[_ -]?\(?\d+\)?")

Index = dict[str, list[str]]


def _folded(name: str) -> str:
    return unicodedata.normalize("NFC", name).casefold()


def _id_key(name: str) -> str:
    """Return a file's id, in a form that survives a spreadsheet's turning 007 into 7 or 7.0."""
    stem = tidy(_folded(stem_of(name)))
    return stem.lstrip("0") if stem.isdigit() else stem


def _indexed(paths: Iterable[str]) -> Index:
    index: Index = {}
    for path in paths:
        index.setdefault(_id_key(path.rpartition(os.sep)[2]), []).append(path)
    return index


def _closest(name: str, paths: list[str]) -> list[str]:
    """Those whose name is spelt most like `name`. A cell that gives an extension means that kind of file."""
    names = {path: _folded(Path(path).name) for path in paths}
    if (suffix := suffix_of(name)) in IMAGE_SUFFIXES:
        names = {path: found for path, found in names.items() if suffix in found.split(".")[1:]}
    return (
        [path for path, found in names.items() if found == _folded(name)]
        or [path for path, found in names.items() if stem_of(found) == stem_of(_folded(name))]
        or list(names)
    )


class Locator:
    """Finds files under `root`. A search never strays into the folder of another of the `sites`."""

    def __init__(self, root: Path, sites: Iterable[str], *, masks: bool = False, channels: int = 0) -> None:
        """With `channels`, the files are volumes that have so many."""
        self.root, self._masks, self._channels = str(root), masks, channels
        self._root_parts, self._parent = root.parts, str(root.parent)
        self.moved: set[str] = set()  # folders that paths start with, and that are not there
        self._sites = {name_key(site) for site in sites}
        self._folders: dict[str, tuple[dict[str, list[str]], Index]] = {}

    def find(self, cell: str, site: str) -> str:
        """The file's path. Raises `LookupError` with the cause."""
        exact = os.path.normpath(os.path.join(self.root, cell))  # noqa: PTH118  (Path is slow for each row)
        if os.path.isfile(exact):  # noqa: PTH113
            return exact
        if self._channels and not self._masks and CHANNEL_MARK in cell:
            return CHANNEL_MARK.join(self.find(part.strip(), site) for part in cell.split(CHANNEL_MARK))
        text = plain_cell(cell).replace("\\", "/")
        *folders, name = [part for part in text.split("/") if part not in ("", ".")] or [""]
        if _ABSOLUTE.match(text):  # written on another machine: its end may lie under the root
            tails = [folders[start:] for start in range(len(folders))]
            tails += [[]] if folders[-1:] == [Path(self.root).name] else []
            places = [(os.sep, folders), *((self.root, tail) for tail in tails)]
        else:
            places = [(self.root, folders), (self.root, [site, *folders])]
            if folders and (self._root_parts[-1] == folders[0] or name_key(folders[0]) not in self._sites):
                places += self._from_above(folders)
        found = next(filter(None, (self._within(start, below, name) for start, below in places)), [])
        if not found and not folders:
            found = self._anywhere(name, site)
        elif not found and len(folders) > 1 and not _ABSOLUTE.match(text):
            found = self._under_new_name(folders, name)
        if len(found) > 1:
            options = some(os.path.relpath(path, self.root) for path in found)
            raise LookupError(f"{cell} could be {options}. Give its full path.")
        if not found and os.path.isdir(exact):  # noqa: PTH112
            raise LookupError(f"{cell} is a folder. If it is a DICOM series, {VOLUMES_HINT}.")
        if not found:
            raise LookupError(f"the file {cell} is missing from {self.root}.")
        return found[0]

    def _from_above(self, folders: list[str]) -> list[tuple[str, list[str]]]:
        """List the places for a path that starts above the manifest: at its folder's name, or beside it."""
        start = [*map(_folded, folders)]
        repeated = [
            n for n in range(len(folders), 0, -1) if start[:n] == [*map(_folded, self._root_parts[-n:])]
        ]
        return [*((self.root, folders[count:]) for count in repeated), (self._parent, folders)]

    def _under_new_name(self, folders: list[str], name: str) -> list[str]:
        """Seek the file as if the folder that its path starts with were the root, renamed since."""
        top = folders[0]
        if name_key(top) in self._sites or split_named(top) or _folded(top) in self._folder(self.root)[0]:
            return []
        if found := self._within(self.root, folders[1:], name):
            self.moved.add(top)
        return found

    def numbered_after(self, paths: set[str]) -> set[str]:
        """The files beside these whose names only add a number: x_mask_1.png after x_mask.png."""
        stems = {stem_of(path) for path in paths}
        folders = {path.rpartition(os.sep)[0] for path in paths}
        files = (path for folder in folders for same in self._folder(folder)[1].values() for path in same)
        return {path for path in files if (name := _NUMBERED.fullmatch(stem_of(path))) and name[1] in stems}

    def _folder(self, folder: str) -> tuple[dict[str, list[str]], Index]:
        """A folder's subfolders by name, and its files by id."""
        if folder not in self._folders:
            found = entries(folder) if os.access(folder, os.R_OK) else []
            subfolders: dict[str, list[str]] = {}
            for entry in filter(is_folder, found):
                subfolders.setdefault(_folded(entry.name), []).append(entry.name)
            has_series = self._channels and not self._masks
            files = _indexed(entry.path for entry in found if has_series or not is_folder(entry))
            self._folders[folder] = subfolders, files
        return self._folders[folder]

    def _within(self, start: str, folders: list[str], name: str) -> list[str]:
        """Seek the file whatever its case, as on a Windows machine where the manifest was written."""
        for folder in folders:
            if folder != "..":
                names = self._folder(start)[0].get(_folded(folder), [])
                if folder not in names and len(names) != 1:
                    return []
                folder = folder if folder in names else names[0]
            start = os.path.normpath(f"{start.rstrip(os.sep)}{os.sep}{folder}")
        found = self._folder(start)[1].get(_id_key(name), [])
        return [path for path in found if Path(path).name == name] or _closest(name, found)

    @cached_property
    def _everything(self) -> dict[tuple[str, str], list[str]]:
        """Every image, or mask, by (the site whose folder holds it, or ""; its id)."""
        index: dict[tuple[str, str], list[str]] = {}
        root = Path(self.root)
        masks = sort_files(root, Counter(), channels=self._channels)[1] if self._masks else []
        for path in map(str, masks) if self._masks else walk(root, Counter(), channels=self._channels):
            *folders, name = path[len(self.root) :].split(os.sep)  # noqa: PTH206
            owner = next((key for key in map(name_key, folders) if key and key in self._sites), "")
            index.setdefault((owner, _id_key(name)), []).append(path)
        return index

    def _anywhere(self, name: str, site: str) -> list[str]:
        key = _id_key(name)
        return _closest(
            name, self._everything.get((name_key(site), key)) or self._everything.get(("", key), [])
        )
