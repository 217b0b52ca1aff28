"""Measurement of a scan's blur and noise, so that an implanted polyp matches them."""

from collections.abc import Callable

import numpy as np
from numpy.random import Generator
from scipy import ndimage
from scipy.special import ndtri

from mtdist.colon.sampling import AIR_HU, SURFACE_HU, TISSUE_HU, UNMEASURED_BELOW_HU
from mtdist.imaging.volume import Volume


def measure_blur(blocks: list[Volume]) -> np.ndarray:
    """Measure the Gaussian blur of gas-tissue edges, as standard deviations in mm (z, y, x).

    The largest differences between neighboring voxels come from edges perpendicular to the axis.
    """
    spacing = np.asarray(blocks[0].geometry.spacing_zyx_mm)
    blur = 0.6 * spacing  # where too few edges face an axis
    for axis in range(3):
        steps = []
        for block in blocks:
            hu = np.moveaxis(block.hu, axis, 0).astype(np.float32)
            low, high = np.minimum(hu[:-1], hu[1:]), np.maximum(hu[:-1], hu[1:])
            # Tagged fluid would make the edge look steeper than it is.
            is_untagged = ndimage.maximum_filter1d(high, 7, 0) < 200
            is_edge = (low < SURFACE_HU) & (high > SURFACE_HU) & (low > UNMEASURED_BELOW_HU)
            # Noise on a wall parallel to this axis also crosses the threshold, in small steps.
            steps.append((high - low)[is_untagged & is_edge & (high - low > 200)])
        if len(edge_steps := np.concatenate(steps)) >= 100:
            fraction = min(np.percentile(edge_steps, 95) / (TISSUE_HU - AIR_HU), 0.92)
            blur[axis] = spacing[axis] / (2 * ndtri((1 + fraction) / 2))
    return blur


def make_noise_sampler(block: Volume, rng: Generator) -> Callable[[tuple[int, ...]], np.ndarray]:
    """Make a sampler of noise with the variance and correlation of the block's soft tissue."""
    hu = block.hu.astype(np.float32)
    smooth = ndimage.uniform_filter(hu, (3, 5, 5))
    local_range = ndimage.maximum_filter(smooth, 5) - ndimage.minimum_filter(smooth, 5)
    tissue = np.abs(smooth) < 200
    is_uniform = tissue & (
        local_range <= (np.percentile(local_range[tissue], 30) if tissue.any() else 0)
    )

    def measure_semivariance(axis: int, lag: int) -> float:
        values, mask = np.moveaxis(hu, axis, 0), np.moveaxis(is_uniform, axis, 0)
        differences = (values[lag:] - values[:-lag])[mask[lag:] & mask[:-lag]]
        return float(np.mean(differences**2)) / 2 if len(differences) else 0.0

    total = (measure_semivariance(1, 4) + measure_semivariance(2, 4)) / 2
    correlations = [
        np.clip(1 - measure_semivariance(axis, 1) / max(total, 1e-6), 0, 0.9) for axis in range(3)
    ]

    def sample_noise(shape: tuple[int, ...]) -> np.ndarray:
        values = rng.standard_normal(np.add(shape, 8), np.float32)
        for axis, correlation in enumerate(correlations):
            values = ndimage.correlate1d(values, _make_noise_kernel(correlation), axis)
        return np.sqrt(total) * values[4:-4, 4:-4, 4:-4]

    return sample_noise


def _make_noise_kernel(correlation: float) -> np.ndarray:
    """Make the unit-energy Gaussian kernel that gives white noise this lag-1 correlation."""
    kernels = np.exp(-0.5 * (np.arange(-4, 5) / np.linspace(0.25, 1.7, 60)[:, None]) ** 2)
    kernels /= np.linalg.norm(kernels, axis=1, keepdims=True)
    return kernels[np.abs((kernels[:, 1:] * kernels[:, :-1]).sum(1) - correlation).argmin()]
