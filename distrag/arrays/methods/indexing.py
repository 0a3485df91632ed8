"""Indexing of ragged and dense rows: by position, slice, mask and key."""

from __future__ import annotations

import operator
from types import EllipsisType
from typing import Any, Protocol, Self, SupportsIndex, TypeAlias, TypeVar, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core.attrs.channel_names import NO_CHANNEL_NAMES
from distrag.arrays.core.attrs.pandas_input import require_same_order
from distrag.arrays.core.attrs.timing import subsampled
from distrag.arrays.core.chunk import Chunk, Dense
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.core.validation import (
    checked_scalar,
    integers,
    is_integer,
    row_position,
)
from distrag.arrays.methods.backend import Backend
from distrag.arrays.methods.rows import RowMethods, index_array, require_row_mask
from distrag.arrays.steps import Effect, Step, indexing
from distrag.device import is_array, to_host

_ALL = slice(None)
BOUNDS_PER_ROW = (
    "Expected arrays as the bounds of a slice only along a ragged axis 1 of all rows, as in "
    "x[:, starts:stops]. Select the rows first, as in x[rows][:, starts:stops], or use spans()."
)
_POSITIONS_IN_ROWS = (
    "For positions within each row, use np.take_along_axis(x, positions, axis=1), a ragged index "
    "or spans(). A ragged mask or index must stand alone, as in x[mask]."
)

# The entries of a tuple index that neither remove an axis nor make the result lazy.
_Bound: TypeAlias = SupportsIndex | None
_KeepsAxis: TypeAlias = "slice[_Bound, _Bound] | EllipsisType | list[int] | NDArray[Any]"


class _Lazy(Protocol):
    def __dask_graph__(self) -> Any: ...


_LazyT = TypeVar("_LazyT", bound=_Lazy)


class Indexing(RowMethods, Backend):
    """Selection of rows, and of the items in them.

    Selecting rows by position needs their number, so a collection with unknown sizes is computed
    once to find them.
    """

    __slots__ = ()

    @overload
    def __getitem__(self: _LazyT, index: Backend) -> _LazyT: ...
    @overload
    def __getitem__(self, index: Self | tuple[_KeepsAxis, ...]) -> Self: ...
    @overload
    def __getitem__(self, index: int | np.integer | tuple[object, ...] | Backend | None) -> Any: ...
    @overload
    def __getitem__(self, index: slice | EllipsisType | ArrayLike) -> Self: ...
    def __getitem__(self, index: Any) -> Any:
        """Index as NumPy does, with one entry for each axis, or with a single ragged mask or index.

        A slice along a ragged axis applies to each list. Along axis 1, its start and stop may have
        a value for each row, as in ``x[:, : x.lengths() // 2]``. A ragged mask keeps the items of
        each list where it is true, and a ragged index picks items by their position within each
        list. On a collection, ``x[i]`` gives a ``Delayed``.

        Examples
        --------
        >>> from distrag import Ragged
        >>> r = Ragged.from_nested([[1, 2, 3], [], [4, 5]])
        >>> r[[2, 0], :2].tolist(), r[r > 2].tolist()
        ([[4, 5], [1, 2]], [[3], [], [4, 5]])
        """
        if index is None or index is ...:
            index = (index,)
        if isinstance(index, tuple):
            return self._index_axes(index)
        if isinstance(index, slice):
            if has_bounds_per_row(index):
                raise IndexError(BOUNDS_PER_ROW)
            return self._slice(index)
        if is_integer(index):
            return self._row(row_position(index, self._count_rows()))
        if isinstance(index, Backend):
            return self._index_by_rows(index)
        return self._pick_rows(index)

    @overload
    def take(self, indices: Backend, *, allow_fill: bool = ..., fill_value: Any = 0) -> Any: ...
    @overload
    def take(self, indices: ArrayLike, *, allow_fill: bool = ..., fill_value: Any = 0) -> Self: ...
    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = 0) -> Any:
        """Return the rows at `indices`, which may repeat and come in any order.

        Parameters
        ----------
        indices
            Row numbers, in memory. If they are a `Ragged`, the result has its lists and attributes,
            with each number replaced by that row.
        allow_fill
            If true, -1 gives an empty row, as in k2, instead of the last row. The attributes of
            that row are zero or the empty string.
        fill_value
            The value that fills such a row if the rows are dense, and so cannot be empty.
        """
        if isinstance(indices, Chunk) and indices.schema.columns is None:
            index = indices._like(integers(indices.values, "indices"))
        else:
            index = Dense(integers(indices, "indices"))
        fill_value = checked_scalar(fill_value, self.dtype, "fill_value")
        options = {"allow_fill": allow_fill, "fill_value": fill_value}
        return self._gather(Step(Effect.ROWS, indexing.take, options), index)

    def _take_positions(self, positions: Any) -> Self:
        return self.take(positions)

    def _index_by_rows(self, index: Backend) -> Any:
        """Return ``self[index]`` for a ragged mask or index, or for a lazy mask of rows."""
        schema, given = self._schema, index._schema
        if index._is_sparse:
            raise IndexError(f"Expected a mask or an index that is not sparse, got {index!r}.")
        is_mask = given.dtype == np.bool_
        if not given.ragged_axes:
            require_row_mask(index)
            return self._apply(Effect.FILTER, indexing.filter_rows, index)
        if not is_mask and given.dtype.kind not in "iu":
            raise TypeError(f"Expected booleans or integers in a ragged index, got {given.dtype}.")
        by_channel = not is_mask and schema.shape(0) == given.shape(0)
        if given.ragged_axes > schema.ragged_axes or (given.dense_shape and not by_channel):
            raise IndexError(_describe_mismatch(self, index))
        effect = Effect.ROWWISE if given.dense_shape else Effect.LISTS
        function = indexing.filter_items if is_mask else indexing.take_within
        return self._apply(effect, function, index)

    def _index_axes(self, index: tuple[Any, ...]) -> Any:
        """Return ``self[index]`` for a tuple: select rows, then channels, then items of lists."""
        rows, *inner = one_entry_per_axis(index, len(self.shape))
        if rows is not None and any(map(has_bounds_per_row, inner)):
            first, *others = inner
            is_valid = is_all(rows) and self._schema.ragged_axes
            if not is_valid or any(map(has_bounds_per_row, others)):
                raise IndexError(BOUNDS_PER_ROW)
            start, stop = (self._slice_bound(bound) for bound in (first.start, first.stop))
            cut = self._apply(Effect.LISTS, indexing.slice_each_row, start, stop, step=first.step)
            cut = subsampled(cut, first.step) if self._schema.ragged_axes == 1 else cut
            return cut[:, :, *others]
        if rows is None:
            result = self[tuple(inner)]
            return result._as_one_row() if isinstance(result, Backend) else result[None]
        # Split the entries between the ragged and the dense axes. None takes up no axis.
        axes = np.cumsum([0, *(entry is not None for entry in inner)])
        depth = int(np.searchsorted(axes, self._schema.ragged_axes))
        lists, channels = tuple(inner[:depth]), tuple(inner[depth:])
        has_arrays = any(is_array(entry) for entry in channels)
        if any(map(is_array, lists)) or (
            has_arrays and not (isinstance(rows, slice) or is_integer(rows))
        ):
            raise IndexError(
                "Expected an array in an index either for the rows or for dense axes, got "
                f"{index!r:.200}. {_POSITIONS_IN_ROWS}"
            )
        if isinstance(rows, Backend) and rows._schema.ragged_axes:
            raise IndexError("Expected a ragged index to stand alone, as in x[mask][..., :2].")
        result = self._select_rows(rows)
        if not all(map(is_all, channels)):
            result = result.with_metadata(**NO_CHANNEL_NAMES)  # Their order may change.
            result = result._apply(Effect.VALUES, indexing.index_channels, index=channels)
        if not all(map(is_all, lists)):
            result = result._apply(Effect.LISTS, indexing.index_lists, index=lists)
            result = subsampled(result, getattr(lists[-1], "step", None))
        return result[0] if is_integer(rows) else result

    def _select_rows(self, rows: Any) -> Any:
        """Return ``self[rows]``, but keep axis 0, with size 1, if `rows` is an integer."""
        if is_integer(rows):
            position = row_position(rows, self._count_rows())
            return self._slice(slice(position, position + 1))
        return self if is_all(rows) else self[rows]

    def _slice_bound(self, bound: Any) -> Any:
        """Convert a slice's start or stop to an operand: None, an integer, or one per row."""
        if not _is_per_row(bound):
            return None if bound is None else operator.index(bound)
        require_same_order(bound, self.row_attrs)
        bounds = bound if isinstance(bound, Backend) else Dense(bound)
        if len(bounds.shape) != 1 or bounds.dtype.kind not in "iu":
            raise TypeError(
                "Expected one integer for each row as a bound of a slice, got the shape "
                f"{describe_shape(bounds.shape)} and the type {bounds.dtype}. Divide with //, or "
                "convert with astype(int)."
            )
        return bounds


def _is_per_row(bound: Any) -> bool:
    return isinstance(bound, list) or getattr(bound, "ndim", 0) > 0


def has_bounds_per_row(entry: Any) -> bool:
    """Tell whether an entry of an index is a slice whose start or stop is an array."""
    return isinstance(entry, slice) and (_is_per_row(entry.start) or _is_per_row(entry.stop))


def _describe_mismatch(rows: Backend, index: Backend) -> str:
    """Explain why the shape of a ragged mask or index is wrong, and what to do instead."""
    shape, given = describe_shape(rows.shape), describe_shape(index.shape)
    depth = index._schema.ragged_axes
    if depth > rows._schema.ragged_axes:
        return (
            f"Expected an index with no more ragged axes than the rows {shape}, got the shape "
            f"{given}. To replace each index by a whole row, use distrag.take."
        )
    if index.dtype != np.bool_:
        return (
            f"Expected an index with the channels of the rows {shape} or with none, got the shape "
            f"{given}. See np.take_along_axis."
        )
    channels = tuple(range(depth + 1, len(index.shape)))
    axis = -1 if len(channels) == 1 else channels
    return (
        f"Expected a mask with one value for each frame, got the shape {given}, which has one for "
        f"each channel. Only whole frames can be dropped: x[mask.all(axis={axis})] keeps those in "
        f"which every channel is true. To replace single values, use distrag.where."
    )


def is_all(entry: Any) -> bool:
    """Tell whether an entry of an index is ``:``."""
    return isinstance(entry, slice) and entry == _ALL


def one_entry_per_axis(index: tuple[Any, ...], ndim: int) -> list[Any]:
    """Expand a tuple index so that every axis has an entry, and ``...`` is gone.

    The first entry, which selects rows, stays as it is. Each later one becomes None, a slice, an
    int or a 1-D NumPy array; unless the first is None, in which case nothing is converted.
    """
    ellipses = [at for at, entry in enumerate(index) if entry is ...] or [len(index)]
    named = sum(entry is not None and entry is not ... for entry in index)
    if named > ndim or len(ellipses) > 1:
        raise IndexError(f"Expected an index for at most {ndim} axes, got {index!r:.200}.")
    first, *others = index[: ellipses[0]] + (_ALL,) * (ndim - named) + index[ellipses[0] + 1 :]
    if first is None:
        return [first, *others]

    def converted(entry: Any) -> Any:
        if entry is None or isinstance(entry, slice):
            return entry
        if is_integer(entry):
            return int(entry)
        if isinstance(entry, Backend):
            raise IndexError(
                f"Expected a 1-D array in memory as an index, got {entry!r:.200}. "
                f"{_POSITIONS_IN_ROWS}"
            )
        if hasattr(entry, "__dask_graph__") or np.ndim(array := index_array(entry)) != 1:
            raise IndexError(
                f"Expected a 1-D array in memory as an index, got {entry!r:.200}. For some columns "
                "of some rows, use x[rows][:, columns]."
            )
        return to_host(array).copy()

    return [first, *map(converted, others)]
