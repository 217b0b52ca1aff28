"""The kernels of SVR and the covariances of GPR. Each is a function of one inner product."""

from collections.abc import Callable
from dataclasses import dataclass

from mtdist._numeric.simd import (
    LOWEST_EXPONENT,
    SimdVector,
    emit_arcsin,
    emit_exp,
    emit_log,
    emit_tanh,
)


def _emit_matern(t: SimdVector, _: SimdVector) -> SimdVector:
    exponent = ((t * -6).clip_below(0).sqrt() * -1).clip_below(LOWEST_EXPONENT)
    return (t.like(1) - exponent) * emit_exp(exponent)


def _emit_rational_quadratic(t: SimdVector, alpha: SimdVector) -> SimdVector:
    return emit_exp(emit_log((t * (t.like(-1) / alpha) + 1).clip_below(1)) * (alpha * -1))


# Each takes t and the kernel's `shape`. With u and v divided by the kernel's `length`, t is
#   -|u - v|² / 2                       for the radial kernels, which come first,
#   u·v / sqrt((1 + u·u)(1 + v·v))      for the neural network,
#   u·v                                 for the others.
FUNCTIONS: dict[str, Callable[[SimdVector, SimdVector], SimdVector]] = {
    "gaussian": lambda t, _: emit_exp(t),
    "matern": _emit_matern,
    "rational_quadratic": _emit_rational_quadratic,
    "squared_distance": lambda t, _: (t * -2).clip_below(0),  # not a kernel; used for gradients
    "neural_network": lambda t, _: emit_arcsin(t),
    "linear": lambda t, _: t,
    "polynomial": lambda t, degree: (t + 1).raise_to_power(degree),
    "tanh": lambda t, offset: emit_tanh(t + offset),
}
NEURAL_NETWORK = list(FUNCTIONS).index("neural_network")


@dataclass(frozen=True)
class Kernel:
    """A kernel function and its parameters.

    Parameters
    ----------
    name : str
        A key of `FUNCTIONS`.
    length : float, default 1.0
        The inputs are divided by this length scale.
    shape : float, default 0.0
        The rational quadratic's alpha, the polynomial's degree, or the offset of tanh.
    linear : float, default 0.0
        The coefficient of an added term u·v.
    """

    name: str
    length: float = 1.0
    shape: float = 0.0
    linear: float = 0.0

    @property
    def code(self) -> int:
        """The index of the function in `FUNCTIONS`."""
        return list(FUNCTIONS).index(self.name)

    @property
    def is_radial(self) -> bool:
        """Whether the function depends only on the distance between its inputs."""
        return self.code < NEURAL_NETWORK
