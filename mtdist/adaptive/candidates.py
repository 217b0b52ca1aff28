"""Adaptation of the detector's scores to the most similar labeled polyp candidates.

A case's first feature is the model's score. The prior mean is the discriminant that returns this
score unchanged, so an uninformative library preserves the model's ranking.
"""

from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit, log_expit, logit

from mtdist._numeric.threads import split_range
from mtdist.adaptive.library import CaseLibrary
from mtdist.adaptive.priors import Baseline, RetrievedCases, retrieve_cases
from mtdist.evaluation import auc
from mtdist.massive.discriminant import SoftScaler
from mtdist.massive.threshold import (
    choose_threshold,
    compute_count_threshold,
    compute_sensitivity_threshold,
)

NEIGHBOR_COUNT = 100
ALPHAS = (1e4, 300.0, 100.0, 30.0, 10.0, 3.0, 1.0, 0.3)
MIN_POLYPS_TO_RAISE_THRESHOLD = 50
_LOGIT_SCALE = 3.0  # this difference in log odds weighs as much as a unit of another feature
_TUNING_SAMPLE_SIZE = 4000
_QUERY_BATCH_SIZE = 8192


class Calibration(NamedTuple):
    """The settings chosen for a library, and its leave-one-patient-out AUC with and without it."""

    alpha: float
    threshold: float
    auc: float
    model_auc: float


class CandidateAdapter:
    """Adapts candidates' scores with a library.

    Parameters
    ----------
    cases : CaseLibrary
        Candidates with patient ids, labeled 1 for a polyp and 0 otherwise.
    """

    def __init__(self, cases: CaseLibrary) -> None:
        self._cases = cases
        self._scaler = SoftScaler().fit(cases.features[:, 1:], cases.labels)
        features = self._scale_features(cases.features)
        self._library = CaseLibrary(features, cases.labels, cases.groups, standardise=False)
        discriminant = np.zeros(features.shape[1] + 1)
        discriminant[0] = _LOGIT_SCALE
        self._baseline = Baseline(
            self._library.features, cases.labels == 1, discriminant=discriminant
        )

    def adapt_scores(
        self, features: np.ndarray, patients: Any, alpha: float
    ) -> tuple[np.ndarray, np.ndarray]:
        """Adapt the scores of candidates.

        Parameters
        ----------
        features : ndarray of shape (candidates, features)
        patients : array_like of shape (candidates,)
            Each candidate's patient, whose cases are never retrieved.
        alpha : float
            The strength of the prior.

        Returns
        -------
        scores : ndarray of shape (candidates,)
            Between 0 and 1.
        indices : ndarray of shape (candidates, k)
            The nearest cases.
        """
        retrieved = self._retrieve_cases(features, patients)
        (logits,) = self._baseline.compute_scores(retrieved, "uniform", [alpha])
        return expit(logits), retrieved.library_indices

    def compute_calibration(
        self,
        survived: np.ndarray,
        scan_count: int,
        model_threshold: float,
        has_training_patients: bool,
    ) -> Calibration:
        """Choose alpha and the threshold from leave-one-patient-out scores.

        Parameters
        ----------
        survived : ndarray of bool
            The cases that passed the model's discriminant. No other is ever marked.
        scan_count : int
            The number of scans that the cases come from.
        model_threshold : float
            The model's threshold on its unadapted scores.
        has_training_patients : bool
            Whether the model was trained on some of the cases.

        Returns
        -------
        Calibration
        """
        features, labels = self._cases.features[survived], self._cases.labels[survived]
        patients = np.asarray(self._cases.groups)[survived]
        alpha = self._choose_alpha(features, labels, patients)
        batches = (slice(*span) for span in split_range(len(labels), _QUERY_BATCH_SIZE))
        scores = np.concatenate(
            [self.adapt_scores(features[rows], patients[rows], alpha)[0] for rows in batches]
        )
        is_marked = features[:, 0] >= model_threshold
        # Adaptation must not lower the sensitivity of the model alone.
        threshold = min(
            choose_threshold(scores, labels, scan_count),
            compute_sensitivity_threshold(scores[labels == 1], is_marked[labels == 1].mean()),
        )
        if has_training_patients or labels.sum() < MIN_POLYPS_TO_RAISE_THRESHOLD:
            # This sensitivity estimate is biased or noisy. The model's threshold was set on
            # held-out polyps, so allow at least as many false marks as it does.
            false_marks = is_marked[labels == 0].sum()
            threshold = min(threshold, compute_count_threshold(scores[labels == 0], false_marks))
        return Calibration(alpha, threshold, auc(labels, scores), auc(labels, features[:, 0]))

    def _choose_alpha(
        self, features: np.ndarray, labels: np.ndarray, patients: np.ndarray
    ) -> float:
        """Return the largest alpha with a held-out likelihood within 2 standard errors of the best.

        With few polyps, the likelihood is less noisy than the AUC.
        """
        sample = np.random.default_rng(0).permutation(len(labels))[:_TUNING_SAMPLE_SIZE]
        retrieved = self._retrieve_cases(features[sample], patients[sample])
        logits = self._baseline.compute_scores(retrieved, "uniform", ALPHAS)
        log_likelihoods = log_expit((2 * labels[sample] - 1) * logits)
        patient_codes = np.unique(patients[sample], return_inverse=True)[1]
        by_patient = np.array([np.bincount(patient_codes, row) for row in log_likelihoods])
        losses = by_patient[by_patient.sum(axis=1).argmax()] - by_patient
        standard_errors = losses.std(axis=1, ddof=1) / np.sqrt(losses.shape[1])
        return ALPHAS[np.argmax(losses.mean(axis=1) <= 2 * standard_errors)]

    def _retrieve_cases(self, features: np.ndarray, patients: Any) -> RetrievedCases:
        queries = self._scale_features(features)
        return retrieve_cases(self._library, queries, NEIGHBOR_COUNT, patients, 1)

    def _scale_features(self, features: np.ndarray) -> np.ndarray:
        log_odds = logit(np.clip(features[:, 0], 1e-12, 1 - 1e-12)) / _LOGIT_SCALE
        return np.column_stack([log_odds, self._scaler.transform(features[:, 1:])])
