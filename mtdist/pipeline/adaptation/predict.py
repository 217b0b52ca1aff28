"""Case-adaptive predictions for a table, with the nearest cases of each row."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy.special import expit

from mtdist.adaptive.classifier import Adaptation, CaseAdaptiveClassifier
from mtdist.adaptive.varying import MAX_VARYING_CASES
from mtdist.errors import InputError
from mtdist.execution.executor import ClientLike
from mtdist.pipeline.adaptation.library import open_library
from mtdist.pipeline.adaptation.library_table import read_matching_cases, validate_patient_spelling
from mtdist.pipeline.evaluation.results import validate_output_paths
from mtdist.storage.library.reader import Location, StoredLibrary
from mtdist.storage.library.table_layout import decode_table_layout
from mtdist.storage.tables import TableSource, get_table_name, write_table

_MAX_TRAINING_CASES = 10_000


def adapt_predict(
    table: TableSource,
    library: Location,
    train: TableSource | None = None,
    out: str | os.PathLike[str] | None = None,
    similar: int = 5,
    client: ClientLike = None,
    *,
    new_patients: bool = False,
    **settings: Any,
) -> pd.DataFrame:
    """Classify each row of a table with its nearest cases in a stored library.

    Parameters
    ----------
    table : path-like or DataFrame
        The rows to classify.
    library : path-like or str
        A library that `build_library` made.
    train : path-like or DataFrame, optional
        The baseline's training cases. The default is up to 10,000 of the library's cases.
    out : path-like, optional
        A file to write the result to.
    similar : int, default 5
        The number of nearest cases to list.
    client : distributed.Client or Cluster, optional
        Its workers search the library.
    new_patients : bool, default False
        Declare that no row's patient is in the library, so that `table` needs no id column.
    **settings
        Parameters of `CaseAdaptiveClassifier`. Here `alpha` and `smoothness` default to "cv".

    Returns
    -------
    DataFrame
        One row for each row of `table`. Its `attrs` has the classifier's settings.

    Raises
    ------
    InputError
        If a table is invalid, or lacks the column that identifies the library's patients.

    Examples
    --------
    >>> from mtdist import build_library
    >>> known = pd.DataFrame({"size_mm": np.arange(20.0), "malignant": np.arange(20) > 9})
    >>> _ = build_library("memory://prediction-library", known, "malignant")
    >>> new = pd.DataFrame({"size_mm": [3.5, 16.5]})
    >>> adapt_predict(new, "memory://prediction-library")["probability"].round().tolist()
    [0.0, 1.0]
    """
    stored = open_library(library, client)
    roles, encoding = decode_table_layout(stored.metadata, stored.store.url)
    if not len(stored):
        raise InputError(f"{stored.store.url} has no cases")
    if similar < 0:
        raise InputError(f"`similar` must be >= 0, got {similar}")
    if out is not None:
        validate_output_paths(out, [table, train])
        if Path(out).resolve().is_relative_to(stored.store.url):
            raise InputError(f"`out` must be outside the library {stored.store.url}, got {out}")
    cases = read_matching_cases(table, roles, is_labeled=False)
    id_column = roles.group or roles.case
    has_ids = id_column in (None, cases.roles.group, cases.roles.case)
    if not has_ids and not new_patients:
        raise InputError(
            f"{get_table_name(table)} has no column {id_column!r}, so a row could retrieve its own "
            "patient's cases; add that column, or set `new_patients` if none of these patients "
            "is in the library"
        )
    validate_patient_spelling(table, cases, stored)

    model = CaseAdaptiveClassifier(**{"alpha": "cv", "smoothness": "cv", **settings})
    if train is None:
        max_size = MAX_VARYING_CASES if model.prior == "varying" else _MAX_TRAINING_CASES
        rng = np.random.default_rng(model.random_state)
        sample = np.sort(rng.choice(len(stored), min(max_size, len(stored)), replace=False))
        features, labels = stored.get_cases(sample)
        training_groups = stored.column("groups", sample)
    else:
        training = read_matching_cases(train, roles, is_labeled=True)
        validate_patient_spelling(train, training, stored)
        features = encoding.transform(training.table).to_numpy()
        labels, training_groups = np.asarray(training.is_positive, int), training.groups
    model.fit(features, labels, stored, training_groups)
    groups = cases.groups if has_ids else np.full(len(cases.table), "", object)
    result = model.adapt(encoding.transform(cases.table).to_numpy(), groups)

    columns: dict[str, Any] = {"row": cases.table.index}
    if roles.case:
        columns["case_id"] = cases.case_ids
    if roles.group:
        columns["patient_id"] = groups
    columns |= {
        "probability": expit(result.scores),
        "score": result.scores,
        "baseline_score": result.baseline_scores,
        **_list_similar_cases(stored, result, similar),
        "imputed_features": _join_column_names(encoding.find_missing_values(cases.table)),
        "unknown_categories": _join_column_names(encoding.find_unknown_categories(cases.table)),
        "in_training": pd.Index(groups).isin(training_groups),
    }
    predictions = pd.DataFrame(columns)
    predictions.attrs = {"prior": model.prior, "k": result.indices.shape[1], "width": model.width_}
    if model.prior in ("uniform", "varying"):
        predictions.attrs["alpha"] = model.alpha_
    if model.prior == "varying":
        predictions.attrs["smoothness"] = model.smoothness_
    if out is not None:
        write_table(predictions, out)
    return predictions


def _list_similar_cases(library: StoredLibrary, result: Adaptation, count: int) -> dict[str, Any]:
    indices, distances = result.indices[:, :count], result.distances[:, :count]
    ids, labels = (library.column(name, indices.clip(0)) for name in ("case_ids", "labels"))
    columns = {}
    for rank, is_padding in enumerate(indices.T < 0):
        prefix = f"similar_{rank + 1}"
        columns[f"{prefix}_id"] = np.where(is_padding, "", ids[:, rank])
        columns[f"{prefix}_label"] = pd.Series(labels[:, rank], dtype="Int64").mask(is_padding)
        columns[f"{prefix}_distance"] = np.where(is_padding, np.nan, distances[:, rank])
    return columns


def _join_column_names(mask: pd.DataFrame) -> list[str]:
    """Return, for each row, the names of its true columns, separated by semicolons."""
    names = mask.columns.to_numpy(object)
    return [";".join(names[row]) for row in mask.to_numpy(bool)]
