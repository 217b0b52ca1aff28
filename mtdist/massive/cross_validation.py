"""Folds by patient, the discriminant's survivors, and the selection of training examples."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.cluster import kmeans_plusplus

from mtdist.errors import InputError
from mtdist.massive.detector import compute_miss_costs
from mtdist.massive.discriminant import QuadraticDiscriminant, SoftScaler
from mtdist.massive.recipes import Recipe
from mtdist.massive.threshold import compute_count_threshold, compute_sensitivity_threshold

FULL_FIT = -1  # the pseudo-fold that holds out no patient
POOL_FACTOR = 10  # the size of the pool of hard negatives, relative to their number


@dataclass
class Examples:
    """Row indices into the candidate table.

    Parameters
    ----------
    rows : ndarray
        The training examples.
    pool : ndarray
        The non-polyps from which hard negatives are selected.
    """

    rows: np.ndarray
    pool: np.ndarray


class CrossValidation:
    """The parts of a cross-validation by patient that do not depend on the regressor.

    Parameters
    ----------
    recipe : Recipe
        Sets the features, the folds and the discriminant.
    table, labels, patients
        As for `fit_detector`.

    Attributes
    ----------
    folds, qda_scores, survived : ndarray
        Each candidate's fold, its held-out discriminant score, and whether that reaches `cutoff`.

    Raises
    ------
    InputError
        If too few patients have candidates of each class.
    """

    def __init__(
        self, recipe: Recipe, table: pd.DataFrame, labels: ArrayLike, patients: ArrayLike
    ) -> None:
        self.recipe = recipe
        self.X = table[list(recipe.features)].to_numpy(float)
        self.labels = np.asarray(labels).astype(int)
        # Missing a large polyp costs more, so of two equally likely polyps the larger ranks first.
        self.miss_costs = compute_miss_costs(table)
        # Barely raised lesions resemble normal wall. At full weight they would cause marks on it.
        protrusion = np.clip(np.asarray(table.get("wrap", 1.0)) / 0.3, 0.2, 1)
        self.sample_weights = np.where(self.labels == 1, self.miss_costs * protrusion, 1.0)
        self.scan_count = table["scan_id"].nunique()
        self.folds = assign_folds(np.asarray(patients), self.labels, recipe.folds, recipe.seed)
        self.fold_count = int(self.folds.max()) + 1
        self.qda_scores = np.empty(len(self.X))
        for fold in range(self.fold_count):
            test_mask = self.folds == fold
            self.qda_scores[test_mask] = self.fit_discriminant(fold).decision_function(
                self.X[test_mask]
            )
        polyps, non_polyps = self.qda_scores[self.labels == 1], self.qda_scores[self.labels == 0]
        self.cutoff = min(
            compute_sensitivity_threshold(polyps, recipe.survivor_sensitivity),
            compute_count_threshold(non_polyps, recipe.survivors_per_scan * self.scan_count),
        )
        self.survived = self.qda_scores >= self.cutoff

    def fit_discriminant(self, fold: int) -> QuadraticDiscriminant:
        """Fit the quadratic discriminant to all folds except `fold`."""
        train_mask = self.folds != fold
        return QuadraticDiscriminant(self.recipe.shrinkage).fit(
            self.X[train_mask], self.labels[train_mask]
        )

    def get_test_rows(self, fold: int) -> np.ndarray:
        """Return the row indices of the survivors in `fold`."""
        return np.flatnonzero((self.folds == fold) & self.survived)

    def select_examples(self, fold: int, recipe: Recipe) -> Examples:
        """Select representative polyps, and hard and typical non-polyps, outside `fold`."""
        train_mask = self.folds != fold
        X = SoftScaler().fit(self.X[train_mask], self.labels[train_mask]).transform(self.X)

        def select_representatives(rows: np.ndarray, count: int) -> np.ndarray:
            if not 0 < count < len(rows):
                return rows[:count]
            # k-means++ favors the candidates that are farthest from those already selected.
            _, indices = kmeans_plusplus(X[rows], count, random_state=recipe.seed, n_local_trials=1)
            return np.unique(rows[indices])

        polyps = select_representatives(
            np.flatnonzero(train_mask & (self.labels == 1)), recipe.polyps
        )
        non_polyps = np.flatnonzero(train_mask & (self.labels == 0))
        non_polyps = non_polyps[np.argsort(-self.qda_scores[non_polyps], kind="stable")]
        non_polyps = non_polyps[: max(self.survived[non_polyps].sum(), recipe.non_polyps)]
        hardest, non_polyps = np.split(non_polyps, [recipe.non_polyps // 2])
        typical = select_representatives(non_polyps, recipe.non_polyps - len(hardest))
        pool = non_polyps[~np.isin(non_polyps, typical)][: POOL_FACTOR * recipe.hard_negatives]
        return Examples(np.sort(np.concatenate([polyps, hardest, typical])), np.sort(pool))


def assign_folds(patients: np.ndarray, labels: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return each row's fold. A patient is in one fold, and polyps are distributed evenly."""
    codes, patient_ids = pd.factorize(patients, sort=True)
    if (codes < 0).any():
        raise InputError("`patients` must have an id for every candidate, got a missing value")
    polyps, non_polyps = (
        np.bincount(codes[labels == label], minlength=len(patient_ids)) for label in (1, 0)
    )
    for counts, class_name in ((polyps, "a polyp"), (non_polyps, "a non-polyp")):
        if np.count_nonzero(counts) < 2:
            raise InputError(
                f"cross-validation by patient needs at least 2 patients with {class_name} "
                f"candidate, got {np.count_nonzero(counts)}"
            )
    shuffled = np.random.default_rng(seed).permutation(len(patient_ids))
    order = np.lexsort((shuffled, non_polyps == 0, -polyps))
    folds = (np.argsort(order) % min(count, len(patient_ids)))[codes]
    if len(np.unique(folds[labels == 0])) < 2:
        raise InputError(
            f"all patients with non-polyps are in one fold; raise `folds` from {count}"
        )
    return folds
