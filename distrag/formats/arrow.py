"""Arrow's list arrays and tables, and Awkward's arrays by way of them.

A null becomes the blank of its type: an empty list, NaN, NaT or empty text. Integers and booleans
have none, so a null among them is an error.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, Dense, Ragged, public_form
from distrag.device import is_array, to_host
from distrag.formats.extras import required
from distrag.kernels.gather import lengths_to_splits


def from_arrow(
    data: Any, column: str | None = None, *, row_attrs: Iterable[str] | None = None
) -> Any:
    """Convert an Arrow array, or a table's `column`, by default ``"values"``, to a `Ragged`.

    Lists are ragged axes, and innermost lists of a fixed size are dense ones; with only those, the
    result is a NumPy array. The values are shared if they are one run of numbers with no nulls.

    `row_attrs` names the table's columns to keep beside them. The default is all that hold
    numbers, booleans, text or times.

    Examples
    --------
    >>> import pyarrow
    >>> rows = from_arrow(pyarrow.table({"x": [[1, 2], None], "key": ["a", "b"]}), "x")
    >>> rows.tolist(), rows.row_attrs["key"].tolist()
    ([[1, 2], []], ['a', 'b'])
    """
    pa, row_attrs = required("pyarrow"), names_to_keep(row_attrs, "row_attrs")
    if isinstance(data, pa.Table | pa.RecordBatch):
        column = "values" if column is None else column
        return public_form(chunk_of(data, column, attr_names(data.schema, column, row_attrs)))
    if not isinstance(data, pa.Array | pa.ChunkedArray) or column or row_attrs:
        raise TypeError(
            f"Expected an Arrow table with a column's name, or an Arrow array alone, got "
            f"{type(data).__name__}."
        )
    return public_form(chunk_of(pa.table({"values": data}), "values", []))


def to_arrow(rows: Any, column: str = "values") -> Any:
    """Convert a `Ragged` or an array to a table: `column`, then a column for each attribute."""
    if not (isinstance(rows, Ragged | Dense) or is_array(rows)):
        raise TypeError(
            f"Expected a Ragged or an array in memory, got {type(rows).__name__}. For a "
            "collection, see write_parquet."
        )
    pa, chunk = required("pyarrow"), Dense(to_host(rows)) if is_array(rows) else rows.to("cpu")
    if column in chunk.row_attrs:
        raise ValueError(f"Expected a name for the values that no attribute has, got {column!r}.")
    if chunk.dtype.kind == "c" or 0 in chunk.values.shape[1:]:
        raise TypeError(f"Expected real values with channels, as Arrow holds them, got {chunk!r}.")
    array = pa.array(chunk.values.reshape(-1))
    for size in reversed(chunk.values.shape[1:]):
        kind = pa.list_(pa.field("item", array.type, nullable=False), size)
        array = pa.FixedSizeListArray.from_arrays(array, type=kind)
    for splits in reversed(chunk.ragged_shape.layers):
        kind = pa.large_list(pa.field("item", array.type, nullable=False))
        array = pa.LargeListArray.from_arrays(splits, array, type=kind)
    arrays = {column: array} | {name: _attr_array(attr) for name, attr in chunk.row_attrs.items()}
    fields = [pa.field(name, own.type, nullable=name != column) for name, own in arrays.items()]
    return pa.table(list(arrays.values()), pa.schema(fields))


def from_awkward(
    array: Any, column: str | None = None, *, row_attrs: Iterable[str] | None = None
) -> Any:
    """Convert an Awkward array of lists, or one field of its records, as `from_arrow` does."""
    ak = required("awkward")
    convert = ak.to_arrow_table if ak.fields(array) else ak.to_arrow
    return from_arrow(convert(array, extensionarray=False), column, row_attrs=row_attrs)


def to_awkward(rows: Any, column: str | None = None) -> Any:
    """Convert a `Ragged` to an Awkward array. With `column`, of records with the attributes."""
    if column is None and isinstance(rows, Ragged):
        rows = rows.with_row_attrs(**dict.fromkeys(rows.row_attrs))
    records = required("awkward").from_arrow(to_arrow(rows, column or "values"))
    return records if column else records["values"]


def names_to_keep(given: Iterable[str] | None, option: str) -> list[str] | None:
    """Return the columns that an option lists. Constructors take values under the same name."""
    if isinstance(given, Mapping):
        raise TypeError(
            f"Expected {option} to list the columns to keep, got a mapping. To add attributes, "
            f"call with_{option} on the result."
        )
    return None if given is None else [given] if isinstance(given, str) else list(given)


def attr_names(schema: Any, column: str, wanted: Iterable[str] | None) -> list[str]:
    """Check a table's column of values, and return those that become attributes."""
    names = list(wanted or [])
    for name in (column, *names):
        if schema.names.count(name) != 1:
            raise KeyError(f"Expected the name of one of the columns {schema.names}, got {name!r}.")
    if wanted is None:
        return [field.name for field in schema if field.name != column and _is_attr(field.type)]
    for name in (name for name in names if not _is_attr(schema.field(name).type)):
        raise TypeError(
            f"Expected numbers, booleans, text or times for row_attrs, but the column {name!r} is "
            f"{schema.field(name).type}."
        )
    return names


def chunk_of(table: Any, column: str, attrs: Iterable[str]) -> Chunk:
    """Convert a table whose names have passed `attr_names`."""
    pa, compute = required("pyarrow"), required("pyarrow.compute")
    array, layers = table[column], []
    while _is_ragged(array.type):
        lengths = compute.list_value_length(array).fill_null(0).to_numpy()
        layers.append(lengths_to_splits(lengths))
        array = compute.list_flatten(array)
    labels = {name: attr_of(table[name], name) for name in attrs}
    if pa.types.is_null(array.type):  # the type of lists that are all empty
        array = array.cast(pa.float64())
    values = _dense(array, column)
    return Ragged(values, layers, row_attrs=labels) if layers else Dense(values, row_attrs=labels)


def _is_ragged(kind: Any) -> bool:
    """Tell whether this is a list of any length, or a fixed-size one around such lists."""
    is_fixed = required("pyarrow").types.is_fixed_size_list(kind)
    return _is_ragged(kind.value_type) if is_fixed else hasattr(kind, "value_field")


def _is_number(kind: Any) -> bool:
    types = required("pyarrow").types
    return bool(types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _is_text(kind: Any) -> bool:
    pa = required("pyarrow")
    return kind in (pa.string(), pa.large_string(), pa.string_view())


def _is_attr(kind: Any) -> bool:
    types = required("pyarrow").types
    kind = kind.value_type if types.is_dictionary(kind) else kind
    is_time = types.is_timestamp(kind) or types.is_date(kind) or types.is_duration(kind)
    return bool(_is_number(kind) or _is_text(kind) or is_time)


def _dense(array: Any, name: object) -> NDArray[Any]:
    if not required("pyarrow").types.is_fixed_size_list(array.type):
        if not _is_number(array.type):
            raise TypeError(f"Expected numbers or lists of them in {name!r}, got {array.type}.")
        return attr_of(array, name)
    inner = _dense(required("pyarrow.compute").list_flatten(array), name)
    present = inner.reshape(len(array) - array.null_count, array.type.list_size, *inner.shape[1:])
    if not array.null_count:
        return present
    _require_blank(inner.dtype.kind == "f", array, name)
    values = np.full((len(array), *present.shape[1:]), math.nan, inner.dtype)
    values[np.asarray(array.is_valid())] = present
    return values


def attr_of(array: Any, name: object) -> NDArray[Any]:
    """Convert a column of numbers, booleans, text or times."""
    pa = required("pyarrow")
    array = array.cast(array.type.value_type) if pa.types.is_dictionary(array.type) else array
    if _is_text(array.type) or pa.types.is_null(array.type):
        return np.array([text or "" for text in array.to_pylist()], str)
    _require_blank(not (pa.types.is_integer(array.type) or array.type == pa.bool_()), array, name)
    return np.asarray(array.to_numpy(zero_copy_only=False))


def _attr_array(attr: NDArray[Any]) -> Any:
    pa = required("pyarrow")
    return pa.array(attr.tolist(), pa.large_string()) if attr.dtype.kind == "U" else pa.array(attr)


def _require_blank(has_blank: bool, array: Any, name: object) -> None:
    if array.null_count and not has_blank:
        raise ValueError(
            f"Expected no null among the integers or booleans of {name!r}, got {array.null_count}. "
            "Fill them, make them floats, or leave the column out of row_attrs or col_attrs."
        )
