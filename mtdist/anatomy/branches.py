"""Lumen off the centerline: other gut, or colon that the route has missed."""

from dataclasses import dataclass
from enum import Enum, auto

import numpy as np
from scipy.ndimage import uniform_filter1d
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mtdist.anatomy.curves import STEP_MM, find_runs
from mtdist.anatomy.graph import LumenGraph
from mtdist.anatomy.path import ColonPath
from mtdist.anatomy.prior import BodyFrame
from mtdist.anatomy.skeleton import Tube

_MAX_SMALL_BOWEL_RADIUS_MM = 17.0
_SMALL_BOWEL_RATIO = 0.72  # of the colon's caliber
_MIN_BRANCH_LENGTH_MM = 80.0  # a shorter branch may be a sharp bend or the cecum
_MAX_MISSED_LENGTH_MM = 900.0  # narrow lumen of a greater length is not one missed loop of colon
_MAX_VALVE_DISTANCE_MM = 150.0  # from the cecal pole


class BranchKind(Enum):
    """What a branch is taken to be."""

    ILEUM = auto()  # opens into the colon at the ileocecal valve
    OTHER_GUT = auto()
    UNCERTAIN = auto()  # may be colon, so it is searched
    MISSED_COLON = auto()  # so long and wide that the path is probably wrong near it


@dataclass(frozen=True)
class Branch:
    """A connected set of cells off the centerline."""

    cells: np.ndarray
    length_mm: float
    caliber_mm: float  # the radius of a cylinder of the same volume and length
    axis_radii_mm: np.ndarray
    row: int  # the nearest point of the path
    is_attached: bool  # to the lumen of the path


def find_branches(
    graph: LumenGraph, tubes: list[Tube], path: ColonPath, cell_rows: np.ndarray, is_off: np.ndarray
) -> list[Branch]:
    """Group the cells flagged by `is_off`, given the path's row of each cell (-1 if detached)."""
    matrix = graph.make_matrix(is_off[graph.edges].all(axis=1))
    matrix.eliminate_zeros()
    _, labels = connected_components(matrix, directed=False)
    axis_cells = np.concatenate([tube.cells for tube in tubes])
    lengths_mm = np.concatenate(
        [np.full(len(tube.cells), tube.length_mm / len(tube.cells)) for tube in tubes]
    )
    is_opening = is_off[graph.edges].sum(axis=1) == 1
    openings, opening_radii_mm = graph.edges[is_opening], graph.edge_radii_mm[is_opening]
    tree = KDTree(path.positions_mm)
    branches = []
    for label in np.unique(labels[axis_cells[is_off[axis_cells]]]):
        cells, is_member = np.flatnonzero(labels == label), labels[axis_cells] == label
        is_attached = cell_rows[cells[0]] >= 0
        if is_attached:  # at its widest opening, not at a contact where the wall is lost
            widest = np.argmax(opening_radii_mm * (labels[openings] == label).any(axis=1))
            row = cell_rows[openings[widest, 0]]
        else:
            distances_mm, rows = tree.query(graph.positions_mm[axis_cells[is_member]])
            row = rows[distances_mm.argmin()]
        radii_mm, length_mm = graph.radii_mm[axis_cells[is_member]], lengths_mm[is_member].sum()
        area_mm2 = graph.volumes_mm3[cells].sum() / (length_mm + radii_mm.max())
        branches.append(
            Branch(cells, length_mm, np.sqrt(area_mm2 / np.pi), radii_mm, row, is_attached)
        )
    return branches


def classify_branches(
    graph: LumenGraph,
    frame: BodyFrame,
    path: ColonPath,
    row_volumes_mm3: np.ndarray,
    branches: list[Branch],
) -> list[BranchKind]:
    """Classify the branches, given the volume of lumen at each row of the path."""
    if not path.is_ordered:
        return [BranchKind.UNCERTAIN] * len(branches)
    # Unlike the inscribed radius, this caliber is not reduced by deep folds.
    areas_mm2 = uniform_filter1d(row_volumes_mm3[path.radii_mm > 0] / STEP_MM, 25)
    calibers_mm = np.sqrt(np.maximum(areas_mm2, 0) / np.pi)
    colon_mm = np.percentile(calibers_mm, 60)
    cecum_mm = max(calibers_mm[-round(_MAX_VALVE_DISTANCE_MM / STEP_MM) :].max(), colon_mm)

    kinds = []
    for branch in branches:
        end_distance_mm = (len(path.radii_mm) - branch.row) * STEP_MM
        is_at_valve = path.has_cecum and end_distance_mm < _MAX_VALVE_DISTANCE_MM
        kind = BranchKind.UNCERTAIN
        if branch.length_mm > _MAX_MISSED_LENGTH_MM and _is_narrow(branch, colon_mm):
            kind = BranchKind.OTHER_GUT
        elif not branch.is_attached:
            kind = _classify_component(graph, frame, path, branch, colon_mm)
        elif branch.length_mm > _MIN_BRANCH_LENGTH_MM:
            if is_at_valve and _is_narrow(branch, cecum_mm):
                kind = BranchKind.ILEUM
            elif is_at_valve and branch.caliber_mm < min(cecum_mm, _MAX_SMALL_BOWEL_RADIUS_MM):
                kind = BranchKind.UNCERTAIN  # a well-distended ileum is as wide as a narrow colon
            elif branch.caliber_mm > 0.8 * colon_mm:
                kind = BranchKind.MISSED_COLON
        kinds.append(kind)
    if BranchKind.MISSED_COLON in kinds:  # the path is unreliable, so nothing is excluded by it
        return [k if k is BranchKind.MISSED_COLON else BranchKind.UNCERTAIN for k in kinds]
    return kinds


def _is_narrow(branch: Branch, colon_mm: float) -> bool:
    """Test whether a branch has the caliber of small bowel along all of its length."""
    max_caliber_mm = min(_SMALL_BOWEL_RATIO * colon_mm, _MAX_SMALL_BOWEL_RADIUS_MM)
    return branch.caliber_mm < max_caliber_mm and branch.axis_radii_mm.max() < 0.9 * colon_mm


def _classify_component(
    graph: LumenGraph, frame: BodyFrame, path: ColonPath, branch: Branch, colon_mm: float
) -> BranchKind:
    """Classify a detached component, which can be colon only in a gap or beyond an end."""
    positions_mm = graph.positions_mm[branch.cells]
    tree = KDTree(positions_mm)
    for start, stop in find_runs(path.radii_mm == 0):
        if tree.query(path.positions_mm[start:stop])[0].min() < 60 + (stop - start) * STEP_MM / 2:
            return BranchKind.UNCERTAIN
    if graph.cut_areas_mm2[branch.cells].any() and path.is_beyond_cut.any():
        return BranchKind.UNCERTAIN
    rectum_mm, cecum_mm = tree.query(path.positions_mm[[0, -1]])[0]
    if _is_narrow(branch, colon_mm):
        return BranchKind.OTHER_GUT if min(rectum_mm, cecum_mm) > 50 else BranchKind.UNCERTAIN

    x, _, z = frame.normalize_positions(positions_mm.mean(axis=0))
    if path.has_rectum and path.has_cecum and x > -0.3 and z > 0.6:  # the stomach
        return BranchKind.OTHER_GUT
    # Wide lumen below an end of the path may be the true rectum or cecum, beyond a collapse.
    end_row = 0 if rectum_mm < cecum_mm else -1
    is_below_end = positions_mm[:, 2].mean() < path.positions_mm[end_row, 2] - 20
    if (
        is_below_end
        and min(rectum_mm, cecum_mm) < 120
        and branch.axis_radii_mm.max() > 0.7 * frame.radius_mm
    ):
        return BranchKind.MISSED_COLON
    return BranchKind.UNCERTAIN
