"""Check that integers are not rounded when they become floats."""

from __future__ import annotations

import numpy as np

from distrag.device import Array
from distrag.kernels.integers import holds_exactly


def require_fit_in_float64(integers: Array) -> None:
    """Raise unless float64 holds each of the integers exactly."""
    if not holds_exactly(np.dtype(np.float64), integers):
        raise ValueError(
            "Expected integers that float64 holds exactly, as it does all up to 2**53, got larger "
            "ones, such as time stamps in nanoseconds. Subtract one origin from all sequences, or "
            "use a coarser unit. To accept the rounding, convert them with astype('float64')."
        )
