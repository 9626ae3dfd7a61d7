"""The one image reader, for training, prediction and nodes."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from fedwin.data import dicom
from fedwin.data.pixels import MOST_PIXELS, check_size, eight_bit, from_array, from_picture
from fedwin.data.preprocessing import Preprocessing
from fedwin.errors import UserError

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP", "GIF", "JPEG2000")


def read_image(source: ImageSource, preprocessing: Preprocessing) -> np.ndarray:
    """A file, picture or array as the model's input, uint8 [S, S, 3]."""
    try:
        return preprocessing.apply(_decode(source, preprocessing.frame))
    except Exception as error:  # decoders raise almost anything on a damaged file
        name = source if isinstance(source, str | os.PathLike) else "The image"
        raise UserError(f"{name} cannot be read: {_cause(error, source)}.") from error


def describe(source: str | np.ndarray) -> tuple[int, int, str]:
    """The width, height and depth (such as "16-bit grey") of a readable image, from its header."""
    if isinstance(source, np.ndarray):
        colour = "RGB" if source.ndim == 3 else "grey"
        return source.shape[1], source.shape[0], f"{8 * source.itemsize}-bit {colour}"
    if dicom.is_dicom(source):
        return dicom.describe(source)
    with Image.open(source, formats=_FORMATS) as picture:
        mode = picture.mode
        if mode.startswith("I;16") or (mode == "I" and picture.format == "PPM") or _has_deep_colour(picture):
            bits = 16
        else:
            bits = {"1": 1, "I": 32, "F": 32}.get(mode, 8)
        colour = "grey" if mode[0] in "1LIF" and mode != "LAB" else {"P": "palette"}.get(mode, mode)
        return picture.width, picture.height, f"{bits}-bit {colour}"


def instance_uid(path: str | os.PathLike[str]) -> str | None:
    """A DICOM file's SOPInstanceUID, and None for any other file."""
    return dicom.text_of(path, "SOPInstanceUID") or None


def _decode(source: ImageSource, frame: str) -> Image.Image:
    if isinstance(source, np.ndarray):
        return from_array(source)
    if isinstance(source, Image.Image):
        check_size(*source.size)
        return from_picture(ImageOps.exif_transpose(source))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"it is a {type(source).__name__}, not a path, a PIL image or a NumPy array")
    if dicom.is_dicom(source):
        return from_array(dicom.decode(source, frame))
    with Image.open(source, formats=_FORMATS) as picture:
        check_size(*picture.size)
        if _has_deep_colour(picture):
            return from_array(eight_bit(_deep_colour(picture, source)))
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return from_picture(picture)


def _raw_mode(arguments: object) -> str:
    return str(arguments[0] if isinstance(arguments, tuple) else arguments)


def _has_deep_colour(picture: ImageFile.ImageFile) -> bool:
    if picture.mode not in ("RGB", "RGBA") or not picture.tile:
        return False
    arguments = picture.tile[0].args
    if picture.tile[0].codec_name == "ppm":
        return isinstance(arguments, tuple) and arguments[-1] == 65535
    return _raw_mode(arguments) in {f"RGB{extra};16{order}" for extra in ("", "A", "X") for order in "BLN"}


def _deep_colour(picture: ImageFile.ImageFile, path: str | os.PathLike[str]) -> np.ndarray:
    """All 16 bits of a colour image, as uint16 [H, W, 3].

    Pillow keeps only each sample's high byte, which leaves 12-bit data almost black. Decoding
    again in the other byte order gives the low byte.
    """
    if picture.format == "PPM":
        width, height = picture.size
        samples = np.fromfile(path, ">u2", width * height * 3, offset=picture.tile[0].offset)
        if samples.size < width * height * 3:
            raise ValueError("image file is truncated")
        return samples.reshape(height, width, 3)
    with Image.open(path, formats=_FORMATS) as again:
        for index, tile in enumerate(again.tile):
            mode = _raw_mode(tile.args)
            little = mode[-1] == "L" or (mode[-1] == "N" and np.little_endian)
            swapped = mode[:-1] + ("B" if little else "L")
            arguments = (swapped, *tile.args[1:]) if isinstance(tile.args, tuple) else swapped
            again.tile[index] = tile._replace(args=arguments)
        high, low = (np.asarray(ImageOps.exif_transpose(half))[..., :3] for half in (picture, again))
    return high.astype(np.uint16) << 8 | low


def _cause(error: Exception, source: ImageSource) -> str:
    if isinstance(error, Image.DecompressionBombError | Image.DecompressionBombWarning):
        return (
            f"it is past the limit of {MOST_PIXELS // 10**6} megapixels; cut it into patches or scale it down"
        )
    if isinstance(error, UnidentifiedImageError) and isinstance(source, str | os.PathLike):
        if not Path(source).stat().st_size:
            return "the file is empty"
        return "it is damaged, or not a JPEG, PNG, TIFF, BMP, PPM, WebP, GIF, JPEG 2000 or DICOM image"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror.lower()
    return " ".join(str(error).split()).rstrip(".") or type(error).__name__
