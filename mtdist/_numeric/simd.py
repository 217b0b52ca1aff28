"""Arithmetic on SIMD registers, emitted as LLVM instructions inside a Numba intrinsic.

LLVM's vector instructions are portable. Only the speed depends on `REGISTER_BYTES`.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, codegen, config

_REQUESTED_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
_FEATURES = codegen.get_host_cpu_features() if _REQUESTED_FEATURES is None else _REQUESTED_FEATURES
REGISTER_BYTES = 64 if "+avx512f" in _FEATURES else 32 if "+avx" in _FEATURES else 16

# exp(-60) is far below any rounding error, and products of it are not yet denormal, which is slow.
LOWEST_EXPONENT = -60.0
_INT32 = ir.IntType(32)


class SimdVector:
    """One register of floats, whose operators emit the corresponding instructions.

    Parameters
    ----------
    builder : llvmlite.ir.IRBuilder
        Receives the instructions.
    value : llvmlite.ir.Value
        An LLVM vector of `REGISTER_BYTES` bytes.
    """

    def __init__(self, builder: ir.IRBuilder, value: ir.Value) -> None:
        self.builder, self.value = builder, value
        self.count = value.type.count
        self.bits = 8 * REGISTER_BYTES // self.count
        self.mantissa_bits = 23 if self.bits == 32 else 52

    @classmethod
    def load(cls, builder: ir.IRBuilder, pointer: ir.Value) -> "SimdVector":
        """Load a register from an address of any alignment."""
        vector_type = _get_register_type(pointer.type.pointee)
        return cls(
            builder, builder.load(builder.bitcast(pointer, vector_type.as_pointer()), align=1)
        )

    @classmethod
    def repeat(cls, builder: ir.IRBuilder, scalar: ir.Value) -> "SimdVector":
        """Broadcast an LLVM scalar to every lane."""
        return cls(builder, emit_broadcast(builder, scalar, _get_register_type(scalar.type)))

    def store(self, pointer: ir.Value) -> None:
        """Store the register at an address of any alignment."""
        target = self.builder.bitcast(pointer, self.value.type.as_pointer())
        self.builder.store(self.value, target, align=1)

    def like(self, other: "SimdVector | float") -> "SimdVector":
        """Convert a Python number to a vector of this type. A vector is returned unchanged."""
        if isinstance(other, SimdVector):
            return other
        return SimdVector(self.builder, self.value.type([float(other)] * self.count))

    def _emit(self, operation: str, other: "SimdVector | float") -> "SimdVector":
        # "contract" allows fused multiply-add and no other transformation.
        emit = getattr(self.builder, operation)
        return SimdVector(
            self.builder, emit(self.value, self.like(other).value, flags=["contract"])
        )

    def __add__(self, other: "SimdVector | float") -> "SimdVector":
        return self._emit("fadd", other)

    def __sub__(self, other: "SimdVector | float") -> "SimdVector":
        return self._emit("fsub", other)

    def __mul__(self, other: "SimdVector | float") -> "SimdVector":
        return self._emit("fmul", other)

    def __truediv__(self, other: "SimdVector | float") -> "SimdVector":
        return self._emit("fdiv", other)

    def select_if_above(
        self, limit: float, then: "SimdVector | float", otherwise: "SimdVector | float"
    ) -> "SimdVector":
        """Select `then` in the lanes that exceed `limit`, and `otherwise` in the others."""
        above = self.builder.fcmp_ordered(">", self.value, self.like(limit).value)
        choices = self.like(then).value, self.like(otherwise).value
        return SimdVector(self.builder, self.builder.select(above, *choices))

    def clip_below(self, limit: float) -> "SimdVector":
        """Return the maximum of each lane and `limit`."""
        return self.select_if_above(limit, self, limit)

    def raise_to_power(self, exponent: "SimdVector") -> "SimdVector":
        """Raise each lane to the non-negative integer in the first lane of `exponent`."""
        builder = self.builder
        first_lane = builder.extract_element(exponent.value, _INT32(0))
        power = cgutils.alloca_once(builder, self.value.type)
        builder.store(self.like(1).value, power)
        with cgutils.for_range(builder, builder.fptosi(first_lane, cgutils.intp_t)):
            builder.store((SimdVector(builder, builder.load(power)) * self).value, power)
        return SimdVector(builder, builder.load(power))

    def add_to(self, variable: ir.Value) -> None:
        """Add this vector to a local variable."""
        total = self + SimdVector(self.builder, self.builder.load(variable))
        self.builder.store(total.value, variable)

    def sqrt(self) -> "SimdVector":
        """Return the square root of each lane."""
        vector_type = self.value.type
        name = f"llvm.sqrt.v{self.count}f{self.bits}"
        root = cgutils.get_or_insert_function(
            self.builder.module, ir.FunctionType(vector_type, [vector_type]), name
        )
        return SimdVector(self.builder, self.builder.call(root, [self.value]))

    def apply_to_bits(self, operation: str, operand: int) -> "SimdVector":
        """Apply the builder's integer `operation` to the bits of each lane."""
        integers = ir.VectorType(ir.IntType(self.bits), self.count)
        bits = self.builder.bitcast(self.value, integers)
        result = getattr(self.builder, operation)(bits, integers([operand] * self.count))
        return SimdVector(self.builder, self.builder.bitcast(result, self.value.type))

    def evaluate_polynomial(self, coefficients: Sequence[float] | np.ndarray) -> "SimdVector":
        """Evaluate a polynomial by Horner's rule. The constant coefficient is first."""
        total = self.like(coefficients[-1])
        for coefficient in coefficients[-2::-1]:
            total = total * self + coefficient
        return total


def emit_broadcast(builder: ir.IRBuilder, scalar: ir.Value, vector_type: ir.VectorType) -> ir.Value:
    """Emit a vector that has `scalar` in every lane.

    Parameters
    ----------
    builder : llvmlite.ir.IRBuilder
        Receives the instructions.
    scalar : llvmlite.ir.Value
        The value to repeat.
    vector_type : llvmlite.ir.VectorType
        The type of the result.

    Returns
    -------
    llvmlite.ir.Value
    """
    first = builder.insert_element(vector_type(ir.Undefined), scalar, _INT32(0))
    return builder.shuffle_vector(first, first, ir.VectorType(_INT32, vector_type.count)(None))


def emit_exp(x: SimdVector) -> SimdVector:
    """Emit exp(x), as a power of 2 times a polynomial of the remainder.

    Parameters
    ----------
    x : SimdVector
        At most about 80. It is clipped below at `LOWEST_EXPONENT`.

    Returns
    -------
    SimdVector
    """
    x = x.clip_below(LOWEST_EXPONENT)
    # Adding this constant rounds to an integer, and leaves its biased value in the lowest bits.
    rounding_constant = 1.5 * 2**x.mantissa_bits + _get_exponent_bias(x)
    rounded = x * math.log2(math.e) + rounding_constant
    remainder = x - (rounded - rounding_constant) * math.log(2)
    half = math.log(2) / 2
    interpolant = np.polynomial.Chebyshev.interpolate(np.exp, 5, (-half, half))
    single = interpolant.convert(kind=np.polynomial.Polynomial).coef
    double = [1 / math.factorial(power) for power in range(14)]
    series = remainder.evaluate_polynomial(single if x.bits == 32 else double)
    return series * rounded.apply_to_bits("shl", x.mantissa_bits)


def emit_log(x: SimdVector) -> SimdVector:
    """Emit ln(x), from the exponent of x and the artanh series of its mantissa.

    Parameters
    ----------
    x : SimdVector
        At least 1.

    Returns
    -------
    SimdVector
    """
    bias, mantissa_bits = _get_exponent_bias(x), x.mantissa_bits
    # Writing the exponent's bits into the mantissa of 2^mantissa_bits converts them to a float.
    biased = (x * math.sqrt(2)).apply_to_bits("lshr", mantissa_bits)
    exponent = biased.apply_to_bits("or_", (bias + mantissa_bits) << mantissa_bits) - (
        2**mantissa_bits + bias
    )
    mantissa = x / biased.apply_to_bits("shl", mantissa_bits)
    ratio = (mantissa - 1) / (mantissa + 1)
    series = [2 / (2 * power + 1) for power in range(mantissa_bits // 5 + 1)]
    return exponent * math.log(2) + ratio * (ratio * ratio).evaluate_polynomial(series)


def emit_tanh(x: SimdVector) -> SimdVector:
    """Emit tanh(x).

    Parameters
    ----------
    x : SimdVector
        Any values.

    Returns
    -------
    SimdVector
    """
    magnitude = x.select_if_above(0, x, x * -1)
    decay = emit_exp(magnitude * -2)
    return (x.like(1) - decay) / (decay + 1) * x.select_if_above(0, 1, -1)


def emit_arcsin(x: SimdVector) -> SimdVector:
    """Emit arcsin(x), by Taylor's series up to 1/2 and the half-angle identity above.

    Parameters
    ----------
    x : SimdVector
        From -1 to 1.

    Returns
    -------
    SimdVector
    """
    magnitude = x.select_if_above(0, x, x * -1)
    square = magnitude.select_if_above(
        0.5, (magnitude * -0.5 + 0.5).clip_below(0), magnitude * magnitude
    )
    series = [math.comb(2 * n, n) / 4**n / (2 * n + 1) for n in range(x.mantissa_bits // 2 - 2)]
    angle = square.sqrt() * square.evaluate_polynomial(series)
    return magnitude.select_if_above(0.5, angle * -2 + math.pi / 2, angle) * x.select_if_above(
        0, 1, -1
    )


def _get_exponent_bias(x: SimdVector) -> int:
    return 2 ** (x.bits - x.mantissa_bits - 2) - 1


def _get_register_type(element: Any) -> ir.VectorType:
    return ir.VectorType(element, REGISTER_BYTES // (4 if element == ir.FloatType() else 8))
