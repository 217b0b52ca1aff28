"""`mtdist run`, `ingest`, `detect` and `score`."""

import logging
from typing import Annotated, Any

import typer

from mtdist.cli.cohorts import print_statuses
from mtdist.cli.options import (
    CohortOption,
    JsonOption,
    KindOption,
    SchedulerFileOption,
    SchedulerOption,
    WaitOption,
    WorkersOption,
    open_cluster,
    print_json,
    print_rows,
    resolve_exclusive_options,
)
from mtdist.cli.settings import ConfigOption
from mtdist.errors import InputError
from mtdist.incremental.request import DEFAULT_TIMEOUT_SECONDS
from mtdist.pipeline.cohort import run as commands

SourcesArgument = Annotated[
    list[str] | None,
    typer.Argument(metavar="SOURCE", help="Image files, or directories of DICOM or images."),
]
ModelOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE|starter", help="A trained model.  [default: the cohort's, or the starter]"
    ),
]
LibraryOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Adapt scores with a case library.")
]
ManifestOption = Annotated[
    str | None,
    typer.Option(metavar="CSV", help="Names: path, scan_id, patient_id, position, exam_id."),
]
MasksOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Your own colon masks, each named by scan_id.")
]
CandidatesOption = Annotated[
    str | None, typer.Option(metavar="CSV", help="Your own candidates: scan_id, x_mm, y_mm, z_mm.")
]
ThresholdOption = Annotated[
    float | None, typer.Option(metavar="T", help="Mark the scores from T up. Nothing is rescored.")
]
FalseMarksOption = Annotated[
    float | None,
    typer.Option(metavar="N", help="Use the threshold that gave N false marks per held-out scan."),
]
NoLibraryOption = Annotated[bool, typer.Option("--no-library", help="Stop using a library.")]
NoMasksOption = Annotated[bool, typer.Option("--no-masks", help="Stop using your masks.")]
NoCandidatesOption = Annotated[
    bool, typer.Option("--no-candidates", help="Stop using your candidates.")
]
NoThresholdOption = Annotated[
    bool, typer.Option("--no-threshold", help="Return to the model's own threshold.")
]
ReportOption = Annotated[bool, typer.Option("--report/--no-report", help="Write the HTML report.")]
VerifyOption = Annotated[
    bool, typer.Option("--verify", help="Read every source and stored file again.")
]
TimeoutOption = Annotated[
    float, typer.Option(metavar="SECONDS", help="Fail a scan that takes longer.")
]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Print the plan and change nothing.")]
VerboseOption = Annotated[
    bool, typer.Option("--verbose", help="Log skipped files' paths, which may hold names.")
]


def run(
    context: typer.Context,
    cohort: CohortOption,
    sources: SourcesArgument = None,
    model: ModelOption = None,
    library: LibraryOption = None,
    no_library: NoLibraryOption = False,
    threshold: ThresholdOption = None,
    false_marks_per_scan: FalseMarksOption = None,
    no_threshold: NoThresholdOption = False,
    manifest: ManifestOption = None,
    masks: MasksOption = None,
    no_masks: NoMasksOption = False,
    candidates: CandidatesOption = None,
    no_candidates: NoCandidatesOption = False,
    report: ReportOption = True,
    verify: VerifyOption = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    dry_run: DryRunOption = False,
    verbose: VerboseOption = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Find polyps: run every stage that is out of date."""
    if verbose:
        logging.getLogger("mtdist").setLevel(logging.DEBUG)
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        table = commands.run(
            sources or [],
            cohort,
            client=cluster,
            model=model,
            library=_resolve_setting(context, "library", library, no_library),
            **_resolve_operating_point(context, threshold, false_marks_per_scan, no_threshold),
            manifest=manifest,
            masks=_resolve_setting(context, "masks", masks, no_masks),
            candidates=_resolve_setting(context, "candidates", candidates, no_candidates),
            report=report,
            verify=verify,
            timeout=timeout,
            dry_run=dry_run,
        )
    _print_result(table, cohort, dry_run, as_json)


def ingest(
    context: typer.Context,
    cohort: CohortOption,
    sources: SourcesArgument = None,
    manifest: ManifestOption = None,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    dry_run: DryRunOption = False,
    verbose: VerboseOption = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Store new and changed scans as OME-Zarr volumes."""
    if verbose:
        logging.getLogger("mtdist").setLevel(logging.DEBUG)
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        table = commands.ingest(
            sources or [],
            cohort,
            client=cluster,
            manifest=manifest,
            timeout=timeout,
            dry_run=dry_run,
        )
    _print_result(table, cohort, dry_run, as_json)


def detect(
    context: typer.Context,
    cohort: CohortOption,
    masks: MasksOption = None,
    no_masks: NoMasksOption = False,
    candidates: CandidatesOption = None,
    no_candidates: NoCandidatesOption = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    dry_run: DryRunOption = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Find the colon and the candidates in a cohort's volumes."""
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        table = commands.detect(
            cohort,
            client=cluster,
            masks=_resolve_setting(context, "masks", masks, no_masks),
            candidates=_resolve_setting(context, "candidates", candidates, no_candidates),
            timeout=timeout,
            dry_run=dry_run,
        )
    _print_result(table, cohort, dry_run, as_json)


def score(
    context: typer.Context,
    cohort: CohortOption,
    model: ModelOption = None,
    library: LibraryOption = None,
    no_library: NoLibraryOption = False,
    threshold: ThresholdOption = None,
    false_marks_per_scan: FalseMarksOption = None,
    no_threshold: NoThresholdOption = False,
    no_masks: NoMasksOption = False,
    no_candidates: NoCandidatesOption = False,
    timeout: TimeoutOption = DEFAULT_TIMEOUT_SECONDS,
    dry_run: DryRunOption = False,
    config: ConfigOption = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Score a cohort's candidates and write its findings."""
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        table = commands.score(
            cohort,
            client=cluster,
            model=model,
            library=_resolve_setting(context, "library", library, no_library),
            **_resolve_operating_point(context, threshold, false_marks_per_scan, no_threshold),
            masks=False if no_masks else None,
            candidates=False if no_candidates else None,
            timeout=timeout,
            dry_run=dry_run,
        )
    _print_result(table, cohort, dry_run, as_json)


def _resolve_setting(context: typer.Context, name: str, value: Any, is_reset: bool) -> Any:
    """Return False for a setting that its --no- option resets, and otherwise its value."""
    value = resolve_exclusive_options(context, {name: value}, {f"no_{name}": is_reset})[name]
    if is_reset and value is not None:
        raise InputError(f"give only one of `{name}` and `no_{name}`")
    return False if is_reset else value


def _resolve_operating_point(
    context: typer.Context, threshold: float | None, rate: float | None, is_reset: bool
) -> dict[str, Any]:
    """Return the arguments `threshold` and `false_marks_per_scan` of a run."""
    options = resolve_exclusive_options(
        context,
        {"threshold": threshold},
        {"false_marks_per_scan": rate},
        {"no_threshold": is_reset},
    )
    del options["no_threshold"]
    for name, value in options.items():
        if is_reset and value is not None:
            raise InputError(f"give only one of `{name}` and `no_threshold`")
    return options | {"threshold": False} if is_reset else options


def _print_result(table: Any, cohort: str, dry_run: bool, as_json: bool) -> None:
    if not dry_run:
        print_statuses(table, cohort, as_json)
    elif as_json:
        print_json({"up_to_date": table.attrs["up_to_date"], "plan": table})
    else:
        print_rows(table)
        print(f"Scans to do: {len(table)}. Up to date: {table.attrs['up_to_date']}.")
