"""Bootstrap resamples, each represented by the number of times that every patient is drawn."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from mtdist._numeric.jit import jit

_BATCH_DRAWS = 1 << 16


class Statistic(Protocol):
    """Presorted data whose metrics can be computed with any weights on the patients."""

    # Bit flags per patient, such as "has a positive". A resample that lacks a flag is redrawn.
    class_flags: np.ndarray

    def __call__(self, counts: np.ndarray) -> np.ndarray:
        """Return one row of metrics for each row of `counts` (resamples, patients)."""


def compute_observed_metrics(statistic: Statistic) -> np.ndarray:
    """Return the metrics of the sample itself, in which every patient has weight 1."""
    return statistic(np.ones((1, len(statistic.class_flags)), np.int32))[0]


def compute_resampled_metrics(statistic: Statistic, seed: int, span: tuple[int, int]) -> np.ndarray:
    """Return the metrics of the resamples in ``range(*span)``."""
    return np.concatenate(
        [statistic(counts) for counts in draw_counts(statistic.class_flags, seed, span)]
    )


def get_batch_size(patient_count: int) -> int:
    """Return the number of resamples that share a random stream."""
    return min(max(_BATCH_DRAWS // patient_count, 1), 125)


def draw_counts(class_flags: np.ndarray, seed: int, span: tuple[int, int]) -> Iterator[np.ndarray]:
    """Yield counts (resamples, patients) in batches.

    Each batch has its own random stream, so a resample depends only on `seed` and its index.
    """
    (start, stop), patient_count = span, len(class_flags)
    size, required_flags = get_batch_size(patient_count), int(np.bitwise_or.reduce(class_flags))
    for first in range(start - start % size, stop, size):
        rng = np.random.default_rng([seed, first])
        counts, filled = np.empty((size, patient_count), np.int32), 0
        while filled < size:
            drawn = rng.integers(
                patient_count, size=(size - filled, patient_count), dtype=np.uint32
            )
            filled += _count_draws(drawn, class_flags, required_flags, counts[filled:])
        yield counts[max(start - first, 0) : stop - first]


@jit
def _count_draws(
    drawn: np.ndarray, class_flags: np.ndarray, required_flags: int, counts: np.ndarray
) -> int:
    """Fill `counts` from the rows of `drawn` that have every flag, and return their number."""
    valid_count = 0
    for row in range(len(drawn)):
        row_counts, flags = counts[valid_count], 0
        for patient in range(len(row_counts)):
            row_counts[patient] = 0
        for index in range(drawn.shape[1]):
            row_counts[drawn[row, index]] += 1
        for patient in range(len(row_counts)):
            flags |= class_flags[patient] if row_counts[patient] else 0
            if flags == required_flags:
                valid_count += 1
                break
    return valid_count
