"""Add the files that a cohort of format 1 lacks. Each step can be repeated after a crash."""

from collections.abc import Callable
from contextlib import suppress

from mtdist.errors import InputError
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.cohort.candidate_lists import CANDIDATE_LISTS, write_candidate_lists
from mtdist.storage.cohort.csv_tables import iterate_cells
from mtdist.storage.cohort.exams import EXAM_INDEX
from mtdist.storage.cohort.format_1 import CANDIDATES_NOTE
from mtdist.storage.cohort.libraries import list_library_entries, write_library_entry
from mtdist.storage.cohort.result_tables import EXAMS, LESIONS, SEGMENTS, STATUS
from mtdist.storage.cohort.scan_index import SCAN_INDEX, IndexEntry, write_scan_index
from mtdist.storage.cohort.scans import CorruptResultError, ScanDirectory, list_scan_digests
from mtdist.storage.file_store import FileStore, StorageError

# It shows that the files of the new format are those of an interrupted migration.
MIGRATION_MARKER = ".mtdist-migration"
_NEW_FILES = (SCAN_INDEX, CANDIDATE_LISTS, EXAM_INDEX, EXAMS, LESIONS, SEGMENTS)


def migrate_format_1(store: FileStore, get_scan_digest: Callable[[str], str]) -> None:
    """Write the scan index, the remembered candidates and the library entries.

    Records are converted as they are read. The caller holds the lease, and afterwards raises the
    version in cohort.json and deletes `MIGRATION_MARKER`.

    Raises
    ------
    InputError
        If the user has a file with a name that the current format needs.
    """
    names = store.list_names()
    if MIGRATION_MARKER not in names and (conflicts := sorted(set(_NEW_FILES) & set(names))):
        raise InputError(
            f"{store.url}/{conflicts[0]} was not written by mtdist, which now needs that name: "
            "move it out of the cohort"
        )
    store.write(MIGRATION_MARKER, b"", durable=True)

    index, candidate_lists = {}, {}
    try:
        for scan_id, patient_id in iterate_cells(store, STATUS, ["scan_id", "patient_id"]):
            index[get_scan_digest(scan_id)] = IndexEntry(scan_id, patient_id)
    except StorageError:
        raise
    except InputError:
        pass  # the records name the same scans, unless one is lost too
    for scan_digest in list_scan_digests(store):
        directory = ScanDirectory(store, scan_digest)
        if record := directory.read_record():
            index[scan_digest] = IndexEntry(record.scan_id, record.patient_id)
            if record.detect and CANDIDATES_NOTE in record.detect.notes:
                with suppress(CorruptResultError):
                    candidates = directory.read_table(record.files["candidates"])
                    candidate_lists[scan_digest] = candidates[POSITION_COLUMNS].to_numpy().tolist()
    write_scan_index(store, index)
    write_candidate_lists(store, candidate_lists)
    for entry in list_library_entries(store):
        write_library_entry(store, entry)
