"""How much of each segment was searched, computed from a centerline table alone."""

import numpy as np
import pandas as pd

from mtdist.anatomy.curves import find_runs
from mtdist.schema import SEGMENTS, Problem, ReasonCode

# A thick fold or a sharp bend closes the 2 mm mask for less than this length.
MIN_UNSEARCHED_LENGTH_MM = 10.0
_MAX_TOTAL_UNSEARCHED_MM = 30.0
_CAUSES = {
    ReasonCode.COLLAPSED: "collapsed or absent",
    ReasonCode.OUTSIDE_VOLUME: "outside the scanned volume",
    ReasonCode.UNTAGGED_FLUID: "under untagged fluid",
    ReasonCode.NOISE: "obscured by noise",
    ReasonCode.METAL: "obscured by metal artifacts",
    ReasonCode.BLANK_SLICES: "in a blank region of the images",
    ReasonCode.UNKNOWN_ORDER: "next to lumen whose order is unknown",
}


def summarize_segments(centerline: pd.DataFrame) -> pd.DataFrame:
    """Summarize the length and the coverage of each of the six segments.

    Parameters
    ----------
    centerline : pandas.DataFrame
        The columns distance_mm, segment, is_searched and reason_code of a centerline.

    Returns
    -------
    pandas.DataFrame
        Six rows from the rectum to the cecum, with the columns segment, length_mm,
        searched_fraction and reason_codes (joined by ";"). A segment that was not identified has
        a length and a searched fraction of 0.
    """
    lengths_mm = _compute_row_lengths(centerline)
    is_searched = centerline["is_searched"].to_numpy(bool)
    codes = _get_reason_codes(centerline)
    missing_code = ReasonCode.UNKNOWN_ORDER if len(centerline) else ReasonCode.NO_DISTENDED_COLON
    rows = []
    for segment in SEGMENTS:
        is_segment = (centerline["segment"] == segment).to_numpy(bool)
        length_mm = lengths_mm[is_segment].sum()
        if length_mm == 0:
            rows.append((segment, 0.0, 0.0, missing_code.value))
            continue
        fraction = lengths_mm[is_segment & is_searched].sum() / length_mm
        reason_codes = ";".join(sorted(set(codes[is_segment & ~is_searched])))
        rows.append((segment, round(length_mm, 1), round(fraction, 3), reason_codes))
    return pd.DataFrame(rows, columns=["segment", "length_mm", "searched_fraction", "reason_codes"])


def find_coverage_problems(centerline: pd.DataFrame) -> list[Problem]:
    """List the reasons why the colon along a centerline was not wholly searched.

    Parameters
    ----------
    centerline : pandas.DataFrame
        The columns distance_mm, segment, is_searched and reason_code of a centerline.
        is_searched may have been joined over several scans: the reason code of a searched row is
        ignored.

    Returns
    -------
    list of Problem
        One problem for each cause, which names the segments and the lengths. The list is empty if
        all six segments were identified and searched.
    """
    if centerline.empty:
        return [Problem(ReasonCode.NO_DISTENDED_COLON, "no colon lumen was found")]
    lengths_mm = _compute_row_lengths(centerline)
    is_unsearched = ~centerline["is_searched"].to_numpy(bool)
    if lengths_mm[is_unsearched].sum() < _MAX_TOTAL_UNSEARCHED_MM:
        for start, stop in find_runs(is_unsearched):
            is_unsearched[start:stop] = lengths_mm[start:stop].sum() >= MIN_UNSEARCHED_LENGTH_MM

    problems = []
    segments, codes = centerline["segment"].to_numpy(), _get_reason_codes(centerline)
    missing_segments = [segment for segment in SEGMENTS if segment not in segments]
    if missing_segments:
        message = "the order of the lumen is unknown: no segment was identified"
        if len(missing_segments) < len(SEGMENTS):
            message = f"segments were not identified: {', '.join(missing_segments)}"
        problems.append(Problem(ReasonCode.UNKNOWN_ORDER, message))
        is_unsearched &= codes != ReasonCode.UNKNOWN_ORDER
    for code in map(ReasonCode, dict.fromkeys(codes[is_unsearched])):
        is_affected = is_unsearched & (codes == code)
        totals_mm = {
            segment: lengths_mm[is_affected & (segments == segment)].sum() for segment in SEGMENTS
        }
        details = ", ".join(f"{name} {mm:.0f} mm" for name, mm in totals_mm.items() if mm)
        cause = _CAUSES.get(code, f"not searched ({code.value})")
        message = f"about {lengths_mm[is_affected].sum():.0f} mm of the colon is {cause}"
        problems.append(Problem(code, f"{message}: {details}" if details else message))
    return problems


def _get_reason_codes(centerline: pd.DataFrame) -> np.ndarray:
    codes = centerline["reason_code"].fillna("").to_numpy(str)
    return np.where(codes == "", ReasonCode.NOT_SEARCHED.value, codes)


def _compute_row_lengths(centerline: pd.DataFrame) -> np.ndarray:
    distances_mm = centerline["distance_mm"].to_numpy(float)
    midpoints_mm = (distances_mm[1:] + distances_mm[:-1]) / 2
    return np.diff(np.concatenate([distances_mm[:1], midpoints_mm, distances_mm[-1:]]))
