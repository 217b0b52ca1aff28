"""Patient-level evaluation, subgroups, and truth without coordinates."""

import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy.optimize import linear_sum_assignment
from sklearn.metrics import roc_auc_score

from benchmarks.coverage import measure_patient_coverage
from mtdist import InputError, evaluate
from mtdist.evaluation import find_possible_lesions, match_unlocated
from mtdist.pipeline.evaluation.reference import read_reference
from mtdist.schema import SEGMENTS

TABLES = {
    "status": """scan_id,patient_id,exam_id,position,status,scanner
a1,ann,A,supine,incomplete,GE
a2,ann,A,prone,incomplete,GE
a3,ann,A,prone,skipped,GE
b1,bob,B,supine,ok,GE
c1,cy,C,supine,ok,Siemens
d1,dee,D,supine,incomplete,Siemens
e1,eve,E,supine,ok,Siemens
g1,gus,G,supine,failed,GE
u1,unlisted,U,supine,ok,GE""",
    "exams": "exam_id,status\nA,ok\nB,ok\nC,ok\nD,incomplete\nE,ok\nG,failed\nU,ok",
    "findings": """scan_id,x_mm,y_mm,z_mm,diameter_mm,score,marked,lesion_id,segment,slice_number
a1,10,0,100,13,0.9,True,1,sigmoid,100
a2,10,0,110,11,0.8,True,1,sigmoid,110
a1,50,0,200,12,0.7,True,2,cecum,200
b1,10,0,100,7,0.2,False,1,rectum,100
c1,10,0,100,7,0.6,True,1,,100
e1,10,0,100,11,0.1,False,1,rectum,100
u1,10,0,100,20,1.0,True,1,rectum,100""",
    "lesions": """exam_id,lesion_id,diameter_mm,score,marked
A,1,12,0.9,True
A,2,12,0.7,True
B,1,7,0.2,False
C,1,7,0.6,True
E,1,11,0.1,False
U,1,20,1.0,True""",
    "truth": """patient_id,diameter_mm,segment,histology
ann,12,Descending colon,adenoma
ann,11,sigmoid,adenoma
bob,8,rectum,hyperplastic
gus,15,cecum,adenoma""",
    "patients": "patient_id\nann\nbob\ncy\ndee\neve\nflo\ngus",
}


@pytest.fixture
def study(tmp_path):
    for name, text in TABLES.items():
        (tmp_path / f"{name}.csv").write_text(text)
    return tmp_path


def compute_summary(study, truth=None, **options):
    truth = study / "truth.csv" if truth is None else truth.encode()
    options = {"patients": study / "patients.csv", "resamples": 0} | options
    return evaluate(study / "findings.csv", truth, **options).attrs["summary"]


def get_marked_counts(estimates, measure="sensitivity"):
    rows = [row for row in estimates if (row["at"], row["measure"]) == ("marked", measure)]
    return rows[0]["count"], rows[0]["total"]


def test_evaluate_never_counts_inadequate_or_missing_exam_as_true_negative(study):
    summary = compute_summary(study)
    assert (summary["inadequate_exams"], summary["missing_exams"], summary["scans"]) == (2, 1, 6)
    small, large = summary["patient_level"]
    # ann is a true positive, bob a false negative, cy a false positive, and eve a true negative.
    expected = {"positives": 3, "negatives": 4, "sensitivity": 1 / 3, "specificity": 1 / 4}
    expected |= {"ppv": 1 / 2, "npv": 1 / 2, "indeterminate_negatives": 2}
    assert {key: small[key] for key in expected} == approx(expected)
    assert small["auc"] == approx(roc_auc_score([1, 1, 1, 0, 0, 0, 0], [9, 2, 0, 6, 1, 99, 99]))
    adequate = small["adequate_exams"]
    assert [adequate[key] for key in ("sensitivity", "specificity", "auc")] == [0.5, 0.5, 0.75]
    assert (large["positives"], large["true_negatives"], large["ppv"]) == (2, 3, 1)


def test_evaluate_with_part_of_an_exam_uses_scan_status(study):
    summary = compute_summary(study, patients=None, scans=b"scan_id\na1\na3\nb1\n")
    assert (summary["listed_scans"], summary["inadequate_exams"]) == (2, 1)
    assert summary["patient_level"][0]["true_positives"] == 1


def test_evaluate_matches_one_finding_to_one_lesion(study):
    summary = compute_summary(study, rates=[0.01, 0.2])
    assert [summary[key] for key in ("lesions", "found", "false_marks")] == [4, 2, 3]
    assert get_marked_counts(summary["estimates"]) == (1, 4)
    missed = [(row["diameter_mm"], row["reason"]) for row in summary["missed"]]
    assert missed == [(15, "scan failed"), (12, "no mark"), (8, "below the threshold")]
    assert [row["threshold"] for row in summary["estimates"][:2]] == [0.9, 0.7]
    assert summary["size_agreement"]["bias_mm"] == 13 - 11


@pytest.mark.parametrize(
    ("columns", "values", "expected"),
    [
        ("supine_slices", "104/300", (1, 0)),
        ("supine_slices", "120", (0, 0)),
        ("position,slice_number", "Supine,120", (0, 0)),
        ("prone_slices", "120", (1, 1)),
        ("segment", "cecum", (1, 1)),
    ],
)
def test_evaluate_uses_slices_when_a_segment_is_unknown(study, columns, values, expected):
    summary = compute_summary(study, f"patient_id,diameter_mm,{columns}\ncy,8,{values}")
    assert (summary["found"], summary["matched_by_size_only"]) == expected


def test_evaluate_combines_lesions_with_and_without_coordinates(study):
    truth = "patient_id,scan_id,x_mm,y_mm,z_mm,diameter_mm,segment\nann,a1,10,0,100,12,\n"
    summary = compute_summary(study, f"{truth}ann,,,,,12,sigmoid\nflo,f1,1,2,3,9,\n")
    assert (summary["lesions"], summary["found"], summary["unlocated_lesions"]) == (3, 1, 1)
    assert summary["missed"][-1]["reason"] == "exam missing"


@pytest.mark.parametrize(
    ("truth", "message"),
    [
        ("patient_id,X,Y,Z,diameter_mm\nann,1,2,3,8", "no column 'x_mm', but there is 'X'"),
        ("scan_id,x_mm,y_mm,z_mm,diameter_mm\na1,1,,3,8", "row 2: expected x_mm, y_mm and z_mm"),
        ("patient_id,diameter_mm,segment\nann,8,left", "row 2: segment must be"),
        ("patient_id,diameter_mm\nANN,8\nbob,8", "patient 'ANN' is not in the patient list"),
        ("patient_id,diameter_mm\nzed,8", "none of its patients"),
        ("scan_id,x_mm,y_mm,z_mm,diameter_mm\na3,1,2,3,8", "row 2: the cohort skipped this scan"),
    ],
)
def test_evaluate_rejects_invalid_truth(study, truth, message):
    with pytest.raises(InputError, match=message):
        compute_summary(study, truth)


def test_evaluate_by_reports_subgroups(study):
    groups = compute_summary(study, by=["histology", "scanner"])["subgroups"]
    counts = {group["value"]: get_marked_counts(group["estimates"]) for group in groups[:3]}
    assert counts == {"adenoma": (1, 3), "hyperplastic": (0, 1), "GE": (1, 4)}
    assert get_marked_counts(groups[3]["estimates"], "false_marks_per_scan") == (1, 3)
    assert groups[3]["patient_level"]["first"][0]["specificity"] == approx(1 / 3)
    with pytest.raises(InputError, match="`by` must be one of .*histology.*got 'age'"):
        compute_summary(study, by="age")


def test_evaluate_command_compares_named_findings_by_patient(study, mtdist):
    line = "evaluate . --truth truth.csv --patients patients.csv --compare . --bootstrap 100"
    options = "--name old --name new --by scanner --by segment --out results"
    printed = mtdist(*line.split(), *options.split(), cwd=study).stdout
    assert "old is ." in printed and "Siemens: patient specificity, 6 mm" in printed
    summary = json.loads((study / "results" / "froc.json").read_text())
    assert {row["findings"] for row in summary["estimates"]} == {"old", "new", "difference"}
    difference = summary["patient_level_differences"][0]
    assert (difference["specificity"], difference["specificity_p"]) == (0, 1)
    assert len(pd.read_csv(study / "results" / "patient_results.csv")) == 2 * 2 * 7


def make_random_rows(rng, count):
    columns = {"diameter_mm": rng.integers(4, 16, count), "segment": rng.choice(SEGMENTS, count)}
    return pd.DataFrame(columns).assign(patient_id="p", scan_id="s", slices=[()] * count)


@given(st.integers(0, 10**6))
def test_match_unlocated_is_maximum_at_every_threshold(seed):
    rng = np.random.default_rng(seed)
    marks, lesions = make_random_rows(rng, 8).assign(score=-np.arange(8)), make_random_rows(rng, 5)
    is_compatible = np.array(
        [
            [
                abs(SEGMENTS.index(mark.segment) - SEGMENTS.index(lesion.segment)) <= 1
                and abs(mark.diameter_mm - lesion.diameter_mm) <= lesion.diameter_mm / 2
                for lesion in lesions.itertuples()
            ]
            for mark in marks.itertuples()
        ]
    )
    result = match_unlocated(marks, lesions)
    for count in range(1, 9):
        expected = is_compatible[linear_sum_assignment(is_compatible[:count], maximize=True)].sum()
        assert (result.score > -count).sum() == result.is_matched[:count].sum() == expected
    assert is_compatible[result.mark, np.arange(5)][result.mark >= 0].all()
    assert find_possible_lesions(marks, lesions)[is_compatible.any(1)].all()


def test_match_unlocated_takes_unpaired_mark_in_another_scan_as_second_view():
    lesions = make_random_rows(np.random.default_rng(0), 1)
    marks = pd.concat([lesions] * 3).assign(scan_id=["a", "b", "b"], score=[3, 2, 1])
    assert match_unlocated(marks, lesions).is_matched.tolist() == [True, True, False]


def test_find_possible_lesions_keeps_only_safe_negatives(study):
    truth = b"patient_id,diameter_mm,segment,supine_slices\nann,10,sigmoid,200\n"
    scans = b"scan_id,patient_id\na1,ann\nb1,bob\n"
    with pytest.raises(InputError, match="no column 'scan_id'"):
        read_reference(truth, scans)
    lesions = read_reference(truth, scans, allow_unlocated=True).unlocated
    rows = [
        ("ann", 3, "rectum", 50, True),
        ("ann", 10, "", 50, True),
        ("ann", 10, "cecum", 201, True),
        ("ann", 10, "cecum", 50, False),
        ("ann", 25, "sigmoid", 50, False),
        ("bob", 10, "sigmoid", 200, False),
    ]
    columns = ["patient_id", "diameter_mm", "segment", "slice_number", "expected"]
    candidates = pd.DataFrame(rows, columns=columns).assign(scan_id="a1", position="supine")
    assert np.array_equal(find_possible_lesions(candidates, lesions), candidates["expected"])


def test_patient_intervals_cover_93_to_97_percent():
    coverages = measure_patient_coverage(studies=1000, patients=345, prevalence=0.3, resamples=125)
    assert len(coverages) == 10 and coverages.between(0.93, 0.97).all(), coverages
