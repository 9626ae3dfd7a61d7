"""Reading a volume's channels and its masks, whatever their formats, onto one grid."""

import gzip
import io
import itertools
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from fedwin.configs.data_schema import MOST_MASK_CLASSES
from fedwin.configs.declared import DATASET_FILE, Declared, kinds_of
from fedwin.data.images import dicom
from fedwin.data.images.reader import unreadable
from fedwin.data.labels import name_key
from fedwin.data.listing import SEPARATOR, some
from fedwin.data.remarks import Flag, Remark, Segment
from fedwin.data.volumes.files import header_of, read_file
from fedwin.data.volumes.grid import Grid, Scan, VolumeSteps, check_voxels, moved, oriented, resized, sides
from fedwin.data.volumes.series import read_segmentation, read_series
from fedwin.data.walk import CONTOURS, FORMATS, channel_names, holds_voxels, parts_of
from fedwin.errors import require_extra
from fedwin.words import counted

MR_PERCENTILES = (0.5, 99.5)  # become 0 and 1
BRIGHTEST = 4.0  # in MRI a small bright lesion lies above 1, and is kept
_AIR, _FAT = -1100, -90  # Hounsfield units, between which much of any CT lies, and next to no MRI
_DENSEST, _FLAT = 4000, 0.05  # Hounsfield units above any tissue's, and a share of the window
_STRAY = 0.01  # of the voxels
_MOST_MASK_VALUES, _VOXELS_SEEN = 4, 100_000
_IF_4D = (
    "If it is a time series, save one time point; if those are sequences, give mr or ct for each in "
    "data.volumes.channels"
)

_MOST_OUTSIDE = 0.01  # of a mask's structure
_VOXELS_TRIED = 10_000
_WHOLE, _MOST_ROUNDING = 0.01, 0.3  # how far a class may lie from its number, and in a file with a slope
_UNNAMED = re.compile(r"(segment|label)?[_ -]*\d*", re.IGNORECASE)


def mask_file(mask: np.ndarray, affine: np.ndarray, like: str | None) -> bytes:
    """A .nii.gz of classes with this affine, or the very transforms and units of the NIfTI file `like`."""
    import nibabel

    if like is None:
        image = nibabel.Nifti1Image(mask, None)
        image.set_sform(affine, "scanner")
        image.set_qform(affine, "scanner")
        if not np.allclose(image.get_qform(), affine, atol=1e-2):  # it cannot hold a gantry's tilt
            image.set_qform(None)
        image.header.set_xyzt_units("mm")
    else:  # and none of its texts, which may name the patient
        source = header_of(like)[0]
        kind = nibabel.Nifti2Image if isinstance(source, nibabel.Nifti2Header) else nibabel.Nifti1Image
        image = kind(mask, None)
        placing = ("pixdim", "xyzt_units", "qform_code", "sform_code", "quatern_", "qoffset_", "srow_")
        for key in (key for key in source if key.startswith(placing)):
            image.header[key] = source[key]
    content = io.BytesIO()
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=3, mtime=0) as file:
        image.to_stream(file)
    return content.getvalue()


@dataclass
class OpenVolume:
    """`values` and `grid` are turned to the standard axes. `stored` is the grid as the file has it."""

    values: Tensor
    grid: Grid
    stored: Grid
    remarks: list[Remark]
    qform: Grid | None  # this and `planes` are those of `Scan`
    planes: np.ndarray | None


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
        declared = Declared.above(parts[0])
        kinds = kinds_of(channel_names(parts, declared)) if declared.channels else []
        if kinds and (len(kinds) != len(wanted) or ("ct", "mr") in zip(kinds, wanted, strict=True)):
            raise ValueError(
                f"its {DATASET_FILE} calls for data.volumes.channels={_listed(kinds)}, "
                "or for other in the place of a ct that is none"
            )
        if len(parts) not in (1, len(wanted)):
            raise ValueError(
                f"it has {counted(len(parts), 'file')}, and data.volumes.channels={_listed(wanted)}"
            )
        first, *others = (_open_part(part, steps, place, len(parts)) for place, part in enumerate(parts))
        for part, other in zip(parts[1:], others, strict=True):
            if not other.grid.matches(first.grid):
                raise ValueError(f"its channel {part} lies on another grid; register the sequences first")
        first.remarks += [remark for other in others for remark in other.remarks]
        is_vouched_for = kinds and ("mr", "ct") not in zip(kinds, wanted, strict=True)
        if is_vouched_for or steps.window[0] >= steps.window[1] / 2:  # or the window has no negative value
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


def _open_part(path: str, steps: VolumeSteps, place: int, parts: int) -> OpenVolume:
    kinds = [*steps.channels]
    scan = _scan(path, len(kinds) // parts)
    check_voxels((*scan.values.shape[1:], parts))
    if scan.modality in ("CT", "MR") and (scan.modality == "CT") != (kinds[place] == "ct"):
        raise ValueError(f"it is {scan.modality}, and data.volumes.channels={_listed(kinds)}")
    found = scan.remarks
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
        elif kind == "ct" and scan.modality != "CT" and _is_like_pet(channel, steps.window[1]):
            found.append(Flag.UNLIKE_CT)
        if _is_like_mask(channel):
            found.append(Flag.LIKE_A_MASK)
    values, grid = oriented(torch.from_numpy(scan.values), scan.grid)
    return OpenVolume(values, grid, scan.grid, found, scan.qform, scan.planes)


def _is_like_pet(values: np.ndarray, width: float) -> bool:
    """Whether it has neither air nor fat, and a window of this width leaves it flat or far overexposed."""
    if values.min() <= _FAT:
        return False
    low, high = np.percentile(values, MR_PERCENTILES)
    return bool(high - low < _FLAT * width or high > _DENSEST)


def _is_like_ct(values: np.ndarray) -> bool:
    return bool(np.count_nonzero((values >= _AIR) & (values <= _FAT)) > _STRAY * values.size)


def _is_like_mask(values: np.ndarray) -> bool:
    seen = np.unique(values.flat[:: values.size // _VOXELS_SEEN + 1])
    return bool(len(seen) <= _MOST_MASK_VALUES and values.min() < values.max())


def _scan(path: str, channels: int) -> Scan:
    if holds_voxels(path):
        return read_file(path, channels, _IF_4D)
    if not (Path(path).is_dir() or dicom.is_dicom(path)):
        raise ValueError(f"a volume is a file of {FORMATS}, or a DICOM series")
    return read_series(path)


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


def read_mask(cell: str, image: OpenVolume, meaning: Mapping[int, int]) -> tuple[np.ndarray, list[Remark]]:
    """Return uint8 [z, y, x], and remarks on it. Where several masks overlap, the highest class wins."""
    found: list[Remark] = []
    joined = np.zeros(image.grid.shape, np.uint8)
    for path in cell.split(SEPARATOR):
        with reading(f"The mask {path}"):
            np.maximum(joined, _on_image(path, image, meaning, found), out=joined)
    return joined, found


def _mask_scan(path: str, image: OpenVolume) -> Scan:
    if holds_voxels(path):
        return read_file(path, 1, "A mask holds one class number for each voxel")
    kind = "" if Path(path).is_dir() or not dicom.is_dicom(path) else dicom.kind_of(path)
    if kind == dicom.STRUCTURE_SET:
        raise ValueError(f"it is one of those {CONTOURS}")
    if kind not in dicom.SEGMENTATIONS:
        raise ValueError(f"a volume's mask is a file of {FORMATS}, or a DICOM segmentation")
    return read_segmentation(path, image.stored)


def _on_image(path: str, image: OpenVolume, meaning: Mapping[int, int], found: list[Remark]) -> np.ndarray:
    scan = _mask_scan(path, image)
    if scan.segments:
        found += _number_segments(scan, Declared.above(path))
    if scan.qform:
        found.append(Flag.TWO_AFFINES)
    classes = torch.from_numpy(_classes(scan, meaning))
    stored = _voxel_for_voxel(classes, scan, image)
    if stored is not None:
        return oriented(stored, image.stored)[0][0].numpy()
    classes, grid = oriented(classes, scan.grid)
    differs = f"it lies on another grid ({_described(scan.grid)}) than its image ({_described(image.stored)})"
    remedy = "save it with its image's affine"
    is_blank = not scan.segments and (_is_blank(scan.grid) or _is_blank(image.stored))
    if is_blank or Flag.UNPLACED in (*scan.remarks, *image.remarks):
        raise ValueError(f"{differs}, and one of the two has no place in the patient; {remedy}")
    if (share := _share_outside(classes[0].numpy(), grid, image.grid)) > _MOST_OUTSIDE:
        raise ValueError(f"{differs}, with {share:.0%} of its structure outside the image; {remedy}")
    if not (scan.segments and grid.is_cut_from(image.grid)):
        found.append(Flag.RESAMPLED)
    if image.planes is None or scan.modality != "SEG":
        return moved(classes, grid, image.grid, "nearest")[0].byte().numpy()
    drawn = moved(classes, grid, image.stored, "nearest")[..., image.planes.round().astype(int)]
    return oriented(_spread(drawn, image.planes), image.stored)[0][0].byte().numpy()


def _voxel_for_voxel(classes: Tensor, scan: Scan, image: OpenVolume) -> Tensor | None:
    """Return the mask in its image's stored order, if it was drawn on the image's own voxels.

    Some tools place a file by its qform, and converters stack an uneven series as if it were even.
    """
    pairs = itertools.product(
        filter(None, (scan.grid, scan.qform)), filter(None, (image.stored, image.qform))
    )
    planes = None if scan.modality == "SEG" else image.planes
    for own, its in sorted(pairs, key=lambda pair: not pair[0].matches(pair[1])):  # a mirrored box fits too
        turned, grid = oriented(classes, own, its.axes)
        if grid.matches(its):
            return turned
        if planes is not None and grid.shape == (*its.shape[:2], len(planes)):
            return _spread(turned, planes)
    return None


def _spread(classes: Tensor, planes: np.ndarray) -> Tensor:
    """From the slices of an uneven series to the even ones, each of which takes the nearest."""
    even = np.arange(round(planes[-1]) + 1)
    return classes[..., np.abs(even[:, None] - planes).argmin(axis=1)]


def _number_segments(scan: Scan, declared: Declared) -> list[Remark]:
    """Give each segment the value that `declared` has for its name, and return names and values."""
    labels = {name_key(name): values[0] for name, values in declared.labels.items() if len(values) == 1}
    stored, found = scan.values.copy(), list[Remark]()
    for value, name in scan.segments.items():
        number = labels.get(name_key(name), value)
        if name_key(name) not in labels and number in labels.values() and not _UNNAMED.fullmatch(name):
            raise ValueError(
                f"its segment {name!r} is not among the labels of its {DATASET_FILE}; name it there"
            )
        scan.values[stored == value] = number
        found += [] if _UNNAMED.fullmatch(name) else [Segment(name, number)]
    return found


def _is_blank(grid: Grid) -> bool:
    """Whether the affine is `np.eye(4)`, as a script leaves it that saves a bare array."""
    return bool(np.array_equal(np.abs(grid.affine), np.eye(4)))


def _described(grid: Grid) -> str:
    return f"{sides(grid.shape)} voxels of {sides(grid.spacing)} mm, {grid.axes}"


def _share_outside(classes: np.ndarray, grid: Grid, image: Grid) -> float:
    marked = np.flatnonzero(classes)
    voxels = np.column_stack(np.unravel_index(marked[:: len(marked) // _VOXELS_TRIED + 1], classes.shape))
    places = grid.indices_in(image, voxels)
    outside = ((places < -1) | (places > np.array(image.shape))).any(axis=1)
    return float(outside.mean()) if len(marked) else 0.0


def _classes(scan: Scan, meaning: Mapping[int, int]) -> np.ndarray:
    values, (slope, intercept) = scan.values, scan.scaling
    values[np.isnan(values)] = 0  # as SPM marks the background
    stored = np.unique(values[values != 0])
    nearest = np.rint(stored)
    is_scaled = scan.scaling != (1, 0)
    are_rounded = is_scaled and len({*nearest}) == len(stored)  # and not blended: a class has one value
    within = max(_WHOLE, min(abs(slope), _MOST_ROUNDING) if are_rounded else 0)
    are_whole = (np.abs(stored - nearest) < within).all()
    if is_scaled and not (are_whole and (meaning or (nearest >= 0).all())):
        raise ValueError(
            f"with its header's slope of {slope:.3g} and intercept of {intercept:.3g}, its values are not "
            "whole numbers from 0; save its classes with no scaling"
        )
    if not are_whole:
        raise ValueError("its values are not whole numbers; resample masks by nearest neighbour")
    numbers = sorted({*map(round, stored.tolist())} - {0})
    if not meaning:
        meaning = {255: 1} if numbers == [255] else {number: number for number in range(MOST_MASK_CLASSES)}
    if unknown := [number for number in numbers if number and number not in meaning]:
        raise ValueError(
            f"it holds the unknown values {some(map(str, unknown))}; "
            "give each its class in data.mask_values, or null for void"
        )
    whole, classes = np.rint(values, out=values), np.zeros_like(values, np.uint8)
    for number in {0, *numbers}:
        classes[whole == number] = meaning.get(number, 0)
    return classes
