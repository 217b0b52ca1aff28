"""The cohort's HTML report: `mtdist report`, and the end of `mtdist run`."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

import pandas as pd

from mtdist import __version__
from mtdist._numeric.threads import split_range
from mtdist.errors import InputError
from mtdist.execution.executor import ClientLike, Executor, make_executor
from mtdist.pipeline.reporting.exam_pages import (
    EXAM_PAGES,
    SCAN_PAGES,
    ExamPageTask,
    write_exam_pages,
)
from mtdist.report.pages import encode_index_page
from mtdist.schema import RENDER_VERSION, Status
from mtdist.storage.cohort.cohort import REPORT, REPORT_PAGE, Cohort, Location
from mtdist.storage.cohort.records import compute_key
from mtdist.storage.tables import TableSource

if TYPE_CHECKING:
    from mtdist.pipeline.reporting.report_truth import TruthView
    from mtdist.storage.library.reader import StoredLibrary

SUMMARIES = f"{REPORT}/pages.json"
MAX_EXAMS_PER_TASK = 20
MIN_EXAMS_FOR_CLUSTER = 20  # fewer take less time than starting the default cluster
_PAGE_NAME = re.compile(r"[0-9a-f]{20}-[0-9a-f]{10}\.js")
_SCAN_COLUMNS = ["scan_id", "position", "status", "reason", "stage", "series_description"]
_SUMMARY_COLUMNS = ["page", "page_error", "largest_mm", "top_score"]


def write_cohort_report(
    cohort: Location,
    truth: TableSource | None = None,
    scans: TableSource | None = None,
    *,
    patients: TableSource | None = None,
    min_diameter_mm: float = 6,
    client: ClientLike = None,
) -> pd.DataFrame:
    """Bring a cohort's HTML report up to date.

    Parameters
    ----------
    cohort : path-like
        The cohort's directory or URL.
    truth : path or pandas.DataFrame, optional
        The lesions, with or without coordinates. The report then also shows them in their exams,
        and has the FROC curve, the missed lesions and the false marks.
    scans, patients : path or pandas.DataFrame, optional
        The scans, or else the patients, whose truth is known. `truth` requires one of them.
    min_diameter_mm : float, optional
        The evaluation ignores smaller lesions, and the marks on them.
    client : Cluster or distributed.Client, optional
        Where the pages are rendered. By default they are rendered on this process's threads.

    Returns
    -------
    pandas.DataFrame
        One row per scan, with its status and any `page_error`. ``attrs["page"]`` is the file to
        open.

    Raises
    ------
    InputError
        If the tables are invalid, or do not match the cohort.

    Examples
    --------
    >>> write_cohort_report("study").attrs["page"]  # doctest: +SKIP
    '/data/study/report/index.html'
    """
    if (truth is None) != (scans is None and patients is None):
        raise InputError("`truth` must be given together with `scans` or `patients`")
    executor = make_executor(client)
    with Cohort.open_for_writing(cohort, "report") as writer:
        truth_view = None
        if truth is not None:
            # The evaluation is slow to import, and a run's report has no truth.
            from mtdist.pipeline.reporting.report_truth import build_truth_view

            truth_view = build_truth_view(writer, truth, scans, patients, min_diameter_mm, executor)
        return write_report(writer, truth_view, executor)


def write_report(
    cohort: Cohort, truth_view: "TruthView | None" = None, executor: Executor | None = None
) -> pd.DataFrame:
    """Write the pages that are out of date, and delete the report's other pages.

    Parameters
    ----------
    cohort : Cohort
        Opened with `Cohort.open_for_writing`.
    truth_view : TruthView, optional
        What is shown of the truth.
    executor : Executor, optional
        By default the pages are rendered on this process's threads.

    Returns
    -------
    pandas.DataFrame
        As `write_cohort_report` returns.
    """
    store, library = cohort.store, _open_library(cohort)
    statuses, exams = cohort.statuses(), cohort.read_exams()
    shared_key = RENDER_VERSION, library and library.digest
    scans_by_exam = _group_scans(cohort, statuses, shared_key)
    names, tasks = [], {}
    for patient_id, exam_id, revision in exams[["patient_id", "exam_id", "revision"]].to_numpy():
        name, scans = (
            cohort.state.compute_exam_digest(patient_id, exam_id),
            scans_by_exam[patient_id, exam_id],
        )
        truth = truth_view.describe_lesions(name, scans) if truth_view else []
        page = f"{name}-{compute_key(shared_key, revision, scans, truth)[:10]}.js"
        tasks[page] = ExamPageTask(patient_id, exam_id, revision, scans, truth)
        names.append(name)

    existing_paths = _list_pages(cohort)
    summaries = _read_summaries(cohort, existing_paths)
    outdated = [(page, task) for page, task in tasks.items() if page not in summaries]
    if executor and not executor.requested and len(outdated) < MIN_EXAMS_FOR_CLUSTER:
        executor = None
    batch_size = min(1 + len(outdated) // 16, MAX_EXAMS_PER_TASK)
    batches = [outdated[start:stop] for start, stop in split_range(len(outdated), batch_size)]
    description = "Report" if len(outdated) >= MIN_EXAMS_FOR_CLUSTER else ""
    function = partial(write_exam_pages, cohort.url, library)
    for written in make_executor(executor).map_tasks(function, batches, description):
        summaries |= written
    summaries = {page: summaries[page] for page in tasks}

    columns = ["page", "page_error", "targets", "marks", "max_diameter_mm"]
    page_table = pd.DataFrame(list(summaries.values()), exams.index, columns)
    # Findings of format 1 are not paired, and so only the pages count them.
    exams = exams.assign(
        **{column: page_table[column] for column in columns[:3]},
        **{
            column: page_table[column].astype(float).fillna(exams[column].astype(float))
            for column in columns[3:]
        },
        name=names,
        scans=[
            [(scan["name"], scan["scan_id"], scan["position"]) for scan in task.scans]
            for task in tasks.values()
        ],
    )
    header = _describe_cohort(cohort, library) | {
        "evaluation": truth_view and truth_view.evaluation
    }
    cohort.check_lease()
    store.write(SUMMARIES, json.dumps(summaries).encode())
    store.write(REPORT_PAGE, encode_index_page(exams, header))
    current_paths = {path for summary in summaries.values() for path in _list_paths(summary)}
    for path in existing_paths - current_paths:
        store.delete(path)

    rows = {
        scan["scan_id"]: summary["scans"][scan["name"]] if "page" in summary else summary
        for task, summary in zip(tasks.values(), summaries.values(), strict=True)
        for scan in task.scans
    }
    table = statuses[["scan_id", "patient_id", "status", "reason", "marks"]].join(
        pd.DataFrame([rows[scan_id] for scan_id in statuses["scan_id"]], columns=_SUMMARY_COLUMNS)
    )
    table.attrs = {"page": f"{cohort.url}/{REPORT_PAGE}", "written": len(outdated)}
    return table


def delete_report(cohort: Cohort) -> None:
    """Delete the files of the report, and leave any others in its directory."""
    for path in (REPORT_PAGE, SUMMARIES, *_list_pages(cohort)):
        cohort.store.delete(path)


def _group_scans(
    cohort: Cohort, statuses: pd.DataFrame, shared_key: Any
) -> dict[tuple[str, str], list[dict[str, Any]]]:
    """Return the scans by patient id and exam id, with the supine first and the skipped last."""
    fault_codes = _read_fault_codes(cohort, statuses)
    table = statuses.assign(
        is_skipped=statuses["status"] == Status.SKIPPED, is_other=statuses["position"] != "supine"
    ).sort_values(["is_skipped", "is_other", "scan_id"])
    scans_by_exam = defaultdict(list)
    columns = ["patient_id", "exam_id", "revision", *_SCAN_COLUMNS]
    for patient_id, exam_id, revision, *values in table[columns].to_numpy(object):
        scan = dict(zip(_SCAN_COLUMNS, values, strict=True))
        name = cohort.get_scan_digest(scan["scan_id"])
        page = f"{name}-{compute_key(revision, shared_key)[:10]}.js" if revision else None
        scan |= {"name": name, "page": page, "fault_codes": fault_codes.get(scan["scan_id"], "")}
        scans_by_exam[patient_id, exam_id].append(scan)
    return scans_by_exam


def _read_fault_codes(cohort: Cohort, statuses: pd.DataFrame) -> dict[str, str]:
    """Return the reason codes of each scan of which no segment counts as searched."""
    segments = cohort.read_segments()
    searched_ids = segments["scan_id"][segments["searched_fraction"] > 0]
    faulty = statuses[~statuses["scan_id"].isin(searched_ids)]
    return dict(zip(faulty["scan_id"], faulty["reason_codes"], strict=True))


def _list_pages(cohort: Cohort) -> set[str]:
    return {
        f"{directory}/{name}"
        for directory in (EXAM_PAGES, SCAN_PAGES)
        for name in filter(_PAGE_NAME.fullmatch, cohort.store.list_names(directory))
    }


def _list_paths(summary: dict[str, Any]) -> list[str]:
    """Return the paths of the pages that an exam's summary names."""
    if "page" not in summary:
        return []
    scan_pages = [scan["page"] for scan in summary["scans"].values() if scan["page"]]
    return [f"{EXAM_PAGES}/{summary['page']}", *(f"{SCAN_PAGES}/{page}" for page in scan_pages)]


def _read_summaries(cohort: Cohort, existing_paths: set[str]) -> dict[str, dict[str, Any]]:
    """Return the summaries of the exams whose pages exist and had no error."""
    with suppress(FileNotFoundError, ValueError):
        return {
            page: summary
            for page, summary in json.loads(cohort.store.read(SUMMARIES)).items()
            if f"{EXAM_PAGES}/{page}" in existing_paths
            and "page" in summary
            and existing_paths.issuperset(_list_paths(summary))
            and not any(scan["page_error"] for scan in summary["scans"].values())
        }
    return {}


def _open_library(cohort: Cohort) -> "StoredLibrary | None":
    """Open the cohort's library. If it is gone, its cases must leave the report too."""
    if cohort.library:
        from mtdist.storage.library.reader import StoredLibrary  # Zarr is slow to import

        with suppress(InputError):
            return StoredLibrary(cohort.library)
    return None


def _describe_cohort(cohort: Cohort, library: "StoredLibrary | None") -> dict[str, Any]:
    provenance = f"mtdist {__version__} \u00b7 Model: {cohort.model_description or 'none yet'}"
    if library:
        provenance += f" \u00b7 Library: {len(library):,} cases"
    threshold = f"Threshold: the {'library' if cohort.library else 'model'}'s own"
    if cohort.state.threshold is not None:
        threshold = f"Threshold: {cohort.state.threshold:g}, which the cohort remembers"
    return {
        "id": cohort.compute_digest("report", "")[:10],
        "name": cohort.url.replace("\\", "/").rpartition("/")[2],
        "provenance": provenance,
        "threshold": threshold,
    }
