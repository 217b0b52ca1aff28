"""The bowel's inner surface as a signed distance, negative in the lumen, on any grid."""

import math

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.colon.sampling import interpolate_point
from mtdist.imaging.volume import Geometry
from mtdist.simulate import solids
from mtdist.simulate.folds import add_folds
from mtdist.simulate.solids import (
    FAR_MM,
    get_index_range,
    make_grid_array,
    sample_texture,
    smooth_max,
)

_COARSE_MM = 2.0
_MARGIN_MM = 11.0  # the distance is computed this far outside the lumen


class Wall:
    """The signed distance to the bowel's wall. Call it with a geometry.

    The smooth tube is computed once on a coarse grid, and folds and pouches are added on demand.
    Overlapping loops are separated by a thin wall halfway between them.
    """

    def __init__(
        self,
        rings: np.ndarray,
        folds: np.ndarray,
        pouches: np.ndarray,
        indentations: np.ndarray,
        undulation_mm: float,
    ) -> None:
        self.rings, self._folds, self._pouches = rings, folds, pouches
        max_distance = 1.25 * rings["radius"][:, None] + _MARGIN_MM + _COARSE_MM
        low, high = (rings["center"] - max_distance).min(0), (rings["center"] + max_distance).max(0)
        coarse = solids.make_box_geometry(low, high, _COARSE_MM)
        self._grid = make_grid_array(coarse)
        self._nearest, self._second = np.full((2, *coarse.shape), FAR_MM, np.float32)
        self._ring_index = np.zeros(coarse.shape, np.int16)
        for second in (False, True):
            out = self._second if second else self._nearest
            _sweep_rings(out, self._ring_index, self._grid, rings, second)
        self._second -= self._nearest
        _add_undulation(self._nearest, self._ring_index, self._grid, rings, undulation_mm)
        tissue = -self._nearest
        solids.merge_solids(tissue, coarse, indentations, 4.0)
        self._nearest = -tissue

    def add_pouches(self, pouches: np.ndarray) -> None:
        """Add solids to the lumen. They cut through folds and shared walls."""
        self._pouches = np.concatenate([self._pouches, pouches])

    def compute_with_ring_indices(self, geometry: Geometry) -> tuple[np.ndarray, np.ndarray]:
        """Compute the signed distance, and the nearest ring of each voxel near the bowel."""
        grid = make_grid_array(geometry)
        smooth = np.full(geometry.shape, FAR_MM, np.float32)
        ring_index = np.zeros(geometry.shape, np.int16)
        coarse = self._nearest, self._second, self._ring_index, self._grid
        _interpolate_wall(smooth, ring_index, grid, *coarse, self.rings)
        field = smooth.copy()
        add_folds(field, smooth, ring_index, grid, self._folds)
        solids.merge_solids(field, geometry, self._pouches, 1.5)
        return field, ring_index

    def __call__(self, geometry: Geometry) -> np.ndarray:
        """Return the signed distance on a grid."""
        return self.compute_with_ring_indices(geometry)[0]


@jit(fastmath=FAST_MATH)
def _sweep_rings(
    out: np.ndarray, ring_index: np.ndarray, grid: np.ndarray, rings: np.ndarray, second: bool
) -> None:
    """Compute the minimum distance to the rings' spheres; if `second`, of other loops only."""
    row = np.empty(out.shape[2], np.float32)
    for n in range(len(rings)):
        ring = rings[n]
        center, axes, radius = ring.center, ring.axes, ring.radius
        ovality, triangularity, taenia = (
            radius * ring.ovality,
            radius * ring.triangularity,
            ring.taenia_mm,
        )
        max_distance = radius + abs(ovality) + triangularity + _MARGIN_MM
        k0, k1 = get_index_range(grid, 2, center[2], max_distance)
        j0, j1 = get_index_range(grid, 1, center[1], max_distance)
        for k in range(k0, k1):
            z = grid[0, 2] + k * _COARSE_MM - center[2]
            for j in range(j0, j1):
                y = grid[0, 1] + j * _COARSE_MM - center[1]
                if y * y + z * z > max_distance * max_distance:
                    continue
                i0, i1 = get_index_range(
                    grid, 0, center[0], math.sqrt(max_distance * max_distance - y * y - z * z)
                )
                x0 = grid[0, 0] + i0 * _COARSE_MM - center[0]
                ux, u0 = axes[1, 0], axes[1, 1] * y + axes[1, 2] * z
                vx, v0 = axes[2, 0], axes[2, 1] * y + axes[2, 2] * z
                for i in range(i1 - i0):
                    x = x0 + i * _COARSE_MM
                    distance = math.sqrt(x * x + y * y + z * z + 1e-6)
                    u, v = (ux * x + u0) / distance, (vx * x + v0) / distance
                    cos_3_angle = u * (u * u - 3 * v * v)  # the cosine of three times the angle
                    band = taenia * max(cos_3_angle, 0.0) ** 4
                    row[i] = (
                        distance
                        - radius
                        - ovality * (u * u - v * v)
                        + triangularity * cos_3_angle
                        + band
                    )
                for i in range(i0, i1):
                    if row[i - i0] < out[k, j, i]:
                        nearest_ring = rings[ring_index[k, j, i]]
                        if not second:
                            out[k, j, i], ring_index[k, j, i] = row[i - i0], n
                        elif (
                            abs(nearest_ring.distance_mm - ring.distance_mm)
                            > 1.2 * (nearest_ring.radius + radius) + 16
                        ):
                            out[k, j, i] = row[i - i0]


@jit(fastmath=FAST_MATH)
def _add_undulation(
    field: np.ndarray,
    ring_index: np.ndarray,
    grid: np.ndarray,
    rings: np.ndarray,
    undulation_mm: float,
) -> None:
    """Add smooth noise to the distance `field`, with more where the wall is thickened."""
    for k in range(field.shape[0]):
        for j in range(field.shape[1]):
            z, y = grid[0, 2] + k * _COARSE_MM, grid[0, 1] + j * _COARSE_MM
            for i in range(field.shape[2]):
                if field[k, j, i] < _MARGIN_MM:
                    x = grid[0, 0] + i * _COARSE_MM
                    broad, fine = (
                        sample_texture(x / 19, y / 19, z / 19),
                        sample_texture(z / 7, x / 7, y / 7),
                    )
                    excess_wall_mm = max(rings[ring_index[k, j, i]].wall_mm - 2.5, 0.0)
                    field[k, j, i] += undulation_mm * (
                        broad + 0.3 * fine
                    ) + 0.1 * excess_wall_mm * (broad + fine)


@jit(fastmath=FAST_MATH)
def _interpolate_wall(
    field: np.ndarray,
    ring_index: np.ndarray,
    grid: np.ndarray,
    nearest: np.ndarray,
    gap: np.ndarray,
    coarse_ring_index: np.ndarray,
    coarse: np.ndarray,
    rings: np.ndarray,
) -> None:
    inner = coarse[1] * (coarse[2] - 1.001) / 2
    k0, k1 = get_index_range(grid, 2, coarse[0, 2] + inner[2], inner[2])
    j0, j1 = get_index_range(grid, 1, coarse[0, 1] + inner[1], inner[1])
    i0, i1 = get_index_range(grid, 0, coarse[0, 0] + inner[0], inner[0])
    for k in range(k0, k1):
        z = (grid[0, 2] + k * grid[1, 2] - coarse[0, 2]) / _COARSE_MM
        for j in range(j0, j1):
            y = (grid[0, 1] + j * grid[1, 1] - coarse[0, 1]) / _COARSE_MM
            for i in range(i0, i1):
                x = (grid[0, 0] + i * grid[1, 0] - coarse[0, 0]) / _COARSE_MM
                c, b, a = int(z), int(y), int(x)
                if nearest[c, b, a] > _MARGIN_MM:
                    continue
                w, v, u = z - c, y - b, x - a
                value = interpolate_point(nearest, z, y, x)
                nearest_ring = other_ring = coarse_ring_index[c, b, a]
                if gap[c, b, a] < 16 and value < 5:
                    # The gap has a kink at the shared wall. With a sign for each side it has none.
                    signed, ring = 0.0, rings[nearest_ring]
                    for corner in range(8):
                        dc, db, da = corner >> 2, (corner >> 1) & 1, corner & 1
                        fraction = (
                            (w if dc else 1 - w) * (v if db else 1 - v) * (u if da else 1 - u)
                        )
                        corner_ring = coarse_ring_index[c + dc, b + db, a + da]
                        if (
                            abs(rings[corner_ring].distance_mm - ring.distance_mm)
                            > 2 * ring.radius + 12
                        ):
                            fraction, other_ring = -fraction, corner_ring
                        signed += fraction * gap[c + dc, b + db, a + da]
                    half_wall = min(0.3 + 0.5 * ring.wall_mm, 1.6)
                    value = smooth_max(value, half_wall - abs(signed) / 2, 3.0)
                    nearest_ring = nearest_ring if signed >= 0 else other_ring
                if abs(value) < 2.5 and rings[nearest_ring].roughness_mm > 0:
                    grain = rings[nearest_ring].roughness_mm * (1 - value * value / 6.25)
                    value += grain * sample_texture(y * 0.55, x * 0.55, z * 0.55)
                field[k, j, i], ring_index[k, j, i] = value, nearest_ring
