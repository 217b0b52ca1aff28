"""A pydicom decoding plug-in built on imagecodecs.

One BSD-licensed library reads every compressed syntax, loads each codec only when it is needed, and
releases the GIL. pydicom's usual plug-ins are slower on lossless JPEG or are under the GPL.
"""

from functools import cache

import imagecodecs
import numpy as np
from pydicom import pixels, uid
from pydicom.pixels.decoders.base import Decoder, DecodeRunner

_CODECS = {
    **dict.fromkeys(uid.JPEGTransferSyntaxes, "jpeg8_decode"),
    **dict.fromkeys(uid.JPEGLSTransferSyntaxes, "jpegls_decode"),
    **dict.fromkeys(uid.JPEG2000TransferSyntaxes, "jpeg2k_decode"),
    uid.RLELossless: "dicomrle_decode",
}


@cache
def get_decoder(syntax: uid.UID) -> Decoder | None:
    """Return the decoder of a transfer syntax, or None if it is unsupported."""
    if syntax in uid.UncompressedTransferSyntaxes:
        return pixels.get_decoder(syntax)
    if not is_available(syntax):
        return None
    # A separate decoder leaves pydicom's global plug-in registry unchanged.
    decoder = Decoder(syntax)
    decoder.add_plugin("imagecodecs", (__name__, "decode_frame"))
    return decoder


def is_available(syntax: uid.UID) -> bool:
    """Return whether this plug-in decodes `syntax`. pydicom requires this name."""
    return syntax in _CODECS


def decode_frame(source: bytes, runner: DecodeRunner) -> bytearray:
    """Decode one compressed frame. Raise `ValueError` if it is truncated."""
    decode = getattr(imagecodecs, _CODECS[runner.transfer_syntax])
    if runner.transfer_syntax == uid.RLELossless:
        decoded = bytearray(decode(source, runner.pixel_dtype))
        if len(decoded) < runner.frame_length("bytes"):
            raise ValueError("the frame is truncated")
        return decoded[: int(runner.frame_length("bytes"))]
    # libjpeg fills in whatever is missing before the end marker. Any byte may pad a frame.
    if b"\xff\xd9" not in source.rstrip(b"\x00\xff")[-10:]:
        raise ValueError("the frame is truncated")
    array = decode(source)
    if array.shape != (runner.rows, runner.columns):
        raise ValueError("the frame's shape differs from Rows and Columns")
    return bytearray(np.asarray(array).astype(runner.pixel_dtype, copy=False).data)
