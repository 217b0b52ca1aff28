"""Building, changing, showing and opening a stored case library."""

from contextlib import closing
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtdist._numeric.threads import split_range
from mtdist.adaptive.encoding import Encoding
from mtdist.adaptive.library import CaseLibrary
from mtdist.errors import InputError
from mtdist.execution.errors import ClusterError
from mtdist.execution.executor import ClientLike, Executor, TaskFailure, make_executor
from mtdist.incremental.library_scoring import (
    COHORT_PATIENT,
    calibrate_library,
    is_candidate_library,
)
from mtdist.neighbors.index import Neighbors, make_empty_neighbors
from mtdist.neighbors.ranking import merge_neighbors
from mtdist.pipeline.adaptation.library_table import (
    TableCases,
    read_cases,
    read_matching_cases,
    validate_patient_spelling,
)
from mtdist.storage.file_store import FileStore
from mtdist.storage.library.manifest import LibraryNotFoundError
from mtdist.storage.library.reader import Location, StoredLibrary
from mtdist.storage.library.table_layout import (
    ColumnRoles,
    decode_table_layout,
    encode_table_layout,
    is_table_library,
)
from mtdist.storage.library.writer import LibraryTransaction, edit_library, list_shard_names
from mtdist.storage.tables import TableSource

_PAIRS_PER_TASK = 1 << 21  # queries times k, at 16 bytes each


def open_library(location: Location, client: ClientLike = None) -> StoredLibrary:
    """Open a stored library, to query it or to pass it to the classifier.

    Parameters
    ----------
    location : path-like or str
        A directory or an fsspec URL.
    client : distributed.Client or Cluster, optional
        Its workers search the shards. By default this process does.

    Returns
    -------
    StoredLibrary

    Raises
    ------
    InputError
        If there is no library, or it is corrupt or of a newer format.
    """
    executor = make_executor(client)
    if not executor.requested:  # the search is multithreaded without a cluster
        return StoredLibrary(location)
    return DistributedLibrary(location, executor)


def save_library(
    library: CaseLibrary, location: Location, append: bool = False, replace: bool = False
) -> None:
    """Store an in-memory library.

    Parameters
    ----------
    library : CaseLibrary
    location : path-like or str
        A directory or an fsspec URL.
    append : bool, default False
        Add the cases to the library at `location`.
    replace : bool, default False
        Replace the library at `location`.

    Raises
    ------
    InputError
        If `location` holds other files, or the cases do not match the library there.

    Examples
    --------
    >>> save_library(CaseLibrary([[0.0], [1.0]], [0, 1]), "memory://saved-library")
    >>> open_library("memory://saved-library").load()
    CaseLibrary(2 cases, 1 features)
    """
    with edit_library(location, create=not append, replace=replace) as transaction:
        transaction.append_cases(library)


def build_library(
    location: Location, table: TableSource, label: str, replace: bool = False, **roles: Any
) -> pd.DataFrame:
    """Build a library from the rows of a labeled table.

    Parameters
    ----------
    location : path-like or str
        A directory or an fsspec URL.
    table : path-like or DataFrame
    label : str
        The column of labels.
    replace : bool, default False
        Replace the library at `location`.
    **roles
        `positive`, `negative`, `group`, `case`, `features`, `ignore` and `text`, as for the
        options of ``mtdist library build``.

    Returns
    -------
    DataFrame
        The result of `show_library`.

    Raises
    ------
    InputError
        If the table is invalid, or `location` holds other files.

    Examples
    --------
    >>> table = pd.DataFrame({"size_mm": [4.0, 12.0], "malignant": [0, 1]})
    >>> build_library("memory://table-library", table, "malignant")
       feature  mean  scale
    0  size_mm   8.0    4.0
    """
    cases = read_cases(table, ColumnRoles(label, **roles))
    encoding = Encoding.fit(cases.table)
    with edit_library(location, create=True, replace=replace) as transaction:
        transaction.metadata.update(encode_table_layout(cases.roles, encoding))
        transaction.append_cases(_encode_cases(cases, encoding))
    return show_library(location)


def add_to_library(location: Location, table: TableSource) -> pd.DataFrame:
    """Append a table's rows, which are read and encoded as the library's first table was.

    Parameters
    ----------
    location : path-like or str
    table : path-like or DataFrame

    Returns
    -------
    DataFrame
        The result of `show_library`.

    Raises
    ------
    InputError
        If the table is invalid or repeats a case. The library is then unchanged.
    """
    with edit_library(location) as transaction:
        roles, encoding = decode_table_layout(transaction.metadata, transaction.store.url)
        cases = read_matching_cases(table, roles, is_labeled=True)
        validate_patient_spelling(table, cases, transaction.open_snapshot())
        transaction.append_cases(_encode_cases(cases, encoding))
    return show_library(location)


def remove_from_library(
    location: Location,
    patients: ArrayLike = (),
    missing_ok: bool = False,
    cases: ArrayLike = (),
    scans: ArrayLike = (),
) -> pd.DataFrame:
    """Delete cases from every file of a library.

    Parameters
    ----------
    location : path-like or str
    patients : str or list of str, optional
        The ids of patients whose cases to delete.
    missing_ok : bool, default False
        Accept ids that are not in the library. The library itself must exist.
    cases, scans : str or list of str, optional
        The ids of cases to delete, and of scans whose cases to delete.

    Returns
    -------
    DataFrame
        Each `id`, with the number of `cases` deleted for it.

    Raises
    ------
    InputError
        If the library cannot be reached, an id is unknown, or a file could not be deleted.
        Repeating the call deletes what an interrupted one left.
    """
    counts: list[tuple[str, int]] = []
    try:
        with edit_library(location) as transaction:
            for columns, ids, id_type in (
                (["groups", COHORT_PATIENT], patients, "patient"),
                (["scan_id"], scans, "scan"),
                (["case_ids"], cases, "case"),
            ):
                removed = transaction.remove_cases(columns, ids)
                unknown = [repr(id_) for id_, count in removed.items() if not count]
                if unknown and not missing_ok:
                    raise InputError(
                        f"{location} has no {id_type} {', '.join(unknown)}; nothing was removed"
                    )
                counts += removed.items()
            if any(count for _, count in counts):
                _update_metadata(transaction)
    except LibraryNotFoundError:
        if list_shard_names(FileStore(location)):
            raise InputError(
                f"{location} has shards but no manifest, so nothing was removed; restore its "
                "zarr.json, or delete the directory"
            ) from None
        raise
    return pd.DataFrame(counts, columns=["id", "cases"])


def show_library(location: Location) -> pd.DataFrame:
    """Summarize a stored library.

    Parameters
    ----------
    location : path-like or str

    Returns
    -------
    DataFrame
        Each `feature` with its `mean` and `scale`. Its `attrs` has location, cases, labels,
        patients, shards and digest, and for polyp candidates also model and calibration.
    """
    library = StoredLibrary(location)
    names = library.feature_names or [str(index + 1) for index in range(len(library.scale))]
    table = pd.DataFrame({"feature": names, "mean": library.mean, "scale": library.scale})
    table.attrs = {
        "location": library.store.url,
        "cases": len(library),
        "labels": library.label_counts,
        "patients": _count_patients(library),
        "shards": len(library.shards),
        "digest": library.digest,
    }
    if is_candidate_library(library.metadata):
        table.attrs.update({key: library.metadata[key] for key in ("model", "calibration")})
    return table


def _count_patients(library: StoredLibrary) -> int | None:
    if "groups" not in library.manifest.columns:
        return None
    shards = (library.read_shard(shard, "groups") for shard in range(len(library.shards)))
    # The ids of millions of patients might not fit in memory, but their hashes do.
    hashes = [pd.util.hash_array(pd.unique(ids[ids != ""])) for ids in shards]
    return len(pd.unique(np.concatenate(hashes))) if hashes else 0


def _update_metadata(transaction: LibraryTransaction) -> None:
    """Recompute the metadata that was derived from removed cases."""
    if is_candidate_library(transaction.metadata):
        calibrate_library(transaction)
    elif is_table_library(transaction.metadata):
        # A category that only removed cases had may identify them.
        roles, encoding = decode_table_layout(transaction.metadata, transaction.store.url)
        library = transaction.open_snapshot()
        encoding = encoding.redact_unused_categories(pd.Series(library.mean, library.feature_names))
        transaction.metadata.update(encode_table_layout(roles, encoding))
        transaction.manifest.feature_names = encoding.feature_names


def _encode_cases(cases: TableCases, encoding: Encoding) -> CaseLibrary:
    labels = np.asarray(cases.is_positive, int)
    return CaseLibrary(encoding.transform(cases.table), labels, cases.groups, cases.case_ids)


class DistributedLibrary(StoredLibrary):
    """A stored library whose shards are searched by an executor's workers."""

    def __init__(self, location: Location, executor: Executor) -> None:
        super().__init__(location)
        self._executor = executor

    def __deepcopy__(self, memo: Any) -> "DistributedLibrary":
        return self  # it is immutable, and a connection cannot be copied

    def _find_neighbors(self, queries: np.ndarray, k: int, groups: np.ndarray | None) -> Neighbors:
        thread_count, shard_count = self._executor.count_threads(), len(self.shards)
        shard_ranges = np.array_split(np.arange(shard_count), min(shard_count, 2 * thread_count))
        # With fewer shards than workers, the queries are divided too.
        min_batch_count = max(1, thread_count // len(shard_ranges))
        batch_size = min(1 + _PAIRS_PER_TASK // k, -(-len(queries) // min_batch_count))
        batches = [slice(*span) for span in split_range(len(queries), batch_size)]
        library = StoredLibrary(self.store.url, self.manifest)
        tasks = [
            (library, shards.tolist(), queries[batch], k, None if groups is None else groups[batch])
            for batch in batches
            for shards in shard_ranges
        ]
        distances, indices = make_empty_neighbors(len(queries), k)
        with closing(self._executor.stream_tasks(_run_search_task, tasks)) as results:
            for task_index, result in results:
                if isinstance(result, TaskFailure):
                    raise ClusterError(f"the search of {self.store.url} {result.reason}")
                batch = batches[task_index // len(shard_ranges)]
                merge_neighbors(distances[batch], indices[batch], *map(np.array, result))
        return distances, indices


def _run_search_task(task: tuple[Any, ...]) -> Neighbors:
    return StoredLibrary.search_shards(*task)
