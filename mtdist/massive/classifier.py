"""A classifier of cubes, made from a regressor of voxels (Xu and Suzuki 2011)."""

from dataclasses import replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator, ClassifierMixin, clone
from sklearn.utils.validation import check_is_fitted

from mtdist._numeric.validation import COUNT, POSITIVE, make_choice_rule
from mtdist.massive import patches
from mtdist.massive.scoring import CubeScorer
from mtdist.regression import KernelSVR

# No CT cube stays within 10 HU of water, and no scaled one reaches 10.
MAX_SCALED_VALUE = 10
INTENSITIES = {"hu": "in Hounsfield units", "scaled": "scaled to 0..1"}


class MassiveTrainingClassifier(ClassifierMixin, BaseEstimator):
    """A classifier of cubes that trains a regressor to output a Gaussian at a polyp's center.

    A cube's score is the Gaussian-weighted mean of the regressor's outputs around its center.
    Lengths are in voxels, and the defaults are the paper's.

    Parameters
    ----------
    regressor : estimator, optional
        Any scikit-learn regressor. The default is `KernelSVR()`.
    patch_radius : float, default 3.4
        The radius of the regressor's input, which has 171 voxels by default.
    sigma_t : float, default 4.5
        The width of the teaching Gaussian.
    sigma_w : float, default 3.3
        The width of the Gaussian that weights the outputs.
    train_width, train_step : int, default 15 and 2
        Training uses patches that are `train_step` voxels apart, in a window of this width.
    score_width, score_step : int, default 21 and 1
        The same for scoring. A step of 2 is about seven times as fast.
    intensity : {"auto", "hu", "scaled"}, default "auto"
        The cubes' units: HU, or already scaled to 0..1. "auto" infers them in `fit`.

    Attributes
    ----------
    regressor_ : estimator
        The fitted regressor.
    classes_ : ndarray
        The two labels. The greater one is the polyps.
    intensity_ : str
        "hu" or "scaled".
    threshold_ : float
        The threshold of `predict`: the midpoint of the training classes' mean scores.

    Examples
    --------
    >>> radii = np.linalg.norm(np.indices((27, 27, 27)) - 13, axis=0)
    >>> cubes = np.stack([np.where(radii < 5, 40, -1000), np.full(radii.shape, -1000)])
    >>> MassiveTrainingClassifier(train_step=4).fit(cubes, [1, 0]).predict(cubes).tolist()
    [1, 0]
    """

    def __init__(
        self,
        regressor: Any = None,
        *,
        patch_radius: float = 3.4,
        sigma_t: float = 4.5,
        sigma_w: float = 3.3,
        train_width: int = 15,
        train_step: int = 2,
        score_width: int = 21,
        score_step: int = 1,
        intensity: str = "auto",
    ) -> None:
        self.regressor = regressor
        self.patch_radius = patch_radius
        self.sigma_t = sigma_t
        self.sigma_w = sigma_w
        self.train_width = train_width
        self.train_step = train_step
        self.score_width = score_width
        self.score_step = score_step
        self.intensity = intensity

    def fit(self, cubes: ArrayLike, labels: ArrayLike) -> Self:
        """Fit the regressor to patches of the cubes.

        Parameters
        ----------
        cubes : array-like of shape (n, size, size, size)
            Candidates' cubes, in HU or scaled to 0..1.
        labels : array-like of shape (n,)
            Two classes. The greater one is the polyps.

        Returns
        -------
        self

        Raises
        ------
        ValueError
            If a parameter or the input is invalid.
        """
        self.validate_parameters()
        cubes, intensity = _read_cubes(cubes)
        labels = np.asarray(labels)
        if labels.shape != (len(cubes),):
            raise ValueError(f"`labels` must have shape ({len(cubes)},), got {labels.shape}")
        classes = np.unique(labels)
        if len(classes) != 2 or (classes != classes).any():
            raise ValueError(
                f"`labels` must have two classes, non-polyp and polyp, got {classes[:5]}"
            )
        self.classes_ = classes
        self.intensity_ = intensity if self.intensity == "auto" else self.intensity
        patches.validate_cube_size(cubes.shape[1:], self.patch_radius, self.score_width)
        self.regressor_ = self._fit_regressor(cubes, labels)
        self.threshold_ = self._compute_midpoint_score(cubes, labels)
        return self

    def extract_samples(self, cubes: ArrayLike, labels: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Extract the regressor's training data from cubes.

        Parameters
        ----------
        cubes : array-like of shape (n, size, size, size)
            Candidates' cubes, in HU or scaled to 0..1.
        labels : array-like of shape (n,)
            Two classes. The greater one is the polyps.

        Returns
        -------
        X : ndarray of shape (n_patches, n_voxels)
            The patches.
        y : ndarray of shape (n_patches,)
            Their teaching values.
        """
        cubes = self._scale_cubes(cubes)
        window = self.train_width, self.train_step
        centers, offsets = patches.compute_patch_indices(
            cubes.shape[1:], self.patch_radius, *window
        )
        X = cubes.reshape(len(cubes), -1).take(centers[:, None] + offsets, axis=1)
        teaching_values = patches.evaluate_gaussian(
            patches.make_window_offsets(*window), self.sigma_t
        )
        y = np.outer(np.asarray(labels) == self.classes_[1], teaching_values)
        return X.reshape(-1, len(offsets)), y.ravel()

    def decision_function(self, cubes: ArrayLike) -> np.ndarray:
        """Score cubes.

        Parameters
        ----------
        cubes : array-like of shape (n, size, size, size)
            Candidates' cubes, in HU or scaled to 0..1.

        Returns
        -------
        ndarray of shape (n,)
            Near 0 for a non-polyp, and up to about 0.5 for a polyp.
        """
        return self.scores(cubes, [self.sigma_w])[:, 0]

    def predict(self, cubes: ArrayLike) -> np.ndarray:
        """Classify cubes by comparing their scores with `threshold_`.

        Parameters
        ----------
        cubes : array-like of shape (n, size, size, size)
            Candidates' cubes, in HU or scaled to 0..1.

        Returns
        -------
        ndarray of shape (n,)
            Values of `classes_`.
        """
        is_polyp = self.decision_function(cubes) >= self.threshold_
        return self.classes_[is_polyp.astype(int)]

    def scores(self, cubes: ArrayLike, sigma_w: ArrayLike) -> np.ndarray:
        """Score cubes with several weighting Gaussians, from one set of outputs.

        Parameters
        ----------
        cubes : array-like of shape (n, size, size, size)
            Candidates' cubes, in HU or scaled to 0..1.
        sigma_w : array-like of shape (n_widths,)
            The Gaussians' widths.

        Returns
        -------
        ndarray of shape (n, n_widths)
        """
        return self.make_scorer().score_cubes(self._scale_cubes(cubes), sigma_w)

    def compute_uncertainty(self, cubes: ArrayLike) -> np.ndarray:
        """Compute the weighted mean of the predictive standard deviation of a GPR regressor.

        Parameters
        ----------
        cubes : array-like of shape (n, size, size, size)
            Candidates' cubes, in HU or scaled to 0..1.

        Returns
        -------
        ndarray of shape (n,)
        """
        return self.make_scorer().compute_uncertainty(self._scale_cubes(cubes))

    def output_volumes(self, cubes: ArrayLike) -> np.ndarray:
        """Compute the regressor's output at every voxel whose patch is inside the cube.

        Parameters
        ----------
        cubes : array-like of shape (n, size, size, size)
            Candidates' cubes, in HU or scaled to 0..1.

        Returns
        -------
        ndarray
            One volume per cube. With the default radius, 64³ voxels give 58³.
        """
        return self.make_scorer().compute_output_volumes(self._scale_cubes(cubes))

    def make_scorer(self) -> CubeScorer:
        """Return the `CubeScorer` of the fitted regressor, for cubes scaled to 0..1."""
        check_is_fitted(self, "regressor_")
        return CubeScorer(
            self.regressor_, self.patch_radius, self.sigma_w, self.score_width, self.score_step
        )

    def has_converged(self) -> bool:
        """Return False if the regressor reports that it stopped at its iteration limit."""
        inner = getattr(self.regressor_, "regressor_", self.regressor_)
        return bool(getattr(inner, "converged_", True))

    def is_solved_from_sums(self) -> bool:
        """Return whether the regressor can be fitted from sums over batches of patches."""
        return hasattr(self.regressor, "accumulate")

    def _fit_regressor(self, cubes: np.ndarray, labels: np.ndarray) -> Any:
        regressor = KernelSVR() if self.regressor is None else clone(self.regressor)
        regressor.fit(*self.extract_samples(cubes, labels))
        return regressor

    def _compute_midpoint_score(self, cubes: np.ndarray, labels: np.ndarray) -> float:
        # A coarse window on a few cubes estimates the mean at a fraction of the fit's cost.
        scorer = replace(self.make_scorer(), step=max(self.score_step, self.score_width // 4))
        classes = [np.flatnonzero(labels == label) for label in self.classes_]
        samples = [self._scale_cubes(cubes[rows[:: 1 + len(rows) // 20]]) for rows in classes]
        return float(np.mean([scorer.score_cubes(sample).mean() for sample in samples]))

    def _scale_cubes(self, cubes: ArrayLike) -> np.ndarray:
        check_is_fitted(self, "intensity_")
        cubes, intensity = _read_cubes(cubes)
        if self.intensity == "auto" and len(cubes) and intensity != self.intensity_:
            raise ValueError(
                f"`cubes` appear to be {INTENSITIES[intensity]}, but the classifier was fitted "
                f"on cubes {INTENSITIES[self.intensity_]}"
            )
        if self.intensity_ == "hu":
            return patches.scale_to_unit_range(cubes)
        return cubes.astype(np.float32, copy=False)

    def validate_parameters(self) -> None:
        """Raise InputError if a parameter is invalid."""
        for name in ("train_width", "train_step", "score_width", "score_step"):
            COUNT.check(name, getattr(self, name))
        for name in ("patch_radius", "sigma_t", "sigma_w"):
            POSITIVE.check(name, getattr(self, name))
        make_choice_rule("auto", *INTENSITIES).check("intensity", self.intensity)

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.two_d_array = False
        tags.classifier_tags.multi_class = False
        return tags


def _read_cubes(cubes: ArrayLike) -> tuple[np.ndarray, str]:
    """Return the cubes as an array, and the units that their values suggest."""
    array = np.asarray(cubes)
    if array.ndim != 4:
        raise ValueError(f"`cubes` must have shape (n, size, size, size), got {array.shape}")
    extremes = np.abs([float(array.min(initial=0)), float(array.max(initial=0))])
    if not np.isfinite(extremes).all():
        raise ValueError("`cubes` must be finite, got NaN or infinity")
    return array, "hu" if extremes.max() > MAX_SCALED_VALUE else "scaled"
