"""Convert users' attributes (lists, arrays, pandas, Arrow or Polars columns) to NumPy arrays."""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core.attrs import pandas_input
from distrag.arrays.core.attrs.text import as_text
from distrag.arrays.core.exact_integers import exact_array, require_exact
from distrag.device import to_host

# What stands for a missing value, by dtype kind: text, float, datetime and timedelta.
_MISSING_VALUES = {"U": "", "O": "", "f": np.nan, "M": "NaT", "m": "NaT"}


def checked_attrs(
    attrs: Mapping[str, ArrayLike] | None, count: int, of: str = "row"
) -> dict[str, NDArray[Any]]:
    """Return a dict or DataFrame of attributes as a dict of 1-D NumPy arrays.

    `of` is ``"row"`` or ``"column"``, and `count` is how many there are. Each attribute must have
    `count` strings, numbers, booleans or times. A pandas Series whose index shows that it is in
    another order than the other attributes is refused.
    """
    if attrs is None:
        return {}
    checked, label = {}, pandas_input.ATTRS_NAMES[of]
    if pandas_input.is_pandas(attrs, "DataFrame"):
        attrs = pandas_input.columns_and_index(attrs, of)
    elif pandas_input.is_pandas(attrs) or not hasattr(attrs, "items"):
        raise TypeError(
            f"Expected {label} to be a pandas DataFrame or a dict, such as {{'key': values}}, got "
            f"{type(attrs).__name__}."
        )
    for name, given in attrs.items():
        if not isinstance(name, str):
            raise TypeError(f"Expected {label} to have strings as names, got {name!r}.")
        attr = as_attr(given, f"{label}[{name!r}]")
        if attr.shape != (count,):
            raise ValueError(
                f"Expected {label}[{name!r}] to have one value per {of}, shape ({count},), "
                f"got shape {attr.shape}."
            )
        if not has_supported_type(attr):
            raise TypeError(
                f"Expected {label}[{name!r}] to be all strings, numbers, booleans or times, got "
                f"dtype {attr.dtype}. Decode bytes, replace None and NaN among strings, and "
                "convert other objects with astype(str)."
            )
        checked[name] = attr.astype(attr.dtype.newbyteorder("="), copy=False)
    pandas_input.require_one_order(attrs, of)
    for given in attrs.values():
        pandas_input.require_same_order(given, checked, of)
    return checked


def for_each(attr: Any, count: int) -> Any:
    """Repeat a single text, number or time for `count` rows. Return anything else as it is."""
    if isinstance(attr, datetime.date | datetime.timedelta):
        attr = as_attr([attr], "the time")[0]
    return np.full(count, attr) if np.isscalar(attr) else attr


def has_supported_type(attr: NDArray[Any]) -> bool:
    """Tell whether an array holds strings, numbers, booleans or times."""
    if attr.dtype.kind == "O":
        return _are_strings(attr)
    return attr.dtype.kind in "biufUMm" and attr.dtype.type is not np.longdouble


def _are_strings(items: Iterable[Any]) -> bool:
    return all(issubclass(found, str) for found in set(map(type, items)))


def as_attr(given: Any, name: str) -> NDArray[Any]:
    """Convert the values of one attribute to a NumPy array. Errors call the attribute `name`.

    Missing entries of a column or a masked array become empty strings, NaT or NaN. Raise a
    ValueError if the conversion would round an integer. The caller checks the shape and dtype of
    the result.
    """
    remedy = f"Give {name} as integers alone, with none missing, or as text."
    if pandas_input.is_column(given):
        present, is_missing = pandas_input.present_and_missing(given)
    elif np.ma.is_masked(given):
        present, is_missing = given.compressed(), given.mask
    elif isinstance(given, list | tuple):
        # NumPy would pad strings to the longest, and turn a NaN among them into "nan".
        has_text = any(issubclass(found, str) for found in set(map(type, given)))
        array = np.array(given, object) if has_text else exact_array(given, remedy)
        return _from_objects(array, remedy)
    elif (items := _items_with_nulls(given)) is not None:
        is_missing = np.array([item is None for item in items])
        present = np.array(items, object)[~is_missing]
    else:
        return _from_objects(to_host(given), remedy)
    return fill_missing(_from_objects(present, remedy), is_missing, remedy)


def _items_with_nulls(given: Any) -> list[Any] | None:
    """Return an Arrow or Polars column that has nulls as a list, and None for anything else.

    NumPy would convert the integers in such a column to floats, and might round them.
    """
    count = getattr(given, "null_count", 0)
    if not (count() if callable(count) else count):
        return None
    return list(given.to_pylist() if hasattr(given, "to_pylist") else given)


def _from_objects(array: NDArray[Any], remedy: str) -> NDArray[Any]:
    """Give a 1-D object array a proper dtype, if its items are all of one kind.

    The kinds are strings, times, durations and numbers. NumPy's ``StringDType`` is converted too.
    Text takes the form that `as_text` chooses. Any other array is returned unchanged.
    """
    if array.dtype.kind == "U" and array.ndim == 1:
        return as_text(array)
    if array.dtype.kind not in "OT" or array.ndim != 1:
        return array
    items = array.tolist()
    types = set(map(type, items))

    def all_are(*kinds: Any) -> bool:
        return all(issubclass(found, kinds) for found in types)

    if all_are(str):
        return as_text(items)
    if all_are(datetime.date, np.datetime64):
        if len({getattr(item, "tzinfo", None) is None for item in items}) > 1:
            raise ValueError("Expected times that all have a time zone, or all lack one, got both.")
        return np.array([_as_datetime64(item) for item in items])
    if all_are(datetime.timedelta):
        return np.array([getattr(item, "asm8", item) for item in items], "timedelta64")
    return exact_array(items, remedy) if all_are(Real, np.bool_) else array


def _as_datetime64(time: Any) -> Any:
    """Convert a date or a datetime to ``np.datetime64``, in UTC if it has a time zone."""
    if hasattr(time, "to_datetime64"):  # a pandas Timestamp, whose nanoseconds this keeps
        return time.to_datetime64()
    if getattr(time, "tzinfo", None) is not None:
        time = time.astimezone(datetime.UTC).replace(tzinfo=None)
    return np.datetime64(time)


def fill_missing(present: NDArray[Any], is_missing: NDArray[Any], remedy: str) -> NDArray[Any]:
    """Return an array with `present` in order, and "", NaT or NaN where `is_missing`.

    If any value is missing, integers and booleans become float64, which must hold them exactly.
    """
    dtype = present.dtype
    if dtype.kind in "biu" and is_missing.any():
        require_exact(present, dtype := np.dtype(np.float64), remedy)
    attr = np.full(is_missing.shape, _MISSING_VALUES.get(dtype.kind, 0), dtype)
    attr[~is_missing] = present
    return as_text(attr) if dtype.kind == "U" else attr
