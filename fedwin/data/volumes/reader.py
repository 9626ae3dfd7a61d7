"""The one volume reader, for training, prediction and nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedwin.configs.volume_defaults import DATASET_FILE, declared_channels
from fedwin.data.images.reader import unreadable
from fedwin.data.remarks import Flag, Remark
from fedwin.data.volumes.grid import Grid, Scan, check_voxels, oriented, resized, sides
from fedwin.data.volumes.names import is_nifti, parts_of
from fedwin.data.volumes.nifti import read_nifti
from fedwin.data.volumes.series import read_series
from fedwin.data.volumes.steps import VolumeSteps
from fedwin.errors import require_extra
from fedwin.words import counted

MR_PERCENTILES = (0.5, 99.5)  # become 0 and 1
BRIGHTEST = 4.0  # in MRI a small bright lesion lies above 1, and is kept
_AIR, _FAT = -1100, -90  # Hounsfield units, between which much of any CT lies, and next to no MRI
_STRAY = 0.01  # of the voxels
_MOST_MASK_VALUES, _VOXELS_SEEN = 4, 100_000
_IF_4D = (
    "If it is a time series, save one time point; if those are sequences, give mr or ct for each in "
    "data.volumes.channels"
)


@dataclass
class OpenVolume:
    """`values` and `grid` are turned to the standard axes. `stored` is the grid as the file has it."""

    values: Tensor
    grid: Grid
    stored: Grid
    remarks: list[Remark]


def require_libraries() -> None:
    require_extra("volumes", "Reading CT and MRI volumes", "monai", "nibabel")


@contextmanager
def reading(name: str) -> Iterator[None]:
    """Raise whatever goes wrong inside as an `UnreadableImage` of this name."""
    try:
        yield
    except Exception as error:  # decoders raise almost anything on a damaged file
        raise unreadable(name, name, error) from error


def open_volume(path: str, steps: VolumeSteps) -> OpenVolume:
    """Read a volume's channels, at their own spacing and in their own units."""
    require_libraries()
    with reading(path):
        parts, wanted = parts_of(path, len(steps.channels)), [*steps.channels]
        declared = declared_channels(Path(parts[0]).parent.parent)
        if declared not in (None, ["ct" if kind == "ct" else "mr" for kind in wanted]):
            raise ValueError(f"its {DATASET_FILE} calls for data.volumes.channels={_listed(declared or [])}")
        if len(parts) not in (1, len(wanted)):
            raise ValueError(
                f"it has {counted(len(parts), 'file')}, and data.volumes.channels={_listed(wanted)}"
            )
        first, *others = (_open_part(part, wanted, place, len(parts)) for place, part in enumerate(parts))
        for part, other in zip(parts[1:], others, strict=True):
            if not other.grid.matches(first.grid):
                raise ValueError(f"its channel {part} lies on another grid; register the sequences first")
        first.remarks += [remark for other in others for remark in other.remarks]
        if declared or steps.window[0] >= steps.window[1] / 2:  # CT is vouched for, or has no negative value
            first.remarks = [Flag.UNLIKE_CT if one == Flag.NOT_CT else one for one in first.remarks]
        if others:
            first.values = torch.cat([first.values, *(other.values for other in others)])
        if len(first.values) != len(wanted):
            raise ValueError(f"it has one channel, and data.volumes.channels={_listed(wanted)}")
        check_voxels(
            (*steps.resampled(first.grid.shape, first.grid.spacing)[::-1], len(wanted)),
            f"with voxels of {sides(first.grid.spacing[::-1])} mm, it would be resampled to",
            "check its header, or raise data.volumes.spacing",
        )
        return first


def _open_part(path: str, kinds: list[str], place: int, parts: int) -> OpenVolume:
    scan = _scan(path, len(kinds) // parts)
    check_voxels((*scan.values.shape[1:], parts))
    if scan.modality in ("CT", "MR") and (scan.modality == "CT") != (kinds[place] == "ct"):
        raise ValueError(f"it is {scan.modality}, and data.volumes.channels={_listed(kinds)}")
    found: list[Remark] = [] if scan.placed else [Flag.UNPLACED]
    for channel, kind in zip(scan.values, kinds[place:], strict=False):
        if not (finite := np.isfinite(channel)).all():  # some tools write NaN outside the body
            if not finite.any():
                raise ValueError("none of its voxels is a finite number")
            channel[~finite] = channel[finite].min()
            found.append(Flag.NOT_FINITE)
        if kind == "mr" and scan.modality != "MR" and _is_like_ct(channel):
            found.append(Flag.LIKE_CT)
        if kind == "ct" and scan.modality != "CT" and channel.min() >= 0:
            found.append(Flag.NOT_CT)
        if _is_like_mask(channel):
            found.append(Flag.LIKE_A_MASK)
    return OpenVolume(*oriented(torch.from_numpy(scan.values), scan.grid), scan.grid, found)


def _is_like_ct(values: np.ndarray) -> bool:
    return bool(np.count_nonzero((values >= _AIR) & (values <= _FAT)) > _STRAY * values.size)


def _is_like_mask(values: np.ndarray) -> bool:
    seen = np.unique(values.flat[:: values.size // _VOXELS_SEEN + 1])
    return bool(len(seen) <= _MOST_MASK_VALUES and values.min() < values.max())


def _scan(path: str, channels: int) -> Scan:
    if Path(path).is_dir():
        return read_series(path)
    if not is_nifti(path):
        raise ValueError("a volume is a .nii or .nii.gz file, or a folder of DICOM slices")
    return read_nifti(path, channels, _IF_4D)


def as_seen(volume: OpenVolume, steps: VolumeSteps) -> np.ndarray:
    """Return float16 [C, z, y, x] at the network's spacing, from about 0 to 1."""
    values = resized(volume.values, steps.resampled(volume.grid.shape, volume.grid.spacing)).numpy()
    result = np.empty(values.shape, np.float16)
    for place, kind in enumerate(steps.channels):
        result[place] = scaled(values[place], kind, steps)
    return result


def scaled(values: np.ndarray, kind: str, steps: VolumeSteps) -> np.ndarray:
    if kind == "ct":
        (centre, width), top = steps.window, 1.0
        low, high = centre - width / 2, centre + width / 2
    else:
        (low, high), top = np.percentile(values, MR_PERCENTILES).tolist(), BRIGHTEST
        high = high if high > low else float(values.max())
    levels = values - np.float32(low)
    levels /= (high - low) or 1.0
    return levels.clip(0, top, out=levels)


def _listed(kinds: list[str]) -> str:
    return f"[{','.join(kinds)}]"
