"""The final classifier, over the massive-training scores, the discriminant and the features."""

import warnings
from typing import Self

import numpy as np

from mtdist.massive.discriminant import SoftScaler
from mtdist.massive.trees import BoostedTrees

# With fewer polyps than this, the linear model has more weight than the nonlinear ones.
EQUAL_WEIGHT_POLYP_COUNT = 100
MIN_SAMPLE_COUNT = 1000  # sampling of easy non-polyps leaves about this many at least


class FinalClassifier:
    """An average of the log odds of neural networks, boosted trees and a logistic regression.

    The networks and the trees model nonlinear effects, such as soft tissue lying between fat and
    stool in intensity. Their errors differ: networks extrapolate badly, and trees are coarse.

    Parameters
    ----------
    network_count, hidden_size : int, default 4 and 48
        The number of networks, and of hidden units in each.
    tree_count : int, default 400
        The maximum number of trees. Few polyps get fewer.
    """

    def __init__(
        self, network_count: int = 4, hidden_size: int = 48, tree_count: int = 400
    ) -> None:
        self.network_count = network_count
        self.hidden_size = hidden_size
        self.tree_count = tree_count

    def fit(
        self, X: np.ndarray, labels: np.ndarray, sample_weight: np.ndarray | None = None
    ) -> Self:
        """Fit the three models to the inputs `X` and their `labels`, 0 or 1."""
        # Imported late: scoring needs only the coefficients, and scikit-learn loads slowly.
        from sklearn.linear_model import LogisticRegression

        self.scaler_ = SoftScaler().fit(X, labels)
        X = self.scaler_.transform(X)
        weights = np.ones(len(X)) if sample_weight is None else sample_weight
        # Lower weights strengthen the ridge. Its parameter differs between scikit-learn versions.
        linear = LogisticRegression(solver="newton-cholesky").fit(X, labels, 0.1 * weights)
        self.coef_, self.intercept_ = linear.coef_[0], float(linear.intercept_[0])
        self.nonlinear_weight_ = float(labels.sum() / (labels.sum() + EQUAL_WEIGHT_POLYP_COUNT))

        # Most non-polyps are easy. An importance-weighted sample of them gives the same fit.
        min_probability = max(0.1, MIN_SAMPLE_COUNT / len(X))
        probability = np.minimum(
            np.maximum(labels + 40 * linear.predict_proba(X)[:, 1], min_probability), 1
        )
        rows = np.random.default_rng(0).random(len(X)) < probability
        sample = X[rows].astype(np.float32), labels[rows], (weights / probability)[rows]
        self.trees_ = BoostedTrees(int(self.tree_count * self.nonlinear_weight_) + 1).fit(*sample)
        self._fit_networks(*sample)
        return self

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return the probabilities of non-polyp and polyp, of shape (n_samples, 2)."""
        X = self.scaler_.transform(X)
        hidden = np.maximum(X @ self.hidden_weights_ + self.hidden_bias_, 0)
        nonlinear = (
            hidden @ self.output_weights_ + self.output_bias_ + self.trees_.decision_function(X)
        )
        logit = self.nonlinear_weight_ * nonlinear / 2 + (1 - self.nonlinear_weight_) * (
            X @ self.coef_ + self.intercept_
        )
        return np.exp(-np.logaddexp(0, np.column_stack([logit, -logit])))

    def _fit_networks(self, X: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        # Imported late, as in `fit`.
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPClassifier

        options = {"alpha": 0.2 * np.sqrt(labels.sum()), "solver": "lbfgs", "max_iter": 150}
        # Stopping early is intended. `catch_warnings` is unsafe while other threads fit.
        warnings.filterwarnings("ignore", "lbfgs", ConvergenceWarning, "sklearn.neural_network")
        networks = [
            MLPClassifier((self.hidden_size,), random_state=seed, **options).fit(X, labels, weights)
            for seed in range(self.network_count)
        ]
        # The mean of networks with one hidden layer is one wider network.
        self.hidden_weights_ = np.hstack([network.coefs_[0] for network in networks])
        self.hidden_bias_ = np.hstack([network.intercepts_[0] for network in networks])
        self.output_weights_ = (
            np.hstack([network.coefs_[1][:, 0] for network in networks]) / self.network_count
        )
        self.output_bias_ = float(np.mean([network.intercepts_[1][0] for network in networks]))
