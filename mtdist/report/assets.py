"""The images of one scan, rendered while its volume is in memory."""

import json
from typing import TYPE_CHECKING, Any

import pandas as pd

from mtdist._numeric.threads import map_threads
from mtdist.imaging.volume import Volume
from mtdist.report.images import encode_image, render_finding, render_preview
from mtdist.report.overviews import PIXEL_MM, render_overviews
from mtdist.report.pages import MIN_CARDS
from mtdist.report.planes import PLANES
from mtdist.schema import POSITION_COLUMNS, RENDER_VERSION

if TYPE_CHECKING:
    from mtdist.massive.detector import Detector

MAX_FULL_RENDERINGS = 40
MAX_PREVIEWS = 100


def render_scan_assets(
    volume: Volume,
    lumen: Volume,
    findings: pd.DataFrame,
    detector: "Detector | None",
    centerline: pd.DataFrame | None = None,
) -> bytes:
    """Render a scan's overviews, all images of its marks, and previews of the next candidates.

    Parameters
    ----------
    volume : Volume
        The scan.
    lumen : Volume
        The mask that was searched.
    findings : pandas.DataFrame
        The scan's candidates with `score` and `marked`, indexed by candidate.
    detector : Detector or None
        The model whose regressor's output is shown.
    centerline : pandas.DataFrame, optional
        The scan's centerline, by whose segments the overviews are colored.

    Returns
    -------
    bytes
        A JSON document with the `overviews`, and the `images` by candidate.
    """
    ranked = findings.sort_values(["marked", "score"], ascending=False, kind="stable")
    best = ranked.head(min(max(MIN_CARDS, int(ranked["marked"].sum())), MAX_FULL_RENDERINGS))
    rows = ranked.head(len(best) + MAX_PREVIEWS).to_dict("records")
    outputs = detector.output_volumes(volume, best) if detector and len(best) else None

    def render_rank(rank: int) -> dict[str, Any]:
        if rank >= len(best):
            return render_preview(volume, rows[rank])
        images = render_finding(volume, rows[rank], None if outputs is None else outputs[rank])
        return images | {"similar_cases": rows[rank].get("similar_cases")}

    positions_mm = findings[POSITION_COLUMNS].to_numpy(float)
    overviews = [
        {
            "image": encode_image(rgb),
            "sides": plane.sides,
            "axis": 2 - plane.axes[2],
            "top_mm": top_mm,
            "left_mm": left_mm,
            "height_mm": rgb.shape[0] * PIXEL_MM,
            "width_mm": rgb.shape[1] * PIXEL_MM,
        }
        for rgb, plane, (top_mm, left_mm) in render_overviews(
            lumen, PLANES[1:], positions_mm, centerline
        )
    ]
    images = map_threads(render_rank, range(len(rows)))
    document = {
        "version": RENDER_VERSION,
        "has_centerline": centerline is not None,
        "overviews": overviews,
        "images": dict(zip(ranked.index.tolist(), images, strict=False)),
    }
    return json.dumps(document, allow_nan=False).encode()
