import io
import json
import pickle
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pytest
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.tree import DecisionTreeRegressor

from mtdist import InputError
from mtdist.massive import fit_detector
from mtdist.storage.model.file import (
    STARTER_MODEL,
    compute_model_digest,
    get_model_description,
    load_model,
    save_model,
    select_training_patients,
)
from tests.massive.synthetic import FAST_METHOD_SETTINGS, make_small_recipe, make_training_data

TRAINING_DATA = make_training_data(patients=4)
CUBES = TRAINING_DATA[3][0][:, 0]


def fit_model(*method, **settings):
    return fit_detector(
        make_small_recipe(*method, folds=2, hard_negatives=0, **settings), *TRAINING_DATA
    )[0]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.mtdist"
    save_model(fit_model("svr"), path)
    return path


def rewrite_member(saved, path, name, change):
    with zipfile.ZipFile(saved) as old, zipfile.ZipFile(path, "w") as new:
        for member in old.namelist():
            new.writestr(member, change(old.read(member)) if member == name else old.read(member))
    return path


@pytest.mark.parametrize(
    "method",
    [
        ("svr", "paper"),
        ("gpr",),
        ("ann",),
        ("experts",),
        ("compact",),
        ("svr", "default", "eigenmap"),
        (make_pipeline(PCA(5), Ridge()),),
    ],
    ids=str,
)
def test_save_model_round_trips_every_method(method, tmp_path):
    detector = fit_model(*method, **FAST_METHOD_SETTINGS.get(str(method[0]), {}))
    save_model(detector, tmp_path / "model")
    loaded = load_model(tmp_path / "model")
    (spec, before), (loaded_spec, after) = detector.scorers[0], loaded.scorers[0]
    assert (spec, detector.threshold) == (loaded_spec, loaded.threshold)
    np.testing.assert_allclose(
        before.score_cubes(CUBES), after.score_cubes(CUBES), rtol=0, atol=1e-7
    )
    assert loaded.has_uncertainty == (method[0] == "gpr")
    if loaded.has_uncertainty:
        np.testing.assert_array_equal(
            before.compute_uncertainty(CUBES), after.compute_uncertainty(CUBES)
        )
    save_model(loaded, tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "model").read_bytes()


def test_save_model_stores_patient_digests_without_ids(saved):
    assert select_training_patients(saved, ["patient 3", "patient 4", "patient 3"]) == ["patient 3"]
    with zipfile.ZipFile(saved) as archive:
        assert not any(b"patient 3" in archive.read(name) for name in archive.namelist())
    assert "4 patients" in get_model_description(saved)


def test_load_model_rereads_changed_file(saved, tmp_path):
    path = tmp_path / "model"
    save_model(load_model(saved), path)
    assert load_model(path) is load_model(path) and compute_model_digest(
        path
    ) == compute_model_digest(saved)
    save_model(replace(load_model(saved), threshold=0.125), path)
    assert load_model(path).threshold == 0.125 and compute_model_digest(
        path
    ) != compute_model_digest(saved)


def test_save_model_rejects_unlisted_regressor_and_keeps_file(tmp_path):
    detector, path = fit_model(DecisionTreeRegressor(max_depth=2)), tmp_path / "model"
    path.write_text("old")
    with pytest.raises(InputError, match="cannot store the class DecisionTreeRegressor"):
        save_model(detector, path)
    assert path.read_text() == "old"
    assert load_model(detector) is detector and select_training_patients(detector, ["patient 0"])
    assert compute_model_digest(detector) != compute_model_digest(replace(detector, threshold=9.0))


def test_load_model_rejects_or_tolerates_bit_flips(saved, tmp_path):
    content, rejected_count = saved.read_bytes(), 0
    rng = np.random.default_rng(0)
    for index, offset in enumerate([*rng.integers(len(content), size=60), *range(-120, 0)]):
        corrupt = bytearray(content)
        corrupt[offset] ^= 1 << int(rng.integers(8))
        (path := tmp_path / str(index)).write_bytes(corrupt)
        try:
            load_model(path)
            assert compute_model_digest(path) == compute_model_digest(saved)
        except InputError as error:
            assert str(path) in str(error)
            rejected_count += 1
    assert rejected_count > 50


def test_load_model_rejects_foreign_files(saved, tmp_path):
    np.savez(tmp_path / "arrays.npz", x=[1])
    (tmp_path / "pickle").write_bytes(pickle.dumps(load_model(saved)))
    (tmp_path / "half").write_bytes(saved.read_bytes()[:2000])
    (tmp_path / "empty").touch()
    for path in tmp_path.iterdir():
        with pytest.raises(InputError, match="not an mtdist model, or it is corrupt"):
            compute_model_digest(path)
    for path in (tmp_path, tmp_path / "absent"):
        with pytest.raises(InputError, match="cannot be read"):
            load_model(path)


def make_pickled_array(_):
    np.save(content := io.BytesIO(), np.array([{}]), allow_pickle=True)
    return content.getvalue()


@pytest.mark.parametrize(
    "name, change, message",
    [
        ("header.json", lambda x: json.dumps(json.loads(x) | {"version": 99}), "upgrade mtdist"),
        ("detector.json", lambda x: x.replace(b"CubeSpec", b"Counter"), "'Counter', which"),
        ("detector.json", lambda x: x.replace(b'["', b'["old_', 1), "needs features.*old_"),
        ("0.npy", make_pickled_array, "corrupt"),
    ],
)
def test_load_model_names_cause_of_failure(saved, tmp_path, name, change, message):
    with pytest.raises(InputError, match=message):
        load_model(rewrite_member(saved, tmp_path / "model", name, change))


def test_save_model_is_private_in_existing_directory(saved, tmp_path):
    tmp_path.chmod(0o755)
    save_model(load_model(saved), tmp_path / "model")
    assert (tmp_path / "model").stat().st_mode & 0o077 == 0


def test_save_model_reproduces_starter_members(tmp_path):
    save_model(load_model(STARTER_MODEL), tmp_path / "model")
    with zipfile.ZipFile(STARTER_MODEL) as starter, zipfile.ZipFile(tmp_path / "model") as copy:
        assert copy.namelist() == starter.namelist()
        for name in set(starter.namelist()) - {"header.json"}:
            assert copy.read(name) == starter.read(name), name


@pytest.mark.parametrize("method", ["compact", "svr", "gpr"])
def test_save_model_round_trips_reduced_kernel_regressors(method, tmp_path):
    detector = fit_model(method, "default", "pca", **FAST_METHOD_SETTINGS.get(method, {}))
    save_model(detector, tmp_path / "model")
    expected, actual = (
        model.scorers[0][1].score_cubes(CUBES)
        for model in (detector, load_model(tmp_path / "model"))
    )
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-7)


def test_starter_model_is_small_and_loads_without_sklearn():
    assert STARTER_MODEL.stat().st_size < 5e6 and "phantoms" in get_model_description(STARTER_MODEL)
    code = (
        "import sys; from mtdist.storage.model.file import *; "
        "load_model(STARTER_MODEL); sys.exit('sklearn' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
