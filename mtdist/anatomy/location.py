"""The segment and the distance along the centerline of points on the wall."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtdist._numeric.jit import jit
from mtdist.colon.lumen import Lumen
from mtdist.errors import InputError
from mtdist.schema import POSITION_COLUMNS

_MAX_WALL_DISTANCE_MM = 20.0  # from a point to the lumen: the radius of a large mass
_MAX_AXIS_DISTANCE_MM = 110.0  # from there to the centerline, in steps between face neighbors
_REFINEMENT_MM = 30.0


def locate_points(
    centerline: pd.DataFrame,
    positions_mm: ArrayLike,
    lumen: Lumen,
    normals: ArrayLike | None = None,
) -> pd.DataFrame:
    """Find the segment and the distance from the anorectal junction of points on the wall.

    Each point is joined to the centerline through the lumen, so it is not assigned to another
    loop that is closer in space.

    Parameters
    ----------
    centerline : pandas.DataFrame
        The centerline of `trace_colon`.
    positions_mm : array_like of shape (n, 3)
        LPS positions, as x, y, z.
    lumen : Lumen
        The lumen that was traced.
    normals : array_like of shape (n, 3), optional
        Vectors from the wall into the lumen, as x, y, z. They select the side of a thin wall
        between two loops. Without them, the nearest lumen is used.

    Returns
    -------
    pandas.DataFrame
        The columns segment and distance_mm, with one row for each point. They are "" and NaN for
        a point whose lumen is off the centerline, and where the order is unknown.

    Raises
    ------
    InputError
        If `normals` and `positions_mm` differ in shape.
    """
    positions = np.asarray(positions_mm, float).reshape(-1, 3)
    directions = np.zeros_like(positions) if normals is None else np.asarray(normals, float)
    if directions.shape != positions.shape:
        raise InputError(f"`normals` must have shape {positions.shape}, got {directions.shape}")
    geometry = lumen.geometry
    spacing = np.array(geometry.spacing_zyx_mm)
    axis_mm = centerline[POSITION_COLUMNS].to_numpy(float)
    distances_mm = centerline["distance_mm"].to_numpy(float)
    segments = centerline["segment"].to_numpy()
    is_open = centerline["radius_mm"].to_numpy() > 0

    indices = np.rint(geometry.to_index(axis_mm)).astype(int)
    is_target = is_open & ((indices >= 0) & (indices < geometry.shape)).all(axis=1)
    row_map = np.zeros(geometry.shape, np.int32)
    row_map[tuple(indices[is_target].T)] = np.flatnonzero(is_target) + 1
    rows = _search_rows(
        lumen.mask,
        row_map,
        spacing,
        np.ascontiguousarray(geometry.to_index(positions)),
        np.nan_to_num(directions[:, ::-1]).copy(),
    )
    located_segments = np.full(len(positions), "", object)
    located_mm = np.full(len(positions), np.nan)
    for index in np.flatnonzero(rows >= 0):
        nearby = np.flatnonzero(np.abs(distances_mm - distances_mm[rows[index]]) < _REFINEMENT_MM)
        row = nearby[np.linalg.norm(axis_mm[nearby] - positions[index], axis=1).argmin()]
        if segments[row] != "":
            located_segments[index], located_mm[index] = segments[row], distances_mm[row]
    return pd.DataFrame({"segment": located_segments.astype(str), "distance_mm": located_mm})


@jit
def _find_seed(
    mask: np.ndarray, spacing: np.ndarray, point: np.ndarray, normal: np.ndarray
) -> tuple[int, int, int]:
    """Find the nearest lumen voxel, with a penalty for those behind the wall; -1 if none."""
    seed, min_cost = (-1, -1, -1), _MAX_WALL_DISTANCE_MM
    if not np.isfinite(point.sum()):
        return seed
    lower = [max(int(point[axis] - min_cost / spacing[axis]), 0) for axis in range(3)]
    upper = [min(int(point[a] + min_cost / spacing[a]) + 1, mask.shape[a]) for a in range(3)]
    norm = max(np.sqrt(normal[0] ** 2 + normal[1] ** 2 + normal[2] ** 2), 1e-9)
    for k in range(lower[0], upper[0]):
        for j in range(lower[1], upper[1]):
            for i in range(lower[2], upper[2]):
                if mask[k, j, i]:
                    dz, dy = (k - point[0]) * spacing[0], (j - point[1]) * spacing[1]
                    dx = (i - point[2]) * spacing[2]
                    depth = -(dz * normal[0] + dy * normal[1] + dx * normal[2]) / norm
                    cost = np.sqrt(dz * dz + dy * dy + dx * dx) + 6 * max(depth, 0)
                    if cost < min_cost:
                        seed, min_cost = (k, j, i), cost
    return seed


@jit
def _search_rows(
    mask: np.ndarray,
    row_map: np.ndarray,
    spacing: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
) -> np.ndarray:
    """Run a breadth-first search through the lumen from each point to a centerline voxel."""
    rows = np.full(len(points), -1)
    visitors = np.zeros(mask.shape, np.int32)
    max_depth = int(_MAX_AXIS_DISTANCE_MM / spacing.mean())
    offsets = ((1, 0, 0), (-1, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1))
    for n in range(len(points)):
        k, j, i = _find_seed(mask, spacing, points[n], normals[n])
        if k < 0:
            continue
        queue = [(k, j, i, 0)]
        head = 0
        while head < len(queue):
            k, j, i, depth = queue[head]
            head += 1
            if row_map[k, j, i] or depth > max_depth:
                rows[n] = row_map[k, j, i] - 1
                break
            for dz, dy, dx in offsets:
                z, y, x = k + dz, j + dy, i + dx
                is_inside = (
                    0 <= z < mask.shape[0] and 0 <= y < mask.shape[1] and 0 <= x < mask.shape[2]
                )
                if is_inside and mask[z, y, x] and visitors[z, y, x] != n + 1:
                    visitors[z, y, x] = n + 1
                    queue.append((z, y, x, depth + 1))
    return rows
