"""Selection of alpha and smoothness by patient-level cross-validation on the training cases."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from mtdist._numeric.threads import map_threads
from mtdist.adaptive.priors import Baseline, RetrievedCases
from mtdist.errors import InputError
from mtdist.evaluation import auc

PARAMETER_GRID = (0.001, 0.01, 0.05, 0.1, 0.2, 0.5, 1.0, 5.0, 10.0, 100.0)
FOLD_COUNT = 10


def encode_patients(groups: np.ndarray | None, case_count: int) -> np.ndarray:
    """Return an integer code for each case's patient. A case without one gets a unique code."""
    if groups is None:
        return np.arange(case_count)
    return pd.factorize(np.where(groups == "", np.arange(case_count), groups))[0]


def assign_folds(is_positive: np.ndarray, patient_codes: np.ndarray, seed: int) -> np.ndarray:
    """Return each case's fold, stratified by whether its patient has a positive case."""
    has_positive = np.bincount(patient_codes, is_positive) > 0
    if len(has_positive) < 2:
        raise InputError(f"cross-validation needs at least 2 patients, got {len(has_positive)}")
    order = np.random.default_rng(seed).permutation(len(has_positive))
    order = order[np.argsort(~has_positive[order], kind="stable")]
    return (np.argsort(order) % FOLD_COUNT)[patient_codes]


class CrossValidation:
    """The baseline refitted without each fold. These fits are reused for every k and prior."""

    def __init__(self, baseline: Baseline, groups: np.ndarray | None, seed: int) -> None:
        self._is_positive = baseline.is_positive
        patient_codes = encode_patients(groups, len(self._is_positive))
        folds = assign_folds(self._is_positive, patient_codes, seed)
        self._folds = map_threads(
            lambda fold: (folds == fold, baseline.refit_subset(folds != fold)), np.unique(folds)
        )

    def fit_varying_prior(self, smoothnesses: Sequence[float]) -> None:
        """Fit and cache each fold's varying prior at each of `smoothnesses`."""
        map_threads(lambda fold: fold[1].fit_varying_prior(smoothnesses), self._folds)

    def evaluate_grid(
        self,
        retrieved: RetrievedCases,
        prior: str,
        alphas: Sequence[float],
        smoothnesses: Sequence[float] = (1.0,),
    ) -> pd.DataFrame:
        """Return alpha, smoothness and held-out auc, best first. The stronger prior wins a tie.

        The queries of `retrieved` must be the training cases.
        """
        if prior == "varying":
            self.fit_varying_prior(smoothnesses)
        scores = np.empty((len(smoothnesses), len(alphas), len(self._is_positive)))

        def score_fold(fold: tuple[np.ndarray, Baseline]) -> None:
            is_held_out, baseline = fold
            held_out = retrieved.select_subset(is_held_out)
            for output, smoothness in zip(scores, smoothnesses, strict=True):
                output[:, is_held_out] = baseline.compute_scores(
                    held_out, prior, alphas, smoothness
                )

        map_threads(score_fold, self._folds)
        rows = [
            (alpha, smoothness, auc(self._is_positive, scores[i, j]))
            for i, smoothness in enumerate(smoothnesses)
            for j, alpha in enumerate(alphas)
        ]
        table = pd.DataFrame(rows, columns=["alpha", "smoothness", "auc"])
        return table.sort_values(["auc", "alpha", "smoothness"], ascending=False, ignore_index=True)
