"""Implants in synthetic tubes, whose wall, blur and noise are known exactly."""

import numpy as np
import pytest
from scipy import ndimage
from scipy.spatial.distance import pdist
from scipy.special import ndtr

from mtdist import InputError
from mtdist.imaging import NOT_SCANNED, Geometry, Volume, find_scans, read_scan
from mtdist.schema import POSITION_COLUMNS, Problem, ReasonCode
from mtdist.simulate import implant
from mtdist.simulate.implants import validate_host_problems

GRID = Geometry((90, 130, 130), (1.0, 0.7, 0.7), (-300, -45, -45))
Z, Y, X = np.moveaxis(GRID.to_mm(np.moveaxis(np.indices(GRID.shape), 0, -1))[..., ::-1], -1, 0)
WALL_DISTANCE = np.hypot(X, Y) - 20
LUMEN = Volume((WALL_DISTANCE < 0).astype(np.int16), GRID)


def make_tube(blur=0.7, noise=0, fluid_hu=None, level=0, outside=WALL_DISTANCE):
    content = -1000 if fluid_hu is None else -1000 + (fluid_hu + 1000) * ndtr((Y - level) / blur)
    hu = content + (40 - content) * ndtr(outside / blur) - 140 * ndtr((outside - 2) / blur)
    grain = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=GRID.shape), (0, 0.8, 0.8))
    return Volume(np.rint(hu + noise * grain / grain.std()).astype(np.int16), GRID)


def compute_distances(row):
    return np.sqrt((X - row.x_mm) ** 2 + (Y - row.y_mm) ** 2 + (Z - row.z_mm) ** 2)


@pytest.mark.parametrize("kind", ["sessile", "lobulated", "flat"])
def test_implant_truth_matches_image_difference(kind):
    original = make_tube(0.5)
    result = implant(original, 4, 1, kinds=[kind], diameters_mm=(9, 16), lumen=LUMEN)
    assert np.array_equal(original.hu, make_tube(0.5).hu)
    gained, near = (original.hu < -480) & (result.volume.hu >= -480), np.zeros(GRID.shape, bool)
    for row in result.truth.itertuples():
        is_near_lesion = compute_distances(row) < row.diameter_mm / 2 + 3
        # Blur and the fillet at the base also change the voxels beside the wall.
        rim_mm = 0.2 if kind == "flat" else 0.4
        points = GRID.to_mm(np.argwhere(gained & is_near_lesion & (rim_mm < -WALL_DISTANCE)))
        assert pdist(points).max() == pytest.approx(row.diameter_mm, abs=1.5)
        assert 20 - np.hypot(*points.T[:2]).min() == pytest.approx(row.height_mm, abs=0.8)
        assert np.linalg.norm(points.mean(0) - (row.x_mm, row.y_mm, row.z_mm)) < 1
        near |= compute_distances(row) < row.diameter_mm / 2 + 7
    assert np.array_equal(result.volume.hu[~near], original.hu[~near])
    assert not result.truth["on_fold"].any()


def test_implant_diameter_excludes_stalk():
    original = make_tube(0.5)
    result = implant(original, 3, 2, kinds=["stalked"], diameters_mm=(12, 12), lumen=LUMEN)
    gained = (original.hu < -480) & (result.volume.hu >= -480)
    for row in result.truth.itertuples():
        assert row.diameter_mm == pytest.approx(12, abs=0.4)
        assert gained[compute_distances(row) < 3].all()
        assert 0.25 < gained[compute_distances(row) < 6.5].mean() < 0.85


@pytest.mark.parametrize("blur", [0.55, 1.0])
def test_implant_matches_blur_and_removes_old_wall(blur):
    result = implant(make_tube(blur), 3, 3, kinds=["sessile"], diameters_mm=(16, 18), lumen=LUMEN)
    assert result.settings["blur_x_mm"] == pytest.approx(blur, rel=0.12)
    for row in result.truth.itertuples():
        radial = np.array([row.x_mm, row.y_mm]) / np.hypot(row.x_mm, row.y_mm)
        through_base = [(*(radial * r), row.z_mm) for r in np.arange(19, 20.8, 0.2)]
        hu = ndimage.map_coordinates(result.volume.hu, GRID.to_index(through_base).T, order=1)
        assert hu.min() > -10
        assert np.ptp(hu) < 45


def test_implant_matches_noise():
    options = {"kinds": ["stalked"], "diameters_mm": (20, 20), "lumen": LUMEN}
    result = implant(make_tube(noise=30), 2, 4, **options)
    for row in result.truth.itertuples():
        core = compute_distances(row) < 4
        hu = result.volume.hu - result.volume.hu[core].mean()
        assert hu[core].std() == pytest.approx(30, rel=0.2)
        along_x, along_z = ((hu * np.roll(hu, 1, axis))[core].mean() / 900 for axis in (2, 0))
        assert along_x > 0.4 > along_z


def test_implant_uses_wall_under_tagged_fluid():
    result = implant(
        make_tube(noise=10, fluid_hu=500),
        10,
        5,
        kinds=["sessile"],
        diameters_mm=(9, 11),
        lumen=LUMEN,
    )
    truth = result.truth
    assert (np.hypot(truth["x_mm"], truth["y_mm"]) > 14).all()
    clear = truth[truth["y_mm"].abs() > 4]
    assert set(clear["submerged"]) == {True, False}
    assert (clear["submerged"] == (clear["y_mm"] > 0)).all()
    for row in truth.itertuples():
        assert -20 < result.volume.hu[compute_distances(row) < 1].mean() < 140


def test_implant_skips_surface_of_untagged_fluid():
    gas = Volume(((WALL_DISTANCE < 0) & (Y < 0)).astype(np.int16), GRID)
    truth = implant(
        make_tube(fluid_hu=10), 12, 6, kinds=["sessile"], diameters_mm=(6, 7), lumen=gas
    ).truth
    assert (np.hypot(truth["x_mm"], truth["y_mm"]) > 14).all()


def test_implant_does_not_cross_thin_wall():
    original = make_tube(0.5, outside=np.maximum(WALL_DISTANCE, 1.2 - np.abs(X)))
    left = Volume(((WALL_DISTANCE < 0) & (X < -1.2)).astype(np.int16), GRID)
    result = implant(original, 7, 7, kinds=["sessile"], diameters_mm=(10, 12), lumen=left)
    assert (result.truth["x_mm"] > -7).any()
    assert np.abs(result.volume.hu - original.hu)[X > 1.5].max() < 30


def test_implant_avoids_gaps_edges_and_lesions():
    original = make_tube()
    original.hu[40:44] = NOT_SCANNED
    known = [20, 0, -280, 30]
    result = implant(original, 8, 8, diameters_mm=(6, 8), lumen=LUMEN, avoid_mm=[known])
    z = result.truth["z_mm"].to_numpy()
    assert np.abs(z[:, None] - [-300, -260, -257, -211]).min() > 7
    assert np.linalg.norm(result.truth[POSITION_COLUMNS] - known[:3], axis=1).min() > 20
    assert pdist(result.truth[POSITION_COLUMNS]).min() > 10
    assert (result.volume.hu[40:44] == NOT_SCANNED).all()


def test_implant_rejects_scan_without_colon():
    with pytest.raises(InputError, match="cannot be implanted"):
        implant(Volume(np.zeros(GRID.shape, np.int16), GRID), 1, 0)


def test_validate_host_problems_rejects_by_reason_code():
    partial_coverage = [
        Problem(ReasonCode.OUTSIDE_VOLUME, "cut"),
        Problem(ReasonCode.COLLAPSED, "collapsed"),
    ]
    validate_host_problems(partial_coverage)
    with pytest.raises(InputError, match=r"implanted: gap$") as error:
        validate_host_problems([*partial_coverage, Problem(ReasonCode.MISSING_SLICES, "gap")])
    assert error.value.code == ReasonCode.MISSING_SLICES


def test_implant_replaces_gas_in_real_scan(real_scan):
    volume = read_scan(find_scans([real_scan]).scans[0]).volume
    result = implant(volume, 20, 0, kinds=["sessile", "stalked"], diameters_mm=(8, 12))
    at = tuple(np.rint(volume.geometry.to_index(result.truth[POSITION_COLUMNS])).astype(int).T)
    assert np.median(volume.hu[at]) < -800
    assert result.volume.hu[at].min() > -200
    assert set(result.truth["on_fold"]) == {True, False}
