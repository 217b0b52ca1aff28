"""Exact nearest cases: a conservative float32 filter, then a float64 ranking of those that pass.

The exact distance D is sqrt(sum(((x - q) / scale)^2)) in float64. With u = 2^-24, rounding the
coordinates moves a case by at most u (|q| + D) and the query by u |q|, and the float32 sum over d
features is off by a factor within 1 ± (d + 2) u. With many features the filter computes
|x|^2 - 2 q . x + |q|^2 instead, which is off by at most (2 d + 4) u (2 |q| + D)^2. So the filter's
distance and D are each at most `_widen_distance` of the other, which allows twice these errors. A
query keeps every case whose filter distance is within two widenings of its kth smallest, and that
set holds the exact top k.
"""

import numpy as np

from mtdist._numeric.jit import jit
from mtdist._numeric.threads import get_thread_count, map_threads, split_range
from mtdist.neighbors.distances import (
    BLOCK_SIZE,
    compare_squares,
    compute_squares,
    expand_squares,
    find_lowest_bit,
)
from mtdist.neighbors.ranking import NO_GROUP, RankingInputs, Shortlists, rank_cases, sort_cases
from mtdist.neighbors.tree import Tree, convert_rows, find_kth_bound

_MIN_BATCHED_FEATURES = 16  # from here on, batching queries gains more than their best leaf order
_MAX_EXPANDED_SQUARE = 1e30  # the expanded form must not overflow
_QUERY_BATCH_SIZE = 256  # queries that share each leaf while it is in the first-level cache


def search_tree(
    tree: Tree,
    features: np.ndarray,
    groups: np.ndarray,
    queries: np.ndarray,
    query_groups: np.ndarray,
    k: int,
    max_distances: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Search `tree` as `NeighborIndex.find_neighbors` describes, with groups as integer codes."""
    count = len(queries)
    distances, indices = np.empty((count, k)), np.empty((count, k), np.int64)
    inputs = RankingInputs(features, tree.scale, tree.next_case, groups, queries, query_groups)
    if count == 1:  # the preparation of batches would take longer than a search
        _search_batch(tree, inputs, np.zeros(1, np.int64), max_distances, distances, indices)
        return distances, indices
    order = np.argsort(_find_start_leaves(tree, _round_queries(tree, queries)), kind="stable")
    batch_size = min(_QUERY_BATCH_SIZE, -(-count // get_thread_count()), 1 + (1 << 21) // k)
    map_threads(
        lambda rows: _search_batch(tree, inputs, rows, max_distances, distances, indices),
        [order[start:stop] for start, stop in split_range(count, batch_size)],
    )
    return distances, indices


@jit
def _search_batch(
    tree: Tree,
    all_inputs: RankingInputs,
    rows: np.ndarray,
    max_distances: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Write the results of the queries at `rows`, which are sorted by their start leaf."""
    count, feature_count, k = len(rows), len(tree.scale), distances.shape[1]
    queries, query_groups = np.empty((count, feature_count)), np.empty(count, np.int64)
    for q in range(count):
        query_groups[q] = all_inputs.query_groups[rows[q]]
        for j in range(feature_count):
            queries[q, j] = all_inputs.queries[rows[q], j]
    inputs = RankingInputs(
        all_inputs.features, tree.scale, tree.next_case, all_inputs.groups, queries, query_groups
    )
    capacity = k + max(k, BLOCK_SIZE) + BLOCK_SIZE
    shortlists = Shortlists(
        squares=np.empty((count, capacity), np.int32),
        cases=np.empty((count, capacity), np.int32),
        counts=np.zeros(count, np.int64),
        limits=np.empty(count, np.float32),
        margins=np.empty(count),
        norms=np.empty(count),
    )
    rounded = _round_queries(tree, queries)
    factors = np.empty((count, feature_count + 1), np.float32)
    max_square = tree.max_point_square
    for q in range(count):
        square = 0.0
        for j in range(feature_count):
            factors[q, j] = -2 * rounded[q, j]
            square += np.float64(rounded[q, j]) ** 2
        factors[q, feature_count], max_square = square, max(max_square, square)
        shortlists.norms[q] = np.sqrt(square)
        shortlists.margins[q] = 2.0**-22 * shortlists.norms[q] + 1e-15
    is_expanded = (
        count >= 4 and feature_count >= _MIN_BATCHED_FEATURES and max_square < _MAX_EXPANDED_SQUARE
    )
    for q in range(count):
        if not is_expanded:
            shortlists.norms[q] = 0
        distance = _widen_distance(max_distances[rows[q]], shortlists, q, feature_count)
        shortlists.limits[q] = distance**2
    _filter_cases(tree, inputs, shortlists, rounded, factors, is_expanded, k)
    rank_cases(inputs, shortlists, rows, distances, indices)


@jit
def _round_queries(tree: Tree, queries: np.ndarray) -> np.ndarray:
    rounded, rows = np.empty(queries.shape, np.float32), np.empty(len(queries), np.int32)
    for q in range(len(queries)):
        rows[q] = q
    convert_rows(queries, rows, tree.center, tree.scale, rounded)
    return rounded


@jit
def _find_start_leaves(tree: Tree, queries: np.ndarray) -> np.ndarray:
    feature, value = tree.split_feature, tree.split_value
    start_leaves, root = np.empty(len(queries), np.int64), 1
    while root < len(feature):
        root *= 2
    for q in range(len(queries)):
        start_leaf, step = 0, root // 2
        while step:
            right = start_leaf + step
            if right < len(feature) and queries[q, feature[right]] > value[right]:
                start_leaf = right
            step //= 2
        start_leaves[q] = start_leaf
    return start_leaves


@jit
def _widen_distance(distance: float, shortlists: Shortlists, q: int, feature_count: int) -> float:
    error = (feature_count + 8) * 2.0**-23
    distance = (distance + shortlists.margins[q]) * (1 + error)
    return np.sqrt(distance**2 + 2 * error * (2 * shortlists.norms[q] + distance) ** 2)


@jit
def _filter_cases(
    tree: Tree,
    inputs: RankingInputs,
    shortlists: Shortlists,
    queries: np.ndarray,
    factors: np.ndarray,
    is_expanded: bool,
    k: int,
) -> None:
    """Fill `shortlists`. Counting up i in start ^ i visits k-d tree nodes from near to far."""
    points, point_squares = tree.points, tree.point_squares
    limits, counts = shortlists.limits, shortlists.counts
    count, leaf_count = len(queries), len(points)
    branch_count = (leaf_count + BLOCK_SIZE - 1) // BLOCK_SIZE
    start_leaves, squares = _find_start_leaves(tree, queries), np.empty(4 * BLOCK_SIZE, np.float32)
    square_bits = squares.view(np.int32)
    branch_squares = np.empty((count, len(tree.branch_boxes) * BLOCK_SIZE), np.float32)
    # For each leaf of the current branch, the queries that must scan it.
    leaf_queries = np.empty((BLOCK_SIZE, count), np.int64)
    leaf_query_counts = np.empty(BLOCK_SIZE, np.int64)
    for q in range(count):
        for block in range(len(tree.branch_boxes)):
            compute_squares(
                tree.branch_boxes, block, queries, (q,), branch_squares[q, block * BLOCK_SIZE :]
            )

    # Each query first searches the branch that contains it, which gives a tight limit. Then the
    # whole batch searches the other branches.
    max_batch_size = count if queries.shape[1] >= _MIN_BATCHED_FEATURES else 1
    last = 0
    for iteration in range(count + 2 * branch_count):
        is_start_branch = iteration < count
        if is_start_branch and iteration < last:
            continue
        first, last = (iteration, iteration + 1) if is_start_branch else (0, count)
        while (
            last < min(first + max_batch_size, count)
            and start_leaves[last] // BLOCK_SIZE == start_leaves[first] // BLOCK_SIZE
        ):
            last += 1
        start_leaf = start_leaves[(first + last) // 2]
        branch = start_leaf // BLOCK_SIZE ^ (0 if is_start_branch else iteration - count)
        if branch >= branch_count:
            continue
        for lane in range(BLOCK_SIZE):
            leaf_query_counts[lane] = 0
        for q in range(first, last):
            if branch_squares[q, branch] <= limits[q] and is_start_branch == (
                start_leaves[q] // BLOCK_SIZE == branch
            ):
                compute_squares(tree.leaf_boxes, branch, queries, (q,), squares)
                bits = compare_squares(squares, 0, limits[q])
                while bits:
                    lane = find_lowest_bit(bits)
                    bits &= bits - 1
                    leaf_queries[lane, leaf_query_counts[lane]] = q
                    leaf_query_counts[lane] += 1
        for step in range(BLOCK_SIZE):
            lane = start_leaf % BLOCK_SIZE ^ step
            leaf = branch * BLOCK_SIZE + lane
            for slot in range(leaf_query_counts[lane] if leaf < leaf_count else 0):
                q, start = leaf_queries[lane, slot], slot % 4 * BLOCK_SIZE
                if slot | 3 >= leaf_query_counts[lane]:  # fewer than four queries remain
                    compute_squares(points, leaf, queries, (q,), squares)
                    start = 0
                elif not start:
                    middle = leaf_queries[lane, slot + 1], leaf_queries[lane, slot + 2]
                    selected = q, middle[0], middle[1], leaf_queries[lane, slot + 3]
                    if is_expanded:
                        expand_squares(points, point_squares, leaf, factors, selected, squares)
                    else:
                        compute_squares(points, leaf, queries, selected, squares)
                bits = compare_squares(squares, start, limits[q])
                if not bits:
                    continue
                if leaf == leaf_count - 1:
                    bits &= ~(-2 << (len(tree.cases) - 1) % BLOCK_SIZE)
                filled, group = counts[q], inputs.query_groups[q]
                while bits:
                    point = find_lowest_bit(bits)
                    bits &= bits - 1
                    case = tree.cases[leaf * BLOCK_SIZE + point]
                    while group != NO_GROUP and case >= 0 and inputs.groups[case] == group:
                        case = inputs.next_case[case]
                    shortlists.squares[q, filled] = square_bits[start + point]
                    shortlists.cases[q, filled] = case
                    filled += case >= 0
                counts[q] = filled
                if filled > shortlists.cases.shape[1] - BLOCK_SIZE:
                    _tighten_limit(inputs, shortlists, q, k)
        for q in range(first, last if is_start_branch else 0):
            if counts[q] > k:
                _tighten_limit(inputs, shortlists, q, k)
    for q in range(count):
        if counts[q] > k:
            _tighten_limit(inputs, shortlists, q, k)


@jit
def _tighten_limit(inputs: RankingInputs, shortlists: Shortlists, q: int, k: int) -> None:
    """Lower a query's limit to the bound from its current k nearest, and drop other cases."""
    squares, cases = shortlists.squares[q][: shortlists.counts[q]], shortlists.cases[q]
    kth = np.int32(find_kth_bound(squares, k, k // 32)).view(np.float32)
    distance = np.sqrt(np.float64(kth))
    for _ in range(2):
        distance = _widen_distance(distance, shortlists, q, len(inputs.scale))
    shortlists.limits[q] = min(shortlists.limits[q], distance**2)
    limit, count = np.float32(shortlists.limits[q]).view(np.int32), 0
    for i in range(len(squares)):
        square = squares[i]
        squares[np.uint64(count)], cases[np.uint64(count)] = square, cases[i]
        count += square <= limit
    if count > (k + len(cases) - BLOCK_SIZE) // 2:
        # Too many cases tie in float32, so select the k nearest in float64.
        distances = np.empty(count)
        sort_cases(inputs, q, cases[:count], distances)
        count = k
        for i in range(k):
            squares[i] = np.float32(distances[i] * distances[i]).view(np.int32)
    shortlists.counts[q] = count
