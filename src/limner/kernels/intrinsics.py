"""CPU instructions that Numba does not expose, as portable LLVM intrinsics.

Numba's cache does not notice changes to this file. After editing it, delete the cached kernels.
"""

from typing import Any

import numba
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic

_PREFETCH_FOR_READ = 0
_HIGHEST_LOCALITY = 3
_DATA_CACHE = 1


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_typing_context: Any, array: Any, index: Any) -> Any:
    """Prefetch the cache line of `array[index]`. An `index` past the end of `array` is safe."""

    def generate_code(context: Any, builder: Any, _signature: Any, arguments: Any) -> None:
        pointer_type = cgutils.voidptr_t
        int32 = ir.IntType(32)
        function_type = ir.FunctionType(ir.VoidType(), [pointer_type, int32, int32, int32])
        function = cgutils.get_or_insert_function(builder.module, function_type, "llvm.prefetch.p0")
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), pointer_type)
        builder.call(function, [address, int32(_PREFETCH_FOR_READ), int32(_HIGHEST_LOCALITY), int32(_DATA_CACHE)])

    return numba.void(array, numba.int64), generate_code


@intrinsic  # type: ignore[untyped-decorator]
def count_set_bits(_typing_context: Any, word: Any) -> Any:
    """Return the population count of the integer `word`."""

    def generate_code(_context: Any, builder: Any, _signature: Any, arguments: Any) -> Any:
        return builder.ctpop(arguments[0])

    return word(word), generate_code
