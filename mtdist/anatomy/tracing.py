"""The centerline of a scan, with its segments and its coverage."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d, uniform_filter1d
from scipy.sparse.csgraph import dijkstra

from mtdist.anatomy.branches import Branch, BranchKind, classify_branches, find_branches
from mtdist.anatomy.coverage import find_coverage_problems
from mtdist.anatomy.curves import STEP_MM, compute_arc_length, find_runs
from mtdist.anatomy.graph import LumenGraph, build_graph, sample_grid
from mtdist.anatomy.ordering import find_route
from mtdist.anatomy.path import ColonPath, build_path
from mtdist.anatomy.pools import compute_submerged_fraction, measure_pool_areas
from mtdist.anatomy.prior import estimate_frame, label_regions
from mtdist.anatomy.skeleton import MAX_RECTAL_TUBE_AREA_MM2, find_tubes
from mtdist.colon.lumen import Lumen
from mtdist.colon.sampling import UNMEASURED_BELOW_HU
from mtdist.imaging.volume import NOT_SCANNED
from mtdist.schema import POSITION_COLUMNS, SEGMENTS, Problem, ReasonCode

COLLAPSED_RADIUS_MM = 3.0
MAX_SUBMERGED_FRACTION = 0.5
_MIN_POOL_LENGTH_MM = 40.0
_MAX_UNSEARCHABLE_FRACTION = 0.25
# For a colon of `_TYPICAL_LENGTH_MM` or more. They shrink in proportion for a shorter one.
_RECTUM_LENGTH_MM, _CECUM_LENGTH_MM, _TYPICAL_LENGTH_MM = 140.0, 60.0, 1400.0


@dataclass(frozen=True, repr=False)
class ColonAnatomy:
    """The result of `trace_colon`.

    Attributes
    ----------
    centerline : pandas.DataFrame
        One row about every 2 mm from the rectum to the cecum, with the columns x_mm, y_mm, z_mm,
        distance_mm, segment, is_searched, reason_code, radius_mm and submerged_fraction.
        It has no rows if the lumen is empty.
    excluded_mask : numpy.ndarray
        On the lumen's grid, true in gut that is not colon.
    problems : list of Problem
        The stretches that were not searched. It is empty if the whole colon was searched.
    notes : list of str
        Remarks that do not affect the scan's status.
    """

    centerline: pd.DataFrame
    excluded_mask: np.ndarray
    problems: list[Problem]
    notes: list[str]

    def __repr__(self) -> str:
        length_mm = self.centerline["distance_mm"].to_numpy().max(initial=0)
        return f"ColonAnatomy(length_mm={length_mm:.0f}, problem_count={len(self.problems)})"


def trace_colon(lumen: Lumen, position: str = "") -> ColonAnatomy:
    """Trace the colon from the rectum to the cecum, and find which parts can be searched.

    Parameters
    ----------
    lumen : Lumen
        The result of `mtdist.colon.find_lumen`.
    position : str, optional
        "supine", "prone", "left decubitus" or "right decubitus". It gives the direction of
        gravity for untagged fluid. For any other value, the direction is estimated.

    Returns
    -------
    ColonAnatomy
        The centerline, the gut that is not colon, and the coverage problems.

    Examples
    --------
    >>> from mtdist.colon import find_lumen
    >>> from mtdist.simulate import phantom
    >>> anatomy = trace_colon(find_lumen(phantom(0, size="compact", collapses=0).volume), "supine")
    >>> anatomy.centerline["segment"].unique().tolist()
    ['rectum', 'sigmoid', 'descending', 'transverse', 'ascending', 'cecum']
    """
    excluded_mask = np.zeros(lumen.geometry.shape, bool)
    if not lumen.mask.any():
        values, labels = np.empty(0), np.empty(0, str)
        centerline = _make_centerline(np.empty((0, 3)), values, labels, labels, values)
        return ColonAnatomy(centerline, excluded_mask, find_coverage_problems(centerline), [])

    graph = build_graph(lumen)
    tubes = find_tubes(graph)
    frame = estimate_frame(lumen, graph, np.concatenate([tube.points for tube in tubes]))
    path = build_path(graph, frame, find_route(graph, frame, tubes))
    regions = label_regions(frame, path.positions_mm)
    cell_rows, is_off = _assign_cells(graph, path)
    wall_rows = np.where(is_off, -1, cell_rows)

    volumes_mm3 = _sum_by_row(path, wall_rows, graph.volumes_mm3)
    pool_areas = _sum_by_row(path, wall_rows, measure_pool_areas(graph, lumen.coarse_hu, position))
    submerged_fractions = compute_submerged_fraction(
        *gaussian_filter1d(np.array([volumes_mm3, pool_areas]) / STEP_MM, 10 / STEP_MM)
    ) * (path.radii_mm > 0)
    reason_codes = _assign_reason_codes(lumen, graph, path, wall_rows, submerged_fractions)

    is_excluded = np.zeros(len(is_off), bool)
    ileum = None
    branches = find_branches(graph, tubes, path, cell_rows, is_off)
    kinds = classify_branches(graph, frame, path, volumes_mm3, branches)
    for branch, kind in zip(branches, kinds, strict=True):
        is_excluded[branch.cells] = kind in (BranchKind.ILEUM, BranchKind.OTHER_GUT)
        if kind is BranchKind.ILEUM:
            ileum = branch
        elif kind is BranchKind.MISSED_COLON:
            codes = reason_codes[max(branch.row - 15, 0) : branch.row + 15]
            codes[codes == ""] = ReasonCode.UNKNOWN_ORDER.value
    voxel_cells = graph.cell_map.ravel()[graph.voxel_indices] - 1
    excluded_mask.ravel()[graph.voxel_indices] = is_excluded[voxel_cells]

    segments = _label_segments(path, regions, ileum)
    centerline = _make_centerline(
        path.positions_mm, path.radii_mm, segments, reason_codes, submerged_fractions
    )
    notes = _make_notes(graph, is_off, is_excluded, submerged_fractions)
    return ColonAnatomy(centerline, excluded_mask, find_coverage_problems(centerline), notes)


def _assign_cells(graph: LumenGraph, path: ColonPath) -> tuple[np.ndarray, np.ndarray]:
    """Find each cell's nearest row through the lumen (-1 if none), and flag cells off the path."""
    row_cells = sample_grid(graph.cell_map, graph.geometry, path.positions_mm) - 1
    rows = np.flatnonzero((row_cells >= 0) & (path.radii_mm > 0))
    cell_rows = np.full(len(graph.radii_mm), -1)
    if not len(rows):
        return cell_rows, np.ones(len(cell_rows), bool)
    cell_rows[row_cells[rows]] = rows
    # Lumen that widens again lies beyond a neck: the valve, or a hole in the wall between loops.
    widening_mm = 3 * np.diff(graph.radii_mm[graph.edges])[:, 0]
    forward = graph.make_matrix(graph.edge_lengths_mm + np.maximum(widening_mm, 0))
    backward = graph.make_matrix(graph.edge_lengths_mm + np.maximum(-widening_mm, 0))
    distances_mm, _, sources = dijkstra(
        forward + backward.T,
        indices=np.unique(row_cells[rows]),
        min_only=True,
        return_predecessors=True,
    )
    cell_rows = np.where(sources >= 0, cell_rows[np.maximum(sources, 0)], -1)
    # Haustra and the lumen over a pool extend well beyond the inscribed radius.
    return cell_rows, distances_mm > 2 * path.radii_mm[cell_rows] + 20


def _sum_by_row(path: ColonPath, cell_rows: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(cell_rows + 1, values, len(path.radii_mm) + 1)[1:]


def _assign_reason_codes(
    lumen: Lumen,
    graph: LumenGraph,
    path: ColonPath,
    cell_rows: np.ndarray,
    submerged_fractions: np.ndarray,
) -> np.ndarray:
    """Give each row the reason why it is not searched, or "". Later assignments take priority."""
    window = 11  # rows

    def sum_nearby(values: np.ndarray) -> np.ndarray:
        return window * uniform_filter1d(_sum_by_row(path, cell_rows, values), window)

    codes = np.full(len(path.radii_mm), "", object)
    is_closed = path.radii_mm < COLLAPSED_RADIUS_MM
    codes[is_closed] = ReasonCode.COLLAPSED.value
    for start, stop in find_runs(submerged_fractions > MAX_SUBMERGED_FRACTION):
        if (stop - start) * STEP_MM >= _MIN_POOL_LENGTH_MM:
            codes[start:stop] = ReasonCode.UNTAGGED_FLUID.value
    for start, stop in find_runs(is_closed):  # a gap between two pools is full of fluid
        before, after = submerged_fractions[:start][-20:], submerged_fractions[stop:][:20]
        if min(before.max(initial=0), after.max(initial=0)) > 0.22:
            codes[start:stop] = ReasonCode.UNTAGGED_FLUID.value

    voxel_counts = sum_nearby(graph.volumes_mm3 / graph.geometry.voxel_mm3)
    for code, mask in lumen.unsearchable.items():
        affected = graph.voxel_indices[mask.ravel()[graph.voxel_indices]]
        affected_counts = sum_nearby(graph.count_voxels(affected))
        is_affected = affected_counts > _MAX_UNSEARCHABLE_FRACTION * voxel_counts + 1
        is_affected |= is_closed & sample_grid(mask, lumen.geometry, path.positions_mm)
        codes[is_affected] = code.value

    if not path.is_ordered:
        for start, stop in find_runs(is_closed):  # includes the taper before an estimated stretch
            if not path.radii_mm[start:stop].all():
                codes[start:stop] = ReasonCode.UNKNOWN_ORDER.value
    row_hu = sample_grid(lumen.coarse_hu, lumen.geometry, path.positions_mm, NOT_SCANNED)
    is_outside = sum_nearby(np.abs(graph.cut_areas_mm2).sum(axis=1)) > MAX_RECTAL_TUBE_AREA_MM2
    is_outside |= path.is_beyond_cut | (
        is_closed & (row_hu < UNMEASURED_BELOW_HU) & path.is_ordered
    )
    codes[is_outside] = ReasonCode.OUTSIDE_VOLUME.value
    return codes


def _label_segments(path: ColonPath, regions: np.ndarray, ileum: Branch | None) -> np.ndarray:
    if not path.is_ordered:
        return np.full(len(regions), "")
    distances_mm = compute_arc_length(path.positions_mm)
    scale = min(distances_mm[-1] / _TYPICAL_LENGTH_MM, 1)
    cecum_mm = scale * _CECUM_LENGTH_MM
    if ileum is not None:  # the cecum starts at the ileocecal valve
        valve_mm = distances_mm[-1] - distances_mm[ileum.row]
        cecum_mm = valve_mm if 0.5 * cecum_mm < valve_mm < 2 * cecum_mm else cecum_mm
    indices = regions + 1
    indices[(regions <= 1) & (distances_mm < 1.5 * scale * _RECTUM_LENGTH_MM)] = 1
    indices[(regions <= 1) & (distances_mm < scale * _RECTUM_LENGTH_MM)] = 0
    indices[(regions == regions[-1]) & (distances_mm > distances_mm[-1] - cecum_mm)] = 5
    return np.array(SEGMENTS)[indices]


def _make_centerline(
    positions_mm: np.ndarray,
    radii_mm: np.ndarray,
    segments: np.ndarray,
    reason_codes: np.ndarray,
    submerged_fractions: np.ndarray,
) -> pd.DataFrame:
    return pd.DataFrame(positions_mm.round(2), columns=POSITION_COLUMNS).assign(
        distance_mm=compute_arc_length(positions_mm)[: len(positions_mm)].round(2),
        segment=segments.astype(str),
        is_searched=reason_codes == "",
        reason_code=reason_codes.astype(str),
        radius_mm=radii_mm.round(2),
        submerged_fraction=submerged_fractions.round(3),
    )


def _make_notes(
    graph: LumenGraph, is_off: np.ndarray, is_excluded: np.ndarray, submerged_fractions: np.ndarray
) -> list[str]:
    notes = []
    if (excluded_ml := graph.volumes_mm3[is_excluded].sum() / 1000) >= 1:
        notes.append(f"{excluded_ml:.0f} ml of small bowel or stomach was left out")
    if (retained_ml := graph.volumes_mm3[is_off & ~is_excluded].sum() / 1000) >= 20:
        notes.append(f"{retained_ml:.0f} ml off the centerline may be colon and was searched")
    if (submerged_fraction := submerged_fractions.mean()) >= 0.05:
        notes.append(f"about {submerged_fraction:.0%} of the wall is under untagged fluid")
    return notes
