"""The search index: a k-d tree over a table's distinct rows, stored with a fan-out of 64.

A leaf is 64 points and a branch is 64 leaves, so one vector operation tests a leaf's points, a
branch's leaves or 64 branches. Identical rows are stored once, so ties cost no search time.
"""

from typing import NamedTuple

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist._numeric.threads import map_threads, split_range
from mtdist.neighbors.distances import BLOCK_SIZE
from mtdist.regression.tiles import allocate_aligned_zeros

_CACHED_ROWS = 2 * BLOCK_SIZE * BLOCK_SIZE  # a subtree that fits the cache is built in one task
_FLOAT32 = np.dtype(np.float32)
_MAX_COORDINATE = 1e30  # coordinates are clipped here, so that no difference is inf - inf


class Tree(NamedTuple):
    """The arrays of the index."""

    center: np.ndarray  # the origin of the float32 coordinates
    scale: np.ndarray
    points: np.ndarray  # (leaves, features, 64)
    point_squares: np.ndarray  # (leaves, 64): the squared norms of the points
    max_point_square: float
    leaf_boxes: np.ndarray  # (branches, features, low and high, 64)
    branch_boxes: np.ndarray  # the same, for 64 branches at a time
    cases: np.ndarray  # the first case of each point, in leaf order
    next_case: np.ndarray  # for each case, the next one with the same features, or -1
    split_feature: np.ndarray  # at each leaf, the split whose right subtree starts at that leaf
    split_value: np.ndarray


def build_tree(features: np.ndarray, scale: np.ndarray) -> Tree:
    """Index finite float64 rows (at least one) for distances in units of `scale`."""
    first_cases, next_case = _find_distinct_rows(features)
    # Float32 is most precise near zero, and a median stays among the cases despite outliers.
    center = np.median(features[first_cases[:: 1 + len(first_cases) // 256]], axis=0)
    rows = _compute_coordinates(features, first_cases, center, scale)
    count, feature_count = rows.shape
    leaf_count = -(-count // BLOCK_SIZE)
    branch_count = -(-leaf_count // BLOCK_SIZE)
    order = np.arange(count, dtype=np.int32)
    split_feature, split_value = np.zeros(leaf_count, np.int32), np.zeros(leaf_count, np.float32)
    points, leaf_boxes = (
        allocate_aligned_zeros((leaf_count, feature_count, BLOCK_SIZE), _FLOAT32),
        _make_empty_boxes(branch_count, feature_count),
    )
    point_squares = allocate_aligned_zeros((leaf_count, BLOCK_SIZE), _FLOAT32)
    scratch = np.empty((2, count), np.int32)

    def split_node(node: tuple[int, int]) -> None:
        min_size = size if size > _CACHED_ROWS else 2 * BLOCK_SIZE
        _split_nodes(rows, order, *node, size, min_size, scratch, split_feature, split_value)
        if size == _CACHED_ROWS:
            _pack_leaves(rows, order, *node, points, point_squares, leaf_boxes)

    size = max(1 << (count - 1).bit_length(), _CACHED_ROWS)
    while size >= _CACHED_ROWS:
        map_threads(split_node, split_range(count, size))
        size //= 2

    branch_boxes = _make_empty_boxes(-(-branch_count // BLOCK_SIZE), feature_count)
    block, lane = np.divmod(np.arange(branch_count), BLOCK_SIZE)
    branch_boxes[block, :, 0, lane] = leaf_boxes[:, :, 0].min(axis=2)
    branch_boxes[block, :, 1, lane] = leaf_boxes[:, :, 1].max(axis=2)
    boxes, splits = (leaf_boxes, branch_boxes), (split_feature, split_value)
    return Tree(
        center,
        scale,
        points,
        point_squares,
        float(point_squares.max()),
        *boxes,
        first_cases[order],
        next_case,
        *splits,
    )


def _compute_coordinates(
    features: np.ndarray, rows: np.ndarray, center: np.ndarray, scale: np.ndarray
) -> np.ndarray:
    """Return the centered and scaled float32 coordinates of `features[rows]`."""
    out = np.empty((len(rows), features.shape[1]), np.float32)
    chunks = [slice(*span) for span in split_range(len(rows), 1 << 16)]
    map_threads(
        lambda chunk: convert_rows(features, rows[chunk], center, scale, out[chunk]), chunks
    )
    return out


@jit
def convert_rows(
    features: np.ndarray, rows: np.ndarray, center: np.ndarray, scale: np.ndarray, out: np.ndarray
) -> None:
    """Write the float32 coordinates of `features[rows]` to `out`."""
    for i in range(len(rows)):
        row = rows[i]
        for j in range(len(scale)):
            value = (features[row, j] - center[j]) / scale[j]
            out[i, j] = min(max(value, -_MAX_COORDINATE), _MAX_COORDINATE)


def _make_empty_boxes(block_count: int, feature_count: int) -> np.ndarray:
    boxes = allocate_aligned_zeros((block_count, feature_count, 2, BLOCK_SIZE), _FLOAT32)
    boxes[:, :, 0], boxes[:, :, 1] = np.inf, -np.inf
    return boxes


def _find_distinct_rows(features: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    count, bits = len(features), features.view(np.uint64)
    hashes = np.empty(count, np.uint64)
    chunks = [slice(*span) for span in split_range(count, 1 << 16)]
    map_threads(lambda chunk: _hash_rows(bits[chunk], hashes[chunk]), chunks)
    next_case, is_first = np.full(count, -1, np.int32), np.ones(count, bool)
    _link_duplicates(
        bits, hashes, np.full(2 << count.bit_length(), -1, np.int32), next_case, is_first
    )
    return np.flatnonzero(is_first).astype(np.int32), next_case


@jit
def _hash_rows(bits: np.ndarray, hashes: np.ndarray) -> None:
    multiplier, shift = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
    for i in range(len(bits)):
        value = multiplier
        for j in range(bits.shape[1]):
            value = (value ^ bits[i, j] ^ (bits[i, j] >> shift)) * multiplier
            value ^= value >> shift
        hashes[i] = value


@jit
def _link_duplicates(
    bits: np.ndarray,
    hashes: np.ndarray,
    table: np.ndarray,
    next_case: np.ndarray,
    is_first: np.ndarray,
) -> None:
    """Chain identical rows in case order, using a hash table with open addressing."""
    slot_mask = len(table) - 1
    for case in range(len(bits) - 1, -1, -1):
        slot = np.int64(hashes[case]) & slot_mask
        while table[slot] >= 0:
            other = table[slot]
            is_equal, j = hashes[other] == hashes[case], 0
            while is_equal and j < bits.shape[1]:
                is_equal = bits[other, j] == bits[case, j]
                j += 1
            if is_equal:
                next_case[case], is_first[other] = other, False
                break
            slot = (slot + 1) & slot_mask
        table[slot] = case


@jit(inline="always")
def _count_keys_up_to(keys: np.ndarray, bound: int) -> int:
    count, limit = np.int32(0), np.int32(bound)
    for i in range(len(keys)):
        count = np.int32(count + (keys[i] <= limit))
    return int(count)


@jit
def find_kth_bound(keys: np.ndarray, k: int, slack: int) -> int:
    """Return a bound on k to k + slack of the int32 keys, or else the kth smallest key.

    Bisection by counting has no branch to mispredict, which makes it faster than quickselect.
    """
    min_key = max_key = keys[0]
    for i in range(len(keys)):
        min_key, max_key = min(min_key, keys[i]), max(max_key, keys[i])
    low, high = np.int64(min_key), np.int64(max_key)
    while low < high:
        middle = (low + high) >> 1
        count = _count_keys_up_to(keys, middle)
        if count < k:
            low = middle + 1
        elif count > k + slack:
            high = middle
        else:
            return int(middle)
    return int(high)


@jit(fastmath=FAST_MATH)
def _choose_split_feature(rows: np.ndarray, members: np.ndarray, sums: np.ndarray) -> int:
    """Return the feature of greatest variance in a sample of the members."""
    feature_count, count, origin = rows.shape[1], 0, members[0]
    for j in range(feature_count):
        sums[0, j] = sums[1, j] = 0
    for i in range(0, len(members), 4 + len(members) // 256):
        count += 1
        member = members[i]
        for j in range(feature_count):
            offset = rows[member, j] - rows[origin, j]
            sums[0, j] += offset
            sums[1, j] += offset * offset
    best_feature, max_variance = 0, -1.0
    for j in range(feature_count):
        variance = sums[1, j] - sums[0, j] * sums[0, j] / count
        if variance > max_variance:
            best_feature, max_variance = j, variance
    return best_feature


@jit
def _split_nodes(
    rows: np.ndarray,
    order: np.ndarray,
    start: int,
    stop: int,
    size: int,
    min_size: int,
    scratch: np.ndarray,
    split_feature: np.ndarray,
    split_value: np.ndarray,
) -> None:
    """Split nodes of `size` rows down to `min_size`. Left children, and so leaves, are full."""
    bits, value_bits = rows.view(np.int32), split_value.view(np.int32)
    sums = np.empty((2, rows.shape[1]), np.float32)
    while size >= min_size:
        half = size // 2
        for low in range(start, stop - half, size):
            high = min(low + size, stop)
            members, keys, right = order[low:high], scratch[0][low:high], scratch[1][low:high]
            feature = _choose_split_feature(rows, members, sums)
            for i in range(len(members)):
                keys[i] = _to_sortable(bits[np.uint32(members[i]), feature])
            bound = find_kth_bound(keys, half, np.int64(0))
            ties_left, left_count = half - _count_keys_up_to(keys, bound - 1), 0
            for i in range(len(members)):
                member = members[i]
                tie = (keys[i] == bound) & (ties_left > 0)
                members[np.uint64(left_count)] = right[np.uint64(i - left_count)] = member
                left_count += (keys[i] < bound) | tie
                ties_left -= tie
            for i in range(len(members) - half):
                members[np.uint64(half + i)] = right[i]
            leaf = (low + half) // BLOCK_SIZE
            split_feature[leaf], value_bits[leaf] = feature, _to_sortable(bound)
        size = half


@jit(inline="always")
def _to_sortable(bits: int) -> int:
    """Map a float32's bits to an integer with the same order. The map is its own inverse."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@jit
def _pack_leaves(
    rows: np.ndarray,
    order: np.ndarray,
    start: int,
    stop: int,
    points: np.ndarray,
    point_squares: np.ndarray,
    leaf_boxes: np.ndarray,
) -> None:
    for leaf in range(start // BLOCK_SIZE, (stop + BLOCK_SIZE - 1) // BLOCK_SIZE):
        for lane in range(BLOCK_SIZE):
            row = order[min(leaf * BLOCK_SIZE + lane, stop - 1)]
            for j in range(rows.shape[1]):
                points[leaf, j, lane] = rows[row, j]
        bits = points[leaf].view(np.int32)
        box = leaf_boxes[leaf // BLOCK_SIZE].view(np.int32)
        for j in range(rows.shape[1]):
            low = high = np.int32(_to_sortable(bits[j, 0]))
            for lane in range(BLOCK_SIZE):
                point_squares[leaf, lane] += points[leaf, j, lane] * points[leaf, j, lane]
            for lane in range(BLOCK_SIZE):
                key = np.int32(_to_sortable(bits[j, lane]))
                low, high = min(low, key), max(high, key)
            box[j, 0, leaf % BLOCK_SIZE], box[j, 1, leaf % BLOCK_SIZE] = (
                _to_sortable(low),
                _to_sortable(high),
            )
