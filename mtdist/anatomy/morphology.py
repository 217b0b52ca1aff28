"""The morphology, height, volume and attenuation of candidates."""

import numpy as np
import pandas as pd

from mtdist.colon.lumen import Lumen
from mtdist.colon.sampling import (
    AIR_HU,
    SURFACE_HU,
    TISSUE_HU,
    UNMEASURED_BELOW_HU,
    interpolate_points,
    make_orthonormal_bases,
    make_sphere_directions,
)
from mtdist.imaging.volume import Volume
from mtdist.schema import POSITION_COLUMNS

MAX_FLAT_HEIGHT_MM = 4.0  # the clinical 3 mm, with 1 mm for blur and a coat of contrast
MIN_MASS_DIAMETER_MM = 25.0
_MAX_FLAT_ASPECT_RATIO = 1 / 3
# The feature `wrap` is 0 for a plane, 0.5 for a hemisphere and 1 for a free sphere.
_MAX_FLAT_WRAP = 0.25
_MIN_PEDUNCULATED_WRAP = 0.79
_MIN_HEIGHT_MM = 1.0
_MERIDIAN_COUNT = 8
_STEP_COUNT = 18
_BALL_POINT_COUNT = 160
_MAX_WALL_CURVATURE = 1 / 25  # per mm
_INTERFACE_HALF_WIDTH_MM = 2.0


class _LocalSampler:
    """Sample a volume in each candidate's frame, whose first axis is its normal."""

    def __init__(self, volume: Volume, lumen: Lumen, candidates: pd.DataFrame) -> None:
        self._hu = np.ascontiguousarray(volume.hu)
        self._spacing_mm = np.array(volume.geometry.spacing_zyx_mm)
        positions_mm = candidates[POSITION_COLUMNS].to_numpy(float)
        self._centers = volume.geometry.to_index(positions_mm)
        normals = candidates[["normal_z", "normal_y", "normal_x"]].to_numpy(float)
        self._axes = make_orthonormal_bases(normals) / self._spacing_mm
        self._fluid_hu = lumen.fluid.get_nearest_hu(positions_mm)

    def sample_tissue(self, offsets: np.ndarray, scales_mm: np.ndarray) -> np.ndarray:
        """Compute the tissue fraction at `offsets` (..., 3), scaled for each candidate."""
        indices = offsets.reshape(-1, 3) @ (self._axes * scales_mm[:, None, None])
        indices += self._centers[:, None]
        hu = interpolate_points(self._hu, indices)
        fractions = (hu - AIR_HU) / (TISSUE_HU - AIR_HU)
        fractions[hu < UNMEASURED_BELOW_HU] = 1
        contrast_hu = np.where(self._fluid_hu > 0, self._fluid_hu - TISSUE_HU, np.inf)
        fractions = np.minimum(fractions, 1 - (hu - TISSUE_HU) / contrast_hu[:, None])

        # The surface of tagged fluid has the HU of tissue. It is horizontal, so it faces y or x.
        has_fluid = (hu > TISSUE_HU + 0.5 * contrast_hu[:, None]).any(axis=1)
        has_interface = np.logical_and(has_fluid, hu.min(axis=1) < SURFACE_HU)
        rows, columns = np.nonzero((fractions > 0.3) & np.expand_dims(has_interface, 1))
        for step in np.diag(_INTERFACE_HALF_WIDTH_MM / self._spacing_mm)[1:]:
            sides = interpolate_points(self._hu, indices[rows, columns] + [[step], [-step]])
            is_interface = sides.min(axis=0) < SURFACE_HU
            is_interface &= sides.max(axis=0) > TISSUE_HU + 0.5 * contrast_hu[rows]
            fractions[rows[is_interface], columns[is_interface]] = 0
        return np.clip(fractions, 0, 1).reshape(len(hu), *offsets.shape[:-1])


def measure_lesions(volume: Volume, lumen: Lumen, candidates: pd.DataFrame) -> pd.DataFrame:
    """Measure the morphology, height, volume and attenuation of a scan's candidates.

    Parameters
    ----------
    volume : Volume
        The scan, in memory.
    lumen : Lumen
        Its lumen, which gives the HU of the tagged fluid near each candidate.
    candidates : pandas.DataFrame
        The result of `mtdist.colon.find_candidates`.

    Returns
    -------
    pandas.DataFrame
        The columns morphology (one of `mtdist.schema.MORPHOLOGIES`), height_mm, volume_mm3 and
        mean_hu, with the index of `candidates`.
    """
    sampler = _LocalSampler(volume, lumen, candidates)
    diameters_mm = candidates["diameter_mm"].to_numpy(float)
    radii_mm = diameters_mm / 2
    apex_mm = _measure_apex(sampler, radii_mm)
    base_mm = np.minimum(_measure_base(sampler, radii_mm), apex_mm - _MIN_HEIGHT_MM)
    heights_mm = apex_mm - base_mm
    is_flat = heights_mm <= np.minimum(MAX_FLAT_HEIGHT_MM, _MAX_FLAT_ASPECT_RATIO * diameters_mm)
    is_flat &= candidates["wrap"].to_numpy() < _MAX_FLAT_WRAP
    is_pedunculated = candidates["wrap"].to_numpy() > _MIN_PEDUNCULATED_WRAP
    morphologies = np.select(
        [is_flat, is_pedunculated, diameters_mm >= MIN_MASS_DIAMETER_MM],
        ["flat", "pedunculated", "mass"],
        "sessile",
    )
    columns = {
        "morphology": morphologies,
        "height_mm": heights_mm,
        "volume_mm3": _measure_volume(sampler, radii_mm, base_mm),
        "mean_hu": 100 * np.sinh(candidates["body_hu"].to_numpy()),  # inverts the feature's scale
    }
    return pd.DataFrame(columns, index=candidates.index)


def _find_crossings(values: np.ndarray) -> np.ndarray:
    """Find the fractional index where `values` first rise through 0.5 along the last axis.

    Without a crossing, it is 0 if the last value is above 0.5, and else the last index.
    """
    is_crossing = (values[..., :-1] < 0.5) & (values[..., 1:] >= 0.5)
    indices = is_crossing.argmax(axis=-1)
    before, after = (np.take_along_axis(values, indices[..., None] + i, -1)[..., 0] for i in (0, 1))
    return np.where(
        is_crossing.any(axis=-1),
        indices + (0.5 - before) / np.maximum(after - before, 1e-6),
        np.where(values[..., -1] >= 0.5, 0, values.shape[-1] - 1),
    )


def _measure_apex(sampler: _LocalSampler, radii_mm: np.ndarray) -> np.ndarray:
    """Measure the height of the surface above each center, on five rays along the normal."""
    heights = np.linspace(-0.3, 1.3, _STEP_COUNT)
    starts = 0.2 * np.array([[0, 0, 0], [0, 1, 0], [0, -1, 0], [0, 0, 1], [0, 0, -1]])
    scales_mm = radii_mm + 1
    tissue = sampler.sample_tissue(starts[:, None] + np.outer(heights, (1, 0, 0)), scales_mm)
    indices = _find_crossings(1 - tissue)
    indices[indices == _STEP_COUNT - 1] = 0  # the ray never leaves the tissue
    return scales_mm * np.maximum(np.interp(indices.max(axis=1), range(_STEP_COUNT), heights), 0)


def _measure_base(sampler: _LocalSampler, radii_mm: np.ndarray) -> np.ndarray:
    """Estimate the height of the wall under each center, which is negative below the center.

    Meridians of two spheres around the lesion are followed from the lumen down to the wall, and
    the two heights are extrapolated to the axis along a concave parabola.
    """
    polar = np.linspace(0, np.pi, _STEP_COUNT)
    azimuth = np.linspace(0, 2 * np.pi, _MERIDIAN_COUNT, endpoint=False)[:, None]
    components = np.cos(polar), np.sin(polar) * np.cos(azimuth), np.sin(polar) * np.sin(azimuth)
    meridians = np.stack(np.broadcast_arrays(*components), axis=-1)
    heights_mm, squared_spans = [], []
    for sphere_mm in 1.15 * radii_mm + 1.5, 1.4 * radii_mm + 4:
        angles = _find_crossings(sampler.sample_tissue(meridians, sphere_mm)) * polar[1]
        # The chord between opposite meridians cancels the tilt of the wall.
        chord_angles = angles.reshape(-1, 2, _MERIDIAN_COUNT // 2).mean(axis=1)
        heights_mm.append(sphere_mm[:, None] * np.cos(chord_angles))
        squared_spans.append(np.square(sphere_mm)[:, None])
    curvatures = 2 * (heights_mm[1] - heights_mm[0]) / (squared_spans[1] - squared_spans[0])
    curvatures = np.clip(curvatures, 0, _MAX_WALL_CURVATURE)
    return np.median(heights_mm[0] - curvatures * squared_spans[0] / 2, axis=1)


def _measure_volume(
    sampler: _LocalSampler, radii_mm: np.ndarray, base_mm: np.ndarray
) -> np.ndarray:
    """Integrate the tissue above the base, within a ball around each center."""
    # The stride is coprime with the count, so that radii and directions are uncorrelated.
    order = np.arange(_BALL_POINT_COUNT) * 67 % _BALL_POINT_COUNT
    points = make_sphere_directions(_BALL_POINT_COUNT)
    points *= np.cbrt((order + 0.5) / _BALL_POINT_COUNT)[:, None]
    ball_mm = 1.1 * radii_mm + 1
    tissue = sampler.sample_tissue(points, ball_mm)
    is_above = np.outer(ball_mm, points[:, 0]) > base_mm[:, None]
    return 4 / 3 * np.pi * ball_mm**3 * np.mean(tissue * is_above, axis=1)
