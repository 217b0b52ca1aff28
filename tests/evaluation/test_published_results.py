"""The results of RJafroc, CORROC2, pROC and the LUNA16 script on the outside data."""

import json

import pandas as pd
import pytest
from pytest import approx

from mtdist import evaluate, roc
from mtdist.evaluation import auc_covariance
from mtdist.evaluation.binormal import fit_binormal
from mtdist.evaluation.paired_binormal import fit_paired_binormal


@pytest.fixture(scope="module")
def expected(data):
    return json.loads((data / "roc" / "expected.json").read_text())


def test_fit_binormal_matches_rjafroc(data, expected):
    assert len(expected["binormal"]) == 5
    for case in expected["binormal"]:
        table = pd.read_csv(data / "roc" / case["file"])
        fit = fit_binormal(table["truth"], table[case["column"]])
        actual = {"a": fit.a, "b": fit.b, "Az": fit.az, "se_Az": fit.az_se, "cutoffs": fit.cutoffs}
        for name, value in case["expected"].items():
            assert actual[name] == approx(value, abs=case["abs_tol"]), (case["file"], name)


@pytest.mark.parametrize("run", [0, 1])
def test_fit_paired_binormal_matches_corroc2(data, expected, run):
    case = expected["paired_binormal"][run]
    table = pd.read_csv(data / "roc" / case["file"])
    fit = fit_paired_binormal(table["truth"], table["x"], table["y"])
    (test,) = roc(table, "truth", ["x", "y"], resamples=0).attrs["summary"]["comparisons"]
    actual = {
        "r_negative": fit.r_negative,
        "r_positive": fit.r_positive,
        "loglik": fit.log_likelihood,
        "corr_Az": fit.az_correlation,
        "z": test["corroc_z"],
        "p_two_sided": test["corroc_p"],
    }
    pairs = {"a": fit.a, "b": fit.b, "Az": fit.az, "se_Az": fit.az_se, "cutoffs": fit.cutoffs}
    for name, (x, y) in pairs.items():
        actual |= {f"{name}_x": x, f"{name}_y": y}
    for name, value in case["expected"].items():
        assert actual[name] == approx(value, abs=2e-4 if name.startswith("se") else 1e-3), name


def test_roc_command_matches_proc(data, expected, mtdist):
    ((path, known),) = [(data / "roc" / c["file"], c["expected"]) for c in expected["delong"]]
    names = ["wfns", "ndka", "s100b"]
    scores = [part for name in names for part in ("--score", name)]
    result = json.loads(mtdist("roc", path, "--label", "truth", *scores, "--json").stdout)

    def approx_exact(value):
        return approx(value, abs=1e-10)

    for name, value in known["auc"].items():
        assert result["scores"][name]["auc"] == approx_exact(value)
    for name, value in known["variance"].items():
        assert result["scores"][name]["auc_se"] ** 2 == approx_exact(value)
    assert result["scores"]["ndka"]["auc_ci"] == approx_exact(known["ci95"]["ndka"])
    assert result["scores"]["wfns"]["binormal"]["az"] == approx(0.845245404, abs=1e-8)
    tests = {f"{test['first']},{test['second']}": test for test in result["comparisons"]}
    for pair, value in known["paired"].items():
        assert (tests[pair]["delong_z"], tests[pair]["delong_p"]) == approx_exact(
            (value["z"], value["p"])
        )
        assert tests[pair]["delong_ci"] == approx_exact(value["ci95"])
    table = pd.read_csv(path)
    covariance = pd.DataFrame(auc_covariance(table["truth"], table[names])[1], names, names)
    for pair, value in known["covariance"].items():
        assert covariance.loc[tuple(pair.split(","))] == approx_exact(value)


def test_evaluate_command_matches_luna16(data, mtdist):
    marks, truth, scans = (data / "froc" / f"{name}.csv" for name in ("marks", "truth", "scans"))
    rule = ("--min-diameter-mm", 0, "--min-radius-mm", 0)
    result = json.loads(
        mtdist("evaluate", marks, "--truth", truth, "--scans", scans, *rule, "--json").stdout
    )
    counts = ("lesions", "found", "false_marks", "scans")
    assert [result[name] for name in counts] == [269, 99, 3600, 200]
    last = {"threshold": result["froc"][-1]["threshold"], "sensitivity": 99 / 269}
    assert result["froc"][-1] == last | {"false_marks_per_scan": 18}
    assert len(result["missed"]) == 269 - 99

    large = evaluate(marks, truth, scans, min_diameter_mm=10, min_radius_mm=0, resamples=0)
    assert [large.attrs["summary"][name] for name in counts] == [127, 88, 3600, 200]
