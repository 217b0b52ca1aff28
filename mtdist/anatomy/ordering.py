"""The sequence and direction of tubes that best fits the anatomical prior."""

from dataclasses import dataclass

import numpy as np

from mtdist._numeric.jit import jit
from mtdist.anatomy.curves import normalize_vectors
from mtdist.anatomy.graph import LumenGraph, sample_grid
from mtdist.anatomy.prior import (
    DIRECTION_WEIGHTS,
    MAX_REGION_LENGTHS_MM,
    REGION_COUNT,
    BodyFrame,
    compute_transitions,
    score_calibers,
    score_steps,
)
from mtdist.anatomy.skeleton import Tube

# The search is cubic in the number of tubes. A colon with its ileum has well under this many.
_MAX_TUBE_COUNT = 100
_SEARCH_BUDGET = 4000  # the beam width times the square of the number of tubes
_GAP_COST_PER_MM = 0.8
_BRIDGE_COST = 40.0
_SIDE_BRIDGE_COST = 80.0  # a collapse leaves a blind end, so a bridge seldom starts at a junction


@dataclass(frozen=True)
class Route:
    """Tubes in order from the rectum to the cecum."""

    tubes: list[Tube]
    first_region: int
    last_region: int
    reversal_margin: float  # by how much the score exceeds that of the opposite direction


def find_route(graph: LumenGraph, frame: BodyFrame, tubes: list[Tube]) -> Route:
    """Find the best route through a subset of the tubes."""
    tubes = sorted(tubes, key=lambda tube: -np.square(tube.points[:, 3]).sum())[:_MAX_TUBE_COUNT]
    # Nodes 2i and 2i + 1 are the two directions of tube i.
    nodes = [node for tube in tubes for node in (tube, tube.reverse_direction())]
    traversals = _score_tubes(frame, tubes)
    links = _score_links(graph, frame, nodes)
    start_scores, end_scores = _score_ends(frame, nodes)
    path, last_region, score = _search_routes(
        _multiply_max_plus(start_scores[:, None], traversals)[:, 0],
        _multiply_max_plus(links, traversals),
        end_scores,
        int(np.clip(_SEARCH_BUDGET // len(tubes) ** 2, 1, 10)),
    )

    def compute_path_transitions(path: np.ndarray) -> np.ndarray:
        transitions = start_scores[path[0], :, None] + traversals[path[0]]
        for previous, node in zip(path[:-1], path[1:], strict=True):
            transitions = _multiply_max_plus(transitions, links[previous, node])
            transitions = _multiply_max_plus(transitions, traversals[node])
        return transitions + end_scores[path[-1]]

    return Route(
        [nodes[node] for node in path],
        int(compute_path_transitions(path)[:, last_region].argmax()),
        last_region,
        score - compute_path_transitions(path[::-1] ^ 1).max(),
    )


def _multiply_max_plus(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    product = first[..., :, :1] + second[..., :1, :]
    for k in range(1, REGION_COUNT):
        np.maximum(product, first[..., :, k, None] + second[..., None, k, :], out=product)
    return product


def _score_tubes(frame: BodyFrame, tubes: list[Tube]) -> np.ndarray:
    """Score both directions of each tube for each pair of first and last region."""
    caliber_scores = np.split(
        score_calibers(frame, np.concatenate([tube.points for tube in tubes])),
        np.cumsum([len(tube.points) for tube in tubes[:-1]], dtype=int),
    )
    totals_mm = np.cumsum(MAX_REGION_LENGTHS_MM)
    max_lengths_mm = totals_mm - (totals_mm - MAX_REGION_LENGTHS_MM)[:, None]
    traversals = []
    for tube, rates in zip(tubes, caliber_scores, strict=True):
        positions_mm, length_mm = tube.points[:, :3], tube.length_mm
        step_scores, entry_scores = score_steps(frame, np.array([positions_mm, positions_mm[::-1]]))
        step_scores += np.array([rates[1:], rates[:0:-1]]) * length_mm / (len(rates) - 1)
        excess_mm = np.maximum(length_mm - max_lengths_mm, 0)
        traversals.append(compute_transitions(step_scores, entry_scores) - 3 * excess_mm)
    return np.concatenate(traversals)


def _score_links(graph: LumenGraph, frame: BodyFrame, nodes: list[Tube]) -> np.ndarray:
    """Score the straight link from the exit of each node to the entry of each other node."""
    exits = np.array([node.points[-1] for node in nodes])
    directions = np.array([node.ends[1].direction for node in nodes])
    is_leaf = np.array([node.ends[1].is_leaf for node in nodes])
    is_cut = np.array([node.ends[1].is_cut for node in nodes])
    reverse = np.arange(len(nodes)) ^ 1  # a node's entry is the exit of its reverse

    chords = exits[reverse, :3] - exits[:, None, :3]
    lengths_mm = np.linalg.norm(chords, axis=-1)
    lines = exits[:, None, None, :3] + chords[:, :, None] * np.linspace(0, 1, 7)[:, None]

    # Only ends that are close to each other can be joined inside the lumen.
    gaps_mm = np.maximum(lengths_mm - exits[:, None, 3] - exits[reverse, 3], 0)
    rows, columns = np.nonzero(gaps_mm < 25)
    samples = exits[rows, None, :3] + chords[rows, columns, None] * np.linspace(0, 1, 32)[:, None]
    is_wall = sample_grid(graph.distance_mm, graph.geometry, samples) == 0
    gaps_mm[rows, columns] = is_wall.mean(axis=1) * lengths_mm[rows, columns]
    closure = np.minimum(gaps_mm / 4, 1)

    units = normalize_vectors(chords)
    chord_turns = 2 - (units * (directions[:, None] - directions[reverse])).sum(axis=-1)
    direct_turns = 1 + directions @ directions[reverse].T
    turns = np.where(lengths_mm > 12, chord_turns, direct_turns)
    side_counts = 2 - is_leaf[:, None].astype(int) - is_leaf[reverse]
    costs = (
        lengths_mm * (1.2 + (_GAP_COST_PER_MM - 1.2) * closure)
        + turns * (10 + 10 * closure)
        + closure * (_BRIDGE_COST + _SIDE_BRIDGE_COST * side_counts)
    )
    # The colon is expected to continue from one cut to another through unscanned space.
    is_unscanned = is_cut[:, None] & is_cut[reverse]
    costs = np.where(is_unscanned, np.minimum(costs, 10 + 0.5 * lengths_mm), costs)
    transitions = compute_transitions(*score_steps(frame, lines.reshape(costs.size, -1, 3)))
    return transitions.reshape(*costs.shape, REGION_COUNT, REGION_COUNT) - costs[..., None, None]


def _score_ends(frame: BodyFrame, nodes: list[Tube]) -> tuple[np.ndarray, np.ndarray]:
    """Score the unseen colon before and after a route, by way of the typical landmarks."""

    def score_chords(chords: np.ndarray) -> np.ndarray:
        lengths_mm = np.linalg.norm(chords, axis=-1)
        return (chords * DIRECTION_WEIGHTS).sum(axis=-1) - _GAP_COST_PER_MM * lengths_mm

    landmarks = frame.landmarks_mm
    totals = np.append(0, np.cumsum(score_chords(np.diff(landmarks, axis=0))))
    entries = np.array([node.points[:1, :3] for node in nodes])
    exits = np.array([node.points[-1:, :3] for node in nodes])
    is_side = ~np.array([[end.is_leaf for end in node.ends] for node in nodes])
    start_chords, end_chords = entries - landmarks[:-1], landmarks[1:] - exits
    # A missing end is a collapse, and costs as much as a bridge with typical turns.
    start_closure, end_closure = np.ones((2, len(nodes), REGION_COUNT))
    start_closure[:, 0] = np.clip(start_chords[:, 0, 2] / (0.15 * frame.scale_mm[2]), 0, 1)
    end_closure[:, -1] = np.clip(-end_chords[:, -1, 2] / (0.15 * frame.scale_mm[2]), 0, 1)
    start_costs = 2 * _BRIDGE_COST * start_closure + 20 * is_side[:, :1]
    end_costs = 2 * _BRIDGE_COST * end_closure + 20 * is_side[:, 1:]
    return (
        totals[:-1] + score_chords(start_chords) - start_costs,
        totals[-1] - totals[1:] + score_chords(end_chords) - end_costs,
    )


@jit
def _search_routes(
    start_scores: np.ndarray, step_scores: np.ndarray, end_scores: np.ndarray, beam_width: int
) -> tuple[np.ndarray, int, float]:
    """Keep the best `beam_width` routes for each tube count, last node and last region.

    A route uses each tube at most once. Return the best one's nodes, last region and score.
    """
    node_count, tube_count = len(start_scores), len(start_scores) // 2
    slots_per_node = REGION_COUNT * beam_width
    slot_count = node_count * slots_per_node
    predecessors = np.zeros((tube_count, slot_count), np.int64)
    is_used = np.zeros((slot_count, tube_count), np.bool_)
    scores = np.full(slot_count, -np.inf)
    for node in range(node_count):
        for region in range(REGION_COUNT):
            scores[node * slots_per_node + region * beam_width] = start_scores[node, region]
    best_score, best_depth, best_slot = -np.inf, 0, 0
    for depth in range(tube_count):
        next_scores, sources = np.full(slot_count, -np.inf), predecessors[depth]
        for slot in range(slot_count):
            node, region = slot // slots_per_node, slot // beam_width % REGION_COUNT
            is_used[slot, node // 2] = True
            if scores[slot] + end_scores[node, region] > best_score:
                best_score = scores[slot] + end_scores[node, region]
                best_depth, best_slot = depth, slot
            for target in range(node_count):
                if is_used[slot, target // 2]:
                    continue
                for target_region in range(region, REGION_COUNT):
                    score = scores[slot] + step_scores[node, target, region, target_region]
                    first = target * slots_per_node + target_region * beam_width
                    index = first + beam_width - 1
                    if score > next_scores[index]:  # insert into the beam, which is sorted
                        while index > first and score > next_scores[index - 1]:
                            next_scores[index] = next_scores[index - 1]
                            sources[index] = sources[index - 1]
                            index -= 1
                        next_scores[index], sources[index] = score, slot
        if depth > best_depth + 15:  # longer routes have stopped improving
            break
        scores, is_used = next_scores, is_used[sources]

    path, slot = np.full(best_depth + 1, best_slot // slots_per_node), best_slot
    for depth in range(best_depth - 1, -1, -1):
        slot = predecessors[depth, slot]
        path[depth] = slot // slots_per_node
    return path, best_slot // beam_width % REGION_COUNT, best_score
