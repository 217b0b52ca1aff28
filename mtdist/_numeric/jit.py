"""Compilation with Numba, cached on disk for each version of the package's source."""

import hashlib
import os
import shutil
import stat
import tempfile
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import Any

import numba
from numba.misc.appdirs import user_cache_dir

# These flags allow sums to be vectorized. NaN and infinity keep their meaning.
FAST_MATH = {"reassoc", "contract", "arcp", "nsz"}
# Several installations may share a parent directory, so a few versions are retained.
MAX_CACHED_VERSIONS = 4

_PACKAGE_DIRECTORY = Path(__file__).parents[1]
_numba_config: Any = numba.config
_config_lock = threading.Lock()


def jit(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a function with Numba, without the GIL and with a cache on disk.

    Use `map_threads` instead of Numba's `parallel=True`, whose default thread pool aborts the
    process when two threads, such as two Dask tasks, enter it at once.

    Parameters
    ----------
    function : callable, optional
        The function. Without it, the result is a decorator.
    **options
        Passed to `numba.njit`.

    Returns
    -------
    callable
    """
    if function is None:
        return partial(jit, **options)
    directory = _open_cache_directory()
    options = {"cache": directory is not None, "nogil": True, "error_model": "numpy", **options}
    # Numba reads CACHE_DIR when it decorates a function. Other packages keep their own setting.
    with _config_lock:
        previous_directory, _numba_config.CACHE_DIR = _numba_config.CACHE_DIR, directory
        try:
            return numba.njit(**options)(function)
        finally:
            _numba_config.CACHE_DIR = previous_directory


@cache
def _open_cache_directory() -> str | None:
    """Return a writable directory for this version's machine code, or None if there is none.

    Numba checks only a function's own file, although the machine code includes constants and
    functions of other files. The directory's name therefore has a digest of the whole package.
    """
    name = f"mtdist-{_hash_package_source()}"
    for parent in _list_cache_parents():
        directory = parent / name
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            os.utime(directory)
            _delete_old_versions(parent)
            return str(directory)
    return None


def _hash_package_source() -> str:
    digest = hashlib.sha256()
    for path in sorted(_PACKAGE_DIRECTORY.rglob("[!.]*.py")):
        # Numba's entries are specific to a file's absolute path, so the digest includes it.
        digest.update(os.fsencode(path) + b"\0" + path.read_bytes() + b"\0")
    return digest.hexdigest()[:16]


def _list_cache_parents() -> Iterator[Path]:
    """Yield Numba's usual cache directories in its order, then a private temporary one."""
    if _numba_config.CACHE_DIR:
        yield Path(_numba_config.CACHE_DIR)
    yield _PACKAGE_DIRECTORY / "__pycache__"
    yield Path(user_cache_dir("numba", appauthor=False))
    # A fixed name lets workers share the code, and leaves nothing extra when one is killed.
    with suppress(OSError):
        user_id = os.getuid() if os.name == "posix" else 0
        directory = Path(tempfile.gettempdir(), f"mtdist-numba-{user_id}")
        directory.mkdir(0o700, exist_ok=True)
        status = directory.lstat()
        # The cache holds executable code, so no other user may be able to write to it.
        is_private = status.st_uid == user_id and status.st_mode & 0o077 == 0
        if stat.S_ISDIR(status.st_mode) and (is_private or os.name != "posix"):
            yield directory


def _delete_old_versions(parent: Path) -> None:
    with suppress(FileNotFoundError):  # another process is deleting them too
        versions = sorted(parent.glob("mtdist-" + "[0-9a-f]" * 16), key=os.path.getmtime)
        for directory in versions[:-MAX_CACHED_VERSIONS]:
            shutil.rmtree(directory, ignore_errors=True)
