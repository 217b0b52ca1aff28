"""Case-adaptive classification.

Speed is measured on synthetic cases with a curved boundary. scikit-learn retrieves, then fits one
weighted logistic regression for each of 250 queries with its fastest solver, and its time is scaled
up. The commands' times are for the whole process.

Accuracy on public tables is the mean test AUC over 40 splits by patient (seeds 0 to 39): 75 + 100
cases to train, as many to test, and the other positives with up to 446 negatives as the library.
k is 100, and alpha is cross-validated on the training cases. The gain over LR-all is given with its
standard error over the splits, which share their cases.
"""

import logging
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

from benchmarks.harness import Row, format_seconds, get_data_directory, time_interleaved
from mtdist import CaseAdaptiveClassifier, CaseLibrary, adapt_experiment, build_library
from mtdist.adaptive.priors import retrieve_cases
from mtdist.storage.tables import read_table


def make_cases(count, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.normal(size=(count, 9))
    logit = features[:, :4] @ [1, -0.7, 0.5, 0.3] + features[:, 4] ** 2 - 1.7
    return features, (rng.logistic(size=count) < logit).astype(int)


def compare_with_scikit_learn():
    from sklearn.linear_model import LogisticRegression
    from sklearn.neighbors import NearestNeighbors

    train, (known, labels), (queries, _) = make_cases(175), make_cases(656, 1), make_cases(5000, 2)

    def run_mtdist():
        model = CaseAdaptiveClassifier(k=100).fit(*train, library=CaseLibrary(known, labels))
        model.decision_function(queries)

    def run_scikit_learn(solver):
        with threadpool_limits(1):  # threads only slow such small fits
            retrieved = NearestNeighbors(n_neighbors=100).fit(known).kneighbors(queries[:250])
            for query, distances, nearest in zip(queries, *retrieved, strict=False):
                model = LogisticRegression(solver=solver)
                model.fit(known[nearest], labels[nearest], 1 + np.exp(-(distances**2) / 9))
                query @ model.coef_[0] + model.intercept_

    run_mtdist()
    solvers = {
        name: lambda name=name: run_scikit_learn(name)
        for name in ("lbfgs", "liblinear", "newton-cholesky")
    }
    times = time_interleaved(5, ours=run_mtdist, **solvers)
    best = min(solvers, key=times.get)
    ratio = times[best] * 20 / times["ours"]
    return Row(
        "5,000 queries, k = 100, 9 features, 656 library cases, retrieval included",
        format_seconds(times["ours"]),
        f"scikit-learn ({best}) {format_seconds(times[best] * 20)}",
        f"{ratio:.0f}x",
        "100x",
        ratio >= 100,
    )


def compare_uniform_with_retrain(training_count, k):
    library, (queries, _) = CaseLibrary(*make_cases(656, 1)), make_cases(5000, 2)
    baseline = CaseAdaptiveClassifier().fit(*make_cases(training_count), library=library).baseline_
    retrieved = retrieve_cases(library, queries, k, None, 1)
    times = time_interleaved(
        uniform=lambda: baseline.compute_scores(retrieved, "uniform"),
        retrain=lambda: baseline.compute_scores(retrieved, "retrain"),
    )
    return Row(
        f"5,000 queries after retrieval, k = {k}, {training_count:,} training cases",
        f"uniform {format_seconds(times['uniform'])}",
        f"our retrain {format_seconds(times['retrain'])}",
        f"{times['retrain'] / times['uniform']:.1f}x",
        "the paper: about 10x at small k",
    )


def time_experiment(*options):
    features, labels = make_cases(5000)
    rows = np.r_[np.flatnonzero(labels)[:360], np.flatnonzero(1 - labels)[:646]]
    with tempfile.TemporaryDirectory() as directory:
        table = Path(directory, "cases.csv")
        pd.DataFrame(features[rows]).add_prefix("f").assign(y=labels[rows]).to_csv(
            table, index=False
        )
        command = [sys.executable, "-m", "mtdist", "adapt", "experiment", table, "--label", "y"]
        command += ["--out", directory, *options]
        times = time_interleaved(
            3, run=lambda: subprocess.run(command, check=True, capture_output=True)
        )
    name = " ".join(["mtdist adapt experiment", *options])
    description = f"`{name}`: 1,006 cases, 65 runs, 2,000 resamples, plots"
    return Row(description, format_seconds(times["run"]), "", "", "15 s", times["run"] <= 15)


def time_wide_prediction():
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(310, 400))).add_prefix("f")
    table = table.assign(y=table["f0"] + rng.normal(size=310) > 0)
    with tempfile.TemporaryDirectory() as directory:
        library, queries = Path(directory, "library"), Path(directory, "queries.csv")
        build_library(library, table[10:], "y")
        table[:10].to_csv(queries, index=False)
        command = [sys.executable, "-m", "mtdist", "adapt", "predict", queries]
        command += ["--library", library]
        times = time_interleaved(
            3, run=lambda: subprocess.run(command, check=True, capture_output=True)
        )
    description = (
        "`mtdist adapt predict`: 10 rows, 300 cases of 400 features, alpha cross-validated"
    )
    return Row(description, format_seconds(times["run"]), "", "", "5 s", times["run"] <= 5)


def measure_accuracy(name, table, label, target=None, **roles):
    settings = {"ks": [100], "priors": ["uniform"], "library_negatives": 446, "resamples": 0}
    results = (adapt_experiment(table, label, seed=seed, **settings, **roles) for seed in range(40))
    areas = np.array([result["auc"].values[:3] for result in results])
    (lr, lr_all, adapted), gains = areas.mean(axis=0), areas[:, 2] - areas[:, 1]
    return Row(
        f"AUC on {name}",
        f"uniform {adapted:.3f}",
        f"LR {lr:.3f}, LR-all {lr_all:.3f}",
        f"{gains.mean():+.3f} ± {gains.std(ddof=1) / np.sqrt(len(gains)):.3f}",
        f"{target:+}" if target else "",
        bool(gains.mean() >= target) if target else None,
    )


def measure_public_tables():
    tables = get_data_directory() / "tables"
    yield measure_accuracy(
        "Woods's mammography", read_table(tables / "woods_mammography.csv"), "7", 0.015
    )
    masses = read_table(tables / "mammographic_masses.csv")
    yield measure_accuracy(
        "UCI's mammographic masses, without BI-RADS", masses, "Severity", ignore=["BI-Rads"]
    )
    parts = [read_table(path) for path in sorted(tables.glob("calc_case_description_*.csv"))]
    yield measure_accuracy(
        "CBIS-DDSM's calcifications: type, distribution, density and subtlety",
        pd.concat(parts),
        "pathology",
        positive="MALIGNANT",
        negative=["BENIGN", "BENIGN_WITHOUT_CALLBACK"],
        features=["calc type", "calc distribution", "breast density", "subtlety"],
    )


def measure():
    logging.getLogger("mtdist").setLevel(logging.ERROR)
    yield compare_with_scikit_learn()
    for training_count, k in ((175, 6), (175, 100), (2000, 6)):
        yield compare_uniform_with_retrain(training_count, k)
    yield time_experiment()
    yield time_experiment("--workers", "2")
    yield time_wide_prediction()
    yield from measure_public_tables()
