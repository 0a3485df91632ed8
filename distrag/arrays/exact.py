"""Refuse to round an integer, which NumPy does without a word when it stands beside floats."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.device import Array, namespace, to_host

_CHOOSE_A_TYPE = "Convert the values to one type yourself, with astype or dtype=."


def exact_array(given: Any, remedy: str = _CHOOSE_A_TYPE) -> NDArray[Any]:
    """Convert lists, or a pandas object, whose items may be of several types."""
    array = np.asarray(given)
    if array.dtype.kind in "fc" and (is_large := _may_be_rounded(array)).any():
        for item in np.asarray(given, object)[is_large]:
            require_exact_number(item, array.dtype, remedy)
    return array


def require_exact(values: Array, dtype: np.dtype[Any], remedy: str = _CHOOSE_A_TYPE) -> None:
    """Refuse an array of integers that would change if they were converted to `dtype`."""
    if values.dtype.kind not in "iu" or dtype.kind not in "fc" or not values.size:
        return
    if 8 * values.itemsize <= np.finfo(dtype).nmant:
        return
    limit = _first_inexact(dtype)
    if max(-int(values.min()), int(values.max())) >= limit:
        large = to_host(values[namespace(values).abs(values.astype(np.float64)) >= limit])
        with np.errstate(invalid="ignore", over="ignore"):
            for item in large[large.astype(dtype).real.astype(large.dtype) != large][:1]:
                require_exact_number(item, dtype, remedy)


def require_exact_number(value: Any, dtype: np.dtype[Any], remedy: str) -> None:
    """Refuse one integer that a float type lacks. Any other value passes."""
    if not isinstance(value, Integral) or dtype.kind not in "fc":
        return
    with np.errstate(over="ignore"):
        rounded = dtype.type(value).real.item()
    if rounded != int(value):  # Python compares a float and an integer exactly
        raise ValueError(
            f"Expected integers that {dtype} holds, but {value} would become {rounded:.0f}. "
            f"{remedy}"
        )


def _may_be_rounded(floats: NDArray[Any]) -> NDArray[np.bool_]:
    return np.asarray(abs(floats) >= _first_inexact(floats.dtype))


def _first_inexact(dtype: np.dtype[Any]) -> int:
    """Return the size from which a float type no longer has every integer."""
    return 2 << int(np.finfo(dtype).nmant)
