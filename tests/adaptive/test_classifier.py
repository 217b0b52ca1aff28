import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.spatial.distance import cdist, pdist
from scipy.special import expit, softmax
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.utils.estimator_checks import check_estimator

from mtdist import CaseAdaptiveClassifier, CaseLibrary, InputError
from mtdist._numeric.threads import limit_threads
from mtdist.adaptive import classifier, newton, priors
from mtdist.adaptive.priors import PRIORS
from mtdist.adaptive.tuning import PARAMETER_GRID, assign_folds
from tests.adaptive.reference import make_curved_cases

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

X, Y = make_curved_cases(40, 0)
KNOWN, KNOWN_Y = make_curved_cases(300, 1)
QUERIES, QUERY_Y = make_curved_cases(200, 2)
LIBRARY = CaseLibrary(KNOWN, KNOWN_Y)


def standardize_and_extend(features):
    standardized = (features - KNOWN.mean(axis=0)) / KNOWN.std(axis=0)
    return np.column_stack([standardized, np.ones(len(features))])


def compute_log_likelihood(logit, y):
    return y * logit - np.logaddexp(0, logit)


def find_maximizer(objective, start):
    options = {"gtol": 1e-8}
    return minimize(lambda w: -objective(w), start, jac="3-point", options=options).x


def solve_reference(prior, query, k, alpha, smoothness, pull):
    """Maximize the objectives of docs/adaptive.md with a general optimizer."""
    train, known, x = (
        standardize_and_extend(X),
        standardize_and_extend(KNOWN),
        standardize_and_extend(query[None]),
    )

    def baseline_objective(w):
        return compute_log_likelihood(train @ w, Y).sum() - 1e-4 / 2 * w @ w

    mean = find_maximizer(baseline_objective, np.zeros(4))
    width = np.percentile(pdist(train), 10)
    distances = cdist(x, known)[0]
    nearest = np.argsort(distances)[:k]
    beta = 1 + np.exp(-(distances[nearest] ** 2) / width**2)
    if prior == "varying":
        log_weights = -cdist(train, train, "sqeuclidean") / width**2
        interpolation_weights = softmax(np.where(np.eye(len(train)), -np.inf, log_weights), axis=1)

        def varying_objective(flat):
            discriminants = flat.reshape(train.shape)
            fit = compute_log_likelihood((discriminants * train).sum(axis=1), Y).sum()
            roughness = (
                smoothness
                / 2
                * ((discriminants - interpolation_weights @ discriminants) ** 2).sum()
            )
            return fit - roughness - pull / 2 * ((discriminants - mean) ** 2).sum()

        discriminants = find_maximizer(varying_objective, np.tile(mean, len(train))).reshape(
            train.shape
        )
        mean = softmax(-cdist(x, train, "sqeuclidean")[0] / width**2) @ discriminants
    probability = expit(train @ mean)
    hessian = -(train.T * probability * (1 - probability)) @ train - 1e-4 * np.eye(4)
    log_prior = {
        "hessian": lambda w: (w - mean) @ hessian @ (w - mean) / 2,
        "retrain": baseline_objective,
        "none": lambda w: -1e-4 / 2 * w @ w,
    }.get(prior, lambda w: -alpha / 2 * ((w - mean) ** 2).sum())
    return find_maximizer(
        lambda w: (
            beta @ compute_log_likelihood(known[nearest] @ w, KNOWN_Y[nearest]) + log_prior(w)
        ),
        mean,
    )


@pytest.mark.parametrize("prior", PRIORS)
@pytest.mark.parametrize(
    ("k", "alpha", "smoothness", "pull"), [(60, 1, 2, None), (7, 0.01, 1, 0.3)]
)
def test_adapt_matches_general_optimizer(prior, k, alpha, smoothness, pull):
    model = CaseAdaptiveClassifier(k, prior, alpha, smoothness, pull).fit(X, Y, LIBRARY)
    result = model.adapt(QUERIES[:3])
    for row in range(1 if prior == "varying" else 3):
        w = solve_reference(prior, QUERIES[row], k, alpha, smoothness, pull or 0.01 * smoothness)
        np.testing.assert_allclose(result.discriminants[row], w, rtol=1e-4, atol=1e-4)
        assert result.scores[row] == pytest.approx(
            standardize_and_extend(QUERIES)[row] @ w, rel=1e-4, abs=1e-4
        )


@pytest.mark.parametrize("prior", ["uniform", "varying"])
def test_decision_function_equals_baseline_for_large_alpha(prior):
    reference = LogisticRegression(fit_intercept=False, tol=1e-12, solver="newton-cholesky")
    sample_weights = np.full(len(Y), 1e4)  # equivalent to a ridge of 1e-4
    expected = reference.fit(standardize_and_extend(X), Y, sample_weights).decision_function(
        standardize_and_extend(QUERIES)
    )
    model = CaseAdaptiveClassifier(prior=prior, alpha=1e12, smoothness=1e12).fit(X, Y, LIBRARY)
    np.testing.assert_allclose(model.decision_function(QUERIES), expected, atol=1e-7)
    np.testing.assert_allclose(model.adapt(QUERIES).baseline_scores, expected, atol=1e-7)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
@pytest.mark.parametrize(
    "settings", [{"prior": prior} for prior in PRIORS] + [{"alpha": (0.1, 10)}], ids=str
)
def test_classifier_passes_scikit_learn_checks(settings):
    check_estimator(CaseAdaptiveClassifier(**settings))


@pytest.mark.parametrize("prior", PRIORS)
def test_adapt_handles_degenerate_cases(prior):
    def compute_scores(known, labels, queries=QUERIES, train=X, k=20):
        model = CaseAdaptiveClassifier(k, prior).fit(train, Y, CaseLibrary(known, labels))
        result = model.adapt(queries)
        assert np.isfinite(result.scores).all()
        return result.scores, result.baseline_scores

    for label in (0, 1):  # one class, in duplicate rows: the score moves towards that class
        adapted, baseline = compute_scores(QUERIES[[0] * 30], np.full(30, label), QUERIES[:1])
        assert np.sign(adapted[0] - baseline[0]) == np.sign(adapted[0]) == 2 * label - 1
    with_constant = [np.column_stack([rows, [0.1] * len(rows)]) for rows in (KNOWN, QUERIES, X)]
    np.testing.assert_allclose(
        compute_scores(with_constant[0], KNOWN_Y, *with_constant[1:]),
        compute_scores(KNOWN, KNOWN_Y),
        atol=1e-6,
    )
    np.testing.assert_equal(
        compute_scores(KNOWN, KNOWN_Y, k=10**9), compute_scores(KNOWN, KNOWN_Y, k=300)
    )
    compute_scores(KNOWN, KNOWN_Y, QUERIES * 1e6)
    compute_scores(KNOWN, KNOWN_Y, QUERIES * -1e60)
    compute_scores(KNOWN, KNOWN_Y, train=X + 50 * Y[:, None])  # separable
    compute_scores(KNOWN, KNOWN_Y, train=np.ones_like(X))
    compute_scores(np.vstack([KNOWN[1:], KNOWN[0] * 1e5]), KNOWN_Y)


def test_decision_function_excludes_query_patient():
    groups = np.arange(300) // 5

    def compute_scores(labels, **options):
        model = CaseAdaptiveClassifier(30).fit(X, Y, CaseLibrary(KNOWN, labels, groups))
        return model.decision_function(KNOWN[:5], **options)

    flipped = np.where(groups == 0, 1 - KNOWN_Y, KNOWN_Y)
    np.testing.assert_equal(
        compute_scores(KNOWN_Y, groups=[0] * 5), compute_scores(flipped, groups=[0] * 5)
    )
    assert (compute_scores(KNOWN_Y) != compute_scores(flipped)).all()

    single_patient_model = CaseAdaptiveClassifier().fit(
        X, Y, CaseLibrary(KNOWN, KNOWN_Y, ["a"] * 300)
    )
    result = single_patient_model.adapt(QUERIES[:2], ["a", "a"])
    np.testing.assert_allclose(result.scores, result.baseline_scores)


@pytest.mark.parametrize("prior", ["uniform", "varying"])
def test_cross_validation_equals_refitting_on_each_fold(prior):
    model = CaseAdaptiveClassifier(30, prior, "cv", [0.5, 5]).fit(X, Y, LIBRARY)
    assert sorted(set(model.cv_results_["alpha"])) == list(PARAMETER_GRID)
    folds, held_out = assign_folds(Y == 1, np.arange(40), 0), np.empty(40)
    for fold in range(10):
        fold_model = CaseAdaptiveClassifier(
            30, prior, model.alpha_, model.smoothness_, width=model.width_
        )
        fold_model.fit(X[folds != fold], Y[folds != fold], LIBRARY)
        held_out[folds == fold] = fold_model.decision_function(X[folds == fold])
    assert roc_auc_score(Y, held_out) == pytest.approx(model.cv_results_["auc"].max())
    result = model.adapt(QUERIES)
    assert (
        roc_auc_score(QUERY_Y, result.scores) > roc_auc_score(QUERY_Y, result.baseline_scores) + 0.1
    )


def test_cross_validation_excludes_same_case_and_patient():
    rng = np.random.default_rng(0)
    features, labels = rng.normal(size=(150, 5)), rng.integers(0, 2, 150)
    model = CaseAdaptiveClassifier(k=3, alpha="cv")
    assert model.fit(features, labels).cv_results_["auc"].max() < 0.62
    duplicates = np.repeat(np.arange(150), 2)
    assert (
        model.fit(features[duplicates], labels[duplicates], groups=duplicates)
        .cv_results_["auc"]
        .max()
        < 0.62
    )
    assert model.fit(features[duplicates], labels[duplicates]).cv_results_["auc"].max() > 0.9


def test_scores_are_independent_of_threads_batches_and_label_names(monkeypatch):
    with limit_threads(1):
        expected = CaseAdaptiveClassifier().fit(X, Y, LIBRARY).decision_function(QUERIES)
    monkeypatch.setattr(classifier, "_PAIRS_PER_BATCH", 150)
    names = np.array(["benign", "malignant"])
    model = CaseAdaptiveClassifier().fit(X, names[Y], CaseLibrary(KNOWN, names[KNOWN_Y]))
    np.testing.assert_array_equal(model.decision_function(QUERIES), expected)
    np.testing.assert_array_equal(model.predict(QUERIES), names[(expected > 0) * 1])


@pytest.mark.parametrize(
    ("settings", "library", "message"),
    [
        ({"prior": "flat"}, LIBRARY, "`prior` must be"),
        ({"alpha": 0}, LIBRARY, "`alpha` must be"),
        ({"alpha": "auto"}, LIBRARY, "`alpha` must be"),
        ({"k": 2.5}, LIBRARY, "`k` must be"),
        ({"width": -1}, LIBRARY, "`width` must be"),
        ({}, CaseLibrary(KNOWN, 2 * KNOWN_Y - 1), r"has the labels \[-1, 1\]"),
        ({}, CaseLibrary(KNOWN[:, :2], KNOWN_Y), "has 2 features"),
    ],
)
def test_fit_rejects_invalid_parameters(settings, library, message):
    with pytest.raises(InputError, match=message):
        CaseAdaptiveClassifier(**settings).fit(X, Y, library)


@pytest.mark.parametrize("prior", PRIORS)
def test_dual_solver_matches_primal_solver(prior, monkeypatch):
    features, labels = make_curved_cases(130, 0, feature_count=80)
    features[100:110] = features[90:100]  # duplicates make the Gram matrix singular
    groups = np.repeat(["training", "large", "small"], [40, 75, 15])
    library = CaseLibrary(features[40:], labels[40:], groups[40:])

    def fit_and_adapt():
        model = CaseAdaptiveClassifier(30, prior, [10, 0.001, 0.2])
        model.fit(features[:40], labels[:40], library)
        return model.alpha_, model.adapt(features[35:45] + 0.5, groups[35:45]).discriminants

    with monkeypatch.context() as patch:
        patch.setattr(priors, "is_dual_preferred", lambda *arguments: False)
        expected_alpha, expected = fit_and_adapt()
    if prior != "hessian":
        monkeypatch.delattr(priors, "solve_problems")
    alpha, discriminants = fit_and_adapt()
    assert alpha == expected_alpha
    np.testing.assert_allclose(discriminants, expected, rtol=1e-6, atol=1e-7)


def test_fit_raises_if_newton_does_not_converge(monkeypatch):
    monkeypatch.setattr(newton, "_run_newton", lambda *arguments: 1)
    with pytest.raises(InputError, match="1 logistic fits did not converge"):
        CaseAdaptiveClassifier().fit(X, Y, LIBRARY)


def test_fit_limits_varying_prior_size():
    with pytest.raises(InputError, match="at most 2,000"):
        CaseAdaptiveClassifier(prior="varying", alpha="cv").fit(*make_curved_cases(2001, 0))
