"""FROC metrics as one long table, with intervals and paired tests."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from mtdist.evaluation import intervals
from mtdist.evaluation.free_response import froc
from mtdist.evaluation.froc_data import ANY_SIZE, FrocData

ALL_MARKS, MARKED, FIXED_RATE, MEAN_OF_RATES = "all marks", "marked", "fixed rate", "mean of rates"
_COLUMNS = [
    *("findings", "measure", "by", "size", "at", "rate"),
    *("count", "total", "value", "low", "high", "p", "threshold"),
]


def tabulate_estimates(
    datasets: Sequence[FrocData],
    metrics: Sequence[np.ndarray],
    samples: Sequence[np.ndarray],
    rates: np.ndarray,
    is_averaged: np.ndarray,
) -> pd.DataFrame:
    """Tabulate the results of `FrocStatistic` for one detector, or for two and their difference.

    Parameters
    ----------
    datasets, metrics, samples : sequence
        Each detector's data, observed metrics and resampled metrics.
    rates : numpy.ndarray
        The fixed rates of false marks per scan.
    is_averaged : numpy.ndarray of bool
        Which of them enter the mean of rates.

    Returns
    -------
    pandas.DataFrame
    """
    points = pd.DataFrame(
        {
            "at": [FIXED_RATE] * len(rates) + [ALL_MARKS, MARKED, MEAN_OF_RATES],
            "rate": [*rates, np.nan, np.nan, np.nan],
        }
    )

    def append_mean(values: np.ndarray) -> np.ndarray:
        mean = values[..., np.flatnonzero(is_averaged)].mean(-1, keepdims=True)
        return np.concatenate([values, mean], -1)

    metrics, samples = list(map(append_mean, metrics)), list(map(append_mean, samples))
    parts = []
    for name, data, values, resampled in zip(
        ("first", "second"), datasets, metrics, samples, strict=False
    ):
        thresholds = np.append(_compute_thresholds(data, rates), [np.nan] * 3)
        for row, (names, patient_count) in enumerate(_describe_metrics(data)):
            if names["measure"] == "sensitivity":
                # A mean over thresholds can have less than binomial variance.
                total = np.where(points["at"] == MEAN_OF_RATES, np.inf, names["total"])
                interval = intervals.compute_proportion_interval(
                    values[row], resampled[:, row], patient_count, total
                )
            else:
                interval = intervals.compute_rate_interval(
                    values[row], resampled[:, row], patient_count, names["total"]
                )
            count = (values[row] * names["total"]).round()
            count[-1] = np.nan
            columns = {
                "count": count,
                "value": values[row],
                "low": interval[0],
                "high": interval[1],
            }
            columns["threshold"] = thresholds
            parts.append(points.assign(findings=name, **names, **columns))
    if len(datasets) == 2:
        values, resampled = metrics[0] - metrics[1], samples[0] - samples[1]
        for row, (names, patient_count) in enumerate(_describe_metrics(datasets[0])):
            bound = 1 if names["measure"] == "sensitivity" else np.inf
            low, high, p = intervals.compute_paired_test(
                values[row], resampled[:, row], patient_count, bound
            )
            if names["measure"] == "sensitivity":
                p[:-1] = intervals.bound_by_sign_test(p[:-1], values[row, :-1] * names["total"])
            columns = {"value": values[row], "low": low, "high": high, "p": p}
            parts.append(points.assign(findings="difference", **names, **columns))
    table = pd.concat(parts, ignore_index=True)
    # The false-mark rate at a fixed rate is that rate by definition.
    table = table[(table["measure"] == "sensitivity") | table["at"].isin([ALL_MARKS, MARKED])]
    return table.reindex(columns=_COLUMNS).astype({"count": "Int64"})


def _compute_thresholds(data: FrocData, rates: np.ndarray) -> np.ndarray:
    """Return the lowest score that does not exceed each rate as a threshold, or NaN if none."""
    lesion_scores = data.units["polyp", ANY_SIZE]["score"]
    curve = froc(lesion_scores, data.false_marks["score"], int(data.scan_counts.sum()))
    point_counts = np.searchsorted(curve["false_marks_per_scan"], rates, "right")
    return np.append(np.nan, curve["threshold"])[point_counts]


def _describe_metrics(data: FrocData) -> Iterator[tuple[dict, int]]:
    """Yield each metric's labels, and the number of patients who contribute to it."""
    for (level, size), unit in data.units.items():
        names = {"measure": "sensitivity", "by": level, "size": size, "total": len(unit)}
        yield names, unit["patient"].nunique()
    patient_count = int(np.count_nonzero(data.scan_counts))
    for level, total in (("scan", int(data.scan_counts.sum())), ("patient", patient_count)):
        names = {"measure": f"false_marks_per_{level}", "by": level, "size": ANY_SIZE}
        yield names | {"total": total}, patient_count
