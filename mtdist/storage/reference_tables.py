"""Readers of a patient list, and of truth whose lesions may lack coordinates."""

import re
from collections.abc import Collection

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.schema import POSITION_COLUMNS, SEGMENTS
from mtdist.storage.delimited import normalize_column_name
from mtdist.storage.tables import (
    TableSource,
    fill_optional_text,
    get_table_name,
    read_table,
    validate_distinct_ids,
    validate_lesions,
    validate_rows,
)

# A flexure counts as transverse, which is adjacent to the segments on both of its sides.
_SEGMENT_ALIASES = {
    "caecum": "cecum",
    "rectosigmoid": "sigmoid",
    "hepatic flexure": "transverse",
    "splenic flexure": "transverse",
}
_SLICE_COLUMNS = ("slice_number", "supine_slices", "prone_slices")
_SLICE_LIST = re.compile(r"(\d+(\.0)?([\s/;,]+|$))*")
_COORDINATE_NAME = re.compile(
    r"(pos|position|coord|center|centre|world|voxel)?[xyz](mm|pos|coord)?"
)


def read_mixed_truth(source: TableSource, known_ids: Collection[str] = ()) -> pd.DataFrame:
    """Read truth in which each lesion has coordinates, or else at least a patient and a size.

    Parameters
    ----------
    source, known_ids
        As for `read_table`.

    Returns
    -------
    pandas.DataFrame
        The columns of `read_truth`, with NaN for absent coordinates. If any are absent, there are
        also `segment` and `slices`, as `mtdist.evaluation.unlocated` describes them.

    Raises
    ------
    InputError
        If the table is invalid, or a lesion has only some of its coordinates.
    """
    ids = ["scan_id", "lesion_id", "patient_id"]
    text = [*ids, "segment", "position", *_SLICE_COLUMNS]
    truth = read_table(
        source,
        text=text,
        numbers=[*POSITION_COLUMNS, "diameter_mm"],
        optional=[*text, *POSITION_COLUMNS],
        nullable=POSITION_COLUMNS,
        known_ids=known_ids,
    )
    for name in POSITION_COLUMNS:
        if name not in truth:
            _validate_no_coordinate_columns(source, truth, name)
            truth[name] = np.nan
    truth = fill_optional_text(truth, "patient_id", "lesion_id")
    truth["scan_id"] = truth.get("scan_id", "")
    coordinate_count = truth[POSITION_COLUMNS].notna().sum(axis=1)
    is_unlocated, lacks_scan = coordinate_count == 0, truth["scan_id"] == ""
    validate_rows(source, coordinate_count.isin([1, 2]), "expected x_mm, y_mm and z_mm, or none")
    validate_rows(source, ~is_unlocated & lacks_scan, "a lesion with coordinates needs a scan_id")
    lacks_ids = lacks_scan & (truth["patient_id"] == "")
    validate_rows(source, lacks_ids, "a lesion needs a patient_id or a scan_id")
    validate_lesions(source, truth)
    if not is_unlocated.any():
        return truth
    details = fill_optional_text(truth, "segment", "position", *_SLICE_COLUMNS)
    segments = normalize_segments(details["segment"])
    validate_rows(
        source,
        is_unlocated & ~segments.isin(["", *SEGMENTS]),
        f"segment must be empty or one of {', '.join(SEGMENTS)}",
    )
    return truth.assign(segment=segments, slices=_parse_slices(source, details))


def read_patients(source: TableSource, known_ids: Collection[str] = ()) -> pd.DataFrame:
    """Read the list of patients whose truth is known.

    Parameters
    ----------
    source, known_ids
        As for `read_table`.

    Returns
    -------
    pandas.DataFrame
        One row per patient: patient_id, and any other columns.

    Raises
    ------
    InputError
        If the table is invalid or empty.
    """
    patients = read_table(source, text=["patient_id"], bare_list=True, known_ids=known_ids)
    if patients.empty:
        raise InputError(f"{get_table_name(source)}: no patient is listed")
    validate_distinct_ids(source, patients["patient_id"], known_ids=known_ids)
    return patients.drop_duplicates("patient_id")


def normalize_segments(segments: pd.Series) -> pd.Series:
    """Convert names such as "Sigmoid colon" and "caecum" to those of `schema.SEGMENTS`."""
    return segments.str.lower().str.removesuffix(" colon").replace(_SEGMENT_ALIASES)


def _validate_no_coordinate_columns(source: TableSource, truth: pd.DataFrame, name: str) -> None:
    """Raise if coordinates are present under other names, as they would be ignored."""
    for column in truth.columns.difference(POSITION_COLUMNS):
        if _COORDINATE_NAME.fullmatch(normalize_column_name(column)):
            raise InputError(
                f"{get_table_name(source)}: there is no column {name!r}, but there is {column!r}. "
                "Name the coordinates x_mm, y_mm and z_mm"
            )


def _parse_slices(source: TableSource, truth: pd.DataFrame) -> pd.Series:
    """Return each row's (scope, slice number) pairs."""
    for name in _SLICE_COLUMNS:
        is_valid = truth[name].map(_SLICE_LIST.fullmatch).astype(bool)
        validate_rows(source, ~is_valid, f"{name} must hold slice numbers, such as 343/400")
    slices = []
    for row in truth.to_dict("records"):
        scopes = (row["scan_id"] or row["position"].lower(), "supine", "prone")
        pairs = [
            (scope, int(number))
            for scope, name in zip(scopes, _SLICE_COLUMNS, strict=True)
            for number in re.findall(r"(\d+)(?:\.0)?", row[name])
        ]
        slices.append(tuple(pairs))
    return pd.Series(slices, truth.index, dtype=object)
