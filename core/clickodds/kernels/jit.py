"""The numba decorator and the LLVM intrinsics that kernels use."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Appended to every text buffer, so that `load_word` may start at its last byte.
PADDING = bytes(8)


def kernel(function: Function) -> Function:
    """Compile a function that allocates nothing: the caller passes in every array.

    Disabling numba's runtime avoids reference counting when one kernel calls another.
    """
    compiled = numba.njit(nogil=True, error_model="numpy", forceinline=True, _nrt=False)(function)
    with suppress(RuntimeError):  # No cache directory is writable: compile in each process.
        compiled.enable_caching()
    return cast(Function, compiled)


def _load_word(_: Any, data: Any, offset: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        address = builder.gep(array.data, [arguments[1]])
        return builder.load(builder.bitcast(address, ir.IntType(64).as_pointer()), align=1)

    return numba.uint64(data, numba.int64), generate_code


# load_word(data, offset): load eight bytes as a little-endian uint64. Only callable in a kernel.
load_word = intrinsic(_load_word)


def _prefetch(_: Any, table: Any, row: Any) -> Any:
    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        array = context.make_array(signature.args[0])(context, builder, arguments[0])
        byte_pointer, int32 = ir.IntType(8).as_pointer(), ir.IntType(32)
        offset = builder.mul(arguments[1], builder.extract_value(array.strides, 0))
        function_type = ir.FunctionType(ir.VoidType(), [byte_pointer, int32, int32, int32])
        prefetch_function = cgutils.get_or_insert_function(
            builder.module, function_type, "llvm.prefetch.p0"
        )
        address = builder.gep(builder.bitcast(array.data, byte_pointer), [offset])
        # The constants select a read, maximum locality and the data cache.
        builder.call(prefetch_function, [address, int32(0), int32(3), int32(1)])

    return numba.void(table, numba.int64), generate_code


# prefetch(table, row): prefetch a row into the CPU cache. Only callable in a kernel.
prefetch = intrinsic(_prefetch)
