"""The task that writes the pages of one exam and of its scans."""

import json
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation.sizes import round_diameter
from mtdist.imaging.volume import Volume
from mtdist.report import exam_document
from mtdist.report.images import encode_image, get_position, render_finding, render_planes
from mtdist.report.pages import MIN_CARDS, encode_data_page
from mtdist.schema import CENTERLINE_DTYPES, FINDINGS_DTYPES, RENDER_VERSION, Stage
from mtdist.storage.cohort.cohort import REPORT, Cohort
from mtdist.storage.cohort.csv_tables import make_table
from mtdist.storage.file_store import StorageError

if TYPE_CHECKING:
    from mtdist.storage.library.reader import StoredLibrary

EXAM_PAGES, SCAN_PAGES = f"{REPORT}/exams", f"{REPORT}/scans"
MAX_SIMILAR_CASES = 5
MAX_COMPARED_LESIONS = 40
MAX_CANDIDATES_PER_TRUTH = 12  # with links and all images


@dataclass(frozen=True)
class ExamPageTask:
    """All that an exam's page depends on."""

    patient_id: str
    exam_id: str
    revision: str  # "" if the exam has no result, and its findings are not paired
    scans: list[dict[str, Any]]  # rows of status.csv, with `page` and `fault_codes`
    truth: list[dict[str, Any]]


def write_exam_pages(
    cohort_url: str, library: "StoredLibrary | None", batch: list[tuple[str, ExamPageTask]]
) -> dict[str, dict[str, Any]]:
    """Write the pages of some exams.

    Parameters
    ----------
    cohort_url : str
    library : StoredLibrary or None
        The source of similar cases.
    batch : list of (str, ExamPageTask)
        The exams, each with the name of its page.

    Returns
    -------
    dict
        By page name, what the list needs: `page`, `marks`, `targets` and a summary of each of the
        `scans`; or only `page_error`, if the page could not be written.
    """
    cohort, summaries = Cohort(cohort_url), {}
    for page, task in batch:
        try:
            summaries[page] = _write_exam(cohort, library, page, task)
        except StorageError:
            raise
        except Exception as error:  # the other exams keep their pages
            summaries[page] = {"page_error": _describe_error(cohort, error)}
    return summaries


class _ScanImages:
    """One scan's stored images, and more that are rendered from its volume's chunks."""

    def __init__(self, cohort: Cohort, scan: dict[str, Any]) -> None:
        self.cohort, self.scan_id = cohort, scan["scan_id"]
        self.error: str | None = None
        self.assets = self._call_safely(self._load_assets) if scan["page"] else None

    @cached_property
    def _volume(self) -> Volume:
        return self.cohort.volume(self.scan_id)

    @cached_property
    def _candidates(self) -> pd.DataFrame:
        return self.cohort.candidates(self.scan_id)

    def render_point(self, point: dict[str, Any], diameter_mm: float) -> Any:
        return self._call_safely(
            lambda: render_planes(self._volume, get_position(point), diameter_mm)
        )

    def complete_view(self, view: dict[str, Any]) -> None:
        """Give a view all images, unless the scan's task has rendered them."""
        stored_images = self.assets["images"].get(str(view["candidate"]), {}) if self.assets else {}
        if "endoluminal" not in stored_images and "images" not in view:
            view["images"] = self._call_safely(
                lambda: render_finding(
                    self._volume, self._candidates.loc[view["candidate"]].to_dict()
                )
            )

    def _call_safely(self, function: Callable[[], Any]) -> Any:
        """Return the result, or record the error: the findings are still shown without images."""
        try:
            return function()
        except StorageError:
            raise
        except Exception as error:
            self.error = self.error or _describe_error(self.cohort, error)
            return None

    def _load_assets(self) -> dict[str, Any]:
        cohort, scan_id = self.cohort, self.scan_id
        with suppress(InputError):
            assets = json.loads(cohort.read_assets(scan_id) or "{}")
            if assets.get("version") == RENDER_VERSION and assets.get("has_centerline"):
                return assets
        # These are slow to import, and a run has usually stored the images.
        from mtdist.report.assets import render_scan_assets
        from mtdist.storage.model.file import load_model

        findings = cohort.read_scan_findings(scan_id).set_index("candidate")
        findings = findings.join(self._candidates.drop(columns=findings.columns, errors="ignore"))
        detector = load_model(cohort.model) if cohort.model else None
        lumen, centerline = cohort.lumen(scan_id), cohort.read_centerline(scan_id)
        return json.loads(render_scan_assets(self._volume, lumen, findings, detector, centerline))


def _write_exam(
    cohort: Cohort, library: "StoredLibrary | None", page: str, task: ExamPageTask
) -> dict[str, Any]:
    result = cohort.read_exam(task.patient_id, task.exam_id) if task.revision else None
    tables, scan_entries = [], []
    for index, scan in enumerate(task.scans):
        scan_id, reference_mm = scan["scan_id"], None
        findings, centerline = make_table([], FINDINGS_DTYPES), make_table([], CENTERLINE_DTYPES)
        if result and scan_id in result.findings:
            findings, centerline = result.findings[scan_id], cohort.read_centerline(scan_id)
            distances_mm = result.reference_distances_mm[scan_id]
            if len(distances_mm) and np.isfinite(distances_mm).all():
                reference_mm = distances_mm
        elif scan["stage"] == Stage.SCORE and scan["page"]:
            findings = cohort.read_scan_findings(scan_id)
        tables.append(findings.assign(scan=index))
        entry = {name: scan[name] for name in ("status", "reason", "series_description")}
        entry["centerline"] = exam_document.build_centerline_entry(
            centerline, reference_mm, scan["fault_codes"]
        )
        scan_entries.append(entry)
    views, lesions = exam_document.rank_lesions(pd.concat(tables), result and result.lesions)
    mark_count = int(lesions["marked"].sum())
    entries = exam_document.build_lesion_entries(views, lesions)

    images = [_ScanImages(cohort, scan) for scan in task.scans]
    for lesion in entries[: min(max(mark_count, MIN_CARDS), MAX_COMPARED_LESIONS)]:
        _add_comparison(lesion, scan_entries, images)
    truth_entries = [_build_truth_entry(truth, views, entries, images) for truth in task.truth]
    _add_similar_cases([each.assets for each in images if each.assets], library)
    scan_summaries = {}
    for scan, entry, findings, each in zip(task.scans, scan_entries, tables, images, strict=True):
        entry |= {"page": scan["page"] if each.assets else None, "error": each.error}
        if each.assets:
            cohort.store.write(f"{SCAN_PAGES}/{scan['page']}", encode_data_page(each.assets))
        scan_summaries[scan["name"]] = {
            "page": entry["page"],
            "page_error": each.error,
            "largest_mm": max(findings["diameter_mm"][findings["marked"]], default=None),
            "top_score": max(findings["score"], default=None),
        }
    document = {
        "scans": scan_entries,
        "segments": exam_document.to_records(result.segments) if result else [],
        "lesions": entries,
        "truth": truth_entries,
    }
    cohort.store.write(f"{EXAM_PAGES}/{page}", encode_data_page(document))
    return {
        "page": page,
        "marks": mark_count,
        "max_diameter_mm": max(lesions["diameter_mm"][:mark_count], default=None),
        "targets": exam_document.encode_targets(views, mark_count),
        "scans": scan_summaries,
    }


def _add_comparison(
    lesion: dict[str, Any], scan_entries: list[dict[str, Any]], images: list[_ScanImages]
) -> None:
    """Complete a lesion's views, and add the matching location in each scan that has no view."""
    for view in lesion["views"]:
        images[view["scan"]].complete_view(view)
    lesion["matches"] = []
    view_scans = {view["scan"] for view in lesion["views"]}
    # Otherwise the lesion's distance is not on the common axis.
    is_registered = any(scan_entries[scan]["centerline"]["is_registered"] for scan in view_scans)
    if lesion["distance_mm"] is None or not is_registered:
        return
    for index, scan in enumerate(scan_entries):
        point = exam_document.find_matching_point(scan["centerline"], lesion["distance_mm"])
        if point and index not in view_scans:
            # The field of view is 3.5 times this, and so holds the whole ring of wall.
            size_mm = max(point["radius_mm"] + 5, lesion["diameter_mm"], 20)
            planes = images[index].render_point(point, size_mm)
            lesion["matches"].append(point | {"scan": index, "planes": planes})


def _build_truth_entry(
    truth: dict[str, Any],
    views: pd.DataFrame,
    entries: list[dict[str, Any]],
    images: list[_ScanImages],
) -> dict[str, Any]:
    nearby = exam_document.find_views_near_truth(views, truth).drop_duplicates("lesion")
    for index in nearby["lesion"][:MAX_CANDIDATES_PER_TRUTH]:
        for view in entries[index]["views"]:
            images[view["scan"]].complete_view(view)
    points = [
        point | {"planes": images[point["scan"]].render_point(point, truth["rounded_mm"])}
        for point in truth["views"]
    ]
    links = exam_document.to_records(nearby[["lesion", "scan"]])
    return truth | {"views": points, "nearby": links, "link_count": MAX_CANDIDATES_PER_TRUTH}


def _add_similar_cases(assets: list[dict[str, Any]], library: "StoredLibrary | None") -> None:
    """Replace the ids of each finding's similar cases by their thumbnails."""
    entries = [entry for each in assets for entry in each["images"].values()]
    case_ids = [
        (entry.pop("similar_cases", None) or "").split()[:MAX_SIMILAR_CASES] for entry in entries
    ]
    if not library or not any(case_ids):
        return
    details = library.describe({case_id for ids in case_ids for case_id in ids})
    cases = {
        case_id: {
            "is_polyp": bool(case["label"]),
            "rounded_mm": float(round_diameter(case["diameter_mm"])),
            "image": encode_image(case["thumbnail"], "png"),
        }
        for case_id, case in details.to_dict("index").items()
    }
    for entry, ids in zip(entries, case_ids, strict=True):
        entry["similar"] = [cases[case_id] for case_id in ids if case_id in cases]


def _describe_error(cohort: Cohort, error: Exception) -> str:
    return str(error).replace(f"{cohort.url}/", "") or type(error).__name__
