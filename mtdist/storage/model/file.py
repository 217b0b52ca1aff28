"""The model file: a zip archive of JSON and arrays. Reading one never executes its content.

`header.json` has the format version, the description, the patients' digests and the false-mark
curve. `detector.json` describes the objects, whose arrays are the `.npy` members.
"""

from __future__ import annotations

import hashlib
import io
import json
import math
import os
import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from mtdist import __version__
from mtdist.errors import InputError
from mtdist.massive.false_marks import FalseMarkCurve
from mtdist.massive.patients import PatientDigests
from mtdist.storage.atomic import write_atomically

if TYPE_CHECKING:
    from mtdist.massive.detector import Detector

Model: TypeAlias = "str | os.PathLike[str] | Detector"

FORMAT, VERSION = "mtdist model", 2
STARTER = "starter"
STARTER_MODEL = Path(__file__).parents[2] / "data" / "starter.mtdist"
# The curve is a separate file because libraries identify the starter by its digest.
STARTER_CURVE = STARTER_MODEL.with_name("starter_false_marks.json")
MAX_UNPACKED_BYTES = 2**31


class _FileVersion(NamedTuple):
    """A cache key that changes when the file does."""

    path: str
    state: tuple[int, int, int]


class _Header(NamedTuple):
    digest: str
    description: str
    patients: PatientDigests
    false_marks: FalseMarkCurve | None


def save_model(detector: Detector, path: str | os.PathLike[str]) -> None:
    """Write a model file atomically. The same detector always gives the same bytes.

    Parameters
    ----------
    detector : Detector
        The model.
    path : path-like
        The file, which other users cannot read.

    Raises
    ------
    InputError
        If the file cannot be written, or cannot store the model's regressor.

    Examples
    --------
    >>> save_model(load_model("starter"), "copy.mtdist")  # doctest: +SKIP
    """
    import numpy as np  # imported late: `mtdist status` reads only headers

    from mtdist.storage.model.objects import encode_object

    tree, arrays = encode_object(detector)
    header = {
        "format": FORMAT,
        "version": VERSION,
        "written_by": f"mtdist {__version__}",
        "description": detector.description,
        "patients": {"salt": detector.patients.salt, "digests": detector.patients.digests},
        "false_marks": asdict(detector.false_marks) if detector.false_marks else None,
    }
    members = {"header.json": json.dumps(header, indent=1).encode()}
    members["detector.json"] = json.dumps(tree).encode()
    for index, array in enumerate(arrays):
        np.save(member := io.BytesIO(), array, allow_pickle=False)
        members[f"{index}.npy"] = member.getvalue()
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        for name, data in members.items():
            archive.writestr(zipfile.ZipInfo(name), data, zipfile.ZIP_DEFLATED)
    write_atomically(path, content.getvalue())


def validate_model_path(path: str | os.PathLike[str]) -> None:
    """Check that a model can be written to a path without replacing another kind of file.

    Parameters
    ----------
    path : path-like
        The destination.

    Raises
    ------
    InputError
        If it is a directory, is not writable, or is a non-empty file that is not a model.
    """
    if os.path.isdir(path):
        raise InputError(f"{path} is a directory, and a model must be a file")
    directory = next(parent for parent in Path(path).absolute().parents if os.path.exists(parent))
    if not (directory.is_dir() and os.access(directory, os.W_OK)):
        raise InputError(f"{path} cannot be written: {directory} is not a writable directory")
    if os.path.exists(path) and os.path.getsize(path):
        try:
            _read_header(_stat_file(path))
        except InputError as error:
            raise InputError(f"{error}. Only a readable model is replaced") from None


def load_model(model: Model) -> Detector:
    """Load a model.

    Parameters
    ----------
    model : path-like or Detector
        A model file, "starter", or a model in memory.

    Returns
    -------
    Detector
        It is cached and shared within the process, so it must not be modified.

    Raises
    ------
    InputError
        If the file is unreadable, corrupt, not a model, or of a newer format.

    Examples
    --------
    >>> "phantoms" in load_model("starter").description
    True
    """
    return _read_detector(_stat_model(model)) if isinstance(model, str | os.PathLike) else model


def compute_model_digest(model: Model) -> str:
    """Compute a hash of a model's content.

    Parameters
    ----------
    model : path-like or Detector
        A model file, "starter", or a model in memory.

    Returns
    -------
    str
        The hexadecimal digest.

    Raises
    ------
    InputError
        If the file is unreadable, corrupt, not a model, or of a newer format.
    """
    if isinstance(model, str | os.PathLike):
        return _read_header(_stat_model(model)).digest
    import joblib  # imported late: it loads NumPy

    return joblib.hash(asdict(model), "sha1")  # only fields, without the caches of scoring


def get_model_description(model: Model) -> str:
    """Return a model's method and the size of its training set.

    Parameters
    ----------
    model : path-like or Detector
        A model file, "starter", or a model in memory.

    Returns
    -------
    str

    Raises
    ------
    InputError
        If the file is unreadable, corrupt, not a model, or of a newer format.
    """
    return _get_metadata(model).description


def get_false_mark_curve(model: Model) -> FalseMarkCurve | None:
    """Return a model's false-mark curve.

    Parameters
    ----------
    model : path-like or Detector
        A model file, "starter", or a model in memory.

    Returns
    -------
    FalseMarkCurve or None
        None if the model has no curve.

    Raises
    ------
    InputError
        If the file is unreadable, corrupt, not a model, or of a newer format.
    """
    return _get_metadata(model).false_marks


def select_training_patients(model: Model, patient_ids: Iterable[str]) -> list[str]:
    """Select the patients that a model was trained on.

    Parameters
    ----------
    model : path-like or Detector
        A model file, "starter", or a model in memory.
    patient_ids : iterable of str
        The ids to test.

    Returns
    -------
    list of str
        The distinct ids of training patients, in order.

    Raises
    ------
    InputError
        If the file is unreadable, corrupt, not a model, or of a newer format.
    """
    return _get_metadata(model).patients.select_members(patient_ids)


def _get_metadata(model: Model) -> _Header | Detector:
    return _read_header(_stat_model(model)) if isinstance(model, str | os.PathLike) else model


def _stat_model(model: str | os.PathLike[str]) -> _FileVersion:
    return _stat_file(STARTER_MODEL if model == STARTER else model)


def _stat_file(path: str | os.PathLike[str]) -> _FileVersion:
    with _translate_read_errors(path):
        status = os.stat(path)
    return _FileVersion(os.path.abspath(path), (status.st_ino, status.st_size, status.st_mtime_ns))


@lru_cache(maxsize=8)
def _read_header(file: _FileVersion) -> _Header:
    with _translate_read_errors(file.path), zipfile.ZipFile(file.path) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise InputError("it unpacks to over 2 GB, the limit for a model")
        header = json.loads(archive.read("header.json"))
        if header["format"] != FORMAT:
            raise ValueError
        if header["version"] > VERSION:
            raise InputError(
                f"it has format version {header['version']}, and this mtdist reads up to "
                f"{VERSION}: upgrade mtdist"
            )
        digest = hashlib.sha256()
        for name in archive.namelist():
            digest.update(archive.read(name))  # reading verifies each member's CRC
        patients = PatientDigests(header["patients"]["salt"], tuple(header["patients"]["digests"]))
        curve = header.get("false_marks") or _read_starter_curve(digest.hexdigest())
        false_marks = _parse_curve(**curve) if curve else None
        return _Header(digest.hexdigest(), header["description"], patients, false_marks)


def _read_starter_curve(model_digest: str) -> dict[str, list[float]] | None:
    """Return the starter's curve, if it was measured for the model with `model_digest`."""
    document = json.loads(STARTER_CURVE.read_bytes())
    return document["false_marks"] if document["model_digest"] == model_digest else None


def _parse_curve(rates: list[float], thresholds: list[float]) -> FalseMarkCurve:
    if not 0 < len(rates) == len(thresholds) or not all(map(math.isfinite, rates + thresholds)):
        raise ValueError
    return FalseMarkCurve(tuple(rates), tuple(thresholds))


@lru_cache(maxsize=4)
def _read_detector(file: _FileVersion) -> Detector:
    header = _read_header(file)
    import numpy as np  # imported late: `mtdist status` reads only headers

    from mtdist.colon import FEATURES
    from mtdist.storage.model.objects import decode_object

    with _translate_read_errors(file.path), zipfile.ZipFile(file.path) as archive:
        detector = decode_object(
            json.loads(archive.read("detector.json")),
            lambda index: np.load(io.BytesIO(archive.read(f"{index}.npy")), allow_pickle=False),
        )
        detector.validate_features(FEATURES)
    detector.false_marks = header.false_marks
    return detector


@contextmanager
def _translate_read_errors(path: Any) -> Iterator[None]:
    corruption_errors = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)
    structure_errors = (AttributeError, LookupError, TypeError, ValueError)
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except OSError as error:
        raise InputError(f"{path}: the model cannot be read: {error.strerror or error}") from None
    except corruption_errors + structure_errors as error:
        raise InputError(f"{path}: this is not an mtdist model, or it is corrupt") from error
