"""CT volumes painted from the atlas's labels or along a centerline, and their scoring."""

import numpy as np
import pandas as pd
import SimpleITK
from scipy import ndimage
from scipy.spatial import KDTree

from mtdist.anatomy.curves import compute_arc_length, smooth_curve
from mtdist.imaging.volume import Geometry, Volume
from mtdist.schema import POSITION_COLUMNS

BODY, COLON, ILEUM = 1, 2, 3
TISSUE_HU, GAS_HU = 30, -1000


class Atlas:
    """The inflated atlas colon on a 2 mm grid."""

    def __init__(self, data_directory):
        image = SimpleITK.ReadImage(data_directory / "anatomy" / "inflated_labels.nii.gz")
        fine_labels = SimpleITK.GetArrayFromImage(image)
        self.centerline = read_atlas_centerline(data_directory, "inflated")
        self.fractions = {
            label: sum(
                (fine_labels[z::2, y::2, x::2] == label).astype(np.float32) / 8
                for z, y, x in np.ndindex(2, 2, 2)
            )
            for label in (0, COLON, ILEUM)
        }
        self.geometry = Geometry(self.fractions[0].shape, (2, 2, 2), (0.5, 0.5, 0.5))
        self.colon_indices = np.nonzero(self.fractions[COLON])
        positions_mm = self.geometry.to_mm(np.column_stack(self.colon_indices))
        self.axis_distances_mm, rows = KDTree(self.centerline[POSITION_COLUMNS]).query(positions_mm)
        self.colon_distances_mm = self.centerline["distance_mm"].to_numpy()[rows]

    def paint_volume(self, has_ileum=True, collapses=()):
        """Paint HU, closing the colon over each (start_mm, length_mm) with tapered ends."""
        gas = self.fractions[COLON].copy()
        for start_mm, length_mm in collapses:
            outside_mm = np.abs(self.colon_distances_mm - start_mm - length_mm / 2) - length_mm / 2
            gas[self.colon_indices] *= self.axis_distances_mm < 1.5 * outside_mm
        gas += self.fractions[0] + has_ileum * self.fractions[ILEUM]
        return Volume((TISSUE_HU + (GAS_HU - TISSUE_HU) * gas).astype(np.int16), self.geometry)


def read_atlas_centerline(data_directory, name):
    return pd.read_csv(data_directory / "anatomy" / f"{name}_centerline.csv")


def draw_collapses(rng, total_mm):
    """Draw one to three collapses of 30 to 150 mm, one in each equal part of the colon."""
    bounds_mm = np.linspace(150, total_mm - 150, rng.integers(2, 5))
    lengths_mm = rng.uniform(30, 150, len(bounds_mm) - 1)
    starts_mm = rng.uniform(bounds_mm[:-1], bounds_mm[1:] - lengths_mm - 50)
    return list(zip(starts_mm, lengths_mm, strict=True))


def make_curve(waypoints_mm):
    """Make a smooth curve near the waypoints, and return its points and their distances."""
    points_mm = smooth_curve(np.array(waypoints_mm, float), 12)
    return points_mm, compute_arc_length(points_mm)


def paint_tubes(tubes, bounds_mm=None):
    """Paint (points_mm, radii_mm) tubes of gas in a box of tissue with air around its sides."""
    if bounds_mm is None:
        all_points = np.concatenate([points for points, _ in tubes])
        bounds_mm = all_points.min(axis=0) - 50, all_points.max(axis=0) + 50
    lower_mm, upper_mm = np.array(bounds_mm, float)
    shape = ((upper_mm - lower_mm) // 2).astype(int)[::-1]
    geometry = Geometry(tuple(shape), (2, 2, 2), tuple(lower_mm[::-1]))
    gas = np.zeros(shape, np.float32)
    for points_mm, radii_mm in tubes:
        radii = np.broadcast_to(radii_mm, len(points_mm)) / 2
        for center, radius in zip(geometry.to_index(points_mm), radii, strict=True):
            lower, upper = np.clip([center - radius - 1, center + radius + 2], 0, shape).astype(int)
            box = tuple(map(slice, lower, upper))
            squares = sum((axis - c) ** 2 for axis, c in zip(np.ogrid[box], center, strict=True))
            if radius > 0:
                gas[box] = np.maximum(gas[box], np.clip(radius + 0.5 - np.sqrt(squares), 0, 1))
    gas[:, :3] = gas[:, -3:] = gas[:, :, :3] = gas[:, :, -3:] = 1
    return Volume((TISSUE_HU + (GAS_HU - TISSUE_HU) * gas).astype(np.int16), geometry)


def compute_segment_accuracy(centerline, truth):
    """Compute the fraction of true points whose nearest traced point has their segment."""
    rows = KDTree(centerline[POSITION_COLUMNS]).query(truth[POSITION_COLUMNS])[1]
    segments = centerline["segment"].to_numpy()[rows]
    expected = truth["segment"].to_numpy()
    is_merged = (expected == "rectosigmoid") & np.isin(segments, ["rectum", "sigmoid"])
    return float(np.mean((segments == expected) | is_merged))


def compute_retained_fractions(atlas, volume, lumen, anatomy):
    """Compute the retained fractions of the painted colon's and ileum's gas."""
    is_retained = ndimage.binary_dilation(lumen.mask & ~anatomy.excluded_mask)
    is_gas = volume.hu == GAS_HU
    return tuple(
        is_retained[is_gas & (atlas.fractions[label] == 1)].sum()
        / max(np.count_nonzero(is_gas & (atlas.fractions[label] == 1)), 1)
        for label in (COLON, ILEUM)
    )
