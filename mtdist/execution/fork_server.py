"""The process that local workers fork from. It imports their modules once, in the background.

Four workers that are spawned instead take three times the CPU time to start, and twice the memory.
"""

import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from multiprocessing import forkserver, resource_tracker

_BASE_MODULES = (
    "mtdist.execution.preload",
    "mtdist.execution.dispatch",
    "mtdist.execution.managed",
    "pandas",
)
# The fork server's socket is in the temporary directory, and a socket's path has 107 bytes.
_MAX_TEMP_DIRECTORY_BYTES = 75


def get_start_method() -> str:
    """Return the `multiprocessing` start method of local workers. Only Linux can fork safely."""
    temp_directory = os.fsencode(os.environ.get("TMPDIR", ""))
    can_fork = sys.platform == "linux" and len(temp_directory) <= _MAX_TEMP_DIRECTORY_BYTES
    return "forkserver" if can_fork else "spawn"


def start_fork_server(modules: Iterable[str]) -> None:
    """Start the fork server without waiting for it, unless it is running or cannot be used."""
    if get_start_method() != "forkserver":
        return
    forkserver.set_forkserver_preload([*_BASE_MODULES, *modules])
    # It would otherwise import from the current directory, and not from this process's path.
    path = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONSAFEPATH": "1"}
    # After a kill, the resource tracker would warn of semaphores that it has removed.
    warnings = ",".join([*sys.warnoptions, "ignore:resource_tracker"])
    # Importing pyarrow would start a thread, which a process that forks should not have.
    unthreaded = {"JE_ARROW_MALLOC_CONF": "background_thread:false"}
    with _set_environment(**path, **unthreaded, PYTHONWARNINGS=warnings):
        resource_tracker.ensure_running()  # first, since it resets the signal mask
        # It inherits the mask, and so prints no traceback at a Ctrl-C while Python starts.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
        try:
            forkserver.ensure_running()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


@contextmanager
def _set_environment(**values: str) -> Iterator[None]:
    previous_values = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous_values)
