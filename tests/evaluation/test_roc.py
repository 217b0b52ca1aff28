import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx
from scipy import optimize, special, stats
from sklearn import metrics

from mtdist import InputError, roc
from mtdist.evaluation import auc, auc_covariance, false_positives_removed, roc_curve
from mtdist.evaluation.binormal import DEGENERATE, STATUS_MESSAGES, fit_binormal, fit_categories
from mtdist.evaluation.paired_binormal import fit_paired_binormal

tied_cases = st.lists(st.tuples(st.booleans(), st.integers(0, 6)), max_size=30).map(
    lambda rows: np.array([(True, 3), (False, 2), *rows]).T
)


@given(tied_cases)
def test_empirical_metrics_match_scikit_learn(cases):
    labels, scores = cases
    fpf, tpf, _ = metrics.roc_curve(labels, scores, drop_intermediate=False)
    assert np.allclose(roc_curve(labels, scores)[["fpf", "tpf"]].T, [fpf[1:], tpf[1:]])
    assert auc(labels, scores) == approx(metrics.roc_auc_score(labels, scores))
    assert false_positives_removed(labels, scores) == approx(1 - fpf[tpf == 1].min())


@given(tied_cases)
def test_fit_binormal_converges_or_is_degenerate(cases):
    fit, mirrored = fit_binormal(*cases), fit_binormal(1 - cases[0], -cases[1])
    assert fit.problem == mirrored.problem in ("", STATUS_MESSAGES[DEGENERATE])
    assert (fit.az, fit.az_se) == approx((mirrored.az, mirrored.az_se), abs=1e-5, nan_ok=True)


@pytest.mark.parametrize(
    "counts",
    [[[30, 19, 8, 2, 1], [5, 6, 5, 12, 22]], [[9, 0, 3, 0], [0, 2, 0, 7]], [[2, 9, 1], [8, 1, 7]]],
)
def test_fit_categories_matches_general_optimizer(counts):
    def compute_loss(theta):
        cutoffs = np.cumsum([theta[2], *np.exp(theta[3:])])
        edges = stats.norm.cdf([cutoffs, np.exp(theta[1]) * cutoffs - theta[0]])
        return -np.sum(counts * np.log(np.diff(edges, prepend=0, append=1).clip(1e-300)))

    fit = fit_categories(np.array(counts))
    best = optimize.minimize(compute_loss, np.zeros(len(counts[0]) + 1), tol=1e-9).x
    assert (fit.a, fit.b) == approx((best[0], np.exp(best[1])), abs=1e-3)


def test_fit_binormal_recovers_parameters():
    random = np.random.default_rng(0)
    labels = np.arange(20_000) % 4 == 0
    noise = random.multivariate_normal([0, 0], [[1, 0.6], [0.6, 1]], len(labels))
    scores = np.exp(np.where(labels[:, None], (noise + [1.5, 1]) / [0.7, 1.2], noise))
    fit = fit_binormal(labels, scores[:, 0])
    assert abs(fit.a - 1.5) < 3 * fit.a_se < 0.08
    assert abs(fit.b - 0.7) < 3 * fit.b_se < 0.05
    paired = fit_paired_binormal(labels, *scores.T)
    actual = (*paired.a, *paired.b, paired.r_negative, paired.r_positive)
    assert actual == approx((1.5, 1, 0.7, 1.2, 0.6, 0.6), abs=0.05)


def test_auc_covariance_follows_obuchowski():
    random = np.random.default_rng(1)
    group, labels = random.integers(12, size=50), random.random(50) < 0.3
    scores = (random.normal(size=(50, 2)) + labels[:, None] + group[:, None] % 3).round()
    x, y = scores[labels], scores[~labels]
    wins = (np.sign(x[:, None] - y) + 1) / 2
    area, m, n = wins.mean((0, 1)), len(x), len(y)
    v10 = np.array([(wins.mean(1) - area)[group[labels] == g].sum(0) for g in set(group)])
    v01 = np.array([(wins.mean(0) - area)[group[~labels] == g].sum(0) for g in set(group)])
    i, i10, i01 = len(set(group)), len(set(group[labels])), len(set(group[~labels]))
    s10, s01 = i10 / (i10 - 1) / m * v10.T @ v10, i01 / (i01 - 1) / n * v01.T @ v01
    s11 = i / (i - 1) * v10.T @ v01
    assert auc_covariance(labels, scores, group)[1] == approx(
        s10 / m + s01 / n + (s11 + s11.T) / m / n
    )


def test_roc_grouped_interval_uses_logit_scale():
    random = np.random.default_rng(2)
    patient, truth = np.arange(60) // 3, np.arange(60) < 18  # 6 patients hold the positives
    score = compute_summary(
        0, "patient", truth=truth, patient=patient, x=random.normal(1.5 * truth)
    )
    area, error, ends = (score["scores"]["x"][key] for key in ("auc", "auc_se", "auc_ci"))
    expected = stats.t.interval(0.95, 5, special.logit(area), error / (area * (1 - area)))
    assert special.logit(ends) == approx(expected)


def compute_summary(resamples=200, group=None, **columns):
    scores = [name for name in columns if name not in ("truth", "patient")]
    return roc(pd.DataFrame(columns), "truth", scores, group=group, resamples=resamples).attrs[
        "summary"
    ]


def test_roc_ignores_copies_within_group():
    truth = np.arange(80) % 2
    x, y = np.random.default_rng(2).normal(size=(2, 80)) + truth
    once = compute_summary(truth=truth, x=x, y=y)
    columns = {"truth": truth, "x": x, "y": y, "patient": np.arange(80)}
    copied = compute_summary(
        group="patient", **{key: np.tile(value, 5) for key, value in columns.items()}
    )
    for key in ("auc", "auc_se", "auc_bootstrap_ci"):
        assert copied["scores"]["x"][key] == approx(once["scores"]["x"][key])
    errors = [result["scores"]["x"]["binormal"]["az_se"] for result in (once, copied)]
    assert errors[1] == approx(errors[0], rel=0.2)
    assert copied["comparisons"][0]["delong_p"] == approx(once["comparisons"][0]["delong_p"])
    assert "corroc_p" in once["comparisons"][0] and "corroc_p" not in copied["comparisons"][0]


def test_roc_reports_degenerate_scores():
    truth = np.arange(24) % 2
    result = compute_summary(
        truth=truth,
        perfect=truth + np.arange(24) / 100,
        tied=truth * 0,
        two=truth | (np.arange(24) < 6),
    )
    json.dumps(result, allow_nan=False)
    assert [score["auc"] for score in result["scores"].values()] == [1, 0.5, 0.875]
    for score in result["scores"].values():
        assert score["binormal"]["az"] is None and score["binormal"]["problem"]
        assert score["binormal"]["unfitted_resamples"] == 200
    for name in ("perfect", "tied"):
        assert result["scores"][name]["auc_ci"] == [None, None]
        assert result["scores"][name]["auc_bootstrap_ci"] == [None, None]
    first = result["comparisons"][0]
    assert first["delong_p"] is first["auc_bootstrap_p"] is first["corroc_p"] is None
    notes = " ".join(result["notes"])
    assert (
        "perfect: the classes are perfectly separated" in notes and "tied: all scores tie" in notes
    )


def test_roc_finds_no_difference_for_equal_ranks():
    truth = np.arange(60) % 2
    x = np.random.default_rng(3).normal(size=60) + truth
    (test,) = compute_summary(truth=truth, x=x, y=np.exp(x))["comparisons"]
    assert [value for key, value in test.items() if key.endswith("_p")] == approx([1] * 5, abs=1e-3)


def test_roc_single_positive_has_no_interval():
    result = compute_summary(truth=[0, 0, 1, 0], x=[1, 2, 3, 4])
    score = result["scores"]["x"]
    assert (score["auc"], score["auc_se"]) == (approx(2 / 3), None)
    assert score["auc_bootstrap_ci"] == [None, None]
    assert "are undefined" in result["notes"][0]


def test_roc_rejects_invalid_cases():
    with pytest.raises(InputError, match="column 'truth': .* both classes, but 3 of 3"):
        compute_summary(truth=[1, 1, 1], x=[1, 2, 3])
    with pytest.raises(InputError, match="no column twice"):
        roc(pd.DataFrame({"truth": [0, 1]}), "truth", "truth")
    with pytest.raises(InputError, match="case 1 is NaN"):
        auc([0, 1], [0, np.nan])
    with pytest.raises(InputError, match="labels must be"):
        auc([1, 2], [0, 1])


def test_roc_command_prints_and_writes(tmp_path, mtdist):
    truth, unusual_name = np.arange(40) % 2, "_$x^$ <b>"
    x, y = np.random.default_rng(4).normal(size=(2, 40)) + truth
    pd.DataFrame({"truth": truth, unusual_name: x, "=y": y}).to_csv(
        table := tmp_path / "a.csv", index=False
    )
    options = ("--label", "truth", "--score", unusual_name, "--score", "=y", "--out", tmp_path)
    assert f"{metrics.roc_auc_score(truth, x):.3f}" in mtdist("roc", table, *options).stdout
    assert (tmp_path / "roc.png").read_bytes().startswith(b"\x89PNG")
    for name in ("roc.svg", "roc_scores.svg"):
        assert "_$x^$ &lt;b&gt;" in (tmp_path / name).read_text()
    assert pd.read_csv(tmp_path / "roc_areas.csv")["score"].tolist() == [unusual_name, "'=y"]
    bands = pd.read_csv(tmp_path / "roc_bands.csv")
    assert bands["tpf"].between(bands["low"], bands["high"]).all()
    assert json.loads((tmp_path / "roc.json").read_text())["positives"] == 20


def test_roc_groups_by_repeated_patient_ids_by_default():
    truth = np.arange(40) % 2
    columns = {"truth": truth, "x": np.random.default_rng(5).normal(truth)}
    patient = np.arange(40) // 4
    default = compute_summary(**columns, patient=patient)
    assert default == compute_summary(group="patient", **columns, patient=patient)
    assert (default["group"], default["groups"]) == ("patient", 10)
    assert compute_summary(group="", **columns, patient=patient)["variance"] == "DeLong"
    assert compute_summary(**columns, patient=np.arange(40))["variance"] == "DeLong"
