"""The baseline, the cases retrieved for a set of queries, and the five priors that combine them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.spatial.distance import pdist
from scipy.special import expit

from mtdist.adaptive.dual import is_dual_preferred, solve_dual_problems
from mtdist.adaptive.library import Library
from mtdist.adaptive.newton import LogisticProblems, solve_problems
from mtdist.adaptive.varying import VaryingPrior, interpolate_discriminants

PRIORS = ("uniform", "varying", "hessian", "retrain", "none")
RIDGE = 1e-4
RELATIVE_PULL = 0.01
_WIDTH_SAMPLE_SIZE = 2000


def compute_logits(features: np.ndarray, discriminants: np.ndarray) -> np.ndarray:
    """Compute w . x for one discriminant, or for one per row. The intercept is last."""
    return (features * discriminants[..., :-1]).sum(axis=-1) + discriminants[..., -1]


def fit_logistic(features: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    """Fit a ridge logistic regression, and return its discriminant with the intercept last."""
    rows, no_cases = _make_signed_rows(features, is_positive), np.empty((1, 0))
    zeros = np.zeros(rows.shape[1])
    problems = LogisticProblems(rows, rows[:0], no_cases, no_cases, zeros, zeros)
    return _solve_isotropic(problems, [RIDGE])[0, 0]


@dataclass(frozen=True)
class RetrievedCases:
    """Standardized queries, and their nearest library cases."""

    queries: np.ndarray
    distances: np.ndarray
    library_indices: np.ndarray
    row_indices: np.ndarray  # into `signed_rows`
    signed_rows: np.ndarray

    def select_subset(self, rows: Any = slice(None), k: int | None = None) -> "RetrievedCases":
        """Select the queries at `rows`, each with its `k` nearest cases."""
        return RetrievedCases(
            self.queries[rows],
            self.distances[rows, :k],
            self.library_indices[rows, :k],
            self.row_indices[rows, :k],
            self.signed_rows,
        )


def retrieve_cases(
    library: Library, queries: np.ndarray, k: int, groups: Any, positive_label: Any
) -> RetrievedCases:
    """Retrieve the `k` nearest cases of each query, excluding those of its group."""
    distances, indices = library.query(queries, k, groups)
    if len(library) <= indices.size:
        used_indices, row_indices = np.arange(len(library)), indices
    else:
        used_indices = np.unique(indices[indices >= 0])
        row_indices = np.where(indices < 0, -1, np.searchsorted(used_indices, indices))
    features, labels = library.get_cases(used_indices)
    rows = _make_signed_rows(library.standardize_features(features), labels == positive_label)
    standardized = library.standardize_features(queries)
    return RetrievedCases(standardized, distances, indices, row_indices, rows)


class Baseline:
    """Logistic regression on standardized training cases, which can be adapted to queries.

    If `discriminant` is set, it replaces the fit.
    """

    def __init__(
        self,
        features: np.ndarray,
        is_positive: np.ndarray,
        width: float | None = None,
        relative_pull: float = RELATIVE_PULL,
        discriminant: np.ndarray | None = None,
    ) -> None:
        self.features, self.is_positive, self._relative_pull = features, is_positive, relative_pull
        self.width = _compute_default_width(features) if width is None else width
        if discriminant is None:
            discriminant = fit_logistic(features, is_positive)
        self.discriminant = discriminant
        self._varying_discriminants: dict[float, np.ndarray] = {}

    def refit_subset(self, mask: np.ndarray) -> "Baseline":
        """Fit the same model on the training cases in `mask`."""
        features, is_positive = self.features[mask], self.is_positive[mask]
        return Baseline(features, is_positive, self.width, self._relative_pull)

    def fit_varying_prior(self, smoothnesses: Iterable[float]) -> None:
        """Fit and cache the varying prior at each of `smoothnesses`."""
        if missing := [value for value in smoothnesses if value not in self._varying_discriminants]:
            prior = VaryingPrior(
                self.features, self._signed_rows, self.discriminant, self.width, self._relative_pull
            )
            for smoothness in missing:
                self._varying_discriminants[smoothness] = prior.fit_discriminants(smoothness)

    def adapt_discriminants(
        self,
        retrieved: RetrievedCases,
        prior: str,
        alphas: Sequence[float],
        smoothness: float = 1.0,
    ) -> np.ndarray:
        """Return the adapted discriminants, with shape (alphas, queries, features + 1).

        For a prior without alpha, the first axis has length 1.
        """
        # Beyond 7 widths the weight rounds to 1. In-place operations avoid costly allocations.
        weights = np.minimum(retrieved.distances, 7 * self.width)
        weights *= weights
        weights *= -1 / self.width**2
        np.exp(weights, out=weights)
        weights += 1
        shared_rows = self._signed_rows if prior == "retrain" else retrieved.signed_rows[:0]
        prior_means = initial_values = self.discriminant
        if prior == "varying":
            self.fit_varying_prior([smoothness])
            prior_means = initial_values = interpolate_discriminants(
                retrieved.queries,
                self.features,
                self._varying_discriminants[smoothness],
                self.width,
            )
        elif prior in ("retrain", "none"):
            prior_means, alphas = np.zeros_like(self.discriminant), [RIDGE]
        cases = retrieved.signed_rows, retrieved.row_indices, weights
        problems = LogisticProblems(shared_rows, *cases, prior_means, initial_values)
        if prior == "hessian":
            return solve_problems(problems, self._negative_hessian)[None]
        return _solve_isotropic(problems, alphas)

    def compute_scores(
        self,
        retrieved: RetrievedCases,
        prior: str,
        alphas: Sequence[float] = (1.0,),
        smoothness: float = 1.0,
    ) -> np.ndarray:
        """Return the adapted log odds, with shape (alphas, queries)."""
        discriminants = self.adapt_discriminants(retrieved, prior, alphas, smoothness)
        return compute_logits(retrieved.queries, discriminants)

    @cached_property
    def _signed_rows(self) -> np.ndarray:
        return _make_signed_rows(self.features, self.is_positive)

    @cached_property
    def _negative_hessian(self) -> np.ndarray:
        """Of the baseline's objective, including the ridge."""
        margins = self._signed_rows @ self.discriminant
        weighted = self._signed_rows * (expit(margins) * expit(-margins))[:, None]
        return weighted.T @ self._signed_rows + RIDGE * np.eye(len(self.discriminant))


def _solve_isotropic(problems: LogisticProblems, alphas: Sequence[float]) -> np.ndarray:
    """Solve with the precision alpha I, for each of `alphas`."""
    if is_dual_preferred(problems, alphas):
        return solve_dual_problems(problems, alphas)
    dimension = problems.shared_rows.shape[1]
    return np.array([solve_problems(problems, alpha * np.eye(dimension)) for alpha in alphas])


def _make_signed_rows(features: np.ndarray, is_positive: np.ndarray) -> np.ndarray:
    signs = np.where(is_positive, 1, -1)[:, None]
    return np.column_stack([features, np.ones(len(features))]) * signs


def _compute_default_width(features: np.ndarray) -> float:
    """Return the 10th percentile of the non-zero distances in a fixed sample of the cases."""
    if len(features) > _WIDTH_SAMPLE_SIZE:
        features = np.random.default_rng(0).choice(features, _WIDTH_SAMPLE_SIZE, replace=False)
    distances = pdist(features)
    return float(np.percentile(distances[distances > 0], 10)) if distances.any() else 1.0
