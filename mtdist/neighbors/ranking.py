"""Exact float64 ranking of shortlisted cases, and merging of search results."""

from typing import NamedTuple

import numpy as np

from mtdist._numeric.jit import jit

NO_GROUP = -1  # the group code of a case or query that has no group
_MAX_BUCKET_SORT_SIZE = 512  # up to here, its quadratic worst case is acceptable


class RankingInputs(NamedTuple):
    """The inputs of the float64 ranking."""

    features: np.ndarray
    scale: np.ndarray
    next_case: np.ndarray
    groups: np.ndarray
    queries: np.ndarray
    query_groups: np.ndarray


class Shortlists(NamedTuple):
    """For each query of a batch, the cases that may still be among its k nearest."""

    squares: np.ndarray  # float32 squared distances, as bits: these sort like the numbers
    cases: np.ndarray
    counts: np.ndarray
    limits: np.ndarray  # a greater float32 squared distance cannot be among the nearest
    margins: np.ndarray  # the absolute error of a distance, from rounding the coordinates
    norms: np.ndarray  # |q| if distances may be computed in the expanded form, and otherwise 0


@jit
def sort_cases(inputs: RankingInputs, q: int, cases: np.ndarray, distances: np.ndarray) -> None:
    """Sort `cases` by float64 distance, then by case, and write those distances."""
    count, features, scale = len(cases), inputs.features, inputs.scale
    unsorted, unsorted_cases = np.zeros(count), np.empty(count, np.int32)
    for j in range(len(scale)):
        # A separate gather loop lets many cache misses overlap.
        for i in range(count):
            distances[i] = features[np.uint32(cases[i]), j]
        coordinate, feature_scale = inputs.queries[q, j], scale[j]
        for i in range(count):
            offset = (distances[i] - coordinate) / feature_scale
            unsorted[i] += offset * offset
    for i in range(count):
        unsorted[i], unsorted_cases[i] = np.sqrt(unsorted[i]), cases[i]
    if count <= _MAX_BUCKET_SORT_SIZE:
        _sort_by_buckets(unsorted, unsorted_cases, distances, cases)
        return
    for i in range(count // 2, -1, -1):
        _sift_down(unsorted, unsorted_cases, i, count)
    for i in range(count):
        distances[i], cases[i] = unsorted[0], unsorted_cases[0]
        unsorted[0], unsorted_cases[0] = unsorted[count - 1 - i], unsorted_cases[count - 1 - i]
        _sift_down(unsorted, unsorted_cases, np.int64(0), count - 1 - i)


@jit
def _sort_by_buckets(
    unsorted: np.ndarray, unsorted_cases: np.ndarray, distances: np.ndarray, cases: np.ndarray
) -> None:
    """Distribute the cases into buckets by distance, and finish with insertion sort."""
    count, low, high = len(unsorted_cases), np.inf, 0.0
    for i in range(count):
        low, high = min(low, unsorted[i]), max(high, unsorted[i])
    buckets, starts = np.zeros(count, np.uint32), np.zeros(6 * count + 2, np.uint32)
    density = 6 * count / (high - low)
    for i in range(count):
        if 0 < density < np.inf:
            buckets[i] = (unsorted[i] - low) * density
        starts[buckets[i] + 1] += 1
    total = 0
    for bucket in range(len(starts)):
        total += starts[bucket]
        starts[bucket] = total
    for i in range(count):
        position = starts[buckets[i]]
        distances[position], cases[position], starts[buckets[i]] = (
            unsorted[i],
            unsorted_cases[i],
            position + 1,
        )
    for i in range(1, count):
        distance, case, index = distances[i], cases[i], i
        while index and _is_before(distance, case, distances[index - 1], cases[index - 1]):
            distances[index], cases[index] = distances[index - 1], cases[index - 1]
            index -= 1
        distances[index], cases[index] = distance, case


@jit
def _is_before(distance: float, case: int, other_distance: float, other_case: int) -> bool:
    return (distance < other_distance) | ((distance == other_distance) & (case < other_case))


@jit
def _sift_down(distances: np.ndarray, cases: np.ndarray, index: int, count: int) -> None:
    """Restore a min-heap that is ordered by distance and then by case."""
    distance, case = distances[index], cases[index]
    while 2 * index + 1 < count:
        child = 2 * index + 1
        if child + 1 < count:
            child += _is_before(
                distances[child + 1], cases[child + 1], distances[child], cases[child]
            )
        if _is_before(distance, case, distances[child], cases[child]):
            break
        distances[index], cases[index] = distances[child], cases[child]
        index = child
    distances[index], cases[index] = distance, case


@jit
def rank_cases(
    inputs: RankingInputs,
    shortlists: Shortlists,
    rows: np.ndarray,
    distances: np.ndarray,
    indices: np.ndarray,
) -> None:
    """Write each query's result. A point stands for all the cases that share its features."""
    k, sorted_distances = distances.shape[1], np.empty(shortlists.cases.shape[1])
    for q in range(len(rows)):
        cases, group = shortlists.cases[q][: shortlists.counts[q]], inputs.query_groups[q]
        sort_cases(inputs, q, cases, sorted_distances)
        row, filled = rows[q], 0
        while filled < min(k, len(cases)) and inputs.next_case[cases[filled]] < 0:
            distances[row, filled], indices[row, filled] = sorted_distances[filled], cases[filled]
            filled += 1
        # From the first point with several cases, and any that tie with it, the cases are merged.
        while 0 < filled < len(cases) and sorted_distances[filled - 1] == sorted_distances[filled]:
            filled -= 1
        start = filled
        while filled < k and start < len(cases):
            stop = start + 1
            while stop < len(cases) and sorted_distances[stop] == sorted_distances[start]:
                stop += 1
            tie_count = stop - start  # sorted points already form a heap
            while filled < k and tie_count:
                case = cases[start]
                if group == NO_GROUP or inputs.groups[case] != group:
                    distances[row, filled], indices[row, filled] = sorted_distances[start], case
                    filled += 1
                cases[start] = inputs.next_case[case]
                if cases[start] < 0:
                    tie_count -= 1
                    cases[start] = cases[start + tie_count]
                if tie_count > 1:
                    _sift_down(sorted_distances[start:], cases[start:], np.int64(0), tie_count)
            start = stop
        for i in range(filled, k):
            distances[row, i], indices[row, i] = np.inf, -1


@jit
def merge_neighbors(
    distances: np.ndarray,
    indices: np.ndarray,
    other_distances: np.ndarray,
    other_indices: np.ndarray,
) -> None:
    """Merge two search results over disjoint cases into the first, keeping the k nearest.

    Parameters
    ----------
    distances, indices : ndarray of shape (queries, k)
        The first result, which is overwritten.
    other_distances, other_indices : ndarray of shape (queries, k)
        The second result.
    """
    k = distances.shape[1]
    merged_distances, merged_indices = np.empty(k), np.empty(k, np.int64)
    for q in range(len(distances)):
        a = b = 0
        for i in range(k):
            # As unsigned numbers, the -1 of a missing case comes last.
            first, second = np.uint64(indices[q, a]), np.uint64(other_indices[q, b])
            if _is_before(other_distances[q, b], second, distances[q, a], first):
                merged_distances[i], merged_indices[i] = other_distances[q, b], other_indices[q, b]
                b += 1
            else:
                merged_distances[i], merged_indices[i] = distances[q, a], indices[q, a]
                a += 1
        for i in range(k):
            distances[q, i], indices[q, i] = merged_distances[i], merged_indices[i]
