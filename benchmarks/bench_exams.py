"""Exams.

Full-size phantoms in two positions, with every scanner option drawn at random, searched and scored
by the starter model. Their seeds were used neither for training nor for development. A quarter
have the same stretch collapsed in both positions, half have collapses at different sites, and a
quarter have a screening exam's. A pair is wrong if its lesion holds a finding that does not hit
that polyp. Morphology is counted for each marked polyp, and sensitivity for polyps of 6 mm or more.
"""

import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from benchmarks.harness import Row, format_seconds
from mtdist._numeric.threads import limit_threads
from mtdist.anatomy.coverage import find_coverage_problems
from mtdist.anatomy.pairing import ExamScan, join_scans
from mtdist.anatomy.search import search_colon
from mtdist.evaluation import match_marks
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import phantom
from mtdist.storage.model.file import STARTER_MODEL, load_model

PATIENT_COUNT = 100
FIRST_SEED = 70_000
POLYP_COUNT = 5


def choose_collapses(seed):
    rng = np.random.default_rng(seed)
    return [[(rng.uniform(0.1, 0.8), rng.uniform(55, 120))], 1, 2, None][seed % 4]


def read_position(seed, position, detector):
    """Return one scan of an exam, whose findings name the polyp that they hit, and its truth."""
    case = phantom(
        seed, position, size="full", polyps=POLYP_COUNT, collapses=choose_collapses(seed)
    )
    search = search_colon(case.volume, position)
    findings = search.candidates.join(detector.score(case.volume, search.candidates))
    matches = match_marks(findings.assign(scan_id=""), case.truth.assign(scan_id=""), 0)
    findings["polyp"] = matches.lesion
    scan = ExamScan(search.centerline, findings, not search.image_problems)
    return scan, case.truth, case.centerline


def locate_true_rows(true_centerline, scan, reference_mm):
    """Return each true row's distance on the common axis, or NaN if it is not on a traced lumen."""
    is_open = scan.centerline["radius_mm"].to_numpy() > 0
    if not is_open.any():
        return np.full(len(true_centerline), np.nan)
    tree = KDTree(scan.centerline[POSITION_COLUMNS][is_open])
    distances_mm, rows = tree.query(true_centerline[POSITION_COLUMNS])
    return np.where(
        distances_mm < true_centerline["radius_mm"], reference_mm[is_open][rows], np.nan
    )


def measure_exam(seed):
    """Return an exam's summary, its polyps, its false lesions and its registration errors."""
    model = load_model(STARTER_MODEL)
    with limit_threads(1):
        scans, truths, centerlines = zip(
            *(read_position(seed, position, model) for position in ("supine", "prone")), strict=True
        )
        join_scans(scans)  # loads the compiled code
        start = time.process_time()
        reading = join_scans(scans)
        seconds = time.process_time() - start
    findings = pd.concat(
        scan.findings.assign(scan=index, lesion=reading.lesion_indices[index])
        for index, scan in enumerate(scans)
    )
    findings["lesion_score"] = reading.lesions["score"].to_numpy()[findings["lesion"]]

    polyps = []
    for index, truth in enumerate(truths[0].itertuples()):
        hits = findings[findings["polyp"] == index].sort_values("score", ascending=False)
        marks = hits[hits["marked"]].drop_duplicates("scan")
        members = findings[findings["lesion"].isin(marks["lesion"])]
        other_scans = members["scan"][members["polyp"] != index]
        morphologies = reading.lesions["morphology"][marks["lesion"][:1]]
        polyps.append(
            {
                "diameter_mm": truth.diameter_mm,
                "mark_count": len(marks),
                "is_paired": marks["lesion"].nunique() == 1,
                "is_wrong": len(other_scans) > 0,
                "is_morphology_right": (morphologies == truth.morphology).any(),
                "score": hits["score"].to_numpy().max(initial=-np.inf),
                "lesion_score": hits["lesion_score"].to_numpy().max(initial=-np.inf),
            }
        )
    lesions = findings.groupby("lesion")[["polyp", "score", "lesion_score"]].max()

    located_mm = list(map(locate_true_rows, centerlines, scans, reading.reference_distances_mm))
    errors_mm = np.abs(located_mm[0] - located_mm[1])
    is_closed = centerlines[0]["is_collapsed"] & centerlines[1]["is_collapsed"]
    summary = {
        "closed_mm": np.gradient(centerlines[0]["distance_mm"])[is_closed].sum(),
        "is_ok": not find_coverage_problems(reading.coverage),
        "is_registered": np.isfinite(errors_mm).any(),
        "seconds": seconds,
    }
    false_lesions = lesions[lesions["polyp"] < 0]
    return summary, pd.DataFrame(polyps), false_lesions, errors_mm[np.isfinite(errors_mm)]


def make_fraction_row(work, flags, lower=0.0, upper=1.0):
    fraction = flags.mean()
    target = f"at least {lower:.0%}" if lower else f"at most {upper:.0%}"
    counts = f"{flags.sum()} of {len(flags)}"
    return Row(work, counts, "", f"{fraction:.1%}", target, bool(lower <= fraction <= upper))


def measure():
    with ProcessPoolExecutor(2, get_context("spawn")) as pool:
        results = list(pool.map(measure_exam, range(FIRST_SEED, FIRST_SEED + PATIENT_COUNT)))
    summaries, polyps, false_lesions, errors_mm = zip(*results, strict=True)
    exams, polyps, false_lesions = (
        pd.DataFrame(summaries),
        pd.concat(polyps),
        pd.concat(false_lesions),
    )

    is_ok, closed_mm = exams["is_ok"], exams["closed_mm"]
    yield make_fraction_row("`ok`, with 5 cm collapsed in both", is_ok[closed_mm >= 50], upper=0)
    yield make_fraction_row("`ok`, with all open in some position", is_ok[closed_mm == 0], 0.9)
    twice, marked = polyps[polyps["mark_count"] == 2], polyps[polyps["mark_count"] > 0]
    yield make_fraction_row("polyps marked twice: paired", twice["is_paired"], 0.9)
    yield make_fraction_row("polyps marked twice: paired wrongly", twice["is_wrong"], upper=0.02)
    yield make_fraction_row("marked polyps: right morphology", marked["is_morphology_right"], 0.85)
    median_mm, high_mm = np.percentile(np.concatenate(errors_mm), [50, 90])
    yield Row(
        f"error along the centerline, in {exams['is_registered'].sum()} registered exams",
        f"90th percentile {high_mm:.1f} mm",
        result=f"median {median_mm:.1f} mm",
        target="at most 7 mm",
        met=bool(median_mm <= 7),
    )
    counted = polyps[polyps["diameter_mm"] >= 6]
    for sensitivity in 0.85, 0.9, 0.95:
        joined, single = (
            np.sum(
                false_lesions[name]
                >= np.sort(counted[name])[-int(np.ceil(sensitivity * len(counted)))]
            )
            for name in ("lesion_score", "score")
        )
        yield Row(
            f"false lesions per exam at {sensitivity:.0%} sensitivity",
            f"{joined / len(exams):.2f}",
            f"best single-scan score: {single / len(exams):.2f}",
            f"{joined / single:.2f} times" if single else "",
            "at most 0.5 times",
            bool(joined <= single / 2),
        )
    yield Row("joining two scans, CPU time", format_seconds(exams["seconds"].median()))
