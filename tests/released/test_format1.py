"""Files that mtdist 0.1.0 stored must open and give the same results, without their sources."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import xarray as xr

import mtdist
from mtdist.storage.model.file import compute_model_digest, select_training_patients
from tests.released.make_format1 import MODELS

# Later versions may call a tiny phantom `incomplete`, and revise its images.
VARIABLE_STATUS_COLUMNS = ["status", "reason", "problems", "revision"]


@pytest.fixture
def stored(tmp_path):
    with tarfile.open(Path(__file__).with_name("format1.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path


def read_expected(stored, name):
    return pd.read_csv(stored / "expected" / f"{name}.csv")


def assert_columns_equal(actual, expected):
    """Compare the released columns by value. The tolerance allows for other CPUs' float32."""
    assert len(actual) == len(expected) > 0
    for name, column in expected.items():
        if pd.api.types.is_numeric_dtype(column):
            values = actual[name].to_numpy(float)
            np.testing.assert_allclose(values, column.astype(float), 1e-4, 1e-4, err_msg=name)
        else:
            assert actual[name].astype(str).tolist() == column.tolist(), name


def assert_tables_match_release(stored):
    cohort = mtdist.Cohort(stored / "cohort")
    assert_columns_equal(cohort.findings(), read_expected(stored, "findings"))
    expected_statuses = read_expected(stored, "status").drop(columns=VARIABLE_STATUS_COLUMNS)
    assert_columns_equal(cohort.statuses(), expected_statuses)
    assert set(cohort.statuses()["status"]) <= {"ok", "incomplete"}


def test_cohort_reads_released_tables(stored):
    assert_tables_match_release(stored)
    assert mtdist.status(stored / "cohort").attrs["run"]["marks"] == 6


def test_cohort_reads_every_result_of_each_scan(stored):
    cohort = mtdist.Cohort(stored / "cohort")
    for scan_id, findings in read_expected(stored, "findings").groupby("scan_id"):
        findings = findings.sort_values("candidate")
        hu = np.asarray(cohort.volume(scan_id).hu[:])
        lumen = cohort.lumen(scan_id).hu[:]
        assert lumen.any() and not lumen.all()
        np.testing.assert_array_equal(xr.open_zarr(cohort.volume_url(scan_id))["hu"], hu)
        np.testing.assert_allclose(cohort.candidates(scan_id)["x_mm"], findings["x_mm"], atol=1e-3)
        np.testing.assert_allclose(cohort.scored(scan_id)["score"], findings["model_score"])


def test_score_reproduces_released_findings(stored):
    model, library = stored / "models" / "compact.mtdist", stored / "candidate-library"
    statuses = mtdist.score(stored / "cohort", model, library=library)
    assert statuses.attrs["run"]["done"]["score"] == 2
    assert_tables_match_release(stored)


def test_write_cohort_report_updates_released_report(stored):
    index = stored / "cohort" / "report" / "index.html"
    mtdist.write_cohort_report(stored / "cohort")
    assert "phantom-0020-prone" in index.read_text(encoding="utf-8")


@pytest.mark.parametrize("name", MODELS)
def test_load_model_reproduces_released_scores(stored, name):
    path, cohort = stored / "models" / f"{name}.mtdist", mtdist.Cohort(stored / "cohort")
    model = mtdist.load_model(path)
    expected = read_expected(stored, "scores").query("model == @name")
    scores = pd.concat(
        model.score(cohort.volume(scan_id), cohort.candidates(scan_id))
        for scan_id in expected["scan_id"].unique()
    )
    expected = expected.drop(columns=["model", "scan_id"]).dropna(axis="columns", how="all")
    assert_columns_equal(scores, expected)
    assert select_training_patients(path, ["phantom-0003", "phantom-0020"]) == ["phantom-0003"]


def test_compute_model_digest_matches_released_digest(stored):
    (path,) = (stored / "cohort" / "models").iterdir()
    assert compute_model_digest(path).startswith(path.stem)


@pytest.mark.parametrize("name", ["candidate-library", "table-library"])
def test_show_library_matches_release(stored, name):
    summary = mtdist.show_library(stored / name)
    assert_columns_equal(summary, read_expected(stored, name))
    assert len(mtdist.open_library(stored / name).load()) == summary.attrs["cases"] > 0


def test_adapt_predict_reproduces_released_predictions(stored):
    queries = stored / "expected" / "queries.csv"
    predictions = mtdist.adapt_predict(queries, stored / "table-library", k=20, alpha=1.0)
    assert_columns_equal(predictions, read_expected(stored, "predictions"))


def test_cohort_gains_exams_and_keeps_its_model_without_sources(stored):
    path = stored / "cohort"
    model_digest = mtdist.status(path).attrs["model"]
    run = mtdist.score(path, library=stored / "candidate-library").attrs["run"]
    assert (run["model"], run["done"]["detect"], run["exams_done"]) == (model_digest, 2, 1)
    assert_tables_match_release(stored)
    cohort = mtdist.Cohort(path)
    assert cohort.read_exams()[["exam_id", "scan_count"]].to_numpy().tolist() == [
        ["phantom-0020", 2]
    ]
    assert set(cohort.findings()["lesion_id"]) == set(cohort.read_lesions()["lesion_id"])
    assert len(cohort.read_segments()) == 12 and len(cohort.read_centerline("phantom-0020-prone"))
    assert mtdist.diff(path)["lost"].sum() == 0


def test_migration_keeps_user_file_with_new_table_name(stored):
    (path := stored / "cohort" / "lesions.csv").write_text("mine")
    with pytest.raises(mtdist.InputError, match="lesions.csv was not written by mtdist"):
        mtdist.score(stored / "cohort", library=False)
    assert path.read_text() == "mine"
    assert_tables_match_release(stored)


def test_remove_patients_deletes_patient_of_released_cohort(stored):
    path = stored / "cohort"
    with pytest.raises(mtdist.InputError, match="pending.*library"):  # it was at another path
        mtdist.remove_patients(path, "phantom-0020")
    mtdist.forget_libraries(path, mtdist.Cohort(path).list_libraries())
    files = [file for file in path.rglob("*") if file.is_file()]
    assert files and not [file for file in files if b"phantom-0020" in file.read_bytes()]
