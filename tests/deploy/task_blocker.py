"""A Dask preload that blocks a worker at its third task, so that a test can inject a fault."""

import json
import os
import time
from itertools import count
from pathlib import Path

import dask.config


class TaskBlocker:
    """The test's handle. Of the workers that get `environment`, only the first is blocked."""

    def __init__(self, directory):
        self.file, self.released = Path(directory, "state.json"), Path(directory, "released")
        self.environment = {
            "DASK_DISTRIBUTED__WORKER__PRELOAD": json.dumps([__file__]),
            "BLOCKER_DIRECTORY": str(directory),
        }

    def read_state(self):
        """Return the state that the blocked worker reports, or {} if none is blocked yet."""
        return json.loads(self.file.read_text()) if self.file.exists() else {}


def dask_setup(worker):
    blocker, task_numbers, submit = (
        TaskBlocker(os.environ["BLOCKER_DIRECTORY"]),
        count(1),
        worker.executor.submit,
    )

    def run_after_release(function, *arguments):
        while not blocker.released.exists():
            state = {
                "job": os.environ.get("SLURM_JOB_ID"),
                "addresses": [worker.address, worker.scheduler.address],
                "tasks": [key.rpartition("-")[0] for key in list(worker.state.tasks)],
                "pause": dask.config.get("distributed.worker.memory.pause"),
                "trim": os.environ.get("MALLOC_TRIM_THRESHOLD_"),
            }
            (temp_file := blocker.file.with_suffix(".part")).write_text(json.dumps(state))
            temp_file.replace(blocker.file)
            time.sleep(0.1)
        return function(*arguments)

    def submit_task(*call):
        if next(task_numbers) == 3:
            return submit(run_after_release, *call)
        return submit(*call)

    if not blocker.read_state():
        worker.executor.submit = submit_task
