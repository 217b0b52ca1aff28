"""Thread limits, and a parallel map over threads."""

import os
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from typing import TypeVar

from threadpoolctl import ThreadpoolController

Item = TypeVar("Item")
Result = TypeVar("Result")

_limit: ContextVar[int | None] = ContextVar("thread_limit", default=None)


def get_thread_count() -> int:
    """Return the number of threads that the caller may use.

    Returns
    -------
    int
        The count of an enclosing `limit_threads`, else OMP_NUM_THREADS, else all usable cores.
    """
    if (limit := _limit.get()) is not None:
        return limit
    requested = os.environ.get("OMP_NUM_THREADS", "")
    if requested.isdigit() and int(requested):
        return min(int(requested), count_usable_cores())
    return count_usable_cores()


@cache
def count_usable_cores() -> int:
    """Count the cores that CPU affinity and a container's quota allow this process.

    Returns
    -------
    int
    """
    from joblib import cpu_count  # imported late: it loads NumPy

    return cpu_count()


@contextmanager
def limit_threads(count: int) -> Iterator[None]:
    """Limit `map_threads` and BLAS inside a `with` block.

    Parameters
    ----------
    count : int
        The maximum number of threads.
    """
    token = _limit.set(count)
    try:
        with _blas_limiter.limit(count):
            yield
    finally:
        _limit.reset(token)


def map_threads(function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
    """Apply `function` to each item on `get_thread_count()` threads.

    Parameters
    ----------
    function : callable
        Takes one item. Concurrent calls are limited to one thread each.
    items : iterable
        The inputs.

    Returns
    -------
    list
        The results, in the order of `items`.
    """
    items = list(items)
    thread_count = min(get_thread_count(), len(items))
    if thread_count <= 1:
        return [function(item) for item in items]
    with (
        _blas_limiter.limit(1),
        ThreadPoolExecutor(thread_count, initializer=_limit.set, initargs=(1,)) as pool,
    ):
        return list(pool.map(function, items))


def split_range(length: int, size: int) -> list[tuple[int, int]]:
    """Split `range(length)` into consecutive chunks.

    Parameters
    ----------
    length : int
        The number of indices.
    size : int
        The maximum number of indices per chunk.

    Returns
    -------
    list of (int, int)
        The start and stop of each chunk.
    """
    return [(start, min(start + size, length)) for start in range(0, length, size)]


class _BlasLimiter:
    """Applies the lowest of the active limits, because BLAS has one thread count per process."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._limits: list[int] = []
        self._original_counts: list[int] = []

    @contextmanager
    def limit(self, count: int) -> Iterator[None]:
        """Add `count` to the active limits inside a `with` block."""
        with self._lock:
            if not self._limits:
                libraries = _find_blas_controller().lib_controllers
                self._original_counts = [library.num_threads for library in libraries]
            self._limits.append(count)
            self._apply_limits()
        try:
            yield
        finally:
            with self._lock:
                self._limits.remove(count)
                self._apply_limits()

    def _apply_limits(self) -> None:
        controller = _find_blas_controller()
        # OpenBLAS ignores other threads until the thread that last set its count leaves a
        # threadpoolctl `with` block. This block selects no library, so it restores nothing.
        with controller.select(user_api=[]).limit():
            for library, original_count in zip(
                controller.lib_controllers, self._original_counts, strict=True
            ):
                library.set_num_threads(min(self._limits, default=original_count))


@cache
def _find_blas_controller() -> ThreadpoolController:
    # The search takes milliseconds, so it runs once, after SciPy has loaded its own BLAS.
    import scipy.linalg  # noqa: F401

    return ThreadpoolController().select(user_api="blas")


_blas_limiter = _BlasLimiter()
