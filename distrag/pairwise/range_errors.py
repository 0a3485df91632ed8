"""Errors for distances that do not fit their dtype."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from distrag.device import Array


def refuse_overflow(values: Array, ceiling: float) -> None:
    """Raise `ValueError` if a value is at the *ceiling*, which stands for an overflow."""
    if ceiling < math.inf and ((values >= ceiling) & (values < math.inf)).any():
        raise range_error("overflow", values.dtype)


def range_error(problem: str, dtype: np.dtype[Any]) -> ValueError:
    """Return the error for a `problem` in `dtype`: "overflow" or "underflow"."""
    size = "large" if problem == "overflow" else "small"
    advice = "Multiply all rows by one factor that brings them nearer to 1."
    if dtype == np.float32:
        advice = "Convert them with astype('float64'), or scale them."
    return ValueError(
        f"The rows' values are so {size} that their distances {problem} {dtype}. {advice}"
    )
