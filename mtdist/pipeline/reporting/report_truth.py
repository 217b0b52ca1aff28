"""What the report shows when the truth is known."""

import tempfile
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtdist._numeric.threads import map_threads
from mtdist.errors import InputError
from mtdist.evaluation.estimates import MARKED
from mtdist.evaluation.sizes import round_diameter
from mtdist.execution.executor import Executor
from mtdist.pipeline.evaluation.evaluate import evaluate
from mtdist.pipeline.evaluation.notes import format_count, list_counted_notes
from mtdist.pipeline.evaluation.reference import Reference, read_reference
from mtdist.report.images import get_position, make_data_url, render_planes
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.tables import TableSource

MAX_GALLERY_ENTRIES = 60

TruthRows = list[dict[Any, Any]]  # of one lesion


@dataclass(frozen=True)
class TruthView:
    """The Evaluation tab's document, and the true lesions by exam digest."""

    evaluation: dict[str, Any]
    lesions_by_exam: dict[str, list[TruthRows]]

    def describe_lesions(self, name: str, scans: list[dict[str, Any]]) -> list[dict[str, Any]]:
        """Return an exam's true lesions as JSON values. A scan is named by its index in `scans`."""
        return [_describe_lesion(rows, scans) for rows in self.lesions_by_exam.get(name, [])]


def build_truth_view(
    cohort: Cohort,
    truth: TableSource,
    scans: TableSource | None,
    patients: TableSource | None,
    min_diameter_mm: float,
    executor: Executor,
) -> TruthView:
    """Evaluate a cohort, and render its missed lesions and its false marks.

    Parameters
    ----------
    cohort : Cohort
    truth, scans, patients, min_diameter_mm
        As for `mtdist.evaluate`.
    executor : Executor
        Runs the bootstrap.

    Returns
    -------
    TruthView
    """
    with tempfile.TemporaryDirectory() as out:
        estimates = evaluate(
            cohort.url,
            truth,
            scans,
            patients=patients,
            min_diameter_mm=min_diameter_mm,
            out=out,
            client=executor,
        )
        plot = make_data_url(Path(out, "froc.png").read_bytes(), "png")
    summary, statuses = estimates.attrs["summary"], cohort.statuses()
    reference = read_reference(
        truth, scans, others=[statuses], patients=patients, allow_unlocated=True
    )
    exams_by_scan = {
        scan_id: cohort.state.compute_exam_digest(patient_id, exam_id)
        for scan_id, patient_id, exam_id in statuses[
            ["scan_id", "patient_id", "exam_id"]
        ].to_numpy()
    }
    lesions_by_exam = _group_lesions(reference, exams_by_scan)
    links = {
        _get_lesion_key(row): {"exam": name, "target": f"truth-{number}"}
        for name, lesions in lesions_by_exam.items()
        for number, rows in enumerate(lesions, 1)
        for row in rows
    }
    misses = [
        row | links.get(_get_lesion_key(row), {}) for row in summary["missed"][:MAX_GALLERY_ENTRIES]
    ]
    is_total = (estimates["at"] == MARKED) & (estimates["measure"] == "false_marks_per_scan")
    false_count = int(np.nan_to_num(estimates["count"][is_total].item()))
    false_marks = [
        row | {"exam": exams_by_scan[row["scan_id"]]}
        for row in summary["worst_false_marks"][: min(false_count, MAX_GALLERY_ENTRIES)]
    ]
    # Entries of one scan share the chunks that they read.
    entries_by_scan = defaultdict(list)
    for entry in [*misses, *false_marks]:
        if entry.get("diameter_mm"):
            entry["rounded_mm"] = float(round_diameter(entry["diameter_mm"]))
        if entry["x_mm"] is not None:
            entries_by_scan[entry["scan_id"]].append(entry)
    map_threads(lambda item: _render_entries(cohort, *item), entries_by_scan.items())

    evaluation = {
        "summary": _write_summary(summary, false_count),
        "plot": plot,
        "misses": {"total": len(summary["missed"]), "entries": misses},
        "false_marks": {"total": false_count, "entries": false_marks},
    }
    return TruthView(evaluation, lesions_by_exam)


def _write_summary(summary: dict[str, Any], false_count: int) -> list[str]:
    marked_count = summary["lesions"] - len(summary["missed"])
    lines = [
        f"Marked: {marked_count} of {format_count(summary['lesions'], 'lesion')}"
        f" of {summary['min_diameter_mm']:g} mm and over, with "
        f"{format_count(false_count, 'false mark')} in {format_count(summary['scans'], 'scan')}."
    ]
    lines += list_counted_notes(summary)
    # The notes that name the cohort's path are those above.
    return lines + [note for note in summary["notes"] if not note.startswith(summary["findings"])]


def _group_lesions(
    reference: Reference, exams_by_scan: dict[str, str]
) -> dict[str, list[TruthRows]]:
    """Assign the true lesions to exams. One without coordinates is in each of its patient's."""
    rows_by_exam: dict[str, dict[int, TruthRows]] = defaultdict(lambda: defaultdict(list))
    for row in reference.truth.to_dict("records"):
        if row["scan_id"] in exams_by_scan:
            rows_by_exam[exams_by_scan[row["scan_id"]]][row["polyp"]].append(row)
    listed_exams = reference.scans["scan_id"].map(exams_by_scan)
    exams_by_patient = listed_exams.groupby(reference.scans["patient"]).unique()
    for row in reference.unlocated.to_dict("records"):
        for name in exams_by_patient.get(row["patient"], ()):
            rows_by_exam[name][row["polyp"]].append(row)
    return {name: list(lesions.values()) for name, lesions in rows_by_exam.items()}


def _get_lesion_key(row: dict[Any, Any]) -> tuple[Any, ...]:
    if pd.isna(row["x_mm"]):
        return row["patient_id"], row["lesion_id"], row["diameter_mm"]
    return row["scan_id"], *get_position(row).tolist()


def _describe_lesion(rows: TruthRows, scans: list[dict[str, Any]]) -> dict[str, Any]:
    indices = {scan["scan_id"]: index for index, scan in enumerate(scans)}
    views = [
        {"scan": indices[row["scan_id"]]} | {name: row[name] for name in POSITION_COLUMNS}
        for row in rows
        if pd.notna(row["x_mm"])
    ]
    slices = [] if views else list(dict.fromkeys(rows[0]["slices"]))
    segment = rows[0].get("segment")
    return {
        "lesion_id": rows[0]["lesion_id"],
        "rounded_mm": float(round_diameter(max(row["diameter_mm"] for row in rows))),
        "segment": segment if isinstance(segment, str) else "",
        "views": views,
        "slices": ", ".join(f"{scope} {number:g}".strip() for scope, number in slices),
        "slice_numbers": [
            (index, number)
            for scope, number in slices
            for index, scan in enumerate(scans)
            if scope in ("", scan["position"], scan["scan_id"])
        ],
    }


def _render_entries(cohort: Cohort, scan_id: str, entries: list[dict[str, Any]]) -> None:
    """Add each entry's images, and a false mark's size and the link to its card."""
    scan_digest = cohort.get_scan_digest(scan_id)
    for entry in entries:
        entry["scan"] = scan_digest
    with suppress(InputError):  # the lesions of a failed scan are listed without images
        findings = cohort.read_scan_findings(scan_id)
        for entry in entries:
            if "rounded_mm" not in entry:
                offsets_mm = findings[POSITION_COLUMNS] - get_position(entry)
                finding = findings.iloc[np.linalg.norm(offsets_mm, axis=1).argmin()]
                entry["rounded_mm"] = float(round_diameter(finding["diameter_mm"]))
                entry["target"] = f"candidate-{scan_digest}-{finding['candidate']}"
        volume = cohort.volume(scan_id)
        for entry in entries:
            entry["planes"] = render_planes(volume, get_position(entry), entry["rounded_mm"], 1)
