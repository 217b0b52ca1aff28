"""The exam stage: pair the findings of an exam's scans into lesions, and join their coverage."""

import json
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from mtdist.anatomy import find_coverage_problems, summarize_segments
from mtdist.anatomy.pairing import ExamReading, ExamScan, join_scans
from mtdist.incremental.config import RunConfig
from mtdist.incremental.scan_runner import describe_error, notify_stage_callbacks
from mtdist.incremental.tasks import ExamOutcome, ExamTask
from mtdist.incremental.worker_access import open_cohort_on_worker
from mtdist.schema import (
    EXAM_SEGMENTS_DTYPES,
    LESIONS_DTYPES,
    SEGMENTS_DTYPES,
    Problem,
    ReasonCode,
    Stage,
)
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.csv_tables import parse_findings
from mtdist.storage.cohort.exams import (
    EXAM_SEGMENTS_MEMBER,
    LESIONS_MEMBER,
    ExamSummary,
    encode_archive,
    get_member_name,
)
from mtdist.storage.cohort.records import ScanRecord, compute_key
from mtdist.storage.cohort.result_tables import FINDINGS, SEGMENTS
from mtdist.storage.cohort.scans import CorruptResultError
from mtdist.storage.cohort.status import join_codes, list_problems
from mtdist.storage.file_store import StorageError
from mtdist.storage.tables import encode_table

# These problems leave the rest of a scan's images valid, so its segments keep their coverage.
_LOCAL_CODES = {
    ReasonCode.BLANK_SLICES,
    ReasonCode.CORRUPT_SLICES,
    ReasonCode.CORRUPT_VOLUME,
    ReasonCode.MISSING_SLICES,
    ReasonCode.OUTSIDE_VOLUME,
    ReasonCode.SOURCE_CONFLICT,
    ReasonCode.SOURCE_DEGRADED,
}
_PAIRING_COLUMNS = ["normal_x", "normal_y", "normal_z", "fluid_hu"]


@dataclass
class _LoadedScan:
    record: ScanRecord
    findings: pd.DataFrame
    centerline: pd.DataFrame
    candidates: pd.DataFrame
    # The problems that another position's coverage cannot make up for.
    faults: list[Problem] = field(default_factory=list)


def run_exam_stage(config: RunConfig, task: ExamTask) -> ExamOutcome:
    """Compute the result of one exam from the stored results of its scored scans.

    Raises
    ------
    StorageError
        If the cohort's storage fails. Any other error becomes the exam's problem.
    """
    notify_stage_callbacks(task.exam_id, "exam")
    cohort = open_cohort_on_worker(config.cohort_url, config.salt_digest)
    scans, corrupt_stages = [], {}
    for scan_id in task.scan_ids:
        record, directory = cohort.read_record(scan_id), cohort.get_scan_directory(scan_id)
        assert record.detect
        stage = Stage.DETECT
        try:
            centerline = directory.read_table(record.files["centerline"])
            candidates = directory.read_table(record.files["candidates"])
            stage = Stage.CLASSIFY
            findings = parse_findings(directory.read_bytes(record.files["findings"]))
        except CorruptResultError:
            corrupt_stages[scan_id] = stage
            continue
        faults = [each for each in list_problems(record) if each not in record.detect.joinable]
        scans.append(_LoadedScan(record, findings, centerline, candidates, faults))
    if corrupt_stages:
        return ExamOutcome(None, None, corrupt_stages)
    try:
        return _join_exam(cohort, task, scans)
    except StorageError:
        raise
    except Exception as error:
        return ExamOutcome(ExamSummary(task.key, None, [describe_error(error, "pairing")]), None)


def _join_exam(cohort: Cohort, task: ExamTask, scans: list[_LoadedScan]) -> ExamOutcome:
    reading = join_scans(
        [
            ExamScan(
                scan.centerline,
                scan.findings.join(scan.candidates[_PAIRING_COLUMNS], on="candidate"),
                is_fit=not scan.faults,
            )
            for scan in scans
        ]
    )
    # The prefix makes the ids unique in the cohort, and equal in two cohorts.
    prefix = compute_key(task.patient_id, task.exam_id)[:10]
    lesion_ids = np.array([f"L{prefix}-{n + 1}" for n in range(len(reading.lesions))], object)
    lesions = reading.lesions.assign(
        exam_id=task.exam_id, patient_id=task.patient_id, lesion_id=lesion_ids
    )
    sizes = ["distance_mm", "diameter_mm", "height_mm", "volume_mm3", "mean_hu"]
    lesions = lesions[list(LESIONS_DTYPES)].round(dict.fromkeys(sizes, 3))
    scan_digests = {
        scan.record.scan_id: cohort.get_scan_digest(scan.record.scan_id) for scan in scans
    }
    exam_segments = summarize_segments(reading.coverage)[list(EXAM_SEGMENTS_DTYPES)]
    members = {
        "scans.json": json.dumps(scan_digests).encode(),
        LESIONS_MEMBER: encode_table(lesions),
        EXAM_SEGMENTS_MEMBER: encode_table(exam_segments),
    }
    for index, (scan, digest) in enumerate(zip(scans, scan_digests.values(), strict=True)):
        findings = scan.findings.assign(lesion_id=lesion_ids[reading.lesion_indices[index]])
        distances_mm = np.asarray(reading.reference_distances_mm[index], "<f8")
        members[get_member_name(digest, FINDINGS)] = encode_table(findings)
        members[get_member_name(digest, SEGMENTS)] = encode_table(_summarize_scan(scan))
        members[get_member_name(digest, "distances")] = distances_mm.tobytes()
    marked_diameters = lesions["diameter_mm"][lesions["marked"]]
    summary = ExamSummary(
        task.key,
        None,
        _list_exam_problems(scans, reading),
        len(marked_diameters),
        float(marked_diameters.max()) if len(marked_diameters) else None,
        float(lesions["score"].max()) if len(lesions) else None,
    )
    return ExamOutcome(summary, encode_archive(members))


def _list_exam_problems(scans: list[_LoadedScan], reading: ExamReading) -> list[Problem]:
    """Return no problem only if every part of the colon was searched in one of the fit scans."""
    if any(not list_problems(scan.record) for scan in scans):
        return []
    if len(scans) == 1:
        return list_problems(scans[0].record)
    fit_scans = [scan for scan in scans if not scan.faults]
    if len(fit_scans) > 1:
        problems = find_coverage_problems(reading.coverage)
        if not problems:
            return []
    else:
        problems = list_problems(fit_scans[0].record) if fit_scans else []
    return problems + [
        Problem(problem.code, f"scan {scan.record.scan_id}: {problem}")
        for scan in scans
        if scan.faults
        for problem in list_problems(scan.record)
    ]


def _summarize_scan(scan: _LoadedScan) -> pd.DataFrame:
    segments = summarize_segments(scan.centerline).assign(scan_id=scan.record.scan_id)
    if image_faults := [fault for fault in scan.faults if fault.code not in _LOCAL_CODES]:
        segments = segments.assign(searched_fraction=0.0, reason_codes=join_codes(image_faults))
    return segments[list(SEGMENTS_DTYPES)]
