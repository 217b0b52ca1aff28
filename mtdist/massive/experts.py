"""A mixture of experts: one regressor for each kind of false positive, and one to mix them."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, clone
from sklearn.cluster import KMeans

from mtdist._numeric.threads import map_threads
from mtdist._numeric.validation import COUNT, SEED
from mtdist.massive import patches
from mtdist.massive.classifier import MassiveTrainingClassifier
from mtdist.regression import NeuralRegressor


class MixedExperts(BaseEstimator):
    """Fitted experts, and the fitted regressor whose inputs are their outputs."""

    def __init__(self, experts: list[Any], mixer: Any) -> None:
        self.experts = experts
        self.mixer = mixer

    def predict_experts(self, X: np.ndarray) -> np.ndarray:
        """Return each expert's prediction, of shape (n_samples, n_experts)."""
        return np.column_stack([expert.predict(X) for expert in self.experts])

    def predict(self, X: np.ndarray) -> np.ndarray:
        """Return the mixer's prediction from the experts' predictions."""
        return self.mixer.predict(self.predict_experts(X))


class MixtureOfExperts(MassiveTrainingClassifier):
    """Massive training with one regressor for each cluster of non-polyps.

    Each expert is trained on all polyps and one cluster. A small neural network then learns the
    teaching values from the experts' outputs.

    Parameters
    ----------
    regressor : estimator, optional
        The experts are clones of it. The default is `NeuralRegressor()`.
    kinds : int, default 4
        The maximum number of clusters.
    random_state : int, default 0
        Seeds the clustering and the networks.
    patch_radius, sigma_t, sigma_w, train_width, train_step, score_width, score_step, intensity
        As in `MassiveTrainingClassifier`.

    Attributes
    ----------
    kinds_ : ndarray
        The cluster of each training cube; -1 for a polyp.
    """

    def __init__(
        self,
        regressor: Any = None,
        *,
        kinds: int = 4,
        random_state: int = 0,
        patch_radius: float = 3.4,
        sigma_t: float = 4.5,
        sigma_w: float = 3.3,
        train_width: int = 15,
        train_step: int = 2,
        score_width: int = 21,
        score_step: int = 1,
        intensity: str = "auto",
    ) -> None:
        super().__init__(
            regressor,
            patch_radius=patch_radius,
            sigma_t=sigma_t,
            sigma_w=sigma_w,
            train_width=train_width,
            train_step=train_step,
            score_width=score_width,
            score_step=score_step,
            intensity=intensity,
        )
        self.kinds = kinds
        self.random_state = random_state

    def validate_parameters(self) -> None:
        """Raise InputError if a parameter is invalid."""
        super().validate_parameters()
        COUNT.check("kinds", self.kinds)
        SEED.check("random_state", self.random_state)

    def is_solved_from_sums(self) -> bool:
        """Return False: the mixer needs all patches at once."""
        return False

    def _fit_regressor(self, cubes: np.ndarray, labels: np.ndarray) -> MixedExperts:
        is_non_polyp = labels == self.classes_[0]
        profiles = _compute_ring_profiles(
            cubes[is_non_polyp], patches.compute_min_cube_size(self.patch_radius, self.train_width)
        )
        count = min(self.kinds, len(np.unique(profiles, axis=0)))
        self.kinds_ = np.full(len(cubes), -1)
        clusters = KMeans(count, n_init=10, random_state=self.random_state)
        self.kinds_[is_non_polyp] = clusters.fit_predict(profiles)
        network = NeuralRegressor(random_state=self.random_state)

        def fit_expert(kind: int) -> Any:
            rows = np.isin(self.kinds_, (-1, kind))
            expert = clone(network if self.regressor is None else self.regressor)
            return expert.fit(*self.extract_samples(cubes[rows], labels[rows]))

        mixer = clone(network).set_params(n_hidden=2 * count)
        mixture = MixedExperts(map_threads(fit_expert, range(count)), mixer)
        X, y = self.extract_samples(cubes, labels)
        mixer.fit(mixture.predict_experts(X), y)
        return mixture


def _compute_ring_profiles(cubes: np.ndarray, width: int) -> np.ndarray:
    """Return the mean and standard deviation of each ring around the cubes' first axis."""
    offsets = patches.make_window_offsets(width)
    z, y, x = (offsets + np.floor_divide(cubes.shape[1:], 2)).T
    voxels = cubes[:, z, y, x].astype(float)
    rings = offsets[:, 0] // 3 * width + np.hypot(*offsets[:, 1:].T) // 3
    groups = [voxels[:, rings == ring] for ring in np.unique(rings)]
    return np.column_stack(
        [statistic(group, axis=1) for group in groups for statistic in (np.mean, np.std)]
    )
