"""A site whose scanner and mimics are outside the starter model's training data."""

from functools import partial

import numpy as np
from scipy import ndimage

from benchmarks.degrading import add_noise, replace_values
from mtdist.imaging.volume import Volume
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import phantom
from mtdist.simulate.growth import blend_growth, find_nearest_site, make_growth, resample_gaussian
from mtdist.simulate.polyps import are_separated
from mtdist.simulate.solids import make_ellipsoid, make_frame

POSITIONS = "supine", "prone"
MEAN_MIMIC_COUNT = 6
# The ranges of HU, and of the ratio of length to width.
MIMIC_KINDS = {
    "faintly tagged pellet": ((110, 170), (1, 1.3)),
    "fatty pellet": ((-110, -40), (1, 1.3)),
    "thickened fold": ((20, 60), (2.2, 3.2)),
}


def simulate_site_scan(seed, position, polyp_count):
    """Return the volume and the truth of one scan of a compact phantom patient."""
    scan = phantom(
        seed, position, size="compact", polyps=polyp_count, slice_mm=1.25, noise_hu=0, lumen=True
    )
    rng = np.random.default_rng([seed, POSITIONS.index(position)])
    _add_mimics(scan, rng)
    return _apply_scanner(scan.volume, rng), scan.truth


def _apply_scanner(volume, rng):
    """Thicken the slices to about 3 mm at the same step, enhance edges, and add fine noise."""
    hu = ndimage.uniform_filter1d(volume.hu.astype(np.float32), 3, axis=0) * 0.75 + volume.hu / 4
    sigma = 1.0 / volume.geometry.spacing_zyx_mm[1]
    hu += 1.2 * (hu - ndimage.gaussian_filter(hu, (0, sigma, sigma), truncate=3))
    return add_noise(replace_values(volume, hu), rng, 45)


def _add_mimics(scan, rng):
    """Add smooth objects to the wall, in place."""
    is_lumen = scan.lumen.hu > 0
    boundary = np.argwhere(is_lumen[:, :, 1:] != is_lumen[:, :, :-1])
    wall = partial(_compute_wall_distance, scan.lumen)
    occupied = scan.truth[[*POSITION_COLUMNS, "diameter_mm"]].to_numpy(float)
    blur_mm = 0.6, scan.settings["blur_mm"], scan.settings["blur_mm"]
    for _ in range(rng.poisson(MEAN_MIMIC_COUNT)):
        hu_range, ratio_range = list(MIMIC_KINDS.values())[rng.integers(len(MIMIC_KINDS))]
        radius, ratio = rng.uniform(2.8, 5.5), rng.uniform(*ratio_range)
        point = scan.lumen.geometry.to_mm(rng.choice(boundary))
        sphere = np.append(point, radius * ratio)
        if not are_separated(sphere, occupied) or not (site := find_nearest_site(wall, point)):
            continue
        shape = make_ellipsoid(
            site.point + site.normal * radius * rng.uniform(0, 0.5),
            radius * np.array([1, 1, ratio]),
            make_frame(site.normal, rng.normal(size=3)),
        )
        if growth := make_growth(wall, site, shape, 1.0):
            fraction = growth.compute_fraction()
            blend_growth(scan.volume, growth, fraction, rng.uniform(*hu_range), blur_mm)
            occupied = np.vstack([occupied, sphere])


def _compute_wall_distance(lumen: Volume, geometry):
    low, high = lumen.geometry.to_index(geometry.bounds_mm).astype(int)
    block = lumen.block(low - 3, high + 3)
    inside = resample_gaussian(block.hu > 0, block.geometry, geometry, 0.7) > 0.5
    distance = ndimage.distance_transform_edt(~inside) - ndimage.distance_transform_edt(inside)
    smooth = ndimage.gaussian_filter((distance - 0.5 * np.sign(distance)).astype(np.float32), 0.7)
    return geometry.spacing_zyx_mm[0] * smooth
