"""`mtdist sweep`: massive training at every point of a grid, cross-validated by patient."""

import io
import logging
import os
import zipfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

import joblib
import numpy as np
import pandas as pd
import xarray as xr

from mtdist import __version__
from mtdist.errors import InputError
from mtdist.evaluation import auc, false_positives_removed
from mtdist.evaluation.binormal import fit_binormal
from mtdist.execution.cluster import ClusterError
from mtdist.execution.executor import ClientLike, TaskFailure, make_executor
from mtdist.massive.cross_validation import CrossValidation, Examples
from mtdist.massive.fitting import FitTask
from mtdist.massive.grid import Grid, GridPoint, Trial, expand_grid, format_value, run_trial
from mtdist.massive.labels import MIN_DIAMETER_MM
from mtdist.massive.patches import compute_weighted_means
from mtdist.pipeline.cohort_cubes import CohortCubes
from mtdist.pipeline.labelled import LabeledCandidates, Reviews, label_cohort
from mtdist.pipeline.training.train import CANDIDATE_COLUMNS
from mtdist.storage.atomic import write_atomically
from mtdist.storage.cohort.cohort import Location
from mtdist.storage.tables import TableSource, write_table

log = logging.getLogger("mtdist")

VERSION = 1  # of what a trial stores
SIGMA_W = (0.5, 1, 1.5, 2, 2.7, 3.3, 4, 5, 7, 10, 15)
FIT_METRICS = ("training_mse", "fit_seconds", "converged")
AREAS = ("auc", "az", "false_positives_removed")
MAX_SCORES = 2**27
RESULT_FILES = ("sweep.nc", "sweep.csv", "points.png", "points.svg", "sigma_w.png", "sigma_w.svg")

Job = tuple[int, int]  # a point's index, and a fold


def sweep(
    cohort: Location,
    truth: TableSource | None = None,
    scans: TableSource | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    grid: Grid,
    sigma_w: Sequence[float] = SIGMA_W,
    preset: str = "default",
    settings: Mapping[str, Any] | None = None,
    labels: Reviews = None,
    min_diameter_mm: float = MIN_DIAMETER_MM,
    client: ClientLike = None,
) -> xr.Dataset:
    """Cross-validate massive training at every point of a grid of methods and settings.

    Parameters
    ----------
    cohort : path-like or str
        The cohort's directory or URL. Its labeled scans must have been searched.
    truth, scans : path-like or DataFrame, optional
        The lesions, and the list of scans whose lesions are all known.
    out : path-like, optional
        A directory for the results. Finished fits are stored there, and later calls reuse them.
    grid : mapping or sequence of mappings
        Lists of values by name. A name is `method`, `reduction` or a setting.
    sigma_w : sequence of float, optional
        The scoring widths. They need no additional fits.
    preset : {"default", "paper"}, default "default"
        The settings to start from.
    settings : mapping, optional
        Changes to the preset at every point.
    labels : path-like, DataFrame or a sequence of them, optional
        Reviews saved from the report. A review labels only its own candidates, and overrides the
        truth for them.
    min_diameter_mm : float, default 5.0
        Candidates on smaller lesions are not used.
    client : Cluster or distributed.Client, optional
        Where the tasks run. The default is this process.

    Returns
    -------
    xarray.Dataset
        The held-out `score` of the discriminant's survivors and its areas, by `point` and
        `sigma_w`.

    Raises
    ------
    InputError
        If a parameter or a table is invalid, or `out` has other files with the results' names.

    Examples
    --------
    >>> sweep("study", "truth.csv", "scans.csv", grid={"sigma": [1, 2]})  # doctest: +SKIP
    """
    points, widths = expand_grid(grid, preset, settings or {}), _validate_widths(sigma_w)
    if out:
        _validate_output_directory(Path(out))
    labeled = label_cohort(cohort, truth, scans, labels, min_diameter_mm)
    table = labeled.table
    cv = CrossValidation(points[0].recipe, table, table["label"], table["patient_id"])
    if len(points) * len(widths) * cv.survived.sum() > MAX_SCORES:
        raise InputError(
            f"the scores of {len(points)} points of `grid` and {len(widths)} values of `sigma_w` "
            "would take over 1 GB; use fewer"
        )
    cubes, results = CohortCubes.of(labeled), _SweepResults(cv, points, widths)
    data_key = joblib.hash([VERSION, __version__, cubes.values, cv.labels, cv.folds])
    keys = [joblib.hash([data_key, point.recipe]) for point in points]

    def get_fit_path(job: Job) -> Path:
        return Path(out or "", "fits", f"{keys[job[0]]}-{job[1]}.npz")

    # Ordered by fold, so that a worker's cube cache is reused.
    all_jobs = [
        (point_index, fold) for fold in range(cv.fold_count) for point_index in range(len(points))
    ]
    jobs = [job for job in all_jobs if not (out and results.load_fit(job, get_fit_path(job)))]
    if len(jobs) < len(all_jobs):
        log.info(f"{len(all_jobs) - len(jobs)} of {len(all_jobs)} fits are done already")
    trials = list(_make_trials(cv, cubes, points, jobs))
    with closing(make_executor(client).stream_tasks(run_trial, trials, "sweeping")) as stream:
        for index, result in stream:
            if isinstance(result, TaskFailure):
                raise ClusterError(f"the fit of {points[jobs[index][0]].label} {result.reason}")
            if out:
                np.savez(content := io.BytesIO(), **result)
                write_atomically(get_fit_path(jobs[index]), content.getvalue())
            results.add_fit(jobs[index], result)

    dataset = results.to_dataset(labeled).assign_attrs(preset=preset, fits_made=len(trials))
    if out:
        _write_results(dataset, Path(out))
    return dataset


def summarize_sweep(dataset: xr.Dataset) -> pd.DataFrame:
    """Tabulate a sweep's areas.

    Parameters
    ----------
    dataset : xarray.Dataset
        The result of `sweep`.

    Returns
    -------
    pandas.DataFrame
        One row per point and `sigma_w`, with the fit metrics averaged over the folds.
    """
    summary = dataset[list(AREAS)].merge(dataset[["training_mse", "fit_seconds"]].mean("fold"))
    summary["converged"] = dataset["converged"].all("fold")
    return summary.to_dataframe(["point", "sigma_w"]).reset_index()


def _validate_output_directory(directory: Path) -> None:
    """Raise InputError if a result would replace a file that no earlier sweep wrote."""
    existing_names = [name for name in RESULT_FILES if os.path.lexists(directory / name)]
    if not existing_names:
        return
    # A sweep writes sweep.nc first, so that file identifies the directory as a sweep's.
    with (
        suppress(OSError, TypeError, ValueError),
        xr.open_dataset(directory / "sweep.nc", engine="scipy") as previous,
    ):
        if "fits_made" in previous.attrs:
            return
    raise InputError(
        f"{directory / existing_names[0]} was not written by a sweep, and would be replaced; "
        "move it, or choose another `out`"
    )


def _validate_widths(sigma_w: Sequence[float]) -> np.ndarray:
    values = np.ravel(np.asarray(sigma_w, object))
    if not len(values) or not all(
        isinstance(value, Real) and 0 < float(value) < np.inf for value in values
    ):
        raise InputError(f"`sigma_w` must be finite numbers > 0, got {values.tolist()}")
    return np.unique(values.astype(float))


def _make_trials(
    cv: CrossValidation, cubes: CohortCubes, points: list[GridPoint], jobs: list[Job]
) -> Iterator[Trial]:
    # Points with the same example counts share the selected examples and their cubes.
    examples_by_counts: dict[tuple[int, ...], tuple[Examples, np.ndarray, CohortCubes]] = {}
    held_out = [cubes[cv.get_test_rows(fold), :] for fold in range(cv.fold_count)]
    for point_index, fold in jobs:
        recipe = points[point_index].recipe
        counts = fold, recipe.polyps, recipe.non_polyps, recipe.hard_negatives
        if counts not in examples_by_counts:
            examples = cv.select_examples(fold, recipe)
            rows = np.concatenate([examples.rows, examples.pool])
            local_examples = Examples(*np.split(np.arange(len(rows)), [len(examples.rows)]))
            examples_by_counts[counts] = local_examples, cv.labels[rows], cubes[rows, :]
        (local_examples, labels, training_cubes), view = examples_by_counts[counts], recipe.views[0]
        spec = view.training_cubes
        fit_task = FitTask(
            view.classifier,
            training_cubes.seen_as(spec, recipe.copies, recipe.seed),
            local_examples,
        )
        yield Trial(fit_task, labels, recipe.hard_negatives, held_out[fold].seen_as(spec))


@dataclass
class _SweepResults:
    cv: CrossValidation
    points: list[GridPoint]
    widths: np.ndarray

    def __post_init__(self) -> None:
        self.rows = np.flatnonzero(self.cv.survived)
        self.scores = np.empty((len(self.points), len(self.widths), len(self.rows)))
        self.fit_metrics = np.empty((len(FIT_METRICS), len(self.points), self.cv.fold_count))

    def load_fit(self, job: Job, path: Path) -> bool:
        """Add a stored fit. Return False if it is missing or corrupt."""
        try:
            with path.open("rb") as content:
                self.add_fit(job, np.load(content))
        except (OSError, EOFError, KeyError, ValueError, zipfile.BadZipFile):
            return False
        return True

    def add_fit(self, job: Job, result: Mapping[str, Any]) -> None:
        """Add the result of `run_trial`."""
        point_index, fold = job
        classifier = self.points[point_index].recipe.views[0].classifier
        window = classifier.score_width, classifier.score_step
        scores = compute_weighted_means(result["shell_sums"], *window, self.widths)
        self.scores[point_index][:, self.cv.folds[self.rows] == fold] = scores.T
        self.fit_metrics[:, point_index, fold] = [result[name] for name in FIT_METRICS]

    def to_dataset(self, labeled: LabeledCandidates) -> xr.Dataset:
        """Compute the areas, and return all results."""
        candidates = labeled.table.loc[self.rows, CANDIDATE_COLUMNS].assign(
            held_out_in=self.cv.folds[self.rows], qda_score=self.cv.qda_scores[self.rows]
        )
        labels = self.cv.labels[self.rows]

        def compute_areas(scores: np.ndarray) -> list[float]:
            if not np.isfinite(scores).all():
                return [np.nan] * len(AREAS)
            az = fit_binormal(labels, scores).az
            return [auc(labels, scores), az, false_positives_removed(labels, scores)]

        measured = np.moveaxis(np.apply_along_axis(compute_areas, 2, self.scores), 2, 0)
        dataset = xr.Dataset(
            {
                "score": (("point", "sigma_w", "candidate"), self.scores),
                **{
                    name: (("point", "sigma_w"), value)
                    for name, value in zip(AREAS, measured, strict=True)
                },
                **{
                    name: (("point", "fold"), value)
                    for name, value in zip(FIT_METRICS, self.fit_metrics, strict=True)
                },
            },
            {
                "point": [point.label for point in self.points],
                "sigma_w": self.widths,
                **{name: ("point", values) for name, values in self._list_grid_coordinates()},
                **{name: ("candidate", column.to_numpy()) for name, column in candidates.items()},
            },
            {"format_version": VERSION, "scans": labeled.scans, "lesions": labeled.lesions},
        )
        return dataset.assign(converged=dataset["converged"].astype(bool))

    def _list_grid_coordinates(self) -> Iterator[tuple[str, list[Any]]]:
        """Yield each grid name and its value at each point; NaN or "" where it does not apply."""
        choices = [point.choices for point in self.points]
        for name in dict.fromkeys(name for point_choices in choices for name in point_choices):
            if all(isinstance(point_choices.get(name, 0), Real) for point_choices in choices):
                yield name, [float(point_choices.get(name, np.nan)) for point_choices in choices]
            else:
                yield name, [format_value(point_choices.get(name, "")) for point_choices in choices]


def _write_results(dataset: xr.Dataset, directory: Path) -> None:
    # Imported late: Matplotlib loads slowly, and a sweep without `out` draws nothing.
    from mtdist.report.plots import save_figure
    from mtdist.report.sweep_plots import plot_grid_points, plot_scoring_widths

    write_atomically(directory / "sweep.nc", bytes(dataset.to_netcdf(engine="scipy")))
    write_table(summarize_sweep(dataset), directory / "sweep.csv")
    save_figure(plot_grid_points(dataset), directory / "points")
    save_figure(plot_scoring_widths(dataset), directory / "sigma_w")
