"""Picking rows and what is in them."""

from __future__ import annotations

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core.chunk import Chunk, Dense
from distrag.arrays.core.keys import find_keys
from distrag.arrays.core.pandas_input import is_pandas, require_same_order
from distrag.arrays.core.schema import describe_shape
from distrag.arrays.core.validation import (
    at_least,
    checked_scalar,
    integers,
    is_integer,
    real_number,
    row_position,
)
from distrag.arrays.methods.backend import Backend
from distrag.arrays.steps import Effect, Step, indexing
from distrag.device import is_array, namespace, to_host, using_device_of

_ALL = slice(None)
BOUNDS_PER_ROW = (
    "Expected arrays as the bounds of a slice only along a ragged axis 1 of all rows, as in "
    "x[:, starts:stops]. Pick rows in a step of their own, or see spans()."
)
_POSITIONS_IN_ROWS = (
    "For positions within each row, use np.take_along_axis(x, positions, axis=1), a ragged index "
    "or spans(). A ragged mask or index stands alone, as in x[mask]."
)


class Indexing(Backend):
    """Indices, masks and keys. Those that count rows resolve unknown sizes first."""

    __slots__ = ()

    def __getitem__(self, index: Any) -> Any:
        """Index as NumPy does, with an entry for each axis; or with one ragged mask or index.

        A slice along a ragged axis applies to each list. Along axis 1, its start and stop may have
        a value for each row, as in ``x[:, : x.lengths() // 2]``. A ragged mask keeps the marked
        items of each list, and a ragged index picks by position within each list. On a collection,
        ``x[i]`` gives a ``Delayed``.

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
        if not hasattr(index, "__dask_graph__"):
            require_mask_in_order(index, self, "row")
            index = index_array(index)
        if is_array(index) and index.dtype == np.bool_:
            if index.shape != (rows := self._count_rows(),):
                raise IndexError(f"Expected a mask of {rows} rows, got the shape {index.shape}.")
            with using_device_of(index):
                index = namespace(index).flatnonzero(index)
        return self.take(index)

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = 0) -> Any:
        """Return the rows at `indices`, which may repeat and come in any order.

        Parameters
        ----------
        indices
            Integers in memory. If they are a `Ragged`, each is replaced by its row.
        allow_fill
            Whether -1 stands for an empty row, as in k2, and not for the last one. Its attributes
            are zero or empty text.
        fill_value
            What fills such a row if it is dense.
        """
        if isinstance(indices, Chunk) and indices.schema.columns is None:
            index = indices._like(integers(indices.values, "indices"))
        else:
            index = Dense(integers(indices, "indices"))
        fill_value = checked_scalar(fill_value, self.dtype, "fill_value")
        options = {"allow_fill": allow_fill, "fill_value": fill_value}
        return self._gather(Step(Effect.ROWS, indexing.take, options), index)

    def select(self, keys: ArrayLike, *, by: str = "key") -> Any:
        """Return the row of each key, in the order given. Each must occur once in the attribute.

        `by` is that attribute's name in `row_attrs`.
        """
        return self.take(find_keys(keys_of(self, by), keys, f"row_attrs[{by!r}]"))

    def sample(
        self,
        n: int | None = None,
        *,
        frac: float | None = None,
        replace: bool = False,
        seed: int | None = None,
    ) -> Any:
        """Return `n` random rows, or the fraction `frac` of all, rounded, in their own order.

        With `replace`, a row may come several times, and the sample may have more rows than there
        are. One `seed` gives the same rows on any device and in any partitions.
        """
        if (n is None) == (frac is None):
            raise ValueError("Expected exactly one of n and frac.")
        if frac is not None and not 0 <= (frac := real_number(frac, "frac")) < math.inf:
            raise ValueError(f"Expected frac to be finite and 0 or more, got {frac}.")
        rows = self._count_rows()
        count = at_least(0, n if frac is None else round(frac * rows), "the size of the sample")
        if count > rows and not (replace and rows):
            raise ValueError(
                f"Expected a sample of at most the {rows} rows there are, got {count}."
            )
        return self.take(np.sort(np.random.default_rng(seed).choice(rows, count, replace)))

    def _index_by_rows(self, index: Backend) -> Any:
        mine, theirs = self._schema, index._schema
        if index._is_sparse:
            raise IndexError(f"Expected a mask or an index that is not sparse, got {index!r}.")
        is_mask = theirs.dtype == np.bool_
        if not theirs.ragged_axes:
            if not is_mask or theirs.dense_shape:
                raise TypeError(
                    f"Expected a lazy index to be a mask with one value per row, got {index!r}. "
                    "Compute row numbers first."
                )
            return self._apply(Effect.FILTER, indexing.filter_rows, index)
        if not is_mask and theirs.dtype.kind not in "iu":
            raise TypeError(f"Expected booleans or integers in a ragged index, got {theirs.dtype}.")
        by_channel = not is_mask and mine.shape(0) == theirs.shape(0)
        if theirs.ragged_axes > mine.ragged_axes or (theirs.dense_shape and not by_channel):
            raise IndexError(_misfit(self, index))
        effect = Effect.ROWWISE if theirs.dense_shape else Effect.LISTS
        return self._apply(
            effect, indexing.filter_items if is_mask else indexing.take_within, index
        )

    def _index_axes(self, index: tuple[Any, ...]) -> Any:
        rows, *inner = one_entry_per_axis(index, len(self.shape))
        if rows is not None and any(map(has_bounds_per_row, inner)):
            first, *others = inner
            is_valid = is_all(rows) and self._schema.ragged_axes
            if not is_valid or any(map(has_bounds_per_row, others)):
                raise IndexError(BOUNDS_PER_ROW)
            start, stop = (self._slice_bound(bound) for bound in (first.start, first.stop))
            cut = self._apply(Effect.LISTS, indexing.slice_each_row, start, stop, step=first.step)
            return cut[:, :, *others]
        if rows is None:
            result = self[tuple(inner)]
            return result._as_one_row() if isinstance(result, Backend) else result[None]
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
        result = self
        if is_integer(rows):
            result = self._slice(slice(at := row_position(rows, self._count_rows()), at + 1))
        elif not is_all(rows):
            result = self[rows]
        if not all(map(is_all, channels)):
            result = result._apply(Effect.VALUES, indexing.index_channels, index=channels)
        if not all(map(is_all, lists)):
            result = result._apply(Effect.LISTS, indexing.index_lists, index=lists)
        return result[0] if is_integer(rows) else result

    def _slice_bound(self, bound: Any) -> Any:
        """Return a start or a stop: None, one integer, or rows that each have an integer."""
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


def _misfit(rows: Backend, index: Backend) -> str:
    """Explain why a ragged mask or index does not suit the rows, and what to do instead."""
    mine, theirs = describe_shape(rows.shape), describe_shape(index.shape)
    depth = index._schema.ragged_axes
    if depth > rows._schema.ragged_axes:
        return (
            f"Expected an index with no more ragged axes than the rows {mine}, got the shape "
            f"{theirs}. To replace each index by a whole row, use distrag.take."
        )
    if index.dtype != np.bool_:
        return (
            f"Expected an index with the channels of the rows {mine} or with none, got the shape "
            f"{theirs}. See np.take_along_axis."
        )
    channels = tuple(range(depth + 1, len(index.shape)))
    axis = -1 if len(channels) == 1 else channels
    return (
        f"Expected a mask with one value for each frame, got the shape {theirs}, which has one for "
        f"each channel. Only whole frames can be dropped: x[mask.all(axis={axis})] keeps those in "
        f"which every channel is marked. To replace single values, use distrag.where."
    )


def keys_of(rows: object, name: str) -> NDArray[Any]:
    """Return the attribute by which a user's rows are matched."""
    if not isinstance(rows, Backend):
        raise TypeError(
            f"Expected a Ragged, a CSR or a collection with the attribute {name!r}, got "
            f"{type(rows).__name__}."
        )
    return rows.row_attrs[rows._require_attr(name)]


def require_mask_in_order(index: Any, rows: Any, of: str) -> None:
    """Refuse a pandas mask whose labels are not in the order of the rows, or of the columns."""
    if is_pandas(index, "Series") and index.dtype.kind == "b":
        require_same_order(index, rows.row_attrs if of == "row" else rows.col_attrs, of)


def is_all(entry: Any) -> bool:
    """Tell whether an entry of an index is ``:``."""
    return isinstance(entry, slice) and entry == _ALL


def index_array(index: Any) -> Any:
    """Return an array of integers or booleans."""
    if is_pandas(index, "Series") and index.dtype.kind == "b":
        index = index.to_numpy(bool, na_value=False)  # as pandas takes a missing mark
    array = index if is_array(index) else np.asarray(index)
    if not array.ndim or (array.size and array.dtype.kind not in "biu"):
        raise TypeError(
            f"Expected an integer or a slice, or an array of integers or booleans, got "
            f"{index!r:.200}. For rows by key, use select(), and for an attribute, row_attrs."
        )
    return array if array.size or array.dtype.kind == "b" else array.astype(np.int64)


def one_entry_per_axis(index: tuple[Any, ...], ndim: int) -> list[Any]:
    """Spell out ``...``, and make the entries after the first plain values on the host."""
    gaps = [at for at, entry in enumerate(index) if entry is ...] or [len(index)]
    named = sum(entry is not None and entry is not ... for entry in index)
    if named > ndim or len(gaps) > 1:
        raise IndexError(f"Expected an index for at most {ndim} axes, got {index!r:.200}.")
    first, *others = index[: gaps[0]] + (_ALL,) * (ndim - named) + index[gaps[0] + 1 :]
    if first is None:
        return [first, *others]

    def plain(entry: Any) -> Any:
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

    return [first, *map(plain, others)]
