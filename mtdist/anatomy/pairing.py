"""The lesions and the coverage of an exam, joined over its scans."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
import pandas as pd

from mtdist.anatomy.correspondence import (
    compute_pair_probabilities,
    find_duplicates,
    project_findings,
    refine_registration,
)
from mtdist.anatomy.coverage import MIN_UNSEARCHED_LENGTH_MM, find_coverage_problems
from mtdist.anatomy.curves import find_runs
from mtdist.anatomy.registration import Registration, register_centerlines, sample_centerline
from mtdist.schema import ReasonCode

LESION_COLUMNS = [
    *("segment", "distance_mm", "diameter_mm", "morphology", "scan_count", "score", "marked"),
    *("height_mm", "volume_mm3", "mean_hu"),
]
_COVERAGE_COLUMNS = ["distance_mm", "segment", "is_searched", "reason_code"]
_REGISTRATION_MARGIN_MM = 30.0
_MIN_LENGTH_RATIO = 0.3
_MIN_PAIR_PROBABILITY = 0.6  # above 0.5, so that a finding has at most one pair in each scan
# The relative change of a score that another scan fully confirms, or does not confirm at all.
_AGREEMENT_GAIN, _ABSENCE_LOSS = 0.2, 0.5
_DISTENSION_RANGE = 0.4, 0.75  # of the radius at the finding, from no evidence of absence to full
_MAX_HIDDEN_FRACTION = 0.2  # of the wall under untagged fluid, for any evidence of absence


@dataclass(frozen=True, repr=False)
class ExamScan:
    """One scan of an exam.

    Attributes
    ----------
    centerline : pandas.DataFrame
        The centerline of `trace_colon`. It may have no rows, or empty segments.
    findings : pandas.DataFrame
        One row for each candidate, with the columns x_mm, y_mm, z_mm, diameter_mm, normal_x,
        normal_y, normal_z, score and marked, and those of `locate_points` and `measure_lesions`.
    is_fit : bool
        Whether the images can support a negative result. If false, the scan adds no coverage and
        lowers no score, but its findings count.
    """

    centerline: pd.DataFrame
    findings: pd.DataFrame
    is_fit: bool

    def __repr__(self) -> str:
        return f"ExamScan(finding_count={len(self.findings)}, is_fit={self.is_fit})"


@dataclass(frozen=True, repr=False)
class ExamReading:
    """The result of `join_scans`.

    Attributes
    ----------
    lesions : pandas.DataFrame
        One row for each lesion, by descending score, with the columns `LESION_COLUMNS`. Every
        finding belongs to one row, and a row is marked if any of its findings is.
    lesion_indices : list of numpy.ndarray
        For each scan, the row in `lesions` of each finding.
    coverage : pandas.DataFrame
        The columns distance_mm, segment, is_searched and reason_code on the common axis, for
        `find_coverage_problems` and `summarize_segments`.
    reference_distances_mm : list of numpy.ndarray
        For each scan, the distance on the common axis of each centerline row. It is NaN if the
        scan could not be registered.
    """

    lesions: pd.DataFrame
    lesion_indices: list[np.ndarray]
    coverage: pd.DataFrame
    reference_distances_mm: list[np.ndarray]

    def __repr__(self) -> str:
        marked_count = self.lesions["marked"].sum()
        return f"ExamReading(scan_count={len(self.lesion_indices)}, marked_count={marked_count})"


def join_scans(scans: Sequence[ExamScan]) -> ExamReading:
    """Register the scans of an exam, pair their findings and join their coverage.

    The common axis is the centerline of the scan with the best coverage.

    Parameters
    ----------
    scans : sequence of ExamScan
        Any number of scans of one visit, in any positions.

    Returns
    -------
    ExamReading
        The lesions, the coverage and the registration.

    Examples
    --------
    >>> join_scans([])
    ExamReading(scan_count=0, marked_count=0)
    """
    if not scans:
        lesions, coverage = (pd.DataFrame(columns=c) for c in (LESION_COLUMNS, _COVERAGE_COLUMNS))
        return ExamReading(lesions, [], coverage, [])
    reference_index, registrations = _register_scans(scans)
    reference_distances_mm = [
        _map_distances(scan.centerline, registration)
        for scan, registration in zip(scans, registrations, strict=True)
    ]
    coverage = _join_coverage(scans, registrations, reference_index)
    lesions, lesion_indices = _join_findings(scans, registrations)
    return ExamReading(lesions, lesion_indices, coverage, reference_distances_mm)


def _register_scans(scans: Sequence[ExamScan]) -> tuple[int, list[Registration | None]]:
    curves = [sample_centerline(scan.centerline) for scan in scans]
    priorities = [
        (
            curve is not None,
            scan.is_fit,
            not find_coverage_problems(scan.centerline),
            scan.centerline["is_searched"].sum(),
        )
        for scan, curve in zip(scans, curves, strict=True)
    ]
    reference_index = priorities.index(max(priorities))
    reference = curves[reference_index]
    registrations: list[Registration | None] = [None] * len(scans)
    if reference is None:
        return reference_index, registrations
    identity = Registration(reference, reference, reference.distances_mm)
    registrations[reference_index] = identity
    reference_points = project_findings(scans[reference_index].findings, identity)
    for index, curve in enumerate(curves):
        if curve is None or index == reference_index:
            continue
        if registration := register_centerlines(reference, curve):
            points = project_findings(scans[index].findings, registration)
            registrations[index] = refine_registration(registration, reference_points, points)
    return reference_index, registrations


def _map_distances(table: pd.DataFrame, registration: Registration | None) -> np.ndarray:
    if registration is None:
        return np.full(len(table), np.nan)
    return registration.map_to_reference(table["distance_mm"].to_numpy(float))


def _get_lumen_radii(findings: pd.DataFrame, registration: Registration | None) -> np.ndarray:
    if registration is None:
        return np.full(len(findings), np.nan)
    curve = registration.moving
    return np.interp(findings["distance_mm"].to_numpy(float), curve.distances_mm, curve.radii_mm)


def _find_covered(scan: ExamScan, registration: Registration, axis_mm: np.ndarray) -> np.ndarray:
    """Find the distances on the common axis that a scan searched, despite registration error."""
    scan_mm = scan.centerline["distance_mm"].to_numpy(float)
    mapped_mm = registration.map_to_reference(scan_mm)
    # A stretch that maps to a much shorter one is missing from this scan's centerline.
    window_mm = np.clip(
        axis_mm + [[-_REGISTRATION_MARGIN_MM], [_REGISTRATION_MARGIN_MM]],
        *registration.reference.distances_mm[[0, -1]],
    )
    scan_lengths_mm = np.ptp(registration.map_from_reference(window_mm), axis=0)
    is_covered = (scan_lengths_mm >= _MIN_LENGTH_RATIO * np.ptp(window_mm, axis=0)) & scan.is_fit
    for start, stop in find_runs(~scan.centerline["is_searched"].to_numpy(bool)):
        step_mm = np.ptp(scan_mm) / (len(scan_mm) - 1)
        is_long = (stop - start) * step_mm >= MIN_UNSEARCHED_LENGTH_MM
        margin_mm = _REGISTRATION_MARGIN_MM if is_long else step_mm
        is_before = axis_mm < mapped_mm[start] - margin_mm
        is_covered &= is_before | (axis_mm > mapped_mm[stop - 1] + margin_mm)
    return is_covered


def _join_coverage(
    scans: Sequence[ExamScan], registrations: list[Registration | None], reference_index: int
) -> pd.DataFrame:
    reference = scans[reference_index]
    coverage = reference.centerline[_COVERAGE_COLUMNS].reset_index(drop=True)
    axis_mm = coverage["distance_mm"].to_numpy(float)
    is_searched = coverage["is_searched"].to_numpy(bool) & reference.is_fit
    for index, (scan, registration) in enumerate(zip(scans, registrations, strict=True)):
        if registration is not None and index != reference_index:
            is_searched |= _find_covered(scan, registration, axis_mm)
    codes = coverage["reason_code"].fillna("").to_numpy(str)
    codes = np.where(codes == "", ReasonCode.NOT_SEARCHED.value, codes)
    return coverage.assign(is_searched=is_searched, reason_code=np.where(is_searched, "", codes))


def _compute_visibility(
    scan: ExamScan, registration: Registration, axis_mm: np.ndarray, radii_mm: np.ndarray
) -> np.ndarray:
    """Estimate from 0 to 1 how well a scan would show lesions at distances on the common axis."""
    centerline = scan.centerline
    scan_mm, row_mm = registration.map_from_reference(axis_mm), centerline["distance_mm"]
    hidden = np.interp(scan_mm, row_mm, centerline.get("submerged_fraction", 0 * row_mm))
    visibility = np.clip(1 - hidden / _MAX_HIDDEN_FRACTION, 0, 1)
    distension = np.interp(scan_mm, row_mm, centerline["radius_mm"]) / np.maximum(radii_mm, 1)
    visibility *= np.interp(distension, _DISTENSION_RANGE, (0, 1))
    return np.nan_to_num(visibility * _find_covered(scan, registration, axis_mm))


def _join_findings(
    scans: Sequence[ExamScan], registrations: list[Registration | None]
) -> tuple[pd.DataFrame, list[np.ndarray]]:
    findings = pd.concat([scan.findings for scan in scans], ignore_index=True)
    counts = [len(scan.findings) for scan in scans]
    starts, scan_indices = np.cumsum([0, *counts]), np.repeat(range(len(scans)), counts)
    scores, is_marked = findings["score"].to_numpy(float), findings["marked"].to_numpy(bool)
    diameters_mm = findings["diameter_mm"].to_numpy(float)
    axis_mm = np.concatenate(
        [_map_distances(s.findings, r) for s, r in zip(scans, registrations, strict=True)]
    )
    labels = np.concatenate([starts[i] + find_duplicates(s.findings) for i, s in enumerate(scans)])

    radii_mm = np.concatenate(
        [_get_lumen_radii(s.findings, r) for s, r in zip(scans, registrations, strict=True)]
    )
    is_primary = labels == np.arange(len(labels))
    points, visibility = {}, np.zeros((len(findings), len(scans)))
    for index, (scan, registration) in enumerate(zip(scans, registrations, strict=True)):
        if registration is not None:
            rows = np.flatnonzero(is_primary & (scan_indices == index))
            points[index] = rows, project_findings(findings.iloc[rows], registration)
            visibility[:, index] = _compute_visibility(scan, registration, axis_mm, radii_mm)
            visibility[scan_indices == index, index] = 0
    visibility[np.isnan(axis_mm)] = 0

    # The expected agreement of each scan with each finding includes the uncertain pairs.
    expected_agreement = np.zeros_like(visibility)
    pairs: list[tuple[float, int, int]] = []
    for (first_rows, first_points), (second_rows, second_points) in combinations(
        points.values(), 2
    ):
        first, second, probabilities = compute_pair_probabilities(first_points, second_points)
        first, second = first_rows[first], second_rows[second]
        for source, other in (first, second), (second, first):
            agreement = probabilities * _compute_agreement(scores[source], scores[other])
            np.add.at(expected_agreement, (source, scan_indices[other]), agreement)
        is_pair = probabilities > _MIN_PAIR_PROBABILITY
        pairs += zip(probabilities[is_pair], first[is_pair], second[is_pair], strict=True)
    labels = _merge_pairs(labels, scan_indices, sorted(pairs, reverse=True))

    labels = np.unique(labels, return_inverse=True)[1]
    best = _select_rows(labels, scores)
    has_scan = np.zeros((len(best), len(scans)), bool)
    has_scan[labels, scan_indices] = True
    agreement = np.zeros(has_scan.shape)
    np.maximum.at(
        agreement, (labels, scan_indices), _compute_agreement(scores[best][labels], scores)
    )
    agreement[np.arange(len(best)), scan_indices[best]] = 0
    lesion_scores = _combine_scores(
        scores[best], agreement, expected_agreement[best], visibility[best]
    )

    # A lesion is measured where it is largest, among its marks.
    is_lesion_marked = np.bincount(labels, is_marked) > 0
    largest = _select_rows(labels, np.where(is_marked, np.nan_to_num(diameters_mm), -1))
    measured = np.where(is_lesion_marked, largest, best)
    lesions = findings.iloc[measured].assign(
        distance_mm=np.where(np.isnan(axis_mm), findings["distance_mm"].to_numpy(float), axis_mm)[
            measured
        ],
        scan_count=has_scan.sum(axis=1),
        score=lesion_scores,
        marked=is_lesion_marked,
    )
    order = np.argsort(-lesion_scores, kind="stable")
    lesion_indices = np.split(np.argsort(order)[labels], starts[1:-1])
    return lesions[LESION_COLUMNS].iloc[order].reset_index(drop=True), lesion_indices


def _merge_pairs(
    labels: np.ndarray, scan_indices: np.ndarray, pairs: list[tuple[float, int, int]]
) -> np.ndarray:
    """Merge the labels of pairs in the given order, unless their groups have a scan in common."""
    labels = labels.copy()
    for _, first, second in pairs:
        is_first, is_second = labels == labels[first], labels == labels[second]
        if set(scan_indices[is_first]).isdisjoint(scan_indices[is_second]):
            labels[is_second] = labels[first]
    return labels


def _select_rows(labels: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Select the row with the largest value for each label."""
    order = np.argsort(-values, kind="stable")
    return order[np.unique(labels[order], return_index=True)[1]]


def _compute_agreement(scores: np.ndarray, other_scores: np.ndarray) -> np.ndarray:
    """Compute `other_scores` as fractions from 0 to 1 of `scores`, which may have any unit."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.clip(1 - (scores - other_scores) / np.abs(scores), 0, 1))


def _combine_scores(
    scores: np.ndarray,
    agreement: np.ndarray,
    expected_agreement: np.ndarray,
    visibility: np.ndarray,
) -> np.ndarray:
    """Adjust each lesion's best score by the other scans, which are the columns of the rest."""
    support = np.maximum(agreement, expected_agreement).max(axis=1)
    absence = visibility.max(axis=1) * np.clip(1 - 2 * support, 0, 1)
    change = _AGREEMENT_GAIN * agreement.max(axis=1) - _ABSENCE_LOSS * absence
    return scores * (1 + np.sign(scores) * change)
