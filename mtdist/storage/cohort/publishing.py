"""Write a cohort's tables, and a run's copies of them."""

from collections.abc import Iterable, Iterator
from typing import Any

from mtdist.storage.cohort.cohort import REPORT_PAGE, Cohort
from mtdist.storage.cohort.exams import write_exam_index
from mtdist.storage.cohort.records import compute_key
from mtdist.storage.cohort.result_tables import EXAMS, STATUS, ResultTables
from mtdist.storage.cohort.runs import get_run_directory
from mtdist.storage.file_store import FileStore


def write_statuses(cohort: Cohort, tables: ResultTables) -> None:
    """Write exams.csv and status.csv alone, to show which scans are waiting."""
    chunks_by_name = tables.encode_tables()
    for name in (EXAMS, STATUS):
        cohort.check_lease()
        cohort.store.write(name, chunks_by_name[name])


def write_current_tables(cohort: Cohort, tables: ResultTables) -> None:
    """Write all tables without a run's copies, after scans have been deleted."""
    _store_exam_index(cohort, tables)
    for name, chunks in tables.encode_tables().items():
        cohort.check_lease()
        cohort.store.write(name, chunks, durable=True)


def publish_tables(cohort: Cohort, tables: ResultTables, run_number: int) -> int:
    """Write all tables and the run's copies, unless they are unchanged.

    Returns
    -------
    int
        The number of the run whose directory holds the copies.

    Raises
    ------
    CorruptFindingsError
        If a scan's findings fail their checksum. The cohort's tables are then unchanged.
    """
    _store_exam_index(cohort, tables)
    store, previous = cohort.store, cohort.state.published_tables
    content_key, chunks_by_name = tables.compute_content_key(), tables.encode_tables()
    if previous and previous == _describe_tables(
        store, chunks_by_name, content_key, previous["run"]
    ):
        return previous["run"]
    cohort.check_lease()
    directory = get_run_directory(run_number)
    for name, chunks in chunks_by_name.items():
        store.write(f"{directory}/{name}", chunks)
    if not previous or previous["content"] != content_key:
        store.delete(REPORT_PAGE)  # it would be mistaken for the report of the new tables
    # The tables of statuses are last: until then they show the changed scans as waiting.
    for name in chunks_by_name:
        cohort.check_lease()
        store.write(name, _read_chunks(store, f"{directory}/{name}"), durable=True)
    cohort.update_state(
        published_tables=_describe_tables(store, chunks_by_name, content_key, run_number)
    )
    return run_number


def _store_exam_index(cohort: Cohort, tables: ResultTables) -> None:
    cohort.check_lease()
    tables.exam_summaries = tables.list_current_summaries()
    write_exam_index(cohort.store, tables.exam_summaries)


def _describe_tables(
    store: FileStore, names: Iterable[str], content_key: str, run_number: int
) -> dict[str, Any]:
    paths = [*names, *(f"{get_run_directory(run_number)}/{name}" for name in names)]
    stamp = compute_key(*map(store.get_stamp, paths))
    return {"run": run_number, "content": content_key, "stamp": stamp}


def _read_chunks(store: FileStore, name: str) -> Iterator[bytes]:
    with store.open(name) as file:
        while chunk := file.read(2**20):
            yield chunk
