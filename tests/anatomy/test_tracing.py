"""Tracing and location on painted tubes, whose geometry is known exactly."""

from dataclasses import replace

import numpy as np
import pytest
from scipy import ndimage

from mtdist.anatomy import locate_points, summarize_segments, trace_colon
from mtdist.anatomy.graph import build_graph, sample_grid
from mtdist.colon import find_lumen
from mtdist.errors import InputError
from mtdist.schema import POSITION_COLUMNS, SEGMENTS, ReasonCode
from mtdist.simulate import phantom
from tests.anatomy.painting import TISSUE_HU, make_curve, paint_tubes

BOUNDS_MM = (-150, -90, -30), (150, 100, 350)
# The transverse colon has a loop whose two limbs touch at x = 0.
POINTS_MM, DISTANCES_MM = make_curve(
    [
        *[(0, 55, 0), (0, 65, 70), (-10, -20, 95), (55, -30, 50), (105, 20, 100), (105, 30, 315)],
        *[(17, -45, 280), (17, -45, 200), (45, -45, 150), (-45, -45, 150), (-17, -45, 200)],
        *[(-17, -45, 270), (-105, 20, 290), (-105, 10, 105)],
    ]
)
LENGTH_MM = DISTANCES_MM[-1]
RADII_MM = np.interp(DISTANCES_MM, [0, LENGTH_MM - 220, LENGTH_MM - 150], [16, 16, 22])
ILEUM_MM, _ = make_curve([(-105, 10, 150), (-50, 30, 150), (40, 40, 170), (-30, 40, 220)])


def find_distance(position_mm):
    return DISTANCES_MM[np.linalg.norm(POINTS_MM - position_mm, axis=1).argmin()]


def paint_colon(collapses=(), other_tubes=()):
    radii_mm = RADII_MM
    for start_mm, stop_mm in collapses:
        outside_mm = np.maximum(start_mm - DISTANCES_MM, DISTANCES_MM - stop_mm)
        radii_mm = np.minimum(radii_mm, 0.8 * outside_mm)
    return paint_tubes([(POINTS_MM, radii_mm), *other_tubes], BOUNDS_MM)


def get_unsearched_segments(anatomy):
    return set(anatomy.centerline.query("not is_searched")["segment"])


def get_codes(anatomy):
    return [problem.code for problem in anatomy.problems]


@pytest.fixture(scope="module")
def lumen():
    return find_lumen(paint_colon())


def test_build_graph_matches_scipy_distance_transform(lumen):
    mask = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(20, 24, 28)), 2) > 0
    geometry = replace(lumen.geometry, shape=mask.shape, spacing_zyx_mm=(3, 1.7, 2.1))
    hu = np.zeros(mask.shape, np.int16)
    graph = build_graph(replace(lumen, mask=mask, geometry=geometry, coarse_hu=hu))
    expected = ndimage.distance_transform_edt(np.pad(mask, 1), geometry.spacing_zyx_mm)
    np.testing.assert_allclose(graph.distance_mm, expected[1:-1, 1:-1, 1:-1], rtol=1e-5)
    assert graph.volumes_mm3.sum() == pytest.approx(mask.sum() * geometry.voxel_mm3)


def test_trace_colon_accepts_distended_colon(lumen):
    anatomy = trace_colon(lumen)
    assert anatomy.problems == []
    assert tuple(anatomy.centerline["segment"].unique()) == SEGMENTS
    assert anatomy.centerline["distance_mm"].max() == pytest.approx(LENGTH_MM, rel=0.04)
    assert not anatomy.excluded_mask.any()


def test_trace_colon_passes_hole_between_loops():
    hole = np.linspace((-15, -45, 235), (15, -45, 235), 16), 9
    anatomy = trace_colon(find_lumen(paint_colon(other_tubes=[hole])))
    assert anatomy.problems == []
    assert anatomy.centerline["distance_mm"].max() == pytest.approx(LENGTH_MM, rel=0.04)


@pytest.mark.parametrize("inner_radius_mm", [0, 11])
@pytest.mark.parametrize("offset_mm", [(0, 0, 0), (2, -3, 2), (-3, 2, 4)])
def test_trace_colon_accepts_rectal_balloon(lumen, inner_radius_mm, offset_mm):
    positions_mm = lumen.geometry.to_mm(np.moveaxis(np.indices(lumen.mask[:40].shape), 0, -1))
    mask = lumen.mask.copy()
    mask[:40] |= np.linalg.norm(positions_mm - POINTS_MM[0], axis=-1) < 22
    distances_mm = np.linalg.norm(positions_mm - POINTS_MM[0] - offset_mm, axis=-1)
    mask[:40] &= (distances_mm < inner_radius_mm) | (distances_mm > 14)
    anatomy = trace_colon(replace(lumen, mask=mask))
    assert anatomy.problems == []
    assert anatomy.centerline["distance_mm"].max() == pytest.approx(LENGTH_MM, rel=0.05)


def test_trace_colon_searches_wide_ileum():
    tubes = [(POINTS_MM, 16), (ILEUM_MM, 9), (ILEUM_MM[15:], 14)]
    lumen = find_lumen(paint_tubes(tubes, BOUNDS_MM))
    anatomy = trace_colon(lumen)
    assert anatomy.problems == []
    assert not anatomy.excluded_mask.any()


def test_trace_colon_measures_collapse():
    start_mm = find_distance((105, 25, 160))
    anatomy = trace_colon(find_lumen(paint_colon([(start_mm, start_mm + 80)])))
    assert get_codes(anatomy) == [ReasonCode.COLLAPSED]
    assert get_unsearched_segments(anatomy) == {"descending"}
    assert 2 * (~anatomy.centerline["is_searched"]).sum() == pytest.approx(80, abs=16)


@pytest.mark.parametrize(
    ("collapse", "segment"),
    [
        ((-20, 80), "rectum"),
        ((LENGTH_MM - 110, LENGTH_MM + 20), "cecum"),
        ((LENGTH_MM - 280, LENGTH_MM + 20), "ascending"),  # as after a right hemicolectomy
    ],
)
def test_trace_colon_reports_missing_end(collapse, segment):
    anatomy = trace_colon(find_lumen(paint_colon([collapse])))
    assert ReasonCode.COLLAPSED in get_codes(anatomy)
    assert segment in get_unsearched_segments(anatomy)


@pytest.mark.parametrize(
    ("start", "stop", "segment"), [(25, 190, "rectum"), (0, 150, "transverse")]
)
def test_trace_colon_reports_cut_by_field_of_view(start, stop, segment):
    volume = paint_colon()
    volume = volume.block((start, 0, 0), (stop, *volume.geometry.shape[1:]))
    anatomy = trace_colon(find_lumen(volume))
    assert get_codes(anatomy) == [ReasonCode.OUTSIDE_VOLUME]
    assert segment in get_unsearched_segments(anatomy)


def test_trace_colon_excludes_ileum_and_stomach():
    stomach_mm = np.linspace((10, 50, 300), (45, 55, 290), 10)
    volume = paint_colon(other_tubes=[(ILEUM_MM, 9), (stomach_mm, 22)])
    lumen = find_lumen(volume)
    anatomy = trace_colon(lumen)
    assert anatomy.problems == []
    assert sample_grid(anatomy.excluded_mask, lumen.geometry, ILEUM_MM[40:]).all()
    assert sample_grid(anatomy.excluded_mask, lumen.geometry, stomach_mm).all()
    assert not sample_grid(anatomy.excluded_mask, lumen.geometry, POINTS_MM).any()
    located = locate_points(anatomy.centerline, [stomach_mm[5], ILEUM_MM[-1]], lumen)
    assert located["segment"].tolist() == ["", ""]
    assert located["distance_mm"].isna().all()


def test_trace_colon_retains_narrow_lumen_near_collapse():
    start_mm = find_distance((105, 25, 130))
    pocket_mm = np.linspace((60, 60, 150), (20, 60, 200), 30)
    lumen = find_lumen(paint_colon([(start_mm, start_mm + 100)], [(pocket_mm, 11)]))
    assert sample_grid(lumen.mask, lumen.geometry, pocket_mm).all()
    assert not trace_colon(lumen).excluded_mask.any()


@pytest.mark.parametrize(("axis", "sign", "position"), [(1, 1, "supine"), (2, -1, "")])
@pytest.mark.parametrize(("depth_mm", "is_searched"), [(7, True), (21, False)])
def test_trace_colon_measures_untagged_pool(axis, sign, position, depth_mm, is_searched):
    volume = paint_colon()
    x, y, z = np.moveaxis(
        volume.geometry.to_mm(np.moveaxis(np.indices(volume.hu.shape), 0, -1)), -1, 0
    )
    heights_mm = sign * (y - 25 if axis == 1 else x - 105)
    volume.hu[
        (x > 80)
        & (np.abs(z - 205) < 50)
        & (np.abs(y) < 60)
        & (x < 130)
        & (heights_mm > 16 - depth_mm)
    ] = TISSUE_HU
    anatomy = trace_colon(find_lumen(volume), position)

    assert get_codes(anatomy) == ([] if is_searched else [ReasonCode.UNTAGGED_FLUID])
    pool = anatomy.centerline.query("segment == 'descending' and 185 < z_mm < 225")
    expected = np.arccos(1 - depth_mm / 16) / np.pi
    assert pool["submerged_fraction"].mean() == pytest.approx(expected, abs=0.08)


def test_trace_colon_reports_unsearchable_region(lumen):
    metal = np.zeros_like(lumen.mask)
    metal[:40] = True
    anatomy = trace_colon(replace(lumen, unsearchable={ReasonCode.METAL: metal}))
    assert get_codes(anatomy) == [ReasonCode.METAL]
    assert "rectum" in anatomy.problems[0]


@pytest.mark.parametrize("seed", range(3))
def test_trace_colon_leaves_lone_component_unordered(seed):
    anatomy = trace_colon(find_lumen(phantom(seed, size="tiny").volume))
    assert ReasonCode.UNKNOWN_ORDER in get_codes(anatomy)
    assert ReasonCode.COLLAPSED not in get_codes(anatomy)
    assert (anatomy.centerline["segment"] == "").all()
    assert not anatomy.excluded_mask.any()


@pytest.mark.parametrize("side", [0, 1, 3, 12])
def test_trace_colon_rejects_degenerate_lumen(lumen, side):
    mask = np.zeros_like(lumen.mask)
    mask[:side, 40 : 40 + side, 70 : 70 + side] = True
    degenerate = replace(lumen, mask=mask)
    anatomy = trace_colon(degenerate)
    assert anatomy.problems
    assert summarize_segments(anatomy.centerline)["searched_fraction"].eq(0).all()
    assert locate_points(anatomy.centerline, [(0, 0, 0)], degenerate)["segment"][0] == ""


def test_trace_colon_accepts_compact_phantom():
    volume = phantom(2, size="compact", tagged=True, collapses=0, slice_mm=2.5).volume
    assert trace_colon(find_lumen(volume), "supine").problems == []


def test_locate_points_selects_side_of_thin_wall(lumen):
    centerline = trace_colon(lumen).centerline
    normals = np.array([(1, 0, 0), (-1, 0, 0)])
    located = locate_points(centerline, [(0, -45, 235)] * 2, lumen, normals)
    for normal, distance_mm in zip(normals, located["distance_mm"], strict=True):
        row = centerline.loc[centerline["distance_mm"] == distance_mm, POSITION_COLUMNS]
        assert row.to_numpy()[0] == pytest.approx((0, -45, 235) + 17 * normal, abs=5)


def test_locate_points_rejects_mismatched_normals(lumen):
    with pytest.raises(InputError, match="`normals` must have shape"):
        locate_points(trace_colon(lumen).centerline, np.zeros((2, 3)), lumen, np.zeros((3, 3)))
