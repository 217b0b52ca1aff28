"""What the tasks of scans and exams receive and return."""

from dataclasses import asdict, dataclass, field

from mtdist.imaging.metadata import ScanMetadata
from mtdist.imaging.sources import ScanSource
from mtdist.incremental.overrides import DetectionOverrides
from mtdist.incremental.planner import DiscoveredScan, ScanPlan
from mtdist.incremental.reconstructions import PreferredScan
from mtdist.schema import Stage
from mtdist.storage.cohort.exams import ExamSummary
from mtdist.storage.cohort.records import ScanRecord


@dataclass(frozen=True)
class SourceFragment:
    """The files of one scan that lie in one directory."""

    source: ScanSource  # under the manifest's names
    original_id: str  # the id that the files give
    identity: list[str] | None
    exam_id: str  # the manifest's
    metadata: ScanMetadata


@dataclass(frozen=True)
class ScanTask:
    """The input of one scan's task."""

    record: ScanRecord
    plan: ScanPlan
    overrides: DetectionOverrides
    discovered: DiscoveredScan | None
    fragments: list[SourceFragment]  # empty unless the plan needs the source
    patient_suffix: str
    preferred: PreferredScan | None = None  # if it covers this scan, this one is skipped

    def apply_names(self, record: ScanRecord) -> None:
        """Give `record` the source's names. An empty name keeps that of an earlier manifest."""
        named = [fragment for fragment in self.fragments if fragment.source.patient_id]
        patient_id = named[0].source.patient_id if named else record.source_patient_id
        record.set_patient(patient_id, self.patient_suffix)
        if named:
            record.identity = named[0].identity
        if self.discovered and self.discovered.position:
            record.position = self.discovered.position
        for fragment in self.fragments:
            record.manifest_exam_id = fragment.exam_id or record.manifest_exam_id
            record.metadata = record.metadata or asdict(fragment.metadata)


@dataclass
class ScanOutcome:
    """The output of one scan's task."""

    record: ScanRecord
    stage_seconds: dict[str, float] = field(default_factory=dict)
    excluded_digest: str = ""  # the digest that shows the voxels to be a removed patient's
    is_invalidated: bool = False  # a stored result failed its checksum, so the plan is obsolete


@dataclass(frozen=True, slots=True)
class ExamTask:
    """The input of one exam's task."""

    exam_digest: str
    exam_id: str
    patient_id: str
    scan_ids: list[str]  # the scored scans
    key: str


@dataclass(frozen=True)
class ExamOutcome:
    """The output of one exam's task. The holder of the lease stores it."""

    summary: ExamSummary | None
    archive: bytes | None
    corrupt_stages: dict[str, Stage] = field(default_factory=dict)  # by scan id
