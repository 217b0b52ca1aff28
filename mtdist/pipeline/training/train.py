"""`mtdist train`: a model from a cohort's labeled candidates."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import pandas as pd

from mtdist.errors import InputError
from mtdist.execution.executor import ClientLike, Executor, make_executor
from mtdist.massive import fitting
from mtdist.massive.detector import Detector
from mtdist.massive.labels import MIN_DIAMETER_MM
from mtdist.massive.patients import PatientDigests
from mtdist.massive.recipes import Recipe, make_recipe
from mtdist.massive.settings import with_settings
from mtdist.massive.training import fit_detector
from mtdist.pipeline.cohort_cubes import CohortCubes
from mtdist.pipeline.evaluation.results import attach_summary
from mtdist.pipeline.labelled import LabeledCandidates, Reviews, label_cohort
from mtdist.pipeline.training.tune import tune_on_cohort
from mtdist.pipeline.training.tuning_examples import label_cohort_as_negative
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.cohort.cohort import Location
from mtdist.storage.model.file import Model, load_model, save_model, validate_model_path
from mtdist.storage.model.objects import encode_object
from mtdist.storage.tables import TableSource

log = logging.getLogger("mtdist")

MIN_RELIABLE_POLYP_COUNT = 100
CANDIDATE_COLUMNS = ["scan_id", "patient_id", *POSITION_COLUMNS, "diameter_mm", "label"]
TUNING_COLUMNS = [
    *("fold", "score", "marked", "survived"),
    *("initial_score", "initial_marked", "is_implant", "is_suspect"),
]
_TASK_DESCRIPTIONS = {
    fitting.fit_regressor: "fitting",
    fitting.sum_patches: "summing patches",
    fitting.score_candidates: "scoring",
}


def train(
    cohort: Location,
    truth: TableSource | None = None,
    scans: TableSource | None = None,
    out: str | os.PathLike[str] | None = None,
    *,
    init: Model | None = None,
    implant: bool = False,
    method: Any = None,
    preset: str = "default",
    reduction: str | None = None,
    settings: Mapping[str, Any] | None = None,
    labels: Reviews = None,
    min_diameter_mm: float = MIN_DIAMETER_MM,
    return_model: bool = False,
    client: ClientLike = None,
) -> Any:
    """Train a model on a cohort's labeled scans, with cross-validation by patient.

    Parameters
    ----------
    cohort : path-like or str
        The cohort's directory or URL. Its labeled scans must have been searched.
    truth, scans : path-like or DataFrame, optional
        The lesions, and the list of scans whose lesions are all known.
    out : path-like, optional
        The model file to write. It may replace a model, but no other file.
    init : path-like or Detector, optional
        A model, or "starter", to fine-tune. It changes only as far as held-out patients support.
    implant : bool, default False
        With `init`, add synthetic polyps to copies of the scans in memory. If no labels are given,
        all scans are used, and their own candidates are the non-polyps.
    method : str, estimator or Recipe, optional
        "svr", "gpr", "ann", "experts", "compact", any scikit-learn regressor, or a whole recipe.
    preset : {"default", "paper"}, default "default"
        The settings to start from.
    reduction : {"pca", "eigenmap"}, optional
        Reduces the regressor's inputs.
    settings : mapping, optional
        Changes to the preset, such as ``{"folds": 3}``.
    labels : path-like, DataFrame or a sequence of them, optional
        Reviews saved from the report. A review labels only its own candidates, and overrides the
        truth for them.
    min_diameter_mm : float, default 5.0
        Candidates on smaller lesions are not used.
    return_model : bool, default False
        Whether to return the model too. `run` accepts it even if a file cannot store it.
    client : Cluster or distributed.Client, optional
        Where the tasks run. The default is this process.

    Returns
    -------
    candidates : pandas.DataFrame
        The labeled candidates with their held-out scores. ``attrs["summary"]`` has the counts that
        the command prints.
    detector : Detector
        Returned only with `return_model`.

    Raises
    ------
    InputError
        If a parameter or a table is invalid, or too few patients are labeled.

    Examples
    --------
    >>> held_out = train("study", "truth.csv", "scans.csv", "site.mtdist")  # doctest: +SKIP
    """
    if init is None and implant:
        raise InputError('`implant` requires `init`, a model file or "starter"')
    if init is not None and (method, preset, reduction) != (None, "default", None):
        raise InputError("`method`, `preset` and `reduction` do not apply with `init`")
    recipe = None if init is not None else _resolve_recipe(method, preset, reduction, settings)
    if out is not None:
        # Fail before the fit if the model could not be saved.
        validate_model_path(out)
        if recipe:
            encode_object([recipe.final, *(view.classifier.regressor for view in recipe.views)])
        elif init is not None:
            encode_object(load_model(init))
    has_labels = any(table is not None for table in (truth, scans, labels))
    if implant and not has_labels:
        labeled = label_cohort_as_negative(cohort)
    else:
        labeled = label_cohort(cohort, truth, scans, labels, min_diameter_mm)
    executor = make_executor(client)

    if recipe:
        detector, result = _fit_recipe(recipe, labeled, executor)
        lesion_count = labeled.lesions
        _warn_if_weak(result)
    else:
        assert init is not None
        detector, examples, lesion_count = tune_on_cohort(
            init, labeled, has_labels, implant, settings or {}, min_diameter_mm, executor
        )
        result = examples[CANDIDATE_COLUMNS + TUNING_COLUMNS]
    if labels is not None:
        detector.false_marks = None  # a review omits most of a scan's non-polyps
    if out is not None:
        save_model(detector, out)
    summary = _summarize_training(detector, result, labeled.scans, lesion_count)
    result = attach_summary(result, summary)
    return (result, detector) if return_model else result


def _resolve_recipe(
    method: Any, preset: str, reduction: str | None, settings: Mapping[str, Any] | None
) -> Recipe:
    if not isinstance(method, Recipe):
        recipe = make_recipe(method, preset, reduction)
    elif preset == "default" and reduction is None:
        recipe = method
    else:
        raise InputError(
            f"`preset` and `reduction` do not apply to a Recipe, got {preset!r} and {reduction!r}; "
            "pass them to make_recipe"
        )
    return with_settings(recipe, settings or {})


def _fit_recipe(
    recipe: Recipe, labeled: LabeledCandidates, executor: Executor
) -> tuple[Detector, pd.DataFrame]:
    table, cubes = labeled.table, CohortCubes.of(labeled)

    def map_tasks(function: Callable[[Any], Any], tasks: Sequence[Any]) -> list[Any]:
        return executor.map_tasks(
            function, tasks, _TASK_DESCRIPTIONS[getattr(function, "func", function)]
        )

    detector, held_out = fit_detector(
        recipe,
        table,
        table["label"],
        table["patient_id"],
        [cubes.seen_as(view.training_cubes, recipe.copies, recipe.seed) for view in recipe.views],
        map_tasks,
    )
    detector.patients = PatientDigests.of(labeled.patient_ids, detector.patients.salt)
    return detector, table[CANDIDATE_COLUMNS].join(held_out)


def _warn_if_weak(result: pd.DataFrame) -> None:
    polyps = result.loc[result["label"] == 1, "marked"]
    if len(polyps) < MIN_RELIABLE_POLYP_COUNT or polyps.mean() < 0.75:
        log.warning(
            f"This model was trained on {len(polyps)} polyps, and marks {polyps.mean():.0%} of "
            "them when they are held out. It may miss polyps that the starter model finds: "
            "compare the two on other patients, or tune the starter instead. A polyp that the "
            "truth omits counts as a non-polyp"
        )


def _summarize_training(
    detector: Detector, result: pd.DataFrame, scan_count: int, lesion_count: int
) -> dict[str, Any]:
    """Count the polyps and false marks that remain after each stage, by held-out scores."""
    is_polyp = result["label"] == 1
    steps = {"candidates": True, "discriminant": result["survived"]}
    if "initial_marked" in result:
        steps["initial model's marks"] = result["initial_marked"]
    steps["marks"] = result["marked"]
    if result["survived"].all():
        del steps["discriminant"]
    return {
        "description": detector.description,
        "threshold": detector.threshold,
        "folds": result["fold"].nunique(),
        "scans": scan_count,
        "lesions": lesion_count,
        "steps": [
            {
                "step": name,
                "found": int((is_retained & is_polyp).sum()),
                "false_marks": int((is_retained & ~is_polyp).sum()),
            }
            for name, is_retained in steps.items()
        ],
    }
