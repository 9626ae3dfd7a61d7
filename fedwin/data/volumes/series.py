"""Reading DICOM as a volume: the slices or frames of a series, and with highdicom a segmentation.

A series is stacked here, since SimpleITK would ignore a frame's own rescaling, drop a gantry's tilt, and
take two echoes or two spacings for one even volume.
"""

import itertools
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedwin.data.images import dicom
from fedwin.data.remarks import Flag
from fedwin.data.volumes.grid import FROM_LPS, Grid, Scan, check_voxels
from fedwin.data.walk import files_in, is_slice
from fedwin.errors import require_extra

_SAME_PLACE = 0.01  # mm
_UNEVEN = 0.1  # of a step between slices
_SKIPPING = 1.75  # steps, from which one may skip a slice
_DRIFT = 0.25  # of a step, by which a slice may lie off an even stack
_MEASURED = ("CT", "PT", "NM")  # whose values have a unit, however they are shown
_AIR = -1000  # Hounsfield units
_PLACING = {
    "ImagePositionPatient": "PlanePositionSequence",
    "ImageOrientationPatient": "PlaneOrientationSequence",
    "PixelSpacing": "PixelMeasuresSequence",
}
_CONVERT = "convert it to NIfTI, as with dcm2niix"


class _Slice(NamedTuple):
    file: str
    frame: int
    name: str
    number: int | None  # that of a file with one frame
    position: list[float]
    plane: list[float]  # its two directions, its pixels' height and width, and its rows and columns


def read_series(path: str) -> Scan:
    """Read a folder of slices, or a file of frames. Uneven slices are resampled to their finer spacing."""
    every = _headers(path)
    headers = {file: header for file, header in every.items() if not _is_localiser(header)} or every
    _check_kinds(headers)
    first = next(iter(headers.values()))
    check_voxels((first.Columns, first.Rows, sum(map(dicom.frames_of, headers.values()))))
    slices = _in_order([one for file, header in headers.items() for one in _slices(file, header)])
    grid, planes = _grid(slices)
    scan = Scan(_values(slices, headers).T[None], grid, modality=str(first.get("Modality", "")))
    _settle_shades(scan, first.PhotometricInterpretation == "MONOCHROME1")
    if len(headers) < len(every):
        scan.remarks.append(Flag.LOCALISER)
    if planes is not None:
        scan.values, scan.planes = _evened(scan.values, planes, grid.shape[2]), planes
        scan.remarks.append(Flag.UNEVEN)
    return scan


def _headers(path: str) -> dict[str, Any]:
    """Those of the slices. Reports and plans may lie beside them."""
    files = files_in(path) if Path(path).is_dir() else [path]
    headers = {file: _header(file) for file in filter(is_slice, files)}
    if not headers:
        raise ValueError("it holds no DICOM slice")
    names = {_unnumbered(file) for file in headers}
    for file in files:  # a slice at either end would leave no gap
        if (file.lower().endswith(".dcm") or _unnumbered(file) in names) and not dicom.is_dicom(file):
            raise _damaged(file)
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


def _is_localiser(header: Any) -> bool:
    return bool(re.search("LOCALI[SZ]ER|SCOUT", str(header.get("ImageType")).upper()))


def _check_kinds(headers: dict[str, Any]) -> None:
    series = {header.get("SeriesInstanceUID"): Path(file).name for file, header in headers.items()}
    if len(series) > 1:
        examples = " and ".join([*series.values()][:2])
        raise ValueError(
            f"it holds {len(series)} series, as those of {examples}; give each a folder of its own"
        )
    for file, header in headers.items():
        name = Path(file).name
        if "MOSAIC" in str(header.get("ImageType")).upper():
            raise ValueError(f"{name} is a mosaic, with its slices side by side; {_CONVERT}")
        if not str(header.get("PhotometricInterpretation")).startswith("MONOCHROME"):
            raise ValueError(f"{name} holds colours, and not intensities; export the original series")
        if dicom.frames_of(header) > len(header.get("PerFrameFunctionalGroupsSequence") or [None]):
            raise ValueError(f"{name} has several frames, and does not say where each lies; {_CONVERT}")
    if len({header.PhotometricInterpretation for header in headers.values()}) > 1:
        raise ValueError("some of its slices are MONOCHROME1, and some MONOCHROME2; export it again")


def _slices(file: str, header: Any) -> list[_Slice]:
    found, count = [], dicom.frames_of(header)
    for frame in range(count):
        name = f"frame {frame + 1} of {Path(file).name}" if count > 1 else Path(file).name
        placing = {
            key: dicom.for_frame(header, frame, group).get(key) or header.get(key)
            for key, group in _PLACING.items()
        }
        if missing := [key for key, value in placing.items() if not value]:
            raise ValueError(f"its slice {name} has no {missing[0]}, so its place is unknown")
        position, directions, spacing = placing.values()
        plane = [*directions, *spacing, header.Rows, header.Columns]
        number = header.get("InstanceNumber") if count == 1 else None
        found.append(_Slice(file, frame, name, number, position, plane))
    return found


def _in_order(slices: list[_Slice]) -> list[_Slice]:
    if len(slices) < 2:
        raise ValueError("it holds one slice; a volume needs a folder with all the slices of its series")
    planes = np.array([one.plane for one in slices], float)
    if (odd := np.abs(planes - np.median(planes, axis=0)).max(axis=1) > 1e-3).any():
        raise ValueError(
            f"{slices[odd.argmax()].name} differs from the other slices in its direction or size, "
            "as a localiser does; move it out"
        )
    heights = np.array([one.position for one in slices], float) @ np.cross(planes[0, :3], planes[0, 3:6])
    return [slices[place] for place in np.argsort(heights, kind="stable")]


def _grid(slices: list[_Slice]) -> tuple[Grid, np.ndarray | None]:
    """Return the grid of [column, row, slice] (PS3.3 C.7.6.2.1.1), and where uneven slices lie in it."""
    across, down, (height, width, rows, columns) = np.split(np.array(slices[0].plane, float), [3, 6])
    positions = np.array([one.position for one in slices], float)
    lengths = _checked_steps(slices, np.diff(positions, axis=0))
    shares = np.cumsum([0, *lengths]) / lengths.sum()
    is_even = np.abs(shares * len(lengths) - np.arange(len(slices))).max() < _DRIFT
    gaps = len(lengths) if is_even else round(lengths.sum() / np.sort(lengths)[1])  # one may be a stray
    affine = np.eye(4)
    step = (positions[-1] - positions[0]) / gaps
    affine[:3] = np.column_stack([across * width, down * height, step, positions[0]])
    if np.linalg.matrix_rank(affine[:3, :3]) < 3:
        raise ValueError("its headers give its voxels no size or direction")
    shape = int(columns), int(rows), gaps + 1
    check_voxels(shape, "with even slices, it would be")
    return Grid(shape, FROM_LPS @ affine), None if is_even else shares * gaps


def _checked_steps(slices: list[_Slice], steps: np.ndarray) -> np.ndarray:
    """Return the steps' lengths, unless the slices are no single and whole stack."""

    def pair(at: int) -> str:
        return f"{slices[at].name} and {slices[at + 1].name}"

    lengths = np.linalg.norm(steps, axis=1)
    if lengths[at := int(lengths.argmin())] < _SAME_PLACE:
        raise ValueError(
            f"{pair(at)} lie at one position, as in a time series, several echoes or a copied file; "
            "keep one slice a position"
        )
    directions = steps / lengths[:, None]
    aside = np.linalg.norm(directions - np.median(directions, axis=0), axis=1)
    if aside[at := int(aside.argmax())] > _UNEVEN:
        raise ValueError(f"{pair(at)} are out of line with the others; give each stack a folder of its own")
    if gap := _gap(lengths, [one.number for one in slices]):
        at, usual = gap
        raise ValueError(
            f"a slice is missing: {pair(at)} are {lengths[at]:.3g} mm apart, and others {usual:.3g} mm; "
            "copy the whole series again"
        )
    return lengths


def _gap(lengths: np.ndarray, numbers: list[int | None]) -> tuple[int, float] | None:
    """Find a step that skips slices, with the length of those beside it. A change of spacing is none.

    Such a step is about twice one beside it, or more. It is the longest there and stands alone, or the files'
    numbers jump at it, or its run lies between two of one spacing and the numbers do not vouch for that.
    """
    changes = np.abs(np.diff(lengths)) > _UNEVEN * np.minimum(lengths[1:], lengths[:-1])
    counted = np.diff(np.array(numbers, float))  # NaN where there is no number
    are_counted = ((counted > 0).all() or (counted < 0).all()) and 1 in np.abs(counted)
    for start, end in itertools.pairwise([0, *(np.flatnonzero(changes) + 1).tolist(), len(lengths)]):
        beside = [lengths[at] for at in (start - 1, end) if 0 <= at < len(lengths)]
        if not beside or lengths[start] < _SKIPPING * min(beside):
            continue
        stands_alone = end - start == 1 and lengths[start] > max(beside)
        interrupts = len(beside) == 2 and max(beside) < (1 + _UNEVEN) * min(beside)
        if stands_alone or (abs(counted[start]) > 1 if are_counted else interrupts):
            return start, min(beside)
    return None


def _values(slices: list[_Slice], headers: dict[str, Any]) -> np.ndarray:
    """Return [slice, row, column], with NaN for padding."""
    places = {(one.file, one.frame): place for place, one in enumerate(slices)}
    values = np.empty((len(slices), *map(int, slices[0].plane[-2:])), np.float32)
    for file, header in headers.items():
        try:
            for frame, measured in enumerate(dicom.measured_frames(file, header)):
                values[places[file, frame]] = measured
        except Exception as error:  # decoders raise almost anything on a damaged file
            raise ValueError(f"its slice {Path(file).name} is truncated or unreadable ({error})") from error
    return values


def _settle_shades(scan: Scan, is_negative: bool) -> None:
    """Make high values the bright ones, and give padding the darkest."""
    values, padding = scan.values, np.isnan(scan.values)
    if padding.all():
        raise ValueError("all its pixels are padding")
    low, high = np.nanmin(values), np.nanmax(values)
    if is_negative and scan.modality in _MEASURED:
        scan.remarks.append(Flag.SHOWN_NEGATIVE)
    elif is_negative:
        np.subtract(low + high, values, out=values)
    values[padding] = min(low, _AIR) if scan.modality == "CT" else low


def _evened(values: np.ndarray, planes: np.ndarray, count: int) -> np.ndarray:
    """Interpolate linearly between the slices of [1, column, row, slice], which lie at `planes`."""
    even = np.empty((*values.shape[:3], count), np.float32, order="F")
    for place, between in enumerate(np.interp(range(count), planes, range(len(planes))).tolist()):
        below = min(int(between), len(planes) - 2)
        share = between - below
        even[..., place] = (1 - share) * values[..., below] + share * values[..., below + 1]
    return even


def read_segmentation(path: str, image: Grid) -> Scan:
    """Read a DICOM segmentation of `image`. A voxel has its segment's number, and the later segment wins."""
    require_extra("volumes", "Reading DICOM segmentations", "highdicom")
    import highdicom

    header = _header(path)
    try:
        stored = highdicom.seg.Segmentation.from_dataset(_spaced(path, header, image), copy=False)
        geometry = stored.get_volume_geometry()
    except (AttributeError, TypeError, LookupError, RuntimeError) as error:
        raise ValueError(f"it is a damaged or incomplete segmentation ({error}); export it again") from error
    if geometry is None:
        raise ValueError("its frames form no even, upright stack; convert it to NIfTI, as with dcmqi")
    check_voxels(geometry.spatial_shape[::-1])
    values, names = np.zeros(geometry.spatial_shape, np.float32), {}
    for number in sorted(stored.segment_numbers):
        values[stored.get_volume(segment_numbers=[number]).array[..., 0] >= 0.5] = number  # or a fraction
        names[int(number)] = str(stored.get_segment_description(number).segment_label)
    affine = FROM_LPS @ geometry.affine[:, [2, 1, 0, 3]]
    return Scan(values.T[None], Grid(values.shape[::-1], affine), modality="SEG", segments=names)


def _spaced(path: str, header: Any, image: Grid) -> Any:
    """Read a segmentation whole, and give it its image's spacing if its frames fit that.

    Empty frames are left out of the file, so without a spacing two lesions would be taken for neighbours.
    """
    import pydicom
    from pydicom.pixels.utils import get_expected_length

    check_voxels((header.Columns, header.Rows, dicom.frames_of(header) // 8))  # a voxel may be one bit
    whole = pydicom.dcmread(path)
    is_plain = not whole.file_meta.TransferSyntaxUID.is_compressed
    if len(whole.get("PixelData") or b"") < (get_expected_length(whole) if is_plain else 1):
        raise ValueError("it is truncated; copy it again")
    slices = _slices(path, header)
    normal = FROM_LPS[:3, :3] @ np.cross(*np.reshape(np.array(slices[0].plane[:6], float), (2, 3)))
    step = float(np.abs(normal @ image.affine[:3, :3]).max())
    heights = np.array([one.position for one in slices], float) @ FROM_LPS[:3, :3] @ normal
    counts = (heights - heights.min()) / step
    if np.abs(counts - counts.round()).max() < _UNEVEN:
        for frame in range(len(slices)):
            measures = dicom.for_frame(whole, frame, "PixelMeasuresSequence")
            measures.SpacingBetweenSlices = measures.get("SpacingBetweenSlices") or round(step, 6)
    return whole
