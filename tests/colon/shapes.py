"""Scans drawn from analytic shapes, independently of the simulator."""

import numpy as np
from scipy import ndimage

from mtdist.imaging.volume import Geometry, Volume

COLON_RADIUS_MM = 20


class Drawing:
    """A body along z that holds a straight colon of radius COLON_RADIUS_MM, closed at both ends."""

    def __init__(self, spacing=(0.8, 0.8, 0.8), half_mm=(60, 55, 65)):
        self.spacing, self.half_mm = spacing, half_mm
        axes = [np.arange(-half, half, step) for half, step in zip(half_mm, spacing, strict=True)]
        self.z, self.y, self.x = np.meshgrid(*axes, indexing="ij", sparse=True)
        self.hu = np.full([len(axis) for axis in axes], -1000.0, np.float32)
        across = np.hypot(self.x / (half_mm[2] - 5), self.y / (half_mm[1] - 8))
        self.paint_region((across - 1) * 50, 40)
        self.colon = self.compute_tube_distance(0, 0, COLON_RADIUS_MM, 30)
        self.paint_region(self.colon, -1000)

    def paint_region(self, distance, hu):
        """Fill where a signed distance is negative, with partial volume at its edge."""
        fraction = np.clip(0.5 - distance / max(self.spacing), 0, 1).astype(np.float32)
        self.hu += fraction * (hu - self.hu)
        return self

    def compute_tube_distance(self, x, y, radius, half_length, z=0):
        beyond = np.maximum(np.abs(self.z - z) - half_length, 0)
        return np.sqrt((self.x - x) ** 2 + (self.y - y) ** 2 + beyond**2) - radius

    def add_ball(self, center, diameter, hu=40):
        x, y, z = center
        return self.paint_region(self.compute_tube_distance(x, y, diameter / 2, 0, z), hu)

    def add_fold(self, z, height=8, thickness=3):
        inwards = np.maximum(COLON_RADIUS_MM - height - np.hypot(self.x, self.y), 0)
        ring = np.hypot(inwards, self.z - z) - thickness / 2
        return self.paint_region(np.maximum(ring, self.colon - 2), 40)

    def add_fluid(self, hu, level=6, down=(0, 1)):
        return self.paint_region(
            np.maximum(self.colon, level - down[0] * self.x - down[1] * self.y), hu
        )

    def make_volume(self, noise=15, slices_per_slab=1):
        """The scan, with each slice the mean of `slices_per_slab` drawn ones."""
        hu = ndimage.gaussian_filter(self.hu, 0.6)
        hu = hu.reshape(-1, slices_per_slab, *hu.shape[1:]).mean(axis=1)
        hu += np.random.default_rng(0).standard_normal(hu.shape, np.float32) * noise
        origin = (self.z[:slices_per_slab].mean(), self.y.min(), self.x.min())
        spacing = (slices_per_slab * self.spacing[0], *self.spacing[1:])
        return Volume(hu.clip(-1024).astype(np.int16), Geometry(hu.shape, spacing, origin))


def find_nearest_candidate(detection, position):
    candidates = detection.candidates
    distances = np.linalg.norm(candidates[["x_mm", "y_mm", "z_mm"]].to_numpy() - position, axis=1)
    return candidates.iloc[distances.argmin()], distances.min()


def is_in_lumen(lumen, position):
    return lumen.mask[tuple(np.rint(lumen.geometry.to_index(position)).astype(int))]
