"""Result summaries, and result files that replace only what mtdist wrote."""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd

from mtdist.errors import InputError
from mtdist.storage.atomic import write_atomically
from mtdist.storage.json_utils import format_json, to_json_value
from mtdist.storage.tables import encode_table_file

# For each result file in the directory, the SHA-256 digests of the contents that mtdist wrote.
MANIFEST_NAME = ".mtdist-results.json"


class _Summary(dict[str, Any]):
    def __deepcopy__(self, memo: Any) -> "_Summary":
        return self  # pandas copies `attrs` at every operation, and this may hold a long curve


def attach_summary(table: pd.DataFrame, summary: dict[str, Any]) -> pd.DataFrame:
    """Store the document that `--json` prints in ``table.attrs["summary"]``, and return `table`."""
    table.attrs["summary"] = _Summary(to_json_value(summary))
    return table


def validate_output_paths(out: str | os.PathLike[str], inputs: Sequence[Any]) -> None:
    """Raise `InputError` if the path `out` is one of `inputs`."""
    paths = [os.path.realpath(path) for path in inputs if isinstance(path, str | os.PathLike)]
    if os.path.realpath(out) in paths:
        raise InputError(f"{out} is an input and would be overwritten: choose another `out`")


def save_results(
    directory: str | os.PathLike[str], files: Mapping[str, Any], inputs: Sequence[Any]
) -> None:
    """Write result files, replacing only files that mtdist wrote and that are unchanged since.

    Parameters
    ----------
    directory : path
    files : mapping
        Contents by file name: bytes, a DataFrame, a JSON document, or, under a name without a
        suffix, a Matplotlib figure, which is saved as PNG and SVG.
    inputs : sequence
        The command's input tables, which are never replaced.

    Raises
    ------
    InputError
        If another file would be replaced. Nothing is written then.
    """
    contents = {}
    for name, value in files.items():
        contents.update(_encode_result(name, value))
    manifest_path = Path(directory, MANIFEST_NAME)
    manifest = _read_manifest(manifest_path)
    for name, data in contents.items():
        path = Path(directory, name)
        validate_output_paths(path, inputs)
        digests = {hashlib.sha256(data).hexdigest()}
        if os.path.lexists(path):
            existing_digest = _compute_file_digest(path)
            if existing_digest not in {*digests, *manifest.get(name, ())}:
                raise InputError(
                    f"{path} would be overwritten, but mtdist did not write it, or it was changed "
                    "since. Move it, or choose another `out`"
                )
            digests.add(existing_digest)
        manifest[name] = sorted(digests)
    # The manifest is written first and lists both versions, so an interrupted run can be repeated.
    write_atomically(manifest_path, format_json(manifest).encode())
    for name, data in contents.items():
        write_atomically(Path(directory, name), data)


def _encode_result(name: str, value: Any) -> dict[str, bytes]:
    if isinstance(value, bytes):
        return {name: value}
    if isinstance(value, pd.DataFrame):
        return {name: encode_table_file(value, name)}
    if name.endswith(".json"):
        return {name: f"{format_json(value)}\n".encode()}
    from mtdist.report.plots import encode_figure  # Matplotlib is slow to import

    return {f"{name}.{suffix}": data for suffix, data in encode_figure(value).items()}


def _read_manifest(path: Path) -> dict[str, list[str]]:
    if not os.path.lexists(path):
        return {}
    try:
        return {name: list(digests) for name, digests in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise InputError(f"{path} cannot be read ({error}): choose another `out`") from None


def _compute_file_digest(path: Path) -> str:
    """Return a regular file's SHA-256 digest, or "" for a link, directory or unreadable file."""
    if path.is_symlink() or not path.is_file() or not os.access(path, os.R_OK):
        return ""
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
