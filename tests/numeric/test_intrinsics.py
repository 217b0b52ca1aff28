import numba
import numpy as np

from mtdist._numeric.intrinsics import define_intrinsic, make_generator, make_vector_type


@define_intrinsic
def summarize_rows(_, values, rows, output):
    """Write the sum of each selected row of 8 values, and return its first negative column."""

    def emit(emitter):
        builder, (values, rows, output) = emitter.builder, emitter.arguments
        vector_type = make_vector_type(32, 8)
        for index, row in enumerate(rows):
            address = emitter.get_address(values, row, emitter.get_length(0))
            vector = builder.load(builder.bitcast(address, vector_type.as_pointer()), align=4)
            builder.store(emitter.sum_lanes(vector), emitter.get_address(output, index))
        is_negative = builder.fcmp_ordered("<", vector, vector_type(None))
        return emitter.count_trailing_zeros(emitter.pack_bits(is_negative))

    return numba.uint8(values, rows, output), make_generator(emit)


def test_emitter_operations_match_numpy():
    values, output = np.arange(32, dtype=np.float32).reshape(4, 8), np.empty(2, np.float32)
    values[1, 5:] *= -1
    assert (
        numba.njit(lambda values, output: summarize_rows(values, (3, 1), output))(values, output)
        == 5
    )
    np.testing.assert_array_equal(output, values[[3, 1]].sum(axis=1))
