"""The cohort's tables, assembled from the records of its scans and the results of its exams."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, Self

from mtdist import schema
from mtdist.storage.cohort.csv_tables import make_table
from mtdist.storage.cohort.exams import (
    LESIONS_MEMBER,
    ExamSummary,
    get_member_name,
    make_exam_row,
    read_exam_index,
    read_members,
)
from mtdist.storage.cohort.records import ScanRecord, compute_key
from mtdist.storage.cohort.scan_index import get_missing_record_ids, read_scan_index
from mtdist.storage.cohort.scans import CorruptResultError, ScanDirectory, list_scan_digests
from mtdist.storage.cohort.state import CohortState
from mtdist.storage.cohort.status import StatusRow, make_missing_record_row, make_status_row
from mtdist.storage.file_store import FileStore
from mtdist.storage.tables import encode_table

STATUS, FINDINGS, SEGMENTS = "status.csv", "findings.csv", "segments.csv"
EXAMS, LESIONS = "exams.csv", "lesions.csv"
ROW_BATCH_SIZE = 1000

_FILE_KEYS = ("findings_name", "centerline_name")
_ROW_KEYS = ("scan_digest", "exam_digest", *_FILE_KEYS, *schema.STATUS_DTYPES)


class CorruptFindingsError(CorruptResultError):
    """The findings of the scans in `scan_digests` fail their checksums."""

    scan_digests: list[str]


class ResultTables:
    """One short row per scan and exam, from which the tables are encoded in bounded memory.

    Parameters
    ----------
    store : FileStore
        The cohort's files.
    state : CohortState
        The cohort's state, for its salt.
    scoring_key : str or None
        Findings with another key are outdated, and are left out.

    Attributes
    ----------
    exam_summaries : dict of str to ExamSummary
        The stored results, by exam digest. Those whose key is outdated are ignored.
    """

    def __init__(self, store: FileStore, state: CohortState, scoring_key: str | None) -> None:
        self.store, self.state, self.scoring_key = store, state, scoring_key
        self.exam_summaries = read_exam_index(store)
        self._rows: dict[str, str] = {}  # by scan id, as JSON, which takes a fifth of the memory

    @classmethod
    def from_records(cls, store: FileStore, state: CohortState) -> Self:
        """Read every record of a cohort."""
        tables, index = cls(store, state, state.scoring_key), read_scan_index(store)
        scan_digests = sorted({*list_scan_digests(store), *index})
        directories = [ScanDirectory(store, scan_digest) for scan_digest in scan_digests]
        records = store.map_concurrently(ScanDirectory.read_record, directories)
        for scan_digest, directory, record in zip(scan_digests, directories, records, strict=True):
            if record:
                tables.add_record(scan_digest, record)
            elif scan_digest in index or directory.list_results():
                ids = get_missing_record_ids(scan_digest, index)
                tables.add_row(scan_digest, make_missing_record_row(*ids))
        return tables

    def __len__(self) -> int:
        return len(self._rows)

    def __contains__(self, scan_id: str) -> bool:
        return scan_id in self._rows

    def add_record(self, scan_digest: str, record: ScanRecord) -> None:
        """Add or replace a scan's status and findings."""
        row = make_status_row(record, self.scoring_key)
        if "marks" in row:
            files = record.files
            row |= {"findings_name": files["findings"], "centerline_name": files.get("centerline")}
        self.add_row(scan_digest, row)

    def add_row(self, scan_digest: str, row: StatusRow) -> None:
        """Add or replace a scan's status."""
        exam_digest = self.state.compute_exam_digest(row["patient_id"], row["exam_id"])
        row = row | {"scan_digest": scan_digest, "exam_digest": exam_digest}
        self._rows[row["scan_id"]] = json.dumps([row.get(key) for key in _ROW_KEYS])

    def discard_scan(self, scan_id: str) -> None:
        """Leave a scan out of the tables."""
        self._rows.pop(scan_id, None)

    def get_row(self, scan_id: str) -> StatusRow:
        """Return a scan's status, with its `scan_digest`, `exam_digest` and `findings_name`."""
        return dict(zip(_ROW_KEYS, json.loads(self._rows[scan_id]), strict=True))

    def iterate_rows(self) -> Iterator[StatusRow]:
        """Yield `get_row` of each scan, by scan id."""
        yield from map(self.get_row, sorted(self._rows))

    def iterate_exams(self) -> Iterator[list[StatusRow]]:
        """Yield the scans of each exam, by patient id and exam id."""
        scan_ids = defaultdict(list)
        for row in self.iterate_rows():
            scan_ids[row["patient_id"], row["exam_id"]].append(row["scan_id"])
        for exam in sorted(scan_ids):
            yield list(map(self.get_row, scan_ids[exam]))

    def get_current_summary(self, scans: list[StatusRow]) -> ExamSummary | None:
        """Return the result of the exam that has these scans, unless it is outdated."""
        summary = self.exam_summaries.get(scans[0]["exam_digest"])
        return summary if summary and summary.key == compute_exam_key(scans) else None

    def list_current_summaries(self) -> dict[str, ExamSummary]:
        """Return the results that are not outdated, by exam digest."""
        return {
            scans[0]["exam_digest"]: summary
            for scans in self.iterate_exams()
            if (summary := self.get_current_summary(scans))
        }

    def compute_content_key(self) -> str:
        """Return a digest that changes when any table would."""
        key = ""
        for scan_id in sorted(self._rows):
            key = compute_key(key, self._rows[scan_id])
        return compute_key(
            key, [(each.key, each.problems) for _, each in sorted(self.exam_summaries.items())]
        )

    def encode_tables(self) -> dict[str, Iterator[bytes]]:
        """Return lazy chunks of each table, by file name. The tables of statuses are last."""
        exam_rows = (
            make_exam_row(scans, self.get_current_summary(scans)) for scans in self.iterate_exams()
        )
        return {
            FINDINGS: self._join_scan_tables(FINDINGS, schema.FINDINGS_DTYPES),
            SEGMENTS: self._join_scan_tables(SEGMENTS, schema.SEGMENTS_DTYPES),
            LESIONS: self._join_lesions(),
            EXAMS: _encode_rows(exam_rows, schema.EXAMS_DTYPES),
            STATUS: _encode_rows(self.iterate_rows(), schema.STATUS_DTYPES),
        }

    def _list_paired_exams(self) -> list[StatusRow]:
        """Return the first scored scan of each exam whose stored result is current."""
        return [
            next(scan for scan in scans if scan["findings_name"])
            for scans in self.iterate_exams()
            if (summary := self.get_current_summary(scans)) and summary.archive_stamp
        ]

    def _join_lesions(self) -> Iterator[bytes]:
        def read_lesions(row: StatusRow) -> bytes:
            return read_members(self.store, row["exam_digest"], LESIONS_MEMBER)[LESIONS_MEMBER]

        scan_ids = [row["scan_id"] for row in self._list_paired_exams()]
        yield from self._join_tables(read_lesions, scan_ids, schema.LESIONS_DTYPES)

    def _join_scan_tables(self, name: str, dtypes: dict[str, str]) -> Iterator[bytes]:
        paired_exams = {row["exam_digest"] for row in self._list_paired_exams()}

        def read_table(row: StatusRow) -> bytes:
            if row["findings_name"] and row["exam_digest"] in paired_exams:
                member_name = get_member_name(row["scan_digest"], name)
                return read_members(self.store, row["exam_digest"], member_name)[member_name]
            if row["findings_name"] and name == FINDINGS:  # they have no lesion ids yet
                return ScanDirectory(self.store, row["scan_digest"]).read_bytes(
                    row["findings_name"]
                )
            return b""

        yield from self._join_tables(read_table, sorted(self._rows), dtypes)

    def _join_tables(
        self, read_table: Callable[[StatusRow], bytes], scan_ids: list[str], dtypes: dict[str, str]
    ) -> Iterator[bytes]:
        """Concatenate a CSV table for each scan, under one header."""
        errors: dict[str, CorruptResultError] = {}

        def read_or_note_error(scan_id: str) -> bytes:
            row = self.get_row(scan_id)
            try:
                return read_table(row)
            except CorruptResultError as error:
                errors[row["scan_digest"]] = error
                return b""

        has_header = False
        for table in filter(None, self.store.map_concurrently(read_or_note_error, scan_ids)):
            yield table.partition(b"\n")[2] if has_header else table
            has_header = True
        if errors:
            error = CorruptFindingsError(*errors[min(errors)].args)
            error.scan_digests = sorted(errors)
            raise error
        if not has_header:
            yield f"{','.join(dtypes)}\n".encode()


def compute_exam_key(scans: list[StatusRow]) -> str:
    """Return the key that the result of an exam with these scans must have."""
    # A file's name ends in its checksum, so equal results give equal keys.
    inputs = [
        [scan["problems"], *(str(scan[key]).split("-")[-1] for key in _FILE_KEYS)]
        for scan in scans
        if scan["findings_name"]
    ]
    return compute_key(
        schema.EXAM_VERSION, scans[0]["exam_id"], [scan["scan_id"] for scan in scans], inputs
    )


def _encode_rows(rows: Iterable[dict[str, Any]], dtypes: dict[str, str]) -> Iterator[bytes]:
    rows, is_first = iter(rows), True
    while (batch := list(islice(rows, ROW_BATCH_SIZE))) or is_first:
        yield encode_table(make_table(batch, dtypes), header=is_first)
        is_first = False
