"""Remake the starter model that ships in the package. It sees seeded phantoms and nothing else.

Run `python -m scripts.train_starter`. The phantoms are made in memory, and only their candidates
and cubes are kept.
"""

from dataclasses import replace

import numpy as np
import pandas as pd

from mtdist.colon import cut_cubes, detect
from mtdist.execution.cluster import Cluster
from mtdist.execution.executor import make_executor
from mtdist.massive import fit_detector, make_recipe
from mtdist.massive.labels import NEITHER, label_candidates
from mtdist.schema import POSITION_COLUMNS
from mtdist.simulate import implant, phantom
from mtdist.storage.model.file import STARTER_MODEL, save_model

SEEDS, FIRST_IMPLANTED = range(900_000, 900_600), 900_400
# A phantom's colon is half as long as a patient's, so it is allowed half the false marks.
RECIPE = replace(make_recipe(), folds=4, false_marks_per_scan=1, most_false_marks_per_scan=1)


def simulate_scan(seed):
    position = ("supine", "prone")[seed % 2]
    if seed < FIRST_IMPLANTED:
        return phantom(seed, position, size="compact", polyps=20)
    # A phantom's colon widens around its own polyps. Implants also occur in narrow segments.
    host = phantom(seed, position, size="compact", polyps=0, lumen=True)
    avoid = host.decoys.query("kind in ('valve', 'tube')")[POSITION_COLUMNS]
    return implant(host.volume, 20, seed, position=position, lumen=host.lumen, avoid_mm=avoid)


def extract_labeled_cubes(seed):
    scan, name = simulate_scan(seed), f"phantom-{seed}"
    table = detect(scan.volume).candidates.assign(scan_id=name)
    table["label"] = label_candidates(table, scan.truth.assign(scan_id=name))[0]
    table = table[table["label"] != NEITHER]
    generators = [None] + [np.random.default_rng(seed)] * (RECIPE.copies - 1)
    copies = [
        cut_cubes(scan.volume, table, RECIPE.views[0].training_cubes, rng) for rng in generators
    ]
    return table, np.stack(copies, axis=1)


def fit_starter(scans):
    tables, cubes = zip(*scans, strict=True)
    table = pd.concat(tables, ignore_index=True)
    detector, held_out = fit_detector(
        RECIPE, table, table["label"], table["scan_id"], [np.concatenate(cubes)]
    )
    description = detector.description.replace("trained on", "trained on phantoms alone:")
    save_model(replace(detector, description=description), STARTER_MODEL)
    print(
        description, detector.threshold, pd.crosstab(table["label"], held_out["marked"]), sep="\n"
    )


if __name__ == "__main__":
    with Cluster() as cluster:
        fit_starter(make_executor(cluster).map_tasks(extract_labeled_cubes, SEEDS, "phantoms"))
