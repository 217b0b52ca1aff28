"""Reading and searching a case library that is stored in Zarr, one shard at a time."""

import os
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
import zarr
from zarr.storage import FsspecStore, LocalStore, WrapperStore

from mtdist.adaptive.library import CASE_COLUMNS, CaseLibrary, Library
from mtdist.adaptive.moments import combine_moments
from mtdist.errors import InputError
from mtdist.neighbors.index import NeighborIndex, Neighbors, make_empty_neighbors
from mtdist.neighbors.ranking import merge_neighbors
from mtdist.storage.file_store import FileStore
from mtdist.storage.library.manifest import Manifest, read_manifest

Location = str | os.PathLike[str]


class StoredLibrary(Library):
    """A snapshot of a stored library. Its pickle holds only the location and the manifest.

    Parameters
    ----------
    location : path-like or str
        A directory or an fsspec URL.
    manifest : Manifest, optional
        Used in place of the stored manifest.

    Attributes
    ----------
    metadata : dict
        What the builder recorded, such as the encoding of a table's columns.

    Raises
    ------
    InputError
        If there is no library, or it is corrupt or of a newer format.
    """

    def __init__(self, location: Location, manifest: Manifest | None = None) -> None:
        self.store = FileStore(location)
        self.manifest = read_manifest(self.store) if manifest is None else manifest
        self.shards, self.metadata = self.manifest.shards, self.manifest.metadata
        self.feature_names = self.manifest.feature_names
        self._offsets = np.cumsum([0, *(shard.moments.case_count for shard in self.shards)])
        chunks = [shard.moments for shard in self.shards] if self.manifest.is_standardized else []
        moments = combine_moments(chunks, self.manifest.feature_count)
        self.mean, self.scale = moments.mean, moments.scale
        self._cached_index: tuple[Any, Any] = None, None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_cached_index": (None, None)}

    def __len__(self) -> int:
        return int(self._offsets[-1])

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.store.url!r}, {len(self)} cases)"

    @cached_property
    def digest(self) -> str:
        """A hash of the library's whole content."""
        return self.manifest.compute_digest()

    @property
    def label_counts(self) -> dict[Any, int]:
        """The number of cases of each label that occurs."""
        counts = dict.fromkeys(self.manifest.classes, 0)
        for shard in self.shards:
            for label, count in zip(self.manifest.classes, shard.label_counts, strict=False):
                counts[label] += count
        return {label: count for label, count in sorted(counts.items()) if count}

    @property
    def classes(self) -> np.ndarray:
        """The sorted labels that occur."""
        return np.array(list(self.label_counts))

    def get_cases(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and labels of the cases at `indices`."""
        return self.column("features", indices), self.column("labels", indices)

    def column(self, name: str, indices: np.ndarray | None = None) -> np.ndarray:
        """Read one column.

        Parameters
        ----------
        name : str
            "features", "labels", "groups", "case_ids" or an extra column.
        indices : ndarray of int, optional
            The cases to read. The default is all.

        Returns
        -------
        ndarray

        Raises
        ------
        InputError
            If there is no such column, or its files are missing or corrupt.
        """
        if name not in self.manifest.columns:
            raise InputError(f"{self.store.url} has no column {name!r}")
        if indices is None:
            chunks = [self.read_shard(shard, name) for shard in range(len(self.shards))]
            inverse: Any = slice(None)
        else:
            unique, inverse = np.unique(indices, return_inverse=True)
            if len(unique) and not 0 <= unique[0] <= unique[-1] < len(self):
                raise IndexError(f"`indices` must be from 0 to {len(self) - 1}, got {unique}")
            by_shard = np.split(unique, np.searchsorted(unique, self._offsets[1:-1]))
            chunks = [
                self.read_shard(shard, name, rows - self._offsets[shard])
                for shard, rows in enumerate(by_shard)
                if len(rows)
            ]
        empty = np.empty((0, len(self.scale)) if name == "features" else 0, int)
        values = np.concatenate(chunks or [empty])[inverse]
        return np.array(self.manifest.classes)[values] if name == "labels" else values

    def load(self) -> CaseLibrary:
        """Read the whole library into memory.

        Returns
        -------
        CaseLibrary
        """
        columns = {
            name: self.column(name) for name in CASE_COLUMNS if name in self.manifest.columns
        }
        library = CaseLibrary(**columns, standardise=self.manifest.is_standardized)
        library.feature_names = self.feature_names
        return library

    def describe(self, case_ids: Iterable[str]) -> pd.DataFrame:
        """Read the label and the extra columns of some cases.

        Parameters
        ----------
        case_ids : iterable of str
            Ids that are not in the library are skipped.

        Returns
        -------
        DataFrame
            Indexed by case id.
        """
        all_ids = pd.Index(self.column("case_ids"), name="case_id")
        indices = np.flatnonzero(all_ids.isin(list(case_ids)))
        extra_names = [name for name in self.manifest.columns if name not in CASE_COLUMNS]
        columns = {name: list(self.column(name, indices)) for name in extra_names}
        return pd.DataFrame({"label": self.column("labels", indices), **columns}, all_ids[indices])

    def read_shard(self, shard: int, name: str, rows: np.ndarray | None = None) -> np.ndarray:
        """Read one shard's column as it is stored. Labels are indices into the classes."""
        path = f"{self.shards[shard].name}/{name}"
        with self.store.translate_errors("read"):
            try:
                array = zarr.open_array(self._open_zarr_store(), path=path, mode="r", zarr_format=3)
                values = np.asarray(array[:] if rows is None else array.oindex[rows])
                if array.shape[0] != self.shards[shard].moments.case_count:
                    raise ValueError("the case count differs from the manifest's")
            except (FileNotFoundError, KeyError, RuntimeError, TypeError, ValueError) as error:
                if read_manifest(self.store).compute_digest() != self.digest:
                    raise InputError(f"{self.store.url} changed while in use; try again") from None
                raise InputError(f"{self.store.url}: {path} is missing or corrupt") from error
        return values.astype(object) if values.dtype.kind == "T" else values

    def search_shards(
        self, shards: Iterable[int], queries: np.ndarray, k: int, groups: np.ndarray | None
    ) -> Neighbors:
        """Find the nearest cases in `shards`, with one shard in memory at a time."""
        distances, indices = make_empty_neighbors(len(queries), k)
        if "groups" not in self.manifest.columns:
            groups = None
        for shard in shards:
            # Skipping cases beyond the current kth distance avoids most of the sorting.
            shard_distances, shard_indices = self._load_index(
                shard, groups is not None
            ).find_neighbors(queries, k, groups, max_distances=distances[:, -1])
            shard_indices[shard_indices >= 0] += self._offsets[shard]
            merge_neighbors(distances, indices, shard_distances, shard_indices)
        return distances, indices

    def _find_neighbors(self, queries: np.ndarray, k: int, groups: np.ndarray | None) -> Neighbors:
        return self.search_shards(range(len(self.shards)), queries, k, groups)

    def _load_index(self, shard: int, with_groups: bool) -> NeighborIndex:
        key, index = self._cached_index
        if key != (shard, with_groups):
            self._cached_index = key, index = None, None  # free the previous shard first
            groups = self.read_shard(shard, "groups") if with_groups else None
            index = NeighborIndex(self.read_shard(shard, "features"), self.scale, groups)
            self._cached_index = (shard, with_groups), index
        return index

    def _open_zarr_store(self) -> Any:
        if self.store.is_local:
            return _StrictStore(LocalStore(self.store.root, read_only=True))
        return _StrictStore(FsspecStore.from_url(self.store.url, read_only=True))


class _StrictStore(WrapperStore):
    """Raises for a missing chunk, which Zarr would read as zeros."""

    async def get(self, key: str, prototype: Any, byte_range: Any = None) -> Any:
        if (value := await super().get(key, prototype, byte_range)) is None:
            raise FileNotFoundError(key)
        return value
