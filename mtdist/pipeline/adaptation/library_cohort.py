"""A case library of a labeled cohort's polyp candidates."""

import logging
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtdist._numeric.threads import split_range
from mtdist.adaptive.library import CaseLibrary
from mtdist.colon import CubeSpec, cut_cubes
from mtdist.errors import InputError
from mtdist.execution.executor import ClientLike, make_executor
from mtdist.incremental.library_scoring import (
    COHORT_PATIENT,
    calibrate_library,
    compute_provenance,
    extract_case_features,
    validate_provenance,
)
from mtdist.pipeline.adaptation.library import show_library
from mtdist.pipeline.labelled import Reviews, label_cohort
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.records import compute_key
from mtdist.storage.library.reader import Location, StoredLibrary
from mtdist.storage.library.writer import edit_library
from mtdist.storage.model.file import STARTER_MODEL, Model, load_model, select_training_patients
from mtdist.storage.tables import TableSource

log = logging.getLogger("mtdist")
_THUMBNAIL = CubeSpec(size=33, voxel_mm=0, growth=1 / 11)
_THUMBNAIL_BATCH_SIZE = 64


def library_from_cohort(
    location: Location,
    cohort: Location,
    truth: TableSource | None = None,
    scans: TableSource | None = None,
    labels: Reviews = None,
    model: "Model | None" = None,
    append: bool = False,
    replace: bool = False,
    client: ClientLike = None,
) -> pd.DataFrame:
    """Build or extend a library with a cohort's labeled candidates.

    Patients that the model was trained on are excluded, because their scores are optimistic.

    Parameters
    ----------
    location : path-like or str
        The library's directory or fsspec URL.
    cohort : path-like or str
    truth, scans : path-like or DataFrame, optional
        The lesions, and the list of scans whose truth is known.
    labels : path-like or DataFrame, or a list of them, optional
        Review labels from the report.
    model : Detector or path-like, optional
        The default is the cohort's model, or else the starter model.
    append : bool, default False
        Add to the library at `location`. A candidate that it already has is replaced.
    replace : bool, default False
        Replace the library at `location`.
    client : distributed.Client or Cluster, optional
        Its workers score the scans.

    Returns
    -------
    DataFrame
        The result of `show_library`.

    Raises
    ------
    InputError
        If no labeled candidate remains, the library belongs to another model, or it has one of
        the scans under another patient id.
    """
    executor = make_executor(client)
    executor.preload_modules(__name__)
    source = Cohort(cohort)
    model = model or source.model or STARTER_MODEL
    detector = load_model(model)
    with edit_library(location, create=not append, replace=replace) as transaction:
        if append:
            validate_provenance(transaction.metadata, model, transaction.store.url)
        table = label_cohort(source, truth, scans, labels).table
        if table.empty:
            raise InputError(f"{source.url}: no candidate has a label")
        cohort_patients = source.statuses().set_index("scan_id")["patient_id"]
        table[COHORT_PATIENT] = table["scan_id"].map(cohort_patients)
        table = _exclude_training_patients(table, model)
        if append:
            _validate_scan_patients(table, transaction.open_snapshot())

        by_scan = [rows for _, rows in table.groupby("scan_id", sort=False)]
        results = executor.map_tasks(partial(_score_scan, source.url, model), by_scan, "library")
        table = pd.concat([scored for scored, _ in results])
        keys = table[["patient_id", "scan_id", *POSITION_COLUMNS]].round(2)
        case_ids = [compute_key(*key) for key in keys.itertuples(index=False)]
        names = ["score", "massive_score", *detector.features]
        features = pd.DataFrame(extract_case_features(table, names), columns=names)
        extra_columns: dict[str, Any] = {
            name: table[name].to_numpy() for name in (*POSITION_COLUMNS, "diameter_mm", "survived")
        }
        for name in ("scan_id", COHORT_PATIENT):
            extra_columns[name] = table[name].to_numpy(object)
        extra_columns["trained_on"] = np.zeros(len(table), bool)  # a column of format 1
        extra_columns["thumbnail"] = np.concatenate([thumbnails for _, thumbnails in results])

        # Register the library first, so that removing a patient from the cohort cannot miss it.
        source.add_library(location)
        if append:
            transaction.remove_cases(["case_ids"], case_ids)
        cases = CaseLibrary(features, table["label"].astype(int), table["patient_id"], case_ids)
        transaction.append_cases(cases, extra_columns)
        transaction.metadata["model"] = {
            "origin": compute_provenance(model),
            "description": detector.description,
            "threshold": float(detector.threshold),
        }
        calibrate_library(transaction)
    return show_library(location)


def _exclude_training_patients(table: pd.DataFrame, model: Model) -> pd.DataFrame:
    ids = table[["patient_id", COHORT_PATIENT]]
    training_ids = select_training_patients(model, set(ids.to_numpy().ravel()) - {""})
    excluded = set(table["patient_id"][ids.isin(training_ids).any(axis=1)])
    retained = table[~table["patient_id"].isin(excluded)]
    if retained.empty:
        raise InputError(
            f"`model` was trained on all {len(excluded)} labeled patients, so its scores for them "
            "are optimistic; a library needs other patients"
        )
    if excluded:
        log.warning(f"excluded {len(excluded)} patients that the model was trained on")
    return retained


def _validate_scan_patients(table: pd.DataFrame, library: StoredLibrary) -> None:
    """Reject a second patient id for a scan, which would then retrieve its own cases."""
    library_patients = dict(zip(library.column("scan_id"), library.column("groups"), strict=True))
    for scan_id, patient_id in table[["scan_id", "patient_id"]].drop_duplicates().to_numpy():
        if library_patients.get(scan_id, patient_id) != patient_id:
            raise InputError(
                f"{library.store.url} has scan {scan_id!r} under patient "
                f"{library_patients[scan_id]!r}, but the new cases have {patient_id!r}; use one "
                "patient id for each scan, and unique scan ids across cohorts"
            )


def _score_scan(
    cohort: str, model: Model, candidates: pd.DataFrame
) -> tuple[pd.DataFrame, np.ndarray]:
    """Return one scan's scored candidates, and a section through each with the lumen at the top."""
    volume = Cohort(cohort).volume(candidates["scan_id"].iloc[0])
    thumbnails = np.empty((len(candidates), _THUMBNAIL.size, _THUMBNAIL.size), np.uint8)
    for start, stop in split_range(len(candidates), _THUMBNAIL_BATCH_SIZE):
        cubes = cut_cubes(volume, candidates.iloc[start:stop], _THUMBNAIL)
        thumbnails[start:stop] = np.round(255 * cubes[:, ::-1, _THUMBNAIL.size // 2])
    return candidates.assign(**load_model(model).score(volume, candidates)), thumbnails
