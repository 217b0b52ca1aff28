import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.ndimage import map_coordinates

from mtdist._numeric.threads import limit_threads
from mtdist.colon import FEATURES, CubeSpec, cleanse_block, cut_cubes, detect
from mtdist.colon.caps import compute_curvatures
from mtdist.colon.sampling import interpolate_points
from mtdist.errors import InputError
from mtdist.imaging.volume import NOT_SCANNED, Geometry, Volume
from tests.colon.shapes import COLON_RADIUS_MM, Drawing, find_nearest_candidate

TOP, BOTTOM = np.array([0, -COLON_RADIUS_MM, 0.0]), np.array([0, COLON_RADIUS_MM, 0.0])


@pytest.fixture(scope="module")
def one_polyp():
    return Drawing().add_ball(TOP + (0, 2, 0), 10).make_volume()


@pytest.mark.parametrize(
    ("squared", "expected"),
    [
        (lambda z, y, x: z**2 + y**2 + x**2, (1 / 8, 1 / 8)),
        (lambda z, y, x: y**2 + x**2 + 0 * z + 16, (1 / np.sqrt(48), 0)),
    ],
    ids=["ball", "fold"],
)
def test_compute_curvatures_matches_geometry(squared, expected):
    z, y, x = np.meshgrid(*[np.arange(-1, 2) + at for at in (4, 4, np.sqrt(32))], indexing="ij")
    k1, k2, _ = compute_curvatures(-squared(z, y, x).astype(np.float32), 1, 1, 1)
    assert (k1, k2) == pytest.approx(expected, abs=1e-3)


@given(st.integers(0, 1000))
def test_interpolate_points_matches_scipy(seed):
    rng = np.random.default_rng(seed)
    image = rng.normal(size=rng.integers(1, 6, 3)).astype(np.float32)
    index = rng.uniform(-2, 7, (20, 3))
    expected = map_coordinates(image, index.T, order=1, mode="nearest")
    assert interpolate_points(image, index) == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("diameter", [6, 10, 20, 30])
@pytest.mark.parametrize("slices_per_slab", [1, 5], ids=["0.6 mm", "3 mm"])
def test_detect_finds_one_candidate_of_ball_size(diameter, slices_per_slab):
    center = TOP + (0, 0.25 * diameter, 0)
    detection = detect(
        Drawing((0.6, 0.8, 0.8))
        .add_ball(center, diameter)
        .make_volume(slices_per_slab=slices_per_slab)
    )
    candidate, distance = find_nearest_candidate(detection, center)
    assert len(detection.candidates) == 1
    assert distance < 0.3 * diameter
    assert candidate.diameter_mm == pytest.approx(diameter, abs=1, rel=0.07)
    assert candidate.normal_y > 0.9
    assert np.isfinite(candidate[list(FEATURES)]).all()


def test_detect_excludes_stalk_from_diameter():
    drawing = Drawing()
    stalk = np.maximum(np.hypot(drawing.x, drawing.z) - 2, np.abs(drawing.y + 12) - 10)
    candidate, _ = find_nearest_candidate(
        detect(drawing.paint_region(stalk, 40).add_ball((0, 0, 0), 10).make_volume()), (0, 0, 0)
    )
    assert candidate.diameter_mm == pytest.approx(10, abs=1)


def test_detect_finds_no_candidate_on_folds():
    detection = detect(Drawing().add_fold(-12).add_fold(15).make_volume())
    assert detection.candidates.empty and detection.problems == []
    assert set(FEATURES) < set(detection.candidates)


@pytest.mark.parametrize("hu", [200, 450, 1000])
def test_detect_finds_submerged_polyp_and_not_fluid_edge(hu):
    center = BOTTOM - (0, 1.5, 0)
    detection = detect(Drawing().add_fluid(hu).add_ball(center, 8).make_volume())
    candidate, distance = find_nearest_candidate(detection, center)
    assert distance < 3
    assert candidate.diameter_mm == pytest.approx(8, abs=1.2)
    assert (detection.candidates.wrap > 0.3).sum() == 1


@pytest.mark.parametrize("hu", [200, 450, 1000])
def test_cleanse_block_recovers_dry_colon(hu):
    wet, dry = Drawing().add_fluid(hu).make_volume(), Drawing().make_volume()
    drawing = Drawing()
    clear = np.abs(drawing.colon) > 1.5
    errors = np.abs(cleanse_block(wet, hu) - dry.hu)[clear]
    assert (errors > 400).mean() < 1e-4


def test_detect_ignores_edge_of_gap():
    volume = Drawing().add_fold(-12).add_ball(TOP + (0, 2, 20), 10).make_volume()
    volume.hu[30:61] = NOT_SCANNED  # ends in the fold
    detection = detect(volume)
    assert len(detection.candidates) == 1
    assert find_nearest_candidate(detection, TOP + (0, 2, 20))[1] < 3


def test_detect_is_independent_of_thread_count(one_polyp):
    with limit_threads(1):
        single_threaded = detect(one_polyp).candidates
    pd.testing.assert_frame_equal(single_threaded, detect(one_polyp).candidates, check_exact=True)


def test_detect_measures_user_positions_unmoved(one_polyp):
    positions = np.array([TOP + (1, 4, 0), (0, 0, 20), (40, 0, 0), (0, COLON_RADIUS_MM, 0)])
    candidates = detect(one_polyp, positions_mm=positions).candidates
    assert candidates[["x_mm", "y_mm", "z_mm"]].to_numpy() == pytest.approx(positions)
    assert candidates.diameter_mm[0] == pytest.approx(10, abs=1)
    assert np.isfinite(candidates).all(axis=None)
    assert detect(one_polyp, positions_mm=np.empty((0, 3))).candidates.empty
    with pytest.raises(InputError, match="outside its scan"):
        detect(one_polyp, positions_mm=[(0, 0, 500)])


def test_cut_cubes_unaligned_equals_scan_voxels():
    hu = np.random.default_rng(0).integers(-1000, 1200, (9, 9, 9)).astype(np.int16)
    volume = Volume(hu, Geometry(hu.shape, (2, 2, 2), (10, 20, 30)))
    row = {"x_mm": 38, "y_mm": 28, "z_mm": 18, "diameter_mm": 6, "fluid_hu": 0}
    (cube,) = cut_cubes(volume, pd.DataFrame([row]), CubeSpec(5, 2.0, aligned=False))
    assert cube == pytest.approx(np.clip(hu[2:7, 2:7, 2:7] / 2000 + 0.5, 0, 1), abs=1e-6)


def test_cut_cubes_aligned_is_rotation_invariant():
    drawing = Drawing().add_fold(0)
    for angle in (0.3, 2.0, 4.1):
        drawing.add_ball((12 * np.cos(angle), 12 * np.sin(angle), 0), 8)
    volume = drawing.make_volume(noise=0)
    candidates = detect(volume).candidates.nlargest(3, "wrap")
    aligned = cut_cubes(volume, candidates, CubeSpec(19))
    unaligned = cut_cubes(volume, candidates, CubeSpec(19, aligned=False))
    assert aligned.std(axis=0).mean() < 0.25 * unaligned.std(axis=0).mean()


def test_cut_cubes_with_growth_is_scale_invariant():
    drawing = Drawing().add_ball((19, 0, -20), 8).add_ball((-18, 0, 20), 16)
    volume = drawing.make_volume(noise=0)
    candidates = detect(volume).candidates.nlargest(2, "wrap")
    growing, fixed = (
        np.ptp(cut_cubes(volume, candidates, spec), axis=0).mean()
        for spec in (CubeSpec(7, 0, growth=0.2), CubeSpec(7, 2.4))
    )
    assert growing < 0.3 * fixed


def test_cut_cubes_aligned_is_mirror_invariant():
    volume = (
        Drawing().add_fold(3).add_ball((17, 2, -1), 9).add_ball((19, 8, -4), 5).make_volume(noise=0)
    )
    candidate = detect(volume).candidates.nlargest(1, "wrap")
    mirrored = candidate.assign(
        z_mm=volume.geometry.bounds_mm[:, 2].sum() - candidate.z_mm, normal_z=-candidate.normal_z
    )
    cube = cut_cubes(volume, candidate, CubeSpec(15))
    other = cut_cubes(Volume(volume.hu[::-1], volume.geometry), mirrored, CubeSpec(15))
    assert np.abs(cube - other).max() < 0.02 < np.abs(cube - cube[..., ::-1]).max()


def test_cut_cubes_contrast_is_monotonic_and_amplifies_tissue():
    hu = np.broadcast_to(np.array([-1000, -500, -100, 40, 1000], np.int16), (5, 5, 5))
    volume = Volume(hu, Geometry(hu.shape, (1, 1, 1), (0, 0, 0)))
    row = pd.DataFrame([{"x_mm": 2, "y_mm": 2, "z_mm": 2, "diameter_mm": 6, "fluid_hu": 0}])
    linear, stretched = (
        cut_cubes(volume, row, CubeSpec(5, 1, aligned=False, contrast=contrast))[0, 2, 2]
        for contrast in (0, 0.5)
    )
    assert stretched[[0, -1]] == pytest.approx([0, 1], abs=1e-6) and (np.diff(stretched) > 0).all()
    assert np.diff(stretched)[2] > 2 * np.diff(linear)[2]
