"""The task that verifies one exam's source series and writes its DICOM objects."""

import re
from pathlib import Path
from typing import NamedTuple

import pandas as pd
from pydicom import Dataset

from mtdist.errors import InputError
from mtdist.imaging import ScanSource, Volume, read_scan
from mtdist.incremental.scan_runner import describe_error
from mtdist.pipeline.reporting.export_directory import compute_file_digest
from mtdist.report.dicom.content import (
    ExamContent,
    Row,
    ScanContent,
    Scoring,
    format_title,
)
from mtdist.report.dicom.instances import make_uid, write_instance
from mtdist.report.dicom.segmentation import compute_labels, make_segmentation
from mtdist.report.dicom.series import SourceSeries, read_source_series
from mtdist.report.dicom.structured_report import make_structured_report
from mtdist.report.dicom.summary import MAX_SHOWN_LESIONS, make_summary, render_finding
from mtdist.report.images import get_position
from mtdist.schema import SEGMENTS, Stage, Status
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.file_store import StorageError

_CANDIDATE_COLUMNS = ["normal_x", "normal_y", "normal_z", "fluid_hu"]


class ScanTask(NamedTuple):
    """A scan's row of status.csv, with its file's name, and the series that may be its source."""

    row: Row
    sources: list[ScanSource]


class ExamTask(NamedTuple):
    """An exam's row of exams.csv, with its files' names, and its scans that are not skipped."""

    row: Row
    scans: list[ScanTask]


class ExamOutcome(NamedTuple):
    """The digests of an exam's staged files by name, and its scans' errors by scan id."""

    digests: dict[str, str]
    errors: dict[str, str]


def stage_exam(
    cohort_url: str, staging_directory: Path, scoring: Scoring, task: ExamTask
) -> ExamOutcome:
    """Write an exam's files into `staging_directory`.

    Raises
    ------
    StorageError
        If the cohort's storage fails. Any other error is returned as that of the exam's scans.
    """
    try:
        return _write_exam(Cohort(cohort_url), staging_directory, scoring, task)
    except StorageError:
        raise
    except Exception as error:
        message = str(describe_error(error, "the export"))
        return ExamOutcome({}, {scan.row["scan_id"]: message for scan in task.scans})


def _write_exam(cohort: Cohort, directory: Path, scoring: Scoring, task: ExamTask) -> ExamOutcome:
    exam = _read_exam_content(cohort, scoring, task)
    errors, segmentations = {}, {}
    for index, scan in enumerate(task.scans):
        try:
            segmentations[index] = _prepare_scan(cohort, exam, index, scan)
        except StorageError:
            raise
        except Exception as error:
            errors[scan.row["scan_id"]] = message = str(describe_error(error, "the export"))
            if exam.lesions is not None and scan.row["stage"] == Stage.SCORE:
                # The PACS may hold other images than those that were searched.
                exam.status = Status.INCOMPLETE
                exam.reasons.append(f"scan {scan.row['scan_id']} was not exported: {message}")
    all_series = [scan.series for scan in exam.scans if scan.series]
    if not all_series:
        return ExamOutcome({}, errors)
    exam.reasons = [_replace_scan_ids(reason, task, exam) for reason in exam.reasons]

    names = [task.row["report"], task.row["summary"]]
    for subject, dataset in (
        ("report", make_structured_report(exam)),
        ("summary", make_summary(exam)),
    ):
        title = format_title(exam.status, subject)
        write_instance(dataset, all_series[0].identity, title, directory / task.row[subject])
    for index, segmentation in segmentations.items():
        row, series = task.scans[index].row, exam.scans[index].series
        assert series
        status = row["status"] if exam.status == Status.OK else exam.status
        title = format_title(status, f"{row['position'][:15]} mask".strip())
        write_instance(segmentation, series.identity, title, directory / row["segmentation"])
        names.append(row["segmentation"])
    return ExamOutcome({name: compute_file_digest(directory / name) for name in names}, errors)


def _read_exam_content(cohort: Cohort, scoring: Scoring, task: ExamTask) -> ExamContent:
    row = task.row
    exam = ExamContent(
        status=row["status"],
        reasons=[row["reason"]] if row["reason"] else [],
        lesions=None,
        segments=pd.DataFrame({"segment": SEGMENTS, "searched_fraction": 0.0}),
        scans=[ScanContent(scan.row["position"]) for scan in task.scans],
        scoring=scoring,
    )
    if pd.isna(row["marks"]):
        return exam
    result = cohort.read_exam(row["patient_id"], row["exam_id"])
    marked = result.lesions[result.lesions["marked"]]
    exam.lesions, exam.segments = marked.to_dict("records"), result.segments
    for scan, content in zip(task.scans, exam.scans, strict=True):
        if (findings := result.findings.get(scan.row["scan_id"])) is not None:
            findings = findings[findings["lesion_id"].isin(marked["lesion_id"])]
            content.findings = findings.to_dict("records")
    for lesion in exam.lesions:
        # A `lesion_id` may name another lesion after rescoring, so the UID does not use it.
        positions = [get_position(finding).tolist() for _, finding in exam.list_findings(lesion)]
        lesion["tracking_uid"] = make_uid(str([row["patient_id"], row["exam_id"], positions]))
    return exam


def _prepare_scan(cohort: Cohort, exam: ExamContent, index: int, task: ScanTask) -> Dataset:
    """Give `exam.scans[index]` its series and images, and return its segmentation."""
    content, scan_id = exam.scans[index], task.row["scan_id"]
    if not task.sources:
        if cohort.read_record(scan_id).metadata.get("study_uid"):
            raise InputError("its series is not in the source")
        raise InputError("it has no DICOM study: it came from an image file, or lacks a study UID")
    if task.row["stage"] != Stage.SCORE or exam.lesions is None:
        # Nothing is stated about its voxels, so they are not compared.
        content.series = read_source_series(task.sources[0].files, ())
        is_scored = task.row["stage"] == Stage.SCORE
        raise InputError("its findings are not paired yet" if is_scored else "it has no findings")
    volume, series = _read_searched_series(cohort, task)
    content.series = series

    lesions = {lesion["lesion_id"]: lesion for lesion in exam.lesions}
    shown_ids = list(lesions)[:MAX_SHOWN_LESIONS]
    candidates = cohort.candidates(scan_id)[_CANDIDATE_COLUMNS]
    findings = [row | candidates.loc[row["candidate"]].to_dict() for row in content.findings]
    for finding in findings:
        if finding["lesion_id"] in shown_ids:
            content.images[finding["lesion_id"]] = render_finding(volume, finding)
    labels = compute_labels(volume, cohort.lumen(scan_id), findings, series)
    labeled_lesions = [lesions[finding["lesion_id"]] for finding in findings]
    return make_segmentation(labels, labeled_lesions, series, exam.scoring, index)


def _read_searched_series(cohort: Cohort, task: ScanTask) -> tuple[Volume, SourceSeries]:
    """Read the series whose voxels and geometry have the digest of the stored volume."""
    record = cohort.read_record(task.row["scan_id"])
    assert record.ingest
    cause = "has other voxels or geometry than the scan that was searched"
    for source in sorted(task.sources, key=lambda source: source.position != record.position):
        try:
            scan = read_scan(source)
        except InputError as error:
            cause = f"cannot be read: {error}"
            continue
        if scan.digest == record.ingest.digest:
            series = read_source_series(source.files, scan.slice_numbers)
            if not series.frames:
                raise InputError("none of its valid slices has an SOPInstanceUID")
            return scan.volume, series
        del scan
    raise InputError(f"its series in the source {cause}")


def _replace_scan_ids(reason: str, task: ExamTask, exam: ExamContent) -> str:
    """Name scans as a viewer lists them. Their ids are long UIDs, or a manifest's names."""
    labels = {
        scan.row["scan_id"]: content.label
        for scan, content in zip(task.scans, exam.scans, strict=True)
    }
    pattern = "|".join(map(re.escape, sorted(labels, key=len, reverse=True)))
    return re.sub(rf"scan ({pattern})(?=:| was )", lambda match: labels[match[1]], reason)
