import numpy as np
import pytest
from scipy.stats import multivariate_normal
from sklearn.gaussian_process import GaussianProcessRegressor, kernels

from mtdist import InputError, KernelGPR
from mtdist.regression import gpr, likelihood
from tests.regression.reference import compute_kernel_matrix, make_edge_patches


def make_data(count, seed=0):
    X, y = make_edge_patches(count, seed, depth=30)
    return X.astype(float), y


def compute_covariance(model, U, V):
    values, name = model.hyperparameters_, model.covariance.removesuffix("_linear")
    parameters = values["length"], values.get("alpha"), values.get("linear", 0)
    return values["amplitude"] * compute_kernel_matrix(name, U, V, *parameters)


@pytest.mark.parametrize("name", ["matern", "rational_quadratic", "gaussian", "gaussian_linear"])
def test_exact_fit_matches_sklearn(name):
    (X, y), unseen = make_data(200), make_data(50, 1)[0]
    model = KernelGPR(name).fit(X, y)
    values = model.hyperparameters_
    shape = {
        "matern": kernels.Matern(values["length"], nu=1.5),
        "rational_quadratic": kernels.RationalQuadratic(values["length"], values.get("alpha")),
    }.get(name, kernels.RBF(values["length"]))
    if name == "gaussian_linear":
        shape += values["linear"] * kernels.DotProduct(0, "fixed")
    kernel = values["amplitude"] * shape + kernels.WhiteKernel(values["noise"])
    peer = GaussianProcessRegressor(kernel, optimizer=None).fit(X, y)
    np.testing.assert_allclose(model.predict(unseen, True), peer.predict(unseen, True), atol=1e-4)
    assert model.log_marginal_likelihood_ == pytest.approx(peer.log_marginal_likelihood(), abs=1e-3)


def test_hyperparameter_search_matches_sklearn():
    X, y = make_data(200)
    peer = GaussianProcessRegressor(1.0 * kernels.Matern(nu=1.5) + kernels.WhiteKernel(0.1))
    best = peer.fit(X, y).log_marginal_likelihood()
    assert KernelGPR().fit(X, y).log_marginal_likelihood_ == pytest.approx(best, abs=0.01)


def test_neural_network_covariance_matches_formulas():
    (X, y), unseen = make_data(150), make_data(40, 1)[0]
    model = KernelGPR("neural_network").fit(X, y)
    noise = model.hyperparameters_["noise"]
    gram, cross = (
        compute_covariance(model, X, X) + noise * np.eye(150),
        compute_covariance(model, X, unseen),
    )
    variance = compute_covariance(model, unseen, unseen) - cross.T @ np.linalg.solve(gram, cross)
    expected = cross.T @ np.linalg.solve(gram, y), np.sqrt(variance.diagonal() + noise)
    np.testing.assert_allclose(model.predict(unseen, return_std=True), expected, atol=1e-4)
    density = multivariate_normal(cov=gram).logpdf(y)
    assert model.log_marginal_likelihood_ == pytest.approx(density, abs=1e-3)


@pytest.mark.parametrize("name", gpr.COVARIANCES)
@pytest.mark.parametrize("noise", [0.02, 0])
def test_log_likelihood_gradient_matches_finite_differences(name, noise):
    X, y = make_data(60)
    values = likelihood.Hyperparameters(0.3, 0.6, noise, 0.7, 0.2 * (name == "gaussian_linear"))
    gradient = likelihood.compute_log_likelihood(name, values, X, y)[1]
    assert set(gradient) == set(likelihood.get_parameter_names(name))
    for key, slope in gradient.items():
        shifted = (
            values._replace(**{key: getattr(values, key) * np.exp(h)}) for h in (1e-4, -1e-4)
        )
        above, below = (
            likelihood.compute_log_likelihood(name, point, X, y)[0] for point in shifted
        )
        assert slope == pytest.approx((above - below) / 2e-4, rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("name", gpr.COVARIANCES)
def test_projected_process_matches_formulas(name, monkeypatch):
    monkeypatch.setattr(gpr, "BLOCK_SIZE", 128)
    monkeypatch.setattr(gpr, "MAX_VARIANCE_CENTERS", 25)
    (X, y), unseen = make_data(300), make_data(150, 1)[0]
    model = KernelGPR(name, length=0.7, noise=0.02, n_active=40, n_search=80).fit(X, y)

    def predict_reference(centers):
        inner, cross, new = (compute_covariance(model, centers, V) for V in (centers, X, unseen))
        system = 0.02 * inner + cross @ cross.T
        removed = new.T @ (np.linalg.solve(inner, new) - 0.02 * np.linalg.solve(system, new))
        variance = (compute_covariance(model, unseen, unseen) - removed).diagonal() + 0.02
        return new.T @ np.linalg.solve(system, cross @ y), np.sqrt(variance)

    mean, deviation = model.predict(unseen, return_std=True)
    np.testing.assert_allclose(mean, predict_reference(model.centers_)[0], atol=1e-3)
    np.testing.assert_allclose(deviation, predict_reference(model.centers_[:25])[1], atol=1e-4)


def test_auto_active_count_keeps_exact_mean_and_small_variance_factor(monkeypatch):
    for name, value in [
        ("AUTO_MAX_EXACT_SAMPLES", 250),
        ("AUTO_ACTIVE_COUNT", 150),
        ("MAX_VARIANCE_CENTERS", 100),
    ]:
        monkeypatch.setattr(gpr, name, value)
    (X, y), unseen = make_data(300), make_data(50, 1)[0]
    assert len(KernelGPR(n_search=80).fit(X, y).centers_) == 150
    model, exact = (
        KernelGPR(n_active=n, n_search=80).fit(X[:250], y[:250]) for n in ("auto", None)
    )
    assert model.variance_factor_.shape == (100, 100)
    (mean, deviation), expected = model.predict(unseen, True), exact.predict(unseen, True)
    np.testing.assert_allclose(mean, expected[0], atol=1e-9)
    np.testing.assert_allclose(deviation, expected[1], rtol=0.2)


def test_active_subset_is_balanced():
    X, y = make_data(400)
    y[100:] = 0
    centers = KernelGPR(n_active=60, n_search=50).fit(X, y).centers_
    rows = [np.flatnonzero((center == X).all(axis=1))[0] for center in centers]
    assert len(set(rows)) == 60 and np.count_nonzero(y[rows]) == 30


@pytest.mark.parametrize("name", ["matern", "gaussian"])
@pytest.mark.parametrize("noise", [0, 1e-5])
def test_search_with_low_noise_finds_maximum(name, noise):
    (X, y), unseen = make_edge_patches(300, depth=12), make_edge_patches(300, 1, depth=12)
    model = KernelGPR(name, noise=noise).fit(X, y)
    fixed = [KernelGPR(name, length, noise=noise).fit(X, y) for length in (0.003, 0.03, 0.1, 0.3)]
    assert model.log_marginal_likelihood_ > max(m.log_marginal_likelihood_ for m in fixed) - 0.01
    assert np.corrcoef(model.predict(unseen[0]), unseen[1])[0, 1] > 0.3


def test_predict_std_is_independent_of_batch():
    (X, y), unseen = make_data(100), make_data(30, 1)[0]
    model = KernelGPR().fit(X, y)
    single_row_std = [model.predict(row[None], return_std=True)[1][0] for row in unseen]
    np.testing.assert_allclose(single_row_std, model.predict(unseen, return_std=True)[1], rtol=1e-9)


def test_noiseless_fit_interpolates_samples():
    X, y = make_edge_patches(250)
    mean, deviation = KernelGPR(noise=0).fit(X, y).predict(X, return_std=True)
    assert np.abs(mean - y).max() < 1e-3 and deviation.max() < 1e-3


@pytest.mark.parametrize("name", gpr.COVARIANCES)
@pytest.mark.parametrize("n_active", [None, 50])
def test_noiseless_fit_accepts_duplicate_and_zero_samples(name, n_active):
    X, y = make_data(60)
    X[:20] = 0
    X, y = np.tile(X, (2, 1)), np.tile(y, 2)
    model = KernelGPR(name, noise=0, n_active=n_active).fit(X, y)
    assert np.isfinite(model.predict(X, return_std=True)).all()
    assert model.score(X, y) > 0.3


def test_fit_is_invariant_to_units():
    X, y = make_data(150)
    original, shifted = KernelGPR().fit(X, y), KernelGPR().fit(X * 2000 + 1e5, y * 300)
    np.testing.assert_allclose(
        shifted.predict(X * 2000 + 1e5) / 300, original.predict(X), atol=1e-3
    )


def test_fit_rejects_exact_fit_over_memory_limit():
    with pytest.raises(InputError, match="`n_active` must be <= 16000"):
        KernelGPR(n_active=None).fit(np.zeros((50_000, 2)), np.zeros(50_000))
