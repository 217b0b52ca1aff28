"""The varying prior: a discriminant for each training case, interpolated to the query."""

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.spatial.distance import cdist
from scipy.special import expit, softmax

from mtdist._numeric.threads import map_threads, split_range
from mtdist.adaptive.newton import MAX_STEPS, SAFE_LOGIT_CHANGE, TOLERANCE
from mtdist.errors import InputError

MAX_VARYING_CASES = 2000  # the fit takes cubic time and quadratic memory in the training cases
_QUERIES_PER_TASK = 512


def validate_varying_size(case_count: int) -> None:
    """Raise InputError if there are too many training cases for the varying prior."""
    if case_count > MAX_VARYING_CASES:
        raise InputError(
            f"`prior` 'varying' takes at most {MAX_VARYING_CASES:,} training cases, got "
            f"{case_count:,}; use another prior, or move cases to the library"
        )


class VaryingPrior:
    """The joint fit of one discriminant per training case.

    `relative_pull` is pull / smoothness. With A the matrix of interpolation weights, the penalty
    on the offsets V = W - baseline is smoothness tr(V' Q V) / 2, where
    Q = (I - A)'(I - A) + relative_pull I. At the maximum, V = Q^-1 diag(c) signed_rows /
    smoothness, which leaves one unknown coefficient c for each case.
    """

    def __init__(
        self,
        features: np.ndarray,
        signed_rows: np.ndarray,
        baseline: np.ndarray,
        width: float,
        relative_pull: float,
    ) -> None:
        self._signed_rows, self._baseline = signed_rows, baseline
        identity, log_weights = (
            np.eye(len(features)),
            _compute_log_weights(features, features, width),
        )
        np.fill_diagonal(log_weights, -np.inf)
        roughness = identity - (softmax(log_weights, axis=1) if len(identity) > 1 else identity)
        penalty = roughness.T @ roughness + relative_pull * identity
        self._inverse_penalty = cho_solve(cho_factor(penalty), identity)

    def fit_discriminants(self, smoothness: float) -> np.ndarray:
        """Return the discriminants, with one row for each training case."""
        rows = self._signed_rows
        kernel = self._inverse_penalty * (rows @ rows.T) / smoothness
        margins, coefficients = rows @ self._baseline, np.zeros(len(rows))
        for _ in range(MAX_STEPS):
            slopes = expit(-margins)
            root = np.sqrt(slopes * expit(margins))
            system = root[:, None] * kernel * root + np.eye(len(rows))
            residuals = slopes - coefficients
            step = residuals - root * cho_solve(cho_factor(system), root * (kernel @ residuals))
            change = kernel @ step
            step_size, max_change = 1.0, np.abs(change).max()
            while step_size * max_change > SAFE_LOGIT_CHANGE:
                slopes = expit(-margins - step_size * change)
                if change @ (slopes - coefficients - step_size * step) >= 0:
                    break
                step_size /= 2
            coefficients += step_size * step
            margins += step_size * change
            if max_change < TOLERANCE:
                offsets = self._inverse_penalty @ (coefficients[:, None] * rows) / smoothness
                return self._baseline + offsets
        raise InputError(f"the varying prior did not converge with `smoothness` {smoothness:g}")


def interpolate_discriminants(
    queries: np.ndarray, features: np.ndarray, discriminants: np.ndarray, width: float
) -> np.ndarray:
    """Return each query's prior mean: the kernel-weighted mean of the cases' discriminants."""

    def interpolate_chunk(span: tuple[int, int]) -> np.ndarray:
        log_weights = _compute_log_weights(queries[slice(*span)], features, width)
        return softmax(log_weights, axis=1) @ discriminants

    spans = split_range(len(queries), _QUERIES_PER_TASK)
    return np.concatenate(map_threads(interpolate_chunk, spans))


def _compute_log_weights(queries: np.ndarray, features: np.ndarray, width: float) -> np.ndarray:
    return cdist(queries, features, "sqeuclidean") / -(width**2)
