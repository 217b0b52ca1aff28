import numpy as np
import pytest
from scipy.stats import spearmanr
from sklearn.decomposition import PCA
from sklearn.linear_model import Ridge
from sklearn.manifold import spectral_embedding
from sklearn.pipeline import make_pipeline

from mtdist._numeric.threads import map_threads
from mtdist.regression import KernelGPR, KernelSVR, NeuralRegressor, ReducedRegressor
from tests.regression.reference import compute_kernel_matrix, make_edge_patches


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (2000, 1e5)])
def test_neural_regressor_matches_svr_error_in_any_units(scale, offset):
    (X, y), (unseen, truth) = (
        make_edge_patches(1500, depth=40),
        make_edge_patches(1000, 1, depth=40),
    )
    network = NeuralRegressor(max_iter=200).fit(X.astype(float) * scale + offset, y * scale)
    error = np.mean((network.predict(unseen.astype(float) * scale + offset) / scale - truth) ** 2)
    assert error < 1.2 * np.mean((KernelSVR().fit(X, y).predict(unseen) - truth) ** 2)


def test_pca_reduction_matches_sklearn_pipeline():
    (X, y), unseen = make_edge_patches(400), make_edge_patches(600, 1)[0]
    peer = make_pipeline(PCA(8, svd_solver="full"), Ridge()).fit(X.astype(float), y)
    model = ReducedRegressor(Ridge(), n_components=8).fit(X, y)
    np.testing.assert_allclose(model.predict(unseen), peer.predict(unseen), atol=1e-6)


def make_spiral(count, seed):
    turn = np.sqrt(np.random.default_rng(seed).uniform(25, 225, count))
    return np.column_stack([turn * np.cos(turn), turn * np.sin(turn)]), turn


def test_eigenmap_matches_sklearn_and_unrolls_spiral():
    (X, turn), (unseen, unseen_turn) = make_spiral(500, 0), make_spiral(200, 1)
    model = ReducedRegressor(Ridge(), "eigenmap", n_components=2).fit(X, turn)
    affinity = compute_kernel_matrix("gaussian", model.landmarks_, model.landmarks_, model.width_)
    peer = spectral_embedding(affinity, n_components=2, random_state=0)
    for actual, expected in zip(model.reduce(model.landmarks_).T, peer.T, strict=True):
        assert abs(np.corrcoef(actual, expected)[0, 1]) > 0.995
    assert abs(spearmanr(model.reduce(unseen)[:, 0], unseen_turn).statistic) > 0.99
    assert np.isfinite(model.reduce(unseen * 1e6)).all()


@pytest.mark.parametrize("method", ["pca", "eigenmap"])
def test_reduced_regressor_passes_on_return_std(method):
    (X, y), (unseen, truth) = make_edge_patches(400), make_edge_patches(300, 1)
    model = ReducedRegressor(KernelGPR(n_search=200), method).fit(X, y)
    mean, deviation = model.predict(unseen, return_std=True)
    assert np.mean((mean - truth) ** 2) < 0.3 * truth.var()
    assert 0.85 < np.mean(np.abs(mean - truth) < 2 * deviation) < 1


def test_neural_regressor_does_not_warn_in_concurrent_fits(recwarn):
    X, y = make_edge_patches(200, depth=10)
    networks = map_threads(lambda _: NeuralRegressor(max_iter=20).fit(X, y), range(4))
    assert all(10 < network.n_iter_ <= 20 for network in networks) and not recwarn.list
