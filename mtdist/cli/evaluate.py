"""`mtdist roc` and `mtdist evaluate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from mtdist.cli.options import (
    JsonOption,
    KindOption,
    SchedulerFileOption,
    SchedulerOption,
    WaitOption,
    WorkersOption,
    open_cluster,
    print_json,
    print_rows,
)

ResamplesOption = Annotated[
    int, typer.Option("--bootstrap", metavar="N", help="Bootstrap resamples; 0 for none.")
]
SeedOption = Annotated[int, typer.Option(metavar="N", help="The bootstrap's seed.")]
OutOption = Annotated[
    Path | None,
    typer.Option(metavar="DIR", file_okay=False, help="Write plots and tables to this directory."),
]
Sections = dict[str, dict[str, list[str]]]  # cells by title and row name
_PATIENT_METRICS = {
    "sensitivity": "sensitivity",
    "specificity": "specificity",
    "ppv": "PPV",
    "npv": "NPV",
    "auc": "AUC",
    "matched_sensitivity": "sensitivity, lesion matched",
}
_POINT_LABELS = {
    "all marks": "at any score",
    "marked": "marked",
    "mean of rates": "mean over the rates",
}


def roc(
    context: typer.Context,
    table: Annotated[Path, typer.Argument(help="A table with one row per case.")],
    label: Annotated[str, typer.Option(metavar="COL", help="The true class, of two values.")],
    scores: Annotated[
        list[str],
        typer.Option(
            "--score", metavar="COL", help="Higher is more suspicious. Repeat to compare."
        ),
    ],
    group: Annotated[
        str | None,
        typer.Option(metavar="COL", help="The patient id.  [default: patient_id, if ids repeat]"),
    ] = None,
    positive: Annotated[
        str | None, typer.Option(metavar="VALUE", help="The positive label, unless it is 1 or yes.")
    ] = None,
    resamples: ResamplesOption = 2000,
    seed: SeedOption = 0,
    out: OutOption = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """ROC analysis of scores: areas, binormal fits and paired tests."""
    from mtdist.pipeline.evaluation import roc as analysis  # keeps `mtdist --help` fast

    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        result = analysis.roc(
            table,
            label,
            scores,
            group=group,
            positive=positive,
            resamples=resamples,
            seed=seed,
            out=out,
            client=cluster,
        )
    if as_json:
        print_json(result.attrs["summary"])
    else:
        _print_roc(result.attrs["summary"])


def evaluate(
    context: typer.Context,
    findings: Annotated[str, typer.Argument(help="Any detector's table, or a cohort.")],
    truth: Annotated[Path, typer.Option(metavar="CSV", help="The lesions.")],
    scans: Annotated[
        Path | None, typer.Option(metavar="CSV", help="The scans whose truth is known.")
    ] = None,
    patients: Annotated[
        Path | None, typer.Option(metavar="CSV", help="Or else the patients whose truth is known.")
    ] = None,
    by: Annotated[
        list[str] | None,
        typer.Option(metavar="COLUMN", help="Report each value of a truth or scan column."),
    ] = None,
    names: Annotated[
        list[str] | None,
        typer.Option("--name", metavar="NAME", help="Name the findings; repeat for --compare."),
    ] = None,
    compare: Annotated[
        str | None, typer.Option(metavar="FINDINGS", help="Other findings, for a paired test.")
    ] = None,
    min_diameter_mm: Annotated[
        float, typer.Option(metavar="MM", help="Smaller lesions and their marks are ignored.")
    ] = 6,
    min_radius_mm: Annotated[
        float, typer.Option(metavar="MM", help="A mark this close hits even a smaller lesion.")
    ] = 5,
    rates: Annotated[
        list[float] | None,
        typer.Option(
            "--rate",
            metavar="N",
            help="False marks per scan to give sensitivity at.  [default: 1/8 to 8]",
        ),
    ] = None,
    resamples: ResamplesOption = 2000,
    seed: SeedOption = 0,
    out: OutOption = None,
    as_json: JsonOption = False,
    workers: WorkersOption = None,
    scheduler: SchedulerOption = None,
    scheduler_file: SchedulerFileOption = None,
    kind: KindOption = None,
    wait: WaitOption = None,
) -> None:
    """Evaluate findings by polyp (FROC) and by patient (sensitivity, specificity, ROC)."""
    from mtdist.pipeline.evaluation import evaluate as analysis  # keeps `mtdist --help` fast

    with open_cluster(context, workers, scheduler, scheduler_file, kind, wait) as cluster:
        result = analysis.evaluate(
            findings,
            truth,
            scans,
            patients=patients,
            compare=compare,
            names=names or (),
            by=by or (),
            min_diameter_mm=min_diameter_mm,
            min_radius_mm=min_radius_mm,
            rates=rates or analysis.RATES,
            resamples=resamples,
            seed=seed,
            out=out,
            client=cluster,
        )
    if as_json:
        print_json(result.attrs["summary"])
    else:
        _print_evaluation(result.attrs["summary"])


def _print_roc(summary: dict[str, Any]) -> None:
    groups = f" in {summary['groups']} groups by {summary['group']!r}" if summary["groups"] else ""
    print(f"{summary['positives']} positives and {summary['negatives']} negatives{groups}")
    method = summary["variance"]
    rows = [["score", "AUC", f"{method} SE", "binormal Az", "Az SE", "a", "b", "FPs removed"]]
    for name, score in summary["scores"].items():
        fit, removed = score["binormal"], "false_positives_removed"
        rows.append(
            [
                name,
                _format_estimate(score["auc"], *score["auc_bootstrap_ci"]),
                _format_estimate(score["auc_se"]),
                _format_estimate(fit["az"], *fit["az_bootstrap_ci"]),
                *(_format_estimate(fit[key]) for key in ("az_se", "a", "b")),
                _format_estimate(score[removed], *score[f"{removed}_bootstrap_ci"]),
            ]
        )
    _print_table(rows)
    tests = {
        "delong_p": f"{method} p",
        "auc_bootstrap_p": "bootstrap p",
        "az_bootstrap_p": "Az bootstrap p",
    }
    if not groups:
        tests["corroc_p"] = "CORROC p"
    rows = [["comparison", "AUC difference", *tests.values()]]
    for pair in summary["comparisons"]:
        difference = _format_estimate(pair["auc_difference"], *pair["auc_bootstrap_ci"])
        rows.append(
            [
                f"{pair['first']} - {pair['second']}",
                difference,
                *(_format_p_value(pair[key]) for key in tests),
            ]
        )
    _print_table(rows)
    _print_notes(summary, "groups" if groups else "cases")


def _print_evaluation(summary: dict[str, Any]) -> None:
    paired = bool(summary["second"])
    parts = {part["name"]: part for part in (summary, summary["second"]) if part}
    marked = [_print_counts(name, part, summary) for name, part in parts.items()]
    point = "marked" if all(marked) else "all marks"
    sections = _build_sections(summary, point) | _build_patient_sections(summary)
    sections |= _build_subgroup_sections(summary, point)
    table = [["", *([*parts, "difference", "p"] if paired else ["estimate"])]]
    for title, rows in sections.items():
        table += [[title], *([f"  {name}", *cells] for name, cells in rows.items())]
    _print_table(table)
    _print_notes(summary, summary["resampled"])


def _print_counts(name: str, part: dict[str, Any], summary: dict[str, Any]) -> bool:
    """Print one detector's counts, and return whether its findings have a `marked` column."""
    prefix = f"{name} is " if summary["second"] else ""
    print(
        f"{prefix}{part['findings']}: {part['scans']} scans "
        f"({part['incomplete_scans']} incomplete; {part['failed_scans']} more failed)"
    )
    marked = {
        (row["measure"], row["by"]): row["count"] or 0
        for row in summary["estimates"]
        if (row["findings"], row["at"], row["size"]) == (name, "marked", "all")
    }
    counts = {"at any score": (part["found"], part["false_marks"])}
    if marked:
        marked_counts = marked["sensitivity", "polyp"], marked["false_marks_per_scan", "scan"]
        counts = {"marked": marked_counts, **counts}
    for label, (hit_count, false_count) in counts.items():
        print(
            f"  {label}: {hit_count} of {part['lesions']} lesions found, "
            f"with {false_count} false marks"
        )
    sizes = part["size_agreement"]
    if sizes["lesions"]:
        print(
            f"  size of {sizes['lesions']} found lesions: bias {sizes['bias_mm']:+.1f} mm, mean "
            f"absolute error {sizes['mean_absolute_error_mm']:.1f} mm, "
            f"{sizes['same_class_fraction']:.0%} in the right class"
        )
    return bool(marked)


def _build_sections(summary: dict[str, Any], point: str) -> Sections:
    """Return cells by title and row: all operating points by polyp, other metrics at `point`."""
    estimates = [row for row in summary["estimates"] if row["total"]]
    totals = {row["by"]: row["total"] for row in estimates if row["size"] == "all"}
    # A level that would only repeat the one before it is left to --json.
    is_redundant = {
        "view": totals.get("view") == totals.get("polyp"),
        "patient": summary["patients"] == summary["listed_scans"],
    }
    sections: Sections = {}
    for row in estimates:
        if (row["by"], row["size"]) == ("polyp", "all"):
            title = "sensitivity by polyp"
            name = _POINT_LABELS.get(row["at"]) or f"{row['rate']:g} false per scan"
        elif row["at"] != point or is_redundant.get(row["by"]):
            continue
        elif row["measure"] == "sensitivity":
            title = f"sensitivity, {_POINT_LABELS[point]}"
            name = f"by {row['by']}, {row['size']}".removesuffix(", all")
        else:
            title, name = f"false marks, {_POINT_LABELS[point]}", f"per {row['by']}"
        cells = sections.setdefault(title, {}).setdefault(name, [])
        if summary["second"] and row["findings"] == summary["second"]["name"] and not cells:
            cells.append("")
        cells += _format_row(row)
    return sections


def _build_patient_sections(summary: dict[str, Any]) -> Sections:
    parts = [part for part in (summary, summary["second"]) if part]
    sections: Sections = {}
    for index, first in enumerate(summary["patient_level"]):
        results = [part["patient_level"][index] for part in parts]
        differences = summary["patient_level_differences"][index : index + 1]
        rows = {"positive, negative": [f"{first['positives']}, {first['negatives']}"]}
        for key, label in _PATIENT_METRICS.items():
            rows[label] = [_format_metric(result, key) for result in results + differences]
            rows[label] += [_format_p_value(result[f"{key}_p"]) for result in differences]
        if any(part["inadequate_exams"] or part["missing_exams"] for part in parts):
            rows["indeterminate positive, negative"] = [
                f"{result['indeterminate_positives']}, {result['indeterminate_negatives']}"
                for result in results
            ]
            for key in ("sensitivity", "specificity", "auc"):
                cells = [_format_metric(result["adequate_exams"], key) for result in results]
                rows[f"{_PATIENT_METRICS[key]}, adequate exams only"] = cells
        sections[f"patients, {first['min_diameter_mm']} mm and over"] = rows
    return sections


def _build_subgroup_sections(summary: dict[str, Any], point: str) -> Sections:
    sections: Sections = {}
    for group in summary["subgroups"]:
        rows = sections.setdefault(f"by {group['column']}, {_POINT_LABELS[point]}", {})
        value = group["value"] or "(empty)"
        for row in group["estimates"]:
            if row["at"] == point and row["by"] != "patient":
                label = f"{value}: {row['measure'].replace('_', ' ')}"
                rows.setdefault(label, []).extend(_format_row(row))
        for results in (group["patient_level"] or {}).values():
            for result in results:
                for key in ("sensitivity", "specificity"):
                    label = f"{value}: patient {key}, {result['min_diameter_mm']} mm"
                    rows.setdefault(label, []).append(_format_metric(result, key))
    return sections


def _format_row(row: dict[str, Any]) -> list[str]:
    """Format a row of the estimates as one cell, or as two with a p-value."""
    cell = _format_estimate(row["value"], row["low"], row["high"])
    if row["findings"] == "difference":
        return [cell, _format_p_value(row["p"])]
    if row["count"] is not None:
        cell += f"  {row['count']}/{row['total']}"
    if row["threshold"] is not None:
        cell += f" at score {row['threshold']:.4g}"
    return [cell]


def _format_metric(result: dict[str, Any], key: str) -> str:
    return _format_estimate(result[key], *result[f"{key}_ci"])


def _format_estimate(
    value: float | None, low: float | None = None, high: float | None = None
) -> str:
    interval = "" if low is None or high is None else f" ({low:.3f} to {high:.3f})"
    return "-" if value is None else f"{value:.3f}{interval}"


def _format_p_value(value: float | None) -> str:
    if value is None:
        return "-"
    return "<0.0001" if value < 1e-4 else f"{value:.4f}"


def _print_table(rows: list[list[str]]) -> None:
    import pandas as pd  # keeps `mtdist --help` fast

    if len(rows) > 1:
        print()
        filled = [row + [""] * (len(rows[0]) - len(row)) for row in rows[1:]]
        print_rows(pd.DataFrame(filled, columns=rows[0]))


def _print_notes(summary: dict[str, Any], unit: str) -> None:
    print()
    if summary["resamples"]:
        print(f"In brackets: 95% intervals from {summary['resamples']} resamples of {unit}.")
    for note in summary["notes"]:
        print(note)
