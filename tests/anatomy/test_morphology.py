import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from mtdist.anatomy.morphology import measure_lesions
from mtdist.colon import find_candidates, find_lumen
from mtdist.imaging.volume import Geometry, Volume

GEOMETRY = Geometry((100, 110, 110), (1.0, 0.8, 0.8), (-50, -44, -44))
WALL_Y_MM = 30
POLYP_HU = 60


def paint_polyp(radius_mm, height_mm, fluid_depth_mm=0):
    """Paint a sphere that rises `height_mm` over the plane floor of a cavity, on a thin stalk."""
    x, y, z = np.moveaxis(GEOMETRY.to_mm(np.moveaxis(np.indices(GEOMETRY.shape), 0, -1)), -1, 0)
    is_lumen = (np.abs(x) < 34) & (np.abs(z) < 40) & (y > -25) & (y < WALL_Y_MM)
    center_y_mm = WALL_Y_MM - height_mm + radius_mm
    is_polyp = x**2 + z**2 + (y - center_y_mm) ** 2 < radius_mm**2
    is_polyp |= (x**2 + z**2 < 1.5**2) & (y > center_y_mm)
    hu = np.where(y > WALL_Y_MM - fluid_depth_mm, 600.0, -1000.0)
    hu = np.where(is_lumen, np.where(is_polyp, POLYP_HU, hu), 40)
    volume = Volume(gaussian_filter(hu, 0.6).astype(np.int16), GEOMETRY)
    lumen = find_lumen(volume)
    point_mm = 0, WALL_Y_MM - height_mm + min(radius_mm, height_mm / 2), 0
    return volume, lumen, find_candidates(volume, lumen, np.array([point_mm]))


@pytest.mark.parametrize(
    ("morphology", "radius_mm", "height_mm", "fluid_depth_mm"),
    [
        ("sessile", 5, 5, 0),
        ("sessile", 5, 5, 14),
        ("sessile", 5, 5, 7),
        ("flat", 9, 2.2, 0),
        ("pedunculated", 5, 13, 0),
        ("mass", 15, 15, 0),
    ],
)
def test_measure_lesions_matches_a_spherical_cap(morphology, radius_mm, height_mm, fluid_depth_mm):
    volume, lumen, candidates = paint_polyp(radius_mm, height_mm, fluid_depth_mm)
    lesion = measure_lesions(volume, lumen, candidates.set_axis([7])).loc[7]
    cap_mm = min(height_mm, 2 * radius_mm)
    assert lesion["morphology"] == morphology
    assert lesion["height_mm"] == pytest.approx(height_mm, rel=0.15, abs=0.7)
    expected_mm3 = np.pi * cap_mm**2 * (radius_mm - cap_mm / 3)
    # The wall's level is known to about half a voxel, which dominates for a flat lesion.
    layer_mm3 = 0.5 * np.pi * cap_mm * (2 * radius_mm - cap_mm)
    assert lesion["volume_mm3"] == pytest.approx(expected_mm3, rel=0.3, abs=layer_mm3)
    assert lesion["mean_hu"] == pytest.approx(POLYP_HU, abs=35)


def test_measure_lesions_accepts_no_candidates():
    volume, lumen, candidates = paint_polyp(5, 5)
    lesions = measure_lesions(volume, lumen, candidates[:0])
    assert lesions.empty
    assert lesions.columns.tolist() == ["morphology", "height_mm", "volume_mm3", "mean_hu"]
