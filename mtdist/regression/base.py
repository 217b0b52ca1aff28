"""Base classes of the regressors."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, RegressorMixin
from sklearn.utils.validation import check_is_fitted, validate_data

from mtdist._numeric.validation import Rule
from mtdist.regression.inference import Expansion
from mtdist.regression.kernels import Kernel

FLOAT_DTYPES = [np.float64, np.float32]
# Each model's prediction layout is cached outside the model, so it is never copied or saved.
_expansions: WeakKeyDictionary[Any, Expansion] = WeakKeyDictionary()


class Regressor(RegressorMixin, BaseEstimator):
    """A scikit-learn regressor whose parameters are validated by `_rules`."""

    _rules: ClassVar[dict[str, Rule]]

    def validate_parameters(self) -> None:
        """Validate the parameters, as `fit` does.

        Raises
        ------
        InputError
            If a parameter is invalid.
        """
        for name, rule in self._rules.items():
            rule.check(name, getattr(self, name))


class KernelRegressor(Regressor, ABC):
    """A kernel model with fitted `centers_`, `weights_`, `intercept_` and `float32_reach_`."""

    def predict(self, X: ArrayLike) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        return self.expansion().predict(self._validate_inputs(X))

    def expansion(self) -> Expansion:
        """Return the fitted function, which needs no scikit-learn to evaluate.

        Returns
        -------
        Expansion
        """
        expansion = _expansions.get(self)
        if expansion is None or expansion.weights is not getattr(self, "weights_", None):
            check_is_fitted(self, "weights_")
            expansion = _expansions[self] = Expansion(
                self._make_kernel(),
                self.centers_,
                self.weights_,
                self.intercept_,
                self.float32_reach_,
            )
        return expansion

    @abstractmethod
    def _make_kernel(self) -> Kernel: ...

    def _validate_inputs(self, X: Any) -> np.ndarray:
        is_float_array = type(X) is np.ndarray and X.dtype in FLOAT_DTYPES and X.size > 0
        if (
            is_float_array
            and X.shape[1:] == (self.n_features_in_,)
            and not hasattr(self, "feature_names_in_")
        ):
            return X  # scikit-learn's checks would take longer than a few predictions
        # The inference path detects NaN and infinity in the norms, at no cost.
        return validate_data(self, X, dtype=FLOAT_DTYPES, reset=False, ensure_all_finite=False)

    def _validate_training_data(self, X: ArrayLike, y: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        self.validate_parameters()
        rows, targets = validate_data(self, X, y, dtype=FLOAT_DTYPES, order="C", y_numeric=True)
        return rows, targets.astype(np.float64)

    def _store_fit(
        self,
        centers: np.ndarray,
        weights: np.ndarray,
        intercept: float,
        X: np.ndarray,
        target_range: float,
    ) -> None:
        """Store the fit, and select its precision for inputs like `X`."""
        self.centers_, self.weights_, self.intercept_ = centers, weights, float(intercept)
        expansion = Expansion(self._make_kernel(), centers, weights)
        self.float32_reach_ = expansion.measure_float32_limit(X, target_range)
