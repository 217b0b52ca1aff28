"""The model, library and threshold of a run: those that it gives, or those that are remembered."""

import logging
import os
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from mtdist import colon
from mtdist.errors import InputError
from mtdist.execution.executor import Executor
from mtdist.imaging.volume import Geometry, Volume
from mtdist.incremental.config import RunConfig, ScoringConfig
from mtdist.incremental.request import RunRequest
from mtdist.incremental.worker_access import open_cohort_on_worker
from mtdist.storage.cohort.cohort import MODELS, Cohort
from mtdist.storage.cohort.runs import iterate_runs
from mtdist.storage.file_store import FileStore, StorageError
from mtdist.storage.model.file import (
    STARTER,
    STARTER_MODEL,
    Model,
    compute_model_digest,
    get_false_mark_curve,
    get_model_description,
    load_model,
    save_model,
)

log = logging.getLogger("mtdist")

_MODEL_NAME = re.compile(r"[0-9a-f]{20}\.mtdist")


@dataclass(frozen=True)
class ScoringSetup:
    """A run's resolved scoring settings."""

    config: ScoringConfig
    label: str  # names the model in messages
    description: str
    is_starter: bool
    model_bytes: bytes | None  # the content of the cohort's copy, unless it is remembered

    def to_state_changes(self) -> dict[str, Any]:
        """Return the fields of `CohortState` by which the cohort remembers these settings."""
        config = self.config
        return {
            "model_name": config.model_name,
            "model_digest": config.model_digest,
            "model_description": self.description,
            "uses_starter": self.is_starter,
            "library": config.library,
            "library_key": config.library_key,
            "threshold": config.threshold,
            "scoring_key": config.key,
        }


def resolve_scoring(request: RunRequest, cohort: Cohort) -> ScoringSetup:
    """Combine a request's scoring settings with those that the cohort remembers.

    Raises
    ------
    InputError
        If the model cannot be read or holds a removed patient's voxels, the library does not
        fit it, or `false_marks_per_scan` cannot be converted to a threshold.
    """
    state, model = cohort.state, request.model
    is_starter = (
        state.uses_starter if model is None else isinstance(model, str) and model == STARTER
    )
    if is_starter:
        model = STARTER_MODEL
    if model is None:
        model, digest = _get_remembered_model(cohort), str(state.model_digest)
        label, model_bytes, model_name = "the cohort's model", None, state.model_name
    else:
        digest, model_bytes = compute_model_digest(model), _encode_model(model)
        label = str(model) if isinstance(model, str | os.PathLike) else "the model in memory"
        model_name = get_model_name(digest) if model_bytes else None
    removed_digests = {each for digests in state.removed_models.values() for each in digests}
    if digest != state.model_digest and digest[:20] in removed_digests:
        raise InputError(f"{label} was trained on a patient who was removed from this cohort")

    library = state.library if request.library is None else request.library or None
    library_url, library_key = None, ""
    if library:
        # Retrieval is slow to import, and most runs have no library.
        from mtdist.incremental.library_scoring import compute_library_key

        library_url = FileStore(library).url
        try:
            library_key = compute_library_key(library, model)
        except InputError as error:
            if request.library is not None:
                raise
            raise InputError(
                f"the cohort's library cannot be used: {error}. Give another `library`, or reset it"
            ) from None

    # Another model or library has scores on another scale, and brings its own threshold.
    is_same_scale = (digest, library_url) == (state.model_digest, state.library)
    threshold = state.threshold if is_same_scale else None
    if request.threshold is not None:
        threshold = None if request.threshold is False else float(request.threshold)
    label = "the starter model" if is_starter else label
    if request.false_marks_per_scan is not None:
        threshold = _find_rate_threshold(request.false_marks_per_scan, model, label, library_url)
    config = ScoringConfig(
        digest, model_name, None if model_name else model, library_url, library_key, threshold
    )
    return ScoringSetup(config, label, get_model_description(model), is_starter, model_bytes)


def install_model(
    cohort: Cohort, setup: ScoringSetup, config: RunConfig, executor: Executor
) -> None:
    """Copy the model into the cohort, where workers read it, and try a new one on a worker."""
    if setup.model_bytes:
        cohort.store.write_if_changed(f"{MODELS}/{setup.config.model_name}", setup.model_bytes)
    is_new = not setup.is_starter and setup.config.model_digest != cohort.state.model_digest
    if is_new and (error := executor.map_tasks(_find_scoring_error, [config])[0]):
        delete_unused_models(cohort)
        raise InputError(f"{setup.label} cannot score, so nothing was changed: {error}")


def get_model_name(model_digest: str) -> str:
    """Return the name of a model's copy in `models/`."""
    return f"{model_digest[:20]}.mtdist"


def list_model_names(store: FileStore) -> list[str]:
    """Return the cohort's copies of models. Other names in `models/` are the user's."""
    return list(filter(_MODEL_NAME.fullmatch, store.list_names(MODELS)))


def delete_unused_models(cohort: Cohort) -> None:
    """Delete the copies that neither the cohort nor the tables of any stored run come from."""
    unused_names = set(list_model_names(cohort.store)) - {cohort.state.model_name}
    for run in iterate_runs(cohort.store) if unused_names else ():
        if run["model"] and "tables" in run:
            unused_names.discard(get_model_name(run["model"]))
        if not unused_names:
            break
    for name in unused_names:
        cohort.store.delete(f"{MODELS}/{name}")


def load_detector(cohort: Cohort, scoring: ScoringConfig) -> Any:
    """Load the run's model on a worker."""
    if scoring.model_name is None:
        return scoring.detector
    return load_model(cohort.fetch_model_file(scoring.model_name))


def _find_rate_threshold(rate: float, model: Model, label: str, library_url: str | None) -> float:
    if library_url:
        raise InputError(
            f"`false_marks_per_scan` cannot be used with the library {library_url}, whose adapted "
            "scores have no false-mark curve. Give `threshold`, or reset the library"
        )
    if (curve := get_false_mark_curve(model)) is None:
        raise InputError(
            f"`false_marks_per_scan` needs a false-mark curve, and {label} has none. Give "
            "`threshold`, or train the model again on scans whose whole truth is known"
        )
    return curve.find_threshold(rate)


def _get_remembered_model(cohort: Cohort) -> Path:
    try:
        if (path := cohort.model) is None:
            raise InputError("it was given in memory, and no file can hold it")
        compute_model_digest(path)  # checks every checksum in the file
    except StorageError:
        raise
    except (InputError, FileNotFoundError) as error:
        raise InputError(
            f"the cohort's model cannot be read: {error}. Give it again as `model`, or give "
            f"{STARTER!r}"
        ) from None
    return path


def _encode_model(model: Any) -> bytes | None:
    """Return a model's file content, or None if it holds an object that a file cannot."""
    if isinstance(model, str | os.PathLike):
        return Path(model).read_bytes()
    with TemporaryDirectory() as directory, suppress(InputError):
        save_model(model, path := Path(directory, "model.mtdist"))
        return path.read_bytes()
    return None


def _find_scoring_error(config: RunConfig) -> str:
    """Score one bump on the wall of a ball of air with every part of the model."""
    z, y, x = np.ogrid[-24:24, -24:24, -24:24]
    is_air = (z**2 + y**2 + x**2 < 14**2) & (z**2 + y**2 + (x - 14) ** 2 > 4**2)
    geometry = Geometry(is_air.shape, (1, 1, 1), (-24, -24, -24))
    volume = Volume(np.where(is_air, -1000, 40).astype(np.int16), geometry)
    bump = colon.detect(volume, Volume(is_air.astype(np.int16), geometry), np.array([12.0, 0, 0]))
    cohort = open_cohort_on_worker(config.cohort_url, config.salt_digest)
    try:
        replace(load_detector(cohort, config.scoring), cutoff=-np.inf).score(
            volume, bump.candidates
        )
    except StorageError:
        raise
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return ""
