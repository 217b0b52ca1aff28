"""From the quadratic discriminant to the default model.

Each model is trained by `mtdist.train` on 30 phantom patients in both positions, and tested on 40
scans of other patients, half of them tagged. Sessile, stalked and lobulated polyps and masses count
from 6 mm. Each row changes one thing in the row above it, and the last two each change the default.
Read differences of a point or two as noise. Here the paper's preset keeps 98% of the polyps at the
discriminant, and scores every other voxel. So few scans leave no hard negatives to add.
"""

import copy
import tempfile
from dataclasses import replace
from pathlib import Path

from sklearn.dummy import DummyRegressor

import mtdist
from benchmarks.harness import Row
from benchmarks.marking import mark_scans
from mtdist.massive import make_recipe
from mtdist.massive.settings import with_settings
from mtdist.simulate import phantom

TEST_SEEDS = range(810_000, 810_040)


def make_recipes():
    default = with_settings(make_recipe(), {"folds": 3})
    quicker = {"folds": 3, "survivor_sensitivity": 0.98, "score_step": 2}
    paper = with_settings(make_recipe(preset="paper"), quicker)
    without_final = replace(default, final=None)
    two_scales = copy.deepcopy(default)
    two_scales.views += with_settings(default, {"growth": 0, "voxel_mm": 0.8}).views
    return {
        "the paper's preset": paper,
        "cubes aligned to the wall": with_settings(paper, {"aligned": True}),
        "the compact regressor, on one patch of every example, grown to hold it": with_settings(
            without_final, {"copies": 1, "contrast": 0}
        ),
        "more contrast within tissue": replace(without_final, copies=1),
        "augmentation": without_final,
        "the final classifier: **the default**": default,
        "a second scale, of 0.8 mm voxels": two_scales,
        "features alone, without massive training": with_settings(
            make_recipe(DummyRegressor()), {"folds": 3, "copies": 1, "hard_negatives": 0}
        ),
    }


def make_row(work, marks, column="score"):
    found = ", ".join(f"{marks.found_at(rate, column):.1%}" for rate in (1, 2, 4))
    false_marks = ", ".join(
        f"{marks.false_marks_at(sensitivity, column):.1f}" for sensitivity in (0.9, 0.95)
    )
    return Row(
        work, f"found at 1, 2 and 4 false marks: {found}", "", f"at 90% and 95%: {false_marks}"
    )


def measure():
    with tempfile.TemporaryDirectory() as directory, mtdist.Cluster() as cluster:
        images, cohort = Path(directory, "images"), Path(directory, "cohort")
        mtdist.simulate_phantoms(images, 30, 800_000, size="compact", polyps=16, client=cluster)
        mtdist.ingest(images, cohort, cluster, manifest=images / "manifest.csv")
        mtdist.detect(cohort, cluster)
        tables = images / "truth.csv", images / "scans.csv"
        detectors = {
            name: mtdist.train(cohort, *tables, method=recipe, return_model=True, client=cluster)[1]
            for name, recipe in make_recipes().items()
        }
    phantoms = (
        phantom(seed, ("supine", "prone")[seed % 2], size="compact", polyps=14, tagged=seed % 4 < 2)
        for seed in TEST_SEEDS
    )
    results = mark_scans(((scan.volume, scan.truth) for scan in phantoms), **detectors)
    first = next(iter(results.values()))
    yield make_row(
        f"the quadratic discriminant ({first.counted.sum()} lesions)", first, "qda_score"
    )
    for name, marks in results.items():
        yield make_row(name, marks)
