"""Selection of a compact model's centers."""

import numpy as np
from sklearn.cluster import kmeans_plusplus

EXTRA_SAMPLE_COUNT = 5000  # sampled beyond the centers; each center costs a pass over them


def select_centers(
    X: np.ndarray, weights: np.ndarray, count: int, rng: np.random.RandomState
) -> tuple[np.ndarray, float]:
    """Return at most `count` distant rows of `X`, and the RMS distance of `X` from its mean.

    The rows are the seeds of k-means++. Running k-means would average away the detail that
    distinguishes patches, and a uniform sample wastes centers on gas and homogeneous tissue.
    """
    if np.count_nonzero(weights) > (max_count := count + EXTRA_SAMPLE_COUNT):
        indices = rng.choice(len(X), max_count, replace=False, p=weights / weights.sum())
        X, weights = X[indices], np.ones(len(indices))
    X, weights = _merge_duplicates(X[weights > 0], weights[weights > 0])
    centered = X - weights @ X / weights.sum()
    radius = float(np.sqrt(weights @ np.vecdot(centered, centered) / weights.sum()))
    if len(X) <= count:
        return X, radius
    _, seeds = kmeans_plusplus(
        centered, count, sample_weight=weights, n_local_trials=1, random_state=rng
    )
    return X[seeds], radius


def _merge_duplicates(X: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct rows and their total weights, in an order independent of the input's."""
    keys = np.ascontiguousarray(X).view(f"V{X.shape[1] * X.itemsize}").ravel()
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return X[first], np.bincount(inverse, weights)
