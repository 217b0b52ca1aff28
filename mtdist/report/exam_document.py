"""The tables of an exam's page. A scan is named by its index in the exam."""

import json
from typing import Any

import numpy as np
import pandas as pd

from mtdist.evaluation.sizes import classify_size, round_diameter
from mtdist.report.pages import NEAR_SLICES, encode_json
from mtdist.report.review import compute_distances, compute_follow_radii
from mtdist.schema import POSITION_COLUMNS, ReasonCode

_VIEW_COLUMNS = [
    *("scan", "candidate", *POSITION_COLUMNS, "diameter_mm", "rounded_mm", "score", "marked"),
    *("slice_number", "massive_score", "uncertainty"),
]
_LESION_COLUMNS = ["diameter_mm", "score", "marked", "segment", "distance_mm", "morphology"]
_MIN_NEARBY_MM = 10.0  # from a lesion of the truth


def to_records(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Convert a table to JSON values, with None for each missing value."""
    return json.loads(table.to_json(orient="records", double_precision=6))


def rank_lesions(
    views: pd.DataFrame, lesions: pd.DataFrame | None
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Order an exam's lesions with the marks first, and number them.

    Parameters
    ----------
    views : pandas.DataFrame
        The findings of all its scans, with the column `scan`.
    lesions : pandas.DataFrame or None
        Its rows of lesions.csv. A finding that belongs to none is a lesion by itself.

    Returns
    -------
    views : pandas.DataFrame
        With the column `lesion`, a row number of `lesions`.
    lesions : pandas.DataFrame
    """
    views = views.reset_index(drop=True)
    is_unpaired = ~views["lesion_id"].isin([] if lesions is None else lesions["lesion_id"])
    views["lesion_id"] = views["lesion_id"].mask(is_unpaired, views.index.astype(str))
    tables = [views[is_unpaired]] if lesions is None else [lesions, views[is_unpaired]]
    lesions = pd.concat(table[["lesion_id", *_LESION_COLUMNS]] for table in tables)
    lesions = lesions.sort_values(["marked", "score"], ascending=False, kind="stable")
    views["lesion"] = pd.Index(lesions["lesion_id"]).get_indexer(views["lesion_id"])
    return views, lesions[_LESION_COLUMNS].reset_index(drop=True)


def build_lesion_entries(views: pd.DataFrame, lesions: pd.DataFrame) -> list[dict[str, Any]]:
    """Return each lesion of `rank_lesions` with its `views`, as JSON values."""
    diameters_mm = lesions["diameter_mm"]
    table = lesions.assign(
        rounded_mm=round_diameter(diameters_mm), size_class=classify_size(diameters_mm)
    )
    entries: list[dict[str, Any]] = [entry | {"views": []} for entry in to_records(table)]
    view_table = views.assign(rounded_mm=round_diameter(views["diameter_mm"])).filter(_VIEW_COLUMNS)
    for index, view in zip(views["lesion"], to_records(view_table), strict=True):
        entries[index]["views"].append(view)
    return entries


def encode_targets(views: pd.DataFrame, mark_count: int) -> str:
    """Encode what the list needs in order to tell which of an exam's marks are decided.

    That is each view of a mark, and each other candidate that could compete with one for a
    decision, whose lesion is -1. It stays text, which is parsed only if the exam has decisions.
    """
    is_mark = (views["lesion"] < mark_count).to_numpy()
    radii_mm, scans = (
        compute_follow_radii(views["diameter_mm"].to_numpy()),
        views["scan"].to_numpy(),
    )
    is_near = compute_distances(views, views[is_mark]) < radii_mm[:, None] + radii_mm[is_mark]
    is_target = (is_near & (scans[:, None] == scans[is_mark])).any(axis=1)
    table = views.assign(
        lesion=views["lesion"].where(is_mark, -1), marked=views["marked"].astype(int)
    )
    columns = ["scan", *POSITION_COLUMNS, "diameter_mm", "lesion", "marked"]
    return encode_json(list(table.loc[is_target, columns].itertuples(index=False, name=None)))


def build_centerline_entry(
    centerline: pd.DataFrame, reference_mm: np.ndarray | None, fault_codes: str
) -> dict[str, Any]:
    """Return a centerline's columns as JSON values.

    Parameters
    ----------
    centerline : pandas.DataFrame
    reference_mm : numpy.ndarray or None
        Each row's distance on the exam's common axis, if the scan is registered.
    fault_codes : str
        The reason codes by which no part of the scan counts as searched, or "".
    """
    codes = centerline["reason_code"].replace("", ReasonCode.NOT_SEARCHED.value)
    table = centerline[[*POSITION_COLUMNS, "radius_mm", "segment"]].assign(
        reason_code=codes.mask(centerline["is_searched"], fault_codes),
        axis_mm=centerline["distance_mm"] if reference_mm is None else reference_mm,
    )
    return {**table.round(1).to_dict("list"), "is_registered": reference_mm is not None}


def find_matching_point(centerline: dict[str, Any], distance_mm: float) -> dict[str, Any] | None:
    """Return the row of `build_centerline_entry` at a distance on the exam's common axis."""
    axis_mm = np.array(centerline["axis_mm"])
    if not centerline["is_registered"] or not axis_mm[0] - 10 <= distance_mm <= axis_mm[-1] + 10:
        return None
    row = np.abs(axis_mm - distance_mm).argmin()
    return {name: centerline[name][row] for name in (*POSITION_COLUMNS, "radius_mm", "reason_code")}


def find_views_near_truth(views: pd.DataFrame, truth: dict[str, Any]) -> pd.DataFrame:
    """Select the views at a true lesion's positions, or else at its slices, or in its segment."""
    is_near = np.zeros(len(views), bool)
    for point in truth["views"]:
        distances_mm = compute_distances(views, pd.DataFrame([point]))[:, 0]
        radius_mm = max(truth["rounded_mm"] / 2, _MIN_NEARBY_MM)
        is_near |= (views["scan"] == point["scan"]) & (distances_mm <= radius_mm)
    for scan, number in truth["slice_numbers"]:
        offsets = (views["slice_number"].astype(float) - number).abs()
        is_near |= (views["scan"] == scan) & (offsets <= NEAR_SLICES)
    if not truth["views"] and not truth["slice_numbers"] and truth["segment"]:
        is_near |= views["segment"] == truth["segment"]
    return views[is_near].sort_values("score", ascending=False, kind="stable")
