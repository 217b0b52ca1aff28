"""The colon's lumen."""

from dataclasses import dataclass

import numpy as np

from mtdist.colon.coarse import dilate_mask
from mtdist.colon.components import measure_components, select_colon
from mtdist.colon.fitness import assess_fitness, inspect_volume
from mtdist.colon.fluid import TAGGED_ABOVE_HU, Fluid, find_fluid
from mtdist.colon.gas import GAS_BELOW_HU, classify_gas
from mtdist.colon.overrides import resample_mask, validate_mask
from mtdist.colon.sampling import NON_GAS_ABOVE_HU, UNMEASURED_BELOW_HU
from mtdist.imaging.volume import Geometry, Volume
from mtdist.schema import Problem, ReasonCode


@dataclass(frozen=True, repr=False)
class Lumen:
    """The colon's gas and tagged fluid on a grid of about 2 mm, and the scan's fitness.

    Attributes
    ----------
    mask : ndarray of bool
        Gas and tagged fluid.
    with_clefts : ndarray of bool
        `mask`, and the gas or fluid between folds that is too narrow to fill a voxel.
    geometry : Geometry
        The grid of every array.
    fluid : Fluid
        The pools of tagged fluid.
    coarse_hu : ndarray of int16
        The scan on this grid. Padding and blank slices are `NOT_SCANNED`.
    unsearchable : dict of ReasonCode to ndarray of bool
        The regions of noise, of streaks and of blank voxels, where there are any.
    quality_problems : list of Problem
        Faults of the images as a whole.
    coverage_problems : list of Problem
        Parts of the colon that were not searched, and that another scan may show.
    notes : list of str
        Remarks that do not make the scan incomplete.
    """

    mask: np.ndarray
    with_clefts: np.ndarray
    geometry: Geometry
    fluid: Fluid
    coarse_hu: np.ndarray
    unsearchable: dict[ReasonCode, np.ndarray]
    quality_problems: list[Problem]
    coverage_problems: list[Problem]
    notes: list[str]

    @property
    def problems(self) -> list[Problem]:
        """Every reason why the scan cannot be called negative."""
        return self.quality_problems + self.coverage_problems

    @property
    def volume(self) -> Volume:
        """The mask as a volume of 0 and 1."""
        return Volume(self.mask.astype(np.int16), self.geometry)

    def __repr__(self) -> str:
        volume_ml = np.count_nonzero(self.mask) * self.geometry.voxel_mm3 / 1000
        return f"Lumen({volume_ml:.0f} ml, problems={[str(each.code) for each in self.problems]})"


def find_lumen(volume: Volume, mask: Volume | None = None) -> Lumen:
    """Segment the colon's lumen, and validate the scan.

    Parameters
    ----------
    volume : Volume
        The CT scan.
    mask : Volume, optional
        Nonzero in the lumen, on any grid. It replaces the segmentation.

    Returns
    -------
    Lumen
        The lumen, and the problems that prevent a negative result.

    Raises
    ------
    InputError
        With the code `mask_mismatch`, if `mask` does not lie on the scan's lumen.
    """
    volume = Volume(np.ascontiguousarray(volume.hu[:, :, :]), volume.geometry)
    inspection = inspect_volume(volume)
    coarse, geometry = inspection.coarse, inspection.coarse.geometry
    is_measured = coarse.hu >= UNMEASURED_BELOW_HU
    gas = classify_gas(coarse)
    notes = []
    if mask is None:
        fluid = find_fluid(coarse, gas.gut)
        components = measure_components(gas.gut | fluid.mask, gas.gut, geometry)
        components, stomach = select_colon(components, gas.lungs, geometry)
        if stomach is not None:
            notes.append(
                f"{stomach.volume_ml:.0f} ml in the left upper abdomen was taken as the stomach"
            )
        lumen = np.zeros(geometry.shape, bool)
        for component in components:
            lumen[tuple(component.index.T)] = True
        with_clefts = dilate_mask(lumen, 3, within=(coarse.hu < NON_GAS_ABOVE_HU) & is_measured)
        if fluid.mask.any():
            with_clefts |= dilate_mask(lumen & fluid.mask, 6, within=coarse.hu > TAGGED_ABOVE_HU)
    else:
        lumen = with_clefts = resample_mask(mask, geometry)
        if not inspection.intensity_problems:
            validate_mask(lumen, coarse, gas)
        lumen_gas = lumen & (coarse.hu < GAS_BELOW_HU) & is_measured
        fluid = find_fluid(coarse, lumen_gas)
        components = measure_components(lumen, lumen_gas, geometry)
    if len(components) > 1:
        notes.append(f"the lumen has {len(components)} components")
    fitness = assess_fitness(volume, inspection, gas, lumen, components, mask is not None)
    return Lumen(lumen, with_clefts, geometry, fluid, coarse.hu, notes=notes, **vars(fitness))
