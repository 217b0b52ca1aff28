"""Fitting the regressors

The paper's size: 10,240 patches of 171 voxels, from 10 polyps implanted in the real scan of the
test data and 10 of its non-polyp candidates. Error is the mean squared error on as many other
candidates, and on the voxels between the training voxels. Slow peers run once. scikit-learn's GPR
is given the hyperparameters that mtdist found, so it does no search.
"""

import time
import tracemalloc

import numpy as np
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.svm import SVR
from sklearnex.svm import SVR as IntelexSVR

from benchmarks.ct_patches import make_ct_patches, read_real_scan
from benchmarks.harness import Row, format_seconds, time_interleaved
from mtdist.regression import CompactKernelRegressor, KernelGPR, KernelSVR, NeuralRegressor

GAUSSIAN = {"kernel": "rbf", "gamma": 1 / (2 * 1.2**2)}


def time_call(function, *arguments):
    start = time.perf_counter()
    result = function(*arguments)
    return result, time.perf_counter() - start


def compute_dual_objective(model, y, kernel, **parameters):
    weights = model.dual_coef_[0]
    gram = pairwise_kernels(model.support_vectors_.astype(float), metric=kernel, **parameters)
    linear = weights @ y[model.support_] - model.epsilon * np.abs(weights).sum()
    return linear - weights @ gram @ weights / 2


def measure_errors(name, model, peer_name, peer, data, margin=None):
    for test_set, (X, y) in data.held_out.items():
        ours, theirs = (np.mean((fitted.predict(X) - y) ** 2) for fitted in (model, peer))
        yield Row(
            f"{name}: error on {test_set} (a constant's is {y.var():.4f})",
            f"{ours:.4f}",
            f"{peer_name} {theirs:.4f}",
            f"{ours / theirs - 1:+.1%}",
            f"within {margin:.0%}" if margin else "",
            ours <= theirs * (1 + margin) if margin else None,
        )


def measure_svr(data):
    X, y = data.X, data.y
    model, intelex = KernelSVR().fit(X, y), IntelexSVR(**GAUSSIAN).fit(X, y)
    times = time_interleaved(5, ours=lambda: model.fit(X, y), intelex=lambda: intelex.fit(X, y))
    ratio, peer = (
        times["intelex"] / times["ours"],
        f"scikit-learn-intelex {format_seconds(times['intelex'])}",
    )
    work = f"SVR fit, {len(model.support_):,} support vectors"
    yield Row(work, format_seconds(times["ours"]), peer, f"{ratio:.1f}x", "2x", ratio >= 2)

    for name, theirs in [
        ("gaussian", GAUSSIAN),
        ("tanh", {"kernel": "sigmoid", "gamma": 1, "coef0": 0}),
    ]:
        (model, seconds), (libsvm, peer_seconds) = (
            time_call(KernelSVR(name, a=1).fit, X, y),
            time_call(SVR(**theirs).fit, X, y),
        )
        gap = (
            compute_dual_objective(model, y, **theirs) / compute_dual_objective(libsvm, y, **theirs)
            - 1
        )
        yield Row(
            f"SVR fit, {name} kernel: dual objective against libsvm's",
            format_seconds(seconds),
            f"scikit-learn {format_seconds(peer_seconds)}",
            f"{gap:+.5%}",
            "within 0.1%",
            abs(gap) <= 1e-3,
        )


def measure_tenfold_fit(data):
    noise = np.random.default_rng(0).normal(0, 0.01, (10, *data.X.shape))
    X, y = (data.X + noise).astype(np.float32).reshape(-1, data.X.shape[1]), np.tile(data.y, 10)
    for name, model in [("SVR", KernelSVR()), ("compact model", CompactKernelRegressor())]:
        tracemalloc.start()
        _, seconds = time_call(model.fit, X, y)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        work = f"{name} fit on {len(y):,} samples (ten copies, each with 20 HU of new noise)"
        yield Row(work, format_seconds(seconds), result=f"{peak / 1e6:.0f} MB beyond the input")


def measure_gpr(data):
    model, seconds = time_call(KernelGPR().fit, data.X, data.y)
    values = model.hyperparameters_
    kernel = values["amplitude"] * kernels.Matern(values["length"], nu=1.5)
    exact = GaussianProcessRegressor(kernel, alpha=values["noise"], optimizer=None)
    _, peer_seconds = time_call(exact.fit, data.X.astype(float), data.y)
    peer, work = f"scikit-learn {format_seconds(peer_seconds)}", "Matérn GPR fit, with its search"
    yield Row(
        work,
        format_seconds(seconds),
        peer,
        f"{peer_seconds / seconds:.1f}x",
        "over 1x",
        seconds < peer_seconds,
    )
    yield from measure_errors("GPR", model, "scikit-learn's exact GPR", exact, data, 0.05)

    _, peer_seconds = time_call(exact.predict, data.candidate)
    seconds = time_interleaved(ours=lambda: model.predict(data.candidate))["ours"]
    peer, work = f"scikit-learn {format_seconds(peer_seconds)}", "GPR mean for one candidate"
    yield Row(
        work,
        format_seconds(seconds),
        peer,
        f"{peer_seconds / seconds:.0f}x",
        "50x",
        peer_seconds / seconds >= 50,
    )

    projected, seconds = time_call(KernelGPR(n_active=2048).fit, data.X, data.y)
    yield Row("projected process on 2,048 centers, with its search", format_seconds(seconds))
    yield from measure_errors("projected process", projected, "mtdist's exact mean", model, data)


def measure_ann(data):
    model, seconds = time_call(NeuralRegressor().fit, data.X, data.y)
    yield Row(
        "MTANN fit",
        format_seconds(seconds),
        "the paper's 38 hours",
        format_seconds(seconds),
        "30 s",
        seconds <= 30,
    )
    yield from measure_errors("MTANN", model, "SVR", KernelSVR().fit(data.X, data.y), data, 0.2)


def measure():
    data = make_ct_patches(read_real_scan())
    for measure_rows in (measure_svr, measure_gpr, measure_ann, measure_tenfold_fit):
        yield from measure_rows(data)
