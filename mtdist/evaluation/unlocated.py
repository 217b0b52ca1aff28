"""Matching of findings to lesions that have no coordinates, such as those of a colonoscopy.

A table of such lesions has patient_id, diameter_mm, segment ("" if unknown) and slices. `slices`
is a tuple of (scope, slice number) pairs, whose scope is a position, a scan id, or "" for any scan.
"""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
import pandas as pd

from mtdist.evaluation.matching import MIN_DIAMETER_MM, MIN_RADIUS_MM
from mtdist.schema import SEGMENTS

SIZE_TOLERANCE = 0.5  # as a fraction of the lesion's diameter
_DEFAULT_SLICE_STEP_MM = 1.0
_SEGMENT_INDICES = {segment: index for index, segment in enumerate(SEGMENTS)}
_AGREES, _UNKNOWN, _DISAGREES = 1, 0, -1


@dataclass(frozen=True)
class UnlocatedMatches:
    """The result of `match_unlocated`.

    Attributes
    ----------
    is_matched : numpy.ndarray of bool
        Whether each mark belongs to a lesion, and so is not false.
    score : numpy.ndarray
        The highest threshold at which each lesion is matched, or -inf.
    mark : numpy.ndarray of int
        The row of the best marked finding that is assigned to each lesion, or -1.
    is_size_only : numpy.ndarray of bool
        Whether neither a segment nor a slice number supports that assignment.
    """

    is_matched: np.ndarray
    score: np.ndarray
    mark: np.ndarray
    is_size_only: np.ndarray


def match_unlocated(
    marks: pd.DataFrame, lesions: pd.DataFrame, min_diameter_mm: float = MIN_DIAMETER_MM
) -> UnlocatedMatches:
    """Match findings one-to-one to their patients' lesions, by size and by segment or slice.

    A finding is the marks of one exam that share a lesion_id. It can match a lesion if one of its
    diameters is within 50% of the lesion's, and its segment is the same or adjacent. If either
    segment is unknown, it must lie at one of the lesion's slices, where those are known. Findings
    are added in order of score, and the matching has maximum size at every threshold.

    Parameters
    ----------
    marks : pandas.DataFrame
        scan_id, patient_id, diameter_mm and score, and optionally marked, exam_id, lesion_id,
        segment, position, slice_number and z_mm.
    lesions : pandas.DataFrame
        As the module describes.
    min_diameter_mm : float
        Lesions of at least this size take precedence.

    Returns
    -------
    UnlocatedMatches
    """
    marks = _prepare_marks(marks)
    result = UnlocatedMatches(
        np.zeros(len(marks), bool),
        np.full(len(lesions), -np.inf),
        np.full(len(lesions), -1),
        np.zeros(len(lesions), bool),
    )
    mark_rows = marks.groupby("patient_id").indices
    for patient_id, lesion_rows in lesions.groupby("patient_id").indices.items():
        if patient_id in mark_rows:
            ranked = marks.iloc[mark_rows[patient_id]].sort_values(
                ["marked", "score"], ascending=False, kind="stable"
            )
            _match_patient(ranked, lesions.iloc[lesion_rows], lesion_rows, min_diameter_mm, result)
    return result


def find_possible_lesions(candidates: pd.DataFrame, lesions: pd.DataFrame) -> np.ndarray:
    """Tell which candidates could be a lesion without coordinates, and so are no safe negatives.

    The rule is looser than that of `match_unlocated`, because a candidate may cover only a part of
    a lesion. A candidate of the lesion's patient is excluded only if it lies at none of its slices,
    and is either over twice its diameter or more than one segment away.

    Parameters
    ----------
    candidates : pandas.DataFrame
        scan_id and patient_id, and optionally diameter_mm, segment, position, slice_number, z_mm.
    lesions : pandas.DataFrame
        As the module describes, such as `Reference.unlocated`.

    Returns
    -------
    numpy.ndarray of bool
        One value per candidate.
    """
    candidates = _prepare_marks(candidates)
    is_possible = np.zeros(len(candidates), bool)
    candidate_rows = candidates.groupby("patient_id").indices
    for patient_id, patient_lesions in lesions.groupby("patient_id"):
        if patient_id in candidate_rows:
            members = candidates.iloc[candidate_rows[patient_id]]
            diameters = patient_lesions["diameter_mm"].to_numpy(float)
            is_too_large = members[["diameter_mm"]].to_numpy(float) > 2 * diameters
            is_distant = _compare_segments(members, patient_lesions) == _DISAGREES
            is_at_slice = _compare_slices(members, patient_lesions) == _AGREES
            is_possible[members.index] = (is_at_slice | ~(is_too_large | is_distant)).any(1)
    return is_possible


def _prepare_marks(marks: pd.DataFrame) -> pd.DataFrame:
    """Add the optional columns and each scan's slice step, and index the rows from 0."""
    marks = marks.reset_index(drop=True)
    marks = marks.assign(marked=marks.get("marked", True))
    for name in ("exam_id", "lesion_id", "segment", "position"):
        marks[name] = marks[name].astype(str).fillna("") if name in marks else ""
    for name in ("diameter_mm", "slice_number", "z_mm"):
        marks[name] = marks[name].astype(float) if name in marks else np.nan
    scans = marks.dropna(subset="slice_number").groupby("scan_id")[["z_mm", "slice_number"]]
    extents = scans.max() - scans.min()
    steps = (extents["z_mm"] / extents["slice_number"])[(extents > 0).all(axis=1)]
    marks["slice_step_mm"] = steps.reindex(marks["scan_id"]).fillna(_DEFAULT_SLICE_STEP_MM).array
    return marks


def _compare_segments(marks: pd.DataFrame, lesions: pd.DataFrame) -> np.ndarray:
    """Return whether the segment of each (mark, lesion) agrees, disagrees or is unknown."""
    mark_indices, lesion_indices = (
        table["segment"].map(_SEGMENT_INDICES).to_numpy(float) for table in (marks, lesions)
    )
    distance = np.abs(mark_indices[:, None] - lesion_indices)
    return np.select([distance <= 1, distance > 1], [_AGREES, _DISAGREES], _UNKNOWN)


def _compare_slices(marks: pd.DataFrame, lesions: pd.DataFrame) -> np.ndarray:
    """Return whether the slice of each (mark, lesion) agrees, disagrees or is unknown."""
    agreement = np.full((len(marks), len(lesions)), _UNKNOWN)
    slice_numbers, steps = marks["slice_number"].to_numpy(), marks["slice_step_mm"].to_numpy()
    positions, scan_ids = marks["position"].to_numpy(), marks["scan_id"].to_numpy()
    for index, (slices, diameter) in enumerate(lesions[["slices", "diameter_mm"]].to_numpy()):
        distance = np.full(len(marks), np.nan)
        for scope, number in slices:
            is_in_scope = (scope == "") | (positions == scope) | (scan_ids == scope)
            offsets = np.where(is_in_scope, np.abs(slice_numbers - number) * steps, np.nan)
            distance = np.fmin(distance, offsets)
        radius = max(diameter / 2, MIN_RADIUS_MM)
        agreement[distance <= radius, index] = _AGREES
        agreement[distance > radius, index] = _DISAGREES
    return agreement


def _combine_views(agreement: np.ndarray) -> np.ndarray:
    """Combine the rows of one finding's marks: one that agrees outweighs any that disagree."""
    return np.where((agreement == _AGREES).any(0), _AGREES, agreement.min(0))


def _match_patient(
    marks: pd.DataFrame,
    lesions: pd.DataFrame,
    lesion_rows: np.ndarray,
    min_diameter_mm: float,
    result: UnlocatedMatches,
) -> None:
    """Write the matches of one patient's `marks`, which are sorted best first, into `result`."""
    diameters = lesions["diameter_mm"].to_numpy(float)
    size_errors = np.abs(marks[["diameter_mm"]].to_numpy(float) - diameters) / diameters
    segments, slices = _compare_segments(marks, lesions), _compare_slices(marks, lesions)
    findings = defaultdict(list)
    for index, key in enumerate(zip(marks["exam_id"], marks["lesion_id"], strict=True)):
        findings[key if key[1] else index].append(index)

    # A finding is identified by the index of its best mark.
    options: dict[int, list[int]] = {}
    locations: dict[int, np.ndarray] = {}
    assignment: dict[int, int] = {}
    scan_ids, is_marked = marks["scan_id"].to_numpy(), marks["marked"].to_numpy()
    has_pairing = (marks["lesion_id"] != "").any()
    matched_views: set[tuple[int, str]] = set()
    for indices in findings.values():
        finding, location = indices[0], _combine_views(segments[indices])
        locations[finding] = np.where(
            location == _UNKNOWN, _combine_views(slices[indices]), location
        )
        error = np.fmin.reduce(size_errors[indices])
        is_compatible = (error <= SIZE_TOLERANCE) & (locations[finding] != _DISAGREES)
        order = np.lexsort((error, -locations[finding], diameters < min_diameter_mm))
        options[finding] = order[is_compatible[order]].tolist()
        lesion = _augment_matching(finding, options, assignment, diameters >= min_diameter_mm)
        if lesion is not None:
            result.score[lesion_rows[lesion]] = marks["score"].iloc[finding]
            if is_marked[finding]:
                for index, assigned in assignment.items():
                    result.mark[lesion_rows[index]] = marks.index[assigned]
                    result.is_size_only[lesion_rows[index]] = locations[assigned][index] == _UNKNOWN
        elif not has_pairing:
            # Without lesion ids, a matched lesion's mark in another scan is its second view.
            for index in options[finding]:
                view = (index, scan_ids[finding])
                if scan_ids[assignment[index]] != view[1] and view not in matched_views:
                    matched_views.add(view)
                    lesion = index
                    break
        result.is_matched[marks.index[indices]] = lesion is not None


def _augment_matching(
    finding: int, options: dict[int, list[int]], assignment: dict[int, int], is_counted: np.ndarray
) -> int | None:
    """Add `finding` to `assignment` (lesion to finding) by the shortest augmenting path.

    Returns the newly matched lesion, which is a counted one if possible, or None.
    """
    # Each reachable lesion, with the lesion whose finding would move to it.
    parents: dict[int, int | None] = dict.fromkeys(options[finding])
    queue = list(parents)
    for lesion in queue:
        if lesion in assignment:
            for option in options[assignment[lesion]]:
                if option not in parents:
                    parents[option] = lesion
                    queue.append(option)
    free_lesions = [lesion for lesion in queue if lesion not in assignment]
    if not free_lesions:
        return None
    target = lesion = max(free_lesions, key=lambda index: is_counted[index])
    while (parent := parents[lesion]) is not None:
        assignment[lesion] = assignment[parent]
        lesion = parent
    assignment[lesion] = finding
    return target
