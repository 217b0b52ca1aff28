from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score

from mtdist import load_model
from mtdist.colon import FEATURES
from mtdist.massive.tuning import tune_detector

SHAPE_COLUMN, INTENSITY_COLUMN = 2 + FEATURES.index("height"), 2 + FEATURES.index("rim_hu")


class FirstInputClassifier:
    def predict_proba(self, X):
        return expit(np.column_stack([-X[:, 0], X[:, 0]]))


@pytest.fixture(scope="module")
def initial():
    return replace(load_model("starter"), final_classifier=FirstInputClassifier())


def make_examples(patient_count, seed, shifted_column=None, is_implant=False):
    """Return 10 polyps and 30 non-polyps per patient. Column 0 is the initial log odds."""
    labels = np.tile(np.arange(40) < 10, patient_count).astype(int)
    inputs = np.random.default_rng(seed).normal(size=(len(labels), 2 + len(FEATURES)))
    inputs[:, 0] = 2 * inputs[:, 0] + 4 * labels - 2
    if shifted_column:
        inputs[:, shifted_column] += 2.5 * labels
    patient_ids = np.repeat(np.arange(patient_count).astype(str), 40)
    table = pd.DataFrame({"patient_id": patient_ids, "label": labels, "diameter_mm": 8.0})
    return table.assign(is_implant=is_implant & (labels == 1)), inputs


def measure_auc(detector, shifted_column):
    table, inputs = make_examples(50, 99, shifted_column)
    return roc_auc_score(table["label"], detector.score_final_inputs(inputs, table))


def test_tune_detector_learns_feature_that_initial_model_ignores(initial):
    tuned, _ = tune_detector(initial, *make_examples(12, 0, INTENSITY_COLUMN), 12)
    assert measure_auc(initial, INTENSITY_COLUMN) < 0.94
    assert measure_auc(tuned, INTENSITY_COLUMN) > 0.97
    assert set(initial.patients.digests) < set(tuned.patients.digests)


@pytest.mark.parametrize("patient_count", [2, 12])
@pytest.mark.parametrize("seed", range(2))
def test_tune_detector_keeps_initial_model_without_evidence(initial, patient_count, seed):
    tuned, _ = tune_detector(initial, *make_examples(patient_count, seed), patient_count)
    assert tuned.final_classifier is initial.final_classifier
    assert tuned.threshold == initial.threshold


def test_tune_detector_needs_five_patients(initial):
    tuned, _ = tune_detector(initial, *make_examples(4, 0, INTENSITY_COLUMN), 4)
    assert tuned.final_classifier is initial.final_classifier


def test_tune_detector_ignores_intensity_of_implants(initial):
    tuned, _ = tune_detector(initial, *make_examples(12, 0, INTENSITY_COLUMN, True), 12, False)
    assert tuned.final_classifier is initial.final_classifier


def test_tune_detector_excludes_unlabeled_polyps(initial):
    table, inputs = make_examples(12, 0, SHAPE_COLUMN, True)
    polyp_rows = [15, 135, 255]
    inputs[polyp_rows, 0], inputs[polyp_rows, SHAPE_COLUMN] = 4, 3
    tuned, held_out = tune_detector(initial, table, inputs, 12, has_labels=False)
    assert held_out["is_suspect"][polyp_rows].all() and held_out["is_suspect"].sum() <= 6
    assert (tuned.score_final_inputs(inputs, table)[polyp_rows] >= tuned.threshold).all()
    assert measure_auc(tuned, SHAPE_COLUMN) > 0.96
