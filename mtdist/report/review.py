"""The rule by which a reader's decision follows its lesion when a rerun moves the candidate.

`matchDecisions` in web/decisions.js applies the same rule in the browser.
"""

import numpy as np
import pandas as pd

from mtdist.schema import POSITION_COLUMNS

SAME_CANDIDATE_MM = 1.0
MIN_FOLLOW_MM = 3.0


def compute_follow_radii(diameters_mm: np.ndarray) -> np.ndarray:
    """Return the largest distance over which a decision may follow a lesion of each diameter."""
    return np.maximum(diameters_mm / 2, MIN_FOLLOW_MM)


def compute_distances(first: pd.DataFrame, second: pd.DataFrame) -> np.ndarray:
    """Return the distance in mm from each row of `first` to each row of `second`."""
    first_mm, second_mm = (table[POSITION_COLUMNS].to_numpy(float) for table in (first, second))
    return np.linalg.norm(first_mm[:, None] - second_mm, axis=2)


def match_decisions(decisions: pd.DataFrame, candidates: pd.DataFrame) -> pd.DataFrame:
    """Find the candidate of each decision.

    It is the nearest one in the same scan within `compute_follow_radii` of the smaller of their
    two diameters.

    Parameters
    ----------
    decisions, candidates : pandas.DataFrame
        The columns scan_id, x_mm, y_mm, z_mm and diameter_mm.

    Returns
    -------
    pandas.DataFrame
        Indexed as `decisions`: `row`, the candidate's row number or -1, and `distance_mm`.
    """
    rows, distances_mm = np.full(len(decisions), -1), np.full(len(decisions), np.inf)
    candidate_rows = candidates.groupby("scan_id").indices
    for scan_id, indices in decisions.groupby("scan_id").indices.items():
        if scan_id not in candidate_rows:
            continue
        first, second = decisions.iloc[indices], candidates.iloc[candidate_rows[scan_id]]
        diameters = np.minimum(first[["diameter_mm"]].to_numpy(), second["diameter_mm"].to_numpy())
        distances = compute_distances(first, second)
        distances[distances >= compute_follow_radii(diameters)] = np.inf
        distances_mm[indices] = distances.min(axis=1)
        rows[indices] = candidate_rows[scan_id][distances.argmin(axis=1)]
    rows[np.isinf(distances_mm)] = -1
    return pd.DataFrame({"row": rows, "distance_mm": distances_mm}, decisions.index)
