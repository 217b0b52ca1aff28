"""The validation that decides whether a scan can be called negative."""

from dataclasses import dataclass, field

import numpy as np

from mtdist.colon import extent, resolution
from mtdist.colon.artifacts import check_artifacts
from mtdist.colon.blanks import find_blank_slices, find_constant_regions
from mtdist.colon.coarse import describe_extent, downsample_volume, erode_mask
from mtdist.colon.components import Component
from mtdist.colon.gas import GAS_BELOW_HU, Gas
from mtdist.colon.intensities import check_intensities, has_noise
from mtdist.colon.sampling import UNMEASURED_BELOW_HU
from mtdist.imaging.volume import NOT_SCANNED, Volume
from mtdist.schema import Problem, ReasonCode

MIN_MASK_COVERAGE = 0.4


@dataclass(frozen=True)
class Inspection:
    """What is known of a volume before its lumen is found. Masks are on the coarse grid."""

    coarse: Volume  # NOT_SCANNED in blank slices and in padding
    blank_slices: np.ndarray  # one flag per slice
    cutouts: np.ndarray  # constant regions inside the image
    is_noisy: bool
    intensity_problems: list[Problem]


@dataclass
class Fitness:
    """The results of the validation, as the attributes of `Lumen` with these names."""

    quality_problems: list[Problem]
    coverage_problems: list[Problem] = field(default_factory=list)
    unsearchable: dict[ReasonCode, np.ndarray] = field(default_factory=dict)


def inspect_volume(volume: Volume) -> Inspection:
    """Downsample a volume, mark its fill values as unmeasured, and validate its intensities."""
    coarse, is_noisy = downsample_volume(volume), has_noise(volume)
    blank_slices = find_blank_slices(volume, coarse)
    coarse.hu[blank_slices] = NOT_SCANNED
    cutouts = np.zeros(coarse.hu.shape, bool)
    if is_noisy:
        padding, cutouts = find_constant_regions(coarse)
        # Dark padding would pass for the air outside, and so would any colon that it cuts open.
        coarse.hu[padding] = NOT_SCANNED
    problems = check_intensities(volume, coarse, is_noisy)
    return Inspection(coarse, blank_slices, cutouts, is_noisy, problems)


def assess_fitness(
    volume: Volume,
    inspection: Inspection,
    gas: Gas,
    lumen: np.ndarray,
    components: list[Component],
    is_user_mask: bool,
) -> Fitness:
    """Check the image quality of a scan, and how much of a colon its `lumen` covers."""
    coarse, geometry = inspection.coarse, inspection.coarse.geometry
    fitness = Fitness(resolution.check_voxel_size(volume))
    if not fitness.quality_problems and inspection.is_noisy:
        fitness.quality_problems += resolution.check_resampling(volume, coarse)
    if inspection.intensity_problems:
        # A projection shifts the values too, and is then the cause.
        if ReasonCode.PROJECTION not in {problem.code for problem in fitness.quality_problems}:
            fitness.quality_problems += inspection.intensity_problems
        return fitness  # every other check compares values with limits in HU
    if not fitness.quality_problems:
        lumen_gas = lumen & (coarse.hu < GAS_BELOW_HU)
        fitness.quality_problems += resolution.check_edge_widths(volume, coarse, lumen_gas)
    for problem, region in check_artifacts(volume, coarse, lumen):
        fitness.unsearchable[problem.code] = region
        if np.count_nonzero(lumen & region) >= 0.9 * np.count_nonzero(lumen):
            fitness.quality_problems.append(problem)
            return fitness  # the lumen is unreliable, so its extent says nothing
        fitness.coverage_problems.append(problem)

    is_unmeasured = coarse.hu < UNMEASURED_BELOW_HU
    is_empty_slice = is_unmeasured.all(axis=(1, 2), keepdims=True)
    is_blank_slice = inspection.blank_slices[:, None, None]
    blank = is_blank_slice | _select_blank_cutouts(inspection, lumen)
    if blank.any():
        fitness.unsearchable[ReasonCode.BLANK_SLICES] = blank
    regions = [
        (ReasonCode.BLANK_SLICES, "a blank region", blank),
        (ReasonCode.MISSING_SLICES, "missing slices", is_empty_slice & ~is_blank_slice),
        (ReasonCode.OUTSIDE_VOLUME, "the field of view's edge", is_unmeasured & ~is_empty_slice),
    ]
    cuts = extent.check_faces(lumen, geometry) + extent.check_regions(lumen, geometry, regions)
    if not cuts and not is_user_mask:
        cuts = extent.check_openings(lumen, gas, geometry)
    distension = extent.check_distension(lumen, components, None if is_user_mask else gas, geometry)
    fitness.coverage_problems += cuts + (distension or extent.check_collapse(components))
    fitness.coverage_problems += _check_excluded_gas(inspection, gas, lumen, is_user_mask)
    return fitness


def _select_blank_cutouts(inspection: Inspection, lumen: np.ndarray) -> np.ndarray:
    """Return the cutouts, less those in gas if the gas is clipped at the lowest stored value."""
    hu, cutouts = inspection.coarse.hu, inspection.cutouts
    is_gas = hu < GAS_BELOW_HU
    if not (cutouts & is_gas).any():
        return cutouts
    other_gas = hu[erode_mask(lumen & is_gas & ~cutouts)]
    if not len(other_gas) or np.ptp(np.percentile(other_gas, [1, 10])) == 0:
        return cutouts & ~is_gas
    return cutouts


def _check_excluded_gas(
    inspection: Inspection, gas: Gas, lumen: np.ndarray, is_user_mask: bool
) -> list[Problem]:
    if is_user_mask:
        covered_count, gas_count = np.count_nonzero(gas.gut & lumen), np.count_nonzero(gas.gut)
        if covered_count >= MIN_MASK_COVERAGE * gas_count:
            return []
        message = f"the colon mask covers only {covered_count / gas_count:.0%} of the gut's gas"
    elif gas.uncertain.any():
        location = describe_extent(gas.uncertain, inspection.coarse.geometry)
        message = f"gas that is as dense as lung, but below the chest, is unsearched at {location}"
    else:
        return []
    return [Problem(ReasonCode.UNCERTAIN_LUMEN, message)]
