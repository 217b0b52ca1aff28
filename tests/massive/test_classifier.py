import itertools
import pickle

import numpy as np
import pytest
from sklearn.base import BaseEstimator, clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.svm import SVR

from mtdist import KernelGPR, KernelSVR, MassiveTrainingClassifier
from mtdist.massive import MixtureOfExperts
from tests.massive.synthetic import make_cubes

LABELS = np.array([0, 1] * 4)
CUBES = make_cubes(LABELS)
BALL = [p for p in itertools.product(range(-3, 4), repeat=3) if np.dot(p, p) <= 11]


class RecordingRegressor(BaseEstimator):
    def fit(self, X, y):
        self.X_, self.y_ = X, y
        return self

    def predict(self, X):
        return X[:, len(BALL) // 2]


def extract_patch(cube, z, y, x):
    return [cube[z + p, y + q, x + r] for p, q, r in BALL]


def test_fit_passes_paper_samples_to_regressor():
    regressor = (
        MassiveTrainingClassifier(RecordingRegressor()).fit(CUBES[:2], LABELS[:2]).regressor_
    )
    points = np.array(list(itertools.product(range(-7, 8, 2), repeat=3)))
    assert regressor.X_.shape == (2 * 512, 171)
    np.testing.assert_array_equal(
        regressor.X_[512:], [extract_patch(CUBES[1], *p + 13) for p in points]
    )
    np.testing.assert_array_equal(regressor.y_[:512], 0)
    np.testing.assert_allclose(regressor.y_[512:], np.exp(-(points**2).sum(1) / (2 * 4.5**2)))


@pytest.mark.parametrize("step", [1, 2, 4])
def test_scores_are_gaussian_weighted_mean_outputs(step):
    model = MassiveTrainingClassifier(RecordingRegressor(), score_step=step).fit(CUBES, LABELS)
    squares = (np.mgrid[-10:11:step, -10:11:step, -10:11:step] ** 2).sum(0)
    outputs = CUBES[0, 3:24:step, 3:24:step, 3:24:step]
    expected = [np.average(outputs, weights=np.exp(-squares / (2 * s**2))) for s in (3.3, 0.5, 15)]
    np.testing.assert_allclose(model.scores(CUBES[:1], [3.3, 0.5, 15])[0], expected)
    np.testing.assert_allclose(model.decision_function(CUBES[:1]), expected[0])
    assert np.isfinite(model.scores(CUBES[:1], 0.01)).all()


def test_kernel_svr_scores_match_libsvm():
    actual, reference = (
        MassiveTrainingClassifier(regressor, train_step=4, score_step=4).fit(CUBES, LABELS)
        for regressor in (KernelSVR(), SVR(gamma=1 / (2 * 1.2**2)))
    )
    unseen = make_cubes(LABELS, seed=1)
    np.testing.assert_allclose(
        actual.decision_function(unseen), reference.decision_function(unseen), atol=1e-3
    )
    scores = actual.decision_function(unseen)
    assert scores[LABELS == 0].mean() < actual.threshold_ < scores[LABELS == 1].mean()
    np.testing.assert_array_equal(actual.predict(unseen), scores >= actual.threshold_)


def test_output_volumes_match_patch_predictions():
    model = MassiveTrainingClassifier(Ridge()).fit(CUBES, LABELS)
    large = np.random.default_rng(0).random((1, 40, 33, 30), np.float32)
    volume = model.output_volumes(large)[0]
    assert volume.shape == (34, 27, 24)
    for z, y, x in [(0, 0, 0), (33, 26, 23), (27, 5, 11)]:
        expected = model.regressor_.predict([extract_patch(large[0], z + 3, y + 3, x + 3)])
        assert volume[z, y, x] == pytest.approx(expected[0], abs=1e-4)


def test_fit_infers_units_and_rejects_other_units():
    hu = np.round(CUBES * 2000 - 1000).astype(np.int16)
    scaled = (hu + 1000) / 2000
    hu[hu == -1000] = -2048
    by_hu, by_scaled = (
        MassiveTrainingClassifier(Ridge(), score_step=4).fit(x, LABELS) for x in (hu, scaled)
    )
    np.testing.assert_allclose(
        by_hu.decision_function(hu), by_scaled.decision_function(scaled), atol=1e-4
    )
    for model, other in ((by_hu, scaled), (by_scaled, hu)):
        with pytest.raises(ValueError, match="but the classifier was fitted on"):
            model.decision_function(other)


def test_classifier_supports_grid_search_and_string_labels():
    names = np.array(["fold", "polyp"])[LABELS]
    model = MassiveTrainingClassifier(KernelSVR(), train_step=4, score_step=4)
    search = GridSearchCV(model, {"regressor__sigma": [0.01, 1.2]}, cv=2, scoring="roc_auc")
    best = pickle.loads(pickle.dumps(search.fit(CUBES, names).best_estimator_))
    assert best.regressor.sigma == 1.2 and not hasattr(best.regressor, "weights_")
    assert best.score(CUBES, names) == 1
    assert best.decision_function(CUBES[:0]).shape == (0,)
    with pytest.raises(NotFittedError):
        clone(best).predict(CUBES)


@pytest.mark.parametrize(
    "cubes, labels, settings, message",
    [
        (CUBES[0], LABELS, {}, "`cubes` must have shape"),
        (CUBES[:, :25], LABELS, {}, "too small"),
        (CUBES, LABELS[:3], {}, "`labels` must have shape"),
        (CUBES, LABELS * 0, {}, "two classes"),
        (CUBES, np.where(LABELS, np.nan, 0), {}, "two classes"),
        (np.where(CUBES > 0.5, np.nan, CUBES), LABELS, {}, "NaN"),
        (CUBES, LABELS, {"sigma_w": 0}, "sigma_w"),
        (CUBES, LABELS, {"score_step": 1.5}, "score_step"),
    ],
)
def test_fit_rejects_invalid_input(cubes, labels, settings, message):
    with pytest.raises(ValueError, match=message):
        MassiveTrainingClassifier(Ridge(), **settings).fit(cubes, labels)


def test_compute_uncertainty_is_higher_for_outliers():
    model = MassiveTrainingClassifier(KernelGPR(n_search=128), train_step=5).fit(CUBES, LABELS)
    outliers = np.random.default_rng(0).random(CUBES[:2].shape)
    assert (
        0 < model.compute_uncertainty(CUBES[:2]).max() < model.compute_uncertainty(outliers).min()
    )


def test_mixture_of_experts_clusters_non_polyps():
    labels = np.arange(14) < 4
    cubes = make_cubes(labels)
    is_wall = cubes[:, 12, 0, 0] > 0.25
    mixture = MixtureOfExperts(Ridge(), kinds=2, train_step=4, score_step=4).fit(cubes, labels)
    kinds = mixture.kinds_
    assert set(kinds[labels]) == {-1} and len(mixture.regressor_.experts) == 2
    assert len(set(zip(kinds[~labels], is_wall[~labels], strict=True))) == 2 == len(set(kinds[4:]))
    scores = mixture.decision_function(make_cubes(labels, seed=1))
    assert scores[labels].min() > scores[~labels].max()
