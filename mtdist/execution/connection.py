"""A Dask client with the checks that decide whether its workers are usable."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from weakref import WeakSet

from mtdist import __version__
from mtdist.execution.errors import ClusterError

if TYPE_CHECKING:
    from distributed import Client

DEFAULT_WAIT_SECONDS = 120.0
# The event that Dask's nannies log when they kill a worker that exceeds its memory limit.
OUT_OF_MEMORY_TOPIC = "worker-restart-memory"
LOST_SCHEDULER_MESSAGE = "lost the scheduler before the work was done: run the command again"

_validated_clients: WeakSet[Client] = WeakSet()


class Connection:
    """A client of a cluster that mtdist does not manage. Managed clusters subclass it.

    Parameters
    ----------
    client : distributed.Client
        A connected, synchronous client.
    wait : float, optional
        Seconds for which the cluster may have no usable worker.
    """

    core_count: int | None = None  # the cores that all tasks share, if they are on this machine

    def __init__(self, client: Client, wait: float = DEFAULT_WAIT_SECONDS) -> None:
        self.client = client
        self.wait = wait

    @property
    def is_open(self) -> bool:
        """Whether the client is connected to its scheduler."""
        return self.client.status == "running" and self.client.scheduler is not None

    def request_workers(self, task_count: int | None) -> None:
        """Grow a managed cluster to `task_count` workers, up to its maximum size."""

    def allow_task_duration(self, seconds: float) -> None:
        """Make the workers that a managed cluster starts from now on outlive such a task."""

    def call_client(self, method: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        """Call a method of the client, and raise `ClusterError` if the scheduler is lost."""
        if not self.is_open:
            raise ClusterError(LOST_SCHEDULER_MESSAGE)
        try:
            return method(*arguments, **options)
        except OSError as error:
            raise ClusterError(LOST_SCHEDULER_MESSAGE) from error

    def get_thread_counts(self) -> dict[str, int]:
        """Return each worker's thread count by address. It is 0 if the worker is paused and idle.

        Such a worker may never resume, because it has no task whose end would free memory.
        """
        scheduler_info = self.call_client(self.client.scheduler_info, n_workers=-1) or {}
        thread_counts = {}
        for address, worker in scheduler_info.get("workers", {}).items():
            is_executing = worker["metrics"].get("task_counts", {}).get("executing")
            is_stalled = worker["status"] == "paused" and not is_executing
            thread_counts[address] = 0 if is_stalled else worker["nthreads"]
        return thread_counts

    def wait_for_workers(self) -> dict[str, int]:
        """Return `get_thread_counts` once a worker is usable. Dask alone would wait forever."""
        start = time.monotonic()
        while not any((thread_counts := self.get_thread_counts()).values()):
            self.check_wait(time.monotonic() - start, len(thread_counts))
            time.sleep(0.1)
        return thread_counts

    def check_wait(self, elapsed_seconds: float, paused_count: int) -> None:
        """Raise `ClusterError` if the cluster has had no usable worker for too long."""
        if elapsed_seconds <= self.wait:
            return
        address = self.client.scheduler.address
        if paused_count:
            raise ClusterError(
                f"every worker of the scheduler at {address} has been paused for {self.wait:g} s "
                "because its memory is nearly full: restart the workers, or give them more memory"
            )
        raise ClusterError(
            f"no worker joined the scheduler at {address} within {self.wait:g} s: "
            "start workers, or increase `wait`"
        )

    def validate_workers(self, check: Callable[[], str]) -> None:
        """Raise `ClusterError` if `check` returns a message on any worker."""
        self.wait_for_workers()
        self.validate_versions()
        for location, message in self._run_on_workers(check).items():
            if message:
                raise ClusterError(f"{location}: {message}")

    def validate_versions(self) -> None:
        """Raise `ClusterError` unless the scheduler and all workers have this version of mtdist."""
        if self.client in _validated_clients:
            return  # each task checks too, because workers may join at any time

        # Nested, so that it is pickled by value and runs where mtdist is not installed.
        def get_version() -> str | None:
            try:
                return __import__("mtdist").__version__
            except ImportError:
                return None

        versions = {"the scheduler": self.call_client(self.client.run_on_scheduler, get_version)}
        for location, version in (versions | self._run_on_workers(get_version)).items():
            validate_version(version, __version__, location)
        _validated_clients.add(self.client)

    def _run_on_workers(self, function: Callable[[], Any]) -> dict[str, Any]:
        # A worker that has just left does not respond, which is not an error.
        results = self.call_client(self.client.run, function, on_error="ignore")
        return {f"the worker at {address}": result for address, result in results.items()}


def validate_version(version: str | None, expected_version: str, location: str) -> None:
    """Raise `ClusterError` if the mtdist `version` at `location` is not `expected_version`."""
    if version != expected_version:
        installed = f"mtdist {version}" if version else "no mtdist"
        raise ClusterError(
            f"{location} has {installed}, but the command has mtdist {expected_version}: "
            "install the same version everywhere"
        )
