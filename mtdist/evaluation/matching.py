"""Matching of marks to lesions by position, and validation of their coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtdist.errors import InputError
from mtdist.schema import POSITION_COLUMNS

MIN_DIAMETER_MM = 6.0
MIN_RADIUS_MM = 5.0
_RAS_TO_LPS = np.array([-1, -1, 1])
_RAS_P_VALUE = 1e-3
_MIN_SEARCH_EXTENT_MM = 100.0


@dataclass(frozen=True)
class Matches:
    """The result of `match_marks`. Rows are positions from 0, not index labels.

    Attributes
    ----------
    true : numpy.ndarray of bool
        Whether each mark hits a lesion of at least `min_diameter_mm`.
    false : numpy.ndarray of bool
        Whether each mark hits no lesion of any size.
    lesion : numpy.ndarray of int
        The nearest lesion that each mark hits, or -1. Lesions that count take precedence.
    hit_mark, hit_lesion : numpy.ndarray of int
        The row of the marks and the row of the truth of every hit.
    lesions : int
        The number of rows in the truth.
    """

    true: np.ndarray
    false: np.ndarray
    lesion: np.ndarray
    hit_mark: np.ndarray
    hit_lesion: np.ndarray
    lesions: int

    def best_scores(self, scores: ArrayLike) -> np.ndarray:
        """Return the highest score among each lesion's marks.

        Parameters
        ----------
        scores : array_like
            One value per mark.

        Returns
        -------
        numpy.ndarray
            One value per lesion; -inf for a lesion that no mark hits.
        """
        best = np.full(self.lesions, -np.inf)
        np.maximum.at(best, self.hit_lesion, np.asarray(scores, float)[self.hit_mark])
        return best


def match_marks(
    marks: pd.DataFrame,
    truth: pd.DataFrame,
    min_diameter_mm: float = MIN_DIAMETER_MM,
    min_radius_mm: float = MIN_RADIUS_MM,
) -> Matches:
    """Match each mark to the lesions of its scan that are closer than their hit radius.

    Parameters
    ----------
    marks : pandas.DataFrame
        Columns scan_id, x_mm, y_mm and z_mm.
    truth : pandas.DataFrame
        The same columns, and diameter_mm.
    min_diameter_mm : float
        A mark that hits only smaller lesions is neither true nor false.
    min_radius_mm : float
        A lesion's hit radius is the larger of this and half its diameter.

    Returns
    -------
    Matches

    Raises
    ------
    InputError
        If a parameter is negative or not finite.
    """
    for name, value in (("min_diameter_mm", min_diameter_mm), ("min_radius_mm", min_radius_mm)):
        if not 0 <= value < np.inf:
            raise InputError(f"`{name}` must be finite and >= 0, got {value}")
    mark, lesion, distance = _find_hits(marks, truth, _get_positions(truth), min_radius_mm)
    is_small = truth["diameter_mm"].to_numpy(float)[lesion] < min_diameter_mm
    order = np.lexsort((distance, is_small))
    hit_marks, first_hits = np.unique(mark[order], return_index=True)
    nearest = np.full(len(marks), -1)
    nearest[hit_marks] = lesion[order[first_hits]]
    is_true = np.zeros(len(marks), bool)
    is_true[mark[~is_small]] = True
    return Matches(is_true, nearest < 0, nearest, mark, lesion, len(truth))


def validate_coordinate_system(
    marks: pd.DataFrame,
    truth: pd.DataFrame,
    truth_name: str = "the truth",
    marks_name: str = "the findings",
) -> None:
    """Raise if one table is in RAS coordinates and the other in LPS.

    That is the case if negating x and y of the truth gains more than twice the lesions that it
    loses, and marks scattered at random would come as close with a probability under 0.001.

    Parameters
    ----------
    marks, truth : pandas.DataFrame
        As for `match_marks`. The marks may be unscored candidates.
    truth_name, marks_name : str
        The tables' names in the error message.

    Raises
    ------
    InputError
    """
    centers = _get_positions(truth)
    distances = np.full((2, len(truth)), np.inf)
    for nearest, points in zip(distances, (centers, centers * _RAS_TO_LPS), strict=True):
        _, lesion, distance = _find_hits(marks, truth, points, MIN_RADIUS_MM)
        np.minimum.at(nearest, lesion, distance)
    is_hit, is_negated_hit = np.isfinite(distances)
    is_gained = is_negated_hit & ~is_hit
    if is_gained.sum() <= 2 * (is_hit & ~is_negated_hit).sum():
        return

    from scipy.special import chdtrc  # would add 0.1 s to every command that reads a cohort

    scans = marks.groupby("scan_id")[POSITION_COLUMNS]
    extents = (scans.max() - scans.min()).clip(lower=_MIN_SEARCH_EXTENT_MM)
    density = (scans.size() / extents.prod(axis=1)).loc[truth["scan_id"][is_gained]].to_numpy()
    sphere_volume = 4 / 3 * np.pi * distances[1, is_gained].clip(min=1) ** 3
    # Fisher's method, with a p-value of 1 for each missed lesion that negating does not gain.
    statistic = -2 * np.log((density * sphere_volume).clip(max=1)).sum()
    if chdtrc(2 * (~is_hit).sum(), statistic) < _RAS_P_VALUE:
        raise InputError(
            f"{truth_name}: {is_hit.sum()} of {len(truth)} lesions are hit by {marks_name}, but "
            f"{is_negated_hit.sum()} would be with x and y negated. One of the two is in RAS "
            "coordinates; expected DICOM patient coordinates (LPS). Negate its x_mm and y_mm"
        )


def validate_truth_bounds(
    truth: pd.DataFrame, bounds_mm: Mapping[str, ArrayLike], name: str = "the truth"
) -> None:
    """Raise if a lesion lies entirely outside its scan.

    Parameters
    ----------
    truth : pandas.DataFrame
        As for `match_marks`.
    bounds_mm : mapping of str to array_like of shape (2, 3)
        The minimum and maximum corner of each scan whose extent is known.
    name : str
        The table's name in the error message.

    Raises
    ------
    InputError
    """
    truth = truth[truth["scan_id"].isin(list(bounds_mm))]
    corners = np.reshape([bounds_mm[scan_id] for scan_id in truth["scan_id"]], (-1, 2, 3))
    centers = _get_positions(truth)
    radius = truth[["diameter_mm"]].to_numpy(float) / 2

    def is_outside(points: np.ndarray) -> np.ndarray:
        return ((points < corners[:, 0] - radius) | (points > corners[:, 1] + radius)).any(1)

    is_invalid = is_outside(centers)
    if not is_invalid.any():
        return
    row = int(is_invalid.argmax())
    extent = ", ".join(
        f"{axis} {low:.0f} to {high:.0f}"
        for axis, low, high in zip("xyz", *corners[row], strict=True)
    )
    if is_outside(centers * _RAS_TO_LPS)[row]:
        hint = "Positions must be DICOM patient coordinates (LPS, not RAS or voxels) in mm"
    else:
        hint = "It would fit with x and y negated, so the positions may be RAS; they must be LPS"
    raise InputError(
        f"{name}, row {truth.index[row]}: the lesion at {tuple(centers[row].tolist())} "
        f"lies outside scan {truth['scan_id'].iloc[row]} ({extent} mm); {is_invalid.sum()} of "
        f"{len(truth)} lesions do. {hint}"
    )


def get_indices(ids: pd.Series, unique_ids: ArrayLike) -> np.ndarray:
    """Return the index of each id in `unique_ids`, or -1. Each distinct id is looked up once."""
    codes, distinct_ids = pd.factorize(ids, use_na_sentinel=False)
    return pd.Index(unique_ids).get_indexer(distinct_ids)[codes]


def _get_positions(table: pd.DataFrame) -> np.ndarray:
    return table[POSITION_COLUMNS].to_numpy(float)


def _find_hits(
    marks: pd.DataFrame, truth: pd.DataFrame, centers: np.ndarray, min_radius_mm: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the mark row, lesion row and distance of every hit on lesions at `centers`."""
    lesion_scan, scan_ids = pd.factorize(truth["scan_id"])
    mark_scan = get_indices(marks["scan_id"], scan_ids)
    points = _get_positions(marks)
    radius = np.maximum(truth["diameter_mm"].to_numpy(float) / 2, min_radius_mm)

    # Complex numbers sort by their real part first, so the marks of one scan within a range of z
    # are contiguous.
    order = np.flatnonzero(mark_scan >= 0)
    keys = mark_scan[order] + 1j * points[order, 2]
    key_order = np.argsort(keys)
    order, keys = order[key_order], keys[key_order]
    start = np.searchsorted(keys, lesion_scan + 1j * (centers[:, 2] - radius))
    count = np.searchsorted(keys, lesion_scan + 1j * (centers[:, 2] + radius), "right") - start
    lesion = np.repeat(np.arange(len(truth)), count)
    mark = order[np.arange(len(lesion)) + np.repeat(start - count.cumsum() + count, count)]
    distance = np.linalg.norm(points[mark] - centers[lesion], axis=1)
    is_hit = distance < radius[lesion]
    return mark[is_hit], lesion[is_hit], distance[is_hit]
