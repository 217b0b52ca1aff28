"""The free-response curve: sensitivity against false marks per scan."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike


def froc(lesion_scores: ArrayLike, false_scores: ArrayLike, scans: int) -> pd.DataFrame:
    """Compute the FROC curve.

    Parameters
    ----------
    lesion_scores : array_like
        Each lesion's best score, or -inf if no mark hits it.
    false_scores : array_like
        The scores of the false marks.
    scans : int
        The number of scans.

    Returns
    -------
    pandas.DataFrame
        threshold, sensitivity and false_marks_per_scan at each distinct score, highest first.

    Examples
    --------
    >>> curve = froc([0.9, 0.4], [0.5, 0.1], scans=2)
    >>> sensitivity_at(curve, [0.25, 0.5]).tolist()
    [0.5, 1.0]
    """
    lesions, false = np.sort(lesion_scores), np.sort(false_scores)
    threshold = np.unique(np.concatenate([lesions[lesions > -np.inf], false]))[::-1]
    with np.errstate(invalid="ignore"):
        sensitivity = count_at_or_above(lesions, threshold) / len(lesions)
        rate = count_at_or_above(false, threshold) / scans
    return pd.DataFrame(
        {"threshold": threshold, "sensitivity": sensitivity, "false_marks_per_scan": rate}
    )


def sensitivity_at(curve: pd.DataFrame, false_marks_per_scan: ArrayLike) -> np.ndarray:
    """Return the highest sensitivity of any threshold that does not exceed each rate.

    Parameters
    ----------
    curve : pandas.DataFrame
        The result of `froc`.
    false_marks_per_scan : array_like

    Returns
    -------
    numpy.ndarray
    """
    point_count = np.searchsorted(curve["false_marks_per_scan"], false_marks_per_scan, "right")
    return np.concatenate([[0.0], curve["sensitivity"]])[point_count]


def select_corners(curve: pd.DataFrame) -> pd.DataFrame:
    """Return the curve without the interior points of its horizontal segments."""
    is_rise = np.diff(curve["sensitivity"].fillna(0), prepend=-1, append=2) != 0
    return curve[is_rise[:-1] | is_rise[1:]]


def count_at_or_above(sorted_values: np.ndarray, thresholds: ArrayLike) -> np.ndarray:
    """Count the values, in ascending order, that are at or above each threshold."""
    return len(sorted_values) - np.searchsorted(sorted_values, thresholds)
