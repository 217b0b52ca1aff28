"""The commands, as typed."""

import json
import subprocess
import sys

import pytest

from mtdist.cli.settings import read_settings
from mtdist.errors import InputError
from tests.pipeline.scans import read_findings, read_tables


def test_commands_share_settings_file(mtdist, source, tmp_path, expected_tables):
    cohort, settings = tmp_path / "cohort", tmp_path / "nightly.toml"
    # The scheduler is not there, so a run that heeded it would fail.
    settings.write_text(
        'sources = ["source"]\ncohort = "cohort"\nreport = false\n'
        'scheduler-file = "absent.json"\nwait = 0\n'
    )

    def call_json(*arguments, code=0):
        return json.loads(mtdist(*arguments, "--config", settings, "--json", code=code).stdout)

    assert [row["scan_id"] for row in call_json("run", "--dry-run")["plan"]] == ["a", "b", "c"]
    exit_code = int("incomplete" in expected_tables[0])
    summary = call_json("run", "--workers", 2, "--wait", 240, code=exit_code)
    assert read_tables(cohort) == expected_tables and not (cohort / "report").exists()
    marks = read_findings(cohort)["marked"].sum()
    assert summary["counts"].items() >= {"scans": 3, "failed": 0, "marks": marks}.items()
    record = json.loads((cohort / "runs/000001/run.json").read_text())
    assert record == summary["run"] == call_json("status", code=exit_code)["run"]
    assert record["stage_seconds"].keys() == {"ingest", "detect", "score", "classify"}
    assert len(record["model"]) == 64 and record["parameters"]["report"] is False

    (source / "d.nii").write_bytes(b"")
    assert "no scheduler wrote it" in mtdist("run", "--config", settings, code=2).stderr
    assert call_json("ingest", "--workers", 1, "--wait", 240, code=1)["counts"]["failed"] == 1
    assert [row["patient_id"] for row in call_json("diff")["patients"]] == ["d"]
    assert call_json("remove", "--scan", "d")["removed"][0]["scan_id"] == "d"
    assert ", 0 failed" in mtdist("status", "--cohort", cohort, code=exit_code).stdout


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("worker = 2", "unknown setting 'worker'"),
        ('workers = "two"', "workers must be an integer"),
        ("sources = [1]", "sources must be a path, got 1"),
        ("cohort = /data", "line 1"),
    ],
)
def test_read_settings_rejects_invalid_file(tmp_path, text, cause):
    (path := tmp_path / "settings.toml").write_text(text)
    with pytest.raises(InputError, match=f"settings.toml: .*{cause}"):
        read_settings(path)


def test_invalid_arguments_exit_2_and_change_nothing(mtdist, images, tmp_path, cohort):
    (tmp_path / "findings.csv").write_text("mine")
    for arguments, cause in [
        (("run", tmp_path / "absent", "--cohort", cohort), "no such file or directory"),
        (("run", images, "--cohort", cohort, "--model", images / "a.nii"), "not an mtdist model"),
        (("run", images, "--cohort", tmp_path), "is not a cohort and is not empty"),
        (("run", images, "--cohort", tmp_path / "findings.csv"), "findings.csv"),
        (("run", images, "--cohort", cohort, "--library", ""), "--library must be a path"),
        (("score", "--cohort", cohort), "is not a cohort"),
    ]:
        error = mtdist(*arguments, code=2).stderr
        assert cause in error and "Traceback" not in error
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_cli_import_loads_no_heavy_module():
    code = "import sys, mtdist.cli; print({'numpy', 'dask', 'pandas'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
