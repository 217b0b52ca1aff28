"""The paper's experiment: the three-way split, and each prior's test scores at each k."""

import time
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from mtdist._numeric.threads import limit_threads
from mtdist.adaptive.library import CaseLibrary
from mtdist.adaptive.priors import Baseline, compute_logits, fit_logistic, retrieve_cases
from mtdist.adaptive.tuning import PARAMETER_GRID, CrossValidation, encode_patients
from mtdist.adaptive.varying import validate_varying_size
from mtdist.errors import InputError

DEFAULT_KS = (6, 10, 20, 30, 50, 75, 100, 150, 200, 300)
DEFAULT_POSITIVES, DEFAULT_NEGATIVES = 75, 100


def split_cases(
    is_positive: np.ndarray,
    groups: np.ndarray | None,
    seed: int,
    positives: int | None = None,
    negatives: int | None = None,
    library_negatives: int | None = None,
) -> np.ndarray:
    """Split the cases by patient into training, test and library sets.

    Parameters
    ----------
    is_positive : ndarray of bool
    groups : ndarray of str or None
        The patient of each case.
    seed : int
    positives, negatives : int, optional
        The training and test sets each take patients until they have this many cases. The
        defaults are the paper's 75 and 100, or a third of a class that is too small for that.
    library_negatives : int, optional
        The library takes patients until it has this many negative cases. The default is all.

    Returns
    -------
    ndarray of str
        "train", "test", "library" or "unused" for each case.

    Raises
    ------
    InputError
        If a set gets fewer than 2 cases of a class.
    """
    patients = encode_patients(groups, len(is_positive))
    positive_counts = np.bincount(patients, is_positive)
    negative_counts = np.bincount(patients, ~is_positive)
    if positives is None:
        positives = min(DEFAULT_POSITIVES, is_positive.sum() // 3)
    if negatives is None:
        negatives = min(DEFAULT_NEGATIVES, (~is_positive).sum() // 3)
    rng, parts = np.random.default_rng(seed), np.full(len(positive_counts), "library", object)

    def assign_patients(queue: np.ndarray, counts: np.ndarray, part: str, size: int) -> np.ndarray:
        deficit = size - counts[parts == part].sum()
        stop = np.searchsorted(np.cumsum(counts[queue]), deficit) + 1 if deficit > 0 else 0
        parts[queue[:stop]] = part
        return queue[stop:]

    for counts, size, is_eligible in (
        (positive_counts, positives, positive_counts > 0),
        (negative_counts, negatives, positive_counts == 0),
    ):
        queue = rng.permutation(np.flatnonzero(is_eligible))
        for part in ("train", "test"):
            queue = assign_patients(queue, counts, part, size)
    if library_negatives is not None:
        parts[queue] = "unused"
        assign_patients(queue, negative_counts, "library", library_negatives)
    for part in ("train", "test", "library"):
        if min(positive_counts[parts == part].sum(), negative_counts[parts == part].sum()) < 2:
            raise InputError(
                f"the {part} set has fewer than 2 cases of a class: {is_positive.sum()} positive "
                f"and {(~is_positive).sum()} negative cases of {len(parts)} patients are too few "
                f"for `positives` {positives} and `negatives` {negatives}"
            )
    return parts[patients]


class GridPoint(NamedTuple):
    """The result of one prior at one k. `alpha` and `smoothness` are NaN if the prior has none."""

    scores: np.ndarray
    alpha: float
    smoothness: float
    seconds: float


class Experiment:
    """The state that all grid points share. Cases are retrieved once, at `max_k`.

    Parameters
    ----------
    features, is_positive, groups : ndarray
        The cases.
    parts : ndarray of str
        The result of `split_cases`.
    max_k : int
    priors : sequence of str
    seed : int
        The seed of the cross-validation folds.
    """

    def __init__(
        self,
        features: np.ndarray,
        is_positive: np.ndarray,
        groups: np.ndarray,
        parts: np.ndarray,
        max_k: int,
        priors: Sequence[str],
        seed: int,
    ) -> None:
        in_train, in_test, in_library = (parts == part for part in ("train", "test", "library"))
        if "varying" in priors:
            validate_varying_size(in_train.sum())
        library = CaseLibrary(features[in_library], is_positive[in_library])
        self.priors = priors
        self._train_cases = retrieve_cases(library, features[in_train], max_k, None, True)
        self._test_cases = retrieve_cases(library, features[in_test], max_k, None, True)
        self.retrieval_seconds = _measure_seconds(lambda: library.query(features[in_test], max_k))
        self.baseline = Baseline(self._train_cases.queries, is_positive[in_train])
        self._validation = CrossValidation(self.baseline, groups[in_train], seed)
        if "varying" in priors:
            self.baseline.fit_varying_prior(PARAMETER_GRID)
            self._validation.fit_varying_prior(PARAMETER_GRID)
        queries, is_known = self._test_cases.queries, in_train | in_library
        pooled = fit_logistic(
            library.standardize_features(features[is_known]), is_positive[is_known]
        )
        self.baseline_scores = [
            compute_logits(queries, self.baseline.discriminant),
            compute_logits(queries, pooled),
        ]
        self.baseline_seconds = _measure_seconds(lambda: compute_logits(queries, pooled))

    def evaluate_priors(self, k: int) -> list[GridPoint]:
        """Tune each prior at `k`, and score the test cases with it."""
        return [self._evaluate_prior(prior, k) for prior in self.priors]

    def sweep_alpha(self, k: int, alphas: Sequence[float]) -> np.ndarray:
        """Return the uniform prior's test scores at `k`, with one row for each of `alphas`."""
        return self.baseline.compute_scores(self._test_cases.select_subset(k=k), "uniform", alphas)

    def _evaluate_prior(self, prior: str, k: int) -> GridPoint:
        alpha = smoothness = np.nan
        if prior in ("uniform", "varying"):
            smoothnesses = PARAMETER_GRID if prior == "varying" else [np.nan]
            train_cases = self._train_cases.select_subset(k=k)
            grid = self._validation.evaluate_grid(train_cases, prior, PARAMETER_GRID, smoothnesses)
            alpha, smoothness, _ = grid.iloc[0].tolist()
        test_cases = self._test_cases.select_subset(k=k)

        def compute_scores() -> np.ndarray:
            return self.baseline.compute_scores(test_cases, prior, [alpha], smoothness)[0]

        return GridPoint(compute_scores(), alpha, smoothness, _measure_seconds(compute_scores))


def _measure_seconds(function: Callable[[], object]) -> float:
    """Return the minimum CPU time of a few single-threaded calls, which load hardly affects."""
    durations: list[float] = []
    with limit_threads(1):
        while len(durations) < 5 and sum(durations) < 0.1:
            start = time.thread_time()
            function()
            durations.append(time.thread_time() - start)
    return min(durations)
