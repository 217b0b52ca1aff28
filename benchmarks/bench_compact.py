"""The compact model on a million patches.

It is trained on wall-aligned cubes of 10 phantoms, with augmented copies, on a new cluster of one
worker per core. The time covers extracting the cubes from the cohort, selecting the centers, the
sums and the solution. The paper-size SVR is trained on 10 + 10 representative cubes of the same
patients. Both then score every candidate of 4 other phantoms, and of the real scan with implanted
polyps.
"""

import resource
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.metrics import roc_auc_score

import mtdist
from benchmarks.ct_patches import read_real_scan
from benchmarks.harness import Row, format_seconds, get_data_directory, time_interleaved
from mtdist import colon, simulate
from mtdist.execution.cluster import Cluster
from mtdist.execution.executor import make_executor
from mtdist.massive import make_recipe, patches
from mtdist.massive.cross_validation import FULL_FIT, CrossValidation, Examples
from mtdist.massive.fitting import FitTask, fit_classifiers
from mtdist.massive.labels import NEITHER, label_candidates
from mtdist.pipeline.cohort_cubes import CohortCubes
from mtdist.pipeline.labelled import label_cohort
from mtdist.regression import CompactKernelRegressor
from mtdist.schema import POSITION_COLUMNS

SPEC = colon.CubeSpec()


def make_labeled_phantoms(directory):
    scans, cohort = directory / "scans", directory / "cohort"
    with Cluster() as cluster:
        mtdist.simulate_phantoms(
            scans, 14, size="compact", polyps=12, positions=["supine"], client=cluster
        )
        mtdist.ingest(scans, cohort, cluster, manifest=scans / "manifest.csv")
        mtdist.detect(cohort, cluster)
    listed = pd.read_csv(scans / "scans.csv")
    return [label_cohort(cohort, scans / "truth.csv", part) for part in (listed[:10], listed[10:])]


def make_implanted_cubes():
    known = pd.read_csv(get_data_directory() / "ct" / "tcia_ctc_0518_truth.csv")
    scan = simulate.implant(
        read_real_scan(), 30, seed=0, avoid_mm=known[POSITION_COLUMNS].to_numpy()
    )
    table = colon.detect(scan.volume).candidates.assign(scan_id="")
    labels, _ = label_candidates(table, pd.concat([scan.truth, known]).assign(scan_id=""))
    return colon.cut_cubes(scan.volume, table[labels != NEITHER], SPEC), labels[labels != NEITHER]


def get_peak_bytes():
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def fit_compact(training):
    labels = training.table["label"].to_numpy()
    copies = -(-1_000_000 // (512 * len(labels)))
    fit_task = FitTask(
        mtdist.MassiveTrainingClassifier(CompactKernelRegressor()),
        CohortCubes.of(training).seen_as(SPEC, copies),
        Examples(np.arange(len(labels)), np.arange(0)),
    )
    start = time.perf_counter()
    with Cluster() as cluster:
        client = cluster.client
        (model,) = fit_classifiers([fit_task], labels, 0, make_executor(client).map_tasks)
        seconds, peak = time.perf_counter() - start, max(client.run(get_peak_bytes).values())
    return model, Row(
        f"fit to {512 * copies * len(labels):,} patches, starting the cluster included",
        f"{format_seconds(seconds)}, {peak / 1e9:.2f} GB per worker",
        target="60 s, 2 GB",
        met=seconds <= 60 and peak <= 2e9,
    )


def measure():
    from sklearnex.svm import SVR

    with tempfile.TemporaryDirectory() as directory:
        training, testing = make_labeled_phantoms(Path(directory))
        compact, row = fit_compact(training)
        yield row
        table, recipe = training.table, make_recipe("svr", "paper")
        rows = CrossValidation(recipe, table, table["label"], table["patient_id"]).select_examples(
            FULL_FIT, recipe
        )
        examples = (
            np.asarray(CohortCubes.of(training)[rows.rows, :])[:, 0],
            table["label"][rows.rows],
        )
        tests = {"phantoms": (np.asarray(CohortCubes.of(testing))[:, 0], testing.table["label"])}
    tests["real scan with implants"] = make_implanted_cubes()

    svr = mtdist.MassiveTrainingClassifier().fit(*examples)
    for name, (cubes, labels) in tests.items():
        ours, svr_auc = (
            roc_auc_score(labels, model.decision_function(cubes)) for model in (compact, svr)
        )
        yield Row(
            f"held-out AUC, {name}: {labels.sum()} polyps in {len(labels)} candidates",
            f"{ours:.3f}",
            f"paper-size SVR {svr_auc:.3f}",
            f"{ours - svr_auc:+.3f}",
            "no lower",
            ours >= svr_auc,
        )

    peer = SVR(gamma=1 / (2 * 1.2**2)).fit(*svr.extract_samples(*examples))
    centers, ball = patches.compute_patch_indices(cubes.shape[1:], 3.4, 21, 1)
    X = cubes[0].take(centers[:, None] + ball)
    times = time_interleaved(
        15, ours=lambda: compact.decision_function(cubes[:1]), peer=lambda: peer.predict(X)
    )
    ratio = times["peer"] / times["ours"]
    yield Row(
        f"one candidate, 9,261 patches: {len(compact.regressor_.centers_)} centers",
        format_seconds(times["ours"]),
        f"intelex, {len(peer.support_):,} support vectors: {format_seconds(times['peer'])}",
        f"{ratio:.1f}x",
        "10x",
        ratio >= 10,
    )
