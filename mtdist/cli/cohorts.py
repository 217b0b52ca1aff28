"""`mtdist status`, `diff` and `remove`."""

from typing import Annotated, Any

import typer

from mtdist.cli.options import EXIT_SCAN_PROBLEMS, CohortOption, JsonOption, print_json, print_rows
from mtdist.cli.settings import ConfigOption
from mtdist.errors import InputError

# The commands import the pipeline when they run, so that `mtdist --help` does not wait for pandas.

MAX_LISTED_SCANS = 20
MAX_LISTED_MARKS = 5


def status(cohort: CohortOption, config: ConfigOption = None, as_json: JsonOption = False) -> None:
    """Show the state of a cohort's scans and of its last run."""
    from mtdist.pipeline.cohort import history
    from mtdist.storage.lease import format_lease

    statuses = history.status(cohort)
    if not as_json:
        if run := statuses.attrs["run"]:
            print("Run {run}, `{command}`, started {started}: {state}".format(**run))
        if holder := statuses.attrs["held_by"]:
            print(f"In use by {format_lease(holder)}")
        if description := statuses.attrs["model_description"]:
            print(f"Model: {description}")
        if library := statuses.attrs["library"]:
            print(f"Library: {library}")
        if (threshold := statuses.attrs["threshold"]) is not None:
            print(f"Threshold: {threshold:g}")
        for obstacle in statuses.attrs["pending_removal"]:
            print(f"A removal is pending: {obstacle}")
    print_statuses(statuses, cohort, as_json)


def print_statuses(statuses: Any, cohort: str, as_json: bool) -> None:
    """Print the result of `status` or of a run, and exit with code 1 unless it is healthy."""
    from mtdist.pipeline.cohort.history import is_healthy
    from mtdist.storage.cohort.status import count_statuses

    went_well, attrs = is_healthy(statuses), statuses.attrs
    statuses.attrs = {}  # pandas would copy them at every step
    counts = count_statuses(statuses["status"])
    mark_count = int(statuses["marks"].sum())
    source = attrs if "exams" in attrs else attrs["run"]
    exam_counts = {"exams": source["exams"], "lesions": source["lesions"]}
    columns = ["scan_id", "patient_id", "status", "marks", "reason"]
    if as_json:
        rows = statuses[[*columns, "reason_codes", "stage", "exam_id"]]
        print_json(
            {
                "went_well": went_well,
                "counts": {"scans": len(rows), **counts, "marks": mark_count},
                **exam_counts,
                **attrs,
                "scans": rows.astype(object).where(rows.notna(), None),
            }
        )
    else:
        rows, is_short = statuses[columns], len(statuses) <= MAX_LISTED_SCANS
        if not is_short:
            rows = rows[rows["status"].isin(["incomplete", "failed"])].sort_values(
                "status", kind="stable"
            )
        print_rows(rows.head(MAX_LISTED_SCANS))
        if len(rows) > MAX_LISTED_SCANS:
            print(f"... and {len(rows) - MAX_LISTED_SCANS} more in status.csv")
        _print_changes(attrs["run"] or {})
        summary = _format_counts(counts)
        if statuses["marks"].isna().all():  # "Marks: 0" would look like a result
            print(f"Scans: {summary}.")
        else:
            print(f"Scans: {summary}. Marks: {mark_count}.")
            print(f"Exams: {_format_counts(source['exams'])}. Lesions: {source['lesions']}.")
            _print_results(cohort, bool(mark_count) and is_short and "held_by" not in attrs)
    if not went_well:
        raise typer.Exit(EXIT_SCAN_PROBLEMS)


def _format_counts(counts: dict[str, int]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.items())


def _print_changes(run: dict[str, Any]) -> None:
    for title, key in (("New problems", "new_problems"), ("Earlier problems", "old_problems")):
        if counts := run.get(key):
            print(f"{title}: {_format_counts(counts)}.")
    if vanished_count := run.get("new_vanished_scans"):
        print(f"Scans whose sources have vanished since the last run: {vanished_count}.")


def _print_results(cohort: str, with_marks: bool) -> None:
    from mtdist.evaluation.sizes import format_diameter
    from mtdist.schema import POSITION_COLUMNS
    from mtdist.storage.cohort.cohort import REPORT_PAGE, Cohort
    from mtdist.storage.cohort.result_tables import FINDINGS, LESIONS

    stored_cohort = Cohort(cohort)
    if with_marks:
        findings = stored_cohort.findings()
        marks = findings[findings["marked"]].sort_values("score", ascending=False, kind="stable")
        marks = marks.drop_duplicates("lesion_id").head(MAX_LISTED_MARKS)
        marks = marks.round(dict.fromkeys(POSITION_COLUMNS, 1) | {"score": 3})
        marks["diameter_mm"] = marks["diameter_mm"].map(format_diameter)
        print("\nThe best mark of each of the best lesions:")
        print_rows(
            marks[["scan_id", "slice_number", "segment", *POSITION_COLUMNS, "diameter_mm", "score"]]
        )
        print()
    for title, name in (("Findings", FINDINGS), ("Lesions", LESIONS), ("Report", REPORT_PAGE)):
        if stored_cohort.store.get_stamp(name):
            print(f"{title}: {cohort.rstrip('/')}/{name}")


def diff(
    cohort: CohortOption,
    before: Annotated[
        int | None, typer.Argument(help="A run's number.  [default: the last but one]")
    ] = None,
    after: Annotated[int | None, typer.Argument(help="A later run.  [default: the last]")] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Show which patients gained or lost marks between two runs."""
    from mtdist.pipeline.cohort import history

    table = history.diff(cohort, before, after)
    if as_json:
        print_json({**table.attrs, "patients": table})
        return
    for side, run in table.attrs.items():
        model = f", model {run['model'][:12]}" if run["model"] else ""
        print(f"{side.title()}: run {run['run']}, `{run['command']}`, {run['started']}{model}")
    print_rows(table)
    gained, lost = (table["gained"] > 0).sum(), (table["lost"] > 0).sum()
    print(f"Patients who gained marks: {gained}. Who lost marks: {lost}.")


def remove(
    cohort: CohortOption,
    patient: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Delete all of this patient, and keep them out."),
    ] = None,
    scan: Annotated[
        list[str] | None,
        typer.Option(metavar="ID", help="Delete this scan. A run that finds it adds it anew."),
    ] = None,
    readmit: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Stop keeping this patient out.")
    ] = None,
    forget_library: Annotated[
        list[str] | None,
        typer.Option(metavar="DIR", help="Stop removals from reaching this library."),
    ] = None,
    config: ConfigOption = None,
    as_json: JsonOption = False,
) -> None:
    """Remove patients from a cohort, its runs, report and libraries."""
    if sum(map(bool, (patient, scan, readmit, forget_library))) != 1:
        raise InputError("give exactly one of `patient`, `scan`, `readmit` and `forget_library`")
    from mtdist.pipeline.cohort import removal

    document: dict[str, Any]
    if readmit:
        removal.readmit_patients(cohort, readmit)
        document, message = {"readmitted": readmit}, "The next run ingests them again."
    elif forget_library:
        removal.forget_libraries(cohort, forget_library)
        document = {"forgotten_libraries": forget_library}
        message = f"Libraries forgotten: {len(forget_library)}."
    else:
        remove_ids = removal.remove_patients if patient else removal.forget_scans
        scans = remove_ids(cohort, patient or scan or [])
        document, message = {"removed": scans}, f"Scans removed: {len(scans)}."
    if as_json:
        print_json(document)
    else:
        print(message)
