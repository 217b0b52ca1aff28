"""Least squares over a fixed set of kernel centers, from sums that can be added up in parts."""

import zlib
from dataclasses import dataclass

import numpy as np

from mtdist._numeric.threads import map_threads, split_range
from mtdist.regression.inference import Basis

# Both are fixed, so that the order of additions does not depend on the number of threads.
BLOCK_SIZE = 1024
BLOCKS_PER_BATCH = 16


@dataclass(frozen=True, eq=False)
class KernelSums:
    """The weighted sum of z zᵀ over samples, where z is (kernel values, 1, target).

    Sums of different samples can be added with `+` or `sum`, and subtracted with `-`.

    Parameters
    ----------
    moments : ndarray of shape (n_centers + 2, n_centers + 2)
        The sum. It is float64, because solving from it squares the condition number.
    basis_key : int
        A checksum of the centers and the kernel's width.
    """

    moments: np.ndarray
    basis_key: int

    @classmethod
    def from_samples(
        cls, basis: Basis, X: np.ndarray, y: np.ndarray, weights: np.ndarray
    ) -> "KernelSums":
        """Compute the sums of the weighted samples `X` and `y` in `basis`."""

        def sum_block(span: tuple[int, int]) -> np.ndarray:
            part = slice(*span)
            z = basis.compute_matrix(X[part], extra_rows=2)
            z[-2], z[-1] = 1, y[part]
            z *= np.sqrt(weights[part])
            return z @ z.T

        moments = np.zeros((len(basis.centers) + 2,) * 2)
        blocks = split_range(len(X), BLOCK_SIZE)
        for start, stop in split_range(len(blocks), BLOCKS_PER_BATCH):
            for part in map_threads(sum_block, blocks[start:stop]):
                moments += part
        return cls(moments, compute_basis_key(basis))

    @property
    def weight(self) -> float:
        """The total weight: without sample weights, the number of samples."""
        return float(self.moments[-2, -2])

    def validate_basis(self, key: int) -> None:
        """Raise ValueError unless the sums were computed in the basis with this `key`."""
        if key != self.basis_key:
            raise ValueError("`sums` was computed for other centers or another `sigma`")

    def __add__(self, other: "KernelSums") -> "KernelSums":
        other.validate_basis(self.basis_key)
        return KernelSums(self.moments + other.moments, self.basis_key)

    def __radd__(self, other: int) -> "KernelSums":
        return self if other == 0 else NotImplemented

    def __sub__(self, other: "KernelSums") -> "KernelSums":
        return self + KernelSums(-other.moments, other.basis_key)


def compute_basis_key(basis: Basis) -> int:
    """Return a checksum of the centers and the kernel's width."""
    return zlib.crc32(np.append(basis.centers, basis.kernel.length).tobytes())
