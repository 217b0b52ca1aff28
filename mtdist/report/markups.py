"""3D Slicer markups: the marks, each one's outline and diameter, and the centerline."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from mtdist.colon.cleansing import cleanse_block
from mtdist.colon.sampling import SURFACE_HU, interpolate_points, make_orthonormal_bases
from mtdist.evaluation.sizes import classify_size, format_diameter
from mtdist.imaging.volume import Volume
from mtdist.report.images import get_position
from mtdist.schema import POSITION_COLUMNS

MARKUPS_SCHEMA = (
    "https://raw.githubusercontent.com/slicer/slicer/master/Modules/Loadable/Markups/Resources/"
    "Schema/markups-schema-v1.0.3.json#"
)
OUTLINE_POINTS = 24
CENTERLINE_STRIDE = 5  # rows, or about 10 mm
MARK_COLOR, CENTERLINE_COLOR, UNSEARCHED_COLOR = (1, 0.77, 0.24), (0.49, 0.72, 1), (1, 0.3, 0.25)


def trace_outline(volume: Volume, candidate: Mapping[Any, Any]) -> np.ndarray:
    """Outline a lesion's widest cross-section that is parallel to the wall and above it.

    Parameters
    ----------
    volume : Volume
    candidate : mapping
        A row of `Cohort.candidates`.

    Returns
    -------
    numpy.ndarray of shape (OUTLINE_POINTS, 3)
        LPS positions on the lesion's surface. Where it joins a fold or the wall, they lie at half
        its diameter from its center.
    """
    center_mm, diameter_mm = get_position(candidate), candidate["diameter_mm"]
    normal = np.array([candidate[f"normal_{axis}"] for axis in "xyz"])
    normal, *tangents = make_orthonormal_bases((normal / np.linalg.norm(normal))[None])[0]
    angles = np.linspace(0, 2 * np.pi, OUTLINE_POINTS, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)]) @ tangents
    # A hemisphere has its mark 0.25 diameters above the wall, where its edge flares out.
    origins_mm = center_mm - np.linspace(0, 0.15 * diameter_mm, 4)[:, None] * normal
    radii_mm = np.arange(0.1, 0.75 * diameter_mm + 1, 0.1)
    block = volume.around(center_mm, diameter_mm + 5)
    points_mm = origins_mm[:, None, None] + directions[:, None] * radii_mm[:, None]
    hu = cleanse_block(block, candidate["fluid_hu"])
    is_gas = interpolate_points(hu, block.geometry.to_index(points_mm)) < SURFACE_HU
    hits_gas = is_gas.any(axis=2)  # by origin and direction
    lengths_mm = np.where(hits_gas, radii_mm[is_gas.argmax(axis=2)], diameter_mm / 2)
    best = (lengths_mm * hits_gas).sum(axis=1).argmax()
    return origins_mm[best] + lengths_mm[best, :, None] * directions


def encode_markups(
    name: str, marks: pd.DataFrame, outlines: Sequence[np.ndarray], centerline: pd.DataFrame
) -> bytes:
    """Encode one scan's results as a `.mrk.json` file.

    Parameters
    ----------
    name : str
        Starts the name of each markup, which Slicer shows in place of the file's name.
    marks : pandas.DataFrame
        The marked findings.
    outlines : sequence of numpy.ndarray
        `trace_outline` of each mark.
    centerline : pandas.DataFrame
        The scan's centerline, which may be empty.

    Returns
    -------
    bytes
    """
    points = _make_markup("Fiducial", f"{name} marks", marks[POSITION_COLUMNS], MARK_COLOR)
    points["display"] |= {"glyphType": "Circle2D", "pointLabelsVisibility": True}
    markups = [points]
    rows = zip(marks.to_dict("records"), points["controlPoints"], outlines, strict=True)
    for mark, point, outline in rows:
        diameter_mm = mark["diameter_mm"]
        point["label"] = f"{point['id']}: {format_diameter(diameter_mm)} mm"
        details = [str(classify_size(diameter_mm)), mark["morphology"], mark["segment"]]
        point["description"] = ", ".join([*filter(None, details), f"score {mark['score']:.3f}"])
        prefix = f"{name} mark {point['id']}"
        line_name = f"{prefix} diameter {format_diameter(diameter_mm)} mm"
        markups += [
            _make_markup("ClosedCurve", f"{prefix} outline", outline, MARK_COLOR),
            _make_markup(
                "Line", line_name, _compute_diameter_line(outline, diameter_mm), MARK_COLOR
            ),
        ]
    if len(centerline) > 1:
        positions_mm = _thin_curve(centerline)
        markups.append(_make_markup("Curve", f"{name} centerline", positions_mm, CENTERLINE_COLOR))
        run_numbers = centerline["is_searched"].cumsum()
        for _, run in centerline[~centerline["is_searched"]].groupby(run_numbers):
            if len(run) > 1:
                run_name = f"{name} not searched: {run['reason_code'].iloc[0]}"
                markups.append(_make_markup("Curve", run_name, _thin_curve(run), UNSEARCHED_COLOR))
    return json.dumps({"@schema": MARKUPS_SCHEMA, "markups": markups}, indent=1).encode()


def _compute_diameter_line(outline: np.ndarray, diameter_mm: float) -> np.ndarray:
    """Return a line of the measured length, centered on the outline's longest chord."""
    lengths_mm = np.linalg.norm(outline[:, None] - outline, axis=2)
    start, end = outline[list(np.unravel_index(lengths_mm.argmax(), lengths_mm.shape))]
    half_line = (end - start) / lengths_mm.max() * diameter_mm / 2
    return (start + end) / 2 + np.array([-half_line, half_line])


def _thin_curve(rows: pd.DataFrame) -> pd.DataFrame:
    indices = [*range(0, len(rows) - 1, CENTERLINE_STRIDE), len(rows) - 1]
    return rows[POSITION_COLUMNS].iloc[indices]


def _make_markup(
    kind: str, name: str, positions_mm: Any, color: tuple[float, ...]
) -> dict[str, Any]:
    points = [
        {"id": str(number), "position": position, "locked": True, "positionStatus": "defined"}
        for number, position in enumerate(np.asarray(positions_mm, float).round(3).tolist(), 1)
    ]
    display = {"selectedColor": color, "pointLabelsVisibility": False}
    if kind != "Fiducial":
        display |= {"glyphScale": 1.0, "propertiesLabelVisibility": False}
    return {
        "type": kind,
        "name": name,
        "coordinateSystem": "LPS",
        "coordinateUnits": "mm",
        "controlPoints": points,
        "display": display,
    }
