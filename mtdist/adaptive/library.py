"""A library of labeled cases, and exact retrieval from it."""

from abc import ABC, abstractmethod
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtdist._numeric.validation import COUNT
from mtdist.adaptive.inputs import (
    convert_case_ids,
    convert_features,
    convert_groups,
    convert_id_list,
    convert_vector,
    get_column_names,
)
from mtdist.adaptive.moments import compute_moments
from mtdist.errors import InputError
from mtdist.neighbors.index import NeighborIndex, Neighbors, make_empty_neighbors

CASE_COLUMNS = ("features", "labels", "groups", "case_ids")


class Library(ABC):
    """The interface that the classifier needs of a library, in memory or in storage."""

    mean: np.ndarray
    scale: np.ndarray
    feature_names: list[str] | None

    @abstractmethod
    def __len__(self) -> int: ...

    @property
    @abstractmethod
    def classes(self) -> np.ndarray:
        """The sorted labels that occur."""

    @abstractmethod
    def get_cases(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and labels of the cases at `indices`."""

    @abstractmethod
    def _find_neighbors(
        self, queries: np.ndarray, k: int, groups: np.ndarray | None
    ) -> Neighbors: ...

    def query(self, X: ArrayLike, k: int, groups: ArrayLike | None = None) -> Neighbors:
        """Find the `k` nearest cases of each row, by Euclidean distance after standardization.

        Parameters
        ----------
        X : array_like of shape (queries, features)
        k : int
            The number of cases to retrieve.
        groups : array_like of shape (queries,), optional
            The patient of each row. That patient's cases are never returned.

        Returns
        -------
        distances, indices : ndarray of shape (queries, min(k, len(self)))
            Sorted by distance and then by index. A row with too few eligible cases is padded
            with distance inf and index -1.

        Raises
        ------
        InputError
            If `k` is below 1, or `X` is not finite or has other features than the library.
        """
        COUNT.check("k", k)
        self.validate_feature_names(get_column_names(X))
        queries = convert_features(X, len(self.scale))
        query_groups = convert_groups(groups, len(queries))
        k = min(int(k), len(self))
        if k == 0 or len(queries) == 0:
            return make_empty_neighbors(len(queries), k)
        return self._find_neighbors(queries, k, query_groups)

    def standardize_features(self, features: np.ndarray) -> np.ndarray:
        """Subtract the library's mean from `features`, and divide by its scale."""
        return (features - self.mean) / self.scale

    def validate_feature_names(self, names: list[str] | None) -> None:
        """Raise InputError if both `names` and the library's names exist, and they differ."""
        if names is not None and self.feature_names not in (None, names):
            raise InputError(f"expected the library's features {self.feature_names}, got {names}")


class CaseLibrary(Library):
    """An immutable library of labeled cases in memory.

    Parameters
    ----------
    features : array_like of shape (cases, features)
        Finite numbers. The column names of a DataFrame are checked in later calls.
    labels : array_like of shape (cases,)
    groups : array_like of shape (cases,), optional
        The patient id of each case.
    case_ids : array_like of shape (cases,), optional
        A unique id for each case.
    standardise : bool, default True
        Whether to standardize features by the library's mean and standard deviation.

    Raises
    ------
    InputError
        If a feature is not finite, a label is missing, or the lengths differ.

    Examples
    --------
    >>> library = CaseLibrary([[0.0], [1.0], [3.0]], [0, 1, 1], groups=["a", "b", "c"])
    >>> distances, indices = library.query([[0.9]], k=2, groups=["b"])
    >>> indices.tolist()
    [[0, 2]]
    """

    def __init__(
        self,
        features: ArrayLike,
        labels: ArrayLike,
        groups: ArrayLike | None = None,
        case_ids: ArrayLike | None = None,
        standardise: bool = True,
    ) -> None:
        self.feature_names = get_column_names(features)
        self.features = convert_features(features, copy=True)
        case_count, feature_count = self.features.shape
        self.labels = convert_vector(labels, case_count, "labels").copy()
        if pd.isna(self.labels).any():
            raise InputError(f"`labels` is missing for case {pd.isna(self.labels).argmax()}")
        self.groups = convert_groups(groups, case_count)
        self.case_ids = None if case_ids is None else convert_case_ids(case_ids, case_count)
        self.standardise = standardise
        self.mean, self.scale = np.zeros(feature_count), np.ones(feature_count)
        if standardise:
            moments = compute_moments(self.features)
            self.mean, self.scale = moments.mean, moments.scale

    def __len__(self) -> int:
        return len(self.features)

    def __repr__(self) -> str:
        return f"CaseLibrary({len(self)} cases, {len(self.scale)} features)"

    @cached_property
    def classes(self) -> np.ndarray:
        """The sorted labels that occur."""
        return np.sort(pd.unique(self.labels))

    def get_cases(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the features and labels of the cases at `indices`."""
        return self.features[indices], self.labels[indices]

    def append(
        self,
        features: ArrayLike,
        labels: ArrayLike,
        groups: ArrayLike | None = None,
        case_ids: ArrayLike | None = None,
    ) -> "CaseLibrary":
        """Return a new library with more cases after this one's.

        Parameters
        ----------
        features, labels, groups, case_ids : array_like
            The new cases, as for the constructor.

        Returns
        -------
        CaseLibrary

        Raises
        ------
        InputError
            If the new cases have other features or id columns, or repeat a case id.
        """
        self.validate_feature_names(get_column_names(features))
        added = CaseLibrary(convert_features(features, len(self.scale)), labels, groups, case_ids)
        columns = {}
        for name in CASE_COLUMNS:
            old, new = getattr(self, name), getattr(added, name)
            if (old is None) != (new is None):
                raise InputError(f"`{name}` must be set for both library and new cases, or neither")
            if old is not None:
                columns[name] = np.concatenate([old, new])
        return self._replace_columns(columns)

    def without(self, patients: ArrayLike) -> "CaseLibrary":
        """Return a new library without the cases of `patients`.

        Parameters
        ----------
        patients : scalar or array_like
            Patient ids.

        Returns
        -------
        CaseLibrary

        Raises
        ------
        InputError
            If the library has no case of one of the patients.
        """
        removed_ids = convert_id_list(patients)
        groups = np.full(len(self), None) if self.groups is None else self.groups
        if unknown := sorted(set(removed_ids) - set(groups)):
            raise InputError(f"`patients` has ids that are not in the library: {unknown}")
        is_retained = ~pd.Index(groups).isin(removed_ids)
        columns = {name: getattr(self, name) for name in CASE_COLUMNS}
        return self._replace_columns(
            {name: values[is_retained] for name, values in columns.items() if values is not None}
        )

    def _replace_columns(self, columns: dict[str, Any]) -> "CaseLibrary":
        library = CaseLibrary(**columns, standardise=self.standardise)
        library.feature_names = self.feature_names
        return library

    @cached_property
    def _index(self) -> NeighborIndex:
        return NeighborIndex(self.features, self.scale, self.groups)

    def _find_neighbors(self, queries: np.ndarray, k: int, groups: np.ndarray | None) -> Neighbors:
        return self._index.find_neighbors(queries, k, groups)
