"""Support vector regression with the four kernels of the massive-training paper."""

import warnings
from typing import Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.exceptions import ConvergenceWarning

from mtdist._numeric.validation import COUNT, FINITE, NONE, NOT_NEGATIVE, POSITIVE, make_choice_rule
from mtdist.regression import smo
from mtdist.regression.base import KernelRegressor
from mtdist.regression.kernels import Kernel


class KernelSVR(KernelRegressor):
    """Epsilon-insensitive support vector regression. It solves the same problem as libsvm.

    Parameters
    ----------
    kernel : str, default "gaussian"
        "gaussian" is exp(-‖u - v‖² / 2 sigma²), "linear" is u·v, "polynomial" is (1 + u·v)^degree,
        and "tanh" is tanh(a u·v + b).
    sigma : float, default 1.2
        The width of the Gaussian kernel.
    C : float, default 1.0
        The bound on each dual coefficient.
    epsilon : float, default 0.1
        Smaller errors are not penalized.
    degree : int, default 2
        The degree of the polynomial kernel.
    a : float, optional
        The slope of the tanh kernel. The default is 1 / n_features.
    b : float, default 0.0
        The offset of the tanh kernel.
    tol : float, default 1e-3
        The tolerance of the optimality conditions.
    max_iter : int, optional
        The number of steps after which the fit stops with a ConvergenceWarning. The default is 200
        per sample, and at least one million.

    Attributes
    ----------
    support_, intercept_, n_iter_
        As in scikit-learn's SVR.
    dual_objective_ : float
        The dual objective at the solution.
    converged_ : bool
        Whether the fit reached `tol`.

    Examples
    --------
    >>> X = np.linspace(0, 3, 50)[:, None]
    >>> model = KernelSVR(epsilon=0.01).fit(X, np.sin(X[:, 0]))
    >>> round(float(model.predict([[1.57]])[0]), 1)
    1.0
    """

    _rules = {
        "kernel": make_choice_rule("gaussian", "linear", "polynomial", "tanh"),
        "sigma": POSITIVE,
        "C": POSITIVE,
        "epsilon": NOT_NEGATIVE,
        "degree": COUNT,
        "a": POSITIVE | NONE,
        "b": FINITE,
        "tol": POSITIVE,
        "max_iter": COUNT | NONE,
    }

    def __init__(
        self,
        kernel: str = "gaussian",
        sigma: float = 1.2,
        C: float = 1.0,
        epsilon: float = 0.1,
        degree: int = 2,
        a: float | None = None,
        b: float = 0.0,
        tol: float = 1e-3,
        max_iter: int | None = None,
    ) -> None:
        self.kernel = kernel
        self.sigma = sigma
        self.C = C
        self.epsilon = epsilon
        self.degree = degree
        self.a = a
        self.b = b
        self.tol = tol
        self.max_iter = max_iter

    def fit(self, X: ArrayLike, y: ArrayLike) -> Self:
        """Fit the model by sequential minimal optimization.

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
            If a parameter is invalid.
        """
        X, y = self._validate_training_data(X, y)
        max_steps = int(self.max_iter or max(200 * len(y), 10**6))
        settings = float(self.C), float(self.epsilon), float(self.tol)
        solution = smo.solve_dual(self._make_kernel(), X, y, *settings, max_steps)
        self.n_iter_, self.dual_objective_ = solution.steps, solution.objective
        self.converged_ = solution.violation < self.tol
        if not self.converged_:
            warnings.warn(
                f"the {self.kernel} SVR stopped after {solution.steps} steps with an optimality "
                f"violation of {solution.violation:.2g}, above `tol`={self.tol}; raise `max_iter`, "
                "lower `C` or scale the inputs",
                ConvergenceWarning,
                stacklevel=2,
            )
        self.support_ = np.flatnonzero(solution.weights)
        weights = solution.weights[self.support_]
        self._store_fit(X[self.support_], weights, solution.intercept, X, np.ptp(y))
        return self

    @property
    def support_vectors_(self) -> np.ndarray:
        """The samples with non-zero coefficients, of shape (n_support, n_features)."""
        return self.centers_

    @property
    def dual_coef_(self) -> np.ndarray:
        """The coefficients of the support vectors, of shape (1, n_support)."""
        return self.weights_[None]

    def _make_kernel(self) -> Kernel:
        return {
            "gaussian": Kernel("gaussian", self.sigma),
            "linear": Kernel("linear"),
            "polynomial": Kernel("polynomial", shape=self.degree),
            "tanh": Kernel("tanh", (self.a or 1 / self.n_features_in_) ** -0.5, self.b),
        }[self.kernel]
