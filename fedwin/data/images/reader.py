"""The one image reader, for training, prediction and nodes."""

import os
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageFile, ImageOps, TiffImagePlugin, UnidentifiedImageError

from fedwin.data.images import dicom
from fedwin.data.images.pixels import MOST_PIXELS, check_size, from_array, from_picture
from fedwin.data.images.preprocessing import Placement, Preprocessing
from fedwin.errors import UserError

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray

_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP", "GIF", "JPEG2000")


def read_image(source: ImageSource, preprocessing: Preprocessing) -> np.ndarray:
    """A file, picture or array as the model's input, uint8 [S, S, 3]."""
    return read_placed(source, preprocessing)[0]


def read_placed(source: ImageSource, preprocessing: Preprocessing) -> tuple[np.ndarray, Placement]:
    """As `read_image`, and where in that square the image lies."""
    try:
        return preprocessing.apply(_decode(source, preprocessing.frame))
    except Exception as error:  # decoders raise almost anything on a damaged file
        raise unreadable(
            str(source) if isinstance(source, str | os.PathLike) else "The image", source, error
        ) from error


def unreadable(name: str, source: ImageSource, error: Exception) -> UserError:
    return UserError(f"{name} cannot be read: {_cause(error, source)}.")


def open_picture(path: str | os.PathLike[str]) -> ImageFile.ImageFile:
    """With its header read and its size checked, and nothing decoded yet."""
    picture = Image.open(path, formats=_FORMATS)
    try:
        check_size(*picture.size)
    except ValueError:
        picture.close()
        raise
    return picture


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
    with open_picture(source) as picture:
        if _has_deep_colour(picture):
            return _deep_colour(picture, Path(source))
        picture.load()
        ImageOps.exif_transpose(picture, in_place=True)
        return from_picture(picture)


def _has_deep_colour(picture: ImageFile.ImageFile) -> bool:
    if picture.mode not in ("RGB", "RGBA") or not picture.tile:
        return False
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        return 16 in picture.tag_v2.get(TiffImagePlugin.BITSPERSAMPLE, ())
    arguments = picture.tile[0].args
    if picture.format == "PPM":
        return picture.tile[0].codec_name == "ppm" and isinstance(arguments, tuple) and arguments[-1] == 65535
    return picture.format == "PNG" and str(arguments).endswith(";16B")


def _deep_colour(picture: ImageFile.ImageFile, path: Path) -> Image.Image:
    """Pillow keeps only the high byte of 16-bit colour, which would leave 12-bit data almost black."""
    import imagecodecs

    if picture.format == "PPM":
        width, height = picture.size
        values = np.fromfile(path, ">u2", width * height * 3, offset=picture.tile[0].offset)
        if values.size < width * height * 3:
            raise ValueError("image file is truncated")
        values = values.reshape(height, width, 3)
    elif isinstance(picture, TiffImagePlugin.TiffImageFile):
        values = np.asarray(imagecodecs.tiff_decode(path.read_bytes()))
        if picture.tag_v2.get(TiffImagePlugin.PLANAR_CONFIGURATION) == 2:
            values = np.moveaxis(values, 0, -1)
    else:
        values = imagecodecs.png_decode(path.read_bytes())
    result = from_array(values[..., : 3 if values.shape[2] > 2 else 1])
    result.getexif()[ExifTags.Base.Orientation] = picture.getexif().get(ExifTags.Base.Orientation, 1)
    return ImageOps.exif_transpose(result)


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
