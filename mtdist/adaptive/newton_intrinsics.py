"""SIMD kernels for the three loops over a query's cases that a Newton step makes.

Cases lie along the last axis, whose length is a multiple of `CASE_STEP`. A hundred cases are too
few for Numba's vectorizer, whose setup and remainder loops would take longer than the sums.
"""

from typing import Any

from numba import types

from mtdist._numeric.intrinsics import Emitter, define_intrinsic, make_generator, make_vector_type
from mtdist._numeric.simd import REGISTER_BYTES, SimdVector, emit_exp

CASE_STEP = REGISTER_BYTES // 8
ROW_STEP = 4


@define_intrinsic
def project_rows(_: Any, rows: Any, vector: Any, out: Any) -> Any:
    """Set out = vector @ rows[: len(vector)]."""

    def emit_code(emitter: Emitter) -> None:
        builder, (rows, vector, out) = emitter.builder, emitter.arguments
        case_count = emitter.get_length(0)
        with emitter.loop(case_count, step=CASE_STEP) as case:
            total = _allocate_sum(emitter)
            with emitter.loop(emitter.get_length(1)) as row:
                factor = SimdVector.repeat(builder, builder.load(emitter.get_address(vector, row)))
                (_load_vector(emitter, rows, row, case_count, case) * factor).add_to(total)
            SimdVector(builder, builder.load(total)).store(emitter.get_address(out, case))

    return types.void(rows, vector, out), make_generator(emit_code)


@define_intrinsic
def compute_four_products(_: Any, rows: Any, first: Any, other: Any, weights: Any, out: Any) -> Any:
    """Set out[other, first : first + 4] = rows[first : first + 4] @ (rows[other] * weights)."""

    def emit_code(emitter: Emitter) -> None:
        builder, (rows, first, other, weights, out) = emitter.builder, emitter.arguments
        case_count = emitter.get_length(0)
        row_indices = [builder.add(first, first.type(offset)) for offset in range(ROW_STEP)]
        totals = [_allocate_sum(emitter) for _ in row_indices]
        with emitter.loop(case_count, step=CASE_STEP) as case:
            weight = _load_vector(emitter, weights, case)
            weighted = _load_vector(emitter, rows, other, case_count, case) * weight
            for row, total in zip(row_indices, totals, strict=True):
                (_load_vector(emitter, rows, row, case_count, case) * weighted).add_to(total)
        for row, total in zip(row_indices, totals, strict=True):
            address = emitter.get_address(out, other, emitter.get_length(4), row)
            builder.store(emitter.sum_lanes(builder.load(total)), address)

    return types.void(rows, types.intp, types.intp, weights, out), make_generator(emit_code)


@define_intrinsic
def compute_derivatives(
    _: Any, margins: Any, change: Any, step_size: Any, weights: Any, slopes: Any, curvatures: Any
) -> Any:
    """Write the weighted derivatives of log sigmoid at margins + step_size * change.

    Return the derivative of the weighted sum with respect to `step_size`.
    """

    def emit_code(emitter: Emitter) -> Any:
        margins, change, step_size, weights, slopes, curvatures = emitter.arguments
        total, step_size = _allocate_sum(emitter), SimdVector.repeat(emitter.builder, step_size)
        with emitter.loop(emitter.get_length(0), step=CASE_STEP) as case:
            direction = _load_vector(emitter, change, case)
            margin = direction * step_size + _load_vector(emitter, margins, case)
            decay = emit_exp(margin.select_if_above(0, margin * -1, margin))
            max_probability = decay.like(1) / (decay + 1)
            weighted = _load_vector(emitter, weights, case) * max_probability
            slope = weighted * margin.select_if_above(0, decay, 1)
            slope.store(emitter.get_address(slopes, case))
            (weighted * max_probability * decay).store(emitter.get_address(curvatures, case))
            (slope * direction).add_to(total)
        return emitter.sum_lanes(emitter.builder.load(total))

    signature = types.float64(margins, change, types.float64, weights, slopes, curvatures)
    return signature, make_generator(emit_code)


def _allocate_sum(emitter: Emitter) -> Any:
    return emitter.allocate_variable(make_vector_type(64, CASE_STEP)(None))


def _load_vector(emitter: Emitter, *address: Any) -> SimdVector:
    return SimdVector.load(emitter.builder, emitter.get_address(*address))
