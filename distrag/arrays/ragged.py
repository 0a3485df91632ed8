"""The in-memory ragged array."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from distrag.arrays.chunk import Chunk, Dense, checked_row_attrs, checked_values
from distrag.arrays.schema import Schema, named_dtype
from distrag.arrays.shape import RaggedShape, lengths_to_splits
from distrag.device import Array, device_of, namespace, using_device_of
from distrag.kernels import segments

CHANNELS_FIRST_HINT = (
    " The layout is probably (channel, time), and distrag takes (time, channel). Transpose each "
    "such sequence."
)


class Ragged(Chunk):
    """Rows of unequal length, on NumPy or CuPy: flat values plus row splits.

    Parameters
    ----------
    values
        All rows end to end. Axes after the first are dense, as in (frames, 80). It is not copied.
    row_splits
        Where each row starts, and where the last one ends; or a list of such arrays, one per
        ragged axis, outermost first.
    row_attrs
        Names, each with one value per row.

    Examples
    --------
    >>> r = Ragged(np.arange(5), [0, 2, 2, 5], row_attrs={"key": ["a", "b", "c"]})
    >>> r.tolist()
    [[0, 1], [], [2, 3, 4]]
    >>> r[1:].row_attrs["key"].tolist()
    ['b', 'c']
    """

    __slots__ = ()

    def __init__(
        self,
        values: Array,
        row_splits: RaggedShape | Array | Sequence[Any],
        *,
        row_attrs: Mapping[str, ArrayLike] | None = None,
    ) -> None:
        self._values = checked_values(values)
        shape = row_splits if isinstance(row_splits, RaggedShape) else RaggedShape(row_splits)
        if shape.sizes[-1] != len(self._values):
            raise ValueError(
                f"Expected row_splits({len(shape.layers)}) to end at the number of values, "
                f"{len(self._values)}, got {shape.sizes[-1]}. Splits are each row's start followed "
                "by the last row's end, counted along the first axis of the values."
            )
        with using_device_of(self._values):
            self._shape = shape.to(self.device)
        self._row_attrs = checked_row_attrs(row_attrs, len(shape))

    @classmethod
    def from_rows(
        cls,
        rows: Iterable[ArrayLike],
        *,
        dtype: DTypeLike | None = None,
        row_attrs: Mapping[str, ArrayLike] | None = None,
    ) -> Ragged:
        """Join arrays whose first axis is the ragged one and whose other axes are equal."""
        given = list(rows)
        arrays = [checked_values(row) for row in given]
        # An empty list has no type or channels of its own.
        typed = {
            index: array
            for index, (row, array) in enumerate(zip(given, arrays, strict=True))
            if len(array) or not isinstance(row, list | tuple)
        } or {0: np.empty(0)}
        _require_alike(typed)
        first = next(iter(typed.values()))
        with using_device_of(first):
            values = namespace(first).concatenate(list(typed.values()))
            values = values if dtype is None else values.astype(dtype, copy=False)
        return cls(values, lengths_to_splits([len(row) for row in arrays]), row_attrs=row_attrs)

    @classmethod
    def from_nested(
        cls,
        lists: Iterable[Any],
        *,
        dtype: DTypeLike | None = None,
        row_attrs: Mapping[str, ArrayLike] | None = None,
    ) -> Ragged:
        """Convert nested lists, making every axis ragged."""
        items, layers = list(lists), list[Array]()
        while not layers or any(map(_is_list, items)):
            for item in itertools.filterfalse(_is_list, items):
                raise ValueError(
                    f"Expected only lists at depth {len(layers) + 1}, got {item!r}. Every value "
                    "must lie at the same depth, inside a row."
                )
            layers.append(lengths_to_splits([len(item) for item in items]))
            items = list(itertools.chain.from_iterable(items))
        return cls(np.array(items, dtype=dtype), layers, row_attrs=row_attrs)

    def tot_size(self, axis: int) -> int:
        """Return the number of items on `axis`, over all rows."""
        return self._shape.tot_size(axis)

    def row_splits(self, axis: int = 1) -> Array:
        """Return where each list along `axis` starts, and where the last one ends."""
        return self._shape.row_splits(axis)

    def row_ids(self, axis: int = 1) -> Array:
        """Return, for each item on `axis`, the list that it is in."""
        return self._shape.row_ids(axis)

    def lengths(self) -> Array:
        """Return the length of each row."""
        return self._shape.lengths()

    def tolist(self) -> list[Any]:
        """Return the rows as nested Python lists."""
        items: list[Any] = self._values.tolist()
        for layer in reversed(self._shape.layers):
            items = [items[start:stop] for start, stop in itertools.pairwise(layer.tolist())]
        return items

    @overload
    def __getitem__(self, index: slice) -> Ragged: ...
    @overload
    def __getitem__(self, index: int) -> Array: ...
    def __getitem__(self, index: int | slice) -> Array:
        """Return a slice of the rows, or one row: an array, or a `Ragged` with one axis fewer."""
        if isinstance(index, slice):
            return self._rows(range(len(self))[index])
        position = row_position(index, len(self))
        row = self._rows(range(position, position + 1))
        inner = row._shape.layers[1:]
        return assemble(row._values, inner, {}) if inner else row._values

    def __iter__(self) -> Iterator[Array]:
        return (self[index] for index in range(len(self)))

    def standardize(self) -> Ragged:
        """Bring each row and channel to mean 0 and population standard deviation 1.

        A constant channel of a row becomes zeros, and one with a NaN or an infinity becomes NaN.
        The result is float64 for float64 and for integers of 32 bits or more, and else float32.

        Examples
        --------
        >>> Ragged.from_nested([[1.0, 3.0], [5.0, 5.0]]).standardize().tolist()
        [[-1.0, 1.0], [0.0, 0.0]]
        """
        if self.dtype.kind == "c":
            raise TypeError(f"Expected real values, got {self.dtype}. Take their magnitudes first.")
        with using_device_of(self._values):
            splits = self._shape._value_splits()
        return self._with_values(segments.standardize(self._values, splits))


def assemble(
    values: Array, layers: Sequence[Array], row_attrs: Mapping[str, NDArray[Any]]
) -> Chunk:
    """Make a chunk of parts that are known to fit together."""
    shape = RaggedShape._unchecked(layers, len(values))
    return (Ragged if layers else Dense)._unchecked(values, shape, row_attrs)


def empty_chunk(schema: Schema) -> Chunk:
    """Make a chunk with no rows, on the host."""
    return assemble(
        np.empty((0, *schema.dense_shape), schema.dtype),
        [np.zeros(1, np.int64)] * schema.ragged_axes,
        {name: np.empty(0, named_dtype(dtype)) for name, dtype in schema.row_attrs},
    )


def row_position(index: Any, rows: int) -> int:
    """Return the row that an integer index, negative or not, stands for."""
    if not hasattr(index, "__index__") or np.ndim(index):
        raise TypeError(f"Expected an integer or a slice of rows, got {type(index).__name__}.")
    position = operator.index(index)
    if not -rows <= position < rows:
        raise IndexError(f"Row {position} is out of range for {rows} rows.")
    return position % rows


def _is_list(item: object) -> bool:
    return isinstance(item, list | tuple | range) or getattr(item, "ndim", 0) > 0


def _require_alike(rows: Mapping[int, Array]) -> None:
    first_index, first = next(iter(rows.items()))
    for index, row in rows.items():
        if row.shape[1:] != first.shape[1:]:
            transposed = row.ndim == first.ndim == 2 and len(row) == len(first)
            raise ValueError(
                f"Expected rows to differ only in their first axis, but row {first_index} has "
                f"shape {first.shape} and row {index} has {row.shape}."
                + CHANNELS_FIRST_HINT
                * transposed
            )
        if device_of(row) != device_of(first):
            raise ValueError(
                f"Expected rows on one device, but row {first_index} is on {device_of(first)} and "
                f"row {index} is on {device_of(row)}."
            )
