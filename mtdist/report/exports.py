"""The colon's mask on a scan's own grid, for other viewers."""

import numpy as np
from scipy import ndimage

from mtdist._numeric.threads import map_threads
from mtdist.colon.sampling import SURFACE_HU, UNMEASURED_BELOW_HU
from mtdist.imaging.volume import Volume

MASK_FLUID_ABOVE_HU = 150  # for single voxels; the lumen's threshold applies to 2 mm means
_BESIDE_LUMEN, _LUMEN_EDGE, _LUMEN_INTERIOR = 1, 2, 3


def compute_colon_mask(volume: Volume, lumen: Volume) -> Volume:
    """Resample the coarse lumen to the scan's grid, and move its edge to the wall.

    Parameters
    ----------
    volume : Volume
        The scan. Only the lumen's bounding box is read.
    lumen : Volume
        The coarse mask that was searched.

    Returns
    -------
    Volume
        1 in gas and tagged fluid of the colon, and 0 elsewhere.
    """
    geometry = volume.geometry
    diagonal = np.arange(max(geometry.shape))[:, None].repeat(3, axis=1)
    lumen_indices = np.rint(lumen.geometry.to_index(geometry.to_mm(diagonal))).astype(int)
    lumen_indices = lumen_indices.clip(0, np.subtract(lumen.geometry.shape, 1))
    is_lumen = np.asarray(lumen.hu[:, :, :]) > 0
    zones = ndimage.binary_dilation(is_lumen).astype(np.int8) + is_lumen
    zones += ndimage.binary_erosion(is_lumen)
    box = []
    for axis, other_axes in enumerate([(1, 2), (0, 2), (0, 1)]):
        indices = np.flatnonzero(zones.any(other_axes)[lumen_indices[: geometry.shape[axis], axis]])
        box.append(slice(indices[0], indices[-1] + 1) if len(indices) else slice(0, 0))
    hu, mask = volume.hu[tuple(box)], np.zeros(geometry.shape, np.int16)
    planes, rows, columns = (lumen_indices[span, axis] for axis, span in enumerate(box))

    def fill_plane(z: int) -> None:
        zone = zones[planes[z]].take(columns, 1).take(rows, 0)
        is_gas = (hu[z] < SURFACE_HU) & (hu[z] >= UNMEASURED_BELOW_HU) & (zone >= _BESIDE_LUMEN)
        is_fluid = (hu[z] > MASK_FLUID_ABOVE_HU) & (zone >= _LUMEN_EDGE)
        # The interior includes the surface of fluid, whose HU is that of soft tissue.
        mask[tuple(box)][z] = is_gas | is_fluid | (zone == _LUMEN_INTERIOR)

    map_threads(fill_plane, range(len(hu)))
    return Volume(mask, geometry)
