"""Progress output on standard error."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

MIN_LOG_INTERVAL_SECONDS = 5.0


@contextmanager
def show_progress(description: str, total: int) -> Iterator[Callable[[], None]]:
    """Yield a function to call after each of `total` tasks.

    A terminal shows a bar. A log gets at most one line for each 10%, and always the last line.
    Nothing is shown if `description` is empty.
    """
    if description and sys.stderr.isatty():
        # Imported here because scheduled runs have no terminal.
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as bar:
            task_id = bar.add_task(description, total=total)
            yield lambda: bar.advance(task_id)
        return
    done_count, logged_at = 0, time.monotonic()

    def advance_progress() -> None:
        nonlocal done_count, logged_at
        done_count += 1
        is_new_decile = 10 * done_count // total > 10 * (done_count - 1) // total
        is_due = is_new_decile and time.monotonic() - logged_at >= MIN_LOG_INTERVAL_SECONDS
        if description and (is_due or done_count == total):
            print(f"{description}: {done_count}/{total}", file=sys.stderr, flush=True)
            logged_at = time.monotonic()

    yield advance_progress
