"""Delete everything that belongs to a cohort's removed patients, and verify that it is gone.

Every step works from salted digests and can be repeated, so any later command can finish a removal
that was interrupted or blocked, although the cohort no longer holds the patient's id.
"""

import logging
from collections.abc import Callable, Collection, Iterator

from mtdist.errors import InputError
from mtdist.execution.executor import make_executor
from mtdist.incremental.config import RunConfig
from mtdist.incremental.exam_plan import plan_exams, run_exams
from mtdist.incremental.exclusion import VOXELS_PREFIX, compute_voxels_digest
from mtdist.incremental.scoring import get_model_name
from mtdist.schema import Stage
from mtdist.storage.cohort.candidate_lists import read_candidate_lists, write_candidate_lists
from mtdist.storage.cohort.cohort import MODELS, REPORT_PAGE, Cohort
from mtdist.storage.cohort.csv_tables import drop_rows, iterate_cells
from mtdist.storage.cohort.libraries import LibraryEntry, list_library_entries
from mtdist.storage.cohort.publishing import write_current_tables
from mtdist.storage.cohort.records import ScanRecord
from mtdist.storage.cohort.result_tables import (
    EXAMS,
    FINDINGS,
    LESIONS,
    SEGMENTS,
    STATUS,
    ResultTables,
)
from mtdist.storage.cohort.runs import get_run_directory, list_run_numbers
from mtdist.storage.cohort.scan_index import read_scan_index, write_scan_index
from mtdist.storage.cohort.scans import ScanDirectory, list_scan_digests
from mtdist.storage.cohort.state import STATE
from mtdist.storage.file_store import StorageError
from mtdist.storage.lease import LOCKS

log = logging.getLogger("mtdist")


def start_removal(cohort: Cohort, **state_changes: object) -> None:
    """Record that a removal is pending, so that the next command finishes it if this one dies."""
    state, interrupted = cohort.state, ["the removal was interrupted"]
    is_unchanged = all(getattr(state, name) == value for name, value in state_changes.items())
    # A retry keeps `removal_time`, or the files that the last attempt wrote would count as older.
    if state_changes and is_unchanged and state.pending_removal not in ([], interrupted):
        return
    cohort.update_state(pending_removal=interrupted, **state_changes)
    cohort.update_state(removal_time=cohort.store.get_modified_time(STATE))


def complete_removal(cohort: Cohort) -> list[str]:
    """Delete what is left of the removed patients.

    Returns
    -------
    list of str
        What could not be deleted, and why. The removal stays pending unless this is empty.
    """
    excluded_digests = cohort.state.excluded_digests
    steps: list[Callable[[], Iterator[str] | None]] = [
        lambda: _purge_libraries(cohort),
        lambda: _purge_tables(cohort),
        lambda: delete_scans(cohort, excluded_digests),
        lambda: refresh_exams(cohort),
        lambda: refresh_report(cohort),
        lambda: _purge_models(cohort),
        lambda: _find_duplicate_scans(cohort),
        lambda: _find_noncurrent_versions(cohort),
    ]
    obstacles: list[str] = []
    for step in steps:
        try:
            obstacles += step() or ()
        except InputError as error:  # the other steps may still succeed
            obstacles.append(str(error))
    cohort.update_state(pending_removal=obstacles)
    return obstacles


def iterate_records(cohort: Cohort) -> Iterator[ScanRecord]:
    """Yield every valid record of a cohort."""
    directories = [ScanDirectory(cohort.store, name) for name in list_scan_digests(cohort.store)]
    return filter(None, cohort.store.map_concurrently(ScanDirectory.read_record, directories))


def list_table_directories(cohort: Cohort) -> list[str]:
    """Return the prefixes of the current tables and of each run's copies."""
    return ["", *(f"{get_run_directory(number)}/" for number in list_run_numbers(cohort.store))]


def drop_scan_rows(cohort: Cohort, prefix: str, scan_digests: Collection[str]) -> None:
    """Delete the rows of these scans and their exams from the tables that start with `prefix`."""

    def is_dropped_scan(scan_id: str) -> bool:
        return cohort.get_scan_digest(scan_id) in scan_digests

    scans = iterate_cells(cohort.store, prefix + STATUS, ["scan_id", "exam_id", "patient_id"])
    exams = {
        (exam_id, patient_id) for scan_id, exam_id, patient_id in scans if is_dropped_scan(scan_id)
    }

    def is_dropped_exam(exam_id: str, patient_id: str) -> bool:
        patient_key = cohort.compute_digest("patient", patient_id or exam_id)
        return (exam_id, patient_id) in exams or patient_key in cohort.state.removed_patients

    cohort.check_lease()
    for name in (LESIONS, EXAMS):
        drop_rows(cohort.store, prefix + name, ["exam_id", "patient_id"], is_dropped_exam)
    # The status table is last, since it tells which exams the scans belong to.
    for name in (FINDINGS, SEGMENTS, STATUS):
        drop_rows(cohort.store, prefix + name, ["scan_id"], is_dropped_scan)


def refresh_exams(cohort: Cohort) -> None:
    """Delete the results of exams that have lost scans, and pair their remaining scans again."""
    tables = ResultTables.from_records(cohort.store, cohort.state)
    config = RunConfig(cohort.url, cohort.compute_digest("salt", ""), Stage.CLASSIFY)
    run_exams(cohort, tables, config, make_executor(None), plan_exams(tables))
    write_current_tables(cohort, tables)


def delete_scans(cohort: Cohort, scan_digests: Collection[str]) -> None:
    """Delete these scans' directories, remembered candidates and index entries."""
    store = cohort.store
    for scan_digest in list_scan_digests(store):
        if scan_digest in scan_digests:
            cohort.check_lease()
            ScanDirectory(store, scan_digest).delete_all()
    lists, index = read_candidate_lists(store), read_scan_index(store)
    write_candidate_lists(store, {key: lists[key] for key in lists if key not in scan_digests})
    write_scan_index(store, {key: index[key] for key in index if key not in scan_digests})


def refresh_report(cohort: Cohort) -> None:
    """Delete the pages of scans that are gone, and those that show cases of a changed library."""
    from mtdist.pipeline.reporting.report import delete_report, write_report  # slow to import

    if cohort.store.get_stamp(REPORT_PAGE) is None:
        delete_report(cohort)
    else:
        cohort.store.delete(REPORT_PAGE)  # after a crash here, the next attempt deletes every page
        write_report(cohort)


def _purge_tables(cohort: Cohort) -> None:
    excluded_digests = cohort.state.excluded_digests
    for prefix in list_table_directories(cohort):
        drop_scan_rows(cohort, prefix, excluded_digests)


def _purge_libraries(cohort: Cohort) -> Iterator[str]:
    for entry in list_library_entries(cohort.store):
        try:
            _purge_library(cohort, entry)
        except InputError as error:
            yield (
                f"the library {entry.library_url} may hold their cases: {error}. If it no longer "
                "concerns this cohort, run `mtdist remove --forget-library` with its location"
            )


def _purge_library(cohort: Cohort, entry: LibraryEntry) -> None:
    # Libraries need Zarr and the retrieval code, which are slow to import.
    from mtdist.incremental.library_scoring import COHORT_PATIENT
    from mtdist.pipeline.adaptation.library import remove_from_library
    from mtdist.storage.library.reader import StoredLibrary

    library, excluded_digests = StoredLibrary(entry.library_url), cohort.state.excluded_digests
    has_cases = len(library) > 0  # an empty library has no columns
    patient_ids = [
        patient_id
        for name in (("groups", COHORT_PATIENT) if has_cases else ())
        for patient_id in set(library.column(name))
        if cohort.compute_digest("patient", patient_id) in cohort.state.removed_patients
    ]
    scan_ids = [
        scan_id
        for scan_id in (set(library.column("scan_id")) if has_cases else ())
        if cohort.get_scan_digest(scan_id) in excluded_digests
    ]
    if cohort.is_copy_of(entry.cohort_url):
        if patient_ids or scan_ids:
            raise InputError(f"it belongs to the cohort {entry.cohort_url}, so remove them there")
        return
    # With no ids, this still deletes the shards that an interrupted removal left.
    counts = remove_from_library(entry.library_url, patient_ids, missing_ok=True, scans=scan_ids)
    if case_count := counts["cases"].sum():
        log.info("Cases removed from the library %s: %d", entry.library_url, case_count)


def _purge_models(cohort: Cohort) -> Iterator[str]:
    for digest in {digest for each in cohort.state.removed_models.values() for digest in each}:
        if get_model_name(digest) == cohort.state.model_name:
            yield (
                "the cohort's model was trained on them and holds their voxels: score the cohort "
                "with another model, or with the starter model"
            )
        else:
            cohort.store.delete(f"{MODELS}/{get_model_name(digest)}")


def _find_duplicate_scans(cohort: Cohort) -> Iterator[str]:
    voxel_digests = {each for each in cohort.state.excluded_digests if VOXELS_PREFIX in each}
    for record in iterate_records(cohort):
        if record.ingest and compute_voxels_digest(cohort, record.ingest.digest) in voxel_digests:
            yield (
                f"scan {record.scan_id!r} of patient {record.patient_id!r} holds the same voxels "
                "as one of theirs: remove that scan or that patient too"
            )


def _find_noncurrent_versions(cohort: Cohort) -> Iterator[str]:
    try:
        count = sum(
            write_time <= cohort.state.removal_time and not name.startswith((STATE, f"{LOCKS}/"))
            for name, write_time in cohort.store.list_noncurrent_versions()
        )
    except StorageError as error:
        # Many accounts may use a bucket's objects but not read its configuration.
        if not isinstance(error.__cause__, PermissionError):
            raise
        log.warning("%s. If the bucket has versioning, it still holds their data", error)
        return
    if count:
        yield (
            f"the bucket has versioning, and keeps {count} earlier object versions from before the "
            f"removal: expire the noncurrent versions below {cohort.url}"
        )
