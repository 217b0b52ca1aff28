"""Run tasks on a Dask cluster, with a timeout and with isolation of those that crash."""

import threading
import time
import uuid
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from queue import Empty, SimpleQueue
from typing import Any

from distributed import CancelledError, Future, KilledWorker

from mtdist import __version__
from mtdist.execution.connection import (
    LOST_SCHEDULER_MESSAGE,
    OUT_OF_MEMORY_TOPIC,
    Connection,
    validate_version,
)
from mtdist.execution.errors import ClusterError
from mtdist.execution.tasks import SizedIterable, TaskFailure, call_with_threads
from mtdist.schema import ReasonCode

IN_FLIGHT_PER_THREAD = 3
POLL_INTERVAL_SECONDS = 1.0
RESTART_TIMEOUT_SECONDS = 30.0
# Longer than the heartbeat that tells whether a paused worker is still executing a task.
MAX_STALL_SECONDS = 10.0


@dataclass
class _Task:
    index: int
    item: Any
    future: Any = None
    worker: str | None = None  # where it was last seen running
    started_at: float = 0.0


class _TaskCall:
    """An opaque callable, so that Dask neither searches the item for keys nor logs it."""

    def __init__(self, function: Callable[[Any], Any], item: Any, thread_count: int | None) -> None:
        self.arguments = function, item, thread_count
        self.version = __version__

    def __call__(self) -> Any:
        validate_version(__version__, self.version, "a worker")
        return call_with_threads(*self.arguments)


class Dispatcher:
    """The state of one call of `Executor.stream_tasks` on a Dask cluster."""

    def __init__(
        self,
        connection: Connection,
        function: Callable[[Any], Any],
        items: SizedIterable,
        timeout: float | None,
    ) -> None:
        self._connection, self._client = connection, connection.client
        self._function, self._items, self._timeout = function, items, timeout
        name = getattr(getattr(function, "func", function), "__name__", "task")
        self._key_prefix = name.strip("_<>")
        self._in_flight: dict[str, _Task] = {}
        self._finished: SimpleQueue[tuple[str, Any, BaseException | None]] = SimpleQueue()
        self._thread_counts: dict[str, int] = {}
        self._stalled_since: dict[str, float] = {}
        self._last_usable_at = 0.0

    def stream_results(self) -> Generator[tuple[int, Any], None, None]:
        """Yield (index, result or `TaskFailure`) of each item as it finishes."""
        try:
            if self._timeout is not None:
                self._connection.allow_task_duration(self._timeout)
            self._thread_counts = self._connection.wait_for_workers()
            self._last_usable_at = time.monotonic()
            self._connection.validate_versions()
            crashed_tasks = []
            tasks = (_Task(index, item) for index, item in enumerate(self._items))
            for task, result in self._run_tasks(tasks):
                if isinstance(result, KilledWorker):
                    crashed_tasks.append(task)
                else:
                    yield task.index, result
            # Dask also fails tasks that were only queued on a dying worker, so retry each alone.
            for crashed_task in crashed_tasks:
                for task, result in self._run_tasks(iter([crashed_task])):
                    if isinstance(result, KilledWorker):
                        result = self._describe_crash(result)
                    yield task.index, result
        except Exception as error:
            # A client that is closing raises many kinds of exception.
            if isinstance(error, CancelledError) or not self._connection.is_open:
                raise ClusterError(LOST_SCHEDULER_MESSAGE) from error
            raise
        finally:
            for task in self._in_flight.values():
                task.future.release()

    def _run_tasks(self, tasks: Iterator[_Task]) -> Iterator[tuple[_Task, Any]]:
        polled_at = time.monotonic()
        while True:
            capacity = IN_FLIGHT_PER_THREAD * self._count_threads() - len(self._in_flight)
            for task in islice(tasks, max(capacity, 0)):
                self._submit_task(task)
            if not self._in_flight:
                return
            if time.monotonic() - polled_at >= POLL_INTERVAL_SECONDS:
                yield from self._poll_workers()
                polled_at = time.monotonic()
                continue
            try:
                key, result, error = self._finished.get(timeout=POLL_INTERVAL_SECONDS)
            except Empty:
                continue
            if key in self._in_flight:  # otherwise it was canceled
                if error is not None:
                    raise error
                yield self._in_flight.pop(key), result

    def _count_threads(self) -> int:
        return max(1, sum(self._thread_counts.values()))

    def _submit_task(self, task: _Task) -> None:
        threads_per_task = None
        if len(self._items) > 1:
            core_count = self._connection.core_count or self._count_threads()
            threads_per_task = max(1, core_count // min(len(self._items), self._count_threads()))
        key = f"{self._key_prefix}-{uuid.uuid4().hex}"
        call = _TaskCall(self._function, task.item, threads_per_task)
        task.future = self._client.submit(call, key=key, priority=-task.index)
        task.worker = None
        self._in_flight[key] = task
        # A thread for each task: fetching from a worker that hangs must not block the timeout.
        threading.Thread(target=self._fetch_result, args=(task.future,), daemon=True).start()

    def _fetch_result(self, future: Future) -> None:
        result, error = None, None
        try:
            result = future.result()
        except KilledWorker as crash:
            result = crash
        except BaseException as exception:
            error = exception
            if isinstance(exception, OSError) and future.status != "error":
                error = ClusterError(LOST_SCHEDULER_MESSAGE)
        # Until it is released, Dask repeats a finished task whose worker dies.
        with suppress(RuntimeError):  # the client has been closed
            future.release()
        self._finished.put((str(future.key), result, error))

    def _poll_workers(self) -> Iterator[tuple[_Task, TaskFailure]]:
        """Track the cluster's size, move tasks off stalled workers, and enforce the timeout."""
        now = time.monotonic()
        self._thread_counts = self._connection.get_thread_counts()
        if any(self._thread_counts.values()):
            self._last_usable_at = now
        elif self._finished.empty():
            self._connection.check_wait(now - self._last_usable_at, len(self._thread_counts))
        self._stalled_since = {
            worker: self._stalled_since.get(worker, now)
            for worker, thread_count in self._thread_counts.items()
            if not thread_count
        }
        if self._timeout is None and not self._stalled_since:
            return
        for worker, keys in self._connection.call_client(self._client.processing).items():
            tasks = [self._in_flight[key] for key in keys if key in self._in_flight]
            if now - self._stalled_since.get(worker, now) > MAX_STALL_SECONDS:
                for task in tasks:
                    self._cancel_task(task)
                    self._submit_task(task)  # Dask assigns no new task to a paused worker
            elif self._timeout is not None:
                yield from self._enforce_timeout(worker, tasks, self._timeout, now)

    def _enforce_timeout(
        self, worker: str, tasks: list[_Task], timeout: float, now: float
    ) -> Iterator[tuple[_Task, TaskFailure]]:
        # Tasks are timed here, because a worker that hangs may be unable to report. A worker runs
        # the tasks that it has started, and then its queue in order of priority.
        tasks.sort(key=lambda task: (task.worker != worker, task.index))
        for task in tasks[: self._thread_counts.get(worker, 1)]:
            if task.worker != worker:
                task.worker, task.started_at = worker, now
            if now - task.started_at > timeout:
                self._cancel_task(task)
                self._restart_worker(worker)
                yield task, TaskFailure(f"did not finish within {timeout:g} s", ReasonCode.TIMEOUT)

    def _cancel_task(self, task: _Task) -> None:
        del self._in_flight[task.future.key]
        self._connection.call_client(self._client.cancel, task.future)

    def _restart_worker(self, worker: str) -> None:
        with suppress(OSError):
            try:
                self._client.restart_workers(
                    [worker], timeout=RESTART_TIMEOUT_SECONDS, raise_for_error=False
                )
            except ValueError:  # it has no nanny
                self._client.retire_workers([worker])

    def _describe_crash(self, crash: KilledWorker) -> TaskFailure:
        events = self._connection.call_client(self._client.get_events, OUT_OF_MEMORY_TOPIC)
        if any(event["worker"] == crash.last_worker.address for _, event in events):
            return TaskFailure("ran out of memory, even when run alone", ReasonCode.OUT_OF_MEMORY)
        return TaskFailure("crashed its worker, even when run alone", ReasonCode.WORKER_CRASH)
