"""Polylines whose first three columns are positions in mm."""

import numpy as np
from scipy.interpolate import CubicHermiteSpline
from scipy.ndimage import gaussian_filter1d

STEP_MM = 2.0


def compute_arc_length(points: np.ndarray) -> np.ndarray:
    """Compute the distance along a polyline to each of its points."""
    return np.append(0, np.cumsum(np.linalg.norm(np.diff(points[:, :3], axis=0), axis=1)))


def normalize_vectors(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors along the last axis to unit length. Zero vectors stay zero."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-9)


def resample_curve(points: np.ndarray) -> np.ndarray:
    """Interpolate all columns at equal steps of about `STEP_MM`, keeping both ends."""
    arc_mm = compute_arc_length(points)
    samples = np.linspace(0, arc_mm[-1], max(round(arc_mm[-1] / STEP_MM), 1) + 1)
    return np.column_stack([np.interp(samples, arc_mm, column) for column in points.T])


def smooth_curve(points: np.ndarray, sigma_mm: float) -> np.ndarray:
    """Smooth the positions with a Gaussian, keeping both ends, and resample all columns."""
    points = resample_curve(points)
    margin = int(4 * sigma_mm / STEP_MM) + 1
    padded = np.pad(points[:, :3], ((margin, margin), (0, 0)), "reflect", reflect_type="odd")
    points[:, :3] = gaussian_filter1d(padded, sigma_mm / STEP_MM, axis=0)[margin:-margin]
    return resample_curve(points)


def interpolate_gap(ends_mm: np.ndarray, derivatives_mm: np.ndarray) -> np.ndarray:
    """Join two positions with the cubic that has the given derivatives at them."""
    return resample_curve(
        CubicHermiteSpline([0, 1], ends_mm, derivatives_mm)(np.linspace(0, 1, 24))
    )


def find_runs(mask: np.ndarray) -> np.ndarray:
    """Find the (start, stop) indices of each run of true values."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2)
