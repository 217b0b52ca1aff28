"""The probability that two findings in different scans are the same structure."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.ndimage import gaussian_filter1d
from scipy.spatial.distance import cdist

from mtdist.anatomy.curves import normalize_vectors
from mtdist.anatomy.registration import Registration, stack_columns
from mtdist.schema import POSITION_COLUMNS

_MAX_OFFSET_MM = 80.0
# Scales of heavy-tailed distributions of the difference between two findings of one structure.
_OFFSET_MM = 6.0
_ANGLE = 0.8
_NORMAL_DIFFERENCE = 0.8
_LOG_DIAMETER = 0.15
_LOG_RANK = 0.45
_ATTENUATION = 0.35
# The same differences between unrelated findings.
_UNRELATED_LOG_DIAMETER = 0.55
_UNRELATED_ATTENUATION = 1.0
_RANK_OFFSET = 10.0  # the order of the best few findings of a scan is arbitrary
_PRIOR_ODDS = 10.0
_REFINEMENT_SCALES_MM = 30.0, 15.0, 8.0, 5.0
_NEIGHBORHOOD_MM = 25.0
_MIN_PAIRS_PER_MM = 0.003  # fewer pairs correct less than half of their offset
_PROPAGATION_STEPS = 6


@dataclass(frozen=True)
class WallPoints:
    """Findings in the frame of the reference centerline. NaN marks an unregistered finding."""

    distances_mm: np.ndarray
    tangents: np.ndarray
    directions: np.ndarray  # unit vectors from the centerline, perpendicular to the tangents
    normals: np.ndarray
    log_diameters: np.ndarray
    attenuations: np.ndarray
    ranks: np.ndarray
    colon_length_mm: float


def find_duplicates(findings: pd.DataFrame) -> np.ndarray:
    """Find, for each finding of one scan, the row of the best mark on the same lesion.

    Two marks are on one lesion if their spheres clearly overlap and they are on the same loop.
    Any other finding gets its own row.
    """
    labels = np.arange(len(findings))
    order = np.argsort(-findings["score"].to_numpy(float), kind="stable")
    rows = order[findings["marked"].to_numpy(bool)[order]]
    positions_mm = stack_columns(findings, POSITION_COLUMNS)[rows]
    diameters_mm = findings["diameter_mm"].to_numpy(float)[rows]
    distances_mm = findings["distance_mm"].to_numpy(float)[rows]
    limits_mm = np.maximum(
        np.maximum.outer(diameters_mm, diameters_mm) / 2,
        0.4 * np.add.outer(diameters_mm, diameters_mm),
    )
    is_same = cdist(positions_mm, positions_mm) < limits_mm
    is_same &= ~(np.abs(distances_mm[:, None] - distances_mm) > _MAX_OFFSET_MM)
    for index, better_index in np.argwhere(np.tril(is_same, -1)):
        if labels[rows[index]] == rows[index]:
            labels[rows[index]] = labels[rows[better_index]]
    return labels


def project_findings(findings: pd.DataFrame, registration: Registration) -> WallPoints:
    """Transform the findings of the moving scan to the frame of the reference centerline."""
    moving, reference = registration.moving, registration.reference
    moving_mm = findings["distance_mm"].to_numpy(float)
    distances_mm = registration.map_to_reference(moving_mm)
    moving_tangents = moving.compute_courses(moving_mm)
    tangents = reference.compute_courses(distances_mm)
    bisectors = normalize_vectors(moving_tangents + tangents)

    def rotate_vectors(vectors: np.ndarray) -> np.ndarray:
        # Two reflections give the smallest rotation from one tangent to the other.
        for axes in moving_tangents, bisectors:
            vectors = vectors - 2 * axes * np.vecdot(axes, vectors)[:, None]
        return vectors

    positions_mm = stack_columns(findings, POSITION_COLUMNS)
    offsets_mm = positions_mm - moving.interpolate_values(moving.positions_mm, moving_mm)
    axial_mm = np.vecdot(offsets_mm, moving.interpolate_values(moving.tangents, moving_mm))
    offsets_mm = rotate_vectors(offsets_mm)
    normals = stack_columns(findings, ["normal_x", "normal_y", "normal_z"])
    scores = np.nan_to_num(findings["score"].to_numpy(float), nan=-np.inf)
    return WallPoints(
        distances_mm + axial_mm,
        tangents,
        normalize_vectors(offsets_mm - np.vecdot(offsets_mm, tangents)[:, None] * tangents),
        rotate_vectors(normals),
        np.log(np.maximum(findings["diameter_mm"].to_numpy(float), 1)),
        2 * np.arcsinh(findings["mean_hu"].to_numpy(float) / 200),  # about HU / 100 for tissue
        np.searchsorted(np.sort(-scores), -scores, "right") + _RANK_OFFSET,
        reference.distances_mm[-1],
    )


def refine_registration(
    registration: Registration, reference_points: WallPoints, moving_points: WallPoints
) -> Registration:
    """Correct a registration by the offsets between findings that are probably one structure.

    The wall slides along the course of the colon, so only structures on the wall locate it well.
    Folds, diverticula and the valve serve as well as polyps.
    """
    rows, columns, odds = _compute_appearance_odds(reference_points, moving_points)
    moving_mm = moving_points.distances_mm[columns]
    offsets_mm = reference_points.distances_mm[rows] - moving_mm
    grid_mm = registration.reference.distances_mm
    step_mm = grid_mm[1] - grid_mm[0]
    cells = np.searchsorted(grid_mm[:-1], moving_mm)
    corrections_mm = np.zeros(len(grid_mm))
    for scale_mm in _REFINEMENT_SCALES_MM:
        densities = _compute_density(offsets_mm - corrections_mm[cells], scale_mm)
        weights = _compute_marginals(rows, columns, odds * densities) ** 2
        sums = [
            np.bincount(cells, values, len(grid_mm)) for values in (weights * offsets_mm, weights)
        ]
        total_mm, weight = gaussian_filter1d(
            np.array(sums, float), _NEIGHBORHOOD_MM / step_mm, mode="constant"
        )
        corrections_mm = total_mm / (weight + _MIN_PAIRS_PER_MM * step_mm)
    return registration.shift_warp(np.interp(registration.warp_mm, grid_mm, corrections_mm))


def compute_pair_probabilities(
    first: WallPoints, second: WallPoints
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List the indices of nearby findings of two scans, and the probability of each pair."""
    rows, columns, odds = _compute_appearance_odds(first, second)
    odds *= _compute_density(first.distances_mm[rows] - second.distances_mm[columns], _OFFSET_MM)
    return rows, columns, _compute_marginals(rows, columns, odds)


def _compute_appearance_odds(
    first: WallPoints, second: WallPoints
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """List nearby pairs with their odds, which lack the density of the offset along the colon."""
    is_near = np.abs(first.distances_mm[:, None] - second.distances_mm) < _MAX_OFFSET_MM
    rows, columns = np.nonzero(is_near)
    binormals = np.cross(first.tangents, first.directions)
    angles = np.arctan2(
        (binormals @ second.directions.T)[is_near],
        (first.directions @ second.directions.T)[is_near],
    )
    normal_differences = np.sqrt(np.maximum(2 - 2 * (first.normals @ second.normals.T)[is_near], 0))
    log_diameters = first.log_diameters[rows] - second.log_diameters[columns]
    attenuations = first.attenuations[rows] - second.attenuations[columns]
    first_ranks, second_ranks = first.ranks[rows], second.ranks[columns]
    ratios = [
        _compute_density(normal_differences, _NORMAL_DIFFERENCE)
        / _compute_density(_NORMAL_DIFFERENCE, _NORMAL_DIFFERENCE),
        _compute_density(log_diameters, _LOG_DIAMETER)
        / _compute_density(log_diameters, _UNRELATED_LOG_DIAMETER),
        _compute_density(attenuations, _ATTENUATION)
        / _compute_density(attenuations, _UNRELATED_ATTENUATION),
    ]
    odds = _PRIOR_ODDS * np.nan_to_num(ratios, nan=1).prod(axis=0)
    # A scan has one finding for each rank, anywhere on its wall.
    odds *= _compute_density(np.log(first_ranks / second_ranks), _LOG_RANK)
    odds *= 2 * np.pi * first.colon_length_mm / np.sqrt(first_ranks * second_ranks)
    return rows, columns, np.nan_to_num(odds * _compute_density(angles, _ANGLE))


def _compute_density(differences: np.ndarray | float, scale: float) -> np.ndarray:
    """Evaluate the density of Student's t distribution with 3 degrees of freedom."""
    return 2 / (np.pi * np.sqrt(3) * scale) / np.square(1 + np.square(differences / scale) / 3)


def _compute_marginals(rows: np.ndarray, columns: np.ndarray, odds: np.ndarray) -> np.ndarray:
    """Approximate each pair's probability in a one-to-one matching, by belief propagation.

    `odds` compares each pair with leaving both of its findings unpaired.
    """
    weights = odds
    for _ in range(_PROPAGATION_STEPS):
        messages = odds / (1 + (np.bincount(rows, weights)[rows] - weights))
        weights = odds / (1 + (np.bincount(columns, messages)[columns] - messages))
    return weights / (1 + np.bincount(rows, weights)[rows])
