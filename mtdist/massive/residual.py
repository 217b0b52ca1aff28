"""A final classifier with a linear correction of its log odds."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from mtdist.massive.discriminant import SoftScaler

_MIN_PROBABILITY = 1e-15


@dataclass(repr=False)
class ResidualClassifier:
    """The log odds of `initial`, plus a linear function of its scaled inputs.

    Parameters
    ----------
    initial : object
        A fitted classifier with `predict_proba`.
    scaler : SoftScaler
        Scales the inputs.
    weights : ndarray of shape (n_inputs,)
        The coefficients of the scaled inputs.
    bias : float
        The constant term.
    """

    initial: Any
    scaler: SoftScaler
    weights: np.ndarray
    bias: float

    def compute_residuals(self, X: np.ndarray) -> np.ndarray:
        """Return the change of each row's log odds."""
        return self.scaler.transform(X) @ self.weights + self.bias

    def predict_proba(self, X: np.ndarray) -> np.ndarray:
        """Return the probabilities of non-polyp and polyp, of shape (n_samples, 2)."""
        logit = compute_log_odds(self.initial, X) + self.compute_residuals(X)
        return np.exp(-np.logaddexp(0, np.column_stack([logit, -logit])))


def compute_log_odds(classifier: Any, X: np.ndarray) -> np.ndarray:
    """Return a classifier's finite log odds of class 1."""
    log_probabilities = np.log(np.maximum(classifier.predict_proba(X), _MIN_PROBABILITY))
    return log_probabilities[:, 1] - log_probabilities[:, 0]
