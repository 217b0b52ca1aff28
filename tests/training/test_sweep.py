import json

import numpy as np
import pandas as pd
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score

from mtdist import InputError, sweep, train

FAST_SETTINGS = {"train_step": 5, "score_step": 5, "polyps": 4, "non_polyps": 4, "folds": 2}
GRID = {"kernel": ["gaussian", "linear"], "sigma": [0.7, 2]}


@pytest.fixture(scope="module")
def inputs(labelled_cohort):
    return labelled_cohort.cohort, labelled_cohort.truth, labelled_cohort.scans


@pytest.fixture(scope="module")
def sweep_result(inputs):
    return sweep(*inputs, grid=GRID, sigma_w=[2, 3.3], preset="paper", settings=FAST_SETTINGS)


def test_sweep_scores_match_train(inputs, sweep_result):
    assert dict(sweep_result["auc"].sizes) == {"point": 3, "sigma_w": 2}
    np.testing.assert_array_equal(sweep_result["sigma"], [0.7, 2, np.nan])
    point = sweep_result.sel(point="svr kernel=gaussian sigma=2", sigma_w=2)
    trained = train(*inputs, preset="paper", settings=FAST_SETTINGS | {"sigma": 2, "sigma_w": 2})
    survivors = trained[trained["survived"]]
    np.testing.assert_allclose(point["score"], survivors["massive_score"], atol=1e-9)
    assert point["auc"] == pytest.approx(roc_auc_score(survivors["label"], point["score"]))
    polyp = point["label"] == 1
    removed = (point["score"][~polyp] < point["score"][polyp].min()).mean()
    assert point["false_positives_removed"] == removed


def test_sweep_resumes_and_reuses_fits_for_new_widths(inputs, sweep_result, tmp_path, client):
    def run_sweep(**changes):
        options = {"grid": GRID, "sigma_w": [2, 3.3], "preset": "paper", "settings": FAST_SETTINGS}
        return sweep(*inputs, tmp_path, **options | changes)

    first = run_sweep(grid={"kernel": "linear"}, sigma_w=[9])
    corrupt = next((tmp_path / "fits").iterdir())
    corrupt.write_bytes(corrupt.read_bytes()[:300])
    second = run_sweep(client=client)
    assert (first.attrs["fits_made"], second.attrs["fits_made"]) == (2, 5)
    np.testing.assert_allclose(second["score"], sweep_result["score"], atol=1e-6)
    xr.testing.assert_equal(xr.load_dataset(tmp_path / "sweep.nc"), second)
    assert run_sweep().attrs["fits_made"] == 0


def test_sweep_reuses_no_fit_for_other_labels_or_settings(inputs, tmp_path):
    fewer = pd.read_csv(inputs[1])[1:]
    for truth, C in [(inputs[1], 1), (fewer, 1), (fewer, 2)]:
        options = {"grid": {"C": C}, "preset": "paper", "settings": FAST_SETTINGS}
        assert sweep(inputs[0], truth, inputs[2], tmp_path, **options).attrs["fits_made"] == 2


def test_sweep_command_leaves_one_patient_out(mtdist, inputs, tmp_path):
    arguments = ["sweep", "--cohort", inputs[0], "--truth", inputs[1], "--scans", inputs[2]]
    arguments += [f"--set={name}={value}" for name, value in FAST_SETTINGS.items()]
    arguments += ["--grid", "method=svr,compact", "--set", "n-centres=16", "--folds", "loo"]
    result = json.loads(mtdist(*arguments, "--out", tmp_path, "--sigma-w", "2,4", "--json").stdout)
    assert result["fits_made"] == 2 * 4 and len(result["results"]) == 2 * 2
    dataset = xr.load_dataset(tmp_path / "sweep.nc")
    pairs = set(zip(dataset["patient_id"].values, dataset["held_out_in"].values, strict=True))
    assert len(pairs) == len(set(dataset["held_out_in"].values)) == 4
    rerun = mtdist(*arguments, "--out", tmp_path)
    assert "compact" in rerun.stdout and "sweeping" not in rerun.stderr
    assert len(pd.read_csv(tmp_path / "sweep.csv")) == 2 * 11
    assert all((tmp_path / name).stat().st_size for name in ("points.png", "sigma_w.png"))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"grid": {"kernel": ["gausian"]}}, "`kernel` must be one of"),
        ({"grid": {"sigma": range(1, 200), "C": range(1, 200)}}, "1 to 10,000 points"),
        ({"grid": {}, "sigma_w": [0]}, "`sigma_w` must be finite"),
        ({"grid": {"sigma_w": [1]}}, "pass its values as `sigma_w`"),
    ],
)
def test_sweep_rejects_invalid_grid_before_fitting(inputs, tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        sweep(*inputs, tmp_path, **options)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["sweep.nc", "sweep.csv", "points.png"])
def test_sweep_does_not_replace_foreign_files(inputs, tmp_path, name):
    (tmp_path / name).write_text("user data")
    with pytest.raises(InputError, match=f"{name} was not written by a sweep"):
        sweep(*inputs, tmp_path, grid=GRID)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user data"]
