"""FROC and patient-level analysis of a detector's findings: `mtdist evaluate`."""

import os
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation.estimates import FIXED_RATE, MARKED, tabulate_estimates
from mtdist.evaluation.free_response import froc, select_corners
from mtdist.evaluation.froc_data import ANY_SIZE, FrocData, FrocStatistic, match_findings
from mtdist.evaluation.matching import MIN_DIAMETER_MM, MIN_RADIUS_MM, get_indices
from mtdist.evaluation.resampling import compute_observed_metrics
from mtdist.evaluation.sizes import compute_size_agreement
from mtdist.execution.executor import ClientLike
from mtdist.pipeline.bootstrap import RESAMPLES, Resampler, bootstrap
from mtdist.pipeline.evaluation.matched_findings import Findings, open_findings
from mtdist.pipeline.evaluation.notes import list_counted_notes
from mtdist.pipeline.evaluation.patients import (
    INADEQUATE,
    MISSING,
    evaluate_patients,
    tabulate_patients,
)
from mtdist.pipeline.evaluation.reference import Reference, read_reference
from mtdist.pipeline.evaluation.result_files import build_result_files
from mtdist.pipeline.evaluation.results import attach_summary, save_results
from mtdist.pipeline.evaluation.subgroups import split_subgroups
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.tables import TableSource

RATES = (0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)  # false marks per scan, as in LUNA16
MAX_LISTED_FALSE_MARKS = 100
_MAX_CURVE_POINTS = 10_000
_BAND_POINTS = 97
_DEFAULT_NAMES = ("first", "second")


def evaluate(
    findings: TableSource,
    truth: TableSource,
    scans: TableSource | None = None,
    *,
    patients: TableSource | None = None,
    compare: TableSource | None = None,
    names: Sequence[str] = (),
    by: str | Sequence[str] = (),
    min_diameter_mm: float = MIN_DIAMETER_MM,
    min_radius_mm: float = MIN_RADIUS_MM,
    rates: Sequence[float] = RATES,
    resamples: int = RESAMPLES,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    client: ClientLike = None,
) -> pd.DataFrame:
    """Compute a detector's lesion-level and patient-level performance with 95% intervals.

    Parameters
    ----------
    findings : path or pandas.DataFrame
        A cohort, or any detector's findings table.
    truth : path or pandas.DataFrame
        The lesions, with or without coordinates.
    scans, patients : path or pandas.DataFrame, optional
        The scans, or else the patients, whose truth is known. Exactly one is required.
    compare : path or pandas.DataFrame, optional
        Other findings on the same scans, for a paired comparison.
    names : sequence of str
        The names of `findings` and `compare` in the results; "first" and "second" by default.
    by : str or sequence of str
        Columns of the truth, the list or a cohort's statuses, whose values define subgroups.
    min_diameter_mm : float
        Smaller lesions, and the marks on them, are ignored.
    min_radius_mm : float
        A mark this close to a lesion hits it, even if the lesion's radius is smaller.
    rates : sequence of float
        The false marks per scan at which to report sensitivity.
    resamples : int
        The number of bootstrap resamples; 0 for none.
    seed : int
        The bootstrap's seed.
    out : path, optional
        A directory for the summary, tables and plots.
    client : Cluster or distributed.Client, optional
        Where the resamples run. By default they run on this process's threads.

    Returns
    -------
    pandas.DataFrame
        One row per estimate. ``attrs["summary"]`` holds what ``mtdist evaluate --json`` prints.

    Raises
    ------
    InputError
        If a table is invalid, or the tables are inconsistent with each other.

    Examples
    --------
    >>> point = {"scan_id": ["a"], "x_mm": 10, "y_mm": 20, "z_mm": 30}
    >>> marks = pd.DataFrame(point | {"score": 1})
    >>> lesions = pd.DataFrame(point | {"diameter_mm": 8})
    >>> evaluate(marks, lesions, marks[["scan_id"]], resamples=0).attrs["summary"]["found"]
    1
    """
    requested_rates = np.unique(np.array(rates, float))
    if not len(requested_rates) or not (np.isfinite(requested_rates) & (requested_rates > 0)).all():
        raise InputError(f"`rates` must be finite and > 0, got {list(rates)}")
    detectors = [open_findings(source) for source in (findings, compare) if source is not None]
    names = _validate_names(names, len(detectors))
    id_tables = [detector.id_table for detector in detectors]
    reference = read_reference(
        truth, scans, others=id_tables, patients=patients, allow_unlocated=True
    )
    datasets = [
        _match_detector(detector, reference, min_diameter_mm, min_radius_mm)
        for detector in detectors
    ]
    subgroups = [
        (column, *subgroup)
        for column in ([by] if isinstance(by, str) else by)
        for subgroup in split_subgroups(column, reference, detectors, datasets)
    ]

    # One seed draws the same patients for both findings, which pairs them.
    resampler = partial(bootstrap, resamples=resamples, seed=seed, client=client)
    estimate = partial(_estimate_froc, detectors, names, resampler, requested_rates)
    rate_range = min(requested_rates[0], RATES[0]), max(requested_rates[-1], RATES[-1])
    band_rates = np.geomspace(*rate_range, 0 if out is None else _BAND_POINTS).round(9)
    table = estimate(datasets, band_rates)
    is_requested = table["rate"].isna() | table["rate"].isin(requested_rates)
    estimates = table[is_requested].reset_index(drop=True)

    pairs = list(zip(detectors, datasets, strict=True))
    patient_tables = [tabulate_patients(detector, data, reference) for detector, data in pairs]
    patient_results, differences = evaluate_patients(patient_tables, min_diameter_mm, resampler)
    summaries = [
        {"name": names[index]}
        | _summarize_detector(detector, data, reference)
        | _summarize_exams(patient_tables[index])
        | {"patient_level": patient_results[index]}
        for index, (detector, data) in enumerate(pairs)
    ]
    subgroup_results = []
    for column, value, subsets, members in subgroups:
        rows = estimate(subsets, ())
        result = {"column": column, "value": value, "estimates": rows, "patient_level": None}
        if members is None:
            result["estimates"] = rows[rows["measure"] == "sensitivity"]
        else:
            tables = [table[table["patient"].isin(members)] for table in patient_tables]
            results, _ = evaluate_patients(tables, min_diameter_mm, resampler)
            result["patient_level"] = dict(zip(names, results, strict=True))
        subgroup_results.append(result)
    summary = summaries[0] | {
        "min_diameter_mm": min_diameter_mm,
        "min_radius_mm": min_radius_mm,
        "resamples": resamples,
        "seed": seed,
        "resampled": "patients" if (reference.scans["patient_id"] != "").any() else "scans",
        "estimates": estimates,
        "second": summaries[1] if compare is not None else None,
        "patient_level_differences": differences,
        "subgroups": subgroup_results,
        "notes": list(_generate_notes(reference, datasets[0], summaries)),
    }
    if out is not None:
        bands = table[(table["at"] == FIXED_RATE) & (table["findings"] != "difference")]
        files = build_result_files(summary, summaries, datasets, bands, patient_tables)
        save_results(out, files, [findings, truth, scans, patients, compare])
    return attach_summary(estimates, summary)


def _validate_names(names: Sequence[str], detector_count: int) -> list[str]:
    names = [names] if isinstance(names, str) else list(names or _DEFAULT_NAMES[:detector_count])
    if len(names) != detector_count or len(set(names) - {"", "difference"}) != detector_count:
        raise InputError(
            f"`names` must be {detector_count} distinct names other than 'difference', got {names}"
        )
    return names


def _match_detector(
    detector: Findings, reference: Reference, min_diameter_mm: float, min_radius_mm: float
) -> FrocData:
    detector.validate_reference(reference)
    return match_findings(
        detector.annotate_marks() if len(reference.unlocated) else detector.marks,
        reference.truth,
        reference.scans.assign(failed=detector.get_statuses(reference.scans) == "failed"),
        min_diameter_mm,
        min_radius_mm,
        reference.unlocated,
        len(reference.patients),
    )


def _estimate_froc(
    detectors: list[Findings],
    names: list[str],
    resampler: Resampler,
    requested_rates: np.ndarray,
    datasets: list[FrocData],
    extra_rates: Any,
) -> pd.DataFrame:
    """Return the table of estimates. Only `requested_rates` enter the mean of rates."""
    rates = np.union1d(requested_rates, extra_rates)
    statistics = [FrocStatistic(data, rates) for data in datasets]
    table = tabulate_estimates(
        datasets,
        [compute_observed_metrics(statistic) for statistic in statistics],
        [resampler(statistic) for statistic in statistics],
        rates,
        np.isin(rates, requested_rates),
    )
    for name, detector in zip(_DEFAULT_NAMES, detectors, strict=False):
        if "marked" not in detector.marks:
            table = table[(table["at"] != MARKED) | ~table["findings"].isin([name, "difference"])]
    return table.replace({"findings": dict(zip(_DEFAULT_NAMES, names, strict=False))})


def _summarize_exams(patient_table: pd.DataFrame) -> dict[str, Any]:
    exams = patient_table.drop_duplicates("patient")["exam"]
    return {
        "inadequate_exams": (exams == INADEQUATE).sum(),
        "missing_exams": (exams == MISSING).sum(),
    }


def _summarize_detector(detector: Findings, data: FrocData, reference: Reference) -> dict[str, Any]:
    polyps, status = data.units["polyp", ANY_SIZE], detector.get_statuses(reference.scans)
    curve = froc(polyps["score"], data.false_marks["score"], int(data.scan_counts.sum()))
    worst = data.false_marks.head(MAX_LISTED_FALSE_MARKS)
    scan_ids_and_patients = reference.scans[["scan_id", "patient_id"]].iloc[worst["scan"]]
    marked_scans = detector.marks["scan_id"].value_counts()
    scan_ids = reference.scans["scan_id"]
    has_no_marks = (get_indices(scan_ids, marked_scans.index) < 0) & (status != "failed")
    is_unlisted = get_indices(detector.marks["scan_id"], scan_ids) < 0
    hits = data.views[data.views["marked"]].sort_values("score")
    hits = hits.drop_duplicates("polyp", keep="last")
    return {
        "findings": detector.name,
        "lesions": len(polyps),
        "found": np.count_nonzero(polyps["score"] > -np.inf),
        "false_marks": len(data.false_marks),
        "scans": data.scan_counts.sum(),
        "listed_scans": len(status),
        "failed_scans": (status == "failed").sum(),
        "incomplete_scans": (status == "incomplete").sum(),
        "scans_without_marks": scan_ids[has_no_marks].tolist(),
        "patients": len(data.scan_counts),
        "marks_on_unlisted_scans": (is_unlisted & detector.marks.get("marked", True)).sum(),
        "unlocated_lesions": data.views["x_mm"].isna().sum(),
        "matched_by_size_only": hits["is_size_only"].sum(),
        "size_agreement": compute_size_agreement(hits["measured_mm"], hits["size_mm"]),
        "froc": select_corners(curve) if len(curve) > _MAX_CURVE_POINTS else curve,
        "missed": _list_missed_polyps(data, reference),
        "worst_false_marks": scan_ids_and_patients.set_axis(worst.index).join(
            worst[[*POSITION_COLUMNS, "score"]]
        ),
    }


def _list_missed_polyps(data: FrocData, reference: Reference) -> pd.DataFrame:
    """Return the best view of each polyp that no marked finding hits, the largest first."""
    views = data.views.sort_values(["marked", "score", "failed"], ascending=[False, False, True])
    best = views.drop_duplicates("polyp")
    best = best[~best["marked"]].sort_values(["size_mm", "view"], ascending=[False, True])
    hit = best["score"] > -np.inf
    is_missing = ~best["patient"].isin(reference.scans["patient"])
    reason = np.select(
        [is_missing, best["failed"], hit],
        ["exam missing", "scan failed", "below the threshold"],
        "no mark",
    )
    columns = ["scan_id", "patient_id", "lesion_id", *POSITION_COLUMNS, "diameter_mm"]
    return best[columns].assign(score=best["score"].where(hit), reason=reason)


def _generate_notes(
    reference: Reference, data: FrocData, summaries: list[dict[str, Any]]
) -> Iterator[str]:
    unknown_count, scan_count = (reference.scans["patient_id"] == "").sum(), len(reference.scans)
    if unknown_count == scan_count:
        yield (
            "No patient ids are given, so scans are resampled and no views are joined. If a "
            "patient has two scans, add patient_id to the scan list."
        )
    elif unknown_count:
        yield f"{unknown_count} of {scan_count} scans have no patient id; each is one patient."
    truth = reference.truth[reference.truth["lesion_id"] == ""]
    if (truth.groupby("patient_id")["scan_id"].nunique().drop("", errors="ignore") > 1).any():
        yield "Lesions with no lesion_id lie in two scans of one patient. They are not joined."
    if len(reference.unlisted):
        yield f"{len(reference.unlisted)} rows of the truth are not listed, and are left out."
    positive_count = data.views["patient"].nunique()
    if not positive_count:
        yield "No lesion counts, so there is no sensitivity."
    elif positive_count < 10:
        yield (
            "The lesions come from one patient, so sensitivities have no interval."
            if positive_count == 1
            else f"Only {positive_count} patients have lesions, so the intervals are imprecise."
        )
    for result in summaries:
        yield from (f"{result['findings']}: {note}" for note in list_counted_notes(result))
        if scan_ids := result["scans_without_marks"]:
            yield (
                f"{result['findings']}: {len(scan_ids)} listed scans, such as {scan_ids[0]!r}, "
                "have no marks. They count as searched."
            )
