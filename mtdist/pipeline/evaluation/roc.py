"""ROC analysis of a table: `mtdist roc`."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from itertools import combinations
from typing import Any

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.evaluation import intervals
from mtdist.evaluation.binormal import Binormal, fit_binormal
from mtdist.evaluation.paired_binormal import fit_paired_binormal
from mtdist.evaluation.resampling import compute_observed_metrics
from mtdist.evaluation.roc import auc_covariance, roc_curve
from mtdist.evaluation.roc_statistic import AUC, AZ, REMOVED, TPF, UNFITTED, RocStatistic
from mtdist.execution.executor import ClientLike
from mtdist.pipeline.bootstrap import RESAMPLES, bootstrap
from mtdist.pipeline.evaluation.results import attach_summary, save_results
from mtdist.storage.delimited import normalize_column_name
from mtdist.storage.tables import (
    TableSource,
    fill_optional_text,
    get_table_name,
    read_table,
    validate_distinct_ids,
    validate_rows,
)

# Treating the rows of one patient as independent would make every interval too narrow.
_DEFAULT_GROUP_COLUMNS = ["patient_id", "patient", "subject_id", "subject", "scan_id"]
_BAND_FPF = np.linspace(0, 1, 201)


@dataclass(frozen=True)
class _Estimates:
    """The estimates of every score column."""

    names: list[str]
    positive: np.ndarray
    scores: np.ndarray
    grouped: bool
    covariance: np.ndarray
    fits: list[Binormal]
    metrics: np.ndarray  # (column, metric), with NaN for the Az of a sample that has no fit
    samples: np.ndarray  # (resample, column, metric)
    positive_group_count: int  # the number of groups, or of cases, with a positive
    negative_group_count: int

    @property
    def min_group_count(self) -> int:
        return min(self.positive_group_count, self.negative_group_count)


def roc(
    table: TableSource,
    label: str,
    scores: str | Sequence[str],
    *,
    group: str | None = None,
    positive: str | None = None,
    resamples: int = RESAMPLES,
    seed: int = 0,
    out: str | os.PathLike[str] | None = None,
    client: ClientLike = None,
) -> pd.DataFrame:
    """Compute ROC areas with 95% intervals, binormal fits and paired tests.

    Parameters
    ----------
    table : path or pandas.DataFrame
        One row per case.
    label : str
        The column of true classes.
    scores : str or sequence of str
        The score columns. A higher score is more suspicious.
    group : str, optional
        The column of patient ids. By default it is the first of patient_id, patient, subject_id,
        subject and scan_id in which a value repeats. With "", the rows are independent.
    positive : str, optional
        The positive label, if it is not a conventional one such as 1.
    resamples : int
        The number of bootstrap resamples; 0 for none.
    seed : int
        The bootstrap's seed.
    out : path, optional
        A directory for the summary, tables and plots.
    client : Cluster or distributed.Client, optional
        Where the resamples run. By default they run on this process's threads.

    Returns
    -------
    pandas.DataFrame
        One row per score column. ``attrs["summary"]`` holds what ``mtdist roc --json`` prints,
        including the paired comparisons.

    Raises
    ------
    InputError
        If the table is invalid or holds only one class.

    Examples
    --------
    >>> cases = pd.DataFrame({"truth": [0, 0, 1, 1], "svr": [0.1, 0.4, 0.35, 0.8]})
    >>> roc(cases, "truth", "svr", resamples=0)["auc"].tolist()
    [0.75]
    """
    names = [scores] if isinstance(scores, str) else list(scores)
    groups = [group] if group else []
    if not names or len({label, *names, *groups}) < 1 + len(names) + len(groups):
        raise InputError(
            f"expected at least one score column and no column twice, got `label` {label!r}, "
            f"`scores` {names} and `group` {group!r}"
        )
    used_names = set(map(normalize_column_name, [label, *names]))
    default_groups = [
        name
        for name in _DEFAULT_GROUP_COLUMNS
        if group is None and normalize_column_name(name) not in used_names
    ]
    cases = read_table(
        table,
        text=groups or default_groups,
        numbers=names,
        labels=[label],
        optional=default_groups,
        positive=positive,
        others=False,
    )
    if group is None:
        group = _infer_group_column(table, cases, default_groups)
    truth, values = cases[label].to_numpy(bool), cases[names].to_numpy(float)
    if group:
        validate_distinct_ids(table, cases[group])
    patients = cases[group].to_numpy() if group else None
    try:
        statistic = RocStatistic(
            truth, values, patients, True, _BAND_FPF if out is not None else ()
        )
    except InputError as error:
        raise InputError(f"{get_table_name(table)}: column {label!r}: {error}") from None
    fits = [fit_binormal(truth, column) for column in values.T]
    metrics = compute_observed_metrics(statistic)
    metrics[:, AZ] = [fit.az for fit in fits]
    estimates = _Estimates(
        names,
        truth,
        values,
        grouped=bool(group),
        covariance=auc_covariance(truth, values, patients)[1],
        fits=fits,
        metrics=metrics,
        samples=bootstrap(statistic, resamples, seed, client),
        positive_group_count=int(np.count_nonzero(statistic.class_flags & 1)),
        negative_group_count=int(np.count_nonzero(statistic.class_flags & 2)),
    )
    summary: dict[str, Any] = {
        "positives": truth.sum(),
        "negatives": (~truth).sum(),
        "groups": len(statistic.class_flags) if group else None,
        "group": group or None,
        "variance": "Obuchowski" if group else "DeLong",
        "resamples": resamples,
        "seed": seed,
        "scores": {name: _summarize_score(estimates, column) for column, name in enumerate(names)},
        "comparisons": [
            _compare_scores(estimates, *pair) for pair in combinations(range(len(names)), 2)
        ],
    }
    summary["notes"] = list(_generate_notes(estimates, summary))
    areas = _flatten_records(
        [{"score": name, **result} for name, result in summary["scores"].items()]
    )
    if out is not None:
        save_results(out, _build_result_files(estimates, summary, areas), [table])
    return attach_summary(areas, summary)


def _infer_group_column(table: TableSource, cases: pd.DataFrame, names: list[str]) -> str | None:
    """Return the first of the columns `names` in which an id repeats, if there is one."""
    for name in names:
        if name in cases:
            ids = fill_optional_text(cases, name)[name]
            if ids[ids != ""].duplicated().any():
                cause = f"column {name!r} groups the rows, but is empty. Fill it, or set `group`"
                validate_rows(table, ids == "", cause)
                return name
    return None


def _summarize_score(estimates: _Estimates, column: int) -> dict[str, Any]:
    metrics, samples = estimates.metrics[column], estimates.samples[:, column]
    error, fit = (
        _to_standard_error(estimates.covariance[column, column]),
        asdict(estimates.fits[column]),
    )
    del fit["cutoffs"]
    az_error = intervals.compute_standard_error(samples[:, AZ]) if not fit["problem"] else np.nan
    interval = tuple(
        np.clip(_compute_normal_interval(metrics[AUC], error), 0, 1)
    )  # as pROC gives it
    if estimates.grouped:
        interval = intervals.compute_logit_interval(metrics[AUC], error, estimates.min_group_count)
        # The likelihood takes cases to be independent, so its standard errors are too small.
        fit |= {"a_se": np.nan, "b_se": np.nan, "az_se": float(az_error)}
    return {
        "auc": metrics[AUC],
        "auc_se": error,
        "auc_ci": interval,
        "auc_bootstrap_ci": intervals.compute_auc_interval(
            metrics[AUC], samples[:, AUC], estimates.min_group_count
        ),
        "binormal": fit
        | {
            "az_bootstrap_ci": intervals.compute_auc_interval(
                metrics[AZ], samples[:, AZ], estimates.min_group_count
            ),
            "unfitted_resamples": int(samples[:, UNFITTED].sum()),
        },
        "false_positives_removed": metrics[REMOVED],
        "false_positives_removed_bootstrap_ci": intervals.compute_proportion_interval(
            metrics[REMOVED],
            samples[:, REMOVED],
            estimates.negative_group_count,
            (~estimates.positive).sum(),
        ),
    }


def _compare_scores(estimates: _Estimates, first: int, second: int) -> dict[str, Any]:
    difference = estimates.metrics[first] - estimates.metrics[second]
    samples = estimates.samples[:, first] - estimates.samples[:, second]
    (xx, xy), (_, yy) = estimates.covariance[np.ix_([first, second], [first, second])]
    error = _to_standard_error(xx + yy - 2 * xy)
    z = float(intervals.compute_z_score(difference[AUC], error))
    result = {
        "first": estimates.names[first],
        "second": estimates.names[second],
        "auc_difference": difference[AUC],
        "delong_se": error,
        "delong_ci": _compute_normal_interval(difference[AUC], error),
        "delong_z": z,
        "delong_p": float(intervals.compute_normal_p_value(z)),
    }
    for name, metric in (("auc", AUC), ("az", AZ), ("false_positives_removed", REMOVED)):
        low, high, p = intervals.compute_paired_test(
            difference[metric], samples[:, metric], estimates.min_group_count
        )
        result[f"{name}_difference"] = difference[metric]
        result |= {f"{name}_bootstrap_ci": (low, high), f"{name}_bootstrap_p": float(p)}
    if not estimates.grouped:
        fit = fit_paired_binormal(estimates.positive, *estimates.scores[:, [first, second]].T)
        z = float(intervals.compute_z_score(fit.az[0] - fit.az[1], fit.difference_se))
        details = {key: value for key, value in asdict(fit).items() if key != "cutoffs"}
        result |= {
            "corroc_z": z,
            "corroc_p": float(intervals.compute_normal_p_value(z)),
            "corroc": details,
        }
    return result


def _to_standard_error(variance: float) -> float:
    """Return the square root of `variance`, treating rounding error as 0."""
    return 0.0 if variance < 1e-18 else float(np.sqrt(variance))


def _compute_normal_interval(value: float, error: float) -> np.ndarray:
    return value + np.array([-1, 1]) * intervals.Z * (error or np.nan)


def _generate_notes(estimates: _Estimates, summary: dict[str, Any]) -> Iterator[str]:
    if estimates.min_group_count < 10:
        unit = "groups" if estimates.grouped else "cases"
        effect = "are undefined" if estimates.min_group_count < 2 else "are imprecise"
        yield (
            f"The rarer class has {estimates.min_group_count} {unit}, so intervals and "
            f"p-values {effect}."
        )
    for (name, result), scores in zip(summary["scores"].items(), estimates.scores.T, strict=True):
        if scores.min() == scores.max():
            yield f"{name}: all scores tie, so the area is 0.5 by convention and has no interval."
        elif result["auc"] in (0, 1):
            yield (
                f"{name}: the classes are perfectly separated. A standard error of 0 does not "
                "mean certainty, and no interval is given."
            )
        if result["auc"] < 0.5:
            yield f"{name}: the area is under 0.5. A higher score is taken to be more suspicious."
        if problem := result["binormal"]["problem"]:
            yield f"{name}: there is no binormal fit, as {problem}."
        elif unfitted := result["binormal"]["unfitted_resamples"]:
            yield f"{name}: {unfitted} resamples had no binormal fit and took their empirical area."
    for result in summary["comparisons"]:
        pair = f"{result['first']} and {result['second']}"
        if result["delong_se"] == 0:
            yield f"{pair}: the difference in area has no variance, so it has no interval."
        if problem := result.get("corroc", {}).get("problem"):
            yield f"{pair}: there is no CORROC test, as {problem}."
    if len(summary["comparisons"]) > 1:
        yield "The p-values are not adjusted for the number of comparisons."


def _flatten_records(records: list[dict[str, Any]]) -> pd.DataFrame:
    """Tabulate records, with a column for each binormal value and each end of an interval."""
    rows = []
    for record in records:
        row: dict[str, Any] = {}
        for key, value in (record | record.get("binormal", {})).items():
            if key.endswith("_ci"):
                row |= {
                    f"{key.removesuffix('ci')}low": float(value[0]),
                    f"{key.removesuffix('ci')}high": float(value[1]),
                }
            elif not isinstance(value, dict):
                row[key] = value
        rows.append(row)
    return pd.DataFrame(rows)


def _build_result_files(
    estimates: _Estimates, summary: dict[str, Any], areas: pd.DataFrame
) -> dict[str, Any]:
    from mtdist.report import plots  # Matplotlib is slow to import

    curves, bands, classes = [], [], {}
    for column, (name, scores) in enumerate(zip(estimates.names, estimates.scores.T, strict=True)):
        tpf = estimates.metrics[column, TPF:]
        low, high = intervals.compute_proportion_interval(
            tpf,
            estimates.samples[:, column, TPF:],
            estimates.positive_group_count,
            estimates.positive.sum(),
        )
        bands.append(
            pd.DataFrame({"score": name, "fpf": _BAND_FPF, "tpf": tpf, "low": low, "high": high})
        )
        curves.append(roc_curve(estimates.positive, scores).assign(score=name))
        classes[name] = {
            "negative": scores[~estimates.positive],
            "positive": scores[estimates.positive],
        }
    curve, band = pd.concat(curves), pd.concat(bands)
    comparisons = _flatten_records(summary["comparisons"])
    return {
        "roc.json": summary,
        "roc_areas.csv": areas,
        "roc_comparisons.csv": comparisons.reindex(
            columns=["first", "second", *comparisons.columns[2:]]
        ),
        "roc_curves.csv": curve[["score", "threshold", "fpf", "tpf"]],
        "roc_bands.csv": band,
        "roc": plots.plot_roc(curve, band, summary["scores"]),
        "roc_scores": plots.histogram_figure(classes),
    }
