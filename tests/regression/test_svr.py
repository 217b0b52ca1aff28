import tracemalloc

import numpy as np
import pytest
from sklearn.exceptions import ConvergenceWarning
from sklearn.svm import SVR

from mtdist import KernelSVR
from mtdist.regression import smo
from tests.regression.reference import compute_kernel_matrix, make_edge_patches

# Our parameters, libsvm's, and the reference formula's.
CASES = {
    "gaussian": ({}, {"gamma": 1 / 2.88}, ("gaussian", 1.2)),
    "narrow": ({"sigma": 0.35}, {"gamma": 1 / 0.245}, ("gaussian", 0.35)),
    "tight": (
        {"C": 10, "epsilon": 0},
        {"gamma": 1 / 2.88, "C": 10, "epsilon": 0},
        ("gaussian", 1.2),
    ),
    "linear": ({"kernel": "linear"}, {"kernel": "linear"}, ("linear",)),
    "polynomial": (
        {"kernel": "polynomial", "C": 0.01},
        {"kernel": "poly", "degree": 2, "gamma": 1, "coef0": 1, "C": 0.01},
        ("polynomial", 1, 2),
    ),
    "tanh": ({"kernel": "tanh"}, {"kernel": "sigmoid", "gamma": "auto"}, ("tanh", 171**0.5)),
    "tanh 3 1": (
        {"kernel": "tanh", "a": 3, "b": 1},
        {"kernel": "sigmoid", "gamma": 3, "coef0": 1},
        ("tanh", 3**-0.5, 1),
    ),
}


def compute_dual_objective(model, y, name, *formula):
    weights, vectors = model.dual_coef_[0], model.support_vectors_
    energy = weights @ compute_kernel_matrix(name, vectors, vectors, *formula) @ weights
    return weights @ y[model.support_] - model.epsilon * np.abs(weights).sum() - energy / 2


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("working_set", [2048, 200])
def test_fit_reaches_libsvm_optimum(case, working_set, monkeypatch):
    monkeypatch.setattr(smo, "WORKING_SET_SIZE", working_set)
    parameters, libsvm_parameters, formula = CASES[case]
    X, y = make_edge_patches(700)
    model, peer = KernelSVR(**parameters).fit(X, y), SVR(**libsvm_parameters).fit(X, y)
    assert model.converged_
    assert abs(model.dual_coef_.sum()) < 1e-9 and np.abs(model.dual_coef_).max() <= model.C
    assert compute_dual_objective(model, y, *formula) == pytest.approx(
        compute_dual_objective(peer, y, *formula), rel=1e-3
    )
    assert model.dual_objective_ == pytest.approx(
        compute_dual_objective(model, y, *formula), rel=1e-4
    )
    assert np.abs(model.predict(X) - peer.predict(X)).max() < 0.01


@pytest.mark.parametrize("case", CASES)
def test_predict_matches_libsvm_with_same_support_vectors(case):
    parameters, libsvm_parameters, _ = CASES[case]
    X, y = make_edge_patches(600)
    peer, model = SVR(**libsvm_parameters).fit(X, y), KernelSVR(**parameters).fit(X[:9], y[:9])
    model._store_fit(peer.support_vectors_, peer.dual_coef_[0], peer.intercept_[0], X, np.ptp(y))
    unseen = make_edge_patches(500, seed=1)[0]
    assert np.abs(model.predict(unseen) - peer.predict(unseen)).max() < 1e-3


@pytest.mark.parametrize(("scale", "offset"), [(2000, -1000), (1, 1e6)])
def test_fit_is_invariant_to_units(scale, offset):
    X, y = make_edge_patches(600)
    rescaled = X.astype(float) * scale + offset
    original, model = KernelSVR().fit(X, y), KernelSVR(sigma=1.2 * scale).fit(rescaled, y)
    assert np.abs(model.predict(rescaled) - original.predict(X)).max() < 2e-3


def test_default_tanh_kernel_does_not_saturate():
    assert KernelSVR("tanh").fit(*make_edge_patches(600)).score(*make_edge_patches(300, 1)) > 0


def test_fit_warns_at_max_iter():
    X, y = make_edge_patches(300)
    with pytest.warns(ConvergenceWarning, match="stopped after 500 steps"):
        model = KernelSVR("polynomial", degree=6, max_iter=500).fit(X, y)
    assert not model.converged_ and np.isfinite(model.predict(X)).all()


def test_fit_rejects_overflowing_kernel():
    X, y = make_edge_patches(50)
    with pytest.raises(ValueError, match="overflows"):
        KernelSVR("polynomial", degree=60).fit(X * 2000, y)


def test_fit_has_no_support_vectors_inside_epsilon_tube():
    X, y = make_edge_patches(100)
    model = KernelSVR(epsilon=5).fit(X, y)
    assert len(model.support_) == 0
    np.testing.assert_allclose(model.predict(X), (y.max() + y.min()) / 2)


def test_fit_memory_is_not_quadratic():
    X, y = make_edge_patches(20_000, depth=8)
    KernelSVR().fit(X[:20], y[:20])
    tracemalloc.start()
    model = KernelSVR(epsilon=0.2).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert model.converged_ and peak < 100e6
