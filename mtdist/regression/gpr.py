"""Gaussian process regression with the five covariances of the massive-training paper."""

from contextlib import AbstractContextManager
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import linalg
from sklearn.utils import check_random_state

from mtdist._numeric.threads import get_thread_count, limit_threads, split_range
from mtdist._numeric.validation import COUNT, NONE, NOT_NEGATIVE, POSITIVE, SEED, make_choice_rule
from mtdist.errors import InputError
from mtdist.regression import likelihood
from mtdist.regression.base import KernelRegressor
from mtdist.regression.inference import Basis
from mtdist.regression.kernels import Kernel

COVARIANCES = ("matern", "neural_network", "rational_quadratic", "gaussian", "gaussian_linear")
# A float64 matrix of this order takes 2 GB.
MAX_MATRIX_ORDER = 16_000
AUTO_MAX_EXACT_SAMPLES = 12_000
AUTO_ACTIVE_COUNT = 4096
# The projected process takes its variance from this many of its centers, which bounds the model's
# size. Fewer centers explain less, so the variance is overestimated.
MAX_VARIANCE_CENTERS = 2048
BLOCK_SIZE = 2048
MAX_VECTOR_PRODUCT_ROWS = 8  # for so few rows, BLAS's copy of the factor costs more than it saves


class KernelGPR(KernelRegressor):
    """Regression by a zero-mean Gaussian process with independent noise.

    Parameters
    ----------
    covariance : str, default "matern"
        "matern", "neural_network", "rational_quadratic", "gaussian" or "gaussian_linear".
    length, amplitude, noise : float, optional
        The length scale, the signal variance and the noise variance. Those that are None maximize
        the marginal likelihood. `noise=0` is the paper's noiseless prediction.
    n_active : int, "auto" or None, default "auto"
        The maximum number of samples of an exact fit; None is no limit. A larger fit is the
        projected process, which uses all samples through `n_active` random centers, half of them
        with zero targets. "auto" is 4,096, but keeps the mean exact up to 12,000 samples.
    n_search : int, default 1024
        The number of random samples that select the hyperparameters.
    random_state : int, RandomState or None, default 0
        Seeds both random subsets.

    Attributes
    ----------
    hyperparameters_ : dict
        The fixed and the selected values.
    log_marginal_likelihood_ : float
        The value for the `n_search` samples.

    Examples
    --------
    >>> X = np.linspace(0, 3, 50)[:, None]
    >>> model = KernelGPR().fit(X, np.sin(X[:, 0]))
    >>> round(float(model.predict([[1.57]])[0]), 1)
    1.0
    """

    _rules = {
        "covariance": make_choice_rule(*COVARIANCES),
        "length": POSITIVE | NONE,
        "amplitude": POSITIVE | NONE,
        "noise": NOT_NEGATIVE | NONE,
        "n_active": COUNT | make_choice_rule("auto") | NONE,
        "n_search": COUNT,
        "random_state": SEED,
    }

    def __init__(
        self,
        covariance: str = "matern",
        length: float | None = None,
        amplitude: float | None = None,
        noise: float | None = None,
        n_active: int | str | None = "auto",
        n_search: int = 1024,
        random_state: int | None = 0,
    ) -> None:
        self.covariance = covariance
        self.length = length
        self.amplitude = amplitude
        self.noise = noise
        self.n_active = n_active
        self.n_search = n_search
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Select the hyperparameters and solve for the weights.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        y : array-like of shape (n_samples,)
            The targets.

        Returns
        -------
        self

        Raises
        ------
        InputError
            If a parameter is invalid, or a matrix would exceed 2 GB.
        """
        X, y = self._validate_training_data(X, y)
        active_count, search_count = self._get_active_count(len(y)), min(self.n_search, len(y))
        if max(active_count, 2 * search_count) > MAX_MATRIX_ORDER:
            raise InputError(
                f"`n_active` must be <= {MAX_MATRIX_ORDER} and `n_search` <= "
                f"{MAX_MATRIX_ORDER // 2} for {len(y)} samples, "
                f"got {self.n_active} and {self.n_search}"
            )
        rng = check_random_state(self.random_state)
        sample = rng.permutation(len(y))[:search_count]
        parameters = {"length": self.length, "amplitude": self.amplitude, "noise": self.noise}
        fixed = {name: value for name, value in parameters.items() if value is not None}
        with _limit_threads_for_order(search_count):
            values, self.log_marginal_likelihood_ = likelihood.search_hyperparameters(
                self.covariance, fixed, X[sample].astype(np.float64), y[sample]
            )
        self.hyperparameters_ = {
            name: float(getattr(values, name))
            for name in likelihood.get_parameter_names(self.covariance)
        }
        subset = _permute_balanced(y, rng)[:active_count]
        with _limit_threads_for_order(active_count):
            weights, self.variance_factor_ = self._solve_weights(X, y, subset)
        self._store_fit(X[subset], weights, 0, X, np.ptp(y))
        return self

    def _get_active_count(self, sample_count: int) -> int:
        if isinstance(self.n_active, str):
            return sample_count if sample_count <= AUTO_MAX_EXACT_SAMPLES else AUTO_ACTIVE_COUNT
        return min(self.n_active or sample_count, sample_count)

    def _solve_weights(
        self, X: np.ndarray, y: np.ndarray, subset: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the weights, and a lower triangular R with explained variance |R k(x)|²."""
        ridge = self.hyperparameters_["noise"] / self.hyperparameters_["amplitude"]
        basis = Basis(self._make_kernel(), X[subset])
        if len(subset) < len(y):
            return _solve_projected(basis, X, y, ridge)
        factor = likelihood.factorize_gram(basis.compute_matrix(basis.centers), ridge)
        weights = linalg.cho_solve((factor, True), y[subset], check_finite=False)
        if self.n_active != "auto" or len(y) <= AUTO_ACTIVE_COUNT:
            return weights, linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
        del factor
        return weights, self._solve_weights(X, y, subset[:MAX_VARIANCE_CENTERS])[1]

    def predict(self, X: ArrayLike, return_std: bool = False) -> Any:
        """Predict the mean, and optionally the standard deviation of a new observation.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        return_std : bool, default False
            Whether to return the standard deviation too.

        Returns
        -------
        mean : ndarray of shape (n_samples,)
        std : ndarray of shape (n_samples,)
            Includes the noise. Returned only with `return_std`.
        """
        mean, X = self.expansion(), self._validate_inputs(X)
        return (mean.predict(X), self._predict_std(X)) if return_std else mean.predict(X)

    def _predict_std(self, X: np.ndarray) -> np.ndarray:
        kernel, values = self._make_kernel(), self.hyperparameters_
        factor, unexplained = np.asfortranarray(self.variance_factor_), np.empty(len(X))
        basis = self.expansion().float64_basis
        if len(factor) < len(self.centers_):
            basis = Basis(kernel, self.centers_[: len(factor)])
        with _limit_threads_for_order(len(factor)):
            for start, stop in split_range(len(X), BLOCK_SIZE):
                part = X[start:stop].astype(np.float64)
                cross = basis.compute_matrix(part).T
                if len(part) <= MAX_VECTOR_PRODUCT_ROWS:
                    projections = np.array(
                        [linalg.blas.dtrmv(factor, row, lower=1) for row in cross]
                    )
                else:
                    projections = linalg.blas.dtrmm(
                        1, factor, cross, 1, lower=1, trans_a=1, overwrite_b=1
                    )
                explained = np.einsum("ij,ij->i", projections, projections)
                unexplained[start:stop] = _compute_prior_variance(kernel, part) - explained
        return np.sqrt(values["amplitude"] * unexplained.clip(0) + values["noise"])

    def _make_kernel(self) -> Kernel:
        return likelihood.Hyperparameters(**self.hyperparameters_).make_kernel(self.covariance)


def _limit_threads_for_order(order: int) -> AbstractContextManager[None]:
    """Use one thread for a small matrix, where synchronization would dominate."""
    return limit_threads(get_thread_count() if order > 1024 else 1)


def _compute_prior_variance(kernel: Kernel, X: np.ndarray) -> np.ndarray:
    squares = np.vecdot(X, X)
    if kernel.is_radial:
        return 1 + kernel.linear * squares
    return np.arcsin(squares / (kernel.length**2 + squares))


def _permute_balanced(y: np.ndarray, rng: np.random.RandomState) -> np.ndarray:
    """Return a random permutation that alternates between zero and non-zero targets."""
    order = rng.permutation(len(y))
    is_zero = y[order] == 0
    rank_in_class = np.where(is_zero, np.cumsum(is_zero), np.cumsum(~is_zero))
    return order[np.argsort(rank_in_class, kind="stable")]


def _solve_projected(
    basis: Basis, X: np.ndarray, y: np.ndarray, ridge: float
) -> tuple[np.ndarray, np.ndarray]:
    """Solve the projected process (Rasmussen and Williams, section 8.3.4)."""
    factor = likelihood.factorize_gram(basis.compute_matrix(basis.centers), 0)
    whiten = linalg.lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    # Summing whitened features keeps the condition number from being squared.
    system, moment = np.zeros_like(whiten), np.zeros(len(whiten))
    for start, stop in split_range(len(X), BLOCK_SIZE):
        cross = basis.compute_matrix(X[start:stop]).T
        features = linalg.blas.dtrmm(1, whiten, cross, side=1, lower=1, trans_a=1, overwrite_b=1)
        system = linalg.blas.dsyrk(1, features, 1, system, trans=1, lower=1, overwrite_c=1)
        moment += linalg.blas.dgemv(1, features, y[start:stop], trans=1)
    factor = likelihood.factorize_gram(system.T, ridge)
    weights = linalg.cho_solve((factor, True), moment, check_finite=False) @ whiten
    # The data remove v·(I - ridge (system + ridge I)⁻¹) v, for v = whiten k(x). Factorizing that
    # matrix back to front gives a root that keeps the product with `whiten` triangular.
    # A triangular factor's leading block is that of the same model with fewer centers.
    leading = np.s_[:MAX_VARIANCE_CENTERS, :MAX_VARIANCE_CENTERS]
    removed = -ridge * linalg.lapack.dpotri(factor[leading], lower=True)[0]
    removed.flat[:: len(removed) + 1] += 1 + likelihood.JITTER
    root = linalg.cholesky(removed[::-1, ::-1], check_finite=False)[::-1, ::-1]
    return weights, linalg.blas.dtrmm(1, root, whiten[leading], lower=1)
