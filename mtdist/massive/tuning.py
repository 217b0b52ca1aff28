"""Fine-tuning: a ridge-penalized correction of a model, as large as held-out patients support."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats
from sklearn.linear_model import LogisticRegression

from mtdist.colon.features import FEATURES
from mtdist.massive.cross_validation import FULL_FIT, assign_folds
from mtdist.massive.detector import Detector
from mtdist.massive.discriminant import SoftScaler
from mtdist.massive.false_marks import FalseMarkCurve
from mtdist.massive.labels import NEITHER, NON_POLYP, POLYP
from mtdist.massive.residual import ResidualClassifier, compute_log_odds
from mtdist.massive.threshold import compute_count_threshold

# Ridge penalties per polyp, strongest first. Held-out implants cannot reveal a fit to the
# differences between implants and real polyps, so implants get only the strong penalties.
IMPLANT_PENALTIES = 2.0, 0.6, 0.2
PENALTIES = *IMPLANT_PENALTIES, 0.06, 0.02
MIN_PENALIZED_POLYP_COUNT = 100  # fewer polyps do not weaken the penalty
MIN_PATIENT_COUNT = 5  # with polyps; fewer do not estimate the variance between patients
CONFIDENCE = 0.975  # one-sided, that the held-out loss decreases
MAX_SUSPECTS_PER_SCAN = 0.5
# An implant has a polyp's shape, but its HU lack the overshoot of an edge-enhancing kernel.
IMPLANT_FEATURES = frozenset(FEATURES[: FEATURES.index("core_hu")]) - {"edge_sharpness"}
_LOG_ODDS_GAIN = 10  # scales the initial log odds, so that the ridge does not shrink their slope
_MIN_SLOPE = 0.25


def tune_detector(
    initial: Detector,
    table: pd.DataFrame,
    inputs: np.ndarray,
    scan_count: int,
    has_labels: bool = True,
    folds: int = 5,
    seed: int = 0,
) -> tuple[Detector, pd.DataFrame]:
    """Correct a model's final classifier, if that improves the scores of held-out patients.

    Parameters
    ----------
    initial : Detector
        The model to start from. It must have a final classifier, and is not modified.
    table : pandas.DataFrame
        One row per candidate, with `patient_id`, `diameter_mm`, `label` (1 or 0) and `is_implant`.
    inputs : ndarray
        The candidates' `initial.compute_final_inputs`.
    scan_count : int
        The number of scans, without implanted copies.
    has_labels : bool, default True
        If False, the non-polyps are unverified, and those that resemble polyps are not fitted.
    folds, seed : int, default 5 and 0
        The number of cross-validation folds, and the seed of their assignment.

    Returns
    -------
    detector : Detector
        The tuned model. It has the initial scores and threshold if no correction is supported.
    held_out : pandas.DataFrame
        Each candidate's `fold`, `survived`, held-out `score` and `marked`, `initial_score`, and
        `is_suspect`, which is True for a non-polyp that was left out as a possible polyp.

    Raises
    ------
    InputError
        If fewer than 2 patients have candidates of each class.
    """
    cv = _ResidualValidation(initial, table, inputs, folds, seed)
    penalties = IMPLANT_PENALTIES if table["is_implant"].any() else PENALTIES
    is_polyp, is_non_polyp = cv.labels == POLYP, cv.labels == NON_POLYP
    if not has_labels:
        cv.exclude_suspects(penalties[-1], math.ceil(MAX_SUSPECTS_PER_SCAN * scan_count))
    penalty = cv.select_penalty(penalties)

    detector, initial_scores = replace(initial), initial.score_final_inputs(inputs, table)
    scores = initial_scores.copy()
    if penalty is not None:
        for fold in np.unique(cv.folds):
            rows = cv.folds == fold
            fold_detector = replace(initial, final_classifier=cv.fit_classifier(penalty, fold))
            scores[rows] = fold_detector.score_final_inputs(inputs[rows], table[rows])
        detector.final_classifier = cv.fit_classifier(penalty, FULL_FIT)
        # The mean of the thresholds that keep the initial numbers of true and of false marks.
        is_marked = initial_scores >= initial.threshold
        thresholds = [
            compute_count_threshold(scores[rows], is_marked[rows].sum())
            for rows in (cv.labels == POLYP, cv.labels == NON_POLYP)
        ]
        # A few polyps, or implants, cannot show that a higher threshold keeps the sensitivity.
        detector.threshold = min(float(np.mean(thresholds)), initial.threshold)

    false_scores = scores[is_non_polyp & cv.survived]
    detector.false_marks = FalseMarkCurve.from_scores(false_scores, scan_count)
    detector.patients = initial.patients.add_members(table["patient_id"])
    detector.description += (
        f"; {'unchanged by tuning' if penalty is None else 'tuned'} on "
        f"{table['patient_id'].nunique()} patients, {scan_count} scans, {is_polyp.sum()} polyp "
        f"candidates ({table['is_implant'].sum()} implanted) and {is_non_polyp.sum()} others"
    )
    held_out = {
        "fold": cv.folds,
        "score": scores,
        "marked": scores >= detector.threshold,
        "survived": cv.survived,
        "initial_score": initial_scores,
        "is_suspect": is_non_polyp & cv.survived & (cv.labels == NEITHER),
    }
    return detector, pd.DataFrame(held_out, index=table.index)


class _ResidualValidation:
    """Cross-validation of residuals by patient. Rows whose label is NEITHER are not fitted."""

    def __init__(
        self, initial: Detector, table: pd.DataFrame, inputs: np.ndarray, folds: int, seed: int
    ) -> None:
        self.survived = inputs[:, len(initial.scorers)] >= initial.cutoff
        self.labels = np.where(self.survived, table["label"].to_numpy(int), NEITHER)
        self.folds = assign_folds(table["patient_id"].to_numpy(object), self.labels, folds, seed)
        self._patients = pd.factorize(table["patient_id"])[0]
        self._classifier = initial.final_classifier
        self._inputs = np.nan_to_num(inputs)  # a dropped candidate has no massive-training score
        self._log_odds = compute_log_odds(self._classifier, self._inputs)
        self._columns = np.ones(inputs.shape[1], bool)
        if table["is_implant"].any():
            self._columns[: -len(initial.features)] = False
            self._columns[-len(initial.features) :] = [
                name in IMPLANT_FEATURES for name in initial.features
            ]

    def fit_classifier(self, penalty: float, fold: int) -> ResidualClassifier:
        """Fit the residual to all folds except `fold`."""
        rows = (self.folds != fold) & (self.labels != NEITHER)
        labels = self.labels[rows]
        scaler = SoftScaler().fit(self._inputs[rows], labels)
        X = scaler.transform(self._inputs[rows])
        design = np.column_stack([_LOG_ODDS_GAIN * self._log_odds[rows], X[:, self._columns]])
        ridge = penalty * max(labels.sum(), MIN_PENALIZED_POLYP_COUNT)
        slope, *coefficients = _fit_logistic(design, labels, ridge).coef_[0]
        # The slope and the intercept only calibrate. Polyps keep their mean log odds instead.
        weights = np.zeros(X.shape[1])
        weights[self._columns] = np.divide(coefficients, max(_LOG_ODDS_GAIN * slope, _MIN_SLOPE))
        bias = -float(np.mean(X[labels == POLYP] @ weights))
        return ResidualClassifier(self._classifier, scaler, weights, bias)

    def exclude_suspects(self, penalty: float, max_count: int) -> None:
        """Unlabel the highest-ranked non-polyps that outscore a quarter of the held-out polyps."""
        log_odds = self._compute_held_out_log_odds(penalty)
        rows = np.flatnonzero(self.labels == NON_POLYP)
        rows = rows[np.argsort(-log_odds[rows], kind="stable")[:max_count]]
        labels = self.labels.copy()
        labels[rows[log_odds[rows] >= np.quantile(log_odds[labels == POLYP], 0.25)]] = NEITHER
        if len(np.unique(self.folds[labels == NON_POLYP])) > 1:  # every fit needs non-polyps
            self.labels = labels

    def select_penalty(self, penalties: tuple[float, ...]) -> float | None:
        """Return the strongest penalty within a standard error of the best that beats no change."""
        if len(np.unique(self._patients[self.labels == POLYP])) < MIN_PATIENT_COUNT:
            return None
        initial_losses = self._compute_patient_losses(self._log_odds)
        t_value = stats.t.ppf(CONFIDENCE, len(initial_losses) - 1)
        gains = {}
        for penalty in penalties:
            losses = self._compute_patient_losses(self._compute_held_out_log_odds(penalty))
            if (gain := initial_losses - losses).mean() > t_value * stats.sem(gain):
                gains[penalty] = gain
        if not gains:
            return None
        best = max(gains.values(), key=np.mean)
        return max(
            penalty
            for penalty, gain in gains.items()
            if (best - gain).mean() <= stats.sem(best - gain)
        )

    def _compute_held_out_log_odds(self, penalty: float) -> np.ndarray:
        log_odds = self._log_odds.copy()
        for fold in np.unique(self.folds):
            rows = self.folds == fold
            classifier = self.fit_classifier(penalty, fold)
            log_odds[rows] += classifier.compute_residuals(self._inputs[rows])
        return log_odds

    def _compute_patient_losses(self, log_odds: np.ndarray) -> np.ndarray:
        """Return each patient's log loss after calibration, so that only the ranking counts."""
        rows = self.labels != NEITHER
        X, labels = log_odds[rows, None], self.labels[rows]
        calibrated = _fit_logistic(X, labels, 1.0).decision_function(X)
        losses = pd.Series(np.logaddexp(0, calibrated) - labels * calibrated)
        return losses.groupby(self._patients[rows]).sum().to_numpy()


def _fit_logistic(X: np.ndarray, labels: np.ndarray, ridge: float) -> Any:
    # Weights set the ridge, because its parameter differs between scikit-learn versions.
    weights = np.full(len(labels), 1 / ridge)
    return LogisticRegression(solver="newton-cholesky").fit(X, labels, weights)
