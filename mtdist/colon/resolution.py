"""The resolution that a volume really has, whatever its grid, from profiles along each axis."""

import numpy as np

from mtdist.colon.sampling import NON_GAS_ABOVE_HU, SURFACE_HU
from mtdist.imaging.volume import Volume
from mtdist.schema import Problem, ReasonCode

MAX_VOXEL_MM = 3.2
MAX_EDGE_WIDTH_MM = 4.6  # between the widths that slices of 3 mm and of 5 mm give
MAX_INTERPOLATED_STEP_MM = 3.9
PROFILE_COUNT = 800  # per axis
AXIS_NAMES = ("z", "y", "x")
# 20% and 80% of the step from gas to the mean of fat and soft tissue.
_EDGE_FOOT_HU, _EDGE_SHOULDER_HU = -800, -220


def check_voxel_size(volume: Volume) -> list[Problem]:
    """Return a problem if the grid itself is too coarse."""
    voxel_mm = max(volume.geometry.spacing_zyx_mm)
    if voxel_mm <= MAX_VOXEL_MM:
        return []
    message = f"voxels of {voxel_mm:.1f} mm are too coarse, expected 3 mm or finer"
    return [Problem(ReasonCode.COARSE_VOXELS, message)]


def check_resampling(volume: Volume, coarse: Volume) -> list[Problem]:
    """Return a problem if a noisy volume is a projection, or is interpolated from coarse steps."""
    seeds = _select_seeds(volume, coarse, coarse.hu > NON_GAS_ABOVE_HU)
    repeat_fractions = []
    for axis, name in enumerate(AXIS_NAMES):
        profiles = _read_profiles(volume, seeds, axis)
        # A blank region is constant across profiles too, and is reported as such.
        others = np.roll(profiles, 1, axis=0)
        is_tissue = (np.minimum(profiles, others) > NON_GAS_ABOVE_HU) & (profiles != others)
        is_derived = _find_derived_planes(profiles, is_tissue)
        run_edges = np.flatnonzero(np.diff(is_derived, prepend=False, append=False))
        run_length = np.max(run_edges[1::2] - run_edges[::2], initial=0)
        step_mm = (run_length + 1) * volume.geometry.spacing_zyx_mm[axis]
        if run_length and step_mm > MAX_INTERPOLATED_STEP_MM:
            message = (
                f"the images are interpolated across steps of about {step_mm:.0f} mm along "
                f"{name}, expected 3 mm or finer"
            )
            return [Problem(ReasonCode.LOW_RESOLUTION, message)]
        is_counted = (is_tissue & ~is_derived)[:, 1:]
        repeat_count = np.count_nonzero(is_counted & (np.diff(profiles) == 0))
        repeat_fractions.append(repeat_count / max(int(is_counted.sum()), 1000))
    # Overlapping slabs share their extreme voxel, so its value repeats along one axis only.
    if max(repeat_fractions) > 0.15 + 2 * min(repeat_fractions):
        message = (
            "the images are a maximum or minimum intensity projection along "
            f"{AXIS_NAMES[np.argmax(repeat_fractions)]}, expected the reconstructed slices"
        )
        return [Problem(ReasonCode.PROJECTION, message)]
    return []


def check_edge_widths(volume: Volume, coarse: Volume, gas: np.ndarray) -> list[Problem]:
    """Return a problem if the wall around `gas`, a mask on the grid of `coarse`, is blurred."""
    widths_mm = measure_edge_widths(volume, coarse, gas)
    if widths_mm.max() <= MAX_EDGE_WIDTH_MM:
        return []
    message = (
        f"the resolution along {AXIS_NAMES[widths_mm.argmax()]} is too low: the wall is blurred "
        f"over {widths_mm.max():.1f} mm, expected at most {MAX_EDGE_WIDTH_MM} mm"
    )
    return [Problem(ReasonCode.LOW_RESOLUTION, message)]


def measure_edge_widths(volume: Volume, coarse: Volume, gas: np.ndarray) -> np.ndarray:
    """Measure the width in mm of the gas-tissue edge along z, y and x; 0 with too few edges.

    The wall is a step, so its profile is the edge response of the whole imaging chain. An oblique
    wall only widens it, so a low percentile is taken. A slab of thickness t gives about t.
    """
    seeds = _select_seeds(volume, coarse, gas)
    widths_mm = np.zeros(3)
    for axis, spacing_mm in enumerate(volume.geometry.spacing_zyx_mm):
        profiles, starts = _read_profiles(volume, seeds, axis), seeds[:, axis]
        radius = int(np.ceil(10 / spacing_mm))
        rises = np.concatenate(
            [
                _measure_rises(profiles, starts, radius),
                _measure_rises(profiles[:, ::-1], profiles.shape[1] - 1 - starts, radius),
            ]
        )
        if len(rises) >= 50:
            widths_mm[axis] = np.percentile(rises, 15) * spacing_mm / 0.6
    return widths_mm


def _select_seeds(volume: Volume, coarse: Volume, mask: np.ndarray) -> np.ndarray:
    """Return the indices in `volume` of up to PROFILE_COUNT voxels spread through a coarse mask."""
    flat_index = np.flatnonzero(mask)
    count = min(PROFILE_COUNT, len(flat_index))
    flat_index = np.random.default_rng(0).choice(flat_index, count, replace=False)
    positions_mm = coarse.geometry.to_mm(np.column_stack(np.unravel_index(flat_index, mask.shape)))
    return np.rint(volume.geometry.to_index(positions_mm)).astype(int)


def _read_profiles(volume: Volume, seeds: np.ndarray, axis: int) -> np.ndarray:
    first, second = np.delete(seeds, axis, axis=1).T
    return np.moveaxis(volume.hu, axis, -1)[first, second].astype(np.int32)


def _find_derived_planes(profiles: np.ndarray, is_counted: np.ndarray) -> np.ndarray:
    """Flag the planes that copy the previous one or are the mean of their two neighbors."""
    is_copy, is_mean = np.zeros((2, *profiles.shape), bool)
    is_copy[:, 1:] = np.diff(profiles) == 0
    is_mean[:, 1:-1] = np.abs(np.diff(profiles, 2)) <= 2  # allows for rounding to integers
    counts = is_counted.sum(axis=0)
    matches = np.maximum((is_copy & is_counted).sum(axis=0), (is_mean & is_counted).sum(axis=0))
    return (counts >= 100) & (matches > 0.97 * counts)


def _measure_rises(profiles: np.ndarray, starts: np.ndarray, radius: int) -> np.ndarray:
    """Return the 20% to 80% distance, in voxels, of the first edge after each start."""
    length = profiles.shape[1]
    is_wall = (profiles > SURFACE_HU) & (np.arange(length) > starts[:, None])
    index = is_wall.argmax(axis=1)[:, None] + np.arange(-radius, radius)
    windows = np.take_along_axis(profiles, index.clip(0, length - 1), axis=1)
    inward, outward = windows[:, radius::-1], windows[:, radius - 1 :]
    is_valid = (
        is_wall.any(axis=1)
        & (np.abs(inward[:, 1] + 1000) < 1000 + SURFACE_HU)  # gas, and not unmeasured
        & (inward.min(axis=1) < _EDGE_FOOT_HU)
        & (outward.max(axis=1) > _EDGE_SHOULDER_HU)
        # The step to tagged fluid is higher, so it would pass both levels sooner.
        & (outward[:, : radius // 2 + 2].max(axis=1) < 250)
    )
    to_foot = _find_crossings(-inward[is_valid], -_EDGE_FOOT_HU)
    to_shoulder = _find_crossings(outward[is_valid], _EDGE_SHOULDER_HU)
    return to_foot + to_shoulder - 1


def _find_crossings(profiles: np.ndarray, level: float) -> np.ndarray:
    """Return the fractional index where each profile, which starts below `level`, exceeds it."""
    rows, after = np.arange(len(profiles)), (profiles > level).argmax(axis=1)
    high, low = profiles[rows, after], profiles[rows, after - 1]
    return after - (high - level) / (high - low)
