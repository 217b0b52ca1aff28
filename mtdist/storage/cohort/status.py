"""A scan's row of status.csv, derived from its record."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

from mtdist.schema import BOUNDS_COLUMNS, METADATA_COLUMNS, Problem, ReasonCode, Stage, Status
from mtdist.storage.cohort.records import STAGES, ScanRecord, StageResult

CORRUPT_VOLUME = Problem(
    ReasonCode.CORRUPT_VOLUME, "its stored volume is damaged: run again with its source"
)
_MISSING_RECORD = Problem(
    ReasonCode.MISSING_RECORD, "its record is missing or corrupt: run again with its source"
)
_NOT_SEARCHED = Problem(ReasonCode.NOT_SEARCHED, "not searched yet")
_NOT_SCORED = Problem(ReasonCode.NOT_SCORED, "not scored yet")

StatusRow = dict[str, Any]  # by the columns of `STATUS_DTYPES`; an absent column is empty


def count_statuses(statuses: Iterable[str]) -> dict[str, int]:
    """Return how often each status occurs. `skipped` is listed only if it occurs."""
    counts = Counter(statuses)
    return {
        status.value: counts[status]
        for status in Status
        if status != Status.SKIPPED or counts[status]
    }


def join_codes(problems: Iterable[Problem]) -> str:
    """Return the distinct codes of `problems` as a `reason_codes` cell."""
    return ";".join(dict.fromkeys(problem.code for problem in problems))


def list_problems(record: ScanRecord) -> list[Problem]:
    """Return the reasons why a scan cannot be called negative, even when it is scored."""
    problems = [problem for result in _list_results(record) for problem in result.problems]
    if record.source_problem:
        problems.append(record.source_problem)
    if record.is_volume_corrupt:
        problems.append(CORRUPT_VOLUME)
    return problems


def make_status_row(record: ScanRecord, scoring_key: str | None) -> StatusRow:
    """Return a scan's status.

    Parameters
    ----------
    record : ScanRecord
        The scan.
    scoring_key : str or None
        The cohort's key. Findings with another key are outdated, and do not count.
    """
    ingest, detect, classify = record.ingest, record.detect, record.classify
    bounds = dict(zip(BOUNDS_COLUMNS, ingest.bounds_mm, strict=True)) if ingest else {}
    if record.error:
        return _make_row(record, Status.FAILED, [record.error]) | bounds
    if record.skipped_for:
        message = f"scan {record.skipped_for}, a better reconstruction of it, is searched instead"
        return _make_row(
            record, Status.SKIPPED, [Problem(ReasonCode.REDUNDANT_RECONSTRUCTION, message)]
        )
    problems = list_problems(record)
    progress: StatusRow = {"problems": "; ".join(problems)}
    if detect:
        progress["candidates"] = detect.candidate_count
    if classify and classify.scoring_key == scoring_key:
        revision = record.get_key(Stage.RENDER) or classify.key
        progress |= {"stage": Stage.SCORE, "marks": classify.mark_count, "revision": revision}
    else:
        progress["stage"] = Stage.DETECT if detect else Stage.INGEST
        problems.insert(0, _NOT_SCORED if detect else _NOT_SEARCHED)
    notes = [note for result in _list_results(record) for note in result.notes]
    status = Status.INCOMPLETE if problems else Status.OK
    return _make_row(record, status, problems, notes) | progress | bounds


def make_waiting_row(record: ScanRecord, plan_reason: str) -> StatusRow:
    """Return the status of a scan whose task has not finished."""
    problem = Problem(ReasonCode.NOT_SEARCHED, f"waiting to be searched ({plan_reason})")
    return _make_row(record, Status.INCOMPLETE, [problem])


def make_missing_record_row(scan_id: str, patient_id: str) -> StatusRow:
    """Return the status of a known scan that has no valid record."""
    return _make_row(ScanRecord(scan_id, patient_id), Status.FAILED, [_MISSING_RECORD])


def _list_results(record: ScanRecord) -> list[StageResult]:
    return [record.results[stage] for stage in STAGES if stage in record.results]


def _make_row(
    record: ScanRecord, status: Status, problems: list[Problem], notes: Iterable[str] = ()
) -> StatusRow:
    return {
        "scan_id": record.scan_id,
        "patient_id": record.patient_id,
        "position": record.position,
        "status": status,
        "reason": "; ".join([*problems, *notes]),
        "reason_codes": join_codes(problems),
        "exam_id": record.exam_id,
        **{name: record.metadata.get(name) for name in METADATA_COLUMNS},
    }
