"""Maps of noise and of streaks, measured in the tissue of blocks of about 10 x 30 x 30 mm."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from mtdist._numeric.jit import jit
from mtdist.colon.coarse import describe_extent, dilate_mask
from mtdist.colon.sampling import SURFACE_HU
from mtdist.imaging.volume import Volume
from mtdist.schema import Problem, ReasonCode

MAX_NOISE_HU = 120
MAX_VARIATION_HU = 105
MAX_DARK_FRACTION = 0.07
MAX_EXTREME_FRACTION = 0.22  # the surface of a tagged pool gives about half of this
DARKER_THAN_FAT_HU = -200
MAX_TISSUE_HU = 300
METAL_ABOVE_HU = 2500
MIN_METAL_ML = 2.0  # more than surgical clips or the tip of a rectal tube
BLOCK_SHAPE = (4, 16, 16)  # in coarse voxels
MIN_SAMPLE_COUNT = 60
_BIN_HU, _BIN_COUNT = 8, 128
_DIRECTIONS_YX = ((0, 1), (1, 0), (1, 1), (1, -1))


@dataclass(frozen=True)
class ArtifactMaps:
    """Measurements for each block; 0 where it has too little tissue."""

    noise_hu: np.ndarray  # the standard deviation of single voxels
    is_directional: np.ndarray  # whether that differs much between directions
    variation_hu: np.ndarray  # that of coarse voxels, in the direction where it is largest
    dark_fraction: np.ndarray  # of tissue that is darker than fat, away from any gas
    extreme_fraction: np.ndarray  # of voxels as bright as bone beside voxels as dark as gas
    has_metal: np.ndarray  # whether the block's slices hold a prosthesis


def measure_artifacts(volume: Volume, coarse: Volume) -> ArtifactMaps:
    """Measure noise and streaks in the tissue of every block."""
    # The edges of gas, bone and tagged fluid would pass for artifacts.
    is_dark, is_bright = coarse.hu < SURFACE_HU, coarse.hu > MAX_TISSUE_HU
    near_dark = dilate_mask(is_dark, 2)
    is_tissue = ~(near_dark | dilate_mask(is_bright, 2))
    spacing = np.asarray(volume.geometry.spacing_zyx_mm)
    factors = np.rint(coarse.geometry.spacing_zyx_mm / spacing).astype(int)
    # Reconstruction correlates the noise of voxels that are less than about 2 mm apart.
    noise_hu = _measure_deviations(volume.hu, is_tissue, factors, int(factors[1:].max()))
    variation_hu = _measure_deviations(coarse.hu, is_tissue, np.ones(3, int), 1)

    block_size = np.prod(BLOCK_SHAPE)
    dark_counts = _count_in_blocks(is_tissue & (coarse.hu < DARKER_THAN_FAT_HU))
    metal_counts = _count_in_blocks(coarse.hu > METAL_ABOVE_HU).sum(axis=(1, 2), keepdims=True)
    metal_ml = ndimage.convolve1d(metal_counts, [1, 1, 1], 0) * coarse.geometry.voxel_mm3 / 1000
    return ArtifactMaps(
        noise_hu=np.median(noise_hu, axis=-1),
        is_directional=noise_hu.max(axis=-1) > 1.7 * noise_hu.min(axis=-1),
        variation_hu=variation_hu.max(axis=-1),
        dark_fraction=dark_counts / np.maximum(_count_in_blocks(is_tissue), block_size / 2),
        extreme_fraction=_count_in_blocks(is_bright & near_dark) / block_size,
        has_metal=metal_ml >= MIN_METAL_ML,
    )


def check_artifacts(
    volume: Volume, coarse: Volume, lumen: np.ndarray
) -> list[tuple[Problem, np.ndarray]]:
    """Return each problem of noise or streaks near `lumen`, with its mask on the coarse grid."""
    maps = measure_artifacts(volume, coarse)
    severity = np.max(
        [
            maps.noise_hu / MAX_NOISE_HU,
            maps.variation_hu / MAX_VARIATION_HU,
            maps.dark_fraction / MAX_DARK_FRACTION,
            maps.extreme_fraction / MAX_EXTREME_FRACTION,
        ],
        axis=0,
    )
    # Beside metal a weaker sign is enough, since its cause is known.
    is_affected = _remove_small_regions(severity > np.where(maps.has_metal, 0.8, 1))
    # The blocks of a slab share their rays, so the majority names the cause for all of them.
    is_like_noise = (maps.noise_hu > 0.6 * MAX_NOISE_HU) & ~maps.is_directional & ~maps.has_metal
    votes = (is_affected * np.where(is_like_noise, 1, -1)).sum(axis=(1, 2), keepdims=True)
    causes = {
        ReasonCode.NOISE: is_affected & (votes >= 0),
        ReasonCode.METAL: is_affected & (votes < 0),
    }

    # Noise or streaks may have hidden the whole lumen.
    has_lumen = _count_in_blocks(lumen) > 0 if lumen.any() else np.ones_like(is_affected)
    results = []
    for code, measured_blocks in causes.items():
        # Blocks within the lumen have no tissue to measure, so they take their neighbors' result.
        blocks = ndimage.binary_dilation(measured_blocks, np.ones((1, 3, 3)))
        if not (blocks & has_lumen).any():
            continue
        extent = describe_extent(_expand_blocks(blocks & has_lumen, lumen.shape), coarse.geometry)
        if code is ReasonCode.NOISE:
            level_hu = np.median(maps.noise_hu[measured_blocks & is_like_noise])
            message = f"noise of {level_hu:.0f} HU can hide polyps at {extent}"
        else:
            message = f"streaks, as from metal, cross the colon at {extent}"
        results.append((Problem(code, message), _expand_blocks(blocks, lumen.shape)))
    return results


def _remove_small_regions(blocks: np.ndarray) -> np.ndarray:
    """Keep what spans 3 blocks of a slab: artifacts follow whole rays, unlike bone or stool."""
    in_plane = np.zeros((3, 3, 3), bool)
    in_plane[1] = True
    labels, _ = ndimage.label(blocks, in_plane)
    return blocks & (np.bincount(labels.ravel()) >= 3)[labels]


def _count_in_blocks(mask: np.ndarray) -> np.ndarray:
    counts = np.zeros(-(-np.array(mask.shape) // BLOCK_SHAPE), np.int64)
    _add_block_counts(mask, counts)
    return counts


def _expand_blocks(blocks: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    for axis in (2, 1, 0):
        blocks = blocks.take(np.arange(shape[axis]) // BLOCK_SHAPE[axis], axis)
    return blocks


def _measure_deviations(
    hu: np.ndarray, is_tissue: np.ndarray, factors: np.ndarray, lag: int
) -> np.ndarray:
    """Estimate each block's standard deviation along four in-plane directions, robustly.

    Second differences cancel smooth anatomy, and their median ignores the edges of organs.
    """
    grid_shape = -(-np.array(is_tissue.shape) // BLOCK_SHAPE)
    histograms = np.zeros((*grid_shape, len(_DIRECTIONS_YX), _BIN_COUNT), np.int16)
    _add_second_differences(hu, is_tissue, factors, lag, histograms)
    is_measured = histograms[..., 0, :].sum(axis=-1) >= MIN_SAMPLE_COUNT
    cumulative = histograms[is_measured].cumsum(axis=-1, dtype=np.int16)
    median_bins = (cumulative < cumulative[..., -1:] // 2).sum(axis=-1) + 0.5
    deviations = np.zeros(histograms.shape[:-1])
    deviations[is_measured] = median_bins * _BIN_HU / (0.6745 * np.sqrt(6))
    return deviations


@jit
def _add_block_counts(mask: np.ndarray, counts: np.ndarray) -> None:
    depth, height, width = BLOCK_SHAPE
    for k in range(mask.shape[0]):
        for j in range(mask.shape[1]):
            for block in range(counts.shape[2]):
                total = 0
                for value in mask[k, j, block * width : (block + 1) * width]:
                    total += value
                counts[k // depth, j // height, block] += total


@jit
def _add_second_differences(
    hu: np.ndarray, is_tissue: np.ndarray, factors: np.ndarray, lag: int, histograms: np.ndarray
) -> None:
    depth, height, width = BLOCK_SHAPE
    for k in range(is_tissue.shape[0]):
        plane = hu[k * factors[0] + factors[0] // 2]
        for j in range(k % 2, is_tissue.shape[1], 2):
            for i in range(k // 2 % 2, is_tissue.shape[2], 2):
                y, x = j * factors[1], i * factors[2]
                is_inside = lag <= y < plane.shape[0] - lag and lag <= x < plane.shape[1] - lag
                if not (is_tissue[k, j, i] and is_inside):
                    continue
                for direction, (dy, dx) in enumerate(_DIRECTIONS_YX):
                    total = plane[y - lag * dy, x - lag * dx] + plane[y + lag * dy, x + lag * dx]
                    index = min(abs(total - 2 * plane[y, x]) // _BIN_HU, _BIN_COUNT - 1)
                    histograms[k // depth, j // height, i // width, direction, index] += 1
