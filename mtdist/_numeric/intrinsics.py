"""Define Numba intrinsics without importing Numba's internals or llvmlite.

An intrinsic is a typing function that returns a signature and a code generator::

    @define_intrinsic
    def sum_values(_, values):
        def emit(emitter):
            builder, (pointer,) = emitter.builder, emitter.arguments
            total = emitter.allocate_variable(pointer.type.pointee(0))
            with emitter.loop(emitter.get_length(0)) as index:
                value = builder.load(emitter.get_address(pointer, index))
                builder.store(builder.fadd(builder.load(total), value), total)
            return builder.load(total)

        return values.dtype(values), make_generator(emit)
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils


def define_intrinsic(typing_function: Callable[..., Any]) -> Any:
    """Turn a typing function into a function that compiled code can call.

    Parameters
    ----------
    typing_function : callable
        Takes the typing context and the arguments' Numba types. Returns the signature and the
        result of `make_generator`.

    Returns
    -------
    callable
        The intrinsic. It takes no typing context.
    """
    return extending.intrinsic(typing_function)


def make_generator(emit: Callable[["Emitter"], Any]) -> Callable[..., Any]:
    """Adapt `emit` to the code generator interface of Numba.

    Parameters
    ----------
    emit : callable
        Takes an `Emitter`, and returns the LLVM value of the result, or None.

    Returns
    -------
    callable
        The second item that a typing function returns.
    """
    return lambda *arguments: emit(Emitter(*arguments))


def make_vector_type(bits: int, lane_count: int) -> Any:
    """Return the LLVM type of a vector of floats. Calling it with None gives a vector of zeros.

    Parameters
    ----------
    bits : {32, 64}
        The width of one float.
    lane_count : int
        The number of floats.

    Returns
    -------
    llvmlite.ir.VectorType
    """
    return ir.VectorType(ir.FloatType() if bits == 32 else ir.DoubleType(), lane_count)


class Emitter:
    """The instruction builder and the arguments of one call of an intrinsic.

    Attributes
    ----------
    builder : llvmlite.ir.IRBuilder
        Emits single instructions.
    arguments : list
        The LLVM value of each argument. An array, which must be C-contiguous, is the address of
        its data, and a tuple is a list of values.
    """

    def __init__(self, context: Any, builder: Any, signature: Any, values: Any) -> None:
        self.builder = builder
        self.arguments: list[Any] = []
        self._shapes = {}
        for position, (numba_type, value) in enumerate(zip(signature.args, values, strict=True)):
            if isinstance(numba_type, types.Array):
                array = context.make_array(numba_type)(context, builder, value)
                self._shapes[position] = array.shape
                value = array.data
            elif isinstance(numba_type, types.BaseTuple):
                value = cgutils.unpack_tuple(builder, value)
            self.arguments.append(value)

    def get_length(self, position: int, axis: int = -1) -> Any:
        """Return the length along `axis` of the array argument at `position`."""
        return cgutils.unpack_tuple(self.builder, self._shapes[position])[axis]

    def get_address(self, pointer: Any, index: Any, stride: Any = 1, offset: Any = 0) -> Any:
        """Return the address of `pointer[index * stride + offset]`. Each may be a Python int."""
        index, stride, offset = map(_to_index, (index, stride, offset))
        element = self.builder.add(self.builder.mul(index, stride), offset)
        return self.builder.gep(pointer, [element], inbounds=True)

    @contextmanager
    def loop(self, stop: Any, start: Any = 0, step: Any = 1) -> Iterator[Any]:
        """Emit the block as the body of a loop over `range(start, stop, step)`; yield the index."""
        bounds = map(_to_index, (start, stop, step))
        with cgutils.for_range_slice(self.builder, *bounds) as (index, _):
            yield index

    def allocate_variable(self, initial_value: Any) -> Any:
        """Return the address of a local variable, which LLVM keeps in a register."""
        return cgutils.alloca_once_value(self.builder, initial_value)

    def sum_lanes(self, vector: Any) -> Any:
        """Return the sum of the lanes of an LLVM vector of floats, in any order."""
        element = vector.type.element
        name = f"llvm.vector.reduce.fadd.v{vector.type.count}{element.intrinsic_name}"
        function_type = ir.FunctionType(element, [element, vector.type])
        function = cgutils.get_or_insert_function(self.builder.module, function_type, name)
        return self.builder.call(function, [element(-0.0), vector], fastmath=["reassoc"])

    def pack_bits(self, mask: Any) -> Any:
        """Return the result of a vector comparison as an integer with one bit per lane."""
        return self.builder.bitcast(mask, ir.IntType(mask.type.count))

    def count_trailing_zeros(self, integer: Any) -> Any:
        """Return the index of the lowest set bit of a non-zero integer."""
        return self.builder.cttz(integer, cgutils.true_bit)


def _to_index(value: Any) -> Any:
    return cgutils.intp_t(value) if isinstance(value, int) else value
