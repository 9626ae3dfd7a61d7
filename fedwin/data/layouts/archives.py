"""MedMNIST's `.npz` files. Each is one site, and an image's path is `<file>#<split>/<number>`."""

import math
import threading
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import IO

import numpy as np

from fedwin.configs.data_schema import DataConfig
from fedwin.data.cache import Cache, cache_folder, digest
from fedwin.data.fingerprints import file_hashes
from fedwin.data.images.pixels import check_size
from fedwin.data.listing import Catalogue, Listing, Store, text_table
from fedwin.data.tables.sheets import MOST_ROWS
from fedwin.data.walk import entries, suffix_of
from fedwin.errors import UserError
from fedwin.words import counted

_SPLITS = ("train", "val", "test")
_UNPACKING = threading.Lock()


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
