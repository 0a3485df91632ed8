"""The range of an array's magnitudes, found in one pass."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from distrag.device import Array, namespace, to_host
from distrag.kernels import twin_for


class Magnitudes(NamedTuple):
    """How small and how large some floating-point values are."""

    smallest: float
    """The least magnitude that is not zero, or infinity if there is none."""
    largest: float
    """The greatest finite magnitude, or zero if there is none."""
    all_finite: bool


def magnitudes(values: Array) -> Magnitudes:
    """Return the range of a C-contiguous float32 or float64 array. On a GPU, this synchronizes."""
    # Without their signs, floats order as their bits do, with infinity and NaN last. Comparing
    # bits also sees subnormal numbers, which a GPU takes for zero.
    unsigned = np.dtype(f"u{values.itemsize}")
    infinity = np.array(np.inf, values.dtype).view(unsigned)[()]
    with twin_for(values, __name__) as twin:
        maxima = namespace(values).zeros(3, unsigned)
        if values.size:
            twin.maxima(values.reshape(-1).view(unsigned), infinity, maxima)
        negated, largest_finite, largest = to_host(maxima)
    ends = np.array([np.negative(negated) if negated else infinity, largest_finite], unsigned)
    low, high = np.minimum(ends, infinity).view(values.dtype).tolist()
    return Magnitudes(low, high, all_finite=bool(largest < infinity))
