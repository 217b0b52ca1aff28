"""The stored result of an exam, and its row of exams.csv.

Each exam has one uncompressed zip file, whose members carry their own checksums. The file
exams.json caches a summary of each, so that a rerun opens none of them.
"""

import io
import json
import re
import zipfile
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from mtdist.schema import (
    EXAM_SEGMENTS_DTYPES,
    LESIONS_DTYPES,
    Problem,
    ReasonCode,
    Status,
)
from mtdist.storage.cohort.csv_tables import parse_findings, parse_table
from mtdist.storage.cohort.records import decode_problem, encode_problem
from mtdist.storage.cohort.scans import CorruptResultError
from mtdist.storage.cohort.status import StatusRow, join_codes
from mtdist.storage.file_store import FileStore

EXAMS_DIRECTORY, EXAM_INDEX = "exams", "exams.json"
LESIONS_MEMBER, EXAM_SEGMENTS_MEMBER = "lesions.csv", "segments.csv"
_ARCHIVE_NAME = re.compile(r"[0-9a-f]{20}\.zip")
_NOT_PAIRED = Problem(ReasonCode.NOT_SCORED, "its findings are not paired yet")


class ExamSummary(NamedTuple):
    """What exams.csv needs of an exam's result. It is stored as a list."""

    key: str  # a digest of the scans' results
    archive_stamp: str | None  # None if the exam's task failed
    problems: list[Problem]
    mark_count: int | None = None
    max_diameter_mm: float | None = None  # of the marked lesions
    score: float | None = None  # of the best lesion, marked or not


@dataclass(frozen=True, repr=False)
class ExamResult:
    """The lesions and coverage of one exam.

    Attributes
    ----------
    lesions : pandas.DataFrame
        Its rows of lesions.csv.
    segments : pandas.DataFrame
        The coverage of each segment, joined over its scans.
    findings : dict of str to pandas.DataFrame
        Each scored scan's rows of findings.csv, by scan id.
    reference_distances_mm : dict of str to numpy.ndarray
        By scan id, the distance of each centerline row on the exam's common axis, which the
        lesions' `distance_mm` also uses. It is NaN where the scan is not registered.
    """

    lesions: pd.DataFrame
    segments: pd.DataFrame
    findings: dict[str, pd.DataFrame]
    reference_distances_mm: dict[str, np.ndarray]

    def __repr__(self) -> str:
        return f"ExamResult({len(self.findings)} scans, {self.lesions['marked'].sum()} marks)"


def get_archive_name(exam_digest: str) -> str:
    """Return the name of an exam's file in the cohort."""
    return f"{EXAMS_DIRECTORY}/{exam_digest}.zip"


def get_member_name(scan_digest: str, name: str) -> str:
    """Return the name under which an exam's file holds one scan's table."""
    return f"{scan_digest}/{name}"


def list_archive_stamps(store: FileStore) -> dict[str, str]:
    """Return the stamp of each exam's file, by exam digest."""
    stamps = store.list_stamps(EXAMS_DIRECTORY)
    return {name[:-4]: stamps[name] for name in stamps if _ARCHIVE_NAME.fullmatch(name)}


def encode_archive(members: dict[str, bytes]) -> bytes:
    """Return an exam's file with these members."""
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data)
    return content.getvalue()


def read_members(store: FileStore, exam_digest: str, name: str | None = None) -> dict[str, bytes]:
    """Return the member `name` of an exam's file, or all members, or raise `CorruptResultError`."""
    archive_name = get_archive_name(exam_digest)
    corruption = zipfile.BadZipFile, FileNotFoundError, KeyError, EOFError, RuntimeError
    with (
        suppress(*corruption, UnicodeError),
        zipfile.ZipFile(io.BytesIO(store.read(archive_name))) as archive,
    ):
        return {each: archive.read(each) for each in ([name] if name else archive.namelist())}
    raise CorruptResultError(f"{store.url}/{archive_name}")


def read_exam_result(store: FileStore, exam_digest: str) -> ExamResult:
    """Read and parse an exam's file."""
    members = read_members(store, exam_digest)
    scan_digests = json.loads(members["scans.json"])
    return ExamResult(
        parse_table(members[LESIONS_MEMBER], LESIONS_DTYPES),
        parse_table(members[EXAM_SEGMENTS_MEMBER], EXAM_SEGMENTS_DTYPES),
        {
            scan_id: parse_findings(members[get_member_name(digest, "findings.csv")])
            for scan_id, digest in scan_digests.items()
        },
        {
            scan_id: np.frombuffer(members[get_member_name(digest, "distances")], "<f8")
            for scan_id, digest in scan_digests.items()
        },
    )


def read_exam_index(store: FileStore) -> dict[str, ExamSummary]:
    """Return the summaries of the exams whose files are unchanged, by exam digest."""
    stamps = list_archive_stamps(store)
    with suppress(FileNotFoundError, json.JSONDecodeError, UnicodeError):
        return {
            digest: ExamSummary(key, stamp, list(map(decode_problem, problems)), *values)
            for digest, (key, stamp, problems, *values) in json.loads(
                store.read(EXAM_INDEX)
            ).items()
            if stamp is not None and stamps.get(digest) == stamp
        }
    return {}


def write_exam_index(store: FileStore, summaries: dict[str, ExamSummary]) -> None:
    """Write the summaries, and delete the files of all other exams."""
    document = {
        digest: summary._replace(problems=list(map(encode_problem, summary.problems)))  # type: ignore[arg-type]
        for digest, summary in summaries.items()
    }
    store.write_if_changed(EXAM_INDEX, json.dumps(document, sort_keys=True).encode())
    for digest in list_archive_stamps(store).keys() - summaries.keys():
        store.delete(get_archive_name(digest))


def make_exam_row(scans: list[StatusRow], summary: ExamSummary | None) -> dict[str, Any]:
    """Return an exam's row of exams.csv.

    Parameters
    ----------
    scans : list of dict
        The statuses of its scans.
    summary : ExamSummary or None
        Its current result, or None if it has none.
    """
    active_scans = [scan for scan in scans if scan["status"] != Status.SKIPPED]
    unscored_scans = [scan for scan in active_scans if scan["marks"] is None]
    reasons = [f"scan {scan['scan_id']}: {scan['reason']}" for scan in unscored_scans]
    row = {
        "exam_id": scans[0]["exam_id"],
        "patient_id": scans[0]["patient_id"],
        "study_date": max(scan["study_date"] or "" for scan in scans),
        "scan_count": len(active_scans),
    }
    if summary:
        problems = summary.problems
        row |= {
            "marks": summary.mark_count,
            "max_diameter_mm": summary.max_diameter_mm,
            "score": summary.score,
            "revision": summary.key,
        }
    elif active_scans and len(unscored_scans) == len(active_scans):
        problems = []
    else:
        problems = [_NOT_PAIRED]
    if summary and not problems:
        return row | {"status": Status.OK, "reason": "; ".join(reasons), "reason_codes": ""}
    codes = [join_codes(problems), *(scan["reason_codes"] for scan in unscored_scans)]
    is_failed = {scan["status"] for scan in active_scans} == {Status.FAILED}
    return row | {
        "status": Status.FAILED if is_failed else Status.INCOMPLETE,
        "reason": "; ".join([*problems, *reasons]),
        "reason_codes": ";".join(dict.fromkeys(filter(None, ";".join(codes).split(";")))),
    }
