"""Fine-tuning on a simulated site.

The site's compact phantoms have slices of about 3 mm, an edge-enhancing kernel, noise of 45 HU,
and three kinds of mimics that the starter was not trained on. All figures are for the other
phantoms' own polyps of 6 mm or more that are not flat, and never for implants.
"""

from itertools import combinations

import numpy as np
import pandas as pd

from benchmarks.harness import Row
from benchmarks.marking import Marks
from benchmarks.simulated_site import POSITIONS, simulate_site_scan
from mtdist import load_model
from mtdist._numeric.threads import map_threads
from mtdist.colon import detect
from mtdist.massive.labels import MIN_DIAMETER_MM, NEITHER, NON_POLYP, label_candidates
from mtdist.massive.tuning import tune_detector
from mtdist.pipeline.training.tuning_examples import (
    TuningExamples,
    add_implants,
    concatenate_examples,
)

# The seed, position and polyp count of each scan.
UNLABELED_SCANS = [(700_000 + n, POSITIONS[n % 2], 0 if n % 10 else 3) for n in range(20)]
LABELED_SCANS = [(710_000 + n, position, 4) for n in range(5) for position in POSITIONS]
TEST_SCANS = [(720_000 + n, POSITIONS[n % 2], 10) for n in range(7)]


def search_scan(scan):
    """Return a scan's examples and its truth. An unlabeled scan also gets implants."""
    seed, position, _ = scan
    starter, (volume, truth) = load_model("starter"), simulate_site_scan(*scan)
    ids = {"scan_id": f"{seed}-{position}", "patient_id": str(seed)}
    detection = detect(volume)
    table = detection.candidates.assign(**ids, label=NON_POLYP, is_implant=False)
    examples = TuningExamples(table, starter.compute_final_inputs(volume, table))
    if scan in UNLABELED_SCANS:
        implant_seed = 2 * seed + POSITIONS.index(position)
        examples = add_implants(
            examples, starter, volume, detection.lumen, position, implant_seed, MIN_DIAMETER_MM
        )
    return examples, truth.assign(scan_id=ids["scan_id"])


def search_scans(scans):
    examples, truths = zip(*map_threads(search_scan, scans), strict=True)
    return concatenate_examples(examples), pd.concat(truths, ignore_index=True)


def measure():
    starter, (test, test_truth) = load_model("starter"), search_scans(TEST_SCANS)

    def mark_test_scans(detector):
        scores = detector.score_final_inputs(test.inputs, test.table)
        findings = test.table.assign(score=scores, marked=scores >= detector.threshold)
        return Marks(findings, test_truth, len(TEST_SCANS))

    before = mark_test_scans(starter)
    sensitivity, rate = before.measure_at_threshold()
    work = f"{before.is_counted.sum()} polyps in {len(TEST_SCANS)} scans"

    labeled, truth = search_scans(LABELED_SCANS)
    table = labeled.table.assign(label=label_candidates(labeled.table, truth)[0])
    changes, changed_count = [], 0
    for seed, patient_ids in enumerate(combinations(table["patient_id"].unique(), 2)):
        rows = table["patient_id"].isin(patient_ids) & (table["label"] != NEITHER)
        tuned, _ = tune_detector(starter, table[rows], labeled.inputs[rows], 4, seed=seed)
        after = mark_test_scans(tuned)
        changes.append(after.found_at(rate) - before.found_at(rate))
        changes.append(after.measure_at_threshold()[0] - sensitivity)
        changed_count += tuned.final_classifier is not starter.final_classifier
    yield Row(
        f"{work}: tuned on each of 10 pairs of 5 labeled patients",
        f"{changed_count} of 10 models changed",
        f"starter: {sensitivity:.1%} found, {rate:.2f} false marks per scan",
        f"worst change in sensitivity: {100 * min(changes):+.1f} points",
        ">= -2 points",
        min(changes) >= -0.02,
    )

    rows = table["label"] != NEITHER
    tuned, _ = tune_detector(starter, table[rows], labeled.inputs[rows], len(LABELED_SCANS))
    yield Row(
        f"{work}: tuned on all 5 labeled patients, at the model's threshold",
        "{:.1%} found, {:.2f} false marks per scan".format(
            *mark_test_scans(tuned).measure_at_threshold()
        ),
        f"starter: {sensitivity:.1%} found, {rate:.2f} false marks per scan",
    )

    unlabeled, _ = search_scans(UNLABELED_SCANS)
    tuned, _ = tune_detector(
        starter, unlabeled.table, unlabeled.inputs, len(UNLABELED_SCANS), has_labels=False
    )
    after = mark_test_scans(tuned)
    work += ", after implants in 20 unlabeled patients, 2 of them with polyps"
    tuned_rate, starter_rate = (marks.false_marks_at(sensitivity) for marks in (after, before))
    ratio = np.divide(tuned_rate, starter_rate)
    yield Row(
        f"{work}: false marks per scan at {sensitivity:.1%} found",
        f"{tuned_rate:.2f}",
        f"starter: {starter_rate:.2f}",
        f"{ratio:.2f} times",
        "<= 0.5 times",
        ratio <= 0.5,
    )
    yield Row(
        f"{work}: at the model's threshold",
        "{:.1%} found, {:.2f} false marks per scan".format(*after.measure_at_threshold()),
        f"starter: {sensitivity:.1%} found, {rate:.2f} false marks per scan",
    )
