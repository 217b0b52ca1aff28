import json
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

from mtdist import Cohort, InputError, load_model, save_model, train
from mtdist.cli import app
from mtdist.massive.discriminant import SoftScaler
from mtdist.massive.residual import ResidualClassifier
from mtdist.pipeline.training import tuning_examples


def test_train_with_init_keeps_starter_and_records_patients(labelled_cohort, tmp_path):
    inputs = labelled_cohort.cohort, labelled_cohort.truth, labelled_cohort.scans
    result = train(*inputs, path := tmp_path / "model", init="starter")
    tuned, starter = load_model(path), load_model("starter")
    assert result["score"].equals(result["initial_score"]) and tuned.threshold == starter.threshold
    patient_ids = ["phantom-900000", "p0"]
    assert tuned.patients.select_members([*patient_ids, "p9"]) == patient_ids
    with pytest.raises(InputError, match="`init` was trained on 4 of these patients"):
        train(*inputs, init=path)


def test_train_command_implants_without_labels(labelled_cohort, tmp_path, monkeypatch):
    # A tiny phantom has little wall.
    monkeypatch.setattr(tuning_examples, "IMPLANT_COUNTS", (1,))
    monkeypatch.setattr(tuning_examples, "AVOIDED_CANDIDATE_COUNT", 0)
    monkeypatch.setattr("mtdist.cli.training.open_cluster", lambda *_: nullcontext())
    arguments = ["train", "--cohort", labelled_cohort.cohort, "--out", tmp_path / "model"]
    arguments += ["--init", "starter", "--implant", "--json"]
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    summary = json.loads(result.stdout)
    candidates, *_, marks = summary["steps"]
    assert (summary["scans"], summary["lesions"]) == (6, 6) and marks["found"] >= 3
    assert (
        candidates["false_marks"] == Cohort(labelled_cohort.cohort).statuses()["candidates"].sum()
    )
    assert load_model(tmp_path / "model").patients.select_members(["p3"])


def test_save_model_round_trips_residual_classifier(labelled_cohort, tmp_path):
    starter, cohort = load_model("starter"), Cohort(labelled_cohort.cohort)
    scan = cohort.volume("p0-prone"), cohort.candidates("p0-prone")
    inputs = np.nan_to_num(starter.compute_final_inputs(*scan))
    scaler = SoftScaler().fit(inputs, np.arange(len(inputs)) % 2)
    weights = np.full(inputs.shape[1], 0.1)
    residual = ResidualClassifier(starter.final_classifier, scaler, weights, 0.5)
    tuned = replace(starter, final_classifier=residual)
    save_model(tuned, tmp_path / "model")
    expected = tuned.score(*scan)
    pd.testing.assert_frame_equal(load_model(tmp_path / "model").score(*scan), expected)
    assert not np.allclose(expected["score"], starter.score(*scan)["score"])


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"init": None}, "`implant` requires `init`"),
        ({"method": "svr"}, "do not apply with `init`"),
        ({"settings": {"sigma": 2}}, "may have folds and seed, got 'sigma'"),
        ({"init": replace(load_model("starter"), final_classifier=None)}, "a final classifier"),
    ],
)
def test_train_rejects_invalid_tuning_arguments(labelled_cohort, arguments, message):
    with pytest.raises(InputError, match=message):
        train(labelled_cohort.cohort, **{"init": "starter", "implant": True} | arguments)
