"""Small data sets on disk, for the tests of reading."""

import zlib
from pathlib import Path

import numpy as np
import pydicom
import torch
from PIL import Image

from fedwin.configs.data_schema import DataConfig
from fedwin.data import open_federation
from fedwin.data.augmentation import apply_changes, draw_changes, move_masks
from fedwin.workflows.check import check_data

BUNDLED_DICOM = Path(pydicom.__file__).parent / "data" / "test_files"


def pixels(key, size=16):
    """A smooth colour picture that differs for each key."""
    coarse = np.random.default_rng(zlib.crc32(ascii(key).encode())).integers(0, 256, (4, 4, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((size, size), Image.Resampling.BICUBIC))


def put(root, *names):
    """An image at each relative path, stored as PNG whatever its extension."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels(name)).save(root / name, "PNG")
    return root


def class_folders(root, sites="ab", classes=("benign", "malignant"), each=3):
    return put(root, *(f"{site}/{label}/{n}.png" for site in sites for label in classes for n in range(each)))


def config(path, **keys):
    return DataConfig(path=path and str(path), **{"image_size": 16, "decode_threads": 1, **keys})


def federation(path, *, held_out=(), num_clients=None, **keys):
    return open_federation(config(path, **keys), seed=0, num_clients=num_clients, held_out=list(held_out))


def said(path, *, held_out=(), **keys):
    """The problems and notes of `fedwin.check`, a line each."""
    report = check_data(config(path, **keys), list(held_out))
    return "\n".join(report.problems + report.notes)


def rows(site, root, *columns):
    """Each image's relative path, then the named columns."""
    values = site.table[["path", *columns]].values.tolist()
    return [(Path(path).relative_to(root).as_posix(), *rest) for path, *rest in values]


def everything(opened, root):
    return {name: rows(site, root, "label", "patient", "split") for name, site in opened.train.items()}


def write_manifest(root, *lines):
    (root / "manifest.csv").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return root


def augmented(images, keys, masks=None, seed=0):
    """Images with the changes of a training step and, if there are any, their masks."""
    changes = draw_changes(len(images), keys, torch.Generator().manual_seed(seed))
    changed = apply_changes(torch.as_tensor(images), changes, keys)
    return changed if masks is None else (changed, move_masks(torch.as_tensor(masks), changes, keys))
