"""Conversion of the label sheets of TCIA's CT COLONOGRAPHY: `mtdist dataset tcia-ctc`."""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation.sizes import classify_size
from mtdist.pipeline.evaluation.results import attach_summary, save_results
from mtdist.schema import SEGMENTS
from mtdist.storage.tables import read_table

LARGE, MEDIUM, NO_POLYP = "10 mm and over", "6-9 mm", "no polyp"
# Patterns in a file's lowercased name, from which all but letters and digits are removed.
_SHEET_PATTERNS = {LARGE: "large10mm", MEDIUM: "6to9mm", NO_POLYP: "nopolyp"}
_DIGEST_PATTERN = "metadatadigest"
_SUFFIXES = (".xls", ".xlsx", ".csv")
_SLICE_COLUMNS = {"supine_slices": "Slice# polyp Supine", "prone_slices": "Slice# polyp Prone"}
_SEGMENT_CODES = dict(enumerate(SEGMENTS, 1))
_HISTOLOGIES = {
    **dict.fromkeys(range(1, 10), "carcinoma"),
    10: "hyperplastic",
    11: "lipoma",
    **dict.fromkeys(range(12, 17), "adenoma"),
    17: "normal",
    88: "other",
    98: "not applicable",
}
_TRUTH_COLUMNS = [
    *("patient_id", "lesion_id", "segment", "diameter_mm", "histology", "histology_code"),
]


def convert_tcia_ctc(
    sheets: str | os.PathLike[str], out: str | os.PathLike[str] | None = None
) -> pd.DataFrame:
    """Convert the three label sheets of TCIA's CT COLONOGRAPHY to truth and a patient list.

    Parameters
    ----------
    sheets : path
        The directory of the sheets, and optionally of the collection's DICOM metadata digest.
    out : path, optional
        A directory for truth.csv, patients.csv and, with the digest, series.csv.

    Returns
    -------
    pandas.DataFrame
        The truth, one row per lesion. ``attrs["summary"]`` holds the counts, the patients who are
        on several sheets, and notes.

    Raises
    ------
    InputError
        If a sheet is absent or invalid.
    """
    sheet_names: dict[str, list[str]] = defaultdict(list)
    slices: dict[tuple[str, str], list[str]] = defaultdict(list)
    lesions, inputs = [], []
    for sheet_name, pattern in _SHEET_PATTERNS.items():
        path = _find_file(sheets, pattern)
        if path is None:
            raise InputError(f"{sheets}: expected TCIA's {sheet_name!r} sheet, but found none")
        inputs.append(path)
        for row_number, row in _read_sheet(path, sheet_name).items():
            sheet_names[row["patient_id"]].append(sheet_name)
            lesions += _parse_lesions(row, f"{path}, row {row_number}")
            for name, heading in _SLICE_COLUMNS.items():
                # The supine column of one sheet starts each cell with "Pos >=10mm".
                numbers = re.findall(r"\b\d+\b", row.get(heading, ""))
                slices[row["patient_id"], name] += numbers

    truth = pd.DataFrame(lesions, columns=_TRUTH_COLUMNS).sort_values("patient_id", kind="stable")
    truth = truth.reset_index(drop=True)
    truth["lesion_id"] = truth.groupby("patient_id").cumcount() + 1
    for name in _SLICE_COLUMNS:
        truth[name] = ["/".join(slices[patient_id, name]) for patient_id in truth["patient_id"]]
    patients = pd.DataFrame({"patient_id": sorted(sheet_names)})
    patients["sheet"] = [";".join(sheet_names[name]) for name in patients["patient_id"]]
    largest_mm = truth.groupby("patient_id")["diameter_mm"].max()
    patients["max_diameter_mm"] = patients["patient_id"].map(largest_mm)
    files = {"truth.csv": truth, "patients.csv": patients}
    if digest_path := _find_file(sheets, _DIGEST_PATTERN):
        files["series.csv"] = _read_series(digest_path, patients["patient_id"])
        inputs.append(digest_path)
    if out is not None:
        save_results(out, files, inputs)
    summary = {
        "patients": len(patients),
        "patients_6_mm": (largest_mm >= 6).sum(),
        "patients_10_mm": (largest_mm >= 10).sum(),
        "lesions": len(truth),
        "series": len(files["series.csv"]) if digest_path else None,
        "duplicates": sorted(name for name, names in sheet_names.items() if len(names) > 1),
        "notes": _describe_inconsistencies(sheet_names, largest_mm),
    }
    return attach_summary(truth, summary)


def _find_file(directory: str | os.PathLike[str], pattern: str) -> Path | None:
    paths = sorted(
        path
        for path in Path(directory).glob("[!.~]*")
        if path.suffix.lower() in _SUFFIXES and pattern in re.sub(r"[\W_]", "", path.stem.lower())
    )
    if len(paths) > 1:
        raise InputError(f"{directory}: {paths[0].name} and {paths[1].name} are the same sheet")
    return paths[0] if paths else None


def _read_sheet(path: Path, sheet_name: str) -> dict[Any, dict[Any, Any]]:
    """Return a sheet's rows by number, with patient_id and the columns "1.1", "1.2", ..."""
    if sheet_name == NO_POLYP:
        return read_table(path, text=["patient_id"], bare_list=True).to_dict("index")
    table = read_table(
        path, text=["TCIA Number", *_SLICE_COLUMNS.values()], optional=_SLICE_COLUMNS.values()
    )
    table = table.rename(columns=lambda name: name.removeprefix("LESION "))
    if not {"1.1", "1.2", "1.5"} <= set(table):
        raise InputError(f"{path}: expected the lesion columns 'LESION 1.1' to '1.5'")
    return table.rename(columns={"TCIA Number": "patient_id"}).to_dict("index")


def _parse_lesions(row: dict[str, Any], location: str) -> list[dict[str, Any]]:
    """Parse a row's slots. Column N.1 is a lesion's segment, N.2 its size and N.5 its histology."""
    lesions = []
    for slot in [name.removesuffix(".1") for name in row if name.endswith(".1")]:
        cells = [row.get(f"{slot}.{field}", "") for field in (1, 2, 5)]
        if all(cell == "" or pd.isna(cell) for cell in cells[:2]):
            continue
        segment, diameter_mm, histology = (pd.to_numeric(cell, errors="coerce") for cell in cells)
        if segment not in _SEGMENT_CODES or not diameter_mm > 0:
            raise InputError(
                f"{location}: lesion {slot} must have a segment from 1 to 6 and a size above 0, "
                f"got {cells[0]!r} and {cells[1]!r}"
            )
        lesions.append(
            {
                "patient_id": row["patient_id"],
                "segment": _SEGMENT_CODES[segment],
                "diameter_mm": diameter_mm,
                "histology": _HISTOLOGIES.get(histology, ""),
                "histology_code": "" if pd.isna(histology) else f"{histology:g}",
            }
        )
    return lesions


def _read_series(path: Path, patient_ids: pd.Series) -> pd.DataFrame:
    columns = {
        "Patient Id": "patient_id",
        "Series UID": "scan_id",
        "Series Description": "series_description",
    }
    series = read_table(path, text=list(columns), optional=["Series Description"], others=False)
    series = series.rename(columns=columns).reindex(columns=list(columns.values()))
    return series[series["patient_id"].isin(patient_ids)].sort_values(["patient_id", "scan_id"])


def _describe_inconsistencies(
    sheet_names: dict[str, list[str]], largest_mm: pd.Series
) -> list[str]:
    notes = []
    for patient_id, names in sorted(sheet_names.items()):
        diameter_mm = largest_mm.get(patient_id, 0)
        size_class = str(classify_size(diameter_mm)) if diameter_mm else NO_POLYP
        if names != [size_class]:
            lesion = f"a largest lesion of {diameter_mm:g} mm" if diameter_mm else "no lesion"
            notes.append(
                f"{patient_id} is on the sheet {' and on '.join(map(repr, names))}, and is counted "
                f"once, with {lesion}."
            )
    return notes
