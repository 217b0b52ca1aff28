"""Measure the starter model's false-mark curve on full-size phantoms that it was not trained on.

Run `python -m scripts.measure_starter` after a change to the model, the phantoms or the detection.
"""

import json

import numpy as np

from mtdist.anatomy.search import search_colon
from mtdist.evaluation import match_marks
from mtdist.execution.cluster import Cluster
from mtdist.execution.executor import make_executor
from mtdist.massive.false_marks import FalseMarkCurve
from mtdist.simulate import phantom
from mtdist.storage.model.file import STARTER_CURVE, STARTER_MODEL, compute_model_digest, load_model

SEEDS = range(910_000, 910_006)


def score_non_polyps(seed):
    position = ("supine", "prone")[seed % 2]
    scan = phantom(seed, position, size="full")
    candidates = search_colon(scan.volume, position).candidates.assign(scan_id="scan")
    is_false = match_marks(candidates, scan.truth.assign(scan_id="scan")).false
    scores = load_model(STARTER_MODEL).score(scan.volume, candidates[is_false])
    return scores.loc[scores["survived"], "score"].to_numpy()


def write_curve(scores_by_scan):
    curve = FalseMarkCurve.from_scores(np.concatenate(scores_by_scan), len(scores_by_scan))
    document = {
        "model_digest": compute_model_digest(STARTER_MODEL),
        "data": f"{len(scores_by_scan)} full-size phantoms, from seed {SEEDS[0]}",
        "false_marks": vars(curve),
    }
    STARTER_CURVE.write_text(json.dumps(document) + "\n")
    print({rate: round(curve.find_threshold(rate), 3) for rate in (0.5, 1, 2, 4, 8)})


if __name__ == "__main__":
    with Cluster() as cluster:
        write_curve(make_executor(cluster).map_tasks(score_non_polyps, SEEDS, "phantoms"))
