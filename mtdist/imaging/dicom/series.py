"""Assemble the files of one series into a sorted stack, and report every slice that is lost.

Files and directories are often named after patients, so messages identify slices by number.
"""

import os
import re
from collections import defaultdict
from dataclasses import replace
from typing import Any

import numpy as np

from mtdist._numeric.threads import map_threads
from mtdist.errors import InputError
from mtdist.imaging.dicom.attributes import silence_pydicom
from mtdist.imaging.dicom.files import DicomFile, Frame, InvalidFileError, read_dicom_file
from mtdist.imaging.dicom.metadata import read_metadata
from mtdist.imaging.headers import PROJECTION_PATTERN
from mtdist.imaging.intensities import SIGNED_PIXELS_NOTE, correct_signedness, rescale_slice
from mtdist.imaging.sources import ScanSource
from mtdist.imaging.stack import TOLERANCE_MM, SliceStack, allocate_slices, compute_normal
from mtdist.schema import Problem, ReasonCode

# Frames that are closer than this along the normal have the same position.
SAME_POSITION_MM = 0.02
# RescaleType is free text. "US" means unspecified.
_HOUNSFIELD_PATTERN = re.compile(r"H\.?U\.?|HOUN[A-Z]*([ _.]+UN[A-Z]*)?|US|UNSPEC[A-Z]*")

_Errors = dict[str, InvalidFileError]  # by path


def read_series(source: ScanSource) -> SliceStack:
    """Read a DICOM series. Raise `InputError` if no slice is usable or its files conflict."""
    silence_pydicom()
    errors = dict.fromkeys(source.damaged, InvalidFileError("it is not readable as DICOM"))
    files = {}
    templates: dict[Any, DicomFile] = {}
    for path in source.files:
        try:
            files[path] = read_dicom_file(path, templates)
        except InvalidFileError as error:
            errors[path] = error
    frames = [frame for file in files.values() for frame in file.frames]
    if not frames:
        raise InputError(_format_errors(errors), ReasonCode.CORRUPT_SLICES)
    _validate_identifiers(frames)

    frames, problems, notes = _select_main_grid(frames)
    row_step, column_step = _compute_pixel_steps(frames[0])
    groups, excluded_count = _select_positions(frames, compute_normal(row_step, column_step))
    positions_mm = np.array([group[0].position_mm for group in groups])
    hu = allocate_slices((len(groups), *frames[0].shape), positions_mm, row_step, column_step)
    decoded, repeated_count = _decode_slices(files, groups, hu, errors, notes)
    if not decoded:
        raise InputError(_format_errors(errors), ReasonCode.CORRUPT_SLICES)
    if excluded_count := excluded_count + repeated_count:
        message = (
            f"the series holds overlapping acquisitions, and {excluded_count} of its slices were "
            "not searched; give each acquisition its own series"
        )
        problems.append(Problem(ReasonCode.MIXED_ACQUISITIONS, message))
    # A corrupt copy of a slice that was read from another file is not a loss.
    for index in decoded:
        for frame in groups[index]:
            if len(files[frame.path].frames) == 1:
                errors.pop(frame.path, None)
    if errors:
        problems.append(Problem(ReasonCode.CORRUPT_SLICES, _format_errors(errors)))

    indices = sorted(decoded)
    frames = [decoded[index] for index in indices]
    metadata = replace(
        read_metadata([frames[0].path, frames[-1].path], source.position),
        slice_thickness_mm=float(np.median([frame.thickness_mm for frame in frames])) or None,
    )
    if any(frame.is_lossy for frame in frames):
        notes.append("its slices were compressed with loss")
    return SliceStack(
        hu=hu if len(indices) == len(hu) else hu[indices],
        positions_mm=np.array([frame.position_mm for frame in frames]),
        row_step=row_step,
        column_step=column_step,
        thickness_mm=np.array([frame.thickness_mm for frame in frames]),
        slice_numbers=[frame.number for frame in frames],
        problems=problems + _check_attributes(frames, metadata.series_description),
        notes=notes,
        metadata=metadata,
        declared_padding_hu=frames[0].padding_hu,
    )


def _format_errors(errors: _Errors) -> str:
    error = min(errors.values(), key=lambda e: (e.slice_number is None, e.slice_number, str(e)))
    subject = "a file" if error.slice_number is None else f"slice {error.slice_number}"
    others = f" (and {len(errors) - 1} more)" if len(errors) > 1 else ""
    return f"{subject}{others} cannot be used: {error}"


def _validate_identifiers(frames: list[Frame]) -> None:
    if len({frame.patient_id for frame in frames} - {""}) > 1:
        message = "different content has one id: its files belong to different patients"
        raise InputError(message, ReasonCode.PATIENT_CONFLICT)
    if (uid_count := len({frame.series_uid for frame in frames})) > 1:
        raise InputError(
            f"its {uid_count} slices each have their own SeriesInstanceUID, probably from an "
            "anonymizer; give the slices of each series one UID"
        )


def _check_attributes(frames: list[Frame], description: str) -> list[Problem]:
    problems = []
    if (count := len({frame.frame_of_reference for frame in frames} - {""})) > 1:
        message = (
            f"its slices have {count} different FrameOfReferenceUIDs, so their positions are not "
            "comparable; give each acquisition its own series"
        )
        problems.append(Problem(ReasonCode.MIXED_ACQUISITIONS, message))
    for rescale_type in sorted({frame.rescale_type for frame in frames}):
        if not _HOUNSFIELD_PATTERN.fullmatch(rescale_type):
            message = f"its intensities are not Hounsfield units: RescaleType is {rescale_type}"
            problems.append(Problem(ReasonCode.INVALID_INTENSITIES, message))
    # Discovery skips a projection only if ImageType confirms it.
    if match := PROJECTION_PATTERN.search(description):
        message = f"its SeriesDescription names a projection ({match[0]})"
        problems.append(Problem(ReasonCode.PROJECTION, message))
    return problems


def _compute_pixel_steps(frame: Frame) -> np.ndarray:
    """Return the vectors from row to row and from column to column."""
    axes = np.reshape(frame.orientation, (2, 3))[::-1]
    return axes * (frame.spacing_mm / np.linalg.norm(axes, axis=1))[:, None]


def _select_main_grid(frames: list[Frame]) -> tuple[list[Frame], list[Problem], list[str]]:
    """Return the largest set of frames of one shape, spacing and orientation, with any reports."""
    frames_by_grid = defaultdict(list)
    for frame in frames:
        frames_by_grid[frame.shape, frame.spacing_mm, frame.orientation].append(frame)
    groups: list[list[Frame]] = []
    for members in sorted(frames_by_grid.values(), key=len, reverse=True):
        shape, steps = members[0].shape, _compute_pixel_steps(members[0])
        for group in groups:
            drift_mm = np.abs(_compute_pixel_steps(group[0]) - steps).max() * max(shape)
            if group[0].shape == shape and drift_mm <= TOLERANCE_MM:
                group += members
                break
        else:
            groups.append(members)
    main, *others = sorted(groups, key=len, reverse=True)
    excluded_count = sum(map(len, others))
    if not excluded_count:
        return main, [], []
    # Scanners add one reference image across the slices, to show their positions.
    normals = [compute_normal(*_compute_pixel_steps(group[0])) for group in (main, others[0])]
    if excluded_count == 1 and len(main) > 1 and abs(normals[0] @ normals[1]) < 0.5:
        return main, [], ["one image in another plane was skipped"]
    message = (
        f"{excluded_count} of its slices differ in orientation, size or spacing and were not "
        "searched"
    )
    return main, [Problem(ReasonCode.MIXED_ACQUISITIONS, message)], []


def _select_positions(frames: list[Frame], normal: np.ndarray) -> tuple[list[list[Frame]], int]:
    """Return the frames at each position, in order, and the number of excluded positions.

    A step-and-shoot scan is many adjacent acquisitions. Where acquisitions overlap, the largest is
    selected.
    """

    def get_depth(frame: Frame) -> float:
        return float(normal @ frame.position_mm)

    def group_by_position(members: list[Frame]) -> list[list[Frame]]:
        groups: list[list[Frame]] = []
        for frame in sorted(members, key=get_depth):
            if groups and get_depth(frame) - get_depth(groups[-1][0]) < SAME_POSITION_MM:
                groups[-1].append(frame)
            else:
                groups.append([frame])
        return groups

    # Slices with monotonic numbers are one stack, whatever their acquisition numbers.
    groups = group_by_position(frames)
    number_steps = np.diff(np.array([group[0].number for group in groups], float))
    if len(groups) == len(frames) and ((number_steps > 0).all() or (number_steps < 0).all()):
        return groups, 0
    frames_by_acquisition = defaultdict(list)
    for frame in frames:
        frames_by_acquisition[frame.acquisition].append(frame)
    acquisitions = [group_by_position(value) for _, value in sorted(frames_by_acquisition.items())]
    selected: list[list[Frame]] = []
    spans = np.empty((0, 2))
    excluded_count = 0
    for groups in sorted(acquisitions, key=len, reverse=True):
        depths = np.array([[get_depth(group[0])] for group in groups])
        overlaps = ((depths > spans[:, 0]) & (depths < spans[:, 1])).any(1)
        if 2 * overlaps.sum() > len(groups):
            excluded_count += len(groups)
            continue
        excluded_count += int(overlaps.sum())
        selected += [groups[index] for index in np.flatnonzero(~overlaps)]
        span = depths[0, 0] - SAME_POSITION_MM, depths[-1, 0] + SAME_POSITION_MM
        spans = np.vstack([spans, span])
    return sorted(selected, key=lambda group: get_depth(group[0])), excluded_count


def _decode_slices(
    files: dict[str, DicomFile],
    groups: list[list[Frame]],
    hu: np.ndarray,
    errors: _Errors,
    notes: list[str],
) -> tuple[dict[int, Frame], int]:
    """Fill `hu` with one frame of each group, and add to `errors` and `notes`.

    Returns the frame that was read at each index, and the number of different slices that repeat
    one of those positions.
    """
    decoded: dict[int, Frame] = {}
    repeated = set()
    signed_paths = set()

    def decode_file(task: tuple[str, dict[int, int]]) -> None:
        path, output_indices = task
        frames = files[path].frames
        try:
            for frame, stored in zip(frames, files[path].read_frames(), strict=True):
                if (index := output_indices.get(frame.frame_index)) is None:
                    continue
                first = decoded.setdefault(index, frame)
                out = hu[index] if first is frame else np.empty_like(hu[index])
                values = correct_signedness(stored, frame.slope, frame.intercept, frame.bits_stored)
                if values is not stored:
                    signed_paths.add(path)
                rescale_slice(values, frame.slope, frame.intercept, out)
                if first is not frame and not _is_copy(first, hu[index], frame, out):
                    _validate_repeated_position(first, frame)
                    repeated.add((index, frame.number))
        except InvalidFileError as error:
            error.slice_number = frames[0].number if len(frames) == 1 else None
            errors[path] = error

    # Copies are decoded in later passes, so that no two threads write one slice.
    for group in groups:
        group.sort(key=lambda frame: (frame.is_lossy, frame.number or 0))
    for copy_index in range(max(map(len, groups))):
        tasks: dict[str, dict[int, int]] = defaultdict(dict)
        for index, group in enumerate(groups):
            if copy_index < len(group):
                tasks[group[copy_index].path][group[copy_index].frame_index] = index
        map_threads(decode_file, tasks.items())
    if signed_paths:
        notes.append(SIGNED_PIXELS_NOTE)
    return decoded, len(repeated)


def _is_copy(first: Frame, first_hu: np.ndarray, second: Frame, second_hu: np.ndarray) -> bool:
    if np.abs(np.subtract(first.position_mm, second.position_mm)).max() > TOLERANCE_MM:
        return False
    if np.array_equal(first_hu, second_hu):
        return True
    is_lossy_copy = second.is_lossy and not first.is_lossy
    return is_lossy_copy and np.corrcoef(first_hu.ravel(), second_hu.ravel())[0, 1] > 0.98


def _validate_repeated_position(first: Frame, second: Frame) -> None:
    """Accept only what a scanner writes for a repeated position: a new number in one directory."""
    if first.number == second.number or os.path.dirname(first.path) != os.path.dirname(second.path):
        position = ", ".join(f"{value:.1f}" for value in first.position_mm)
        raise InputError(
            f"different content has one id: two files hold different slices at ({position}) mm; "
            "remove one set of files, or give it its own SeriesInstanceUID",
            ReasonCode.SOURCE_CONFLICT,
        )
