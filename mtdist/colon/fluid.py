"""Pools of tagged fluid: bright, and lying under a level surface of gas, which bone never does."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from mtdist.colon.coarse import dilate_mask, erode_mask, label_components, select_components
from mtdist.imaging.volume import Volume

TAGGED_ABOVE_HU = 140  # brighter than any unenhanced soft tissue


@dataclass(frozen=True)
class Fluid:
    """The pools of tagged fluid in a scan."""

    mask: np.ndarray  # on the coarse grid, with the layer where gas and fluid mix
    points_mm: np.ndarray  # on the pools' surfaces, and spread through them
    points_hu: np.ndarray  # how bright the pool is at each

    def get_nearest_hu(self, positions_mm: np.ndarray) -> np.ndarray:
        """Return the HU of the pool nearest to each position, or 0 if no fluid is tagged."""
        if not len(self.points_mm):
            return np.zeros(len(positions_mm))
        return self.points_hu[KDTree(self.points_mm).query(positions_mm)[1]]


def find_fluid(coarse: Volume, gas: np.ndarray) -> Fluid:
    """Find the pools of tagged fluid under the mask `gas` of a coarse volume."""
    hu = coarse.hu
    mask = np.zeros(hu.shape, bool)
    axis, sign, surface = _find_level_surfaces(coarse, gas)
    points, levels = [np.empty((0, 3))], [np.empty(0)]
    if not surface.any():
        return Fluid(mask, points[0], levels[0])
    down = sign * np.eye(3, dtype=int)[axis]
    labels, _ = label_components(dilate_mask(surface))
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        top = np.argwhere((labels[box] == label) & surface[box]) + [part.start for part in box]
        deeper = np.clip(top + down, 0, np.subtract(hu.shape, 1))
        level = float(np.percentile(np.maximum(hu[tuple(top.T)], hu[tuple(deeper.T)]), 65))
        is_tube = level > 1300 and len(top) < 100  # small, and brighter than any usual tagging
        if level < TAGGED_ABOVE_HU + 20 or is_tube:
            continue
        index = top
        if not mask[tuple(top.T)].all():  # one pool may have many surfaces
            pool = _grow_pool(coarse, top, down, level)
            mask[tuple(pool.T)] = True
            # A deep pool's floor may be nearer to the surface of another, in the small bowel.
            index = np.concatenate([top, pool[::16]])
        mask[tuple((top - down).T)] = True
        points.append(coarse.geometry.to_mm(index))
        levels.append(np.full(len(index), level))
    return Fluid(mask, np.concatenate(points), np.concatenate(levels))


def _find_level_surfaces(coarse: Volume, gas: np.ndarray) -> tuple[int, int, np.ndarray]:
    """Return gravity's axis and sign, and the bright voxels in level sheets just under gas.

    Image files do not say how the patient lay, so the direction with the most sheets is used.
    """
    bright = coarse.hu > TAGGED_ABOVE_HU
    best = (1, 1, np.zeros_like(gas))
    for axis, sign in ((1, 1), (1, -1), (2, 1), (2, -1)):
        sheet = np.zeros_like(gas)
        gas_view, bright_view, sheet_view = (
            np.moveaxis(mask, axis, 0)[::sign] for mask in (gas, bright, sheet)
        )
        sheet_view[2:] = gas_view[:-2] & ~gas_view[1:-1] & bright_view[2:]
        if np.count_nonzero(sheet) <= np.count_nonzero(best[2]):
            continue
        labels, sizes = label_components(sheet, flat_axis=axis)
        # The top of a dense rectal tube is level too, but it is a strip with no interior.
        interior = sheet & np.roll(sheet, 1, 0) & np.roll(sheet, -1, 0)
        interior &= np.roll(sheet, 1, 3 - axis) & np.roll(sheet, -1, 3 - axis)
        sheet = select_components(
            labels, sheet, np.bincount(labels[interior], minlength=len(sizes)) >= 5
        )
        if np.count_nonzero(sheet) > np.count_nonzero(best[2]):
            best = (axis, sign, sheet)
    return best


def _grow_pool(coarse: Volume, top: np.ndarray, down: np.ndarray, level: float) -> np.ndarray:
    """Return a pool's voxel indices, searching a box that grows until it holds the whole pool."""
    margin = np.ceil(30 / np.asarray(coarse.geometry.spacing_zyx_mm)).astype(int)
    while True:
        # A pool lies below its surface, so nothing above it is searched.
        low = np.maximum(top.min(axis=0) - np.where(down > 0, 2, margin), 0)
        high = top.max(axis=0) + 1 + np.where(down < 0, 2, margin)
        box = tuple(map(slice, low, high))
        index = np.argwhere(_select_pool(coarse.hu[box], top - low, level)) + low
        extension = np.maximum(
            top.min(axis=0) - index.min(axis=0), index.max(axis=0) - top.max(axis=0)
        )
        if (extension < margin).all():
            return index
        margin *= 3


def _select_pool(hu: np.ndarray, top: np.ndarray, level: float) -> np.ndarray:
    """Select the fluid joined to a surface by thick, uniform links, since bone may touch it."""
    surface = np.zeros(hu.shape, bool)
    surface[tuple(top.T)] = True
    bright = hu > 0.55 * level + 15
    core = erode_mask(bright & (hu < 1.6 * level))
    labels, sizes = label_components(core)
    joined = np.bincount(labels[core & dilate_mask(surface)], minlength=len(sizes)) > 0
    return dilate_mask(select_components(labels, core, joined) | surface, 3, within=bright)
