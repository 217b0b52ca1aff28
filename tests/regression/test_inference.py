import os
import platform
import subprocess
import sys
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mtdist._numeric.threads import limit_threads
from mtdist.regression import Expansion, Kernel
from mtdist.regression.inference import Basis
from mtdist.regression.kernels import FUNCTIONS
from tests.regression.reference import compute_kernel_matrix, make_edge_patches


def make_expansion(kernel, X, weights):
    model = Expansion(kernel, X[: len(weights)], weights, 0.25)
    return replace(model, float32_limit=model.measure_float32_limit(X, 1.0))


def predict_reference(model, X):
    kernel = model.kernel
    gram = compute_kernel_matrix(
        kernel.name, X, model.centers, kernel.length, kernel.shape, kernel.linear
    )
    return gram @ model.weights + model.intercept


@pytest.fixture(scope="module")
def model():
    weights = np.random.default_rng(0).uniform(-1, 1, 500)
    return make_expansion(Kernel("gaussian", 1.2), make_edge_patches(1000)[0], weights)


@pytest.mark.parametrize("name", FUNCTIONS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-4), (np.float64, 1e-11)])
@given(st.integers(1, 40), st.integers(1, 70), st.integers(1, 9), st.floats(0.5, 30))
def test_compute_matrix_matches_kernel_formula(
    name, dtype, tolerance, centers, rows, depth, length
):
    rng = np.random.default_rng([centers, rows, depth])
    U, V = rng.normal(size=(centers, depth)), rng.normal(size=(rows, depth))
    expected = compute_kernel_matrix(name, U, V, length, 3, 0.5)
    actual = Basis(Kernel(name, length, 3, 0.5), U, dtype).compute_matrix(V)
    assert np.abs(actual - expected).max() <= tolerance * max(1, np.abs(expected).max())


@pytest.mark.parametrize("name", ["gaussian", "matern", "rational_quadratic", "tanh"])
def test_compute_matrix_is_accurate_and_normal_at_all_magnitudes(name):
    X = np.logspace(-6, 12, 2000)[:, None]
    center = np.full((1, 1), -1.0 if name == "tanh" else 0.0)
    for dtype, tolerance in [(np.float32, 1e-6), (np.float64, 1e-14)]:
        actual = Basis(Kernel(name, 1, 0.3), center, dtype).compute_matrix(X)
        assert np.abs(actual - compute_kernel_matrix(name, center, X, 1, 0.3)).max() < tolerance
        assert np.abs(actual).min() > np.finfo(np.float32).tiny


def test_predict_uses_float32_for_typical_model(model):
    X = make_edge_patches(700, seed=1)[0]
    assert 1e-9 < np.abs(model.predict(X) - predict_reference(model, X)).max() < 1e-4


@pytest.mark.parametrize(
    ("kernel", "scale", "offset", "weight"),
    [
        (Kernel("gaussian", 1.2), 1, 1e5, 1),
        (Kernel("gaussian", 2400), 2000, -1000, 1e4),
        (Kernel("gaussian", 0.5), 2000, -1000, 1),
        (Kernel("matern", 30), 1, 0, 1e5),
        (Kernel("gaussian", 1.2, linear=5), 1, 30, 1),
        (Kernel("polynomial", shape=4), 1, 0, 1),
        (Kernel("linear"), 2000, -1000, 1),
    ],
)
def test_predict_is_accurate_for_ill_conditioned_models(kernel, scale, offset, weight):
    X = make_edge_patches(900)[0].astype(float) * scale + offset
    model = make_expansion(kernel, X[:600], np.random.default_rng(0).uniform(-weight, weight, 300))
    assert np.abs(model.predict(X) - predict_reference(model, X)).max() < 1e-3


def test_predict_uses_float64_for_distant_rows():
    X = make_edge_patches(600)[0].astype(float)
    model = make_expansion(Kernel("linear"), X, np.random.default_rng(0).uniform(-1, 1, 100))
    assert model.float32_limit > 0
    mixed = np.vstack([X[:5], X[:5] * 1e6, X[:5] * 1e60])
    np.testing.assert_allclose(model.predict(mixed), predict_reference(model, mixed), 1e-11, 1e-3)


def test_predict_is_independent_of_batch_layout_and_threads(model):
    X = make_edge_patches(3000, seed=2)[0]
    X[::7] *= 3
    expected = model.predict(X)
    with limit_threads(1):
        assert (model.predict(X[::-1])[::-1] == expected).all()
    assert (model.predict(X[5:6]) == expected[5]).all()
    assert (model.predict(np.asfortranarray(X, float)) == expected).all()


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_predict_patches_matches_predict(model, dtype):
    rng = np.random.default_rng(0)
    cube = rng.uniform(0, 0.5, (12, 12, 12)).astype(dtype)
    starts, offsets = rng.integers(200, 1500, 90), rng.integers(-200, 200, 171)
    expected = model.predict(cube.ravel()[starts[:, None] + offsets])
    assert (model.predict_patches(cube, starts, offsets) == expected).all()
    for invalid_starts in (starts + 500, starts - 500):
        with pytest.raises(IndexError):
            model.predict_patches(cube, invalid_starts, offsets)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_predict_rejects_non_finite_input(model, bad):
    X = make_edge_patches(100)[0]
    X[77, 100] = bad
    with pytest.raises(ValueError, match="NaN, infinity"):
        model.predict(X)


def test_expansion_rejects_mismatched_shapes(model):
    with pytest.raises(ValueError, match="171 features"):
        model.predict(np.zeros((3, 170)))
    with pytest.raises(ValueError, match="one value per center"):
        replace(model, weights=model.weights[:-1])


def test_predict_does_not_allocate_kernel_matrix(model):
    X = np.tile(make_edge_patches(1000)[0], (30, 1))
    model.predict(X[:9])
    tracemalloc.start()
    with limit_threads(2):
        model.predict(X)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < X.nbytes / 4


OTHER_CPU = """
import sys, numpy as np
from mtdist._numeric import simd
from mtdist.regression import Kernel, inference, kernels
from tests.regression.reference import compute_kernel_matrix
U, V = np.random.default_rng(0).normal(size=(2, 37, 5))
for name in kernels.FUNCTIONS:
    actual = inference.Basis(Kernel(name, 2, 3), U, np.float32).compute_matrix(V)
    np.testing.assert_allclose(actual, compute_kernel_matrix(name, U, V, 2, 3), 1e-5, 1e-5)
print(simd.REGISTER_BYTES, "sklearn" in sys.modules)
"""


@pytest.mark.parametrize(("features", "size"), [("", 16), ("+avx,+avx2,+fma", 32)])
def test_compute_matrix_is_correct_with_narrower_registers(features, size, tmp_path, pytestconfig):
    if features and platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("AVX2 is x86's")
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": features}
    environment = {**os.environ, **cpu, "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", OTHER_CPU]
    output = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True)
    assert output.split() == [str(size), "False"]
