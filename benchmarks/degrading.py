"""Scans made worse: by an ordinary protocol, or by damage that can hide a polyp."""

import numpy as np
from scipy import ndimage

from mtdist.colon.sampling import UNMEASURED_BELOW_HU
from mtdist.imaging.volume import NOT_SCANNED, Geometry, Volume


def degrade_volume(volume, rng, slice_count=3, noise_hu=50, scatter_hu=40):
    """Average groups of `slice_count` slices, add noise, and brighten gas by `scatter_hu`."""
    group_count = len(volume.hu) // slice_count
    groups = volume.hu[: group_count * slice_count].reshape(-1, slice_count, *volume.hu.shape[1:])
    hu = groups.mean(axis=1, dtype=np.float32)
    noise = _make_noise(rng, hu.shape, noise_hu, 0.6)
    degraded = np.maximum(hu * (1 - scatter_hu / 1000) + noise, -1024)
    hu = np.where(hu < UNMEASURED_BELOW_HU, hu, degraded).astype(np.int16)
    (step, *pixel), (first, *corner) = volume.geometry.spacing_zyx_mm, volume.geometry.origin_zyx_mm
    origin = (first + step * (slice_count - 1) / 2, *corner)
    return Volume(hu, Geometry(hu.shape, (step * slice_count, *pixel), origin))


def replace_values(volume, hu):
    """Return the volume with new values in a scanner's range. Unmeasured voxels stay so."""
    hu = np.rint(np.clip(hu, -1024, 3071)).astype(np.int16)
    return Volume(np.where(volume.hu < UNMEASURED_BELOW_HU, volume.hu, hu), volume.geometry)


def add_noise(volume, rng, noise_hu, correlation_voxels=0.0, weights=1.0):
    """Add Gaussian noise that is correlated within slices, and scaled by `weights`."""
    noise = _make_noise(rng, volume.hu.shape, noise_hu, correlation_voxels)
    return replace_values(volume, volume.hu + weights * noise)


def add_streaks(volume, rng, source_mm, amplitude_hu, ray_count=40, has_metal=True):
    """Add bright and dark rays around `source_mm`, in the slices within 25 mm of it."""
    z, y, x = _get_offsets_mm(volume, source_mm)
    radius, angle = np.hypot(x, y), np.arctan2(y, x)
    frequencies = rng.integers(ray_count // 2, ray_count * 3 // 2, 6)
    rays = sum(np.sin(frequency * angle + rng.uniform(0, 7)) for frequency in frequencies)
    streaks = (amplitude_hu * rays / np.sqrt(3) / (1 + radius / 80)).astype(np.float32)
    streaks += np.float32(5000 * has_metal) * (radius < 10)
    return replace_values(volume, volume.hu + streaks * (np.abs(z) < 25))


def resample_thick_slices(volume, step_mm, axis=0, order=1):
    """Average slabs of `step_mm` along an axis, and interpolate them onto the original grid."""
    ratio = step_mm / volume.geometry.spacing_zyx_mm[axis]
    size = volume.hu.shape[axis]
    slab_centers = (np.arange(int(size / ratio)) + 0.5) * ratio - 0.5
    averaging = np.clip(ratio / 2 + 0.5 - np.abs(np.arange(size) - slab_centers[:, None]), 0, 1)
    index = [(np.arange(size) + 0.5) / ratio - 0.5]
    interpolation = [
        ndimage.map_coordinates(unit, index, order=order, mode="nearest")
        for unit in np.eye(len(slab_centers))
    ]
    matrix = (np.transpose(interpolation) @ averaging / ratio).astype(np.float32)
    hu = np.tensordot(matrix, np.maximum(volume.hu, -1024), (1, axis))
    return replace_values(volume, np.moveaxis(hu, 0, axis))


def project_slabs(volume, thickness_mm, is_maximum, axis=0):
    """Replace each slice by the maximum or minimum of the slab around it."""
    size = max(round(thickness_mm / volume.geometry.spacing_zyx_mm[axis]), 2)
    project = ndimage.maximum_filter1d if is_maximum else ndimage.minimum_filter1d
    return Volume(project(volume.hu, size, axis), volume.geometry)


def _damage_by_cropping(volume, rng, target_mm):
    start, stop = np.zeros(3, int), np.array(volume.hu.shape)
    axis = rng.integers(3)
    index = volume.geometry.to_index(target_mm + rng.normal(0, 10, 3))[axis]
    (start if index < stop[axis] / 2 else stop)[axis] = np.clip(index, 1, stop[axis] - 1)
    return volume.block(start, stop)


def _damage_by_blanking(volume, rng, target_mm):
    z, y, x = _get_offsets_mm(volume, target_mm)
    center_mm = volume.geometry.bounds_mm.mean(axis=0)
    offset_x, offset_y, offset_z = target_mm - center_mm
    half_mm = rng.uniform(12, 25)
    regions = (
        np.abs(z) < rng.uniform(2, 15),
        z * np.sign(offset_z) > -half_mm,
        (np.abs(z) < half_mm) & (np.abs(y) < half_mm) & (np.abs(x) < half_mm),
        np.hypot(x + offset_x, y + offset_y) > max(np.hypot(offset_x, offset_y) - 5, 40),
    )
    fill_value = np.int16(rng.choice([0, -1000, -1024, -2048, NOT_SCANNED]))
    return Volume(np.where(regions[rng.integers(4)], fill_value, volume.hu), volume.geometry)


def _damage_intensities(volume, rng, target_mm):
    match rng.integers(4):
        case 0:
            hu = np.minimum(volume.hu, rng.uniform(-400, 400))
        case 1:
            hu = np.maximum(volume.hu, rng.uniform(-950, -150))
        case 2:
            hu = volume.hu + rng.choice([-1, 1]) * np.float32(30 * 35 ** rng.random())
        case _:
            hu = volume.hu * np.float32(2 ** rng.uniform(-1.5, 1.5))
    return replace_values(volume, hu)


def _damage_by_projection(volume, rng, target_mm):
    return project_slabs(volume, rng.uniform(3, 20), rng.random() < 0.5, rng.choice([0, 0, 1, 2]))


def _damage_resolution(volume, rng, target_mm):
    axis, order = rng.choice([0, 0, 1, 2]), rng.choice([0, 1, 3])
    return resample_thick_slices(volume, rng.uniform(4, 10), axis, order)


def _damage_by_noise(volume, rng, target_mm):
    is_near = np.abs(_get_offsets_mm(volume, target_mm)[0]) < rng.choice([15, np.inf])
    return add_noise(volume, rng, 40 * 8 ** rng.random(), rng.uniform(0, 1.2), is_near)


def _damage_by_streaks(volume, rng, target_mm):
    angle = rng.uniform(0, 2 * np.pi)
    source_mm = target_mm + rng.uniform(30, 70) * np.array([np.cos(angle), np.sin(angle), 0])
    amplitude_hu, ray_count = 60 * 20 ** rng.random(), rng.integers(10, 80)
    return add_streaks(volume, rng, source_mm, amplitude_hu, ray_count, rng.random() < 0.5)


# Each takes a volume, a generator and the position of a polyp, which it aims at.
DAMAGES = {
    "crop": _damage_by_cropping,
    "blanking": _damage_by_blanking,
    "intensities": _damage_intensities,
    "projection": _damage_by_projection,
    "resolution": _damage_resolution,
    "noise": _damage_by_noise,
    "streaks": _damage_by_streaks,
}


def _make_noise(rng, shape, std_hu, correlation_voxels):
    sigmas = (0, correlation_voxels, correlation_voxels)
    noise = ndimage.gaussian_filter(rng.standard_normal(shape, np.float32), sigmas)
    return noise * (std_hu / noise.std())


def _get_offsets_mm(volume, position_mm):
    """Return the offsets z, y and x of every voxel from a position, as broadcastable arrays."""
    indices = np.indices(volume.hu.shape, sparse=True)
    center, spacing = volume.geometry.to_index(position_mm), volume.geometry.spacing_zyx_mm
    return [(indices[axis] - center[axis]) * spacing[axis] for axis in range(3)]
