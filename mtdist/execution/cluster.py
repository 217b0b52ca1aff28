"""`Cluster`: the description of a Dask cluster, which starts or connects on first use."""

from __future__ import annotations

from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from mtdist.execution.connection import DEFAULT_WAIT_SECONDS, Connection
from mtdist.execution.errors import ClusterError
from mtdist.execution.fork_server import start_fork_server

if TYPE_CHECKING:
    from distributed import Client

SLURM_WAIT_SECONDS = 3600.0  # jobs wait in a queue


class Cluster:
    """A Dask cluster that starts when a task first needs it, and stops when the context exits.

    By default it is a local cluster on loopback, with a one-thread worker for each core that has
    2 GB of memory. Every cluster that it starts uses TLS with a temporary key.

    Parameters
    ----------
    workers : int, optional
        The maximum number of one-thread workers to start.
    scheduler : str, optional
        The address of a running scheduler. The default is Dask's ``scheduler-address`` setting.
    scheduler_file : str or Path, optional
        The file that a running scheduler wrote.
    kind : {"local", "slurm"}, optional
        Where workers start.
    wait : float, optional
        Seconds to wait for a scheduler or a usable worker: by default 120, or 3600 for SLURM.
    dashboard : bool, default False
        Serve a local cluster's dashboard at ``client.dashboard_link``. It has no authentication,
        so every user of the machine can read it.

    Raises
    ------
    ClusterError
        If the arguments conflict or are out of range.

    Examples
    --------
    >>> with Cluster(workers=2) as cluster:
    ...     cluster
    Cluster(workers=2, started=False)
    """

    def __init__(
        self,
        workers: int | None = None,
        scheduler: str | None = None,
        scheduler_file: str | Path | None = None,
        kind: str | None = None,
        wait: float | None = None,
        *,
        dashboard: bool = False,
    ) -> None:
        if kind not in (None, "local", "slurm"):
            raise ClusterError(f"`kind` must be 'local' or 'slurm', got {kind!r}")
        if sum(map(bool, (scheduler, scheduler_file, workers or kind))) > 1:
            raise ClusterError(
                "pass only one of `scheduler`, `scheduler_file`, and `workers` or `kind`"
            )
        if workers is not None and workers < 1:
            raise ClusterError(f"`workers` must be >= 1, got {workers}")
        if wait is None:
            wait = SLURM_WAIT_SECONDS if kind == "slurm" else DEFAULT_WAIT_SECONDS
        elif not wait >= 0:
            raise ClusterError(f"`wait` must be >= 0, got {wait}")
        self.workers, self.kind = workers, kind
        self.scheduler, self.scheduler_file = scheduler, scheduler_file
        self.wait, self.dashboard = wait, dashboard
        self._connection: Connection | None = None
        self._exit_stack = ExitStack()

    def __repr__(self) -> str:
        names = ("workers", "scheduler", "scheduler_file", "kind", "started")
        values = {name: getattr(self, name) for name in names}
        arguments = [f"{name}={value!r}" for name, value in values.items() if value is not None]
        return f"Cluster({', '.join(arguments)})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self._connection = None
        self._exit_stack.close()

    @property
    def started(self) -> bool:
        """Whether the cluster has been started or connected to."""
        return self._connection is not None

    @property
    def requested(self) -> bool:
        """Whether an argument or Dask's configuration selects a cluster."""
        return bool(self.workers or self.kind or self._is_remote())

    @property
    def client(self) -> Client:
        """The `distributed.Client`. The first access starts all workers."""
        return self.get_connection().client

    def get_connection(self, task_count: int | None = None) -> Connection:
        """Start or connect to the cluster, and wait for a usable worker.

        Parameters
        ----------
        task_count : int, optional
            The maximum number of workers to start. A later call may add more.

        Returns
        -------
        Connection
            The same object until the context exits.

        Raises
        ------
        ClusterError
            If the cluster cannot start, is unreachable, or has no usable worker within `wait`.
        """
        if self._connection is None:
            self._connection = self._exit_stack.enter_context(self._open_connection(task_count))
            self._connection.wait_for_workers()
        self._connection.request_workers(task_count)
        return self._connection

    def warm_up(self, *modules: str) -> None:
        """Import modules in the background for local workers that have not started yet.

        Parameters
        ----------
        *modules : str
            Absolute module names.
        """
        if not (self.started or self.kind == "slurm" or self._is_remote()):
            start_fork_server(modules)

    def _open_connection(self, task_count: int | None) -> AbstractContextManager[Connection]:
        # These modules import distributed, which a run with nothing to do does not need.
        if self.kind == "slurm":
            try:
                from mtdist.execution.slurm import start_slurm_cluster
            except ImportError as error:
                raise ClusterError(
                    f"`kind` 'slurm' needs the extra, pip install \".[slurm]\": {error}"
                ) from error
            return start_slurm_cluster(self.workers, task_count, self.wait)
        if self._is_remote():
            from mtdist.execution.remote import connect_to_scheduler

            return connect_to_scheduler(self.scheduler, self.scheduler_file, self.wait)
        self.warm_up()  # first, so that both processes import distributed at the same time
        from mtdist.execution.local import start_local_cluster

        return start_local_cluster(self.workers, task_count, self.wait, self.dashboard)

    def _is_remote(self) -> bool:
        if self.workers or self.kind:
            return False
        if self.scheduler or self.scheduler_file:
            return True
        import dask.config  # a run with nothing to do does not need it

        return bool(dask.config.get("scheduler-address", None))
