"""The rerun decision: a pure function from a record, a source and a configuration to a plan."""

from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from mtdist.incremental.config import RunConfig, compute_ingest_key
from mtdist.schema import Stage
from mtdist.storage.cohort.records import ScanRecord


class DiscoveredScan(NamedTuple):
    """A scan in the sources, as far as it is known without opening its files."""

    fingerprint: str
    change_stamp: str
    patient_digest: str  # "" if neither the files nor the manifest name a patient
    identity: list[str] | None
    position: str
    exam_digest: str  # of the manifest's exam id
    acquisition_digest: str  # equal for reconstructions of one acquisition; "" if unknown
    rank: list[float]  # among those reconstructions, the lowest is the best


class PlanReason(StrEnum):
    """Why a scan has work. The values appear in run.json and in a dry run."""

    NEW = "new"
    CHANGED = "changed"
    FAILED = "failed"
    CORRUPT = "damaged"
    RENAMED = "renamed"
    OUTDATED = "outdated"
    UNFINISHED = "unfinished"
    UNVERIFIED = "unverified"


@dataclass(frozen=True, slots=True)
class ScanPlan:
    """The work for one scan.

    If `stages` starts with ingest, it lists what is due even if the voxels prove unchanged. Each
    further stage whose result the ingest invalidates is then run too.
    """

    reason: PlanReason
    stages: tuple[Stage, ...]
    verify: bool = False  # first check every stored file against its checksum

    @property
    def needs_source(self) -> bool:
        """Whether the task needs the files or the names of the source."""
        return Stage.INGEST in self.stages or self.reason == PlanReason.RENAMED


def plan_scan(
    record: ScanRecord | None,
    source: DiscoveredScan | None,
    config: RunConfig,
    *,
    overrides_key: str = "",
    is_renamed: bool = False,
    is_modified: bool = False,
    verify_all: bool = False,
) -> ScanPlan | None:
    """Decide which stages of one scan are out of date.

    Parameters
    ----------
    record : ScanRecord or None
        The stored state. None for a new scan.
    source : DiscoveredScan or None
        None if the run's sources do not hold the scan.
    config : RunConfig
        The run's configuration.
    overrides_key : str, optional
        The key of the scan's `DetectionOverrides`.
    is_renamed : bool, optional
        The scan's patient, position or exam differs from the record's.
    is_modified : bool, optional
        The size or time of a stored file differs from the record's stamp.
    verify_all : bool, optional
        Read the source and every stored file again.

    Returns
    -------
    ScanPlan or None
        None if the scan is up to date, or if only its absent source could repair it.
    """
    if record is None:
        return ScanPlan(PlanReason.NEW, config.stages)
    if record.skipped_for and source is None:
        return None
    verify = verify_all or is_modified
    stages = _list_outdated_stages(record, config, overrides_key, is_renamed)
    if source and (reason := _get_ingest_reason(record, source, verify_all)):
        return ScanPlan(reason, (Stage.INGEST, *stages), verify)
    is_volume_unusable = record.is_volume_corrupt and (record.error or stages == (Stage.RENDER,))
    if record.failed_stage == Stage.INGEST or is_volume_unusable:
        stages = ()
    if is_renamed:
        return ScanPlan(PlanReason.RENAMED, stages, verify)
    if not stages:
        return ScanPlan(PlanReason.UNVERIFIED, (), True) if verify else None
    if record.error:
        return ScanPlan(PlanReason.FAILED, stages, verify)
    reason = PlanReason.OUTDATED if stages[0] in record.results else PlanReason.UNFINISHED
    return ScanPlan(reason, stages, verify)


def _get_ingest_reason(
    record: ScanRecord, source: DiscoveredScan, verify_all: bool
) -> PlanReason | None:
    if record.fingerprint and record.fingerprint != source.fingerprint:
        return PlanReason.CHANGED
    if record.change_stamp and record.change_stamp != source.change_stamp:
        return PlanReason.CHANGED
    if record.failed_stage == Stage.INGEST or record.source_problem:
        return PlanReason.FAILED
    if record.is_volume_corrupt:
        return PlanReason.CORRUPT
    if verify_all:
        return PlanReason.UNVERIFIED
    if record.get_key(Stage.INGEST) != compute_ingest_key(source.fingerprint, source.change_stamp):
        return PlanReason.OUTDATED
    return None


def _list_outdated_stages(
    record: ScanRecord, config: RunConfig, overrides_key: str, is_renamed: bool
) -> tuple[Stage, ...]:
    """Return the first outdated stage after ingest, and all that follow it."""
    keys = config.compute_stage_keys(record, overrides_key)
    for index, stage in enumerate(config.stages[1:], 1):
        is_outdated = record.get_key(stage) != keys[stage] or stage == record.failed_stage
        if is_outdated or (is_renamed and stage == Stage.CLASSIFY):
            return config.stages[index:]
    return ()
