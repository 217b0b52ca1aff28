"""Search one scan from its voxels to located, measured candidates."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from mtdist.anatomy.location import locate_points
from mtdist.anatomy.morphology import measure_lesions
from mtdist.anatomy.tracing import trace_colon
from mtdist.colon.coarse import dilate_mask
from mtdist.colon.detection import find_candidates
from mtdist.colon.lumen import Lumen, find_lumen
from mtdist.imaging.volume import Volume
from mtdist.schema import POSITION_COLUMNS, Problem, ReasonCode


@dataclass(frozen=True, repr=False)
class ColonSearch:
    """The result of `search_colon`.

    Attributes
    ----------
    candidates : pandas.DataFrame
        The candidates of `mtdist.colon.detect`, with `segment`, `distance_mm`, `morphology`,
        `height_mm`, `volume_mm3` and `mean_hu`.
    lumen : Volume
        1 in the lumen that was searched, on a grid of about 2 mm.
    centerline : pandas.DataFrame
        As `ColonAnatomy.centerline`.
    image_problems : list of Problem
        Faults of the images, because of which the scan cannot support a negative anywhere.
    coverage_problems : list of Problem
        The stretches of the centerline that were not searched. Another position may show them.
    notes : list of str
        Remarks that do not make the scan incomplete.
    """

    candidates: pd.DataFrame
    lumen: Volume
    centerline: pd.DataFrame
    image_problems: list[Problem]
    coverage_problems: list[Problem]
    notes: list[str]

    @property
    def problems(self) -> list[Problem]:
        """Every reason why the scan cannot be called negative."""
        return self.image_problems + self.coverage_problems

    def __repr__(self) -> str:
        codes = [problem.code.value for problem in self.problems]
        return f"ColonSearch({len(self.candidates)} candidates, problems={codes})"


def search_colon(
    volume: Volume,
    position: str = "",
    mask: Volume | None = None,
    positions_mm: np.ndarray | None = None,
) -> ColonSearch:
    """Validate a scan, trace its colon, and find, locate and measure the candidates on its wall.

    Parameters
    ----------
    volume : Volume
        The CT scan.
    position : str, optional
        The patient's position, which gives the direction of gravity. By default it is estimated.
    mask : Volume, optional
        Nonzero in the lumen. It replaces the segmentation, and all of it is searched.
    positions_mm : numpy.ndarray of shape (n, 3), optional
        LPS positions that replace the search for candidates.

    Returns
    -------
    ColonSearch
        The candidates, the centerline and the scan's problems.

    Raises
    ------
    InputError
        If `mask` or `positions_mm` does not fit the scan.
    """
    volume = Volume(np.ascontiguousarray(volume.hu[:, :, :]), volume.geometry)
    lumen = find_lumen(volume, mask)
    anatomy = trace_colon(lumen, position)
    if mask is None and anatomy.excluded_mask.any():
        lumen = _exclude_from_lumen(lumen, anatomy.excluded_mask)
    candidates = find_candidates(volume, lumen, positions_mm).reset_index(drop=True)
    normals = candidates[["normal_x", "normal_y", "normal_z"]]
    locations = locate_points(anatomy.centerline, candidates[POSITION_COLUMNS], lumen, normals)
    candidates = pd.concat(
        [candidates, locations, measure_lesions(volume, lumen, candidates)], axis=1
    )
    # The lumen's own checks catch a cut or an artifact on lumen that the centerline misses.
    traced_codes = {ReasonCode.COLLAPSED, *(problem.code for problem in anatomy.problems)}
    untraced = [problem for problem in lumen.coverage_problems if problem.code not in traced_codes]
    return ColonSearch(
        candidates,
        lumen.volume,
        anatomy.centerline,
        lumen.quality_problems + untraced,
        anatomy.problems,
        lumen.notes + anatomy.notes,
    )


def _exclude_from_lumen(lumen: Lumen, excluded_mask: np.ndarray) -> Lumen:
    mask = lumen.mask & ~excluded_mask
    # A cleft goes with the excluded gut only if it is not also close to the colon.
    excluded_clefts = dilate_mask(excluded_mask, 3) & ~dilate_mask(mask, 3, lumen.with_clefts)
    return replace(lumen, mask=mask, with_clefts=lumen.with_clefts & ~excluded_clefts)
