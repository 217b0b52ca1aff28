"""A CT volume and its geometry in patient coordinates."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

# The value of a voxel that no slice covers: a gap, or a corner left by resampling a tilted scan.
# Measured values are always above it.
NOT_SCANNED = -32767


# The repr is part of every scan's digest, so the class and its fields cannot be renamed.
@dataclass(frozen=True)
class Geometry:
    """A regular grid whose axes z, y, x run along DICOM's patient axes (LPS).

    Indices and these fields are in array order, z first. Positions in mm are x, y, z.

    Parameters
    ----------
    shape : (int, int, int)
    spacing_zyx_mm : (float, float, float)
    origin_zyx_mm : (float, float, float)
        The center of voxel (0, 0, 0).

    Raises
    ------
    ValueError
        If a field is not three finite numbers, or the shape or spacing is not positive.

    Examples
    --------
    >>> Geometry((10, 20, 30), (2, 1, 1), (100, 0, -50)).to_mm([1, 2, 3]).tolist()
    [-47.0, 2.0, 102.0]
    """

    shape: tuple[int, int, int]
    spacing_zyx_mm: tuple[float, float, float]
    origin_zyx_mm: tuple[float, float, float]

    def __post_init__(self) -> None:
        for name, convert in (("shape", int), ("spacing_zyx_mm", float), ("origin_zyx_mm", float)):
            values = tuple(convert(value) for value in getattr(self, name))
            if len(values) != 3 or not np.isfinite(values).all():
                raise ValueError(f"`{name}` must be three finite numbers, got {values}")
            if name != "origin_zyx_mm" and min(values) <= 0:
                raise ValueError(f"`{name}` must be positive, got {values}")
            object.__setattr__(self, name, values)

    def to_mm(self, index_zyx: ArrayLike) -> np.ndarray:
        """Convert voxel indices to LPS positions.

        Parameters
        ----------
        index_zyx : array_like of shape (..., 3)
            Indices, which may be fractional.

        Returns
        -------
        ndarray of shape (..., 3)
            Positions x, y, z in mm.
        """
        return (np.asarray(index_zyx, float) * self.spacing_zyx_mm + self.origin_zyx_mm)[..., ::-1]

    def to_index(self, position_mm: ArrayLike) -> np.ndarray:
        """Convert LPS positions to voxel indices.

        Parameters
        ----------
        position_mm : array_like of shape (..., 3)
            Positions x, y, z.

        Returns
        -------
        ndarray of shape (..., 3)
            Fractional indices z, y, x.
        """
        position_zyx = np.asarray(position_mm, float)[..., ::-1]
        return (position_zyx - self.origin_zyx_mm) / self.spacing_zyx_mm

    @property
    def bounds_mm(self) -> np.ndarray:
        """The lowest and the highest LPS corner of the volume, of shape (2, 3)."""
        return self.to_mm([np.full(3, -0.5), np.subtract(self.shape, 0.5)])

    @property
    def voxel_mm3(self) -> float:
        """The volume of one voxel."""
        return float(np.prod(self.spacing_zyx_mm))


@dataclass(frozen=True)
class Volume:
    """Hounsfield units with their geometry.

    Parameters
    ----------
    hu : array of int16
        A NumPy array, or a stored array that is read when it is indexed with three slices.
    geometry : Geometry

    Raises
    ------
    ValueError
        If `hu` is not int16 or does not have the shape of `geometry`.

    Examples
    --------
    >>> volume = Volume(np.zeros((9, 9, 9), np.int16), Geometry((9, 9, 9), (1, 1, 1), (0, 0, 0)))
    >>> volume.around((4, 4, 4), reach_mm=2).hu.shape
    (5, 5, 5)
    """

    hu: Any = field(repr=False)
    geometry: Geometry

    def __post_init__(self) -> None:
        if tuple(self.hu.shape) != self.geometry.shape or self.hu.dtype != np.int16:
            raise ValueError(
                f"`hu` must be int16 of shape {self.geometry.shape}, "
                f"got {self.hu.dtype} of shape {self.hu.shape}"
            )

    def block(self, start_zyx: ArrayLike, stop_zyx: ArrayLike) -> "Volume":
        """Copy a box of voxels.

        Parameters
        ----------
        start_zyx, stop_zyx : array_like of 3 int
            The first index, and the index after the last. They may lie outside the volume.

        Returns
        -------
        Volume
            Voxels outside this volume are `NOT_SCANNED`.
        """
        start, stop = np.asarray(start_zyx, int), np.asarray(stop_zyx, int)
        low, high = np.clip([start, stop], 0, self.geometry.shape)
        hu = np.full(stop - start, NOT_SCANNED, np.int16)
        if (high > low).all():
            source = tuple(map(slice, low.tolist(), high.tolist()))
            hu[tuple(map(slice, low - start, high - start))] = self.hu[source]
        origin = tuple(self.geometry.to_mm(start)[::-1])
        return Volume(hu, Geometry(hu.shape, self.geometry.spacing_zyx_mm, origin))

    def around(self, position_mm: ArrayLike, reach_mm: float) -> "Volume":
        """Copy the box of voxels around a position.

        Parameters
        ----------
        position_mm : array_like of 3 float
            The LPS center of the box.
        reach_mm : float
            The box holds every point within this distance of the center along each axis.

        Returns
        -------
        Volume
            Voxels outside this volume are `NOT_SCANNED`.
        """
        center = self.geometry.to_index(position_mm)
        radius = reach_mm / np.asarray(self.geometry.spacing_zyx_mm)
        return self.block(np.floor(center - radius), np.ceil(center + radius) + 1)
