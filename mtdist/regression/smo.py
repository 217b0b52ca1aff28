"""The dual problem of support vector regression, by sequential minimal optimization.

With b = alpha - alpha', it maximizes y·b - epsilon |b|₁ - b·Kb / 2 over |b| <= C and sum(b) = 0.
Each round solves it on the samples that violate the optimality conditions most, then brings all
residuals up to date through the inference path. Only that working set's block of K is stored.
"""

from typing import Any, NamedTuple

import numpy as np

from mtdist._numeric.jit import jit
from mtdist.regression.inference import MIN_FLOAT32_SIZE, Basis, Rows
from mtdist.regression.kernels import Kernel

# The number of samples per round. It grows up to fourfold with the number of free weights.
WORKING_SET_SIZE = 1536
# A round ends when its violation has fallen to this fraction of the initial one.
ROUND_REDUCTION = 0.3
COMPLETE_ROUND_REDUCTION = 0.02  # for a working set that contains every violator
# The minimum amortizes a round's Gram matrix. The maximum leaves steps for other working sets.
MIN_ROUND_STEPS, MAX_ROUND_STEPS = 1500, 50_000
# libsvm's replacement for a curvature that is not positive, as tanh's may be.
MIN_CURVATURE = 1e-12
_INDEX_MASK = 2**14 - 1


class Solution(NamedTuple):
    """The dual solution, with the step count and the remaining optimality violation."""

    weights: np.ndarray
    intercept: float
    objective: float
    steps: int
    violation: float


def solve_dual(
    kernel: Kernel,
    X: np.ndarray,
    y: np.ndarray,
    C: float,
    epsilon: float,
    tol: float,
    max_steps: int,
) -> Solution:
    """Solve the dual problem to a violation under `tol`, in at most `max_steps` steps."""
    dtype = _select_dtype(kernel, X, C, tol)
    X = X.astype(dtype, copy=False)
    rows, weights, residuals = Rows.from_matrix(X), np.zeros(len(y)), y.copy()
    steps, rng = 0, np.random.default_rng(0)
    while True:
        rise, fall = _compute_slopes(weights, residuals, C, epsilon)
        violation = rise.max() + fall.max()
        free = (weights != 0) & (np.abs(weights) < C)
        if not violation >= tol or steps >= max_steps:
            break
        working_set, is_complete = _select_working_set(rise, fall, np.flatnonzero(free), rng)
        samples, new_weights = X[working_set], weights[working_set]
        gram = Basis(kernel, samples, dtype).compute_matrix(samples)
        if not np.isfinite(gram.diagonal()).all():
            raise ValueError(f"the {kernel.name} kernel overflows on `X`; scale the inputs")
        round_tolerance = max(
            tol / 2, violation * (COMPLETE_ROUND_REDUCTION if is_complete else ROUND_REDUCTION)
        )
        step_limit = min(MAX_ROUND_STEPS, max_steps - steps)
        steps += _optimize_working_set(
            gram,
            new_weights,
            residuals[working_set],
            C,
            epsilon,
            round_tolerance,
            tol / 2,
            step_limit,
        )
        del gram
        change = new_weights - weights[working_set]
        weights[working_set] = new_weights
        changed = change != 0
        if not changed.any():
            break
        residuals -= Basis(kernel, samples[changed], dtype).compute_sums(rows, change[changed])[0]

    intercept = rise[free].mean() if free.any() else (rise.max() - fall.max()) / 2
    objective = weights @ (y + residuals) / 2 - epsilon * np.abs(weights).sum()
    return Solution(weights, float(intercept), float(objective), steps, float(violation))


def _select_dtype(kernel: Kernel, X: np.ndarray, C: float, tol: float) -> type:
    """Return float32 if its accumulated errors in K stay well below `tol`, else float64."""
    if X.size < 16 * MIN_FLOAT32_SIZE:
        return np.float64
    sample = X[:: len(X) // 128 + 1]
    farthest = X[np.argsort(Basis(kernel, sample).compute_norms(X))[-16:]]
    probes = np.vstack([sample, farthest])
    single, double = (Basis(kernel, probes, dtype).compute_matrix(probes) for dtype in ("f4", "f8"))
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(single - double)
        typical = np.sqrt(len(X) * np.mean(error**2))
    return np.float32 if C * (typical + error.max()) < tol / 4 else np.float64


def _compute_slopes(
    weights: np.ndarray, residuals: np.ndarray, C: float, epsilon: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the objective's slopes for raising and lowering each weight; -inf at a bound."""
    rise = np.where(weights < C, residuals + np.where(weights < 0, epsilon, -epsilon), -np.inf)
    fall = np.where(weights > -C, np.where(weights > 0, epsilon, -epsilon) - residuals, -np.inf)
    return rise, fall


def _select_working_set(
    rise: np.ndarray, fall: np.ndarray, free: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, bool]:
    """Return the next round's samples, and whether they include every violator."""
    size = int(np.clip(1.5 * len(free), WORKING_SET_SIZE, 4 * WORKING_SET_SIZE))
    if len(rise) <= size:
        return np.arange(len(rise)), True
    free = rng.permutation(free)[: 3 * size // 4]
    level = np.median(rise[free]) if len(free) else (rise.max() - fall.max()) / 2
    violations = np.maximum(rise - level, fall + level)
    # The worst violators are mostly redundant neighbors, so a random factor diversifies the set.
    priority = np.where(violations > 0, violations * rng.random(len(rise)) ** 16, violations)
    priority[free] = priority[[rise.argmax(), fall.argmax()]] = np.inf
    order = np.argpartition(-priority, size)
    return np.sort(order[:size]), priority[order[size]] <= 0


@jit(inline="always")
def _encode_rank(value: float, index: int) -> Any:
    """Encode `value` and `index` in one sortable integer, so that argmax vectorizes."""
    bits = np.float64(value).view(np.int64)
    return (bits ^ ((bits >> 63) & (2**63 - 1))) & ~_INDEX_MASK | index


@jit(fastmath={"contract"})
def _optimize_working_set(
    gram: np.ndarray,
    weights: np.ndarray,
    residuals: np.ndarray,
    C: float,
    epsilon: float,
    round_tolerance: float,
    final_tolerance: float,
    max_steps: int,
) -> int:
    """Update pairs of `weights` by libsvm's second-order rule, and return the step count."""
    count = weights.size
    diagonal, up, down = np.empty(count), np.empty(count), np.empty(count)
    for k in range(count):
        diagonal[k] = gram[k, k]
        up[k], down[k] = _compute_margins(weights[k], C, epsilon)
    i, j, amount = 0, 0, 0.0
    for step in range(max_steps):
        best_up = best_down = best_pair = -(2**63)
        first, second = gram[i], gram[j]
        for k in range(count):
            residuals[k] -= amount * (np.float64(first[k]) - second[k])
            best_up = max(best_up, _encode_rank(up[k] + residuals[k], k))
            best_down = max(best_down, _encode_rank(down[k] - residuals[k], k))
        i, j = best_up & _INDEX_MASK, best_down & _INDEX_MASK
        rise, diagonal_i, first = up[i] + residuals[i], diagonal[i], gram[i]
        violation = rise + down[j] - residuals[j]
        if not violation >= (final_tolerance if step < MIN_ROUND_STEPS else round_tolerance):
            return step
        for k in range(count):
            slope = rise + down[k] - residuals[k]
            curvature = max(diagonal_i + diagonal[k] - 2 * first[k], MIN_CURVATURE)
            best_pair = max(best_pair, _encode_rank(slope * abs(slope) / curvature, k))
        j = best_pair & _INDEX_MASK
        curvature = max(diagonal_i + diagonal[j] - 2 * first[j], MIN_CURVATURE)
        # A weight stops at zero too, where the slope of |b| changes.
        top, bottom = (0.0 if weights[i] < 0 else C), (0.0 if weights[j] > 0 else -C)
        slack_i, slack_j = top - weights[i], weights[j] - bottom
        amount = min((rise + down[j] - residuals[j]) / curvature, min(slack_i, slack_j))
        weights[i] = top if amount == slack_i else weights[i] + amount
        weights[j] = bottom if amount == slack_j else weights[j] - amount
        up[i], down[i] = _compute_margins(weights[i], C, epsilon)
        up[j], down[j] = _compute_margins(weights[j], C, epsilon)
    return max_steps


@jit
def _compute_margins(weight: float, C: float, epsilon: float) -> tuple[float, float]:
    """Return `_compute_slopes` of one weight at a residual of zero."""
    up = epsilon if weight < 0 else -epsilon if weight < C else -np.inf
    down = epsilon if weight > 0 else -epsilon if weight > -C else -np.inf
    return up, down
