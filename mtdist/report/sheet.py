"""One PNG of findings in three planes."""

import io
import os
from collections.abc import Callable
from typing import Any

import pandas as pd
from PIL import Image, ImageDraw, ImageFont

from mtdist.evaluation.sizes import format_diameter
from mtdist.imaging.volume import Volume
from mtdist.report.planes import (
    COLON_WINDOW,
    PLANES,
    apply_window,
    compute_field_of_view,
    sample_slices,
)
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.atomic import write_atomically

TILE_PIXELS, GAP_PIXELS, CAPTION_PIXELS, FONT_PIXELS = 200, 6, 28, 15
PANEL_WIDTH = 3 * (TILE_PIXELS + GAP_PIXELS) + 2 * GAP_PIXELS
PANEL_HEIGHT = TILE_PIXELS + CAPTION_PIXELS + GAP_PIXELS
BACKGROUND_COLOR, TEXT_COLOR, RING_COLOR = "#14181d", "#e8ecf1", "#ffc53d"


def write_findings_png(
    path: str | os.PathLike[str],
    findings: pd.DataFrame,
    open_volume: Callable[[str], Volume],
    count: int = 6,
) -> None:
    """Write a PNG that shows findings in three planes, two findings per row.

    Parameters
    ----------
    path : path-like
    findings : pandas.DataFrame
        Rows of findings.csv. An optional `caption` column is appended to the titles.
    open_volume : callable
        Returns the volume of a scan id, as `Cohort.volume` does.
    count : int, optional
        The number of rows to draw, from the first.

    Examples
    --------
    >>> top = cohort.findings().nlargest(6, "score")  # doctest: +SKIP
    >>> write_findings_png("top.png", top, cohort.volume)  # doctest: +SKIP
    """
    rows = findings.head(count).to_dict("records")
    column_count, row_count = 2 if len(rows) > 1 else 1, max(1, (len(rows) + 1) // 2)
    size = (column_count * PANEL_WIDTH, row_count * PANEL_HEIGHT)
    sheet = Image.new("RGB", size, BACKGROUND_COLOR)
    if not rows:
        font = ImageFont.load_default(FONT_PIXELS)
        ImageDraw.Draw(sheet).text((GAP_PIXELS, GAP_PIXELS), "No findings", TEXT_COLOR, font)
    for index, row in enumerate(rows):
        panel = _render_panel(open_volume(row["scan_id"]), row)
        sheet.paste(panel, (index % 2 * PANEL_WIDTH, index // 2 * PANEL_HEIGHT))
    png = io.BytesIO()
    sheet.save(png, "PNG")
    write_atomically(path, png.getvalue())


def _render_panel(volume: Volume, finding: dict[Any, Any]) -> Image.Image:
    panel = Image.new("RGB", (PANEL_WIDTH, PANEL_HEIGHT), BACKGROUND_COLOR)
    draw, font = ImageDraw.Draw(panel), ImageFont.load_default(FONT_PIXELS)
    scan_id, diameter_mm = finding["scan_id"], finding["diameter_mm"]
    title = [
        scan_id if len(scan_id) <= 30 else f"...{scan_id[-27:]}",  # UIDs differ at their ends
        f"{format_diameter(diameter_mm)} mm",
        f"score {finding['score']:.2f}",
        str(finding.get("caption", "")),
    ]
    draw.text((GAP_PIXELS, GAP_PIXELS), "    ".join(title), TEXT_COLOR, font)
    center_mm = [finding[column] for column in POSITION_COLUMNS]
    side_mm = compute_field_of_view(diameter_mm)
    radius = (diameter_mm / 2 + 4) / side_mm * TILE_PIXELS
    for column, plane in enumerate(PLANES):
        (hu,) = sample_slices(volume, center_mm, plane, side_mm, TILE_PIXELS)
        left, top = GAP_PIXELS + column * (TILE_PIXELS + GAP_PIXELS), CAPTION_PIXELS
        panel.paste(Image.fromarray(apply_window(hu, COLON_WINDOW)), (left, top))
        draw.circle((left + TILE_PIXELS / 2, top + TILE_PIXELS / 2), radius, outline=RING_COLOR)
        corner = (left + GAP_PIXELS, top + GAP_PIXELS)
        draw.text(
            corner, plane.name, TEXT_COLOR, font, stroke_width=1, stroke_fill=BACKGROUND_COLOR
        )
    return panel
