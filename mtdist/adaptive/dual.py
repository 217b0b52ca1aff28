"""Newton's method in the dual form, for logistic regressions with fewer cases than features.

With the precision alpha I, the solution is w = prior mean + rows' c, which has one unknown
coefficient c per case. A step then takes cubic time in the cases instead of in the features.
"""

from collections.abc import Sequence

import numpy as np

from mtdist._numeric.jit import jit
from mtdist._numeric.threads import map_threads
from mtdist.adaptive.newton import (
    MAX_STEPS,
    SAFE_LOGIT_CHANGE,
    TOLERANCE,
    LogisticProblems,
    convert_problems,
    solve_symmetric,
    validate_convergence,
)

_MIN_DIMENSION = 64  # below this, the primal SIMD kernels are fast enough
_MAX_KERNEL_VALUE = 1e10  # beyond this, a dual step loses too many digits to cancellation


def is_dual_preferred(problems: LogisticProblems, alphas: Sequence[float]) -> bool:
    """Return whether the dual form is both faster than the primal and accurate."""
    shared_count, dimension = problems.shared_rows.shape
    if dimension < max(_MIN_DIMENSION, shared_count + problems.indices.shape[1]):
        return False
    max_norm = max(
        np.einsum("ij,ij->i", rows, rows).max(initial=0)
        for rows in (problems.shared_rows, problems.case_rows)
    )
    return max_norm / min(alphas) < _MAX_KERNEL_VALUE


def solve_dual_problems(problems: LogisticProblems, alphas: Sequence[float]) -> np.ndarray:
    """Solve as `solve_problems` does for each precision alpha I, giving (alphas, queries, w)."""
    shared_rows, case_rows, indices, case_weights, prior_means, _ = convert_problems(problems)
    order = np.argsort(alphas)[::-1]  # each solution is the initial value for the next weaker prior
    sorted_alphas = np.asarray(alphas, float)[order]
    solutions = np.empty((len(alphas), *prior_means.shape))

    def solve_query(q: int) -> int:
        is_case = indices[q] >= 0
        rows = np.concatenate([shared_rows, case_rows[indices[q, is_case]]])
        weights = np.concatenate([np.ones(len(shared_rows)), case_weights[q, is_case]])
        coefficients = np.empty((len(alphas), len(rows)))
        failure_count = _run_dual_newton(
            rows @ rows.T, rows @ prior_means[q], weights, sorted_alphas, coefficients
        )
        solutions[order, q] = prior_means[q] + coefficients @ rows
        return failure_count

    validate_convergence(map_threads(solve_query, range(len(indices))))
    return solutions


@jit
def _run_dual_newton(
    gram: np.ndarray,
    initial_margins: np.ndarray,
    weights: np.ndarray,
    alphas: np.ndarray,
    solutions: np.ndarray,
) -> int:
    """Write the coefficients for each alpha, and return the number of unconverged fits."""
    case_count = len(gram)
    margins, coefficients = initial_margins.copy(), np.zeros(case_count)
    work, system = np.empty((4, case_count)), np.empty((case_count + 1, case_count))
    roots, step, change, correction = work[0], work[1], work[2], work[3]
    failure_count = len(alphas)
    for index, alpha in enumerate(alphas):
        for _ in range(MAX_STEPS):
            # With R the roots of the curvatures and g the gradient's coefficients, the Woodbury
            # identity gives the step (g - R (alpha I + R gram R)^-1 R gram g) / alpha.
            for i in range(case_count):
                slope = _compute_slope(margins[i])
                roots[i] = np.sqrt(weights[i] * slope * _compute_slope(-margins[i]))
                step[i] = weights[i] * slope - alpha * coefficients[i]
            _multiply_symmetric(gram, step, correction)
            for i in range(case_count):
                correction[i] *= roots[i]
                for j in range(i + 1):
                    system[i, j] = roots[i] * gram[i, j] * roots[j]
                system[i, i] += alpha
            solve_symmetric(system, correction)
            for i in range(case_count):
                step[i] = (step[i] - roots[i] * correction[i]) / alpha
            _multiply_symmetric(gram, step, change)
            step_size, max_change = 1.0, 0.0
            for i in range(case_count):
                max_change = max(max_change, abs(change[i]))
            while step_size * max_change > SAFE_LOGIT_CHANGE:
                slope = 0.0
                for i in range(case_count):
                    gradient = weights[i] * _compute_slope(margins[i] + step_size * change[i])
                    gradient -= alpha * (coefficients[i] + step_size * step[i])
                    slope += change[i] * gradient
                if slope >= 0:
                    break
                step_size /= 2
            for i in range(case_count):
                coefficients[i] += step_size * step[i]
                margins[i] += step_size * change[i]
            if max_change < TOLERANCE:
                failure_count -= 1
                break
        for i in range(case_count):
            solutions[index, i] = coefficients[i]
    return failure_count


@jit
def _compute_slope(margin: float) -> float:
    return 1 / (1 + np.exp(margin))


@jit
def _multiply_symmetric(matrix: np.ndarray, vector: np.ndarray, out: np.ndarray) -> None:
    for j in range(len(out)):
        out[j] = 0
    for i in range(len(out)):
        factor = vector[i]
        for j in range(len(out)):
            out[j] += matrix[i, j] * factor
