"""Pictures with more bits than Pillow keeps. It holds only the high byte of 16-bit colour, which would leave
12-bit data almost black, and opens few TIFFs of floating-point or 64-bit numbers. imagecodecs reads these.
"""

from collections.abc import Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFile, TiffImagePlugin
from PIL.ExifTags import Base as Tag

from fedwin.data.images.pixels import check_size

Tags = Mapping[int, Any]

_PAGES_SEEN = 32


def has_deep_colour(picture: ImageFile.ImageFile) -> bool:
    if picture.mode not in ("RGB", "RGBA") or not picture.tile:
        return False
    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        return 16 in picture.tag_v2.get(Tag.BitsPerSample, ())
    arguments = picture.tile[0].args
    if picture.format == "PPM":
        return picture.tile[0].codec_name == "ppm" and isinstance(arguments, tuple) and arguments[-1] == 65535
    return picture.format == "PNG" and str(arguments).endswith(";16B")


def colour_values(picture: ImageFile.ImageFile, path: Path) -> np.ndarray | None:
    """The values of a picture in deep colour, and None for any other."""
    is_jpeg_2000 = picture.format == "JPEG2000" and picture.mode in ("RGB", "RGBA")  # Pillow hides its depth
    if not (is_jpeg_2000 or has_deep_colour(picture)):
        return None
    import imagecodecs

    if isinstance(picture, TiffImagePlugin.TiffImageFile):
        return tiff_values(path, picture.tag_v2)
    if picture.format == "PPM":
        width, height = picture.size
        values = np.fromfile(path, ">u2", width * height * 3, offset=picture.tile[0].offset)
        if values.size < width * height * 3:
            raise ValueError("image file is truncated")
        return values.reshape(height, width, 3)
    values = (imagecodecs.jpeg2k_decode if is_jpeg_2000 else imagecodecs.png_decode)(path.read_bytes())
    return None if values.dtype == np.uint8 else _without_alpha(values)


def tiff_tags(path: Path) -> Tags:
    """Those of the first page. A file that is no TIFF has none."""
    tags = next(_pages(path), {})
    return tags if Tag.ImageWidth in tags and Tag.ImageLength in tags else {}


def has_more_pages(path: Path, picture: Image.Image | None = None) -> bool:
    """Whether a TIFF or an animation holds a further picture, other than a smaller copy or a transparency."""
    if picture and picture.format != "TIFF":  # a JPEG's further pictures are previews and depth maps
        return picture.format != "MPO" and getattr(picture, "is_animated", False)
    later = islice(_pages(path), 1, _PAGES_SEEN)
    return any(Tag.ImageWidth in tags and not tags.get(Tag.NewSubfileType, 0) & 5 for tags in later)


def _pages(path: Path) -> Iterator[Tags]:
    with path.open("rb") as file:
        head = file.read(16)
        if head[:4] not in TiffImagePlugin.PREFIXES or len(head) < 16:
            return
        tags = TiffImagePlugin.ImageFileDirectory_v2(head if head[2] == 43 else head[:8])  # 43 is BigTIFF
        while place := tags.next:
            file.seek(place)
            tags.load(file)
            yield dict(tags)
            if tags.next == place:  # the file ends within this page's tags
                return


def tiff_values(path: Path, tags: Tags) -> np.ndarray:
    import imagecodecs

    check_size(tags[Tag.ImageWidth], tags[Tag.ImageLength])
    if (channels := tags.get(Tag.SamplesPerPixel, 1)) > 4:
        raise ValueError(f"it has {channels} channels; save it as grey or RGB")
    if channels > 1 and tags.get(Tag.PhotometricInterpretation) != 2:
        raise ValueError(f"its {channels} channels are not red, green and blue; save it as grey or RGB")
    values = np.asarray(imagecodecs.tiff_decode(path.read_bytes()))
    if values.ndim == 3 and tags.get(Tag.PlanarConfiguration) == 2:
        values = np.moveaxis(values, 0, -1)
    return _without_alpha(values)


def _without_alpha(values: np.ndarray) -> np.ndarray:
    return values if values.ndim == 2 else values[..., : 3 if values.shape[2] > 2 else 1]
