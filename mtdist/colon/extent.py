"""Whether the lumen is a whole, distended colon that lies inside what was measured."""

import numpy as np

from mtdist.colon.coarse import describe_extent, dilate_mask, find_indices
from mtdist.colon.components import Component
from mtdist.colon.gas import Gas
from mtdist.imaging.volume import Geometry
from mtdist.schema import Problem, ReasonCode

MIN_CUT_MM2 = 30
MAX_TUBE_MM2 = 120  # the cross-section of a rectal tube, with a margin for an oblique one
MAX_OPENING_MM2 = 250  # where a tube that runs within a slice joins the air outside
MIN_CALIBER_MM = 15
MIN_LENGTH_MM = 350
MIN_LARGEST_FRACTION = 0.65
_FACE_NAMES = (("bottom", "top"), ("front", "back"), ("right side", "left side"))


def check_faces(lumen: np.ndarray, geometry: Geometry) -> list[Problem]:
    """Return a problem that names each face of the volume that cuts the lumen."""
    cuts = []
    for axis, names in enumerate(_FACE_NAMES):
        for plane, name in zip((0, lumen.shape[axis] - 1), names, strict=True):
            index = np.insert(np.argwhere(lumen.take(plane, axis)), axis, plane, axis=1)
            if _is_cut(index, lumen, geometry):
                position_mm = geometry.to_mm(index[0])[2 - axis]
                cuts.append(f"the {name} ({'zyx'[axis]} = {position_mm:.0f} mm)")
    if not cuts:
        return []
    message = f"the colon is cut off by {' and '.join(cuts)} of the scan"
    return [Problem(ReasonCode.OUTSIDE_VOLUME, message)]


def check_regions(
    lumen: np.ndarray, geometry: Geometry, regions: list[tuple[ReasonCode, str, np.ndarray]]
) -> list[Problem]:
    """Return a problem for each of `regions`, as (code, description, mask), that cuts the lumen."""
    # The voxel between the two may hold some of each.
    near_lumen = dilate_mask(lumen, 2)
    problems = []
    for code, description, region in regions:
        if not (border := region & near_lumen).any():
            continue
        contact = lumen & dilate_mask(border, 2)
        if _is_cut(find_indices(contact), lumen, geometry):
            message = f"the colon runs into {description} at {describe_extent(contact, geometry)}"
            problems.append(Problem(code, message))
    return problems


def check_openings(lumen: np.ndarray, gas: Gas, geometry: Geometry) -> list[Problem]:
    """Return a problem if the lumen opens into the air outside, where its wall was cropped."""
    contact = lumen & dilate_mask(gas.outside)
    if _measure_area_mm2(find_indices(contact), geometry) <= MAX_OPENING_MM2:
        return []
    message = f"the colon opens to the outside of the body at {describe_extent(contact, geometry)}"
    return [Problem(ReasonCode.OUTSIDE_VOLUME, message)]


def check_distension(
    lumen: np.ndarray, components: list[Component], gas: Gas | None, geometry: Geometry
) -> list[Problem]:
    """Return a problem if the lumen is too small, narrow or short for an insufflated colon.

    `gas` is None for a user's mask, which is not compared with the size of the body.
    """
    gas_ml = sum(component.volume_ml * component.gas_fraction for component in components)
    # An insufflated colon holds 1 to 2 l, and an ordinary gut a tenth of that. The limit is in
    # proportion to the scanned part of the body.
    min_gas_ml = 20.0 if gas is None else float(np.clip(0.025 * gas.body_ml, 20, 500))
    if gas_ml < min_gas_ml:
        cause = f"{gas_ml:.0f} ml of gas, expected at least {min_gas_ml:.0f} ml"
    elif max(component.caliber_mm for component in components) < MIN_CALIBER_MM:
        cause = f"the lumen is nowhere {MIN_CALIBER_MM} mm wide"
    elif gas is not None and _is_stomach_only(lumen, components, gas, geometry):
        cause = "the gas has the shape or position of a stomach"
    else:
        return []
    return [Problem(ReasonCode.NO_DISTENDED_COLON, f"no distended colon: {cause}")]


def check_collapse(components: list[Component]) -> list[Problem]:
    """Return a problem if the lumen is divided so evenly that no component can be the colon."""
    volumes_ml = [component.volume_ml for component in components]
    fraction = max(volumes_ml) / sum(volumes_ml)
    if fraction >= MIN_LARGEST_FRACTION:
        return []
    message = (
        f"the colon is collapsed or interrupted: the largest of its {len(components)} components "
        f"holds {fraction:.0%} of the lumen"
    )
    return [Problem(ReasonCode.COLLAPSED, message)]


def _is_stomach_only(
    lumen: np.ndarray, components: list[Component], gas: Gas, geometry: Geometry
) -> bool:
    lung_ml = np.count_nonzero(gas.lungs) * geometry.voxel_mm3 / 1000
    if lung_ml < 200:
        return False
    lung_base_mm = geometry.to_mm([int(gas.lungs.any(axis=(1, 2)).argmax()), 0, 0])[2]
    lowest_mm = min(component.bounds_mm[0, 2] for component in components)
    if lung_ml > 1000 and lowest_mm > lung_base_mm - 120:
        return True
    # The length of the cylinder with this surface and volume. Voxel faces overstate area by half.
    area_mm2 = sum(
        np.count_nonzero(np.diff(lumen, axis=axis)) * geometry.voxel_mm3 / spacing / 1.5
        for axis, spacing in enumerate(geometry.spacing_zyx_mm)
    )
    length_mm = area_mm2**2 / (4 * np.pi * np.count_nonzero(lumen) * geometry.voxel_mm3)
    return bool(length_mm < MIN_LENGTH_MM)


def _is_cut(contact_index: np.ndarray, lumen: np.ndarray, geometry: Geometry) -> bool:
    area_mm2 = _measure_area_mm2(contact_index, geometry)
    if area_mm2 <= MIN_CUT_MM2:
        return False
    lowest_slice = lumen.any(axis=(1, 2)).argmax()
    is_at_anus = (contact_index[:, 0].max() - lowest_slice) * geometry.spacing_zyx_mm[0] < 30
    return area_mm2 > MAX_TUBE_MM2 or not is_at_anus


def _measure_area_mm2(index: np.ndarray, geometry: Geometry) -> float:
    """Return the largest area of the projections of voxels along the three axes."""
    areas_mm2 = []
    for axis, spacing in enumerate(geometry.spacing_zyx_mm):
        first, second = np.delete(index, axis, axis=1).T
        pixel_count = len(np.unique(first * max(geometry.shape) + second))
        areas_mm2.append(pixel_count * geometry.voxel_mm3 / spacing)
    return max(areas_mm2)
