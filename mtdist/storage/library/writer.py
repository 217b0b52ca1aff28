"""Transactions on a stored library: write new shards, replace the manifest, delete old shards.

Replacing the manifest is one atomic write, so a crash leaves either the old library or the new one.
The next transaction deletes the orphan shards of a crashed one.
"""

import hashlib
import re
import stat
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import zarr
from numpy.typing import ArrayLike
from zarr.codecs import Crc32cCodec, ZstdCodec
from zarr.storage import MemoryStore

from mtdist._numeric.threads import map_threads, split_range
from mtdist.adaptive.inputs import convert_id_list
from mtdist.adaptive.library import CASE_COLUMNS, CaseLibrary
from mtdist.adaptive.moments import compute_moments
from mtdist.errors import InputError
from mtdist.storage.atomic import make_private_directory
from mtdist.storage.file_store import FileStore
from mtdist.storage.lease import LOCKS, Lease
from mtdist.storage.library.manifest import (
    ROOT_FILE,
    Manifest,
    Shard,
    read_manifest,
    write_manifest,
)
from mtdist.storage.library.reader import Location, StoredLibrary

SHARD_BYTES = 64 * 2**20  # searching a shard takes about three times as much memory
_CHUNK_BYTES = 4 * 2**20
_STRING_BYTES = 80  # the memory of a typical id
_SHARD_NAME = re.compile("shard-[0-9a-f]{32}")

Columns = dict[str, np.ndarray]


@contextmanager
def edit_library(
    location: Location, create: bool = False, replace: bool = False
) -> Iterator["LibraryTransaction"]:
    """Lock a library, and commit the block's changes atomically if it raises no exception.

    Parameters
    ----------
    location : path-like or str
    create : bool, default False
        Start from an empty library.
    replace : bool, default False
        With `create`, allow an existing library to be replaced.

    Yields
    ------
    LibraryTransaction

    Raises
    ------
    InputError
        If another process is writing, the location is unsuitable, or an old shard cannot be
        deleted.
    """
    store = FileStore(location)
    _load_initial_manifest(store, create, replace)  # fail before the lease creates a directory
    if store.is_local:
        _restrict_directory(Path(store.root))
    with Lease(store, "library") as lease:
        transaction = LibraryTransaction(store, _load_initial_manifest(store, create, replace))
        try:
            yield transaction
            lease.check()
            write_manifest(store, transaction.manifest)
        finally:
            lease.check()
            _delete_orphan_shards(store)


def list_shard_names(store: FileStore) -> list[str]:
    """List the shards in storage, whether or not a manifest refers to them."""
    return [name for name in store.list_names() if _SHARD_NAME.fullmatch(name)]


def _load_initial_manifest(store: FileStore, create: bool, replace: bool) -> Manifest:
    if not create:
        return read_manifest(store)
    names = store.list_names()
    if ROOT_FILE in names:
        read_manifest(store)  # raises for another program's Zarr group
        if not replace:
            raise InputError(f"{store.url} is a library already; add to it, or set `replace`")
        return Manifest()
    for name in names:
        if not (name in (LOCKS, "lost+found") or name[0] == "." or _SHARD_NAME.fullmatch(name)):
            raise InputError(
                f"{store.url} holds other files, such as {name!r}; a new library needs an empty "
                "directory"
            )
    return Manifest()


def _restrict_directory(directory: Path) -> None:
    make_private_directory(directory)
    # That leaves a non-empty directory open, and the files of an older library may be readable.
    mode = stat.S_IMODE(directory.stat().st_mode)
    with suppress(OSError):  # another user owns it, or the file system is read-only
        directory.chmod(mode & ~(0o007 if mode & stat.S_ISGID else 0o077))


def _delete_orphan_shards(store: FileStore) -> None:
    shards = read_manifest(store).shards if ROOT_FILE in store.list_names() else []
    for name in set(list_shard_names(store)) - {shard.name for shard in shards}:
        store.delete(name)  # raises if any file remains


class LibraryTransaction:
    """The uncommitted state of a library. `edit_library` creates it."""

    def __init__(self, store: FileStore, manifest: Manifest) -> None:
        self.store, self.manifest, self.metadata = store, manifest, manifest.metadata

    def open_snapshot(self) -> StoredLibrary:
        """Open the library with the changes made so far."""
        return StoredLibrary(self.store.url, deepcopy(self.manifest))

    def append_cases(
        self, cases: CaseLibrary, extra_columns: Mapping[str, np.ndarray] | None = None
    ) -> None:
        """Append cases.

        Parameters
        ----------
        cases : CaseLibrary
        extra_columns : mapping of str to ndarray, optional
            Further values of each case, such as thumbnails.

        Raises
        ------
        InputError
            If the cases have other features or columns than the library, or repeat a case id.
        """
        columns = {name: getattr(cases, name) for name in CASE_COLUMNS}
        columns = {name: values for name, values in columns.items() if values is not None}
        columns.update(extra_columns or {})
        self._set_or_validate_layout(cases, sorted(columns))
        library, shards = self.open_snapshot(), self.manifest.shards
        if cases.case_ids is not None:
            for shard in range(len(shards)):
                stored_ids = pd.Index(library.read_shard(shard, "case_ids"))
                if len(duplicates := stored_ids[stored_ids.isin(cases.case_ids)]):
                    raise InputError(f"{self.store.url} already has the case {duplicates[0]!r}")
        if not len(cases):
            return
        columns["labels"] = self._encode_labels(cases)
        capacity = max(1, SHARD_BYTES // sum(map(_estimate_row_bytes, columns.values())))
        # Filling a small last shard keeps repeated small appends from creating many shards.
        if shards and shards[-1].moments.case_count < capacity // 2:
            last = _read_columns(library, len(shards) - 1)
            free_rows = capacity - shards.pop().moments.case_count
            filled = {
                name: np.concatenate([last[name], columns[name][:free_rows]]) for name in last
            }
            shards.append(self._write_shard(filled))
            columns = _select_rows(columns, slice(free_rows, None))
        shards += map_threads(
            lambda span: self._write_shard(_select_rows(columns, slice(*span))),
            split_range(len(columns["labels"]), capacity),
        )

    def remove_cases(self, columns: list[str], ids: ArrayLike) -> dict[str, int]:
        """Remove the cases that have one of `ids` in one of `columns`.

        Parameters
        ----------
        columns : list of str
            Those that the library does not have are skipped.
        ids : scalar or array_like
            Canonically equivalent Unicode strings match.

        Returns
        -------
        dict of str to int
            The number of cases removed for each id.
        """
        counts = dict.fromkeys(filter(None, convert_id_list(ids)), 0)
        if not counts:
            return counts
        by_normal_form = {unicodedata.normalize("NFC", id_): id_ for id_ in counts}
        library = self.open_snapshot()
        names = [name for name in columns if name in self.manifest.columns]
        self.manifest.shards = []
        for index, shard in enumerate(library.shards):
            is_removed = np.zeros(shard.moments.case_count, bool)
            for name in names:
                stored_ids = pd.Index(library.read_shard(index, name)).str.normalize("NFC")
                matches = stored_ids.isin(list(by_normal_form)) & ~is_removed
                for normal_form, count in stored_ids[matches].value_counts().items():
                    counts[by_normal_form[normal_form]] += count
                is_removed |= matches
            if not is_removed.any():
                self.manifest.shards.append(shard)
            elif not is_removed.all():
                retained = _select_rows(_read_columns(library, index), ~is_removed)
                self.manifest.shards.append(self._write_shard(retained))
        return counts

    def _set_or_validate_layout(self, cases: CaseLibrary, columns: list[str]) -> None:
        manifest = self.manifest
        if not manifest.columns:
            manifest.feature_count, manifest.feature_names = len(cases.scale), cases.feature_names
            manifest.columns, manifest.is_standardized = columns, cases.standardise
        for description, expected, actual in (
            ("feature count", manifest.feature_count, len(cases.scale)),
            ("feature names", manifest.feature_names, cases.feature_names),
            ("columns", manifest.columns, columns),
        ):
            if actual not in (None, expected):
                raise InputError(
                    f"{self.store.url} has {description} {expected}, but the new cases {actual}"
                )

    def _encode_labels(self, cases: CaseLibrary) -> np.ndarray:
        classes = self.manifest.classes
        classes += [label for label in cases.classes.tolist() if label not in classes]
        if len({isinstance(label, str) for label in classes}) > 1:
            raise InputError(
                f"{self.store.url}: labels must be all strings or all numbers, got {classes}"
            )
        codes = np.array([classes.index(label) for label in cases.classes.tolist()], np.int32)
        return codes[np.searchsorted(cases.classes, cases.labels)]

    def _write_shard(self, columns: Columns) -> Shard:
        # Encoding in memory lets each file be written atomically and flushed to the disk.
        files: dict[str, Any] = {}
        group = zarr.create_group(MemoryStore(files))
        for name, values in columns.items():
            compressors = [] if values.dtype.kind == "f" else [ZstdCodec(level=1)]
            chunk_length = min(1 + _CHUNK_BYTES // _estimate_row_bytes(values), len(values))
            group.create_array(
                name,
                shape=values.shape,
                dtype=str if values.dtype == object else values.dtype,
                chunks=(chunk_length, *values.shape[1:]),
                compressors=[*compressors, Crc32cCodec()],
                config={"write_empty_chunks": True},
            )[:] = values
        digest = hashlib.sha256()
        for key in sorted(files):
            digest.update(files[key].as_numpy_array())
        shard_name = f"shard-{digest.hexdigest()[:32]}"
        for key, content in files.items():
            self.store.write(f"{shard_name}/{key}", content.to_bytes(), durable=True)
        moments = compute_moments(np.ascontiguousarray(columns["features"]))
        return Shard(shard_name, np.bincount(columns["labels"]).tolist(), moments)


def _read_columns(library: StoredLibrary, shard: int) -> Columns:
    return {name: library.read_shard(shard, name) for name in library.manifest.columns}


def _select_rows(columns: Columns, rows: slice | np.ndarray) -> Columns:
    return {name: values[rows] for name, values in columns.items()}


def _estimate_row_bytes(values: np.ndarray) -> int:
    return _STRING_BYTES if values.dtype == object else values[:1].nbytes
