"""Evaluation.

ROC rows use seeded normal scores, a third of them positive. The peers draw their own resamples, and
the vectorized one computes the area from ranks. The binormal peer maximizes the same likelihood by
SciPy's L-BFGS-B and an analytic gradient. The large FROC row runs the real command on CSV files, in
a process of its own whose peak memory is read from the system. The small one uses the outside FROC
data, beside a loop that resamples scans and calls `roc_curve`, as the LUNA16 script does.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv
from scipy import optimize, stats
from scipy.special import ndtr
from sklearn.metrics import roc_auc_score, roc_curve

from benchmarks.harness import Row, format_seconds, get_data_directory, time_interleaved
from mtdist.evaluation import match_marks
from mtdist.evaluation.binormal import fit_binormal, merge_runs
from mtdist.evaluation.roc import count_by_score
from mtdist.execution.cluster import Cluster
from mtdist.pipeline.bootstrap import bootstrap_areas
from mtdist.pipeline.evaluation.evaluate import RATES, evaluate
from mtdist.storage.tables import read_findings, read_scans, read_truth


def make_cases(count):
    labels = np.arange(count) % 3 == 0
    return labels, np.random.default_rng(count).normal(size=count) + 1.3 * labels


def bootstrap_with_sklearn(labels, scores, resamples):
    drawn = np.random.default_rng(0).integers(len(labels), size=(resamples, len(labels)))
    return [roc_auc_score(labels[rows], scores[rows]) for rows in drawn]


def bootstrap_with_scipy(labels, scores, resamples):
    def compute_area(positives, negatives, axis):
        m, n = positives.shape[axis], negatives.shape[axis]
        ranks = stats.rankdata(np.concatenate([positives, negatives], axis), axis=axis)
        return (ranks[..., :m].sum(axis) - m * (m + 1) / 2) / (m * n)

    classes = scores[labels], scores[~labels]
    return stats.bootstrap(classes, compute_area, n_resamples=resamples, method="percentile", rng=0)


def fit_with_scipy(labels, scores):
    counts = merge_runs(count_by_score(labels, scores)[2])[0]

    def compute_loss(theta):
        a, b, gaps = theta[0], theta[1], np.exp(theta[3:])
        cutoffs = theta[2] + np.concatenate([[0], gaps.cumsum()])
        edges = np.array([cutoffs, b * cutoffs - a])
        probabilities = np.diff(ndtr(edges), prepend=0, append=1).clip(1e-300)
        slope = -np.diff(counts / probabilities) * np.exp(-(edges**2) / 2) / np.sqrt(2 * np.pi)
        onward = (slope[0] + b * slope[1])[::-1].cumsum()[::-1]
        gradient = [[-slope[1].sum(), slope[1] @ cutoffs, onward[0]], onward[1:] * gaps]
        return -(counts * np.log(probabilities)).sum(), -np.concatenate(gradient)

    cutoffs = stats.norm.ppf(counts.sum(0).cumsum()[:-1] / counts.sum())
    start = np.concatenate([[1, 1, cutoffs[0]], np.log(np.diff(cutoffs))])
    a, b = optimize.minimize(compute_loss, start, jac=True, method="L-BFGS-B").x[:2]
    return ndtr(a / np.hypot(1, b))


def make_ratio_row(work, ours, peer_name, peer, target=2):
    result = f"{peer / ours:.1f}x"
    return Row(
        work,
        format_seconds(ours),
        f"{peer_name}: {format_seconds(peer)}",
        result,
        f"{target}x",
        peer >= target * ours,
    )


def measure_areas():
    labels, scores = make_cases(510)
    bootstrap_areas(labels, scores, binormal=True)
    work = "2,000 bootstrap AUCs, 510 cases"
    times = time_interleaved(
        9,
        ours=lambda: bootstrap_areas(labels, scores),
        scipy=lambda: bootstrap_with_scipy(labels, scores, 2000),
    )
    loop = time_interleaved(1, loop=lambda: bootstrap_with_sklearn(labels, scores, 2000))["loop"]
    yield make_ratio_row(work, times["ours"], "`roc_auc_score` loop", loop, 50)
    yield make_ratio_row(
        work, times["ours"], "vectorized `scipy.stats.bootstrap`", times["scipy"], 5
    )
    refits = time_interleaved(ours=lambda: bootstrap_areas(labels, scores, binormal=True))["ours"]
    yield Row(
        "2,000 binormal refits, 510 cases",
        format_seconds(refits),
        "",
        format_seconds(refits),
        "2 s",
        refits <= 2,
    )
    assert abs(fit_with_scipy(labels, scores) - fit_binormal(labels, scores).az) < 1e-3
    times = time_interleaved(
        ours=lambda: fit_binormal(labels, scores), peer=lambda: fit_with_scipy(labels, scores)
    )
    yield make_ratio_row("one binormal fit, 510 cases", times["ours"], "L-BFGS-B", times["peer"])

    labels, scores = make_cases(50_000)
    times = time_interleaved(
        3,
        ours=lambda: bootstrap_areas(labels, scores, resamples=200),
        scipy=lambda: bootstrap_with_scipy(labels, scores, 200),
    )
    work = "200 bootstrap AUCs, 50,000 cases"
    yield make_ratio_row(work, times["ours"], "vectorized `scipy.stats.bootstrap`", times["scipy"])


def bootstrap_like_luna16(files, resamples):
    marks, truth, scans = read_findings(files[0]), read_truth(files[1]), read_scans(files[2])
    matches = match_marks(marks, truth, 0, 0)
    score = np.concatenate(
        [matches.best_scores(marks["score"]).clip(-1), marks["score"][matches.false]]
    )
    scan = np.concatenate([truth["scan_id"], marks["scan_id"][matches.false]])
    rows_of = [np.flatnonzero(scan == scan_id) for scan_id in scans["scan_id"]]
    for drawn in np.random.default_rng(0).integers(len(scans), size=(resamples, len(scans))):
        rows = np.concatenate([rows_of[index] for index in drawn])
        fpf, tpf, _ = roc_curve(rows < len(truth), score[rows])
        np.interp(RATES, fpf * np.sum(rows >= len(truth)) / len(scans), tpf)


def write_screening_study(directory, scans=100_000, marks=3_000_000):
    """Write two scans per patient. Every other patient has a polyp, marked in 80% of views."""
    random = np.random.default_rng(0)
    ids = pa.array([f"1.3.6.1.4.1.9328.50.4.{scan}" for scan in range(scans)])
    positive_scans = np.flatnonzero(np.arange(scans) % 4 < 2)
    centers = random.uniform(-200, 200, (len(positive_scans), 3)).round(2)
    scan = random.integers(scans, size=marks)
    points, score = random.uniform(-200, 200, (marks, 3)).round(2), random.normal(size=marks)
    hit = np.flatnonzero(random.random(len(positive_scans)) < 0.8)
    scan[hit], points[hit], score[hit] = positive_scans[hit], centers[hit], score[hit] + 2.5

    def make_position_columns(array):
        return dict(zip(("x_mm", "y_mm", "z_mm"), array.T, strict=True))

    sizes = np.repeat(random.uniform(5, 15, len(positive_scans) // 2), 2).round(1)
    tables = {
        "marks": {"scan_id": ids.take(scan), **make_position_columns(points), "score": score},
        "truth": {
            "scan_id": ids.take(positive_scans),
            **make_position_columns(centers),
            "diameter_mm": sizes,
            "lesion_id": positive_scans // 2,
        },
        "scans": {"scan_id": ids, "patient_id": np.arange(scans) // 2},
    }
    for name, columns in tables.items():
        pyarrow.csv.write_csv(pa.table(columns), directory / f"{name}.csv")
    return [directory / f"{name}.csv" for name in tables]


def run_command(*arguments):
    """Return the seconds, the peak memory in GB, and the JSON of `mtdist`."""
    with tempfile.TemporaryFile() as output:
        start = time.perf_counter()
        line = [sys.executable, "-m", "mtdist", *map(str, arguments), "--json"]
        process = subprocess.Popen(line, stdout=output, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
        elapsed, process.returncode = time.perf_counter() - start, status
        assert status == 0
        output.seek(0)
        return elapsed, usage.ru_maxrss * 1024 / 1e9, json.load(output)


def measure_froc():
    files = [get_data_directory() / "froc" / f"{name}.csv" for name in ("marks", "truth", "scans")]
    evaluate(*files)
    times = time_interleaved(
        2,
        ours=lambda: evaluate(*files, min_diameter_mm=0, min_radius_mm=0),
        peer=lambda: bootstrap_like_luna16(files, 2000),
    )
    work = "FROC, 2,000 resamples, 200 scans"
    yield make_ratio_row(
        f"{work} (16 curves against the peer's one)", times["ours"], "loop", times["peer"]
    )
    small = run_command("evaluate", files[0], "--truth", files[1], "--scans", files[2])[0]
    yield Row(f"`mtdist evaluate`: {work}", format_seconds(small))
    scores = [part for name in ("wfns", "s100b", "ndka") for part in ("--score", name)]
    small = run_command(
        "roc", get_data_directory() / "roc" / "asah.csv", "--label", "truth", *scores
    )[0]
    yield Row("`mtdist roc`: 3 scores, 113 cases, every test", format_seconds(small))


def measure_screening():
    with tempfile.TemporaryDirectory() as directory:
        files = write_screening_study(Path(directory))
        elapsed, memory, result = run_command(
            "evaluate", files[0], "--truth", files[1], "--scans", files[2]
        )
        assert result["scans"] == 100_000
        work = "FROC, 2,000 resamples, 100,000 scans, 3 million marks"
        measured = f"{format_seconds(elapsed)}, {memory:.2f} GB"
        yield Row(
            f"`mtdist evaluate`: {work}",
            measured,
            "",
            measured,
            "60 s, 2 GB",
            elapsed <= 60 and memory <= 2,
        )
        with Cluster(workers=2) as cluster:
            cluster.warm_up("mtdist.evaluation.froc_data")
            start = time.perf_counter()
            sharded = evaluate(*files, client=cluster)
            elapsed = time.perf_counter() - start
        same = pd.DataFrame(result["estimates"])["low"].equals(sharded["low"])
        yield Row(
            "the same from Python on 2 Dask workers, with their start",
            format_seconds(elapsed),
            result=f"{format_seconds(elapsed)}, {'identical' if same else 'different'}",
            target="60 s, identical",
            met=elapsed <= 60 and same,
        )


def measure():
    # A child's peak memory is never reported as less than its parent's, so this goes first.
    yield from measure_screening()
    yield from measure_froc()
    yield from measure_areas()
