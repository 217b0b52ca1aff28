import json
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import ExtraTreesRegressor

from mtdist import InputError, sweep, train
from mtdist.massive import fitting, make_recipe
from mtdist.pipeline.cohort.run import score
from mtdist.storage.cohort.cohort import Cohort
from mtdist.storage.model.file import load_model, select_training_patients
from tests.massive.synthetic import FAST_METHOD_SETTINGS

FAST_SETTINGS = {
    "train_width": 7,
    "train_step": 3,
    "score_step": 5,
    "polyps": 4,
    "non_polyps": 4,
    "hard_negatives": 0,
}
FAST_SETTINGS |= {"copies": 1, "folds": 2}
OPTIONS = [f"--set={name}={value}" for name, value in FAST_SETTINGS.items()]


@pytest.fixture
def inputs(labelled_cohort, tmp_path):
    """A copy of the cohort, which may be scored, with its truth and scan list."""
    shutil.copytree(labelled_cohort.cohort, tmp_path / "cohort")
    return tmp_path / "cohort", labelled_cohort.truth, labelled_cohort.scans


def make_input_options(inputs):
    return "--cohort", inputs[0], "--truth", inputs[1], "--scans", inputs[2]


@pytest.mark.parametrize(
    "choice",
    [
        {"method": "svr", "preset": "paper"},
        {"method": "svr", "reduction": "eigenmap"},
        {"method": "gpr"},
        {"method": "ann", "reduction": "pca"},
        {"method": "experts"},
        {"method": "compact"},
    ],
    ids=lambda choice: " ".join(choice.values()),
)
def test_train_writes_scorable_model_for_every_method(inputs, tmp_path, choice):
    path = tmp_path / "model"
    settings = FAST_SETTINGS | FAST_METHOD_SETTINGS.get(choice["method"], {})
    _, detector = train(*inputs, path, settings=settings, return_model=True, **choice)
    assert (score(inputs[0], path)["stage"] == "score").all()
    cohort = Cohort(inputs[0])
    expected = detector.score(cohort.volume("p0-prone"), cohort.candidates("p0-prone"))
    pd.testing.assert_frame_equal(cohort.scored("p0-prone")[expected.columns], expected)
    findings = cohort.findings()
    assert findings["marked"].equals(findings["score"] >= detector.threshold)
    assert ("uncertainty" in findings) == (choice["method"] == "gpr")
    if choice["method"] == "gpr":
        assert (findings.loc[findings["marked"], "uncertainty"] > 0).all()


def test_train_command_writes_model_for_run(mtdist, labelled_cohort, inputs, tmp_path):
    path = tmp_path / "new directory" / "gpr.mtdist"
    options = "--method", "gpr", "--set", "n-search=48", *OPTIONS
    process = mtdist("train", *make_input_options(inputs), "--out", path, *options, "--json")
    summary = json.loads(process.stdout)
    assert summary["lesions"] == len(pd.read_csv(inputs[1])) and summary["folds"] == 2
    false_marks = [step["false_marks"] for step in summary["steps"]]
    assert false_marks == sorted(false_marks, reverse=True)
    assert "may miss polyps that the starter model finds" in process.stderr
    assert summary["threshold"] == load_model(path).threshold
    assert select_training_patients(path, ["p0", "p9"]) == ["p0"]
    image = labelled_cohort.images / "p2-supine.nii"
    mtdist("run", image, "--cohort", tmp_path / "other", "--model", path, code=1)
    findings = pd.read_csv(tmp_path / "other" / "findings.csv")
    assert findings["marked"].any() and findings["uncertainty"].notna().any()


def test_train_on_cluster_matches_single_process(inputs, tmp_path, client, monkeypatch):
    monkeypatch.setattr(fitting, "PATCHES_PER_BATCH", 6)  # so that the sums are spread over tasks
    settings = FAST_SETTINGS | {"copies": 2, "hard_negatives": 1, "n_centres": 32}
    local, distributed = (
        train(*inputs, tmp_path / name, method="compact", settings=settings, client=client_option)
        for name, client_option in (("alone", None), ("shared", client))
    )
    pd.testing.assert_frame_equal(local, distributed, rtol=0, atol=1e-6)
    assert local.groupby("patient_id")["fold"].nunique().max() == 1


def test_train_returns_model_that_file_cannot_store(inputs, tmp_path, client):
    options = {"method": ExtraTreesRegressor(3, random_state=0), "settings": FAST_SETTINGS}
    with pytest.raises(InputError, match="cannot store the class ExtraTreesRegressor"):
        train(*inputs, tmp_path / "model", **options)
    _, detector = train(*inputs, return_model=True, **options)
    assert (score(inputs[0], detector, client)["stage"] == "score").all()
    cohort = Cohort(inputs[0])
    expected = detector.score(cohort.volume("p1-supine"), cohort.candidates("p1-supine"))
    np.testing.assert_array_equal(cohort.scored("p1-supine")["score"], expected["score"])


def test_train_command_accepts_review_without_truth(mtdist, inputs, tmp_path):
    held_out = train(*inputs, settings=FAST_SETTINGS)
    review = held_out.groupby(["scan_id", "label"]).head(2)
    review.drop(columns="patient_id").round(2).to_csv(tmp_path / "review.csv", index=False)
    arguments = "--cohort", inputs[0], "--labels", tmp_path / "review.csv", *OPTIONS
    printed = mtdist("train", *arguments, "--out", tmp_path / "model").stdout
    polyps = review["label"].sum()
    assert f"{polyps} polyp and {len(review) - polyps} other candidates" in printed


def test_train_does_not_replace_foreign_files(inputs, tmp_path):
    truth = shutil.copy(inputs[1], tmp_path / "truth.csv")
    with zipfile.ZipFile(tmp_path / "data.zip", "w") as archive:
        archive.writestr("header.json", "{}")
    for out, message in [
        (truth, "not an mtdist model"),
        (tmp_path / "data.zip", "not an mtdist model"),
        (tmp_path, "a directory"),
        (truth / "x", "written"),
    ]:
        with pytest.raises(InputError, match=message):
            train(*inputs, out)
    assert truth.read_bytes() == inputs[1].read_bytes()


def test_train_rejects_invalid_options(mtdist, inputs, tmp_path):
    process = mtdist(
        "train", *make_input_options(inputs), "--out", tmp_path / "model", "--set=sigma", code=2
    )
    assert "NAME=VALUE" in process.stderr and "Traceback" not in process.stderr
    with pytest.raises(InputError, match="do not apply to a Recipe"):
        train(*inputs, method=make_recipe(), reduction="pca")
    with pytest.raises(InputError, match="one of svr"):
        train(*inputs, method="cnn")
    with pytest.raises(InputError, match="patches, and this `method` takes 250,000"):
        train(*inputs, method="svr", settings={"train_width": 11, "train_step": 1, "copies": 64})


def test_train_and_sweep_reject_truth_in_ras(inputs):
    cohort, truth, scans = inputs
    ras_truth = pd.read_csv(truth)
    ras_truth[["x_mm", "y_mm"]] *= -1
    with pytest.raises(InputError, match="RAS"):
        train(cohort, ras_truth, scans)
    with pytest.raises(InputError, match="RAS"):
        sweep(cohort, ras_truth, scans, grid={})
