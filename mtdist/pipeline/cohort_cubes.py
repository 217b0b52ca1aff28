"""A lazy array of candidates' cubes, which each task extracts from the cohort."""

import uuid
import zlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, Self

import numpy as np
import pandas as pd

from mtdist._numeric.threads import map_threads
from mtdist.colon import CubeSpec, cut_cubes
from mtdist.imaging.volume import Volume
from mtdist.pipeline.labelled import LabeledCandidates
from mtdist.storage.cohort.cohort import Cohort


@dataclass(frozen=True)
class _CubeSource:
    """A cohort and its candidate columns. `cache_key` keeps later jobs from reusing caches."""

    url: str
    columns: tuple[str, ...]
    cache_key: str


@dataclass(frozen=True)
class CohortCubes:
    """A lazy array (candidates, copies, size, size, size) of cubes.

    It is small enough to send to a worker. Index it with rows and a slice of copies; `np.asarray`
    extracts the cubes.
    """

    source: _CubeSource
    scan_ids: np.ndarray
    values: np.ndarray
    spec: CubeSpec = CubeSpec()
    copies: range = range(1)
    seed: int = 0

    @classmethod
    def of(cls, labeled: LabeledCandidates) -> Self:
        """Return the cubes of a cohort's labeled candidates.

        Parameters
        ----------
        labeled : LabeledCandidates
            The result of `label_cohort`.

        Returns
        -------
        CohortCubes
            One copy per row of `labeled.table`, with the default `CubeSpec`.
        """
        float_columns = labeled.table.select_dtypes(np.floating)
        source = _CubeSource(labeled.cohort.url, tuple(float_columns), uuid.uuid4().hex)
        return cls(source, labeled.table["scan_id"].to_numpy(object), float_columns.to_numpy(float))

    def seen_as(self, spec: CubeSpec, copies: int = 1, seed: int = 0) -> Self:
        """Return the same candidates with another kind of cube.

        Parameters
        ----------
        spec : CubeSpec
            How cubes are extracted.
        copies : int, default 1
            The number of cubes per candidate. All except the first are augmented.
        seed : int, default 0
            Seeds the augmentation.

        Returns
        -------
        CohortCubes
        """
        return replace(self, spec=spec, copies=range(copies), seed=seed)

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the extracted array."""
        return len(self.values), len(self.copies), *[self.spec.size] * 3

    def __getitem__(self, index: tuple[Any, slice]) -> Self:
        rows, copies = index
        return replace(
            self, scan_ids=self.scan_ids[rows], values=self.values[rows], copies=self.copies[copies]
        )

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        cubes = np.empty(self.shape, dtype or np.float32)

        extract_cube = _make_cube_cache(self.spec.size)

        def fill_row(row: int) -> None:
            candidate = self.source, self.scan_ids[row], self.values[row].tobytes()
            for index, copy_index in enumerate(self.copies):
                cubes[row, index] = extract_cube(*candidate, self.spec, copy_index, self.seed)

        map_threads(fill_row, range(len(cubes)))
        return cubes


@lru_cache(maxsize=2)
def _make_cube_cache(size: int) -> Callable[..., np.ndarray]:
    """Cache 300 MB of cubes of one size, because folds and grid points share cubes."""
    return lru_cache(maxsize=300_000_000 // (4 * size**3))(_extract_cube)


def _extract_cube(
    source: _CubeSource, scan_id: str, row: bytes, spec: CubeSpec, copy: int, seed: int
) -> np.ndarray:
    candidate = pd.DataFrame(np.frombuffer(row)[None], columns=source.columns)
    # The candidate seeds the augmentation, so that the cube is the same in every task.
    rng = np.random.default_rng([seed, copy, zlib.crc32(row)]) if copy else None
    return cut_cubes(_open_volume(source, scan_id), candidate, spec, rng)[0]


@lru_cache(maxsize=2)
def _open_volume(source: _CubeSource, scan_id: str) -> Volume:
    return Cohort(source.url).volume(scan_id)
