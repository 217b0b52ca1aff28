"""A Gaussian process's marginal likelihood, its gradient, and the search for its maximum."""

from typing import NamedTuple

import numpy as np
from scipy import linalg, optimize

from mtdist.regression.inference import Basis
from mtdist.regression.kernels import Kernel

# Added to the kernel's diagonal, in units of its mean, so that a noiseless fit can be factorized.
JITTER = 1e-8
# The maximum ratio between each hyperparameter and its initial value.
SEARCH_RANGE = {"amplitude": 1e7, "length": 1e3, "noise": 1e8, "alpha": 1e3, "linear": 1e6}
MAX_EVALUATIONS = 60


class Hyperparameters(NamedTuple):
    """The covariance is amplitude * (kernel + linear * u·v), plus `noise` on its diagonal."""

    amplitude: float
    length: float
    noise: float
    alpha: float = 1.0  # of the rational quadratic
    linear: float = 0.0

    def make_kernel(self, covariance: str) -> Kernel:
        """Return the kernel of the named covariance, without its amplitude and noise."""
        return Kernel(covariance.removesuffix("_linear"), self.length, self.alpha, self.linear)


def get_parameter_names(covariance: str) -> list[str]:
    """Return the names of a covariance's hyperparameters."""
    specific_names = {"rational_quadratic": ["alpha"], "gaussian_linear": ["linear"]}
    return ["amplitude", "length", "noise", *specific_names.get(covariance, [])]


def factorize_gram(gram: np.ndarray, ridge: float) -> np.ndarray:
    """Return the lower Cholesky factor of gram + (ridge + jitter) I, overwriting `gram`."""
    gram.flat[:: len(gram) + 1] += ridge + JITTER * (gram.diagonal().mean() or 1)
    return linalg.cholesky(gram.T, lower=True, overwrite_a=True, check_finite=False)


def compute_log_likelihood(
    covariance: str,
    values: Hyperparameters,
    X: np.ndarray,
    y: np.ndarray,
    with_gradient: bool = True,
) -> tuple[float, dict[str, float]]:
    """Return the log marginal likelihood, and its gradient by the log hyperparameters."""
    kernel, ridge = values.make_kernel(covariance), values.noise / values.amplitude
    gram = Basis(kernel, X).compute_matrix(X)
    factor = factorize_gram(gram.copy() if with_gradient else gram, ridge)
    solved = linalg.cho_solve((factor, True), y, check_finite=False)
    quadratic_term = y @ solved / values.amplitude
    half_log_determinant = np.log(factor.diagonal()).sum()
    value = (
        -quadratic_term / 2
        - half_log_determinant
        - len(y) / 2 * np.log(2 * np.pi * values.amplitude)
    )
    if not with_gradient:
        return float(value), {}
    # Only one triangle of the symmetric inverse is computed; the other holds zeros.
    inverse = linalg.lapack.dpotri(factor, lower=True, overwrite_c=True)[0].T
    diagonal_derivative = (solved @ solved / values.amplitude - np.trace(inverse)) / 2

    def compute_derivative(gram_derivative: np.ndarray) -> float:
        trace = (
            2 * np.vdot(inverse, gram_derivative) - inverse.diagonal() @ gram_derivative.diagonal()
        )
        jitter_term = diagonal_derivative * JITTER * gram_derivative.diagonal().mean()
        return (solved @ gram_derivative @ solved / values.amplitude - trace) / 2 + jitter_term

    gradient = {
        name: compute_derivative(gram_derivative)
        for name, gram_derivative in _compute_gram_derivatives(kernel, X, gram).items()
    }
    gradient["noise"] = diagonal_derivative * ridge
    gradient["amplitude"] = (quadratic_term - len(y)) / 2 - gradient["noise"]
    return float(value), gradient


def _compute_gram_derivatives(
    kernel: Kernel, X: np.ndarray, gram: np.ndarray
) -> dict[str, np.ndarray]:
    """Return the Gram matrix's derivatives by the logarithms of the kernel's parameters."""
    if kernel.name == "neural_network":
        factors = 1 / (1 + np.vecdot(X, X) / kernel.length**2)
        return {"length": -np.tan(gram) * np.add.outer(factors, factors)}
    squares = Basis(Kernel("squared_distance", kernel.length), X).compute_matrix(X)
    if kernel.name == "matern":
        squares *= 3
        return {"length": squares * gram / (1 + np.sqrt(squares))}
    if kernel.name == "rational_quadratic":
        base = 1 + squares / (2 * kernel.shape)
        length_derivative = squares * gram / base
        return {
            "length": length_derivative,
            "alpha": length_derivative / 2 - kernel.shape * gram * np.log(base),
        }
    if kernel.linear:
        linear = kernel.linear * (X @ X.T)
        return {"length": squares * (gram - linear), "linear": linear}
    return {"length": squares * gram}


def search_hyperparameters(
    covariance: str, fixed: dict[str, float], X: np.ndarray, y: np.ndarray
) -> tuple[Hyperparameters, float]:
    """Maximize the likelihood over the free hyperparameters; return them and its logarithm."""
    power = np.mean(y**2) or 1.0
    initial = Hyperparameters(
        amplitude=power,
        length=np.sqrt(X.var(axis=0).sum()) or 1.0,
        noise=(y.var() or power) / 10,
        linear=0.1 / (np.vecdot(X, X).mean() or 1)
        if "linear" in get_parameter_names(covariance)
        else 0.0,
    )._replace(**fixed)
    free = [name for name in get_parameter_names(covariance) if name not in fixed]

    def evaluate_likelihood(values: Hyperparameters) -> float:
        return compute_log_likelihood(covariance, values, X, y, with_gradient=False)[0]

    if not free:
        return initial, evaluate_likelihood(initial)

    def make_hyperparameters(log_factors: np.ndarray) -> Hyperparameters:
        factors = zip(free, np.exp(log_factors), strict=True)
        return initial._replace(
            **{name: getattr(initial, name) * factor for name, factor in factors}
        )

    def compute_loss(log_factors: np.ndarray) -> tuple[float, np.ndarray]:
        value, gradient = compute_log_likelihood(
            covariance, make_hyperparameters(log_factors), X, y
        )
        return -value / len(y), -np.array([gradient[name] for name in free]) / len(y)

    start = np.zeros(len(free))
    if "noise" in fixed and "length" in free:
        # With too little noise the initial gradient is so steep that the first step overshoots the
        # maximum, to lengths so short that the likelihood is flat and every prediction 0.
        halving, best_value = (
            -np.log(2) * (np.array(free) == "length"),
            evaluate_likelihood(initial),
        )
        for _ in range(int(np.log2(SEARCH_RANGE["length"]))):
            if (
                shorter_value := evaluate_likelihood(make_hyperparameters(start + halving))
            ) <= best_value:
                break
            start, best_value = start + halving, shorter_value
    best = optimize.minimize(
        compute_loss,
        start,
        jac=True,
        method="L-BFGS-B",
        bounds=[np.log([1 / SEARCH_RANGE[name], SEARCH_RANGE[name]]) for name in free],
        options={"maxfun": MAX_EVALUATIONS, "ftol": 1e-6, "gtol": 1e-4},
    )
    return make_hyperparameters(best.x), float(-best.fun * len(y))
