"""The images of one finding, as data URLs."""

import base64
import io
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from mtdist.imaging.volume import Volume
from mtdist.report.planes import (
    COLON_WINDOW,
    PLANES,
    TISSUE_WINDOW,
    apply_window,
    compute_field_of_view,
    sample_slices,
)
from mtdist.schema import POSITION_COLUMNS

SLICE_COUNT = 13
# Multiples of JPEG's block size, so that the tiles of a sprite do not bleed into each other.
PLANE_PIXELS, PREVIEW_PIXELS = 112, 80
ENDOLUMINAL_PIXELS, WHOLE_SLICE_PIXELS = 192, 256


def encode_image(pixels: np.ndarray, image_format: str = "jpeg") -> str:
    """Encode 8-bit gray or RGB pixels as a data URL."""
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, image_format, quality=80)
    return make_data_url(file.getvalue(), image_format)


def make_data_url(data: bytes, image_format: str) -> str:
    """Return an encoded image as a data URL."""
    return f"data:image/{image_format};base64,{base64.b64encode(data).decode()}"


def get_position(row: Mapping[Any, Any]) -> np.ndarray:
    """Return the LPS position of a row of findings, of a centerline or of the truth."""
    return np.array([row[column] for column in POSITION_COLUMNS], float)


def render_planes(
    volume: Volume, center_mm: ArrayLike, diameter_mm: float, slice_count: int = SLICE_COUNT
) -> dict[str, Any]:
    """Render a stack of slices in each of the three planes, as one sprite.

    Parameters
    ----------
    volume : Volume
    center_mm : array_like
        An LPS position.
    diameter_mm : float
        The size of what is shown, which sets the field of view and the slice step.
    slice_count : int, optional
        An odd number.

    Returns
    -------
    dict
        The sprite and its dimensions. It has a row for each depth, and a column for each plane in
        the colon window and then in the soft-tissue window.
    """
    side_mm, step_mm = compute_field_of_view(diameter_mm), max(1.0, round(diameter_mm / 4) / 2)
    depths_mm = step_mm * (np.arange(slice_count) - slice_count // 2)
    stacks = [
        sample_slices(volume, center_mm, plane, side_mm, PLANE_PIXELS, depths_mm)
        for plane in PLANES
    ]
    hu = np.stack(stacks, axis=2)  # depth, row, plane, column
    # Unsmoothed, the narrow window would show little but a low-dose scan's noise.
    smoothed = hu.copy()
    for axis in (1, 3):
        lines = np.moveaxis(smoothed, axis, 0)
        lines[1:-1] = (lines[:-2] + lines[1:-1] + lines[2:]) / 3
    windows = [apply_window(hu, COLON_WINDOW), apply_window(smoothed, TISSUE_WINDOW)]
    sprite = np.concatenate(windows, axis=2).reshape(slice_count * PLANE_PIXELS, -1)
    dimensions = {"side_mm": side_mm, "step_mm": step_mm, "slice_count": slice_count}
    return {"image": encode_image(sprite), "window_count": 2, **dimensions}


def render_preview(volume: Volume, finding: Mapping[Any, Any]) -> dict[str, Any]:
    """Render one small slice through a finding in each plane, in the colon window."""
    center_mm, side_mm = get_position(finding), compute_field_of_view(finding["diameter_mm"])
    tiles = [
        sample_slices(volume, center_mm, plane, side_mm, PREVIEW_PIXELS)[0] for plane in PLANES
    ]
    image = encode_image(apply_window(np.hstack(tiles), COLON_WINDOW))
    return {"planes": {"image": image, "window_count": 1, "side_mm": side_mm, "slice_count": 1}}


def render_finding(
    volume: Volume, finding: Mapping[Any, Any], output: np.ndarray | None = None
) -> dict[str, Any]:
    """Render the planes, the endoluminal view and the whole axial slice of a finding.

    Parameters
    ----------
    volume : Volume
    finding : mapping
        A row of `Cohort.candidates`.
    output : numpy.ndarray, optional
        The regressor's output cube, whose middle slice is shown too.

    Returns
    -------
    dict
    """
    # Numba is slow to import, and a report that only copies stored images does not need it.
    from mtdist.report.surfaces import render_endoluminal_view

    center_mm, diameter_mm = get_position(finding), finding["diameter_mm"]
    normal = np.array([finding[f"normal_{axis}"] for axis in "xyz"])
    view = render_endoluminal_view(
        volume, center_mm, normal, diameter_mm, finding["fluid_hu"], ENDOLUMINAL_PIXELS
    )
    low, high = volume.geometry.bounds_mm
    middle, side_mm = (low + high) / 2, float((high - low)[:2].max())
    (whole_slice,) = sample_slices(
        volume, [*middle[:2], center_mm[2]], PLANES[0], side_mm, WHOLE_SLICE_PIXELS
    )
    return {
        "planes": render_planes(volume, center_mm, diameter_mm),
        "endoluminal": encode_image(view.rgb),
        "ring_fraction": round(view.ring_fraction, 3),
        "slice": encode_image(apply_window(whole_slice, COLON_WINDOW)),
        "slice_position": ((center_mm - middle)[:2] / side_mm + 0.5).round(4).tolist(),
        "output": None if output is None else encode_image(_render_heat_map(output), "png"),
    }


def _render_heat_map(output: np.ndarray) -> np.ndarray:
    """Color a cube's middle slice, with the lumen up, from black at 0 to yellow at 1."""
    values = np.clip(output[::-1, output.shape[1] // 2], 0, 1)
    rgb = np.clip(np.multiply.outer(values, [2.4, 1.6, 1.0]) - [0, 0.55, 0.3], 0, 1)
    rgb[..., 2] += 0.9 * np.clip(0.3 - np.abs(values - 0.2), 0, None)
    return (255 * rgb).astype(np.uint8)
