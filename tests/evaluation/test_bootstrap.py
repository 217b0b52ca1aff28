import numpy as np
import pandas as pd
import pytest
from pytest import approx
from scipy import stats
from sklearn.metrics import roc_auc_score
from statsmodels.stats.proportion import proportion_confint

from benchmarks.coverage import measure_coverage
from mtdist import InputError, evaluate, roc
from mtdist._numeric.threads import limit_threads
from mtdist.evaluation import false_positives_removed, intervals, roc_curve
from mtdist.evaluation.binormal import fit_binormal
from mtdist.evaluation.resampling import (
    compute_observed_metrics,
    compute_resampled_metrics,
    draw_counts,
)
from mtdist.evaluation.roc_statistic import AZ, RocStatistic
from mtdist.execution.cluster import Cluster
from mtdist.pipeline.bootstrap import bootstrap_areas


def make_cases(count, patients):
    random = np.random.default_rng(count)
    labels = np.arange(count) % 3 == 0
    scores = random.normal(size=(count, 2)) + 1.5 * labels[:, None]
    return labels, scores, np.arange(count) * patients // count


def test_roc_statistic_equals_repeated_rows():
    labels, scores, patient = make_cases(24, 8)
    scores, fpf = scores[:, 0].round(1), [0.01, 0.29, 0.77]
    statistic = RocStatistic(labels, scores, patient, binormal=True, fpf=fpf)
    metrics = compute_resampled_metrics(statistic, 5, (0, 60))[:, 0]
    for counts, actual in zip(
        next(draw_counts(statistic.class_flags, 5, (0, 60))), metrics, strict=True
    ):
        rows = np.repeat(np.arange(24), counts[patient])
        drawn = labels[rows], scores[rows]
        area, fit, curve = roc_auc_score(*drawn), fit_binormal(*drawn), roc_curve(*drawn)
        tpf = np.interp(fpf, [0, *curve["fpf"]], [0, *curve["tpf"]])
        az = area if fit.problem else fit.az
        assert actual == approx(
            [area, false_positives_removed(*drawn), az, int(fit.problem != ""), *tpf]
        )
    assert 0 < metrics[:, 3].sum() < 60


def test_roc_statistic_merged_runs_preserve_az():
    labels, scores, _ = make_cases(30_000, 1)
    fit = fit_binormal(labels, scores[:, 0])
    joined = compute_observed_metrics(RocStatistic(labels, scores[:, 0], binormal=True))[0, AZ]
    assert 0 < abs(joined - fit.az) < 0.02 * fit.az_se


def test_draw_counts_is_uniform_with_both_classes():
    counts = np.concatenate(list(draw_counts(np.zeros(50, np.uint8), 0, (0, 2000))))
    assert (counts.sum(1) == 50).all() and len(np.unique(counts, axis=0)) == 2000
    assert stats.chisquare(counts.sum(0)).pvalue > 0.01
    assert counts.var() == approx(49 / 50, rel=0.02)
    counts = np.concatenate(list(draw_counts(np.array([1, 2, 2, 2], np.uint8), 0, (0, 500))))
    assert len(counts) == 500 and set(counts[:, 0]) == {1, 2, 3}


def test_resampled_metrics_depend_on_seed_and_index():
    statistic = RocStatistic(*make_cases(90, 30))
    all_resamples = compute_resampled_metrics(statistic, 7, (0, 400))
    assert np.array_equal(
        compute_resampled_metrics(statistic, 7, (133, 301)), all_resamples[133:301]
    )
    assert not np.array_equal(compute_resampled_metrics(statistic, 8, (0, 400)), all_resamples)


def test_bootstrap_is_independent_of_worker_count(data, client):
    labels, scores, patient = make_cases(300, 100)
    table = pd.DataFrame(scores, columns=["x", "y"]).assign(truth=labels, patient=patient)
    files = [data / "froc" / f"{name}.csv" for name in ("marks", "truth", "scans")]

    def compute_summaries(client):
        options = {"resamples": 700, "seed": 3, "client": client}
        tables = (
            roc(table, "truth", ["x", "y"], group="patient", **options),
            evaluate(*files, **options),
        )
        return [result.attrs["summary"] for result in tables]

    expected = compute_summaries(None)
    with limit_threads(1):
        assert compute_summaries(None) == expected
    with Cluster(workers=1) as cluster:
        assert compute_summaries(cluster) == expected
        assert cluster.started
    assert compute_summaries(client) == expected


def test_bootstrap_does_not_start_default_cluster():
    with Cluster() as cluster:
        assert bootstrap_areas(*make_cases(90, 30), client=cluster).shape == (2000, 2)
        assert not cluster.started


@pytest.mark.parametrize("options", [{"resamples": -1}, {"resamples": 10**9}, {"seed": -1}])
def test_bootstrap_rejects_invalid_parameters(options):
    with pytest.raises(InputError, match=f"`{next(iter(options))}` must be"):
        bootstrap_areas(*make_cases(9, 3), **options)


@pytest.mark.parametrize("hit_count", [0, 1, 17, 40])
def test_proportion_interval_equals_wilson(hit_count):
    samples = np.random.default_rng(0).binomial(40, hit_count / 40, 20_000) / 40
    actual = intervals.compute_proportion_interval(hit_count / 40, samples, 40, 40)
    assert actual == approx(proportion_confint(hit_count, 40, method="wilson"), abs=0.003)


def test_proportion_interval_is_never_narrower_than_wilson():
    samples = np.random.default_rng(0).choice([4 / 9, 9 / 19, 5 / 10], 2000, p=[0.25, 0.5, 0.25])
    wilson = proportion_confint(9, 19, method="wilson")
    assert intervals.compute_proportion_interval(9 / 19, samples, 2, 19) == approx(wilson)
    assert intervals.compute_paired_test(0.1, 10 * samples, 2)[:2] == (-1, 1)


def test_paired_test_equals_student_test():
    random = np.random.default_rng(0)
    differences = random.normal(0.5, 1, 15)
    samples = random.choice(differences, (50_000, 15)).mean(1)
    test = stats.ttest_1samp(differences, 0)
    actual = intervals.compute_paired_test(differences.mean(), samples, 15, np.inf)
    assert actual == approx((*test.confidence_interval(), test.pvalue), abs=0.005)


def test_intervals_cover_93_to_97_percent():
    coverages = measure_coverage(studies=1000, patients=100, separation=1.5)
    actual = coverages[~coverages.index.str.startswith("AUC, ")]
    assert len(actual) == 7 and actual.between(0.93, 0.97).all(), coverages
    assert coverages["AUC, DeLong, ignoring patients"] < 0.85  # so the correlation is strong enough


@pytest.mark.parametrize("rate", [0, 2])
def test_rate_interval_is_poisson_without_variance(rate):
    low, high = intervals.compute_rate_interval(rate, np.full(50, float(rate)), 5, 5)
    assert 5 * low == approx(stats.chi2.ppf(0.025, 10 * rate) / 2 if rate else 0)
    assert 5 * high == approx(stats.chi2.ppf(0.975, 10 * rate + 2) / 2)
