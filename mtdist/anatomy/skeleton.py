"""The lumen's skeleton, split into tubes at its junctions and necks."""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from scipy.ndimage import maximum_filter1d
from scipy.signal import find_peaks
from scipy.sparse.csgraph import connected_components, dijkstra

from mtdist._numeric.jit import jit
from mtdist.anatomy.curves import compute_arc_length, normalize_vectors, smooth_curve
from mtdist.anatomy.graph import LumenGraph

_MIN_CUT_AREA_MM2 = 30.0
MAX_RECTAL_TUBE_AREA_MM2 = 120.0
_NECK_RATIO = 0.5


@dataclass(frozen=True)
class TubeEnd:
    """One end of a tube."""

    direction: np.ndarray  # unit vector out of the tube
    is_leaf: bool  # the skeleton ends here, as opposed to a junction or a neck
    cut_area_mm2: float  # of its contact with unscanned space

    @property
    def is_cut(self) -> bool:
        """Whether the lumen continues into unscanned space."""
        return self.cut_area_mm2 > 0


@dataclass(frozen=True)
class Tube:
    """An unbranched part of the skeleton."""

    points: np.ndarray  # (n, 4): x, y, z and the radius, in mm
    cells: np.ndarray  # along the axis
    ends: tuple[TubeEnd, TubeEnd]

    @property
    def length_mm(self) -> float:
        """The length of the axis."""
        return float(compute_arc_length(self.points)[-1])

    def reverse_direction(self) -> "Tube":
        """Return the same tube in the opposite direction."""
        return Tube(self.points[::-1], self.cells[::-1], self.ends[::-1])


def find_tubes(graph: LumenGraph) -> list[Tube]:
    """Find the tubes of every component of a lumen."""
    # The high power makes a detour around a whole loop cheaper than a hole in the wall between
    # two loops that touch.
    costs = graph.make_matrix(graph.edge_lengths_mm / graph.edge_radii_mm**4)
    _, components = connected_components(costs, directed=False)
    priority = graph.radii_mm
    for _ in range(2):  # the first pass finds an extremity of each component, to root the second
        order = np.lexsort((priority, components))
        roots = order[np.flatnonzero(np.diff(components[order], append=-1))]
        path_costs, parents, _ = dijkstra(
            costs, directed=False, indices=roots, min_only=True, return_predecessors=True
        )
        priority, heights_mm, main_children = _measure_tree(
            np.argsort(path_costs), parents, graph.positions_mm
        )

    is_head = (parents < 0) | (main_children[np.maximum(parents, 0)] != np.arange(len(parents)))
    heads = np.flatnonzero(is_head & ((parents < 0) | (heights_mm > 10)))
    heads = heads[np.lexsort((-heights_mm[heads], components[heads]))]
    heads = heads[
        _select_branches(heads, parents, main_children, graph.positions_mm, graph.radii_mm)
    ]
    junctions = set(parents[heads].tolist())
    tubes = []
    for head in heads:
        cells = [head] if parents[head] < 0 else [parents[head], head]
        while main_children[cells[-1]] >= 0:
            cells.append(main_children[cells[-1]])
        tubes += _split_branch(graph, components, np.array(cells), junctions, parents[head] < 0)
    return tubes


def _split_branch(
    graph: LumenGraph, components: np.ndarray, cells: np.ndarray, junctions: set[int], is_root: bool
) -> list[Tube]:
    cells = cells[: len(cells) - _count_cap_cells(graph, cells[::-1])]
    if is_root:
        cells = cells[_count_cap_cells(graph, cells) :]
    radii_mm = graph.radii_mm[cells]
    necks = find_peaks(-radii_mm, prominence=1, distance=5)[0]
    necks = necks[radii_mm[necks] < _NECK_RATIO * maximum_filter1d(radii_mm, 13)[necks]]
    splits = {0, len(cells) - 1, *necks, *np.flatnonzero(np.isin(cells, list(junctions)))}
    is_cut = graph.cut_areas_mm2.any(axis=1) & (components == components[cells[0]])
    tubes = []
    for start, stop in list(pairwise(sorted(splits))) or [(0, 0)]:
        axis_cells = cells[start : stop + 1]
        points = np.column_stack([graph.positions_mm[axis_cells], graph.radii_mm[axis_cells]])
        points = smooth_curve(points, np.clip(0.6 * np.median(points[:, 3]), 4, 7))
        ends = (
            _make_end(graph, is_cut, points, is_leaf=is_root and start == 0),
            _make_end(graph, is_cut, points[::-1], is_leaf=stop == len(cells) - 1),
        )
        tubes.append(Tube(points, axis_cells, ends))
    return tubes


def _count_cap_cells(graph: LumenGraph, cells: np.ndarray) -> int:
    """Count the leading cells that lead from the wall to the axis, where the radius rises fast."""
    positions_mm = graph.positions_mm[cells[:20]]
    distances_mm = np.linalg.norm(positions_mm - positions_mm[0], axis=1)
    return int(np.argmax(graph.radii_mm[cells[:20]] - 0.45 * distances_mm))


def _make_end(graph: LumenGraph, is_cut: np.ndarray, points: np.ndarray, is_leaf: bool) -> TubeEnd:
    distances_mm = np.linalg.norm(graph.positions_mm[is_cut] - points[0, :3], axis=1)
    cut_area = graph.cut_areas_mm2[is_cut][distances_mm < 1.5 * points[0, 3] + 10].sum(axis=0)
    if is_leaf and np.linalg.norm(cut_area) > _MIN_CUT_AREA_MM2:
        return TubeEnd(normalize_vectors(cut_area), is_leaf, float(np.linalg.norm(cut_area)))
    direction = normalize_vectors(points[0, :3] - points[:10][-1, :3])
    return TubeEnd(direction, is_leaf, 0.0)


@jit
def _measure_distance(positions: np.ndarray, first: int, second: int) -> float:
    square = 0.0
    for axis in range(3):
        square += (positions[first, axis] - positions[second, axis]) ** 2
    return np.sqrt(square)


@jit
def _measure_tree(
    order: np.ndarray, parents: np.ndarray, positions: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Compute each node's depth and height in mm, and its child with the greatest height."""
    depths, heights = np.zeros(len(order)), np.zeros(len(order))
    main_children = np.full(len(order), -1)
    for node in order:
        if parents[node] >= 0:
            depths[node] = depths[parents[node]] + _measure_distance(positions, node, parents[node])
    for node in order[::-1]:
        parent = parents[node]
        if parent >= 0 and heights[node] + depths[node] - depths[parent] > heights[parent]:
            heights[parent] = heights[node] + depths[node] - depths[parent]
            main_children[parent] = node
    return depths, heights, main_children


@jit
def _select_branches(
    heads: np.ndarray,
    parents: np.ndarray,
    main_children: np.ndarray,
    positions: np.ndarray,
    radii: np.ndarray,
) -> np.ndarray:
    """Select the branches that extend beyond the haustra of the longer branches.

    `heads` is sorted by component and then by descending height.
    """
    is_selected = np.zeros(len(heads), np.bool_)
    is_skeleton = np.zeros(len(parents), np.bool_)
    skeleton = np.empty(len(parents), np.int64)
    skeleton_size = 0
    for n, head in enumerate(heads):
        if parents[head] < 0:
            is_selected[n], skeleton_size = True, 0
        elif is_skeleton[parents[head]]:
            node, covering_node = head, parents[head]
            while node >= 0 and not is_selected[n]:
                is_selected[n] = True
                for k in range(-1, skeleton_size):
                    other = covering_node if k < 0 else skeleton[k]
                    extent = _measure_distance(positions, node, other) + radii[node]
                    if extent < 1.6 * radii[other] + 12:
                        is_selected[n], covering_node = False, other
                        break
                node = main_children[node]
        node = head if is_selected[n] else -1
        while node >= 0:
            is_skeleton[node], skeleton[skeleton_size] = True, node
            skeleton_size += 1
            node = main_children[node]
    return is_selected
