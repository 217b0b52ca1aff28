"""Collapsed stretches of the colon, selected once per patient for both positions."""

from collections.abc import Sequence
from numbers import Integral

import numpy as np
from numpy.random import Generator

from mtdist.errors import InputError

# A count for each position, or (start_fraction, length_mm) pairs for both positions.
Collapses = int | Sequence[tuple[float, float]] | None

COLLAPSED_RADIUS_MM = 2.5  # a lumen with a smaller radius is collapsed
_CLOSED_RADIUS_MM = -1.5  # negative, so that the wall's roughness opens no gas pockets
_TAPER_SLOPE = 0.7
_MIN_LENGTH_MM = 20.0
_MIN_GAP_MM = 45.0


def draw_radius_limits(
    rng: Generator, distance_mm: np.ndarray, collapses: int | Sequence[tuple[float, float]]
) -> np.ndarray:
    """Draw the maximum radius of each ring, with one row for each of the two positions."""
    total_mm = distance_mm[-1]
    if isinstance(collapses, int | Integral):
        intervals = rng.permutation(_draw_intervals(rng, total_mm, int(collapses)))
        by_position = [intervals[::2], intervals[1::2]]
    else:
        intervals = np.reshape([(start * total_mm, length) for start, length in collapses], (-1, 2))
        by_position = [intervals, intervals]
    limits = np.full((2, len(distance_mm)), np.inf)
    for limit, intervals in zip(limits, by_position, strict=True):
        for start_mm, length_mm in intervals:
            outside_mm = np.abs(distance_mm - start_mm - length_mm / 2) - length_mm / 2
            np.minimum(limit, COLLAPSED_RADIUS_MM + _TAPER_SLOPE * outside_mm, out=limit)
    return np.maximum(limits, _CLOSED_RADIUS_MM)


def draw_screening_radius_limits(rng: Generator, distance_mm: np.ndarray) -> np.ndarray:
    """Draw the limits of a screening exam, where a quarter of the scans have a collapse."""
    limits = np.full((2, len(distance_mm)), np.inf)
    for limit in limits:
        for probability, min_radius_mm in (0.25, _CLOSED_RADIUS_MM), (0.15, rng.uniform(7, 10)):
            # Collapse and spasm are most frequent in the sigmoid and descending colon.
            stretch = rng.triangular(0.08, 0.18, 0.78), rng.uniform(30, 120)
            if rng.random() < probability:
                profile = draw_radius_limits(rng, distance_mm, [stretch])[0]
                np.minimum(limit, np.maximum(profile, min_radius_mm), out=limit)
    return limits


def _draw_intervals(rng: Generator, total_mm: float, count: int) -> np.ndarray:
    """Draw `2 * count` disjoint (start_mm, length_mm) rows between the rectum and the valve."""
    if count == 0:
        return np.empty((0, 2))
    first_mm = max(0.08 * total_mm, 70)
    available_mm = total_mm - first_mm - 110 - (2 * count - 1) * _MIN_GAP_MM
    spare_mm = available_mm - 2 * count * _MIN_LENGTH_MM
    if spare_mm < 0:
        raise InputError(f"`collapses` must fit in a colon of {total_mm:.0f} mm, got {count}")
    extra_mm = rng.uniform(10, 100, 2 * count)
    lengths = _MIN_LENGTH_MM + extra_mm * min(0.6 * spare_mm / extra_mm.sum(), 1)
    offsets = np.sort(rng.uniform(0, available_mm - lengths.sum(), 2 * count))
    starts = first_mm + offsets + np.cumsum(lengths + _MIN_GAP_MM) - lengths - _MIN_GAP_MM
    return np.column_stack([starts, lengths])


def apply_radius_limit(rings: np.ndarray, radius_limit: np.ndarray) -> None:
    """Narrow the rings in place, and thicken their wall in proportion."""
    radius = np.minimum(rings["radius"], radius_limit)
    contraction = np.clip(1 - radius / rings["radius"], 0, 1)
    rings["wall_mm"] = np.minimum(rings["wall_mm"] + 4.5 * contraction, 7)
    rings["radius"] = radius
