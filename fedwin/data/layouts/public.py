"""Public data sets, as their archives unpack."""

import glob
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import pandas as pd

from fedwin.configs.data_schema import DataConfig
from fedwin.data.labels import name_key, tidy
from fedwin.data.layouts.archives import read_medmnist
from fedwin.data.layouts.cifar import read_cifar
from fedwin.data.layouts.folders import federation_catalogue, read_folders, read_tree
from fedwin.data.layouts.market1501 import Sighting, people_folder, sightings
from fedwin.data.layouts.mask_folders import read_mask_folders
from fedwin.data.listing import Catalogue, Listing, Passed, passed_over, some, text_table
from fedwin.data.tables.headings import heading_key
from fedwin.data.tables.manifest import catalogue_of_rows
from fedwin.data.tables.sheets import Row, open_sheet
from fedwin.data.walk import entries, inside, is_folder
from fedwin.errors import UserError, raise_problems

_CAMELYON_COLUMNS = ("patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split")
_PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
_PACS_LIST = re.compile(r"(.+)_(train|crossval|test)_kfold\.txt")


def _camelyon17(root: Path, data: DataConfig) -> Catalogue:
    root = inside(root, "camelyon17_v1.0")
    file, wanted = root / "metadata.csv", [heading_key(name) for name in _CAMELYON_COLUMNS]
    sheet = open_sheet(
        file, lambda row: len(set(map(heading_key, row)) & {*wanted}), sheet=None, encoding=None
    )
    found = [heading_key(heading) for heading in sheet.header]
    missing = [name for name, key in zip(_CAMELYON_COLUMNS, wanted, strict=True) if key not in found]
    if missing:
        raise UserError(f"{file} is not Camelyon17-WILDS's: it lacks the columns {', '.join(missing)}.")
    places = [found.index(key) for key in wanted]

    def rows() -> Iterator[Row]:
        for number, cells in sheet.rows:
            values = (tidy(cells[place]) if place < len(cells) else "" for place in places)
            patient, node, x, y, tumor, slide, center, split = values
            patient = patient.zfill(3)
            name = f"patient_{patient}_node_{node}"
            path = f"patches/{name}/patch_{name}_x_{x}_y_{y}.png"
            label = {"0": "normal", "1": "tumor"}.get(tumor, "")
            split = {"0": "train", "1": "val"}.get(split, split)
            yield number, [path, center and f"center_{center}", label, patient, split, slide]

    header = ["path", "site", "label", "patient", "split", "slide"]
    return catalogue_of_rows(str(file), root, header, rows(), data, None)


def _pacs_rows(file: Path, domain: str, split: str) -> list[Row]:
    """Read a list, whose class numbers must agree with the images' folders. Some copies count from 0."""
    try:
        lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    except OSError as error:
        raise UserError(f"{file} cannot be read: {error.strerror}.") from error
    rows, offsets = [], {}
    for number, line in enumerate(lines, 1):
        if line.strip():
            parts = re.fullmatch(r"(.*?([^/\\]+)[/\\][^/\\]+?)\s+(\d)", line.strip())
            if not parts or parts[2] not in _PACS_CLASSES:
                raise UserError(f"{file}, row {number} is not `<domain>/<class>/<image> <label>`.")
            offsets[number] = int(parts[3]) - _PACS_CLASSES.index(parts[2])
            rows.append((number, [parts[1], domain, parts[2], split]))
    first = 0 if list(offsets.values()).count(0) > len(offsets) / 2 else 1
    wrong = (f"row {number}" for number, offset in offsets.items() if offset != first)
    raise_problems(f"{file} has labels that disagree with the images' folders", wrong)
    return rows


def _pacs(root: Path, data: DataConfig) -> Catalogue:
    top = inside(root, "pacs")
    images = inside(top, "kfold", "images")
    lists: dict[str, dict[str, Path]] = {}
    for folder in filter(Path.is_dir, (images.parent / "splits", top / "splits", top, images)):
        for entry in entries(folder):
            if name := _PACS_LIST.fullmatch(entry.name):
                lists.setdefault(name[1], {})[name[2]] = Path(entry.path)
    if not lists:
        return read_folders(images, None)
    catalogue, header = Catalogue({}), ["path", "site", "label", "split"]
    for domain, files in lists.items():
        if "train" in files:  # the test list is train plus crossval
            files = {split: file for split, file in files.items() if split != "test"}
        else:
            files = {"": files.get("test") or files["crossval"]}
        parts = []
        for split, file in files.items():
            rows = _pacs_rows(file, domain, split)
            parts.append(catalogue_of_rows(str(file), images, header, rows, data, None).sites[domain])
        table = pd.concat([part.table for part in parts], ignore_index=True)
        catalogue.sites[domain] = Listing(table, problems=[text for part in parts for text in part.problems])
    unlisted = [e.name for e in entries(images) if is_folder(e) and e.name not in (*lists, "splits")]
    catalogue.notes += [f"passed over the folder {name}, which has no list." for name in unlisted]
    return catalogue


def _vlcs(root: Path, data: DataConfig) -> Catalogue:
    """A domain's `full` repeats its `train` and `crossval`, so it is read only where they are absent."""
    root, passed = inside(root, "vlcs"), Passed()
    tree = read_tree(root, passed)
    with_train = {folders[0] for folders in tree if folders[1:2] == ("train",)}
    for folders in [folders for folders in tree if folders[1:2] == ("full",)]:
        paths = tree.pop(folders)
        if folders[0] in with_train:
            passed["images in `full`, which repeats `train` and `crossval`", ""] += len(paths)
        else:
            tree[folders[0], "train", *folders[2:]] = paths
    return replace(federation_catalogue(root, tree), notes=passed_over(passed))


def _office_home(root: Path, data: DataConfig) -> Catalogue:
    """Domains are named as in `real_world`, whichever packaging it is."""
    catalogue = read_folders(
        inside(root, "officehomedataset_10072016", "office_home", "office_home_dg"), None
    )
    return replace(catalogue, sites={name_key(n).replace(" ", "_"): s for n, s in catalogue.sites.items()})


def _digits_dg(root: Path, data: DataConfig) -> Catalogue:
    return read_folders(inside(root, "digits_dg"), None)


def _dofe(root: Path, data: DataConfig) -> Catalogue:
    """Read the crops in `ROIs`, as its makers do. Some copies have the whole photographs beside them."""
    root = inside(root, "fundus")
    folders = [folder for rois in root.glob("*/*/ROIs") for folder in rois.parent.iterdir() if folder != rois]
    whole = [glob.escape(folder.relative_to(root).as_posix()) for folder in folders if folder.is_dir()]
    catalogue = read_mask_folders(root, None, data, unused=whole)
    if whole:
        catalogue.notes.append(f"passed over what lies beside ROIs: {some(sorted(whole))}.")
    return catalogue


def _cifar(root: Path, data: DataConfig) -> Catalogue:
    return read_cifar(inside(root, "cifar-10-batches-bin", "cifar-100-binary"))


def _market1501(root: Path, data: DataConfig) -> Catalogue:
    """The training images: a camera is a site, and a person a class."""
    cameras: dict[int, list[Sighting]] = {}
    for one in sightings(people_folder(root) / "bounding_box_train"):
        cameras.setdefault(one.camera, []).append(one)
    tables = {
        f"camera_{camera}": text_table(
            {"path": [s.path for s in seen], "label": [str(s.person) for s in seen]}
        )
        for camera, seen in cameras.items()
    }
    return Catalogue({name: Listing(table) for name, table in tables.items()})


PUBLIC_LAYOUTS: dict[str, Callable[[Path, DataConfig], Catalogue]] = {
    "camelyon17": _camelyon17,
    "pacs": _pacs,
    "vlcs": _vlcs,
    "office_home": _office_home,
    "digits_dg": _digits_dg,
    "medmnist": read_medmnist,
    "dofe": _dofe,
    "cifar": _cifar,
    "market1501": _market1501,
}
