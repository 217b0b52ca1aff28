"""The output directory of an export, in which only mtdist's own files are replaced."""

import hashlib
import os
import re
import shutil
import stat
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from mtdist._numeric.threads import map_threads
from mtdist.errors import InputError
from mtdist.storage.atomic import (
    is_temp_name,
    make_private_directory,
    make_temp_name,
    write_atomically,
)

CHECKSUMS_NAME = "export.sha256"
_HEADER = "# The files that mtdist export wrote. It replaces no others.\n"
_CHECKSUM_LINE = re.compile(r"^([0-9a-f]{64})  (.+)\n", re.MULTILINE)


def compute_file_digest(path: Path) -> str:
    """Return a regular file's SHA-256 digest, or "" for a link, directory or unreadable file."""
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


class ExportDirectory:
    """A directory with a list, in the format of `sha256sum`, of the files that exports wrote.

    Tasks write into a staging directory. A file's checksum is appended to the list before the
    file is moved into place, so an export that is killed can be repeated.

    Parameters
    ----------
    path : Path
        The directory, which need not exist.

    Raises
    ------
    InputError
        If the directory has another file under the name of the list.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._checksums_path = path / CHECKSUMS_NAME
        self._digests_by_name: defaultdict[str, set[str]] = defaultdict(set)
        if os.path.lexists(self._checksums_path):
            is_readable = bool(compute_file_digest(self._checksums_path))
            text = self._checksums_path.read_text("utf-8", "replace") if is_readable else ""
            if not text.startswith(_HEADER):
                raise _make_overwrite_error(self._checksums_path)
            for digest, name in _CHECKSUM_LINE.findall(text):
                self._digests_by_name[name].add(digest)

    def validate_replaceable(self, names: Iterable[str]) -> None:
        """Raise `InputError` if one of `names` exists and is not as an export wrote it."""
        existing_names = [name for name in names if os.path.lexists(self.path / name)]
        ownership = map_threads(self._is_exported_file, existing_names)
        for name, is_exported in zip(existing_names, ownership, strict=True):
            if not is_exported:
                raise _make_overwrite_error(self.path / name)

    @contextmanager
    def open_staging(self) -> Iterator[Path]:
        """Create the directory, and yield a private staging directory inside it."""
        make_private_directory(self.path)
        self._write_checksums()  # this drops a line that a killed export left unfinished
        try:
            for name in filter(is_temp_name, os.listdir(self.path)):
                if (self.path / name).is_dir():
                    shutil.rmtree(self.path / name)
                else:
                    (self.path / name).unlink(missing_ok=True)
            make_private_directory(staging_directory := self.path / make_temp_name())
            try:
                yield staging_directory
            finally:
                shutil.rmtree(staging_directory, ignore_errors=True)
        except OSError as error:
            raise InputError(f"{self.path}: cannot be written: {error.strerror}") from error
        self._write_checksums()

    def commit_file(self, staged_path: Path, name: str, digest: str) -> None:
        """Move a staged file into place, closed to other users.

        Parameters
        ----------
        staged_path : Path
            A file below the staging directory.
        name : str
            Its final path, relative to the directory, with `/` between the parts.
        digest : str
            `compute_file_digest` of the file.

        Raises
        ------
        InputError
            If a file that an export did not write is in the way.
        """
        self.validate_replaceable([name])
        with self._checksums_path.open("a", encoding="utf-8", newline="") as file:
            file.write(f"{digest}  {name}\n")
        path = self.path / name
        path.parent.mkdir(mode=stat.S_IMODE(self.path.stat().st_mode) & ~0o007, exist_ok=True)
        staged_path.chmod(stat.S_IMODE(self._checksums_path.stat().st_mode))
        staged_path.replace(path)
        self._digests_by_name[name] = {digest}

    def delete_exported_files(self, names: Iterable[str]) -> None:
        """Delete those of `names` that are as an export wrote them."""
        for name in filter(self._is_exported_file, names):
            (self.path / name).unlink()
            del self._digests_by_name[name]

    def _is_exported_file(self, name: str) -> bool:
        digests = self._digests_by_name.get(name, ())
        return bool(digests) and compute_file_digest(self.path / name) in digests

    def _write_checksums(self) -> None:
        lines = [
            f"{digest}  {name}\n"
            for name, digests in sorted(self._digests_by_name.items())
            for digest in sorted(digests)
        ]
        write_atomically(self._checksums_path, "".join([_HEADER, *lines]).encode())


def _make_overwrite_error(path: Path) -> InputError:
    return InputError(
        f"{path} would be overwritten, but mtdist did not write it, or it was changed since. "
        "Move it, or choose another `out`"
    )
