"""A trained model, which scores and marks a scan's candidates.

Scoring does not import scikit-learn, which takes a second to load.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from mtdist._numeric.threads import split_range
from mtdist.colon import CubeSpec, cut_cubes
from mtdist.errors import InputError
from mtdist.imaging.volume import Volume
from mtdist.massive.discriminant import QuadraticDiscriminant
from mtdist.massive.false_marks import FalseMarkCurve
from mtdist.massive.patches import compute_min_cube_size
from mtdist.massive.patients import PatientDigests
from mtdist.massive.scoring import CubeScorer

MIN_SURVIVOR_SCORE = -1.0
CUBE_BATCH_SIZE = 128
MIN_ERROR_PROBABILITY = 0.03  # for a candidate of 8 mm


@dataclass
class Detector:
    """A quadratic discriminant, massive training on its survivors, and a final classifier.

    `mtdist.train` and `mtdist.load_model` return one.

    Attributes
    ----------
    features : list of str
        The candidate columns that the model reads.
    discriminant : QuadraticDiscriminant
        The first stage.
    cutoff : float
        Candidates with a lower discriminant score are dropped.
    scorers : list of (CubeSpec, CubeScorer)
        The cubes and the fitted regressor of each view.
    final_classifier : object or None
        Has `predict_proba`. With None, the score is the massive-training score.
    threshold : float
        Candidates with at least this score are marked.
    has_uncertainty : bool
        Whether the first view's regressor predicts a standard deviation.
    description : str
        The method and the size of its training set.
    patients : PatientDigests
        The training patients.
    false_marks : FalseMarkCurve or None
        The rate of false marks at each threshold, if it was measured.
    """

    features: list[str]
    discriminant: QuadraticDiscriminant
    cutoff: float
    scorers: list[tuple[CubeSpec, CubeScorer]]
    final_classifier: Any
    threshold: float
    has_uncertainty: bool
    description: str
    patients: PatientDigests
    false_marks: FalseMarkCurve | None = None

    def __repr__(self) -> str:
        return f"<Detector: {self.description}; threshold {self.threshold:.3g}>"

    def score(self, volume: Volume, candidates: pd.DataFrame) -> pd.DataFrame:
        """Score one scan's candidates.

        Parameters
        ----------
        volume : Volume
            The scan.
        candidates : pandas.DataFrame
            Its candidates, as `mtdist.colon.detect` returns them.

        Returns
        -------
        pandas.DataFrame
            `score`, `marked`, `qda_score`, `massive_score`, `survived` and, for GPR, `uncertainty`,
            with the index of `candidates`. Dropped candidates score between -2 and -1.

        Raises
        ------
        InputError
            If `candidates` lacks a feature of the model.
        """
        inputs, uncertainty = self._score_views(volume, candidates)
        score = self.score_final_inputs(inputs, candidates)
        if not np.isfinite(score).all():
            # NaN reaches no threshold, so the scan would appear negative.
            raise ValueError("the model computed a score that is NaN or infinite")
        qda = inputs[:, len(self.scorers)]
        columns = {
            "score": score,
            "marked": score >= self.threshold,
            "qda_score": qda,
            "massive_score": inputs[:, : len(self.scorers)].mean(axis=1),
            "survived": qda >= self.cutoff,
        }
        if self.has_uncertainty:
            columns["uncertainty"] = uncertainty
        return pd.DataFrame(columns, index=candidates.index)

    def compute_final_inputs(self, volume: Volume, candidates: pd.DataFrame) -> np.ndarray:
        """Compute the final classifier's inputs.

        Parameters
        ----------
        volume, candidates
            As for `score`.

        Returns
        -------
        ndarray
            A row per candidate: each view's score (NaN for a dropped candidate), the discriminant's
            score, and the features.
        """
        return self._score_views(volume, candidates)[0]

    def score_final_inputs(self, inputs: np.ndarray, candidates: pd.DataFrame) -> np.ndarray:
        """Compute scores without reading the scan.

        Parameters
        ----------
        inputs : ndarray
            The result of `compute_final_inputs`.
        candidates : pandas.DataFrame
            The candidates of its rows.

        Returns
        -------
        ndarray
            The `score` of each candidate.
        """
        view_count = len(self.scorers)
        massive, qda, X = inputs[:, :view_count], inputs[:, view_count], inputs[:, view_count + 1 :]
        score = compute_dropped_scores(qda, self.cutoff)
        if (survived := qda >= self.cutoff).any():
            arrays = massive, qda, X, compute_miss_costs(candidates)
            score[survived] = compute_final_scores(
                self.final_classifier, *(array[survived] for array in arrays)
            )
        return score

    def output_volumes(self, volume: Volume, candidates: pd.DataFrame) -> np.ndarray:
        """Compute the first view's regressor outputs around each candidate.

        Parameters
        ----------
        volume : Volume
            The scan.
        candidates : pandas.DataFrame
            Its candidates, as `mtdist.colon.detect` returns them.

        Returns
        -------
        ndarray
            One volume per candidate, along the axes of that view's cubes.
        """
        spec, scorer = self.scorers[0]
        return scorer.compute_output_volumes(cut_cubes(volume, candidates, spec))

    def validate_features(self, available: Any) -> None:
        """Raise InputError if a feature of the model is not in `available`."""
        if missing := [name for name in self.features if name not in available]:
            raise InputError(
                f"the model needs features that this version of mtdist does not measure "
                f"({', '.join(missing)}): train it again"
            )

    def _score_views(
        self, volume: Volume, candidates: pd.DataFrame
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the final classifier's inputs, and the first view's uncertainty."""
        self.validate_features(candidates.columns)
        X = candidates[self.features].to_numpy(float)
        qda = self.discriminant.decision_function(X)
        survivors = np.flatnonzero(qda >= self.cutoff)
        massive = np.full((len(X), len(self.scorers)), np.nan)
        uncertainty = np.full(len(X), np.nan)
        for start, stop in split_range(len(survivors), CUBE_BATCH_SIZE):
            rows = survivors[start:stop]
            for view_index, (spec, scorer) in enumerate(self.scorers):
                cropped_spec = spec.middle(compute_min_cube_size(scorer.patch_radius, scorer.width))
                cubes = cut_cubes(volume, candidates.iloc[rows], cropped_spec)
                massive[rows, view_index] = scorer.score_cubes(cubes)[:, 0]
                if self.has_uncertainty and view_index == 0:
                    uncertainty[rows] = scorer.compute_uncertainty(cubes)
        return stack_final_inputs(massive, qda, X), uncertainty


def stack_final_inputs(massive: np.ndarray, qda: np.ndarray, X: np.ndarray) -> np.ndarray:
    """Return the final classifier's input matrix."""
    return np.column_stack([massive, qda, X])


def compute_miss_costs(candidates: pd.DataFrame) -> np.ndarray:
    """Return the cost of missing a polyp of each candidate's size, relative to a false mark."""
    diameters = np.broadcast_to(candidates.get("diameter_mm", 8.0), len(candidates))
    return np.clip(diameters / 8, 0.5, 2.5) ** 1.5


def compute_final_scores(
    final_classifier: Any, massive: np.ndarray, qda: np.ndarray, X: np.ndarray, costs: np.ndarray
) -> np.ndarray:
    """Return the scores of the discriminant's survivors."""
    if final_classifier is None:
        return np.maximum(massive.mean(axis=1), MIN_SURVIVOR_SCORE)
    probability = final_classifier.predict_proba(stack_final_inputs(massive, qda, X))[:, 1]
    # Very high odds are not distinguishable on a new patient, so the size ranks such candidates.
    return probability / (1 + probability * MIN_ERROR_PROBABILITY / costs)


def compute_dropped_scores(qda: np.ndarray, cutoff: float) -> np.ndarray:
    """Map discriminant scores under `cutoff` monotonically to the range -2 to -1."""
    shortfall = np.maximum(cutoff - qda, 1e-9)
    return MIN_SURVIVOR_SCORE - shortfall / (1 + shortfall)
