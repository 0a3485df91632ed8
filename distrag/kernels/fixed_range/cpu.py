"""Fixed-range codes on the CPU."""

from __future__ import annotations

from typing import Any

import numba
import numpy as np
from numpy.typing import NDArray

from distrag.kernels.host import read_only, share_values

_Floats = NDArray[np.float32]


def encode(values: _Floats, out: NDArray[Any], inverse: np.float32, low: int, high: int) -> None:
    """Write the rounded products, held between `low` and `high`."""
    source, target = read_only(values).ravel(), out.ravel()
    share_values(lambda part: _encode(source[part], target[part], inverse, low, high), out.size)


def signs(values: _Floats, out: NDArray[np.uint8]) -> None:
    """Write whether each value is above 0."""
    np.greater(values, 0, out=out.view(bool))


def decode(codes: NDArray[Any], out: _Floats, scale: np.float32) -> None:
    """Write the products."""
    source, target = read_only(codes).ravel(), out.ravel()
    share_values(lambda part: _decode(source[part], target[part], scale), out.size)


@numba.njit(nogil=True, cache=True)
def _encode(values: _Floats, out: NDArray[Any], inverse: np.float32, low: int, high: int) -> None:
    for i in range(len(values)):
        code = np.float64(np.rint(values[i] * inverse))
        out[i] = np.int32(min(max(code, low), high) if code == code else 0.0)


@numba.njit(nogil=True, cache=True)
def _decode(codes: NDArray[Any], out: _Floats, scale: np.float32) -> None:
    for i in range(len(codes)):
        out[i] = np.float32(codes[i]) * scale
