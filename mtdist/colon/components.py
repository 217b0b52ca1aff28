"""Connected components of gas and fluid, and which of them are colon."""

from dataclasses import dataclass

import numpy as np
from scipy import ndimage
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree

from mtdist.colon.coarse import erode_mask, label_components
from mtdist.imaging.volume import Geometry


@dataclass(frozen=True, eq=False)
class Component:
    """A face-connected region of gas and tagged fluid on the coarse grid."""

    index: np.ndarray  # (n, 3)
    volume_ml: float
    gas_fraction: float
    caliber_mm: float  # its largest width
    bounds_mm: np.ndarray  # lowest and highest LPS corner


def measure_components(mask: np.ndarray, gas: np.ndarray, geometry: Geometry) -> list[Component]:
    """Measure the components of `mask` that hold at least 1 ml."""
    labels, sizes = label_components(mask)
    volumes_ml = sizes * geometry.voxel_mm3 / 1000
    components = []
    for label, box in enumerate(ndimage.find_objects(labels), 1):
        if volumes_ml[label] >= 1:
            region = labels[box] == label
            index = np.argwhere(region) + [part.start for part in box]
            bounds = geometry.to_mm([index.min(axis=0), index.max(axis=0)])
            gas_fraction, caliber_mm = gas[box][region].mean(), _measure_caliber(region, geometry)
            components.append(Component(index, volumes_ml[label], gas_fraction, caliber_mm, bounds))
    return components


def select_colon(
    components: list[Component], lungs: np.ndarray, geometry: Geometry
) -> tuple[list[Component], Component | None]:
    """Return the components that may be colon, and the one that is the stomach, if any."""
    wide = [component for component in components if _is_wide(component)]
    pockets = [component for component in components if not _is_wide(component)]
    stomach = _find_stomach(wide, lungs, geometry)
    colon = [component for component in wide if component is not stomach]
    return colon + _find_bridges(colon, pockets, geometry), stomach


def _measure_caliber(region: np.ndarray, geometry: Geometry) -> float:
    """Return twice the greatest depth in mm, or a lower bound of 30, which passes every limit."""
    region = np.pad(region, 1)
    if region.size > 200_000 and erode_mask(region, int(22 / min(geometry.spacing_zyx_mm))).any():
        return 30.0
    return 2 * float(ndimage.distance_transform_edt(region, geometry.spacing_zyx_mm).max())


def _is_wide(component: Component) -> bool:
    """Tell colon from the small, narrow pockets of small bowel; a doubtful component is colon."""
    caliber_mm, volume_ml = component.caliber_mm, component.volume_ml
    if component.gas_fraction < 0.25:  # opacified small bowel holds few bubbles, and may be long
        return caliber_mm >= 26
    return (caliber_mm >= 19 and volume_ml >= 5) or (caliber_mm >= 12 and volume_ml >= 20)


def _find_bridges(
    colon: list[Component], pockets: list[Component], geometry: Geometry
) -> list[Component]:
    """Find chains of pockets that lead from one colon component to another, or out of the scan.

    They are poorly distended colon, or colon that a polyp occludes.
    """
    if not colon or not pockets:
        return []
    count = len(pockets)
    trees = [KDTree(geometry.to_mm(component.index[::3])) for component in pockets + colon]
    is_near = np.array(
        [[tree.count_neighbors(other, 20) > 0 for other in trees] for tree in trees[:count]]
    )
    _, chains = connected_components(is_near[:, :count])
    end_slices = (0, geometry.shape[0] - 1)
    leaves_scan = [np.isin(pocket.index[:, 0], end_slices).any() for pocket in pockets]
    ends = np.column_stack([is_near[:, count:], leaves_scan])
    return [
        pocket
        for pocket, chain in zip(pockets, chains, strict=True)
        if ends[chains == chain].any(axis=0).sum() >= 2
    ]


def _find_stomach(
    components: list[Component], lungs: np.ndarray, geometry: Geometry
) -> Component | None:
    """Find the highest short component near the lungs, if another is the splenic flexure."""
    if not lungs.any():
        return None
    lung_base_mm = geometry.to_mm([int(lungs.any(axis=(1, 2)).argmax()), 0, 0])[2]
    for component in sorted(components, key=lambda component: -component.bounds_mm[1, 2]):
        low, high = component.bounds_mm
        if high[2] < lung_base_mm - 40 or (high - low).max() > 150:
            continue
        center = (low + high) / 2
        larger = [other for other in components if other.volume_ml > component.volume_ml]
        for other in larger:
            points = geometry.to_mm(other.index[::8])
            is_lateral = (points[:, 0] > center[0]) & (points[:, 2] > low[2] - 50)
            # +x is the patient's left. The hepatic flexure is right of the colon's center.
            if is_lateral.any() and center[0] > min(each.bounds_mm[0, 0] for each in larger) + 60:
                return component
    return None
