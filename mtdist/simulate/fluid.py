"""Pools of fluid, and the rendering of the bowel's wall and content."""

import math

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.colon.sampling import AIR_HU
from mtdist.simulate.solids import compute_partial_volume, sample_texture

_MAX_DEPTH_MM = 45.0


def fill_pool(
    rings: np.ndarray, gravity_y: float, start: int, initial_level: float, min_levels: np.ndarray
) -> None:
    """Fill the rings around index `start` to `initial_level`, or as far as they hold fluid.

    Levels increase in the direction of gravity. No ring's level falls below its `min_levels`.
    """
    floor = gravity_y * rings["center"][:, 1] + 1.2 * rings["radius"] + 2
    for level in np.arange(initial_level, floor[start], 1.5):
        dry_rings = np.flatnonzero(floor < level)
        first = dry_rings[dry_rings < start].max(initial=-1) + 1
        stop = dry_rings[dry_rings > start].min(initial=len(rings))
        pool = slice(first, stop)
        if floor[pool].max() - level < _MAX_DEPTH_MM and level >= min_levels[pool].max():
            rings["level"][pool] = np.minimum(rings["level"][pool], level)
            return


def estimate_fluid_fraction(rings: np.ndarray, gravity_y: float) -> float:
    """Estimate the fraction of the lumen that fluid fills."""
    radius = np.maximum(rings["radius"], 0.1)
    depth = (gravity_y * rings["center"][:, 1] + radius - rings["level"]) / (2 * radius)
    return float(np.average(np.clip(depth, 0, 1), weights=radius**2))


@jit(fastmath=FAST_MATH)
def render_bowel(
    hu: np.ndarray,
    grid: np.ndarray,
    field: np.ndarray,
    ring_index: np.ndarray,
    rings: np.ndarray,
    gravity_y: float,
    wall_hu: float,
    meniscus_mm: float,
    enhancement_fraction: float,
) -> None:
    """Render the wall, gas and fluid into `hu`, from the signed distance `field`.

    Tissue beside tagged fluid gains `enhancement_fraction` of its HU (pseudo-enhancement).
    """
    width = max(grid[1, 0], grid[1, 2])
    for k in range(hu.shape[0]):
        z = grid[0, 2] + k * grid[1, 2]
        for j in range(hu.shape[1]):
            y = grid[0, 1] + j * grid[1, 1]
            for i in range(hu.shape[2]):
                distance = np.float64(field[k, j, i])
                if distance > 8:
                    continue
                ring, value = rings[ring_index[k, j, i]], np.float64(hu[k, j, i])
                x, height = grid[0, 0] + i * grid[1, 0], ring.level - gravity_y * y
                if distance > -width:
                    # The diaphragm adds 4 mm beside a lung.
                    thickness = min(ring.wall_mm + (4 if value < -300 else 0), 7.4)
                    value += compute_partial_volume(distance - thickness, width) * (wall_hu - value)
                    if height < 3:
                        attenuation = (
                            compute_partial_volume(height, 6.0) * (1 - max(distance, 0.0) / 8) ** 3
                        )
                        value += enhancement_fraction * max(ring.fluid_hu - 100, 0.0) * attenuation
                if distance < width:
                    content = AIR_HU
                    if height < meniscus_mm + width:
                        meniscus_height = meniscus_mm * math.exp(min(distance, 0.0) / 1.3)
                        variation = ring.heterogeneity * sample_texture(x / 12, y / 6, z / 12)
                        fluid = ring.fluid_hu * (
                            1 + variation - ring.sedimentation * max(height, -30)
                        )
                        content += compute_partial_volume(height - meniscus_height, width) * (
                            fluid - content
                        )
                    if ring.coat_mm > 0 and distance > -3:
                        coat = ring.coat_mm * min(sample_texture(y / 11, z / 11, x / 11), 1.5)
                        if coat > 0:
                            lumen = compute_partial_volume(distance, width) + 1e-6
                            fraction = 1 - compute_partial_volume(distance + coat, width) / lumen
                            content += fraction * (ring.fluid_hu - content)
                    value += compute_partial_volume(distance, width) * (content - value)
                hu[k, j, i] = value
