"""SIMD kernels for float32 squared distances from queries to 64 points or 64 boxes.

Numba's vectorizer keeps such sums in memory. These kernels use LLVM's portable vector types, which
it lowers to the registers of the processor.
"""

from functools import reduce
from typing import Any

from numba import types

from mtdist._numeric.intrinsics import Emitter, define_intrinsic, make_generator, make_vector_type
from mtdist._numeric.simd import REGISTER_BYTES, emit_broadcast

BLOCK_SIZE = 64
# Independent sums in half of the registers hide the latency of a multiply-add.
_SUM_LANE_COUNT = REGISTER_BYTES // 4 * (16 if REGISTER_BYTES == 64 else 8)


@define_intrinsic
def compute_squares(_: Any, blocks: Any, block: Any, queries: Any, selected: Any, out: Any) -> Any:
    """Write 64 squared distances to `out` for each query index in the tuple `selected`.

    `blocks[block]` holds points (features, 64), or boxes (features, low and high, 64). It is read
    once for all selected queries.
    """
    has_boxes = blocks.ndim == 4
    lane_count = min(BLOCK_SIZE, _SUM_LANE_COUNT // selected.count)
    chain_count = min(2, _SUM_LANE_COUNT // (lane_count * selected.count))
    vector_type = make_vector_type(32, lane_count)
    feature_stride = 2 * BLOCK_SIZE if has_boxes else BLOCK_SIZE

    def emit_code(emitter: Emitter) -> None:
        builder, (blocks, block, queries, selected, out) = emitter.builder, emitter.arguments
        feature_count, zeros = emitter.get_length(2), vector_type(None)
        points = [emitter.get_address(queries, query, feature_count) for query in selected]

        def add_feature(feature: Any, first_lane: int, totals: list[Any]) -> None:
            row = builder.add(builder.mul(block, feature_count), feature)
            start = emitter.get_address(blocks, row, feature_stride, first_lane)
            low = builder.load(_get_address(emitter, vector_type, start, 0), align=4)
            for point, total in zip(points, totals, strict=True):
                scalar = builder.load(emitter.get_address(point, feature))
                coordinate = emit_broadcast(builder, scalar, vector_type)
                difference = builder.fsub(coordinate, low)
                if has_boxes:
                    high = builder.load(_get_address(emitter, vector_type, start, 1), align=4)
                    excess = builder.fsub(coordinate, high)
                    gap = _emit_max(builder, builder.fneg(difference), excess)
                    difference = _emit_max(builder, gap, zeros)
                _add_product(builder, total, difference, difference)

        remainder = builder.urem(feature_count, feature_count.type(chain_count))
        for first_lane in range(0, BLOCK_SIZE, lane_count):
            chains = [
                [emitter.allocate_variable(zeros) for _ in points] for _ in range(chain_count)
            ]
            with emitter.loop(remainder) as feature:
                add_feature(feature, first_lane, chains[0])
            with emitter.loop(feature_count, remainder, chain_count) as feature:
                for offset, totals in enumerate(chains):
                    add_feature(builder.add(feature, feature.type(offset)), first_lane, totals)
            for index, partial_sums in enumerate(zip(*chains, strict=True)):
                squares = reduce(builder.fadd, map(builder.load, partial_sums))
                address = _get_address(emitter, vector_type, out, index, first_lane)
                builder.store(squares, address, align=4)

    return types.void(blocks, types.intp, queries, selected, out), make_generator(emit_code)


@define_intrinsic
def expand_squares(
    _: Any,
    points: Any,
    point_squares: Any,
    leaf: Any,
    factors: Any,
    selected: Any,
    out: Any,
) -> Any:
    """Do as `compute_squares` does for points, as |x|^2 - 2 q . x + |q|^2, in half the operations.

    `point_squares` is |x|^2 with shape (leaves, 64). Each row of `factors` is -2 q, then |q|^2.
    """
    lane_count = min(BLOCK_SIZE, _SUM_LANE_COUNT // selected.count)
    vector_type = make_vector_type(32, lane_count)

    def emit_code(emitter: Emitter) -> None:
        builder = emitter.builder
        points, point_squares, leaf, factors, selected, out = emitter.arguments
        feature_count, zeros = emitter.get_length(0, 1), vector_type(None)
        rows = [emitter.get_address(factors, query, emitter.get_length(3)) for query in selected]
        block = emitter.get_address(points, builder.mul(leaf, feature_count), BLOCK_SIZE)

        def load_factor(row: Any, column: Any) -> Any:
            scalar = builder.load(emitter.get_address(row, column))
            return emit_broadcast(builder, scalar, vector_type)

        for first_lane in range(0, BLOCK_SIZE, lane_count):
            address = _get_address(emitter, vector_type, point_squares, leaf, first_lane)
            totals = [emitter.allocate_variable(builder.load(address, align=4)) for _ in rows]
            with emitter.loop(feature_count) as feature:
                address = _get_address(emitter, vector_type, block, feature, first_lane)
                values = builder.load(address, align=4)
                for row, total in zip(rows, totals, strict=True):
                    _add_product(builder, total, values, load_factor(row, feature))
            for index, (row, total) in enumerate(zip(rows, totals, strict=True)):
                squares = builder.fadd(builder.load(total), load_factor(row, feature_count))
                address = _get_address(emitter, vector_type, out, index, first_lane)
                builder.store(_emit_max(builder, squares, zeros), address, align=4)

    signature = types.void(points, point_squares, types.intp, factors, selected, out)
    return signature, make_generator(emit_code)


@define_intrinsic
def compare_squares(_: Any, squares: Any, start: Any, limit: Any) -> Any:
    """Return a bit mask of squares[start : start + 64] <= limit."""
    vector_type = make_vector_type(32, BLOCK_SIZE)

    def emit_code(emitter: Emitter) -> Any:
        builder, (squares, start, limit) = emitter.builder, emitter.arguments
        address = builder.bitcast(emitter.get_address(squares, start), vector_type.as_pointer())
        limits = emit_broadcast(builder, limit, vector_type)
        return emitter.pack_bits(builder.fcmp_ordered("<=", builder.load(address, align=4), limits))

    return types.int64(squares, types.intp, types.float32), make_generator(emit_code)


@define_intrinsic
def find_lowest_bit(_: Any, bits: Any) -> Any:
    """Return the index of the lowest set bit."""
    generator = make_generator(lambda emitter: emitter.count_trailing_zeros(emitter.arguments[0]))
    return types.int64(types.int64), generator


def _get_address(emitter: Emitter, vector_type: Any, pointer: Any, row: Any, lane: int = 0) -> Any:
    """Return the address of a vector in an array whose rows have 64 floats."""
    address = emitter.get_address(pointer, row, BLOCK_SIZE, lane)
    return emitter.builder.bitcast(address, vector_type.as_pointer())


def _add_product(builder: Any, total: Any, a: Any, b: Any) -> None:
    product = builder.fmul(a, b, flags=["contract"])
    builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)


def _emit_max(builder: Any, a: Any, b: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", a, b), a, b)
