"""The functions behind `mtdist status` and `mtdist diff`. Neither needs the lease or a cluster."""

from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation.matching import match_marks
from mtdist.schema import EXAMS_DTYPES, STATUS_DTYPES, Status
from mtdist.storage.cohort.cohort import Cohort, Location
from mtdist.storage.cohort.csv_tables import make_table, parse_findings, parse_table
from mtdist.storage.cohort.result_tables import EXAMS, FINDINGS, STATUS
from mtdist.storage.cohort.runs import get_run_directory, iterate_runs, read_run
from mtdist.storage.cohort.status import count_statuses
from mtdist.storage.file_store import StorageError
from mtdist.storage.lease import get_lease_holder


def status(cohort: Location) -> pd.DataFrame:
    """Return the statuses of a cohort's scans.

    Parameters
    ----------
    cohort : path-like
        The cohort.

    Returns
    -------
    pandas.DataFrame
        status.csv. Its ``attrs`` hold the remembered settings, the counts of `exams` and marked
        `lesions`, the last `run`'s record, what a
        `pending_removal` has left, and who holds the cohort (`held_by`).
    """
    stored_cohort = Cohort(cohort)
    holder = get_lease_holder(stored_cohort.store)
    last_run = next(iterate_runs(stored_cohort.store), None)
    if (
        last_run
        and last_run["state"] == "running"
        and not (holder or get_lease_holder(stored_cohort.store))
    ):
        last_run = (
            read_run(stored_cohort.store, last_run["run"]) or last_run
        )  # it may have just ended
        if last_run["state"] == "running":
            last_run["state"] = "killed"
    statuses, state = stored_cohort.statuses(), stored_cohort.state
    exams = stored_cohort.read_exams()
    statuses.attrs = {
        "cohort": stored_cohort.url,
        "model": state.model_digest,
        "model_description": state.model_description or None,
        "library": state.library,
        "threshold": state.threshold,
        "pending_removal": state.pending_removal,
        "exams": count_statuses(exams["status"]),
        "lesions": int(exams["marks"].sum()),
        "held_by": holder,
        "run": last_run,
    }
    return statuses


def is_healthy(statuses: pd.DataFrame) -> bool:
    """Return whether no scan has a problem, the run finished and no removal is pending.

    A scan that only waits for a later command has no problem.
    """
    attrs = statuses.attrs
    run = attrs.get("run") or {}
    has_problem = (statuses["status"] == Status.FAILED) | (statuses["problems"] != "")
    is_unfinished = run.get("state") in ("killed", "stopped", "failed")
    is_removal_pending = attrs.get("pending_removal", run.get("pending_removal"))
    return not (
        has_problem.any() or is_unfinished or run.get("unreadable_files") or is_removal_pending
    )


def diff(cohort: Location, before: int | None = None, after: int | None = None) -> pd.DataFrame:
    """Compare the marks and statuses of two runs.

    A mark is kept if the other run has a mark in the same scan that hits it, by the rule of
    `evaluate`. A scan with no patient id stands for its patient.

    Parameters
    ----------
    cohort : path-like
        The cohort.
    before : int, optional
        A run's number. The default is the last finished run before `after`.
    after : int, optional
        A later run's number. The default is the last finished run.

    Returns
    -------
    pandas.DataFrame
        A row for each patient whose marks or statuses differ, with the counts of marks and
        marked lesions, and the statuses of scans and exams. ``attrs`` holds both runs' records.

    Raises
    ------
    InputError
        If there are no such runs.
    """
    stored_cohort = Cohort(cohort)
    new_run = _select_run(stored_cohort, after, max_number=None)
    old_run = _select_run(stored_cohort, before, max_number=new_run["run"] - 1)
    old_statuses, old_marks = _read_run_tables(stored_cohort, old_run)
    new_statuses, new_marks = _read_run_tables(stored_cohort, new_run)
    old_marks["lost"] = match_marks(old_marks, new_marks, min_diameter_mm=0).false
    new_marks["gained"] = match_marks(new_marks, old_marks, min_diameter_mm=0).false
    counts = {
        "marks_before": old_marks.groupby("scan_id").size(),
        "marks_after": new_marks.groupby("scan_id").size(),
        "gained": new_marks.groupby("scan_id")["gained"].sum(),
        "lost": old_marks.groupby("scan_id")["lost"].sum(),
    }
    states = {"status_before": old_statuses["status"], "status_after": new_statuses["status"]}
    patient_ids = new_statuses["patient_id"].combine_first(old_statuses["patient_id"])
    scans = pd.concat({"patient_id": patient_ids, **counts, **states}, axis=1).sort_index()
    scans["patient_id"] = scans["patient_id"].mask(scans["patient_id"] == "", scans.index)
    scans[list(counts)] = scans[list(counts)].fillna(0).astype(int)
    scans[list(states)] = scans[list(states)].astype(object).fillna("absent")
    is_changed = np.not_equal(*scans[list(states)].to_numpy().T) | (
        scans["gained"] + scans["lost"] > 0
    )
    patients = scans[scans["patient_id"].isin(scans["patient_id"][is_changed])].groupby(
        "patient_id"
    )
    table = patients.agg(dict.fromkeys(counts, "sum") | dict.fromkeys(states, ", ".join))
    for side, run in (("before", old_run), ("after", new_run)):
        exams = _read_patient_exams(stored_cohort, run).reindex(table.index)
        table[f"lesions_{side}"] = exams["marks"].fillna(0).astype(int)
        table[f"exams_{side}"] = exams["status"].astype(object).fillna("absent")
    table = table.reset_index()
    table.attrs = {"before": old_run, "after": new_run}
    return table


def _select_run(cohort: Cohort, number: int | None, max_number: int | None) -> dict[str, Any]:
    if number is not None:
        run = read_run(cohort.store, number)
        if run is None or "tables" not in run:
            raise InputError(f"{cohort.url} has no findings from a run {number}")
        return run
    for run in iterate_runs(cohort.store):
        if run["state"] == "finished" and (max_number is None or run["run"] <= max_number):
            return run
    raise InputError(f"{cohort.url} has no two finished runs to compare")


def _read_run_tables(cohort: Cohort, run: dict[str, Any]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a run's statuses by scan id, and its marks."""
    directory = get_run_directory(run["tables"])
    try:
        statuses = parse_table(cohort.store.read(f"{directory}/{STATUS}"), STATUS_DTYPES)
        findings = parse_findings(cohort.store.read(f"{directory}/{FINDINGS}"))
    except StorageError:
        raise
    except (FileNotFoundError, ValueError):
        raise InputError(
            f"the tables of run {run['run']}, in {cohort.url}/{directory}, are missing or corrupt"
        ) from None
    return statuses.set_index("scan_id"), findings[findings["marked"]].reset_index(drop=True)


def _read_patient_exams(cohort: Cohort, run: dict[str, Any]) -> pd.DataFrame:
    """Return each patient's marked lesions and exam statuses. A run of format 1 has none."""
    exams = make_table([], EXAMS_DTYPES)
    with suppress(FileNotFoundError):
        data = cohort.store.read(f"{get_run_directory(run['tables'])}/{EXAMS}")
        exams = parse_table(data, EXAMS_DTYPES)
    patient_ids = exams["patient_id"].mask(exams["patient_id"] == "", exams["exam_id"])
    return exams.groupby(patient_ids).agg({"marks": "sum", "status": ", ".join})
