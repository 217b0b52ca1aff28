import numpy as np
import pytest

from mtdist.colon import find_lumen
from mtdist.errors import InputError
from mtdist.imaging.volume import Geometry, Volume
from tests.colon.shapes import COLON_RADIUS_MM, Drawing, is_in_lumen

COLON_ML = (np.pi * COLON_RADIUS_MM**2 * 60 + 4 / 3 * np.pi * COLON_RADIUS_MM**3) / 1000
COARSE = (1.0, 1.0, 1.0)


def measure_volume_ml(lumen):
    return lumen.mask.sum() * lumen.geometry.voxel_mm3 / 1000


def test_find_lumen_excludes_outside_air():
    lumen = find_lumen(Drawing(COARSE).make_volume())
    assert measure_volume_ml(lumen) == pytest.approx(COLON_ML, rel=0.12)
    assert lumen.problems == lumen.notes == []


def test_find_lumen_keeps_colon_with_rectal_tube():
    drawing = Drawing(COARSE)
    drawing.paint_region(np.maximum(np.hypot(drawing.x, drawing.z) - 4, -drawing.y), -1000)
    lumen = find_lumen(drawing.make_volume())
    assert measure_volume_ml(lumen) == pytest.approx(COLON_ML, rel=0.15)


def test_find_lumen_keeps_colon_cut_by_side():
    whole = Drawing(COARSE).make_volume()
    lumen = find_lumen(whole.block((0, 0, 55), whole.geometry.shape))
    assert is_in_lumen(lumen, (0, 0, 0))


@pytest.mark.parametrize("hu", [200, 500, 1000])
@pytest.mark.parametrize("down", [(0, 1), (0, -1), (1, 0)], ids=["supine", "prone", "decubitus"])
def test_find_lumen_includes_tagged_fluid_and_not_bone(hu, down):
    drawing = Drawing(COARSE).add_fluid(hu, down=down)
    bone = np.multiply(down, COLON_RADIUS_MM + 12)
    drawing.paint_region(drawing.compute_tube_distance(*bone, 9, 40), 600)
    lumen = find_lumen(drawing.make_volume())
    assert is_in_lumen(lumen, (*np.multiply(down, 14), 0))
    assert not is_in_lumen(lumen, (*bone, 0))
    assert lumen.fluid.get_nearest_hu(np.zeros((1, 3)))[0] == pytest.approx(hu, rel=0.1)


def test_find_lumen_follows_pool_far_from_surface():
    drawing = Drawing((2.0, 1.5, 1.5), (180, 55, 65)).add_fluid(400)
    drawing.paint_region(drawing.compute_tube_distance(0, 18, 10, 70, z=90), 400)
    assert is_in_lumen(find_lumen(drawing.make_volume()), (0, 18, 160))


def test_find_lumen_excludes_opacified_small_bowel():
    drawing = Drawing(COARSE, (60, 60, 95)).add_fluid(400)
    loop = drawing.compute_tube_distance(-50, 0, 11, 35)
    drawing.paint_region(loop, -1000).paint_region(np.maximum(loop, -4 - drawing.y), 400)
    lumen = find_lumen(drawing.make_volume())
    assert lumen.fluid.mask[tuple(lumen.geometry.to_index((-50, 4, 0)).astype(int))]
    assert is_in_lumen(lumen, (0, 14, 0)) and not is_in_lumen(lumen, (-50, 4, 0))


def test_find_lumen_keeps_separate_pool_levels():
    drawing = Drawing(COARSE, (60, 70, 95)).add_fluid(900, level=-10)
    loop = drawing.compute_tube_distance(-22, 32, 12, 25)
    drawing.paint_region(loop, -1000).paint_region(np.maximum(loop, 29 - drawing.y), 300)
    fluid = find_lumen(drawing.make_volume()).fluid
    assert fluid.get_nearest_hu(np.array([(-6, 16, 0), (-22, 36, 0)])) == pytest.approx(
        [900, 300], rel=0.1
    )


@pytest.mark.parametrize("z, is_colon", [(0, True), (60, False)], ids=["rectum", "lung"])
def test_find_lumen_treats_perforated_gas_as_lung_only_in_chest(z, is_colon):
    drawing = Drawing(COARSE, (60, 60, 95))
    drawing.paint_region(drawing.compute_tube_distance(55, 0, 25, 25, z), -1000)
    for x, y in [(45, 0), (65, 0), (55, 11), (55, -11)]:
        drawing.paint_region(drawing.compute_tube_distance(x, y, 2.5, 60), 40)
    assert is_in_lumen(find_lumen(drawing.make_volume()), (55, 0, 40 * (z > 0))) == is_colon


def test_find_lumen_excludes_lung_and_small_bowel():
    drawing = Drawing(COARSE, (60, 60, 95))
    drawing.paint_region(drawing.compute_tube_distance(55, 0, 25, 60, z=60), -860)
    drawing.paint_region(drawing.compute_tube_distance(-45, 0, 6, 20), -1000)
    lumen = find_lumen(drawing.make_volume())
    assert is_in_lumen(lumen, (0, 0, 0))
    assert not is_in_lumen(lumen, (55, 0, 40))
    assert not is_in_lumen(lumen, (-45, 0, 0))


@pytest.mark.parametrize("gas_hu", [-970, -940, -910])
def test_find_lumen_keeps_gas_brightened_by_scatter(gas_hu):
    drawing = Drawing(COARSE, (60, 60, 95))
    drawing.paint_region(drawing.colon, gas_hu).paint_region(
        drawing.compute_tube_distance(-55, 0, 15, 20), gas_hu + 22
    )
    drawing.paint_region(drawing.compute_tube_distance(55, 0, 25, 60, z=60), -850)
    lumen = find_lumen(drawing.make_volume())
    assert is_in_lumen(lumen, (0, 0, 0)) and is_in_lumen(lumen, (-55, 0, 0))
    assert not is_in_lumen(lumen, (55, 0, 40))


def test_find_lumen_excludes_dark_lung():
    drawing = Drawing(COARSE, (60, 60, 95))
    drawing.paint_region(drawing.colon - 2, 40).paint_region(
        drawing.compute_tube_distance(55, 0, 25, 60, z=60), -890
    )
    assert "no distended colon" in find_lumen(drawing.make_volume()).problems[0]


def test_find_lumen_keeps_both_sides_of_collapse():
    lumen = find_lumen(Drawing(COARSE).add_fold(0, height=25, thickness=15).make_volume())
    assert is_in_lumen(lumen, (0, 0, 25)) and is_in_lumen(lumen, (0, 0, -25))
    assert [problem.code for problem in lumen.problems] == ["collapsed"]


def test_find_lumen_keeps_pocket_between_components():
    drawing = Drawing(COARSE).add_fold(0, height=25, thickness=30)
    assert is_in_lumen(find_lumen(drawing.add_ball((0, 0, 0), 17, -1000).make_volume()), (0, 0, 0))


def test_find_lumen_keeps_occluded_colon_leaving_scan():
    drawing = Drawing(COARSE, (90, 55, 65))
    drawing.paint_region(drawing.compute_tube_distance(0, 0, 7, 30, z=75), -1000).add_ball(
        (0, 0, 58), 15
    )
    assert is_in_lumen(find_lumen(drawing.make_volume()), (0, 0, 80))


def test_find_lumen_excludes_air_in_table():
    drawing = Drawing(COARSE, (60, 100, 65))
    drawing.paint_region(45 - drawing.y + 0 * drawing.colon, -1000)
    drawing.paint_region(drawing.compute_tube_distance(0, 70, 25, 100), 300).paint_region(
        drawing.compute_tube_distance(0, 70, 19, 100), -1000
    )
    assert not is_in_lumen(find_lumen(drawing.make_volume()), (0, 70, 0))


@pytest.mark.parametrize("hu", [-2048, -1000, 0, 500])
@pytest.mark.parametrize("shape", [(1, 1, 1), (2, 64, 64), (30, 30, 30)])
def test_find_lumen_rejects_constant_volume(hu, shape):
    volume = Volume(np.full(shape, hu, np.int16), Geometry(shape, COARSE, (0, 0, 0)))
    assert find_lumen(volume).problems[0].code == "invalid_intensities"


def test_find_lumen_rejects_thick_slices():
    assert "5.0 mm" in find_lumen(Drawing((5.0, 1.0, 1.0)).make_volume()).problems[0]


def test_find_lumen_resamples_user_mask():
    drawing = Drawing((1.5, 1.5, 1.5))
    half = ((drawing.colon < 0) & (drawing.z > 0)).astype(np.int16)
    volume = Drawing(COARSE).make_volume()
    lumen = find_lumen(volume, Volume(half, drawing.make_volume().geometry))
    assert measure_volume_ml(lumen) == pytest.approx(COLON_ML / 2, rel=0.1)
    assert not is_in_lumen(lumen, (0, 0, -20))
    elsewhere = Volume(half, Geometry(half.shape, (1.5, 1.5, 1.5), (500, 0, 0)))
    with pytest.raises(InputError, match="outside its scan"):
        find_lumen(volume, elsewhere)
