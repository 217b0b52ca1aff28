"""The functions behind `mtdist remove`."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress

import pandas as pd

from mtdist.errors import InputError
from mtdist.incremental.exclusion import compute_voxels_digest, list_record_digests
from mtdist.incremental.identity import SUFFIX_SEPARATOR
from mtdist.incremental.scoring import list_model_names
from mtdist.pipeline.cohort.purge import (
    complete_removal,
    delete_scans,
    drop_scan_rows,
    iterate_records,
    list_table_directories,
    refresh_exams,
    refresh_report,
    start_removal,
)
from mtdist.storage.cohort.cohort import Cohort, Location
from mtdist.storage.cohort.csv_tables import iterate_cells
from mtdist.storage.cohort.libraries import delete_library_entry
from mtdist.storage.cohort.result_tables import STATUS, ResultTables
from mtdist.storage.cohort.scan_index import read_scan_index
from mtdist.storage.file_store import FileStore, StorageError
from mtdist.storage.model.file import select_training_patients


def remove_patients(cohort: Location, patients: str | Iterable[str]) -> pd.DataFrame:
    """Delete patients' volumes, results and library cases, and keep them out of later runs.

    Their rows are also deleted from the tables of earlier runs.

    Parameters
    ----------
    cohort : path-like
        The cohort.
    patients : str or iterable of str
        Patient ids. A scan with no patient id is named by its scan id.

    Returns
    -------
    pandas.DataFrame
        The `scan_id` and `patient_id` of each deleted scan.

    Raises
    ------
    InputError
        If a patient is unknown, in which case nothing is deleted, or if something of theirs is
        left. The removal is then pending, and each later `remove` or run tries to finish it.
    """
    with Cohort.open_for_writing(cohort, "remove") as locked_cohort:
        ids_by_key = {
            locked_cohort.compute_digest("patient", each): each for each in _list_ids(patients)
        }
        known_scans = _list_known_scans(locked_cohort)
        scans_by_key: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for scan_id, patient_id in known_scans:
            if (key := locked_cohort.compute_digest("patient", patient_id)) in ids_by_key:
                scans_by_key[key].add((scan_id, patient_id))
        for key, patient_id in ids_by_key.items():
            _validate_patient(locked_cohort, patient_id, key in scans_by_key, known_scans)
        _exclude_patients(locked_cohort, ids_by_key, scans_by_key)
        _finish_or_raise(locked_cohort)
    rows = sorted(scan for scans in scans_by_key.values() for scan in scans)
    return pd.DataFrame(rows, columns=["scan_id", "patient_id"])


def readmit_patients(cohort: Location, patients: str | Iterable[str]) -> None:
    """Let later runs ingest removed patients again, from their sources.

    Parameters
    ----------
    cohort : path-like
        The cohort.
    patients : str or iterable of str
        Patient ids, as they were given to `remove_patients`.

    Raises
    ------
    InputError
        If a patient was not removed.
    """
    with Cohort.open_for_writing(cohort, "remove") as locked_cohort:
        state, keys = locked_cohort.state, set()
        for patient_id in _list_ids(patients):
            keys.add(key := locked_cohort.compute_digest("patient", patient_id))
            if key not in state.removed_patients:
                raise InputError(f"patient {patient_id!r} was not removed from {locked_cohort.url}")
        changes = {
            name: {key: value for key, value in getattr(state, name).items() if key not in keys}
            for name in ("removed_patients", "removed_identities", "removed_models")
        }
        locked_cohort.update_state(**changes)
        if state.pending_removal:
            complete_removal(locked_cohort)


def forget_scans(cohort: Location, scan_ids: str | Iterable[str]) -> pd.DataFrame:
    """Delete scans from the cohort and its current tables. A later run may add them again.

    Parameters
    ----------
    cohort : path-like
        The cohort.
    scan_ids : str or iterable of str
        The scans.

    Returns
    -------
    pandas.DataFrame
        The `scan_id` and `patient_id` of each deleted scan.

    Raises
    ------
    InputError
        If a scan is unknown, in which case nothing is deleted.
    """
    scan_ids = _list_ids(scan_ids)
    with Cohort.open_for_writing(cohort, "remove") as locked_cohort:
        tables = ResultTables.from_records(locked_cohort.store, locked_cohort.state)
        scans = {row["scan_id"]: row for row in tables.iterate_rows()}
        if unknown_ids := [scan_id for scan_id in scan_ids if scan_id not in scans]:
            raise InputError(
                f"{locked_cohort.url} has no scan {unknown_ids[0]!r}: nothing was removed"
            )
        drop_scan_rows(locked_cohort, "", set(map(locked_cohort.get_scan_digest, scan_ids)))
        delete_scans(locked_cohort, {scans[scan_id]["scan_digest"] for scan_id in scan_ids})
        refresh_exams(locked_cohort)
        refresh_report(locked_cohort)
        if locked_cohort.state.pending_removal:
            complete_removal(locked_cohort)
    patient_ids = [scans[scan_id]["patient_id"] or scan_id for scan_id in scan_ids]
    return pd.DataFrame({"scan_id": scan_ids, "patient_id": patient_ids})


def forget_libraries(cohort: Location, libraries: str | Iterable[str]) -> None:
    """Stop a cohort's removals from reaching libraries that were deleted, moved or given away.

    Parameters
    ----------
    cohort : path-like
        The cohort.
    libraries : str or iterable of str
        The locations at which the cohort knows them.

    Raises
    ------
    InputError
        If a library is unknown, or a removal is still pending for another reason.
    """
    with Cohort.open_for_writing(cohort, "remove") as locked_cohort:
        urls, known_urls = (
            [FileStore(each).url for each in _list_ids(libraries)],
            locked_cohort.list_libraries(),
        )
        for url in urls:
            if url not in known_urls:
                raise InputError(f"{locked_cohort.url} has no library {url}: it has {known_urls}")
        for url in urls:
            delete_library_entry(locked_cohort.store, url)
        if locked_cohort.state.pending_removal:
            _finish_or_raise(locked_cohort)


def _list_ids(ids: str | Iterable[str]) -> list[str]:
    return list(dict.fromkeys([ids] if isinstance(ids, str) else map(str, ids)))


def _list_known_scans(cohort: Cohort) -> set[tuple[str, str]]:
    """Return each scan with every patient that a record, the index or any run has given it."""
    pairs: set[tuple[str, ...]] = {
        (record.scan_id, record.patient_id) for record in iterate_records(cohort)
    }
    pairs.update(entry[:2] for entry in read_scan_index(cohort.store).values())
    for prefix in list_table_directories(cohort):
        pairs.update(iterate_cells(cohort.store, prefix + STATUS, ["scan_id", "patient_id"]))
    # Before two people with one id were told apart, earlier runs listed both under that id.
    separated = {(scan, patient.rpartition(SUFFIX_SEPARATOR)[0]) for scan, patient in pairs}
    separated = {pair for pair in separated if pair[1]}
    return {(scan_id, patient_id or scan_id) for scan_id, patient_id in pairs - separated}


def _validate_patient(
    cohort: Cohort, patient_id: str, has_scans: bool, known_scans: set[tuple[str, str]]
) -> None:
    prefix = patient_id + SUFFIX_SEPARATOR
    suffixed_ids = sorted({each for _, each in known_scans if each.startswith(prefix)})
    if has_scans or cohort.compute_digest("patient", patient_id) in cohort.state.removed_patients:
        return
    if suffixed_ids:
        raise InputError(
            f"several people may share the id {patient_id!r}, so nothing was removed. Name one of "
            f"{', '.join(suffixed_ids[:10])}"
        )
    raise InputError(f"{cohort.url} has no patient {patient_id!r}: nothing was removed")


def _exclude_patients(
    cohort: Cohort, ids_by_key: dict[str, str], scans_by_key: dict[str, set[tuple[str, str]]]
) -> None:
    """Store the digests by which the patients are recognized. Unnamed copies join their scans."""
    state = cohort.state
    removed, identities = dict(state.removed_patients), dict(state.removed_identities)
    models = dict(state.removed_models)
    unnamed_records = [
        each for each in iterate_records(cohort) if each.ingest and not each.patient_id
    ]
    for key, patient_id in ids_by_key.items():
        scans = scans_by_key[key]
        records = [cohort.get_scan_directory(scan_id).read_record() for scan_id, _ in scans]
        digests = {key, *removed.get(key, ())}
        for record in filter(None, records):
            digests |= list_record_digests(cohort, record)
            if record.patient_id == patient_id:
                digests.add(cohort.compute_digest("patient", record.source_patient_id))
        for record in unnamed_records:
            if record.ingest and compute_voxels_digest(cohort, record.ingest.digest) in digests:
                digests |= list_record_digests(cohort, record)
                if all(record.scan_id != scan_id for scan_id, _ in scans):
                    scans.add((record.scan_id, patient_id))
        removed[key] = sorted(digests | {cohort.get_scan_digest(scan_id) for scan_id, _ in scans})
        if records and all(record and record.identity is not None for record in records):
            identities[key] = [record.identity for record in records if record and record.identity]
        aliases = {patient_id, *(record.source_patient_id for record in records if record)}
        aliases.update(scan_id for scan_id, _ in scans)
        if model_digests := _find_trained_models(cohort, aliases - {""}):
            models[key] = sorted({*models.get(key, ()), *model_digests})
    start_removal(
        cohort, removed_patients=removed, removed_identities=identities, removed_models=models
    )


def _find_trained_models(cohort: Cohort, patient_ids: set[str]) -> set[str]:
    """Return the digests, as their file names hold them, of models trained on these patients."""
    digests = set()
    for name in list_model_names(cohort.store):
        digest = name.partition(".")[0]
        with suppress(FileNotFoundError):
            try:
                if select_training_patients(cohort.fetch_model_file(name), patient_ids):
                    digests.add(digest)
            except StorageError:
                raise
            except InputError:  # a corrupt copy cannot be checked, and is of no use
                cohort.store.delete(f"models/{name}")
    return digests


def _finish_or_raise(cohort: Cohort) -> None:
    if obstacles := complete_removal(cohort):
        raise InputError(
            f"the removal is pending, because {'; and '.join(obstacles)}. Then remove them again"
        )
