"""The commands train, sweep and demo.

Each imports its pipeline function late, so that `mtdist --help` does not load NumPy.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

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
)
from mtdist.errors import InputError
from mtdist.execution.executor import make_executor

TruthOption = Annotated[
    Path | None, typer.Option(metavar="CSV", help="The lesions of the listed scans.")
]
ScansOption = Annotated[
    Path | None, typer.Option(metavar="CSV", help="The scans whose truth is known.")
]
LabelsOption = Annotated[
    list[Path] | None,
    typer.Option(metavar="CSV", help="A review saved from the report. It labels only its marks."),
]
PresetOption = Annotated[
    str, typer.Option(metavar="default|paper", help="The settings to start from.")
]
SettingsOption = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Change a setting: sigma=2, polyps=30, ..."),
]
FoldsOption = Annotated[
    str | None,
    typer.Option(metavar="N|loo", help="Folds by patient; loo leaves one out.  [default: 5]"),
]
SeedOption = Annotated[
    int | None, typer.Option(metavar="N", help="For folds, examples and augmentation.")
]
MinDiameterOption = Annotated[
    float, typer.Option(metavar="MM", help="Smaller lesions are ignored.")
]


def train(
    context: typer.Context,
    cohort: CohortOption,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The model file to write.")],
    truth: TruthOption = None,
    scans: ScansOption = None,
    labels: LabelsOption = None,
    init: Annotated[
        str | None, typer.Option(metavar="FILE|starter", help="Fine-tune this model.")
    ] = None,
    implant: Annotated[
        bool, typer.Option("--implant", help="With --init: learn from implants, without labels.")
    ] = False,
    method: Annotated[
        str | None, typer.Option(metavar="svr|gpr|ann|experts|compact", help="The regressor.")
    ] = None,
    preset: PresetOption = "default",
    reduction: Annotated[
        str | None, typer.Option(metavar="pca|eigenmap", help="Reduce the regressor's inputs.")
    ] = None,
    settings: SettingsOption = None,
    folds: FoldsOption = None,
    seed: SeedOption = None,
    min_diameter_mm: MinDiameterOption = 5.0,
    json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Train a model on a cohort's scans, or fine-tune one."""
    changes = _parse_settings(settings, folds, seed)
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        make_executor(cluster).preload_modules("mtdist.pipeline.training.train")
        from mtdist.pipeline.training.train import train

        summary = train(
            cohort,
            truth,
            scans,
            out,
            init=init,
            implant=implant,
            method=method,
            preset=preset,
            reduction=reduction,
            settings=changes,
            labels=labels,
            min_diameter_mm=min_diameter_mm,
            client=cluster,
        ).attrs["summary"]
    if json:
        print_json(summary)
        return
    print(f"{out}: {summary['description']}")
    print(f"Held out in {summary['folds']} folds by patient, threshold {summary['threshold']:.3g}:")
    _print_steps(summary["steps"], summary["lesions"], summary["scans"])
    if implant:
        print("These counts include implants, and count any unlabeled polyp as a false mark.")
    print("The threshold was set on these scans: measure the model on other patients.")


def sweep(
    context: typer.Context,
    cohort: CohortOption,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Results, and the fits to resume from.")],
    truth: TruthOption = None,
    scans: ScansOption = None,
    labels: LabelsOption = None,
    grid: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME=A,B,...", help="Values to try: method=svr,gpr, sigma=1,2, ..."),
    ] = None,
    sigma_w: Annotated[
        str | None, typer.Option(metavar="A,B,...", help="Scoring widths.  [default: 0.5 to 15]")
    ] = None,
    preset: PresetOption = "default",
    settings: SettingsOption = None,
    folds: FoldsOption = None,
    seed: SeedOption = None,
    min_diameter_mm: MinDiameterOption = 5.0,
    json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Cross-validate a grid of methods and settings."""
    changes = _parse_settings(settings, folds, seed)
    axes = {name: _parse_values(text) for name, text in _parse_pairs(grid).items()}
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        make_executor(cluster).preload_modules("mtdist.pipeline.training.sweep")
        from mtdist.pipeline.training.sweep import AREAS, SIGMA_W, summarize_sweep, sweep
        from mtdist.report.sweep_plots import rank_grid_points

        dataset = sweep(
            cohort,
            truth,
            scans,
            out,
            grid=axes,
            sigma_w=SIGMA_W if sigma_w is None else _parse_values(sigma_w),
            preset=preset,
            settings=changes,
            labels=labels,
            min_diameter_mm=min_diameter_mm,
            client=cluster,
        )
    if json:
        print_json({**dataset.attrs, "results": summarize_sweep(dataset)})
        return
    best = rank_grid_points(dataset)
    table = best[list(AREAS)].to_dataframe()[["sigma_w", *AREAS]]
    table["fit_seconds"] = best["fit_seconds"].mean("fold")
    print(table.head(20).rename_axis(None).to_string(float_format="{:.3f}".format, na_rep="-"))
    if unconverged := dataset["point"][~dataset["converged"].all("fold")].to_numpy().tolist():
        print(f"Stopped at the iteration cap: {'; '.join(unconverged)}")
    print(
        f"Each point is at its best sigma_w, so its areas are optimistic. All results are in {out}"
    )


def demo(
    context: typer.Context,
    directory: Annotated[Path, typer.Argument(metavar="[DIR]", help="A new directory.")] = Path(
        "mtdist-demo"
    ),
    json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Simulate a few patients, train on some, and search the others."""
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        make_executor(cluster).preload_modules("mtdist.pipeline.training.demo")
        from mtdist.pipeline.training.demo import demo

        summary = demo(directory, cluster).attrs["summary"]
    if json:
        print_json(summary)
        return
    print(f"Model: {summary['model']}")
    print(f"On {summary['scans']} scans of other patients:")
    _print_steps(summary["steps"], summary["lesions"], summary["scans"])
    print("Before: the quadratic discriminant. After: the whole model, final classifier included.")
    print("These are phantoms, and not clinical evidence.\n")
    print(f"The top findings:  {directory / 'findings.png'}")
    print(f"The report:        {directory / 'cohort' / 'report' / 'index.html'}")
    print(
        f"FROC curves:       {directory / 'evaluation' / 'froc.png'} (first: after, second: before)"
    )


def _print_steps(steps: list[dict[str, Any]], lesions: int, scans: int) -> None:
    width = max(len(step["step"]) for step in steps)
    print(f"  {'':{width}}  {'polyps found':>18}  false marks per scan")
    for step in steps:
        found = f"{step['found']}/{lesions} ({step['found'] / lesions:.0%})"
        print(f"  {step['step']:{width}}  {found:>18}  {step['false_marks'] / scans:20.2f}")


def _parse_settings(pairs: list[str] | None, folds: str | None, seed: int | None) -> dict[str, Any]:
    settings = {name: _parse_value(text) for name, text in _parse_pairs(pairs).items()}
    if folds is not None:
        settings["folds"] = _parse_value(folds.lower())
    return settings if seed is None else settings | {"seed": seed}


def _parse_pairs(options: list[str] | None) -> dict[str, str]:
    pairs: dict[str, str] = {}
    for option in options or ():
        name, _, text = (part.strip() for part in option.partition("="))
        if not (name and text):
            raise InputError(f"a setting must have the form NAME=VALUE, got {option!r}")
        if pairs.setdefault(name.replace("-", "_"), text) != text:
            raise InputError(f"the setting {name} has two different values")
    return pairs


def _parse_values(text: str) -> list[Any]:
    return [_parse_value(part.strip()) for part in text.split(",")]


def _parse_value(text: str) -> Any:
    for number_type in (int, float):
        try:
            return number_type(text)
        except ValueError:
            pass
    return {"true": True, "false": False, "none": None}.get(text.lower(), text)
