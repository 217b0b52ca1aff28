"""The steps of one run, under the cohort's lease: removals, scans, report and the run's record."""

import logging
import time
from contextlib import suppress

import pandas as pd

from mtdist.errors import InputError
from mtdist.execution.executor import Executor
from mtdist.incremental.driver import RunDriver
from mtdist.incremental.exclusion import extend_exclusion
from mtdist.incremental.request import RunRequest
from mtdist.incremental.run_record import RunRecord
from mtdist.pipeline.cohort.purge import complete_removal, start_removal
from mtdist.schema import RENDER_VERSION
from mtdist.storage.cohort.cohort import REPORT_PAGE, Cohort
from mtdist.storage.cohort.status import count_statuses

log = logging.getLogger("mtdist")


def preview_update(request: RunRequest, executor: Executor) -> pd.DataFrame:
    """Return a row for each scan that has work, and change nothing."""
    cohort = Cohort(request.cohort, missing_ok=request.reads_sources)
    return RunDriver(request, cohort, executor).make_plan().to_table()


def update_cohort(request: RunRequest, executor: Executor) -> pd.DataFrame:
    """Execute a run, and return the statuses with the run's record in ``attrs["run"]``."""
    if not (cohort := Cohort(request.cohort, missing_ok=request.reads_sources)).exists:
        RunDriver(request, cohort, executor)  # an invalid request must not create a cohort
    with Cohort.open_for_writing(request.cohort, request.command, request.reads_sources) as cohort:
        record = RunRecord(cohort.store, request)
        try:
            statuses = _run_steps(request, cohort, executor, record)
        except BaseException as error:
            with suppress(InputError):
                if isinstance(error, Exception):
                    record.finish_run("failed", error=type(error).__name__)
                else:
                    record.finish_run("stopped")
            raise
        record.finish_run("finished")
    statuses.attrs["run"] = record.document
    return statuses


def _run_steps(
    request: RunRequest, cohort: Cohort, executor: Executor, record: RunRecord
) -> pd.DataFrame:
    if cohort.state.pending_removal:
        complete_removal(cohort)
    driver = RunDriver(request, cohort, executor)
    if new_exclusions := driver.make_plan().new_exclusions:
        start_removal(cohort)
        for patient_key, digests in new_exclusions.items():
            extend_exclusion(cohort, patient_key, digests)
        complete_removal(cohort)
        driver = RunDriver(request, cohort, executor)  # the library may have lost cases
        driver.make_plan()
    driver.execute_plan(record)
    # A removal may have waited for this run to replace the model.
    if cohort.state.pending_removal:
        for obstacle in complete_removal(cohort):
            log.warning("A removal is still pending: %s", obstacle)
    if request.report:
        _update_report(cohort, executor, record)
    statuses, exams = cohort.statuses(), cohort.read_exams()
    record.document |= {
        "scans": count_statuses(statuses["status"]),
        "marks": int(statuses["marks"].sum()),
        "exams": count_statuses(exams["status"]),
        "lesions": int(exams["marks"].sum()),
        "pending_removal": bool(cohort.state.pending_removal),
    }
    driver.record_problems(record)
    driver.validate_sources()
    return statuses


def _update_report(cohort: Cohort, executor: Executor, record: RunRecord) -> None:
    assert cohort.state.published_tables
    report_key = [cohort.state.published_tables["content"], RENDER_VERSION]
    if cohort.state.report_key == report_key and cohort.store.get_stamp(REPORT_PAGE):
        return
    from mtdist.pipeline.reporting.report import write_report  # an idle rerun does not need it

    start_time = time.perf_counter()
    if error_count := write_report(cohort, executor=executor)["page_error"].count():
        log.warning("The report has no images of %d scans, and says why", error_count)
    else:
        cohort.update_state(report_key=report_key)
    record.add_seconds({"report": time.perf_counter() - start_time})
