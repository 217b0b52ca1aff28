import numpy as np
import pytest

from mtdist.anatomy.curves import compute_arc_length
from mtdist.anatomy.registration import register_centerlines, sample_centerline
from mtdist.schema import POSITION_COLUMNS
from tests.anatomy.exams import TISSUE_MM, make_centerline


def map_distances(reference, moving):
    registration = register_centerlines(sample_centerline(reference), sample_centerline(moving))
    return registration.map_to_reference(moving["distance_mm"].to_numpy())


def assert_small_errors(errors_mm):
    """Allow a slip by one fold, about 25 mm, along a small part of the colon."""
    median_mm, high_mm = np.percentile(np.abs(errors_mm), [50, 90])
    assert median_mm < 2
    assert high_mm < 30


@pytest.mark.parametrize("seed", range(5))
def test_register_centerlines_recovers_corresponding_rows(seed):
    reference, moving = make_centerline(seed), make_centerline(seed + 10)
    mapped_mm = map_distances(reference, moving)
    assert (np.diff(mapped_mm) >= 0).all()
    assert_small_errors(mapped_mm - reference["distance_mm"])


@pytest.mark.parametrize("start_mm", [150, 600, 900])
def test_register_centerlines_ignores_the_estimated_length_of_a_gap(start_mm):
    reference = make_centerline(0, [(350, 400)])
    moving = make_centerline(1, [(start_mm, start_mm + 180)])
    moving = moving[(start_mm + 20 > TISSUE_MM) | (start_mm + 160 < TISSUE_MM)].copy()
    positions_mm = moving[POSITION_COLUMNS].to_numpy()
    moving["distance_mm"] = compute_arc_length(positions_mm)
    errors_mm = map_distances(reference, moving) - reference["distance_mm"][moving.index]
    assert_small_errors(errors_mm[moving["is_searched"]])


def test_register_centerlines_rejects_a_reversed_centerline():
    reference, moving = make_centerline(0), make_centerline(1)
    moving[POSITION_COLUMNS] = moving[POSITION_COLUMNS].to_numpy()[::-1]
    assert register_centerlines(sample_centerline(reference), sample_centerline(moving)) is None


def test_sample_centerline_rejects_unusable_tables():
    centerline = make_centerline(0)
    unusable = centerline[:0], centerline[:3], centerline[::-1], centerline.assign(segment="")
    for table in (*unusable, centerline.assign(x_mm=np.nan)):
        assert sample_centerline(table) is None
