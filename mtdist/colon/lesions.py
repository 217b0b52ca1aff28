"""A lesion's surface, center and size, from rays cast from a point inside it."""

from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist._numeric.threads import map_threads, split_range
from mtdist.colon.sampling import (
    SURFACE_HU,
    interpolate_point,
    make_orthonormal_bases,
    make_sphere_directions,
)

RAYS = make_sphere_directions(256)
MAX_RADIUS_MM = 30.0
ITERATION_COUNT = 4
MAX_MISFIT = 0.6
CLOSE_FIT = 0.5
ROUNDNESS = 0.1


@dataclass(frozen=True)
class Lesions:
    """One row per lesion. Positions are indices of the wall's 1 mm grid, z first."""

    center: np.ndarray  # of its free surface, and so inside the part that protrudes
    normal: np.ndarray  # where its free surface faces
    radius: np.ndarray  # the mean radius of the ovoid that fits that surface
    points: np.ndarray  # (n, rays, 3) where each ray meets gas
    normals: np.ndarray  # the wall's normal there; zero if the ray met none
    area: np.ndarray  # (n, rays) mm² of the lesion's surface that the ray stands for
    misfit: np.ndarray  # (n, rays) radii from the ovoid's point of the same normal

    def __getitem__(self, rows: np.ndarray | slice) -> "Lesions":
        return Lesions(*(getattr(self, field.name)[rows] for field in fields(self)))

    def average_surface(self, values: np.ndarray) -> np.ndarray:
        """Average values (n, rays, ...) over each lesion's surface."""
        return np.einsum("nr,nr...->n...", self._compute_weights(), values)

    def average_outer(self, first: np.ndarray, second: np.ndarray) -> np.ndarray:
        """Average the outer product of two vectors (n, rays, k) over each lesion's surface."""
        return (self._compute_weights()[..., None] * first).swapaxes(1, 2) @ second

    def _compute_weights(self) -> np.ndarray:
        return self.area / np.maximum(self.area.sum(axis=1, keepdims=True), 1e-9)

    def measure_widths(self, directions: np.ndarray) -> np.ndarray:
        """Measure the surface's extent (n, m) along directions (m, 3) or (n, m, 3)."""
        # One stray point on the wall beyond would set the width, so only close fits count.
        close = (self.area > 0) & (self.misfit < CLOSE_FIT)
        offsets = (self.points - self.center[:, None]) * close[..., None]
        along = offsets.astype(np.float32) @ np.swapaxes(directions, -1, -2).astype(np.float32)
        return np.ptp(along, axis=1).astype(float)

    @cached_property
    def diameter_mm(self) -> np.ndarray:
        """The largest width of the free surface. A stalk or a fold is not part of that surface."""
        return np.maximum(self.measure_widths(RAYS[: len(RAYS) // 2]).max(axis=1), 1.0)

    @property
    def wrap(self) -> np.ndarray:
        """How far the surface wraps round: 0 for a plane, 0.5 for a hemisphere, 1 for a ball."""
        return 1 - np.linalg.norm(self.average_surface(self.normals), axis=1)

    @property
    def fill_fraction(self) -> np.ndarray:
        """The area that fits the ovoid, as a fraction of a whole ball of this diameter."""
        return self.area.sum(axis=1) / (np.pi * self.diameter_mm**2)

    @property
    def fit_score(self) -> np.ndarray:
        """The rank among outlines of one lesion: rounder ones first, and then larger ones."""
        return self.wrap * self.fill_fraction * np.sqrt(self.diameter_mm)

    @property
    def frame(self) -> np.ndarray:
        """Orthonormal bases (n, 3, 3) whose first rows are the normals."""
        return make_orthonormal_bases(self.normal)


def fit_outlines(
    image: np.ndarray, inside: np.ndarray, normal: np.ndarray, radius: np.ndarray
) -> Lesions:
    """Outline lesions, each from a point in it and first guesses of its direction and radius."""
    count, rays = len(inside), len(RAYS)
    lesions = Lesions(
        inside.astype(float),
        normal.astype(float),
        radius.astype(float),
        np.zeros((count, rays, 3)),
        np.zeros((count, rays, 3)),
        np.zeros((count, rays)),
        np.zeros((count, rays)),
    )

    def fit_batch(span: tuple[int, int]) -> None:
        batch = lesions[slice(*span)]
        ovoid_center = batch.center - 0.4 * batch.radius[:, None] * batch.normal
        shape = np.tile(np.eye(3), (len(ovoid_center), 1, 1))
        for _ in range(ITERATION_COUNT):
            _cast_rays(
                image, batch.center, 2.4 * batch.radius + 2, RAYS, batch.points, batch.normals
            )
            _refit_ovoids(batch, ovoid_center, shape)

    map_threads(fit_batch, split_range(count, 128))
    return lesions


def _refit_ovoids(batch: Lesions, ovoid_center: np.ndarray, shape: np.ndarray) -> None:
    """Keep the surface points that agree with the last ovoid, and fit the next one to them.

    On an ovoid, point = ovoid_center + radius * (shape @ normal). A ball's shape is the identity.
    """
    offsets = batch.points - batch.center[:, None]
    facing = np.vecdot(batch.normals, RAYS)
    area = 4 * np.pi / len(RAYS) * np.vecdot(offsets, offsets)
    area *= (facing > 0.2) / np.maximum(facing, 0.4)
    for _ in range(2):
        size = batch.radius[:, None, None]
        errors = (batch.points - ovoid_center[:, None]) / size - batch.normals @ shape
        batch.misfit[:] = np.sqrt(np.vecdot(errors, errors))
        batch.area[:] = area * np.maximum(1 - (batch.misfit / MAX_MISFIT) ** 2, 0)
        is_fitted = np.count_nonzero(batch.area, axis=1) >= 4
        point, normal = batch.average_surface(batch.points), batch.average_surface(batch.normals)
        normals = batch.normals - normal[:, None]
        cross_covariance = batch.average_outer(normals, batch.points - point[:, None])
        covariance = batch.average_outer(normals, normals)
        radius = np.linalg.trace(cross_covariance) / np.maximum(np.linalg.trace(covariance), 1e-3)
        radius = np.clip(radius, 0.7 * batch.radius, 1.25 * batch.radius)
        batch.radius[is_fitted] = np.clip(radius, 1.5, MAX_RADIUS_MM)[is_fitted]
        # Regularized toward a ball, or a polyp on a fold would stretch along the whole fold.
        regularizer = ROUNDNESS * np.eye(3)
        shape[:] = np.linalg.solve(covariance + regularizer, cross_covariance / size + regularizer)
        fitted = point - (size * normal[:, None] @ shape)[:, 0]
        ovoid_center[is_fitted] = fitted[is_fitted]
    length = np.linalg.norm(normal, axis=1, keepdims=True)
    is_fitted &= length[:, 0] > 1e-6
    batch.normal[is_fitted] = normal[is_fitted] / length[is_fitted]
    batch.center[is_fitted] = point[is_fitted]


@jit(fastmath=FAST_MATH)
def _cast_rays(
    image: np.ndarray,
    starts: np.ndarray,
    max_distance: np.ndarray,
    rays: np.ndarray,
    points: np.ndarray,
    normals: np.ndarray,
) -> None:
    for n in range(len(starts)):
        z0, y0, x0 = starts[n, 0], starts[n, 1], starts[n, 2]
        at_start = interpolate_point(image, z0, y0, x0)
        # A small or thin bump never reaches tissue's HU, so its edge lies lower.
        level = min(SURFACE_HU, max(0.5 * (at_start - 1000), -700.0))
        step = max(0.7, max_distance[n] / 24)
        for r in range(len(rays)):
            dz, dy, dx = rays[r, 0], rays[r, 1], rays[r, 2]
            distance, last, hits_gas = 0.0, at_start, False
            while distance < max_distance[n] and not hits_gas:
                distance += step
                value = interpolate_point(
                    image, z0 + distance * dz, y0 + distance * dy, x0 + distance * dx
                )
                if value < level <= last:
                    distance -= step * (level - value) / (last - value)
                    hits_gas = True
                last = value
            z, y, x = z0 + distance * dz, y0 + distance * dy, x0 + distance * dx
            gz = gy = gx = 0.0
            if hits_gas:
                h = max(0.7, max_distance[n] / 14)
                gz = interpolate_point(image, z - h, y, x) - interpolate_point(image, z + h, y, x)
                gy = interpolate_point(image, z, y - h, x) - interpolate_point(image, z, y + h, x)
                gx = interpolate_point(image, z, y, x - h) - interpolate_point(image, z, y, x + h)
            scale = 1 / (np.sqrt(gz * gz + gy * gy + gx * gx) + 1e-9)
            points[n, r, 0], points[n, r, 1], points[n, r, 2] = z, y, x
            normals[n, r, 0], normals[n, r, 1], normals[n, r, 2] = (
                gz * scale,
                gy * scale,
                gx * scale,
            )
