"""Plan and run the tasks of the exam stage, and commit their results."""

from contextlib import closing
from functools import partial

from mtdist.execution.executor import Executor, TaskFailure
from mtdist.incremental.config import RunConfig
from mtdist.incremental.entry_points import run_exam_task
from mtdist.incremental.tasks import ExamOutcome, ExamTask
from mtdist.schema import Problem, Stage
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.cohort.exams import ExamSummary, get_archive_name
from mtdist.storage.cohort.result_tables import ResultTables, compute_exam_key


def plan_exams(tables: ResultTables) -> list[ExamTask]:
    """Return a task for each exam that has a scored scan and no current result."""
    tasks = []
    for scans in tables.iterate_exams():
        scan_ids = [scan["scan_id"] for scan in scans if scan["findings_name"]]
        # Findings of format 1 have no centerline until a run detects them again.
        is_traced = all(scan["centerline_name"] for scan in scans if scan["findings_name"])
        if scan_ids and is_traced and not tables.get_current_summary(scans):
            ids = {name: scans[0][name] for name in ("exam_digest", "exam_id", "patient_id")}
            tasks.append(ExamTask(**ids, scan_ids=scan_ids, key=compute_exam_key(scans)))
    return tasks


def run_exams(
    cohort: Cohort,
    tables: ResultTables,
    config: RunConfig,
    executor: Executor,
    tasks: list[ExamTask],
) -> dict[str, Stage]:
    """Run exam tasks, store their files, and add their summaries to `tables`.

    Returns
    -------
    dict
        By scan id, each stage whose stored result failed its checksum.
    """
    corrupt_stages: dict[str, Stage] = {}
    with closing(executor.stream_tasks(partial(run_exam_task, config), tasks, "Exams")) as stream:
        for index, outcome in stream:
            task = tasks[index]
            if isinstance(outcome, TaskFailure):
                problem = Problem(outcome.code, f"the pairing task {outcome.reason}")
                outcome = ExamOutcome(ExamSummary(task.key, None, [problem]), None)
            corrupt_stages |= outcome.corrupt_stages
            if summary := outcome.summary:
                if outcome.archive:
                    cohort.check_lease()
                    cohort.store.write(name := get_archive_name(task.exam_digest), outcome.archive)
                    summary = summary._replace(archive_stamp=cohort.store.get_stamp(name))
                tables.exam_summaries[task.exam_digest] = summary
    return corrupt_stages
