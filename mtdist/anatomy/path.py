"""The continuous path of a route: its tubes, the bridges between them and the missing ends."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.sparse.csgraph import dijkstra

from mtdist.anatomy.curves import (
    STEP_MM,
    compute_arc_length,
    interpolate_gap,
    normalize_vectors,
    resample_curve,
    smooth_curve,
)
from mtdist.anatomy.graph import LumenGraph, sample_grid
from mtdist.anatomy.ordering import Route
from mtdist.anatomy.prior import REGION_COUNT, BodyFrame
from mtdist.anatomy.skeleton import MAX_RECTAL_TUBE_AREA_MM2, Tube, TubeEnd

_MIN_END_RADIUS_MM = 4.5  # a narrower end is the rectal tube, the appendix or a collapse
_MAX_RECTAL_TUBE_RADIUS_MM = np.sqrt(MAX_RECTAL_TUBE_AREA_MM2 / np.pi)
_MIN_REVERSAL_MARGIN = 60.0
_BALLOON_DIAMETER_MM = 40.0  # of a rectal tube's retention balloon, with the lumen around it
_MAX_DETOUR_MM = np.pi * _BALLOON_DIAMETER_MM / 2  # half of the way around the balloon
_RECTAL_TUBE_REACH_MM = 90.0  # from the anorectal junction


@dataclass(frozen=True)
class ColonPath:
    """Points at equal steps from the rectum to the cecum."""

    positions_mm: np.ndarray
    radii_mm: np.ndarray  # 0 where the position is estimated
    is_beyond_cut: np.ndarray  # estimated, and continues lumen that leaves the scan
    has_rectum: bool
    has_cecum: bool
    is_ordered: bool


def build_path(graph: LumenGraph, frame: BodyFrame, route: Route) -> ColonPath:
    """Join the tubes of a route, and estimate the colon that is missing at either end."""
    # The columns are x, y, z, the radius and the is_beyond_cut flag.
    parts = [np.pad(route.tubes[0].points, ((0, 0), (0, 1)))]
    for previous, tube in pairwise(route.tubes):
        parts += [_make_link(graph, frame, previous, tube), np.pad(tube.points, ((0, 0), (0, 1)))]
    points = np.concatenate(parts)
    wide_indices = np.flatnonzero(points[:, 3] >= min(_MIN_END_RADIUS_MM, points[:, 3].max()))
    points = smooth_curve(points[wide_indices[0] : wide_indices[-1] + 1], 3)

    first_end, last_end = route.tubes[0].ends[0], route.tubes[-1].ends[1]
    is_cut = first_end.cut_area_mm2 > MAX_RECTAL_TUBE_AREA_MM2
    may_have_rectum = route.first_region == 0 and not is_cut
    start = _count_balloon_points(frame, points)
    if start and may_have_rectum and _is_rectum(graph, frame, points[start:]):
        points = points[start:]
        direction = normalize_vectors(points[0, :3] - points[:10][-1, :3])
        first_end = TubeEnd(direction, is_leaf=False, cut_area_mm2=0.0)
    has_rectum = may_have_rectum and _is_rectum(graph, frame, points)
    has_cecum = (
        route.last_region == REGION_COUNT - 1 and not last_end.is_cut and _is_cecum(frame, points)
    )
    lumen_length_mm = np.count_nonzero(points[:, 3]) * STEP_MM
    is_ordered = route.reversal_margin > _MIN_REVERSAL_MARGIN and (
        has_rectum or lumen_length_mm > 3.5 * frame.scale_mm[0]
    )

    landmarks = frame.landmarks_mm
    min_drop_mm = 0.18 * frame.scale_mm[2]
    head = _extend_to_wall(graph, points[0], first_end)
    if not has_rectum:
        waypoints = landmarks[route.first_region :: -1].copy()
        waypoints[-1, 2] = min(waypoints[-1, 2], points[0, 2] - min_drop_mm)
        head = _estimate_end(graph, points[0], first_end, waypoints)
    tail = _extend_to_wall(graph, points[-1], last_end)
    if not has_cecum:
        waypoints = landmarks[route.last_region + 1 :].copy()
        if len(waypoints) == 1:
            waypoints[0, 2] = min(waypoints[0, 2], points[-1, 2] - min_drop_mm)
        tail = _estimate_end(graph, points[-1], last_end, waypoints)
    points = resample_curve(np.concatenate([head[::-1], points, tail]))
    return ColonPath(
        points[:, :3], points[:, 3], points[:, 4] > 0, has_rectum, has_cecum, bool(is_ordered)
    )


def _count_balloon_points(frame: BodyFrame, points: np.ndarray) -> int:
    """Count the leading points that circle the rectal balloon or cross its wall.

    The balloon leaves a thin shell of lumen, whose skeleton is not the axis of the rectum.
    """
    diameter_mm = min(_BALLOON_DIAMETER_MM, 0.13 * frame.scale_mm[2])  # less in a small abdomen
    distances_mm = np.linalg.norm(points[:, :3] - points[0, :3], axis=1)
    head = points[: np.argmax(np.append(distances_mm, np.inf) > 1.5 * diameter_mm)]
    is_wide = head[:, 3] >= _MIN_END_RADIUS_MM
    is_low = head[:, 2] < head[:, 2].min() + diameter_mm / 3
    last_low = np.flatnonzero(is_low & is_wide).max(initial=0)
    is_circling = compute_arc_length(head)[last_low] > np.pi / 2 * distances_mm[last_low]
    reopenings = np.flatnonzero(is_wide[1:] & ~is_wide[:-1]) + 1
    last_reopening = reopenings[distances_mm[reopenings] < diameter_mm].max(initial=0)
    return int(max(last_low if is_circling else 0, last_reopening))


def _is_rectum(graph: LumenGraph, frame: BodyFrame, points: np.ndarray) -> bool:
    """Test whether a path starts low, posterior and near the midline, and ascends there."""
    x, y, _ = frame.normalize_positions(points[0, :3])
    height_mm = frame.scale_mm[2]
    # The path can start on top of the balloon and pass around it before it ascends.
    distances_mm = np.linalg.norm(points[:, :3] - points[0, :3], axis=1)
    exit_index = int(np.argmax(np.append(distances_mm, np.inf) > _BALLOON_DIAMETER_MM))
    start_mm = points[points[:exit_index, 2].argmin(), :3]
    stop = exit_index + max(round((0.35 * height_mm - _BALLOON_DIAMETER_MM) / STEP_MM), 0)
    offsets_mm = points[:stop, :3] - start_mm
    rise_mm = offsets_mm[offsets_mm[:, 1] > -35, 2].max()
    # The rectal tube continues below the rectum, so only wider lumen sets the lowest level.
    is_wide = graph.radii_mm >= min(_MAX_RECTAL_TUBE_RADIUS_MM, 0.5 * frame.radius_mm)
    bottom_mm = max(graph.positions_mm[is_wide, 2].min(), frame.origin_mm[2])
    # In an abdomen that is only a few lumen diameters high, heights tell little.
    tolerance_mm = 4 * frame.radius_mm * np.clip(2 - height_mm / 125, 0, 1)
    is_low = start_mm[2] - bottom_mm < 0.12 * height_mm + tolerance_mm
    return bool(abs(x) < 0.45 and y > -0.2 and is_low and rise_mm > 0.13 * height_mm - tolerance_mm)


def _is_cecum(frame: BodyFrame, points: np.ndarray) -> bool:
    """Test whether a path descends on the right side to a wide end in the lower abdomen."""
    x, _, z = frame.normalize_positions(points[:, :3]).T
    is_right = x < -0.3
    descent = z[len(z) // 2 :][is_right[len(z) // 2 :]].max(initial=0) - z[-1]
    end_radius_mm = points[-round(30 / STEP_MM) :, 3].max()
    return bool(
        x[-1] < -0.1 and z[-1] < 0.6 and descent > 0.25 and end_radius_mm > 0.6 * frame.radius_mm
    )


def _sample_points(graph: LumenGraph, positions_mm: np.ndarray, is_cut: bool) -> np.ndarray:
    radii_mm = sample_grid(graph.distance_mm, graph.geometry, positions_mm)
    return np.column_stack([positions_mm, radii_mm, is_cut & (radii_mm == 0)])


def _clear_crossings(points: np.ndarray, is_cut: bool, has_open_end: bool) -> np.ndarray:
    """Set the radius to 0 where an estimated curve crosses another loop by chance."""
    wall_indices = np.flatnonzero(points[:, 3] == 0)
    if len(wall_indices):
        stop = wall_indices[-1] if has_open_end else len(points)
        points[wall_indices[0] : stop, 3:] = 0, is_cut
    return points


def _make_link(graph: LumenGraph, frame: BodyFrame, previous: Tube, tube: Tube) -> np.ndarray:
    ends = np.array([previous.points[-1], tube.points[0]])
    is_cut = previous.ends[1].is_cut and tube.ends[0].is_cut
    line = _sample_points(graph, resample_curve(ends[:, :3]), is_cut)
    if line[:, 3].all():
        return line[1:-1]
    # Elsewhere, a detour could bypass a collapse through a hole in the wall between two loops.
    if np.linalg.norm(ends[:, :3] - frame.landmarks_mm[0], axis=1).max() < _RECTAL_TUBE_REACH_MM:
        passage = _find_passage(graph, previous.cells[-1], tube.cells[0])
        if passage is not None:
            return np.pad(passage, ((0, 0), (0, 1)))[1:-1]
    # The curve leaves each tube along its axis, so two ends side by side are joined by a hairpin.
    magnitudes_mm = np.minimum(1.5 * len(line) * STEP_MM, 200) + (3 if is_cut else 1) * ends[:, 3:]
    derivatives = np.array([previous.ends[1].direction, -tube.ends[0].direction]) * magnitudes_mm
    curve = _sample_points(graph, interpolate_gap(ends[:, :3], derivatives), is_cut)
    return _clear_crossings(curve, is_cut, has_open_end=True)[1:-1]


def _find_passage(graph: LumenGraph, source: int, target: int) -> np.ndarray | None:
    """Find a short connection between two cells inside the lumen, as (x, y, z, radius) points.

    The rectal tube or its balloon blocks the straight line but not the lumen.
    """
    chord_mm = np.linalg.norm(graph.positions_mm[source] - graph.positions_mm[target])
    narrowness = np.maximum(_MIN_END_RADIUS_MM / graph.edge_radii_mm, 1)
    costs, parents = dijkstra(
        graph.make_matrix(graph.edge_lengths_mm * narrowness**2),
        directed=False,
        indices=source,
        return_predecessors=True,
        limit=chord_mm + _MAX_DETOUR_MM,
    )
    if np.isinf(costs[target]):
        return None
    cells = [target]
    while cells[-1] != source:
        cells.append(parents[cells[-1]])
    return np.column_stack([graph.positions_mm[cells], graph.radii_mm[cells]])[::-1]


def _extend_to_wall(graph: LumenGraph, point: np.ndarray, end: TubeEnd) -> np.ndarray:
    """Continue the axis into a blind end."""
    offsets_mm = np.arange(STEP_MM, point[3], STEP_MM)[:, None]
    points = _sample_points(graph, point[:3] + offsets_mm * end.direction, is_cut=False)
    return points[points[:, 3] >= _MIN_END_RADIUS_MM]


def _estimate_end(
    graph: LumenGraph, point: np.ndarray, end: TubeEnd, waypoints_mm: np.ndarray
) -> np.ndarray:
    outside_mm = point[:3] + (point[3] + 15) * end.direction
    curve = smooth_curve(np.vstack([point[:3], outside_mm, waypoints_mm]), 6)
    points = _clear_crossings(_sample_points(graph, curve, end.is_cut), end.is_cut, False)
    # The end must be reported as missing even if the estimate stays inside the lumen.
    points[-round(24 / STEP_MM) :, 3:] = 0, end.is_cut
    return points[1:]
