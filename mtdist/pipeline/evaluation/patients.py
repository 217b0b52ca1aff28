"""Patient-level evaluation: each patient's truth, exam status and calls."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtdist.evaluation.froc_data import FrocData
from mtdist.evaluation.matching import get_indices
from mtdist.evaluation.patient_level import (
    METRICS,
    PATIENT_SIZES_MM,
    PatientStatistic,
    compare_patients,
    summarize_patients,
)
from mtdist.evaluation.resampling import compute_observed_metrics
from mtdist.evaluation.roc import roc_curve
from mtdist.pipeline.bootstrap import Resampler
from mtdist.pipeline.evaluation.matched_findings import Findings
from mtdist.pipeline.evaluation.reference import Reference

ADEQUATE, INADEQUATE, MISSING = "adequate", "inadequate", "missing"


def tabulate_patients(detector: Findings, data: FrocData, reference: Reference) -> pd.DataFrame:
    """Return a row for each of `PATIENT_SIZES_MM` and each patient, for `PatientStatistic`."""
    patient_count = len(reference.patients)

    def compute_maxima(patients: Any, values: Any) -> np.ndarray:
        maxima = np.full(patient_count, -np.inf)
        np.maximum.at(maxima, np.asarray(patients, int), np.asarray(values, float))
        return maxima

    largest_mm = np.maximum(
        *(
            compute_maxima(lesions["patient"], lesions["diameter_mm"])
            for lesions in (reference.truth, reference.unlocated)
        )
    )
    hits = data.views[data.views["marked"]]
    largest_hit_mm = compute_maxima(hits["patient"], hits["size_mm"])
    exams = _classify_exams(detector, reference)
    findings, patient = _select_findings(detector, reference)
    is_marked = findings["marked"].to_numpy(bool) if "marked" in findings else patient >= 0
    diameters = np.asarray(findings.get("diameter_mm", np.nan), float)
    tables = []
    for size_mm in PATIENT_SIZES_MM:
        is_used = (patient >= 0) & ~(diameters < size_mm)  # an unmeasured finding may be any size
        columns = {
            "patient": np.arange(patient_count),
            "patient_id": reference.patients["patient_id"],
            "min_diameter_mm": size_mm,
            "exam": exams,
            "is_adequate": exams == ADEQUATE,
            "is_positive": largest_mm >= size_mm,
            "is_called": np.bincount(patient[is_used & is_marked], minlength=patient_count) > 0,
            "is_matched": largest_hit_mm >= size_mm,
            "score": compute_maxima(patient[is_used], findings["score"].to_numpy()[is_used]),
        }
        tables.append(pd.DataFrame(columns))
    return pd.concat(tables, ignore_index=True)


def evaluate_patients(
    tables: Sequence[pd.DataFrame], min_diameter_mm: float, resampler: Resampler
) -> tuple[list[list[dict[str, Any]]], list[dict[str, Any]]]:
    """Return each detector's results at each size, and their differences if there are two."""
    results: list[list[dict[str, Any]]] = [[] for _ in tables]
    differences = []
    for size_mm in PATIENT_SIZES_MM:
        statistics = [PatientStatistic(rows[rows["min_diameter_mm"] == size_mm]) for rows in tables]
        observed = [compute_observed_metrics(statistic) for statistic in statistics]
        samples = [resampler(statistic) for statistic in statistics]
        if size_mm < min_diameter_mm:  # smaller lesions were not matched
            for metrics in observed:
                metrics[:, METRICS.index("matched_sensitivity")] = np.nan
        for index, statistic in enumerate(statistics):
            result = summarize_patients(statistic, observed[index], samples[index])
            results[index].append({"min_diameter_mm": size_mm} | result)
        if len(tables) == 2:
            comparison = compare_patients(statistics, observed, samples)
            differences.append({"min_diameter_mm": size_mm} | comparison)
    return results, differences


def compute_patient_curves(table: pd.DataFrame) -> pd.DataFrame:
    """Return the patient-level ROC curve at each size that has patients of both classes."""
    curves = [pd.DataFrame(columns=["min_diameter_mm", "threshold", "fpf", "tpf"], dtype=float)]
    for size_mm, rows in table.groupby("min_diameter_mm"):
        if rows["is_positive"].nunique() == 2:
            statistic = PatientStatistic(rows)
            curve = roc_curve(statistic.labels, statistic.scores)
            curves.append(curve.assign(min_diameter_mm=size_mm))
    return pd.concat(curves)


def _classify_exams(detector: Findings, reference: Reference) -> np.ndarray:
    """Return whether each patient's listed scans are adequate, inadequate or missing."""
    scans = reference.scans
    is_adequate = (detector.get_statuses(scans) == "ok").to_numpy()
    if detector.statuses is not None and detector.exams is not None:
        # Two incomplete scans can make a complete exam, provided that both are listed.
        statuses = detector.statuses[detector.statuses["status"] != "skipped"]
        is_listed = statuses["scan_id"].isin(scans["scan_id"])
        exams = detector.exams[~detector.exams["exam_id"].isin(statuses["exam_id"][~is_listed])]
        exam_ids = statuses.set_index("scan_id")["exam_id"].reindex(scans["scan_id"])
        exam_statuses = exams.set_index("exam_id")["status"].reindex(exam_ids)
        is_adequate = np.where(exam_statuses.isna(), is_adequate, exam_statuses == "ok")
    result = np.full(len(reference.patients), MISSING, object)
    result[scans["patient"]] = INADEQUATE
    result[scans["patient"][is_adequate]] = ADEQUATE
    return result


def _select_findings(detector: Findings, reference: Reference) -> tuple[pd.DataFrame, np.ndarray]:
    """Return the findings that call a patient, and the patient of each, or -1 if it is unlisted.

    These are a cohort's lesions, which join an exam's scans, if every exam is listed whole or not
    at all. Otherwise they are the marks of the listed scans that did not fail.
    """
    scans = reference.scans
    if detector.statuses is not None and detector.lesions is not None:
        statuses = detector.statuses[detector.statuses["status"] != "skipped"]
        patients = np.append(scans["patient"], -1)[
            get_indices(statuses["scan_id"], scans["scan_id"])
        ]
        exams = pd.Series(patients).groupby(statuses["exam_id"].to_numpy())
        if (exams.nunique() == 1).all():
            by_exam = exams.first().reindex(detector.lesions["exam_id"], fill_value=-1)
            return detector.lesions, by_exam.to_numpy()
    scans = scans[detector.get_statuses(scans) != "failed"]
    indices = get_indices(detector.marks["scan_id"], scans["scan_id"])
    return detector.marks, np.append(scans["patient"], -1)[indices]
