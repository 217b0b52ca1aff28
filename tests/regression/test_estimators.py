import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.utils.estimator_checks import check_estimator

from mtdist import InputError
from mtdist.regression import (
    CompactKernelRegressor,
    KernelGPR,
    KernelSVR,
    NeuralRegressor,
    ReducedRegressor,
)
from tests.regression.reference import make_edge_patches

ESTIMATORS = [
    KernelSVR(),
    KernelGPR(),
    CompactKernelRegressor(),
    NeuralRegressor(max_iter=40),
    ReducedRegressor(),
    ReducedRegressor(method="eigenmap", n_components=60),
]


@pytest.mark.parametrize("estimator", ESTIMATORS, ids=repr)
def test_estimator_passes_sklearn_checks(estimator):
    results = check_estimator(estimator, on_fail=None, on_skip=None)
    assert len(results) > 40
    assert [(r["check_name"], r["exception"]) for r in results if r["status"] == "failed"] == []


@pytest.mark.parametrize("estimator", ESTIMATORS[:-1], ids=repr)
def test_fit_validates_every_parameter(estimator):
    for name in estimator.get_params():
        for bad in ("unknown", np.nan, [1]):
            with pytest.raises(InputError, match=f"^`{name}` must be"):
                clone(estimator).set_params(**{name: bad}).fit(*make_edge_patches(9))


@pytest.mark.parametrize("estimator", ESTIMATORS[:3], ids=repr)
def test_predict_changes_neither_pickle_nor_next_fit(estimator):
    (X, y), model = make_edge_patches(60), clone(estimator)
    saved = pickle.dumps(model.fit(X, -y))
    model.predict(X)
    assert pickle.dumps(model) == saved
    assert np.array_equal(model.fit(X, y).predict(X), clone(model).fit(X, y).predict(X))
