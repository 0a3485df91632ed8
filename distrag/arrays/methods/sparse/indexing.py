"""Indexing of a sparse matrix's rows and columns."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core.attrs.keys import given_keys
from distrag.arrays.core.validation import checked_axis, integers, is_integer
from distrag.arrays.methods.backend import Backend, DenseT
from distrag.arrays.methods.indexing import (
    BOUNDS_PER_ROW,
    Indexing,
    has_bounds_per_row,
    is_all,
    one_entry_per_axis,
)
from distrag.arrays.methods.rows import index_array, require_mask_in_order
from distrag.arrays.methods.sparse.backend import SparseBackend
from distrag.arrays.steps import Effect, lookup
from distrag.arrays.steps.checks import require_room
from distrag.arrays.steps.sparse import entries
from distrag.device import to_host


class SparseIndexing(SparseBackend[DenseT], Indexing):
    """``m[rows]``, ``m[:, columns]`` and both. An integer on either axis gives a dense result."""

    __slots__ = ()

    if not TYPE_CHECKING:  # type checkers use the overloads of Indexing.__getitem__

        def __getitem__(self, index: Any) -> Any:
            """Index as SciPy does.

            A collection that masks the rows stays lazy. Any other lazy index is computed now.
            """
            rows, *columns = index if isinstance(index, tuple) and index else (index,)
            rows = rows if isinstance(rows, Backend) else _computed(rows)
            return super().__getitem__((rows, *map(_computed, columns)) if columns else rows)

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = 0) -> Self:
        """Return the rows at `indices`. With `allow_fill`, -1 gives a row of zeros."""
        if isinstance(indices, Backend) and not indices._is_lazy:
            raise TypeError(f"Expected a 1-D array of row numbers, got {indices!r}.")
        if fill_value != 0:
            raise ValueError(f"Expected a sparse row to be filled with 0, got {fill_value!r}.")
        return super().take(indices, allow_fill=allow_fill)

    def select(self, keys: ArrayLike, *, by: str = "key", axis: int = 0) -> Self:
        """Return the rows or columns whose attribute `by` equals each of `keys`, in that order.

        The attribute is in `row_attrs` for `axis` 0, and in `col_attrs` for 1. Raises `KeyError` if
        a key is missing from it, or occurs in it more than once.
        """
        if checked_axis(axis, 2) == 0:
            if self.col_attrs and by not in self.row_attrs:
                raise KeyError(
                    f"Expected by to be one of the row_attrs {list(self.row_attrs)}, got {by!r}. "
                    f"To select columns by one of {list(self.col_attrs)}, pass axis=1."
                )
            return super().select(keys, by=by)
        wanted = given_keys(keys)
        found = lookup.look_up(lookup.directory(self.col_attrs[by]), wanted)
        return self[:, lookup.rows_of(wanted, found, f"col_attrs[{by!r}]")]

    def _index_by_rows(self, index: Backend) -> Any:
        if index._schema.ragged_axes:
            raise IndexError(f"Expected a mask with one value per row, got {index!r}.")
        return super()._index_by_rows(index)

    def _index_axes(self, index: tuple[Any, ...]) -> Any:
        if any(entry is None for entry in index):
            raise IndexError("Expected no None in the index, since a sparse matrix has two axes.")
        if any(map(has_bounds_per_row, index)):
            raise IndexError(BOUNDS_PER_ROW)
        if len(index) > 1:
            require_mask_in_order(index[-1], self, "column")
        rows, columns = one_entry_per_axis(index, 2)
        if isinstance(columns, np.ndarray) and not (isinstance(rows, slice) or is_integer(rows)):
            raise IndexError(
                "Expected an array in an index either for the rows or for the columns. To select "
                "both, use m[rows][:, columns]."
            )
        result = self._select_rows(rows)
        if not is_all(columns):
            wanted = _column_numbers(columns, self._width)
            result = result._apply(Effect.ROWWISE, entries.pick_columns, wanted)
        result = result.toarray()[:, 0] if is_integer(columns) else result
        return result[0] if is_integer(rows) else result


def _computed(index: Any) -> Any:
    return index.compute() if hasattr(index, "__dask_graph__") else index


def _column_numbers(index: Any, columns: int) -> NDArray[np.int64]:
    """Convert a slice, a mask or integers to non-negative column numbers, and check their range."""
    if isinstance(index, slice):
        span = range(columns)[index]
        require_room((len(span),), np.dtype(np.int64), "cpu", "The list of columns")
        return np.arange(span.start, span.stop, span.step)
    array = to_host(index_array([index] if is_integer(index) else index))
    if array.dtype == np.bool_:
        if len(array) != columns:
            raise IndexError(f"Expected a mask of {columns} columns, got one of {len(array)}.")
        return np.flatnonzero(array)
    array = integers(array, "the columns")
    if len(outside := array[(array < -columns) | (array >= columns)]):
        raise IndexError(f"Column {outside[0]} is out of range for {columns} columns.")
    return np.asarray(np.where(array < 0, array + columns, array))
