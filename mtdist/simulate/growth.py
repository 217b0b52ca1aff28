"""Objects that protrude from the wall, and their blending into an image.

Phantoms and real scans differ only in the function that computes the distance to the wall.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy import ndimage

from mtdist.colon.sampling import apply_along_axes
from mtdist.imaging.volume import Geometry, Volume
from mtdist.simulate import solids

# The signed distance to the wall on a grid, negative in the lumen.
WallField = Callable[[Geometry], np.ndarray]


@dataclass(frozen=True)
class Site:
    """A point on the wall, with its normal."""

    point: np.ndarray
    normal: np.ndarray  # into the lumen
    on_fold: bool


@dataclass(frozen=True)
class Growth:
    """An object attached to the wall, as signed distances on a fine grid."""

    geometry: Geometry  # a fine grid around it
    wall: np.ndarray  # the distance to the bare wall
    solid_distance: np.ndarray  # the distance to its solids, buried parts included
    surface: np.ndarray  # the distance to the wall with the growth on it, negative in tissue
    is_connected: np.ndarray  # False in lumen on the far side of a thin wall

    def compute_fraction(self, extra_mm: float | np.ndarray = 0.0) -> np.ndarray:
        """Compute the fraction of each voxel taken from the lumen, with a coat of `extra_mm`."""
        covered = _compute_inside_fraction(self.surface - extra_mm, self.geometry)
        return (
            np.maximum(covered - _compute_inside_fraction(-self.wall, self.geometry), 0)
            * self.is_connected
        )


def find_nearest_site(wall: WallField, point: np.ndarray) -> Site | None:
    """Find the nearest point of the wall, or return None if it is over 3.5 mm away."""
    geometry = solids.make_box_geometry(point - 9, point + 9, 1.0)
    field = wall(geometry)
    surface = np.argwhere((field < 0) & (field > -1))
    distances = np.linalg.norm(geometry.to_mm(surface) - point, axis=1)
    if not len(surface) or distances.min() > 3.5:
        return None
    index = surface[distances.argmin()]
    z, y, x = np.ogrid[
        tuple(
            slice(-source_mm, n - source_mm)
            for source_mm, n in zip(index, field.shape, strict=True)
        )
    ]
    sphere = z * z + y * y + x * x <= 6**2
    labels = ndimage.label(sphere & (field < 0))[0]
    lumen_indices = np.argwhere(labels == labels[tuple(index)])
    normal = solids.normalize_vectors(lumen_indices.mean(0) - index)[::-1]
    # Lumen fills about half of the sphere at a flat wall, and more at the crest of a fold.
    on_fold = len(lumen_indices) > 0.63 * np.count_nonzero(sphere)
    return Site(geometry.to_mm(index) + field[tuple(index)] * normal, normal, bool(on_fold))


def make_growth(
    wall: WallField,
    site: Site,
    shapes: np.ndarray,
    fillet: float,
    flat_mm: float = 0,
    previous: Growth | None = None,
) -> Growth | None:
    """Attach `shapes` to the wall, or return None if they do not protrude into the lumen.

    With `flat_mm`, only a layer of that height within them is kept. The wall distance of a
    `previous` attempt is reused if its grid is large enough, since it is slow to compute.
    """
    half_extents = solids.compute_half_extents(shapes)
    low, high = (shapes["center"] - half_extents).min(0), (shapes["center"] + half_extents).max(0)
    if previous and ((previous.geometry.bounds_mm - [low, high]) * [[-1], [1]] > 2.5).all():
        geometry, field = previous.geometry, previous.wall
    else:
        voxel_mm = float(np.clip((high - low).max() / 26, 0.45, 0.9))
        geometry = solids.make_box_geometry(low - 3.5, high + 3.5, voxel_mm)
        field = wall(geometry)
    solid_distance = solids.compute_distance(shapes, geometry, min(fillet, 0.8))
    if flat_mm:
        height = flat_mm * np.sqrt(np.clip(-solid_distance / 2.5, 0, 1))
        solid_distance = np.maximum(
            solid_distance, -field - height * (1 + 0.13 * solids.make_texture(geometry, 4))
        )
    surface = solids.smooth_union(solid_distance, -field, 0.2 if flat_mm else fillet)
    labels = ndimage.label((field < 0) & (solid_distance < max(fillet, 2)))[0]
    inside = np.argwhere((labels > 0) & (solid_distance < 0))
    if not len(inside):
        return None
    base_index = (
        np.square(inside - geometry.to_index(site.point + 0.5 * site.normal)).sum(1).argmin()
    )
    is_connected = labels == labels[tuple(inside[base_index])]
    is_connected = ndimage.maximum_filter(is_connected, 3) & (is_connected | (labels == 0))
    return Growth(geometry, field, solid_distance, surface, is_connected)


def blend_growth(
    volume: Volume,
    growth: Growth,
    fraction: np.ndarray,
    hu: float | np.ndarray,
    blur_zyx_mm: ArrayLike,
    noise: Callable[[tuple[int, ...]], np.ndarray] | None = None,
) -> None:
    """Write a growth into a blurred image, in place.

    Each voxel moves toward `hu` by the fraction of its lumen that the growth takes. That fraction
    is 1 in the interior, so the old wall disappears even if the blur is misestimated.
    """
    region, target = find_overlap(volume.geometry, growth.geometry)
    growth_fraction, value, lumen = (
        resample_gaussian(values, growth.geometry, target, blur_zyx_mm)
        for values in (
            fraction,
            fraction * hu,
            _compute_inside_fraction(growth.wall, growth.geometry),
        )
    )
    old = volume.hu[region]
    new = old + (value - old * growth_fraction) / (lumen + 0.002)
    if noise is not None:
        new += np.sqrt(np.maximum(1 - (1 - growth_fraction / (lumen + 0.002)) ** 2, 0)) * noise(
            old.shape
        )
    volume.hu[region] = np.rint(np.maximum(new, np.minimum(old, -1024)))


def find_overlap(geometry: Geometry, subregion: Geometry) -> tuple[tuple[slice, ...], Geometry]:
    """Find the slices and geometry of the voxels of `geometry` inside `subregion`."""
    low, high = np.clip(np.ceil(geometry.to_index(subregion.bounds_mm)), 0, geometry.shape).astype(
        int
    )
    low = np.minimum(low, np.subtract(geometry.shape, 1))
    high = np.maximum(high, low + 1)
    overlap = Geometry(tuple(high - low), geometry.spacing_zyx_mm, tuple(geometry.to_mm(low)[::-1]))
    return tuple(map(slice, low, high)), overlap


def resample_gaussian(
    values: np.ndarray, source: Geometry, target: Geometry, blur_zyx_mm: ArrayLike
) -> np.ndarray:
    """Compute Gaussian-weighted means of `values` at the voxels of `target`."""
    matrices = []
    for axis, blur in enumerate(np.broadcast_to(blur_zyx_mm, 3)):
        source_mm, target_mm = (
            grid.origin_zyx_mm[axis] + grid.spacing_zyx_mm[axis] * np.arange(grid.shape[axis])
            for grid in (source, target)
        )
        exponent = (
            (target_mm[:, None] - source_mm) / max(blur, 0.5 * source.spacing_zyx_mm[axis])
        ) ** 2 / 2
        exponent -= exponent.min(1, keepdims=True)
        weights = np.exp(-exponent) * (exponent < 12)
        matrices.append((weights / weights.sum(1, keepdims=True)).astype(np.float32))
    return apply_along_axes(values.astype(np.float32, copy=False), matrices)


def _compute_inside_fraction(distance: np.ndarray, geometry: Geometry) -> np.ndarray:
    return np.clip(0.5 - distance / geometry.spacing_zyx_mm[0], 0, 1)
