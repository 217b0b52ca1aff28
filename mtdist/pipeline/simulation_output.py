"""The output directory of a simulation, which an interrupted command can resume."""

import hashlib
import json
import shutil
import stat
import uuid
from collections.abc import Callable
from pathlib import Path
from typing import Any

from mtdist import __version__
from mtdist.errors import InputError
from mtdist.imaging.listing import PathLike
from mtdist.storage.atomic import make_private_directory
from mtdist.storage.json_utils import format_json

INDEX_NAME = "simulation.json"
_STAGING_NAME = ".mtdist-simulate"


class SimulationOutput:
    """A directory that belongs to one request, with the digest of each file written to it.

    A file is written in a staging directory, recorded there, and then renamed. `write_index` merges
    the records into the index and deletes the staging directory. A file whose digest matches no
    record is the user's, and is never replaced.

    Parameters
    ----------
    path : path-like
        A new or empty directory, or one that the same request wrote to.
    request : dict
        The parameters that determine the output.
    private : bool
        Whether to close the directory and its files to other users.

    Raises
    ------
    InputError
        If the directory holds other output or cannot be written.
    """

    def __init__(self, path: PathLike, request: dict[str, Any], private: bool) -> None:
        self.path = Path(path).resolve()
        self._staging_path = self.path / _STAGING_NAME
        self._private = private
        self._request = json.loads(format_json({"mtdist_version": __version__, **request}))
        try:
            self._validate_directory()
            if private:
                make_private_directory(self.path)
                make_private_directory(self._staging_path)
            self._staging_path.mkdir(parents=True, exist_ok=True)
            if not (self.path / INDEX_NAME).exists():
                self._write_json(self.path / INDEX_NAME, {"request": self._request, "files": {}})
            # Copy the index's records back, so that each task reads only its own.
            for name, record in self._read_index()["files"].items():
                if not self._get_record_path(name).exists():
                    self._write_json(self._get_record_path(name), record)
        except OSError as error:
            raise InputError(f"{path}: cannot be used as a directory: {error.strerror}") from None

    def read_record(self, name: str) -> dict[str, Any] | None:
        """Read the record of a file that is already written.

        Parameters
        ----------
        name : str
            The file's name.

        Returns
        -------
        dict or None
            The metadata passed to `write_file`, or None if the file does not exist.

        Raises
        ------
        InputError
            If the file exists and is not the one that was written.
        """
        path, record_path = self.path / name, self._get_record_path(name)
        if not (path.exists() or path.is_symlink()):
            return None
        record = json.loads(record_path.read_bytes()) if record_path.exists() else {}
        if not path.is_file() or record.get("sha256") != _compute_digest(path):
            raise InputError(
                f"{path} was modified or not written by this command, and is not overwritten: "
                "move it, or use a new directory"
            )
        return record

    def write_file(self, name: str, write: Callable[[Path], object], **metadata: Any) -> None:
        """Write a file atomically, and record its digest.

        Parameters
        ----------
        name : str
            The file's name.
        write : callable
            Writes the content to the path that it is passed.
        **metadata
            Values to store in the file's record.
        """
        temp_path = self._make_temp_path(name)
        write(temp_path)
        record = {"sha256": _compute_digest(temp_path), **metadata}
        if self.read_record(name) is not None:
            (self.path / name).unlink()  # first, so that a file never disagrees with its record
        self._write_json(self._get_record_path(name), record)
        self._publish_file(temp_path, self.path / name)

    def write_index(self) -> None:
        """Merge the records into the index, and delete the staging directory."""
        record_paths = sorted(self._staging_path.glob("*.record"))
        files = {path.stem: json.loads(path.read_bytes()) for path in record_paths}
        self._write_json(self.path / INDEX_NAME, {"request": self._request, "files": files})
        shutil.rmtree(self._staging_path)

    def _validate_directory(self) -> None:
        names = {path.name for path in self.path.iterdir()} if self.path.exists() else set()
        is_empty = not names - {_STAGING_NAME, "lost+found"}
        if not is_empty and self._read_index().get("request") != self._request:
            raise InputError(
                f"{self.path} is not empty, and was not written with these parameters and "
                "sources: use a new directory"
            )

    def _read_index(self) -> dict[str, Any]:
        try:
            index = json.loads((self.path / INDEX_NAME).read_bytes())
        except (FileNotFoundError, ValueError):
            return {}
        return index if isinstance(index, dict) and "files" in index else {}

    def _get_record_path(self, name: str) -> Path:
        return self._staging_path / f"{name}.record"

    def _make_temp_path(self, name: str) -> Path:
        # Scan discovery skips names that start with "._".
        return self._staging_path / f"._{uuid.uuid4().hex[:12]}{''.join(Path(name).suffixes[-2:])}"

    def _write_json(self, path: Path, document: dict[str, Any]) -> None:
        temp_path = self._make_temp_path(".json")
        temp_path.write_text(format_json(document), encoding="utf-8")
        self._publish_file(temp_path, path)

    def _publish_file(self, temp_path: Path, path: Path) -> None:
        if self._private:
            temp_path.chmod(0o660 if self.path.stat().st_mode & stat.S_ISGID else 0o600)
        temp_path.replace(path)


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
