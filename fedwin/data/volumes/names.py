"""Which files make up one volume."""

import os
import re
from contextlib import suppress
from pathlib import Path

from fedwin.data.images import dicom
from fedwin.data.listing import Store

CHANNEL_MARK = ";"  # in a path, between the files of several sequences

_NIFTI = re.compile(r"(.*)\.nii(\.gz)?", re.IGNORECASE | re.DOTALL)
_CHANNEL = re.compile(r"(.*)_(\d{4})(\.nii(?:\.gz)?)", re.IGNORECASE | re.DOTALL)  # nnU-Net's names


def is_nifti(name: str) -> bool:
    return bool(_NIFTI.fullmatch(name))


def without_nifti(name: str) -> str:
    return found[1] if (found := _NIFTI.fullmatch(name)) else name


def is_later_channel(path: str, channels: int) -> bool:
    """With one channel, case_0001 is another case."""
    found = _CHANNEL.fullmatch(path) if channels > 1 else None
    return bool(found and int(found[2]) and os.path.exists(f"{found[1]}_0000{found[3]}"))  # noqa: PTH110


def parts_of(path: str, channels: int) -> list[str]:
    """The NIfTI files or series' folders that hold its channels, in order."""
    if not os.path.exists(path):  # noqa: PTH110  (Path.exists raises on a long name)
        return path.split(CHANNEL_MARK)
    parts, found = [path], _CHANNEL.fullmatch(path)
    if found and channels > 1 and not int(found[2]):
        while Path(later := f"{found[1]}_{len(parts):04d}{found[3]}").exists():
            parts.append(later)
    return parts


def files_in(folder: str) -> list[str]:
    with os.scandir(folder) as found:
        return sorted(entry.path for entry in found if entry.is_file() and not entry.name.startswith("."))


def is_slice(path: str) -> bool:
    """DICOM, unless it says that it is something else, such as a report, a dose or an index."""
    try:
        if is_nifti(path) or not dicom.is_dicom(path):
            return False
    except (OSError, ValueError):
        return False
    with suppress(Exception):  # reading its series reports the damage
        kind = dicom.header_of(path, ["Modality"]).file_meta.MediaStorageSOPClassUID
        return "Storage" not in kind.name or "Image Storage" in kind.name
    return True


class VolumeStore(Store):
    """A volume may be many files."""

    def __init__(self, channels: int) -> None:
        self.channels = channels

    def files(self, path: str) -> list[str]:
        try:
            parts = parts_of(path, self.channels)
            return [file for part in parts for file in (files_in(part) if Path(part).is_dir() else [part])]
        except OSError:
            return [path]
