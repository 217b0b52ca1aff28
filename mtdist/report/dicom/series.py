"""The identifiers and slice geometry of a source series, to which exported objects refer."""

from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from pydicom import Dataset, config, dcmread
from pydicom.datadict import dictionary_VR
from pydicom.uid import CTImageStorage
from pydicom.valuerep import validate_value

from mtdist.errors import InputError
from mtdist.imaging.dicom.attributes import MULTIFRAME_CT_CLASSES, get_text, silence_pydicom
from mtdist.imaging.dicom.files import Frame, InvalidFileError, read_dicom_file
from mtdist.imaging.dicom.series import SAME_POSITION_MM
from mtdist.imaging.filesystem import open_file
from mtdist.imaging.stack import compute_normal
from mtdist.report.dicom.instances import REQUIRED_KEYWORDS, make_uid

_OPTIONAL_KEYWORDS = ("IssuerOfPatientID", "PatientAge", "StudyDescription")
_UID_KEYWORDS = ["SOPClassUID", "SOPInstanceUID"]


class Instance(NamedTuple):
    """The UIDs of one source file."""

    class_uid: str
    instance_uid: str


@dataclass(frozen=True, repr=False)
class SourceSeries:
    """What exported objects need of a source series.

    Attributes
    ----------
    identity : pydicom.Dataset
        The patient's and the study's attributes.
    series_uid, frame_of_reference_uid, series_number : str
    instances : dict of str to Instance
        The files that have an SOPInstanceUID, by path.
    frames : list of Frame
        One frame per position, sorted along the normal. It is empty if no file is valid.
    """

    identity: Dataset
    series_uid: str
    frame_of_reference_uid: str
    series_number: str
    instances: dict[str, Instance]
    frames: list[Frame]

    @cached_property
    def pixel_steps_mm(self) -> np.ndarray:
        """The LPS vectors from row to row and from column to column, of shape (2, 3)."""
        axes = np.reshape(self.frames[0].orientation, (2, 3))[::-1]
        return axes * (self.frames[0].spacing_mm / np.linalg.norm(axes, axis=1))[:, None]

    @cached_property
    def positions_mm(self) -> np.ndarray:
        """The LPS position of each frame's first pixel."""
        return np.array([frame.position_mm for frame in self.frames])

    def locate_point(self, position_mm: np.ndarray) -> tuple[int, np.ndarray]:
        """Return the index of the nearest frame, and the fractional row and column in it."""
        basis = np.column_stack([compute_normal(*self.pixel_steps_mm), *self.pixel_steps_mm])
        coordinates = np.linalg.solve(basis, (position_mm - self.positions_mm).T).T
        index = int(np.abs(coordinates[:, 0]).argmin())
        return index, coordinates[index, 1:].clip(0, np.subtract(self.frames[0].shape, 1))

    def get_reference(self, index: int) -> tuple[Instance, int | None]:
        """Return a frame's instance, and its frame number if the instance is multi-frame."""
        frame = self.frames[index]
        instance = self.instances[frame.path]
        return instance, frame.frame_index + 1 if frame.path in self._multiframe_paths else None

    @cached_property
    def _multiframe_paths(self) -> set[str]:
        return {
            frame.path
            for frame in self.frames
            if frame.frame_index or self.instances[frame.path].class_uid in MULTIFRAME_CT_CLASSES
        }


def read_source_series(paths: Sequence[str], slice_numbers: Collection[int | None]) -> SourceSeries:
    """Read the headers of a series.

    Parameters
    ----------
    paths : sequence of str
        Its files. Unreadable ones are ignored.
    slice_numbers : collection of int or None
        The numbers of the searched slices, which are preferred where acquisitions overlap.

    Returns
    -------
    SourceSeries

    Raises
    ------
    InputError
        If the series has no StudyInstanceUID, or no file has an SOPInstanceUID.
    """
    silence_pydicom()
    instances, frames = {}, []
    templates: dict[Any, Any] = {}
    for path in paths:
        header = _read_header(path, _UID_KEYWORDS)
        class_uid, instance_uid = (get_text(header, keyword) for keyword in _UID_KEYWORDS)
        if instance_uid:
            instances[path] = Instance(class_uid or CTImageStorage, instance_uid)
            with suppress(InvalidFileError):
                frames += read_dicom_file(path, templates).frames
    if not instances:
        raise InputError("none of its files has a readable SOPInstanceUID")
    frames = _select_frames(frames, set(slice_numbers) - {None}) if frames else []
    header = _read_header(frames[0].path if frames else next(iter(instances)))
    if not get_text(header, "StudyInstanceUID"):
        raise InputError("its series has no StudyInstanceUID")
    series_uid = get_text(header, "SeriesInstanceUID")
    return SourceSeries(
        identity=_copy_identity(header),
        series_uid=series_uid,
        # Some anonymizers delete it, although CT requires it.
        frame_of_reference_uid=get_text(header, "FrameOfReferenceUID") or make_uid(series_uid),
        series_number=get_text(header, "SeriesNumber"),
        instances=instances,
        frames=frames,
    )


def _read_header(path: str, keywords: Any = None) -> Dataset:
    with suppress(Exception), open_file(path) as file:  # pydicom raises many types
        return dcmread(file, stop_before_pixels=True, force=True, specific_tags=keywords)  # type: ignore[arg-type]
    return Dataset()


def _copy_identity(header: Dataset) -> Dataset:
    """Copy names and ids as they are, since a PACS matches them, but omit malformed values."""
    identity = Dataset()
    for keyword in ("StudyInstanceUID", *REQUIRED_KEYWORDS, *_OPTIONAL_KEYWORDS):
        text = get_text(header, keyword)
        if (representation := dictionary_VR(keyword)) in ("AS", "DA", "TM"):
            try:
                validate_value(representation, text, config.RAISE)
            except ValueError:
                text = ""
        if keyword == "PatientSex" and text not in ("F", "M", "O"):
            text = ""
        if text:
            setattr(identity, keyword, text)
    return identity


def _select_frames(frames: list[Frame], slice_numbers: set[int | None]) -> list[Frame]:
    """Select one frame per position, on the grid and of the acquisitions that were searched."""
    searched = [frame for frame in frames if frame.number in slice_numbers] or frames
    grids = Counter((frame.shape, frame.spacing_mm + frame.orientation) for frame in searched)
    (shape, grid), _ = grids.most_common(1)[0]
    acquisitions = {frame.acquisition for frame in searched}
    normal = compute_normal(np.array(grid[5:]), np.array(grid[2:5]))
    frames_by_depth: dict[int, Frame] = {}
    for frame in sorted(frames, key=lambda f: (f.number not in slice_numbers, f.is_lossy)):
        is_on_grid = np.allclose(frame.spacing_mm + frame.orientation, grid, 0, 1e-3)
        if frame.shape == shape and is_on_grid and frame.acquisition in acquisitions:
            frames_by_depth.setdefault(round(normal @ frame.position_mm / SAME_POSITION_MM), frame)
    return [frames_by_depth[depth] for depth in sorted(frames_by_depth)]
