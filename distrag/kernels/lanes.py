"""A SIMD vector type for Numba.

A vector has 16 elements, its *lanes*. LLVM maps ``<16 x float>`` onto whatever the CPU has:
AVX-512, AVX2, SSE or NEON. Explicit vectors stay in registers across loops where the
auto-vectoriser would go through memory. There is also no scalar remainder loop, so every lane is
rounded in the same way.

``+``, ``-``, ``*``, ``/``, ``>`` and ``abs`` work lane by lane, and so do the binary operators on
the bits of integers. The functions here can be called only from compiled code. They are Numba
intrinsics, whose callers leave out the first parameter.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

LANES = 16

# What an intrinsic returns: its signature, and a function that emits its LLVM code.
_Typed = tuple[Any, Callable[..., Any]]


class Lanes(types.Type):  # type: ignore[misc]
    """Numba's type for a vector of `LANES` floats, unsigned integers or booleans."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        super().__init__(f"Lanes({dtype})")


@register_model(Lanes)
class _LanesModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, lanes: Lanes) -> None:
        element = manager.lookup(lanes.dtype).get_value_type()
        super().__init__(manager, lanes, ir.VectorType(element, LANES))


@intrinsic
def aligned(_: Any, rows: Any, like: Any) -> _Typed:
    """Return (rows, LANES) zeros that start at a cache line. `like` is an array or a dtype."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        item = context.get_abi_sizeof(context.get_data_type(like.dtype))
        lanes, item, row = (cgutils.intp_t(n) for n in (LANES, item, LANES * item))
        size = builder.mul(arguments[0], row)
        memory = context.nrt.meminfo_alloc_aligned(builder, size, 64)
        data = context.nrt.meminfo_data(builder, memory)
        cgutils.memset(builder, data, size, 0)
        array = context.make_array(signature.return_type)(context, builder)
        data = builder.bitcast(data, array.data.type)
        layout = {"shape": [arguments[0], lanes], "strides": [row, item], "itemsize": item}
        context.populate_array(array, data=data, meminfo=memory, **layout)
        return array._getvalue()

    return types.Array(like.dtype, 2, "C")(types.intp, like), emit


def _address(context: Any, builder: Any, array_type: Any, array: Any, row: Any) -> Any:
    """Emit a pointer to one row of a (rows, LANES) array, typed as a vector."""
    data = context.make_array(array_type)(context, builder, array).data
    vector = context.get_value_type(Lanes(array_type.dtype))
    return builder.gep(builder.bitcast(data, vector.as_pointer()), [row], source_etype=vector)


@intrinsic
def load(_: Any, array: Any, row: Any) -> _Typed:
    """Read one row of a C-contiguous (rows, LANES) array. Row 0 of a flat array is its start."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = context.get_value_type(signature.return_type)
        return builder.load(_address(context, builder, array, *arguments), align=1, typ=vector)

    return Lanes(array.dtype)(array, types.intp), emit


@intrinsic
def store(_: Any, array: Any, row: Any, lanes: Any) -> _Typed:
    """Write one row of a C-contiguous (rows, LANES) array."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        builder.store(arguments[2], _address(context, builder, array, *arguments[:2]), align=1)
        return context.get_dummy_value()

    return types.none(array, types.intp, Lanes(array.dtype)), emit


@intrinsic
def prefetch(_: Any, array: Any, index: Any) -> _Typed:
    """Ask for an element of a flat array to be in the cache soon. It need not exist."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        data = context.make_array(array)(context, builder, arguments[0]).data
        address = builder.bitcast(builder.gep(data, [arguments[1]]), cgutils.voidptr_t)
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        # The numbers mean a read, into every level of the cache, of data.
        builder.call(function, [address, *map(cgutils.int32_t, (0, 3, 1))])
        return context.get_dummy_value()

    return types.none(array, types.intp), emit


@intrinsic
def splat(_: Any, value: Any, like: Any) -> _Typed:
    """Return `value` in every lane, converted to the dtype of the array or vector `like`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector = ir.Constant(context.get_value_type(signature.return_type), ir.Undefined)
        vector = builder.insert_element(vector, arguments[0], ir.IntType(32)(0))
        first_lane = ir.Constant(ir.VectorType(ir.IntType(32), LANES), None)
        return builder.shuffle_vector(vector, vector, first_lane)

    return Lanes(like.dtype)(like.dtype, like), emit


@intrinsic
def converted(_: Any, lanes: Any, like: Any) -> _Typed:
    """Convert a vector to the dtype of the array `like`: a narrower float, or any unsigned type."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        cast = builder.trunc if like.dtype.bitwidth < lanes.dtype.bitwidth else builder.zext
        cast = builder.fptrunc if isinstance(like.dtype, types.Float) else cast
        return cast(arguments[0], context.get_value_type(signature.return_type))

    return Lanes(like.dtype)(lanes, like), emit


@intrinsic
def where(_: Any, condition: Any, chosen: Any, other: Any) -> _Typed:
    """Take `chosen` in the lanes where `condition` holds, and `other` elsewhere."""
    return chosen(condition, chosen, chosen), lambda _, builder, __, args: builder.select(*args)


@intrinsic
def all_lanes(_: Any, condition: Any) -> _Typed:
    """Tell whether a condition holds in every lane."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], ir.IntType(LANES))
        return builder.icmp_unsigned("==", bits, ir.IntType(LANES)(-1))

    return types.boolean(condition), emit


@intrinsic
def least(_: Any, a: Any, b: Any) -> _Typed:
    """Return the lane-wise minimum, ignoring NaN as ``np.fmin`` does. No lane may be negative."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        # As unsigned integers, such floats keep their order, and NaN lies above infinity.
        bits = ir.VectorType(ir.IntType(a.dtype.bitwidth), LANES)
        x, y = (builder.bitcast(argument, bits) for argument in arguments)
        return builder.bitcast(
            builder.select(builder.icmp_unsigned("<", x, y), x, y), arguments[0].type
        )

    return a(a, a), emit


def _llvm_call(name: str) -> Callable[..., Any]:
    """Return a function that emits a call of LLVM's intrinsic `name`."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        vector, dtype = arguments[0].type, signature.return_type.dtype
        element = f"{'f' if isinstance(dtype, types.Float) else 'i'}{dtype.bitwidth}"
        function = cgutils.get_or_insert_function(
            builder.module,
            ir.FunctionType(vector, [vector] * len(arguments)),
            f"llvm.{name}.v{LANES}{element}",
        )
        return builder.call(function, arguments)

    return emit


@intrinsic
def multiply_add(_: Any, a: Any, b: Any, c: Any) -> _Typed:
    """Return ``a * b + c``, with one rounding on a CPU that can."""
    return a(a, a, a), _llvm_call("fmuladd")


@intrinsic
def sqrt(_: Any, a: Any) -> _Typed:
    """Return the square root of each lane."""
    return a(a), _llvm_call("sqrt")


@intrinsic
def count_ones(_: Any, a: Any) -> _Typed:
    """Return the number of bits that are set in each lane."""
    return a(a), _llvm_call("ctpop")


def _define_operator(function: Any, on_floats: str, on_integers: str, *comparison: str) -> None:
    """Define a binary operator on vectors, given the names of llvmlite's builder methods."""

    def typer(a: Any, b: Any) -> Lanes | None:
        if not isinstance(a, Lanes) or a != b:
            return None
        return Lanes(types.boolean) if comparison else a

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        is_float = isinstance(signature.args[0].dtype, types.Float)
        return getattr(builder, on_floats if is_float else on_integers)(*comparison, *arguments)

    type_callable(function)(lambda _: typer)
    lower_builtin(function, Lanes, Lanes)(emit)


_define_operator(operator.add, "fadd", "add")
_define_operator(operator.sub, "fsub", "sub")
_define_operator(operator.mul, "fmul", "mul")
_define_operator(operator.truediv, "fdiv", "udiv")
_define_operator(operator.gt, "fcmp_ordered", "icmp_unsigned", ">")
_define_operator(operator.and_, "", "and_")
_define_operator(operator.or_, "", "or_")
_define_operator(operator.xor, "", "xor")
_define_operator(operator.lshift, "", "shl")
_define_operator(operator.rshift, "", "lshr")
type_callable(abs)(lambda _: lambda a: a if isinstance(a, Lanes) else None)
lower_builtin(abs, Lanes)(_llvm_call("fabs"))
