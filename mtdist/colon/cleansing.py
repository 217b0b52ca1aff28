"""Electronic cleansing, which replaces tagged fluid and stool with gas."""

import numpy as np

from mtdist._numeric.jit import FAST_MATH, jit
from mtdist.colon.sampling import AIR_HU, TISSUE_HU, UNMEASURED_BELOW_HU, interpolate_point
from mtdist.imaging.volume import Volume

MARGIN_VOXELS = 6  # the radius of the neighborhood that cleansing reads


def cleanse_block(block: Volume, fluid_hu: float) -> np.ndarray:
    """Replace the tagged fluid of a block with gas.

    Unmeasured voxels read as soft tissue: they then close the lumen with a hollow corner, where
    gas would leave a cut edge that bulges like a polyp.

    Parameters
    ----------
    block : Volume
        Part of a scan. The outer `MARGIN_VOXELS` of the result are unreliable.
    fluid_hu : float
        The attenuation of the nearest pool, or 0 if no fluid is tagged.

    Returns
    -------
    ndarray of float32
        The cleansed HU.
    """
    hu = np.empty(block.hu.shape, np.float32)
    max_hu = _fill_unmeasured(np.ascontiguousarray(block.hu), hu)
    if fluid_hu > 0 and max_hu > TISSUE_HU + 0.5 * (fluid_hu - TISSUE_HU):
        step_voxels = np.maximum(1.0, 0.75 / np.asarray(block.geometry.spacing_zyx_mm))
        _remove_fluid(hu, _denoise_block(hu, block.geometry.spacing_zyx_mm), fluid_hu, step_voxels)
    return hu


@jit
def _fill_unmeasured(stored: np.ndarray, out: np.ndarray) -> int:
    source, target = stored.reshape(-1), out.reshape(-1)
    max_hu = -32768
    for n in range(len(source)):
        value = source[n]
        max_hu = max(max_hu, value)
        target[n] = TISSUE_HU if value < UNMEASURED_BELOW_HU else value
    return max_hu


def _denoise_block(hu: np.ndarray, spacing_mm: tuple[float, ...]) -> np.ndarray:
    # Fluid may be only 160 HU above tissue, so cleansing would multiply raw noise by six.
    for stride, spacing in zip(hu.strides, spacing_mm, strict=True):
        out = np.empty_like(hu)
        weight = np.float32(min(0.25, 0.16 / spacing**2))
        _blur_neighbors(hu.reshape(-1), stride // hu.itemsize, weight, out.reshape(-1))
        hu = out
    return hu


@jit(fastmath=FAST_MATH)
def _blur_neighbors(flat: np.ndarray, stride: int, weight: float, out: np.ndarray) -> None:
    # Rows wrap into each other at the block's faces, which lie in the margin that callers discard.
    for n in range(min(stride, len(flat))):
        out[n], out[len(flat) - 1 - n] = flat[n], flat[len(flat) - 1 - n]
    before, value, after, target = flat, flat[stride:], flat[2 * stride :], out[stride:]
    for n in range(len(after)):
        target[n] = value[n] + weight * (before[n] + after[n] - value[n] - value[n])


@jit(fastmath=FAST_MATH)
def _compute_ramp(value: float, low: float, high: float) -> float:
    return min(max((value - low) / (high - low), 0.0), 1.0)


@jit(fastmath=FAST_MATH)
def _remove_fluid(hu: np.ndarray, smooth: np.ndarray, fluid_hu: float, step: np.ndarray) -> None:
    """Cleanse `hu` in place, identifying the two materials at each edge along its gradient.

    Between tissue and fluid, HU gives the fraction of fluid. Between gas and fluid the values
    pass through those of tissue although there is none, so the voxel becomes gas.
    """
    contrast = fluid_hu - TISSUE_HU
    low, high = TISSUE_HU + 0.22 * contrast, TISSUE_HU + 0.75 * contrast
    certain_tag_hu = TISSUE_HU + max(0.55 * contrast, 110.0)
    nz, ny, nx = hu.shape
    for k in range(1, nz - 1):
        for j in range(1, ny - 1):
            for i in range(1, nx - 1):
                value = smooth[k, j, i]
                if value >= high:
                    hu[k, j, i] = AIR_HU
                    continue
                if value < -950:
                    continue
                gz = smooth[k + 1, j, i] - smooth[k - 1, j, i]
                gy = smooth[k, j + 1, i] - smooth[k, j - 1, i]
                gx = smooth[k, j, i + 1] - smooth[k, j, i - 1]
                squared = gz * gz + gy * gy + gx * gx
                if value < low and squared < 160.0**2:
                    continue
                scale = 1.0 / np.sqrt(squared + 1.0)
                gz, gy, gx = gz * scale * step[0], gy * scale * step[1], gx * scale * step[2]
                max_ahead = min_behind = value
                for n in range(1, 5):
                    max_ahead = max(
                        max_ahead, interpolate_point(smooth, k + n * gz, j + n * gy, i + n * gx)
                    )
                tagged = _compute_ramp(
                    max_ahead, TISSUE_HU + 0.6 * (certain_tag_hu - TISSUE_HU), certain_tag_hu
                )
                if tagged == 0:
                    continue
                for n in range(1, 4):
                    min_behind = min(
                        min_behind, interpolate_point(smooth, k - n * gz, j - n * gy, i - n * gx)
                    )
                removed_fraction = tagged * max(
                    _compute_ramp(value, low, high), _compute_ramp(-min_behind, 250.0, 550.0)
                )
                tissue_hu = hu[k, j, i] + tagged * (min(value, TISSUE_HU) - hu[k, j, i])
                hu[k, j, i] = tissue_hu + removed_fraction * (AIR_HU - tissue_hu)
