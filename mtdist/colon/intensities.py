"""Validation of a volume's values against the Hounsfield units of air, fat and soft tissue."""

import numpy as np

from mtdist.colon.coarse import dilate_mask, erode_mask
from mtdist.colon.sampling import NON_GAS_ABOVE_HU, UNMEASURED_BELOW_HU
from mtdist.imaging.volume import Volume
from mtdist.schema import Problem, ReasonCode

AIR_RANGE_HU = (-1060, -905)
MIN_FAT_HU = -170  # fat is about -100 HU at 120 kVp, and -130 HU at 80 kVp
MIN_CEILING_HU = 1000  # a lower one merges tagged fluid and stool with what they cover


def has_noise(volume: Volume) -> bool:
    """Test whether values fluctuate between neighboring voxels, as in every acquired image.

    Only in such a volume are equal voxels evidence of clipping, blanking or projection.
    """
    slice_step, row_step, column_step = (max(size // 24, 1) for size in volume.geometry.shape)
    slices = volume.hu[::slice_step]
    # A projection or a repetition along one axis leaves no strict extremum along it.
    for lines in (slices[:, ::row_step], slices[:, :, ::column_step].swapaxes(1, 2)):
        slopes = np.sign(np.diff(lines.astype(np.int32)))
        if np.count_nonzero(slopes[..., 1:] * slopes[..., :-1] < 0) > 0.02 * slopes.size:
            return True
    return False


def check_intensities(volume: Volume, coarse: Volume, is_noisy: bool) -> list[Problem]:
    """Return a problem if the values are clipped, shifted or scaled."""
    cause = _describe_ceiling(volume) if is_noisy else None
    cause = cause or _describe_miscalibration(coarse)
    if cause is None:
        return []
    message = f"the intensities are not Hounsfield units: {cause}"
    return [Problem(ReasonCode.INVALID_INTENSITIES, message)]


def _describe_ceiling(volume: Volume) -> str | None:
    slice_step, row_step = (max(size // 48, 1) for size in volume.geometry.shape[:2])
    sample = volume.hu[::slice_step, ::row_step]
    ceiling = sample.max()
    # Noise leaves one or two voxels at the maximum; clipping leaves all the bone there.
    if ceiling < MIN_CEILING_HU and np.count_nonzero(sample == ceiling) > 20 + 1e-4 * sample.size:
        return f"they are clipped at {ceiling}, expected values up to {MIN_CEILING_HU} or more"
    return None


def _describe_miscalibration(coarse: Volume) -> str | None:
    step = 2 if coarse.hu.size > 100_000 else 1
    hu = np.ascontiguousarray(coarse.hu[::step, ::step, ::step])
    is_dense = hu > NON_GAS_ABOVE_HU
    is_gas = ~is_dense & (hu >= UNMEASURED_BELOW_HU)
    # Gas far from the body may be padding, and the brighter part of the rest is lung or an edge.
    gas = hu[is_gas & dilate_mask(is_dense, 4)]
    tissue = hu[erode_mask(is_dense)]
    if not len(tissue):
        return f"no region is above {NON_GAS_ABOVE_HU}, expected soft tissue at about 40"
    if not len(gas):
        return f"no region is below {NON_GAS_ABOVE_HU}, expected air at about -1000"
    air_hu = np.percentile(gas, 25)
    low_hu, high_hu = np.percentile(tissue, [15, 70])
    # Scatter brightens gas alone. An offset brightens fat by as much.
    is_offset = air_hu > -955 and low_hu > -65
    if is_offset or not AIR_RANGE_HU[0] <= air_hu <= AIR_RANGE_HU[1]:
        return f"air reads {air_hu:.0f}, expected about -1000"
    soft_tissue_fraction = np.mean((tissue > -10) & (tissue < 120))
    if low_hu < MIN_FAT_HU or high_hu > 200 or soft_tissue_fraction < 0.04:
        return f"most tissue reads {low_hu:.0f} to {high_hu:.0f}, expected about -100 to 50"
    return None
