"""A cohort: the directory that holds every scan's volume and results."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.util import get_temp_dir
from pathlib import Path
from typing import Any, Self

import pandas as pd

from mtdist.errors import InputError
from mtdist.imaging.volume import Volume
from mtdist.schema import (
    CENTERLINE_DTYPES,
    EXAMS_DTYPES,
    LESIONS_DTYPES,
    SEGMENTS_DTYPES,
    STATUS_DTYPES,
)
from mtdist.storage.atomic import make_private_directory
from mtdist.storage.cohort.csv_tables import make_table, parse_findings, parse_table
from mtdist.storage.cohort.exams import ExamResult, read_exam_result
from mtdist.storage.cohort.libraries import LibraryEntry, list_library_entries, write_library_entry
from mtdist.storage.cohort.migration import MIGRATION_MARKER, migrate_format_1
from mtdist.storage.cohort.records import ScanRecord
from mtdist.storage.cohort.result_tables import (
    EXAMS,
    FINDINGS,
    LESIONS,
    SEGMENTS,
    STATUS,
    ResultTables,
)
from mtdist.storage.cohort.scans import ScanDirectory
from mtdist.storage.cohort.state import FORMAT_VERSION, STATE, CohortState
from mtdist.storage.file_store import FileStore, StorageError
from mtdist.storage.lease import LOCKS, Lease

MODELS, REPORT = "models", "report"
REPORT_PAGE = f"{REPORT}/index.html"

Location = str | os.PathLike[str]


class Cohort:
    """Read the results of a cohort. Reading needs no lease, and may overlap a run.

    Parameters
    ----------
    location : path-like
        The cohort's directory, or its fsspec URL.
    missing_ok : bool, optional
        Treat a location that holds no cohort as an empty cohort.

    Raises
    ------
    InputError
        If `location` is not a cohort, or has a newer format.

    Examples
    --------
    >>> cohort = Cohort("study")  # doctest: +SKIP
    >>> marks = cohort.findings().query("marked")  # doctest: +SKIP
    >>> block = cohort.volume(marks["scan_id"].iloc[0]).hu[100:110]  # doctest: +SKIP
    """

    def __init__(self, location: Location, missing_ok: bool = False) -> None:
        self.store = FileStore(location)
        self.url = self.store.url
        self.lease: Lease | None = None
        self.exists = self.store.get_stamp(STATE) is not None
        if self.exists:
            self.state = CohortState.from_bytes(self.store.read(STATE), self.url)
        elif missing_ok:
            self.state = CohortState()
        else:
            raise InputError(f"{location} is not a cohort: it has no {STATE}")

    def __repr__(self) -> str:
        return f"Cohort({self.url!r})"

    def statuses(self) -> pd.DataFrame:
        """Return status.csv, which has a row for each scan that a run has discovered."""
        table = self._read_table(STATUS, lambda data: parse_table(data, STATUS_DTYPES))
        for name in ("patient_id", "scan_id"):  # a table of format 1 has no exam ids
            table["exam_id"] = table["exam_id"].mask(table["exam_id"] == "", table[name])
        return table

    def findings(self) -> pd.DataFrame:
        """Return findings.csv: every candidate of every scored scan, best first within a scan."""
        return self._read_table(FINDINGS, parse_findings)

    def read_exams(self) -> pd.DataFrame:
        """Return exams.csv, which has a row for each visit of a patient."""
        return self._read_table(EXAMS, lambda data: parse_table(data, EXAMS_DTYPES))

    def read_lesions(self) -> pd.DataFrame:
        """Return lesions.csv, which has each lesion once for each exam, best first."""
        return self._read_table(LESIONS, lambda data: parse_table(data, LESIONS_DTYPES))

    def read_segments(self) -> pd.DataFrame:
        """Return segments.csv, which has the coverage of the six segments of each scored scan."""
        return self._read_table(SEGMENTS, lambda data: parse_table(data, SEGMENTS_DTYPES))

    def read_exam(self, patient_id: str, exam_id: str) -> ExamResult:
        """Return the lesions, coverage and registration of one exam.

        Parameters
        ----------
        patient_id, exam_id : str
            The exam, as exams.csv names it.

        Returns
        -------
        ExamResult
            The result, which exists if the exam's `marks` are not empty in exams.csv.
        """
        return read_exam_result(self.store, self.state.compute_exam_digest(patient_id, exam_id))

    def read_centerline(self, scan_id: str) -> pd.DataFrame:
        """Return a scan's centerline.

        Parameters
        ----------
        scan_id : str
            The scan.

        Returns
        -------
        pandas.DataFrame
            A row about every 2 mm from the rectum to the cecum, with `x_mm`, `y_mm`, `z_mm`,
            `distance_mm`, `segment`, `is_searched`, `reason_code` and `radius_mm`. It is empty if
            the scan has no colon, or if no run has traced it.
        """
        if name := self.read_record(scan_id).files.get("centerline"):
            return self.get_scan_directory(scan_id).read_table(name)
        return make_table([], CENTERLINE_DTYPES)

    def volume(self, scan_id: str) -> Volume:
        """Open a scan's volume.

        Parameters
        ----------
        scan_id : str
            The scan.

        Returns
        -------
        Volume
            Indexing its `hu` reads only the chunks that are needed.
        """
        return self.get_scan_directory(scan_id).open_volume(self._get_file_name(scan_id, "volume"))

    def volume_url(self, scan_id: str) -> str:
        """Return the path or URL of a scan's OME-Zarr store, for other programs."""
        return self.get_scan_directory(scan_id).get_url(self._get_file_name(scan_id, "volume"))

    def lumen(self, scan_id: str) -> Volume:
        """Return the mask of the lumen that was searched, on a grid of about 2 mm."""
        return self.get_scan_directory(scan_id).read_lumen(self._get_file_name(scan_id, "lumen"))

    def candidates(self, scan_id: str) -> pd.DataFrame:
        """Return a scan's candidates.

        Parameters
        ----------
        scan_id : str
            The scan.

        Returns
        -------
        pandas.DataFrame
            Positions, sizes and features. The index is the `candidate` column of the findings.
        """
        name = self._get_file_name(scan_id, "candidates")
        return self.get_scan_directory(scan_id).read_table(name)

    def scored(self, scan_id: str) -> pd.DataFrame:
        """Return a scan's candidates with the model's scores, before a library adapts them."""
        scores = self.get_scan_directory(scan_id).read_table(self._get_file_name(scan_id, "scores"))
        return self.candidates(scan_id).join(scores)

    def read_scan_findings(self, scan_id: str) -> pd.DataFrame:
        """Return one scan's findings, without reading the others. They have no `lesion_id`."""
        name = self._get_file_name(scan_id, "findings")
        return parse_findings(self.get_scan_directory(scan_id).read_bytes(name))

    def read_assets(self, scan_id: str) -> bytes | None:
        """Return the report's images of a scan, or None if the run did not render them."""
        name = self.read_record(scan_id).files.get("pictures")
        return self.get_scan_directory(scan_id).read_bytes(name) if name else None

    def read_record(self, scan_id: str) -> ScanRecord:
        """Return a scan's completion record."""
        if (record := self.get_scan_directory(scan_id).read_record()) is None:
            raise InputError(f"{self.url} has no scan {scan_id!r}, or its record is corrupt")
        return record

    @property
    def model(self) -> Path | None:
        """The cohort's copy of the model that its findings come from, as a local file."""
        return self.fetch_model_file(self.state.model_name) if self.state.model_name else None

    @property
    def model_description(self) -> str:
        """The model's method, and what it was trained on."""
        return self.state.model_description

    @property
    def library(self) -> str | None:
        """The case library that the findings were adapted with."""
        return self.state.library

    def fetch_model_file(self, name: str) -> Path:
        """Return a file of `models/` as a local path, downloading it from object storage."""
        if self.store.is_local:
            return Path(self.url, MODELS, name)
        # Models hold voxels. Unlike `atexit`, this directory's cleanup runs in forked workers too.
        path = Path(get_temp_dir(), name)
        if not path.exists():
            FileStore(path.parent).write(name, self.store.read(f"{MODELS}/{name}"))
        return path

    def list_libraries(self) -> list[str]:
        """Return every library that was built from this cohort or used with it."""
        return [entry.library_url for entry in list_library_entries(self.store)]

    def add_library(self, location: Location) -> None:
        """Register a library, so that removing a patient reaches it. This needs no lease."""
        url = FileStore(location).url
        entries = [entry for entry in list_library_entries(self.store) if entry.library_url == url]
        if not entries or not self.is_copy_of(entries[0].cohort_url):
            write_library_entry(self.store, LibraryEntry(url, self.url))

    def is_copy_of(self, url: str) -> bool:
        """Return whether `url` is another location that holds this cohort, or may hold it."""
        if FileStore(url).url == self.url:
            return False
        try:
            return Cohort(url, missing_ok=True).state.salt == self.state.salt
        except InputError:
            return True

    def compute_digest(self, kind: str, text: str) -> str:
        """Return a salted digest of an id or a path, which means nothing outside this cohort."""
        return self.state.compute_digest(kind, text)

    def get_scan_digest(self, scan_id: str) -> str:
        """Return the name of a scan's directory."""
        return self.compute_digest("scan", scan_id)

    def get_scan_directory(self, scan_id: str) -> ScanDirectory:
        """Return a scan's directory, which need not exist."""
        return ScanDirectory(self.store, self.get_scan_digest(scan_id))

    @staticmethod
    def is_at(location: Location) -> bool:
        """Return whether `location` holds a cohort."""
        store = FileStore(location)
        return not os.path.isfile(store.url) and store.get_stamp(STATE) is not None

    @classmethod
    @contextmanager
    def open_for_writing(
        cls, location: Location, command: str, create: bool = False
    ) -> Iterator[Self]:
        """Hold a cohort's lease, and migrate the cohort to the current format.

        Parameters
        ----------
        location : path-like
            The cohort.
        command : str
            The command's name, which other writers are told.
        create : bool, optional
            Create the cohort if `location` is absent or empty.
        """
        cohort = cls(location, missing_ok=create)
        if not cohort.exists:
            _prepare_directory(cohort.store)
        with Lease(cohort.store, command) as lease:
            cohort = cls(location, missing_ok=create)
            cohort.lease = lease
            if cohort.state.format_version < FORMAT_VERSION:
                migrate_format_1(cohort.store, cohort.get_scan_digest)
                cohort.update_state(format_version=FORMAT_VERSION)
                cohort.store.delete(MIGRATION_MARKER)
            cohort.update_state()
            yield cohort

    def check_lease(self) -> None:
        """Raise unless this process still holds the lease. Call it before each change."""
        assert self.lease, "only `Cohort.open_for_writing` may change a cohort"
        self.lease.check()

    def update_state(self, **changes: Any) -> None:
        """Change fields of `CohortState`, and write cohort.json if it is new or differs."""
        self.check_lease()
        state = replace(self.state, **changes)
        if state != self.state or not self.exists:
            self.store.write(STATE, state.to_bytes(), durable=True)
            self.state, self.exists = state, True

    def commit_record(self, record: ScanRecord) -> None:
        """Write a scan's record, which makes its results current."""
        self.check_lease()
        self.get_scan_directory(record.scan_id).commit_record(record)

    def _read_table(self, name: str, parse: Callable[[bytes], pd.DataFrame]) -> pd.DataFrame:
        """Read a table, or assemble it from the records if its file is lost or was edited."""
        # In a cohort of format 1, a file with the name of a newer table is the user's.
        is_written = name in (STATUS, FINDINGS) or self.state.format_version > 1
        try:
            if not is_written:
                raise FileNotFoundError(name)
            return parse(self.store.read(name))
        except StorageError:
            raise
        except (FileNotFoundError, ValueError):
            tables = ResultTables.from_records(self.store, self.state)
            return parse(b"".join(tables.encode_tables()[name]))

    def _get_file_name(self, scan_id: str, role: str) -> str:
        record = self.read_record(scan_id)
        if role not in record.files:
            cause = record.error or "`mtdist run` has not reached that stage"
            raise InputError(f"{self.url} has no {role} for scan {scan_id!r}: {cause}")
        return record.files[role]


def _prepare_directory(store: FileStore) -> None:
    names = store.list_names()
    other_names = [name for name in names if name not in (LOCKS, "lost+found") and name[0] != "."]
    if other_names and STATE not in names:
        raise InputError(
            f"{store.url} is not a cohort and is not empty: `cohort` must be a new or empty "
            "directory"
        )
    if store.is_local:
        make_private_directory(store.url)
