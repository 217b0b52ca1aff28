"""`mtdist train --init`: fine-tune a model on a cohort."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from mtdist.errors import InputError
from mtdist.execution.executor import Executor
from mtdist.massive.detector import Detector
from mtdist.massive.recipes import make_recipe
from mtdist.massive.settings import with_settings
from mtdist.massive.tuning import tune_detector
from mtdist.pipeline.labelled import LabeledCandidates
from mtdist.pipeline.training.tuning_examples import collect_examples
from mtdist.storage.model.file import Model, load_model


def tune_on_cohort(
    init: Model,
    labeled: LabeledCandidates,
    has_labels: bool,
    implant: bool,
    settings: Mapping[str, Any],
    min_diameter_mm: float,
    executor: Executor,
) -> tuple[Detector, pd.DataFrame, int]:
    """Return the tuned model, the examples with their held-out scores, and the lesion count."""
    if unknown := sorted(settings.keys() - {"folds", "seed"}):
        raise InputError(f"with `init`, `settings` may have folds and seed, got {unknown[0]!r}")
    recipe, initial = with_settings(make_recipe(), settings), load_model(init)
    if initial.final_classifier is None:
        raise InputError(f"`init` must have a final classifier, got {initial.description!r}")
    if trained_ids := initial.patients.select_members(sorted(labeled.patient_ids)):
        raise InputError(
            f"`init` was trained on {len(trained_ids)} of these patients, such as "
            f"{trained_ids[0]!r}, so they cannot be held out. Start from a model of other patients"
        )
    implant_seed = recipe.seed if implant else None
    examples = collect_examples(labeled, init, implant_seed, min_diameter_mm, executor)
    table = examples.table
    detector, held_out = tune_detector(
        initial, table, examples.inputs, labeled.scans, has_labels, recipe.folds, recipe.seed
    )
    detector.patients = detector.patients.add_members(labeled.patient_ids)
    held_out["initial_marked"] = held_out["initial_score"] >= initial.threshold
    held_out["is_implant"] = table["is_implant"]
    return (
        detector,
        table.drop(columns="is_implant").join(held_out),
        labeled.lesions + examples.implant_count,
    )
