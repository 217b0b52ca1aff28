"""The functions that the executor sends to workers.

Each imports its stages when it is called, because they take a second to load and the command's own
process does not need them.
"""

from mtdist.incremental.config import RunConfig
from mtdist.incremental.tasks import ExamOutcome, ExamTask, ScanOutcome, ScanTask


def run_scan_task(config: RunConfig, task: ScanTask) -> ScanOutcome:
    """Run the planned stages of one scan."""
    from mtdist.incremental.scan_runner import run_stages

    return run_stages(config, task)


def run_exam_task(config: RunConfig, task: ExamTask) -> ExamOutcome:
    """Pair the findings of one exam."""
    from mtdist.incremental.exam_stage import run_exam_stage

    return run_exam_stage(config, task)
