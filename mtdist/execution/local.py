"""A scheduler in this process and one-thread workers on this machine, over TLS on loopback."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress

import dask.config
import psutil
from distributed import Client, LocalCluster, Security
from distributed.system import MEMORY_LIMIT

from mtdist._numeric.threads import get_thread_count
from mtdist.execution.connection import OUT_OF_MEMORY_TOPIC, Connection
from mtdist.execution.errors import ClusterError
from mtdist.execution.fork_server import get_start_method
from mtdist.execution.managed import (
    LOOPBACK,
    MEMORY_PER_WORKER_BYTES,
    CloseSchedulerHttpPort,
    WorkerSetup,
    get_worker_config,
)

MAX_MEMORY_FRACTION = 0.95
MEMORY_POLL_SECONDS = 0.1


@contextmanager
def start_local_cluster(
    workers: int | None, task_count: int | None, wait: float, dashboard: bool
) -> Iterator[Connection]:
    """Start up to `workers` workers, and no more than `task_count`. See `Cluster`."""
    core_count = workers or get_thread_count()
    max_workers = workers or max(1, min(core_count, MEMORY_LIMIT // MEMORY_PER_WORKER_BYTES))
    config = get_worker_config({"distributed.worker.multiprocessing-method": get_start_method()})
    # Dask closes the nanny of a worker that stays lost for this long. A scan that crashes its
    # workers repeatedly would then leave the cluster with none.
    config["distributed.deploy.lost-worker-timeout"] = "3650d"
    # This applies only while the scheduler is created, so that it affects no other cluster.
    scheduler_config: dict[str, list[str]] = (
        {} if dashboard else {"distributed.scheduler.http.routes": []}
    )
    with ExitStack() as stack:
        stack.enter_context(dask.config.set(config))
        try:
            with dask.config.set(scheduler_config):
                cluster = LocalCluster(
                    n_workers=min(max_workers, task_count or max_workers),
                    threads_per_worker=1,
                    memory_limit=0,  # `_limit_total_memory` replaces the limit for each worker
                    host=LOOPBACK,
                    security=Security.temporary(),
                    dashboard_address=f"{LOOPBACK}:0",
                    scheduler_kwargs={
                        "dashboard": dashboard,
                        "plugins": [] if dashboard else [CloseSchedulerHttpPort()],
                    },
                    plugins=[WorkerSetup()],
                    silence_logs=logging.CRITICAL,
                )
        except RuntimeError as error:
            raise ClusterError(
                f"cannot start local workers ({error}). Each worker imports the main script, so "
                'a script must start its cluster under `if __name__ == "__main__":`'
            ) from error
        stack.enter_context(cluster)
        client = stack.enter_context(Client(cluster, set_as_default=False))
        stack.enter_context(_repeat_in_thread(lambda: _limit_total_memory(cluster, client)))
        yield _LocalConnection(client, wait, max_workers, core_count)


class _LocalConnection(Connection):
    def __init__(self, client: Client, wait: float, max_workers: int, core_count: int) -> None:
        super().__init__(client, wait)
        self.max_workers, self.core_count = max_workers, core_count

    def request_workers(self, task_count: int | None) -> None:
        worker_count = min(self.max_workers, task_count or self.max_workers)
        if worker_count > len(self.client.cluster.worker_spec):
            self.client.cluster.scale(worker_count)
            with suppress(TimeoutError):  # the others can do the work
                self.client.wait_for_workers(worker_count, timeout=self.wait)

    def validate_workers(self, check: Callable[[], str]) -> None:
        pass  # they share this process's installation, files and permissions

    def validate_versions(self) -> None:
        pass


def _limit_total_memory(cluster: LocalCluster, client: Client) -> None:
    """Kill the largest worker if all workers together exceed the machine's memory.

    The workers share one limit, so that a task that runs alone can use all of it.
    """
    usage = []
    for nanny in list(cluster.workers.values()):
        with suppress(psutil.Error, AttributeError):  # its worker is restarting
            if pid := nanny.pid:
                usage.append((psutil.Process(pid).memory_info().rss, pid, nanny.worker_address))
    if sum(rss for rss, _, _ in usage) > MAX_MEMORY_FRACTION * MEMORY_LIMIT:
        rss, pid, address = max(usage)
        with suppress(psutil.Error, OSError):
            client.log_event(OUT_OF_MEMORY_TOPIC, {"worker": address, "pid": pid, "rss": rss})
            process = psutil.Process(pid)
            process.kill()
            process.wait(timeout=5)  # until its memory is free, so that no other worker is killed


@contextmanager
def _repeat_in_thread(function: Callable[[], None]) -> Iterator[None]:
    stop_event = threading.Event()

    def run_loop() -> None:
        while not stop_event.wait(MEMORY_POLL_SECONDS):
            function()

    thread = threading.Thread(target=run_loop, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stop_event.set()
        thread.join()
