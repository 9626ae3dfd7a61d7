"""Reading a volume and its masks, from NIfTI files or from a folder of DICOM slices."""

import gzip
import io
import math
import re
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedwin.configs.data_schema import MOST_MASK_CLASSES
from fedwin.configs.defaults import DATASET_FILE, declared_channels
from fedwin.data.images import dicom
from fedwin.data.images.reader import unreadable
from fedwin.data.listing import SEPARATOR, some
from fedwin.data.remarks import Flag, Remark
from fedwin.data.volumes.grid import (
    Grid,
    Scan,
    Shape,
    VolumeSteps,
    check_voxels,
    moved,
    oriented,
    resized,
    sides,
)
from fedwin.data.walk import files_in, is_nifti, is_slice, parts_of
from fedwin.errors import require_extra
from fedwin.words import counted

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micron, by the header's code
_GZIP, _LONGEST_HEADER = b"\x1f\x8b", 540

_FROM_LPS = np.diag([-1.0, -1, 1, 1])
_SAME_PLACE = 0.01  # mm
_UNEVEN = 0.1  # of the usual step between slices

MR_PERCENTILES = (0.5, 99.5)  # become 0 and 1
BRIGHTEST = 4.0  # in MRI a small bright lesion lies above 1, and is kept
_AIR, _FAT = -1100, -90  # Hounsfield units, between which much of any CT lies, and next to no MRI
_STRAY = 0.01  # of the voxels
_MOST_MASK_VALUES, _VOXELS_SEEN = 4, 100_000
_IF_4D = (
    "If it is a time series, save one time point; if those are sequences, give mr or ct for each in "
    "data.volumes.channels"
)

_MOST_OUTSIDE = 0.01  # of a mask's structure
_VOXELS_TRIED = 10_000


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    """With its header read, and nothing else. Browsers unpack a .nii.gz and keep its name."""
    import nibabel
    from nibabel.spatialimages import HeaderDataError

    if not Path(path).is_file():
        raise ValueError("it is missing, or no file")
    with Path(path).open("rb") as stored:
        file = gzip.GzipFile(fileobj=stored) if stored.peek(2).startswith(_GZIP) else stored
        try:
            start = file.read(_LONGEST_HEADER)
            kinds = nibabel.Nifti1Image, nibabel.Nifti2Image
            kind = next((kind for kind in kinds if kind.header_class.may_contain_header(start)), None)
            if kind is None:
                raise ValueError("it is empty, truncated or not NIfTI; copy it again")
            yield kind.from_file_map(kind.make_file_map({"image": file}), mmap=False)
        except (HeaderDataError, OSError, EOFError, zlib.error) as error:
            raise ValueError("it is truncated or damaged; copy it again") from error


def _grid(image: Any) -> Grid:
    affine = np.array(image.affine, np.float64)
    affine[:3] *= _MILLIMETRES.get(int(image.header["xyzt_units"]) & 7, 1.0)
    if not (np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3):
        raise ValueError("its affine gives its voxels no size or direction; export it again")
    shape: Shape = (*map(int, image.shape), 1, 1)[:3]
    return Grid(shape, affine)


def read_nifti(path: str, channels: int, if_4d: str) -> Scan:
    """The file may have a fourth axis only if that is as long as `channels`. `if_4d` is the remedy."""
    with _opened(path) as image:
        grid, frames = _grid(image), math.prod(map(int, image.shape[3:]))
        if frames not in (1, channels):
            raise ValueError(f"it is 4D ({sides(image.shape)}). {if_4d}")
        check_voxels(image.shape)
        if image.get_data_dtype().kind not in "buif" or min(image.shape) < 1:
            raise ValueError("it holds colours, complex numbers or nothing, and not intensities")
        values = image.get_fdata(dtype=np.float32).reshape(*grid.shape, frames)
        image.file_map["image"].fileobj.read(1)  # nibabel stops before gzip's checksum
    placed = bool(image.header["sform_code"] or image.header["qform_code"])
    return Scan(np.moveaxis(values, -1, 0), grid, placed)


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
        with _opened(like) as source:
            image = type(source)(mask, None)
        placing = ("pixdim", "xyzt_units", "qform_code", "sform_code", "quatern_", "qoffset_", "srow_")
        for key in (key for key in source.header if key.startswith(placing)):
            image.header[key] = source.header[key]
    content = io.BytesIO()
    with gzip.GzipFile(fileobj=content, mode="wb", compresslevel=3, mtime=0) as file:
        image.to_stream(file)
    return content.getvalue()


def read_series(folder: str) -> Scan:
    headers = _headers(folder)
    first = next(iter(headers.values()))
    check_voxels((first.Columns, first.Rows, len(headers)))
    files, grid = _arranged(headers)
    values = np.empty((len(files), first.Rows, first.Columns), np.float32)
    for place, file in enumerate(files):
        try:
            values[place] = dicom.measured_values(file, headers[file])
        except Exception as error:  # decoders raise almost anything on a damaged file
            raise ValueError(f"its slice {Path(file).name} is truncated or unreadable ({error})") from error
    return Scan(values.T[None], grid, modality=str(first.get("Modality", "")))


def _headers(folder: str) -> dict[str, Any]:
    """Those of the slices. Reports and plans may lie beside them."""
    files = files_in(folder)
    headers = {file: _header(file) for file in filter(is_slice, files)}
    if not headers:
        raise ValueError("it is a folder with no DICOM slice in it")
    series = {header.get("SeriesInstanceUID"): Path(file).name for file, header in headers.items()}
    if len(series) > 1:
        examples = " and ".join([*series.values()][:2])
        raise ValueError(
            f"it holds {len(series)} series, as those of {examples}; give each a folder of its own"
        )
    names = {_unnumbered(file) for file in headers}
    for file in files:  # a slice at either end would leave no gap
        if (file.lower().endswith(".dcm") or _unnumbered(file) in names) and not dicom.is_dicom(file):
            raise _damaged(file)
    for file, header in headers.items():
        name = Path(file).name
        if int(header.get("NumberOfFrames") or 1) > 1 or header.get("SamplesPerPixel", 1) > 1:
            raise ValueError(f"{name} has several frames or colours; convert it to NIfTI, as with dcm2niix")
        for key in ("ImagePositionPatient", "ImageOrientationPatient", "PixelSpacing"):
            if not header.get(key):
                raise ValueError(f"its slice {name} has no {key}, so its place is unknown")
    return headers


def _header(file: str) -> Any:
    try:
        if (header := dicom.header_of(file)).get("Rows") and header.get("Columns"):
            return header
    except Exception as error:  # as in decoding
        raise _damaged(file) from error
    raise _damaged(file)


def _damaged(file: str) -> ValueError:
    return ValueError(f"its slice {Path(file).name} is truncated or damaged; copy it again")


def _unnumbered(file: str) -> str:
    return re.sub(r"\d+", "0", Path(file).name)


def _arranged(headers: dict[str, Any]) -> tuple[list[str], Grid]:
    """The files in order, and the grid of [column, row, slice] (PS3.3 C.7.6.2.1.1)."""
    files = list(headers)
    planes = np.array(
        [[*h.ImageOrientationPatient, *h.PixelSpacing, h.Rows, h.Columns] for h in headers.values()], float
    )
    if (odd := np.abs(planes - np.median(planes, axis=0)).max(axis=1) > 1e-3).any():
        raise ValueError(
            f"{Path(files[odd.argmax()]).name} differs from the other slices in its direction or size, "
            "as a localiser does; move it out"
        )
    across, down, (height, width, rows, columns) = np.split(planes[0], [3, 6])
    positions = np.array([header.ImagePositionPatient for header in headers.values()], float)
    order = np.argsort(positions @ np.cross(across, down), kind="stable")
    files, positions = [files[place] for place in order], positions[order]
    if len(files) < 2:
        raise ValueError("it holds one slice; a volume needs a folder with all the slices of its series")
    _check_steps([Path(file).name for file in files], np.diff(positions, axis=0))
    affine = np.eye(4)
    step = (positions[-1] - positions[0]) / (len(files) - 1)
    affine[:3] = np.column_stack([across * width, down * height, step, positions[0]])
    if np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError("its headers give its voxels no size or direction")
    return files, Grid((int(columns), int(rows), len(files)), _FROM_LPS @ affine)


def _check_steps(names: list[str], steps: np.ndarray) -> None:
    lengths = np.linalg.norm(steps, axis=1)
    if lengths[at := int(lengths.argmin())] < _SAME_PLACE:
        raise ValueError(
            f"{names[at]} and {names[at + 1]} lie at one position, as in a time series, several echoes or a "
            "copied file; keep one slice a position"
        )
    usual = np.argsort(lengths)[(len(lengths) - 1) // 2]
    away = np.linalg.norm(steps - steps[usual], axis=1)
    if away[at := int(away.argmax())] > _UNEVEN * lengths[usual]:
        raise ValueError(
            f"a slice is missing, or their spacing changes: {names[at]} and {names[at + 1]} are "
            f"{lengths[at]:.3g} mm apart, and others {lengths[usual]:.3g} mm"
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


def read_mask(cell: str, image: OpenVolume, meaning: Mapping[int, int]) -> tuple[np.ndarray, list[Remark]]:
    """Return uint8 [z, y, x], and remarks on it. Where several masks overlap, the highest class wins."""
    found: list[Remark] = []
    joined = np.zeros(image.grid.shape, np.uint8)
    for path in cell.split(SEPARATOR):
        with reading(f"The mask {path}"):
            np.maximum(joined, _on_image(path, image, meaning, found), out=joined)
    return joined, found


def _on_image(path: str, image: OpenVolume, meaning: Mapping[int, int], found: list[Remark]) -> np.ndarray:
    if not is_nifti(path):
        raise ValueError("a volume's mask is a .nii or .nii.gz file")
    scan = read_nifti(path, 1, "A mask holds one class number for each voxel")
    classes, grid = oriented(torch.from_numpy(_classes(scan.values, meaning)), scan.grid)
    if grid.matches(image.grid):
        return classes[0].numpy()
    differs = f"it lies on another grid ({_described(scan.grid)}) than its image ({_described(image.stored)})"
    remedy = "save it with its image's affine"
    if not scan.placed or Flag.UNPLACED in image.remarks or _is_blank(scan.grid) or _is_blank(image.stored):
        raise ValueError(f"{differs}, and one of the two has no place in the patient; {remedy}")
    if (share := _share_outside(classes[0].numpy(), grid, image.grid)) > _MOST_OUTSIDE:
        raise ValueError(f"{differs}, with {share:.0%} of its structure outside the image; {remedy}")
    found.append(Flag.RESAMPLED)
    return moved(classes, grid, image.grid, "nearest")[0].byte().numpy()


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


def _classes(values: np.ndarray, meaning: Mapping[int, int]) -> np.ndarray:
    values[np.isnan(values)] = 0  # as SPM marks the background
    stored = np.unique(values[values != 0])
    if not (np.abs(stored - np.rint(stored)) < 0.01).all():
        raise ValueError("its values are not whole numbers; resample masks by nearest neighbour")
    numbers = sorted({*map(round, stored.tolist())})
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
