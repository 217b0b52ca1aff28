"""Cap-shaped patches of the wall, by shape index and curvedness."""

from dataclasses import dataclass

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist._numeric.threads import map_threads
from mtdist.colon.sampling import apply_along_axes
from mtdist.colon.wall import TILE_SIZE, Wall


@dataclass(frozen=True)
class Scale:
    """The smoothing and the thresholds of one scale of the search."""

    sigma_mm: float
    step_mm: int
    curvedness: tuple[float, float]  # per mm
    min_volume_mm3: float
    grow_above: float  # the hysteresis thresholds of the shape index
    seed_above: float


# The second scale detects a large or lobulated lesion whole; the first detects only its lobes.
SCALES = (Scale(1.0, 1, (0.045, 0.7), 4, 0.84, 0.9), Scale(2.6, 2, (0.02, 0.16), 80, 0.85, 0.91))

# The columns of a wall point. Positions are indices of the wall's grid; normals face the lumen.
POSITION, NORMAL, SHAPE_INDEX, CURVEDNESS = slice(0, 3), slice(3, 6), 6, 7


def find_cap_points(wall: Wall, scale: Scale) -> np.ndarray:
    """Return the wall voxels, (n, 8), that pass the lower threshold of the hysteresis."""
    halo = scale.step_mm + round(3 * scale.sigma_mm)
    outputs = np.arange(-scale.step_mm, TILE_SIZE + scale.step_mm, scale.step_mm)
    distances = outputs[:, None] - np.arange(-halo, TILE_SIZE + halo)
    weights = np.exp(-0.5 * (distances / scale.sigma_mm) ** 2)
    weights[np.abs(distances) > halo - scale.step_mm] = 0
    weights = (weights / weights.sum(axis=1, keepdims=True)).astype(np.float32)

    def search_tile(tile: np.ndarray) -> np.ndarray:
        block = wall.volume.block(tile - halo, tile + TILE_SIZE + halo).hu.astype(np.float32)
        block[block < -1024] = 0  # beyond the grid
        smooth = apply_along_axes(block, [weights] * 3)
        points = np.empty((smooth.size, 8), np.float32)
        count = _find_caps(smooth, scale.step_mm, scale.grow_above, *scale.curvedness, points)
        points = points[:count].copy()
        points[:, POSITION] += tile
        return points

    return np.concatenate([np.empty((0, 8)), *map_threads(search_tile, wall.tiles)])


def cluster_caps(points: np.ndarray, scale: Scale) -> np.ndarray:
    """Cluster wall points into caps, (n, 9): the mean wall point, then the volume in mm³."""
    pairs = KDTree(points[:, POSITION]).query_pairs(1.5 * scale.step_mm, output_type="ndarray")
    graph = coo_array((np.ones(len(pairs), bool), pairs.T), shape=(len(points),) * 2)
    count, labels = connected_components(graph, directed=False)
    # The roundest voxels get the most weight, since a cap's fringe may extend along a fold.
    weights = (points[:, SHAPE_INDEX] - scale.grow_above + 1e-3) ** 2
    sums = np.column_stack([np.bincount(labels, weights * column, count) for column in points.T])
    means = sums / np.bincount(labels, weights, count)[:, None]
    volumes_mm3 = np.bincount(labels, minlength=count) * scale.step_mm**3
    has_seed = np.bincount(labels, points[:, SHAPE_INDEX] > scale.seed_above, count) > 0
    return np.column_stack([means, volumes_mm3])[has_seed & (volumes_mm3 >= scale.min_volume_mm3)]


@jit(fastmath=FAST_MATH)
def compute_curvatures(image: np.ndarray, k: int, j: int, i: int) -> tuple[float, float, float]:
    """Return the curvatures k1 >= k2 (positive where tissue bulges) and the slope, per voxel."""
    gz = 0.5 * (image[k + 1, j, i] - image[k - 1, j, i])
    gy = 0.5 * (image[k, j + 1, i] - image[k, j - 1, i])
    gx = 0.5 * (image[k, j, i + 1] - image[k, j, i - 1])
    zz = image[k + 1, j, i] + image[k - 1, j, i] - 2.0 * image[k, j, i]
    yy = image[k, j + 1, i] + image[k, j - 1, i] - 2.0 * image[k, j, i]
    xx = image[k, j, i + 1] + image[k, j, i - 1] - 2.0 * image[k, j, i]
    zy = 0.25 * (
        image[k + 1, j + 1, i]
        - image[k + 1, j - 1, i]
        - image[k - 1, j + 1, i]
        + image[k - 1, j - 1, i]
    )
    zx = 0.25 * (
        image[k + 1, j, i + 1]
        - image[k + 1, j, i - 1]
        - image[k - 1, j, i + 1]
        + image[k - 1, j, i - 1]
    )
    yx = 0.25 * (
        image[k, j + 1, i + 1]
        - image[k, j + 1, i - 1]
        - image[k, j - 1, i + 1]
        + image[k, j - 1, i - 1]
    )
    squared_gradient = gz * gz + gy * gy + gx * gx + 1e-6
    normal_term = gz * gz * zz + gy * gy * yy + gx * gx * xx
    normal_term += 2 * (gz * gy * zy + gz * gx * zx + gy * gx * yx)
    mean = (normal_term - squared_gradient * (zz + yy + xx)) / (
        2 * squared_gradient * np.sqrt(squared_gradient)
    )
    gaussian = (
        gz * gz * (yy * xx - yx * yx)
        + gy * gy * (zz * xx - zx * zx)
        + gx * gx * (zz * yy - zy * zy)
        + 2 * gz * gy * (zx * yx - zy * xx)
        + 2 * gz * gx * (zy * yx - zx * yy)
        + 2 * gy * gx * (zy * zx - yx * zz)
    ) / (squared_gradient * squared_gradient)
    half_difference = np.sqrt(max(mean * mean - gaussian, 0.0))
    return mean + half_difference, mean - half_difference, np.sqrt(squared_gradient)


@jit(fastmath=FAST_MATH)
def _find_caps(
    image: np.ndarray,
    step: int,
    min_shape_index: float,
    min_curvedness: float,
    max_curvedness: float,
    out: np.ndarray,
) -> int:
    count = 0
    for k in range(1, image.shape[0] - 1):
        for j in range(1, image.shape[1] - 1):
            for i in range(1, image.shape[2] - 1):
                if not -720 < image[k, j, i] < -280:
                    continue
                k1, k2, slope = compute_curvatures(image, k, j, i)
                if k2 <= 0:
                    continue
                index = 0.5 + np.arctan2(k1 + k2, k1 - k2) / np.pi
                curvedness = np.sqrt(0.5 * (k1 * k1 + k2 * k2)) / step
                if index > min_shape_index and min_curvedness <= curvedness <= max_curvedness:
                    row = out[count]
                    row[0], row[1], row[2] = (k - 1) * step, (j - 1) * step, (i - 1) * step
                    row[3] = (image[k - 1, j, i] - image[k + 1, j, i]) / (2 * slope)
                    row[4] = (image[k, j - 1, i] - image[k, j + 1, i]) / (2 * slope)
                    row[5] = (image[k, j, i - 1] - image[k, j, i + 1]) / (2 * slope)
                    row[6], row[7] = index, curvedness
                    count += 1
    return count
