"""Fixed-range codes on the CPU."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.kernels import jit
from distrag.kernels.host import read_only, share_values

_Floats = NDArray[np.float32]


def encode(values: _Floats, out: NDArray[Any], inverse: np.float32, low: int, high: int) -> bool:
    """Write the rounded products, held between `low` and `high`. Tell whether any is NaN."""
    return _any_in_shares(_encode, values, out, inverse, low, high)


def signs(values: _Floats, out: NDArray[np.uint8]) -> bool:
    """Write whether each value is above 0. Tell whether any is NaN."""
    return _any_in_shares(_signs, values, out)


def decode(codes: NDArray[Any], out: _Floats, scale: np.float32) -> None:
    """Write the products."""
    _any_in_shares(_decode, codes, out, scale)


def _any_in_shares(kernel: Any, source: NDArray[Any], out: NDArray[Any], *options: Any) -> bool:
    """Run a kernel on all cores, and tell whether it returned true for any share of the values."""
    source, out, results = read_only(source).ravel(), out.ravel(), list[object]()
    share_values(lambda part: results.append(kernel(source[part], out[part], *options)), out.size)
    return any(results)


@jit.kernel()
def _encode(values: _Floats, out: NDArray[Any], inverse: np.float32, low: int, high: int) -> bool:
    has_nan = False
    for i in range(len(values)):
        code = np.float64(np.rint(values[i] * inverse))
        has_nan |= code != code
        out[i] = np.int32(min(max(code, low), high) if code == code else 0.0)
    return has_nan


@jit.kernel()
def _signs(values: _Floats, out: NDArray[np.uint8]) -> bool:
    has_nan = False
    for i in range(len(values)):
        has_nan |= values[i] != values[i]
        out[i] = values[i] > 0
    return has_nan


@jit.kernel()
def _decode(codes: NDArray[Any], out: _Floats, scale: np.float32) -> None:
    for i in range(len(codes)):
        out[i] = np.float32(codes[i]) * scale
