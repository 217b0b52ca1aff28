"""Classification of gas as gut, lung, or air outside the patient."""

from dataclasses import dataclass

import numpy as np

from mtdist._numeric.jit import jit
from mtdist.colon.coarse import dilate_mask, erode_mask, label_components, select_components
from mtdist.colon.sampling import NON_GAS_ABOVE_HU, UNMEASURED_BELOW_HU
from mtdist.imaging.volume import Volume

# Well below the midpoint, so that a coarse voxel with half of a thin wall separates two organs.
GAS_BELOW_HU = -780
MAX_SCATTERED_GAS_HU = -880
MIN_PARENCHYMA_STD_HU = 20  # what vessels and septa add to the standard deviation of gas


@dataclass(frozen=True)
class Gas:
    """Masks on the coarse grid."""

    gut: np.ndarray
    lungs: np.ndarray
    outside: np.ndarray  # around the patient, and in the table
    uncertain: np.ndarray  # the part of `lungs` that lies below the chest
    body_ml: float  # the scanned volume of the body


def classify_gas(coarse: Volume) -> Gas:
    """Divide the gas of a coarse volume into gut, lungs and outside air."""
    hu = coarse.hu
    measured = hu >= UNMEASURED_BELOW_HU
    gas = (hu < GAS_BELOW_HU) & measured
    tissue = hu > NON_GAS_ABOVE_HU
    sides = np.zeros(hu.shape, np.uint8)
    # A sheet or the table's shell is too thin to count. Tissue beside a gap is not.
    _count_sides(tissue & ~dilate_mask(measured & ~tissue, 2), sides)

    # Slice by slice, since a rectal tube joins the colon to the outside in three dimensions.
    # Where the tube runs within a slice, eroding the gas cuts it.
    inside = _select_enclosed(gas, sides) | dilate_mask(
        _select_enclosed(erode_mask(gas, 2), sides), 4, within=gas
    )

    labels, sizes = label_components(inside)
    # Air under the back or between the buttocks looks enclosed, but opens widely along z.
    opening = np.bincount(labels[inside & dilate_mask(gas & ~inside)], minlength=len(sizes))
    open_sides = np.bincount(labels[inside], sides[inside] < 4, len(sizes))
    is_outside = (opening > 0.5 * sizes ** (2 / 3)) | ((opening > 0) & (open_sides > 0.6 * sizes))

    voxel_ml = coarse.geometry.voxel_mm3 / 1000
    core = erode_mask(inside)
    has_core = np.bincount(labels[core], minlength=len(sizes)) > 0
    is_lung, is_in_chest = _classify_lungs(hu, labels, core, sizes * voxel_ml, is_outside)
    gut = select_components(labels, inside, ~is_outside & ~is_lung & has_core)
    is_lung &= sizes * voxel_ml > 10
    lungs = select_components(labels, inside, is_lung)

    # Lung may be in fragments, but not far below its own base or the top of the scan.
    lung_labels = [labels[k][lungs[k]] for k in range(len(hu))]
    chest_start = next((k for k in range(len(hu)) if is_in_chest[lung_labels[k]].any()), len(hu))
    margin = int(50 / coarse.geometry.spacing_zyx_mm[0])
    for slice_labels in lung_labels[max(chest_start - margin, 0) :]:
        is_lung[slice_labels] = False
    return Gas(
        gut,
        lungs,
        outside=gas & ~select_components(labels, inside, ~is_outside),
        uncertain=select_components(labels, lungs, is_lung),
        body_ml=(np.count_nonzero(tissue) + np.count_nonzero(gut)) * voxel_ml,
    )


def _classify_lungs(
    hu: np.ndarray,
    labels: np.ndarray,
    core: np.ndarray,
    volumes_ml: np.ndarray,
    is_outside: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Flag the labels that are lung, and those whose position or size is that of a lung."""
    count = len(volumes_ml)
    core_labels, core_values = labels[core], hu[core].astype(float)
    core_sizes = np.maximum(np.bincount(core_labels, minlength=count), 1)
    mean_hu = np.bincount(core_labels, core_values, count) / core_sizes
    variance = np.bincount(core_labels, core_values**2, count) / core_sizes - mean_hu**2
    reaches_top = np.bincount(labels[-1].ravel(), minlength=count) > 0
    is_in_chest = reaches_top | (volumes_ml > 1000)

    # Scatter in a large patient brightens gas and lung alike, so the darkest large component is
    # the reference. One that is brighter than -900 HU may itself be lung.
    max_gas_hu, gas_variance = -925.0, 0.0
    references = np.flatnonzero(~is_outside & (volumes_ml > 20) & (mean_hu < -900))
    if len(references):
        darkest = references[mean_hu[references].argmin()]
        max_gas_hu = np.clip(mean_hu[darkest] + 50, -925, MAX_SCATTERED_GAS_HU)
        gas_variance = variance[darkest] if mean_hu[darkest] <= max_gas_hu else 0.0
    # Scatter also varies along a colon, so density alone does not make a component lung.
    is_textured = variance > gas_variance + MIN_PARENCHYMA_STD_HU**2
    is_parenchyma = (mean_hu > max_gas_hu) & (
        (is_textured & is_in_chest)
        | (reaches_top & (mean_hu > -900))
        | ((mean_hu > MAX_SCATTERED_GAS_HU) & (is_textured | (volumes_ml < 10)))
    )

    # Emphysema is as dark as gas, but its vessels still leave holes in each slice. So do a tube
    # and its balloon in the rectum, which is not in the chest.
    euler = np.zeros(count, np.int64)
    _add_euler_numbers(labels, euler)
    return (is_parenchyma | ((euler < -40) & is_in_chest)) & ~is_outside, is_in_chest


def _select_enclosed(gas: np.ndarray, sides: np.ndarray) -> np.ndarray:
    labels, sizes = label_components(gas, flat_axis=0)
    return select_components(
        labels, gas, np.bincount(labels[gas], sides[gas], len(sizes)) > 2.75 * sizes
    )


@jit
def _count_sides(solid: np.ndarray, sides: np.ndarray) -> None:
    """Count, for each voxel, the directions of its slice (of four) that lead to solid tissue."""
    nz, ny, nx = solid.shape
    first, last = np.empty(nx, np.int64), np.empty(nx, np.int64)
    left, right = np.empty(ny, np.int64), np.empty(ny, np.int64)
    for k in range(nz):
        for i in range(nx):
            first[i], last[i] = ny, -1
        for j in range(ny):
            left[j], right[j] = nx, -1
            for i in range(nx):
                if solid[k, j, i]:
                    first[i], last[i] = min(first[i], j), j
                    left[j], right[j] = min(left[j], i), i
        for j in range(ny):
            for i in range(nx):
                sides[k, j, i] = (first[i] < j) + (last[i] > j) + (left[j] < i) + (right[j] > i)


@jit
def _add_euler_numbers(labels: np.ndarray, euler: np.ndarray) -> None:
    """Add each label's regions minus holes in every slice: pixels - edges + squares."""
    nz, ny, nx = labels.shape
    for k in range(nz):
        for j in range(ny):
            for i in range(nx):
                label = labels[k, j, i]
                if label:
                    above = j > 0 and labels[k, j - 1, i] == label
                    beside = i > 0 and labels[k, j, i - 1] == label
                    square = above and beside and labels[k, j - 1, i - 1] == label
                    euler[label] += 1 - above - beside + square
