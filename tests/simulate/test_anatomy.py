"""The true centerline, segments, collapses and ileum, checked against the rendered voxels."""

import numpy as np
import pytest
from scipy import ndimage

from mtdist.schema import MORPHOLOGIES, POSITION_COLUMNS, SEGMENTS
from mtdist.simulate import phantom
from mtdist.simulate.body import draw_body
from mtdist.simulate.collapse import (
    COLLAPSED_RADIUS_MM,
    draw_radius_limits,
    draw_screening_radius_limits,
)
from mtdist.simulate.full_colon import draw_full_colon, pose_full_colon

DISTANCE_MM = np.arange(0, 1700, 2.5)


def sample_nearest(volume, table):
    index = np.rint(volume.geometry.to_index(table[POSITION_COLUMNS].to_numpy())).astype(int)
    return volume.hu[tuple(index.T)]


@pytest.fixture(scope="module")
def full_scan():
    options = {"polyps": 6, "tagged": True, "slice_mm": 1.25, "noise_hu": 0, "lumen": True}
    return phantom(4, size="full", collapses=[(0.3, 80)], ileum=True, **options)


def test_centerline_is_in_lumen_except_where_collapsed(full_scan):
    centerline = full_scan.centerline
    assert tuple(centerline["segment"].unique()) == SEGMENTS
    assert sample_nearest(full_scan.lumen, centerline[centerline["radius_mm"] > 10]).mean() > 0.95
    collapsed = centerline[centerline["is_collapsed"]]
    assert collapsed.index[0] / len(centerline) == pytest.approx(0.3, abs=0.01)
    assert np.ptp(collapsed["distance_mm"]) == pytest.approx(80, rel=0.3)
    assert np.mean(np.abs(sample_nearest(full_scan.volume, collapsed)) < 150) > 0.8


def test_truth_locates_polyps_on_centerline(full_scan):
    truth = full_scan.truth
    points = full_scan.centerline.set_index("distance_mm").loc[truth["distance_mm"]]
    offsets = truth[POSITION_COLUMNS].to_numpy() - points[POSITION_COLUMNS].to_numpy()
    assert (np.linalg.norm(offsets, axis=1) < 1.3 * points["radius_mm"]).all()
    assert list(truth["segment"]) == list(points["segment"])
    assert set(truth["morphology"]) <= set(MORPHOLOGIES)


def test_ileum_joins_colon_only_at_valve(full_scan):
    colon, ileum = full_scan.lumen.hu > 0, full_scan.ileum.hu > 0
    assert not (colon & ileum).any()
    region = tuple(
        slice(axis.start - 1, axis.stop + 1) for axis in ndimage.find_objects(full_scan.ileum.hu)[0]
    )
    contact = np.argwhere(ndimage.binary_dilation(ileum[region]) & colon[region])
    contact_mm = full_scan.volume.geometry.to_mm(contact + np.array([a.start for a in region]))
    valve = full_scan.decoys.query("kind == 'valve'")[POSITION_COLUMNS].to_numpy()
    assert len(contact)
    assert np.linalg.norm(contact_mm - valve, axis=1).max() < 20


def test_pose_full_colon_moves_mobile_segments():
    differences_mm, movements_mm = [], []
    for seed in range(5):
        rng = np.random.default_rng(seed)
        body = draw_body(rng, "full")
        colon, ileum = draw_full_colon(rng, body)
        supine, prone = (
            pose_full_colon(rng, colon, ileum, body, np.zeros(len(colon)), gravity_y)[0]
            for gravity_y in (1, -1)
        )
        assert 1200 < supine["distance_mm"][-1] < 2300
        movement_mm = np.linalg.norm(supine["center"] - prone["center"], axis=1)
        movements_mm.append(ndimage.mean(movement_mm, colon["segment"], range(len(SEGMENTS))))
        differences_mm.append(np.abs(supine["distance_mm"] - prone["distance_mm"]).mean())
    movement_mm = dict(zip(SEGMENTS, np.mean(movements_mm, axis=0), strict=True))
    assert min(movement_mm["sigmoid"], movement_mm["transverse"]) > 20
    assert max(movement_mm["rectum"], movement_mm["descending"], movement_mm["ascending"]) < 13
    assert 13 < np.mean(differences_mm) < 45


@pytest.mark.parametrize("count", range(7))
def test_draw_radius_limits_collapses_different_sites(count):
    limits = draw_radius_limits(np.random.default_rng(count), DISTANCE_MM, count)
    is_collapsed = limits < COLLAPSED_RADIUS_MM
    assert [ndimage.label(row)[1] for row in is_collapsed] == [count, count]
    assert not is_collapsed.all(axis=0).any()


def test_draw_screening_radius_limits_collapses_quarter_of_scans():
    rng = np.random.default_rng(0)
    limits = np.array([draw_screening_radius_limits(rng, DISTANCE_MM) for _ in range(300)])
    assert np.mean(limits.min(axis=2) < COLLAPSED_RADIUS_MM) == pytest.approx(0.25, abs=0.05)
