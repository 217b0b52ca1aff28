"""A scheduler in this process and its workers in SLURM jobs, over TLS. See deploy/slurm/.

dask-jobqueue writes the job script from `jobqueue.slurm` in Dask's configuration.
"""

import logging
import math
import os
import shlex
import shutil
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import dask.config
from dask.utils import parse_bytes
from dask_jobqueue import SLURMCluster
from distributed import Client, Scheduler, Security, SpecCluster

from mtdist.execution.connection import Connection
from mtdist.execution.errors import ClusterError
from mtdist.execution.managed import (
    LOOPBACK,
    MEMORY_PER_WORKER_BYTES,
    CloseSchedulerHttpPort,
    WorkerSetup,
    get_worker_config,
    has_default_value,
)
from mtdist.execution.slurm_jobs import JobPool

DEFAULT_MAX_WORKERS = 8
MIN_WALL_TIME_SECONDS = 7200.0


@contextmanager
def start_slurm_cluster(
    workers: int | None, task_count: int | None, wait: float
) -> Iterator[Connection]:
    """Submit jobs for up to `workers` workers. On exit, cancel them and delete the key."""
    for program in ("sbatch", "squeue", "scancel"):
        if not shutil.which(program):
            raise ClusterError(f"`kind` 'slurm' needs {program}: run it on a node of the cluster")
    security = Security.temporary()
    with ExitStack() as stack:
        try:
            # Only its owner can enter it. Most clusters share the home directory between nodes.
            temp_directory = tempfile.TemporaryDirectory(
                prefix=".mtdist-",
                dir=_expand_path(_get_setting("shared-temp-directory") or "~"),
                ignore_cleanup_errors=True,
            )
            run_directory = Path(stack.enter_context(temp_directory))
            log_directory = _expand_path(_get_setting("log-directory") or run_directory)
            log_directory.mkdir(parents=True, exist_ok=True)
            job_options = _build_job_options(_write_keys(security, run_directory))
            cluster = stack.enter_context(_start_scheduler(security))
            client = stack.enter_context(Client(cluster, set_as_default=False))
            client.register_plugin(WorkerSetup())
            pool = JobPool(client, run_directory, log_directory)
            max_workers = workers or DEFAULT_MAX_WORKERS
            connection = _SlurmConnection(client, wait, max_workers, pool, job_options)
        except (OSError, RuntimeError, TypeError, ValueError) as error:
            raise ClusterError(
                f"cannot start a cluster: {error}. See jobqueue.slurm in Dask's configuration"
            ) from error
        connection.request_workers(task_count)
        stack.enter_context(pool)
        yield connection


class _SlurmConnection(Connection):
    def __init__(
        self,
        client: Client,
        wait: float,
        max_workers: int,
        pool: JobPool,
        job_options: dict[str, Any],
    ) -> None:
        super().__init__(client, wait)
        self.max_workers, self.pool, self.job_options = max_workers, pool, job_options
        self.allow_task_duration(0)

    def request_workers(self, task_count: int | None) -> None:
        worker_count = min(self.max_workers, task_count or self.max_workers)
        job_count = math.ceil(worker_count / self.job_options["processes"])
        self.pool.target_count = max(self.pool.target_count, job_count)

    def allow_task_duration(self, seconds: float) -> None:
        scheduler = self.client.cluster.scheduler
        address = scheduler.contact_address or scheduler.address
        job = SLURMCluster.job_cls(address, walltime=get_wall_time(seconds), **self.job_options)
        self.pool.script = job.job_script()

    def check_wait(self, elapsed_seconds: float, paused_count: int) -> None:
        if self.pool.all_failed:
            raise ClusterError(self.pool.failure_message)
        if elapsed_seconds > self.wait and not paused_count:
            raise ClusterError(
                f"no worker joined the scheduler at {self.client.scheduler.address} within "
                f"{self.wait:g} s: increase `wait`. SLURM's jobs: {self.pool.format_job_states()}"
            )
        super().check_wait(elapsed_seconds, paused_count)


def get_wall_time(task_seconds: float) -> str:
    """Return the configured wall time of a job, or else one that is twice `task_seconds` or more.

    A job that ended before the timeout would make a task that hangs look like a lost worker.
    """
    key = "jobqueue.slurm.walltime"
    # The user's files and environment may also set it to Dask's default.
    if not has_default_value(key) or dask.config.get(key, None, config=dask.config.collect()):
        return dask.config.get(key)
    seconds = 2 * task_seconds if math.isfinite(task_seconds) else 0
    return f"{math.ceil(max(seconds, MIN_WALL_TIME_SECONDS) / 60)}:00"


def _start_scheduler(security: Security) -> SpecCluster:
    user_options = _get_setting("scheduler-options") or {}
    options = {name.replace("-", "_"): value for name, value in user_options.items()}
    if not options.get("host"):
        options.setdefault("interface", _get_setting("interface"))
        if not options["interface"]:
            # Dask would choose the interface that faces the internet.
            options["host"] = socket.gethostname()
    if not options.get("dashboard_address"):
        options["dashboard_address"], options["dashboard"] = f"{LOOPBACK}:0", False
        options["plugins"] = [CloseSchedulerHttpPort()]
    options |= {"protocol": "tls://", "security": security}
    return SpecCluster(
        scheduler={"cls": Scheduler, "options": options},
        security=security,
        silence_logs=logging.CRITICAL,
    )


def _get_setting(name: str) -> Any:
    return dask.config.get(f"jobqueue.slurm.{name}")


def _expand_path(path: str | Path) -> Path:
    return Path(os.path.expandvars(path)).expanduser().absolute()


def _write_keys(security: Security, directory: Path) -> list[str]:
    """Write the workers' TLS files, and return the worker arguments that name them."""
    arguments = []
    for name, content in security.get_tls_config_for_role("worker").items():
        if name != "ciphers":
            path = directory / f"{name}.pem"
            path.touch(0o600)
            path.write_text(content)
            arguments += [f"--tls-{name.replace('_', '-')}", shlex.quote(str(path))]
    return arguments


def _build_job_options(tls_arguments: list[str]) -> dict[str, Any]:
    cores = _get_setting("cores") or 1
    if not isinstance(cores, int) or cores < 1:
        raise ValueError(f"cores must be an integer >= 1, got {cores!r}")
    # Twice a worker's usual need, because SLURM kills a job that exceeds its memory.
    memory = _get_setting("memory") or 2 * MEMORY_PER_WORKER_BYTES * cores
    environment = {
        "DASK_" + key.upper().replace(".", "__").replace("-", "_"): repr(value)
        for key, value in get_worker_config().items()
    }
    # Where SLURM does not confine a job, a single task would use all cores of the node.
    environment["LOKY_MAX_CPU_COUNT"] = str(cores)
    return {
        "name": '"$SLURM_JOB_ID"',
        "cores": cores,
        "processes": cores,
        "memory": memory,
        "python": _get_setting("python") or f"{shlex.quote(sys.executable)} -P",
        "protocol": "tls://",
        "job_directives_skip": ["#SBATCH -e", *_get_setting("job-directives-skip")],
        "job_script_prologue": [
            *(f"export {name}={shlex.quote(value)}" for name, value in environment.items()),
            *_get_setting("job-script-prologue"),
        ],
        "worker_extra_args": [
            *("--no-dashboard", "--dashboard-address", f"{LOOPBACK}:0"),
            # A task that runs alone may use all of the job's memory.
            *("--memory-limit", str(parse_bytes(memory))),
            *tls_arguments,
            *_get_setting("worker-extra-args"),
        ],
    }
