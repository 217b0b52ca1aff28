"""Reference kernel formulas, and data that resembles patches of the colon wall."""

import numpy as np
from scipy.spatial.distance import cdist
from scipy.special import expit


def compute_kernel_matrix(name, U, V, length=1.0, shape=0.0, linear=0.0):
    U, V = np.asarray(U, float), np.asarray(V, float)
    r, dot = cdist(U, V) / length, U @ V.T / length**2
    u, v = (1 + (W**2).sum(axis=1) / length**2 for W in (U, V))
    formulas = {
        "gaussian": lambda: np.exp(-(r**2) / 2),
        "matern": lambda: (1 + 3**0.5 * r) * np.exp(-(3**0.5) * r),
        "rational_quadratic": lambda: (1 + r**2 / (2 * shape)) ** -shape,
        "squared_distance": lambda: r**2,
        "neural_network": lambda: np.arcsin(dot / np.sqrt(np.outer(u, v))),
        "linear": lambda: dot,
        "polynomial": lambda: (1 + dot) ** shape,
        "tanh": lambda: np.tanh(dot + shape),
    }
    return formulas[name]() + linear * U @ V.T


def make_edge_patches(count, seed=0, depth=171):
    """Return noisy patches of a blurred edge, and targets that peak near the edge or are 0."""
    voxels = np.random.default_rng(99).uniform(-3, 3, (3, depth))
    rng = np.random.default_rng(seed)
    normals = rng.normal([1.5, 0, 0], 1, (count, 3))
    normals /= np.linalg.norm(normals, axis=1, keepdims=True)
    shifts = rng.uniform(-4, 4, count)
    X = 0.52 * expit(2 * (normals @ voxels + shifts[:, None])) + rng.normal(0, 0.02, (count, depth))
    y = np.exp(-(shifts**2) / 8) * np.maximum(normals[:, 1], 0)
    return X.astype(np.float32), np.where(y > 0, y + rng.normal(0, 0.1, count), 0)
