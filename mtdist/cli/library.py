"""`mtdist library`: build, add, remove and show.

The pipeline is imported inside each command, so that `mtdist --help` starts quickly.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

from mtdist.cli import table_options as columns
from mtdist.cli.options import (
    JsonOption,
    KindOption,
    SchedulerFileOption,
    SchedulerOption,
    WaitOption,
    WorkersOption,
    open_cluster,
    print_json,
)
from mtdist.cli.table_options import select_set_options
from mtdist.errors import InputError

app = typer.Typer(
    help="Manage a library of labeled cases, from a table or a cohort.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

LibraryArgument = Annotated[
    str, typer.Argument(metavar="LIBRARY", help="The library: a directory, or a URL (s3://...).")
]
TableArgument = Annotated[
    Path | None, typer.Argument(metavar="[TABLE]", help="A row for each case. Or give --cohort.")
]
SourceCohortOption = Annotated[
    str | None, typer.Option(metavar="DIR", help="Use this cohort's labeled candidates as cases.")
]
TruthOption = Annotated[Path | None, typer.Option(metavar="CSV", help="The cohort's lesions.")]
ScansOption = Annotated[
    Path | None, typer.Option(metavar="CSV", help="The scans whose truth is known.")
]
LabelsOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="CSV", help="Review labels from the report; repeatable."),
]
ModelOption = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="[default: the cohort's model, or else the starter model]"),
]


@app.command("build")
def build_cases(
    context: typer.Context,
    library: LibraryArgument,
    table: TableArgument = None,
    label: columns.Label = None,
    positive: columns.Positive = None,
    negative: columns.Negative = None,
    group: columns.Group = None,
    case: columns.Case = None,
    features: columns.Features = None,
    ignore: columns.Ignore = None,
    text: columns.Text = None,
    cohort: SourceCohortOption = None,
    truth: TruthOption = None,
    scans: ScansOption = None,
    labels: LabelsOption = None,
    model: ModelOption = None,
    replace: Annotated[
        bool, typer.Option("--replace", help="Replace an existing library.")
    ] = False,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Make a library of a table's rows, or of a cohort's candidates."""
    roles = select_set_options(
        label=label, positive=positive, negative=negative, group=group, case=case
    )
    roles |= select_set_options(features=features, ignore=ignore, text=text)
    cohort_options = select_set_options(
        cohort=cohort, truth=truth, scans=scans, labels=labels, model=model
    )
    if table and label and not cohort_options:
        from mtdist.pipeline.adaptation.library import build_library

        summary = build_library(library, table, replace=replace, **roles)
    elif cohort and not table and not roles:
        from mtdist.pipeline.adaptation.library_cohort import library_from_cohort

        with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
            summary = library_from_cohort(
                library, replace=replace, client=cluster, **cohort_options
            )
    else:
        raise InputError("expected either TABLE with `label`, or `cohort` with its truth or labels")
    _print_summary(summary, as_json)


@app.command("add")
def add_cases(
    context: typer.Context,
    library: LibraryArgument,
    table: TableArgument = None,
    cohort: SourceCohortOption = None,
    truth: TruthOption = None,
    scans: ScansOption = None,
    labels: LabelsOption = None,
    model: ModelOption = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Add a table's rows, or a cohort's candidates."""
    cohort_options = select_set_options(
        cohort=cohort, truth=truth, scans=scans, labels=labels, model=model
    )
    if table and not cohort_options:
        from mtdist.pipeline.adaptation.library import add_to_library

        summary = add_to_library(library, table)
    elif cohort and not table:
        from mtdist.pipeline.adaptation.library_cohort import library_from_cohort

        with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
            summary = library_from_cohort(library, append=True, client=cluster, **cohort_options)
    else:
        raise InputError("expected either TABLE, or `cohort` with its truth or labels")
    _print_summary(summary, as_json)


@app.command("remove")
def remove_cases(
    library: LibraryArgument,
    patients: Annotated[
        list[str] | None, typer.Option("--patient", metavar="ID", help="Repeatable.")
    ] = None,
    cases: Annotated[
        list[str] | None, typer.Option("--case", metavar="ID", help="Repeatable.")
    ] = None,
    as_json: JsonOption = False,
) -> None:
    """Delete patients' cases, or single cases, from the library's files."""
    if not patients and not cases:
        raise InputError("expected at least one id in `patients` or `cases`")
    from mtdist.pipeline.adaptation.library import remove_from_library

    removed = remove_from_library(library, patients or (), cases=cases or ())
    if as_json:
        print_json({"removed": removed})
    else:
        print(f"Cases removed: {removed['cases'].sum():,}")


@app.command("show")
def show_summary(library: LibraryArgument, as_json: JsonOption = False) -> None:
    """Summarize a library's cases and features."""
    from mtdist.pipeline.adaptation.library import show_library

    features = show_library(library)
    _print_summary(features, as_json)
    if not as_json:
        print(f"\n{features.to_string(index=False, float_format='{:.6g}'.format)}")


def _print_summary(features: Any, as_json: bool) -> None:
    metadata = features.attrs
    if as_json:
        print_json(metadata | {"features": features})
        return
    labels = ", ".join(f"{count:,} of label {label}" for label, count in metadata["labels"].items())
    print(f"{metadata['location']}\nCases: {metadata['cases']:,} ({labels or 'empty'})")
    if metadata["patients"] is not None:
        print(f"Patients: {metadata['patients']:,}")
    print(f"Features: {len(features)}\nShards: {metadata['shards']}")
    if "model" not in metadata:
        return
    print(f"Model: {metadata['model']['description']}")
    if calibration := metadata["calibration"]:
        print(
            "Leave-one-patient-out: AUC {auc:.4f} adapted, {model_auc:.4f} by the model "
            "alone; alpha {alpha:g}, threshold {threshold:.4g}".format(**calibration)
        )
    else:
        print("Not usable yet: it needs polyps and non-polyps of at least 2 patients each")
