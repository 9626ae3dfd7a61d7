"""CIFAR-10 and CIFAR-100 in their binary version, and their corrupted test sets."""

from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

import numpy as np

from fedwin.data.fingerprints import Stamp
from fedwin.data.listing import Catalogue, Listing, Store, text_table
from fedwin.data.walk import inside
from fedwin.errors import UserError
from fedwin.files import open_regular

SEVERITIES = 5
CORRUPTIONS = (
    *("gaussian_noise", "shot_noise", "impulse_noise"),
    *("defocus_blur", "glass_blur", "motion_blur", "zoom_blur"),
    *("snow", "frost", "fog", "brightness"),
    *("contrast", "elastic_transform", "pixelate", "jpeg_compression"),
)
_PIXELS = 3 * 32 * 32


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
