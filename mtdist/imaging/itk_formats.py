"""Read NRRD and MetaImage files with SimpleITK."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from isal import igzip, isal_zlib

from mtdist.imaging.headers import MAX_TEXT_HEADER_BYTES
from mtdist.imaging.image_stream import (
    IDENTITY_GEOMETRY,
    NO_ORIENTATION,
    NO_VOXEL_SIZE,
    ImageStream,
    get_volume_shape,
    make_slab_reader,
)

_MM_BY_UNIT = {
    r"mm|millimet(er|re)s?|\?*": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1000.0,
    r"[uµμ]m|microns?|micromet(er|re)s?": 0.001,
}


class _TextHeader(NamedTuple):
    """The fields of a header that ITK ignores or replaces with defaults."""

    has_voxel_size: bool
    has_orientation: bool
    units: list[str]  # one for all axes, or one for each
    is_big_endian: bool
    compressed_data: tuple[Path, int] | None  # the file and offset of one compressed stream


@contextmanager
def open_itk_image(path: str) -> Iterator[ImageStream]:
    """Open an NRRD or MetaImage file, with attached or detached data."""
    # Deferred, because importing SimpleITK would slow every run that reads neither format.
    import SimpleITK

    is_nrrd = path.lower().endswith(("nrrd", "nhdr"))
    with open(path, "rb") as file:
        data = file.read(MAX_TEXT_HEADER_BYTES)
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(path)
    reader.ReadImageInformation()
    shape = get_volume_shape(reader.GetSize(), reader.GetNumberOfComponents() == 1)
    header = _parse_nrrd(Path(path), data) if is_nrrd else _parse_metaimage(Path(path), data)
    affine = np.eye(4)
    direction = np.reshape(reader.GetDirection(), (reader.GetDimension(), -1))
    affine[:3, :3] = (direction * reader.GetSpacing())[:3, :3]
    affine[:3, 3] = reader.GetOrigin()[:3]
    geometry_fault = _find_geometry_fault(header, affine)
    affine[:3] *= np.array([_get_mm_per_unit(unit) or 1.0 for unit in header.units])[:, None]

    if header.compressed_data is None:
        read_image = cache(reader.Execute)

        def read_slab(start: int, stop: int) -> np.ndarray:
            return SimpleITK.GetArrayViewFromImage(read_image()).reshape(shape)[start:stop]

        yield ImageStream(read_slab, shape, affine, geometry_fault)
        return
    # ITK decompresses slowly, and returns partial data when a MetaImage is corrupt.
    dtype = SimpleITK.GetArrayFromImage(SimpleITK.Image((1, 1), reader.GetPixelID())).dtype
    dtype = dtype.newbyteorder(">" if header.is_big_endian else "<")
    data_path, offset = header.compressed_data
    with open(data_path, "rb") as file:
        file.seek(offset)
        stream = igzip.open(file) if is_nrrd else _ZlibReader(file)
        yield ImageStream(make_slab_reader(stream, shape, dtype), shape, affine, geometry_fault)


def _find_geometry_fault(header: _TextHeader, affine: np.ndarray) -> str:
    if not header.has_voxel_size:
        return NO_VOXEL_SIZE
    if not header.has_orientation:
        return NO_ORIENTATION
    for unit in header.units:
        if _get_mm_per_unit(unit) is None:
            return f"the file's unit of length is {unit[:20]!r}, not mm, cm, m or um"
    return IDENTITY_GEOMETRY if np.array_equal(np.abs(affine), np.eye(4)) else ""


def _get_mm_per_unit(unit: str) -> float | None:
    for pattern, scale in _MM_BY_UNIT.items():
        if re.fullmatch(pattern, unit.strip()):
            return scale
    return None


def _parse_fields(text: bytes, separator: str) -> dict[str, str]:
    """Return a header's fields in lower case, with no spaces in their names."""
    lines = (
        line.partition(separator) for line in text.decode(errors="replace").lower().split("\n")
    )
    return {name.replace(" ", "").strip(): value.strip() for name, _, value in lines}


def _parse_nrrd(path: Path, data: bytes) -> _TextHeader:
    end = re.search(rb"\n\r?\n", data)
    fields = _parse_fields(data[: end.start()] if end else data, ": ")
    units = re.findall(r'"([^"]*)"', fields.get("spaceunits") or fields.get("units", ""))
    # 3D Slicer and ITK write gzipped voxels directly after the header.
    compressed_data = None
    is_contiguous = fields.keys().isdisjoint({"datafile", "byteskip", "lineskip"})
    if end and is_contiguous and fields.get("encoding", "").startswith("gz"):
        compressed_data = path, end.end()
    is_anatomical = fields.get("space", "").startswith(("left", "right", "lps", "ras", "las"))
    return _TextHeader(
        has_voxel_size="spacedirections" in fields or "spacings" in fields,
        has_orientation="spacedirections" in fields and is_anatomical,
        units=units[:3] if len(units) >= 3 else units[:1] or ["mm"],
        is_big_endian=fields.get("endian") == "big",
        compressed_data=compressed_data,
    )


def _parse_metaimage(path: Path, data: bytes) -> _TextHeader:
    end = re.search(rb"ElementDataFile\s*=\s*(.*?)[ \r]*(\n|$)", data)
    fields = _parse_fields(data[: end.start()] if end else data, "=")
    true_fields = {name for name, value in fields.items() if value.startswith(("t", "1"))}
    compressed_data = None
    if end and "compresseddata" in true_fields:
        is_attached = end[1].upper() == b"LOCAL"
        compressed_data = (
            (path, end.end()) if is_attached else (path.parent / os.fsdecode(end[1]), 0)
        )
    return _TextHeader(
        has_voxel_size=bool(fields.keys() & {"elementspacing", "elementsize"}),
        has_orientation=bool(fields.keys() & {"transformmatrix", "orientation", "rotation"}),
        units=[fields.get("distanceunits", "mm")],
        is_big_endian=any(name.endswith("byteordermsb") for name in true_fields),
        compressed_data=compressed_data,
    )


class _ZlibReader:
    """A zlib or gzip stream as a file."""

    def __init__(self, file: BinaryIO) -> None:
        self._file = file
        self._stream = isal_zlib.decompressobj(47)  # 32 + 15 detects either header

    def read(self, size: int) -> bytes:
        chunks = []
        while size and not self._stream.eof:
            compressed = self._stream.unconsumed_tail or self._file.read(1 << 18)
            chunks.append(self._stream.decompress(compressed, size))
            if not compressed and not chunks[-1] and not self._stream.eof:
                raise EOFError
            size -= len(chunks[-1])
        return b"".join(chunks)
