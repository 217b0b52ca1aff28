"""Inference

One candidate is 9,261 patches of 171 voxels, from the real scan of the test data with implanted
polyps. The SVR has the paper's settings and about 3,400 support vectors, and each peer fits the
same samples. The matrix product is NumPy's, in the model's precision, in cache-sized tiles on
every core or in one call, whichever is faster. Times are medians, with a rest before each run so
that the previous library's threads have stopped spinning.
"""

import statistics
import time

import numpy as np
from sklearn.base import clone
from sklearn.svm import SVR
from sklearnex.svm import SVR as IntelexSVR

from benchmarks.ct_patches import make_ct_patches, read_real_scan
from benchmarks.harness import Row, format_seconds, time_interleaved
from mtdist._numeric.threads import map_threads, split_range
from mtdist.regression import CompactKernelRegressor, KernelGPR, KernelSVR


def time_after_pause(repeats, **functions):
    """Return each function's median time, measured on its second call after a pause."""
    times = {name: [] for name in functions}
    for _ in range(repeats):
        for name, function in functions.items():
            time.sleep(0.12)
            function()
            times[name].append(time_interleaved(1, run=function)["run"])
    return {name: statistics.median(values) for name, values in times.items()}


def time_matrix_product(model, candidate):
    dtype = np.float32 if model.float32_reach_ else np.float64
    rows, centers = candidate.astype(dtype), np.ascontiguousarray(model.centers_.T, dtype)
    whole = np.empty((len(rows), centers.shape[1]), dtype)

    def multiply_strip(span):
        part = rows[slice(*span)]
        for start, stop in split_range(centers.shape[1], 512):
            part @ centers[:, start:stop]

    times = time_after_pause(
        5,
        ours=lambda: model.predict(candidate),
        tiled=lambda: map_threads(multiply_strip, split_range(len(rows), 512)),
        whole=lambda: np.matmul(rows, centers, out=whole),
    )
    return times["ours"], min(times["tiled"], times["whole"]), np.dtype(dtype).name


def measure():
    data = make_ct_patches(read_real_scan())
    candidate = data.candidate
    support = len(KernelSVR().fit(data.X, data.y).support_)
    rows = np.random.default_rng(0).permutation(len(data.y))[: len(data.y) * 3400 // support]
    X, y = data.X[rows], data.y[rows]
    svr, narrow = KernelSVR().fit(X, y), KernelSVR(sigma=0.35).fit(X, y)
    compact = CompactKernelRegressor().fit(X, y)
    libsvm, intelex = SVR(gamma=1 / 2.88).fit(X, y), IntelexSVR(gamma=1 / 2.88).fit(X, y)
    models = {"svr": svr, "narrow": narrow, "compact": compact, "intelex": intelex}
    times = time_after_pause(
        7, **{name: lambda m=m: m.predict(candidate) for name, m in models.items()}
    )
    ours, peer = (
        format_seconds(times["svr"]),
        f"scikit-learn-intelex {format_seconds(times['intelex'])}",
    )

    work, ratio = f"SVR, {len(svr.support_):,} support vectors", times["intelex"] / times["svr"]
    yield Row(work, ours, peer, f"{ratio:.1f}x", "2x", ratio >= 2)

    start = time.perf_counter()
    expected = libsvm.predict(candidate)
    libsvm_seconds = time.perf_counter() - start
    same = clone(svr).fit(X[:9], y[:9])
    same._store_fit(X[libsvm.support_], libsvm.dual_coef_[0], libsvm.intercept_[0], X, np.ptp(y))
    error = np.abs(same.predict(candidate) - expected).max()
    yield Row(
        "largest difference, given scikit-learn's support vectors",
        ours,
        f"scikit-learn {format_seconds(libsvm_seconds)}",
        f"{error:.1e}",
        "1e-3",
        error <= 1e-3,
    )

    ratio = times["narrow"] / len(narrow.support_) / (times["svr"] / len(svr.support_))
    yield Row(
        f"SVR at σ = 0.35, {len(narrow.support_):,} support vectors",
        format_seconds(times["narrow"]),
        f"mtdist at σ = 1.2 {ours}",
        f"{ratio:.2f}x the time a vector",
        "no slower, within the timing's 5%",
        ratio <= 1.05,
    )

    ratio = times["intelex"] / times["compact"]
    work = f"compact model, {len(compact.centers_)} centers"
    yield Row(
        work, format_seconds(times["compact"]), f"{peer} (SVR)", f"{ratio:.0f}x", "10x", ratio >= 10
    )

    gpr = KernelGPR().fit(data.X, data.y)
    for name, model, limit in [("SVR", svr, None), ("Matérn GPR", gpr, 1.3)]:
        seconds, product, precision = time_matrix_product(model, candidate)
        yield Row(
            f"{name}, {len(model.centers_):,} centers, {precision}",
            format_seconds(seconds),
            f"the matrix product alone {format_seconds(product)}",
            f"{seconds / product:.2f}x its time",
            f"{limit}x at most" if limit else "",
            seconds / product <= limit if limit else None,
        )
