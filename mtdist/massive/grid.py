"""The points of a sweep, and the trial of one point on one fold."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from typing import Any

import numpy as np

from mtdist._numeric.threads import split_range
from mtdist.errors import InputError
from mtdist.massive.fitting import CUBES_PER_TASK, FitTask, compute_batch_size, fit_classifiers
from mtdist.massive.recipes import Recipe, make_recipe
from mtdist.massive.settings import get_setting_names, with_settings

Grid = Mapping[str, Any] | Sequence[Mapping[str, Any]]

MAX_POINTS = 10_000
# These determine the folds and the survivors, which must be the same at every point.
COMMON_SETTINGS = ("folds", "seed", "shrinkage", "survivor_sensitivity", "survivors_per_scan")
_KERNEL_BY_PARAMETER = {"sigma": "gaussian", "degree": "polynomial", "a": "tanh", "b": "tanh"}


@dataclass
class GridPoint:
    """One combination of a grid's values, and its recipe."""

    choices: dict[str, Any]  # the grid's values that apply to this point
    recipe: Recipe

    @property
    def label(self) -> str:
        """The point's name in the results."""
        return " ".join(
            format_value(value) if name == "method" else f"{name}={format_value(value)}"
            for name, value in self.choices.items()
        )


def expand_grid(grid: Grid, preset: str, settings: Mapping[str, Any]) -> list[GridPoint]:
    """Return the distinct combinations of a grid's values.

    A setting that a method or kernel does not use is ignored, so a grid of `kernel` by `sigma` has
    one linear point.

    Parameters
    ----------
    grid : mapping or sequence of mappings
        The values of `method`, `reduction` and settings, by name.
    preset : str
        The preset of every recipe.
    settings : mapping
        The settings that all points share.

    Returns
    -------
    list of GridPoint

    Raises
    ------
    InputError
        If the grid is empty or too large, or a name or value is invalid.
    """
    subgrids = [grid] if isinstance(grid, Mapping) else grid
    grids = [{name: _to_list(values) for name, values in axes.items()} for axes in subgrids]
    if not 0 < (count := sum(prod(map(len, axes.values())) for axes in grids)) <= MAX_POINTS:
        raise InputError(f"`grid` must have 1 to {MAX_POINTS:,} points, got {count:,}")
    requested = {*settings, *(name for axes in grids for name in axes)}
    if "sigma_w" in requested:
        raise InputError(
            "`grid` and `settings` must not contain sigma_w; pass its values as `sigma_w`"
        )
    if common := [name for axes in grids for name in axes if name in COMMON_SETTINGS]:
        raise InputError(
            f"{common[0]} must be the same at every point; move it from `grid` to `settings`"
        )
    points: dict[str, GridPoint] = {}
    known = {"method", "reduction"}
    for axes in grids:
        for values in product(*axes.values()):
            choices = {"method": "svr"} | dict(zip(axes, values, strict=True))
            point, names = _make_point(choices, preset, settings)
            points.setdefault(point.label, point)
            known |= names
    if unknown := sorted(requested - known):
        raise InputError(
            f"no method of this sweep has a setting {unknown[0]!r}. "
            f"They have {', '.join(sorted(known))}"
        )
    return list(points.values())


def _to_list(values: Any) -> list[Any]:
    return list(values) if isinstance(values, list | tuple | range | np.ndarray) else [values]


def _make_point(
    choices: dict[str, Any], preset: str, settings: Mapping[str, Any]
) -> tuple[GridPoint, set[str]]:
    recipe = make_recipe(choices["method"], preset, choices.get("reduction"))
    names = get_setting_names(recipe)
    overrides = {name: value for name, value in {**settings, **choices}.items() if name in names}
    unused = set()
    if choices["method"] == "svr":
        kernel = overrides.get("kernel", "gaussian")
        unused = {
            name
            for name, parameter_kernel in _KERNEL_BY_PARAMETER.items()
            if parameter_kernel != kernel
        }
    used = (names - unused) | {"method"}
    if choices.get("reduction"):
        used.add("reduction")
    recipe = with_settings(recipe, {name: overrides[name] for name in overrides if name in used})
    return GridPoint({name: choices[name] for name in choices if name in used}, recipe), names


def format_value(value: Any) -> str:
    """Format a grid value on one line.

    Parameters
    ----------
    value : object
        A number, a string or an estimator.

    Returns
    -------
    str
    """
    if hasattr(value, "get_params"):
        return " ".join(value.__repr__(N_CHAR_MAX=10**6).split())
    return f"{value:.12g}" if isinstance(value, float) else str(value)


@dataclass
class Trial:
    """One grid point on one fold.

    Parameters
    ----------
    fit_task : FitTask
        Its cubes are those of its examples only.
    labels : ndarray
        The labels of those cubes.
    hard_negatives : int
        The number of hard negatives to add.
    test_cubes : array-like
        The cubes of the held-out survivors.
    """

    fit_task: FitTask
    labels: np.ndarray
    hard_negatives: int
    test_cubes: Any  # cubes


def run_trial(trial: Trial) -> dict[str, Any]:
    """Fit one trial, and compute the outputs of its held-out cubes.

    Parameters
    ----------
    trial : Trial
        The point and the fold.

    Returns
    -------
    dict
        `shell_sums`, `training_mse`, `fit_seconds` and `converged`.
    """
    fit_task, rows = trial.fit_task, trial.fit_task.examples.rows
    rows = rows[:: 1 + len(rows) // compute_batch_size(fit_task.classifier, fit_task.cubes)]
    examples = np.asarray(fit_task.cubes[rows, :])[:, 0]
    start = time.perf_counter()
    (classifier,) = fit_classifiers([fit_task], trial.labels, trial.hard_negatives)
    fit_seconds = time.perf_counter() - start
    X, y = classifier.extract_samples(examples, trial.labels[rows])
    scorer = classifier.make_scorer().drop_fit_state()
    sums = [
        scorer.compute_shell_sums(np.asarray(trial.test_cubes[start:stop, :])[:, 0])
        for start, stop in split_range(trial.test_cubes.shape[0], CUBES_PER_TASK) or [(0, 0)]
    ]
    return {
        "shell_sums": np.concatenate(sums),
        "training_mse": np.mean((np.ravel(scorer.regressor.predict(X)) - y) ** 2),
        "fit_seconds": fit_seconds,
        "converged": classifier.has_converged(),
    }
