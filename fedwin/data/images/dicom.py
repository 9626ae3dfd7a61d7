"""DICOM files, shown as a viewer would show them. pydicom is imported on first use."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from fedwin.data.images.pixels import Opened, Window, check_size, scaled
from fedwin.data.remarks import Flag, Remark

HEAD_BYTES = 132
_BULK, _REACH = (0.5, 99.5), 0.25  # percentiles, and the share of their span by which a stray lies beyond

SEGMENTATIONS = ("1.2.840.10008.5.1.4.1.1.66.4", "1.2.840.10008.5.1.4.1.1.66.7")  # the second: label maps
STRUCTURE_SET = "1.2.840.10008.5.1.4.1.1.481.3"

File = str | os.PathLike[str]


def starts_as_dicom(head: bytes) -> bool:
    """By the standard preamble or, in old files without one, by a first tag of group 2 or 8."""
    if head[128:132] == b"DICM":
        return True
    return len(head) == HEAD_BYTES and head[:2] in (b"\x02\0", b"\x08\0") and head[2] < 0x20 and not head[3]


def is_dicom(path: File) -> bool:
    mode = os.stat(path).st_mode  # noqa: PTH116
    if not (stat.S_ISREG(mode) or stat.S_ISDIR(mode)):  # opening a pipe would wait for ever
        raise ValueError("it is a pipe or a device, not a file")
    with open(path, "rb", buffering=0) as file:  # noqa: PTH123  (a Path for every image is measurably slow)
        return starts_as_dicom(file.read(HEAD_BYTES))


def header_of(path: File, tags: list[str] | None = None) -> Any:
    import pydicom

    return pydicom.dcmread(os.fspath(path), stop_before_pixels=True, force=True, specific_tags=tags)


def text_of(path: File, keyword: str) -> str:
    """A header's value, or "" where the file has none or is not readable DICOM."""
    try:
        return str(header_of(path, [keyword]).get(keyword) or "").strip() if is_dicom(path) else ""
    except Exception:  # decoding the file reports the damage
        return ""


def kind_of(path: File) -> Any:
    """Return the UID of a file's SOP class, or "" where it gives none or is not readable DICOM."""
    from pydicom.errors import InvalidDicomError
    from pydicom.filereader import read_file_meta_info

    with suppress(Exception):  # decoding the file reports the damage
        try:
            return read_file_meta_info(Path(path)).MediaStorageSOPClassUID if is_dicom(path) else ""
        except InvalidDicomError:  # it has no preamble
            return header_of(path, ["Modality"]).file_meta.MediaStorageSOPClassUID
    return ""


def segmented_series(path: File) -> str:
    """Return the UID of the series on which a segmentation was drawn, or "" if it names none."""
    with suppress(Exception):  # decoding the file reports the damage
        if kind_of(path) in SEGMENTATIONS:
            return header_of(path, ["ReferencedSeriesSequence"]).ReferencedSeriesSequence[0].SeriesInstanceUID
    return ""


def describe(path: File) -> tuple[int, int, str]:
    header = header_of(path)
    bits = header.get("BitsStored") or header.BitsAllocated
    frames = ", multi-frame" if frames_of(header) > 1 else ""
    return header.Columns, header.Rows, f"{bits}-bit DICOM {header.PhotometricInterpretation}{frames}"


def frames_of(header: Any) -> int:
    return max(1, int(header.get("NumberOfFrames") or 1))


def open_frame(
    path: File, frame: str | None, window: Window | None = None, clip_strays: bool = True
) -> Opened:
    """Decode one frame, and no other. `window` takes the place of the file's own."""
    header = header_of(path)
    if not header.get("Rows") or not header.get("Columns"):
        raise ValueError("it is a DICOM file with no image in it, such as a report or a plan")
    check_size(header.Columns, header.Rows)
    if frames_of(header) > 1 and frame == "refuse":
        raise ValueError(f"it has {frames_of(header)} frames; choose one with data.frame=middle or first")
    index = frames_of(header) // 2 if frame != "first" else 0
    shown = _shown(_stored_values(path, header, index), header, index, window, clip_strays)
    guesses: list[Remark] = [Flag.FRAMES] if frames_of(header) > 1 and frame is None else []
    return Opened(
        Image.fromarray(shown), guesses, aspect=_aspect(header, index), spacing=_spacing(header, index)
    )


def measured_frames(path: File, header: Any) -> Iterator[np.ndarray]:
    """Yield each frame in its modality's units, such as Hounsfield's, with NaN where it is padding."""
    frames = _stored_values(path, header, None).reshape(frames_of(header), header.Rows, header.Columns)
    for index, stored in enumerate(frames):
        yield np.where(_padding(stored, header), np.nan, _rescaled(stored, header, index))


def _spacing(header: Any, index: int) -> tuple[float, float] | None:
    """Only `PixelSpacing` is in the patient: the others are at the detector or on the film."""
    with suppress(TypeError, ValueError):
        measures = for_frame(header, index, "PixelMeasuresSequence")
        height, width = map(float, measures.get("PixelSpacing") or header.get("PixelSpacing"))
        if 0 < height < 1000 and 0 < width < 1000:
            return height, width
    return None


def _aspect(header: Any, index: int) -> float:
    """Each of these gives a pixel's height, then its width."""
    measures = for_frame(header, index, "PixelMeasuresSequence")
    for keyword in ("PixelSpacing", "PixelAspectRatio", "ImagerPixelSpacing", "NominalScannedPixelSpacing"):
        with suppress(TypeError, ValueError, ZeroDivisionError):  # absent or malformed, it says nothing
            height, width = measures.get(keyword) or header.get(keyword)
            if 0.01 <= (aspect := round(float(height) / float(width), 2)) <= 100:
                return aspect
    return 1.0


def _shown(
    values: np.ndarray, header: Any, index: int, window: Window | None, clip_strays: bool
) -> np.ndarray:
    from pydicom import pixels

    if header.PhotometricInterpretation == "PALETTE COLOR":
        colours = pixels.apply_color_lut(values, header)[..., :3]
        return scaled(colours, 0, 255 if colours.max() <= 255 else 65535)
    if values.ndim == 3:  # pydicom has turned YBR into RGB
        return scaled(values, 0, 2**header.BitsStored - 1)
    if not np.isfinite(values).all():
        raise ValueError("some of its pixels are not finite numbers")
    padding = _padding(values, header)
    if padding.any() and not padding.all():  # it is no part of the image's range (PS3.3 C.7.5.1.1.2)
        values = np.where(padding, values[~padding].min(), values)
    grey = _windowed(values, header, index, window, clip_strays)
    grey = 255 - grey if header.PhotometricInterpretation == "MONOCHROME1" else grey
    return np.where(padding, 0, grey)


def _padding(values: np.ndarray, header: Any) -> np.ndarray:
    for kind in ("", "Float", "DoubleFloat"):
        if isinstance(first := header.get(f"{kind}PixelPaddingValue"), int | float):
            last = header.get(f"{kind}PixelPaddingRangeLimit")
            ends = np.array([first, last if isinstance(last, int | float) else first])
            if not kind and values.dtype.kind == "i":  # many writers store -2000 as 63536
                ends = ends.astype(np.int16)
            return (ends.min() <= values) & (values <= ends.max())
    return np.zeros(values.shape, bool)


def _stored_values(path: File, header: Any, index: int | None) -> np.ndarray:
    """Decode one frame, or with no `index` all."""
    import pydicom
    from pydicom import pixels, uid

    from fedwin.data.images.dicom_jpeg import plugin_for

    syntax = header.file_meta.get("TransferSyntaxUID")
    if syntax and not pixels.get_decoder(syntax).is_available:
        raise ValueError(f"its compression, {syntax.name}, needs: pip install pylibjpeg pylibjpeg-openjpeg")
    if syntax and not syntax.is_deflated and frames_of(header) > 1:  # it may be large: read one frame
        return pixels.pixel_array(os.fspath(path), index=index, decoding_plugin=plugin_for(syntax))
    whole = pydicom.dcmread(os.fspath(path), force=True)
    if not any(name in whole for name in ("PixelData", "FloatPixelData", "DoubleFloatPixelData")):
        raise ValueError("its pixel data are missing or truncated")
    if not syntax:
        implicit, little = whole.original_encoding
        explicit = uid.ExplicitVRLittleEndian if little else uid.ExplicitVRBigEndian
        syntax = whole.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian if implicit else explicit
    return pixels.pixel_array(whole, index=index, decoding_plugin=plugin_for(syntax))


def for_frame(header: Any, index: int, sequence: str) -> Any:
    """Where a frame's rescale, window or place is: enhanced files keep them in functional groups."""
    own = header.get("PerFrameFunctionalGroupsSequence") or []
    for group in [*own[index : index + 1], *(header.get("SharedFunctionalGroupsSequence") or [])]:
        if group.get(sequence):
            return group.get(sequence)[0]
    return header


def _first(value: Any) -> float | None:
    return None if value is None or value == "" else float(np.ravel(value)[0])


def _looked_up(values: np.ndarray, table: Any) -> np.ndarray:
    """Through a VOI table. pydicom's `apply_voi` wraps its indices round when the entries are 8-bit.

    The entries give the depth, as tables that declare 16 bits often use 12.
    """
    count, first, _ = table.LUTDescriptor
    entries = table.LUTData
    if isinstance(entries, bytes):
        entries = np.frombuffer(entries, "u1" if len(entries) == count else "<u2")
    places = np.rint(values).astype(np.int64) - first
    bits = max(8, int(np.max(entries)).bit_length())
    return scaled(np.take(np.ravel(entries), places, mode="clip"), 0, 2**bits - 1)


def _rescaled(values: np.ndarray, header: Any, index: int) -> np.ndarray:
    from pydicom import pixels

    rescale = for_frame(header, index, "PixelValueTransformationSequence")
    if rescale.get("ModalityLUTSequence"):
        return pixels.apply_modality_lut(values, rescale)
    slope, intercept = _first(rescale.get("RescaleSlope")), _first(rescale.get("RescaleIntercept"))
    return values.astype(np.float32) * (slope or 1) + (intercept or 0)


def _windowed(
    values: np.ndarray, header: Any, index: int, given: Window | None, clip_strays: bool
) -> np.ndarray:
    """Rescale, then the first VOI table or window (PS3.3 C.11.2); with neither, the frame's own range."""
    values = _rescaled(values, header, index)
    window = {} if given else for_frame(header, index, "FrameVOILUTSequence")
    if not given and (tables := header.get("VOILUTSequence") or window.get("VOILUTSequence")):
        return _looked_up(values, tables[0])
    centre, width = given or (_first(window.get("WindowCenter")), _first(window.get("WindowWidth")))
    if centre is not None and width is not None and width > 0:
        function = window.get("VOILUTFunction")
        if function == "SIGMOID":
            return scaled(np.tanh(2 * (values - centre) / width), -1, 1)
        if function == "LINEAR_EXACT" or width <= 1:
            return scaled(values, centre - width / 2, centre + width / 2)
        return scaled(values, centre - width / 2, centre + width / 2 - 1)
    low, high = float(values.min()), float(values.max())
    if header.get("BitsStored") == 8 and low >= 0 and high <= 255:
        return scaled(values, 0, 255)
    kept = _without_strays(values) if clip_strays else values
    return scaled(values, float(kept.min()), float(kept.max()))


def _without_strays(values: np.ndarray) -> np.ndarray:
    """The values less a few that lie far from the rest, as hot pixels do. A blank ground has no range."""
    low, high = np.percentile(values, _BULK, method="nearest")
    reach = _REACH * (high - low)
    return values[(low - reach <= values) & (values <= high + reach)] if reach else values
