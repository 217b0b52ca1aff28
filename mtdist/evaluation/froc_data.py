"""A detector's marks matched to the truth, in a form that can be resampled by patient."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from mtdist._numeric.jit import jit
from mtdist.evaluation.matching import get_indices, match_marks
from mtdist.evaluation.sizes import SIZES_MM
from mtdist.evaluation.unlocated import match_unlocated
from mtdist.schema import POSITION_COLUMNS

# Sensitivity is counted by polyp (its views joined), by view, by scan and by patient.
LEVELS = ["polyp", "view", "scan", "patient"]
ANY_SIZE = "all"
_BLOCK_SIZE = 16


@dataclass(frozen=True)
class FrocData:
    """The lesions and false marks of one detector."""

    # The truth's rows that count, with their polyp's `size_mm`, the best `score`, whether a mark is
    # `marked`, the best such mark's `measured_mm`, and `scan`, which is -1 without a listed scan.
    views: pd.DataFrame
    false_marks: pd.DataFrame  # highest score first, with the numbers of `scan` and `patient`
    scan_counts: np.ndarray  # the number of each patient's scans that did not fail
    # By (level, size), a row for each polyp, view, scan or patient: patient, best score, marked.
    units: dict[tuple[str, str], pd.DataFrame]
    is_scan_failed: np.ndarray


def match_findings(
    marks: pd.DataFrame,
    truth: pd.DataFrame,
    scans: pd.DataFrame,
    min_diameter_mm: float,
    min_radius_mm: float,
    unlocated: pd.DataFrame | None = None,
    patient_count: int | None = None,
) -> FrocData:
    """Match the marks on listed scans that did not fail to the truth.

    Parameters
    ----------
    marks : pandas.DataFrame
        scan_id, position and score; optionally marked and the columns of `match_unlocated`.
    truth : pandas.DataFrame
        The lesions, with `patient`. Views of one polyp have the same integer in `polyp`.
    scans : pandas.DataFrame
        scan_id, patient_id, `patient` (0, 1, ...) and `failed`.
    min_diameter_mm, min_radius_mm : float
        As for `match_marks`.
    unlocated : pandas.DataFrame, optional
        Lesions without coordinates, with `patient` and `polyp`. They are matched to the findings
        that hit no other lesion, and are counted by polyp and by patient only.
    patient_count : int, optional
        The number of patients, if some have no scan.

    Returns
    -------
    FrocData
    """
    patient, failed = scans["patient"].to_numpy(), scans["failed"].to_numpy()
    scan = get_indices(marks["scan_id"], scans["scan_id"])
    is_used = (scan >= 0) & ~failed[scan]
    scan_counts = np.bincount(patient[~failed], minlength=patient_count or patient.max() + 1)
    # Indices replace scan ids, as millions of long strings are slow to compare and to copy.
    points = marks[[*POSITION_COLUMNS, "score"]].assign(
        scan_id=scan,
        patient=patient[scan],
        marked=marks.get("marked", True),
        diameter_mm=marks.get("diameter_mm", np.nan),
    )[is_used]
    view_scan = get_indices(truth["scan_id"], scans["scan_id"])
    matches = match_marks(points, truth.assign(scan_id=view_scan), min_diameter_mm, min_radius_mm)
    hits = points.iloc[matches.hit_mark].assign(lesion=matches.hit_lesion)
    best_hits = hits[hits["marked"]].sort_values("score").drop_duplicates("lesion", keep="last")
    views = truth.assign(
        scan=view_scan,
        failed=np.append(failed, True)[view_scan],
        score=matches.best_scores(points["score"]),
        marked=matches.best_scores(points["marked"]) > 0,
        measured_mm=best_hits.set_index("lesion")["diameter_mm"].reindex(range(len(truth))).array,
        is_size_only=False,
    )
    is_false, levels = matches.false.copy(), LEVELS
    if unlocated is not None and len(unlocated):
        marks = marks[is_used].assign(patient_id=scans["patient_id"].to_numpy()[scan[is_used]])
        is_free = is_false & ~_is_view_of(marks, ~is_false)
        result = match_unlocated(marks[is_free], unlocated, min_diameter_mm)
        is_false[is_free] = ~result.is_matched
        unlocated_views = unlocated.assign(
            scan=-1,
            failed=scan_counts[unlocated["patient"]] == 0,
            score=result.score,
            marked=result.mark >= 0,
            measured_mm=np.append(points["diameter_mm"][is_free], np.nan)[result.mark],
            is_size_only=result.is_size_only,
        )
        views, levels = pd.concat([views, unlocated_views]), ["polyp", "patient"]
    views = views.assign(
        view=np.arange(len(views)), size_mm=views.groupby("polyp")["diameter_mm"].transform("max")
    )
    views = views[views["size_mm"] >= min_diameter_mm]
    sizes = {ANY_SIZE: (0, np.inf)} | {
        name: span for name, span in SIZES_MM.items() if span[1] > min_diameter_mm
    }
    units = {}
    for level in levels:
        # A scan or patient has the size class of its largest polyp, and needs a hit in that class.
        key = "scan_id" if level == "scan" else level
        largest = views.groupby(key)["size_mm"].transform("max")
        for name, (low, high) in sizes.items():
            members = views[(views["size_mm"] >= low) & (largest < high)]
            units[level, name] = group_views(members, key)
    false = np.flatnonzero(is_false)
    false = false[np.argsort(-points["score"].to_numpy()[false], kind="stable")]
    false_marks = points.iloc[false].rename(columns={"scan_id": "scan"})
    return FrocData(views, false_marks, scan_counts, units, failed)


def group_views(views: pd.DataFrame, key: str) -> pd.DataFrame:
    """Return the patient, best score and marked of each value of column `key`, best first."""
    best = views.groupby(views[key].to_numpy())[["patient", "score", "marked"]].max()
    return best.sort_values("score", ascending=False)


def _is_view_of(marks: pd.DataFrame, is_selected: np.ndarray) -> np.ndarray:
    """Return whether each mark shares its exam and lesion_id with a selected mark."""
    if "lesion_id" not in marks:
        return np.zeros(len(marks), bool)
    keys = pd.MultiIndex.from_frame(marks.filter(["patient_id", "exam_id", "lesion_id"]))
    has_id = (marks["lesion_id"].astype(str).fillna("") != "").to_numpy()
    return has_id & keys.isin(keys[is_selected])


class FrocStatistic:
    """A `Statistic` whose result has the shape (resamples, metrics, operating points).

    The metrics are the sensitivity for each of `data.units`, then false marks per scan, then per
    patient. The operating points are the increasing `rates` of false marks per scan, whose
    thresholds are recomputed in each resample, then all marks, then the marked ones.
    """

    def __init__(self, data: FrocData, rates: ArrayLike) -> None:
        self.rates = np.array(rates, float)
        false, patient_count = data.false_marks, len(data.scan_counts)
        self.false_patient = false["patient"].to_numpy().astype(np.uint32)
        self.totals = np.array(
            [
                data.scan_counts,
                data.scan_counts > 0,
                np.bincount(self.false_patient, minlength=patient_count),
                np.bincount(
                    self.false_patient[false["marked"].to_numpy()], minlength=patient_count
                ),
            ],
            np.int32,
        )
        # No resample is redrawn: one without a lesion gives NaN.
        self.class_flags = np.zeros(patient_count, np.uint8)
        negated_scores, self.units = -false["score"].to_numpy(), []
        for unit in data.units.values():
            # A unit is found once all the false marks that score as high are allowed.
            ranks = np.searchsorted(negated_scores, -unit["score"].to_numpy(), "right")
            ranks[unit["score"] == -np.inf] = len(false) + 1
            patient, marked = (
                unit[name].to_numpy().astype(np.uint32) for name in ("patient", "marked")
            )
            self.units.append((ranks, patient, marked))

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        """Return the metrics for each row of patient counts."""
        totals = np.empty((len(counts), len(self.totals)))
        allowed = np.full((len(counts), len(self.rates) + 1), len(self.false_patient))
        _count_allowed_false_marks(
            counts, self.totals, self.false_patient, self.rates, totals, allowed
        )
        metrics = np.empty((len(self.units) + 2, len(counts), len(self.rates) + 2))
        for (ranks, patient, marked), out in zip(self.units, metrics, strict=False):
            _compute_sensitivity(
                counts, np.searchsorted(ranks, allowed, "right"), patient, marked, out
            )
        false = np.column_stack([totals[:, :1] * self.rates, totals[:, 2:]])
        with np.errstate(invalid="ignore"):
            metrics[-2], metrics[-1] = false / totals[:, :1], false / totals[:, 1:2]
        return metrics.swapaxes(0, 1)


@jit
def _count_allowed_false_marks(
    counts: np.ndarray,
    by_patient: np.ndarray,
    false_patient: np.ndarray,
    rates: np.ndarray,
    totals: np.ndarray,
    allowed: np.ndarray,
) -> None:
    """Fill each resample's `totals`, and the number of top false marks `allowed` by each rate."""
    for row in range(len(counts)):
        weight = counts[row]
        for total_index in range(len(by_patient)):
            total = 0
            for patient in range(len(weight)):
                total += weight[patient] * by_patient[total_index, patient]
            totals[row, total_index] = total
        mark = false_count = 0
        for point in range(len(rates)):
            # The margin keeps 0.29 * 100 from falling short of 29.
            max_count = int(min(rates[point] * totals[row, 0] * (1 + 1e-12), totals[row, 2]))
            # Blocks are summed without a test per mark, up to the one that exceeds the rate.
            while mark + _BLOCK_SIZE <= len(false_patient):
                block, block_count = false_patient[mark : mark + _BLOCK_SIZE], 0
                for index in range(_BLOCK_SIZE):
                    block_count += weight[block[index]]
                if false_count + block_count > max_count:
                    break
                mark, false_count = mark + _BLOCK_SIZE, false_count + block_count
            while (
                mark < len(false_patient) and false_count + weight[false_patient[mark]] <= max_count
            ):
                mark, false_count = mark + 1, false_count + weight[false_patient[mark]]
            allowed[row, point] = mark


@jit
def _compute_sensitivity(
    counts: np.ndarray,
    detected_counts: np.ndarray,
    patient: np.ndarray,
    marked: np.ndarray,
    out: np.ndarray,
) -> None:
    """Fill `out` with the weighted fraction of units detected at each point, then marked."""
    points = detected_counts.shape[1]
    for row in range(len(counts)):
        weight, start, total, marked_total = counts[row], 0, 0, 0
        for point in range(points + 1):
            stop = detected_counts[row, point] if point < points else len(patient)
            unit_patients, flags = patient[start:stop], marked[start:stop]
            for unit in range(len(unit_patients)):
                total += weight[unit_patients[unit]]
                marked_total += weight[unit_patients[unit]] * flags[unit]
            out[row, point], start = total if point < points else marked_total, stop
        for point in range(points + 1):
            out[row, point] /= total
