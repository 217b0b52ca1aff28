"""Whole colons with known polyps, and the outcome of damaging them."""

import numpy as np
import pandas as pd
from scipy import ndimage

from benchmarks.degrading import DAMAGES, add_noise
from mtdist.anatomy.search import search_colon
from mtdist.imaging.image_files import read_image
from mtdist.imaging.volume import Geometry, Volume
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import phantom

POLYP_COUNT = 4


def make_phantom_control(size):
    """Return a distended phantom and its polyps, as rows of x, y, z and diameter."""
    scan = phantom(
        5,
        size=size,
        polyps=POLYP_COUNT,
        kinds=["sessile", "stalked"],
        diameters_mm=(10, 16),
        slice_mm=1.25,
        noise_hu=25,
        collapses=0,
    )
    return scan.volume, scan.truth[[*POSITION_COLUMNS, "diameter_mm"]].to_numpy(float)


def make_atlas_control(data_directory, voxel_mm=1.5):
    """Return the atlas's inflated colon with painted HU, and its 12 mm polyps."""
    labels = read_image(str(data_directory / "anatomy" / "inflated_labels.nii.gz")).to_volume()
    sharp = np.array([-1000, 30, -1000, -1000], np.int16)[labels.hu]
    centerline = pd.read_csv(data_directory / "anatomy" / "inflated_centerline.csv")
    rng, polyps = np.random.default_rng(0), []
    for row in np.linspace(0.15, 0.9, POLYP_COUNT) * len(centerline):
        start = labels.geometry.to_index(centerline[POSITION_COLUMNS].to_numpy()[int(row)])
        directions = rng.normal(size=(30, 1, 3))
        rays = (
            start
            + np.arange(60)[:, None] * directions / np.linalg.norm(directions, axis=2)[..., None]
        )
        is_wall = ndimage.map_coordinates(labels.hu, np.moveaxis(rays, 2, 0), order=0) != 2
        step, ray = np.argwhere(is_wall.T)[0]
        center = np.rint(rays[ray, step - 3]).astype(int)
        offsets = np.argwhere(np.linalg.norm(np.indices((13, 13, 13)) - 6, axis=0) <= 6) - 6
        sharp[tuple((center + offsets).T)] = 45
        polyps.append([*labels.geometry.to_mm(center), 12])
    # The atlas is cropped close to the body, so a margin of air is added.
    blurred = ndimage.uniform_filter(
        np.pad(sharp, ((0, 0), (9, 9), (9, 9)), constant_values=-1000), 2
    )
    shape = tuple(int((size - 1) / voxel_mm) for size in blurred.shape)
    hu = ndimage.affine_transform(blurred, np.full(3, voxel_mm), output_shape=shape, order=1)
    origin = np.subtract(labels.geometry.origin_zyx_mm, (0.5, 9.5, 9.5))
    volume = Volume(hu, Geometry(shape, (voxel_mm,) * 3, tuple(origin)))
    return add_noise(volume, rng, 20), np.array(polyps)


def classify_outcome(volume, polyps, detector):
    """Return the scan's reason codes; or, if it has none, "marked" or "missed" for its polyps."""
    search = search_colon(volume, "supine")
    if search.problems:
        return ";".join(sorted({problem.code for problem in search.problems}))
    candidates = search.candidates
    marks = candidates[detector.score(volume, candidates).marked][POSITION_COLUMNS].to_numpy()
    distances = np.linalg.norm(marks[:, None] - polyps[:, :3], axis=2).min(axis=0, initial=np.inf)
    return "marked" if (distances < polyps[:, 3] / 2).all() else "missed"


def damage_control(volume, polyps, damage, seed):
    """Apply one random damage of the named kind, aimed at a random polyp."""
    rng = np.random.default_rng([seed, list(DAMAGES).index(damage)])
    return DAMAGES[damage](volume, rng, rng.choice(polyps)[:3])
