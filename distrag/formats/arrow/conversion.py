"""Convert rows in memory to and from Arrow tables and Awkward arrays."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Dense, Ragged, public_form
from distrag.arrays.core.attrs.text import is_text
from distrag.device import is_array, to_host
from distrag.formats.arrow.schema import (
    ChosenColumns,
    Column,
    FrameShape,
    common_schema,
    names_to_keep,
)
from distrag.formats.arrow.values import chunk_of, items_of
from distrag.formats.extras import required

_ARROW_TIME_UNITS = ("s", "ms", "us", "ns")


def from_arrow(
    data: Any,
    column: str | None = None,
    *,
    frame_shape: FrameShape = None,
    row_attrs: Iterable[str] | None = None,
) -> Ragged | Any:
    """Convert an Arrow array, or a column of a table, to a `Ragged`.

    Lists become ragged axes. Tensors, and innermost lists of a fixed size, become dense axes. If
    there is no ragged axis, the result is a NumPy array. The values are not copied if they are one
    contiguous buffer of numbers without nulls. A null becomes an empty list, NaN, NaT or an empty
    string.

    Parameters
    ----------
    data
        A table, a record batch or an array.
    column
        The column that holds the values, by default ``"values"``. A struct's field is named with a
        dot, as in ``"audio.array"``.
    frame_shape
        The sizes of the innermost lists, which then become the dense axes; all lists around them
        are ragged. With ``(13,)``, lists of lists give the shape (rows, ragged, 13). A list of
        another size raises ValueError.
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
    """
    table = _as_table(data, is_named=bool(column or row_attrs))
    column = "values" if column is None else column
    row_attrs = names_to_keep(row_attrs, "row_attrs")

    def with_nulls(col: Column) -> Column:
        has_nulls = col.can_be_attr and items_of(table, col).null_count > 0
        return replace(col, has_nulls=has_nulls, has_no_values=str(col.type) == "null")

    chosen = ChosenColumns.of(table.schema, column, row_attrs, with_nulls)
    schema = common_schema({"the table": chosen}, frame_shape, needs_all_attrs=True)
    chunk = chunk_of(table, column, schema)  # its attributes are sorted; restore the table's order
    return public_form(chunk._labelled({name: chunk.row_attrs[name] for name in chosen.attrs}))


def to_arrow(rows: Ragged | Dense | NDArray[Any], column: str = "values") -> Any:
    """Convert a `Ragged` or an array to a ``pyarrow.Table``.

    The values are in the first column, named `column`. Each row attribute has a further column.
    """
    if not (isinstance(rows, Ragged | Dense) or is_array(rows)):
        raise TypeError(
            f"Expected a Ragged or an array in memory, got {type(rows).__name__}. For a "
            "collection, see write_parquet."
        )
    pa = required("pyarrow")
    chunk = rows.to("cpu") if isinstance(rows, Ragged | Dense) else Dense(to_host(rows))
    if column in chunk.row_attrs:
        raise ValueError(f"Expected a name for the values that no attribute has, got {column!r}.")
    if chunk.dtype.kind == "c" or 0 in chunk.values.shape[1:]:
        raise TypeError(f"Expected real values and no dense axis of size 0, got {chunk!r}.")
    array = pa.array(chunk.values.reshape(-1))
    for size in reversed(chunk.values.shape[1:]):
        kind = pa.list_(pa.field("item", array.type, nullable=False), size)
        array = pa.FixedSizeListArray.from_arrays(array, type=kind)
    for splits in reversed(chunk.ragged_shape.layers):
        kind = pa.large_list(pa.field("item", array.type, nullable=False))
        array = pa.LargeListArray.from_arrays(splits, array, type=kind)
    arrays = {column: array} | {name: _arrow_of(a, name) for name, a in chunk.row_attrs.items()}
    fields = [pa.field(name, a.type, nullable=name != column) for name, a in arrays.items()]
    return pa.table(list(arrays.values()), pa.schema(fields))


def from_awkward(
    array: Any,
    column: str | None = None,
    *,
    frame_shape: FrameShape = None,
    row_attrs: Iterable[str] | None = None,
) -> Ragged | Any:
    """Convert an Awkward array of lists, or the field `column` of its records, to a `Ragged`.

    The options and the result are those of `from_arrow`.
    """
    ak = required("awkward")
    if fields := ak.fields(array):
        # Arrow has no complex type. Leave such fields out, so that an unused one causes no error.
        root = ("values" if column is None else column).partition(".")[0]
        kept = (name for name in fields if name == root or not _has_complex(array[name]))
        arrays = {name: ak.to_arrow(array[name], extensionarray=False) for name in kept}
        data = required("pyarrow").table(arrays)
    else:
        data = ak.to_arrow(array, extensionarray=False)
    return from_arrow(data, column, frame_shape=frame_shape, row_attrs=row_attrs)


def to_awkward(rows: Ragged | NDArray[Any], column: str | None = None) -> Any:
    """Convert a `Ragged` to an Awkward array.

    By default, the result holds only the lists. With `column`, it holds records, with the values in
    that field and a field for each row attribute.
    """
    if column is None and isinstance(rows, Ragged):
        rows = rows.with_row_attrs(**dict.fromkeys(rows.row_attrs))
    records = required("awkward").from_arrow(to_arrow(rows, column or "values"))
    return records if column else records["values"]


def _as_table(data: Any, *, is_named: bool) -> Any:
    """Return Arrow data as a table. `is_named` says whether the user has named any columns."""
    pa = required("pyarrow")
    if isinstance(data, pa.Table | pa.RecordBatch):
        return data if isinstance(data, pa.Table) else pa.Table.from_batches([data])
    if isinstance(data, pa.Array | pa.ChunkedArray):
        if pa.types.is_struct(data.type):
            return pa.table(data.flatten(), [field.name for field in data.type])
        if not is_named:
            return pa.table({"values": data})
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
