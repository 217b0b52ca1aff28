"""The reference standard: the scans that count, their patients and their lesions."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation.matching import get_indices, validate_truth_bounds
from mtdist.schema import BOUNDS_COLUMNS
from mtdist.storage.reference_tables import read_mixed_truth, read_patients
from mtdist.storage.tables import (
    TableSource,
    find_near_duplicates,
    get_table_name,
    read_scans,
    read_truth,
    validate_distinct_ids,
    validate_rows,
)


@dataclass(frozen=True)
class Reference:
    """The listed scans and patients, and their lesions.

    Attributes
    ----------
    scans : pandas.DataFrame
        Sorted by scan_id. `patient_id` is "" where unknown. `patient` is the row in `patients`.
    patients : pandas.DataFrame
        `patient_id`, and the other columns of a patient list. A scan with no patient id counts as
        a separate patient. A listed patient may have no scan.
    truth : pandas.DataFrame
        The lesions with coordinates, with `patient_id` and `patient`. Views of one polyp have the
        same integer in `polyp`.
    unlocated : pandas.DataFrame
        Likewise the lesions without coordinates, one row each.
    unlisted : pandas.DataFrame
        The rest of the truth.
    scans_name, truth_name : str
        The tables' names in messages.
    """

    scans: pd.DataFrame
    patients: pd.DataFrame
    truth: pd.DataFrame
    unlocated: pd.DataFrame
    unlisted: pd.DataFrame
    scans_name: str
    truth_name: str

    def validate_cohort(self, statuses: pd.DataFrame) -> None:
        """Raise if a listed scan is not in `statuses`, or a lesion is outside its scan."""
        listed = self.scans["scan_id"]
        absent = listed[get_indices(listed, statuses["scan_id"]) < 0]
        if len(absent):
            validate_id_spelling(statuses["scan_id"], listed, "the cohort")
            raise InputError(
                f"{self.scans_name}, row {absent.index[0]}: scan {absent.iloc[0]!r} is not in the "
                f"cohort, which lacks {len(absent)} of the {len(listed)} listed. A scan that was "
                "never searched cannot be counted: run it, or remove it from the list"
            )
        if set(BOUNDS_COLUMNS) <= set(statuses):
            bounded = statuses.dropna(subset=list(BOUNDS_COLUMNS))
            corners = bounded[list(BOUNDS_COLUMNS)].to_numpy(float).reshape(-1, 2, 3)
            bounds = dict(zip(bounded["scan_id"], corners, strict=True))
            validate_truth_bounds(self.truth, bounds, self.truth_name)


def read_reference(
    truth: TableSource,
    scans: TableSource | None,
    statuses: pd.DataFrame | None = None,
    others: Sequence[pd.DataFrame] = (),
    *,
    patients: TableSource | None = None,
    allow_unlocated: bool = False,
) -> Reference:
    """Read the truth and the list of scans or patients, and validate them against each other.

    Parameters
    ----------
    truth : path or pandas.DataFrame
    scans : path or pandas.DataFrame or None
        The scan list. Scans that a cohort skipped as redundant are left out.
    statuses : pandas.DataFrame, optional
        The statuses of a cohort that must hold every listed scan.
    others : sequence of pandas.DataFrame
        Further tables with scan_id. A scan's patient_id is the first that the list, `statuses`,
        `others` or the truth gives.
    patients : path or pandas.DataFrame, optional
        A patient list, in place of `scans`. It selects these patients' scans in `statuses` and
        `others`.
    allow_unlocated : bool
        Whether to accept lesions without coordinates. The caller must then use `unlocated`.

    Returns
    -------
    Reference

    Raises
    ------
    InputError
        If a table is invalid, or the tables are inconsistent.
    """
    list_source = scans if patients is None else patients
    if list_source is None or (scans is not None and patients is not None):
        raise InputError("expected exactly one of `scans` and `patients`")
    tables = [table for table in (statuses, *others) if table is not None]
    known_ids, truth_name = collect_ids(tables), get_table_name(truth)
    lesions = (read_mixed_truth if allow_unlocated else read_truth)(truth, known_ids)
    known_ids |= collect_ids([lesions])
    if patients is None:
        listed = read_scans(list_source, known_ids).sort_values("scan_id")
        patient_ids = _resolve_patient_ids(listed, [*tables, lesions])
        listed = listed.assign(patient_id=patient_ids)
    else:
        patient_list = read_patients(patients, known_ids).sort_values("patient_id")
        listed = _select_patient_scans(patient_list["patient_id"], tables, list_source)
    validate_id_spelling(lesions["scan_id"], listed["scan_id"], truth_name, tables)
    lesions, listed = _drop_skipped_scans(truth, lesions, listed, tables)
    if patients is None:
        patient_ids = listed["patient_id"].to_numpy(object)
        listed = listed.assign(patient=_encode_keys(patient_ids, patient_ids == ""))
        patient_list = listed.drop_duplicates("patient").sort_values("patient")[["patient_id"]]
    else:
        listed["patient"] = get_indices(listed["patient_id"], patient_list["patient_id"])
    patient_list = patient_list.reset_index(drop=True)

    # A lesion in an unlisted scan still belongs to a patient whose whole truth is known.
    has_scan = get_indices(lesions["scan_id"], listed["scan_id"]) >= 0
    uses_patient = ~has_scan & ((lesions["scan_id"] == "") | (patients is not None))
    named = patient_list["patient_id"][patient_list["patient_id"] != ""]
    if uses_patient.any():
        validate_id_spelling(lesions["patient_id"][uses_patient], named, truth_name, tables)
    by_scan = listed.set_index("scan_id")["patient"].reindex(lesions["scan_id"])
    by_patient = pd.Series(named.index, named).reindex(lesions["patient_id"])
    patient = np.where(uses_patient, by_patient, by_scan).astype(float)
    is_listed = ~np.isnan(patient)
    lesions, unlisted = lesions[is_listed], lesions[~is_listed]
    patient = patient[is_listed].astype(int)
    if not is_listed.any() and (unlisted["scan_id"] == "").any():
        raise InputError(
            f"{truth_name}: none of its patients, such as {unlisted['patient_id'].iloc[0]!r}, is "
            f"listed in {get_table_name(list_source)}. Its lesions need matching patient ids"
        )

    validate_distinct_ids(truth, lesions["lesion_id"], patient)
    codes, lesion_ids = pd.factorize(lesions["lesion_id"])
    polyp = _encode_keys(patient * len(lesion_ids) + codes, (lesions["lesion_id"] == "").to_numpy())
    lesions = lesions.assign(
        patient_id=patient_list["patient_id"].to_numpy()[patient], patient=patient, polyp=polyp
    )
    located = lesions[lesions["x_mm"].notna()]
    unlocated = _merge_unlocated_views(truth, lesions[~lesions["polyp"].isin(located["polyp"])])
    reference = Reference(
        listed, patient_list, located, unlocated, unlisted, get_table_name(list_source), truth_name
    )
    if statuses is not None:
        reference.validate_cohort(statuses)
    return reference


def _resolve_patient_ids(listed: pd.DataFrame, tables: Sequence[pd.DataFrame]) -> np.ndarray:
    """Return each listed scan's patient id, from the list or the first table that gives one."""
    patient_ids = listed["patient_id"].to_numpy(object).copy()
    for table in tables:
        if "patient_id" in table and (patient_ids == "").any():
            rows = table.loc[table["patient_id"] != "", ["scan_id", "patient_id"]]
            rows = rows.drop_duplicates("scan_id")
            indices = get_indices(listed["scan_id"], rows["scan_id"])
            is_filled = (patient_ids == "") & (indices >= 0)
            patient_ids[is_filled] = rows["patient_id"].to_numpy()[indices[is_filled]]
    return patient_ids


def _select_patient_scans(
    patient_ids: pd.Series, tables: Sequence[pd.DataFrame], source: TableSource
) -> pd.DataFrame:
    """Return the scans of the listed patients that any of `tables` holds."""
    if not all("patient_id" in table for table in tables):
        raise InputError("`patients` needs findings with a patient_id column; or give `scans`")
    scans = pd.concat([table[["scan_id", "patient_id"]] for table in tables], ignore_index=True)
    scans = scans.drop_duplicates("scan_id").sort_values("scan_id", ignore_index=True)
    validate_id_spelling(scans["patient_id"], patient_ids, "the findings")
    scans = scans[scans["patient_id"].isin(patient_ids)]
    if scans.empty:
        raise InputError(
            f"{get_table_name(source)}: the findings hold none of its patients, such as "
            f"{patient_ids.iloc[0]!r}"
        )
    return scans


def _drop_skipped_scans(
    truth: TableSource, lesions: pd.DataFrame, listed: pd.DataFrame, tables: Sequence[pd.DataFrame]
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Remove redundant reconstructions, whose lesions must be listed for the searched one too."""
    for statuses in tables:
        if "status" not in statuses or not (statuses["status"] == "skipped").any():
            continue
        statuses = statuses[statuses["scan_id"].isin(listed["scan_id"])]
        is_skipped = statuses["status"] == "skipped"
        keys = statuses.filter(["patient_id", "exam_id", "position"]).agg(tuple, axis=1)
        annotated_keys = set(keys[~is_skipped & statuses["scan_id"].isin(lesions["scan_id"])])
        skipped_ids = statuses["scan_id"][is_skipped]
        validate_rows(
            truth,
            lesions["scan_id"].isin(skipped_ids[~keys.isin(annotated_keys)]),
            "the cohort skipped this scan as a redundant reconstruction. Give the scan_id of the "
            "one that it searched, which status.csv names",
        )
        lesions = lesions[~lesions["scan_id"].isin(skipped_ids)]
        listed = listed[~listed["scan_id"].isin(skipped_ids)]
    if listed.empty:
        raise InputError("every listed scan was skipped as a redundant reconstruction")
    return lesions, listed


def _merge_unlocated_views(truth: TableSource, lesions: pd.DataFrame) -> pd.DataFrame:
    """Merge the rows of each polyp, which gets their largest diameter and all their slices."""
    if lesions.empty:
        return lesions.assign(segment="", slices=None)
    lacks_patient = lesions["patient_id"] == ""
    validate_rows(truth, lacks_patient, "a lesion without coordinates needs a patient_id")
    slices = {polyp: sum(rows, ()) for polyp, rows in lesions.groupby("polyp")["slices"]}
    largest = lesions.sort_values("diameter_mm", ascending=False).drop_duplicates("polyp")
    return largest.assign(slices=largest["polyp"].map(slices.get)).sort_index()


def validate_id_spelling(
    ids: pd.Series, listed_ids: pd.Series, name: str, tables: Sequence[pd.DataFrame] = ()
) -> None:
    """Raise if an unlisted id resembles a listed id that `ids` lacks, as 7 resembles 007.

    Its rows would otherwise be dropped. Two ids that one of `tables` holds are distinct.
    """
    listed_set = set(listed_ids.tolist())
    for unlisted_id, listed_id in find_near_duplicates(ids.unique().tolist(), listed_set):
        pair = [unlisted_id, listed_id]
        if unlisted_id in listed_set or any(
            pd.Series(pair).isin(table[ids.name]).all() for table in tables
        ):
            continue
        kind = str(ids.name).removesuffix("_id")
        raise InputError(
            f"{name}: {kind} {unlisted_id!r} is not in the {kind} list, but {listed_id!r} is. Ids "
            "are text and must match. A spreadsheet drops leading zeros unless the column is text"
        )


def collect_ids(tables: Iterable[pd.DataFrame]) -> set[str]:
    """Return every scan id and patient id of `tables`."""
    return {
        value
        for table in tables
        for column in table.columns.intersection(["scan_id", "patient_id"])
        for value in table[column].unique().tolist()
    }


def _encode_keys(keys: np.ndarray, is_singleton: np.ndarray) -> np.ndarray:
    """Encode distinct keys as 0, 1, ..., with a further code for each singleton row."""
    codes = np.empty(len(keys), int)
    codes[~is_singleton], distinct = pd.factorize(keys[~is_singleton])
    codes[is_singleton] = len(distinct) + np.arange(is_singleton.sum())
    return codes
