"""A detector's findings, from a cohort or from any table, validated against the reference."""

import os
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation.matching import get_indices, validate_coordinate_system
from mtdist.pipeline.evaluation.reference import Reference, validate_id_spelling
from mtdist.schema import BOUNDS_COLUMNS
from mtdist.storage.cohort.cohort import FINDINGS, STATUS, Cohort
from mtdist.storage.file_store import FileStore
from mtdist.storage.model.file import select_training_patients
from mtdist.storage.reference_tables import normalize_segments
from mtdist.storage.tables import (
    TableSource,
    get_table_name,
    read_findings,
    read_table,
    validate_rows,
)

_SCAN_COLUMNS = ["exam_id", "position"]


@dataclass(frozen=True)
class Findings:
    """A detector's marks, with the other tables and the model if they come from a cohort."""

    name: str
    marks: pd.DataFrame
    statuses: pd.DataFrame | None = None
    model: Path | None = None
    exams: pd.DataFrame | None = None
    lesions: pd.DataFrame | None = None

    @property
    def id_table(self) -> pd.DataFrame:
        """The table that names the most scans and patients."""
        return self.marks if self.statuses is None else self.statuses

    def get_statuses(self, scans: pd.DataFrame) -> pd.Series:
        """Return the status of each of `scans`. Without `statuses`, every scan is "ok"."""
        if self.statuses is None:
            return pd.Series("ok", scans.index)
        rows = get_indices(scans["scan_id"], self.statuses["scan_id"])
        return self.statuses["status"].iloc[rows].set_axis(scans.index)

    def annotate_marks(self) -> pd.DataFrame:
        """Return the marks with what matching without coordinates uses: exam, position, segment."""
        marks = self.marks
        if "diameter_mm" not in marks:
            raise InputError(
                f"{self.name}: there is no column 'diameter_mm', which matching lesions without "
                "coordinates needs"
            )
        if "segment" in marks:
            marks = marks.assign(segment=normalize_segments(marks["segment"].astype(str)))
        if self.statuses is not None:
            scans = self.statuses.set_index("scan_id").reindex(marks["scan_id"])
            marks = marks.assign(
                **{name: scans[name].array for name in scans.filter(_SCAN_COLUMNS)}
            )
        return marks

    def validate_reference(self, reference: Reference) -> None:
        """Raise `InputError` if evaluating against `reference` would give a wrong result."""
        if self.statuses is None:
            self._validate_scan_ids(reference)
        else:
            reference.validate_cohort(self.statuses)
            self.validate_scans(reference.scans)
        validate_coordinate_system(self.marks, reference.truth, reference.truth_name, self.name)

    def validate_scans(self, scans: pd.DataFrame) -> None:
        """Raise `InputError` if one of a cohort's `scans` is unscored, or trained its model."""
        assert self.statuses is not None
        statuses = self.statuses[get_indices(self.statuses["scan_id"], scans["scan_id"]) >= 0]
        if "stage" in statuses:
            unscored = statuses[(statuses["status"] != "failed") & (statuses["stage"] != "score")]
            if len(unscored):
                raise InputError(
                    f"{self.name}: {len(unscored)} listed scans are not scored yet, such as "
                    f"{unscored['scan_id'].iloc[0]!r}. Finish `mtdist run` first"
                )
        if self.model is not None:
            patient_ids = {*statuses["patient_id"], *scans["patient_id"]} - {""}
            if trained_ids := select_training_patients(self.model, sorted(patient_ids)):
                raise InputError(
                    f"{self.name}: its model was trained on {len(trained_ids)} of the listed "
                    f"patients, such as {trained_ids[0]!r}, which would bias the result. List only "
                    "other patients, or cross-validate with `mtdist sweep`"
                )

    def _validate_scan_ids(self, reference: Reference) -> None:
        listed_ids = reference.scans["scan_id"]
        marked_ids = self.marks["scan_id"].drop_duplicates()
        truth_ids = pd.concat([reference.truth["scan_id"], reference.unlisted["scan_id"]])
        validate_id_spelling(marked_ids, listed_ids, self.name, [truth_ids.to_frame()])
        known_ids = pd.concat([listed_ids, truth_ids]).unique()
        if len(marked_ids) and (get_indices(marked_ids, known_ids) < 0).all():
            raise InputError(
                f"{self.name}: none of its scans is in the scan list. Its ids look like "
                f"{marked_ids.iloc[0]!r}, and the list's like {listed_ids.iloc[0]!r}"
            )


def open_findings(source: TableSource) -> Findings:
    """Open a cohort, a copy of a cohort's tables, or any findings table."""
    name = get_table_name(source)
    if isinstance(source, pd.DataFrame | bytes):
        # No spreadsheet has rounded a DataFrame's strings, such as those of `Cohort.findings`.
        has_text_ids = isinstance(source, pd.DataFrame) and all(
            pd.api.types.is_string_dtype(source[column])
            for column in source.columns.intersection(["scan_id", "patient_id"])
        )
        return Findings(name, read_findings(source, None if has_text_ids else ()))
    directory = FileStore(source).url.removesuffix(f"/{FINDINGS}")
    if Cohort.is_at(directory):
        cohort = Cohort(directory)
        return Findings(
            name,
            cohort.findings(),
            cohort.statuses(),
            cohort.model,
            cohort.read_exams(),
            cohort.read_lesions(),
        )
    if os.path.isfile(os.path.join(directory, STATUS)):
        return _read_copied_tables(name, Path(directory))
    if os.path.isdir(source):
        raise InputError(f"{name} is a directory, but not a cohort: expected a cohort or a table")
    return Findings(name, read_findings(source))


def _read_copied_tables(name: str, directory: Path) -> Findings:
    """Read a cohort's tables that were copied without the rest of it."""
    marks = read_findings(directory / FINDINGS, known_ids=None)
    statuses, exams, lesions = _read_statuses(directory / STATUS), None, None
    if "exam_id" in statuses and (directory / "exams.csv").is_file():
        exams = read_table(directory / "exams.csv", text=["exam_id", "status"], known_ids=None)
    if "exam_id" in statuses and (directory / "lesions.csv").is_file():
        lesions = read_table(
            directory / "lesions.csv",
            text=["exam_id"],
            numbers=["diameter_mm", "score"],
            labels=["marked"],
            known_ids=None,
        )
    return Findings(name, marks, statuses, exams=exams, lesions=lesions)


def _read_statuses(path: Path) -> pd.DataFrame:
    optional = ["patient_id", "stage", *_SCAN_COLUMNS]
    statuses = read_table(
        path, text=["scan_id", "status", *optional], optional=optional, known_ids=None
    )
    is_unknown = ~statuses["status"].isin(["ok", "incomplete", "failed", "skipped"])
    validate_rows(path, is_unknown, "the status must be ok, incomplete, failed or skipped")
    validate_rows(path, statuses.duplicated("scan_id"), "this scan is listed twice")
    for name in statuses.columns.intersection(BOUNDS_COLUMNS):
        statuses[name] = pd.to_numeric(statuses[name], errors="coerce")
    return statuses
