"""A pydicom decoder for the kinds of JPEG that Pillow lacks: lossless, 12-bit and JPEG-LS.

It uses imagecodecs. Of pydicom's own plug-ins for these, pylibjpeg-libjpeg is under the GPL, and
GDCM aborts the process on a damaged file. Baseline JPEG comes here too, since pydicom's Pillow plug-in
does not report that Pillow has already made RGB of a stream with an Adobe marker.
"""

import io
from typing import Any

import numpy as np
from PIL import Image
from pydicom import uid
from pydicom.pixels import get_decoder

LABEL = "fedwin"

_JPEG_LS = (uid.JPEGLSLossless, uid.JPEGLSNearLossless)
_PILLOW = (uid.JPEG2000Lossless, uid.JPEG2000)
DECODER_DEPENDENCIES = dict.fromkeys(
    (uid.JPEGBaseline8Bit, uid.JPEGExtended12Bit, uid.JPEGLossless, uid.JPEGLosslessSV1, *_JPEG_LS),
    ("imagecodecs",),
)


def is_available(syntax: str) -> bool:
    return syntax in DECODER_DEPENDENCIES


def decode_frame(encoded: bytes, runner: Any) -> bytes:
    import imagecodecs

    if runner.transfer_syntax in _JPEG_LS:
        values = imagecodecs.jpegls_decode(encoded)
    elif runner.transfer_syntax == uid.JPEGBaseline8Bit:
        with Image.open(io.BytesIO(encoded), formats=("JPEG",)) as picture:
            if picture.mode == "RGB" and "adobe_transform" in picture.info:
                runner.set_option("photometric_interpretation", "RGB")
            elif picture.mode == "RGB":
                picture.draft("YCbCr", picture.size)  # no conversion
            values = np.asarray(picture)
    else:  # the same space in and out leaves colour to pydicom, which knows the file's own
        space = "RGB" if runner.samples_per_pixel == 3 else None
        values = imagecodecs.jpeg8_decode(encoded, colorspace=space, outcolorspace=space)
    if values.shape[:2] != (runner.rows, runner.columns):
        raise ValueError(f"the compressed frame's shape, {values.shape}, is not the one in the header")
    runner.set_option("bits_allocated", 8 * values.itemsize)
    runner.set_option("planar_configuration", 0)
    return values.tobytes()


def plugin_for(syntax: str) -> str:
    """The same decoder on every machine, whatever else is installed. "" leaves the choice to pydicom."""
    return LABEL if is_available(syntax) else "pillow" if syntax in _PILLOW else ""


for _syntax in DECODER_DEPENDENCIES:
    get_decoder(_syntax).add_plugin(LABEL, (__name__, decode_frame.__name__))
