"""ROC metrics for any weights on the patients."""

import numpy as np
from numpy.typing import ArrayLike

from mtdist._numeric.jit import jit
from mtdist.evaluation.binormal import (
    FITTED,
    compute_az,
    compute_merge_stride,
    maximize_likelihood,
    merge_runs,
)
from mtdist.evaluation.roc import count_by_score, encode_groups, validate_cases

# Indices on the last axis. AZ is the empirical area where there is no binormal fit.
AUC, REMOVED, AZ, UNFITTED, TPF = range(5)
# More categories change Az by a negligible fraction of its standard error, and slow each refit.
MAX_REFIT_CATEGORIES = 500


class RocStatistic:
    """A `Statistic` whose result has the shape (resamples, score columns, metrics).

    Parameters
    ----------
    labels, scores, groups
        As for `auc_covariance`.
    binormal : bool
        Whether to fit the binormal curve to each resample.
    fpf : array_like
        Increasing false-positive fractions. The metrics from index `TPF` on are the curve at these.
    """

    def __init__(
        self,
        labels: ArrayLike,
        scores: ArrayLike,
        groups: ArrayLike | None = None,
        binormal: bool = False,
        fpf: ArrayLike = (),
    ) -> None:
        positive, scores = validate_cases(labels, scores)
        self.binormal, self.fpf = binormal, np.array(fpf, float)
        self.group = encode_groups(groups, len(positive)).astype(np.uint32)
        self.class_flags = np.zeros(self.group.max() + 1, np.uint8)
        self.class_flags[self.group[positive]] |= 1
        self.class_flags[self.group[~positive]] |= 2
        # The only sort: each case gets its cell in a table of classes by truth-state runs.
        self.columns = []
        for column in scores.T:
            _, level_index, counts = count_by_score(positive, column)
            merged, run = merge_runs(counts)
            runs = merged.shape[1]
            self.columns.append((runs, (run[level_index] + positive * runs).astype(np.uint32)))

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        """Return the metrics for each row of patient counts."""
        metrics = np.empty((len(self.columns), len(counts), TPF + len(self.fpf)))
        for (runs, cell), out in zip(self.columns, metrics, strict=True):
            tables = np.zeros((len(counts), 2, runs), np.int64)
            _count_cells(counts, self.group, cell, tables.reshape(len(counts), -1))
            _compute_empirical_metrics(tables, self.fpf, out)
            if self.binormal:
                _compute_binormal_areas(tables, out)
        return metrics.swapaxes(0, 1)


@jit
def _count_cells(
    counts: np.ndarray, group: np.ndarray, cell: np.ndarray, tables: np.ndarray
) -> None:
    for row in range(len(counts)):
        weight, table = counts[row], tables[row]
        for case in range(len(cell)):
            table[cell[case]] += weight[group[case]]


@jit
def _compute_empirical_metrics(tables: np.ndarray, fpf: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(tables)):
        negative, positive = tables[row, 0], tables[row, 1]
        negatives = positives = twice_ordered = removed = 0
        for run in range(len(negative)):
            twice_ordered += positive[run] * (2 * negatives + negative[run])
            negatives += negative[run]
            positives += positive[run]
            removed = removed if positives else negatives
        out[row, AUC] = out[row, AZ] = twice_ordered / (2 * negatives * positives)
        out[row, REMOVED], out[row, UNFITTED] = removed / negatives, 1
        run, false, true = len(negative) - 1, 0, 0
        for point in range(len(fpf)):
            allowed = fpf[point] * negatives
            while run >= 0 and false + negative[run] <= allowed:
                run, false, true = run - 1, false + negative[run], true + positive[run]
            tied = positive[run] * (allowed - false) / negative[run] if run >= 0 else 0.0
            out[row, TPF + point] = (true + tied) / positives


@jit
def _compute_binormal_areas(tables: np.ndarray, out: np.ndarray) -> None:
    for row in range(len(tables)):
        runs = merge_runs(tables[row])[0]
        stride = compute_merge_stride(runs.shape[1], MAX_REFIT_CATEGORIES)
        merged = np.zeros((2, -(-runs.shape[1] // stride)), np.int64)
        for run in range(runs.shape[1]):
            merged[0, run // stride] += runs[0, run]
            merged[1, run // stride] += runs[1, run]
        status, a, b, _, _ = maximize_likelihood(merged)
        if status == FITTED:
            out[row, AZ], out[row, UNFITTED] = compute_az(a, b), 0
