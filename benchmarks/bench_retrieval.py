"""Exact retrieval.

The nearest 100 cases, with every index built inside the time and every core in use. Peers get the
features already standardized, in the precision that they prefer; FAISS ranks in float32, so only
the others are exact. A peer that would take over 4 s answers fewer queries (1,000 or more if it is
brute force), and its query time is scaled up to all of them. Clustered cases are unit Gaussians
around centers whose standard deviation is 5.
"""

import resource
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.harness import Row, format_seconds, time_interleaved
from mtdist import CaseLibrary, open_library, save_library

K = 100


def make_cases(count, feature_count, clusters, seed=0):
    rng = np.random.default_rng(seed)
    features = rng.standard_normal((count, feature_count))
    if clusters:
        features += rng.normal(0, 5, (clusters, feature_count))[rng.integers(clusters, size=count)]
    return features


def build_faiss_index(features):
    import faiss

    index = faiss.IndexFlatL2(features.shape[1])
    index.add(features)
    return lambda queries: index.search(queries, K)


def build_scikit_learn_index(features):
    from sklearn.neighbors import NearestNeighbors

    return NearestNeighbors(n_neighbors=K, n_jobs=-1).fit(features).kneighbors


def build_scipy_index(features):
    from scipy.spatial import KDTree

    # Faster than its defaults on these inputs, building included.
    tree = KDTree(features, leafsize=32, balanced_tree=False, compact_nodes=False)
    return lambda queries, workers=-1: tree.query(queries, K, workers=workers)


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - start, result


def time_peer(build, features, queries, min_query_count):
    build_seconds, search = time_call(build, features)
    count = min_query_count
    search_seconds, results = time_call(search, queries[:count])
    if search_seconds < 2:
        count = min(len(queries), int(count * 4 / search_seconds))
        search_seconds, results = time_call(search, queries[:count])
    return build_seconds + search_seconds * len(queries) / count, results[1]


def compare_with_peers(feature_count, clusters, case_count=1_000_000, target=2):
    rows = make_cases(case_count + 10_000, feature_count, clusters)
    features, queries = np.split(rows, [case_count])
    labels, results = np.zeros(len(features)), []
    ours = time_interleaved(
        3, ours=lambda: results.append(CaseLibrary(features, labels).query(queries, K))
    )
    mean, std = features.mean(axis=0), features.std(axis=0)
    standard = [(rows - mean) / std for rows in (features, queries)]
    single = [rows.astype(np.float32) for rows in standard]
    times = {}
    times["FAISS flat"], _ = time_peer(build_faiss_index, *single, 1000)
    times["scikit-learn"], _ = time_peer(build_scikit_learn_index, *standard, 1000)
    times["SciPy"], expected = time_peer(build_scipy_index, *standard, 50)
    same = np.array_equal(results[0][1][: len(expected)], expected)
    ratio = min(times.values()) / ours["ours"]
    return Row(
        f"10,000 queries, {case_count:,} cases, {feature_count} features, "
        + (f"{clusters:,} clusters" if clusters else "Gaussian"),
        format_seconds(ours["ours"]),
        ", ".join(f"{name} {format_seconds(value)}" for name, value in times.items()),
        f"{ratio:.1f}x, {'the same cases as' if same else '**differs from**'} SciPy",
        f"{target}x the best",
        ratio >= target and same,
    )


def compare_single_queries(feature_count, case_count=100_000):
    features, queries = np.split(make_cases(case_count + 100, feature_count, 0), [case_count])
    library = CaseLibrary(features, np.zeros(case_count), standardise=False)
    searches = {
        "mtdist": (lambda query: library.query(query, K), queries),
        "FAISS flat": (build_faiss_index(features.astype(np.float32)), queries.astype(np.float32)),
        "scikit-learn": (build_scikit_learn_index(features), queries),
        "SciPy": (partial(build_scipy_index(features), workers=1), queries),
    }

    def search_each_row(search, rows):
        for row in rows:
            search(row[None])

    times = time_interleaved(
        3, **{name: partial(search_each_row, *search) for name, search in searches.items()}
    )
    ours = times.pop("mtdist")
    ratio = min(times.values()) / ours
    return Row(
        f"one query per call, index already built, {case_count:,} cases, {feature_count} features",
        format_seconds(ours / len(queries)),
        ", ".join(
            f"{name} {format_seconds(total / len(queries))}" for name, total in times.items()
        ),
        f"{ratio:.1f}x",
        "1x the best",
        ratio >= 1,
    )


def measure_ties():
    features = np.random.default_rng(0).poisson(0.1, (1_010_000, 9)).astype(float)
    library, queries = np.split(features, [1_000_000])
    times = time_interleaved(3, ours=lambda: CaseLibrary(library, library[:, 0]).query(queries, K))
    fraction = (library == 0).all(axis=1).mean()
    return Row(
        f"10,000 queries, 1 million cases, 9 sparse counts; {fraction:.0%} of the cases are equal",
        format_seconds(times["ours"]),
    )


def get_peak_megabytes():
    status = Path("/proc/self/status")
    if status.exists():  # on Linux, getrusage would count the parent's memory too
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1000
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6


def measure_out_of_core(millions=(5, 10, 20)):
    from distributed import Client, LocalCluster

    queries, times = make_cases(1000, 30, 0, seed=1000), {}
    loopback = {"host": "127.0.0.1", "protocol": "tcp://", "dashboard_address": "127.0.0.1:0"}
    with (
        tempfile.TemporaryDirectory() as directory,
        LocalCluster(n_workers=2, threads_per_worker=1, memory_limit="1GB", **loopback) as cluster,
        Client(cluster) as client,
    ):
        workers = set(client.nthreads())
        for million in range(millions[-1]):
            batch = CaseLibrary(make_cases(1_000_000, 30, 0, million), np.zeros(1_000_000, int))
            save_library(batch, directory, append=million > 0)
            library = open_library(directory, client)
            if million == 0:
                library.query(queries[:8], K)  # the workers' imports
            if million + 1 in millions:
                times[million + 1], (_, indices) = time_call(library.query, queries, K)
        peak, survived = (
            max(client.run(get_peak_megabytes).values()),
            workers == set(client.nthreads()),
        )
        shards = (library.read_shard(shard, "features") for shard in range(len(library.shards)))
        squares = [((rows - queries[0]) ** 2) @ library.scale**-2 for rows in shards]
    exact = np.array_equal(np.argsort(np.concatenate(squares))[:K], indices[0])
    growth = times[millions[-1]] / times[millions[0]] * millions[0] / millions[-1]
    return Row(
        "1,000 queries in a stored library of 30 features, 2 workers capped at 1 GB",
        ", ".join(f"{million} million {format_seconds(value)}" for million, value in times.items()),
        "",
        f"time per case grows {growth:.2f}x; peak {peak:.0f} MB per worker; the first query "
        + ("equals brute force" if exact else "**differs from brute force**"),
        "finishes, in linear time",
        growth < 1.25 and survived and exact,
    )


def measure():
    CaseLibrary([[0.0]], [0]).query([[0.0]], 1)  # loads the compiled code
    for feature_count in (9, 30):
        for clusters in (0, 20, 1000):
            yield compare_with_peers(feature_count, clusters)
    yield measure_ties()
    yield compare_with_peers(100, 0, case_count=200_000, target=1)
    yield compare_with_peers(1000, 0, case_count=20_000, target=1)
    for feature_count in (3, 9, 100):
        yield compare_single_queries(feature_count)
    yield measure_out_of_core()
