from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest

from mtdist.anatomy import find_coverage_problems, summarize_segments
from mtdist.anatomy.pairing import LESION_COLUMNS, join_scans
from mtdist.schema import ReasonCode
from tests.anatomy.exams import make_scan

POLYP = (600, 1.0, 9, 0.8)


def get_reason_codes(*scans):
    return [problem.code for problem in find_coverage_problems(join_scans(scans).coverage)]


def change_centerline(scan, **columns):
    return replace(scan, centerline=scan.centerline.assign(**columns))


@pytest.mark.parametrize("scan_count", [2, 3])
def test_join_scans_pairs_polyps_among_unrelated_findings(scan_count):
    rng = np.random.default_rng(scan_count)
    polyps = np.column_stack(
        [np.linspace(60, 1200, 12), rng.uniform(0, 7, 12), rng.uniform(6, 15, 12), np.full(12, 0.8)]
    )
    scans = []
    for seed in range(scan_count):
        clutter = rng.uniform((0, 0, 4, -1), (1230, 7, 15, 0.3), (200, 4))
        noise = rng.normal(0, (3, 0.2, 0.6, 0.05), polyps.shape)
        scans.append(make_scan(seed, np.vstack([polyps + noise, clutter])))
    reading = join_scans(scans)
    for indices in reading.lesion_indices:
        assert len(set(indices)) == len(indices) == 212
        assert indices[:12].tolist() == reading.lesion_indices[0][:12].tolist()
    counts = np.bincount(np.concatenate(reading.lesion_indices))
    assert reading.lesions["scan_count"].tolist() == counts.tolist()
    assert reading.lesions["marked"].sum() == 12
    assert reading.lesions["score"].is_monotonic_decreasing
    pd.testing.assert_frame_equal(reading.lesions, join_scans(scans).lesions)


def test_join_scans_separates_polyps_on_opposite_walls():
    first, second = (600, 0, 8, 0.9), (602, np.pi, 8, 0.8)
    reading = join_scans([make_scan(0, [first, second]), make_scan(1, [second, first])])
    assert [indices.tolist() for indices in reading.lesion_indices] == [[0, 1], [1, 0]]


def test_join_scans_merges_marks_on_one_mass_and_reports_the_largest():
    lesions = join_scans([make_scan(0, [(600, 0, 12, 0.9), (606, 0.2, 30, 0.7)])]).lesions
    assert lesions[["diameter_mm", "score", "scan_count"]].to_numpy().tolist() == [[30, 0.9, 1]]


@pytest.mark.parametrize("score", [0.8, 37.0, -2.5])
def test_join_scans_adjusts_the_score_only_by_evidence(score):
    polyp = (*POLYP[:3], score)
    scan = make_scan(0, [polyp])

    def get_score(*others):
        (lesion_score,) = join_scans([scan, *others]).lesions["score"]
        return lesion_score

    assert get_score(make_scan(1, [polyp])) > score > get_score(make_scan(1))
    assert get_score() == score
    for uninformative in (
        make_scan(1, collapses=[(570, 630)]),
        make_scan(1, is_fit=False),
        change_centerline(make_scan(1), segment=""),
        change_centerline(make_scan(1), submerged_fraction=0.3),
        change_centerline(make_scan(1), radius_mm=5.0),
    ):
        assert get_score(uninformative) == score


def test_join_scans_keeps_a_mark_of_one_position():
    for other in make_scan(1), make_scan(1, [(*POLYP[:3], 0.1)]):
        lesions = join_scans([other, make_scan(0, [POLYP], is_fit=False)]).lesions
        assert lesions[["segment", "marked"]].to_numpy().tolist() == [["descending", True]]


def test_join_scans_covers_a_collapse_with_the_other_position():
    scans = make_scan(0, collapses=[(200, 300)]), make_scan(1, collapses=[(700, 900)])
    assert get_reason_codes(scans[0]) == [ReasonCode.COLLAPSED]
    assert get_reason_codes(*scans) == []
    assert (summarize_segments(join_scans(scans).coverage)["searched_fraction"] == 1).all()


@pytest.mark.parametrize("shift_mm", [-55, -25, 0, 25, 55])
def test_join_scans_does_not_cancel_nearby_collapses(shift_mm):
    first = make_scan(0, collapses=[(500, 550)])
    second = make_scan(1, collapses=[(500 + shift_mm, 550 + shift_mm)])
    assert get_reason_codes(first, second) == get_reason_codes(second, first) == ["collapsed"]


def test_join_scans_takes_no_coverage_from_unusable_or_unordered_scans():
    collapsed, unusable = make_scan(0, collapses=[(200, 300)]), make_scan(1, is_fit=False)
    unordered = change_centerline(make_scan(1), segment="")
    assert get_reason_codes(unusable, collapsed, unordered) == [ReasonCode.COLLAPSED]
    assert get_reason_codes(unusable, unusable) == [ReasonCode.NOT_SEARCHED]
    assert get_reason_codes(unordered, unordered) == [ReasonCode.UNKNOWN_ORDER]
    assert np.isnan(join_scans([collapsed, unordered]).reference_distances_mm[1]).all()


def test_join_scans_takes_no_coverage_beyond_the_end_of_a_centerline():
    truncated = make_scan(1, collapses=[(200, 300)])
    truncated = replace(truncated, centerline=truncated.centerline[:-60])
    assert get_reason_codes(make_scan(0, collapses=[(1180, 2000)]), truncated) != []


@pytest.mark.filterwarnings("error")
def test_join_scans_accepts_empty_and_invalid_tables():
    scan = make_scan(0, [POLYP, (900, 2, 6, 0.0)])
    unknown = dict.fromkeys(["distance_mm", "diameter_mm", "normal_x", "mean_hu"], np.nan)
    variants = [
        scan,
        replace(scan, findings=scan.findings[:0]),
        replace(scan, centerline=scan.centerline[:0]),
        replace(scan, centerline=scan.centerline[:1]),
        replace(scan, findings=scan.findings.assign(**unknown)),
        replace(scan, findings=scan.findings.assign(score=np.nan, x_mm=np.nan)),
    ]
    for scans in [(), *product(variants, repeat=2)]:
        reading = join_scans(scans)
        assert reading.lesions.columns.tolist() == LESION_COLUMNS
        assert {i for rows in reading.lesion_indices for i in rows} == set(reading.lesions.index)
        for index, variant in enumerate(scans):
            assert len(reading.lesion_indices[index]) == len(variant.findings)
            assert len(reading.reference_distances_mm[index]) == len(variant.centerline)
