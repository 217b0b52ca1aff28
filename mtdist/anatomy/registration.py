"""Registration of two centerlines of one colon by dynamic time warping."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from mtdist._numeric.jit import jit
from mtdist.anatomy.curves import normalize_vectors
from mtdist.schema import POSITION_COLUMNS

_SAMPLE_STEP_MM = 4.0
_MIN_LENGTH_MM = 20.0
_TANGENT_SIGMA_MM = 8.0
_COURSE_SIGMA_MM = 15.0
# Scales of the differences between two positions at one point of the colon.
_DISPLACEMENT_MM = 60.0
_LOG_RADIUS = 0.08
_RADIUS_WEIGHT = 0.8
_RADIUS_TREND_MM = 25.0  # distension changes the radius over longer stretches than folds do
# Costs of one sample: where a shape is unknown, and where the other centerline does not advance.
_UNKNOWN_SHAPE_COST = 0.9
_STRETCH_COST = 1.2
_GAP_STRETCH_COST = 0.3
_WARP_SIGMA_MM = 10.0
_MAX_MEDIAN_RESIDUAL_MM = 60.0


@dataclass(frozen=True)
class SampledCenterline:
    """A centerline at equal steps, with its tangents."""

    distances_mm: np.ndarray
    positions_mm: np.ndarray
    tangents: np.ndarray
    radii_mm: np.ndarray  # 0 where the position is estimated

    def interpolate_values(self, values: np.ndarray, distances_mm: np.ndarray) -> np.ndarray:
        """Interpolate an array with one row for each sample at `distances_mm`."""
        return np.column_stack([np.interp(distances_mm, self.distances_mm, v) for v in values.T])

    def compute_courses(self, distances_mm: np.ndarray) -> np.ndarray:
        """Compute smoothed tangents, which change little with an error in `distances_mm`."""
        courses = _smooth_samples(self.tangents, _COURSE_SIGMA_MM)
        return normalize_vectors(self.interpolate_values(courses, distances_mm))


@dataclass(frozen=True)
class Registration:
    """A monotonic map between the distances along two centerlines."""

    reference: SampledCenterline
    moving: SampledCenterline
    warp_mm: np.ndarray  # the distance along `reference` of each sample of `moving`

    def map_to_reference(self, distances_mm: np.ndarray) -> np.ndarray:
        """Convert distances along `moving` to distances along `reference`."""
        return np.interp(distances_mm, self.moving.distances_mm, self.warp_mm)

    def map_from_reference(self, distances_mm: np.ndarray) -> np.ndarray:
        """Convert distances along `reference` to distances along `moving`."""
        return np.interp(distances_mm, self.warp_mm, self.moving.distances_mm)

    def shift_warp(self, offsets_mm: np.ndarray) -> "Registration":
        """Add an offset to each sample, keeping the map monotonic and within `reference`."""
        warp_mm = np.clip(self.warp_mm + offsets_mm, *self.reference.distances_mm[[0, -1]])
        return Registration(self.reference, self.moving, np.maximum.accumulate(warp_mm))


def stack_columns(table: pd.DataFrame, columns: list[str]) -> np.ndarray:
    """Copy columns into a float array, several times faster than `table[columns]` does."""
    return np.column_stack([table[column].to_numpy(float) for column in columns])


def sample_centerline(centerline: pd.DataFrame) -> SampledCenterline | None:
    """Resample a centerline table, or return None if it is too short or its order is unknown."""
    if len(centerline) < 2 or not (centerline["segment"].fillna("") != "").any():
        return None
    values = stack_columns(centerline, ["distance_mm", *POSITION_COLUMNS, "radius_mm"])
    row_distances_mm = values[:, 0]
    length_mm = row_distances_mm[-1] - row_distances_mm[0]
    is_valid = np.isfinite(values).all() and (np.diff(row_distances_mm) >= 0).all()
    if not is_valid or length_mm < _MIN_LENGTH_MM:
        return None
    sample_count = round(length_mm / _SAMPLE_STEP_MM) + 1
    distances_mm = np.linspace(row_distances_mm[0], row_distances_mm[-1], sample_count)
    samples = np.column_stack([np.interp(distances_mm, row_distances_mm, v) for v in values.T[1:]])
    derivatives = _smooth_samples(np.gradient(samples[:, :3], axis=0), _TANGENT_SIGMA_MM)
    return SampledCenterline(
        distances_mm, samples[:, :3], normalize_vectors(derivatives), samples[:, 3]
    )


def register_centerlines(
    reference: SampledCenterline, moving: SampledCenterline
) -> Registration | None:
    """Find the distance along `reference` of each sample of `moving`.

    Parameters
    ----------
    reference, moving : SampledCenterline
        Two centerlines from the rectum to the cecum, in patient coordinates with any origins.

    Returns
    -------
    Registration or None
        None if the two curves do not have a similar course.
    """
    is_moving_open, is_reference_open = moving.radii_mm > 0, reference.radii_mm > 0
    shift_mm = _compute_center(reference) - _compute_center(moving)
    separations_mm = cdist(moving.positions_mm + shift_mm, reference.positions_mm)
    radius_differences = np.subtract.outer(*map(_compute_radius_profile, (moving, reference)))
    costs = _RADIUS_WEIGHT * np.minimum(np.abs(radius_differences), 2)
    costs += np.minimum(1 - moving.tangents @ reference.tangents.T, 1)
    costs[~is_moving_open] = costs[:, ~is_reference_open] = _UNKNOWN_SHAPE_COST
    costs += np.minimum(separations_mm / _DISPLACEMENT_MM, 3)
    indices = _find_warp(costs, is_moving_open, is_reference_open)
    distances_mm = np.interp(indices, np.arange(costs.shape[1]), reference.distances_mm)
    matches_mm = reference.interpolate_values(reference.positions_mm, distances_mm)
    displacements_mm = matches_mm - moving.positions_mm
    residuals_mm = np.linalg.norm(displacements_mm - np.median(displacements_mm, axis=0), axis=1)
    if np.median(residuals_mm) > _MAX_MEDIAN_RESIDUAL_MM:
        return None
    offsets_mm = _smooth_samples(distances_mm - moving.distances_mm, _WARP_SIGMA_MM)
    return Registration(reference, moving, moving.distances_mm).shift_warp(offsets_mm)


def _smooth_samples(values: np.ndarray, sigma_mm: float) -> np.ndarray:
    return gaussian_filter1d(values, sigma_mm / _SAMPLE_STEP_MM, axis=0, mode="nearest")


def _compute_center(centerline: SampledCenterline) -> np.ndarray:
    """Compute the center of the colon's extent, which a missing loop moves less than the mean."""
    return np.percentile(centerline.positions_mm, [5, 95], axis=0).mean(axis=0)


def _compute_radius_profile(centerline: SampledCenterline) -> np.ndarray:
    """Compute the local variation of the radius, which does not depend on the distension."""
    log_radii = np.log(np.maximum(centerline.radii_mm, 3))
    return (log_radii - _smooth_samples(log_radii, _RADIUS_TREND_MM)) / _LOG_RADIUS


@jit
def _compute_side_cost(cost: float, is_open: bool, is_other_open: bool) -> float:
    """Compute the cost of advancing on one centerline only. A gap's length is only an estimate."""
    if not is_open:
        return _GAP_STRETCH_COST
    return 0.5 * cost + (1.0 if is_other_open else 0.5) * _STRETCH_COST


@jit
def _find_warp(
    costs: np.ndarray, is_row_open: np.ndarray, is_column_open: np.ndarray
) -> np.ndarray:
    """Find the cheapest monotonic path between two corners, as the mean column of each row."""
    row_count, column_count = costs.shape
    totals = np.full((row_count + 1, column_count + 1), np.inf)
    totals[0, 0] = 0
    steps = np.zeros(costs.shape, np.int8)
    for i in range(row_count):
        for j in range(column_count):
            total = totals[i, j] + costs[i, j]
            side_cost = _compute_side_cost(costs[i, j], is_row_open[i], is_column_open[j])
            if totals[i, j + 1] + side_cost < total:
                total, steps[i, j] = totals[i, j + 1] + side_cost, 1
            side_cost = _compute_side_cost(costs[i, j], is_column_open[j], is_row_open[i])
            if totals[i + 1, j] + side_cost < total:
                total, steps[i, j] = totals[i + 1, j] + side_cost, 2
            totals[i + 1, j + 1] = total
    sums, counts = np.zeros(row_count), np.zeros(row_count)
    i, j = row_count - 1, column_count - 1
    while i >= 0 and j >= 0:
        sums[i] += j
        counts[i] += 1
        step = steps[i, j]
        i -= step != 2
        j -= step != 1
    return sums / counts
