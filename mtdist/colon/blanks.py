"""Regions that hold a fill value in place of measurements: blank slices, padding and cutouts."""

import numpy as np

from mtdist.colon.coarse import dilate_mask, label_components, select_components
from mtdist.colon.fluid import TAGGED_ABOVE_HU
from mtdist.colon.sampling import UNMEASURED_BELOW_HU
from mtdist.imaging.volume import Volume

MIN_CUTOUT_ML = 2.0


def find_blank_slices(volume: Volume, coarse: Volume) -> np.ndarray:
    """Flag the slices of `coarse` that include a slice whose measured voxels are all equal."""
    factor = round(coarse.geometry.spacing_zyx_mm[0] / volume.geometry.spacing_zyx_mm[0])
    sample = volume.hu[: factor * len(coarse.hu), ::16, ::4]
    is_blank = _is_constant(sample)
    for index in np.flatnonzero(is_blank):
        is_blank[index] = _is_constant(volume.hu[index : index + 1])[0]
    return is_blank.reshape(-1, factor).max(axis=1)


def find_constant_regions(coarse: Volume) -> tuple[np.ndarray, np.ndarray]:
    """Return masks of the constant regions of a noisy volume: padding, and cutouts.

    Padding reaches a side of the image, and a cutout does not. A bright cutout is not returned,
    because metal and dense contrast saturate.
    """
    hu = coarse.hu
    # A core voxel is the center of 5 x 5 equal ones in its slice.
    is_equal = (hu[:, 1:, 1:] == hu[:, :-1, 1:]) & (hu[:, 1:, 1:] == hu[:, 1:, :-1])
    is_equal &= hu[:, 1:, 1:] >= UNMEASURED_BELOW_HU
    for _ in range(3):
        is_equal = is_equal[:, 1:] & is_equal[:, :-1]
        is_equal = is_equal[:, :, 1:] & is_equal[:, :, :-1]
    core = np.zeros(hu.shape, bool)
    core[:, 2:-2, 2:-2] = is_equal
    if not core.any():
        return core, core
    labels, sizes = label_components(core)
    is_padding = np.zeros(len(sizes), bool)
    is_padding[labels[:, [2, -3]]] = is_padding[labels[:, :, [2, -3]]] = True
    is_large = sizes * coarse.geometry.voxel_mm3 / 1000 >= MIN_CUTOUT_ML
    padding = select_components(labels, core, is_padding & is_large)
    cutouts = select_components(labels, core & (hu < TAGGED_ABOVE_HU), ~is_padding & is_large)
    return _restore_rim(padding, hu), _restore_rim(cutouts, hu)


def _is_constant(slices: np.ndarray) -> np.ndarray:
    is_measured = slices >= UNMEASURED_BELOW_HU
    return slices.min(axis=(1, 2), where=is_measured, initial=2**15 - 1) == slices.max(axis=(1, 2))


def _restore_rim(core: np.ndarray, hu: np.ndarray) -> np.ndarray:
    if not core.any():
        return core
    fill_values = np.unique(hu[core][::50])
    return dilate_mask(core, 4, within=np.isin(hu, fill_values, kind="sort"))
