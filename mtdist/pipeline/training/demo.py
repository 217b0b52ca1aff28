"""`mtdist demo`: simulate patients, train on some, and find the polyps of the others."""

import logging
import os
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from mtdist.evaluation import match_marks
from mtdist.evaluation.estimates import ALL_MARKS, MARKED
from mtdist.execution.executor import ClientLike, Executor, make_executor
from mtdist.massive.threshold import compute_sensitivity_threshold
from mtdist.pipeline.cohort.run import detect, ingest, run
from mtdist.pipeline.evaluation.evaluate import evaluate
from mtdist.pipeline.evaluation.results import attach_summary
from mtdist.pipeline.simulate import simulate_phantoms
from mtdist.pipeline.training.demo_files import track_demo_outputs
from mtdist.pipeline.training.train import train
from mtdist.report.sheet import write_findings_png
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.tables import read_truth

log = logging.getLogger("mtdist")

SUBDIRECTORIES = ("training-scans", "training-cohort", "scans", "cohort", "evaluation")
OUTPUT_NAMES = [*SUBDIRECTORIES, "model.mtdist", "findings.png"]
PHANTOMS: dict = {
    "size": "compact",
    "kinds": ("sessile", "stalked", "lobulated"),
    "diameters_mm": (6, 20),
}
TRAINING: dict = {"patients": 8, "seed": 1, "polyps": 14, "positions": ["supine"]}
TESTING: dict = {"patients": 3, "seed": 101, "polyps": 5}
# Fewer folds than the default, for speed.
SETTINGS = {"folds": 3}
STEPS = {
    "all candidates": ("first", ALL_MARKS),
    "before massive training": ("second", MARKED),
    "after massive training": ("first", MARKED),
}


def demo(
    directory: str | os.PathLike[str] = "mtdist-demo", client: ClientLike = None
) -> pd.DataFrame:
    """Train a model on phantoms, and evaluate it on other phantoms.

    Parameters
    ----------
    directory : path-like, default "mtdist-demo"
        A new or empty directory, or that of an earlier demo, whose unmodified files are replaced.
    client : Cluster or distributed.Client, optional
        Where the tasks run. The default is this process.

    Returns
    -------
    pandas.DataFrame
        The polyps `found` and the `false_marks`, before and after massive training.

    Raises
    ------
    InputError
        If `directory` is not usable, or a file that the demo did not write would be deleted.
    """
    with track_demo_outputs(Path(directory), OUTPUT_NAMES):
        return _run_demo(Path(directory), make_executor(client))


def _run_demo(directory: Path, executor: Executor) -> pd.DataFrame:
    training_scans, training_cohort, scans, cohort, evaluation = (
        directory / name for name in SUBDIRECTORIES
    )
    model = directory / "model.mtdist"

    log.info("1/4 Simulating patients")
    simulate_phantoms(training_scans, client=executor, **PHANTOMS | TRAINING)
    simulate_phantoms(scans, client=executor, **PHANTOMS | TESTING)

    log.info("2/4 Searching the training patients")
    ingest(training_scans, training_cohort, executor, manifest=training_scans / "manifest.csv")
    detect(training_cohort, executor)

    log.info("3/4 Training")
    tables = training_scans / "truth.csv", training_scans / "scans.csv"
    held_out = train(training_cohort, *tables, model, settings=SETTINGS, client=executor)
    trained = held_out.attrs["summary"]

    log.info("4/4 Running on the other patients")
    statuses = run(scans, cohort, model, executor, manifest=scans / "manifest.csv")
    results, truth = Cohort(cohort), read_truth(scans / "truth.csv")
    searched = statuses.loc[statuses["stage"] == "score", "scan_id"]
    after = pd.concat(
        [results.scored(scan_id).assign(scan_id=scan_id) for scan_id in searched], ignore_index=True
    )
    # The discriminant's threshold gives the same held-out sensitivity as the whole model's.
    polyps = held_out[held_out["label"] == 1]
    qda_threshold = compute_sensitivity_threshold(
        polyps["qda_score"].to_numpy(), polyps["marked"].mean()
    )
    before = after.assign(score=after["qda_score"], marked=after["qda_score"] >= qda_threshold)
    tables = scans / "truth.csv", scans / "scans.csv"
    estimates = evaluate(cohort, *tables, compare=before, out=evaluation)

    top = after.nlargest(6, "score")
    top["caption"] = np.where(match_marks(top, truth).false, "false mark", "polyp")
    write_findings_png(directory / "findings.png", top, results.volume)

    steps = pd.DataFrame(
        _summarize_step(estimates, name, *selection) for name, selection in STEPS.items()
    )
    counts = {key: estimates.attrs["summary"][key] for key in ("scans", "lesions")}
    return attach_summary(steps, {"model": trained["description"], **counts, "steps": steps})


def _summarize_step(
    estimates: pd.DataFrame, name: str, findings: str, operating_point: str
) -> dict[str, Any]:
    rows = estimates[(estimates["findings"] == findings) & (estimates["at"] == operating_point)]
    counts = rows[rows["size"] == "all"].set_index(["measure", "by"])["count"]
    found, false_marks = counts["sensitivity", "polyp"], counts["false_marks_per_scan", "scan"]
    return {"step": name, "found": int(found), "false_marks": int(false_marks)}
