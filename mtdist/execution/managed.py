"""The settings that the clusters which mtdist starts have in common."""

import os
from typing import Any

import dask.config
from distributed import Scheduler, SchedulerPlugin, Worker, WorkerPlugin

LOOPBACK = "127.0.0.1"
MEMORY_PER_WORKER_BYTES = 2 * 2**30

_WORKER_CONFIG = {
    # Dask's values would limit this process's threads too, and slow every large allocation.
    "distributed.nanny.pre-spawn-environ": dict.fromkeys(
        ["MALLOC_TRIM_THRESHOLD_", "OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"]
    ),
    # Results are tiny, so nothing can be spilled and a paused worker would never resume.
    "distributed.worker.memory.pause": False,
    "distributed.worker.memory.spill": False,
    "distributed.worker.memory.target": False,
    "distributed.worker.profile.enabled": False,
    "distributed.admin.tick.interval": "500ms",
    # Dask always opens an HTTP port. It serves nothing until `WorkerSetup` closes it.
    "distributed.worker.http.routes": [],
}


def get_worker_config(overrides: dict[str, Any] | None = None) -> dict[str, Any]:
    """Return mtdist's Dask settings and `overrides`, except those that the user has changed."""
    config = _WORKER_CONFIG | (overrides or {})
    return {key: value for key, value in config.items() if has_default_value(key)}


def has_default_value(key: str) -> bool:
    """Return whether the Dask setting `key` equals Dask's default."""
    defaults = dask.config.merge(*dask.config.defaults)
    return dask.config.get(key) == dask.config.get(key, config=defaults)


class CloseSchedulerHttpPort(SchedulerPlugin):
    """Closes the scheduler's HTTP port, which has no authentication."""

    async def start(self, scheduler: Scheduler) -> None:
        """Close the port before the scheduler accepts workers."""
        scheduler.services.pop("dashboard").stop()


class WorkerSetup(WorkerPlugin):
    """Closes a worker's HTTP port, and lets the worker exit without waiting for its task."""

    name = "mtdist-worker-setup"

    def setup(self, worker: Worker) -> None:
        """Close the HTTP port, which has no authentication."""
        worker.services.pop("dashboard").stop()

    def teardown(self, worker: Worker) -> None:
        """Exit at once if a task is running, because nobody will fetch its result."""
        if worker.active_threads:
            os._exit(0)
