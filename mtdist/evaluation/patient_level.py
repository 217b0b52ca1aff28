"""Patient-level sensitivity, specificity, predictive values and ROC area."""

from typing import Any

import numpy as np
import pandas as pd

from mtdist.evaluation import intervals
from mtdist.evaluation.roc_statistic import AUC, RocStatistic

PATIENT_SIZES_MM = (6, 10)
PROPORTIONS = ("sensitivity", "specificity", "ppv", "npv", "matched_sensitivity")
METRICS = (*PROPORTIONS, "auc")


class PatientStatistic:
    """A `Statistic` of shape (resamples, 2, metrics): all patients, then those with adequate exams.

    A patient who is not called positive is called negative only after an adequate exam. Otherwise
    the patient is indeterminate, which counts against both sensitivity and specificity.

    Parameters
    ----------
    patients : pandas.DataFrame
        One row per patient. `is_positive` is the truth, `is_called` whether a finding is marked,
        `is_matched` whether a marked finding hits a lesion, `is_adequate` whether the exam was
        complete, and `score` the best finding's score or -inf.
    """

    def __init__(self, patients: pd.DataFrame) -> None:
        positive, called, matched, adequate = (
            patients[name].to_numpy(bool)
            for name in ("is_positive", "is_called", "is_matched", "is_adequate")
        )
        self.class_flags = np.zeros(len(patients), np.uint8)  # an absent class gives NaN
        cleared = adequate & ~called
        self.counts = {
            "positives": positive.sum(),
            "negatives": (~positive).sum(),
            "true_positives": (positive & called).sum(),
            "false_positives": (~positive & called).sum(),
            "true_negatives": (~positive & cleared).sum(),
            "false_negatives": (positive & cleared).sum(),
            "indeterminate_positives": (positive & ~called & ~adequate).sum(),
            "indeterminate_negatives": (~positive & ~called & ~adequate).sum(),
        }
        numerators = [positive & called, ~positive & cleared] * 2 + [positive & matched]
        denominators = [positive, ~positive, called, cleared, positive]
        subsets = np.array([np.ones_like(adequate), adequate])
        # The axes are numerator or denominator, subset, proportion, patient.
        indicators = np.array([numerators, denominators])[:, None] & subsets[:, None]
        self.totals = indicators[1].sum(-1)
        # Patients have few distinct patterns, so a resample is first reduced to their counts.
        patterns, self._pattern_indices = np.unique(
            positive + 2 * called + 4 * matched + 8 * adequate, return_inverse=True
        )
        examples = np.zeros(len(patterns), int)
        examples[self._pattern_indices] = np.arange(len(patients))
        self._indicators = indicators[..., examples].astype(float)
        # No threshold makes a negative patient with an inadequate exam a true negative.
        self.labels = positive
        self.scores = np.where(positive | adequate, patients["score"], np.inf)
        self._areas = {
            index: (rows, RocStatistic(positive[rows], self.scores[rows]))
            for index, rows in enumerate(map(np.flatnonzero, subsets))
            if self.totals[index, :2].all()
        }

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        """Return the metrics for each row of patient counts."""
        pattern_counts = np.array([np.bincount(self._pattern_indices, row) for row in counts])
        numerators, denominators = np.einsum("rk,nsmk->nrsm", pattern_counts, self._indicators)
        metrics = np.full((len(counts), 2, len(METRICS)), np.nan)
        with np.errstate(invalid="ignore"):
            metrics[..., :-1] = numerators / denominators
        for index, (rows, statistic) in self._areas.items():
            metrics[:, index, -1] = statistic(counts.take(rows, axis=1))[:, 0, AUC]
        return metrics


def summarize_patients(
    statistic: PatientStatistic, observed: np.ndarray, samples: np.ndarray
) -> dict[str, Any]:
    """Return the counts, the metrics and their 95% intervals, with `adequate_exams` nested."""
    subsets = []
    for index, totals in enumerate(statistic.totals):
        values, resampled = observed[index], samples[:, index]
        low, high = intervals.compute_proportion_interval(
            values[:-1], resampled[:, :-1], totals, totals
        )
        auc_interval = intervals.compute_auc_interval(
            values[-1], resampled[:, -1], totals[:2].min()
        )
        subset = {"positives": totals[0], "negatives": totals[1]}
        bounds = [*zip(low, high, strict=True), auc_interval]
        for name, value, interval in zip(METRICS, values, bounds, strict=True):
            subset |= {name: value, f"{name}_ci": interval}
        subsets.append(subset)
    return statistic.counts | subsets[0] | {"adequate_exams": subsets[1]}


def compare_patients(
    statistics: list[PatientStatistic], observed: list[np.ndarray], samples: list[np.ndarray]
) -> dict[str, Any]:
    """Return each metric's paired difference over all patients, with its interval and p-value."""
    difference = observed[0][0] - observed[1][0]
    totals = np.minimum(statistics[0].totals[0], statistics[1].totals[0])
    low, high, p = intervals.compute_paired_test(
        difference, samples[0][:, 0] - samples[1][:, 0], np.append(totals, totals[:2].min())
    )
    result = {}
    for index, name in enumerate(METRICS):
        if name in ("sensitivity", "specificity", "matched_sensitivity"):
            p[index] = intervals.bound_by_sign_test(p[index], difference[index] * totals[index])
        result[name] = difference[index]
        result |= {f"{name}_ci": (low[index], high[index]), f"{name}_p": p[index]}
    return result
