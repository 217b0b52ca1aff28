"""A reference implementation of the search, and generators of test data."""

import numpy as np


def search_brute_force(features, scale, queries, k, groups=None, query_groups=None):
    total = np.zeros((len(queries), len(features)))
    for j in range(features.shape[1]):
        total += ((features[:, j] - queries[:, j, None]) / scale[j]) ** 2
    distances = np.sqrt(total)
    if query_groups is not None:
        distances[np.asarray(query_groups)[:, None] == np.asarray(groups)] = np.inf
    order = np.argsort(distances, axis=1, kind="stable")[:, :k]
    distances = np.take_along_axis(distances, order, 1)
    return distances, np.where(np.isfinite(distances), order, -1)


def make_features(distribution, count, feature_count, rng):
    """Generate features that stress the float32 filter or the tree."""
    normal = rng.normal(size=(count, feature_count))
    match distribution:
        case "gaussian":
            return normal
        case "grid":
            return rng.integers(0, 3, (count, feature_count)).astype(float)
        case "duplicates":
            return np.where(rng.random((count, 1)) < 0.7, normal[0], normal)
        case "finer than float32":
            return rng.integers(0, 2, (count, 1)) * 1000 + normal * 1e-6
        case "at the edge of float32":
            return rng.integers(0, 3, (count, 1)) + normal * 3e-7
        case "outliers":
            return normal * np.where(rng.random((count, feature_count)) < 0.01, 1e45, 1)
        case "tiny":
            return normal * 1e-22
        case "offset and constant":
            return np.where(np.arange(feature_count) % 2, 0.1, normal + 1e12)


DISTRIBUTIONS = [
    "gaussian",
    "grid",
    "duplicates",
    "finer than float32",
    "at the edge of float32",
    "outliers",
    "tiny",
    "offset and constant",
]


def make_curved_cases(count, seed, feature_count=3):
    """Generate cases whose positives lie outside a ball, so the classes are not linear."""
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, feature_count))
    logit = 1.5 * ((features[:, :2] ** 2).sum(axis=1) - 1.6) + features[:, 0]
    labels = (rng.logistic(size=count) < logit).astype(int)
    return features * np.arange(1, feature_count + 1) + 5, labels
