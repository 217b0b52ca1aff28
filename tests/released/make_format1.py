"""Write `format1.tar.xz`: a cohort, two libraries and models, as mtdist 0.1.0 stored them.

The archive pins format 1, so run this script with commit 2519256 and no other:

    PYTHONPATH=CHECKOUT_OF_2519256 python make_format1.py /srv/study format1.tar.xz

The cohort records its library's absolute path, so the new working directory must be a neutral one.
All scans are phantoms. The archive does not contain their source files.
"""

import os
import shutil
import sys
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.kernel_approximation import Nystroem
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import mtdist

PHANTOMS = {"size": "tiny", "kinds": ["sessile"], "diameters_mm": (8, 14), "noise_hu": 8}
SETTINGS = {"folds": 2, "polyps": 10, "non_polyps": 10, "hard_negatives": 4}
PIPELINE = make_pipeline(StandardScaler(), Nystroem(n_components=8, random_state=0), Ridge())
MODELS = {
    "compact": {"method": "compact", "settings": SETTINGS},
    "svr": {"method": "svr", "settings": SETTINGS},
    "gpr": {"method": "gpr", "settings": SETTINGS},
    "ann": {"method": "ann", "settings": SETTINGS | {"n_hidden": 4}},
    "experts": {"method": "experts", "settings": SETTINGS | {"n_hidden": 4, "kinds": 2}},
    "gpr-pca": {"method": "gpr", "reduction": "pca", "settings": SETTINGS},
    "svr-eigenmap": {"method": "svr", "reduction": "eigenmap", "settings": SETTINGS},
    "pipeline": {"method": PIPELINE, "settings": SETTINGS},
    "paper": {"preset": "paper", "settings": {"folds": 2, "train_step": 6, "score_step": 3}},
}
ARCHIVED = ["cohort", "candidate-library", "table-library", "models", "expected"]


def make_labeled_cohort(name, seed):
    sources = Path(f"{name}-scans")
    mtdist.simulate_phantoms(sources, 4, seed, positions=["supine"], polyps=3, **PHANTOMS)
    mtdist.ingest(sources, name, manifest=sources / "manifest.csv")
    mtdist.detect(name)
    return name, sources / "truth.csv", sources / "scans.csv"


def write_models():
    inputs = make_labeled_cohort("training", seed=0)
    for name, options in MODELS.items():
        mtdist.train(*inputs, f"models/{name}.mtdist", **options)


def write_cohort():
    model, library = "models/compact.mtdist", "candidate-library"
    mtdist.library_from_cohort(library, *make_labeled_cohort("known", seed=10), model=model)
    mtdist.simulate_phantoms("scans", 1, 20, polyps=2, **PHANTOMS)
    mtdist.run("scans", "cohort", model, manifest="scans/manifest.csv", library=library)
    for name in ("cohort/findings.csv", "cohort/status.csv", "scans/truth.csv", "scans/scans.csv"):
        shutil.copy(name, "expected")
    mtdist.show_library(library).to_csv("expected/candidate-library.csv", index=False)


def write_model_scores():
    cohort, tables = mtdist.Cohort("cohort"), []
    for name in MODELS:
        model = mtdist.load_model(f"models/{name}.mtdist")
        for scan_id in cohort.statuses()["scan_id"]:
            scores = model.score(cohort.volume(scan_id), cohort.candidates(scan_id))
            tables.append(scores.assign(model=name, scan_id=scan_id))
    pd.concat(tables).to_csv("expected/scores.csv", index=False)


def write_table_library():
    rng = np.random.default_rng(0)
    cases = pd.DataFrame(rng.normal(size=(130, 3)).round(4), columns=["area", "density", "age"])
    cases["shape"] = rng.choice(["round", "oval", "irregular"], len(cases))
    cases["malignant"] = (cases["area"] + cases["density"] ** 2 > 1).astype(int)
    cases["patient_id"] = [f"patient-{index // 2}" for index in range(len(cases))]
    cases.loc[::11, "age"] = np.nan
    mtdist.build_library("table-library", cases[:80], "malignant")
    mtdist.add_to_library("table-library", cases[80:120])
    cases[120:].to_csv("expected/queries.csv", index=False)
    predictions = mtdist.adapt_predict("expected/queries.csv", "table-library", k=20, alpha=1.0)
    predictions.to_csv("expected/predictions.csv", index=False)
    mtdist.show_library("table-library").to_csv("expected/table-library.csv", index=False)


def clear_owner(member):
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


if __name__ == "__main__":
    directory, archive_path = Path(sys.argv[1]), Path(sys.argv[2]).absolute()
    directory.mkdir()
    os.chdir(directory)
    for name in ("models", "expected"):
        os.mkdir(name)
    write_models()
    write_cohort()
    write_model_scores()
    write_table_library()
    with tarfile.open(archive_path, "w:xz") as archive:
        for name in ARCHIVED:
            archive.add(name, filter=clear_owner)
