"""The features of each candidate. Shapes are relative to its size and its normal."""

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.colon.caps import compute_curvatures
from mtdist.colon.lesions import RAYS, Lesions
from mtdist.colon.sampling import (
    AIR_HU,
    interpolate_point,
    interpolate_points,
    make_sphere_directions,
)
from mtdist.colon.wall import Wall
from mtdist.imaging.volume import Volume

# Rings around the normal: (height above the center, radius), in lesion radii.
_RINGS = {
    "crown": (0.25, 0.6),
    "waist": (0.0, 1.3),
    "foot": (-0.5, 1.3),
    "skirt": (-0.5, 2.0),
    "ground": (-1.1, 1.3),
    "beyond": (0.5, 2.0),
}
_SHELLS = {"near": 1.4, "far": 2.2}

FEATURES = (
    "log_diameter",
    "log_radius",
    "wrap",
    "misfit",
    "filled",
    "surface_share",
    "exposed_share",
    "height",
    "narrowest",
    "thickness",
    "normal_spread",
    "normal_roundness",
    "shape_index",
    "shape_index_sd",
    "cap_share",
    "curvature_high",
    "curvature_low",
    "edge_sharpness",
    *(f"{ring}_{statistic}" for ring in _RINGS for statistic in ("tissue", "peak", "ridge")),
    *(f"{shell}_{statistic}" for shell in _SHELLS for statistic in ("tissue", "lopsided", "flat")),
    "clearance",
    "core_hu",
    "core_sd",
    "core_low_hu",
    "core_high_hu",
    "body_hu",
    "body_sd",
    "gas_share",
    "fat_share",
    "dense_share",
    "noise",
    "rim_hu",
    "base_hu",
    "tagged_around",
)


def compute_features(volume: Volume, wall: Wall, lesions: Lesions, diameter: np.ndarray) -> dict:
    """Compute every feature in FEATURES, as one array each."""
    image = wall.volume.hu
    return {
        **_measure_surface(lesions, diameter),
        **_measure_curvature(image, lesions),
        **_measure_surroundings(image, lesions, diameter / 2),
        **_measure_intensity(volume, lesions, diameter / 2),
    }


def _measure_surface(lesions: Lesions, diameter: np.ndarray) -> dict:
    frame = lesions.frame
    across = lesions.normals @ frame[:, 1:].swapaxes(1, 2)
    eigenvalues = np.linalg.eigvalsh(lesions.average_outer(across, across))
    hits_gas = lesions.normals.any(axis=2)
    depth = np.linalg.norm(lesions.points - lesions.center[:, None], axis=2)
    return {
        "log_diameter": np.log(diameter),
        "log_radius": np.log(lesions.radius),
        "wrap": lesions.wrap,
        "misfit": lesions.average_surface(lesions.misfit),
        "filled": np.minimum(lesions.fill_fraction, 1),
        "surface_share": (lesions.area > 0).mean(axis=1),
        "exposed_share": hits_gas.mean(axis=1),
        "height": lesions.measure_widths(frame[:, :1])[:, 0] / diameter,
        "narrowest": lesions.measure_widths(_make_circles(frame, 16)[:, :8]).min(axis=1) / diameter,
        "thickness": np.minimum(np.percentile(depth, 10, axis=1) / diameter, 1),
        "normal_spread": eigenvalues[:, 0],
        "normal_roundness": eigenvalues[:, 0] / (eigenvalues[:, 1] + 1e-6),
    }


def _measure_curvature(image: np.ndarray, lesions: Lesions) -> dict:
    out = np.zeros((*lesions.area.shape, 3))
    _sample_curvatures(
        image, lesions.points, lesions.area, np.maximum(1.0, 0.3 * lesions.radius), out
    )
    high, low = (np.clip(out[..., n] * lesions.radius[:, None], -3, 3) for n in range(2))
    index = 0.5 + np.arctan2(high + low, high - low) / np.pi
    mean_index = lesions.average_surface(index)
    return {
        "shape_index": mean_index,
        "shape_index_sd": np.sqrt(lesions.average_surface((index - mean_index[:, None]) ** 2)),
        "cap_share": lesions.average_surface(index > 0.875),
        "curvature_high": lesions.average_surface(high),
        "curvature_low": lesions.average_surface(low),
        "edge_sharpness": lesions.average_surface(out[..., 2]) / 1000,
    }


@jit(fastmath=FAST_MATH)
def _sample_curvatures(
    image: np.ndarray, points: np.ndarray, area: np.ndarray, steps: np.ndarray, out: np.ndarray
) -> None:
    patch = np.empty((3, 3, 3), np.float32)
    for n in range(points.shape[0]):
        h = steps[n]
        for r in range(points.shape[1]):
            if area[n, r] <= 0:
                continue
            z, y, x = points[n, r, 0] - h, points[n, r, 1] - h, points[n, r, 2] - h
            for k in range(3):
                for j in range(3):
                    for i in range(3):
                        if k == 1 or j == 1 or i == 1:
                            patch[k, j, i] = interpolate_point(
                                image, z + k * h, y + j * h, x + i * h
                            )
            k1, k2, slope = compute_curvatures(patch, 1, 1, 1)
            out[n, r, 0], out[n, r, 1], out[n, r, 2] = k1 / h, k2 / h, 2 * slope


def _make_circles(frame: np.ndarray, count: int) -> np.ndarray:
    """Return unit vectors (n, count, 3) around each frame's first axis."""
    angles = np.arange(count) * 2 * np.pi / count
    return np.column_stack([np.cos(angles), np.sin(angles)]) @ frame[:, 1:]


def _measure_surroundings(image: np.ndarray, lesions: Lesions, radius: np.ndarray) -> dict:
    center, size = lesions.center[:, None], np.maximum(radius, 2.0)[:, None, None]

    def sample_tissue(offsets: np.ndarray) -> np.ndarray:
        return np.clip(1 - interpolate_points(image, center + size * offsets) / AIR_HU, 0, 1)

    features = {}
    circle, up = _make_circles(lesions.frame, 24), lesions.normal[:, None]
    for name, (height, across) in _RINGS.items():
        ring = sample_tissue(height * up + across * circle)
        features[f"{name}_tissue"] = ring.mean(axis=1)
        features[f"{name}_peak"] = ring.max(axis=1)
        # A fold passes through: tissue on two opposite sides, allowing for a bend.
        opposite = np.max([np.roll(ring, shift, axis=1) for shift in (10, 11, 12, 13, 14)], axis=0)
        features[f"{name}_ridge"] = np.minimum(ring, opposite).max(axis=1) - ring.mean(axis=1)
    rays = RAYS[::2]
    for name, distance in _SHELLS.items():
        shell = sample_tissue(distance * rays)
        weights = shell / (shell.sum(axis=1, keepdims=True) + 1e-3)
        mean = weights @ rays
        moments = np.einsum("nr,ri,rj->nij", weights, rays, rays, optimize=True)
        eigenvalues = np.linalg.eigvalsh(moments - mean[:, :, None] * mean[:, None])
        features[f"{name}_tissue"] = shell.mean(axis=1)
        features[f"{name}_lopsided"] = np.linalg.norm(mean, axis=1)
        features[f"{name}_flat"] = eigenvalues[:, 1] / (eigenvalues[:, 2] + 1e-6)
    features["clearance"] = 1 - sample_tissue(np.linspace(1, 3, 8)[:, None] * up).mean(axis=1)
    return features


def _measure_intensity(volume: Volume, lesions: Lesions, radius: np.ndarray) -> dict:
    """Measure HU before cleansing: polyps are uniform soft tissue, unlike stool, valve or tube."""
    spacing = np.asarray(volume.geometry.spacing_zyx_mm)
    size = radius[:, None, None]
    # Deep enough under a low dome's surface to be clear of its blur.
    height = lesions.measure_widths(lesions.normal[:, None])
    core_center = lesions.center - lesions.normal * np.clip(2.2 - 0.5 * height, 0, None)

    def sample_hu(points: np.ndarray) -> np.ndarray:
        values = interpolate_points(volume.hu, points / spacing)
        return np.where(values < -1100, 0, np.minimum(values, 1500))

    ball = make_sphere_directions(48) * np.cbrt((np.arange(48) * 29 % 48 + 0.5) / 48)[:, None]
    core = sample_hu(core_center[:, None] + np.maximum(0.6 * size - 0.8, 0.6) * ball)
    beneath = (lesions.center - lesions.normal * (radius[:, None] + 2))[:, None] + 0.5 * size * ball
    base = sample_hu(beneath)
    # Stool is identified by its mottle, relative to the scan's noise.
    noise = np.median(np.abs(sample_hu(beneath + (0, 1.5, 1.5)) - base), axis=1)
    subsurface = lesions.points - 1.5 * lesions.normals
    rim = sample_hu(subsurface)
    depth_fractions = np.array([0.3, 0.55, 0.8])[:, None]
    body = sample_hu(
        core_center[:, None, None]
        + depth_fractions * (subsurface - core_center[:, None])[:, :, None]
    )

    def average_body(values: np.ndarray) -> np.ndarray:
        return lesions.average_surface(values).mean(axis=1)

    body_hu = average_body(body)
    outside = sample_hu(lesions.points + 1.5 * lesions.normals)
    low, high = np.percentile(core, [10, 90], axis=1)
    return {
        "core_hu": _compress_hu(np.median(core, axis=1)),
        "core_sd": np.log(core.std(axis=1) + 10),
        "core_low_hu": _compress_hu(low),
        "core_high_hu": _compress_hu(high),
        "body_hu": _compress_hu(body_hu),
        "body_sd": np.log(np.sqrt(average_body((body - body_hu[:, None, None]) ** 2)) + 10),
        "gas_share": average_body(body < -200),
        "fat_share": average_body((body >= -200) & (body < -25)),
        "dense_share": average_body(body > 160),
        "noise": np.log(noise + 5),
        "rim_hu": _compress_hu(lesions.average_surface(rim)),
        "base_hu": _compress_hu(np.median(base, axis=1)),
        "tagged_around": lesions.average_surface(outside > 100),
    }


def _compress_hu(hu: np.ndarray) -> np.ndarray:
    """Map HU linearly across fat and soft tissue, and logarithmically beyond them."""
    return np.arcsinh(hu / 100)
