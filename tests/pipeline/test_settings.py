"""A cohort remembers its settings until an argument changes them."""

import shutil
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import mtdist
from mtdist.cli import app
from mtdist.storage.model.file import STARTER_MODEL, load_model
from tests.pipeline.scans import make_stage_counts, read_findings, read_tables, run_and_count_stages


def test_model_is_remembered_and_kept_for_stored_runs(images, cohort, strict_model, tmp_path):
    model_path = shutil.copy(strict_model, tmp_path)
    mtdist.run(images, cohort, model_path, report=False)
    (tmp_path / strict_model.name).unlink()
    assert run_and_count_stages(images, cohort) == {} and not read_findings(cohort)["marked"].any()
    copy_path = mtdist.Cohort(cohort).model
    assert mtdist.score(cohort, "starter")["marks"].min() > 0
    assert copy_path.read_bytes() == strict_model.read_bytes()
    for number in (1, 2):
        shutil.rmtree(cohort / f"runs/{number:06d}")
    mtdist.score(cohort)
    assert not copy_path.exists()


def test_in_memory_model_is_remembered(source, cohort):
    mtdist.run(source, cohort, replace(load_model(STARTER_MODEL), threshold=-5.0), report=False)
    shutil.copy(source / "a.nii", source / "d.nii")
    assert run_and_count_stages(source, cohort) == make_stage_counts(1)
    assert read_findings(cohort)["marked"].all()


def test_lost_model_is_an_error_and_not_replaced_by_starter(images, cohort, strict_model):
    mtdist.run(images, cohort, strict_model, report=False)
    before = read_tables(cohort)
    mtdist.Cohort(cohort).model.unlink()
    with pytest.raises(mtdist.InputError, match="the cohort's model cannot be read"):
        mtdist.score(cohort)
    assert read_tables(cohort) == before


def test_starter_cohort_follows_installed_starter(images, cohort, strict_model, monkeypatch):
    assert mtdist.run(images, cohort, report=False)["marks"].min() > 0
    monkeypatch.setattr("mtdist.incremental.scoring.STARTER_MODEL", strict_model)
    assert mtdist.score(cohort)["marks"].max() == 0


def test_library_is_remembered_until_reset(labelled_cohort, cohort, tmp_path):
    shutil.copytree(labelled_cohort.cohort, cohort)
    mtdist.score(cohort)
    unadapted = read_tables(cohort)
    library = tmp_path / "library"
    mtdist.library_from_cohort(library, cohort, labelled_cohort.truth, labelled_cohort.scans)
    mtdist.score(cohort, library=library)
    assert mtdist.score(cohort).attrs["run"]["done"] == {} and read_tables(cohort) != unadapted
    with pytest.raises(mtdist.InputError, match="cannot be used with the library"):
        mtdist.score(cohort, false_marks_per_scan=2)
    library.rename(tmp_path / "moved")
    with pytest.raises(mtdist.InputError, match="the cohort's library cannot be used"):
        mtdist.score(cohort)
    mtdist.score(cohort, library=False)
    assert read_tables(cohort) == unadapted


def test_threshold_marks_again_without_rescoring(images, cohort, strict_model, expected_tables):
    mtdist.run(images, cohort, report=False)
    threshold = read_findings(cohort)["score"].nlargest(3).iloc[1:].mean()
    run = mtdist.score(cohort, threshold=threshold).attrs["run"]
    assert (run["done"], run["marks"], run["threshold"]) == ({"classify": 3}, 2, threshold)
    assert run_and_count_stages(images, cohort) == {}
    assert mtdist.status(cohort).attrs["threshold"] == threshold
    mtdist.score(cohort, threshold=False)
    assert read_tables(cohort) == expected_tables
    mtdist.score(cohort, threshold=threshold)
    assert mtdist.score(cohort, strict_model).attrs["run"]["threshold"] is None


def test_false_marks_per_scan_sets_threshold_without_rescoring(images, cohort, tmp_path):
    mtdist.run(images, cohort, report=False)
    threshold = load_model("starter").false_marks.find_threshold(8)
    settings_path = tmp_path / "settings.toml"
    settings_path.write_text("false_marks_per_scan = 8")

    def score_with_options(*options):
        arguments = ["score", "--cohort", str(cohort), "--config", str(settings_path), *options]
        CliRunner().invoke(app, arguments, catch_exceptions=False)
        return mtdist.status(cohort).attrs

    attrs = score_with_options()
    assert attrs["threshold"] == attrs["run"]["threshold"] == threshold
    assert attrs["run"]["done"] == {"classify": 3}
    findings = read_findings(cohort)
    assert findings["marked"].equals(findings["score"] >= threshold)
    assert score_with_options("--threshold", "0.25")["threshold"] == 0.25
    assert score_with_options("--no-threshold")["threshold"] is None


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"threshold": 0.5}, "only one of `threshold` and `false_marks_per_scan`"),
        ({"false_marks_per_scan": float("nan")}, "must be finite and > 0, got nan"),
        ({"false_marks_per_scan": 1e-4}, "the lowest rate that was measured"),
        ({"model": replace(load_model("starter"), false_marks=None)}, "needs a false-mark curve"),
    ],
)
def test_false_marks_per_scan_rejects_invalid_request(images, cohort, arguments, message):
    with pytest.raises(mtdist.InputError, match=message):
        mtdist.run(images, cohort, **{"false_marks_per_scan": 2} | arguments)
    assert not cohort.exists()
