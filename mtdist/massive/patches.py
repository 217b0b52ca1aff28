"""The geometry of massive training: windows, patches and Gaussian weights."""

import numpy as np
from numpy.typing import ArrayLike


def scale_to_unit_range(hu: np.ndarray) -> np.ndarray:
    """Map -1000..1000 HU to 0..1, with clipping."""
    scaled = np.multiply(hu, 1 / 2000, dtype=np.float32)
    scaled += 0.5
    return np.clip(scaled, 0, 1, out=scaled)


def make_window_offsets(width: int, step: int = 1) -> np.ndarray:
    """Return the offsets (n, 3) of every `step`th voxel of a centered cube of side `width`."""
    steps = np.arange(0, width, step)
    steps -= (steps[-1] + 1) // 2
    return np.stack(np.meshgrid(steps, steps, steps, indexing="ij"), axis=-1).reshape(-1, 3)


def make_ball_offsets(radius: float) -> np.ndarray:
    """Return the offsets (n, 3) of the voxels within `radius` of a voxel."""
    offsets = make_window_offsets(2 * int(radius) + 1)
    return offsets[(offsets**2).sum(axis=1) <= radius**2]


def evaluate_gaussian(offsets: np.ndarray, sigma: float) -> np.ndarray:
    """Return the teaching values at `offsets`: a Gaussian with a peak of 1."""
    return np.exp(-(offsets**2).sum(axis=1) / (2 * sigma**2))


def find_shells(width: int, step: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return a window's distinct squared radii, each voxel's index into them, and their counts."""
    return np.unique(
        (make_window_offsets(width, step) ** 2).sum(axis=1), return_inverse=True, return_counts=True
    )


def compute_weighted_means(
    shell_sums: np.ndarray, width: int, step: int, sigma_w: ArrayLike
) -> np.ndarray:
    """Compute Gaussian-weighted means of outputs that were summed over each shell.

    Parameters
    ----------
    shell_sums : ndarray of shape (n_cubes, n_shells)
        The result of `CubeScorer.compute_shell_sums`.
    width, step : int
        The scoring window.
    sigma_w : float or array-like of shape (n_widths,)
        The Gaussians' widths.

    Returns
    -------
    ndarray of shape (n_cubes, n_widths)

    Raises
    ------
    ValueError
        If a width is not positive.
    """
    sigmas = np.atleast_1d(np.asarray(sigma_w, float))
    if not (sigmas > 0).all():
        raise ValueError(f"`sigma_w` must be > 0, got {sigmas}")
    squares, _, counts = find_shells(width, step)
    # A strided window may miss the center, where a narrow Gaussian would leave 0 / 0.
    weights = np.exp((squares[0] - squares) / (2 * sigmas[:, None] ** 2))
    # Unlike a matrix product, `vecdot` gives a row the same result in any batch.
    return np.vecdot(shell_sums[:, None], weights) / (weights @ counts)


def flatten_offsets(shape: tuple[int, ...], offsets: np.ndarray) -> np.ndarray:
    """Convert offsets (n, 3) to offsets in a flattened array of `shape`."""
    return offsets @ np.array([shape[1] * shape[2], shape[2], 1])


def compute_min_cube_size(radius: float, width: int) -> int:
    """Return the side of the smallest cube that contains every patch of a window."""
    return width + 2 * int(radius)


def validate_cube_size(shape: tuple[int, ...], radius: float, width: int) -> None:
    """Raise ValueError if a cube of `shape` does not contain every patch of the window."""
    min_size = compute_min_cube_size(radius, width)
    if min(shape) < min_size:
        raise ValueError(
            f"cubes of shape {shape} are too small: a window of {width} voxels and a "
            f"`patch_radius` of {radius} require a `size` >= {min_size}"
        )


def compute_patch_indices(
    shape: tuple[int, ...], radius: float, width: int, step: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the flat indices of a window's voxels, and the flat offsets of a patch."""
    validate_cube_size(shape, radius, width)
    centers = flatten_offsets(shape, make_window_offsets(width, step) + np.floor_divide(shape, 2))
    return centers, flatten_offsets(shape, make_ball_offsets(radius))
