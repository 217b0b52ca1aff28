"""The bowel as rings along a centerline, and the colon of tiny and compact phantoms."""

import numpy as np
from numpy.random import Generator
from scipy.ndimage import gaussian_filter1d

from mtdist.simulate.body import Body
from mtdist.simulate.collapse import apply_radius_limit
from mtdist.simulate.solids import make_frame, normalize_vectors

RING_MM = 2.5
MIN_GAS_ML = 510  # by `compute_volume_ml`, which folds and bends reduce by up to 40%
RING = np.dtype(
    [
        ("center", "f8", 3),
        ("axes", "f8", (3, 3)),  # along the bowel, toward a taenia, and across
        ("radius", "f8"),
        ("ovality", "f8"),
        ("triangularity", "f8"),
        ("taenia_mm", "f8"),
        ("distance_mm", "f8"),  # along the centerline; offset by 1e4 between organs
        ("wall_mm", "f8"),
        ("roughness_mm", "f8"),  # the fine roughness of the mucosa
        ("level", "f8"),  # of the fluid, along gravity; infinite if there is none
        ("fluid_hu", "f8"),
        ("sedimentation", "f8"),  # the relative increase in fluid HU per mm of depth
        ("heterogeneity", "f8"),  # the relative standard deviation of fluid HU
        ("coat_mm", "f8"),
        ("segment", "i8"),  # an index into SEGMENTS, or -1
    ]
)

# From the rectum to the cecum, as fractions of the cavity. The patient's left is +x.
_WAYPOINTS = np.array(
    [
        (0.0, 0.4, -0.9),
        (0.0, 0.3, -0.55),
        (-0.1, -0.3, -0.35),
        (0.3, -0.6, -0.6),
        (0.75, 0.1, -0.65),
        (0.8, 0.45, 0.1),
        (0.7, 0.3, 0.85),
        (0.45, -0.55, 0.6),
        (0.0, -0.7, 0.25),
        (-0.45, -0.55, 0.55),
        (-0.65, 0.3, 0.65),
        (-0.8, 0.25, 0.0),
        (-0.65, -0.2, -0.6),
    ]
)
_CALIBER = (0, 0.08, 0.18, 0.4, 0.6, 0.85, 1), (1.05, 1.05, 0.72, 0.85, 1.05, 1.15, 1.25)


def draw_smooth_noise(rng: Generator, count: int, sigma: float) -> np.ndarray:
    """Draw `count` values of unit variance, smoothed by a Gaussian of `sigma` samples."""
    margin = int(3 * sigma)
    noise = gaussian_filter1d(rng.normal(size=count + 2 * margin), sigma)
    return noise[margin : margin + count] * np.sqrt(3.545 * sigma)


def compute_arc_length(points: np.ndarray) -> np.ndarray:
    """Compute the distance along a path to each of its points."""
    return np.append(0, np.cumsum(np.linalg.norm(np.diff(points, axis=0), axis=1)))


def compute_volume_ml(radii: np.ndarray) -> float:
    """Compute the volume of a straight, smooth tube with these ring radii."""
    return float(np.square(radii).sum() * np.pi * RING_MM / 1000)


def draw_colon(rng: Generator, body: Body) -> np.ndarray:
    """Draw the rings of a distended tiny or compact colon."""
    if body.size == "tiny":
        ends = np.array([(-0.62, 0, -0.1), (0, 0, 0.1), (0.62, 0, -0.1)])
        waypoints = (ends + rng.normal(0, (0.02, 0.25, 0.2), (3, 3))) * body.cavity
    else:
        waypoints = (_WAYPOINTS + rng.normal(0, 0.16, _WAYPOINTS.shape)) * body.cavity
        waypoints[:2, 0] *= 0.3
    path = resample_path(waypoints, max(int(compute_arc_length(waypoints)[-1] / 10), 6))
    if body.size == "tiny":
        radii = np.full(len(path), rng.uniform(18.5, 21))
    else:
        for axis in range(3):
            path[:, axis] += draw_smooth_noise(rng, len(path), 3) * body.cavity[2] / 12
        radii = rng.uniform(15.5, 22.5) * np.interp(np.linspace(0, 1, len(path)), *_CALIBER)
        radii = np.clip(radii * np.exp(0.12 * draw_smooth_noise(rng, len(path), 3)), 9, 30)
    # The second value is unused, but removing the draw would change every seed's phantom.
    length_mm, _ = rng.uniform(560, 820, 2)
    path = _relax_path(
        path, radii, body, np.empty(0, RING), 40, 0 if body.size == "tiny" else length_mm
    )
    rings = make_rings(path, radii, int(compute_arc_length(path)[-1] / RING_MM))
    add_wall_properties(rng, rings, body)
    if body.size != "tiny":
        boundaries = (
            compute_arc_length(waypoints)[[1, 4, 6, 10]] / compute_arc_length(waypoints)[-1]
        )
        rings["segment"] = np.searchsorted(boundaries, np.linspace(0, 1, len(rings)))
    return rings


def add_wall_properties(rng: Generator, rings: np.ndarray, body: Body) -> None:
    """Draw the cross-section, wall thickness and frame of each ring, in place."""
    count = len(rings)
    rings["radius"] *= 1 + 0.03 * draw_smooth_noise(rng, count, 3)
    rings["ovality"] = 0.07 * np.clip(draw_smooth_noise(rng, count, 12), -2, 2)
    rings["triangularity"] = np.clip(
        rng.uniform(0.02, 0.07) + 0.03 * draw_smooth_noise(rng, count, 20), 0, 0.11
    )
    rings["taenia_mm"] = np.maximum(
        rng.uniform(0, 1.2) + 0.5 * draw_smooth_noise(rng, count, 20), 0
    )
    rings["wall_mm"] = np.clip(
        rng.triangular(0.8, 1, 2.8) + 0.3 * draw_smooth_noise(rng, count, 10), 0.9, 3
    )
    rings["roughness_mm"] = np.clip(
        rng.uniform(0, 0.12) + 0.07 * draw_smooth_noise(rng, count, 8), 0, 0.3
    )
    if body.size != "tiny" and rng.random() < 0.55:  # a sigmoid with thickened muscle
        fraction = np.exp(-(((np.linspace(0, 1, count) - rng.uniform(0.2, 0.32)) / 0.12) ** 4))
        rings["wall_mm"] += fraction * rng.uniform(1.5, 4)
        rings["radius"] *= 1 - fraction * rng.uniform(0, 0.25)
    orient_rings(rings, rng.normal(size=3), 0.35 * draw_smooth_noise(rng, count, 25))


def pose_colon(
    rng: Generator, colon: np.ndarray, body: Body, min_radii: np.ndarray, limit: np.ndarray | None
) -> np.ndarray:
    """Displace and distend a tiny or compact colon for one scan.

    Radii are clipped to `limit`. If it is None, random stenoses narrow them to `min_radii`.
    """
    count, is_tiny = len(colon), body.size == "tiny"
    rings = colon.copy()
    rings["radius"] *= np.exp((0.02 if is_tiny else 0.08) * draw_smooth_noise(rng, count, 20))
    if not is_tiny:
        rings["radius"] *= max(np.sqrt(1.3 * MIN_GAS_ML / compute_volume_ml(rings["radius"])), 1)
    if limit is not None:
        min_radii = np.maximum(min_radii, 12)
    rings["radius"] = np.clip(rings["radius"], min_radii, 30)
    displaced = colon["center"] + np.column_stack(
        [draw_smooth_noise(rng, count, 20) for _ in "xyz"]
    ) * (body.cavity[2] / 14)
    nodes = np.linspace(0, count - 1, max(count // 4, 6)).astype(int)
    length = 0 if is_tiny else colon["distance_mm"][-1]
    path = _relax_path(
        displaced[nodes], rings["radius"][nodes], body, np.empty(0, RING), 16, length
    )
    resampled = make_rings(path, rings["radius"][nodes], count)
    rings["center"], rings["distance_mm"] = resampled["center"], resampled["distance_mm"]
    tangent = normalize_vectors(np.gradient(rings["center"], axis=0))
    set_ring_axes(rings, tangent, colon["axes"][:, 1])
    if limit is not None:
        apply_radius_limit(rings, limit)
        return rings

    for _ in range(0 if is_tiny else rng.poisson(count / 220)):
        middle, half_width = rng.uniform(0.12, 0.75) * count, rng.uniform(8, 22)
        fraction = np.exp(-(((np.arange(count) - middle) / half_width) ** 4))
        narrow_radius = rng.uniform(-2, 2.5) if rng.random() < 0.35 else rng.uniform(6, 10)
        radius = np.maximum(
            rings["radius"] + fraction * (narrow_radius - rings["radius"]), min_radii
        )
        if compute_volume_ml(radius) > 1.15 * MIN_GAS_ML:
            contraction = np.clip(1 - radius / rings["radius"], 0, 1)
            rings["wall_mm"] = np.minimum(rings["wall_mm"] + contraction * rng.uniform(2, 5), 7)
            rings["radius"] = radius
    return rings


def draw_neighbors(rng: Generator, colon: np.ndarray, body: Body) -> list[np.ndarray]:
    """Draw the rings of small-bowel loops and the stomach, outside the rings of `colon`."""
    counts = {"tiny": 0, "compact": int(rng.integers(1, 5)), "full": int(rng.integers(6, 16))}
    loop_count = counts[body.size]
    occupied, organs = colon[::3], []
    for index in range(loop_count + (body.lung_mm > 0)):
        if index == loop_count:
            radius, steps = rng.uniform(0.14, 0.22) * body.cavity[0], 7
            starts = rng.normal((0.3, -0.2, 0.85), 0.15, (12, 3)) * body.cavity
        else:
            radius, steps = rng.uniform(6, 12), int(rng.integers(5, 16))
            starts = rng.uniform(-0.75, 0.75, (12, 3)) * body.cavity
        start = starts[_compute_clearance(starts, occupied).argmax()]
        heading = rng.normal(size=3) + np.cumsum(rng.normal(0, 0.6, (steps, 3)), 0)
        path = np.cumsum(10 * normalize_vectors(heading), 0)
        radii = radius * np.exp(0.15 * draw_smooth_noise(rng, steps, 1.5))
        path = _relax_path(path - path.mean(0) + start, radii, body, occupied, iteration_count=12)
        rings = make_rings(path, radii, max(int(compute_arc_length(path)[-1] / RING_MM), 4))
        # It may overlap the colon by at most 1 mm.
        rings["radius"] = np.minimum(
            rings["radius"], _compute_clearance(rings["center"], colon) + 1
        )
        rings["distance_mm"] += 1e4 * (index + 1)
        rings["wall_mm"] = rng.uniform(2.5, 5) if index == loop_count else rng.uniform(1.2, 2.5)
        orient_rings(rings, rng.normal(size=3), np.zeros(len(rings)))
        organs.append(rings)
        occupied = np.concatenate([occupied, rings[::3]])
    return organs


def get_radial_direction(ring: np.ndarray, angle: float) -> np.ndarray:
    """Return the direction from a ring's center to its wall, at `angle` from the first taenia."""
    return np.cos(angle) * ring["axes"][1] + np.sin(angle) * ring["axes"][2]


def compute_ring_angle(ring: np.ndarray, direction: np.ndarray) -> float:
    """Compute the angle of `direction` around a ring, from the first taenia."""
    return float(np.arctan2(ring["axes"][2] @ direction, ring["axes"][1] @ direction))


def _compute_clearance(points: np.ndarray, rings: np.ndarray) -> np.ndarray:
    return (np.linalg.norm(points[:, None] - rings["center"], axis=2) - rings["radius"]).min(1)


def resample_path(points: np.ndarray, count: int) -> np.ndarray:
    """Resample a polyline at `count` evenly spaced points."""
    along = compute_arc_length(points)
    steps = np.linspace(0, along[-1], count)
    return np.column_stack([np.interp(steps, along, column) for column in points.T])


def _relax_path(
    path: np.ndarray,
    radii: np.ndarray,
    body: Body,
    obstacles: np.ndarray,
    iteration_count: int,
    length_mm: float = 0,
) -> np.ndarray:
    """Move a path into the cavity until its loops overlap only slightly.

    With `length_mm`, bends grow until the path has that length, and its first point is fixed.
    """
    count, first_point = len(path), path[0]
    contact_mm = 0.93 * (radii[:, None] + np.append(radii, obstacles["radius"]))
    index_offset = np.abs(np.arange(count)[:, None] - np.arange(count))
    step = max(compute_arc_length(path)[-1], length_mm) / count
    contact_mm[:, :count] *= index_offset * step > 1.5 * contact_mm[:, :count]
    for _ in range(iteration_count):
        if (deficit_mm := length_mm - compute_arc_length(path)[-1]) > 0:
            near, far = (gaussian_filter1d(path, sigma, 0, mode="nearest") for sigma in (1.5, 3))
            path = path + (near - far) * min(deficit_mm / 150, 0.7)
        offsets = path[:, None] - np.concatenate([path, obstacles["center"]])
        distance = np.sqrt(np.einsum("ijk,ijk->ij", offsets, offsets)) + 1e-6
        overlap = np.maximum(contact_mm - distance, 0)
        push = np.einsum("ij,ijk->ik", overlap / distance, offsets)
        path = path + 0.7 * push / np.maximum((overlap > 0).sum(1), 1)[:, None]
        bend = (path[:-2] + path[2:]) / 2 - path[1:-1]
        # Only sharp bends are smoothed, since smoothing shortens the path.
        sharpness = np.linalg.norm(bend, axis=1) * radii[1:-1] * 2 / step**2
        path[1:-1] += bend * np.clip(sharpness - 0.8, 0.01, 0.5)[:, None]
        if length_mm:
            path[0] = first_point
        path = resample_path(body.clamp_to_cavity(path, radii), count)
    return path


def make_rings(path: np.ndarray, radii: np.ndarray, count: int) -> np.ndarray:
    """Make `count` evenly spaced, empty rings along a smoothed path."""
    rings = np.zeros(count, RING)
    rings["segment"] = -1
    rings["center"] = gaussian_filter1d(resample_path(path, count), 2, axis=0, mode="nearest")
    rings["radius"] = np.interp(np.linspace(0, 1, count), np.linspace(0, 1, len(radii)), radii)
    rings["distance_mm"], rings["level"] = compute_arc_length(rings["center"]), np.inf
    return rings


def orient_rings(rings: np.ndarray, start: np.ndarray, twist: np.ndarray) -> None:
    """Set the rings' axes by parallel transport of `start`, rotated by `twist` radians."""
    tangent = normalize_vectors(np.gradient(rings["center"], axis=0))
    transported = np.empty_like(tangent)
    side = make_frame(tangent[0], start)[1]
    for index, along in enumerate(tangent):
        side = side - along * (along @ side)
        transported[index] = side = side / np.sqrt(side @ side)
    set_ring_axes(rings, tangent, twist_vectors(transported, tangent, twist))


def twist_vectors(vectors: np.ndarray, tangent: np.ndarray, angle: np.ndarray) -> np.ndarray:
    """Rotate vectors that are perpendicular to `tangent` about it, by `angle` in radians."""
    return np.cos(angle)[:, None] * vectors + np.sin(angle)[:, None] * np.cross(tangent, vectors)


def set_ring_axes(rings: np.ndarray, tangent: np.ndarray, reference: np.ndarray) -> None:
    """Set orthonormal axes whose first is `tangent` and whose second is nearest to `reference`."""
    side = normalize_vectors(reference - tangent * (tangent * reference).sum(1, keepdims=True))
    rings["axes"] = np.stack([tangent, side, np.cross(tangent, side)], 1)
