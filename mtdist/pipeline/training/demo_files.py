"""A record of the files that `mtdist demo` wrote, so that a later demo deletes no others."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from mtdist.errors import InputError
from mtdist.storage.atomic import make_private_directory, write_atomically

RECORD_NAME = ".mtdist-demo"


@contextmanager
def track_demo_outputs(directory: Path, names: list[str]) -> Iterator[None]:
    """Delete an earlier demo's outputs, and record the digests of those that the block writes.

    `names` are the output files and subdirectories in `directory`. If one of them contains a
    file that is unrecorded or modified, InputError is raised and nothing is deleted.
    """
    record_path = directory / RECORD_NAME
    try:
        if directory.exists() and any(directory.iterdir()):
            _delete_recorded_outputs(directory, names, _read_record(record_path))
    except OSError as error:
        raise InputError(f"{directory} cannot hold the demo: {error.strerror or error}") from None
    make_private_directory(directory)
    try:
        yield
    finally:
        write_atomically(record_path, json.dumps(_hash_outputs(directory, names)).encode())


def _read_record(path: Path) -> dict[str, str]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (FileNotFoundError, TypeError, ValueError):
        raise InputError(
            f"{path.parent} is not empty, and has no record of a demo's files; delete it, or "
            "choose another directory"
        ) from None


def _delete_recorded_outputs(directory: Path, names: list[str], record: dict[str, str]) -> None:
    for name, digest in _hash_outputs(directory, names).items():
        if not digest or digest != record.get(name):
            raise InputError(
                f"{directory / name} was added or changed after the last demo, and would be "
                "deleted; move it, or choose another directory"
            )
    for path in (directory / name for name in names):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


def _hash_outputs(directory: Path, names: list[str]) -> dict[str, str]:
    """Return the SHA-256 of each output file by relative path; "" for a link or a special file."""
    digests = {}
    paths = [directory / name for name in names if os.path.lexists(directory / name)]
    while paths:
        path = paths.pop()
        name = path.relative_to(directory).as_posix()
        if path.is_symlink() or not (path.is_dir() or path.is_file()):
            digests[name] = ""
        elif path.is_dir():
            paths.extend(path.iterdir())
        else:
            with path.open("rb") as file:
                digests[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return digests
