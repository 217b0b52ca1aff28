"""How often the 95% intervals hold the truth: `python -m benchmarks.coverage`.

Half of the patients have lesions, 2.5 each on average, whose scores correlate at 0.5. Every patient
has false marks, 8 on average and overdispersed, whose scores correlate at 0.3. All scores are
normal with unit variance, so the true areas and sensitivities are known exactly. A second detector
sees the same cases, with scores that correlate with the first's at 0.7, and is as good.

In the patient-level simulation each patient has one such score per detector, and a tenth of the
exams are inadequate.
"""

import numpy as np
import pandas as pd
from scipy.special import ndtr, ndtri

from mtdist.evaluation import auc_covariance, intervals
from mtdist.evaluation.froc_data import FrocData, FrocStatistic
from mtdist.evaluation.patient_level import PatientStatistic, compare_patients, summarize_patients
from mtdist.evaluation.resampling import compute_observed_metrics, compute_resampled_metrics
from mtdist.evaluation.roc_statistic import AUC, AZ, RocStatistic

FALSE_MARKS, RATES = 8, np.array([0.5, 2])


def simulate_cases(rng, patients):
    """Return each case's label and patient, and the two detectors' noise (cases, 2)."""
    lesions = np.where(rng.random(patients) < 0.5, 1 + rng.poisson(1.5, patients), 0)
    false = rng.poisson(FALSE_MARKS * rng.gamma(3, 1 / 3, patients))
    cluster = np.repeat(np.arange(2 * patients), np.concatenate([lesions, false]))
    label = cluster < patients
    correlation = np.where(label, 0.5, 0.3)[:, None]
    noise = np.sqrt(correlation) * rng.normal(size=(2 * patients, 2))[cluster]
    noise += np.sqrt(1 - correlation) * rng.normal(size=noise.shape)
    return label, cluster % patients, noise @ np.linalg.cholesky([[1, 0.7], [0.7, 1]]).T


def make_froc_statistic(label, patient, score, patients):
    def make_table(rows):
        order = np.flatnonzero(rows)[np.argsort(-score[rows])]
        return pd.DataFrame({"patient": patient[order], "score": score[order], "marked": True})

    units = {("polyp", "all"): make_table(label)}
    return FrocStatistic(
        FrocData(None, make_table(~label), np.ones(patients, int), units, None), RATES
    )


def compute_intervals(seed, patients, separation, resamples, binormal):
    """Yield each interval's name, its ends, and the true value."""
    label, patient, noise = simulate_cases(np.random.default_rng([patients, seed]), patients)
    scores, positive_count = noise + separation * label[:, None], len(np.unique(patient[label]))

    def compute_metrics(statistic):
        return compute_observed_metrics(statistic), compute_resampled_metrics(
            statistic, seed, (0, resamples)
        )

    def compare_detectors(name, first, second):
        interval = intervals.compute_paired_test(
            first[0] - second[0], first[1] - second[1], positive_count
        )
        return f"paired difference in {name}", interval[:2], 0

    area = ndtr(separation / np.sqrt(2))
    roc = [
        compute_metrics(RocStatistic(label, scores[:, k], patient, binormal and not k))
        for k in (0, 1)
    ]
    for name, metric in [("AUC", AUC), ("binormal Az", AZ)][: 1 + binormal]:
        value, samples = (part[..., 0, metric] for part in roc[0])
        yield name, intervals.compute_auc_interval(value, samples, positive_count), area
    yield compare_detectors("AUC", *([part[..., 0, AUC] for part in each] for each in roc))

    froc = [
        compute_metrics(make_froc_statistic(label, patient, column, patients))
        for column in scores.T
    ]
    values, samples = froc[0]
    for point, rate in enumerate(RATES):
        interval = intervals.compute_proportion_interval(
            values[0, point], samples[:, 0, point], positive_count, label.sum()
        )
        sensitivity = ndtr(separation - ndtri(1 - rate / FALSE_MARKS))
        yield f"sensitivity at {rate:g} false marks per scan", interval, sensitivity
    yield compare_detectors(
        "sensitivity at 0.5", *([part[..., 0, 0] for part in each] for each in froc)
    )
    interval = intervals.compute_rate_interval(values[1, -1], samples[:, 1, -1], patients, patients)
    yield "false marks per scan", interval, FALSE_MARKS

    yield "AUC, plain percentiles", np.quantile(roc[0][1][:, 0, AUC], [0.025, 0.975]), area
    (value,), ((variance,),) = auc_covariance(label, scores[:, 0], patient)
    yield (
        "AUC by Obuchowski's variance",
        intervals.compute_logit_interval(value, variance**0.5, positive_count),
        area,
    )
    for name, groups in (("Obuchowski, normal", patient), ("DeLong, ignoring patients", None)):
        (value,), ((variance,),) = auc_covariance(label, scores[:, 0], groups)
        yield f"AUC, {name}", value + np.array([-1, 1]) * intervals.Z * variance**0.5, area


def measure_coverage(studies, patients, separation, resamples=200, binormal=False):
    """Return the fraction of studies whose interval held the true value; no interval is a miss."""
    is_covered = [
        {
            name: bool(low <= true <= high)
            for name, (low, high), true in compute_intervals(
                seed, patients, separation, resamples, binormal
            )
        }
        for seed in range(studies)
    ]
    return pd.DataFrame(is_covered).mean()


def measure_patient_coverage(studies, patients, prevalence, resamples=200):
    """Return the fraction of studies whose patient-level interval held the true value."""
    separation, threshold, adequate_fraction = 2.2, 1.1, 0.9
    true_rate, false_rate = ndtr(separation - threshold), ndtr(-threshold)
    called = prevalence * true_rate + (1 - prevalence) * false_rate
    expected = {
        "sensitivity": true_rate,
        "specificity": adequate_fraction * (1 - false_rate),
        "ppv": prevalence * true_rate / called,
        "npv": (1 - prevalence) * (1 - false_rate) / (1 - called),
        "auc": adequate_fraction * ndtr(separation / np.sqrt(2)),
    }
    rows = []
    for seed in range(studies):
        rng = np.random.default_rng([patients, seed])
        is_positive = rng.random(patients) < prevalence
        noise = rng.multivariate_normal([0, 0], [[1, 0.7], [0.7, 1]], patients).T
        columns = {"is_positive": is_positive, "is_matched": False}
        columns["is_adequate"] = rng.random(patients) < adequate_fraction
        statistics = [
            PatientStatistic(
                pd.DataFrame(columns | {"score": score, "is_called": score > threshold})
            )
            for score in noise + separation * is_positive
        ]
        observed = [compute_observed_metrics(statistic) for statistic in statistics]
        samples = [
            compute_resampled_metrics(statistic, seed, (0, resamples)) for statistic in statistics
        ]
        summary = summarize_patients(statistics[0], observed[0], samples[0])
        comparison = compare_patients(statistics, observed, samples)
        row = {}
        for name, value in expected.items():
            low, high = summary[f"{name}_ci"]
            row[name] = low <= value <= high
            low, high = comparison[f"{name}_ci"]
            row[f"paired difference in {name}"] = low <= 0 <= high
        rows.append(row)
    return pd.DataFrame(rows).astype(bool).mean()


if __name__ == "__main__":
    patient_table = pd.DataFrame(
        {
            f"{patients} patients, {prevalence:.0%} positive": measure_patient_coverage(
                2000, patients, prevalence
            )
            for patients, prevalence in [(345, 0.1), (345, 0.3), (60, 0.5)]
        }
    )
    print((100 * patient_table).to_string(float_format="{:.1f}".format))
    designs = [(100, 1.5), (100, 2.5), (30, 1.5)]
    table = pd.DataFrame(
        {
            f"{patients} patients, AUC {ndtr(separation / np.sqrt(2)):.2f}": measure_coverage(
                2000, patients, separation, binormal=True
            )
            for patients, separation in designs
        }
    )
    print((100 * table).to_string(float_format="{:.1f}".format))
