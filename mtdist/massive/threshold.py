"""Selection of a score threshold from held-out scores."""

import math

import numpy as np


def compute_sensitivity_threshold(positive_scores: np.ndarray, sensitivity: float) -> float:
    """Return the highest threshold that gives at least a sensitivity.

    Parameters
    ----------
    positive_scores : ndarray
        The scores of the polyps.
    sensitivity : float
        The fraction of them that must reach the threshold.

    Returns
    -------
    float
    """
    count = max(1, math.ceil(sensitivity * len(positive_scores) - 1e-9))
    return float(np.sort(positive_scores)[-count])


def compute_count_threshold(negative_scores: np.ndarray, count: float) -> float:
    """Return the threshold that gives a number of false marks.

    Parameters
    ----------
    negative_scores : ndarray
        The scores of the non-polyps.
    count : float
        The number of false marks. It is rounded down, and clipped to 1..len(negative_scores).

    Returns
    -------
    float
        The `count`th highest score.
    """
    return float(np.sort(negative_scores)[-int(np.clip(count, 1, len(negative_scores)))])


def choose_threshold(
    scores: np.ndarray,
    labels: np.ndarray,
    scan_count: int,
    sensitivity: float = 0.95,
    false_marks_per_scan: float = 2.0,
    most_false_marks_per_scan: float = 2.0,
) -> float:
    """Select the threshold from a target sensitivity and limits on false marks.

    Parameters
    ----------
    scores, labels : ndarray
        Held-out scores, and 1 for each polyp in each scan or 0 for a non-polyp.
    scan_count : int
        The number of scans.
    sensitivity : float, default 0.95
        The initial threshold is the highest that marks this fraction of the polyps.
    false_marks_per_scan : float, default 2.0
        If the threshold that gives this rate is lower, the mean of the two is used, as a margin for
        polyps that score lower than the training polyps.
    most_false_marks_per_scan : float, default 2.0
        The threshold is then raised until the rate is at most the greater of the two limits, even
        if that lowers the sensitivity.

    Returns
    -------
    float
    """
    sensitivity_threshold = compute_sensitivity_threshold(scores[labels == 1], sensitivity)
    false_mark_threshold = compute_count_threshold(
        scores[labels == 0], false_marks_per_scan * scan_count
    )
    threshold = min(sensitivity_threshold, (sensitivity_threshold + false_mark_threshold) / 2)
    max_false_marks = max(most_false_marks_per_scan, false_marks_per_scan) * scan_count
    if np.sum(scores[labels == 0] >= threshold) > max_false_marks:
        return compute_count_threshold(scores[labels == 0], max_false_marks)
    return threshold
