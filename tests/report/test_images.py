import numpy as np
import pandas as pd
import pytest
from PIL import Image, ImageColor

from mtdist.imaging import Geometry, Volume
from mtdist.report.overviews import render_overviews
from mtdist.report.pages import SEGMENT_COLORS
from mtdist.report.planes import PLANES, sample_slices
from mtdist.report.sheet import write_findings_png
from mtdist.report.surfaces import render_endoluminal_view

GEOMETRY = Geometry((50, 70, 80), (1.25, 0.9, 0.8), (-30, -31, -32))
POINTS = GEOMETRY.to_mm(np.moveaxis(np.indices(GEOMETRY.shape), 0, -1))
# From the patient's side to its direction in LPS.
SIDES = dict(zip("LPSRAI", [*np.eye(3), *-np.eye(3)], strict=True))


def make_ball(center, radius):
    return np.linalg.norm(POINTS - center, axis=-1) < radius


@pytest.mark.parametrize("plane", PLANES, ids=lambda plane: plane.name)
def test_sample_slices_matches_side_labels(plane):
    slope, center = np.array([5, 7, 11]), np.array([1.3, -2.1, 0.7])
    volume = Volume(np.rint(POINTS @ slope).astype(np.int16), GEOMETRY)
    (hu,) = sample_slices(volume, center, plane, 21, 21)
    edges = hu[0, 10], hu[10, -1], hu[-1, 10], hu[10, 0]
    assert edges == pytest.approx([(center + 10 * SIDES[s]) @ slope for s in plane.sides], abs=0.6)


def test_render_overviews_preserves_position():
    center = np.array([15.0, -10, 12])
    lumen = Volume(make_ball(center, 8).astype(np.int16), GEOMETRY)
    for rgb, plane, (top, left) in render_overviews(lumen, PLANES[1:], np.zeros((1, 3))):
        row, column = np.argwhere(rgb.any(axis=2)).mean(axis=0) + 0.5
        assert top - row == pytest.approx(center[2], abs=0.6)
        assert left + column == pytest.approx(center @ SIDES[plane.sides[1]], abs=0.6)


def test_render_overviews_colors_segments_and_hatches_unsearched_lumen():
    x_mm = np.arange(-24, 25, 2.0)
    centerline = pd.DataFrame({"x_mm": x_mm, "y_mm": 0, "z_mm": 0, "radius_mm": 8}).assign(
        segment=np.where(x_mm < -8, "rectum", "descending"), is_searched=x_mm < 8
    )
    tube = (np.hypot(POINTS[..., 1], POINTS[..., 2]) < 8) & (np.abs(POINTS[..., 0]) < 25)
    lumen = Volume(tube.astype(np.int16), GEOMETRY)
    ((rgb, _, (top, left)),) = render_overviews(lumen, PLANES[1:2], np.zeros((0, 3)), centerline)
    row = rgb[int(top)].astype(float)
    for x, segment in [(-16, "rectum"), (0, "descending")]:
        ratios = row[int(x - left)] / ImageColor.getrgb(SEGMENT_COLORS[segment])
        assert np.ptp(ratios) < 0.1 < ratios.min()
    red, green, _ = row[int(10 - left) : int(22 - left)].T
    assert 0.3 < (red > 2 * green).mean() < 0.7


@pytest.mark.parametrize("lumen_hu", [-1000, 600])
def test_render_endoluminal_view_centers_finding_and_cleanses_fluid(lumen_hu):
    volume = Volume(np.where(make_ball([1, 0, 0], 3), 40, lumen_hu).astype(np.int16), GEOMETRY)
    rgb, ring = render_endoluminal_view(
        volume, np.array([1.0, 0, 0]), SIDES["A"], 6, max(lumen_hu, 0), 128
    )
    visible = np.argwhere(rgb.any(axis=2))
    assert visible.mean(axis=0) == pytest.approx([63.5, 63.5], abs=2)
    # The ring is 4 mm wider than the finding.
    assert np.ptp(visible, axis=0) == pytest.approx([128 * ring * 6 / 10] * 2, rel=0.25)


def test_write_findings_png_draws_three_planes(tmp_path):
    volume = Volume(np.where(make_ball([3, 4, 5], 5), 40, -1000).astype(np.int16), GEOMETRY)
    row = {"scan_id": "a", "x_mm": 3, "y_mm": 4, "z_mm": 5, "diameter_mm": 10, "score": 0.9}
    write_findings_png(tmp_path / "top.png", pd.DataFrame([row]), lambda _: volume)
    middle = np.asarray(Image.open(tmp_path / "top.png"))[128]
    tissue = np.flatnonzero(np.diff((middle > 100).all(axis=1)))
    # 10 mm of a 60 mm field that is 200 pixels wide.
    assert np.diff(tissue)[::2] == pytest.approx([33] * 3, abs=3)
