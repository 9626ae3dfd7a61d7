"""Public data sets, as their archives unpack.

An image's path is `<file>#<split>/<number>` in MedMNIST's `.npz` files, each of which is one site.
"""

import glob
import math
import re
import threading
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pandas as pd

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, Stamp, cache_folder, digest, file_hashes
from fedwin.data.images.pixels import check_size
from fedwin.data.labels import name_key, tidy
from fedwin.data.layouts.folders import federation_catalogue, read_folders, read_mask_folders, read_tree
from fedwin.data.listing import Catalogue, Listing, Passed, Store, passed_over, some, text_table
from fedwin.data.tables.columns import heading_key
from fedwin.data.tables.manifest import catalogue_of_rows
from fedwin.data.tables.sheets import MOST_ROWS, Row, open_sheet
from fedwin.data.walk import entries, inside, is_folder, suffix_of, walk
from fedwin.errors import UserError, raise_problems
from fedwin.files import open_regular
from fedwin.words import counted

_SPLITS = ("train", "val", "test")
_UNPACKING = threading.Lock()

SEVERITIES = 5
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
_PIXELS = 3 * 32 * 32

QUERY, GALLERY = "query", "bounding_box_test"
JUNK = -1

_NAME = re.compile(r"(-1|[0-9]{1,9})_c([0-9]{1,4})")

_CAMELYON_COLUMNS = ("patient", "node", "x_coord", "y_coord", "tumor", "slide", "center", "split")
_PACS_CLASSES = ("dog", "elephant", "giraffe", "guitar", "horse", "house", "person")
_PACS_LIST = re.compile(r"(.+)_(train|crossval|test)_kfold\.txt")


@contextmanager
def _array(file: str, name: str) -> Iterator[tuple[IO[bytes], tuple[int, ...], np.dtype]]:
    """A stream at an array's first value, with its shape and type. Nothing is unpickled."""
    try:
        with zipfile.ZipFile(file) as archive, archive.open(f"{name}.npy") as stream:
            old = np.lib.format.read_magic(stream) == (1, 0)
            read_header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
            shape, fortran, dtype = read_header(stream)
            if fortran or dtype.kind not in "biuf" or not shape or shape[0] > MOST_ROWS:
                raise ValueError(f"it must hold at most {MOST_ROWS:,} rows of plain numbers, in C order")
            yield stream, shape, dtype
    except UserError:
        raise
    except KeyError as error:
        raise UserError(f"{file} has no array {name}, so it is not a MedMNIST file.") from error
    except (OSError, ValueError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise UserError(f"{file}: the array {name} cannot be read: {error}.") from error


@lru_cache(maxsize=8)
def _unpacked(file: str, split: str, content: str, folder: str | None) -> np.ndarray:
    """A compressed array can only be read from its start, so it goes through the cache as it is."""
    with _array(file, f"{split}_images") as (stream, (count, *shape), _):

        def next_image(_: int) -> np.ndarray:
            return np.frombuffer(stream.read(math.prod(shape)), np.uint8).reshape(shape)

        slot, title = digest([file, split]), f"Unpacking {Path(file).name}"
        return Cache(folder, threads=1).get(slot, content, count, tuple(shape), next_image, title).pixels


@dataclass
class _Archive(Store):
    file: str
    cache: str | None

    @cached_property
    def _content(self) -> str:
        index = cache_folder(self.cache) / f"{digest([self.file])[:32]}-files.json"
        return file_hashes([self.file], index)[self.file]

    def fetch(self, path: str) -> np.ndarray:
        split, number = path.rpartition("#")[2].split("/")
        with _UNPACKING:
            return _unpacked(self.file, split, self._content, self.cache)[int(number)]

    def files(self, path: str) -> list[str]:
        return [self.file]


def _labels(file: str, split: str, findings: list[str]) -> np.ndarray:
    """[N, columns], checked against the images' header."""
    with _array(file, f"{split}_images") as (_, shape, dtype):
        if dtype != np.uint8 or len(shape) < 3 or shape[3:] not in ((), (3,)):
            raise ValueError(f"it holds {dtype} {shape}, not uint8 2D images [N, H, W] or [N, H, W, 3]")
        check_size(shape[2], shape[1])
    with _array(file, f"{split}_labels") as (stream, (count, *rest), dtype):
        width = math.prod(rest)
        if count != shape[0]:
            raise ValueError(f"it has {counted(count, 'row')} for {counted(shape[0], 'image')}")
        if width != max(1, len(findings)):
            raise ValueError(f"it has {width} columns. With several, data.findings must name each, in order")
        labels = np.frombuffer(stream.read(count * width * dtype.itemsize), dtype).reshape(count, width)
        if (labels != labels.round()).any() or (findings and not np.isin(labels, (-1, 0, 1)).all()):
            raise ValueError("classes must be whole numbers, and findings 1, 0 or -1")
    return labels.astype(np.int64)


def _listing(file: str, data: DataConfig) -> Listing:
    labels = {split: _labels(file, split, data.findings) for split in _SPLITS}
    values = np.concatenate(list(labels.values()))
    columns = {
        "path": [f"{file}#{split}/{row:07d}" for split in _SPLITS for row in range(len(labels[split]))],
        "split": [split for split in _SPLITS for _ in labels[split]],
    }
    if not data.findings:
        columns["label"] = values[:, 0].astype(str).tolist()
    table = text_table(columns)
    for place, finding in enumerate(data.findings):
        table[finding] = values[:, place]
    return Listing(table, store=_Archive(file, data.cache))


def read_medmnist(path: Path, data: DataConfig) -> Catalogue:
    files = [path] if path.is_file() else [Path(e.path) for e in entries(path) if suffix_of(e.name) == "npz"]
    if not files:
        raise UserError(f"{path} holds no .npz file, which data.layout=medmnist needs.")
    return Catalogue({file.stem: _listing(str(file), data) for file in files})


@lru_cache(maxsize=8)
def _records(file: str, stamp: Stamp) -> np.ndarray:
    """A row an image: its label, after a coarse one in CIFAR-100, then its three planes."""
    width = _PIXELS + (1 if "batch" in Path(file).name else 2)
    if stamp.size <= 0 or stamp.size % width:
        raise UserError(f"{file} is damaged: its size is not a multiple of {width} bytes.")
    return np.memmap(file, np.uint8, "r").reshape(-1, width)


@dataclass
class _Batches(Store):
    """An image's path is `<file>#<number>`."""

    stamps: dict[str, Stamp]

    def fetch(self, path: str) -> np.ndarray:
        file, _, row = path.rpartition("#")
        return np.array(
            _records(file, self.stamps[file])[int(row), -_PIXELS:].reshape(3, 32, 32).transpose(1, 2, 0)
        )

    def files(self, path: str) -> list[str]:
        return [path.rpartition("#")[0]]


def read_cifar(root: Path) -> Catalogue:
    """One site, whose validation images are the test set."""
    train = [*sorted(root.glob("data_batch_?.bin")), *root.glob("train.bin")]
    test = [*root.glob("test_batch.bin"), *root.glob("test.bin")]
    if not train:
        raise UserError(
            f"{root} holds no data_batch_1.bin or train.bin. Unpack CIFAR's binary version: the Python "
            "version is a pickle, which could run code."
        )
    stamps = {str(file): Stamp.of(str(file)) for file in (*train, *test)}
    columns: dict[str, list[str]] = {"path": [], "label": [], "split": []}
    for file, stamp in stamps.items():
        labels = _records(file, stamp)[:, -_PIXELS - 1]
        columns["path"] += [f"{file}#{row:05d}" for row in range(len(labels))]
        columns["label"] += map(str, labels.tolist())
        columns["split"] += ["val" if Path(file) in test else "train"] * len(labels)
    return Catalogue({"cifar": Listing(text_table(columns), store=_Batches(stamps))})


@dataclass(frozen=True)
class Corrupted:
    """Each array holds the test images once for each severity, the mildest first."""

    folder: Path
    labels: np.ndarray
    images: dict[str, np.ndarray]  # by corruption, memory-mapped


def corrupted_folder(root: Path) -> Path:
    return inside(root, "cifar-10-c", "cifar-100-c")


def read_corrupted(root: Path) -> Corrupted:
    """The standard corruptions that are there. The four extra ones do not count towards the mean."""
    folder = corrupted_folder(root)
    labels = _mapped(folder / "labels.npy")
    if labels.ndim != 1 or labels.dtype.kind not in "iu" or not len(labels) or len(labels) % SEVERITIES:
        raise UserError(
            f"{folder / 'labels.npy'} must list whole numbers for each of {SEVERITIES} severities."
        )
    images = {name: _mapped(file) for name in CORRUPTIONS if (file := folder / f"{name}.npy").exists()}
    if not images:
        raise UserError(f"{folder} holds none of {', '.join(f'{name}.npy' for name in CORRUPTIONS[:3])}, ...")
    for name, array in images.items():
        if array.dtype != np.uint8 or array.ndim != 4 or (len(array), array.shape[3]) != (len(labels), 3):
            raise UserError(
                f"{folder / name}.npy holds {array.dtype} {list(array.shape)}, "
                f"not uint8 [{len(labels)}, height, width, 3]."
            )
    return Corrupted(folder, np.array(labels, np.int64), images)


def _mapped(file: Path) -> np.ndarray:
    try:
        open_regular(file).close()  # NumPy would wait for ever on a pipe
        array = np.load(file, mmap_mode="r", allow_pickle=False)
    except OSError as error:
        raise UserError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, EOFError) as error:
        raise UserError(f"{file} is damaged, or not an array of numbers.") from error
    if not isinstance(array, np.ndarray):
        raise UserError(f"{file} is an archive, not one array.")
    return array


class Sighting(NamedTuple):
    path: str
    person: int
    camera: int


def people_folder(root: Path) -> Path:
    return inside(root, "market1501", "market-1501-v15.09.15", "cuhk03-np", "detected")


def sightings(folder: Path) -> list[Sighting]:
    """In order of name, without the junk detections. Person 0 is background, and stays as a distractor."""
    if not folder.is_dir():
        raise UserError(f"{folder} is missing, which the layout of Market-1501 needs.")
    names = {path: _NAME.match(Path(path).name) for path in walk(folder, Counter())}
    raise_problems("These are not named <person>_c<camera>...", (path for path in names if not names[path]))
    found = [Sighting(path, int(name[1]), int(name[2])) for path, name in names.items() if name]
    if not (found := [one for one in found if one.person != JUNK]):
        raise UserError(f"{folder} holds no image of a person.")
    return found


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
