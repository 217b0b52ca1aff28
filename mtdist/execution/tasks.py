"""The types and the call wrapper that all executors share."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from mtdist.schema import ReasonCode


class SizedIterable(Protocol):
    """Items that have a length and may be created lazily."""

    def __len__(self) -> int: ...

    def __iter__(self) -> Iterator[Any]: ...


@dataclass(frozen=True)
class TaskFailure:
    """The result of a task that never returned.

    Attributes
    ----------
    reason : str
        A clause that follows "the task", such as "did not finish within 60 s".
    code : ReasonCode
        `TIMEOUT`, `WORKER_CRASH` or `OUT_OF_MEMORY`.
    """

    reason: str
    code: ReasonCode


def call_with_threads(function: Callable[[Any], Any], item: Any, thread_count: int | None) -> Any:
    """Call `function(item)` on `thread_count` cores, or on all cores if it is None."""
    # Imported here because a run with nothing to do does not need threadpoolctl.
    from mtdist._numeric.threads import count_usable_cores, limit_threads

    core_count = count_usable_cores()
    with limit_threads(min(thread_count or core_count, core_count)):
        return function(item)
