"""Choose the best of several reconstructions of one acquisition."""

import re
from typing import NamedTuple

from mtdist.imaging.metadata import ScanMetadata
from mtdist.schema import ReasonCode
from mtdist.storage.cohort.records import ScanRecord
from mtdist.storage.cohort.status import list_problems

_BOUNDS_TOLERANCE_MM = 5.0
# Thinner slices add noise, and no polyp that matters.
_SUFFICIENT_THICKNESS_MM = 1.25
_SHARP_KERNEL = re.compile(r"lung|bone|edge|sharp|^[a-z]{1,2}[6-9]\d|^fc[358]\d|^y[a-f]$", re.I)
# Another reconstruction of the same acquisition shows the same colon.
_ACQUISITION_CODES = {
    ReasonCode.COLLAPSED,
    ReasonCode.OUTSIDE_VOLUME,
    ReasonCode.UNKNOWN_ORDER,
    ReasonCode.UNTAGGED_FLUID,
}


class PreferredScan(NamedTuple):
    """The reconstruction that is searched in place of another."""

    scan_id: str
    bounds_mm: list[float]

    def covers_bounds(self, bounds_mm: list[float]) -> bool:
        """Return whether it holds the whole length of another volume, and most of its width."""
        *lower, upper_x, upper_y, upper_z = self.bounds_mm
        is_long_enough = (
            lower[2] <= bounds_mm[2] + _BOUNDS_TOLERANCE_MM
            and upper_z >= bounds_mm[5] - _BOUNDS_TOLERANCE_MM
        )
        return is_long_enough and upper_x - lower[0] >= 0.9 * (bounds_mm[3] - bounds_mm[0])


def rank_reconstruction(metadata: ScanMetadata) -> list[float]:
    """Return a sort key that puts thin slices with a soft-tissue kernel first."""
    thickness_mm = max(metadata.slice_thickness_mm or 3.0, _SUFFICIENT_THICKNESS_MM)
    is_sharp = _SHARP_KERNEL.search(metadata.kernel) is not None
    return [thickness_mm > 3.2, is_sharp, thickness_mm]


def get_preferred_scan(record: ScanRecord | None) -> PreferredScan | None:
    """Return a stored scan, unless it has a problem that another reconstruction may lack."""
    if record is None or record.ingest is None or record.error:
        return None
    if any(problem.code not in _ACQUISITION_CODES for problem in list_problems(record)):
        return None
    return PreferredScan(record.scan_id, record.ingest.bounds_mm)
