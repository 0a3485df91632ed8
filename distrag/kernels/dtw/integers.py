"""Check that integers are not rounded when they become floats."""

from __future__ import annotations

from typing import Any

import numpy as np

from distrag.device import Array, using_device_of


def holds_exactly(dtype: np.dtype[Any], integers: Array) -> bool:
    """Tell whether a floating-point type holds each of the integers exactly."""
    if not integers.size:
        return True
    with using_device_of(integers):
        if max(-int(integers.min()), int(integers.max())) <= 2 ** (np.finfo(dtype).nmant + 1):
            return True
        floats = integers.astype(dtype)
        if float(floats.max()) > np.iinfo(integers.dtype).max:  # it has no way back
            return False
        return bool((floats.astype(integers.dtype) == integers).all())


def require_exact(integers: Array) -> None:
    """Raise unless float64 holds each of the integers exactly."""
    if not holds_exactly(np.dtype(np.float64), integers):
        raise integer_error()


def integer_error() -> ValueError:
    """Make the error for integers that float64 would round."""
    return ValueError(
        "Expected integers that float64 holds exactly, as it does all up to 2**53, got larger "
        "ones, such as time stamps in nanoseconds. Subtract one origin from all sequences, or use "
        "a coarser unit. To accept the rounding, convert them with astype('float64')."
    )
