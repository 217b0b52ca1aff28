"""The maximum-likelihood binormal ROC curve, TPF = Phi(a + b * Phi^-1(FPF)).

Negatives are N(0, 1) and positives N(a / b, 1 / b^2) on a latent scale that cutoffs divide into
categories. A cutoff touches only its two neighbors, so the Hessian is tridiagonal with a border
for a and b, and a Newton step takes time in proportion to the categories.
"""

import math
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from mtdist._numeric.jit import jit
from mtdist.evaluation.roc import count_by_score, validate_cases

FITTED, DEGENERATE, UNCONVERGED = range(3)
STATUS_MESSAGES = {
    FITTED: "",
    DEGENERATE: "the classes overlap too little, or the scores take too few values, to fit a curve",
    UNCONVERGED: "the fit did not converge",
}
_MAX_STEPS = 2000  # five or six are usual; a nearly degenerate table takes hundreds


@dataclass(frozen=True)
class Binormal:
    """A binormal fit, with standard errors from the observed information.

    Attributes
    ----------
    a, b : float
        The intercept and slope of the curve on probit axes.
    az : float
        The area under the curve.
    a_se, b_se, az_se : float
        Their standard errors.
    cutoffs : numpy.ndarray
        The boundaries between truth-state runs on the latent scale.
    problem : str
        Why there is no fit, in which case all values are NaN; otherwise empty.
    """

    a: float = math.nan
    b: float = math.nan
    az: float = math.nan
    a_se: float = math.nan
    b_se: float = math.nan
    az_se: float = math.nan
    cutoffs: np.ndarray = field(default_factory=lambda: np.empty(0))
    problem: str = ""


def fit_binormal(labels: ArrayLike, scores: ArrayLike) -> Binormal:
    """Fit the binormal ROC curve to ratings or continuous scores by maximum likelihood.

    Parameters
    ----------
    labels : array_like of shape (n,)
        Booleans, 0 and 1, or -1 and 1.
    scores : array_like of shape (n,)
        A higher score is more suspicious.

    Returns
    -------
    Binormal

    Raises
    ------
    InputError
        If a class is absent, a score is NaN, or the shapes differ.
    """
    positive, scores = validate_cases(labels, scores)
    return fit_categories(merge_runs(count_by_score(positive, scores.squeeze(1))[2])[0])


def fit_categories(counts: np.ndarray) -> Binormal:
    """Fit the counts (class, category) of negatives and positives, with no category empty."""
    status, a, b, cutoffs, (aa, ab, bb) = maximize_likelihood(
        np.ascontiguousarray(counts, np.int64)
    )
    if status != FITTED:
        return Binormal(problem=STATUS_MESSAGES[status])
    covariance = np.linalg.inv([[aa, ab], [ab, bb]])
    slope = compute_az_gradient(a, b)
    a_se, b_se = np.sqrt(covariance.diagonal()).tolist()
    return Binormal(
        a, b, compute_az(a, b), a_se, b_se, math.sqrt(slope @ covariance @ slope), cutoffs
    )


def compute_az_gradient(a: float, b: float) -> np.ndarray:
    """Return the derivatives of Az with respect to `a` and `b`."""
    variance = 1 + b * b
    density = math.exp(-0.5 * a * a / variance) / math.sqrt(2 * math.pi * variance)
    return density * np.array([1, -a * b / variance])


@jit
def compute_az(a: float, b: float) -> float:
    """Return the area under the binormal curve."""
    return 0.5 * math.erfc(-a / math.sqrt(2 + 2 * b * b))


@jit
def merge_runs(counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Merge adjacent categories that hold the same single class, which keeps the ROC curve.

    Returns the counts (class, run) and each category's run.
    """
    run, last, previous = np.empty(counts.shape[1], np.int64), -1, 0
    for k in range(counts.shape[1]):
        classes = (counts[0, k] > 0) + 2 * (counts[1, k] > 0)
        if classes:
            last += classes == 3 or classes != previous
            previous = classes
        run[k] = max(last, 0)
    merged = np.zeros((2, last + 1), np.int64)
    for k in range(counts.shape[1]):
        merged[0, run[k]] += counts[0, k]
        merged[1, run[k]] += counts[1, k]
    return merged, run


@jit
def compute_merge_stride(runs: int, max_categories: int) -> int:
    """Return how many runs to merge into each of at most `max_categories` categories.

    Runs alternate in class, so an even number would keep only the curve's upper or lower corners.
    """
    return -(-runs // max_categories) | 1


@jit
def maximize_likelihood(
    counts: np.ndarray,
) -> tuple[int, float, float, np.ndarray, tuple[float, ...]]:
    """Return the status, a, b, the cutoffs, and the profiled information (aa, ab, bb)."""
    size = counts.shape[1] - 1
    cutoffs, trial, step = np.empty(size), np.empty(size), np.empty(size)
    information = (0.0, 0.0, 0.0)
    if _is_step_curve(counts[0], counts[1]) or _is_step_curve(counts[1], counts[0]):
        return DEGENERATE, 0.0, 0.0, cutoffs, information
    a, b = _initialize_parameters(counts, cutoffs)
    terms, workspace = np.empty((2, 3, size)), np.empty((4, size))
    likelihood = _compute_likelihood(counts, a, b, cutoffs, terms)
    for _ in range(_MAX_STEPS):
        # Without the one term that is not concave, the step is always an ascent direction.
        for exact in (1.0, 0.0):
            step_a, step_b, gain, information = _compute_newton_step(
                terms, b, cutoffs, exact, workspace, step
            )
            if information[0] > 0 and information[0] * information[2] > information[1] ** 2:
                break
        if exact and gain < 1e-13 * (1 - likelihood):
            for k in range(size):
                cutoffs[k] += step[k]
            return FITTED, a + step_a, b + step_b, cutoffs, information
        length, previous = 1.0, likelihood
        while True:
            for k in range(size):
                trial[k] = cutoffs[k] + length * step[k]
            likelihood = _compute_likelihood(
                counts, a + length * step_a, b + length * step_b, trial, terms
            )
            if likelihood >= previous + 0.1 * length * gain:
                break
            length /= 2
            if length < 1e-12:
                return UNCONVERGED, a, b, cutoffs, information
        a, b, cutoffs, trial = a + length * step_a, b + length * step_b, trial, cutoffs
    return UNCONVERGED, a, b, cutoffs, information


@jit
def _is_step_curve(one: np.ndarray, other: np.ndarray) -> bool:
    """Return whether no case of `other` lies strictly inside the range of `one`.

    A curve with one right-angled step then fits exactly, and the likelihood has no finite maximum.
    """
    seen, inside = False, False
    for k in range(len(one)):
        if inside and one[k]:
            return False
        inside |= seen and other[k] > 0
        seen |= one[k] > 0
    return True


@jit
def _initialize_parameters(counts: np.ndarray, cutoffs: np.ndarray) -> tuple[float, float]:
    """Return a and b of a line through the operating points on probit axes; fill `cutoffs`."""
    size = len(cutoffs)
    probit, total = np.empty((2, size)), np.zeros(2)
    for c in range(2):
        for k in range(size + 1):
            total[c] += counts[c, k]
        below = 0.5
        for k in range(size):
            below += counts[c, k]
            probability = below / (total[c] + 1)
            probit[c, k] = 4.91 * (
                probability**0.14 - (1 - probability) ** 0.14
            )  # Tukey's approximation
    x = y = xx = yy = 0.0
    for k in range(size):
        x, xx = x + probit[0, k] / size, xx + probit[0, k] ** 2 / size
        y, yy = y + probit[1, k] / size, yy + probit[1, k] ** 2 / size
    b = math.sqrt((yy - y * y) / (xx - x * x))
    a = b * x - y
    # Each class is weighted by its density, as it is at the maximum.
    cutoffs[0] = center = 0.0
    for k in range(size):
        first = total[0] * math.exp(-0.5 * probit[0, k] ** 2)
        weight = first / (first + total[1] * b * math.exp(-0.5 * probit[1, k] ** 2))
        if k:
            negative, positive = probit[0, k] - probit[0, k - 1], probit[1, k] - probit[1, k - 1]
            cutoffs[k] = cutoffs[k - 1] + weight * negative + (1 - weight) * positive / b
        center += (
            weight * probit[0, k] + (1 - weight) * (probit[1, k] + a) / b - cutoffs[k]
        ) / size
    for k in range(size):
        cutoffs[k] += center
    return a, b


@jit
def _compute_likelihood(
    counts: np.ndarray, a: float, b: float, cutoffs: np.ndarray, terms: np.ndarray
) -> float:
    """Return the log-likelihood, or -inf for invalid parameters.

    `terms[class]` receives, with respect to that class's standardized cutoffs, the gradient, the
    diagonal of the negated Hessian, and its entries between cutoffs k - 1 and k.
    """
    size, total = len(cutoffs), 0.0
    for k in range(1, size):
        if not (cutoffs[k] > cutoffs[k - 1] and b > 0):
            return -np.inf
    for c in range(2):
        low, low_tail, low_density = -1.0, 0.0, 0.0
        for k in range(size + 1):
            high, high_tail, high_density = 1.0, 0.0, 0.0
            if k < size:
                high = b * cutoffs[k] - a if c else cutoffs[k]
                high_tail = 0.5 * math.erfc(abs(high) * 0.7071067811865476)
                high_density = 0.3989422804014327 * math.exp(-0.5 * high * high)
                terms[c, 0, k], terms[c, 1, k], terms[c, 2, k] = 0.0, 0.0, 0.0
            count = counts[c, k]
            if count:
                # Differences of the smaller tails stay accurate far from the mean.
                if low >= 0:
                    probability = low_tail - high_tail
                else:
                    probability = high_tail - low_tail if high <= 0 else 1 - high_tail - low_tail
                if not probability > 0:
                    return -np.inf
                total += count * math.log(probability)
                upper, lower = high_density / probability, low_density / probability
                if k < size:
                    terms[c, 0, k] = count * upper
                    terms[c, 1, k] = count * upper * (upper + high)
                    terms[c, 2, k] = -count * upper * lower
                if k:
                    terms[c, 0, k - 1] -= count * lower
                    terms[c, 1, k - 1] += count * lower * (lower - low)
            low, low_tail, low_density = high, high_tail, high_density
    return total


@jit
def _compute_newton_step(
    terms: np.ndarray,
    b: float,
    cutoffs: np.ndarray,
    exact: float,
    workspace: np.ndarray,
    step: np.ndarray,
) -> tuple[float, float, float, tuple[float, float, float]]:
    """Return the step in a and b, its product with the gradient, and the profiled information.

    `step` receives the cutoffs' step. They are eliminated in order, by an LDL' factorization.
    """
    size = len(cutoffs)
    aa = ab = bb = gradient_a = gradient_b = gain = 0.0
    pivot, border_a, border_b, slope = 1.0, 0.0, 0.0, 0.0
    for k in range(size):
        # This row of the positives' Hessian, times ones and times the cutoffs.
        ones, along = terms[1, 1, k], terms[1, 1, k] * cutoffs[k]
        if k:
            ones, along = ones + terms[1, 2, k], along + terms[1, 2, k] * cutoffs[k - 1]
        if k + 1 < size:
            ones, along = ones + terms[1, 2, k + 1], along + terms[1, 2, k + 1] * cutoffs[k + 1]
        off_diagonal = terms[0, 2, k] + b * b * terms[1, 2, k]
        factor = off_diagonal / pivot
        pivot = terms[0, 1, k] + b * b * terms[1, 1, k] - factor * off_diagonal
        border_a = -b * ones - factor * border_a
        border_b = b * along - exact * terms[1, 0, k] - factor * border_b
        slope = terms[0, 0, k] + b * terms[1, 0, k] - factor * slope
        workspace[0, k], workspace[1, k], workspace[2, k] = (
            border_a / pivot,
            border_b / pivot,
            slope / pivot,
        )
        workspace[3, k] = factor
        aa += ones - border_a * workspace[0, k]
        ab -= along + border_a * workspace[1, k]
        bb += along * cutoffs[k] - border_b * workspace[1, k]
        gradient_a -= terms[1, 0, k] + border_a * workspace[2, k]
        gradient_b += terms[1, 0, k] * cutoffs[k] - border_b * workspace[2, k]
        gain += slope * workspace[2, k]
    determinant = aa * bb - ab * ab
    step_a, step_b = (
        (bb * gradient_a - ab * gradient_b) / determinant,
        (aa * gradient_b - ab * gradient_a) / determinant,
    )
    back_substitution = 0.0
    for k in range(size - 1, -1, -1):
        step[k] = (
            workspace[2, k]
            - workspace[0, k] * step_a
            - workspace[1, k] * step_b
            - back_substitution
        )
        back_substitution = workspace[3, k] * step[k]
    return step_a, step_b, gain + gradient_a * step_a + gradient_b * step_b, (aa, ab, bb)
