"""Axial, coronal and sagittal slices through a point, in radiological orientation."""

from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from mtdist.imaging.volume import Volume

COLON_WINDOW = (-200, 1500)  # level and width, in HU
TISSUE_WINDOW = (40, 400)


class Plane(NamedTuple):
    """An anatomical plane, and how its image is oriented."""

    name: str
    axes: tuple[int, int, int]  # of the array: through the plane, down the image, across it
    sides: str  # the patient's side at the image's top, right, bottom and left


PLANES = (
    Plane("Axial", (0, 1, 2), "ALPR"),
    Plane("Coronal", (1, 0, 2), "SLIR"),
    Plane("Sagittal", (2, 0, 1), "SPIA"),
)


def compute_field_of_view(diameter_mm: float) -> float:
    """Return the side, in mm, of an image that shows a finding with the wall around it."""
    return float(np.clip(10 * np.ceil(0.35 * diameter_mm), 60, 160))


def sample_slices(
    volume: Volume,
    center_mm: ArrayLike,
    plane: Plane,
    side_mm: float,
    side_pixels: int,
    depths_mm: ArrayLike = (0.0,),
) -> np.ndarray:
    """Interpolate square slices that are parallel to a plane.

    Parameters
    ----------
    volume : Volume
    center_mm : array_like
        The center of the slice at depth 0, as LPS x, y, z.
    plane : Plane
    side_mm : float
    side_pixels : int
    depths_mm : array_like, optional
        The offset of each slice along the plane's normal.

    Returns
    -------
    numpy.ndarray of shape (depths, side_pixels, side_pixels)
        HU. Voxels that were not scanned read as air.
    """
    offsets_mm = (np.arange(side_pixels) - (side_pixels - 1) / 2) * side_mm / side_pixels
    # The head is at the top, and z increases toward it.
    row_offsets_mm = -offsets_mm if plane.axes[1] == 0 else offsets_mm
    offsets = [np.asarray(depths_mm, float), row_offsets_mm, offsets_mm]
    center, spacing = volume.geometry.to_index(center_mm), volume.geometry.spacing_zyx_mm
    indices = [center[axis] + offsets[plane.axes.index(axis)] / spacing[axis] for axis in range(3)]
    start = [np.floor(axis_indices.min()) for axis_indices in indices]
    block = volume.block(start, [np.floor(axis_indices.max()) + 2 for axis_indices in indices])
    hu = np.maximum(block.hu, -1024).transpose(plane.axes)
    for image_axis, axis in enumerate(plane.axes):
        floor, fraction = np.divmod(indices[axis] - start[axis], 1)
        low, high = (hu.take(floor.astype(int) + n, image_axis).astype(np.float32) for n in (0, 1))
        hu = low + (high - low) * fraction.astype(np.float32).reshape(-1, *[1] * (2 - image_axis))
    return hu


def apply_window(hu: np.ndarray, window: tuple[int, int]) -> np.ndarray:
    """Map HU to 8-bit gray values with a window of (level, width)."""
    level, width = window
    return np.clip((hu - level) * (255 / width) + 128, 0, 255).astype(np.uint8)
