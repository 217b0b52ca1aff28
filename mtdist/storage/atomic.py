"""Atomic, private writes of local files, and cleanup after a writer that was killed."""

import os
import re
import stat
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from mtdist.errors import InputError

_TEMP_NAME = re.compile(r"\.[0-9a-f]{32}\.part")


def make_temp_name() -> str:
    """Return a unique name for a hidden temporary file."""
    return f".{uuid.uuid4().hex}.part"


def is_temp_name(name: str) -> bool:
    """Return whether `name` has the form that `make_temp_name` gives."""
    return _TEMP_NAME.fullmatch(name) is not None


def make_private_directory(path: str | os.PathLike[str]) -> None:
    """Create a directory that other users cannot read, or close an existing empty one.

    A directory with the setgid bit and group write permission stays open to its group. A
    directory that holds other files keeps its mode, since each file written here is private.

    Parameters
    ----------
    path : path-like
        The directory. Its parents are created as needed.

    Raises
    ------
    InputError
        If the directory cannot be created.
    """
    directory = Path(path)
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        mode = stat.S_IMODE(directory.stat().st_mode)
        is_empty = all(name == "lost+found" or name[0] == "." for name in os.listdir(directory))
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None
    if is_empty:
        is_shared = mode & stat.S_IWGRP and mode & stat.S_ISGID
        with suppress(PermissionError):  # another user owns it, as with a mounted volume
            directory.chmod(mode & ~(0o007 if is_shared else 0o077))


def write_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Write a private file at a path that the user gave, creating its directory as needed.

    Parameters
    ----------
    path : path-like
        The file.
    data : bytes
        Its content.

    Raises
    ------
    InputError
        If the file cannot be written.
    """
    try:
        write_and_rename(Path(path), data)
    except OSError as error:
        raise InputError(f"{path}: cannot be written: {error.strerror}") from None


def write_and_rename(path: Path, data: bytes | Iterable[bytes], durable: bool = False) -> None:
    """Write a private temporary file beside `path`, and rename it to `path`.

    Parameters
    ----------
    path : Path
        The file. Its group may read it only if its directory has the setgid bit.
    data : bytes or iterable of bytes
        The content, or its chunks.
    durable : bool, optional
        Flush the content to the disk before the rename.
    """
    if not isinstance(data, bytes):
        _write_chunks(path, data, durable)
        return
    try:
        _write_chunks(path, [data], durable)
    except FileNotFoundError:
        # A command that has just acquired the lease deletes all temporary files, ours included.
        _write_chunks(path, [data], durable)


def delete_temp_files(directory: str) -> None:
    """Delete the temporary files at any depth below `directory`.

    Parameters
    ----------
    directory : str
        A local directory. Volume stores have no temporary files, and are not entered.
    """
    for parent, subdirectories, names in os.walk(directory):
        subdirectories[:] = [name for name in subdirectories if not name.endswith(".ome.zarr")]
        for name in filter(is_temp_name, names):
            Path(parent, name).unlink(missing_ok=True)


def _write_chunks(path: Path, chunks: Iterable[bytes], durable: bool) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    mode = 0o660 if path.parent.stat().st_mode & stat.S_ISGID else 0o600
    temp_path = path.parent / make_temp_name()
    try:
        with open(temp_path, "wb", opener=lambda name, flags: os.open(name, flags, mode)) as file:
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        temp_path.replace(path)
    except BaseException:
        temp_path.unlink(missing_ok=True)
        raise
