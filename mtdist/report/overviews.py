"""The whole lumen from outside, colored by segment and hatched where it was not searched."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from PIL import ImageColor
from scipy.spatial import KDTree

from mtdist.imaging.volume import Volume
from mtdist.report.pages import SEGMENT_COLORS
from mtdist.report.planes import Plane
from mtdist.report.surfaces import (
    apply_color,
    cast_rays,
    compute_shading,
    normalize_vectors,
    smooth_image,
)
from mtdist.schema import POSITION_COLUMNS

PIXEL_MM = 1.0
HATCH_COLORS = np.array([(255, 77, 64), (70, 70, 70)], np.float32)
_HATCH_PIXELS = 5
_INWARD_SHIFT_MM = 8.0  # a point on the wall may be nearer to the centerline of a touching loop
_MAX_OFF_CENTERLINE_MM = 25.0  # beyond the lumen's radius


class Overview(NamedTuple):
    """A rendering of the lumen from outside."""

    rgb: np.ndarray
    plane: Plane
    corner_mm: tuple[float, float]  # the top and the left edge, along the plane's axes


def render_overviews(
    lumen: Volume,
    planes: tuple[Plane, ...],
    points_mm: np.ndarray,
    centerline: pd.DataFrame | None = None,
) -> list[Overview]:
    """Render the lumen from the front or from the left, with the head up.

    Parameters
    ----------
    lumen : Volume
    planes : tuple of Plane
        The coronal plane, the sagittal plane, or both.
    points_mm : numpy.ndarray of shape (n, 3)
        LPS positions that the frame must include, as it does the centerline.
    centerline : pandas.DataFrame, optional
        Without it, the lumen is gray.

    Returns
    -------
    list of Overview
        One for each plane, or none if the lumen is empty.
    """
    is_lumen = np.asarray(lumen.hu[:, :, :]) > 0
    if not is_lumen.any():
        return []
    if centerline is not None:
        points_mm = np.vstack([points_mm, centerline[POSITION_COLUMNS].to_numpy(float)])
        centerline = centerline[centerline["radius_mm"] > 0]
    extents = [np.flatnonzero(is_lumen.any(axis=axes)) for axes in ((1, 2), (0, 2), (0, 1))]
    corners = np.array([indices[[0, -1]] for indices in extents]).T
    corners = np.vstack([corners, lumen.geometry.to_index(points_mm)])
    mask = Volume(is_lumen.astype(np.int16), lumen.geometry)
    block = mask.block(corners.min(0) - 6, corners.max(0) + 7)
    image = smooth_image((block.hu > 0).astype(np.float32), np.full(3, 0.9)) - np.float32(0.4)
    return [_render_overview(block, image, plane, centerline) for plane in planes]


def _render_overview(
    block: Volume, image: np.ndarray, plane: Plane, centerline: pd.DataFrame | None
) -> Overview:
    through, down, across = plane.axes
    spacing = np.asarray(block.geometry.spacing_zyx_mm)
    ray = np.eye(3)[through] * (1 if through == 1 else -1)
    inside = (image > 0).transpose(down, across, through)[:, :, :: int(ray[through])]
    rows = np.arange(image.shape[down] - 1, 0, -PIXEL_MM / spacing[down])
    columns = np.arange(0, image.shape[across] - 1, PIXEL_MM / spacing[across])
    # A ray starts just before the first lumen voxel beside it, and is not cast if there is none.
    first = np.where(inside.any(2), inside.argmax(2), np.inf)
    first = np.minimum(first, np.roll(first, -1, 0))
    first = np.minimum(first, np.roll(first, -1, 1))[np.ix_(rows.astype(int), columns.astype(int))]
    row, column = np.nonzero(np.isfinite(first))
    skipped = np.maximum(first[row, column] - 2, 0)
    starts = np.empty((len(row), 3))
    starts[:, down], starts[:, across] = rows[row], columns[column]
    starts[:, through] = skipped if ray[through] > 0 else image.shape[through] - 1 - skipped
    length_mm = image.shape[through] * spacing[through]
    depth, gradient = cast_rays(image, starts, ray / spacing, length_mm)
    light_offset = 0.35 * (np.eye(3)[across] - np.eye(3)[down])
    brightness = compute_shading(gradient / spacing, ray[None], light_offset)
    brightness *= np.clip(1.15 - 0.6 * (depth + skipped * spacing[through]) / length_mm, 0, 1)

    offsets_mm = np.minimum(depth, length_mm)[:, None] * ray
    offsets_mm += _INWARD_SHIFT_MM * normalize_vectors(gradient / spacing)
    positions_mm = block.geometry.to_mm(starts + offsets_mm / spacing)
    colors = _select_colors(positions_mm, (row + column) // _HATCH_PIXELS % 2, centerline)
    rgb = np.zeros((len(rows), len(columns), 3), np.uint8)
    rgb[row, column] = apply_color(brightness, colors)
    origin = block.geometry.origin_zyx_mm
    top_mm = origin[down] + rows[0] * spacing[down] + PIXEL_MM / 2
    return Overview(rgb, plane, (top_mm, origin[across] - PIXEL_MM / 2))


def _select_colors(
    positions_mm: np.ndarray, hatch_indices: np.ndarray, centerline: pd.DataFrame | None
) -> np.ndarray:
    """Return the color of each position, from its nearest row of the centerline."""
    palette = {name: ImageColor.getrgb(color) for name, color in SEGMENT_COLORS.items()}
    colors = np.full((len(positions_mm), 3), palette[""], np.float32)
    if centerline is None or centerline.empty:
        return colors
    distances_mm, rows = KDTree(centerline[POSITION_COLUMNS].to_numpy(float)).query(positions_mm)
    is_near = distances_mm < centerline["radius_mm"].to_numpy()[rows] + _MAX_OFF_CENTERLINE_MM
    colors[is_near] = np.array([palette[name] for name in centerline["segment"]])[rows[is_near]]
    is_unsearched = is_near & ~centerline["is_searched"].to_numpy(bool)[rows]
    colors[is_unsearched] = HATCH_COLORS[hatch_indices[is_unsearched]]
    return colors
