"""Gaussian kernel regression with a fixed budget of centers, for any number of samples."""

from typing import Any, Self

import numpy as np
from scipy import linalg
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from mtdist._numeric.threads import limit_threads
from mtdist._numeric.validation import COUNT, NONE, POSITIVE, SEED
from mtdist.regression.base import FLOAT_DTYPES, KernelRegressor
from mtdist.regression.centers import select_centers
from mtdist.regression.inference import Basis
from mtdist.regression.kernels import Kernel
from mtdist.regression.sums import KernelSums, compute_basis_key

# The penalty on the squared weights, relative to `alpha`. Large weights would need float64.
WEIGHT_RIDGE = 0.01
# Sigma, as a fraction of the inputs' RMS radius. Held-out error on CT is flat from 0.4 to 0.7.
DEFAULT_WIDTH = 0.6


class CompactKernelRegressor(KernelRegressor):
    """Kernel ridge regression over a fixed number of Gaussians that are centered on samples.

    Prediction time does not depend on the number of samples. `fit` has three steps, which can be
    called separately: `choose_centres` on a sample, `accumulate` on each part of the data, and
    `solve` on the sum of the results.

    Parameters
    ----------
    n_centres : int, default 512
        The maximum number of Gaussians.
    sigma : float, optional
        Their width. By default it is proportional to the inputs' RMS distance from their mean.
    alpha : float, default 0.1
        The weight of the function's squared norm, relative to the summed squared error.
    random_state : int, RandomState or None, default 0
        Seeds the selection of centers.

    Examples
    --------
    >>> X = np.linspace(0, 3, 50)[:, None]
    >>> model = CompactKernelRegressor().fit(X, np.sin(X[:, 0]))
    >>> round(float(model.predict([[1.57]])[0]), 1)
    1.0
    """

    _rules = {"n_centres": COUNT, "sigma": POSITIVE | NONE, "alpha": POSITIVE, "random_state": SEED}

    def __init__(
        self,
        n_centres: int = 512,
        sigma: float | None = None,
        alpha: float = 0.1,
        random_state: int | None = 0,
    ) -> None:
        self.n_centres = n_centres
        self.sigma = sigma
        self.alpha = alpha
        self.random_state = random_state

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Select the centers and solve for their weights.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights.

        Returns
        -------
        self

        Raises
        ------
        InputError
            If a parameter is invalid.
        """
        self.choose_centres(X, y, sample_weight)
        return self.solve(self.accumulate(X, y, sample_weight))

    def choose_centres(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        """Set `centers_` and `sigma_` from a sample. A few thousand rows are enough.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights.

        Returns
        -------
        self

        Raises
        ------
        InputError
            If a parameter is invalid.
        """
        X, y = self._validate_training_data(X, y)
        weights = _validate_weights(sample_weight, len(X))
        if not weights.any():
            raise ValueError("`sample_weight` must contain a non-zero weight, got only zeros")
        self.__dict__.pop("weights_", None)
        rng = check_random_state(self.random_state)
        with limit_threads(1):  # many small products, which threads would only slow
            self.centers_, radius = select_centers(X, weights, self.n_centres, rng)
        self.sigma_ = float(self.sigma or DEFAULT_WIDTH * radius or 1)
        return self

    def accumulate(self, X: Any, y: Any, sample_weight: Any = None) -> KernelSums:
        """Compute the least-squares sums of some samples, without changing the estimator.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        y : array-like of shape (n_samples,)
            The targets.
        sample_weight : array-like of shape (n_samples,), optional
            Non-negative weights.

        Returns
        -------
        KernelSums
            Sums that can be added to those of other samples.
        """
        check_is_fitted(self, "centers_")
        X, y = validate_data(self, X, y, dtype=FLOAT_DTYPES, y_numeric=True, reset=False)
        weights = _validate_weights(sample_weight, len(X))
        return KernelSums.from_samples(Basis(self._make_kernel(), self.centers_), X, y, weights)

    def solve(self, sums: KernelSums) -> Self:
        """Solve for the weights. It can be called again with other sums or another `alpha`.

        Parameters
        ----------
        sums : KernelSums
            A result of `accumulate`, or a sum of such results.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If `sums` is empty, or was computed for other centers.
        """
        check_is_fitted(self, "centers_")
        self.validate_parameters()
        basis = Basis(self._make_kernel(), self.centers_)
        sums.validate_basis(compute_basis_key(basis))
        if not sums.weight > 0:
            raise ValueError(f"`sums` must have a total weight > 0, got {sums.weight}")
        moments = sums.moments / sums.weight
        means = moments[-2]
        covariance = moments - np.outer(means, means)
        penalty = self.alpha / sums.weight
        system = covariance[:-2, :-2] + penalty * basis.compute_matrix(self.centers_)
        rounding = 1e-14 * np.trace(moments[:-2, :-2])  # keeps the system positive definite
        system.flat[:: len(system) + 1] += WEIGHT_RIDGE * penalty + rounding
        weights = linalg.cho_solve(linalg.cho_factor(system), covariance[:-2, -1])
        target_range = 4 * np.sqrt(max(covariance[-1, -1], 0))
        self._store_fit(
            self.centers_, weights, means[-1] - weights @ means[:-2], self.centers_, target_range
        )
        return self

    def _make_kernel(self) -> Kernel:
        return Kernel("gaussian", self.sigma_)


def _validate_weights(sample_weight: Any, count: int) -> np.ndarray:
    if sample_weight is None:
        return np.ones(count)
    weights = check_array(
        sample_weight,
        dtype=np.float64,
        ensure_2d=False,
        ensure_non_negative=True,
        input_name="sample_weight",
    )
    if weights.shape != (count,):
        raise ValueError(f"`sample_weight` must have shape ({count},), got {weights.shape}")
    return weights
