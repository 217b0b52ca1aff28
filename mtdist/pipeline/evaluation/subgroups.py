"""Evaluation within each value of a column of the truth, the scans or the patients: `--by`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation.froc_data import ANY_SIZE, FrocData, group_views
from mtdist.pipeline.evaluation.matched_findings import Findings
from mtdist.pipeline.evaluation.reference import Reference
from mtdist.storage.delimited import normalize_column_name

MAX_SUBGROUPS = 50


def split_subgroups(
    column: str, reference: Reference, detectors: Sequence[Findings], datasets: Sequence[FrocData]
) -> Iterator[tuple[str, list[FrocData], np.ndarray | None]]:
    """Yield each value of `column`, each detector's data within it, and its patients.

    The patients are None for a column of the truth, which selects lesions and leaves the false
    marks as they are.

    Raises
    ------
    InputError
        If no table has `column`, or it has more than `MAX_SUBGROUPS` values.
    """
    scans = reference.scans
    statuses = [
        detector.statuses.set_index("scan_id").reindex(scans["scan_id"])
        for detector in detectors
        if detector.statuses is not None
    ]
    if (values := _get_column(reference.patients, column)) is not None:
        for value in _list_values(column, values):
            is_member = values[scans["patient"]] == value
            patients = np.flatnonzero(values == value)
            yield value, _select_scans(datasets, scans, is_member, patients), patients
        return
    for table in (scans, *statuses):
        if (values := _get_column(table, column)) is not None:
            for value in _list_values(column, values):
                patients = np.unique(scans["patient"][values == value])
                yield value, _select_scans(datasets, scans, values == value, patients), patients
            return
    if (values := _get_column(datasets[0].views, column)) is not None:
        for value in _list_values(column, values):
            yield value, [_select_views(data, values == value) for data in datasets], None
        return
    tables = [reference.patients, scans, *statuses, reference.unlisted]
    names = sorted({name for table in tables for name in table} - {"patient", "slices"})
    raise InputError(f"`by` must be one of the columns {', '.join(names)}, got {column!r}")


def _get_column(table: pd.DataFrame, column: str) -> np.ndarray | None:
    """Return a column's values as text, with "" where one is missing, or None if it is absent."""
    for name in table:
        if normalize_column_name(name) == normalize_column_name(column):
            return np.array([_format_value(value) for value in table[name].tolist()], object)
    return None


def _format_value(value: Any) -> str:
    if pd.isna(value):
        return ""
    return f"{value:.15g}" if isinstance(value, float) else str(value)


def _list_values(column: str, values: np.ndarray) -> list[str]:
    distinct = sorted(set(values))
    if len(distinct) > MAX_SUBGROUPS:
        raise InputError(
            f"`by` column {column!r} must have at most {MAX_SUBGROUPS} values, got {len(distinct)}"
        )
    return distinct


def _select_views(data: FrocData, is_member: np.ndarray) -> FrocData:
    views = data.views[is_member]
    return replace(data, views=views, units={("polyp", ANY_SIZE): group_views(views, "polyp")})


def _select_scans(
    datasets: Sequence[FrocData], scans: pd.DataFrame, is_member: np.ndarray, patients: np.ndarray
) -> list[FrocData]:
    """Restrict the data to some scans. A lesion with no listed scan goes with its patient."""
    subsets = []
    for data in datasets:
        scan = data.views["scan"].to_numpy()
        has_view = np.where(scan >= 0, is_member[scan], data.views["patient"].isin(patients))
        searched_patients = scans["patient"][is_member & ~data.is_scan_failed]
        subset = replace(
            _select_views(data, has_view),
            false_marks=data.false_marks[is_member[data.false_marks["scan"]]],
            scan_counts=np.bincount(searched_patients, minlength=len(data.scan_counts)),
        )
        subsets.append(subset)
    return subsets
