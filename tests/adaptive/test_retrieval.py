import os
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.spatial import KDTree

from mtdist import CaseLibrary, InputError
from mtdist._numeric.threads import limit_threads
from tests.adaptive.reference import DISTRIBUTIONS, make_features, search_brute_force


def assert_exact(distribution, count, feature_count, k, seed, standardise, patients):
    rng = np.random.default_rng(seed)
    rows = make_features(distribution, count + 12, feature_count, rng)
    features = rows[:count]
    queries = np.vstack([rows[count:], features[:3], rows[-1:] + 1e7, rows[-1:] - 1e50])
    groups = query_groups = None
    if patients:
        groups, query_groups = (
            rng.integers(0, patients, count),
            rng.integers(0, patients + 1, len(queries)),
        )
    library = CaseLibrary(features, np.zeros(count), groups, standardise=standardise)
    result = library.query(queries, k, query_groups)
    np.testing.assert_equal(
        result, search_brute_force(features, library.scale, queries, k, groups, query_groups)
    )


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@given(
    count=st.integers(1, 1500) | st.sampled_from([63, 64, 65, 128, 129]),
    feature_count=st.integers(1, 12) | st.sampled_from([16, 17, 100]),
    k=st.integers(1, 40) | st.integers(1, 2000),
    seed=st.integers(0, 1000),
    standardise=st.booleans(),
    patients=st.sampled_from([0, 1, 3, 50]),
)
def test_query_equals_brute_force_bitwise(
    distribution, count, feature_count, k, seed, standardise, patients
):
    assert_exact(distribution, count, feature_count, k, seed, standardise, patients)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize(("count", "feature_count"), [(4097, 2), (21_000, 9), (9000, 41)])
def test_query_equals_brute_force_over_several_branches(distribution, count, feature_count):
    assert_exact(distribution, count, feature_count, 100, 0, True, 5)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("feature_count", [16, 300])
def test_query_is_exact_in_expanded_form_and_for_single_queries(distribution, feature_count):
    rows = make_features(distribution, 1520, feature_count, np.random.default_rng(0))
    features, queries = rows[:1500], rows[1496:]
    library = CaseLibrary(features, np.zeros(1500), standardise=False)
    for batch in (queries, queries[-1:]):
        expected = search_brute_force(features, library.scale, batch, 10)
        np.testing.assert_equal(library.query(batch, 10), expected)


def test_query_is_exact_with_16_byte_registers(tmp_path, pytestconfig):
    script = (
        f"from {__name__} import assert_exact; assert_exact('gaussian', 9000, 41, 9, 0, True, 5)"
    )
    cpu = {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": "", "NUMBA_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-c", script]
    subprocess.run(command, env=os.environ | cpu, cwd=pytestconfig.rootpath, check=True)


def test_query_matches_scipy_for_any_thread_count():
    rng = np.random.default_rng(0)
    features, queries = np.split(rng.normal(size=(300_600, 3)) * [1, 10, 100] + 7, [300_000])
    mean, std = features.mean(axis=0), features.std(axis=0)
    tree = KDTree((features - mean) / std, balanced_tree=False)
    expected = tree.query((queries - mean) / std, 20)
    for threads in (1, 3):
        with limit_threads(threads):
            distances, indices = CaseLibrary(features, np.zeros(len(features))).query(queries, 20)
        np.testing.assert_array_equal(indices, expected[1])
        np.testing.assert_allclose(distances, expected[0], rtol=1e-10)


def test_query_breaks_real_ties_by_index(data):
    features = np.loadtxt(data / "tables/woods_mammography.csv", delimiter=",", usecols=range(6))
    library = CaseLibrary(features, np.zeros(len(features)))
    distances, indices = library.query(features[::100], 300)
    assert (distances[:, -1] == 0).sum() > 20
    np.testing.assert_array_equal(
        indices, search_brute_force(features, library.scale, features[::100], 300)[1]
    )


def test_query_matches_patient_ids_of_any_dtype():
    library = CaseLibrary([[0.0], [1], [2], [3]], [0, 1, 0, 1], groups=[7, 7, 8, np.nan])
    for query_groups in ([7], ["7"], [7.0]):
        assert library.query([[0]], 3, query_groups)[1].tolist() == [[2, 3, -1]]
    assert library.query([[3]], 1, [None])[1].tolist() == [[3]]


def test_append_and_without_equal_direct_construction():
    features = np.random.default_rng(0).normal(size=(60, 2))
    labels, groups, ids = np.arange(60) % 2, np.arange(60) // 10, np.arange(60)
    first = CaseLibrary(features[:40], labels[:40], groups[:40], ids[:40])
    changed = first.append(features[40:], labels[40:], groups[40:], ids[40:]).without(0)
    direct = CaseLibrary(features[10:], labels[10:])
    np.testing.assert_equal(changed.query(features, 5), direct.query(features, 5))
    assert changed.case_ids[0] == "10" and len(first) == 40
    with pytest.raises(InputError, match="got '0' twice"):
        first.append(features[:1], labels[:1], groups[:1], ids[:1])
    with pytest.raises(InputError, match="`groups` must be set"):
        first.append(features[:1], labels[:1])
    with pytest.raises(InputError, match=r"not in the library: \['9'\]"):
        first.without([9])
    assert first.without(range(4)).query(features, 5)[1].shape == (60, 0)


def test_case_library_copies_input_and_pickles():
    features = np.arange(10.0)[:, None]
    library = CaseLibrary(features, np.zeros(10))
    features[:] = 0
    assert library.query([[8.2]], 2)[1].tolist() == [[8, 9]]
    assert pickle.loads(pickle.dumps(library)).query([[8.2]], 2)[1].tolist() == [[8, 9]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: CaseLibrary([[0, 1], [2, np.nan]], [0, 1]), "feature 1 of row 1 is nan"),
        (lambda: CaseLibrary([["a"]], [0]), "must be numbers"),
        (lambda: CaseLibrary([[0], [1]], [0]), r"`labels` must have shape \(2,\)"),
        (lambda: CaseLibrary([[0], [1]], [0, np.nan]), "`labels` is missing for case 1"),
        (lambda: CaseLibrary([[0]], [0]).query([[0, 1]], 1), r"shape \(cases, 1\)"),
        (lambda: CaseLibrary([[0]], [0]).query([[np.inf]], 1), "is inf"),
        (lambda: CaseLibrary([[0]], [0]).query([[0]], 0), "`k` must be"),
        (
            lambda: CaseLibrary(pd.DataFrame({"a": [0], "b": 1}), [0]).query(
                pd.DataFrame({"b": [0], "a": 1}), 1
            ),
            "expected the library's features",
        ),
    ],
)
def test_case_library_rejects_invalid_input(call, message):
    with pytest.raises(InputError, match=message):
        call()
