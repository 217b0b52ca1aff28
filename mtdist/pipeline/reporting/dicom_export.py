"""Export a cohort's results as DICOM: find each scan's source series, and run a task per exam."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from mtdist.errors import InputError
from mtdist.execution.executor import Executor
from mtdist.execution.tasks import TaskFailure
from mtdist.imaging.filesystem import PathLike, make_absolute
from mtdist.imaging.sources import ScanSource
from mtdist.incremental.manifest import Manifest, resolve_links
from mtdist.incremental.source_index import SourceIndex
from mtdist.pipeline.reporting.dicom_task import ExamOutcome, ExamTask, ScanTask, stage_exam
from mtdist.pipeline.reporting.export_directory import ExportDirectory, compute_file_digest
from mtdist.report.dicom.content import Row, Scoring
from mtdist.schema import Status
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.library.reader import StoredLibrary
from mtdist.storage.model.file import load_model
from mtdist.storage.tables import write_table

_TABLE_NAME = "export.csv"
_FILE_COLUMNS = ["segmentation", "report", "summary"]
_MAX_ID_LENGTH = 150
# The metadata by which a series that a manifest renamed is found.
_MATCHING_KEYS = ("study_uid", "series_description", "kernel")


def export_dicom(
    cohort: Cohort,
    directory: ExportDirectory,
    scan_ids: Iterable[str],
    source: PathLike | Iterable[PathLike],
    executor: Executor,
) -> pd.DataFrame:
    """Write the DICOM objects of the exams that hold the given scans.

    Parameters
    ----------
    cohort : Cohort
    directory : ExportDirectory
    scan_ids : iterable of str
    source : path-like or iterable of path-like
        Where the cohort's DICOM series are.
    executor : Executor

    Returns
    -------
    pandas.DataFrame
        Each scan's status, file names and error. It is also written as export.csv.

    Raises
    ------
    InputError
        If a source is missing or contains `directory`, or a user's file would be overwritten.
    """
    sources = [source] if isinstance(source, str | os.PathLike) else list(source)
    _validate_outside(sources, cohort, directory.path)
    exams = _select_exams(cohort, set(scan_ids))
    scans = [scan for exam in exams for scan in exam["scans"]]
    directory.validate_replaceable(
        [_TABLE_NAME, *(name for exam in exams for name in _list_file_names(exam))]
    )
    index = SourceIndex(cohort, Manifest(None), lambda: executor, lambda: None)
    index.discover_scans(sources, [cohort.url, directory.path], use_cache=True)
    tasks = _ExamTasks(exams, index, _match_series(cohort, index, scans))
    scoring = _describe_scoring(cohort)

    with directory.open_staging() as staging_directory:
        function = partial(stage_exam, cohort.url, staging_directory, scoring)
        with closing(executor.stream_tasks(function, tasks, "export")) as results:
            for exam_index, result in results:
                _commit_exam(directory, staging_directory, exams[exam_index], result)
        columns = ["scan_id", "patient_id", "exam_id", "status", "reason", *_FILE_COLUMNS, "error"]
        table = pd.DataFrame(scans, columns=columns, dtype=str).fillna("")
        table = table.sort_values("scan_id", ignore_index=True)
        write_table(table, staged_path := staging_directory / _TABLE_NAME)
        directory.commit_file(staged_path, _TABLE_NAME, compute_file_digest(staged_path))
    return table


@dataclass
class _ExamTasks:
    """Creates each task when it is submitted, since the paths of all slices may fill gigabytes."""

    exams: list[Row]
    index: SourceIndex
    series_digests: dict[str, list[str]]  # by scan id

    def __len__(self) -> int:
        return len(self.exams)

    def __iter__(self) -> Iterator[ExamTask]:
        for exam in self.exams:
            scans = [
                ScanTask(scan, self._list_sources(scan["scan_id"]))
                for scan in exam["scans"]
                if scan["status"] != Status.SKIPPED
            ]
            yield ExamTask(exam, scans)

    def _list_sources(self, scan_id: str) -> list[ScanSource]:
        sources = []
        for digest in self.series_digests[scan_id]:
            parts = [fragment.source for fragment in self.index.get_fragments(digest)]
            if parts := [part for part in parts if part.kind == "dicom"]:
                files = tuple(file for part in parts for file in part.files)
                sources.append(replace(parts[0], files=files))
        return sources


def _validate_outside(sources: list[PathLike], cohort: Cohort, directory: Path) -> None:
    for source in sources:
        path = Path(resolve_links(make_absolute(source)))
        # Discovery does not enter a cohort.
        if directory.is_relative_to(path) and not directory.is_relative_to(cohort.url):
            raise InputError(f"`out` must be outside `source`, but {directory} is in {path}")


def _select_exams(cohort: Cohort, scan_ids: set[str]) -> list[Row]:
    """Return rows of exams.csv, each with its `scans` from status.csv, and with file names."""
    scans_by_exam = defaultdict(list)
    for scan in cohort.statuses().to_dict("records"):
        stem = _make_stem(scan["scan_id"], cohort.get_scan_digest(scan["scan_id"]))
        scan["segmentation"] = f"segmentation-{stem}.dcm"
        scans_by_exam[scan["patient_id"], scan["exam_id"]].append(scan)
    exams = []
    for exam in cohort.read_exams().to_dict("records"):
        key = exam["patient_id"], exam["exam_id"]
        if any(scan["scan_id"] in scan_ids for scan in scans_by_exam[key]):
            stem = _make_stem(exam["exam_id"], cohort.state.compute_exam_digest(*key))
            names = {"report": f"report-{stem}.dcm", "summary": f"summary-{stem}.dcm"}
            exams.append({**exam, **names, "scans": scans_by_exam[key]})
    return exams


def _make_stem(identifier: str, digest: str) -> str:
    return f"{quote(identifier, safe='')[:_MAX_ID_LENGTH]}-{digest[:10]}"


def _list_file_names(exam: Row) -> list[str]:
    return [exam["report"], exam["summary"], *(scan["segmentation"] for scan in exam["scans"])]


def _match_series(cohort: Cohort, index: SourceIndex, scans: list[Row]) -> dict[str, list[str]]:
    """Return the digests of the series that each scan may have come from, by scan id."""
    matches: dict[str, list[str]] = {scan["scan_id"]: [] for scan in scans}
    absent_scan_ids = []
    for scan_id in (scan["scan_id"] for scan in scans if scan["status"] != Status.SKIPPED):
        if (digest := cohort.get_scan_digest(scan_id)) in index.scan_digests:
            matches[scan_id].append(digest)
        else:
            absent_scan_ids.append(scan_id)
    index.load_fragments([digest for digests in matches.values() for digest in digests])

    # The cohort does not store the UID of a series that a manifest renamed.
    records = cohort.store.map_concurrently(
        lambda scan_id: cohort.get_scan_directory(scan_id).read_record(), absent_scan_ids
    )
    scan_ids_by_key: defaultdict[tuple[Any, ...], list[str]] = defaultdict(list)
    for record in records:
        if record and record.metadata.get("study_uid"):
            scan_ids_by_key[tuple(map(record.metadata.get, _MATCHING_KEYS))].append(record.scan_id)
    if scan_ids_by_key:
        known_digests = set(map(cohort.get_scan_digest, cohort.statuses()["scan_id"]))
        other_digests = [digest for digest in index.scan_digests if digest not in known_digests]
        index.load_fragments(other_digests)
        for digest in other_digests:
            for fragment in index.get_fragments(digest)[:1]:
                key = tuple(getattr(fragment.metadata, name) for name in _MATCHING_KEYS)
                for scan_id in scan_ids_by_key.get(key, ()):
                    matches[scan_id].append(digest)
    return matches


def _describe_scoring(cohort: Cohort) -> Scoring:
    state = cohort.state
    if not state.model_digest:
        return Scoring("none", "none")
    model = "starter model" if state.uses_starter else "model"
    model += f" {state.model_digest[:12]} ({state.model_description})"
    if state.library:
        model += f", adapted with library {state.library_key[:12]}"
    threshold = state.threshold
    # The findings stay valid if the library or the model's file has since changed or is gone.
    with suppress(InputError, FileNotFoundError):
        if threshold is None and state.library:
            if (library := StoredLibrary(state.library)).digest == state.library_key:
                threshold = library.metadata["calibration"]["threshold"]
        elif threshold is None and cohort.model:
            threshold = load_model(cohort.model).threshold
    if threshold is None:
        return Scoring(model, f"the default of the {'library' if state.library else 'model'}")
    return Scoring(model, f"{threshold:.6g}")


def _commit_exam(
    directory: ExportDirectory,
    staging_directory: Path,
    exam: Row,
    result: ExamOutcome | TaskFailure,
) -> None:
    """Move an exam's files into place, and complete its scans' rows of export.csv."""
    if isinstance(result, TaskFailure):
        errors = {scan["scan_id"]: f"its task {result.reason}" for scan in exam["scans"]}
        result = ExamOutcome({}, errors)
    # An earlier export's results would pass for this one's.
    directory.delete_exported_files(set(_list_file_names(exam)) - result.digests.keys())
    for name, digest in result.digests.items():
        directory.commit_file(staging_directory / name, name, digest)
    for scan in exam["scans"]:
        names = {column: (exam | scan)[column] for column in _FILE_COLUMNS}
        scan.update({key: name if name in result.digests else "" for key, name in names.items()})
        scan["error"] = result.errors.get(scan["scan_id"], "")
