import json

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from mtdist import Cohort, InputError
from mtdist.evaluation import match_marks
from mtdist.pipeline.training import demo
from mtdist.pipeline.training.demo_files import RECORD_NAME, track_demo_outputs
from mtdist.report.sheet import write_findings_png


def read_pixels(path):
    with Image.open(path) as image:
        return np.asarray(image.convert("L"), int)


def test_demo_matches_evaluate_and_draws_findings(tmp_path, monkeypatch):
    monkeypatch.setitem(demo.PHANTOMS, "size", "tiny")
    monkeypatch.setitem(demo.PHANTOMS, "diameters_mm", (8, 12))
    monkeypatch.setattr(demo, "TRAINING", demo.TRAINING | {"patients": 3, "polyps": 3})
    monkeypatch.setattr(demo, "TESTING", demo.TESTING | {"patients": 1, "polyps": 3})

    steps = demo.demo(tmp_path)

    all_candidates, _, after = steps.to_dict("records")
    evaluated = json.loads((tmp_path / "evaluation" / "froc.json").read_text())
    assert [all_candidates[key] for key in ("found", "false_marks")] == [
        evaluated[key] for key in ("found", "false_marks")
    ]
    assert steps.attrs["summary"]["lesions"] == evaluated["lesions"]
    marks = pd.read_csv(tmp_path / "cohort" / "findings.csv").query("marked")
    truth = pd.read_csv(tmp_path / "scans" / "truth.csv")
    matches = match_marks(marks, truth)
    assert after["found"] == truth["lesion_id"][matches.lesion[matches.true]].nunique() > 0
    assert after["false_marks"] == matches.false.sum()
    findings = pd.read_csv(tmp_path / "cohort" / "findings.csv").nlargest(6, "score")
    write_findings_png(tmp_path / "uncaptioned.png", findings, Cohort(tmp_path / "cohort").volume)
    actual, expected = (
        read_pixels(tmp_path / name) for name in ("findings.png", "uncaptioned.png")
    )
    assert len(findings) >= 3 and actual.shape == expected.shape
    assert 0 < (np.abs(actual - expected) > 32).mean() < 0.01  # only the captions differ
    with track_demo_outputs(tmp_path, demo.OUTPUT_NAMES):
        assert {path.name for path in tmp_path.iterdir()} == {RECORD_NAME, "uncaptioned.png"}


def test_demo_rejects_foreign_directory(mtdist, tmp_path):
    (tmp_path / "mtdist-demo" / "cohort").mkdir(parents=True)
    assert "no record of a demo" in mtdist("demo", cwd=tmp_path, code=2).stderr
    assert [path.name for path in (tmp_path / "mtdist-demo").iterdir()] == ["cohort"]
    (tmp_path / "file").touch()
    with pytest.raises(InputError, match="cannot hold the demo"):
        demo.demo(tmp_path / "file")


def write_outputs(directory):
    with track_demo_outputs(directory, demo.OUTPUT_NAMES):
        (directory / "scans").mkdir()
        (directory / "scans" / "scan.nii").write_text("demo")
        (directory / "model.mtdist").write_text("demo")


@pytest.mark.parametrize("name", ["scans/patient.nii", "model.mtdist", "findings.png"])
def test_demo_deletes_nothing_if_output_is_added_or_changed(tmp_path, name):
    write_outputs(tmp_path)
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match=f"{name} was added or changed"):
        demo.demo(tmp_path)
    assert (tmp_path / name).read_text() == "user data" and (tmp_path / "scans/scan.nii").exists()


def test_track_demo_outputs_cleans_up_after_interruption(tmp_path):
    with pytest.raises(KeyboardInterrupt), track_demo_outputs(tmp_path, demo.OUTPUT_NAMES):
        (tmp_path / "findings.png").write_text("demo")
        raise KeyboardInterrupt
    write_outputs(tmp_path)
    assert not (tmp_path / "findings.png").exists()
