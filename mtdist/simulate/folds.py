"""Haustral folds: warped crescents that protrude from the wall and constrict it."""

import math

import numpy as np
from numpy.random import Generator

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.simulate.centerline import RING_MM, draw_smooth_noise
from mtdist.simulate.solids import get_index_range, normalize_vectors, smooth_max

FOLD = np.dtype(
    [
        ("ring", "i8"),
        ("angle", "f8"),  # of its middle, around the ring
        ("half_arc", "f8"),
        ("tilt", "f8", 2),  # of its plane, toward the ring's second and third axes
        ("height", "f8"),  # like `waist`, a fraction of the radius; mm after `pose_folds`
        ("waist", "f8"),  # the constriction of the wall, between which haustra bulge
        ("waist_mm", "f8"),  # the half-length of the constriction
        ("half_mm", "f8"),  # half its thickness
        ("fillet", "f8"),
        ("curl", "f8"),
        ("lean", "f8"),
        ("bulb", "f8"),  # swelling of the free edge
        ("waviness", "f8"),
        ("knot_offset_mm", "f8"),  # the lateral offset of its kink and swelling
        ("kink", "f8"),
        ("knot_mm", "f8"),
        ("center", "f8", 3),
        ("axes", "f8", (3, 3)),  # across its plane, toward its middle, and sideways
        ("max_distance", "f8"),
    ]
)


def draw_folds(rng: Generator, rings: np.ndarray) -> np.ndarray:
    """Draw the folds of a colon in three rows between the taeniae, denser where it is narrow."""
    count = len(rings)
    pitch = rng.uniform(13, 22) * np.exp(0.2 * draw_smooth_noise(rng, count, 25)) / RING_MM
    pitch *= (rings["radius"] / 19) ** 0.6
    stations = np.flatnonzero(np.diff(np.cumsum(1 / pitch).astype(int)))
    ring = np.repeat(stations, 3) + rng.normal(0, rng.uniform(0.5, 2), 3 * len(stations))
    angle = np.tile([1, 3, 5], len(stations)) * np.pi / 3
    is_retained = rng.random(len(ring)) < rng.uniform(0.7, 1)
    # The blind end has folds too, which converge on its tip.
    ring, angle = (
        np.append(ring[is_retained], [count] * 2),
        np.append(angle[is_retained], rng.uniform(0, 6.3, 2)),
    )
    n = len(ring)
    folds = np.zeros(n, FOLD)
    folds["ring"] = np.clip(ring.round(), 0, count - 1)
    folds["angle"] = angle + rng.normal(0, 0.2, n)
    folds["half_arc"] = rng.uniform(1.0, 1.6, n) + 0.8 * (rng.random(n) < 0.15)
    folds["tilt"] = rng.normal(0, 0.12, (n, 2)) * rng.choice([1, 1, 1, 3], (n, 1))
    folds["tilt"][-2:] = rng.normal(0, 1.2, (2, 2))
    thickness_factor = np.exp(0.25 * draw_smooth_noise(rng, count, 25))[
        folds["ring"]
    ] * rng.lognormal(0, 0.22, n)
    folds["half_mm"] = np.clip(rng.uniform(1.0, 2.1) * thickness_factor, 0.7, 4)
    heights = rng.uniform(0.18, 0.38) * rng.lognormal(0, 0.35, n) / np.sqrt(thickness_factor)
    folds["height"] = np.clip(heights, 0.08, 0.6)
    folds["waist"] = rng.uniform(0.1, 0.28) * rng.uniform(0.5, 1.2, n)
    folds["waist_mm"] = np.clip(0.62 * RING_MM * pitch[folds["ring"]], 6, 14)
    folds["fillet"] = rng.uniform(1.5, 4.5, n)
    folds["curl"], folds["lean"] = rng.normal(0, 0.005, n), rng.normal(0, 0.15, n)
    folds["bulb"] = rng.uniform(0.3, 1.5, n) * (rng.random(n) < rng.uniform(0.15, 0.5))
    folds["knot_offset_mm"] = rng.normal(0, 5, n)
    folds["kink"] = rng.normal(0, 0.3, n).clip(-0.5, 0.5) * (rng.random(n) < 0.25)
    folds["knot_mm"] = rng.uniform(0.4, 1.3, n) * (rng.random(n) < 0.25)
    folds["waviness"] = np.minimum(rng.uniform(0.08, 0.4) * rng.lognormal(0, 0.5, n), 1)

    # A branch meets its parent at one point of the wall, and diverges from there.
    branches = folds[rng.random(n) < rng.uniform(0.1, 0.35)]
    n = len(branches)
    junction_angle = branches["angle"] + rng.uniform(-0.6, 0.6, n) * branches["half_arc"]
    branch_tilt = rng.choice([-1, 1], n) * rng.uniform(0.35, 0.9, n)
    branches["tilt"] += branch_tilt[:, None] * np.column_stack(
        [-np.sin(junction_angle), np.cos(junction_angle)]
    )
    branches["half_arc"] = rng.uniform(0.7, 1.2, n)
    branches["angle"] = junction_angle + rng.choice([-0.5, 0.5], n) * branches["half_arc"]
    branches["height"] *= rng.uniform(0.6, 1, n)
    branches["waist"] *= 0.3
    return np.concatenate([folds, branches])


def draw_circular_folds(rng: Generator, first: int, count: int) -> np.ndarray:
    """Draw the thin, dense folds of a small-bowel loop of `count` rings from index `first`."""
    ring = np.arange(first + 1, first + count, rng.integers(2, 5))
    folds = np.zeros(len(ring), FOLD)
    folds["ring"], folds["angle"] = ring, rng.uniform(0, 2 * np.pi, len(ring))
    folds["tilt"] = rng.normal(0, 0.12, (len(ring), 2))
    folds["half_arc"], folds["height"] = 2.5, rng.uniform(0.12, 0.3)
    folds["half_mm"], folds["fillet"], folds["waist_mm"] = rng.uniform(0.6, 1.1), 1.5, 4
    return folds


def pose_folds(folds: np.ndarray, rings: np.ndarray) -> np.ndarray:
    """Place the folds on the rings of one scan. A thickened wall has thicker folds."""
    folds, fold_rings = folds.copy(), rings[folds["ring"]]
    radius, axes = np.maximum(fold_rings["radius"], 0), fold_rings["axes"]
    across = normalize_vectors(axes[:, 0] + np.einsum("ni,nij->nj", folds["tilt"], axes[:, 1:]))
    angle = folds["angle"][:, None]
    middle = np.cos(angle) * axes[:, 1] + np.sin(angle) * axes[:, 2]
    middle = normalize_vectors(middle - across * (across * middle).sum(1, keepdims=True))
    folds["center"] = fold_rings["center"]
    folds["axes"] = np.stack([across, middle, np.cross(across, middle)], 1)
    excess_wall_mm = np.maximum(fold_rings["wall_mm"] - 2.5, 0)
    # The free edge is concave or straight, and rarely extends beyond its chord.
    max_height = np.minimum(1.1 - np.cos(folds["half_arc"]), 0.68) + 0.04 * excess_wall_mm
    height = np.minimum(folds["height"] + folds["waist"] + 0.06 * excess_wall_mm, max_height)
    folds["waist"] = np.minimum(folds["waist"], 0.6 * height) * radius
    folds["height"] = height * radius
    folds["half_mm"] = np.minimum(folds["half_mm"] + 0.45 * excess_wall_mm, 4.5)
    folds["bulb"] += 0.15 * excess_wall_mm
    folds["waviness"] += 0.06 * excess_wall_mm
    folds["max_distance"] = 1.4 * radius + 8
    return folds


@jit(fastmath=FAST_MATH)
def add_folds(
    field: np.ndarray,
    smooth: np.ndarray,
    ring_index: np.ndarray,
    grid: np.ndarray,
    folds: np.ndarray,
) -> None:
    """Add folds to the signed distance `field`. `smooth` is the distance without them."""
    for n in range(len(folds)):
        fold = folds[n]
        center, axes, max_distance, curl = fold.center, fold.axes, fold.max_distance, fold.curl
        if (
            abs(center[0] - grid[0, 0] - grid[1, 0] * grid[2, 0] / 2)
            > max_distance + grid[1, 0] * grid[2, 0] / 2
        ):
            continue
        end, kink = math.cos(fold.half_arc), fold.kink
        blade_mm = (
            1.3 * fold.half_mm
            + fold.fillet
            + 2 * fold.waviness
            + 0.5 * abs(fold.lean) * fold.height
            + 1
        )
        blade_mm += 0.5 * (fold.bulb + fold.knot_mm)
        slab = max(fold.waist_mm, blade_mm)
        max_depth = fold.height * (1 + 0.4 * fold.waviness) + fold.fillet + 3
        min_u = min(1.3 * end - 0.3, 0.0) * max_distance
        k0, k1 = get_index_range(grid, 2, center[2], max_distance)
        j0, j1 = get_index_range(grid, 1, center[1], max_distance)
        for k in range(k0, k1):
            z = grid[0, 2] + k * grid[1, 2] - center[2]
            for j in range(j0, j1):
                y = grid[0, 1] + j * grid[1, 1] - center[1]
                if y * y + z * z >= max_distance * max_distance:
                    continue
                w0, u0 = axes[0, 1] * y + axes[0, 2] * z, axes[1, 1] * y + axes[1, 2] * z
                v0 = axes[2, 1] * y + axes[2, 2] * z
                high = math.sqrt(max_distance * max_distance - y * y - z * z)
                curl_offset = curl * max_distance * max_distance
                low, high = _clip_interval(
                    -high,
                    high,
                    axes[0, 0],
                    w0,
                    min(curl_offset, 0) + min(8 * kink, 0) - slab,
                    max(curl_offset, 0) + max(8 * kink, 0) + slab,
                )
                low, high = _clip_interval(low, high, axes[1, 0], u0, min_u, max_distance)
                i0, i1 = get_index_range(grid, 0, center[0] + (low + high) / 2, (high - low) / 2)
                for i in range(i0, i1):
                    depth = -np.float64(smooth[k, j, i])
                    if not -5 < depth < max_depth:
                        continue
                    x = grid[0, 0] + i * grid[1, 0] - center[0]
                    u, v = axes[1, 0] * x + u0, axes[2, 0] * x + v0
                    knot_offset = v - fold.knot_offset_mm
                    w = axes[0, 0] * x + w0 - curl * v * v - kink * min(abs(knot_offset), 8.0)
                    if (
                        abs(w) > slab
                        or abs(ring_index[k, j, i] - fold.ring) * RING_MM > max_distance
                    ):
                        continue  # too far, or in another loop
                    radial_mm = math.sqrt(u * u + v * v) + 1e-6
                    # 1 at the fold's middle and 0 at its tips. It also ends before `max_distance`.
                    middle = min(
                        (u / radial_mm - end) / (1 - end), (max_distance - radial_mm) / 5 - 0.6
                    )
                    if middle < -0.3:
                        continue
                    proximity = max(1 - abs(w) / fold.waist_mm, 0.0)
                    taper = (middle + 0.3) / 1.3
                    wall = field[k, j, i] + fold.waist * proximity * proximity * taper**2 * (
                        3 - 2 * taper
                    )
                    if abs(w) < blade_mm:
                        perturbation = _approximate_sine(v / 13 + 0.37 * n) + _approximate_sine(
                            v / 7.3 + u / 15 + 0.61 * n
                        )
                        perturbation *= fold.waviness
                        arch = max(middle, 0.0)
                        height = fold.height * arch * (1 + 0.12 * perturbation) + 20 * min(
                            middle, 0.0
                        )
                        # A swelling of the free edge, longer and lower than a polyp.
                        knot = (
                            fold.knot_mm * arch * max(1 - knot_offset * knot_offset / 100, 0.0) ** 2
                        )
                        edge_distance = depth - height - knot + fold.half_mm
                        half = fold.half_mm * (1 + 0.2 * perturbation)
                        half += (fold.bulb * arch**4 + knot) / (
                            1 + 0.15 * edge_distance * edge_distance
                        )
                        w -= fold.lean * (depth - 0.5 * fold.height) + perturbation
                        blade = half - math.sqrt(w * w + max(edge_distance, 0.0) ** 2)
                        # The fillet is widest at the foot of the tall middle.
                        fillet = fold.fillet * min(max(0.7 - 0.1 * edge_distance, 0.5), 1.0)
                        wall = smooth_max(wall, blade, fillet)
                    field[k, j, i] = wall


@jit(fastmath=FAST_MATH)
def _clip_interval(
    low: float, high: float, slope: float, offset: float, lower_bound: float, upper_bound: float
) -> tuple[float, float]:
    """Clip an interval of x so that `slope * x + offset` lies between the two bounds."""
    slope = slope if abs(slope) > 1e-6 else 1e-6
    first, second = (lower_bound - offset) / slope, (upper_bound - offset) / slope
    return max(low, min(first, second)), min(high, max(first, second))


@jit(fastmath=FAST_MATH)
def _approximate_sine(t: float) -> float:
    """Approximate sin(pi t) by parabolas."""
    t -= 2 * np.floor(t / 2 + 0.5)
    return 4 * t * (1 - abs(t))
