"""Scoring scans with known polyps, and the metrics that the accuracy benchmarks share."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from mtdist.colon import detect
from mtdist.evaluation import froc, match_marks, sensitivity_at
from mtdist.massive.threshold import compute_sensitivity_threshold


def mark_scans(scans, **detectors):
    """Return each detector's `Marks` on scans of (volume, truth)."""
    findings, truths = {name: [] for name in detectors}, []
    for number, (volume, truth) in enumerate(scans):
        candidates = detect(volume).candidates.assign(scan_id=str(number))
        truths.append(truth.assign(scan_id=str(number)))
        for name, detector in detectors.items():
            findings[name].append(candidates.join(detector.score(volume, candidates)))
    truth = pd.concat(truths, ignore_index=True)
    return {
        name: Marks(pd.concat(tables, ignore_index=True), truth, len(truths))
        for name, tables in findings.items()
    }


@dataclass
class Marks:
    """Lesions of the given `kinds` count from 6 mm. Marks on any other lesion are ignored."""

    findings: pd.DataFrame
    truth: pd.DataFrame
    scans: int
    kinds: tuple = ("sessile", "stalked", "lobulated", "mass")

    def __post_init__(self):
        self.matches = match_marks(self.findings, self.truth)
        self.is_counted = (
            self.truth.kind.isin(self.kinds) & (self.truth.diameter_mm >= 6)
        ).to_numpy()

    def get_scores(self, column="score"):
        """The best score of each lesion in the truth, and the score of each false mark."""
        values = self.findings[column].to_numpy(float)
        return self.matches.best_scores(values), values[self.matches.false]

    def found_at(self, rate, column="score", among=None):
        lesions, false = self.get_scores(column)
        curve = froc(lesions[self.is_counted if among is None else among], false, self.scans)
        return float(sensitivity_at(curve, rate))

    def false_marks_at(self, sensitivity, column="score"):
        lesions, false = self.get_scores(column)
        threshold = compute_sensitivity_threshold(lesions[self.is_counted], sensitivity)
        return np.sum(false >= threshold) / self.scans if threshold > -np.inf else np.nan

    def measure_at_threshold(self):
        """The sensitivity and the false marks per scan at the model's threshold."""
        lesions, false = self.get_scores("marked")
        return np.mean(lesions[self.is_counted] == 1), false.sum() / self.scans

    def compute_size_errors(self):
        """Measured minus true diameter, for the best mark of each counted lesion."""
        hits = self.findings.iloc[self.matches.hit_mark].assign(lesion=self.matches.hit_lesion)
        best = hits[self.is_counted[hits.lesion]].sort_values("score").groupby("lesion").last()
        return best.diameter_mm - self.truth.diameter_mm[best.index]
