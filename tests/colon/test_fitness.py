from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from benchmarks import degrading
from benchmarks.fitness_controls import (
    classify_outcome,
    damage_control,
    make_atlas_control,
    make_phantom_control,
)
from mtdist.colon import detect, find_candidates, find_lumen
from mtdist.errors import InputError
from mtdist.imaging import find_scans, read_scan
from mtdist.imaging.volume import NOT_SCANNED, Volume
from mtdist.schema import POSITION_COLUMNS
from mtdist.storage.model.file import STARTER_MODEL, load_model
from tests.colon.shapes import Drawing, is_in_lumen

SPACING = (1.0, 1.0, 1.0)


def get_codes(volume):
    return {problem.code for problem in find_lumen(volume).problems}


@pytest.fixture(scope="module")
def colon():
    return Drawing(SPACING).make_volume()


@pytest.fixture(scope="module")
def phantom_control():
    return make_phantom_control("compact")


@pytest.fixture(scope="module")
def real_volume(real_scan):
    return read_scan(find_scans([real_scan]).scans[0]).volume


@pytest.fixture(scope="module")
def real_slab(real_volume):
    """The 80 slices around the polyp."""
    return real_volume.block((133, 60, 0), (213, 400, 512))


@pytest.mark.parametrize("name", ["phantom", "atlas"])
def test_damaged_control_is_incomplete_or_keeps_its_marks(name, request):
    if name == "atlas":
        volume, polyps = make_atlas_control(request.getfixturevalue("data"), voxel_mm=2)
    else:
        volume, polyps = request.getfixturevalue("phantom_control")
    detector = load_model(STARTER_MODEL)
    assert classify_outcome(volume, polyps, detector) == "marked"
    for damage in degrading.DAMAGES:
        damaged = damage_control(volume, polyps, damage, seed=len(name))
        assert classify_outcome(damaged, polyps, detector) != "missed", damage


def test_find_lumen_reports_only_cut_and_collapse_on_real_scan(real_volume):
    lumen = find_lumen(real_volume)
    assert lumen.quality_problems == [] and lumen.unsearchable == {}
    assert [problem.code for problem in lumen.problems] == ["outside_volume", "collapsed"]
    assert "top (z = -192 mm)" in lumen.problems[0]


@pytest.mark.parametrize(
    ("damage", "expected"),
    [
        (lambda v, rng: degrading.degrade_volume(v, rng), None),
        (lambda v, rng: degrading.resample_thick_slices(v, 3), None),
        (lambda v, rng: degrading.replace_values(v, v.hu.clip(-1000, 1000)), None),
        (lambda v, rng: degrading.replace_values(v, v.hu.clip(-1000, -200)), "invalid_intensities"),
        (lambda v, rng: degrading.replace_values(v, v.hu.clip(-1024, 250)), "invalid_intensities"),
        (lambda v, rng: degrading.replace_values(v, v.hu + 1024), "invalid_intensities"),
        (lambda v, rng: degrading.replace_values(v, v.hu + 80), "invalid_intensities"),
        (lambda v, rng: degrading.replace_values(v, v.hu - 100), "invalid_intensities"),
        (lambda v, rng: degrading.replace_values(v, v.hu / 2), "invalid_intensities"),
        (lambda v, rng: degrading.add_noise(v, rng, 200), "noise"),
        (lambda v, rng: degrading.add_streaks(v, rng, (-30, -30, -362), 300), "metal"),
        (lambda v, rng: degrading.resample_thick_slices(v, 5, order=0), "low_resolution"),
        (lambda v, rng: degrading.resample_thick_slices(v, 5, axis=1, order=3), "low_resolution"),
        (lambda v, rng: degrading.project_slabs(v, 4, is_maximum=True), "projection"),
        (lambda v, rng: degrading.project_slabs(v, 8, is_maximum=False), "projection"),
    ],
)
def test_find_lumen_names_damage_of_real_slab(real_slab, damage, expected):
    codes = get_codes(damage(real_slab, np.random.default_rng(0)))
    assert codes - {"outside_volume", "collapsed", "no_distended_colon"} == {expected} - {None}


def test_find_lumen_measures_and_locates_local_noise(colon):
    is_noisy = (np.arange(120) >= 64)[:, None, None]
    lumen = find_lumen(degrading.add_noise(colon, np.random.default_rng(0), 170, 0, is_noisy))
    (problem,) = lumen.coverage_problems
    assert problem.code == "noise" and lumen.quality_problems == []
    assert int(problem.split()[2]) == pytest.approx(170, rel=0.1)
    slices = lumen.unsearchable["noise"].any(axis=(1, 2))
    assert slices[32:].all() and not slices[:32].any()


@pytest.mark.parametrize(
    ("axis", "names"),
    [(0, ("bottom", "top")), (1, ("front", "back")), (2, ("right side", "left side"))],
)
def test_find_lumen_names_cutting_face(colon, axis, names):
    offset = np.eye(3, dtype=int)[axis] * (colon.hu.shape[axis] // 2 - 10)
    blocks = colon.block(offset, colon.hu.shape), colon.block((0, 0, 0), colon.hu.shape - offset)
    for block, name in zip(blocks, names, strict=True):
        (problem,) = find_lumen(block).problems
        assert problem.code == "outside_volume" and name in problem


@pytest.mark.parametrize(
    ("region", "value", "expected"),
    [
        (np.s_[85:], 0, "blank_slices"),
        (np.s_[85:], -1024, "blank_slices"),
        (np.s_[85], -1000, "blank_slices"),
        (np.s_[85:90], NOT_SCANNED, "missing_slices"),
        (np.s_[45:75, 40:70, 70:100], 0, "blank_slices"),
        (np.s_[45:75, 40:70, 70:100], -1000, "blank_slices"),
        (np.s_[:, :, 75:], -2048, "outside_volume"),
        (np.s_[:, :, 75:], -1024, "outside_volume"),
    ],
)
def test_find_lumen_reports_fill_values_that_cut_colon(colon, region, value, expected):
    hu = colon.hu.copy()
    hu[region] = value
    assert get_codes(Volume(hu, colon.geometry)) == {expected}


def test_find_lumen_accepts_rectal_tube_padding_and_noiseless_images():
    drawing = Drawing(SPACING)
    drawing.paint_region(drawing.compute_tube_distance(0, 0, 4.5, 20, z=-60), -1000)
    volume = drawing.make_volume()
    volume.hu[:, :5] = -1024
    lumen = find_lumen(volume)
    assert lumen.mask[0].any() and lumen.problems == []
    assert get_codes(drawing.make_volume(noise=0)) == set()


@pytest.mark.parametrize("z", [0, 40], ids=["inside", "leaving the top"])
def test_find_lumen_keeps_bright_gas_beside_dark_gas(z):
    drawing = Drawing(SPACING, (60, 60, 95))
    drawing.paint_region(drawing.compute_tube_distance(-55, 0, 15, 20, z), -915)
    assert is_in_lumen(find_lumen(drawing.make_volume()), (-55, 0, z))


def test_find_lumen_reports_lung_like_gas_below_chest():
    drawing = Drawing((1.5, 1.5, 1.5), (110, 60, 95))
    mottle = -860 + 50 * np.sin(drawing.x / 2)
    drawing.paint_region(drawing.compute_tube_distance(-55, 0, 18, 15, -40), mottle)
    assert get_codes(drawing.make_volume()) == {"uncertain_lumen"}


def test_find_lumen_rejects_chest_with_large_stomach():
    drawing = Drawing((2, 2, 2), (130, 110, 160))
    for x in (-80, 80):
        drawing.paint_region(drawing.compute_tube_distance(x, 0, 55, 40, z=120), -850)
    drawing.paint_region(drawing.compute_tube_distance(30, 0, 52, 10, z=-50), -1000)
    (problem,) = find_lumen(drawing.make_volume()).problems
    assert problem.code == "no_distended_colon" and "stomach" in problem


def test_find_lumen_rejects_flipped_mask_and_ct(phantom_control):
    volume, _ = phantom_control
    mask = find_lumen(volume).volume
    assert find_lumen(volume, mask).problems == []
    flipped = [replace(mask, hu=np.flip(mask.hu, axes)) for axes in (0, 1, 2, (1, 2))]
    for invalid in [*flipped, volume, replace(volume, hu=(volume.hu != 0).astype(np.int16))]:
        with pytest.raises(InputError, match="does not lie on the lumen") as error:
            find_lumen(volume, invalid)
        assert error.value.code == "mask_mismatch"


def test_find_lumen_reports_mask_of_small_part(colon):
    mask = find_lumen(colon).volume
    mask.hu[20:] = 0
    assert [problem.code for problem in find_lumen(colon, mask).problems] == ["uncertain_lumen"]


def test_detect_rejects_ras_positions(real_slab, data):
    truth = pd.read_csv(data / "ct" / "tcia_ctc_0518_truth.csv")[POSITION_COLUMNS].to_numpy()
    assert len(detect(real_slab, positions_mm=truth).candidates) == 1
    with pytest.raises(InputError, match="with x and y negated") as error:
        detect(real_slab, positions_mm=truth * (-1, -1, 1))
    assert error.value.code == "candidates_mismatch"


def test_find_candidates_searches_only_restricted_lumen():
    volume = Drawing(SPACING).add_ball((18, 0, -25), 9).add_ball((18, 0, 25), 9).make_volume()
    lumen = find_lumen(volume)
    lower = lumen.with_clefts & (np.arange(60) < 30)[:, None, None]
    assert len(find_candidates(volume, lumen)) == 2
    candidates = find_candidates(volume, replace(lumen, with_clefts=lower))
    assert candidates.z_mm.tolist() == pytest.approx([-25], abs=2)
