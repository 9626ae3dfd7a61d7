"""Reading `<site>/<class>/<image>`, with or without a train/val/test level."""

import os
import sys
from collections import Counter
from pathlib import Path

from fedwin.data.labels import name_key, split_named
from fedwin.data.listing import Catalogue, Listing, OneSiteError, Passed, passed_over, some, text_table
from fedwin.data.walk import walk
from fedwin.errors import UserError

_PLAIN_FOLDERS = frozenset({"image", "images", "img", "imgs", "dicom", "png", "jpg"})

Tree = dict[tuple[str, ...], list[str]]  # the folders below some root: the images directly in them


def read_tree(root: Path, passed: Passed, channels: int = 0) -> Tree:
    tree: Tree = {}
    start = len(str(root).rstrip(os.sep)) + 1
    for path in walk(root, passed, channels=channels):
        tree.setdefault(tuple(path[start:].split(os.sep)[:-1]), []).append(path)  # noqa: PTH206
    if not tree:
        raise UserError(" ".join([f"{root} holds no images, and no manifest.csv.", *passed_over(passed)]))
    return tree


def branch(tree: Tree, name: str) -> Tree:
    return {folders[1:]: paths for folders, paths in tree.items() if folders[:1] == (name,)}


def _class_and_split(folders: tuple[str, ...], only_splits: bool) -> tuple[str, str]:
    """A split's folder lies above or below the class's. Beside other classes, `test` is a class."""
    if folders and (split := split_named(folders[0])) and (len(folders) > 1 or only_splits):
        return (folders[1] if len(folders) > 1 else ""), split
    if len(folders) > 1 and (split := split_named(folders[1])):
        return folders[0], split
    return (folders[0] if folders else ""), ""


def _labelled(tree: Tree) -> dict[tuple[str, ...], tuple[str, str]]:
    only_splits = all(split_named(folders[0]) for folders in tree if folders)
    return {folders: _class_and_split(folders, only_splits) for folders in tree}


def site_listing(tree: Tree) -> Listing:
    """One site's tree of class folders."""
    columns: dict[str, list[str]] = {"path": [], "label": [], "split": []}
    problems = []
    labelled = _labelled(tree)
    in_splits = {label for label, split in labelled.values() if split}
    for folders, (label, split) in labelled.items():
        if not split and len(folders) > 1 and folders[1] in in_splits and label not in in_splits:
            cause = f"is under {label!r}, which holds class folders but is not train, val or test."
            problems += [f"{path} {cause}" for path in tree[folders]]
        elif label.strip():
            columns["path"] += tree[folders]
            columns["label"] += [sys.intern(label)] * len(tree[folders])
            columns["split"] += [split] * len(tree[folders])
        else:
            problems += [f"{path} is in no class folder, so it has no label." for path in tree[folders]]
    return Listing(text_table(columns), problems=problems)


def federation_catalogue(root: Path, tree: Tree) -> Catalogue:
    """A tree with a folder for each site."""
    names = sorted({folders[0] for folders in tree if folders})
    sites = {name: site_listing(branch(tree, name)) for name in names}
    labels = {name_key(label) for site in sites.values() for label in set(site.table["label"])}
    if labels <= _PLAIN_FOLDERS or all(split_named(name) for name in names):
        example = next(iter(tree.values()))[0]
        raise OneSiteError(
            f"{root} is not laid out as <site>/<class>/<image>: it holds {Path(example).relative_to(root)}. "
            "Name the folder that holds the sites' folders, or a manifest."
        )
    first: dict[str, str] = {}
    for name in names:
        if (other := first.setdefault(name_key(name), name)) != name:
            raise UserError(f"{root} holds both {other!r} and {name!r}. Merge them, or rename one.")
    loose = [Path(path).name for path in tree.get((), [])]
    return Catalogue(
        sites, notes=[f"passed over images in no site's folder: {some(loose)}."] if loose else []
    )


def _holds_sites(tree: Tree) -> bool:
    """Whether the top folders hold no images themselves, and have subfolders' names in common."""
    owners: dict[str, set[str]] = {}
    for folders in filter(None, tree):
        inner = [name_key(name) for name in folders[1:] if not split_named(name)]
        if split_named(folders[0]) or not inner:
            return False
        if inner[0] not in _PLAIN_FOLDERS:
            owners.setdefault(inner[0], set()).add(folders[0])
    return any(len(tops) > 1 for tops in owners.values())


def unlabelled_catalogue(root: Path, alone: str | None, channels: int = 0) -> Catalogue:
    """Folders whose files' names give the labels: `<site>/<image>`, at any depth."""
    passed: Passed = Counter()
    columns: dict[str, dict[str, list[str]]] = {}
    tree = read_tree(root, passed, channels)
    is_own = alone is not None and not any(folders[:1] == (alone,) for folders in tree)
    for folders, paths in tree.items():
        if alone is None and (not folders or split_named(folders[0])):
            raise OneSiteError(
                f"{root} is not laid out as <site>/<image>: it holds {Path(paths[0]).relative_to(root)}. "
                "Name the folder that holds the sites' folders, or a manifest."
            )
        site = columns.setdefault(
            str(alone) if is_own or not folders else folders[0], {"path": [], "split": []}
        )
        site["path"] += paths
        site["split"] += [next(filter(None, map(split_named, folders)), "")] * len(paths)
    return Catalogue(
        {name: Listing(text_table(own)) for name, own in columns.items()}, notes=passed_over(passed)
    )


def read_folders(root: Path, alone: str | None, *, guess: bool = True, channels: int = 0) -> Catalogue:
    """Read a federation's folder or, with `alone`, the folder of the site of that name.

    Unless `guess` is off, a federation's folder given for one site is still read as sites.
    """
    passed: Passed = Counter()
    tree = read_tree(root, passed, channels)
    if alone is None or (guess and _holds_sites(tree)):
        catalogue = federation_catalogue(root, tree)
    else:
        catalogue = Catalogue({alone: site_listing(tree)})
    catalogue.notes += passed_over(passed)
    return catalogue
