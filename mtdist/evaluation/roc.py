"""The empirical ROC curve, its area, and the area's analytic variance."""

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtdist.errors import InputError


def validate_cases(labels: ArrayLike, scores: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
    """Return boolean labels (n,) and float scores (n, columns), or raise `InputError`."""
    labels, scores = np.asarray(labels), np.asarray(scores, float)
    if labels.ndim != 1 or scores.ndim not in (1, 2) or len(scores) != len(labels):
        raise InputError(
            f"`labels` must have shape (n,) and `scores` (n,) or (n, k), got {labels.shape} and "
            f"{scores.shape}"
        )
    positive = labels == 1
    if not (positive | (labels == 0)).all() and not (positive | (labels == -1)).all():
        values = np.unique(labels)[:5].tolist()
        raise InputError(f"labels must be 0 and 1, -1 and 1, or booleans, got {values}")
    if positive.all() or not positive.any():
        raise InputError(
            f"ROC analysis needs both classes, but {positive.sum()} of {len(labels)} are positive"
        )
    if np.isnan(scores).any():
        raise InputError(f"the score of case {np.argwhere(np.isnan(scores))[0, 0]} is NaN")
    return positive, scores.reshape(len(labels), -1)


def count_by_score(
    positive: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the distinct scores, each case's index among them, and counts (class, index)."""
    levels, level_index = np.unique(scores, return_inverse=True)
    counts = np.bincount(level_index + positive * len(levels), minlength=2 * len(levels))
    return levels, level_index, counts.reshape(2, -1)


def roc_curve(labels: ArrayLike, scores: ArrayLike) -> pd.DataFrame:
    """Compute the empirical ROC curve.

    Parameters
    ----------
    labels : array_like of shape (n,)
        Booleans, 0 and 1, or -1 and 1.
    scores : array_like of shape (n,)
        A higher score is more suspicious.

    Returns
    -------
    pandas.DataFrame
        For each distinct score, highest first: threshold, and the fractions fpf and tpf of the
        negatives and positives at or above it.

    Raises
    ------
    InputError
        If a class is absent, a score is NaN, or the shapes differ.
    """
    positive, scores = validate_cases(labels, scores)
    levels, _, counts = count_by_score(positive, scores.squeeze(1))
    fpf, tpf = counts[:, ::-1].cumsum(1) / counts.sum(1, keepdims=True)
    return pd.DataFrame({"threshold": levels[::-1], "fpf": fpf, "tpf": tpf})


def auc(labels: ArrayLike, scores: ArrayLike) -> float:
    """Compute the probability that a positive outscores a negative, counting ties as half.

    Parameters
    ----------
    labels : array_like of shape (n,)
        Booleans, 0 and 1, or -1 and 1.
    scores : array_like of shape (n,)
        A higher score is more suspicious.

    Returns
    -------
    float

    Raises
    ------
    InputError
        If a class is absent, a score is NaN, or the shapes differ.

    Examples
    --------
    >>> auc([0, 0, 1, 1], [0.1, 0.4, 0.35, 0.8])
    0.75
    """
    positive, scores = validate_cases(labels, scores)
    return float(_compute_placements(positive, scores.squeeze(1))[positive].mean())


def false_positives_removed(labels: ArrayLike, scores: ArrayLike) -> float:
    """Compute the fraction of negatives that score below every positive.

    Parameters
    ----------
    labels : array_like of shape (n,)
        Booleans, 0 and 1, or -1 and 1.
    scores : array_like of shape (n,)
        A higher score is more suspicious.

    Returns
    -------
    float

    Raises
    ------
    InputError
        If a class is absent, a score is NaN, or the shapes differ.
    """
    positive, scores = validate_cases(labels, scores)
    return float(np.mean(scores.squeeze(1)[~positive] < scores[positive].min()))


def auc_covariance(
    labels: ArrayLike, scores: ArrayLike, groups: ArrayLike | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Compute the areas of several score columns and their covariance.

    Parameters
    ----------
    labels : array_like of shape (n,)
    scores : array_like of shape (n,) or (n, k)
    groups : array_like of shape (n,), optional
        Each case's patient. With it the estimate is Obuchowski's, and without it DeLong's.

    Returns
    -------
    areas : numpy.ndarray of shape (k,)
    covariance : numpy.ndarray of shape (k, k)
        NaN unless each class occurs in at least two groups.

    Raises
    ------
    InputError
        If a class is absent, a score is NaN, or the shapes differ.
    """
    positive, scores = validate_cases(labels, scores)
    group = encode_groups(groups, len(positive))
    placements = np.array([_compute_placements(positive, column) for column in scores.T])
    areas = placements[:, positive].mean(1)
    count = group.max() + 1
    covariance, sums = np.zeros((len(areas), len(areas))), []
    for is_member in (positive, ~positive):
        group_count = np.count_nonzero(np.bincount(group[is_member]))
        if group_count < 2:
            return areas, covariance + np.nan
        residuals = (placements[:, is_member] - areas[:, None]) / is_member.sum()
        sums.append(np.array([np.bincount(group[is_member], row, count) for row in residuals]))
        covariance += group_count / (group_count - 1) * sums[-1] @ sums[-1].T
    within = count / (count - 1) * sums[0] @ sums[1].T
    return areas, covariance + within + within.T


def encode_groups(groups: ArrayLike | None, case_count: int) -> np.ndarray:
    """Encode each case's group as 0, 1, ... in order of first appearance."""
    if groups is None:
        return np.arange(case_count)
    codes = pd.factorize(np.asarray(groups))[0]
    if len(codes) != case_count or codes.min() < 0:
        raise InputError(f"`groups` must hold {case_count} values, none of them missing")
    return codes


def _compute_placements(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the fraction of the other class that each case is correctly ranked against."""
    _, level_index, counts = count_by_score(positive, scores)
    below = (counts.cumsum(1) - counts / 2) / counts.sum(1, keepdims=True)
    return np.where(positive, below[0, level_index], 1 - below[1, level_index])
