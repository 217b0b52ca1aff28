import dataclasses
import shutil

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from mtdist import (
    CaseLibrary,
    InputError,
    build_library,
    library_from_cohort,
    open_library,
    remove_from_library,
    remove_patients,
    run,
    score,
)
from mtdist.adaptive.candidates import CandidateAdapter
from mtdist.massive.patients import PatientDigests
from mtdist.pipeline.labelled import label_cohort
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.model.file import STARTER_MODEL, load_model


@pytest.fixture
def cohort(labelled_cohort, tmp_path):
    return shutil.copytree(labelled_cohort.cohort, tmp_path / "cohort")


@pytest.fixture
def library(labelled_cohort, cohort, tmp_path):
    library_from_cohort(tmp_path / "library", cohort, labelled_cohort.truth, labelled_cohort.scans)
    return tmp_path / "library"


def pair_similar_scans(cohort, library):
    """Pair each finding with the scan of each of its similar cases."""
    findings = Cohort(cohort).findings()
    pairs = findings.assign(case=findings["similar_cases"].str.split()).explode("case")
    known = open_library(library).describe(pairs["case"])
    return pairs.assign(other=pairs["case"].map(known["scan_id"]))


def test_run_adapts_with_other_patients_cases(labelled_cohort, cohort, tmp_path, mtdist):
    inputs, library = labelled_cohort, tmp_path / "library"
    options = "--cohort", cohort, "--truth", inputs.truth, "--scans", inputs.scans
    assert "threshold" in mtdist("library", "build", library, *options).stdout
    mtdist(
        "run",
        inputs.images,
        "--manifest",
        inputs.manifest,
        "--cohort",
        cohort,
        "--library",
        library,
        code=1,  # a tiny phantom is not a whole colon
    )

    stored, labeled = open_library(library), label_cohort(cohort, inputs.truth, inputs.scans).table
    np.testing.assert_array_equal(stored.column("labels"), labeled["label"])
    findings = Cohort(cohort).findings()
    threshold = stored.metadata["calibration"]["threshold"]
    is_unambiguous = ~np.isclose(findings["score"], threshold)
    assert (findings["marked"] == (findings["score"] >= threshold))[is_unambiguous].all()
    assert (findings["score"] != findings["model_score"]).any()
    merged = labeled.merge(findings, on=["scan_id", "candidate"])
    np.testing.assert_allclose(stored.column("features")[:, 0], merged["model_score"], atol=1e-5)
    marked = merged.groupby("label")["marked"].mean()
    assert marked[1] > 0.7 > marked[0]

    pairs = pair_similar_scans(cohort, library)
    assert len(pairs) == 5 * len(findings) and pairs["other"].notna().all()
    assert (pairs["other"].str[:2] != pairs["patient_id"]).all()
    # A polyp is tissue in the middle of its thumbnail, with gas above it.
    polyps = stored.column("thumbnail")[stored.column("labels") == 1].mean(axis=0)
    assert polyps[16, 16] > 100 > 60 > polyps[6, 16]


def test_score_excludes_patient_renamed_by_scan_list(labelled_cohort, cohort, tmp_path):
    scans = pd.read_csv(labelled_cohort.scans)
    scans = scans[scans["scan_id"] != "p0-prone"].assign(patient_id="x" + scans["patient_id"])
    library_from_cohort(tmp_path / "library", cohort, labelled_cohort.truth, scans)
    score(cohort, library=tmp_path / "library")
    pairs = pair_similar_scans(cohort, tmp_path / "library")
    assert (pairs["other"].str[:2] != pairs["patient_id"]).all()
    remove_patients(cohort, "p0")
    assert set(open_library(tmp_path / "library").column("groups")) == {"xp1", "xp2", "xp3"}


def test_score_uses_patient_ids_from_scan_list(labelled_cohort, tmp_path):
    cohort, library = tmp_path / "cohort", tmp_path / "library"
    run(labelled_cohort.images, cohort, report=False)
    library_from_cohort(library, cohort, labelled_cohort.truth, labelled_cohort.scans)
    score(cohort, library=library)
    pairs = pair_similar_scans(cohort, library)
    assert (pairs["other"].str[:2] != pairs["scan_id"].str[:2]).all()
    assert remove_from_library(library, scans=["p0-prone"])["cases"].sum() > 0
    assert "p0-prone" not in open_library(library).column("scan_id")


def test_remove_patients_equals_library_built_without_them(labelled_cohort, cohort, library):
    remove_patients(cohort, "p1")
    scans = pd.read_csv(labelled_cohort.scans).query("patient_id != 'p1'")
    library_from_cohort(library.parent / "afresh", cohort, labelled_cohort.truth, scans)
    assert open_library(library).digest == open_library(library.parent / "afresh").digest

    remove_from_library(library, ["p0", "p2"])
    with pytest.raises(InputError, match="too small to calibrate"):
        score(cohort, library=library)
    remove_from_library(library, "p3")
    assert len(open_library(library)) == 0


def test_library_from_cohort_replaces_reviewed_case(cohort, library):
    score(cohort, library=library)
    before, cases = Cohort(cohort).findings(), open_library(library).load()
    known = open_library(library).describe(cases.case_ids[cases.labels == 0])
    review = known[known["survived"]][:1].drop(columns="thumbnail").assign(label=1)
    summary = library_from_cohort(library, cohort, labels=review, append=True).attrs
    assert (summary["cases"], summary["labels"][1]) == (len(cases), cases.labels.sum() + 1)
    score(cohort, library=library)
    assert not before["score"].equals(Cohort(cohort).findings()["score"])


def test_library_from_cohort_excludes_training_patients(labelled_cohort, cohort, tmp_path):
    def build_with_training_patients(patient_ids):
        patients = PatientDigests.of(patient_ids, "salt")
        model = dataclasses.replace(load_model(STARTER_MODEL), patients=patients)
        # The scan list renames the patients, and the model knows them by the cohort's ids.
        scans = pd.read_csv(labelled_cohort.scans)
        scans["patient_id"] = "x" + scans["patient_id"]
        library_from_cohort(tmp_path / "library", cohort, labelled_cohort.truth, scans, model=model)

    with pytest.raises(InputError, match="trained on all 4 labeled patients"):
        build_with_training_patients(["p0", "p1", "p2", "p3"])
    build_with_training_patients(["p0", "xp1"])
    assert set(open_library(tmp_path / "library").column("groups")) == {"xp2", "xp3"}


def test_library_from_cohort_rejects_scan_under_second_patient(labelled_cohort, cohort, library):
    scans = pd.read_csv(labelled_cohort.scans)
    scans["patient_id"] = "x" + scans["patient_id"]
    with pytest.raises(InputError, match="under patient 'p0', but the new cases have 'xp0'"):
        library_from_cohort(library, cohort, labelled_cohort.truth, scans, append=True)


def test_score_rejects_library_of_other_model_or_type(labelled_cohort, cohort, library):
    other = dataclasses.replace(load_model(STARTER_MODEL), cutoff=-1e9)
    labels = labelled_cohort.truth, labelled_cohort.scans
    with pytest.raises(InputError, match="built with another model"):
        score(cohort, other, library=library)
    with pytest.raises(InputError, match="built with another model"):
        library_from_cohort(library, cohort, *labels, model=other, append=True)
    library_from_cohort(library, cohort, *labels, model=other, replace=True)
    assert (score(cohort, other, library=library)["stage"] == "score").all()

    build_library(library, b"x,y\n1,0\n2,1\n", "y", replace=True)
    with pytest.raises(InputError, match="not a library of polyp candidates"):
        score(cohort, library=library)


@pytest.mark.parametrize("has_model_bias", [False, True])
def test_adapt_scores_corrects_bias_and_otherwise_preserves_model(has_model_bias):
    rng = np.random.default_rng(0)
    features, model = rng.normal(size=(4000, 4)), rng.normal(-2, 2, 4000)
    truth = model - 6 * has_model_bias * (features[:, 0] > 0.3)
    labels = (rng.logistic(size=4000) < truth).astype(int)
    rows, patients = np.column_stack([expit(model), features]), np.arange(4000) // 40
    adapter = CandidateAdapter(CaseLibrary(rows[:2000], labels[:2000], patients[:2000]))
    calibration = adapter.compute_calibration(np.ones(2000, bool), 50, 0.5, False)
    scores, _ = adapter.adapt_scores(rows[2000:], patients[2000:], calibration.alpha)
    gain = roc_auc_score(labels[2000:], scores) - roc_auc_score(labels[2000:], model[2000:])
    assert gain > 0.03 if has_model_bias else abs(gain) < 0.005
    marked, polyp = scores >= calibration.threshold, labels[2000:] == 1
    assert marked[polyp].sum() >= (model[2000:] >= 0)[polyp].sum()
    assert 1 < marked[~polyp].sum() / 50 < 4  # new patients get the false marks budgeted for
    np.testing.assert_allclose(
        adapter.adapt_scores(rows, patients, 1e12)[0], expit(model), rtol=1e-6
    )
