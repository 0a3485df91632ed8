"""Tell whether a floating-point type holds integers exactly."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np

from distrag.device import Array, using_device_of


@functools.cache
def exact_limit(dtype: np.dtype[Any]) -> float:
    """Return the magnitude up to which a floating-point type holds every whole number."""
    return 2.0 ** (np.finfo(dtype).nmant + 1)


def are_rounded(integers: Array, dtype: np.dtype[Any]) -> Array:
    """Return a mask of the integers that a floating-point or complex type would change."""
    with using_device_of(integers), np.errstate(invalid="ignore", over="ignore"):
        held = integers.astype(dtype).real.astype(np.float64)
        # A float beyond the integer type's range has no defined conversion back, and could
        # compare equal by accident.
        overflows = (held >= float(np.iinfo(integers.dtype).max + 1)) | (held == -np.inf)
        return overflows | (held.astype(integers.dtype) != integers)


def holds_exactly(dtype: np.dtype[Any], integers: Array) -> bool:
    """Tell whether the floating-point type `dtype` holds every one of the integers exactly."""
    # The integers' type or their extremes usually settle it, with no conversion.
    limit = exact_limit(dtype)
    if not integers.size or np.iinfo(integers.dtype).max <= limit:
        return True
    with using_device_of(integers):
        if max(-int(integers.min()), int(integers.max())) <= limit:
            return True
        return not are_rounded(integers, dtype).any()
