"""Refuse conversions that would round an integer.

NumPy silently converts a mixture of integers and floats to floats, so ``[2**53 + 1, 0.5]`` loses
the last digit of what may be an id or a time stamp. The functions here raise a ValueError instead.
Its message ends with their argument `remedy`.
"""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core.attrs.pandas_input import is_pandas
from distrag.device import Array, to_host
from distrag.kernels.integers import are_rounded, exact_limit, holds_exactly

_CHOOSE_A_TYPE = "Convert the values to one type yourself, with astype or dtype=."


def exact_array(given: Any, remedy: str = _CHOOSE_A_TYPE) -> NDArray[Any]:
    """Return ``np.asarray(given)`` of lists or a pandas object, unless that rounds an integer."""
    array = np.asarray(given)
    if array.dtype.kind in "fc" and (is_large := abs(array) >= exact_limit(array.dtype)).any():
        # np.asarray(frame, object) would convert a DataFrame's columns to floats first.
        items = given.astype(object) if is_pandas(given) else given
        for item in np.asarray(items, object)[is_large]:
            require_exact_number(item, array.dtype, remedy)
    return array


def require_exact(values: Array, dtype: np.dtype[Any], remedy: str = _CHOOSE_A_TYPE) -> None:
    """Raise if `values` are integers that would be rounded by conversion to the float `dtype`."""
    if values.dtype.kind in "iu" and dtype.kind in "fc" and not holds_exactly(dtype, values):
        given = to_host(values)
        require_exact_number(given[are_rounded(given, dtype)][0], dtype, remedy)


def require_exact_number(value: Any, dtype: np.dtype[Any], remedy: str) -> None:
    """Raise if `value` is an integer that would be rounded by conversion to the float `dtype`."""
    if not isinstance(value, Integral) or dtype.kind not in "fc":
        return
    with np.errstate(over="ignore"):
        rounded = dtype.type(value).real.item()
    if rounded != int(value):  # Python compares a float and an integer exactly
        raise ValueError(
            f"Expected integers that {dtype} holds exactly, but {value} would become "
            f"{rounded:.0f}. {remedy}"
        )
