"""The scan averaged to voxels of about 2 mm, and the morphology that is done there."""

import numpy as np
from scipy import ndimage

from mtdist._numeric.jit import jit
from mtdist._numeric.threads import map_threads, split_range
from mtdist.colon.sampling import UNMEASURED_BELOW_HU
from mtdist.imaging.volume import NOT_SCANNED, Geometry, Volume


def downsample_volume(volume: Volume) -> Volume:
    """Average blocks of voxels to a grid of about 2 mm.

    Parameters
    ----------
    volume : Volume
        The scan.

    Returns
    -------
    Volume
        A block with an unmeasured voxel is `NOT_SCANNED`.
    """
    fine = volume.geometry
    spacing = np.asarray(fine.spacing_zyx_mm)
    factors = np.clip(np.rint(2.1 / spacing).astype(int), 1, fine.shape)
    hu = np.empty(fine.shape // factors, np.int16)

    def average_slab(span: tuple[int, int]) -> None:
        slab = volume.hu[span[0] * factors[0] : span[1] * factors[0]]
        _average_blocks(slab, *factors.tolist(), hu[slice(*span)])

    map_threads(average_slab, split_range(len(hu), 16))
    origin = fine.origin_zyx_mm + spacing * (factors - 1) / 2
    return Volume(hu, Geometry(hu.shape, tuple(spacing * factors), tuple(origin)))


@jit
def _average_blocks(hu: np.ndarray, fz: int, fy: int, fx: int, out: np.ndarray) -> None:
    sums = np.empty(hu.shape[2], np.float32)
    weight = np.float32(1.0 / (fz * fy * fx))
    for k in range(out.shape[0]):
        for j in range(out.shape[1]):
            for i in range(len(sums)):
                sums[i] = 0
            for z in range(k * fz, (k + 1) * fz):
                for y in range(j * fy, (j + 1) * fy):
                    row = hu[z, y]
                    for i in range(len(sums)):
                        value = np.float32(row[i])
                        sums[i] += np.float32(-1e12) if value < UNMEASURED_BELOW_HU else value
            for i in range(out.shape[2]):
                total = np.float32(0)
                for x in range(fx):
                    total += sums[i * fx + x]
                out[k, j, i] = max(total * weight, NOT_SCANNED)


def dilate_mask(mask: np.ndarray, steps: int = 1, within: np.ndarray | None = None) -> np.ndarray:
    """Dilate a mask by face neighbors, many times faster than SciPy does.

    Parameters
    ----------
    mask : ndarray of bool
        A three-dimensional mask.
    steps : int
        The number of iterations.
    within : ndarray of bool, optional
        The only voxels that may be added.

    Returns
    -------
    ndarray of bool
    """
    for _ in range(steps):
        source, dilated = np.ascontiguousarray(mask), np.empty(mask.shape, bool)
        _dilate_once(source.view(np.uint8), dilated.view(np.uint8))
        if within is not None:
            dilated &= within
            dilated |= mask
        mask = dilated
    return mask


@jit
def _dilate_once(mask: np.ndarray, out: np.ndarray) -> None:
    nz, ny, nx = mask.shape
    for k in range(nz):
        for j in range(ny):
            row, target = mask[k, j], out[k, j]
            below, above = mask[max(k - 1, 0), j], mask[min(k + 1, nz - 1), j]
            front, back = mask[k, max(j - 1, 0)], mask[k, min(j + 1, ny - 1)]
            for i in range(nx):
                target[i] = row[i] | below[i] | above[i] | front[i] | back[i]
            row_tail, target_tail = row[1:], target[1:]
            for i in range(nx - 1):
                target[i] |= row_tail[i]
            for i in range(nx - 1):
                target_tail[i] |= row[i]


def erode_mask(mask: np.ndarray, steps: int = 1) -> np.ndarray:
    """Erode a mask `steps` times by face neighbors. The volume's faces do not erode it."""
    return ~dilate_mask(~mask, steps)


def label_components(
    mask: np.ndarray, flat_axis: int | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Label face-connected regions, and count each label's voxels (0 for the background).

    With `flat_axis`, regions do not connect along that axis.
    """
    structure = ndimage.generate_binary_structure(3, 1)
    if flat_axis is not None:
        np.moveaxis(structure, flat_axis, 0)[[0, 2]] = False
    labels, count = ndimage.label(mask, structure)
    return labels, np.bincount(labels[mask], minlength=count + 1)


def select_components(labels: np.ndarray, mask: np.ndarray, keep: np.ndarray) -> np.ndarray:
    """Return the voxels of `mask` whose label is true in `keep`."""
    out = np.zeros_like(mask)
    out[mask] = keep[labels[mask]]
    return out


def find_indices(mask: np.ndarray) -> np.ndarray:
    """Return the indices (n, 3) of true voxels; faster than `np.argwhere` on a sparse mask."""
    return np.column_stack(np.unravel_index(np.flatnonzero(mask), mask.shape))


def describe_extent(mask: np.ndarray, geometry: Geometry) -> str:
    """Format the LPS bounding box of a non-empty mask for a message."""
    ranges = [np.flatnonzero(mask.any(axis=axes))[[0, -1]] for axes in ((1, 2), (0, 2), (0, 1))]
    low, high = geometry.to_mm(np.transpose(ranges))
    parts = [f"{name} = {low[n]:.0f} to {high[n]:.0f}" for n, name in enumerate("xyz")]
    return f"{', '.join(parts)} mm"
