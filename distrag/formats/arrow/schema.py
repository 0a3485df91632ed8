"""Choose the distrag schema for one or more Arrow tables, from their column types alone.

The files of a data set seldom have exactly the same types: one has a null among its integers,
another has only nulls, a third has wider integers. `common_schema` finds a schema that can hold
them all.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from distrag.arrays import Schema
from distrag.arrays.core.attrs.metadata import Metadata, joined_metadata
from distrag.arrays.core.schema import dtype_name, table_schema
from distrag.arrays.core.validation import at_least
from distrag.formats.arrow.choice import ChosenColumns, Request
from distrag.formats.arrow.columns import Column

_Shape: TypeAlias = int | Sequence[int] | None
FrameShape: TypeAlias = _Shape | Mapping[str, _Shape]


def common_schema(
    tables: Mapping[str, ChosenColumns], request: Request, frame_shape: FrameShape
) -> Schema:
    """Return a schema that can hold the rows of all `tables`, whose keys name them in errors.

    An attribute that some table lacks is left out. So is one whose types are incompatible, unless
    the request names it, which makes that a ValueError.
    """
    fields = {}
    for name, shape in _by_column(frame_shape, request.values).items():
        columns = {table: chosen.values[name] for table, chosen in tables.items()}
        axes, dtype = _common_axes(columns, shape), _values_dtype(columns)
        fields[name] = Schema(dtype, *axes, metadata=_common_metadata(tables, name))
    attrs = []
    for name in sorted(set.intersection(*(set(chosen.attrs) for chosen in tables.values()))):
        with contextlib.nullcontext() if request.row_attrs else contextlib.suppress(ValueError):
            dtype = _attr_dtype({table: chosen.attrs[name] for table, chosen in tables.items()})
            attrs.append((name, dtype_name(dtype)))
    if request.is_table:
        return table_schema(tuple(attrs), fields)
    return replace(fields[request.values[0]], row_attrs=tuple(attrs))


def names_to_keep(given: Iterable[str] | None, option: str) -> list[str] | None:
    """Return the column names in the option ``row_attrs`` or ``col_attrs`` as a list, or None.

    A mapping raises TypeError. It is a likely mistake, since constructors such as `Ragged` take one
    under the same name.
    """
    if isinstance(given, Mapping):
        raise TypeError(
            f"Expected {option} to list the columns to keep, got a mapping. To add attributes, "
            f"call with_{option} on the result."
        )
    if given is None:
        return None
    return [given] if isinstance(given, str) else list(given)


def nullable_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return the dtype for an attribute with a null: integers and booleans become float64."""
    return np.dtype(np.float64) if dtype.kind in "biu" else dtype


def _by_column(frame_shape: FrameShape, names: Sequence[str]) -> dict[str, _Shape]:
    """Return the option ``frame_shape`` for each of the columns `names`."""
    if not isinstance(frame_shape, Mapping):
        if frame_shape is not None and len(names) > 1:
            raise ValueError(
                f"Expected a frame shape for named columns, as in frame_shape={{{names[0]!r}: "
                f"{frame_shape}}}. The columns are {list(names)}."
            )
        return dict.fromkeys(names, frame_shape)
    for name in frame_shape:
        if name not in names:
            raise KeyError(f"Expected frame shapes for the columns {list(names)}, got {name!r}.")
    return {name: frame_shape.get(name) for name in names}


def _common_metadata(tables: Mapping[str, ChosenColumns], name: str) -> Metadata:
    try:
        return joined_metadata(
            {f"{name!r} in {t}": own.metadata[name] for t, own in tables.items()}
        )
    except ValueError as error:
        raise ValueError(f"{error} For that, read the files separately.") from None


def _attr_dtype(columns: Mapping[str, Column]) -> np.dtype[Any]:
    """Return the type of an attribute, given its column in each table."""

    def family(column: Column) -> object:
        return column.holds_numbers or (np.dtype(column.dtype).kind, column.zone is None)

    typed = _informative(columns)
    _require_same(typed, "type", family, "Leave it out of row_attrs.")
    dtype = _widest(typed.values())
    return nullable_dtype(dtype) if any(column.has_nulls for column in columns.values()) else dtype


def _informative(columns: Mapping[str, Column]) -> dict[str, Column]:
    """Return the columns that hold values. If none does, return the one with the fullest type."""
    if typed := {table: column for table, column in columns.items() if not column.has_no_values}:
        return typed
    best = max(columns, key=lambda table: (len(columns[table].axes), not columns[table].is_untyped))
    return {best: columns[best]}


def _widest(columns: Iterable[Column]) -> np.dtype[Any]:
    dtypes = {np.dtype(column.dtype) for column in columns}
    dtype: np.dtype[Any] = np.result_type(*dtypes)
    if dtype.kind == "f" and all(part.kind != "f" for part in dtypes):
        return np.dtype(np.int64)  # NumPy would promote uint64 and a signed integer to float64
    return dtype


def _values_dtype(columns: Mapping[str, Column]) -> np.dtype[Any]:
    typed = _informative(columns)
    if not all(column.holds_numbers for column in typed.values()):  # there is no value at all
        return np.dtype(np.float64)
    # Floats are not widened silently, since that could double the size of the whole data set.
    floats = {table: col for table, col in typed.items() if np.dtype(col.dtype).kind == "f"}
    remedy = "Read them separately, convert one with astype, and concatenate."
    _require_same(floats, "dtype", lambda column: column.dtype, remedy)
    return _widest(typed.values())


def _common_axes(columns: Mapping[str, Column], frame_shape: _Shape) -> tuple[int, tuple[int, ...]]:
    """Return the number of ragged axes, and the dense shape."""
    typed, remedy = _informative(columns), "Read them separately."
    _require_same(typed, "levels of lists", lambda column: len(column.axes), remedy)
    first = next(iter(typed.values()))
    if frame_shape is not None:
        sizes = frame_shape if isinstance(frame_shape, Iterable) else [frame_shape]
        shape = tuple(at_least(1, size, "each size in frame_shape") for size in sizes)
        if first.is_untyped:  # empty lists do not show how deep they go
            return max(len(first.axes) - len(shape), 1), shape
        if len(shape) > len(first.axes):
            raise ValueError(
                f"Expected frame_shape to have no more axes than {first.name!r} has levels of "
                f"lists, {len(first.axes)}, got {shape}."
            )
        return len(first.axes) - len(shape), shape
    # The dense axes are the innermost ones whose size is fixed in every table.
    ragged_axes = len(first.axes)
    while ragged_axes and all(col.axes[ragged_axes - 1] is not None for col in typed.values()):
        ragged_axes -= 1
    remedy = "Read them separately, or make an axis ragged by leaving it out of frame_shape."
    _require_same(typed, "dense axes", lambda col: col.axes[ragged_axes:], remedy)
    return ragged_axes, tuple(size or 0 for size in first.axes[ragged_axes:])


def _require_same(
    columns: Mapping[str, Column], what: str, key: Callable[[Column], object], remedy: str
) -> None:
    """Raise ValueError unless `key` gives the same result for the column of every table."""
    tables = list(columns)
    for table in tables[1:]:
        first, other = columns[tables[0]], columns[table]
        if key(first) != key(other):
            raise ValueError(
                f"{table}: Expected the {what} of {tables[0]}, where {first.name!r} is "
                f"{first.describe()}, got {other.describe()}. {remedy}"
            )
