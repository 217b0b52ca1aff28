"""The experiment of the case-adaptive paper, on any labeled table."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr

from mtdist._numeric.validation import COUNT, make_choice_rule, make_range_rule
from mtdist.adaptive.encoding import Encoding
from mtdist.adaptive.experiment import DEFAULT_KS, Experiment, split_cases
from mtdist.adaptive.priors import PRIORS
from mtdist.adaptive.tuning import PARAMETER_GRID
from mtdist.errors import InputError
from mtdist.evaluation import auc
from mtdist.evaluation.intervals import compute_auc_interval, compute_paired_test
from mtdist.evaluation.resampling import compute_observed_metrics
from mtdist.evaluation.roc_statistic import AUC, AZ, UNFITTED, RocStatistic
from mtdist.execution.executor import ClientLike, Executor, make_executor
from mtdist.pipeline.adaptation.library_table import TableCases, read_cases
from mtdist.pipeline.bootstrap import RESAMPLES, bootstrap
from mtdist.pipeline.evaluation.results import save_results
from mtdist.storage.library.table_layout import ColumnRoles
from mtdist.storage.tables import TableSource, get_table_name

BASELINES = ["LR", "LR-all"]
METRICS = {"auc": AUC, "az": AZ}  # the empirical area, and the paper's binormal area
# Wider than the cross-validation grid, so that both asymptotes show, as in the paper's Figure 4.
SWEEP_ALPHAS = (0.0001, *PARAMETER_GRID, 1000.0, 10000.0)
SWEEP_K = 100


def adapt_experiment(
    table: TableSource,
    label: str,
    *,
    ks: Sequence[int] = DEFAULT_KS,
    priors: Sequence[str] = PRIORS,
    positives: int | None = None,
    negatives: int | None = None,
    library_negatives: int | None = None,
    resamples: int = RESAMPLES,
    splits: int = 1,
    seed: int = 0,
    data_name: str | None = None,
    out: str | os.PathLike[str] | None = None,
    client: ClientLike = None,
    **roles: Any,
) -> xr.Dataset:
    """Split a table by patient, tune each prior, sweep k and alpha, and bootstrap the test set.

    Parameters
    ----------
    table : path-like or DataFrame
    label : str
        The column of labels.
    ks : sequence of int, optional
        The numbers of cases to retrieve. The default is ten values from 6 to 300.
    priors : sequence of str, optional
        The default is all five.
    positives, negatives : int, optional
        The cases of each class in the training set, and in the test set. The defaults are 75 and
        100, or a third of a smaller class.
    library_negatives : int, optional
        The negative cases in the library. The default is all that remain.
    resamples : int, default 2000
        The number of bootstrap resamples of the test patients.
    splits : int, default 1
        The number of random splits, with seeds from `seed` up. Intervals, p-values and scores are
        those of the first split.
    seed : int, default 0
    data_name : str, optional
        The name of the data in the plots. The default is the table's file name.
    out : path-like, optional
        A directory to write tables and plots to.
    client : distributed.Client or Cluster, optional
        Its workers run the values of k and the resamples.
    **roles
        The roles of the columns, as for `build_library`.

    Returns
    -------
    xarray.Dataset
        Its `run` dimension has LR and LR-all (`sweep` "none"), each prior at each k (`sweep` "k"),
        and the uniform prior at each alpha (`sweep` "alpha"). `split_auc` has every split's AUC.

    Raises
    ------
    InputError
        If a parameter or the table is invalid, or there are too few cases.
    """
    executor = make_executor(client)
    if not executor.requested:  # the kernels release the GIL, so threads suffice
        executor = make_executor(None)
    _validate_parameters(ks, priors, seed)
    COUNT.check("splits", splits)
    cases = read_cases(table, ColumnRoles(label, **roles))
    is_positive, groups = np.asarray(cases.is_positive), cases.groups
    priors = list(dict.fromkeys(priors))

    def make_split(split_seed: int) -> np.ndarray:
        try:
            sizes = positives, negatives, library_negatives
            return split_cases(is_positive, groups, split_seed, *sizes)
        except InputError as error:
            raise InputError(f"{get_table_name(table)}: {error}") from None

    parts = make_split(seed)
    ks = np.unique(np.minimum(ks, (parts == "library").sum())).tolist()
    experiment, runs, scores = _run_split(cases, parts, ks, priors, seed, executor)
    in_test = parts == "test"
    runs = runs.assign(
        **_compute_metrics(is_positive[in_test], scores, groups[in_test], resamples, seed, executor)
    )
    split_areas = [runs["auc"].tolist()]
    for split_seed in range(seed + 1, seed + splits):
        split_parts = make_split(split_seed)
        *_, split_scores = _run_split(cases, split_parts, ks, priors, split_seed, executor)
        labels = is_positive[split_parts == "test"]
        split_areas.append([auc(labels, column) for column in split_scores.T])
    if splits > 1:
        runs["split_auc_mean"] = np.mean(split_areas, axis=0)
        runs["split_auc_p10"], runs["split_auc_p90"] = np.percentile(split_areas, [10, 90], axis=0)
    dataset = xr.Dataset(
        {name: ("run", column.to_numpy()) for name, column in runs.items()}
        | {
            "part": ("row", parts),
            "label": ("row", is_positive.astype(int)),
            "case_id": ("row", cases.case_ids),
            "patient_id": ("row", groups),
            "score": (("test_row", "run"), scores),
            "split_auc": (("split", "run"), split_areas),
        },
        {"row": cases.table.index.to_numpy(), "test_row": cases.table.index[in_test].to_numpy()},
        {
            "data_name": data_name or Path(get_table_name(table)).name,
            "seed": seed,
            "resamples": resamples,
            "width": experiment.baseline.width,
            "retrieval_seconds": experiment.retrieval_seconds,
            "features": list(cases.roles.features),
        },
    )
    if out is not None:
        _write_results(dataset, out, table)
    return dataset


def tabulate_runs(dataset: xr.Dataset) -> pd.DataFrame:
    """Convert the result of `adapt_experiment` to a table.

    Parameters
    ----------
    dataset : xarray.Dataset

    Returns
    -------
    DataFrame
        One row for each run.
    """
    return _select_dimension(dataset, "run").astype({"k": "Int64"})


def _select_dimension(dataset: xr.Dataset, dimension: str) -> pd.DataFrame:
    return dataset.drop_dims(set(dataset.dims) - {dimension}).to_dataframe()


def _validate_parameters(ks: Sequence[int], priors: Sequence[str], seed: int) -> None:
    for name, values, rule in (("ks", ks, COUNT), ("priors", priors, make_choice_rule(*PRIORS))):
        if not len(values):
            raise InputError(f"`{name}` must not be empty")
        for value in values:
            rule.check(name, value)
    make_range_rule(0, np.inf, integer=True).check("seed", seed)


def _run_split(
    cases: TableCases,
    parts: np.ndarray,
    ks: list[int],
    priors: list[str],
    seed: int,
    executor: Executor,
) -> tuple[Experiment, pd.DataFrame, np.ndarray]:
    """Return the experiment, the settings of its runs, and their scores (test cases, runs)."""
    encoding = Encoding.fit(cases.table[(parts == "train") | (parts == "library")])
    features, is_positive = (
        encoding.transform(cases.table).to_numpy(),
        np.asarray(cases.is_positive),
    )
    experiment = Experiment(features, is_positive, cases.groups, parts, ks[-1], priors, seed)
    # The largest k takes longest, so it starts first.
    points_by_k = executor.map_tasks(experiment.evaluate_priors, ks[::-1])[::-1]
    runs: list[dict[str, Any]] = [
        {"sweep": "none", "method": name, "seconds": experiment.baseline_seconds, "scores": scores}
        for name, scores in zip(BASELINES, experiment.baseline_scores, strict=True)
    ]
    runs += [
        {"sweep": "k", "method": prior, "k": k, **points[index]._asdict()}
        for index, prior in enumerate(priors)
        for k, points in zip(ks, points_by_k, strict=True)
    ]
    sweep_k = min(ks, key=lambda k: abs(k - SWEEP_K))
    scores_by_alpha = experiment.sweep_alpha(sweep_k, SWEEP_ALPHAS)
    runs += [
        {"sweep": "alpha", "method": "uniform", "k": sweep_k, "alpha": alpha, "scores": scores}
        for alpha, scores in zip(SWEEP_ALPHAS, scores_by_alpha, strict=True)
    ]
    settings = pd.DataFrame(
        runs, columns=["sweep", "method", "k", "alpha", "smoothness", "seconds"]
    )
    return experiment, settings, np.column_stack([run["scores"] for run in runs])


def _compute_metrics(
    is_positive: np.ndarray,
    scores: np.ndarray,
    groups: np.ndarray,
    resamples: int,
    seed: int,
    executor: Executor,
) -> dict[str, np.ndarray]:
    """Return each run's areas, their intervals, and paired p-values against the two baselines."""
    statistic = RocStatistic(is_positive, scores, groups, binormal=True)
    observed = compute_observed_metrics(statistic)
    samples = bootstrap(statistic, resamples, seed, executor)
    patient_count = min(len(set(groups[is_positive])), len(set(groups[~is_positive])))
    columns: dict[str, np.ndarray] = {}
    for name, index in METRICS.items():
        areas, resampled = observed[:, index], samples[..., index]
        low, high = compute_auc_interval(areas, resampled, patient_count)
        columns |= {name: areas, f"{name}_low": low, f"{name}_high": high}
        for run, baseline in enumerate(("lr", "lr_all")):
            differences = areas - areas[run], resampled - resampled[:, [run]]
            columns[f"{name}_p_{baseline}"] = compute_paired_test(*differences, patient_count)[2]
    return columns | {"az_unfitted_resamples": samples[..., UNFITTED].sum(axis=0).astype(int)}


def _write_results(dataset: xr.Dataset, out: str | os.PathLike[str], table: TableSource) -> None:
    from mtdist.report.adaptive_plots import plot_experiment  # Matplotlib is slow to import

    runs, cases = tabulate_runs(dataset), _select_dimension(dataset, "row")
    exported = runs[runs["sweep"] != "alpha"]
    names = [
        run.method if run.sweep == "none" else f"{run.method} k={run.k}"
        for run in exported.itertuples()
    ]
    scores = dataset["score"].to_pandas()[exported.index].set_axis(names, axis=1)
    tables = {
        "results.csv": runs,
        "split.csv": cases.reset_index(),
        "scores.csv": cases.drop(columns="part").join(scores, how="right").reset_index(names="row"),
    }
    sizes = dataset.sizes["test_row"], dataset.sizes["split"]
    save_results(out, tables | plot_experiment(runs, dataset.attrs["data_name"], *sizes), [table])
