"""Validation of a user's own colon mask and candidate positions against the scan."""

from itertools import product

import numpy as np
from scipy.spatial import KDTree

from mtdist.colon.coarse import dilate_mask, erode_mask, find_indices
from mtdist.colon.fluid import TAGGED_ABOVE_HU
from mtdist.colon.gas import Gas
from mtdist.colon.sampling import SURFACE_HU, UNMEASURED_BELOW_HU
from mtdist.errors import InputError
from mtdist.imaging.volume import Geometry, Volume
from mtdist.schema import ReasonCode

MIN_MASK_OVERLAP = 0.5


def resample_mask(mask: Volume, grid: Geometry) -> np.ndarray:
    """Return the nonzero voxels of `mask` on `grid`, by nearest-neighbor interpolation."""
    padded = np.pad(np.asarray(mask.hu[:, :, :]) > 0, 1)
    indices = []
    for axis, size in enumerate(grid.shape):
        positions_mm = grid.origin_zyx_mm[axis] + np.arange(size) * grid.spacing_zyx_mm[axis]
        offsets_mm = positions_mm - mask.geometry.origin_zyx_mm[axis]
        index = np.rint(offsets_mm / mask.geometry.spacing_zyx_mm[axis]) + 1
        indices.append(np.clip(index, 0, padded.shape[axis] - 1).astype(int))
    lumen = padded[np.ix_(*indices)]
    if not lumen.any():
        message = "the colon mask is empty, or lies outside its scan"
        raise InputError(message, ReasonCode.MASK_MISMATCH)
    return lumen


def validate_mask(lumen: np.ndarray, coarse: Volume, gas: Gas) -> None:
    """Raise `InputError` unless the mask `lumen` lies on gas or tagged fluid inside the body."""
    is_gas = (coarse.hu < SURFACE_HU) & (coarse.hu >= UNMEASURED_BELOW_HU) & ~gas.outside
    is_content = is_gas | (coarse.hu > TAGGED_ABOVE_HU)
    # A mask may include the wall.
    core = erode_mask(lumen, 2)
    index = find_indices(core if core.any() else lumen)
    index = index[:: len(index) // 20_000 + 1]
    mirrored = np.subtract(lumen.shape, 1) - index
    overlap, *flipped_overlaps = (
        is_content[tuple(np.where(is_flipped, mirrored, index).T)].mean()
        for is_flipped in product((False, True), repeat=3)
    )
    fits_if_flipped = max(flipped_overlaps) > max(overlap + 0.1, 0.85)
    if overlap < MIN_MASK_OVERLAP or fits_if_flipped:
        hint = "it fits when flipped" if fits_if_flipped else "expected a mask of this scan's colon"
        raise InputError(
            f"the colon mask does not lie on the lumen: {overlap:.0%} of it is gas or tagged fluid "
            f"inside the body; {hint}",
            ReasonCode.MASK_MISMATCH,
        )


def validate_positions(
    positions_mm: np.ndarray, scan: Geometry, lumen: np.ndarray, grid: Geometry
) -> None:
    """Raise `InputError` if positions lie outside `scan`, or fit the wall of `lumen` as RAS."""
    hint = "positions are LPS, so RAS needs x and y negated"
    low, high = scan.bounds_mm
    is_outside = ~((positions_mm >= low) & (positions_mm <= high)).all(axis=1)
    if is_outside.any():
        position = positions_mm[is_outside][0].round(1).tolist()
        message = f"the candidate at {position} mm lies outside its scan; {hint}"
        raise InputError(message, ReasonCode.CANDIDATES_MISMATCH)
    if not len(positions_mm) or not lumen.any():
        return
    wall = KDTree(grid.to_mm(find_indices(dilate_mask(lumen) & ~lumen)), balanced_tree=False)
    lps_mm, ras_mm = (
        np.minimum(wall.query(positions_mm * signs)[0], 40).mean() for signs in (1, (-1, -1, 1))
    )
    # The center of a large lesion is up to 10 mm from the lumen, so a few positions prove less.
    if ras_mm < 10 and lps_mm > 2 * ras_mm + 2 + 6 / len(positions_mm):
        raise InputError(
            f"the candidates lie {lps_mm:.0f} mm from the colon's wall on average, but "
            f"{ras_mm:.0f} mm with x and y negated; {hint}",
            ReasonCode.CANDIDATES_MISMATCH,
        )
