"""The colon and terminal ileum of a full-size phantom, and their deformation in each position.

Waypoints are fractions of the cavity's half-size: +x is left, +y posterior and +z superior.
"""

import numpy as np
from numpy.random import Generator
from scipy.interpolate import make_interp_spline
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from mtdist.schema import SEGMENTS
from mtdist.simulate.body import Body
from mtdist.simulate.centerline import (
    RING_MM,
    add_wall_properties,
    compute_arc_length,
    draw_smooth_noise,
    make_rings,
    orient_rings,
    resample_path,
    set_ring_axes,
    twist_vectors,
)
from mtdist.simulate.solids import normalize_vectors

CECUM = SEGMENTS.index("cecum")
MIN_DISTENDED_RADIUS_MM = 12.0
_LENGTH_MM = 1380, 1900, 2350  # minimum, mode and maximum, before relaxation shortens the path
_NODE_SPACING_MM = 10.0
_TERMINAL_ILEUM_RADIUS_MM = 7.0
# In the order of SEGMENTS. The sigmoid and transverse colon hang on a mesentery (mobility 1), and
# the rectum and the descending and ascending colon are fixed to the posterior wall.
_RADIUS_MM = np.array([24, 15.5, 17, 21, 25, 27])
_MOBILITY = np.array([0.1, 1, 0.12, 1, 0.15, 0.6])
_TORTUOSITY = np.array([0.15, 0.9, 0.65, 1.1, 0.35, 0.3])


def draw_full_colon(rng: Generator, body: Body) -> tuple[np.ndarray, np.ndarray]:
    """Draw the rings of a distended colon and of its ileum, in a neutral position."""
    path, segment = _draw_colon_path(rng, body, rng.triangular(*_LENGTH_MM))
    radii = gaussian_filter1d(_RADIUS_MM[segment], 3, mode="nearest") * rng.uniform(0.85, 1.1)
    radii *= np.exp(0.08 * draw_smooth_noise(rng, len(path), 3))
    radii[:3] *= 0.7, 0.82, 0.93  # the ampulla narrows toward the anus
    radii = np.clip(radii, MIN_DISTENDED_RADIUS_MM, 30)
    valve_index = int(np.searchsorted(segment, CECUM))
    ileum_path, ileum_radii = _draw_ileum_path(rng, body, path, radii, valve_index)
    path, ileum_path = _relax_bowel(
        body, path, radii, segment, compute_arc_length(path), ileum_path, ileum_radii
    )

    distance_mm = compute_arc_length(path)
    colon = make_rings(path, radii, int(distance_mm[-1] / RING_MM))
    node_index = np.searchsorted(distance_mm, np.linspace(0, distance_mm[-1], len(colon)), "right")
    colon["segment"] = segment[node_index - 1]
    colon["radius"] = radii[node_index - 1]
    colon["radius"] = gaussian_filter1d(colon["radius"], 2, mode="nearest")
    add_wall_properties(rng, colon, body)
    ileum = make_rings(ileum_path, ileum_radii, int(compute_arc_length(ileum_path)[-1] / RING_MM))
    ileum["wall_mm"] = rng.uniform(1.2, 2.2)
    return colon, ileum


def pose_full_colon(
    rng: Generator,
    colon: np.ndarray,
    ileum: np.ndarray,
    body: Body,
    min_radii: np.ndarray,
    gravity_y: float,
) -> tuple[np.ndarray, np.ndarray]:
    """Displace, stretch, twist and distend the rings for one scan. Each ring keeps its index."""
    ring_count = len(colon)
    mobility = gaussian_filter1d(_MOBILITY[colon["segment"]], 12, mode="nearest")
    radii = colon["radius"] * np.exp(0.08 * draw_smooth_noise(rng, ring_count, 20))
    radii = np.clip(radii, np.maximum(min_radii, MIN_DISTENDED_RADIUS_MM), 31)
    shift = _draw_displacement(rng, ring_count, 24) * 12 + (0, 7 * gravity_y, 0)
    strain = 0.03 + 0.07 * (0.3 + 0.7 * mobility) * draw_smooth_noise(rng, ring_count, 30)
    ileum_shift = _draw_displacement(rng, len(ileum), 24) * 10

    nodes = np.linspace(0, ring_count - 1, ring_count // 4).round().astype(int)
    ileum_nodes = np.linspace(0, len(ileum) - 1, len(ileum) // 4).round().astype(int)
    path, ileum_path = _relax_bowel(
        body,
        (colon["center"] + mobility[:, None] * shift)[nodes],
        radii[nodes],
        colon["segment"][nodes],
        np.cumsum(RING_MM * np.exp(strain))[nodes],
        (ileum["center"] + ileum_shift)[ileum_nodes],
        ileum["radius"][ileum_nodes],
    )

    # The wall also slides along the path, so stretching is not uniform between the flexures.
    valve_ring = np.searchsorted(colon["segment"], CECUM)
    ring_index = np.arange(ring_count)
    anchor_distance = np.minimum(ring_index, np.maximum(valve_ring - ring_index, 0))
    freedom = (0.35 + 0.65 * mobility) * np.tanh(anchor_distance / 40)
    index_steps = np.diff(ring_index + 4 * freedom * draw_smooth_noise(rng, ring_count, 25))
    source_index = np.append(0, np.cumsum(np.clip(index_steps, 0.6, 1.5)))
    source_index *= (ring_count - 1) / source_index[-1]

    posed = colon.copy()
    centers = make_interp_spline(nodes, path, k=1)(source_index)
    posed["center"] = gaussian_filter1d(centers, 2, axis=0, mode="nearest")
    posed["radius"], posed["distance_mm"] = radii, compute_arc_length(posed["center"])
    tangent = normalize_vectors(np.gradient(posed["center"], axis=0))
    # Carry each frame by the smallest rotation from its old tangent to its new one.
    bisector, side = normalize_vectors(tangent + colon["axes"][:, 0]), colon["axes"][:, 1]
    side = side - 2 * bisector * (bisector * side).sum(1, keepdims=True)
    torsion = 0.4 * freedom * draw_smooth_noise(rng, ring_count, 40)
    set_ring_axes(posed, tangent, twist_vectors(side, tangent, torsion))

    posed_ileum = make_rings(ileum_path, ileum["radius"], len(ileum))
    posed_ileum["wall_mm"] = ileum["wall_mm"]
    posed_ileum["distance_mm"] -= 1e4
    orient_rings(posed_ileum, rng.normal(size=3), np.zeros(len(ileum)))
    return posed, posed_ileum


def _draw_displacement(rng: Generator, count: int, sigma: float) -> np.ndarray:
    return np.column_stack([draw_smooth_noise(rng, count, sigma) for _ in range(3)])


def _draw_sigmoid_waypoints(rng: Generator) -> list[tuple[float, float, float]]:
    """Draw a pelvic S, an omega loop or an alpha loop. A redundant loop reaches the epigastrium."""
    is_redundant = rng.random() < 0.06  # more after selection for length
    apex_x = rng.uniform(-0.2, 0.2)
    apex_z = rng.uniform(0.15, 0.45) if is_redundant else rng.uniform(-0.2, 0.1)
    if not is_redundant and rng.random() < 0.35:
        return [
            (-0.25, -0.3, -0.5),
            (-0.05, -0.6, -0.35),
            (0.15, -0.45, -0.65),
            (0.42, -0.1, -0.65),
            (0.5, -0.45, -0.42),
        ]
    if rng.random() < 0.65:
        return [
            (-0.15, -0.3, -0.38),
            (apex_x - 0.2, -0.25, apex_z - 0.12),
            (apex_x, -0.3, apex_z),
            (apex_x + 0.2, -0.4, apex_z - 0.15),
            (0.2, -0.55, -0.52),
            (0.45, -0.3, -0.62),
        ]
    return [
        (0.25, -0.15, -0.3),
        (apex_x + 0.25, -0.15, apex_z - 0.12),
        (apex_x, -0.25, apex_z),
        (apex_x - 0.22, -0.45, apex_z - 0.18),
        (-0.08, -0.68, -0.45),
        (0.35, -0.55, -0.58),
    ]


def _draw_waypoints(rng: Generator, body: Body) -> tuple[np.ndarray, np.ndarray]:
    """Draw the anatomical landmarks in mm, and the segment that follows each."""
    splenic_z = rng.uniform(0.62, 0.9)
    hepatic_z = splenic_z - rng.uniform(0.05, 0.3)
    sag_z = hepatic_z - rng.triangular(0, 0.2, 1.0)
    valve_z = min(rng.uniform(-0.38, -0.1), hepatic_z - 0.55)
    # Each list starts at the segment's distal boundary.
    segment_waypoints: list[list[tuple[float, float, float]]] = [
        [(0, 0.25, -0.9), (0, 0.58, -0.76), (0, 0.48, -0.56)],
        [(0.02, 0.05, -0.44), *_draw_sigmoid_waypoints(rng)],
        [(0.66, 0.0, -0.42), (0.8, 0.3, -0.02), (0.8, 0.5, splenic_z - 0.28)],
        [
            (0.66, 0.3, splenic_z),
            (0.62, -0.25, splenic_z - 0.08),
            (0.45, -0.58, (splenic_z + sag_z) / 2 - 0.08),
            (rng.uniform(-0.15, 0.15), -0.72, sag_z),
            (-0.36, -0.62, (hepatic_z + sag_z) / 2),
            (-0.42, -0.25, hepatic_z),
        ],
        [(-0.62, 0.2, hepatic_z), (-0.76, 0.38, hepatic_z - 0.22)],
        [
            (-0.68, 0, valve_z),
            (rng.uniform(-0.66, -0.52), rng.uniform(-0.35, -0.1), valve_z - rng.uniform(0.2, 0.3)),
        ],
    ]
    segment = np.repeat(np.arange(len(SEGMENTS)), [len(points) for points in segment_waypoints])
    waypoints = np.concatenate(segment_waypoints) * body.cavity
    is_inside_loop = (_MOBILITY[segment] == 1) & (np.diff(segment, prepend=0) == 0)
    jitter_mm = np.where(is_inside_loop, 12, np.where(segment == 0, 3, 6))
    return waypoints + rng.normal(size=waypoints.shape) * jitter_mm[:, None], segment


def _draw_colon_path(rng: Generator, body: Body, length_mm: float) -> tuple[np.ndarray, np.ndarray]:
    """Draw evenly spaced nodes from the anorectal junction to the cecum, and their segments.

    Landmarks are drawn again until a moderate tortuosity gives the path about `length_mm`.
    """
    best_error_mm = np.inf
    for _ in range(40):
        waypoints, waypoint_segment = _draw_waypoints(rng, body)
        knots = compute_arc_length(waypoints)
        parameter = np.linspace(0, knots[-1], int(knots[-1] / 4))
        segment = waypoint_segment[np.searchsorted(knots, parameter, "right") - 1]
        spline = make_interp_spline(knots, waypoints, bc_type="natural")(parameter)
        weight = gaussian_filter1d(_TORTUOSITY[segment], 6, mode="nearest")
        meander = _draw_displacement(rng, len(spline), 5) * weight[:, None]
        for amplitude_mm in range(6, 25, 3):
            path = body.clamp_to_cavity(spline + amplitude_mm * meander, _RADIUS_MM[segment])
            distance_mm = compute_arc_length(path)
            if (error_mm := abs(distance_mm[-1] - length_mm)) < best_error_mm:
                best_error_mm, best = error_mm, (path, segment, distance_mm)
        if best_error_mm < 50:
            break
    path, segment, distance_mm = best
    node_count = int(distance_mm[-1] / _NODE_SPACING_MM)
    source_index = np.searchsorted(distance_mm, np.linspace(0, distance_mm[-1], node_count))
    return resample_path(path, node_count), segment[source_index]


def _locate_terminal_ileum(path: np.ndarray, radii: np.ndarray, valve_index: int) -> np.ndarray:
    """Compute the first two nodes of the ileum, which leaves the medial wall at a right angle."""
    tangent = normalize_vectors(path[min(valve_index + 1, len(path) - 1)] - path[valve_index - 1])
    medial = normalize_vectors((1, 0, 0) - tangent * tangent[0])
    offset_mm = radii[valve_index] + _TERMINAL_ILEUM_RADIUS_MM + np.array([0, _NODE_SPACING_MM])
    return path[valve_index] + np.outer(offset_mm, medial)


def _draw_ileum_path(
    rng: Generator, body: Body, colon_path: np.ndarray, colon_radii: np.ndarray, valve_index: int
) -> tuple[np.ndarray, np.ndarray]:
    """Draw a random walk from the valve that prefers free space in the lower abdomen."""
    node_count = int(rng.uniform(200, 700) / _NODE_SPACING_MM)
    radii = rng.uniform(10, 14) * np.exp(0.1 * draw_smooth_noise(rng, node_count, 3))
    radii = np.minimum(radii, _TERMINAL_ILEUM_RADIUS_MM + 1.5 * np.arange(node_count))
    path = np.empty((node_count, 3))
    path[:2] = _locate_terminal_ileum(colon_path, colon_radii, valve_index)
    attractor = (0, -0.1, -0.1) * body.cavity
    for index in range(2, node_count):
        previous = path[index - 1]
        headings = normalize_vectors(
            normalize_vectors(previous - path[index - 2]) + rng.normal(0, 0.35, (12, 3))
        )
        probes = previous + 2 * _NODE_SPACING_MM * headings
        obstacles = np.concatenate([colon_path, path[: index - 2]])
        clearance = cdist(probes, obstacles) - np.append(colon_radii, radii[: index - 2])
        outside_mm = np.linalg.norm(
            body.clamp_to_cavity(probes, np.full(12, 12.0)) - probes, axis=1
        )
        score = np.minimum(clearance.min(1), 14) - outside_mm
        score -= 0.1 * np.linalg.norm(probes - attractor, axis=1)
        path[index] = previous + _NODE_SPACING_MM * headings[score.argmax()]
    return path, radii


def _relax_bowel(
    body: Body,
    colon_path: np.ndarray,
    colon_radii: np.ndarray,
    segment: np.ndarray,
    rest_distance_mm: np.ndarray,
    ileum_path: np.ndarray,
    ileum_radii: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Separate overlapping loops and open sharp bends, by iterated projection of constraints."""
    initial = np.concatenate([colon_path, ileum_path])
    radii = np.append(colon_radii, ileum_radii)
    colon_count, valve_index = len(colon_path), int(np.searchsorted(segment, CECUM))
    mobility = gaussian_filter1d(_MOBILITY[segment], 2, mode="nearest")
    mobility = np.append(mobility, np.ones(len(ileum_path)))[:, None]
    distance_mm = np.append(rest_distance_mm, compute_arc_length(ileum_path) + 1e4)
    contact_mm = radii[:, None] + radii
    contact_mm *= np.abs(distance_mm[:, None] - distance_mm) > 1.5 * contact_mm
    chains = slice(0, colon_count), slice(colon_count, None)

    points = initial.copy()
    for _ in range(60):
        points += 0.1 * (1 - mobility) ** 2 * (initial - points)
        separation = cdist(points, points) + 1e-6
        weights = np.maximum(0.97 * contact_mm - separation, 0) / separation
        push = weights.sum(1, keepdims=True) * points - weights @ points
        contact_count = np.maximum(np.count_nonzero(weights, axis=1), 1)[:, None]
        points += (0.3 + 0.5 * mobility) * push / contact_count
        for chain in chains:
            _relax_chain(points[chain], radii[chain], np.diff(distance_mm[chain]))
        points = body.clamp_to_cavity(points, radii)
        points[colon_count : colon_count + 2] = _locate_terminal_ileum(
            points[:colon_count], radii, valve_index
        )
    return points[:colon_count], points[colon_count:]


def _relax_chain(points: np.ndarray, radii: np.ndarray, rest_mm: np.ndarray) -> None:
    """Move nodes in place toward their rest spacing and a bend radius above the tube's radius."""
    bend = (points[:-2] + points[2:]) / 2 - points[1:-1]
    sharpness = 2 * np.linalg.norm(bend, axis=1) * radii[1:-1] / (rest_mm[:-1] * rest_mm[1:])
    points[1:-1] += bend * np.clip(sharpness - 0.8, 0.01, 0.5)[:, None]
    edges = np.diff(points, axis=0)
    correction = 0.25 * (edges - normalize_vectors(edges) * rest_mm[:, None])
    points[:-1] += correction
    points[1:] -= correction
