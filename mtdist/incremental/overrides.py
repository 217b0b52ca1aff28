"""The user's own colon masks and candidates, which replace parts of detection."""

import logging
import os
from collections.abc import Collection
from dataclasses import dataclass

from mtdist.errors import InputError
from mtdist.imaging.sources import ScanSource, find_scans
from mtdist.incremental.request import PathLike, RunRequest
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.cohort.candidate_lists import read_candidate_lists
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.records import ScanRecord, compute_key
from mtdist.storage.tables import get_table_name, read_table

log = logging.getLogger("mtdist")


@dataclass(frozen=True)
class DetectionOverrides:
    """The overrides of one scan. A `mask_key` with no `mask_path` stands for its stored lumen."""

    mask_key: str = ""
    mask_path: str | None = None
    positions_mm: list[list[float]] | None = None

    @property
    def key(self) -> str:
        """A digest that changes with the mask or the candidates."""
        has_overrides = self.mask_key or self.positions_mm
        return compute_key(self.mask_key, self.positions_mm) if has_overrides else ""


class CohortOverrides:
    """The masks and candidates that a request gives, or else those that the cohort remembers.

    Parameters
    ----------
    request : RunRequest
        The run's arguments.
    cohort : Cohort
        The cohort.
    """

    def __init__(self, request: RunRequest, cohort: Cohort) -> None:
        self._get_scan_digest = cohort.get_scan_digest
        self._listed_ids: dict[str, Collection[str]] = {}  # by parameter, if the request has it
        self._masks: dict[str, ScanSource] = {}
        self._is_single_mask = False
        self.mask_directory = cohort.state.mask_directory
        self.mask_setting = cohort.state.mask_setting
        if request.masks is False:
            self.mask_directory, self.mask_setting = None, ""
        elif request.masks is not None:
            path = os.path.abspath(os.path.expanduser(request.masks))
            self._listed_ids["masks"] = self._masks = _find_masks(path)
            if not self._masks:
                raise InputError(f"{request.masks}: there is no NIfTI, NRRD or MetaImage mask")
            self._is_single_mask = os.path.isfile(path)
            self.mask_directory = None if self._is_single_mask else path
            self.mask_setting = cohort.compute_digest("masks", path)
        elif self.mask_directory and os.path.isdir(self.mask_directory):
            self._masks = _find_masks(self.mask_directory)

        if request.candidates is None:
            self.candidate_lists = read_candidate_lists(cohort.store)
        elif request.candidates is False:
            self.candidate_lists = {}
        else:
            table = read_table(
                request.candidates, text=["scan_id"], numbers=POSITION_COLUMNS, others=False
            )
            if table.empty:
                raise InputError(f"{get_table_name(request.candidates)}: no candidate is listed")
            self._listed_ids["candidates"] = table["scan_id"].unique().tolist()
            self.candidate_lists = {
                cohort.get_scan_digest(scan_id): rows[POSITION_COLUMNS].to_numpy().tolist()
                for scan_id, rows in table.groupby("scan_id")
            }

    @property
    def has_masks(self) -> bool:
        """Whether the run reads mask files."""
        return bool(self._masks)

    def validate_ids(self, scan_digests: Collection[str]) -> None:
        """Warn of ids that match none of these scans, and raise if no id matches."""
        self._is_single_mask &= len(scan_digests) == 1
        for parameter, scan_ids in self._listed_ids.items():
            unknown = [each for each in scan_ids if self._get_scan_digest(each) not in scan_digests]
            if not unknown or (parameter == "masks" and self._is_single_mask):
                continue
            message = f"names {len(unknown)} unknown scans, such as {unknown[0]!r}"
            if len(unknown) == len(scan_ids):
                raise InputError(f"`{parameter}` {message}, and no known scan_id")
            log.warning("The list of %s %s", parameter, message)

    def get_scan_overrides(self, record: ScanRecord) -> DetectionOverrides:
        """Return the overrides that apply to one scan."""
        positions_mm = None
        if self.candidate_lists:
            positions_mm = self.candidate_lists.get(self._get_scan_digest(record.scan_id))
        if self._is_single_mask:
            (mask,) = self._masks.values()
        elif record.scan_id in self._masks:
            mask = self._masks[record.scan_id]
        else:
            # A remembered mask outlives its file, since the stored lumen equals it.
            is_remembered = "masks" not in self._listed_ids and self.mask_setting
            is_kept = is_remembered and record.mask_setting == self.mask_setting
            return DetectionOverrides(record.mask_key if is_kept else "", None, positions_mm)
        mask_key = compute_key(mask.fingerprint, mask.change_stamp)
        return DetectionOverrides(mask_key, mask.files[0], positions_mm)


def _find_masks(path: PathLike) -> dict[str, ScanSource]:
    masks = {mask.scan_id: mask for mask in find_scans([path]).scans if mask.kind == "image"}
    for mask in masks.values():
        if len(mask.files) > 1:
            raise InputError(f"two masks have one name: {' and '.join(mask.files)}")
    return masks
