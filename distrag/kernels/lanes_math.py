"""Elementary functions of the vectors in `lanes.py`. LLVM's would call libm for each lane."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from distrag.kernels.jit import helper
from distrag.kernels.lanes import LANES, multiply_add, splat, where

_LN_2 = math.log(2)
_EXPONENT_FIELDS = {32: (127, 23), 64: (1023, 52)}  # the bias and the first bit
_LEAST_EXPONENT = -80.0  # Its exponential is a normal float32, and adds nothing to 1 in float64.


@helper
def lesser_of(a: Any, b: Any) -> Any:
    """Return the lane-wise minimum of values of any sign."""
    return where(b > a, a, b)


@helper
def greater_of(a: Any, b: Any) -> Any:
    """Return the lane-wise maximum of values of any sign."""
    return where(a > b, a, b)


def _polynomial(coefficient: Callable[[int], float], terms: dict[int, int]) -> Any:
    """Return a function that sums a power series, to as many `terms` as the type's bits need."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        (x,), count = arguments, terms[signature.return_type.dtype.bitwidth]
        total, *others = (ir.Constant(x.type, [coefficient(n)] * LANES) for n in range(count)[::-1])
        for other in others:
            product = builder.fmul(total, x, flags=["contract"])
            total = builder.fadd(product, other, flags=["contract"])
        return total

    return intrinsic(lambda _, x: (x(x), emit))


# The first is 2 ** x for |x| <= 1/2. The second is 2 atanh(z) / z, of z * z <= 1/25.
_power_of_fraction = _polynomial(lambda n: _LN_2**n / math.factorial(n), {32: 7, 64: 13})
_scaled_atanh = _polynomial(lambda n: 2 / (2 * n + 1), {32: 5, 64: 11})


@intrinsic
def _split_power(_: Any, x: Any) -> tuple[Any, Callable[..., Any]]:
    """Return the whole number n that is nearest to x, which is not positive, and ``2 ** n``."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, bits = arguments[0].type, x.dtype.bitwidth
        integers, (bias, shift) = ir.VectorType(ir.IntType(bits), LANES), _EXPONENT_FIELDS[bits]
        lowered = builder.fsub(arguments[0], ir.Constant(floats, [0.5] * LANES))
        whole = builder.fptosi(lowered, integers)
        biased = builder.add(whole, ir.Constant(integers, [bias] * LANES))
        power = builder.bitcast(builder.shl(biased, ir.Constant(integers, [shift] * LANES)), floats)
        results = builder.sitofp(whole, floats), power
        return context.make_tuple(builder, signature.return_type, results)

    return types.UniTuple(x, 2)(x), emit


@helper
def exp(x: Any) -> Any:
    """Return the exponential of values that are not positive. It is 0 for NaN, as for -inf."""
    is_in_range = x > splat(_LEAST_EXPONENT, x)
    exponent = where(is_in_range, x, splat(0, x)) * splat(1 / _LN_2, x)
    whole, power = _split_power(exponent)
    return where(is_in_range, power * _power_of_fraction(exponent - whole), splat(0, x))


@helper
def log1p(x: Any) -> Any:
    """Return ``log(1 + x)`` for values from 0 to 2."""
    is_halved = x > splat(0.5, x)
    reduced = where(is_halved, multiply_add(x, splat(0.5, x), splat(-0.5, x)), x)
    z = reduced / (reduced + splat(2, x))
    return multiply_add(z, _scaled_atanh(z * z), where(is_halved, splat(_LN_2, x), splat(0, x)))
