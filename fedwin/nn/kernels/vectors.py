"""Numba's decorator for these kernels, and a vector of eight floats for use inside them.

LLVM vectorises a loop over channels well only from about 64 channels up, so the sweeps spell their
vectors out. The instructions are generic: LLVM lowers them to AVX, SSE or NEON.
"""

import operator
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils
from numba.extending import models, overload, register_model

WIDTH = 8
_VECTOR = ir.VectorType(ir.FloatType(), WIDTH)
intrinsic: Any = extending.intrinsic  # its stubs count the typing context as an argument
_OPTIONS: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}

# Numba watches only a kernel's own file, so the cache's names carry a checksum of those it may inline.
_SOURCES = zlib.crc32(
    b"".join(Path(__file__).with_name(name).read_bytes() for name in ("vectors.py", "cpu_sweeps.py"))
)


def kernel(function: Callable[..., Any]) -> Any:
    """Compile on first use. The cache goes beside the source, else in the user's folder, else nowhere."""
    function.__qualname__ += f"_{_SOURCES:08x}"
    try:
        return njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:
        return njit(**_OPTIONS)(function)


class _Vector(types.Type):
    def __init__(self) -> None:
        super().__init__(name="Vector")


_vector = _Vector()


@register_model(_Vector)
class _VectorModel(models.PrimitiveModel):
    def __init__(self, manager: Any, numba_type: Any) -> None:
        super().__init__(manager, numba_type, _VECTOR)


def _address(context: Any, builder: Any, signature: Any, args: Any) -> Any:
    kind = signature.args[0]
    array = context.make_array(kind)(context, builder, args[0])
    index_types = zip(cgutils.unpack_tuple(builder, args[1]), signature.args[1], strict=True)
    index = [context.cast(builder, value, given, types.intp) for value, given in index_types]
    pointer = cgutils.get_item_pointer(context, builder, kind, array, index, wraparound=False)
    return builder.bitcast(pointer, _VECTOR.as_pointer())


def _holds_vectors(array: Any) -> bool:
    return array.dtype == types.float32 and array.layout == "C"


@intrinsic
def load(_: Any, array: Any, index: Any) -> Any:
    """The eight values from `array[index]` onwards."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load(_address(context, builder, signature, args), align=4)

    return (_vector(array, index), emit) if _holds_vectors(array) else None


@intrinsic
def store(_: Any, array: Any, index: Any, value: Any) -> Any:
    """Write eight values from `array[index]` onwards."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        builder.store(args[2], _address(context, builder, signature, args), align=4)

    return (types.void(array, index, value), emit) if _holds_vectors(array) else None


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> Any:
    """Start fetching `array[index]` into the cache. The index may be out of range."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address, flag = (
            builder.bitcast(_address(context, builder, signature, args), cgutils.voidptr_t),
            ir.IntType(32),
        )
        kind = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [address, flag(0), flag(3), flag(1)])  # to read, to keep, as data

    return (types.void(array, index), emit) if _holds_vectors(array) else None


@intrinsic
def splat(_: Any, value: Any) -> Any:
    """Eight copies of a number."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        number = context.cast(builder, args[0], signature.args[0], types.float32)
        first = builder.insert_element(_VECTOR(ir.Undefined), number, ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), WIDTH)(None))

    return _vector(value), emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> Any:
    """`a * b + c`, in one instruction where the processor has it."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        kind = ir.FunctionType(_VECTOR, [_VECTOR] * 3)
        function = cgutils.get_or_insert_function(builder.module, kind, f"llvm.fmuladd.v{WIDTH}f32")
        return builder.call(function, args)

    return _vector(a, b, c), emit


def _define(symbol: Callable[..., Any], instruction: str) -> None:
    @intrinsic
    def apply(_: Any, a: Any, b: Any) -> Any:
        return _vector(a, b), lambda context, builder, signature, args: getattr(builder, instruction)(*args)

    overload(symbol)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _vector else None)


_define(operator.add, "fadd")
_define(operator.sub, "fsub")
_define(operator.mul, "fmul")
