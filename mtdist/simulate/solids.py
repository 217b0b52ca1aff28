"""Rounded solids as signed distances, which are negative inside. Vectors are x, y, z in mm."""

import math

import numpy as np
from numpy.typing import ArrayLike

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.colon.sampling import interpolate_point
from mtdist.imaging.volume import Geometry

EDGE_BLUR = 0.335  # the standard deviation of `compute_partial_volume`, in widths
FAR_MM = 20.0  # the value at which distances are truncated

SOLID = np.dtype(
    [
        ("center", "f8", 3),
        ("axes", "f8", (3, 3)),
        ("radii", "f8", 3),
        ("half_length", "f8"),  # of the straight section along the first axis
        ("noise_mm", "f8"),  # the RMS displacement of the surface
        ("noise_scale_mm", "f8"),
        ("phase", "f8"),  # the offset into the texture
        ("hu", "f8"),
    ]
)


def _make_periodic_noise() -> np.ndarray:
    frequency = np.fft.fftfreq(32) ** 2
    gain = np.exp(-45 * (frequency[:, None, None] + frequency[:, None] + frequency))
    noise = np.fft.ifftn(gain * np.exp(2j * np.pi * np.random.default_rng(0).random(gain.shape)))
    return np.pad(noise.real / noise.real.std(), (0, 1), "wrap").astype(np.float32)


_NOISE = _make_periodic_noise()


@jit(fastmath=FAST_MATH)
def sample_texture(x: float, y: float, z: float) -> float:
    """Sample smooth periodic noise of unit variance and a scale of about one unit."""
    x, y, z = x / 8 - math.floor(x / 8), y / 8 - math.floor(y / 8), z / 8 - math.floor(z / 8)
    return interpolate_point(_NOISE, 32 * z, 32 * y, 32 * x)


@jit(fastmath=FAST_MATH)
def smooth_max(a: float, b: float, fillet: float) -> float:
    """Compute the maximum of `a` and `b`, rounded where they differ by less than `fillet`."""
    near = max(fillet - abs(a - b), 0.0)
    return max(a, b) + near * near / (4 * fillet)


@jit(fastmath=FAST_MATH)
def compute_partial_volume(distance: float, width: float) -> float:
    """Compute the fraction of a voxel of size `width` that lies inside a surface."""
    # A straight ramp of one voxel would leave terraces on a gently curved wall.
    fraction = min(max(0.5 - distance / (1.5 * width), 0.0), 1.0)
    return fraction * fraction * (3 - 2 * fraction)


@jit
def get_index_range(
    grid: np.ndarray, axis: int, center: float, max_distance: float
) -> tuple[int, int]:
    """Return the index range along `axis` within `max_distance` of the coordinate `center`."""
    low = (center - max_distance - grid[0, axis]) / grid[1, axis]
    high = (center + max_distance - grid[0, axis]) / grid[1, axis]
    return max(math.ceil(low), 0), min(math.floor(high) + 1, int(grid[2, axis]))


def make_grid_array(geometry: Geometry) -> np.ndarray:
    """Convert a geometry for compiled loops: rows of origin, spacing and shape, as x, y, z."""
    rows = geometry.origin_zyx_mm, geometry.spacing_zyx_mm, geometry.shape
    return np.array([row[::-1] for row in rows], float)


def make_box_geometry(low_mm: np.ndarray, high_mm: np.ndarray, voxel_mm: float) -> Geometry:
    """Make the geometry of cubic voxels that covers the box between two corners."""
    shape = np.ceil((high_mm - low_mm) / voxel_mm).astype(int) + 1
    return Geometry(tuple(shape[::-1]), (voxel_mm,) * 3, tuple(low_mm[::-1]))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors to unit length along the last axis."""
    return vectors / np.maximum(np.sqrt((vectors * vectors).sum(-1, keepdims=True)), 1e-9)


def make_frame(first: np.ndarray, reference: ArrayLike = (0.36, 0.48, 0.8)) -> np.ndarray:
    """Make three orthonormal rows: along `first`, nearest to `reference`, and across both."""
    a = normalize_vectors(first)
    b = normalize_vectors(reference - a * (a @ reference))
    return np.array([a, b, a[[1, 2, 0]] * b[[2, 0, 1]] - a[[2, 0, 1]] * b[[1, 2, 0]]])


def make_ellipsoid(
    center: ArrayLike, radii: ArrayLike, axes: np.ndarray | None = None, **fields: float
) -> np.ndarray:
    """Make one solid, as an array of length 1. `fields` sets other fields of `SOLID`."""
    solid = np.zeros(1, SOLID)
    solid["center"], solid["radii"], solid["noise_scale_mm"] = center, radii, 1
    solid["axes"] = np.eye(3) if axes is None else axes
    for name, value in fields.items():
        solid[name] = value
    return solid


def make_capsules(points: np.ndarray, radius: float, hu: float = 0) -> np.ndarray:
    """Make the capsules that join consecutive points."""
    steps = np.diff(points, axis=0)
    along = normalize_vectors(steps)
    across = normalize_vectors(np.cross(along, (0.36, 0.48, 0.8)))
    solids = np.repeat(make_ellipsoid(0, radius, hu=hu), len(steps))
    solids["center"], solids["half_length"] = points[:-1] + steps / 2, (steps * along).sum(1) / 2
    solids["axes"] = np.stack([along, across, np.cross(along, across)], 1)
    return solids


def compute_half_extents(solids: np.ndarray) -> np.ndarray:
    """Compute the half-size of each solid's bounding box, with shape (n, 3)."""
    round_part = np.sqrt(((solids["axes"] * solids["radii"][:, :, None]) ** 2).sum(1))
    straight_part = np.abs(solids["axes"][:, 0]) * solids["half_length"][:, None]
    return round_part + straight_part + 2.5 * solids["noise_mm"][:, None]


def compute_distance(solids: np.ndarray, geometry: Geometry, fillet: float = 0.01) -> np.ndarray:
    """Compute the signed distance to the union of `solids`, accurate within 4 mm of it."""
    field = np.full(geometry.shape, FAR_MM, np.float32)
    merge_solids(field, geometry, solids, fillet)
    return field


def merge_solids(field: np.ndarray, geometry: Geometry, solids: np.ndarray, fillet: float) -> None:
    """Add `solids` to the interior of a distance field in place, rounding the creases."""
    _rasterize_solids(
        field, make_grid_array(geometry), solids, compute_half_extents(solids) + 4, fillet, False
    )


def smooth_union(first: np.ndarray, second: np.ndarray, fillet: float) -> np.ndarray:
    """Compute the union of two distance fields, rounding the crease."""
    near = np.maximum(np.float32(fillet) - np.abs(first - second), 0)
    return np.minimum(first, second) - near * near / np.float32(4 * fillet)


def paint_solids(hu: np.ndarray, geometry: Geometry, solids: np.ndarray) -> None:
    """Paint `solids` over the image `hu` in place, in order."""
    width = max(geometry.spacing_zyx_mm)
    _rasterize_solids(
        hu,
        make_grid_array(geometry),
        solids,
        compute_half_extents(solids) + 0.75 * width,
        width,
        True,
    )


def make_texture(geometry: Geometry, scale_mm: float) -> np.ndarray:
    """Sample the texture on a grid, at the scale `scale_mm`."""
    values = np.empty(geometry.shape, np.float32)
    _fill_with_texture(values, make_grid_array(geometry) / scale_mm)
    return values


@jit(fastmath=FAST_MATH)
def _fill_with_texture(values: np.ndarray, grid: np.ndarray) -> None:
    for k in range(values.shape[0]):
        for j in range(values.shape[1]):
            z, y = grid[0, 2] + k * grid[1, 2], grid[0, 1] + j * grid[1, 1]
            for i in range(values.shape[2]):
                values[k, j, i] = sample_texture(grid[0, 0] + i * grid[1, 0], y, z)


@jit(fastmath=FAST_MATH)
def _rasterize_solids(
    out: np.ndarray,
    grid: np.ndarray,
    solids: np.ndarray,
    max_distance: np.ndarray,
    width: float,
    is_painting: bool,
) -> None:
    for n in range(len(solids)):
        solid = solids[n]
        center, axes, noise_mm, half_length = (
            solid.center,
            solid.axes,
            solid.noise_mm,
            solid.half_length,
        )
        ra, rb, rc = 1 / solid.radii[0], 1 / solid.radii[1], 1 / solid.radii[2]
        frequency, phase = 1 / solid.noise_scale_mm, solid.phase
        # In units of the radii, the shell outside which painting needs no exact distance.
        shell = (0.75 * width + 3 * noise_mm) * max(ra, rb, rc)
        inner, outer = max(1 - shell, 0.0) ** 2, (1 + shell) ** 2
        k0, k1 = get_index_range(grid, 2, center[2], max_distance[n, 2])
        j0, j1 = get_index_range(grid, 1, center[1], max_distance[n, 1])
        i0, i1 = get_index_range(grid, 0, center[0], max_distance[n, 0])
        for k in range(k0, k1):
            z = grid[0, 2] + k * grid[1, 2] - center[2]
            for j in range(j0, j1):
                y = grid[0, 1] + j * grid[1, 1] - center[1]
                for i in range(i0, i1):
                    x = grid[0, 0] + i * grid[1, 0] - center[0]
                    p = axes[0, 0] * x + axes[0, 1] * y + axes[0, 2] * z
                    q = axes[1, 0] * x + axes[1, 1] * y + axes[1, 2] * z
                    r = axes[2, 0] * x + axes[2, 1] * y + axes[2, 2] * z
                    a, b, c = max(abs(p) - half_length, 1e-6) * ra, q * rb, r * rc
                    level = a * a + b * b + c * c
                    if is_painting and not inner < level < outer:
                        if level <= inner:
                            out[k, j, i] = solid.hu
                        continue
                    slope = math.sqrt((a * ra) ** 2 + (b * rb) ** 2 + (c * rc) ** 2)
                    distance = (level - math.sqrt(level)) / slope
                    if noise_mm > 0 and abs(distance) < 4 + 2.5 * noise_mm:
                        distance += noise_mm * sample_texture(
                            p * frequency + phase, q * frequency - 3 * phase, r * frequency
                        )
                    if is_painting:
                        out[k, j, i] += compute_partial_volume(distance, width) * (
                            solid.hu - out[k, j, i]
                        )
                    else:
                        out[k, j, i] = -smooth_max(-out[k, j, i], -distance, width)
