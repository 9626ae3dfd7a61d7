"""The one image reader, for training, prediction and nodes."""

import os
from pathlib import Path

import numpy as np
from PIL import Image, ImageFile, ImageOps, PngImagePlugin, UnidentifiedImageError
from PIL.ExifTags import Base as Tag

from fedwin.data.images import dicom
from fedwin.data.images.pixels import (
    MOST_PIXELS,
    Opened,
    Tags,
    check_size,
    colour_values,
    from_array,
    from_picture,
    has_deep_colour,
    has_more_pages,
    tiff_tags,
    tiff_values,
    turned,
)
from fedwin.data.images.preprocessing import Preprocessing
from fedwin.data.remarks import GUESSES, Flag
from fedwin.errors import UserError

ImageSource = str | os.PathLike[str] | Image.Image | np.ndarray

# Most are TIFF files inside, whose first page is a thumbnail or a slide at any magnification.
RAW_AND_SLIDE_SUFFIXES = frozenset(
    {"dng", "nef", "nrw", "cr2", "arw", "sr2", "srf", "pef", "srw", "3fr", "erf", "iiq", "kdc", "dcr", "mef"}
    | {"mos", "orf", "rw2", "svs", "ndpi", "scn", "bif", "svslide", "qptiff", "mrxs", "vsi"}
)
VOLUMES_HINT = "volumes need a run with data.volumes.enabled=true"
_TABLE_SUFFIXES = (".csv", ".tsv", ".xlsx", ".xls")
_FORMATS = ("JPEG", "PNG", "TIFF", "BMP", "PPM", "WEBP", "GIF", "JPEG2000")

# Pillow stops at a colour profile or a note of 1 MB. Its limit on all of a file's text still holds.
PngImagePlugin.MAX_TEXT_CHUNK = max(PngImagePlugin.MAX_TEXT_CHUNK, PngImagePlugin.MAX_TEXT_MEMORY)


class UnreadableImage(UserError):
    def __init__(self, name: str, cause: str) -> None:
        super().__init__(name, cause)  # both, so that it can be pickled
        self.name, self.cause = name, cause

    def __str__(self) -> str:
        return f"{self.name} cannot be read: {self.cause}."


def read_image(source: ImageSource, preprocessing: Preprocessing) -> np.ndarray:
    """Read a file, picture or array as the model's input, uint8 [H, W, 3]."""
    opened = open_image(source, preprocessing)
    return preprocessing.apply(opened.picture, opened.aspect)[0]


def open_image(source: ImageSource, preprocessing: Preprocessing, may_guess: bool = False) -> Opened:
    """Decode an image at its own size. Unless it `may_guess`, one that needs a guess is refused."""
    try:
        opened = _decode(source, preprocessing)
        if opened.guesses and not may_guess:
            raise ValueError(GUESSES[opened.guesses[0]])
        return opened
    except Exception as error:  # decoders raise almost anything on a damaged file
        raise unreadable(
            str(source) if isinstance(source, str | os.PathLike) else "The image", source, error
        ) from error


def unreadable(name: str, source: ImageSource, error: Exception) -> UnreadableImage:
    return UnreadableImage(name, _cause(error, source))


def open_picture(path: str | os.PathLike[str]) -> ImageFile.ImageFile:
    """Open a file with its header read and its size checked, and nothing decoded yet."""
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
    try:
        picture = open_picture(source)
    except UnidentifiedImageError:
        return describe(tiff_values(Path(source), tiff_tags(Path(source))))
    with picture:
        mode = picture.mode
        if mode.startswith("I;16") or (mode, picture.format) == ("I", "PPM") or has_deep_colour(picture):
            bits = 16
        else:
            bits = {"1": 1, "I": 32, "F": 32}.get(mode, 8)
        colour = "grey" if mode[0] in "1LIF" and mode != "LAB" else {"P": "palette"}.get(mode, mode)
        return picture.width, picture.height, f"{bits}-bit {colour}"


def instance_uid(path: str | os.PathLike[str]) -> str | None:
    """A DICOM file's SOPInstanceUID, and None for any other file."""
    return dicom.text_of(path, "SOPInstanceUID") or None


def _decode(source: ImageSource, steps: Preprocessing) -> Opened:
    if isinstance(source, np.ndarray):
        is_widened = source.itemsize > 2 and source.size and source.min() >= 0 and 32 <= source.max() <= 255
        return from_array(source, steps.bit_depth or (8 if is_widened else None), steps.window)
    if isinstance(source, Image.Image):
        check_size(*source.size)
        return from_picture(ImageOps.exif_transpose(source), steps.bit_depth, steps.window)
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"it is a {type(source).__name__}, not a path, a PIL image or a NumPy array")
    if os.fspath(source).rpartition(".")[2].lower() in RAW_AND_SLIDE_SUFFIXES:
        raise ValueError("it is a camera's raw file or a whole slide; export pictures or patches from it")
    if os.fspath(source).lower().endswith((".nii", ".nii.gz", ".nrrd", ".nhdr", ".mha", ".mhd", ".mgz")):
        raise ValueError(f"it is a volume, and {VOLUMES_HINT}")
    if dicom.is_dicom(source):
        return dicom.open_frame(source, steps.frame, steps.window, steps.clip_strays)
    opened, has_more = _first_page(Path(source), steps)
    if has_more and steps.frame != "first":
        opened.guesses.append(Flag.PAGES)
    return opened


def _first_page(path: Path, steps: Preprocessing) -> tuple[Opened, bool]:
    """The picture, and whether the file has more."""
    scale = steps.bit_depth, steps.window
    try:
        picture = open_picture(path)
    except UnidentifiedImageError:
        if not (tags := tiff_tags(path)):
            raise
        _refuse_preview(tags)
        opened = from_array(tiff_values(path, tags), *scale)
        return _as_shown(opened, tags, tags.get(Tag.Orientation, 1), None), has_more_pages(path)
    with picture:
        tags = dict(getattr(picture, "tag_v2", {}))  # Pillow turns a TIFF as it loads it, and drops the tag
        _refuse_preview(tags)
        has_more = has_more_pages(path, picture)
        if (values := colour_values(picture, path)) is not None:
            orientation = picture.getexif().get(Tag.Orientation, 1)
            return _as_shown(from_array(values, *scale), tags, orientation, picture.info.get("dpi")), has_more
        picture.load()
        orientation = tags.get(Tag.Orientation) or picture.getexif().get(Tag.Orientation, 1)
        ImageOps.exif_transpose(picture, in_place=True)
        opened = from_picture(picture, *scale)
        if not picture.mode.startswith(("I", "F")):  # up to 8 bits, Pillow itself heeds WhiteIsZero
            tags = {}
        return _as_shown(opened, tags, orientation, picture.info.get("dpi"), is_turned=True), has_more


def _refuse_preview(tags: Tags) -> None:
    if Tag.DNGVersion in tags or tags.get(Tag.NewSubfileType, 0) & 1:
        raise ValueError("it is a camera's raw file, or its first page is a thumbnail; export the picture")


def _as_shown(
    opened: Opened, tags: Tags, orientation: int, dpi: tuple | None, *, is_turned: bool = False
) -> Opened:
    if tags.get(Tag.PhotometricInterpretation) == 0:  # WhiteIsZero
        opened.picture = ImageOps.invert(opened.picture)
    if dpi and float(dpi[1]) and 0.1 <= (aspect := round(float(dpi[0]) / float(dpi[1]), 2)) <= 10:
        opened.aspect = 1 / aspect if orientation in range(5, 9) else aspect
    if orientation in range(2, 9):
        opened.orientation = orientation
        opened.picture = opened.picture if is_turned else turned(opened.picture, orientation)
    return opened


def _cause(error: Exception, source: ImageSource) -> str:
    if isinstance(source, str | os.PathLike) and Path(source).suffix.lower() in _TABLE_SUFFIXES:
        return "it is a table, not an image; fedwin.predict and fedwin.evaluate take a manifest"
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
