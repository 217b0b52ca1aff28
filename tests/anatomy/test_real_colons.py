"""The atlas's colons and the real scan."""

import numpy as np
import pandas as pd
import pytest

from mtdist.anatomy import locate_points, trace_colon
from mtdist.colon import find_lumen
from mtdist.imaging import find_scans, read_scan
from mtdist.schema import POSITION_COLUMNS, ReasonCode
from tests.anatomy.painting import (
    compute_retained_fractions,
    compute_segment_accuracy,
    draw_collapses,
    paint_tubes,
    read_atlas_centerline,
)


@pytest.mark.parametrize(("has_ileum", "seed"), [(False, None), (True, None), (True, 1), (True, 2)])
def test_trace_colon_follows_atlas(atlas, has_ileum, seed):
    length_mm = atlas.centerline["distance_mm"].max()
    collapses = [] if seed is None else draw_collapses(np.random.default_rng(seed), length_mm)
    volume = atlas.paint_volume(has_ileum, collapses)
    lumen = find_lumen(volume)
    anatomy = trace_colon(lumen, "supine")

    assert anatomy.centerline["distance_mm"].max() == pytest.approx(length_mm, rel=0.1)
    assert compute_segment_accuracy(anatomy.centerline, atlas.centerline) >= 0.9
    colon_fraction, ileum_fraction = compute_retained_fractions(atlas, volume, lumen, anatomy)
    assert colon_fraction >= 0.99
    assert ileum_fraction <= 0.1
    assert bool(anatomy.problems) == bool(collapses)


@pytest.mark.parametrize("name", ["edinburgh_60", "visible_female"])
def test_trace_colon_follows_short_atlas_centerline(data, name):
    truth = read_atlas_centerline(data, name)
    points_mm = truth[POSITION_COLUMNS].to_numpy()
    anatomy = trace_colon(find_lumen(paint_tubes([(points_mm, 10)])))

    ends_mm = anatomy.centerline[POSITION_COLUMNS].to_numpy()[[0, -1]]
    assert np.linalg.norm(ends_mm - points_mm[[0, -1]], axis=1).max() < 15
    assert compute_segment_accuracy(anatomy.centerline, truth) >= 0.85
    assert anatomy.problems == []


@pytest.mark.parametrize("fixture_name", ["real_scan", "real_download"])
def test_trace_colon_locates_real_lesions(request, data, fixture_name):
    lumen = find_lumen(
        read_scan(find_scans([request.getfixturevalue(fixture_name)]).scans[0]).volume
    )
    anatomy = trace_colon(lumen, "supine")
    lesions = pd.read_csv(data / "ct" / "tcia_ctc_0518_listed.csv")
    segments = locate_points(anatomy.centerline, lesions[POSITION_COLUMNS], lumen)["segment"]

    segment_by_slice = dict(zip(lesions["listed_slice"], segments, strict=True))
    assert segment_by_slice[400] == "sigmoid"
    assert segment_by_slice[343] in ("ascending", "cecum")
    (problem,) = [p for p in anatomy.problems if p.code == ReasonCode.OUTSIDE_VOLUME]
    assert "transverse" in problem
    assert "sigmoid" not in problem
