import json
import zipfile

import numpy as np
import pytest

import mtdist
from mtdist.massive import fit_detector
from mtdist.massive.false_marks import FalseMarkCurve
from mtdist.storage.model.file import STARTER_MODEL, compute_model_digest
from tests.massive.synthetic import make_small_recipe, make_training_data


@pytest.mark.parametrize("decimals", [2, 12])
@pytest.mark.parametrize("rate", [0.5, 2, 7.3, 1000])
def test_find_threshold_approaches_rate_from_below(rate, decimals):
    scores = np.random.default_rng(0).beta(1, 4, 20_000).round(decimals)
    threshold = FalseMarkCurve.from_scores(scores, 200).find_threshold(rate)
    min_fraction = 0.97 if decimals == 12 else 0.8  # tied scores are marked together
    assert min_fraction * min(rate, 100) <= np.sum(scores >= threshold) / 200 <= rate


def test_fit_detector_stores_curve_of_held_out_non_polyps(tmp_path):
    table, labels, *arrays = make_training_data(patients=4)
    recipe = make_small_recipe("compact", folds=2, hard_negatives=0)
    detector, held_out = fit_detector(recipe, table, labels, *arrays)
    mtdist.save_model(detector, path := tmp_path / "model.mtdist")
    threshold = mtdist.load_model(path).false_marks.find_threshold(2)
    false_mark_count = np.sum(held_out["score"][np.asarray(labels) == 0] >= threshold)
    assert false_mark_count == 2 * table["scan_id"].nunique()
    with zipfile.ZipFile(path) as archive:
        assert json.loads(archive.read("header.json"))["version"] == 2


def test_starter_has_curve_and_released_digest():
    assert mtdist.load_model("starter") is mtdist.load_model(STARTER_MODEL)
    assert mtdist.load_model("starter").false_marks is not None
    assert compute_model_digest("starter").startswith("d0c781d76c88d570a829")
