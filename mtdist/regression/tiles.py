"""The compiled core of every kernel model: product, kernel function and weighted sum, by tiles.

A panel holds as many inputs as two registers have lanes, and stays in the first-level cache while
groups of centers stream past it. One group times one panel is a tile, which is summed in registers.
Extra features carry the squared norms, so the product is already the kernel's argument. Each run of
features has its own pair in its middle. That keeps the running sum of two near rows small, and
with it the rounding, which is what lets narrow kernels use float32.
"""

import math
from typing import Any

import numpy as np
from numba import types

from mtdist._numeric.intrinsics import Emitter, define_intrinsic, make_generator
from mtdist._numeric.jit import jit
from mtdist._numeric.simd import REGISTER_BYTES, SimdVector
from mtdist.regression.kernels import FUNCTIONS, NEURAL_NETWORK

# A tile takes 24 of the 32 registers of AVX-512 and of Arm, or 12 of the 16 of AVX2.
GROUP_SIZE = 6 if REGISTER_BYTES == 32 else 12
PANEL_BYTES = 2 * REGISTER_BYTES
RUN_LENGTH = 48
# This many bytes of inputs and this many of centers fit in the second-level cache together.
CACHED_BYTES = 2**18


@define_intrinsic
def _multiply_tile(_: Any, group: Any, panel: Any, depth: Any, tile: Any) -> Any:
    """Set tile = group.T @ panel, for shapes (depth, GROUP_SIZE) and (depth, two registers)."""
    lane_count = 8 * REGISTER_BYTES // tile.dtype.bitwidth

    def emit_body(emitter: Emitter) -> None:
        builder, get_address = emitter.builder, emitter.get_address
        group, panel, depth, tile = emitter.arguments
        zero = SimdVector.repeat(builder, tile.type.pointee(0)).value
        sums = [emitter.allocate_variable(zero) for _ in range(2 * GROUP_SIZE)]
        with emitter.loop(depth) as feature:
            halves = [
                SimdVector.load(builder, get_address(panel, feature, 2 * lane_count, offset))
                for offset in (0, lane_count)
            ]
            for row in range(GROUP_SIZE):
                coordinate = builder.load(get_address(group, feature, GROUP_SIZE, row))
                repeated = SimdVector.repeat(builder, coordinate)
                for half, total in zip(halves, sums[2 * row : 2 * row + 2], strict=True):
                    (repeated * half).add_to(total)
        for index, total in enumerate(sums):
            SimdVector(builder, builder.load(total)).store(get_address(tile, index, lane_count))

    return types.void(group, panel, types.intp, tile), make_generator(emit_body)


@define_intrinsic
def _apply_kernel(_: Any, code: Any, shape: Any, tile: Any, weights: Any, sums: Any) -> Any:
    """Replace `tile` with its kernel function, and set sums = weights @ tile."""
    lane_count = 8 * REGISTER_BYTES // tile.dtype.bitwidth

    def emit_body(emitter: Emitter) -> None:
        builder, get_address = emitter.builder, emitter.get_address
        code, shape, tile, weights, sums = emitter.arguments
        shape = SimdVector.repeat(builder, shape)
        totals = [emitter.allocate_variable(shape.like(0).value) for _ in range(2)]
        for function_code, function in enumerate(FUNCTIONS.values()):
            is_selected = builder.icmp_signed("==", code, code.type(function_code))
            with builder.if_then(is_selected), emitter.loop(GROUP_SIZE) as row:
                weight = SimdVector.repeat(builder, builder.load(get_address(weights, row)))
                for half, total in enumerate(totals):
                    address = get_address(tile, row, 2 * lane_count, half * lane_count)
                    value = function(SimdVector.load(builder, address), shape)
                    value.store(address)
                    (value * weight).add_to(total)
        for half, total in enumerate(totals):
            SimdVector(builder, builder.load(total)).store(get_address(sums, half, lane_count))

    return types.void(types.intp, tile.dtype, tile, weights, sums), make_generator(emit_body)


@jit
def pack_rows(
    values: np.ndarray,
    starts: np.ndarray,
    offsets: np.ndarray,
    origin: np.ndarray,
    gain: float,
    code: int,
    side: int,
    blocks: np.ndarray,
    norms: np.ndarray,
) -> None:
    """Write the rows (values[start + offsets] - origin) * gain to the columns of `blocks`.

    `side` is 0 for centers and 1 for inputs. `norms` receives the rows' squared norms.
    """
    depth, width = offsets.size, blocks.shape[2]
    runs, scale = (blocks.shape[1] - depth) // 2, values.dtype.type(gain)
    for row in range(starts.size):
        block, lane, start, total = row // width, row % width, starts[row], 0.0
        for run in range(runs):
            first, last, square = depth * run // runs, depth * (run + 1) // runs, 0.0
            middle = (first + last) // 2
            for feature in range(first, last):
                # Unsigned indices avoid Numba's test for negative ones.
                source = np.uintp(feature)
                value = (values[np.uintp(start + offsets[source])] - origin[source]) * scale
                blocks[block, np.uintp(feature + 2 * (run + (feature >= middle))), lane] = value
                square += value * value
            half = -0.5 * square if code < NEURAL_NETWORK else 0
            blocks[block, middle + 2 * run + side, lane] = half
            blocks[block, middle + 2 * run + 1 - side, lane] = 1
            total += square
        norms[row] = total
        if code == NEURAL_NETWORK:
            normalizer = 1 / np.sqrt(1 + total)
            for feature in range(blocks.shape[1]):
                blocks[block, feature, lane] *= normalizer


@jit
def sum_tiles(
    groups: np.ndarray,
    weights: np.ndarray,
    panels: np.ndarray,
    code: int,
    shape: float,
    scratch: np.ndarray,
    sums: np.ndarray,
    matrix: np.ndarray,
    column: int,
) -> None:
    """Add each input's weighted kernel values to `sums`.

    If `matrix` has rows, the kernel values are also written to it, starting at `column`.
    """
    depth, width = panels.shape[1:]
    tile, partial = scratch[:GROUP_SIZE], scratch[GROUP_SIZE]
    step = 1 + CACHED_BYTES // (depth * GROUP_SIZE * groups.itemsize)
    for start in range(0, groups.shape[0], step):
        for block in range(panels.shape[0]):
            panel, first = panels[block], block * width
            totals = sums[first : first + width]
            for group in range(start, min(start + step, groups.shape[0])):
                _multiply_tile(groups[group], panel, depth, tile)
                _apply_kernel(code, shape, tile, weights[group], partial)
                for lane in range(totals.size):
                    totals[lane] += partial[lane]
                for row in range(min(GROUP_SIZE, matrix.shape[0] - group * GROUP_SIZE)):
                    line = matrix[group * GROUP_SIZE + row, column + first :]
                    for lane in range(totals.size):
                        line[lane] = tile[row, lane]


def allocate_blocks(count: int, depth: int, width: int, dtype: np.dtype) -> np.ndarray:
    """Allocate `pack_rows` blocks for `count` rows of `depth` features, `width` rows per block."""
    run_count = math.ceil(depth / RUN_LENGTH)
    return allocate_aligned_zeros((math.ceil(count / width), depth + 2 * run_count, width), dtype)


def allocate_aligned_zeros(shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
    """Allocate zeros that start on a cache line, so that no register load spans two lines.

    Parameters
    ----------
    shape : tuple of int
        The shape of the array.
    dtype : numpy.dtype
        Its element type.

    Returns
    -------
    ndarray
    """
    size = int(np.prod(shape)) * dtype.itemsize
    memory = np.zeros(size + 64, np.uint8)
    padding = -memory.ctypes.data % 64
    return memory[padding : padding + size].view(dtype).reshape(shape)
