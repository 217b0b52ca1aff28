"""The last step of `run --library`: adapt a scan's scores, and find its similar library cases.

The model and the adapter are imported inside functions, because they load scikit-learn, which
`library show` and a run with nothing to score do not need.
"""

import threading
from collections.abc import Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd

from mtdist.errors import InputError
from mtdist.schema import ADAPT_VERSION, FEATURES_VERSION
from mtdist.storage.library.reader import Location, StoredLibrary
from mtdist.storage.library.writer import LibraryTransaction

if TYPE_CHECKING:
    from mtdist.adaptive.candidates import CandidateAdapter
    from mtdist.storage.model.file import Model

SIMILAR_CASE_COUNT = 5
COHORT_PATIENT = "cohort_patient_id"  # a scan list may give the case another patient id
_load_lock = threading.Lock()


class _LoadedLibrary(NamedTuple):
    adapter: "CandidateAdapter"
    case_ids: np.ndarray
    group_by_scan: dict[str, str]
    group_by_patient: dict[str, str]


def is_candidate_library(metadata: dict[str, Any]) -> bool:
    """Return whether a library's `metadata` is that of a library of polyp candidates."""
    return "model" in metadata


def compute_provenance(model: "Model") -> dict[str, Any]:
    """Return everything that a candidate's features depend on, by its stored name."""
    from mtdist.storage.model.file import compute_model_digest

    return {
        "digest": compute_model_digest(model),
        "detect": FEATURES_VERSION,
        "adapt": ADAPT_VERSION,
    }


def validate_provenance(metadata: dict[str, Any], model: "Model", url: str) -> None:
    """Raise InputError unless the library at `url` was built with `model` and these versions."""
    if not is_candidate_library(metadata):
        raise InputError(f"{url} is not a library of polyp candidates; build one from a cohort")
    stored, expected = metadata["model"]["origin"], compute_provenance(model)
    if stored != expected:
        cause = "another version of mtdist"
        if stored["digest"] != expected["digest"]:
            cause = f"another model ({metadata['model']['description']})"
        raise InputError(
            f"{url} was built with {cause}; rebuild it with `mtdist library build --replace` and "
            "the model that it will be used with"
        )


def compute_library_key(library: Location, model: "Model") -> str:
    """Validate a library, and return the cache key of the scores that it adapts.

    Parameters
    ----------
    library : path-like or str
    model : Detector or path-like

    Returns
    -------
    str

    Raises
    ------
    InputError
        If the library is missing, was built for another model, or is too small.
    """
    stored = StoredLibrary(library)
    validate_provenance(stored.metadata, model, stored.store.url)
    _get_calibration(stored)
    return stored.digest


def adapt_scan_scores(
    library: Location, candidates: pd.DataFrame, patient_id: str, scan_id: str
) -> pd.DataFrame:
    """Adapt the scores of one scan's candidates with other patients' cases.

    Parameters
    ----------
    library : path-like or str
    candidates : DataFrame
        The candidates' features and the model's scores.
    patient_id, scan_id : str
        The ids of the scan in its cohort.

    Returns
    -------
    DataFrame
        The columns score, marked, model_score and similar_cases, with the index of `candidates`.
    """
    stored = StoredLibrary(library)
    calibration = _get_calibration(stored)
    with _load_lock:
        loaded = _load_library(stored.store.url, stored.digest)
    group = loaded.group_by_patient.get(patient_id) or loaded.group_by_scan.get(scan_id, patient_id)
    features = extract_case_features(candidates, stored.feature_names or ())
    scores, indices = loaded.adapter.adapt_scores(
        features, [group] * len(features), calibration["alpha"]
    )
    survived = candidates["survived"].to_numpy(bool)
    similar = [" ".join(loaded.case_ids[row[row >= 0]]) for row in indices[:, :SIMILAR_CASE_COUNT]]
    columns = {
        "score": np.where(survived, scores, candidates["score"]),
        "marked": survived & (scores >= calibration["threshold"]),
        "model_score": candidates["score"],
        "similar_cases": pd.array(similar, dtype=str),
    }
    return pd.DataFrame(columns, candidates.index)


def extract_case_features(candidates: pd.DataFrame, names: Sequence[str]) -> np.ndarray:
    """Return the columns `names`. A candidate that the discriminant dropped has massive_score 0."""
    return candidates[list(names)].fillna({"massive_score": 0.0}).to_numpy(float)


def calibrate_library(transaction: LibraryTransaction) -> None:
    """Store alpha and the threshold for the transaction's cases, or None if they are too few."""
    from mtdist.adaptive.candidates import CandidateAdapter

    library = transaction.open_snapshot()
    cases, survived = library.load(), library.column("survived").astype(bool)
    patients = np.asarray(cases.groups)
    if any(len(set(patients[survived & (cases.labels == label)])) < 2 for label in (0, 1)):
        transaction.metadata["calibration"] = None
        return
    calibration = CandidateAdapter(cases).compute_calibration(
        survived,
        scan_count=len(set(library.column("scan_id"))),
        model_threshold=library.metadata["model"]["threshold"],
        has_training_patients=bool(library.column("trained_on").any()),
    )
    transaction.metadata["calibration"] = {
        "alpha": calibration.alpha,
        "threshold": calibration.threshold,
        "auc": calibration.auc,
        "model_auc": calibration.model_auc,
    }


def _get_calibration(library: StoredLibrary) -> dict[str, float]:
    if not library.metadata.get("calibration"):
        raise InputError(
            f"{library.store.url} is too small to calibrate a threshold: it needs polyps and "
            "non-polyps of at least 2 patients each; extend it with `mtdist library add`"
        )
    return library.metadata["calibration"]


@lru_cache(maxsize=1)
def _load_library(url: str, digest: str) -> _LoadedLibrary:
    from mtdist.adaptive.candidates import CandidateAdapter

    if (library := StoredLibrary(url)).digest != digest:
        raise InputError(f"{url} changed while in use; try again")
    cases = library.load()
    groups = np.asarray(cases.groups)
    group_by_scan = dict(zip(library.column("scan_id"), groups, strict=True))
    group_by_patient = {group: group for group in groups}
    group_by_patient.update(zip(library.column(COHORT_PATIENT), groups, strict=True))
    group_by_patient.pop("", None)
    case_ids = np.asarray(cases.case_ids)
    return _LoadedLibrary(CandidateAdapter(cases), case_ids, group_by_scan, group_by_patient)
