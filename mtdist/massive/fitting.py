"""Fitting and scoring of many classifiers, in tasks that any `map` function can run.

Cubes are an array (candidates, copies, size, size, size). Copy 0 is the original cube, and the
others are augmented. A lazy object may replace the array, so that each task extracts its own cubes:
it must support indexing by rows and a slice of copies, and `np.asarray`.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from math import ceil, prod
from typing import Any

import numpy as np
from sklearn.base import clone

from mtdist._numeric.threads import split_range
from mtdist.errors import InputError
from mtdist.massive.classifier import MassiveTrainingClassifier
from mtdist.massive.cross_validation import Examples
from mtdist.massive.patches import make_window_offsets
from mtdist.massive.scoring import CubeScorer

MapTasks = Callable[[Callable[[Any], Any], Sequence[Any]], Iterable[Any]]
Classifier = MassiveTrainingClassifier

CUBES_PER_TASK = 256
PATCHES_PER_BATCH = 65_536  # 45 MB
VOXELS_PER_BATCH = 40_000_000  # of the cubes of one batch
MAX_PATCHES = 250_000  # in one task
MAX_PARTIAL_SUMS = 32  # per fit; the client receives all of them


@dataclass
class FitTask:
    """One classifier and its training data.

    Parameters
    ----------
    classifier : MassiveTrainingClassifier
        Unfitted.
    cubes : array-like
        The cubes of all candidates.
    examples : Examples
        The rows of `cubes` to train on.
    """

    classifier: Classifier
    cubes: Any
    examples: Examples


def fit_classifiers(
    fit_tasks: list[FitTask], labels: np.ndarray, hard_negatives: int, map_tasks: MapTasks = map
) -> list[Classifier]:
    """Fit each classifier, then refit it with the `hard_negatives` that it scores highest."""
    rows = [fit_task.examples.rows for fit_task in fit_tasks]
    pools = [fit_task.examples.pool for fit_task in fit_tasks]
    if any(len(pool) > hard_negatives for pool in pools):
        initial_fits = _fit_all(fit_tasks, rows, labels, map_tasks)
        requests = [
            (fit, fit_task.cubes, fit_task.examples.pool)
            for fit, fit_task in zip(initial_fits, fit_tasks, strict=True)
        ]
        pools = [
            pool[np.argsort(-scores, kind="stable")[:hard_negatives]]
            for pool, scores in zip(pools, score_classifiers(requests, map_tasks), strict=True)
        ]
    return _fit_all(
        fit_tasks, [np.union1d(*pair) for pair in zip(rows, pools, strict=True)], labels, map_tasks
    )


def score_classifiers(
    requests: list[tuple[Classifier, Any, np.ndarray]], map_tasks: MapTasks = map
) -> list[np.ndarray]:
    """Return the scores of each request (classifier, cubes, rows)."""
    request_indices, tasks = [], []
    for index, (classifier, cubes, rows) in enumerate(requests):
        scorer = classifier.make_scorer().drop_fit_state()
        for start, stop in split_range(len(rows), CUBES_PER_TASK):
            request_indices.append(index)
            tasks.append((scorer, cubes[rows[start:stop], :1]))
    parts = [[np.empty(0)] for _ in requests]
    for index, scores in zip(request_indices, map_tasks(score_candidates, tasks), strict=True):
        parts[index].append(scores)
    return [np.concatenate(group) for group in parts]


def _fit_all(
    fit_tasks: list[FitTask], rows: list[np.ndarray], labels: np.ndarray, map_tasks: MapTasks
) -> list[Classifier]:
    initial_rows = [
        _select_initial_rows(*pair, labels) for pair in zip(fit_tasks, rows, strict=True)
    ]
    tasks = [
        (fit_task.classifier, fit_task.cubes[initial, :], labels[initial])
        for fit_task, initial in zip(fit_tasks, initial_rows, strict=True)
    ]
    for classifier, cubes, _ in tasks:
        count = cubes.shape[0] * _count_patches_per_row(classifier, cubes)
        if count > MAX_PATCHES and not classifier.is_solved_from_sums():
            raise InputError(
                f"the examples have {count:,} patches, and this `method` takes {MAX_PATCHES:,}; "
                "lower polyps, non_polyps or copies, raise train_step, or use the compact method"
            )
    fitted = list(map_tasks(fit_regressor, tasks))
    for classifier, fit_task, initial, all_rows in zip(
        fitted, fit_tasks, initial_rows, rows, strict=True
    ):
        if len(initial) < len(all_rows):
            size = compute_batch_size(classifier, fit_task.cubes)
            partitions = np.array_split(all_rows, min(MAX_PARTIAL_SUMS, ceil(len(all_rows) / size)))
            batches = [
                (fit_task.cubes[partition, :], labels[partition]) for partition in partitions
            ]
            sums = sum(map_tasks(partial(sum_patches, classifier), batches))
            classifier.regressor_.solve(sums)
    return fitted


def _select_initial_rows(fit_task: FitTask, rows: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Return all rows, or the subset that sets the centers of a regressor solved from sums."""
    size = compute_batch_size(fit_task.classifier, fit_task.cubes)
    if len(rows) <= size or not fit_task.classifier.is_solved_from_sums():
        return rows
    classes = [rows[labels[rows] == label] for label in (0, 1)]
    return np.sort(np.concatenate([group[:: 1 + 2 * len(group) // size] for group in classes]))


def compute_batch_size(classifier: Classifier, cubes: Any) -> int:
    """Return the number of candidates whose patches are in memory at once."""
    by_patches = PATCHES_PER_BATCH // _count_patches_per_row(classifier, cubes)
    return max(2, min(by_patches, VOXELS_PER_BATCH // prod(cubes.shape[1:])))


def _count_patches_per_row(classifier: Classifier, cubes: Any) -> int:
    return cubes.shape[1] * len(make_window_offsets(classifier.train_width, classifier.train_step))


def fit_regressor(task: tuple[Classifier, Any, np.ndarray]) -> Classifier:
    """Fit a clone of the classifier of one task (classifier, cubes, labels)."""
    classifier, cubes, labels = task
    examples = _flatten_copies(cubes, labels)
    try:
        return clone(classifier).fit(*examples)
    except ValueError as error:
        raise InputError(f"the regressor cannot be fitted: {error}") from error


def sum_patches(classifier: Classifier, batch: tuple[Any, np.ndarray]) -> Any:
    """Return the least-squares sums of one batch (cubes, labels)."""
    cubes, labels = batch
    batches = (
        _flatten_copies(cubes[start:stop, :], labels[start:stop])
        for start, stop in split_range(len(labels), compute_batch_size(classifier, cubes))
    )
    return sum(
        classifier.regressor_.accumulate(*classifier.extract_samples(*examples))
        for examples in batches
    )


def score_candidates(task: tuple[CubeScorer, Any]) -> np.ndarray:
    """Score the original cubes of one task (scorer, cubes)."""
    scorer, cubes = task
    return scorer.score_cubes(np.asarray(cubes, np.float32)[:, 0])[:, 0]


def _flatten_copies(cubes: Any, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    array = np.asarray(cubes)
    return array.reshape(-1, *array.shape[2:]), np.repeat(labels, array.shape[1])
