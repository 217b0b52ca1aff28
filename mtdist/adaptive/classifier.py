"""The case-adaptive classifier of Jing, Yang and Nishikawa (2012)."""

from collections.abc import Iterator
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import expit
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.multiclass import type_of_target
from sklearn.utils.validation import check_is_fitted, validate_data

from mtdist._numeric.threads import map_threads, split_range
from mtdist._numeric.validation import COUNT, NONE, POSITIVE, make_choice_rule
from mtdist.adaptive.inputs import convert_groups, get_column_names
from mtdist.adaptive.library import CaseLibrary, Library
from mtdist.adaptive.priors import PRIORS, RELATIVE_PULL, Baseline, compute_logits, retrieve_cases
from mtdist.adaptive.tuning import PARAMETER_GRID, CrossValidation, encode_patients
from mtdist.adaptive.varying import validate_varying_size
from mtdist.errors import InputError

_PAIRS_PER_BATCH = 1 << 21  # queries times k; bounds the memory of a prediction
_PAIRS_IN_CACHE = 1 << 16
_MAX_SMALL_LIBRARY_SIZE = 10_000
_PARAMETER_RULES = {
    "prior": make_choice_rule(*PRIORS),
    "k": COUNT,
    "pull": POSITIVE | NONE,
    "width": POSITIVE | NONE,
}


class Adaptation(NamedTuple):
    """The result of `CaseAdaptiveClassifier.adapt`, with one row per query.

    Attributes
    ----------
    scores, baseline_scores : ndarray of shape (queries,)
        The log odds after and before adaptation.
    discriminants : ndarray of shape (queries, features + 1)
        The adapted coefficients of the standardized features, with the intercept last.
    distances, indices : ndarray of shape (queries, k)
        The retrieved cases.
    """

    scores: np.ndarray
    baseline_scores: np.ndarray
    discriminants: np.ndarray
    distances: np.ndarray
    indices: np.ndarray


class CaseAdaptiveClassifier(ClassifierMixin, BaseEstimator):
    """Logistic regression that is refitted for each query to its `k` nearest library cases.

    Parameters
    ----------
    k : int, default 100
        The number of cases to retrieve.
    prior : {"uniform", "varying", "hessian", "retrain", "none"}, default "uniform"
        How the adapted discriminant is regularized. docs/adaptive.md has the objectives.
    alpha : float, list of float or "cv", default 1.0
        The strength of the uniform or varying prior. A list, or "cv" for the default grid, is
        searched by 10-fold cross-validation on the training cases.
    smoothness : float, list of float or "cv", default 1.0
        For the varying prior, the penalty on differences between nearby cases' discriminants.
    pull : float, optional
        For the varying prior, the penalty on deviation from the baseline. The default is
        0.01 * `smoothness`.
    width : float, optional
        The kernel width. The default is the 10th percentile of the distances between training
        cases.
    random_state : int, default 0
        The seed of the cross-validation folds.

    Attributes
    ----------
    classes_ : ndarray of shape (2,)
    library_ : CaseLibrary or StoredLibrary
    baseline_ : Baseline
    width_, alpha_, smoothness_ : float
        The values in use.
    cv_results_ : DataFrame or None
        The held-out AUC of each alpha and smoothness, best first.

    Examples
    --------
    >>> X = np.linspace(-3, 3, 60)[:, None]
    >>> model = CaseAdaptiveClassifier(k=10, alpha=0.1).fit(X, np.abs(X[:, 0]) > 1.5)
    >>> model.predict([[-2.5], [0.0], [2.5]]).tolist()
    [True, False, True]
    """

    def __init__(
        self,
        k: int = 100,
        prior: str = "uniform",
        alpha: Any = 1.0,
        smoothness: Any = 1.0,
        pull: float | None = None,
        width: float | None = None,
        random_state: int = 0,
    ) -> None:
        self.k = k
        self.prior = prior
        self.alpha = alpha
        self.smoothness = smoothness
        self.pull = pull
        self.width = width
        self.random_state = random_state

    def fit(
        self,
        X: ArrayLike,
        y: ArrayLike,
        library: Library | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Fit the baseline, and cross-validate `alpha` and `smoothness` if requested.

        Parameters
        ----------
        X : array_like of shape (cases, features)
        y : array_like of shape (cases,)
            Labels of two classes.
        library : CaseLibrary or StoredLibrary, optional
            The cases to retrieve. The default is the training cases.
        groups : array_like of shape (cases,), optional
            The patient of each training case, for cross-validation and the default library.

        Returns
        -------
        self

        Raises
        ------
        InputError
            If a parameter is invalid, or `library` has other features or labels.
        """
        alphas, smoothnesses, relative_pull = self._resolve_parameters()
        if library is not None:
            library.validate_feature_names(get_column_names(X))
        features, labels = validate_data(self, X, y, dtype=np.float64)
        if (target_type := type_of_target(labels, "y", raise_unknown=True)) != "binary":
            raise InputError(f"Only binary classification is supported, but `y` is {target_type}.")
        if self.prior == "varying":
            validate_varying_size(len(labels))
        self.classes_ = np.unique(labels)
        if len(self.classes_) < 2:
            raise InputError("the training labels have only one class; expected two")
        patients = convert_groups(groups, len(features))
        if library is None:
            self.library_: Library = CaseLibrary(features, labels, patients)
        else:
            self._validate_library(library)
            self.library_ = library

        standardized = self.library_.standardize_features(features)
        is_positive = labels == self.classes_[1]
        self.baseline_ = Baseline(standardized, is_positive, self.width, relative_pull)
        self.width_ = self.baseline_.width
        self.alpha_, self.smoothness_, self.cv_results_ = alphas[0], smoothnesses[0], None
        if len(alphas) * len(smoothnesses) > 1:
            if library is None:  # a held-out case must not retrieve itself
                patients = encode_patients(patients, len(features))
                library = CaseLibrary(features, labels, patients)
            retrieved = retrieve_cases(library, features, self.k, patients, self.classes_[1])
            validation = CrossValidation(self.baseline_, patients, self.random_state)
            self.cv_results_ = validation.evaluate_grid(retrieved, self.prior, alphas, smoothnesses)
            self.alpha_, self.smoothness_, _ = self.cv_results_.iloc[0].tolist()
        if self.prior == "varying":
            self.baseline_.fit_varying_prior([self.smoothness_])
        return self

    def adapt(self, X: ArrayLike, groups: ArrayLike | None = None) -> Adaptation:
        """Return the scores with their discriminants and retrieved cases.

        Parameters
        ----------
        X : array_like of shape (queries, features)
        groups : array_like of shape (queries,), optional
            The patient of each query. That patient's cases are never retrieved.

        Returns
        -------
        Adaptation
        """
        return Adaptation(*map(np.concatenate, zip(*self._adapt_chunks(X, groups), strict=True)))

    def decision_function(self, X: ArrayLike, groups: ArrayLike | None = None) -> np.ndarray:
        """Return the adapted log odds of `classes_[1]`.

        Parameters
        ----------
        X, groups : array_like
            As for `adapt`.

        Returns
        -------
        ndarray of shape (queries,)
        """
        return np.concatenate([chunk.scores for chunk in self._adapt_chunks(X, groups)])

    def predict_proba(self, X: ArrayLike, groups: ArrayLike | None = None) -> np.ndarray:
        """Return the probability of each class.

        Parameters
        ----------
        X, groups : array_like
            As for `adapt`.

        Returns
        -------
        ndarray of shape (queries, 2)
        """
        return expit(np.outer(self.decision_function(X, groups), [-1, 1]))

    def predict(self, X: ArrayLike, groups: ArrayLike | None = None) -> np.ndarray:
        """Return the more probable class.

        Parameters
        ----------
        X, groups : array_like
            As for `adapt`.

        Returns
        -------
        ndarray of shape (queries,)
        """
        is_positive = self.decision_function(X, groups) > 0
        return self.classes_[is_positive.astype(int)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_class = False
        return tags

    def _adapt_chunks(self, X: ArrayLike, groups: ArrayLike | None) -> Iterator[Adaptation]:
        check_is_fitted(self)
        library = self.library_
        library.validate_feature_names(get_column_names(X))
        features = validate_data(self, X, dtype=np.float64, reset=False)
        patients = convert_groups(groups, len(features))

        def adapt_chunk(rows: slice) -> Adaptation:
            query_groups = None if patients is None else patients[rows]
            cases = retrieve_cases(library, features[rows], self.k, query_groups, self.classes_[1])
            (discriminants,) = self.baseline_.adapt_discriminants(
                cases, self.prior, [self.alpha_], self.smoothness_
            )
            return Adaptation(
                compute_logits(cases.queries, discriminants),
                compute_logits(cases.queries, self.baseline_.discriminant),
                discriminants,
                cases.distances,
                cases.library_indices,
            )

        k = max(1, min(self.k, len(library)))
        batch_size = chunk_size = 1 + _PAIRS_PER_BATCH // k
        if isinstance(library, CaseLibrary) and len(library) <= _MAX_SMALL_LIBRARY_SIZE:
            # A small library gains nothing from large batches, so each thread runs every step on
            # a chunk that fits its cache.
            chunk_size = 1 + _PAIRS_IN_CACHE // k
        for start, stop in split_range(len(features), batch_size):
            spans = split_range(stop - start, chunk_size)
            yield from map_threads(adapt_chunk, [slice(start + i, start + j) for i, j in spans])

    def _validate_library(self, library: Library) -> None:
        if len(library.scale) != self.n_features_in_:
            raise InputError(
                f"`library` has {len(library.scale)} features; expected {self.n_features_in_}, as "
                "in the training cases"
            )
        if not set(library.classes.tolist()) <= set(self.classes_.tolist()):
            raise InputError(
                f"`library` has the labels {library.classes.tolist()}; expected "
                f"{self.classes_.tolist()}, as in the training cases"
            )

    def _resolve_parameters(self) -> tuple[list[float], list[float], float]:
        """Return the alphas and smoothnesses to try, and pull / smoothness."""
        for name, rule in _PARAMETER_RULES.items():
            rule.check(name, getattr(self, name))
        alphas = _resolve_grid("alpha", self.alpha)
        smoothnesses = _resolve_grid("smoothness", self.smoothness)
        if self.prior not in ("uniform", "varying"):
            alphas = alphas[:1]
        if self.prior != "varying":
            smoothnesses = smoothnesses[:1]
        if self.prior != "varying" or self.pull is None:
            return alphas, smoothnesses, RELATIVE_PULL
        if len(smoothnesses) > 1:
            raise InputError(
                f"`pull` must be None when `smoothness` is cross-validated, got {self.pull}"
            )
        return alphas, smoothnesses, self.pull / smoothnesses[0]


def _resolve_grid(name: str, setting: Any) -> list[float]:
    if isinstance(setting, str) and setting == "cv":
        return list(PARAMETER_GRID)
    values = np.ravel(setting).tolist() or [setting]
    for value in values:
        POSITIVE.check(name, value)
    return list(map(float, values))
