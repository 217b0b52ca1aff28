"""The quadratic discriminant on candidate features, which precedes massive training."""

from typing import Self

import numpy as np


def compute_balanced_weights(labels: np.ndarray) -> np.ndarray:
    """Return sample weights that sum to 0.5 in each of the two classes."""
    return 0.5 / np.bincount(labels)[labels]


class SoftScaler:
    """A scaler that standardizes with equal class weights, then compresses the tails by arsinh.

    Shape features have long tails, and another scanner's may lie far outside the training range.
    """

    def fit(self, X: np.ndarray, labels: np.ndarray) -> Self:
        """Compute each feature's median and mean absolute deviation.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.
        labels : ndarray of shape (n_samples,)
            The classes, 0 or 1.

        Returns
        -------
        self
        """
        weights = compute_balanced_weights(labels)
        self.center_ = np.quantile(X, 0.5, axis=0, weights=weights, method="inverted_cdf")
        mean_deviation = weights @ np.abs(X - self.center_)
        # A feature that is constant in training is ignored.
        self.gain_ = np.divide(
            1, mean_deviation, out=np.zeros_like(mean_deviation), where=mean_deviation > 1e-12
        )
        return self

    def transform(self, X: np.ndarray) -> np.ndarray:
        """Scale the features.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The inputs.

        Returns
        -------
        ndarray of shape (n_samples, n_features)
        """
        return np.arcsinh((X - self.center_) * self.gain_)


class QuadraticDiscriminant:
    """A classifier by the log likelihood ratio of two Gaussians.

    Parameters
    ----------
    shrinkage : float, default 0.1
        How far each covariance is shrunk towards the pooled variances. A class with few samples is
        shrunk further, so that a few polyps give a usable model.
    """

    def __init__(self, shrinkage: float = 0.1) -> None:
        self.shrinkage = shrinkage

    def fit(self, X: np.ndarray, labels: np.ndarray) -> Self:
        """Fit a Gaussian to each class of `labels`, 0 and 1."""
        self.scaler_ = SoftScaler().fit(X, labels)
        classes = [self.scaler_.transform(X[labels == label]) for label in (0, 1)]
        pooled = np.diag(np.mean([rows.var(axis=0) for rows in classes], axis=0) + 0.01)
        covariances = []
        for rows in classes:
            sample_fraction = (1 - self.shrinkage) * len(rows) / (len(rows) + X.shape[1])
            covariances.append(
                sample_fraction * np.cov(rows.T, bias=True) + (1 - sample_fraction) * pooled
            )
        self.means_ = np.array([rows.mean(axis=0) for rows in classes])
        self.precisions_ = np.linalg.inv(covariances)
        self.log_determinants_ = np.linalg.slogdet(covariances)[1]
        return self

    def decision_function(self, X: np.ndarray) -> np.ndarray:
        """Return the log likelihood ratio, which is positive where a polyp is more likely."""
        offsets = self.scaler_.transform(X) - self.means_[:, None]
        costs = ((offsets @ self.precisions_) * offsets).sum(axis=2)
        costs += self.log_determinants_[:, None]
        return (costs[0] - costs[1]) / 2
