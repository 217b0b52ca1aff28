import pickle

import numpy as np
import pytest
from sklearn.exceptions import NotFittedError

from mtdist._numeric.threads import limit_threads
from mtdist.regression import CompactKernelRegressor, KernelSVR
from mtdist.regression.compact import WEIGHT_RIDGE
from tests.regression.reference import compute_kernel_matrix, make_edge_patches


@pytest.mark.parametrize("alpha", [3, 1e-5])
def test_fit_solves_least_squares_problem(alpha):
    X, y = make_edge_patches(3000)
    weights = np.random.default_rng(0).uniform(0, 2, 3000)
    model = CompactKernelRegressor(60, alpha=alpha).fit(X, y, weights)
    features, gram = (
        compute_kernel_matrix("gaussian", U, model.centers_, model.sigma_)
        for U in (X, model.centers_)
    )
    roots = np.sqrt(weights)
    penalty = np.linalg.cholesky(alpha * (gram + WEIGHT_RIDGE * np.eye(60))).T
    design = np.block([[features * roots[:, None], roots[:, None]], [penalty, np.zeros((60, 1))]])
    best = np.linalg.lstsq(design, np.r_[y * roots, np.zeros(60)])[0]
    np.testing.assert_allclose(model.predict(X), features @ best[:-1] + best[-1], atol=5e-4)


def test_solve_from_partial_sums_matches_fit():
    X, y = make_edge_patches(5000)
    full_fit = CompactKernelRegressor(50).fit(X, y)
    model = CompactKernelRegressor(50).choose_centres(X, y)
    with pytest.raises(NotFittedError):
        model.predict(X)
    parts = [pickle.loads(pickle.dumps(model.accumulate(X[n::3], y[n::3]))) for n in range(3)]
    assert sum(parts).weight == 5000
    np.testing.assert_allclose(model.solve(sum(parts)).weights_, full_fit.weights_, 1e-6, 1e-6)
    without = model.solve(sum(parts) - parts[0]).weights_
    np.testing.assert_allclose(without, model.solve(parts[1] + parts[2]).weights_, 1e-6, 1e-6)


def test_solve_rejects_sums_of_other_centers():
    X, y = make_edge_patches(300)
    first, second = (CompactKernelRegressor(20, random_state=n).fit(X, y) for n in range(2))
    with pytest.raises(ValueError, match="other centers"):
        first.solve(second.accumulate(X, y))
    with pytest.raises(ValueError, match="other centers"):
        first.accumulate(X, y) + second.accumulate(X, y)


def test_accumulate_is_independent_of_thread_count():
    X, y = make_edge_patches(5000, depth=20)
    model = CompactKernelRegressor(40).fit(X, y)
    with limit_threads(1):
        single_threaded = model.accumulate(X, y)
    assert (single_threaded.moments == model.accumulate(X, y).moments).all()


def test_fit_with_few_centers_matches_svr_accuracy():
    (X, y), unseen = make_edge_patches(2000), make_edge_patches(1000, 1)
    model, svr = CompactKernelRegressor(64).fit(X, y), KernelSVR().fit(X, y)
    assert len(model.centers_) <= 64 < len(svr.support_) / 4
    assert model.score(*unseen) > svr.score(*unseen) - 0.01


def test_fit_is_invariant_to_units():
    X, y = make_edge_patches(40)
    X = X.astype(float)
    expected = CompactKernelRegressor().fit(X, y).predict(X)
    rescaled = CompactKernelRegressor().fit(X * 2000 - 1000, y * 50 + 7).predict(X * 2000 - 1000)
    np.testing.assert_allclose((rescaled - 7) / 50, expected, atol=1e-4)
