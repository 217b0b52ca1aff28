"""Ray casting and shading of surfaces, and the wall as an endoscope would see it."""

from typing import NamedTuple

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.colon.cleansing import cleanse_block
from mtdist.colon.sampling import (
    SURFACE_HU,
    apply_along_axes,
    interpolate_point,
    make_orthonormal_bases,
)
from mtdist.imaging.volume import Volume

MUCOSA_COLOR = np.array([238, 160, 140], np.float32)


class EndoluminalView(NamedTuple):
    """A rendering of the wall from inside the lumen."""

    rgb: np.ndarray
    ring_fraction: float  # the diameter of a ring around the finding, over the image's side


def render_endoluminal_view(
    volume: Volume,
    center_mm: np.ndarray,
    normal_xyz: np.ndarray,
    diameter_mm: float,
    fluid_hu: float,
    side_pixels: int,
) -> EndoluminalView:
    """Render a finding from the lumen, obliquely so that its height is visible.

    Parameters
    ----------
    volume : Volume
    center_mm, normal_xyz : numpy.ndarray
        The finding's position, and the wall's normal toward the lumen, in LPS.
    diameter_mm : float
    fluid_hu : float
        The attenuation of tagged fluid, which is cleansed, or 0.
    side_pixels : int

    Returns
    -------
    EndoluminalView
    """
    max_distance_mm = min(1.5 * diameter_mm + 9, 60)
    normal = normal_xyz[::-1] / np.linalg.norm(normal_xyz)
    block = volume.around(center_mm, max_distance_mm + 10)
    spacing = np.asarray(block.geometry.spacing_zyx_mm)
    # A block's faces are not cleansed, and fluid there would look like wall.
    hu = cleanse_block(block, fluid_hu)[1:-1, 1:-1, 1:-1]
    image = smooth_image(hu, 0.8 / spacing) - np.float32(SURFACE_HU)
    center = block.geometry.to_index(center_mm) - 1

    # Of the lines of sight around the normal, select the one with most clearance for the camera.
    angles = np.arange(12) * np.pi / 6
    directions = [
        (1, tilt * np.cos(a), tilt * np.sin(a)) for tilt in (0.7, 1.5, 0.2) for a in angles
    ]
    lines = normalize_vectors(np.array(directions) @ make_orthonormal_bases(normal[None])[0])
    exit_mm, _ = cast_rays(-image, center, lines / spacing, max_distance_mm)
    exit_mm = np.minimum(exit_mm, max_distance_mm) + 0.5
    # The bundle of rays is as wide as the finding, so that no fold hides a part of it.
    bundle = np.array(
        [(0, 0, 0), (0, 1, 0), (0, -1, 0), (0, 0, 1), (0, 0, -1)]
    ) @ make_orthonormal_bases(lines)
    starts = (lines * exit_mm[:, None])[:, None] + 0.3 * diameter_mm * bundle
    steps = np.repeat(lines / spacing, bundle.shape[1], axis=0)
    clearance, _ = cast_rays(
        image, center + starts.reshape(-1, 3) / spacing, steps, max_distance_mm
    )
    clearance = np.minimum(clearance, max_distance_mm).reshape(len(lines), -1)
    clearance = np.minimum(clearance[:, 0], (clearance.min(1) + np.median(clearance, 1)) / 2 + 4)
    distances = np.minimum(exit_mm + np.maximum(clearance - 2, clearance / 2), max_distance_mm)
    quality = (distances - 1.5 * exit_mm) * np.repeat([1, 0.8, 0.85], len(angles))
    line, distance = lines[quality.argmax()], distances[quality.argmax()]

    down = normalize_vectors(line * (line @ normal) - normal)
    half_width = float(np.clip(max(1.3 * diameter_mm, 11) / distance, 0.6, 1.4))
    offsets = np.linspace(-half_width, half_width, side_pixels)
    # In z, y, x order a cross product changes its sign.
    right = np.cross(-line, down)
    rays = normalize_vectors(
        offsets[:, None, None] * down + offsets[:, None] * right - line
    ).reshape(-1, 3)
    depth, gradient = cast_rays(image, center + line * distance / spacing, rays / spacing, 150)
    brightness = compute_shading(gradient / spacing, rays, 0.35 * (down + right))
    brightness *= np.clip(1.2 - 0.28 * depth / distance, 0, 1)
    rgb = apply_color(brightness, MUCOSA_COLOR).reshape(side_pixels, side_pixels, 3)
    return EndoluminalView(rgb, (diameter_mm + 4) / (2 * distance * half_width))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors along the last axis to unit length. A zero vector stays zero."""
    return vectors / np.sqrt(np.einsum("...i,...i", vectors, vectors) + 1e-12)[..., None]


def smooth_image(image: np.ndarray, sigmas: np.ndarray) -> np.ndarray:
    """Apply a Gaussian filter, with a standard deviation in voxels for each axis."""
    matrices = []
    for side, sigma in zip(image.shape, sigmas, strict=True):
        distances = np.abs(np.arange(side) - np.arange(side)[:, None]) / sigma
        # The far tail is cut, because denormal numbers are slow.
        weights = np.exp(-0.5 * distances**2) * (distances < 4)
        matrices.append((weights / weights.sum(1, keepdims=True)).astype(np.float32))
    return apply_along_axes(image, matrices)


def compute_shading(gradient: np.ndarray, rays: np.ndarray, light_offset: np.ndarray) -> np.ndarray:
    """Return the brightness, about 0 to 1, under a light that is offset from the camera."""
    cosine = np.maximum(
        np.einsum("...i,...i", normalize_vectors(gradient), normalize_vectors(rays + light_offset)),
        0,
    )
    return 0.12 + 0.8 * cosine**1.4 + 0.14 * cosine**40


def apply_color(brightness: np.ndarray, color: np.ndarray) -> np.ndarray:
    """Return 8-bit RGB for each brightness, from one color or one for each."""
    highlight = 250 * np.maximum(brightness - 0.92, 0)
    return np.clip(brightness[:, None] * color + highlight[:, None], 0, 255).astype(np.uint8)


def cast_rays(
    image: np.ndarray, starts: np.ndarray, steps: np.ndarray, limit_mm: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return each ray's distance to the first positive value (or infinity), and the gradient there.

    `starts` are indices, and `steps` are indices per mm.
    """
    starts, steps = (np.array(rays, order="C") for rays in np.broadcast_arrays(starts, steps))
    depth, gradient = np.full(len(starts), np.inf), np.zeros((len(starts), 3))
    _march_rays(image, starts, steps, float(limit_mm), depth, gradient)
    return depth, gradient


@jit(fastmath=FAST_MATH)
def _march_rays(
    image: np.ndarray,
    starts: np.ndarray,
    steps: np.ndarray,
    limit_mm: float,
    depth: np.ndarray,
    gradient: np.ndarray,
) -> None:
    nz, ny, nx = image.shape
    for n in range(len(starts)):
        z, y, x = starts[n, 0], starts[n, 1], starts[n, 2]
        dz, dy, dx = steps[n, 0], steps[n, 1], steps[n, 2]
        distance, previous = 0.0, 0.0
        while distance < limit_mm and 0 <= z <= nz - 1 and 0 <= y <= ny - 1 and 0 <= x <= nx - 1:
            value = interpolate_point(image, z, y, x)
            if value > 0:
                overshoot = value / (value - previous) if distance > 0 else 0.0
                z, y, x = z - overshoot * dz, y - overshoot * dy, x - overshoot * dx
                depth[n] = distance - overshoot
                gradient[n, 0] = interpolate_point(image, z + 1, y, x) - interpolate_point(
                    image, z - 1, y, x
                )
                gradient[n, 1] = interpolate_point(image, z, y + 1, x) - interpolate_point(
                    image, z, y - 1, x
                )
                gradient[n, 2] = interpolate_point(image, z, y, x + 1) - interpolate_point(
                    image, z, y, x - 1
                )
                break
            z, y, x, distance, previous = z + dz, y + dy, x + dx, distance + 1, value
