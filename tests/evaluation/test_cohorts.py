"""A cohort, or its findings.csv, supplies statuses, patients, geometry and the model."""

import shutil
from dataclasses import replace

import pandas as pd
import pytest

import mtdist
from mtdist import InputError, evaluate
from mtdist.massive.patients import PatientDigests
from mtdist.storage.model.file import STARTER_MODEL, load_model, save_model


@pytest.fixture(scope="module")
def scored(labelled_cohort, tmp_path_factory):
    """Six scans scored by a model that was trained on patient p3, and one that cannot be read."""
    directory = tmp_path_factory.mktemp("scored")
    cohort = shutil.copytree(labelled_cohort.cohort, directory / "cohort")
    (directory / "broken.nii").write_bytes(
        (labelled_cohort.images / "p0-prone.nii").read_bytes()[:999]
    )
    mtdist.ingest(directory / "broken.nii", cohort)
    model = replace(load_model(STARTER_MODEL), patients=PatientDigests.of(["p3"], "salt"))
    save_model(model, directory / "model.mtdist")
    mtdist.score(cohort, directory / "model.mtdist")
    return cohort


@pytest.fixture
def truth(labelled_cohort):
    return pd.read_csv(labelled_cohort.truth)


def make_scan_list(*extra):
    return pd.DataFrame({"scan_id": ["p0-supine", "p0-prone", "p1-supine", "p1-prone", *extra]})


def compute_summary(*arguments):
    return evaluate(*arguments, resamples=0).attrs["summary"]


@pytest.mark.parametrize("form", ["directory", "its findings", "copied tables"])
def test_evaluate_failed_scan_misses_lesions_without_diluting_rate(scored, truth, tmp_path, form):
    for name in ("findings.csv", "status.csv"):
        shutil.copy(scored / name, tmp_path)
    forms = {"its findings": scored / "findings.csv", "copied tables": tmp_path / "findings.csv"}
    findings = forms.get(form, scored)
    before = compute_summary(findings, truth, make_scan_list())
    polyps = truth[truth["scan_id"].isin(["p0-supine", "p1-supine"])]
    assert (before["patients"], before["lesions"]) == (2, len(polyps)) and before["found"] > 0

    truth = pd.concat([truth, truth[:1].assign(scan_id="broken")])
    after = compute_summary(findings, truth, make_scan_list("broken"))
    assert (after["scans"], after["failed_scans"], after["found"]) == (4, 1, before["found"])
    assert after["lesions"] == before["lesions"] + 1
    assert after["froc"][-1]["false_marks_per_scan"] == before["false_marks"] / 4
    assert ("broken", "scan failed") in [(row["scan_id"], row["reason"]) for row in after["missed"]]


def test_evaluate_counts_incomplete_scans(scored, truth, tmp_path):
    findings = shutil.copy(scored / "findings.csv", tmp_path)
    statuses = pd.read_csv(scored / "status.csv")
    statuses.replace({"status": {"ok": "incomplete"}}).to_csv(tmp_path / "status.csv", index=False)
    result = compute_summary(findings, truth, make_scan_list())
    assert result["incomplete_scans"] == 4
    assert result["estimates"] == compute_summary(scored, truth, make_scan_list())["estimates"]


def test_evaluate_rejects_training_patients(scored, truth):
    scans = make_scan_list("p3-supine")
    for listed in (scans, scans.assign(patient_id=list("aabbc"))):
        with pytest.raises(InputError, match="trained on 1 of the listed patients, such as 'p3'"):
            compute_summary(scored / "findings.csv", truth, listed)


def test_evaluate_rejects_truth_outside_scan(scored, truth):
    with pytest.raises(InputError, match="row 1: the lesion .* lies outside scan p0-supine"):
        compute_summary(scored, truth.assign(z_mm=truth["z_mm"] + 900), make_scan_list())


def test_evaluate_rejects_unsearched_scans(scored, labelled_cohort, truth):
    with pytest.raises(InputError, match="row 5: scan 'p9' is not in the cohort"):
        compute_summary(scored, truth, make_scan_list("p9"))
    with pytest.raises(InputError, match="4 listed scans are not scored yet"):
        compute_summary(labelled_cohort.cohort, truth, make_scan_list())
    with pytest.raises(InputError, match="a directory, but not a cohort"):
        compute_summary(labelled_cohort.images, truth, make_scan_list())


def test_evaluate_accepts_cohort_ids_that_resemble_rounded_numbers(scored, truth, tmp_path):
    patient_ids = {"patient_id": {"p0": "1.23457E+17", "p1": "1.23457e+17"}}
    tables = {"findings.csv": pd.read_csv(scored / "findings.csv")}
    tables["status.csv"] = pd.read_csv(scored / "status.csv")
    for name, table in tables.items():
        table.replace(patient_ids).to_csv(tmp_path / name, index=False)
    scans = make_scan_list().assign(patient_id=["p0", "p0", "p1", "p1"]).replace(patient_ids)
    for findings in (tmp_path / "findings.csv", tables["findings.csv"].replace(patient_ids)):
        assert compute_summary(findings, truth, scans)["patients"] == 2
    with pytest.raises(InputError, match="an id rounded"):
        compute_summary(scored, truth, scans)
