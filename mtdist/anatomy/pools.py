"""Pools of untagged fluid, which hide the wall under them."""

import numpy as np

from mtdist._numeric.jit import jit
from mtdist.anatomy.graph import LumenGraph

# The array axis along which gravity acts in each position, and its sign.
_GRAVITY = {
    "supine": (1, 1),
    "prone": (1, -1),
    "left decubitus": (2, 1),
    "right decubitus": (2, -1),
}
_MIN_FLUID_HU, _MAX_FLUID_HU = -45, 110
_EDGE_WIDTH_MM = 5.0  # of the two edges of a pool, where the meniscus and the wall tilt the surface
_MAX_LEVEL_STEP_HU = 70  # between adjacent columns: a slope of about 4 degrees


def measure_pool_areas(graph: LumenGraph, coarse_hu: np.ndarray, position: str) -> np.ndarray:
    """Measure the area in mm² of each cell's floor that is a level surface of untagged fluid.

    If `position` is unknown, the direction of gravity that gives the largest area is used.
    """
    shape = graph.geometry.shape
    strides = np.array([shape[1] * shape[2], shape[2], 1])
    areas = []
    for axis, sign in [_GRAVITY[position]] if position in _GRAVITY else _GRAVITY.values():
        is_surface = _find_level_surface(
            graph.voxel_indices,
            graph.distance_mm.ravel(),
            coarse_hu.ravel(),
            sign * strides[axis],
            np.delete(strides, axis),
        )
        face_mm2 = graph.geometry.voxel_mm3 / graph.geometry.spacing_zyx_mm[axis]
        areas.append(graph.count_voxels(graph.voxel_indices[is_surface]) * face_mm2)
    return max(areas, key=np.sum)


def compute_submerged_fraction(gas_area_mm2: np.ndarray, level_width_mm: np.ndarray) -> np.ndarray:
    """Compute the fraction of a circle's circumference under a pool, from the gas above it."""
    pool_width_mm = level_width_mm + np.minimum(level_width_mm / 2, _EDGE_WIDTH_MM)
    angles = np.linspace(0, 0.95 * np.pi, 60)  # half of the angle that the pool subtends
    unit_areas = np.pi - angles + np.sin(angles) * np.cos(angles)
    ratios = pool_width_mm / np.sqrt(np.maximum(gas_area_mm2, 1))
    return np.interp(ratios, 2 * np.sin(angles) / np.sqrt(unit_areas), angles / np.pi)


@jit
def _find_level_surface(
    indices: np.ndarray, distance: np.ndarray, hu: np.ndarray, down: int, lateral: np.ndarray
) -> np.ndarray:
    """Flag gas voxels over water whose interface is as high as in the adjacent columns."""
    is_surface = np.zeros(len(indices), np.bool_)
    margin = lateral.max() + 3 * abs(down)
    for n, index in enumerate(indices):
        if not margin <= index < len(hu) - margin or distance[index + down] > 0 or hu[index] > -500:
            continue
        if not _MIN_FLUID_HU < hu[index + 3 * down] < _MAX_FLUID_HU:
            continue
        # The sum across the interface measures its height to a fraction of a voxel.
        level = np.int64(hu[index]) + hu[index + down]
        is_surface[n] = True
        for stride in lateral:
            before = np.int64(hu[index - stride]) + hu[index - stride + down]
            after = np.int64(hu[index + stride]) + hu[index + stride + down]
            if min(abs(before - level), abs(after - level)) > _MAX_LEVEL_STEP_HU:
                is_surface[n] = False
    return is_surface
