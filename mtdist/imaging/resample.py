"""Interpolate tilted, oblique or unevenly spaced slices onto an LPS grid."""

import numpy as np

from mtdist._numeric.jit import jit
from mtdist._numeric.threads import map_threads
from mtdist.imaging.volume import NOT_SCANNED, Geometry, Volume


def resample_slices(
    slices: np.ndarray,
    positions_mm: np.ndarray,
    basis: np.ndarray,
    is_gap: np.ndarray,
    geometry: Geometry,
) -> Volume:
    """Interpolate bilinearly in the two slices around each voxel, then linearly between them.

    Parameters
    ----------
    slices : ndarray of shape (n, rows, columns)
        Hounsfield units, sorted along the normal.
    positions_mm : ndarray of shape (n, 3)
        The position of each slice's first voxel.
    basis : ndarray of shape (3, 3)
        Its columns are the unit normal, the row step and the column step.
    is_gap : ndarray of shape (n - 1,)
        The steps that are not interpolated.
    geometry : Geometry
        The output grid.

    Returns
    -------
    Volume
    """
    # From mm to (depth along the normal, row, column).
    to_slices = np.linalg.inv(basis)
    origins = np.ascontiguousarray(positions_mm @ to_slices.T)
    start = to_slices @ geometry.to_mm([0, 0, 0])
    steps = np.ascontiguousarray((to_slices[:, ::-1] * geometry.spacing_zyx_mm).T)
    # Next to a gap and at the ends, a slice extends for half a voxel.
    max_distance = float(np.abs(steps[:, 0]).max()) / 2 + 1e-6
    hu = np.empty(geometry.shape, np.int16)
    # Gantry tilt and uneven steps leave rows parallel to x. A whole row is then interpolated as
    # one point with many channels, which is several times faster.
    drift = np.abs(np.abs(steps[2]) - [0, 0, 1]).max() * hu.shape[2] + np.ptp(origins[:, 2])
    if drift < 1e-4 and hu.shape[2] == slices.shape[2]:
        source, out = slices[:, :, None, :: round(steps[2, 2])], hu[:, :, None]
        start[2] = origins[:, 2] = steps[:, 2] = 0
    else:
        source, out = slices[..., None], hu[..., None]
    source = np.ascontiguousarray(source)

    def resample_at(z: int) -> None:
        _resample_plane(source, origins, is_gap, start + z * steps[0], steps, max_distance, out[z])

    map_threads(resample_at, range(len(hu)))
    return Volume(hu, geometry)


@jit
def _resample_plane(
    source: np.ndarray,
    origins: np.ndarray,
    is_gap: np.ndarray,
    start: np.ndarray,
    steps: np.ndarray,
    max_distance: float,
    out: np.ndarray,
) -> None:
    slice_count, row_count, column_count, channel_count = source.shape
    below = 0
    for y in range(out.shape[0]):
        for x in range(out.shape[1]):
            depth = start[0] + y * steps[1, 0] + x * steps[2, 0]
            row = start[1] + y * steps[1, 1] + x * steps[2, 1]
            column = start[2] + y * steps[1, 2] + x * steps[2, 2]
            while below < slice_count - 2 and origins[below + 1, 0] <= depth:
                below += 1
            while below > 0 and origins[below, 0] > depth:
                below -= 1
            above = min(below + 1, slice_count - 1)
            to_below, to_above = depth - origins[below, 0], origins[above, 0] - depth
            is_between = to_below > 0 and to_above > 0 and not is_gap[below]
            if not is_between and min(abs(to_below), abs(to_above)) > max_distance:
                for n in range(channel_count):
                    out[y, x, n] = NOT_SCANNED
                continue
            near, far = (below, above) if abs(to_below) <= abs(to_above) else (above, below)
            far_weight = min(to_below, to_above) / (to_below + to_above) if is_between else 0.0
            j0, j1, j = _find_neighbors(row - origins[near, 1], row_count)
            i0, i1, i = _find_neighbors(column - origins[near, 2], column_count)
            v0, v1, v = _find_neighbors(row - origins[far, 1], row_count)
            u0, u1, u = _find_neighbors(column - origins[far, 2], column_count)
            for n in range(channel_count):
                a, b = source[near, j0, i0, n], source[near, j0, i1, n]
                c, d = source[near, j1, i0, n], source[near, j1, i1, n]
                value = _interpolate_bilinear(a, b, c, d, j, i)
                a, b = source[far, v0, u0, n], source[far, v0, u1, n]
                c, d = source[far, v1, u0, n], source[far, v1, u1, n]
                far_value = _interpolate_bilinear(a, b, c, d, v, u)
                value = value if np.isnan(far_value) else value + (far_value - value) * far_weight
                out[y, x, n] = np.int32(NOT_SCANNED if np.isnan(value) else np.rint(value))


@jit(inline="always")
def _find_neighbors(coordinate: float, length: int) -> tuple[int, int, float]:
    """Return the indices on both sides and the second one's weight, which is NaN outside."""
    clipped = min(max(coordinate, 0.0), length - 1.0)
    index = int(clipped)
    weight = clipped - index if abs(coordinate - clipped) <= 0.5 else np.nan
    return index, min(index + 1, length - 1), weight


@jit(inline="always")
def _interpolate_bilinear(
    a: int, b: int, c: int, d: int, row_weight: float, column_weight: float
) -> float:
    """Return NaN if any of the four values is `NOT_SCANNED`."""
    upper, lower = a + (b - a) * column_weight, c + (d - c) * column_weight
    return upper + (lower - upper) * row_weight if min(a, b, c, d) > NOT_SCANNED else np.nan
