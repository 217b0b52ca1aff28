"""The public interface of the search: an index over one array of cases."""

from functools import cached_property

import numpy as np
import pandas as pd

from mtdist.neighbors.ranking import NO_GROUP
from mtdist.neighbors.search import search_tree
from mtdist.neighbors.tree import Tree, build_tree

Neighbors = tuple[np.ndarray, np.ndarray]  # distances and case indices, each (queries, k)


class NeighborIndex:
    """An exact nearest-neighbor index.

    Parameters
    ----------
    features : ndarray of shape (cases, features)
        Finite values, with at least one row.
    scale : ndarray of shape (features,)
        Each feature's differences are divided by its scale.
    groups : ndarray of str, optional
        The group of each case. A query never retrieves a case of its group.
    """

    def __init__(self, features: np.ndarray, scale: np.ndarray, groups: np.ndarray | None) -> None:
        # Deserialized arrays may be read-only, for which Numba would compile again.
        self._features, self._scale = np.require(features, float, ["C", "W"]), scale
        codes, names = pd.factorize(np.empty(0, object) if groups is None else groups)
        self._group_codes, self._group_names = codes.astype(np.int64), pd.Index(names)

    def find_neighbors(
        self,
        queries: np.ndarray,
        k: int,
        groups: np.ndarray | None,
        max_distances: np.ndarray | None = None,
    ) -> Neighbors:
        """Find the `k` nearest cases of each query.

        Parameters
        ----------
        queries : ndarray of shape (queries, features)
        k : int
        groups : ndarray of str, optional
            The group of each query, or "" for none.
        max_distances : ndarray of shape (queries,), optional
            Cases beyond a query's distance may be omitted.

        Returns
        -------
        distances, indices : ndarray of shape (queries, k)
            Sorted by distance and then by index, and padded with inf and -1.
        """
        query_codes = np.full(len(queries), NO_GROUP)
        if groups is not None:
            query_codes = np.where(groups == "", NO_GROUP, self._group_names.get_indexer(groups))
        if max_distances is None:
            max_distances = np.full(len(queries), np.inf)
        queries, max_distances = np.array(queries, float, order="C"), np.array(max_distances)
        return search_tree(
            self._tree, self._features, self._group_codes, queries, query_codes, k, max_distances
        )

    @cached_property
    def _tree(self) -> Tree:
        return build_tree(self._features, self._scale)


def make_empty_neighbors(query_count: int, k: int) -> Neighbors:
    """Make a search result that holds only padding.

    Parameters
    ----------
    query_count, k : int
        The shape of the result.

    Returns
    -------
    distances, indices : ndarray
        Filled with inf and -1.
    """
    return np.full((query_count, k), np.inf), np.full((query_count, k), -1, np.int64)
