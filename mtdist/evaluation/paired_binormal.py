"""Metz's test of two binormal areas from the same cases (CORROC).

Each class is bivariate normal on the two latent scales. The fit is by Fisher scoring on the
two-way tables of categories, and the standard errors come from the expected information.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtr, owens_t

from mtdist.evaluation.binormal import (
    STATUS_MESSAGES,
    UNCONVERGED,
    compute_az,
    compute_az_gradient,
    compute_merge_stride,
    fit_categories,
    merge_runs,
)
from mtdist.evaluation.roc import count_by_score, validate_cases

MAX_CATEGORIES = 30
MAX_CORRELATION = 0.999  # a class that both scores order alike would drive it to 1
_INFINITE_Z = 30.0  # stands for infinity, in standard deviations
_MAX_STEPS = 500
# The parameters are a and b of each score, each class's correlation, then each score's cutoffs.
_CORRELATIONS, _CUTOFFS = slice(4, 6), 6


@dataclass(frozen=True)
class PairedBinormal:
    """A bivariate binormal fit. Each pair holds the first score's value, then the second's.

    Attributes
    ----------
    a, b, az, az_se : tuple of float
        As in `Binormal`.
    az_correlation, difference_se : float
        The correlation of the two areas, and the standard error of their difference.
    r_negative, r_positive : float
        The correlation of the latent scores within each class.
    cutoffs : tuple of numpy.ndarray
    log_likelihood : float
    problem : str
        Why there is no fit, in which case all values are NaN; otherwise empty.
    """

    a: tuple[float, ...] = (math.nan, math.nan)
    b: tuple[float, ...] = (math.nan, math.nan)
    az: tuple[float, ...] = (math.nan, math.nan)
    az_se: tuple[float, ...] = (math.nan, math.nan)
    az_correlation: float = math.nan
    difference_se: float = math.nan
    r_negative: float = math.nan
    r_positive: float = math.nan
    cutoffs: tuple[np.ndarray, ...] = ()
    log_likelihood: float = math.nan
    problem: str = ""


def fit_paired_binormal(labels: ArrayLike, first: ArrayLike, second: ArrayLike) -> PairedBinormal:
    """Fit the bivariate binormal model to two scores of the same cases.

    Parameters
    ----------
    labels : array_like of shape (n,)
    first, second : array_like of shape (n,)
        The two scores.

    Returns
    -------
    PairedBinormal

    Raises
    ------
    InputError
        If a class is absent, a score is NaN, or the shapes differ.
    """
    positive, scores = validate_cases(labels, np.column_stack([first, second]))
    x, y = (_categorize_scores(positive, column) for column in scores.T)
    tables = np.zeros((2, x.max() + 1, y.max() + 1))
    np.add.at(tables, (positive.astype(int), x, y), 1)
    margins = [fit_categories(tables.sum(2)), fit_categories(tables.sum(1))]
    if problem := margins[0].problem or margins[1].problem:
        return PairedBinormal(problem=problem)
    curves = [value for fit in margins for value in (fit.a, fit.b)]
    solution = _maximize_likelihood(
        np.concatenate([curves, [0, 0], *(fit.cutoffs for fit in margins)]), tables
    )
    if solution is None:
        return PairedBinormal(problem=STATUS_MESSAGES[UNCONVERGED])
    theta, log_likelihood, covariance = solution
    slopes = np.zeros((2, 4))
    slopes[0, :2], slopes[1, 2:] = compute_az_gradient(*theta[:2]), compute_az_gradient(*theta[2:4])
    (xx, xy), (_, yy) = (slopes @ covariance @ slopes.T).tolist()
    a_x, b_x, a_y, b_y, r_negative, r_positive = theta[:_CUTOFFS].tolist()
    return PairedBinormal(
        a=(a_x, a_y),
        b=(b_x, b_y),
        az=(compute_az(a_x, b_x), compute_az(a_y, b_y)),
        az_se=(math.sqrt(xx), math.sqrt(yy)),
        az_correlation=xy / math.sqrt(xx * yy),
        difference_se=math.sqrt(max(xx + yy - 2 * xy, 0)),
        r_negative=r_negative,
        r_positive=r_positive,
        cutoffs=tuple(np.split(theta[_CUTOFFS:], [x.max()])),
        log_likelihood=log_likelihood,
    )


def _categorize_scores(positive: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return each case's category: its rating, or its merged run if there are many values."""
    levels, indices, counts = count_by_score(positive, scores)
    if len(levels) <= MAX_CATEGORIES:
        return indices
    run = merge_runs(counts)[1]
    return run[indices] // compute_merge_stride(run[-1] + 1, MAX_CATEGORIES)


def _maximize_likelihood(
    theta: np.ndarray, tables: np.ndarray
) -> tuple[np.ndarray, float, np.ndarray] | None:
    """Return the parameters, the log-likelihood, and the covariance of both curves' a and b."""
    likelihood, gradient, information = _compute_scoring_terms(theta, tables)
    for _ in range(_MAX_STEPS):
        free = np.ones(len(theta), bool)
        r = theta[_CORRELATIONS]
        free[_CORRELATIONS] = (abs(r) < MAX_CORRELATION) | (r * gradient[_CORRELATIONS] < 0)
        inverse = np.linalg.pinv(information[np.ix_(free, free)], hermitian=True)
        step = np.zeros(len(theta))
        step[free] = inverse @ gradient[free]
        if step @ gradient < 1e-7:
            return theta, likelihood, inverse[:4, :4]
        for length in 0.5 ** np.arange(30):
            trial = theta + length * step
            trial[_CORRELATIONS] = trial[_CORRELATIONS].clip(-MAX_CORRELATION, MAX_CORRELATION)
            trial_terms = _compute_scoring_terms(trial, tables)
            if trial_terms[0] > likelihood + 0.25 * max((trial - theta) @ gradient, 0):
                break
        else:
            return None
        theta, (likelihood, gradient, information) = trial, trial_terms
    return None


def _compute_scoring_terms(
    theta: np.ndarray, tables: np.ndarray
) -> tuple[float, np.ndarray, np.ndarray]:
    """Return the log-likelihood (-inf if invalid), its gradient and the expected information."""
    size = len(theta)
    likelihood, gradient, information = 0.0, np.zeros(size), np.zeros((size, size))
    cutoff_indices = np.split(np.arange(_CUTOFFS, size), [tables.shape[1] - 1])
    if min(theta[1], theta[3], *(np.diff(theta[indices]).min() for indices in cutoff_indices)) <= 0:
        return -np.inf, gradient, information
    for label, table in enumerate(tables):
        (x, x_by), (y, y_by) = (
            _compute_edges(theta, axis, cutoff_indices[axis], label) for axis in (0, 1)
        )
        r = theta[4 + label]
        cdf, by_x, by_y, by_r = _compute_bivariate_cdf(x[:, None], y[None, :], r)
        by_theta = by_x[..., None] * x_by[:, None] + by_y[..., None] * y_by[None]
        by_theta[..., 4 + label] = by_r
        probability, slope = (np.diff(np.diff(grid, axis=0), axis=1) for grid in (cdf, by_theta))
        usable = (
            probability > 1e-13
        )  # smaller differences of the distribution function are rounding
        if table[~usable].any():
            return -np.inf, gradient, information
        probability, slope, count = probability[usable], slope[usable], table[usable]
        likelihood += float(count @ np.log(probability))
        gradient += count / probability @ slope
        information += count.sum() * (slope.T / probability) @ slope
    return likelihood, gradient, information


def _compute_edges(
    theta: np.ndarray, axis: int, cutoff_indices: np.ndarray, label: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one score's category edges on a class's standard scale, and their derivatives."""
    a, b = theta[2 * axis : 2 * axis + 2] if label else (0, 1)
    slopes = np.zeros((len(cutoff_indices), len(theta)))
    slopes[np.arange(len(cutoff_indices)), cutoff_indices] = b
    slopes[:, 2 * axis], slopes[:, 2 * axis + 1] = -label, label * theta[cutoff_indices]
    edges = np.concatenate(
        [
            [-_INFINITE_Z],
            (b * theta[cutoff_indices] - a).clip(-_INFINITE_Z, _INFINITE_Z),
            [_INFINITE_Z],
        ]
    )
    return np.where(edges == 0, 1e-12, edges), np.pad(slopes, [(1, 1), (0, 0)])


def _compute_bivariate_cdf(x: np.ndarray, y: np.ndarray, r: float) -> tuple[np.ndarray, ...]:
    """Return the bivariate normal CDF, by Owen's formula, and its derivatives by x, y and r."""
    conditional_std = math.sqrt(1 - r * r)
    conditional_y, conditional_x = (y - r * x) / conditional_std, (x - r * y) / conditional_std
    cdf = (ndtr(x) + ndtr(y) - (x * y < 0)) / 2
    cdf -= owens_t(x, conditional_y / x) + owens_t(y, conditional_x / y)
    at_x, at_y, across = (
        np.exp(-z * z / 2) / math.sqrt(2 * math.pi) for z in (x, y, conditional_y)
    )
    return (
        cdf,
        at_x * ndtr(conditional_y),
        at_y * ndtr(conditional_x),
        at_x * across / conditional_std,
    )
