"""Means and standard deviations of features that can be combined across shards."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtdist._numeric.jit import jit
from mtdist._numeric.threads import map_threads, split_range

_ROWS_PER_TASK = 1 << 14


class Moments(NamedTuple):
    """The case count, and each feature's mean and sum of squared deviations from that mean."""

    case_count: int
    mean: np.ndarray
    sum_of_squares: np.ndarray

    @property
    def scale(self) -> np.ndarray:
        """The standard deviation of each feature, or 1 for a constant feature.

        It is rounded to 40 bits, so that the order of summation, which depends on the shard
        boundaries, does not decide ties between distances.
        """
        fraction, exponent = np.frexp(np.sqrt(self.sum_of_squares / max(self.case_count, 1)))
        std = np.ldexp(np.round(fraction * 2.0**40), exponent - 40)
        return np.where(std > 0, std, 1.0)


def compute_moments(features: np.ndarray) -> Moments:
    """Compute the moments of each feature.

    Parameters
    ----------
    features : ndarray of shape (cases, features)

    Returns
    -------
    Moments
    """

    def compute_chunk(span: tuple[int, int]) -> Moments:
        mean, sum_of_squares = np.zeros((2, features.shape[1]))
        _accumulate_moments(features[slice(*span)], mean, sum_of_squares)
        return Moments(span[1] - span[0], mean, sum_of_squares)

    chunks = map_threads(compute_chunk, split_range(len(features), _ROWS_PER_TASK))
    return combine_moments(chunks, features.shape[1])


def combine_moments(chunks: Sequence[Moments], feature_count: int) -> Moments:
    """Combine the moments of disjoint sets of cases.

    Parameters
    ----------
    chunks : sequence of Moments
    feature_count : int
        The number of features, which an empty `chunks` cannot supply.

    Returns
    -------
    Moments
    """
    if not chunks:
        return Moments(0, np.zeros(feature_count), np.zeros(feature_count))
    counts, means, squares = (np.array(column) for column in zip(*chunks, strict=True))
    # Averaging offsets from one of the values gives a constant feature exactly zero variance.
    mean = means[0] + counts @ (means - means[0]) / counts.sum()
    return Moments(int(counts.sum()), mean, squares.sum(axis=0) + counts @ (means - mean) ** 2)


@jit
def _accumulate_moments(features: np.ndarray, mean: np.ndarray, sum_of_squares: np.ndarray) -> None:
    row_count, feature_count = features.shape
    for i in range(row_count):
        for j in range(feature_count):
            mean[j] += features[i, j] - features[0, j]
    for j in range(feature_count):
        mean[j] = features[0, j] + mean[j] / row_count
    for i in range(row_count):
        for j in range(feature_count):
            sum_of_squares[j] += (features[i, j] - mean[j]) ** 2
