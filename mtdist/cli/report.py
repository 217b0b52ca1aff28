"""`mtdist report` and `mtdist export`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from mtdist.cli.options import (
    EXIT_SCAN_PROBLEMS,
    CohortOption,
    JsonOption,
    KindOption,
    SchedulerFileOption,
    SchedulerOption,
    WaitOption,
    WorkersOption,
    open_cluster,
    print_json,
)
from mtdist.schema import Status


def report(
    context: typer.Context,
    cohort: CohortOption,
    truth: Annotated[
        Path | None, typer.Option(metavar="CSV", help="The lesions, to show FROC and misses.")
    ] = None,
    scans: Annotated[
        Path | None, typer.Option(metavar="CSV", help="The scans whose truth is known.")
    ] = None,
    patients: Annotated[
        Path | None,
        typer.Option(metavar="CSV", help="The patients whose truth is known, in place of --scans."),
    ] = None,
    min_diameter_mm: Annotated[
        float, typer.Option(metavar="MM", help="Smaller lesions and their marks are ignored.")
    ] = 6,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Write the offline HTML report, in which marks are reviewed."""
    from mtdist.pipeline.reporting.report import write_cohort_report  # keeps `--help` fast

    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        table = write_cohort_report(
            cohort, truth, scans, patients=patients, min_diameter_mm=min_diameter_mm, client=cluster
        )
    if as_json:
        print_json({"page": table.attrs["page"], "scans": table})
    else:
        print(f"Report: {table.attrs['page']}")
    _exit_on_scan_problems(table, table["page_error"].fillna(""))


def export(
    context: typer.Context,
    cohort: CohortOption,
    out: Annotated[
        Path, typer.Option(metavar="DIR", file_okay=False, help="The output directory.")
    ],
    scan: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Only this scan; repeatable.")
    ] = None,
    format: Annotated[str, typer.Option(metavar="slicer|dicom", help="What to write.")] = "slicer",
    source: Annotated[
        list[str] | None,
        typer.Option(metavar="PATH", help="The source DICOM, for --format dicom; repeatable."),
    ] = None,
    volumes: Annotated[bool, typer.Option("--volumes", help="Also write the CT as NIfTI.")] = False,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Write marks as 3D Slicer markups, and colon masks as NIfTI, or DICOM for a PACS."""
    from mtdist.pipeline.reporting import export as exporting  # keeps `--help` fast

    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        table = exporting.export(
            cohort,
            out,
            scan or (),
            format=format,
            source=source or (),
            volumes=volumes,
            client=cluster,
        )
    if as_json:
        print_json({"scans": table})
    else:
        print(f"Scans exported to {out}: {(table['error'] == '').sum()} of {len(table)}")
    _exit_on_scan_problems(table, table["error"])


def _exit_on_scan_problems(table: Any, errors: Any) -> None:
    for scan_id, error in zip(table["scan_id"], errors, strict=True):
        if error:
            print(f"{scan_id!r} was left out: {error}", file=sys.stderr)
    if problem_count := table["status"].isin([Status.INCOMPLETE, Status.FAILED]).sum():
        print(f"Failed or incomplete scans: {problem_count} of {len(table)}", file=sys.stderr)
    if problem_count or any(errors):
        raise typer.Exit(EXIT_SCAN_PROBLEMS)
