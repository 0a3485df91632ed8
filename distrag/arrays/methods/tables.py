"""The methods that `Table` and `TableCollection` share."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn, Self, overload

import numpy as np
from numpy.typing import ArrayLike

from distrag.arrays.core.attrs.conversion import as_attr, has_supported_type
from distrag.arrays.core.attrs.pandas_input import is_column, is_pandas, require_same_order
from distrag.arrays.core.chunk import Dense, checked_values
from distrag.arrays.core.table_chunk import assemble_table
from distrag.arrays.core.validation import is_integer, row_position
from distrag.arrays.methods.backend import Backend, RowBackend, lazier, refuse_table
from distrag.arrays.methods.rows import RowMethods, paired, require_row_mask
from distrag.arrays.steps import long_format
from distrag.arrays.steps.lookup import Pairing
from distrag.device import to_host

_NO_SUCH_ROWS = " To keep only the rows that have a partner, use join(..., how='inner')."


class TableMethods(RowMethods):
    """Picking columns and rows, and adding and dropping columns."""

    __slots__ = ()

    @abstractmethod
    def _column(self, name: str) -> Any:
        """Return a column, with the table's attributes."""

    @abstractmethod
    def _with_columns(self, names: Sequence[str]) -> Self:
        """Return the table with only these columns, in this order."""

    @property
    def columns(self) -> list[str]:
        """The names of the columns, in order."""
        return [name for name, _ in self._schema.fields]

    @overload
    def __getitem__(self, index: str | int | Backend) -> Any: ...
    @overload
    def __getitem__(self, index: slice | list[str] | ArrayLike) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        """Return a column by its name, a table of a list of columns, or some rows.

        A column has the table's `row_attrs`. Rows are picked by a slice, by their numbers or by a
        mask. One number gives a dict of that row's values, or for a collection a ``Delayed`` of it.
        """
        if isinstance(index, str):
            return self._column(self._require_column(index))
        if isinstance(index, list) and index and all(isinstance(name, str) for name in index):
            return self._with_columns(list(map(self._require_column, dict.fromkeys(index))))
        if isinstance(index, slice):
            return self._slice(index)
        if is_integer(index):
            return self._row(row_position(index, self._count_rows()))
        if isinstance(index, tuple):
            raise IndexError("Expected one index for a table. Use t[rows][name], or t[name][...].")
        if isinstance(index, Backend):
            require_row_mask(index)
            return lazier(self, index)._filtered(self, index)
        return self._pick_rows(index)

    def __iter__(self) -> NoReturn:
        raise TypeError(
            "A table cannot be iterated over. Loop over t.columns for the names, or over a column "
            "such as t[name] for its rows."
        )

    def __array__(self, *args: Any, **kwargs: Any) -> Any:
        refuse_table(self)

    def __contains__(self, name: object) -> bool:
        return name in self.columns

    def take(self, indices: ArrayLike) -> Self:
        """Return the rows at `indices`, which may repeat and come in any order."""
        return self._take_positions(indices)

    def drop(self, *names: str | list[str]) -> Self:
        """Return the table without some columns. At least one must remain."""
        every = (
            name for given in names for name in (given if isinstance(given, list) else [given])
        )
        dropped = set(map(self._require_column, every))
        if not (kept := [name for name in self.columns if name not in dropped]):
            raise ValueError("Expected a table to keep a column. Its attributes are in row_attrs.")
        return self._with_columns(kept)

    def assign(self, /, **columns: Any) -> Self | Any:
        """Return the table with columns added or replaced.

        Each is a `Ragged`, a `CSR`, an array or a collection. If both it and the table have the
        attribute ``key``, each row gets the row with its key, and else the row at its position.
        The table gains any attribute that it lacks. If a column is lazy, so is the result.
        """
        table: Any = self
        for name, column in columns.items():
            has_keys = "key" in table.row_attrs and "key" in getattr(column, "row_attrs", ())
            table = with_column(
                table, name, column, "key" if has_keys else None, keeps_left_attrs=True
            )
        return table

    def to_pandas(self, /, **results: Any) -> Any:
        """Return a pandas DataFrame with a line for each row. A lazy table is computed.

        It has the attributes, the dense columns and the `results`, which have a number, a text or
        a time for each row. A result with channels gives a column for each. The index is the ids of
        `from_long`, or else ``key`` or ``obs_names``. For the ragged columns, see ``to_long``.
        """
        labels = {name: result for name, result in results.items() if _is_text_or_times(result)}
        # No column can hold labels, so a placeholder checks their number and keeps their place.
        places = {name: np.zeros(len(result), bool) for name, result in labels.items()}
        table: Any = self.assign(**results | places)
        dense = [name for name, schema in table._schema.fields if schema.kind == "dense"]
        if name := next((name for name in results if name not in dense), None):
            raise ValueError(
                f"Expected one entry for each row, but {name!r} has a list for each. Reduce it, as "
                f"with mean(axis=1); or use assign({name}=...).to_long() for a line per frame."
            )
        if not dense:
            raise ValueError(
                "Expected a dense column, or a result for each row, as in "
                f"to_pandas(mean=t[{self.columns[0]!r}].mean(axis=1)). See also to_long."
            )
        rows = table[dense].compute() if table._is_lazy else table[dense]
        columns = {name: to_host(rows[name]) for name in dense}
        for name, result in labels.items():
            require_same_order(result, rows.row_attrs)
            values = result if is_column(result) else as_attr(result, name)
            columns[name] = getattr(values, "array", values)  # without an index, but with its zone
        return long_format.to_pandas(rows, columns, long_format.layout_of(self))

    def _sort_key(self, key: Any) -> Any:
        if not isinstance(key, str) or key not in self.columns:
            return super()._sort_key(key)
        if key in self.row_attrs:
            raise ValueError(
                f"Both a column and an attribute are named {key!r}. Sort by t[{key!r}] or by "
                f"t.row_attrs[{key!r}]."
            )
        return super()._sort_key(self[key])

    def _require_attr(self, name: str) -> str:
        if isinstance(name, str) and name in self.columns and name not in self.row_attrs:
            raise KeyError(
                f"Expected one of the row_attrs {list(self.row_attrs)}, got {name!r}. To use that "
                f"column, call with_row_attrs(name=t[{name!r}])."
            )
        return super()._require_attr(name)

    def _require_column(self, name: str) -> str:
        if name not in self.columns:
            hint = " That is in row_attrs." if name in self.row_attrs else ""
            raise KeyError(f"Expected one of the columns {self.columns}, got {name!r}.{hint}")
        return name


def _is_text_or_times(result: Any) -> bool:
    """Tell whether a result has the values of an attribute, which no column can hold."""
    if isinstance(result, RowBackend) or hasattr(result, "__dask_graph__"):
        return False
    if getattr(result, "ndim", 1) != 1:
        return False
    values = as_attr(result, "a result")
    return values.ndim == 1 and values.dtype.kind in "UOMm" and has_supported_type(values)


def table_of(name: str, column: Any, attrs_beside: Mapping[str, Any]) -> Any:
    """Return a table of one column. A pandas index is checked against `attrs_beside`."""
    if not isinstance(name, str) or not name:
        raise TypeError(f"Expected a column's name to be a string that is not empty, got {name!r}.")
    if isinstance(column, Backend):
        return column._as_table(name)
    if isinstance(column, RowBackend):
        raise TypeError(f"Expected an array as the column {name!r}, got a table. Use join.")
    if is_pandas(column):
        require_same_order(column, attrs_beside)
    try:
        return assemble_table({}, {name: Dense(checked_values(column))})
    except (TypeError, ValueError) as error:
        error.add_note(
            f"This is about the column {name!r}. Rows of unequal length must be a Ragged, and text "
            "belongs in with_row_attrs."
        )
        raise


def with_column(table: Any, name: str, column: Any, on: str | None, **rules: Any) -> Any:
    """Return a table with a column added or replaced. `rules` are further fields of `Pairing`."""
    new, order = (
        table_of(name, column, table.row_attrs),
        list(dict.fromkeys([*table.columns, name])),
    )
    old = dict(table._schema.fields).get(name)
    if old and old.kind == "dense" and not isinstance(column, Backend):
        # A dense column in memory is a plain array, which has left its metadata with the table.
        new = new.with_metadata(**old.metadata.entries)
    pairing = Pairing(
        on, right_name=f"the column {name!r}", remedy=_NO_SUCH_ROWS, may_be_in_step=True, **rules
    )
    return paired(table, new, pairing)._with_columns(order)
