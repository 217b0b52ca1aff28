"""Coverage from a centerline table alone."""

import numpy as np
import pandas as pd
import pytest

from mtdist.anatomy import find_coverage_problems, summarize_segments
from mtdist.schema import SEGMENTS, ReasonCode


def make_centerline(*stretches):
    """Make six segments of 100 mm, with unsearched (start_row, stop_row, code) stretches."""
    codes = np.full(300, "", object)
    for start, stop, code in stretches:
        codes[start:stop] = code
    return pd.DataFrame(
        {
            "distance_mm": 2.0 * np.arange(300),
            "segment": np.repeat(SEGMENTS, 50),
            "is_searched": codes == "",
            "reason_code": codes,
        }
    )


def test_find_coverage_problems_names_segments_and_lengths():
    problems = find_coverage_problems(make_centerline((90, 120, "collapsed"), (200, 210, "metal")))
    assert [problem.code for problem in problems] == [ReasonCode.COLLAPSED, ReasonCode.METAL]
    assert problems[0] == (
        "about 60 mm of the colon is collapsed or absent: sigmoid 20 mm, descending 40 mm"
    )


@pytest.mark.parametrize(("gap_count", "has_problem"), [(1, False), (4, True)])
def test_find_coverage_problems_tolerates_few_short_gaps(gap_count, has_problem):
    gaps = [(20 + 30 * n, 24 + 30 * n, "collapsed") for n in range(gap_count)]
    assert bool(find_coverage_problems(make_centerline(*gaps))) == has_problem


def test_find_coverage_problems_ignores_codes_of_joined_rows():
    joined = make_centerline((90, 120, "collapsed")).assign(is_searched=True)
    assert find_coverage_problems(joined) == []
    assert summarize_segments(joined)["reason_codes"].eq("").all()


def test_find_coverage_problems_requires_every_segment():
    (problem,) = find_coverage_problems(make_centerline().query("segment != 'cecum'"))
    assert problem.code == ReasonCode.UNKNOWN_ORDER
    assert "cecum" in problem


def test_summarize_segments_lists_fractions_and_codes():
    summary = summarize_segments(make_centerline((60, 70, "noise"), (80, 95, "collapsed")))
    assert tuple(summary["segment"]) == SEGMENTS
    assert summary.iloc[1].tolist() == ["sigmoid", 100, 0.5, "collapsed;noise"]
