"""A scan's completion record: which stored files are its results, and what they were made from."""

import hashlib
import json
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self, cast

from mtdist.schema import Problem, ReasonCode, Stage
from mtdist.storage.cohort.format_1 import upgrade_record
from mtdist.storage.cohort.stored_names import (
    NewerFormatError,
    stored_as,
    to_arguments,
    to_document,
)

STAGES = tuple(Stage)


def compute_key(*parts: Any) -> str:
    """Return a digest of JSON values."""
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:20]


@dataclass(kw_only=True)
class StageResult:
    """What a stage stored. `key` is a digest of everything that the result depends on."""

    key: str = stored_as("key", "")
    files: dict[str, str] = stored_as("files", factory=dict)  # file names by role
    problems: list[Problem] = stored_as("problems", factory=list)
    notes: list[str] = stored_as("notes", factory=list)


@dataclass(kw_only=True)
class IngestResult(StageResult):
    """The stored volume."""

    digest: str = stored_as("digest")  # of the voxels and their geometry
    bounds_mm: list[float] = stored_as("bounds")
    slice_numbers: list[int | None] = stored_as("slice_numbers")

    def get_slice_numbers(self, z_mm: Iterable[float]) -> list[int | None]:
        """Return the number of the nearest slice to each height."""
        min_z_mm, max_z_mm, count = self.bounds_mm[2], self.bounds_mm[5], len(self.slice_numbers)
        planes = (int((z - min_z_mm) / (max_z_mm - min_z_mm) * count) for z in z_mm)
        return [self.slice_numbers[min(max(plane, 0), count - 1)] for plane in planes]


@dataclass(kw_only=True)
class DetectResult(StageResult):
    """The lumen, the centerline and the candidates."""

    candidate_count: int = stored_as("count")
    # The messages of those problems that another position's coverage can make up for.
    joinable: list[str] = stored_as("joinable", factory=list)


@dataclass(kw_only=True)
class ClassifyResult(StageResult):
    """The findings. Only those with the same `scoring_key` may share a table."""

    scoring_key: str = stored_as("scoring")
    mark_count: int = stored_as("marks")


_RESULT_TYPES = dict.fromkeys(STAGES, StageResult) | {
    Stage.INGEST: IngestResult,
    Stage.DETECT: DetectResult,
    Stage.CLASSIFY: ClassifyResult,
}


@dataclass
class ScanRecord:
    """The state of one scan. Writing it commits the files that it names."""

    scan_id: str = stored_as("scan_id")
    patient_id: str = stored_as("patient_id", "")  # with `patient_suffix`; "" if unknown
    position: str = stored_as("position", "")
    manifest_exam_id: str = stored_as("exam_id", "")
    metadata: dict[str, Any] = stored_as("metadata", factory=dict)  # the fields of `ScanMetadata`
    skipped_for: str = stored_as("skipped_for", "")  # the reconstruction that is searched instead
    # Salted digests of issuer, birth date and sex. None if the files did not name the patient.
    identity: list[str] | None = stored_as("identity", None)
    patient_suffix: str = stored_as("patient_suffix", "")  # separates people who share an id
    fingerprint: str = stored_as("fingerprint", "")  # of the source's paths, sizes and times
    change_stamp: str = stored_as("change_stamp", "")  # of the source's inode change times
    origins: list[str] = stored_as("origins", factory=list)  # digests of the source's directories
    mask_key: str = stored_as("mask_key", "")  # of the user's mask that `detect` last used
    mask_setting: str = stored_as("mask_setting", "")  # the cohort's `mask_setting` at that time
    results: dict[Stage, StageResult] = stored_as("results", factory=dict)
    failed_stage: Stage | None = stored_as("failed_stage", None)
    error: Problem | None = stored_as("error", None)
    # Why the source's current content did not replace the stored volume.
    source_problem: Problem | None = stored_as("source_problem", None)
    is_volume_corrupt: bool = stored_as("volume_damaged", False)
    files_stamp: str = stored_as("stamp", "")  # of the stored files, when they were last valid

    @classmethod
    def from_bytes(cls, data: bytes) -> Self:
        """Parse a record of any released format.

        Raises
        ------
        NewerFormatError
            If a later version of mtdist wrote it.
        ValueError
            If it fails its checksum.
        """
        checksum, _, body = data.removeprefix(b'{"checksum": "').partition(b'", "record": ')
        if hashlib.sha256(body[:-1]).hexdigest()[:16].encode() != checksum:
            raise ValueError("the record fails its checksum")
        record = cls(**to_arguments(cls, upgrade_record(json.loads(body[:-1]))))
        try:
            record.results = dict(map(_decode_result, record.results.items()))
            record.failed_stage = record.failed_stage and Stage(record.failed_stage)
            record.error = decode_problem(record.error)
            record.source_problem = decode_problem(record.source_problem)
        except ValueError as error:
            raise NewerFormatError(f"it needs a newer mtdist: {error}") from None
        return record

    def to_bytes(self) -> bytes:
        """Encode the record as JSON with a checksum."""
        results = {
            stage: to_document(result) | {"problems": list(map(encode_problem, result.problems))}
            for stage, result in self.results.items()
        }
        document = to_document(self) | {
            "results": results,
            "error": encode_problem(self.error),
            "source_problem": encode_problem(self.source_problem),
        }
        body = json.dumps(document).encode()
        checksum = hashlib.sha256(body).hexdigest()[:16].encode()
        return b'{"checksum": "%s", "record": %s}' % (checksum, body)

    @property
    def ingest(self) -> IngestResult | None:
        """The ingest stage's result."""
        return cast(IngestResult | None, self.results.get(Stage.INGEST))

    @property
    def detect(self) -> DetectResult | None:
        """The detect stage's result."""
        return cast(DetectResult | None, self.results.get(Stage.DETECT))

    @property
    def classify(self) -> ClassifyResult | None:
        """The classify stage's result."""
        return cast(ClassifyResult | None, self.results.get(Stage.CLASSIFY))

    @property
    def source_patient_id(self) -> str:
        """The patient id that the files or the manifest give."""
        return self.patient_id.removesuffix(self.patient_suffix)

    @property
    def exam_id(self) -> str:
        """The manifest's exam id, or else the study's UID, the patient id or the scan id."""
        study_uid = self.metadata.get("study_uid")
        return self.manifest_exam_id or study_uid or self.patient_id or self.scan_id

    @property
    def files(self) -> dict[str, str]:
        """The names of all result files, by role."""
        return {
            role: name for result in self.results.values() for role, name in result.files.items()
        }

    def get_key(self, stage: Stage) -> str | None:
        """Return the key of a stage's result, or None if it has no result."""
        return self.results[stage].key if stage in self.results else None

    def invalidate_from(self, stage: Stage) -> None:
        """Discard the results of `stage` and of all later stages."""
        for later_stage in STAGES[STAGES.index(stage) :]:
            self.results.pop(later_stage, None)

    def set_patient(self, source_patient_id: str, suffix: str) -> None:
        """Set the patient id, and discard the findings if they carry another."""
        if source_patient_id + suffix != self.patient_id:
            self.invalidate_from(Stage.CLASSIFY)
        self.patient_id, self.patient_suffix = source_patient_id + suffix, suffix

    def set_failure(self, stage: Stage, error: Problem) -> None:
        """Record that a stage failed. A failed ingest leaves an intact stored scan usable."""
        if stage == Stage.INGEST and self.ingest and not self.is_volume_corrupt:
            is_conflict = error.code == ReasonCode.SOURCE_CONFLICT
            self.source_problem = Problem(
                error.code if is_conflict else ReasonCode.SOURCE_DEGRADED,
                f"the stored volume was kept, and the source was not searched: {error}",
            )
        else:
            self.failed_stage, self.error = stage, error

    def clear_failure(self) -> None:
        """Record that no stage has failed."""
        self.failed_stage, self.error = None, None


def encode_problem(problem: Problem | None) -> list[str] | None:
    """Return a problem in its stored form, [code, message]."""
    return None if problem is None else [problem.code, str(problem)]


def decode_problem(stored: Any) -> Any:
    """Undo `encode_problem`."""
    return None if stored is None else Problem(ReasonCode(stored[0]), stored[1])


def _decode_result(item: tuple[str, Any]) -> tuple[Stage, StageResult]:
    stage = Stage(item[0])
    result = _RESULT_TYPES[stage](**to_arguments(_RESULT_TYPES[stage], item[1]))
    result.problems = list(map(decode_problem, result.problems))
    return stage, result
