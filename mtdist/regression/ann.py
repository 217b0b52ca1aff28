"""The massive-training artificial neural network (MTANN)."""

import warnings
from typing import Any, Self

import numpy as np
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from sklearn.utils.validation import check_is_fitted, validate_data

from mtdist._numeric.threads import limit_threads, map_threads, split_range
from mtdist._numeric.validation import COUNT, NOT_NEGATIVE, SEED
from mtdist.regression.base import FLOAT_DTYPES, Regressor


class NeuralRegressor(Regressor):
    """A neural network with one sigmoid hidden layer and a linear output.

    scikit-learn's MLP fits it by L-BFGS, on standardized inputs and targets.

    Parameters
    ----------
    n_hidden : int, default 25
        The number of hidden units.
    alpha : float, default 5.0
        The weight of the squared weights, relative to the summed squared error.
    max_iter : int, default 500
        The maximum number of passes over the samples.
    random_state : int, RandomState or None, default 0
        Seeds the initial weights.
    """

    _rules = {"n_hidden": COUNT, "alpha": NOT_NEGATIVE, "max_iter": COUNT, "random_state": SEED}

    def __init__(
        self,
        n_hidden: int = 25,
        alpha: float = 5.0,
        max_iter: int = 500,
        random_state: int | None = 0,
    ) -> None:
        self.n_hidden = n_hidden
        self.alpha = alpha
        self.max_iter = max_iter
        self.random_state = random_state

    def fit(self, X: Any, y: Any) -> Self:
        """Fit the network.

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
        self.validate_parameters()
        X, y = validate_data(self, X, y, dtype=FLOAT_DTYPES, y_numeric=True)
        self.mean_ = X.mean(axis=0, dtype=np.float64)
        # One scale for all inputs, because they are voxels in one unit.
        input_scale = np.sqrt(X.var(axis=0, dtype=np.float64).mean()) or 1
        target_scale = y.std(dtype=float) or 1
        network = MLPRegressor(
            hidden_layer_sizes=(self.n_hidden,),
            activation="logistic",
            solver="lbfgs",
            alpha=self.alpha,
            max_iter=2 * self.max_iter + 1,
            max_fun=self.max_iter,
            tol=1e-5,
            random_state=self.random_state,
        )
        # Stopping at `max_fun` is intended. `catch_warnings` is not thread-safe, so the filter is
        # permanent. It matches only that stop, which other networks rarely reach.
        warnings.filterwarnings(
            "ignore", "(?s).*EVALUATIONS EXCEEDS", ConvergenceWarning, "sklearn.neural_network"
        )
        with limit_threads(1):  # the matrices are too narrow to gain from threads
            network.fit((X - self.mean_) / input_scale, (y - y.mean()) / target_scale)
        self.hidden_weights_ = network.coefs_[0] / input_scale
        self.hidden_biases_ = network.intercepts_[0]
        self.weights_ = network.coefs_[1][:, 0] * target_scale
        self.intercept_ = float(network.intercepts_[1][0] * target_scale + y.mean())
        self.n_iter_ = network.n_iter_
        return self

    def predict(self, X: Any) -> np.ndarray:
        """Predict the targets.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        ndarray of shape (n_samples,)
        """
        check_is_fitted(self)
        X = validate_data(self, X, dtype=FLOAT_DTYPES, reset=False)

        def predict_block(span: tuple[int, int]) -> np.ndarray:
            sums = (X[slice(*span)] - self.mean_) @ self.hidden_weights_ + self.hidden_biases_
            return expit(sums) @ self.weights_ + self.intercept_

        return np.concatenate(map_threads(predict_block, split_range(len(X), 512)))
