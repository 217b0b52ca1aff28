"""The interface through which all tasks run, with its thread and Dask implementations."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import closing
from itertools import islice
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar

from mtdist.execution.cluster import Cluster
from mtdist.execution.connection import Connection
from mtdist.execution.errors import ClusterError
from mtdist.execution.progress import show_progress
from mtdist.execution.tasks import SizedIterable, TaskFailure, call_with_threads

if TYPE_CHECKING:
    from distributed import Client

ClientLike: TypeAlias = "Client | Cluster | Executor | None"
Item = TypeVar("Item")
Result = TypeVar("Result")
IndexedResults: TypeAlias = Generator[tuple[int, Any], None, None]


def make_executor(client: ClientLike) -> Executor:
    """Return the executor for a public function's `client` argument.

    Parameters
    ----------
    client : distributed.Client, Cluster, Executor or None
        None selects the threads of this process. An `Executor` is returned unchanged.

    Returns
    -------
    Executor
        No worker starts until a task needs it.

    Examples
    --------
    >>> make_executor(None).map_tasks(abs, [-1, 2, -3])
    [1, 2, 3]
    """
    if client is None:
        return ThreadExecutor()
    if isinstance(client, Executor):
        return client
    if isinstance(client, Cluster):
        return ClusterExecutor(client)
    return DaskExecutor(Connection(client))


class Executor(ABC):
    """Runs a function on many items in parallel."""

    @property
    @abstractmethod
    def requested(self) -> bool:
        """Whether the user selected a cluster. If not, work that suits threads stays here."""

    def map_tasks(
        self, function: Callable[[Item], Result], items: Iterable[Item], description: str = ""
    ) -> list[Result]:
        """Return `function` of each item, in order.

        Parameters
        ----------
        function : callable
            On a cluster it is pickled with each item, so both should be small.
        items : iterable
            The argument of each task.
        description : str, optional
            The label of a progress bar. By default none is shown.

        Returns
        -------
        list
            The results. The first exception of a task is raised instead.

        Raises
        ------
        ClusterError
            If a task crashes its worker repeatedly, or the cluster cannot be used.
        """
        items = list(items)
        results: list[Any] = [None] * len(items)
        with closing(self.stream_tasks(function, items, description)) as stream:
            for index, result in stream:
                if isinstance(result, TaskFailure):
                    message = f"task {index + 1} of {len(items)} {result.reason}"
                    raise ClusterError(message, result.code)
                results[index] = result
        return results

    def stream_tasks(
        self,
        function: Callable[[Item], Result],
        items: SizedIterable,
        description: str = "",
        timeout: float | None = None,
    ) -> Generator[tuple[int, Result | TaskFailure], None, None]:
        """Yield the result of each item as it finishes, with a bounded number of tasks in flight.

        Parameters
        ----------
        function : callable
            On a cluster it may be called again for an item whose worker is lost.
        items : sized iterable
            The argument of each task, consumed as tasks finish.
        description : str, optional
            The label of a progress bar. By default none is shown.
        timeout : float, optional
            Seconds that a task may run on a cluster. Threads cannot be stopped and ignore it.

        Yields
        ------
        index : int
            The item's index.
        result : object or TaskFailure
            A `TaskFailure` if the task timed out, or crashed its worker when run alone.

        Raises
        ------
        ClusterError
            If the cluster cannot be used.
        """
        if not len(items):
            return
        results = self._run_tasks(function, items, timeout)
        with closing(results), show_progress(description, len(items)) as advance_progress:
            for result in results:
                yield result
                advance_progress()

    def preload_modules(self, *modules: str) -> None:  # noqa: B027
        """Import modules in the background for local workers that have not started yet.

        Parameters
        ----------
        *modules : str
            Absolute module names.
        """

    def validate_workers(  # noqa: B027
        self, check: Callable[[], str], task_count: int | None = None
    ) -> None:
        """Start the workers, and run `check` on each that may be on another machine.

        Parameters
        ----------
        check : callable
            Returns an error message, or "" if the worker is usable.
        task_count : int, optional
            The maximum number of workers to start.

        Raises
        ------
        ClusterError
            If no worker is usable, or one has another version of mtdist or fails `check`.
        """

    @abstractmethod
    def count_threads(self) -> int:
        """Return the number of tasks that can run at once, starting the workers if necessary."""

    @abstractmethod
    def _run_tasks(
        self, function: Callable[[Any], Any], items: SizedIterable, timeout: float | None
    ) -> IndexedResults: ...


class ThreadExecutor(Executor):
    """Runs tasks on the threads of this process, where a crash or a hang cannot be contained."""

    requested = False

    def count_threads(self) -> int:
        """Return the number of cores that this process may use."""
        # Imported here because a run with nothing to do does not need threadpoolctl.
        from mtdist._numeric.threads import get_thread_count

        return get_thread_count()

    def _run_tasks(
        self, function: Callable[[Any], Any], items: SizedIterable, timeout: float | None
    ) -> IndexedResults:
        pool_size = min(self.count_threads(), len(items))
        if pool_size == 1:
            yield from enumerate(map(function, items))
            return
        threads_per_task = self.count_threads() // pool_size
        pending = enumerate(items)
        in_flight: dict[Future, int] = {}
        with ThreadPoolExecutor(pool_size) as pool:
            while True:
                for index, item in islice(pending, pool_size - len(in_flight)):
                    future = pool.submit(call_with_threads, function, item, threads_per_task)
                    in_flight[future] = index
                if not in_flight:
                    return
                for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                    yield in_flight.pop(future), future.result()


class DaskExecutor(Executor):
    """Runs tasks on a Dask cluster that is already connected."""

    requested = True

    def __init__(self, connection: Connection) -> None:
        self._connection = connection

    def validate_workers(self, check: Callable[[], str], task_count: int | None = None) -> None:
        """Run `check` on each worker, as `Executor.validate_workers` describes."""
        self._connection.validate_workers(check)

    def count_threads(self) -> int:
        """Return the total number of threads of the usable workers."""
        return sum(self._connection.wait_for_workers().values())

    def _run_tasks(
        self, function: Callable[[Any], Any], items: SizedIterable, timeout: float | None
    ) -> IndexedResults:
        # Imported here because a run without a cluster does not need distributed.
        from mtdist.execution.dispatch import Dispatcher

        return Dispatcher(self._connection, function, items, timeout).stream_results()


class ClusterExecutor(Executor):
    """Starts a `Cluster` on demand, with no more workers than tasks, and runs tasks on it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster

    @property
    def requested(self) -> bool:
        """Whether an argument or Dask's configuration selects the cluster."""
        return self._cluster.requested

    def preload_modules(self, *modules: str) -> None:
        """Import `modules` in the background for local workers that have not started yet."""
        self._cluster.warm_up(*modules)

    def validate_workers(self, check: Callable[[], str], task_count: int | None = None) -> None:
        """Start the workers and run `check`, as `Executor.validate_workers` describes."""
        self._get_executor(task_count).validate_workers(check)

    def count_threads(self) -> int:
        """Start all workers and return their total number of threads."""
        return self._get_executor(None).count_threads()

    def _run_tasks(
        self, function: Callable[[Any], Any], items: SizedIterable, timeout: float | None
    ) -> IndexedResults:
        # One task without a timeout gains nothing from a default cluster.
        is_optional = not (self._cluster.started or self._cluster.requested)
        if is_optional and len(items) == 1 and timeout is None:
            return ThreadExecutor()._run_tasks(function, items, timeout)
        return self._get_executor(len(items))._run_tasks(function, items, timeout)

    def _get_executor(self, task_count: int | None) -> DaskExecutor:
        return DaskExecutor(self._cluster.get_connection(task_count))
