"""Conversion and validation of the arrays that describe cases."""

from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtdist.errors import InputError

MAX_FEATURE_VALUE = 1e100  # squares and their sums stay finite


def get_column_names(table: Any) -> list[str] | None:
    """Return the column names of a DataFrame if all are strings, and otherwise None."""
    names = list(getattr(table, "columns", [None]))
    return names if all(isinstance(name, str) for name in names) else None


def convert_features(
    values: ArrayLike, feature_count: int | None = None, copy: bool = False
) -> np.ndarray:
    """Convert `values` to a contiguous, finite float64 array of `feature_count` columns."""
    try:
        features = np.array(values, float, order="C", copy=copy or None)
    except (TypeError, ValueError) as error:
        raise InputError(f"features must be numbers: {error}") from None
    if (
        features.ndim != 2
        or not features.shape[1]
        or feature_count not in (None, features.shape[1])
    ):
        raise InputError(
            f"features must have shape (cases, {feature_count or 'features'}), got {features.shape}"
        )
    limit = MAX_FEATURE_VALUE
    if features.size and not -limit <= features.min() <= features.max() <= limit:
        row, column = np.argwhere(~(np.abs(features) <= limit))[0]
        raise InputError(
            f"feature {column} of row {row} is {features[row, column]}; expected a finite value "
            f"of magnitude <= {limit:g}"
        )
    return features


def convert_vector(values: ArrayLike, case_count: int, name: str) -> np.ndarray:
    """Convert the parameter `name` to an array with one value per case."""
    array = np.asarray(values)
    if array.shape != (case_count,):
        raise InputError(f"`{name}` must have shape ({case_count},), got {array.shape}")
    return array


def convert_groups(groups: ArrayLike | None, case_count: int) -> np.ndarray | None:
    """Convert patient ids to strings, so that 7, 7.0 and "7" are equal. A missing id is ""."""
    return None if groups is None else _convert_to_strings(groups, case_count, "groups")


def convert_case_ids(case_ids: ArrayLike, case_count: int) -> np.ndarray:
    """Convert case ids to strings, which must be unique and not empty."""
    ids = _convert_to_strings(case_ids, case_count, "case_ids")
    if (ids == "").any():
        raise InputError(f"`case_ids` is empty for case {(ids == '').argmax()}")
    if (is_duplicate := pd.Index(ids).duplicated()).any():
        raise InputError(f"`case_ids` must be unique, got {ids[is_duplicate.argmax()]!r} twice")
    return ids


def convert_id_list(ids: ArrayLike) -> list[str]:
    """Convert one id or several to a list of strings.

    Parameters
    ----------
    ids : scalar or array_like

    Returns
    -------
    list of str
    """
    return _convert_to_strings(np.atleast_1d(ids), np.size(ids), "ids").tolist()


def _convert_to_strings(values: ArrayLike, case_count: int, name: str) -> np.ndarray:
    array = convert_vector(values, case_count, name)
    if pd.api.types.infer_dtype(array, skipna=False) == "string":
        return array.astype(object)
    codes, unique_values = pd.factorize(array)
    strings = [
        str(int(value) if isinstance(value, float) and value.is_integer() else value)
        for value in unique_values.tolist()
    ]
    return np.array([*strings, ""], object)[codes]  # a missing value has code -1
