import numpy as np
import pandas as pd
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from scipy.special import expit
from scipy.stats import multivariate_normal
from sklearn.base import BaseEstimator
from sklearn.ensemble import GradientBoostingClassifier
from sklearn.metrics import roc_auc_score

from mtdist import InputError
from mtdist.massive import MassiveTrainingClassifier, fit_detector, fitting
from mtdist.massive.cross_validation import CrossValidation, Examples, assign_folds
from mtdist.massive.detector import compute_final_scores, compute_miss_costs
from mtdist.massive.discriminant import QuadraticDiscriminant
from mtdist.massive.final import FinalClassifier
from mtdist.massive.fitting import FitTask, fit_classifiers
from mtdist.massive.grid import expand_grid
from mtdist.massive.labels import label_candidates
from mtdist.massive.threshold import choose_threshold
from mtdist.massive.trees import BoostedTrees
from mtdist.regression import CompactKernelRegressor
from tests.massive.synthetic import make_cubes, make_small_recipe, make_training_data


def test_discriminant_matches_gaussian_log_ratio():
    rng = np.random.default_rng(0)
    labels = np.arange(40_000) % 2
    X = rng.normal(size=(len(labels), 3)) @ (np.eye(3) + 0.3) * (1 + labels[:, None]) + 4
    model = QuadraticDiscriminant(shrinkage=0).fit(X, labels)
    Z = model.scaler_.transform(X)
    other, polyp = (
        multivariate_normal(Z[labels == k].mean(0), np.cov(Z[labels == k].T)) for k in (0, 1)
    )
    expected = polyp.logpdf(Z[:50]) - other.logpdf(Z[:50])
    np.testing.assert_allclose(model.decision_function(X[:50]), expected, rtol=0.02, atol=0.02)


def test_discriminant_accepts_one_polyp_and_constant_feature():
    X = np.column_stack([np.r_[9, np.arange(20) / 10], np.ones(21)])
    model = QuadraticDiscriminant().fit(X, (np.arange(21) == 0).astype(int))
    near, far = model.decision_function(np.array([[9, 1e6], [1, 1]]))
    assert near > 0 > far


@given(st.lists(st.tuples(st.integers(0, 9), st.integers(0, 1)), min_size=8), st.integers(2, 12))
def test_assign_folds_groups_patients_and_keeps_both_classes(rows, count):
    patients, labels = np.array(rows).T
    try:
        folds = assign_folds(patients, labels, count, seed=0)
    except InputError:
        assume(False)
    assert all(len(set(folds[patients == patient])) == 1 for patient in patients)
    assert set(folds) == set(range(min(count, len(set(patients)))))
    assert all(set(labels[folds != fold]) == {0, 1} for fold in folds)


def test_assign_folds_rejects_one_positive_patient():
    with pytest.raises(InputError, match="at least 2 patients with a polyp"):
        assign_folds(np.array([*"aabc"]), np.array([1, 1, 0, 0]), 5, seed=0)


class MemorizingRegressor(BaseEstimator):
    """Outputs 1 on its training cubes, which it identifies by their intensity."""

    def fit(self, X, y):
        self.seen_ = np.unique(X)
        return self

    def predict(self, X):
        return np.isin(X[:, 0], self.seen_).astype(float)


def test_fit_detector_never_trains_on_held_out_patient():
    table, labels, patients, (cubes,) = make_training_data()
    cubes[:] = (pd.factorize(patients)[0] / 10).reshape(-1, 1, 1, 1, 1)
    detector, held_out = fit_detector(
        make_small_recipe(MemorizingRegressor()), table, labels, patients, [cubes]
    )
    assert (held_out["massive_score"].dropna() == 0).all() and held_out["survived"].any()
    assert detector.scorers[0][1].score_cubes(cubes[:, 0]).max() == pytest.approx(1)


def test_fit_detector_improves_auc_and_ranks_dropped_candidates_last():
    table, labels, patients, cubes = make_training_data()
    recipe = make_small_recipe(
        survivors_per_scan=3, survivor_sensitivity=0.9, most_false_marks_per_scan=99
    )
    _, held_out = fit_detector(recipe, table, labels, patients, cubes)
    survivors, dropped = held_out[held_out["survived"]], held_out[~held_out["survived"]]
    assert roc_auc_score(labels[survivors.index], survivors["massive_score"]) > 0.9
    assert roc_auc_score(labels, held_out["score"]) > roc_auc_score(labels, held_out["qda_score"])
    assert -2 < dropped["score"].min() < dropped["score"].max() < survivors["score"].min()
    assert dropped.sort_values("score")["qda_score"].is_monotonic_increasing
    assert not dropped["marked"].any() and held_out["marked"][labels == 1].mean() >= 0.9


def test_boosted_trees_match_sklearn(monkeypatch):
    fitted = []
    fit = GradientBoostingClassifier.fit
    monkeypatch.setattr(
        GradientBoostingClassifier, "fit", lambda *args: fitted.append(fit(*args)) or fitted[0]
    )
    rng = np.random.default_rng(0)
    X, unseen = rng.normal(size=(2, 400, 6))
    labels = (X[:, 0] * X[:, 1] > 0.3).astype(int)
    trees = BoostedTrees(30).fit(X, labels, rng.uniform(0.5, 2, len(X)))
    for rows in (X, unseen):
        np.testing.assert_allclose(trees.decision_function(rows), fitted[0].decision_function(rows))


def test_final_classifier_stays_calibrated_with_subsampling():
    rng = np.random.default_rng(0)
    X, unseen = rng.normal(size=(2, 12_000, 2))
    labels = (rng.random(len(X)) < expit(2.5 * X[:, 0] - 5)).astype(int)
    probability = FinalClassifier(network_count=1).fit(X, labels).predict_proba(unseen)[:, 1]
    assert probability.mean() == pytest.approx(labels.mean(), rel=0.15)
    assert np.abs(probability - expit(2.5 * unseen[:, 0] - 5)).mean() < 0.015


def test_compute_final_scores_ranks_near_certain_candidates_by_size():
    class IdentityClassifier:
        def predict_proba(self, X):
            return np.column_stack([1 - X[:, 0], X[:, 0]])

    probability = np.array([0.998, 0.995, 0.6, 0.5])
    costs = compute_miss_costs(pd.DataFrame({"diameter_mm": [8, 20, 8, 20]}))
    scores = compute_final_scores(
        IdentityClassifier(), probability, probability, probability, costs
    )
    assert np.argsort(-scores).tolist() == [1, 0, 2, 3]


def test_fit_detector_selects_grid_point_by_held_out_auc():
    recipe = make_small_recipe("svr", hard_negatives=0)
    recipe.views[0].grid = {"regressor__sigma": [1e-3, 1.5, 1e-2]}
    detector, _ = fit_detector(recipe, *make_training_data())
    assert detector.scorers[0][1].regressor.kernel.length == 1.5


def test_select_examples_covers_clusters_and_hard_non_polyps():
    table, labels, patients, _ = make_training_data(patients=20)
    table.iloc[:, 1:-1] = 0.0
    rare = np.flatnonzero(labels)[:2]
    table.iloc[rare, 1:9] = 30.0
    recipe = make_small_recipe(polyps=3)
    cv = CrossValidation(recipe, table, labels, patients)
    examples = cv.select_examples(-1, recipe)
    hardest = np.argsort(np.where(labels, np.inf, -cv.qda_scores))[:3]
    assert np.bincount(labels[examples.rows]).tolist() == [6, 3]
    assert np.isin(rare, examples.rows).any() and np.isin(hardest, examples.rows).all()
    assert not labels[examples.pool].any() and not np.isin(examples.pool, examples.rows).any()


class IntensityRegressor(MemorizingRegressor):
    def predict(self, X):
        return X[:, 0]


def test_fit_classifiers_adds_highest_scoring_non_polyps():
    grays = np.array([0.9, 0.1, 0.3, 0.8, 0.2, 0.7], np.float32)
    cubes = grays.reshape(-1, 1, 1, 1, 1) * np.ones((27, 27, 27), np.float32)
    fit_task = FitTask(
        MassiveTrainingClassifier(IntensityRegressor()),
        cubes,
        Examples(np.arange(2), np.arange(2, 6)),
    )
    (fitted,) = fit_classifiers([fit_task], np.array([1, 0, 0, 0, 0, 0]), hard_negatives=2)
    np.testing.assert_array_equal(fitted.regressor_.seen_, grays[[1, 5, 3, 0]])


def test_fit_classifiers_from_partial_sums_matches_full_fit(monkeypatch):
    monkeypatch.setattr(fitting, "PATCHES_PER_BATCH", 4 * 4**3)
    monkeypatch.setattr(fitting, "MAX_PARTIAL_SUMS", 3)
    labels = np.arange(22) % 2
    cubes = make_cubes(labels)
    classifier = MassiveTrainingClassifier(CompactKernelRegressor(n_centres=20), train_step=4)
    fit_task = FitTask(classifier, cubes[:, None], Examples(np.arange(22), np.arange(0)))
    (fitted,) = fit_classifiers([fit_task], labels, hard_negatives=0)
    X, y = fitted.extract_samples(cubes, labels)
    from_batches = fitted.regressor_.predict(X)
    from_all = fitted.regressor_.solve(fitted.regressor_.accumulate(X, y)).predict(X)
    np.testing.assert_allclose(from_batches, from_all, atol=1e-4)


def test_choose_threshold_applies_margin_and_false_mark_limit():
    labels = np.repeat([0, 1], 10)
    apart = np.r_[np.arange(10), 21 + np.arange(10)]
    assert choose_threshold(apart, labels, 1, 1.0, 1) == 15
    mixed = np.r_[np.arange(10), 3 + np.arange(10)]
    assert choose_threshold(mixed, labels, 1, 0.8, 1, most_false_marks_per_scan=5) == 5
    assert choose_threshold(mixed, labels, 1, 0.8, 1, most_false_marks_per_scan=3) == 7


def test_label_candidates_selects_one_candidate_per_polyp():
    common_columns = {"scan_id": "a", "y_mm": 0.0, "z_mm": 0.0}
    truth = pd.DataFrame({"x_mm": [50.0, 0], "diameter_mm": [4.0, 20], **common_columns})
    candidates = pd.DataFrame({"x_mm": [8.0, -2, 30, 51], **common_columns})
    labels, lesions = label_candidates(candidates, truth)
    assert labels.tolist() == [-1, 1, 0, -1] and lesions.tolist() == [-1, 1, -1, -1]


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"sigmaa": 1}, "no setting 'sigmaa'"),
        ({"sigma": -1}, "`sigma` must be a finite number > 0"),
        ({"folds": 1}, "`folds` must be an integer"),
        ({"score_width": 23}, "too small"),
        ({"aligned": "no"}, "true or false"),
    ],
)
def test_with_settings_rejects_invalid_values(settings, message):
    with pytest.raises(InputError, match=message):
        make_small_recipe("svr", **settings)


def test_expand_grid_lists_each_distinct_fit_once():
    grid = {"method": ["svr", "ann"], "kernel": ["linear", "gaussian"], "sigma": [1, 2.5]}
    points = expand_grid([grid, {"method": "ann", "reduction": [None, "pca"]}], "paper", {"C": 3})
    assert [point.label for point in points] == [
        "svr kernel=linear",
        "svr kernel=gaussian sigma=1",
        "svr kernel=gaussian sigma=2.5",
        "ann",
        "ann reduction=pca",
    ]
    regressor = points[2].recipe.views[0].classifier.regressor
    assert (regressor.sigma, regressor.C) == (2.5, 3)
    for bad, message in [
        ({"n_hidden": 3}, "n_hidden"),
        ({"seed": [1, 2]}, "same"),
        ({"C": []}, "got 0"),
    ]:
        with pytest.raises(InputError, match=message):
            expand_grid(bad, "paper", {})
