"""A cohort's candidates with labels from the truth or from a reader's review."""

import logging
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import pandas as pd

from mtdist._numeric.threads import map_threads
from mtdist._numeric.validation import NOT_NEGATIVE
from mtdist.colon import FEATURES
from mtdist.errors import InputError
from mtdist.evaluation import find_possible_lesions, validate_coordinate_system
from mtdist.massive.labels import MIN_DIAMETER_MM, NEITHER, POLYP, label_candidates
from mtdist.pipeline.evaluation.reference import read_reference
from mtdist.report.review import SAME_CANDIDATE_MM, match_decisions
from mtdist.schema import POSITION_COLUMNS, Status
from mtdist.storage.cohort.cohort import Cohort, Location
from mtdist.storage.tables import (
    TableSource,
    get_table_name,
    read_table,
    validate_distinct_ids,
    validate_rows,
)

log = logging.getLogger("mtdist")

Reviews: TypeAlias = TableSource | Sequence[TableSource] | None


@dataclass(frozen=True)
class LabeledCandidates:
    """The labeled candidates of a cohort.

    Attributes
    ----------
    cohort : Cohort
        Their source.
    table : pandas.DataFrame
        The columns of `Cohort.candidates`, and `scan_id`, `patient_id`, `candidate`, `label` (1 or
        0) and `polyp`, an index that the views of one polyp share (-1 for a non-polyp).
    scans : int
        The number of labeled scans.
    lesions : int
        The number of polyps, counted once per scan, including those with no candidate.
    patient_ids : frozenset of str
        The patients' ids in the tables and in the cohort.
    """

    cohort: Cohort
    table: pd.DataFrame
    scans: int
    lesions: int
    patient_ids: frozenset[str]


def label_cohort(
    cohort: Location | Cohort,
    truth: TableSource | None = None,
    scans: TableSource | None = None,
    labels: Reviews = None,
    min_diameter_mm: float = MIN_DIAMETER_MM,
) -> LabeledCandidates:
    """Label a cohort's candidates from the truth and from reviews.

    Incomplete scans are used. Failed scans are omitted, with a warning. A candidate that could be
    a lesion without coordinates gets no label.

    Parameters
    ----------
    cohort : path-like or str
        The cohort's directory or URL. Its labeled scans must have been searched.
    truth, scans : path-like or DataFrame, optional
        The lesions, and the list of scans whose lesions are all known.
    labels : path-like, DataFrame or a sequence of them, optional
        Reviews saved from the report. A review labels only its own candidates, and overrides the
        truth for them.
    min_diameter_mm : float, default 5.0
        Candidates on smaller lesions are not used.

    Returns
    -------
    LabeledCandidates

    Raises
    ------
    InputError
        If the tables do not match the cohort, the truth is in RAS coordinates, or a scan is
        unsearched or has no patient id.
    """
    NOT_NEGATIVE.check("min_diameter_mm", min_diameter_mm)
    sources = [labels] if isinstance(labels, str | os.PathLike | bytes | pd.DataFrame) else labels
    if (truth is None) != (scans is None):
        raise InputError(
            "`truth` and `scans` must be given together: the scan list identifies negative scans"
        )
    if truth is None and not sources:
        raise InputError("labels are required: pass `truth` with `scans`, or a review as `labels`")
    cohort = cohort if isinstance(cohort, Cohort) else Cohort(cohort)
    statuses = cohort.statuses()
    reference = None
    if truth is not None:
        reference = read_reference(truth, scans, statuses, allow_unlocated=True)
    statuses = statuses.set_index("scan_id")
    reviews = [(source, _read_review(source, statuses)) for source in sources or ()]

    listed = reference.scans.set_index("scan_id")["patient_id"] if reference else pd.Series()
    patients = _assign_patients(listed, [review for _, review in reviews], statuses)
    table = _read_candidates(cohort, patients).assign(label=NEITHER, polyp=-1)
    missed = 0
    if reference:
        known = table["scan_id"].isin(listed.index)
        lesions = reference.truth[reference.truth["scan_id"].isin(patients.index)]
        validate_coordinate_system(table[known], lesions, reference.truth_name, "the candidates")
        label, lesion = label_candidates(table[known], lesions, min_diameter_mm)
        table.loc[known, "label"] = label
        table.loc[known, "polyp"] = np.append(lesions["polyp"], -1)[lesion]
        missed = (lesions["diameter_mm"] >= min_diameter_mm).sum() - (label == POLYP).sum()
        if len(reference.unlocated):
            is_possible = find_possible_lesions(
                _add_slices(cohort, table, statuses), reference.unlocated
            )
            table.loc[is_possible & (table["label"] != POLYP), "label"] = NEITHER
    _apply_reviews(table, reviews, set(patients.index))
    table = table[table["label"] != NEITHER].reset_index(drop=True)
    patient_ids = {*patients, *statuses.loc[patients.index, "patient_id"]} - {""}
    lesion_count = int(table["label"].sum() + missed)
    return LabeledCandidates(cohort, table, len(patients), lesion_count, frozenset(patient_ids))


def _read_review(source: TableSource, statuses: pd.DataFrame) -> pd.DataFrame:
    review = read_table(
        source,
        text=["scan_id", "patient_id"],
        numbers=[*POSITION_COLUMNS, "diameter_mm"],
        labels=["label"],
        optional=["patient_id", "diameter_mm"],
        others=False,
        known_ids={*statuses.index, *statuses["patient_id"]},
    )
    if review.empty:
        raise InputError(f"{get_table_name(source)}: no mark is accepted or rejected")
    unknown = ~review["scan_id"].isin(statuses.index)
    validate_rows(
        source, unknown, f"the cohort has no scan {review['scan_id'][unknown.idxmax()]!r}"
    )
    if "patient_id" in review:
        validate_distinct_ids(source, review["patient_id"])
    is_skipped = review["scan_id"].map(statuses["status"]) == Status.SKIPPED
    if is_skipped.any():
        log.warning(
            f"{get_table_name(source)}: decisions on redundant reconstructions, which were "
            f"skipped, are left out: {is_skipped.sum()}"
        )
    return review[~is_skipped]


def _assign_patients(
    listed: pd.Series, reviews: list[pd.DataFrame], statuses: pd.DataFrame
) -> pd.Series:
    """Return the patient id of each usable labeled scan, indexed by scan id."""
    cohort_patients = statuses["patient_id"].to_dict()
    # A patient's name in the scan list also applies to that patient's reviewed scans.
    renamed = {
        cohort_patients[scan_id]: name
        for scan_id, name in listed.items()
        if cohort_patients[scan_id]
    }
    patients = listed.to_dict()
    for review in reviews:
        review_patients = review.reindex(columns=["scan_id", "patient_id"], fill_value="")
        for scan_id, name in review_patients.itertuples(index=False):
            name = name or cohort_patients[scan_id]
            patients[scan_id] = patients.get(scan_id) or renamed.get(name, name)
    patient_by_scan = pd.Series(patients, dtype=object).sort_index()
    rows = statuses.loc[patient_by_scan.index]
    has_failed = rows["status"] == "failed"
    unsearched = rows.index[~has_failed & ~rows["stage"].isin(["detect", "score"])]
    if len(unsearched):
        raise InputError(
            f"{len(unsearched)} labeled scans, such as {unsearched[0]!r}, have not been searched: "
            "run `mtdist detect` first"
        )
    if len(failed := patient_by_scan.index[has_failed]):
        log.warning(f"{len(failed)} failed scans are left out, such as {failed[0]!r}")
        patient_by_scan = patient_by_scan.drop(failed)
    if len(unassigned := patient_by_scan.index[patient_by_scan == ""]):
        raise InputError(
            f"{len(unassigned)} scans, such as {unassigned[0]!r}, have no patient id, so a "
            "patient could be in two folds. Add a patient_id column to the scan list or the "
            "review, or name the patients with `mtdist run --manifest`"
        )
    if patient_by_scan.empty:
        raise InputError("every labeled scan has failed: see `mtdist status`")
    return patient_by_scan


def _read_candidates(cohort: Cohort, patients: pd.Series) -> pd.DataFrame:
    def read_scan_candidates(scan_id: str) -> pd.DataFrame:
        table = cohort.candidates(scan_id)
        if not set(FEATURES) <= set(table):
            raise InputError(f"scan {scan_id!r} lacks current features: run `mtdist detect`")
        return table

    tables = map_threads(read_scan_candidates, patients.index)
    table = pd.concat(tables, keys=patients.index, names=["scan_id", "candidate"]).reset_index()
    return table.assign(patient_id=patients[table["scan_id"]].to_numpy())


def _add_slices(cohort: Cohort, table: pd.DataFrame, statuses: pd.DataFrame) -> pd.DataFrame:
    """Add each candidate's position and slice number, by which truth may locate a lesion."""
    slice_numbers = pd.Series(np.nan, table.index)
    for scan_id, z_mm in table.groupby("scan_id")["z_mm"]:
        if ingest := cohort.read_record(scan_id).ingest:
            slice_numbers[z_mm.index] = np.array(ingest.get_slice_numbers(z_mm), float)
    return table.assign(
        position=table["scan_id"].map(statuses["position"]), slice_number=slice_numbers
    )


def _match_review(source: TableSource, review: pd.DataFrame, table: pd.DataFrame) -> pd.DataFrame:
    """Return the `row` of `table`, `is_exact` and `label` of each decision with a candidate."""
    diameters_mm = review["diameter_mm"].fillna(0) if "diameter_mm" in review else 0.0
    matches = match_decisions(review.assign(diameter_mm=diameters_mm), table)
    is_unmatched = matches["row"] < 0
    if is_unmatched.mean() > 0.5:
        validate_rows(
            source,
            is_unmatched,
            f"the cohort has no candidate near this position, nor near most of the {len(review)} "
            "decisions. Load the file in the cohort's current report, and drop those decisions",
        )
    if is_unmatched.any():
        log.warning(
            f"{get_table_name(source)}: decisions with no candidate nearby are left out: "
            f"{is_unmatched.sum()}, the first in row {is_unmatched.idxmax()}"
        )
    is_exact = matches["distance_mm"] < SAME_CANDIDATE_MM
    return matches[["row"]].assign(is_exact=is_exact, label=review["label"])[~is_unmatched]


def _apply_reviews(
    table: pd.DataFrame, reviews: list[tuple[TableSource, pd.DataFrame]], searched: set[str]
) -> None:
    review_labels = np.full(len(table), NEITHER)
    matched = [
        _match_review(source, review[review["scan_id"].isin(searched)], table)
        for source, review in reviews
    ]
    all_rows = pd.concat([*matched, pd.DataFrame({"row": [], "is_exact": [], "label": []})])
    exact_rows = all_rows["row"][all_rows["is_exact"].astype(bool)]
    label_counts = all_rows.groupby("row")["label"].nunique()
    for (source, _), review in zip(reviews, matched, strict=True):
        # A decision from an earlier run yields to one at the candidate's current position.
        review = review[review["is_exact"] | ~review["row"].isin(exact_rows)]
        is_ambiguous = ~review["is_exact"] & (review["row"].map(label_counts) > 1)
        if count := is_ambiguous.sum():
            log.warning(
                f"{get_table_name(source)}: decisions from earlier runs that disagree about one "
                f"candidate are left out: {count}"
            )
        review = review[~is_ambiguous]
        rows, labels = review["row"].to_numpy(), review["label"].to_numpy(int)
        earlier = review_labels[rows]
        review_labels[rows] = labels
        is_conflict = (review_labels[rows] != labels) | (earlier == 1 - labels)
        validate_rows(
            source, pd.Series(is_conflict, review.index), "this mark is both accepted and rejected"
        )
        if count := (table["label"].to_numpy()[rows] == 1 - labels).sum():
            log.warning(f"{get_table_name(source)} overrides the truth for {count} candidates")
    is_new_polyp = (review_labels == POLYP) & (table["polyp"] < 0)
    table.loc[is_new_polyp, "polyp"] = (
        np.max(table["polyp"].to_numpy(), initial=-1) + 1 + np.arange(is_new_polyp.sum())
    )
    table["label"] = np.where(review_labels == NEITHER, table["label"], review_labels)
    table["polyp"] = table["polyp"].where(table["label"] == POLYP, -1)
