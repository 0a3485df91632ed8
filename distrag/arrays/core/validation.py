"""Check users' options, axes and indices. The kernels do no checks, and rely on these.

The argument `name` is what an error message calls the value.
"""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np

from distrag.arrays.core.exact_integers import require_exact_number
from distrag.device import Array, is_array, namespace, using_device_of


def is_integer(value: object) -> bool:
    """Return whether `value` is an integer scalar or 0-D array. Booleans do not count."""
    if isinstance(value, int):
        return not isinstance(value, bool)
    is_numpy = is_array(value) or isinstance(value, np.generic)
    return is_numpy and not value.ndim and value.dtype.kind in "iu"  # type: ignore[attr-defined]


def is_scipy_sparse(value: object) -> bool:
    """Tell whether `value` is a sparse matrix of SciPy or of CuPy, without importing either."""
    return hasattr(type(value), "asformat")  # An instance of Dask's Delayed has any attribute.


def at_least(least: int, value: Any, name: str) -> int:
    """Return `value` as an int. Raise unless it is an integer of `least` or more."""
    if not is_integer(value):
        raise TypeError(f"Expected {name} to be an integer, got {value!r}.")
    if value < least:
        raise ValueError(f"Expected {name} to be at least {least}, got {value}.")
    return int(value)


def real_number(value: Any, name: str) -> float:
    """Return `value` as a float. Raise a TypeError unless it is one real number, and no boolean."""
    kind = getattr(getattr(value, "dtype", None), "kind", "b" if isinstance(value, bool) else "f")
    if not hasattr(type(value), "__float__") or kind not in "iuf" or getattr(value, "ndim", 0) > 0:
        raise TypeError(f"Expected {name} to be a real number, got {value!r:.200}.")
    return float(value)


def positive(value: Any, name: str, unit: str = "seconds") -> float:
    """Return `value` as a float. Raise unless it is a finite number above 0."""
    if not 0 < real_number(value, name) < math.inf:
        raise ValueError(f"Expected {name} to be {unit} above 0, got {value!r}.")
    return float(value)


def not_negative(value: Any, name: str) -> float:
    """Return `value` as a float. Raise unless it is 0 or more."""
    if not real_number(value, name) >= 0:
        raise ValueError(f"Expected {name} to be 0 or more, got {value!r}.")
    return float(value)


def one_of(choices: tuple[str, ...], value: str, name: str) -> str:
    """Return `value`. Raise a ValueError unless it is among `choices`."""
    if value not in choices:
        raise ValueError(f"Expected {name} to be {' or '.join(map(repr, choices))}, got {value!r}.")
    return value


def checked_scalar(given: Any, dtype: np.dtype[Any], name: str) -> Any:
    """Return `given` as a scalar of `dtype`.

    Raise a ValueError if it does not fit. A float may be rounded to a narrower float, but an
    integer must keep its exact value.
    """
    try:
        with np.errstate(over="raise"):
            value = dtype.type(given)
    except (ArithmeticError, TypeError, ValueError):
        value = None
    if value is None or np.ndim(value) or (dtype.kind in "biu" and value != given):
        raise ValueError(f"Expected {name} to be one value that {dtype} holds, got {given!r}.")
    require_exact_number(given, dtype, f"Give {name} as a float to have it rounded.")
    return value


def checked_axis(axis: Any, ndim: int) -> int:
    """Return `axis` as a number from 0 to ``ndim - 1``. Negative axes count from the end."""
    if not is_integer(axis):
        raise TypeError(f"Expected an axis to be an integer, got {axis!r}.")
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return int(axis) % ndim


def axis_between(axis: int, first: int, last: int, reason: str) -> int:
    """Return `axis`. Raise a ValueError that ends with `reason` unless first <= axis <= last."""
    if not first <= operator.index(axis) <= last:
        expected = f"axis {first}" if first == last else f"an axis from {first} to {last}"
        raise ValueError(f"Expected {expected}, got {axis}. {reason}")
    return axis


def integers(given: Any, name: str) -> Array:
    """Return `given` as a 1-D int64 array, on the device where it is. Refuse lazy arrays."""
    if hasattr(given, "__dask_graph__"):
        raise TypeError(
            f"Expected {name} in memory, got a lazy {type(given).__name__}. Compute it first."
        )
    if (array := as_array(given)).ndim != 1:
        raise ValueError(f"Expected {name} to be 1-D, got shape {array.shape}.")
    require_integers(array, name)
    return as_int64(array, name)


def as_array(given: Any) -> Array:
    """Return a NumPy or CuPy array unchanged, and convert anything else to a NumPy array."""
    return given if is_array(given) else np.asarray(given)


def require_integers(array: Array, name: str) -> None:
    """Raise a TypeError unless `array` has integers or is empty, as ``[]`` is."""
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"Expected integers in {name}, got {array.dtype}. Use astype('int64').")


def as_int64(array: Array, name: str) -> Array:
    """Convert integers to int64. Raise an IndexError for uint64 values that would wrap around."""
    with using_device_of(array):
        if array.dtype == np.uint64 and array.size and int(array.max()) >= 2**63:
            raise IndexError(f"Expected {name} to be below 2**63, got {int(array.max())}.")
        return array.astype(np.int64, copy=False)


def row_position(index: Any, rows: int) -> int:
    """Return `index` as a row from 0 to ``rows - 1``. Negative indices count from the end."""
    if not -rows <= int(index) < rows:
        raise IndexError(f"Row {int(index)} is out of range for {rows} rows.")
    return int(index) % rows


def row_positions(index: Array, rows: int, *, allow_fill: bool = False) -> Array:
    """Apply `row_position` to an int64 array. Raise an IndexError if an index is out of range.

    With `allow_fill`, -1 is kept as the mark of a missing row, and other negative indices are
    refused.
    """
    if not index.size:
        return index
    with using_device_of(index):
        extremes = index.min(), index.max()  # launch both before waiting for the GPU
        lowest, highest = map(int, extremes)
        if allow_fill and lowest < -1:
            raise IndexError(f"Expected no index below -1 with allow_fill=True, got {lowest}.")
        for extreme in (lowest, highest):
            if not (allow_fill and extreme == -1):
                row_position(extreme, rows)
        if allow_fill or lowest >= 0:
            return index
        return namespace(index).where(index < 0, index + rows, index)


def first_true(mask: Array) -> int | None:
    """Return the position of the first true entry of `mask`, or None if there is none."""
    return int(mask.argmax()) if mask.any() else None
