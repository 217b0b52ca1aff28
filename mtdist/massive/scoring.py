"""Scoring of cubes with a fitted regressor."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from mtdist._numeric.threads import map_threads, split_range
from mtdist.massive import patches

PATCH_BATCH_SIZE = 16384

# Takes a flat cube, the flat indices of patch centers, and a patch's flat offsets.
PatchPredictor = Callable[[np.ndarray, np.ndarray, np.ndarray], np.ndarray]


@dataclass(frozen=True)
class CubeScorer:
    """Scores float32 cubes (n, size, size, size) that are scaled to 0..1.

    Parameters
    ----------
    regressor : object
        A fitted regressor with `predict`.
    patch_radius, sigma_w : float
        As in `MassiveTrainingClassifier`.
    width, step : int
        Outputs are computed at every `step`th voxel of the central `width` voxels.
    """

    regressor: Any
    patch_radius: float
    sigma_w: float
    width: int
    step: int

    def drop_fit_state(self) -> Self:
        """Replace a kernel regressor with its `Expansion`, which is smaller and loads faster."""
        if hasattr(self.regressor, "expansion"):
            return replace(self, regressor=self.regressor.expansion())
        return self

    def score_cubes(self, cubes: np.ndarray, sigma_w: ArrayLike | None = None) -> np.ndarray:
        """Return the weighted mean output (cubes, widths) for each value of `sigma_w`."""
        sigma_w = self.sigma_w if sigma_w is None else sigma_w
        return patches.compute_weighted_means(
            self.compute_shell_sums(cubes), self.width, self.step, sigma_w
        )

    def compute_shell_sums(self, cubes: np.ndarray) -> np.ndarray:
        """Sum the outputs at each distance from the center, which suffices for any `sigma_w`."""
        return self._sum_shells(cubes, self._get_patch_predictor())

    def compute_uncertainty(self, cubes: np.ndarray) -> np.ndarray:
        """Return the weighted mean of the regressor's predictive standard deviation."""

        def predict_std(values: np.ndarray, centers: np.ndarray, offsets: np.ndarray) -> np.ndarray:
            return self.regressor.predict(values.take(centers[:, None] + offsets), return_std=True)[
                1
            ]

        # A variance costs far more than a mean and changes slowly, so a coarse window suffices.
        coarse = replace(self, step=max(self.step, self.width // 6))
        sums = coarse._sum_shells(cubes, predict_std)
        return patches.compute_weighted_means(sums, coarse.width, coarse.step, self.sigma_w)[:, 0]

    def compute_output_volumes(self, cubes: np.ndarray) -> np.ndarray:
        """Return the regressor's output at every voxel whose patch is inside the cube."""
        shape, margin = cubes.shape[1:], int(self.patch_radius)
        _, offsets = patches.compute_patch_indices(shape, self.patch_radius, 1, 1)
        inner = tuple(slice(margin, length - margin) for length in shape)
        inside = np.arange(np.prod(shape)).reshape(shape)[inner]
        centers, predict_patches = inside.ravel(), self._get_patch_predictor()
        volumes = np.empty((len(cubes), len(centers)), np.float32)

        def fill_batch(task: tuple[int, slice]) -> None:
            row, batch = task
            volumes[row, batch] = predict_patches(cubes[row].ravel(), centers[batch], offsets)

        batches = [slice(*span) for span in split_range(len(centers), PATCH_BATCH_SIZE)]
        map_threads(fill_batch, [(row, batch) for row in range(len(cubes)) for batch in batches])
        return volumes.reshape(len(cubes), *inside.shape)

    def _get_patch_predictor(self) -> PatchPredictor:
        regressor = self.drop_fit_state().regressor
        if hasattr(regressor, "predict_patches"):
            return regressor.predict_patches
        return lambda values, centers, offsets: np.ravel(
            regressor.predict(values.take(centers[:, None] + offsets))
        )

    def _sum_shells(self, cubes: np.ndarray, predict_patches: PatchPredictor) -> np.ndarray:
        squares, shell, _ = patches.find_shells(self.width, self.step)
        indices = patches.compute_patch_indices(
            cubes.shape[1:], self.patch_radius, self.width, self.step
        )
        # One call per cube, so that a score does not depend on the batch.
        sums = map_threads(
            lambda cube: np.bincount(shell, predict_patches(cube.ravel(), *indices)), cubes
        )
        return np.reshape(sums, (len(cubes), len(squares)))
