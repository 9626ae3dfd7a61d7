"""Reading a volume's file: NIfTI, Analyze and MGH with nibabel, and NRRD and MetaImage with SimpleITK."""

import gzip
import itertools
import math
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from fedwin.data.remarks import Flag
from fedwin.data.volumes.grid import FROM_LPS, Grid, Scan, check_voxels, sides
from fedwin.data.volumes.headers import META_IMAGE, NRRD, check_header, is_whole, pair_of
from fedwin.errors import require_extra

_MILLIMETRES = {1: 1000.0, 3: 0.001}  # in a metre and a micron, by the header's code
_GZIP, _LONGEST_HEADER = b"\x1f\x8b", 540
_LONGEST_FOOTER = 1 << 20
_MGH, _MGH_PLACED = b"\0\0\0\1", slice(28, 30)  # its version, and the flag that it has an orientation
_QUATERNION, _ROUNDED = ("quatern_b", "quatern_c", "quatern_d"), 1.01  # and the longest that is mended
_SAME_AFFINE = 0.5  # of a voxel: a qform is less exact than an sform

_DAMAGED = "it is truncated or damaged; copy it again"
_NO_INTENSITIES = "it holds colours, complex numbers or nothing, and not intensities"


def read_file(path: str, channels: int, if_4d: str) -> Scan:
    """Read a file, which may have a fourth axis only if that is as long as `channels`.

    `if_4d` is the remedy. The layers of a segmentation by 3D Slicer are joined.
    """
    read = _with_itk if path.lower().endswith((*NRRD, *META_IMAGE)) else _with_nibabel
    return read(path, channels, if_4d)


def _check_shape(shape: Sequence[int], channels: int, if_4d: str) -> None:
    if math.prod(shape[3:]) not in (1, channels):
        raise ValueError(f"it is 4D ({sides(shape)}). {if_4d}")
    check_voxels(shape)
    if min(shape, default=0) < 1:
        raise ValueError(_NO_INTENSITIES)


def _is_usable(affine: np.ndarray) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _grid(shape: Sequence[int], affine: np.ndarray) -> Grid:
    if not _is_usable(affine):
        raise ValueError("its affine gives its voxels no size or direction; export it again")
    return Grid((*shape, 1, 1)[:3], affine)


@contextmanager
def _unpacked(path: str) -> Iterator[Any]:
    """Open a file by its content, since browsers unpack a .nii.gz and keep its name."""
    from nibabel.spatialimages import HeaderDataError

    if not Path(path).is_file():
        raise ValueError("it is missing, or no file")
    with Path(path).open("rb") as stored:
        try:
            is_packed = stored.peek(3).startswith(_GZIP + b"\x08")
            yield gzip.GzipFile(fileobj=stored) if is_packed else stored
        except (HeaderDataError, OSError, EOFError, KeyError, zlib.error) as error:
            raise ValueError(_DAMAGED) from error


def header_of(path: str) -> tuple[Any, bool]:
    """Return nibabel's header of a file, and whether it says how the voxels lie in the patient."""
    import nibabel
    from nibabel.freesurfer.mghformat import MGHHeader

    named, voxels = pair_of(path)
    with _unpacked(named) as file:
        start = file.read(_LONGEST_HEADER)
        for kind in (nibabel.Nifti1Header, nibabel.Nifti2Header):
            if kind.may_contain_header(start):
                header = kind(start[: kind.sizeof_hdr])
                length = math.hypot(*(header[key] for key in _QUATERNION))
                for key in _QUATERNION if 1 < length < _ROUNDED else ():
                    header[key] = float(header[key]) / length
                return header, bool(header["sform_code"] or header["qform_code"])
        if named != voxels and nibabel.Spm2AnalyzeHeader.may_contain_header(start):
            return nibabel.Spm2AnalyzeHeader(start[: nibabel.Spm2AnalyzeHeader.sizeof_hdr]), False
        if start.startswith(_MGH) and len(start) > MGHHeader.template_dtype.itemsize:
            return MGHHeader(start), any(start[_MGH_PLACED])
    raise ValueError("it is empty, truncated or not NIfTI, Analyze or MGH; copy it again")


def _with_nibabel(path: str, channels: int, if_4d: str) -> Scan:
    from nibabel.arrayproxy import ArrayProxy

    header, placed = header_of(path)
    shape = tuple(map(int, header.get_data_shape()))
    unit = _MILLIMETRES.get(int(header.get("xyzt_units", 0)) & 7, 1.0)
    to_mm = np.diag([unit, unit, unit, 1])
    try:
        affine = to_mm @ header.get_best_affine()
    except ValueError as error:
        raise ValueError("its qform is no rotation, and it has no sform; export it again") from error
    grid = _grid(shape, affine)
    _check_shape(shape, channels, if_4d)
    if header.get_data_dtype().kind not in "buif":
        raise ValueError(_NO_INTENSITIES)
    with _unpacked(pair_of(path)[1]) as file:
        voxels = ArrayProxy(file, header, mmap=False)
        values = np.asarray(voxels, np.float32).reshape(*grid.shape, -1)
        file.read(_LONGEST_FOOTER)  # nibabel stops before gzip's checksum
    scan = Scan(np.moveaxis(values, -1, 0), grid, [] if placed else [Flag.UNPLACED])
    scan.scaling = float(voxels.slope), float(voxels.inter)
    if header.get("sform_code") and header.get("qform_code"):
        with suppress(ValueError):  # a qform that cannot be used contradicts nothing
            qform = _grid(shape, to_mm @ header.get_qform())
            if not qform.matches(grid, _SAME_AFFINE):
                scan.qform = qform
                scan.remarks.append(Flag.TWO_AFFINES)
    return scan


def _with_itk(path: str, channels: int, if_4d: str) -> Scan:
    require_extra("volumes", "Reading NRRD and MetaImage", "SimpleITK")
    import SimpleITK

    check_header(path)
    if path.encode(errors="ignore").decode() != path:  # SimpleITK would abort the process
        raise ValueError("its path is not UTF-8; rename it")
    reader: Any = SimpleITK.ImageFileReader()
    is_nrrd = path.lower().endswith(NRRD)
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(path)
    try:
        reader.ReadImageInformation()
        keys = {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}
        size, parts = reader.GetSize(), reader.GetNumberOfComponents()
        shape = (*size, *[1] * (3 - len(size)), *([parts] if parts > 1 else []))
        _check_shape(shape, math.prod(shape[3:]) if "Segment0_ID" in keys else channels, if_4d)
        image = reader.Execute()
    except RuntimeError as error:
        raise ValueError(_DAMAGED) from error
    stored: np.ndarray = SimpleITK.GetArrayViewFromImage(image)
    if not (is_nrrd or is_whole(path, stored.nbytes)):
        raise ValueError(_DAMAGED)
    if stored.dtype.kind not in "buif":
        raise ValueError(_NO_INTENSITIES)
    axes, affine = min(len(size), 3), np.eye(4)
    steps = np.reshape(image.GetDirection(), (len(size), -1)) * image.GetSpacing()
    affine[:axes, :axes], affine[:axes, 3] = steps[:axes, :axes], image.GetOrigin()[:axes]
    grid = _grid(shape, FROM_LPS @ affine)
    layers = np.moveaxis(stored, -1, 0) if parts > 1 else stored
    layers = layers.reshape(-1, *grid.shape[::-1]).transpose(0, 3, 2, 1)
    values, names = _joined(layers, keys) if "Segment0_ID" in keys else (layers.astype(np.float32), {})
    return Scan(values, grid, [Flag.UNPLACED] if is_nrrd and "NRRD_space" not in keys else [], segments=names)


def _joined(layers: np.ndarray, keys: dict[str, str]) -> tuple[np.ndarray, dict[int, str]]:
    """Return Slicer's segments as one layer, in which the later one wins, and the name of each value.

    Segments keep their values, unless those repeat in several layers. Then they are counted from 1.
    """
    listed = [*itertools.takewhile(lambda place: f"Segment{place}_ID" in keys, itertools.count())]
    labels = [int(keys.get(f"Segment{place}_LabelValue", 1)) for place in listed]
    numbers = labels if len({*labels}) == len(labels) else [place + 1 for place in listed]
    values, names = np.zeros((1, *layers.shape[1:]), np.float32), {}
    for place, label, number in zip(listed, labels, numbers, strict=True):
        layer = int(keys.get(f"Segment{place}_Layer", place if len(layers) > 1 else 0))
        if layer not in range(len(layers)):
            raise ValueError(f"a segment lies in layer {layer}, which it lacks; save it again")
        values[0, layers[layer] == label] = number
        names[number] = keys.get(f"Segment{place}_Name", "")
    return values, names
