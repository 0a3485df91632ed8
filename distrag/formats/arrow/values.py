"""Convert Arrow columns to NumPy arrays and chunks of a given schema.

Depending on its type, a null becomes an empty list, NaN, NaT or an empty string.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Ragged, Schema
from distrag.arrays.core.attrs.conversion import checked_attrs
from distrag.arrays.core.attrs.text import as_text
from distrag.arrays.core.chunk import RowAttrs
from distrag.arrays.core.schema import named_dtype
from distrag.arrays.core.validation import first_true
from distrag.formats.arrow.columns import Column, columns_by_name, columns_of
from distrag.formats.arrow.schema import nullable_dtype
from distrag.formats.extras import required
from distrag.kernels.gather import lengths_to_splits


def chunk_of(table: Any, column: str, schema: Schema, first_row: int = 0) -> Chunk:
    """Return a table's `column` and attributes as a `Ragged` or a `Dense` with `schema`.

    Raises ValueError for a frame of the wrong size, or a value that the dtype cannot hold.
    `first_row` is the number that such errors give the table's first row.
    """
    columns = columns_by_name(columns_of(table.schema))
    *levels, items = _levels(table, columns[column], schema.ragged_axes + len(schema.dense_shape))
    values = _numpy_of(items, schema.dtype, column)
    for axis, size in reversed(list(enumerate(schema.dense_shape, schema.ragged_axes))):
        lists = levels[axis]
        if (at := _first_of_another_size(lists, size)) is not None:
            raise ValueError(
                f"Expected frames of the shape {schema.dense_shape} in {column!r}, but row "
                f"{first_row + _row_of(at, levels[:axis])} has a list of {len(lists[at])} instead "
                f"of {size}. Without frame_shape, lists of any length are read."
            )
        values = values.reshape(len(lists) - lists.null_count, size, *values.shape[1:])
        if lists.null_count:
            _require_floats(values.dtype, lists, column)
            present, values = values, np.full((len(lists), *values.shape[1:]), np.nan, values.dtype)
            values[np.asarray(lists.is_valid())] = present
    layers = [lengths_to_splits(_lengths(lists)) for lists in levels[: schema.ragged_axes]]
    chunk = Ragged(values, layers) if layers else Dense(values)
    return chunk._labelled(attrs_of(table, schema))


def attrs_of(table: Any, schema: Schema) -> RowAttrs:
    """Return the columns of a table that are attributes in `schema`."""
    columns = columns_by_name(columns_of(table.schema))
    attrs = {
        name: _numpy_of(items_of(table, columns[name]), named_dtype(dtype), name)
        for name, dtype in schema.row_attrs
    }
    return checked_attrs(attrs, len(table))


def attr_of(array: Any, name: str) -> NDArray[Any]:
    """Convert one Arrow array to a row attribute. `name` is for error messages."""
    table = required("pyarrow").table([array], [name])
    column = columns_of(table.schema)[0]
    items, dtype = items_of(table, column), column.attr_dtype()
    return _numpy_of(items, nullable_dtype(dtype) if items.null_count else dtype, name)


def items_of(table: Any, column: Column) -> Any:
    """Return a column's innermost items, without their structs and lists, as one Arrow array."""
    return _levels(table, column, len(column.axes))[-1]


def _numpy_of(array: Any, dtype: np.dtype[Any], name: str) -> NDArray[Any]:
    """Convert a flat Arrow array to `dtype`. Raise ValueError if that would change a value."""
    pa = required("pyarrow")
    if dtype.kind == "U":
        return as_text([text or "" for text in array.to_pylist()])
    if array.null_count and dtype.kind not in "Mm":
        _require_floats(dtype, array, name)
    kind = pa.from_numpy_dtype(dtype)
    if array.null_count == len(array):  # its type is arbitrary, and may not be castable
        array = pa.nulls(len(array), kind)
    try:
        return np.asarray(array.cast(kind).to_numpy(zero_copy_only=False))
    except pa.ArrowInvalid as error:
        raise ValueError(
            f"The column {name!r} has to become {dtype}, since it has a null or since its type "
            f"differs between files, and that would change a value ({error}). Fill its nulls, give "
            "it one type, or leave it out of row_attrs or col_attrs."
        ) from error


def _levels(table: Any, column: Column, depth: int) -> list[Any]:
    """Return the list array at each of a column's first `depth` levels, and then their items."""
    pa, fields = required("pyarrow"), iter(column.path[1:])
    levels = [_unwrapped(table.column(column.position), fields)]
    for _ in range(depth):
        if levels[-1].null_count == len(levels[-1]):  # its type is arbitrary: make it lists
            levels[-1] = pa.nulls(len(levels[-1]), pa.list_(pa.null()))
        levels.append(_unwrapped(required("pyarrow.compute").list_flatten(levels[-1]), fields))
    return levels


def _unwrapped(array: Any, fields: Iterator[str]) -> Any:
    """Strip extension types, decode dictionaries, and take the next of `fields` from structs."""
    pa, kind = required("pyarrow"), array.type
    if isinstance(kind, pa.BaseExtensionType):
        is_tensor = isinstance(kind, pa.FixedShapeTensorType)
        chunks = array.chunks or [pa.nulls(0, kind)]
        inner = pa.chunked_array([_as_lists(c) if is_tensor else c.storage for c in chunks])
    elif pa.types.is_dictionary(kind):
        inner = pa.chunked_array([c.dictionary_decode() for c in array.chunks], kind.value_type)
    elif pa.types.is_struct(kind):
        inner = required("pyarrow.compute").struct_field(array, kind.get_field_index(next(fields)))
    else:
        return array
    return _unwrapped(inner, fields)


def _as_lists(tensors: Any) -> Any:
    """Convert an array of fixed-shape tensors to nested lists of fixed sizes."""
    nest, storage = required("pyarrow").FixedSizeListArray.from_arrays, tensors.storage
    shape, size = tensors.type.shape, math.prod(tensors.type.shape)
    items = storage.values.slice(storage.offset * size, len(storage) * size)
    if (order := tensors.type.permutation) and order != sorted(order):
        indices = np.arange(len(items)).reshape(-1, *shape).transpose(0, *np.add(order, 1))
        items, shape = items.take(indices.ravel()), indices.shape[1:]
    for inner in reversed(shape[1:]):
        items = nest(items, inner)
    return nest(items, shape[0], mask=storage.is_null()) if shape else items


def _lengths(lists: Any, null_length: int = 0) -> NDArray[Any]:
    return np.asarray(required("pyarrow.compute").list_value_length(lists).fill_null(null_length))


def _first_of_another_size(lists: Any, size: int) -> int | None:
    """Return the index of the first list that is not null and not of `size`, or None."""
    if getattr(lists.type, "list_size", None) == size:
        return None
    return first_true(_lengths(lists, null_length=size) != size)


def _row_of(item: int, levels: Sequence[Any]) -> int:
    """Return the row that contains an item of the innermost of `levels`."""
    for lists in reversed(levels):
        item = int(np.searchsorted(np.cumsum(_lengths(lists)), item, side="right"))
    return item


def _require_floats(dtype: np.dtype[Any], array: Any, name: str) -> None:
    if dtype.kind != "f":
        raise ValueError(
            f"Expected no null among the integers or booleans of {name!r}, got {array.null_count}. "
            "Fill them, or make them floats."
        )
