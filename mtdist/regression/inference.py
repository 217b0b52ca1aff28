"""Inference for all kernel models. This module does not import scikit-learn."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from mtdist._numeric.threads import get_thread_count, map_threads, split_range
from mtdist.regression import tiles
from mtdist.regression.kernels import Kernel

# Predictions must be accurate to 1e-3. This bound on the probes leaves a margin for other inputs.
MAX_FLOAT32_ERROR = 3e-4
PROBE_COUNT = 256
# A model with fewer numbers than this in its centers gains too little from float32.
MIN_FLOAT32_SIZE = 4096
# The number of multiply-adds that justifies starting a thread.
OPERATIONS_PER_THREAD = 2**25


class Rows(NamedTuple):
    """An implicit matrix whose row i is values[starts[i] + offsets]."""

    values: np.ndarray
    starts: np.ndarray
    offsets: np.ndarray

    @classmethod
    def from_matrix(cls, X: np.ndarray) -> "Rows":
        """Wrap a 2-D array."""
        count, depth = X.shape
        return cls(np.ravel(X), np.arange(count) * depth, np.arange(depth))

    def select_rows(self, index: np.ndarray | slice) -> "Rows":
        """Return the rows at `index`, without copying values."""
        return self._replace(starts=self.starts[index])

    def to_matrix(self) -> np.ndarray:
        """Build the explicit matrix."""
        return self.values[self.starts[:, None] + self.offsets]

    def as_type(self, dtype: np.dtype) -> "Rows":
        """Convert the values that the rows use to `dtype`."""
        if self.values.dtype == dtype and self.values.flags.writeable:
            return self
        low, high = self.starts.min(), self.starts.max() + self.offsets.max() + 1
        with np.errstate(over="ignore"):  # an overflowing row exceeds every `float32_limit`
            if high - low > self.starts.size * self.offsets.size:
                return Rows.from_matrix(self.to_matrix().astype(dtype))
            return Rows(self.values[low:high].astype(dtype), self.starts - low, self.offsets)


class Basis:
    """The kernel functions of a set of centers, in the memory layout of `tiles`."""

    def __init__(self, kernel: Kernel, centers: np.ndarray, dtype: DTypeLike = np.float64) -> None:
        self.kernel, self.dtype, self.centers = kernel, np.dtype(dtype), centers
        # Distances do not depend on the origin, and the mean minimizes their rounding error.
        is_translation_invariant = kernel.is_radial and len(centers)
        origin = centers[:: len(centers) // 64 + 1].mean(axis=0) if is_translation_invariant else 0
        self._origin = np.full(centers.shape[1], origin, self.dtype)
        self._groups = tiles.allocate_blocks(
            len(centers), self._origin.size, tiles.GROUP_SIZE, self.dtype
        )
        if len(centers):
            self._pack_rows(Rows.from_matrix(centers), 0, self._groups, np.empty(len(centers)))

    def compute_matrix(self, X: np.ndarray, extra_rows: int = 0) -> np.ndarray:
        """Return the kernel matrix (centers, rows of `X`), with `extra_rows` uninitialized rows."""
        count = len(self.centers)
        matrix = np.empty((count + extra_rows, len(X)), self.dtype)
        self._evaluate_tiles(Rows.from_matrix(X), np.zeros(count), matrix[:count])
        if self.kernel.linear:
            matrix[:count] += (self.kernel.linear * self.centers.astype(self.dtype)) @ X.T
        return matrix

    def compute_sums(self, rows: Rows, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return weights @ kernel matrix, and each row's squared norm in kernel lengths."""
        sums, norms = self._evaluate_tiles(rows, weights, np.empty((0, 0), self.dtype))
        if self.kernel.linear:
            slope = self.kernel.linear * weights @ self.centers
            sums += Basis(Kernel("linear"), slope[None], self.dtype).compute_sums(rows, np.ones(1))[
                0
            ]
        return sums, norms

    def compute_norms(self, X: np.ndarray) -> np.ndarray:
        """Return the squared norms that `compute_sums` returns."""
        centered = (X[start:stop] - self._origin for start, stop in split_range(len(X), 1024))
        return np.concatenate([np.vecdot(part, part) for part in centered]) / self.kernel.length**2

    def _evaluate_tiles(
        self, rows: Rows, weights: np.ndarray, matrix: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        if rows.offsets.size != self._origin.size:
            raise ValueError(f"`X` must have {self._origin.size} features, got {rows.offsets.size}")
        count, width = len(rows.starts), tiles.PANEL_BYTES // self.dtype.itemsize
        sums, norms = np.zeros(count), np.empty(count)
        grouped = np.zeros((len(self._groups), tiles.GROUP_SIZE), self.dtype)
        grouped.flat[: len(weights)] = weights
        code, shape = self.kernel.code, float(self.kernel.shape)
        step = width * max(1, tiles.CACHED_BYTES // (tiles.PANEL_BYTES * self._groups.shape[1]))
        chunks = iter(split_range(count, step))

        def process_chunks(_: int) -> None:
            panels = tiles.allocate_blocks(min(step, count), self._origin.size, width, self.dtype)
            scratch = tiles.allocate_aligned_zeros((tiles.GROUP_SIZE + 1, width), self.dtype)
            for start, stop in chunks:
                part, used = slice(start, stop), panels[: math.ceil((stop - start) / width)]
                self._pack_rows(rows.select_rows(part), 1, used, norms[part])
                tiles.sum_tiles(
                    self._groups, grouped, used, code, shape, scratch, sums[part], matrix, start
                )

        useful_threads = 1 + count * self._groups.size // OPERATIONS_PER_THREAD
        map_threads(process_chunks, range(min(get_thread_count(), useful_threads)))
        return sums, norms

    def _pack_rows(self, rows: Rows, side: int, blocks: np.ndarray, norms: np.ndarray) -> None:
        gain, code = 1 / float(self.kernel.length), self.kernel.code
        tiles.pack_rows(*rows.as_type(self.dtype), self._origin, gain, code, side, blocks, norms)


@dataclass(frozen=True, eq=False)
class Expansion:
    """A fitted kernel model: f(x) = intercept + sum of weights[j] * kernel(centers[j], x).

    A row's result depends on neither the other rows nor the number of threads.

    Parameters
    ----------
    kernel : Kernel
        The kernel function.
    centers : ndarray of shape (n_centers, n_features)
        Its centers.
    weights : ndarray of shape (n_centers,)
        Their coefficients.
    intercept : float, default 0.0
        The constant term.
    float32_limit : float, default 0.0
        Rows with a lower squared norm are computed in float32, and the others in float64.
    """

    kernel: Kernel
    centers: np.ndarray
    weights: np.ndarray
    intercept: float = 0.0
    float32_limit: float = 0.0

    def __post_init__(self) -> None:
        if self.centers.ndim != 2 or self.weights.shape != self.centers.shape[:1]:
            raise ValueError(
                "`centers` must be 2-D and `weights` must have one value per center, got shapes "
                f"{self.centers.shape} and {self.weights.shape}"
            )

    def __repr__(self) -> str:
        return f"<Expansion of {len(self.centers)} centers, {self.kernel}>"

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Evaluate the function.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        ndarray of shape (n_samples,)

        Raises
        ------
        ValueError
            If `X` has the wrong number of features, or is not finite.
        """
        return self._evaluate_rows(Rows.from_matrix(X))

    def predict_patches(
        self, values: np.ndarray, starts: np.ndarray, offsets: np.ndarray
    ) -> np.ndarray:
        """Evaluate the function on patches of an array, without copying the patches.

        Parameters
        ----------
        values : ndarray
            The voxels.
        starts : ndarray of shape (n_samples,)
            The flat index of each patch's origin.
        offsets : ndarray of shape (n_features,)
            The flat offsets of a patch's voxels.

        Returns
        -------
        ndarray of shape (n_samples,)
            The same as `predict(values.ravel()[starts[:, None] + offsets])`.

        Raises
        ------
        IndexError
            If a patch extends beyond `values`.
        """
        starts, offsets = np.array(starts, np.intp), np.array(offsets, np.intp)
        if starts.size and not (
            starts.min() + offsets.min() >= 0 and starts.max() + offsets.max() < values.size
        ):
            raise IndexError(f"`starts` + `offsets` must be from 0 to {values.size - 1}")
        lowest = offsets.min()
        return self._evaluate_rows(Rows(np.ravel(values), starts + lowest, offsets - lowest))

    def measure_float32_limit(self, X: np.ndarray, target_range: float) -> float:
        """Measure the squared norm up to which float32 is accurate enough.

        Parameters
        ----------
        X : ndarray of shape (n_samples, n_features)
            Typical inputs.
        target_range : float
            The range of the targets. A range under 1 lowers the allowed error in proportion.

        Returns
        -------
        float
            A value for `float32_limit`; 0 if float32 must not be used.
        """
        if self.centers.size < MIN_FLOAT32_SIZE:
            return 0.0
        # Rounding grows with the norm and peaks on a center, so those rows are probed.
        norms = self.float64_basis.compute_norms(X)
        heaviest = np.argsort(np.abs(self.weights))[-PROBE_COUNT // 4 :]
        probes = [X[np.argsort(norms)[-PROBE_COUNT // 4 :]], self.centers[heaviest]]
        rows = Rows.from_matrix(np.vstack([*probes, X[:: 2 * len(X) // PROBE_COUNT + 1]]))
        approximate, _ = self.float32_basis.compute_sums(rows, self.weights)
        exact, _ = self.float64_basis.compute_sums(rows, self.weights)
        if not np.abs(approximate - exact).max() <= MAX_FLOAT32_ERROR * min(target_range, 1):
            return 0.0
        # Up to this norm the rounding error at most doubles.
        power = self.kernel.shape if self.kernel.name == "polynomial" else 1
        return float(norms.max() * 2 ** (1 / power))

    def _evaluate_rows(self, rows: Rows) -> np.ndarray:
        float64_rows: np.ndarray = np.arange(len(rows.starts))
        sums = np.empty(float64_rows.size)
        if self.float32_limit:
            sums, norms = self.float32_basis.compute_sums(rows, self.weights)
            float64_rows = float64_rows[~(norms < self.float32_limit)]
        if float64_rows.size:
            sums[float64_rows], norms = self.float64_basis.compute_sums(
                rows.select_rows(float64_rows), self.weights
            )
            if not np.isfinite(norms).all():
                raise ValueError("`X` contains NaN, infinity or a value too large to square")
        return sums + self.intercept

    @cached_property
    def float32_basis(self) -> Basis:
        """The centers, prepared for float32."""
        return Basis(self.kernel, self.centers, np.float32)

    @cached_property
    def float64_basis(self) -> Basis:
        """The centers, prepared for float64."""
        return Basis(self.kernel, self.centers, np.float64)
