"""Checking users' indices, axes and options. Kernels trust what passes here."""

from __future__ import annotations

import operator
from typing import Any, SupportsFloat

import numpy as np

from distrag.arrays.core.exact_integers import require_exact_number
from distrag.device import Array, is_array, namespace, using_device_of


def is_integer(value: object) -> bool:
    """Tell whether `value` is one integer, which a boolean is not."""
    if isinstance(value, int):
        return not isinstance(value, bool)
    is_numpy = is_array(value) or isinstance(value, np.generic)
    return is_numpy and not value.ndim and value.dtype.kind in "iu"  # type: ignore[attr-defined]


def at_least(least: int, value: Any, name: str) -> int:
    """Return an option that must be an integer of `least` or more."""
    if not is_integer(value):
        raise TypeError(f"Expected {name} to be an integer, got {value!r}.")
    if value < least:
        raise ValueError(f"Expected {name} to be at least {least}, got {value}.")
    return int(value)


def real_number(value: Any, name: str) -> float:
    """Return an option that must be one real number, which a boolean is not."""
    kind = getattr(getattr(value, "dtype", None), "kind", "b" if isinstance(value, bool) else "f")
    if not isinstance(value, SupportsFloat) or kind not in "iuf" or getattr(value, "ndim", 0) > 0:
        raise TypeError(f"Expected {name} to be a real number, got {value!r:.200}.")
    return float(value)


def one_of(choices: tuple[str, ...], value: str, name: str) -> str:
    """Return an option that must be among `choices`."""
    if value not in choices:
        raise ValueError(f"Expected {name} to be {' or '.join(map(repr, choices))}, got {value!r}.")
    return value


def checked_scalar(given: Any, dtype: np.dtype[Any], name: str) -> Any:
    """Return an option that must be one value of `dtype`. Only a float may be rounded."""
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
    """Return the axis that an integer, negative or not, stands for."""
    if not is_integer(axis):
        raise TypeError(f"Expected an axis to be an integer, got {axis!r}.")
    if not -ndim <= axis < ndim:
        raise np.exceptions.AxisError(axis, ndim)
    return int(axis) % ndim


def axis_between(axis: int, first: int, last: int, reason: str) -> int:
    """Return `axis` if it lies between `first` and `last`."""
    if not first <= operator.index(axis) <= last:
        expected = f"axis {first}" if first == last else f"an axis from {first} to {last}"
        raise ValueError(f"Expected {expected}, got {axis}. {reason}")
    return axis


def integers(given: Any, name: str) -> Array:
    """Return a 1-D array of integers, on the device where it is."""
    if hasattr(given, "__dask_graph__"):
        raise TypeError(
            f"Expected {name} in memory, got a lazy {type(given).__name__}. Compute it first."
        )
    array = given if is_array(given) else np.asarray(given)
    if array.ndim != 1:
        raise ValueError(f"Expected {name} to be 1-D, got shape {array.shape}.")
    if array.size and array.dtype.kind not in "iu":
        raise TypeError(f"Expected integers in {name}, got {array.dtype}.")
    return as_int64(array, name)


def as_int64(array: Array, name: str) -> Array:
    """Convert integers, none of which may wrap around."""
    with using_device_of(array):
        if array.dtype == np.uint64 and array.size and int(array.max()) >= 2**63:
            raise IndexError(f"Expected {name} to be below 2**63, got {int(array.max())}.")
        return array.astype(np.int64, copy=False)


def row_position(index: Any, rows: int) -> int:
    """Return the row that an integer, negative or not, stands for."""
    if not -rows <= int(index) < rows:
        raise IndexError(f"Row {int(index)} is out of range for {rows} rows.")
    return int(index) % rows


def row_positions(index: Array, rows: int, *, allow_fill: bool = False) -> Array:
    """Return the rows that int64 indices stand for. With `allow_fill`, -1 stays as it is."""
    if not index.size:
        return index
    with using_device_of(index):
        extremes = index.min(), index.max()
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
    """Return the position of the first true entry, if there is one."""
    return int(mask.argmax()) if mask.any() else None
