"""`mtdist adapt`: predictions, and the paper's experiment.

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

app = typer.Typer(
    help="Case-adaptive classification of any feature table.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

TableArgument = Annotated[Path, typer.Argument(metavar="TABLE", help="A row for each case.")]
SeedOption = Annotated[int, typer.Option(min=0)]
_PRIORS = "uniform|varying|hessian|retrain|none"
_CROSS_VALIDATED_HELP = "[default: cross-validated]"


@app.command("predict")
def predict_table(
    context: typer.Context,
    table: TableArgument,
    library: Annotated[
        str, typer.Option(metavar="DIR", help="Known cases, from `mtdist library build`.")
    ],
    train: Annotated[
        Path | None,
        typer.Option(
            metavar="TABLE", help="The baseline's training cases.  [default: the library]"
        ),
    ] = None,
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="[default: standard output]")
    ] = None,
    k: Annotated[int, typer.Option(min=1, help="Cases to retrieve for each row.")] = 100,
    prior: Annotated[str, typer.Option(metavar=_PRIORS)] = "uniform",
    alpha: Annotated[float | None, typer.Option(help=_CROSS_VALIDATED_HELP)] = None,
    smoothness: Annotated[float | None, typer.Option(help=_CROSS_VALIDATED_HELP)] = None,
    similar: Annotated[int, typer.Option(min=0, help="Retrieved cases to list.")] = 5,
    new_patients: Annotated[
        bool,
        typer.Option(
            "--new-patients", help="No row's patient is in the library, so TABLE needs no ids."
        ),
    ] = False,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Classify each row with its most similar known cases."""
    from mtdist.pipeline.adaptation.predict import adapt_predict
    from mtdist.storage.tables import encode_table

    settings = select_set_options(
        k=k, prior=prior, alpha=alpha, smoothness=smoothness, random_state=seed
    )
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        predictions = adapt_predict(
            table, library, train, out, similar, cluster, new_patients=new_patients, **settings
        )
    resolved_settings = predictions.attrs
    typer.echo(
        ", ".join(f"{name} {_format_value(value)}" for name, value in resolved_settings.items()),
        err=True,
    )
    if as_json:
        print_json(resolved_settings | {"predictions": predictions})
    elif out is None:
        typer.echo(encode_table(predictions), nl=False)


@app.command("experiment")
def run_experiment(
    context: typer.Context,
    table: TableArgument,
    label: Annotated[str, typer.Option(metavar="COL", help="The column of known labels.")],
    positive: columns.Positive = None,
    negative: columns.Negative = None,
    group: columns.Group = None,
    case: columns.Case = None,
    features: columns.Features = None,
    ignore: columns.Ignore = None,
    text: columns.Text = None,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Write tables and plots here.")
    ] = None,
    ks: Annotated[
        list[int] | None,
        typer.Option("--k", min=1, help="Repeatable.  [default: ten from 6 to 300]"),
    ] = None,
    priors: Annotated[
        list[str] | None,
        typer.Option("--prior", metavar=_PRIORS, help="Repeatable.  [default: all]"),
    ] = None,
    positives: Annotated[
        int | None, typer.Option(min=2, help="Per training and test set.  [default: 75]")
    ] = None,
    negatives: Annotated[
        int | None, typer.Option(min=2, help="Per training and test set.  [default: 100]")
    ] = None,
    library_negatives: Annotated[
        int | None, typer.Option(min=2, help="Negative cases in the library.  [default: all]")
    ] = None,
    resamples: Annotated[
        int, typer.Option("--bootstrap", min=0, help="Resamples of the test set.")
    ] = 2000,
    splits: Annotated[int, typer.Option(min=1, help="Random splits to average the AUC over.")] = 1,
    seed: SeedOption = 0,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Run the paper's experiment, sweeping k and alpha."""
    from mtdist.pipeline.adaptation.experiment import adapt_experiment, tabulate_runs

    options = select_set_options(
        positive=positive,
        negative=negative,
        group=group,
        case=case,
        features=features,
        ignore=ignore,
        text=text,
        ks=ks,
        priors=priors,
        positives=positives,
        negatives=negatives,
        library_negatives=library_negatives,
        out=out,
    )
    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        result = adapt_experiment(
            table, label, resamples=resamples, splits=splits, seed=seed, client=cluster, **options
        )
    runs, labels = tabulate_runs(result), result["label"].to_series().groupby(result["part"].values)
    split = {
        part: {"positives": int(members.sum()), "negatives": int((1 - members).sum())}
        for part, members in labels
    }
    if as_json:
        print_json(result.attrs | {"split": split, "runs": runs})
        return
    for part, counts in split.items():
        print("{}: {positives:,} positive and {negatives:,} negative cases".format(part, **counts))
    by_k = runs[runs["sweep"] == "k"]
    column = "split_auc_mean" if splits > 1 else "auc"
    areas = by_k.pivot(index="k", columns="method", values=column)[by_k["method"].unique()]
    print(f"\nMean test AUC of {splits} splits" if splits > 1 else "\nTest AUC")
    print(areas.reset_index().to_string(index=False, float_format=_format_value))
    sweep_k = runs["k"].iloc[-1]
    summary = runs[(runs["sweep"] == "none") | runs.index.isin(by_k.index[by_k["k"] == sweep_k])]
    names = ["method", "alpha", "auc", "auc_low", "auc_high", "az", "auc_p_lr", "auc_p_lr_all"]
    print(f"\nAt k = {sweep_k} in the first split, with 95% intervals and paired p-values")
    print(summary[names].to_string(index=False, float_format=_format_value, na_rep=""))


def _format_value(value: Any) -> str:
    return f"{value:.4g}" if isinstance(value, float) else str(value)
