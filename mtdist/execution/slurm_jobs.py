"""Keep a number of worker jobs in SLURM's queue.

dask-jobqueue's own cluster class only logs a refusal by sbatch, and does not notice a job that
ends before its worker joins.
"""

import getpass
import logging
import os
import subprocess
import threading
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import Self

from distributed import Client

from mtdist.execution.errors import ClusterError

logger = logging.getLogger("mtdist")

COMMAND_TIMEOUT_SECONDS = 120.0
CANCEL_TIMEOUT_SECONDS = 10.0
MAX_POLL_INTERVAL_SECONDS = 30.0
LOG_TAIL_LINE_COUNT = 8


class JobPool:
    """Replaces a job that ends after its worker joined, and counts any other as failed.

    Parameters
    ----------
    client : distributed.Client
        A client of the scheduler. Each worker's name starts with its job id.
    run_directory : Path
        The run's temporary directory, whose unique name also names the jobs.
    log_directory : Path
        Where the jobs write their logs.

    Attributes
    ----------
    script : str
        The batch script of the next job.
    target_count : int
        The number of jobs to keep in the queue, including those that failed.
    failure_message : str
        The reason for the latest failure.
    """

    def __init__(self, client: Client, run_directory: Path, log_directory: Path) -> None:
        self.script = ""
        self.target_count = 0
        self.failure_message = ""
        self._client = client
        self._run_directory, self._log_directory = run_directory, log_directory
        # Jobs are canceled by name, which includes one that is being submitted.
        self._job_name = run_directory.name.lstrip(".")
        self._failed_count = 0
        self._queued_jobs: set[str] = set()
        self._joined_jobs: set[str] = set()
        self._stop_event = threading.Event()
        self._thread = threading.Thread(target=self._maintain_jobs, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._stop_event.set()
        self._thread.join()
        try:
            _run_command("scancel", *self._get_job_filter())
            # On NFS, a log that is still open would prevent the deletion of its directory.
            deadline = time.monotonic() + CANCEL_TIMEOUT_SECONDS
            while self._query_job_states() and time.monotonic() < deadline:
                time.sleep(0.5)
        except ClusterError as error:
            if self._queued_jobs:
                logger.warning("%s. Jobs may remain: scancel --name %s", error, self._job_name)

    @property
    def all_failed(self) -> bool:
        """Whether no job is left and none will be submitted."""
        return self._failed_count >= self.target_count and not self._queued_jobs

    def format_job_states(self) -> str:
        """Return the number of jobs in each state, such as "2 PENDING (Priority)"."""
        counts = Counter(self._query_job_states().values())
        return ", ".join(f"{count} {state}" for state, count in sorted(counts.items())) or "none"

    def _maintain_jobs(self) -> None:
        poll_interval, polled_at = 1.0, time.monotonic()
        while not self._stop_event.is_set():
            if len(self._queued_jobs) + self._failed_count < self.target_count:
                self._submit_job()
                continue
            # The cluster object receives every change of its workers, so this costs no request.
            workers = list(self._client.cluster.scheduler_info["workers"].values())
            connected_jobs = {str(worker["name"]).partition("-")[0] for worker in workers}
            self._joined_jobs |= connected_jobs
            # The controller is shared, so it is polled only for a missing worker, with backoff.
            if self._queued_jobs <= connected_jobs:
                poll_interval = 1.0
            elif time.monotonic() - polled_at > poll_interval:
                with suppress(ClusterError):  # a busy controller responds next time
                    self._remove_ended_jobs()
                poll_interval = min(1.2 * poll_interval, MAX_POLL_INTERVAL_SECONDS)
                polled_at = time.monotonic()
            self._stop_event.wait(0.1)

    def _submit_job(self) -> None:
        log_pattern = f"{str(self._log_directory).replace('%', '%%')}/%x-%j.log"
        options = ["--parsable", f"--job-name={self._job_name}", f"--output={log_pattern}"]
        try:
            output = _run_command("sbatch", *options, stdin=self.script)
        except ClusterError as error:
            # It would refuse the others too. Jobs that it accepted, below a user's limit, continue.
            missing_count = self.target_count - len(self._queued_jobs) - self._failed_count
            self._record_failure(str(error), missing_count)
            return
        if not self._queued_jobs and not self._joined_jobs:
            logger.info("Waiting for SLURM to start the jobs named %s", self._job_name)
        # --parsable prints the job id, followed by ";cluster" in a federation.
        self._queued_jobs.add(output.strip().rpartition("\n")[2].partition(";")[0])

    def _remove_ended_jobs(self) -> None:
        for job_id in sorted(self._queued_jobs - self._query_job_states().keys()):
            self._queued_jobs.remove(job_id)
            if job_id in self._joined_jobs:
                logger.info("SLURM job %s has ended, so another is submitted", job_id)
            else:
                log_tail = self._read_log_tail(job_id)
                self._record_failure(
                    f"SLURM job {job_id} ended before its worker joined. {log_tail}"
                )

    def _record_failure(self, message: str, job_count: int = 1) -> None:
        if self._queued_jobs and not self.failure_message:
            logger.warning("Continuing with fewer workers: %s", message)
        self.failure_message = message
        self._failed_count += job_count

    def _read_log_tail(self, job_id: str) -> str:
        path = self._log_directory / f"{self._job_name}-{job_id}.log"
        try:
            lines = path.read_text(errors="replace").splitlines()
        except OSError:
            return (
                "It left no log: it was canceled, or its node cannot access "
                f"{self._run_directory.parent}. Set jobqueue.slurm.shared-temp-directory to a "
                "directory that all nodes share"
            )
        return "\n  ".join(["Its log ends:", *lines[-LOG_TAIL_LINE_COUNT:]])

    def _query_job_states(self) -> dict[str, str]:
        options = ["--noheader", "--all", "--format=%i %T (%r)", *self._get_job_filter()]
        lines = _run_command("squeue", *options).splitlines()
        fields = (line.removesuffix(" (None)").partition(" ") for line in lines)
        return {job_id: state for job_id, _, state in fields}

    def _get_job_filter(self) -> list[str]:
        return [f"--user={getpass.getuser()}", f"--name={self._job_name}"]


def _run_command(*command: str, stdin: str = "") -> str:
    # A user's defaults for these commands, such as one partition, would hide jobs.
    environment = {k: v for k, v in os.environ.items() if not k.startswith(("SQUEUE_", "SCANCEL_"))}
    try:
        process = subprocess.run(
            command,
            input=stdin,
            capture_output=True,
            errors="replace",
            env=environment,
            timeout=COMMAND_TIMEOUT_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ClusterError(f"{command[0]} failed: {error}") from error
    if process.returncode:
        raise ClusterError(f"{command[0]} failed: {' '.join(process.stderr.split())}")
    return process.stdout
