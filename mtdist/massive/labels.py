"""Labels of candidates from the truth."""

import numpy as np
import pandas as pd

from mtdist.evaluation.matching import match_marks
from mtdist.schema import POSITION_COLUMNS

MIN_DIAMETER_MM = 5.0  # the paper's smallest polyp
POLYP, NON_POLYP, NEITHER = 1, 0, -1


def label_candidates(
    candidates: pd.DataFrame, truth: pd.DataFrame, min_diameter_mm: float = MIN_DIAMETER_MM
) -> tuple[np.ndarray, np.ndarray]:
    """Label each candidate as POLYP, NON_POLYP or NEITHER.

    Only the candidate nearest a lesion's center is a POLYP, because the teaching values peak at the
    center of the cube. Other hits, and hits on smaller lesions, are NEITHER.

    Parameters
    ----------
    candidates, truth : pandas.DataFrame
        As for `mtdist.evaluation.match_marks`.
    min_diameter_mm : float, default 5.0
        The smallest lesion that counts as a polyp.

    Returns
    -------
    labels : ndarray
        The label of each candidate.
    lesions : ndarray
        The row index in `truth` of each POLYP, and -1 for other candidates.
    """
    matches = match_marks(candidates, truth, min_diameter_mm)
    hits = np.flatnonzero(matches.true)
    centers = truth[POSITION_COLUMNS].to_numpy(float)[matches.lesion[hits]]
    distances = np.linalg.norm(candidates[POSITION_COLUMNS].to_numpy(float)[hits] - centers, axis=1)
    hits = hits[np.argsort(distances, kind="stable")]
    nearest = hits[np.unique(matches.lesion[hits], return_index=True)[1]]
    labels = np.where(matches.false, NON_POLYP, NEITHER)
    labels[nearest] = POLYP
    return labels, np.where(labels == POLYP, matches.lesion, -1)
