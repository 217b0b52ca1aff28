"""The manifest: ids and positions that the user gives to scans, by path."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from mtdist.errors import InputError
from mtdist.imaging.filesystem import PathLike, is_url, make_absolute
from mtdist.imaging.headers import POSITIONS
from mtdist.imaging.sources import ScanSource
from mtdist.storage.tables import (
    TableSource,
    get_table_name,
    normalize_id,
    read_table,
    validate_distinct_ids,
    validate_rows,
)


class ManifestEntry(NamedTuple):
    """One row of a manifest. An empty value keeps what the files say."""

    scan_id: str = ""
    patient_id: str = ""
    position: str = ""
    exam_id: str = ""


class Manifest:
    """Entries by path. The entry of a directory applies to every scan below it.

    Parameters
    ----------
    table : path-like, pandas.DataFrame or None
        The manifest. None gives an empty one.
    sources : iterable of path-like, optional
        Directories in which a relative path may start.
    """

    def __init__(self, table: TableSource | None, sources: Iterable[PathLike] = ()) -> None:
        self.rows: dict[str, ManifestEntry] = {}
        self._get_real_ancestors = lru_cache(1024)(self._resolve_ancestors)
        if table is None:
            return
        columns = ["path", *ManifestEntry._fields]
        rows = read_table(table, text=columns, optional=ManifestEntry._fields, others=False)
        if rows.columns.size == 1:
            raise InputError(
                f"{get_table_name(table)}: it needs one of the columns {', '.join(columns[1:])}"
            )
        if rows.empty:
            raise InputError(f"{get_table_name(table)}: no path is listed")
        rows = rows.reindex(columns=columns, fill_value="")
        bases = [Path(table).parent] if isinstance(table, str | os.PathLike) else []
        bases += [*(Path(source) for source in sources if os.path.isdir(source)), Path()]
        rows["path"] = [_resolve_path(path, bases) for path in rows["path"]]
        rows["position"] = rows["position"].map(_normalize_position)
        validate_distinct_ids(table, rows["patient_id"])
        rows = rows.drop_duplicates()
        validate_rows(table, rows.duplicated("path"), "this path is listed with other names above")
        named = rows[rows["scan_id"] != ""].drop_duplicates(["scan_id", "patient_id"])
        validate_rows(table, named.duplicated("scan_id"), "this scan_id has another patient above")
        exams = rows[(rows["exam_id"] != "") & (rows["patient_id"] != "")]
        exams = exams.drop_duplicates(["exam_id", "patient_id"])
        validate_rows(table, exams.duplicated("exam_id"), "this exam_id has another patient above")
        self.rows = {path: ManifestEntry(*values) for path, *values in rows.itertuples(index=False)}

    def get_matching_rows(self, paths: list[str]) -> dict[str, ManifestEntry]:
        """Return the entries for these files of one directory, then for its ancestors."""
        if not self.rows or not paths:
            return {}
        ancestors = self._get_real_ancestors(os.path.dirname(paths[0]))
        real_paths = [os.path.join(ancestors[0], os.path.basename(path)) for path in paths]
        return {path: self.rows[path] for path in [*real_paths, *ancestors] if path in self.rows}

    def match_source(self, source: ScanSource) -> Iterator[tuple[ScanSource, ManifestEntry]]:
        """Yield a scan of one directory under its new names, with its merged entry.

        Image files that shared an id may become separate scans.
        """
        is_separable = source.kind == "image" and self.rows
        for files in [(file,) for file in source.files] if is_separable else [source.files]:
            values: dict[str, str] = {}
            for entry in reversed(self.get_matching_rows(list(files)).values()):
                values |= {name: value for name, value in entry._asdict().items() if value}
            entry = ManifestEntry(**values)
            renamed = replace(
                source,
                files=files,
                scan_id=entry.scan_id or source.scan_id,
                patient_id=entry.patient_id or source.patient_id,
                position=entry.position or source.position,
            )
            yield renamed, entry

    def apply_names(self, source: ScanSource) -> list[ScanSource]:
        """Return the scans of `match_source`."""
        return [renamed for renamed, _ in self.match_source(source)]

    def _resolve_ancestors(self, directory: str) -> list[str]:
        """Return the real paths of a directory and of those that it was reached through."""
        parent = os.path.dirname(directory)
        is_root = parent == directory or parent.endswith(":")
        real_path = resolve_links(directory)
        return [real_path] if is_root else [real_path, *self._get_real_ancestors(parent)]


def resolve_links(path: str) -> str:
    """Return the real path of a local path. A URL is returned unchanged."""
    return path if is_url(path) else os.path.realpath(path)


def _normalize_position(text: str) -> str:
    """Return a position as the DICOM reader names it, also if it is a code such as FFP."""
    name = " ".join(normalize_id(text).replace("_", " ").split())
    return POSITIONS.get(name[2:].upper(), name) if name.startswith(("hf", "ff")) else name


def _resolve_path(text: str, bases: list[Path]) -> str:
    """Resolve a relative path against the first of `bases` in which it exists."""
    if is_url(text):
        return make_absolute(text)
    relative = Path(text if os.path.exists(text) else text.replace("\\", "/")).expanduser()
    paths = [base / relative for base in bases]
    path = next(filter(os.path.exists, paths), paths[0])
    # A link to a file keeps its own name, as it does in a directory listing.
    return str(path.resolve() if path.is_dir() else path.parent.resolve() / path.name)
