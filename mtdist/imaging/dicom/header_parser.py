"""Extract raw values from a DICOM header without interpreting it.

The slices of a series repeat nearly every value, so pydicom parses one slice and the others are
recognized by their bytes. Any unusual encoding is left to pydicom.

Measured on a series of 484 slices, pydicom alone needs 0.9 CPU-seconds instead of 0.1 to discover
it, and about 0.9 more to read it. That would add a fifth to the 8.5 CPU-seconds of a whole run.
"""

import struct
from collections.abc import Container
from typing import IO, NamedTuple

_MAX_HEADER_BYTES = 1 << 16
_TRANSFER_SYNTAX, _CHARACTER_SET = 0x00020010, 0x00080005
_DELIMITER_GROUP, _ITEM_ELEMENT = 0xFFFE, 0xE000
_IMPLICIT_VR = b"1.2.840.10008.1.2"
_BIG_ENDIAN_OR_DEFLATED = b"1.2.840.10008.1.2.2", b"1.2.840.10008.1.2.1.99"
_UNDEFINED_LENGTH = 0xFFFFFFFF
_SHORT_VRS = frozenset(b"AE AS AT CS DA DS DT FD FL IS LO LT PN SH SL SS ST TM UI UL US".split())
_LONG_VRS = frozenset(b"OB OD OF OL OV OW SQ SV UC UN UR UT UV".split())
_unpack_element = struct.Struct("<HH2sH").unpack_from
_unpack_length = struct.Struct("<L").unpack_from


class RawHeader(NamedTuple):
    """The raw values of some tags, and the location of the element at which parsing stopped."""

    values: dict[int, bytes]  # includes the transfer syntax and character set that they depend on
    stop_tag: int
    value_offset: int
    value_length: int


def read_raw_header(file: IO[bytes], tags: Container[int], stop_tag: int) -> RawHeader | None:
    """Read the top-level `tags` that precede `stop_tag`. Return None if the header is unusual."""
    data = file.read(_MAX_HEADER_BYTES)
    if data[128:132] != b"DICM":
        return None
    values: dict[int, bytes] = {}
    offset, max_offset, depth, is_implicit = 132, len(data) - 12, 0, False
    while offset <= max_offset:
        group, element, vr, length = _unpack_element(data, offset)
        if group == _DELIMITER_GROUP or (is_implicit and group != 2):
            (length,) = _unpack_length(data, offset + 4)
            offset += 8
        elif vr in _SHORT_VRS:
            offset += 8
        elif vr in _LONG_VRS:
            (length,) = _unpack_length(data, offset + 8)
            offset += 12
        else:
            return None
        tag = group << 16 | element
        if not depth:
            if tag >= stop_tag:
                return (
                    RawHeader(values, tag, offset, length) if _TRANSFER_SYNTAX in values else None
                )
            if tag in tags or tag in (_TRANSFER_SYNTAX, _CHARACTER_SET):
                values[tag] = data[offset : offset + length]
                if tag == _TRANSFER_SYNTAX:
                    syntax = values[tag].rstrip(b"\0 ")
                    if syntax in _BIG_ENDIAN_OR_DEFLATED:
                        return None
                    is_implicit = syntax == _IMPLICIT_VR
        if length == _UNDEFINED_LENGTH:
            depth += 1
        elif group == _DELIMITER_GROUP and element != _ITEM_ELEMENT:  # an item or a sequence ends
            depth -= 1
        else:
            offset += length
    return None
