"""A pydicom plugin for lossless JPEG, 12-bit JPEG and JPEG-LS, which Pillow does not decode.

imagecodecs brings libjpeg-turbo and CharLS, both under permissive licences; pydicom's usual
plugin for lossless JPEG is under the GPL. The public names here are the ones that pydicom calls.
"""

from functools import cache

import imagecodecs
import numpy as np
from pydicom import uid
from pydicom.pixels.decoders.base import DecodeRunner, get_decoder

_LABEL = "imagecodecs"
_END_OF_IMAGE = b"\xff\xd9"
_SYNTAXES = (
    uid.JPEGExtended12Bit,
    uid.JPEGLossless,
    uid.JPEGLosslessSV1,
    uid.JPEGLSLossless,
    uid.JPEGLSNearLossless,
)


@cache
def plugin_for(syntax: uid.UID) -> str:
    """The plugin to ask pydicom for; an empty name leaves it the choice."""
    if not is_available(syntax):
        return ""
    get_decoder(syntax).add_plugin(_LABEL, (__name__, decode_frame.__name__))
    return _LABEL


def is_available(syntax: str) -> bool:
    return syntax in _SYNTAXES


def decode_frame(frame: bytes, runner: DecodeRunner) -> bytes:
    if _END_OF_IMAGE not in frame[-16:]:  # libjpeg would make up the rest
        raise ValueError("its compressed pixels are cut off")
    colour = runner.samples_per_pixel > 1
    if runner.transfer_syntax in uid.JPEGLSTransferSyntaxes:
        values = imagecodecs.jpegls_decode(frame)
    else:  # the same space in and out converts nothing: pydicom does that, by the header
        space = "RGB" if colour else None
        values = imagecodecs.jpeg8_decode(frame, colorspace=space, outcolorspace=space)
    if colour:
        runner.set_option("planar_configuration", 0)
    unsigned = values.astype(f"<u{runner.bits_allocated // 8}")
    if runner.pixel_representation:  # the codecs know no sign, so spread the highest stored bit
        unused = runner.bits_allocated - runner.bits_stored
        return bytes(np.right_shift((unsigned << unused).view(runner.pixel_dtype), unused).data)
    return unsigned.tobytes()
