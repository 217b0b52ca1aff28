"""The cubes of voxels that massive training sees, cut from the stored scan."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from scipy.spatial.transform import Rotation

from mtdist._numeric.threads import map_threads
from mtdist.colon.cleansing import MARGIN_VOXELS, cleanse_block
from mtdist.colon.sampling import AIR_HU, TISSUE_HU, interpolate_points, make_orthonormal_bases
from mtdist.imaging.volume import Volume
from mtdist.schema import POSITION_COLUMNS


@dataclass(frozen=True)
class CubeSpec:
    """The size, orientation and intensity scale of the cubes around candidates.

    Parameters
    ----------
    size : int
        The number of voxels along each edge.
    voxel_mm : float
        The voxel size, before `growth`.
    growth : float
        The fraction of the candidate's diameter that is added to the voxel size.
    aligned : bool
        Whether the first axis follows the wall's normal, and the second any fold.
    contrast : float
        How much the differences between fat, soft tissue and stool are amplified.
    """

    size: int = 27
    voxel_mm: float = 0.7
    growth: float = 0.0
    aligned: bool = True
    contrast: float = 0.0

    def middle(self, needed: int) -> "CubeSpec":
        """Return the spec of the central part that holds a window of `needed` voxels."""
        return replace(self, size=min(self.size, needed + (self.size - needed) % 2))


def cut_cubes(
    volume: Volume, candidates: pd.DataFrame, spec: CubeSpec, rng: np.random.Generator | None = None
) -> np.ndarray:
    """Cut a cleansed cube around each candidate.

    Parameters
    ----------
    volume : Volume
        The scan.
    candidates : DataFrame
        Rows of `Detection.candidates`.
    spec : CubeSpec
        The cubes' size and orientation.
    rng : Generator, optional
        Rotates, shifts and scales each cube slightly, for augmentation.

    Returns
    -------
    ndarray of float32, shape (n, size, size, size)
        -1000 to 1000 HU, scaled to 0 to 1.
    """
    count = len(candidates)
    centers = candidates[POSITION_COLUMNS].to_numpy(float)
    diameters = np.clip(candidates["diameter_mm"].to_numpy(float), 4, 40)
    fluid_hu = candidates["fluid_hu"].to_numpy(float)
    voxel_mm = spec.voxel_mm + spec.growth * diameters
    axes = np.tile(np.eye(3), (count, 1, 1))
    if spec.aligned:
        axes = make_orthonormal_bases(
            candidates[["normal_z", "normal_y", "normal_x"]].to_numpy(float)
        )
    transforms = np.tile(np.eye(3), (count, 1, 1))
    if rng is not None:
        centers = centers + rng.normal(0, 0.04, (count, 3)) * diameters[:, None]
        transforms = _draw_random_transforms(count, rng)
    # A voxel larger than the scanner's is the mean of eight samples, to reduce noise.
    oversampling = 2 if spec.growth else 1
    steps = (
        np.arange(oversampling * spec.size) - (oversampling * spec.size - 1) / 2
    ) / oversampling
    lattice = np.stack(np.meshgrid(steps, steps, steps, indexing="ij"), axis=-1)
    spacing = np.asarray(volume.geometry.spacing_zyx_mm)
    cubes = np.empty((count, spec.size, spec.size, spec.size), np.float32)

    def cut_cube(n: int) -> None:
        radius_mm = min(0.8 * diameters[n], 10)
        # The block holds the cube at any rotation, and the rings that determine the rotation.
        half_size_mm = max(1.81 * steps[-1] * voxel_mm[n], 1.2 * radius_mm)
        center = volume.geometry.to_index(centers[n])
        half_size = half_size_mm / spacing + (MARGIN_VOXELS if fluid_hu[n] else 1)
        block = volume.block(np.floor(center - half_size), np.ceil(center + half_size) + 1)
        hu, center = cleanse_block(block, fluid_hu[n]), block.geometry.to_index(centers[n])
        frame = axes[n]
        if spec.aligned:
            frame = _align_with_fold(hu, center, frame, radius_mm / spacing)
        points = interpolate_points(
            hu, center + lattice @ (transforms[n] @ frame * voxel_mm[n] / spacing)
        )
        cubes[n] = (
            _scale_intensities(points, spec.contrast)
            .reshape((spec.size, oversampling) * 3)
            .mean((1, 3, 5))
        )

    map_threads(cut_cube, range(count))
    return cubes


def _scale_intensities(hu: np.ndarray, contrast: float) -> np.ndarray:
    """Scale HU to 0 to 1, amplifying soft-tissue contrast relative to the step from gas."""

    def stretch_contrast(values: np.ndarray) -> np.ndarray:
        return values + 1000 * contrast * np.arcsinh((values.clip(-150, 600) - TISSUE_HU) / 120)

    low, high = stretch_contrast(np.array([AIR_HU, 1000.0]))
    return np.clip((stretch_contrast(hu) - low) / (high - low), 0, 1)


_ANGLES = np.arange(24) * np.pi / 12
_RINGS = np.array([(up, np.cos(a), np.sin(a)) for up in (0, -0.3, -0.6) for a in _ANGLES])


def _align_with_fold(
    hu: np.ndarray, center: np.ndarray, frame: np.ndarray, radius: np.ndarray
) -> np.ndarray:
    """Rotate a frame about its first axis until the tissue nearby lies along its second.

    Both other axes then point to the side with more tissue, so that mirror images look alike.
    """
    ring = interpolate_points(hu, center + _RINGS @ frame * radius).reshape(3, -1).sum(axis=0)
    angle = np.angle(ring @ np.exp(2j * _ANGLES)) / 2
    asymmetry = ring @ np.exp(1j * (_ANGLES - angle))
    cos, sin = np.cos(angle), np.sin(angle)
    signs = np.copysign(1, [[1], [asymmetry.real], [asymmetry.imag]])
    return signs * np.array([[1, 0, 0], [0, cos, sin], [0, -sin, cos]]) @ frame


def _draw_random_transforms(count: int, rng: np.random.Generator) -> np.ndarray:
    rotations = Rotation.from_rotvec(rng.normal(0, [0.25, 0.1, 0.1], (count + 1, 3))).as_matrix()[
        1:
    ]
    return rng.uniform(0.92, 1.04, (count, 1, 1)) * rotations
