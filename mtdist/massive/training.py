"""Fit a detector to labeled candidates, with its threshold from cross-validation by patient."""

import hashlib
from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from sklearn.base import clone
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import ParameterGrid
from sklearn.utils.validation import has_fit_parameter

from mtdist._numeric.threads import map_threads
from mtdist.errors import InputError
from mtdist.massive.cross_validation import FULL_FIT, CrossValidation, Examples
from mtdist.massive.detector import (
    Detector,
    compute_dropped_scores,
    compute_final_scores,
    stack_final_inputs,
)
from mtdist.massive.false_marks import FalseMarkCurve
from mtdist.massive.fitting import FitTask, MapTasks, fit_classifiers, score_classifiers
from mtdist.massive.patients import PatientDigests
from mtdist.massive.recipes import Recipe, View
from mtdist.massive.threshold import choose_threshold


def fit_detector(
    recipe: Recipe,
    table: pd.DataFrame,
    labels: ArrayLike,
    patients: ArrayLike,
    cubes: Sequence[Any],
    map_tasks: MapTasks = map,
) -> tuple[Detector, pd.DataFrame]:
    """Fit a detector to arrays, with no cohort.

    Parameters
    ----------
    recipe : Recipe
        The model's settings.
    table : pandas.DataFrame
        One row per candidate, with `scan_id` and the recipe's features.
    labels : array-like
        1 for each polyp in each scan, and 0 for non-polyps.
    patients : array-like
        Each candidate's patient id.
    cubes : sequence of array-like
        An array (candidates, copies, size, size, size) for each view, scaled to 0..1. Copy 0 is the
        original cube, and the others are augmented.
    map_tasks : callable, default map
        Applies a function to a list of tasks, and returns the results in order.

    Returns
    -------
    detector : Detector
        The model, fitted to all patients.
    held_out : pandas.DataFrame
        Each candidate's `fold`, and its scores from the fit that excluded that fold.

    Raises
    ------
    InputError
        If too few patients have candidates of each class, or the regressor cannot be fitted.
    """
    cv = CrossValidation(recipe, table, labels, patients)
    examples = {fold: cv.select_examples(fold, recipe) for fold in range(FULL_FIT, cv.fold_count)}
    fits = [
        _fit_view(cv, view, view_cubes, examples, map_tasks)
        for view, view_cubes in zip(recipe.views, cubes, strict=True)
    ]
    massive = np.column_stack([scores for _, scores in fits])

    folds = [*range(cv.fold_count), FULL_FIT]
    *finals, final = map_threads(partial(_fit_final, cv, massive), folds)
    score = compute_dropped_scores(cv.qda_scores, cv.cutoff)
    for fold, fold_classifier in enumerate(finals):
        if len(rows := cv.get_test_rows(fold)):
            inputs = massive, cv.qda_scores, cv.X, cv.miss_costs
            score[rows] = compute_final_scores(fold_classifier, *(array[rows] for array in inputs))
    threshold = choose_threshold(
        score[cv.survived],
        cv.labels[cv.survived],
        cv.scan_count,
        # Polyps that the discriminant dropped count against the sensitivity.
        min(1, recipe.sensitivity / cv.survived[cv.labels == 1].mean()),
        recipe.false_marks_per_scan,
        recipe.most_false_marks_per_scan,
    )

    scorers = [classifier.make_scorer() for classifier, _ in fits]
    if not recipe.uncertainty:
        scorers = [scorer.drop_fit_state() for scorer in scorers]
    patient_ids = pd.unique(np.asarray(patients))
    # A salt derived from the data differs between models, and keeps the file reproducible.
    salt = hashlib.sha256(cv.X.tobytes()).hexdigest()[:32]
    description = (
        f"{recipe.name}, trained on {len(patient_ids)} patients, {cv.scan_count} scans, "
        f"{cv.labels.sum()} polyp and {(cv.labels == 0).sum()} other candidates"
    )
    if not all(classifier.has_converged() for classifier, _ in fits):
        description += "; stopped at its iteration cap"
    detector = Detector(
        features=list(recipe.features),
        discriminant=cv.fit_discriminant(FULL_FIT),
        cutoff=cv.cutoff,
        scorers=[(view.cubes, scorer) for view, scorer in zip(recipe.views, scorers, strict=True)],
        final_classifier=final,
        threshold=threshold,
        has_uncertainty=recipe.uncertainty,
        description=description,
        patients=PatientDigests.of(patient_ids, salt),
        false_marks=FalseMarkCurve.from_scores(
            score[cv.survived & (cv.labels == 0)], cv.scan_count
        ),
    )
    held_out = {
        "fold": cv.folds,
        "score": score,
        "marked": score >= threshold,
        "qda_score": cv.qda_scores,
        "massive_score": massive.mean(axis=1),
        "survived": cv.survived,
    }
    return detector, pd.DataFrame(held_out, index=table.index)


def _fit_view(
    cv: CrossValidation, view: View, cubes: Any, examples: dict[int, Examples], map_tasks: MapTasks
) -> tuple[Any, np.ndarray]:
    """Return the fitted classifier and held-out scores at the best point of the view's grid."""
    if cubes.shape[1] != cv.recipe.copies:
        cubes = cubes[:, : cv.recipe.copies]
    folds = range(cv.fold_count)
    results = []
    for point in ParameterGrid(view.grid):
        classifier = clone(view.classifier).set_params(**point)
        fit_tasks = [FitTask(classifier, cubes, examples[fold]) for fold in (*folds, FULL_FIT)]
        fitted = fit_classifiers(fit_tasks, cv.labels, cv.recipe.hard_negatives, map_tasks)
        requests = [(fitted[fold], cubes, cv.get_test_rows(fold)) for fold in folds]
        scores = np.full(len(cv.labels), np.nan)
        for (_, _, rows), values in zip(
            requests, score_classifiers(requests, map_tasks), strict=True
        ):
            scores[rows] = values
        if not np.isfinite(scores[cv.survived]).all():
            raise InputError("the regressor's outputs contain NaN or infinity; check its settings")
        results.append((fitted[-1], scores))
    labels = cv.labels[cv.survived]
    return max(results, key=lambda result: roc_auc_score(labels, result[1][cv.survived]))


def _fit_final(cv: CrossValidation, massive: np.ndarray, fold: int) -> Any:
    if cv.recipe.final is None:
        return None
    rows = cv.survived & (cv.folds != fold)
    if len(set(cv.labels[rows])) < 2:
        raise InputError(
            "too few patients have polyps and non-polyps that pass the quadratic discriminant: "
            "add labeled scans"
        )
    inputs = stack_final_inputs(massive[rows], cv.qda_scores[rows], cv.X[rows])
    final = clone(cv.recipe.final, safe=False)
    is_weighted = has_fit_parameter(final, "sample_weight")
    options = {"sample_weight": cv.sample_weights[rows]} if is_weighted else {}
    return final.fit(inputs, cv.labels[rows], **options)
