"""Telling from files' names that the data are volumes, and the defaults that then change."""

import itertools
import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedwin.configs.data_schema import MOST_MASK_CLASSES
from fedwin.errors import UserError, os_errors
from fedwin.files import read_small
from fedwin.trees import Tree

DATASET_FILE = "dataset.json"  # of the Medical Segmentation Decathlon and nnU-Net

_NIFTI = re.compile(r"\.nii\b", re.IGNORECASE)
_PICTURE = re.compile(r"\.(jpe?g|png|tiff?|bmp|p[pgbn]m|webp|gif|jp2|dcm|dicom|ima)\b", re.IGNORECASE)
_FILES_SEEN, _MANIFEST_BYTES = 500, 1 << 16


def for_volumes(keys: Tree, *, masks: bool) -> Tree:
    """Return the dotted defaults for volumes if the dotted `keys` ask for those, or name NIfTI files."""
    held_out = [*map(str, keys["held_out"])] if isinstance(keys.get("held_out"), list) else []
    paths = [
        Path(os.path.expanduser(value))  # noqa: PTH111  (Path.expanduser raises on "~name")
        for key, value in keys.items()
        if (found := re.fullmatch(r"data\.(?:sites\.([^.]+)\.)?path", key))
        and found[1] not in held_out
        and isinstance(value, str)
        and value
    ]
    enabled = keys.get("data.volumes.enabled")
    if not (any(map(_holds_nifti, paths)) if enabled is None else enabled):
        return {}
    declared = (declared_channels(folder) for path in paths for folder in _site_folders(path, held_out))
    channels = keys.get("data.volumes.channels") or next(filter(None, declared), ["mr"])
    defaults: Tree = {"data.volumes.enabled": True, "data.volumes.channels": channels}
    if masks:
        defaults["train.epochs"] = 4  # an epoch takes one patch of each volume
    else:
        defaults["data.volumes.patch"] = [64, 64, 32]
    if keys.get("model._target_") or keys.get("model.name", "unet") not in ("unet", "small"):
        defaults["data.volumes.shrink_patch"] = False  # MONAI's networks take only multiples of their strides
    if isinstance(channels, list) and "ct" in channels:  # a Hounsfield unit is the same at every hospital
        defaults |= {f"data.augment.{key}": 0.05 for key in ("brightness", "contrast", "second_gamma")}
        defaults["data.augment.channel_gain"] = 0.0
    return defaults


def declared_channels(folder: Path) -> list[str] | None:
    """Return the kind of each channel by the folder's `dataset.json`, if it has one that names them."""
    stored = _dataset(folder)
    with suppress(ValueError, TypeError, AttributeError):
        names = stored.get("channel_names") or stored.get("modality")
        return ["ct" if names[key].strip().lower() == "ct" else "mr" for key in sorted(names, key=int)]
    return None


def declared_void(folder: Path) -> int | None:
    """Return the mask value that the folder's `dataset.json` says to ignore."""
    stored = _dataset(folder)
    with suppress(ValueError, TypeError, KeyError, OverflowError):
        return min(int(stored["labels"]["ignore"]), MOST_MASK_CLASSES)
    return None


def _dataset(folder: Path) -> Any:
    path, remedy = folder / DATASET_FILE, "Copy it again, or remove it."
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises where it may not look)
        return {}
    with os_errors(f"Cannot read {path}", remedy):
        content = read_small(path)
    try:
        return json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UserError(f"{path} is damaged: it is not JSON. {remedy}") from error


def _site_folders(path: Path, held_out: Collection[str]) -> list[Path]:
    unseen = {name.casefold() for name in held_out}
    with suppress(OSError):
        return [path, *sorted(one for one in path.iterdir() if one.name.casefold() not in unseen)]
    return []


def _holds_nifti(path: Path) -> bool:
    """Whether most of the first files that a manifest or a folder names are NIfTI."""
    with suppress(OSError):
        manifest = next(filter(Path.is_file, (path, path / "manifest.csv", path / "manifest.tsv")), None)
        if manifest and manifest.suffix.lower() != ".xlsx":
            with manifest.open("rb") as file:
                names = file.read(_MANIFEST_BYTES).replace(b"\0", b"").decode("latin-1")  # ASCII will do
        else:
            names = "\n".join(itertools.islice(_file_names(path.parent if manifest else path), _FILES_SEEN))
        return len(_NIFTI.findall(names)) > len(_PICTURE.findall(names))
    return False


def _file_names(root: Path) -> Iterator[str]:
    for _, folders, files in itertools.islice(os.walk(root, followlinks=True), _FILES_SEEN):
        folders[:] = sorted(name for name in folders if not name.startswith("."))
        yield from sorted(files)
