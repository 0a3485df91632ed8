"""Convert rows in memory to and from Arrow tables and Awkward arrays."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, TypedDict, Unpack, overload

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import CSR, Chunk, Dense, Ragged, Table, assemble_table, columns_of, public_form
from distrag.arrays.core.attrs.text import is_text
from distrag.device import is_array, to_host
from distrag.formats.arrow.choice import (
    DEFAULT_COLUMN,
    ChosenColumns,
    ColumnNames,
    Request,
    warn_of_unread_lists,
)
from distrag.formats.arrow.columns import Column
from distrag.formats.arrow.field_metadata import METADATA_KEY, ROLE_KEY, field_metadata
from distrag.formats.arrow.schema import FrameShape, common_schema, names_to_keep
from distrag.formats.arrow.values import attrs_of, chunk_of, items_of
from distrag.formats.extras import required

_ARROW_TIME_UNITS = ("s", "ms", "us", "ns")


class ReadOptions(TypedDict, total=False):
    """The options of all readers of Arrow data, which do not affect the type of the result."""

    frame_shape: FrameShape
    row_attrs: Iterable[str] | None


@overload
def from_arrow(data: Any, column: str, **options: Unpack[ReadOptions]) -> Ragged | Any: ...
@overload
def from_arrow(data: Any, column: ColumnNames, **options: Unpack[ReadOptions]) -> Table: ...
@overload
def from_arrow(data: Any, column: None = None, **options: Unpack[ReadOptions]) -> Any: ...
def from_arrow(
    data: Any,
    column: str | ColumnNames | None = None,
    *,
    frame_shape: FrameShape = None,
    row_attrs: Iterable[str] | None = None,
) -> Any:
    """Convert an Arrow array or column to a `Ragged`, or several columns to a `Table`.

    Lists become ragged axes. Tensors, and innermost lists of a fixed size, become dense axes. If
    there is no ragged axis, the result is a NumPy array. The values are not copied if they are one
    contiguous buffer of numbers without nulls. A null becomes an empty list, NaN, NaT or an empty
    string.

    Parameters
    ----------
    data
        A table, a record batch or an array.
    column
        A name gives that column's array, and a list of names a table. A struct's field is named
        with a dot, as in ``"audio.array"``. The default is a table of all columns of lists, or the
        array ``"values"`` if there is such a column. What distrag wrote as a table is one again.
    frame_shape
        The sizes of the innermost lists, which then become the dense axes; all lists around them
        are ragged. With ``(13,)``, lists of lists give the shape (rows, ragged, 13). A list of
        another size raises ValueError. A table takes a dict by column.
    row_attrs
        The columns to keep as row attributes. The default is all that hold numbers, booleans, text
        or times, including such fields of the struct that holds the values. Integers or booleans
        with a null become float64.

    Examples
    --------
    >>> import pyarrow
    >>> rows = from_arrow(pyarrow.table({"x": [[1, 2], None], "key": ["a", "b"]}), "x")
    >>> rows.tolist(), rows.row_attrs["key"].tolist()
    ([[1, 2], []], ['a', 'b'])
    >>> from_arrow(pyarrow.array([[[1, 2], [3, 4]], [[5, 6]]]), frame_shape=(2,)).shape
    (2, None, 2)
    >>> from_arrow(pyarrow.table({"x": [[1, 2]], "y": [[0.5]], "key": ["a"]})).columns
    ['x', 'y']
    """
    return _rows_of(
        _as_table(data, is_named=bool(column or row_attrs)), column, frame_shape, row_attrs
    )


def to_arrow(rows: Ragged | Table | Dense | NDArray[Any], column: str | None = None) -> Any:
    """Convert a `Ragged`, a `Table` or an array to a ``pyarrow.Table``.

    First come a table's columns, or an array's values under the name `column`, by default
    ``"values"``. Their `metadata` is kept in that of their fields. Each row attribute has a further
    column.
    """
    if not (isinstance(rows, Ragged | Table | Dense | CSR) or is_array(rows)):
        raise TypeError(
            f"Expected a Ragged, a Table or an array in memory, got {type(rows).__name__}. For a "
            "collection, see write_parquet."
        )
    pa, is_table = required("pyarrow"), isinstance(rows, Table)
    if is_table and column is not None:
        raise ValueError(
            f"Expected no column name for a table, got {column!r}. Pick columns with t[names]."
        )
    held = rows.to("cpu") if isinstance(rows, Chunk | Table) else Dense(to_host(rows))
    arrays, fields = [], []
    for own_name, chunk in columns_of(held).items():
        name = own_name or (DEFAULT_COLUMN if column is None else column)
        if name in held.row_attrs:
            raise ValueError(
                f"Expected a name for the values that no attribute has, got {name!r}. Rename one, "
                f"or drop the attribute with with_row_attrs({name}=None)."
            )
        arrays.append(_lists_of(chunk, name))
        entries = field_metadata(chunk.schema.metadata, is_table_column=is_table)
        fields.append(pa.field(name, arrays[-1].type, nullable=False, metadata=entries or None))
    for name, attr in held.row_attrs.items():
        arrays.append(_arrow_of(attr, name))
        fields.append(pa.field(name, arrays[-1].type))
    return pa.table(arrays, pa.schema(fields))


@overload
def from_awkward(array: Any, column: str, **options: Unpack[ReadOptions]) -> Ragged | Any: ...
@overload
def from_awkward(array: Any, column: ColumnNames, **options: Unpack[ReadOptions]) -> Table: ...
@overload
def from_awkward(array: Any, column: None = None, **options: Unpack[ReadOptions]) -> Any: ...
def from_awkward(
    array: Any,
    column: str | ColumnNames | None = None,
    *,
    frame_shape: FrameShape = None,
    row_attrs: Iterable[str] | None = None,
) -> Any:
    """Convert an Awkward array of lists to a `Ragged`, or fields of its records to a `Table`.

    The options and the result are those of `from_arrow`.
    """
    ak = required("awkward")
    if not (names := ak.fields(array)):
        if column or row_attrs:
            raise TypeError("Expected Awkward records, or lists and no column names, got lists.")
        table = _table_of({DEFAULT_COLUMN: ak.Array(array)}, METADATA_KEY)
        return _rows_of(table, DEFAULT_COLUMN, frame_shape, None)
    # Arrow has no complex type. Leave such fields out, so that an unused one causes no error.
    named = [column] if isinstance(column, str) else column or [DEFAULT_COLUMN]
    roots = {str(name).partition(".")[0] for name in named}
    kept = {name: array[name] for name in names if name in roots or not _has_complex(array[name])}
    if column is None and (lost := [n for n in names if n not in kept and array[n].ndim > 1]):
        warnings.warn(f"The columns {lost} are left out: they are complex.", stacklevel=2)
    return _rows_of(_table_of(kept, METADATA_KEY, ROLE_KEY), column, frame_shape, row_attrs)


def to_awkward(rows: Ragged | Table | NDArray[Any], column: str | None = None) -> Any:
    """Convert a `Ragged` or a `Table` to an Awkward array.

    A table gives records, with a field for each column and each row attribute. An array gives only
    its lists, or with `column`, such records. `metadata` is kept in the fields' parameters.
    """
    ak, gives_records = required("awkward"), bool(column) or isinstance(rows, Table)
    if not gives_records and isinstance(rows, Ragged):
        rows = rows.with_row_attrs(**dict.fromkeys(rows.row_attrs))
    table = to_arrow(rows, column or None)
    records = ak.from_arrow(table)
    fields = {name: records[name] for name in table.column_names}
    for field in table.schema:
        for key, text in (field.metadata or {}).items():
            fields[field.name] = ak.with_parameter(fields[field.name], key.decode(), text.decode())
    return ak.Array(fields) if gives_records else fields[DEFAULT_COLUMN]


def _rows_of(
    table: Any,
    column: str | ColumnNames | None,
    frame_shape: FrameShape,
    row_attrs: Iterable[str] | None,
) -> Any:
    """Convert an Arrow table, with the options of `from_arrow`."""

    def with_nulls(col: Column) -> Column:
        has_nulls = col.can_be_attr and items_of(table, col).null_count > 0
        return replace(col, has_nulls=has_nulls, has_no_values=col.is_untyped)

    request = Request.of(column, names_to_keep(row_attrs, "row_attrs"), [table.schema])
    chosen = ChosenColumns.of(table.schema, request, with_nulls)
    schema = common_schema({"the table": chosen}, request, frame_shape)
    if column is None:
        warn_of_unread_lists(request, [chosen])
    fields = dict(schema.fields) or {request.values[0]: replace(schema, row_attrs=())}
    chunks = {name: chunk_of(table, name, own)._described_by(own) for name, own in fields.items()}
    by_name = attrs_of(table, schema)
    attrs = {name: by_name[name] for name in chosen.attrs}  # in the table's order
    if request.is_table:
        return assemble_table(attrs, chunks)
    return public_form(chunks[request.values[0]]._labelled(attrs))


def _lists_of(chunk: Chunk, name: str) -> Any:
    """Return the values of the column `name`, which are on the host, as an Arrow array."""
    pa = required("pyarrow")
    if isinstance(chunk, CSR):
        raise TypeError(
            f"Expected ragged or dense rows for Arrow or Parquet, got a sparse matrix as {name!r}. "
            "Keep it in a store, or use write_anndata or write_npz. A table can drop(name) it."
        )
    if chunk.dtype.kind == "c" or 0 in chunk.values.shape[1:]:
        raise TypeError(
            f"Expected real values and no dense axis of size 0 in {name!r}, got {chunk!r}."
        )
    array = pa.array(chunk.values.reshape(-1))
    for size in reversed(chunk.values.shape[1:]):
        kind = pa.list_(pa.field("item", array.type, nullable=False), size)
        array = pa.FixedSizeListArray.from_arrays(array, type=kind)
    for splits in reversed(chunk.ragged_shape.layers):
        kind = pa.large_list(pa.field("item", array.type, nullable=False))
        array = pa.LargeListArray.from_arrays(splits, array, type=kind)
    return array


def _table_of(arrays: Mapping[str, Any], *keys: str) -> Any:
    """Return an Arrow table of Awkward arrays, with their parameters `keys` as field metadata."""
    ak, pa = required("awkward"), required("pyarrow")
    columns, fields = [], []
    for name, array in arrays.items():
        columns.append(ak.to_arrow(array, extensionarray=False))
        entries = {key: text for key in keys if (text := array.layout.purelist_parameter(key))}
        fields.append(pa.field(name, columns[-1].type, metadata=entries))
    return pa.table(columns, pa.schema(fields))


def _as_table(data: Any, *, is_named: bool) -> Any:
    """Return Arrow data as a table. `is_named` says whether the user has named any columns."""
    pa = required("pyarrow")
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    if isinstance(data, pa.Array | pa.ChunkedArray):
        if pa.types.is_struct(data.type):
            return pa.table(data.flatten(), [field.name for field in data.type])
        if not is_named:
            return pa.table({DEFAULT_COLUMN: data})
    raise TypeError(
        f"Expected an Arrow table, or an array and no column names, got {type(data).__name__}."
    )


def _has_complex(array: Any) -> bool:
    return any(getattr(leaf, "kind", "") == "c" for leaf in array.layout.form.column_types())


def _arrow_of(attr: NDArray[Any], name: str) -> Any:
    pa = required("pyarrow")
    if is_text(attr):
        return pa.array(attr.tolist(), pa.large_string())
    return pa.array(_in_arrow_units(attr, name) if attr.dtype.kind in "Mm" else attr)


def _in_arrow_units(times: NDArray[Any], name: str) -> NDArray[Any]:
    """Express times in the coarsest of Arrow's units that holds them exactly."""
    kind = times.dtype.kind
    for unit in ("D", *_ARROW_TIME_UNITS) if kind == "M" else _ARROW_TIME_UNITS:
        if np.can_cast(times.dtype, dtype := np.dtype(f"{kind}8[{unit}]")):
            return times.astype(dtype)
    raise TypeError(
        f"Expected times that are a whole number of nanoseconds, as Arrow holds them, but "
        f"row_attrs[{name!r}] is {times.dtype}. Convert it with astype."
    )
