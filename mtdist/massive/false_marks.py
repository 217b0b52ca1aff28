"""The rate of false marks against the threshold. Importing this module does not load NumPy."""

from __future__ import annotations

from bisect import bisect_right
from dataclasses import dataclass
from typing import TYPE_CHECKING, Self

from mtdist.errors import InputError

if TYPE_CHECKING:
    from numpy.typing import ArrayLike

MAX_POINT_COUNT = 400


@dataclass(frozen=True, repr=False)
class FalseMarkCurve:
    """False marks per scan at a series of thresholds, on scans that a model was not fitted to.

    Parameters
    ----------
    rates : tuple of float
        The false marks per scan, in increasing order.
    thresholds : tuple of float
        The threshold that gives each rate.
    """

    rates: tuple[float, ...]
    thresholds: tuple[float, ...]

    def __repr__(self) -> str:
        return f"<FalseMarkCurve: {self.rates[0]:.3g} to {self.rates[-1]:.3g} per scan>"

    @classmethod
    def from_scores(cls, scores: ArrayLike, scan_count: int) -> Self:
        """Compute the curve at up to `MAX_POINT_COUNT` geometrically spaced rates.

        Parameters
        ----------
        scores : array-like
            The held-out scores of all non-polyps that can be marked. It must not be empty.
        scan_count : int
            The number of scans, including those with no candidate.

        Returns
        -------
        FalseMarkCurve
        """
        import numpy as np  # imported late: `mtdist status` reads a model's header

        ascending = np.sort(np.asarray(scores, float))
        ranks = np.geomspace(1, len(ascending), MAX_POINT_COUNT).round().astype(int)
        thresholds = np.unique(ascending[-ranks])[::-1]
        counts = len(ascending) - np.searchsorted(ascending, thresholds)
        return cls(tuple((counts / scan_count).tolist()), tuple(thresholds.tolist()))

    def find_threshold(self, false_marks_per_scan: float) -> float:
        """Return the lowest threshold of the curve whose rate is at most `false_marks_per_scan`.

        Parameters
        ----------
        false_marks_per_scan : float
            The highest acceptable rate.

        Returns
        -------
        float

        Raises
        ------
        InputError
            If the rate is below the lowest that was measured.

        Examples
        --------
        >>> FalseMarkCurve.from_scores([0.9, 0.7, 0.4, 0.1], scan_count=2).find_threshold(1)
        0.7
        """
        if not (point_count := bisect_right(self.rates, false_marks_per_scan)):
            raise InputError(
                f"`false_marks_per_scan` must be >= {self.rates[0]:g}, the lowest rate that was "
                f"measured for this model, got {false_marks_per_scan:g}"
            )
        return self.thresholds[point_count - 1]
