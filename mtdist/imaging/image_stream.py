"""The interface between the parsers of image formats and the conversion of their voxels."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mtdist.errors import InputError
from mtdist.imaging.stack import validate_shape

# Returns the slices from `start` to `stop`. It is called with consecutive ranges, in order.
SlabReader = Callable[[int, int], np.ndarray]

IDENTITY_GEOMETRY = "the file has a default geometry (1 mm voxels at the origin), not a scanner's"
NO_ORIENTATION = "the file gives no orientation in the patient"
NO_VOXEL_SIZE = "the file gives no voxel size"


class ImageStream(NamedTuple):
    """An open image file whose voxels have not been read yet."""

    read_slab: SlabReader
    shape: tuple[int, ...]  # slices, rows, columns
    affine: np.ndarray  # from (column, row, slice, 1) to LPS in mm
    geometry_fault: str  # why `affine` is a guess, or ""
    slope: float = 1.0
    intercept: float = 0.0
    notes: tuple[str, ...] = ()


def get_volume_shape(size_xyz: tuple[int, ...], is_scalar: bool) -> tuple[int, ...]:
    """Return the array shape of an image. Raise `InputError` unless it is one scalar volume."""
    if not is_scalar:
        raise InputError("its voxels are colors, vectors or complex numbers; expected scalars")
    if len(size_xyz) < 3 or np.prod(size_xyz[3:]) != 1 or min(size_xyz) < 1:
        raise InputError(f"its size is {' x '.join(map(str, size_xyz))}; expected one 3D volume")
    validate_shape(size_xyz[2::-1])
    return size_xyz[2::-1]


def make_slab_reader(file: Any, shape: tuple[int, ...], dtype: np.dtype) -> SlabReader:
    """Return a reader of the raw voxels that start at the current offset of `file`."""

    def read_slab(start: int, stop: int) -> np.ndarray:
        data = file.read((stop - start) * shape[1] * shape[2] * dtype.itemsize)
        # A compressed stream verifies its checksum only at its end.
        while stop == shape[0] and file.read(1 << 20):
            pass
        return np.frombuffer(data, dtype).reshape(stop - start, *shape[1:])

    return read_slab
