"""Many small weighted logistic regressions, each with a Gaussian prior, by Newton's method.

A case is a signed row: its features and a constant 1, negated if the case is negative. Its
log-likelihood is then log sigmoid(w . row) for either label.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist._numeric.threads import get_thread_count, map_threads, split_range
from mtdist.adaptive.newton_intrinsics import (
    CASE_STEP,
    ROW_STEP,
    compute_derivatives,
    compute_four_products,
    project_rows,
)
from mtdist.errors import InputError

MAX_STEPS = 200
# The last step changes no case's logit by more than this, and leaves an error of about its square.
TOLERANCE = 1e-4
# The objective is concave, so a step increased it if the slope at its end is positive. A step that
# changes no logit by more than this also does, since log sigmoid has |f'''| <= |f''|.
SAFE_LOGIT_CHANGE = 1.5


class LogisticProblems(NamedTuple):
    """One logistic regression for each query."""

    shared_rows: np.ndarray  # signed rows of weight 1 in every problem
    case_rows: np.ndarray  # signed rows that `indices` selects from
    indices: np.ndarray  # (queries, k); -1 stands for no case
    weights: np.ndarray  # (queries, k)
    prior_means: np.ndarray  # (queries, dimensions), or one vector for all queries
    initial_values: np.ndarray  # likewise


def solve_problems(problems: LogisticProblems, precision: np.ndarray) -> np.ndarray:
    """Return, for each query q, the w that maximizes the log-posterior.

    With l the log-likelihood of a row, that is

        sum of l(shared_rows) + sum over i of weights[q, i] l(case_rows[indices[q, i]])
            - (w - prior_means[q])' precision (w - prior_means[q]) / 2.
    """
    query_count, dimension = shape = len(problems.indices), len(precision)
    solutions = np.array(np.broadcast_to(problems.initial_values, shape), float, order="C")
    shared_rows, case_rows, indices, weights, prior_means, _ = convert_problems(problems)
    precision = np.require(precision, float, ["C", "W"])
    column_count = -(-(len(shared_rows) + indices.shape[1]) // CASE_STEP) * CASE_STEP

    def solve_chunk(span: tuple[int, int]) -> int:
        chunk = slice(*span)
        # The features are padded with zeros to a multiple of ROW_STEP. A last row of ones gives
        # the gradient from the same kernel as the Hessian.
        rows = np.zeros((-(-dimension // ROW_STEP) * ROW_STEP + 1, column_count))
        rows[:dimension, : len(shared_rows)], rows[-1] = shared_rows.T, 1
        arrays = indices[chunk], weights[chunk], precision, prior_means[chunk], solutions[chunk]
        return _run_newton(rows, len(shared_rows), case_rows, *arrays)

    # Enough chunks to balance the threads, but each large enough to amortize its dispatch.
    min_chunk_size = 1 + 500_000 // ((column_count + 1) * (dimension + 10) ** 2 // 16)
    chunk_size = max(min_chunk_size, query_count // (4 * get_thread_count()) + 1)
    validate_convergence(map_threads(solve_chunk, split_range(query_count, chunk_size)))
    return solutions


def convert_problems(problems: LogisticProblems) -> LogisticProblems:
    """Convert the arrays to the one layout for which the kernels are compiled."""
    shape = len(problems.indices), problems.shared_rows.shape[1]
    return LogisticProblems(
        np.require(problems.shared_rows, float, ["C", "W"]),
        np.require(problems.case_rows, float, ["C", "W"]),
        np.require(problems.indices, np.int64, ["C", "W"]),
        np.require(problems.weights, float, ["C", "W"]),
        np.array(np.broadcast_to(problems.prior_means, shape), float, order="C"),
        problems.initial_values,
    )


def validate_convergence(failure_counts: Sequence[int]) -> None:
    """Raise InputError if any fit did not converge, since its score would be arbitrary."""
    if failure_count := sum(failure_counts):
        raise InputError(
            f"{failure_count} logistic fits did not converge in {MAX_STEPS} Newton steps; "
            "increase `alpha`, or remove extreme feature values"
        )


@jit
def _run_newton(
    rows: np.ndarray,
    shared_count: int,
    case_rows: np.ndarray,
    indices: np.ndarray,
    case_weights: np.ndarray,
    precision: np.ndarray,
    prior_means: np.ndarray,
    solutions: np.ndarray,
) -> int:
    """Update `solutions` in place, and return the number that did not converge."""
    dimension, ones_row, column_count = len(precision), len(rows) - 1, rows.shape[1]
    work, vectors = np.empty((5, column_count)), np.empty((2, dimension))
    weights, margins, change, slopes, curvatures = work[0], work[1], work[2], work[3], work[4]
    step, prior_gradient, sums = vectors[0], vectors[1], np.empty((len(rows), ones_row))
    for i in range(column_count):
        weights[i], change[i] = i < shared_count, 0
    failure_count = len(solutions)
    for q in range(len(solutions)):
        w = solutions[q]
        for i in range(indices.shape[1]):
            case, column = indices[q, i], np.uint64(shared_count + i)
            weights[column] = case_weights[q, i] if case >= 0 else 0.0
            for a in range(dimension):
                rows[a, column] = case_rows[np.uint64(case), a] if case >= 0 else 0.0
        project_rows(rows, w, margins)
        compute_derivatives(margins, margins, 0.0, weights, slopes, curvatures)
        for _ in range(MAX_STEPS):
            for first in range(0, dimension, ROW_STEP):
                compute_four_products(rows, first, ones_row, slopes, sums)
                for a in range(first, dimension):
                    compute_four_products(rows, first, a, curvatures, sums)
            for a in range(dimension):
                total = 0.0
                for b in range(dimension):
                    total += precision[a, b] * (prior_means[q, b] - w[b])
                    sums[a, b] += precision[a, b] if b <= a else 0.0
                prior_gradient[a], step[a] = total, sums[ones_row, a] + total
            solve_symmetric(sums, step)
            project_rows(rows, step, change)
            max_change = prior_slope = prior_curvature = 0.0
            for i in range(column_count):
                max_change = max(max_change, abs(change[i]))
            for a in range(dimension):
                prior_slope += prior_gradient[a] * step[a]
                for b in range(dimension):
                    prior_curvature += step[a] * precision[a, b] * step[b]
            step_size = 1.0
            while max_change >= TOLERANCE:
                slope = compute_derivatives(margins, change, step_size, weights, slopes, curvatures)
                slope = slope + prior_slope - step_size * prior_curvature
                if not (step_size * max_change > SAFE_LOGIT_CHANGE and slope < 0):
                    break
                step_size /= 2
            for a in range(dimension):
                w[a] += step_size * step[a]
            if max_change < TOLERANCE:
                failure_count -= 1
                break
            for i in range(column_count):
                margins[i] += step_size * change[i]
    return failure_count


@jit(fastmath=FAST_MATH)
def solve_symmetric(matrix: np.ndarray, vector: np.ndarray) -> None:
    """Solve in place by L D L'. `matrix` holds the lower triangle, and its last row is scratch."""
    dimension, scratch = len(vector), len(matrix) - 1
    for a in range(dimension):
        pivot = matrix[a, a]
        for b in range(a):
            total = matrix[a, b]
            for c in range(b):
                total -= matrix[scratch, c] * matrix[b, c]
            factor = total * matrix[b, b]
            matrix[scratch, b], matrix[a, b] = total, factor
            pivot -= total * factor
            vector[a] -= factor * vector[b]
        matrix[a, a] = 1 / max(pivot, matrix[a, a] * 1e-15)  # rounding must not make it negative
    for a in range(dimension - 1, -1, -1):
        total = vector[a] * matrix[a, a]
        for b in range(dimension - 1, a, -1):
            total -= matrix[b, a] * vector[b]
        vector[a] = total
