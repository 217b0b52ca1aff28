"""Adapting polyp candidates with a case library.

The starter model scores small phantoms that it was not trained on. Half of the patients make the
library, and the other half are evaluated with and without it, each at its own calibrated threshold.
The second row's scans are noisier and thicker than the usual phantom's, as at another site. AUC is
over the test patients' labeled candidates, and p is Obuchowski's paired test by patient.
"""

import logging
import tempfile
from pathlib import Path

import pandas as pd

import mtdist
from benchmarks.harness import Row
from mtdist._numeric.threads import map_threads
from mtdist.imaging import write_nifti
from mtdist.pipeline.labelled import label_cohort
from mtdist.simulate import phantom
from mtdist.storage.cohort.cohort import Cohort

PATIENT_COUNT = 48


def evaluate_library(description, first_seed, **settings):
    with tempfile.TemporaryDirectory() as name:
        images, cohort, library = (Path(name, part) for part in ("images", "cohort", "library"))
        images.mkdir()

        def write_phantom(seed):
            scan = phantom(seed, ("supine", "prone")[seed % 2], size="tiny", polyps=3, **settings)
            write_nifti(scan.volume, images / f"p{seed}.nii")
            return scan.truth.assign(scan_id=f"p{seed}")

        seeds = range(first_seed, first_seed + PATIENT_COUNT)
        truth = pd.concat(map_threads(write_phantom, seeds))
        scans = pd.DataFrame(dict.fromkeys(["scan_id", "patient_id"], [f"p{s}" for s in seeds]))
        library_scans, test_scans = scans[: PATIENT_COUNT // 2], scans[PATIENT_COUNT // 2 :]
        mtdist.run(images, cohort, report=False)
        alone = Cohort(cohort).findings()
        summary = mtdist.library_from_cohort(library, cohort, truth, library_scans).attrs
        mtdist.score(cohort, library=library)
        labeled = label_cohort(cohort, truth, test_scans)
        table = labeled.table[["scan_id", "patient_id", "candidate", "label"]]
        for name, findings in (("alone", alone), ("adapted", Cohort(cohort).findings())):
            columns = findings.set_index(["scan_id", "candidate"])[["score", "marked"]]
            table = table.join(columns.add_prefix(f"{name}_"), on=["scan_id", "candidate"])

    names = ["adapted_score", "alone_score"]
    result = mtdist.roc(table, "label", names, group="patient_id", resamples=0).attrs["summary"]
    areas = [result["scores"][name]["auc"] for name in names]
    texts = []
    for name, area in zip(("adapted", "alone"), areas, strict=True):
        marks = table.groupby("label")[f"{name}_marked"].sum()
        texts.append(
            f"AUC {area:.3f}; marks {marks[1]} of {labeled.lesions} polyps, "
            f"with {marks[0] / len(test_scans):.1f} false marks per scan"
        )
    return Row(
        f"{len(test_scans)} {description}; library of {summary['cases']:,} cases",
        texts[0],
        f"the model alone: {texts[1]}",
        f"AUC {areas[0] - areas[1]:+.3f}, p = {result['comparisons'][0]['delong_p']:.2g}; "
        f"alpha {summary['calibration']['alpha']:g}",
    )


def measure():
    logging.getLogger("mtdist").setLevel(logging.ERROR)
    yield evaluate_library("phantoms", 500_000)
    yield evaluate_library(
        "phantoms with 2.5 mm slices and 70 HU of noise", 600_000, slice_mm=2.5, noise_hu=70
    )
