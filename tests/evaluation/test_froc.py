import io
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import stats

from mtdist import InputError, evaluate
from mtdist.evaluation import (
    froc,
    match_marks,
    sensitivity_at,
    validate_coordinate_system,
    validate_truth_bounds,
)
from mtdist.evaluation.free_response import select_corners
from mtdist.evaluation.froc_data import FrocStatistic, match_findings
from mtdist.evaluation.resampling import compute_observed_metrics, draw_counts
from mtdist.evaluation.sizes import classify_size, format_diameter
from mtdist.pipeline.evaluation.reference import read_reference
from mtdist.pipeline.evaluation.results import save_results
from mtdist.storage.tables import read_table

POSITION = ["x_mm", "y_mm", "z_mm"]


def parse_table(text):
    return pd.read_csv(io.StringIO(text), sep=r"\s+", dtype=str, keep_default_na=False)


SCANS = parse_table("scan_id patient_id\n01 ann\n02 ann\n03 bob\n04 bob\n05 cy")
TRUTH = parse_table("""scan_id x_mm y_mm z_mm diameter_mm lesion_id
    01  0 0 0 5.5 1
    02  0 0 0 7   1
    01 50 0 0 12  2
    03  0 0 0 9.9 1
    03 50 0 0 4   2
    99  0 0 0 20  1""")
MARKS = parse_table("""scan_id x_mm y_mm z_mm score marked
    01  1 0 0 0.9 True
    01  2 0 0 0.8 True
    01 56 0 0 0.7 True
    03  0 4 0 0.3 False
    03 50 0 0 0.6 True
    04  0 0 0 0.3 False
    99  9 9 9 1.0 True""")


def get_counts(result):
    return [result.attrs["summary"][key] for key in ("lesions", "found", "false_marks", "scans")]


def get_fraction(result, by, at, size="all", measure="sensitivity"):
    rows = result.query("by == @by and at == @at and size == @size and measure == @measure")
    return tuple(rows[["count", "total"]].iloc[0])


def make_random_study(seed, scans=6):
    random = np.random.default_rng(seed)

    def make_points(count):
        rows = pd.DataFrame(random.integers(0, 12, (count, 3)), columns=POSITION)
        return rows.assign(scan_id=random.integers(scans, size=count).astype(str))

    marks = make_points(40).assign(
        score=random.integers(8, size=40), marked=random.random(40) < 0.5
    )
    truth = make_points(12).drop_duplicates()
    truth["diameter_mm"] = random.choice([3, 6, 10, 14], len(truth))
    return marks, truth.assign(lesion_id=random.integers(3, size=len(truth)).astype(str))


@given(st.integers(0, 10**6))
def test_match_marks_equals_brute_force(seed):
    marks, truth = make_random_study(seed)
    distance = np.linalg.norm(
        marks[POSITION].to_numpy()[:, None] - truth[POSITION].to_numpy(), axis=2
    )
    same_scan = marks["scan_id"].to_numpy()[:, None] == truth["scan_id"].to_numpy()
    diameter = truth["diameter_mm"].to_numpy()
    hits = same_scan & (distance < np.maximum(diameter / 2, 5))
    matches = match_marks(marks, truth)
    assert np.array_equal(matches.false, ~hits.any(1))
    assert np.array_equal(matches.true, hits[:, diameter >= 6].any(1))
    best = np.where(hits, marks[["score"]], -np.inf).max(0)
    assert np.array_equal(matches.best_scores(marks["score"]), best)
    cost = np.where(hits, distance + 100 * (diameter < 6), np.inf)
    assert np.array_equal(matches.lesion, np.where(hits.any(1), cost.argmin(1), -1))


@pytest.mark.parametrize("seed", range(3))
def test_froc_statistic_equals_repeated_patients(seed):
    marks, truth = make_random_study(seed)
    scans = pd.DataFrame({"scan_id": list("012345"), "patient_id": list("aabbcd")})
    rates = [0.3, 1, 2.5, 100]

    def make_froc_data(marks, truth, scans):
        reference = read_reference(truth, scans)
        return match_findings(marks, reference.truth, reference.scans.assign(failed=False), 6, 5)

    statistic = FrocStatistic(make_froc_data(marks, truth, scans), rates)
    drawn = next(draw_counts(statistic.class_flags, seed, (0, 2)))
    for times, actual in zip(drawn, statistic(drawn), strict=True):
        selected = [scans["scan_id"][times[[0, 0, 1, 1, 2, 3]] > copy] for copy in range(4)]

        def repeat_rows(rows, selected=selected):
            ids = rows.columns.intersection(["scan_id", "patient_id"])
            copies = [rows[rows["scan_id"].isin(members)] for members in selected]
            return pd.concat(
                [
                    part.assign(**{name: part[name] + f"-{n}" for name in ids})
                    for n, part in enumerate(copies)
                ],
                ignore_index=True,
            )

        repeated_data = make_froc_data(repeat_rows(marks), repeat_rows(truth), repeat_rows(scans))
        assert np.allclose(
            actual, compute_observed_metrics(FrocStatistic(repeated_data, rates)), equal_nan=True
        )
        polyps = repeated_data.units["polyp", "all"]["score"]
        curve = froc(polyps, repeated_data.false_marks["score"], repeated_data.scan_counts.sum())
        assert actual[0, :4] == approx(sensitivity_at(curve, rates))
        assert actual[0, :4] == approx(sensitivity_at(select_corners(curve), rates))


def test_evaluate_matches_worked_example():
    result = evaluate(MARKS, TRUTH, SCANS, rates=[0.2, 0.4])
    summary = result.attrs["summary"]
    assert get_counts(result) == [3, 2, 2, 5]
    assert [tuple(point.values()) for point in summary["froc"]] == [
        (0.9, 1 / 3, 0),
        (0.7, 1 / 3, 0.2),
        (0.3, 2 / 3, 0.4),  # a true and a false mark tie, so they come in together
    ]
    assert result.query("by == 'polyp' and size == 'all' and rate > 0")["count"].tolist() == [1, 2]
    levels = ("polyp", "view", "scan", "patient")
    assert [get_fraction(result, by, "all marks") for by in levels] == [
        (2, 3),
        (2, 4),
        (2, 3),
        (2, 2),
    ]
    assert [get_fraction(result, by, "marked") for by in levels] == [(1, 3), (1, 4), (1, 3), (1, 2)]
    assert get_fraction(result, "polyp", "all marks", "6-9 mm") == (2, 2)
    # Ann's small polyp is found, but her size class is that of her large one.
    assert get_fraction(result, "patient", "all marks", "10 mm and over") == (0, 1)
    assert get_fraction(result, "patient", "marked", measure="false_marks_per_patient") == (1, 3)
    missed = [(row["diameter_mm"], row["score"], row["reason"]) for row in summary["missed"]]
    assert missed == [(12, None, "no mark"), (9.9, 0.3, "below the threshold")]
    worst = [
        (row["scan_id"], row["patient_id"], row["score"]) for row in summary["worst_false_marks"]
    ]
    assert worst == [("01", "ann", 0.7), ("04", "bob", 0.3)]
    assert (summary["marks_on_unlisted_scans"], summary["scans_without_marks"]) == (1, ["02", "05"])


def test_evaluate_uses_size_classes():
    diameters = [5.9, 6, 9.9, 10, 40]
    classes = classify_size(diameters).tolist()
    assert classes == ["under 6 mm", "6-9 mm", "6-9 mm", "10 mm and over", "10 mm and over"]
    truth = TRUTH[:5].assign(diameter_mm=diameters, lesion_id="")
    result = evaluate(MARKS, truth, SCANS, min_diameter_mm=0, resamples=0)
    for name in classes:
        assert get_fraction(result, "polyp", "all marks", name)[1] == classes.count(name)


def test_evaluate_ignores_row_order():
    assert evaluate(MARKS[::-1], TRUTH[::-1], SCANS[::-1]).equals(evaluate(MARKS, TRUTH, SCANS))


def test_evaluate_resamples_scans_without_patient_ids():
    result = evaluate(MARKS, TRUTH, SCANS[["scan_id"]])
    assert get_counts(result) == [3, 1, 2, 5]
    assert result.attrs["summary"]["resampled"] == "scans"
    assert "scans are resampled" in result.attrs["summary"]["notes"][0]


def test_evaluate_accepts_empty_tables(tmp_path):
    without_marks = evaluate(MARKS[:0], TRUTH, SCANS, out=tmp_path)
    assert (
        get_counts(without_marks) == [3, 0, 0, 5] and without_marks.attrs["summary"]["froc"] == []
    )
    assert (without_marks.query("size == 'all'")["high"] > 0).all()
    without_lesions = evaluate(MARKS, TRUTH[:0], SCANS, out=tmp_path)
    assert get_counts(without_lesions) == [0, 0, 6, 5]
    assert without_lesions.query("measure == 'sensitivity'")["value"].isna().all()
    assert "NaN" not in (tmp_path / "froc.json").read_text()


def test_evaluate_rejects_ids_without_leading_zeros():
    def strip_zeros(rows):
        return rows.assign(scan_id=rows["scan_id"].str.lstrip("0"))

    for marks, truth in ((strip_zeros(MARKS), TRUTH), (MARKS, strip_zeros(TRUTH))):
        with pytest.raises(InputError, match="scan '1' is not in the scan list, but '01' is"):
            evaluate(marks, truth, SCANS)
    with pytest.raises(InputError, match="none of its scans is in the scan list"):
        evaluate(MARKS.assign(scan_id="other"), TRUTH, SCANS)
    scans = pd.concat([SCANS, parse_table("scan_id patient_id\n1 dee\n3 dee\n4 dee")])
    assert get_counts(evaluate(strip_zeros(MARKS), TRUTH, scans, resamples=0)) == [3, 0, 6, 8]


def test_evaluate_compare_is_paired():
    marks, truth = make_random_study(0, scans=12)
    scans = pd.DataFrame({"scan_id": np.arange(12)})
    same = evaluate(marks, truth, scans, compare=marks.assign(score=marks["score"] * 2))
    assert (same.query("findings == 'difference' and size == 'all'")[["value", "p"]] == [0, 1]).all(
        axis=None
    )
    # One more false mark on every scan but one is a sure difference, however much the scans vary.
    extra = scans[1:].astype(str).assign(x_mm=99, y_mm=0, z_mm=0, score=0)
    worse = pd.concat([marks.drop(columns="marked"), extra])
    result = evaluate(marks, truth, scans, compare=worse)
    first, second, difference = result.query(
        "measure == 'false_marks_per_scan' and at == 'all marks'"
    ).itertuples()
    assert first.high > second.low
    assert difference.value == approx(-11 / 12) and difference.p < 1e-4
    assert set(result.query("at == 'marked'")["findings"]) == {"first"}


def test_evaluate_command_prints_and_writes(tmp_path, mtdist):
    for name, rows in {"marks": MARKS, "truth": TRUTH, "scans": SCANS}.items():
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    line = "evaluate marks.csv --truth truth.csv --scans scans.csv --compare marks.csv --out ."
    printed = mtdist(*line.split(), cwd=tmp_path).stdout
    assert "marked: 1 of 3 lesions found, with 1 false marks" in printed
    assert "at any score: 2 of 3 lesions found, with 2 false marks" in printed
    assert "10 mm and over (n = 1)" in (tmp_path / "froc.svg").read_text()
    assert (tmp_path / "froc_scores.png").read_bytes().startswith(b"\x89PNG")
    unplotted = evaluate(MARKS, TRUTH, SCANS, compare=MARKS).attrs["summary"]
    assert json.loads((tmp_path / "froc.json").read_text())["estimates"] == unplotted["estimates"]

    (tmp_path / "truth.csv").rename(truth := tmp_path / "missed_lesions.csv")
    assert "truth.csv: cannot be read" in mtdist(*line.split(), cwd=tmp_path, code=2).stderr
    with pytest.raises(InputError, match="is an input and would be overwritten"):
        evaluate(MARKS, truth, SCANS, out=tmp_path)


def test_validate_truth_bounds_suggests_ras():
    truth = pd.DataFrame([["a", -50, -60, 10, 8]], columns=["scan_id", *POSITION, "diameter_mm"])
    validate_truth_bounds(truth, {"a": [[-47, -99, 0], [0, 0, 99]]})  # its edge is inside
    with pytest.raises(InputError, match="may be RAS"):
        validate_truth_bounds(truth, {"a": [[0, 0, 0], [99, 99, 99]]})


def make_scattered_points(rng, scan_count, count_per_scan):
    points = pd.DataFrame(rng.uniform(-90, 90, (scan_count * count_per_scan, 3)), columns=POSITION)
    return points.assign(scan_id=(points.index % scan_count).astype(str))


@pytest.mark.parametrize("scan_count", [1, 40])
def test_evaluate_rejects_ras_coordinates(scan_count):
    marks = make_scattered_points(np.random.default_rng(0), scan_count, 30).assign(score=1)
    truth = marks[:scan_count].assign(z_mm=marks["z_mm"] + 2, diameter_mm=12)
    scans = truth[["scan_id"]]
    assert get_counts(evaluate(marks, truth, scans, resamples=0))[1] == scan_count
    with pytest.raises(InputError, match=f"{scan_count} would be with x and y negated.* RAS"):
        evaluate(marks, truth.assign(x_mm=-truth["x_mm"], y_mm=-truth["y_mm"]), scans)


def test_validate_coordinate_system_accepts_chance_hits():
    rng, chance_hit_count = np.random.default_rng(0), 0
    for _ in range(50):
        marks = make_scattered_points(rng, 5, 300)
        truth = make_scattered_points(rng, 5, 1).assign(diameter_mm=20)
        validate_coordinate_system(marks, truth)
        negated = truth.assign(x_mm=-truth["x_mm"], y_mm=-truth["y_mm"])
        chance_hit_count += match_marks(marks, negated).true.sum()
    assert chance_hit_count > 30


def test_format_diameter_agrees_with_size_class():
    diameters = np.arange(0, 12, 0.003)
    displayed = np.array([float(format_diameter(diameter)) for diameter in diameters])
    assert np.array_equal(classify_size(displayed), classify_size(diameters))
    assert abs(displayed - diameters).max() < 0.1
    assert [format_diameter(value) for value in (9.97, 5.96, 7.96)] == ["9.9", "5.9", "8.0"]


def test_evaluate_paired_p_value_is_bounded_by_sign_test():
    marks = make_scattered_points(np.random.default_rng(0), 60, 1).assign(score=1)
    result = evaluate(marks, marks.assign(diameter_mm=8), marks[["scan_id"]], compare=marks[4:])
    row = result.query("findings == 'difference' and by == 'polyp' and at == 'all marks'").iloc[0]
    assert row["p"] == approx(stats.binomtest(0, 4).pvalue)


def test_save_results_replaces_only_unchanged_results(tmp_path):
    save_results(tmp_path, {"a.csv": SCANS}, [])
    save_results(tmp_path, {"a.csv": TRUTH}, [])
    assert read_table(tmp_path / "a.csv").shape == TRUTH.shape
    for name in ("b.csv", "a.csv"):  # another program's file, then an edited result
        (tmp_path / name).write_text("notes")
        with pytest.raises(InputError, match=f"{name} would be overwritten"):
            save_results(tmp_path, {"new.json": {}, name: MARKS}, [])
        assert (tmp_path / name).read_text() == "notes" and not (tmp_path / "new.json").exists()
