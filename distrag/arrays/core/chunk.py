"""`Chunk`, the base class of all in-memory containers, and the functions that build one.

A *chunk* is some rows in the memory of one device: a `Ragged`, a `CSR`, or a `Dense`. Each
partition of a lazy collection is computed as one chunk. (Zarr's chunks, in the store, are
unrelated.) A chunk has three parts, shown here for the rows ``[[1, 2], [], [3]]``:

    values      [1, 2, 3]                   all rows end to end, in a NumPy or CuPy array
    shape       row splits [0, 2, 2, 3]     where each row starts; see `RaggedShape`
    row_attrs   {"key": ["a", "b", "c"]}    named arrays with one value per row, on the host

Axis 0 counts the rows. It is followed by the *ragged* axes, along which lengths vary, and then by
the *dense* axes, which have fixed sizes and are the trailing axes of the values. Three utterances
with 500 frames of 80 features in all have the shape ``(3, None, 80)``, and values of the shape
``(500, 80)``. A *frame* is one entry of the first axis of the values, and the *channels* are the
numbers in a frame.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core import html
from distrag.arrays.core.attrs.conversion import checked_attrs
from distrag.arrays.core.attrs.mapping import Attrs
from distrag.arrays.core.attrs.metadata import NO_METADATA, Metadata
from distrag.arrays.core.attrs.pandas_input import is_pandas
from distrag.arrays.core.attrs.text import attr_bytes, is_text, text_bytes
from distrag.arrays.core.exact_integers import exact_array
from distrag.arrays.core.schema import Schema, dtype_name, named_dtype
from distrag.arrays.core.shape import RaggedShape
from distrag.arrays.core.validation import is_scipy_sparse
from distrag.device import Array, Device, device_of, namespace, to_device, to_host, using_device_of
from distrag.kernels.gather import Runs

RowAttrs: TypeAlias = Mapping[str, NDArray[Any]]

_NO_ATTRS = Attrs({})

KINDS: dict[str, type[Chunk]] = {}
"""The class for each `Schema.kind`. `Ragged` and `CSR` are defined in modules that import this one,
so they register themselves with a class keyword: ``class Ragged(..., kind="ragged")``."""


class Chunk:
    """Rows in memory, on one device: their values, row splits and attributes.

    A chunk never changes, so chunks may share arrays. The methods with an underscore serve the rest
    of distrag, and do not check their arguments.
    """

    __slots__ = ("_metadata", "_row_attrs", "_shape", "_values")

    _values: NDArray[Any]
    _shape: RaggedShape
    _row_attrs: dict[str, NDArray[Any]]
    _metadata: Metadata

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            KINDS[kind] = cls

    @classmethod
    def _unchecked(cls, values: Array, shape: RaggedShape, row_attrs: RowAttrs) -> Self:
        """Wrap the parts of a chunk, without checking that they fit together."""
        chunk = cls.__new__(cls)
        chunk._values, chunk._shape, chunk._row_attrs = values, shape, dict(row_attrs)
        chunk._metadata = NO_METADATA
        return chunk

    @classmethod
    def _from_arrays(
        cls, schema: Schema, items: Sequence[Array], layers: Sequence[Array], row_attrs: RowAttrs
    ) -> Chunk:
        """Build a chunk of this class from its `_item_arrays`. See `assemble_as`."""
        return assemble(items[0], layers, row_attrs)

    @property
    def _item_arrays(self) -> tuple[Array, ...]:
        """The arrays with one entry per innermost item: the values, and a CSR's indices."""
        return (self._values,)

    def _described_by(self, schema: Schema) -> Self:
        """Return the same rows with the metadata, and any column attributes, of a schema."""
        return self._with_metadata(schema.metadata)

    def _with_metadata(self, metadata: Metadata) -> Self:
        """Return the same rows with their metadata replaced."""
        if metadata == self._metadata:
            return self
        chunk = self._labelled(self._row_attrs)
        chunk._metadata = metadata
        return chunk

    @property
    def values(self) -> NDArray[Any]:
        """The values of all rows, end to end, in a NumPy or CuPy array. Dense axes come last."""
        return self._values

    @property
    def ragged_shape(self) -> RaggedShape:
        """The row splits of all ragged axes, as a `RaggedShape`."""
        return self._shape

    @property
    def ragged_axes(self) -> int:
        """The number of ragged axes."""
        return len(self._shape.layers)

    @property
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The rows' attributes: read-only NumPy arrays, by name, with one value per row."""
        return Attrs(self._row_attrs) if self._row_attrs else _NO_ATTRS

    @property
    def dtype(self) -> np.dtype[Any]:
        """The data type of the values."""
        return self._values.dtype

    @property
    def device(self) -> Device:
        """Where the values are: ``"cpu"`` or ``"cuda"``."""
        return device_of(self._values)

    @property
    def schema(self) -> Schema:
        """The dtype, axes and attribute types: all that does not depend on which rows these are."""
        attrs = sorted((name, dtype_name(attr.dtype)) for name, attr in self._row_attrs.items())
        frame = self._values.shape[1:]
        return Schema(self.dtype, self.ragged_axes, frame, tuple(attrs), metadata=self._metadata)

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for each ragged axis."""
        return self._shape.sizes[:1] + (None,) * len(self._shape.layers) + self._values.shape[1:]

    @property
    def ndim(self) -> int:
        """The number of axes: the rows, the ragged axes and the dense axes."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes in the values, row splits and row attributes, and in any column indices."""
        size = sum(int(array.nbytes) for array in (*self._item_arrays, *self._shape.layers))
        return size + sum(map(attr_bytes, self._row_attrs.values()))

    def __len__(self) -> int:
        return self._shape.sizes[0]

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.schema.describe(len(self))}, device={self.device}>"

    def _repr_html_(self) -> str:
        facts = {"device": self.device, "size": f"{self.nbytes:,} bytes"}
        summary = html.summary(type(self).__name__, self.schema, len(self), facts)
        first = self._rows(range(min(len(self), html.PREVIEW_ROWS)))
        columns: list[tuple[str, Any]] = [("row", range(len(first))), *first.row_attrs.items()]
        if self.ragged_axes:
            columns.append(("length", first.ragged_shape.lengths().tolist()))
        return summary + html.table(columns)

    def to(self, device: str) -> Self:
        """Return the rows on `device`, ``"cpu"`` or ``"cuda"``. Arrays already there are shared."""
        shape = self._shape.to(device)
        return self._remade(lambda array: to_device(array, device), shape, self._row_attrs)

    def _remade(
        self, pick: Callable[[Array], Array], shape: RaggedShape, row_attrs: RowAttrs
    ) -> Self:
        """Return a chunk of this class that holds ``pick(array)`` for each of `_item_arrays`."""
        chunk = self._unchecked(pick(self._values), shape, row_attrs)
        chunk._metadata = self._metadata
        return chunk

    def _labelled(self, row_attrs: RowAttrs) -> Self:
        """Return the same rows with their attributes replaced by `row_attrs`."""
        return self._remade(lambda array: array, self._shape, row_attrs)

    def _like(self, values: Array, layers: Sequence[Array] | None = None) -> Chunk:
        """Return a chunk with these row attributes, new values, and optionally new row splits.

        `layers` has the row splits of each ragged axis, and must keep the number of rows. An empty
        list gives a `Dense`.
        """
        if layers is None or layers is self._shape.layers:
            return self._unchecked(values, self._shape, self._row_attrs)
        return assemble(values, layers, self._row_attrs)

    def _value_splits(self, axis: int = 0) -> Array:
        """Return where each item on `axis` starts in the values, and where the last one ends.

        For ``[[[1, 2], [3]], [[4]]]``, that is ``[0, 3, 4]`` on axis 0 and ``[0, 2, 3, 4]`` on axis
        1.
        """
        if axis == self.ragged_axes - 1:
            return self._shape.layers[axis]
        with using_device_of(self._values):
            if axis == self.ragged_axes:
                return namespace(self._values).arange(len(self._values) + 1)
            splits = self._shape.layers[axis]
            for layer in self._shape.layers[axis + 1 :]:
                splits = layer.take(splits)
            return splits

    def _row_bytes(self) -> NDArray[np.int64]:
        """Estimate the memory of each row: its values, its row split and its text attributes."""
        sizes = self.schema.nbytes(1, np.diff(to_host(self._value_splits())))
        return sum(map(text_bytes, filter(is_text, self._row_attrs.values())), np.asarray(sizes))

    def _items(self, axis: int, runs: Runs) -> tuple[Array, list[Array]]:
        """Copy the items `runs` of `axis`. Return their values, and the row splits inside them."""
        layers, innermost = self._shape._below(axis, runs)
        return innermost.gather(self._values), layers

    def _attrs_of(self, rows: Array) -> dict[str, NDArray[Any]]:
        """Return the attributes of the given rows. Row -1 gets zeros and empty strings."""
        if not self._row_attrs:
            return {}
        rows, attrs = to_host(rows), self._row_attrs
        if (rows < 0).any():  # append a blank value, for index -1 to find
            attrs = {name: np.append(attr, _blank(attr)) for name, attr in attrs.items()}
        return {name: attr[rows] for name, attr in attrs.items()}

    def _take_rows(self, rows: Array) -> Self:
        """Return a copy of the given rows, which must exist. Row -1 gives an empty ragged row."""
        with using_device_of(self._values):
            layers, items = self._shape._below(0, Runs.single(to_device(rows, self.device)))
            return self._gathered(items, layers, self._attrs_of(rows))

    def _gathered(self, items: Runs, layers: Sequence[Array], row_attrs: RowAttrs) -> Self:
        """Return a copy of the innermost items `items`, divided by the row splits `layers`."""
        return self._remade(items.gather, RaggedShape._unchecked(layers, items.size), row_attrs)

    def _rows(self, rows: range) -> Self:
        """Return a range of rows, which must exist. A step of 1 gives a view of the values."""
        if len(rows) > 1 and rows.step != 1:
            return self._take_rows(np.arange(rows.start, rows.stop, rows.step))
        picked = slice(rows[0], rows[-1] + 1) if rows else slice(0, 0)
        with using_device_of(self._values):
            shape, items = self._shape._slice(picked.start, picked.stop)
        attrs = {name: attr[picked] for name, attr in self._row_attrs.items()}
        return self._remade(lambda array: array[items], shape, attrs)


class Dense(Chunk, kind="dense"):
    """A chunk with no ragged axis, such as a partition of a `DenseCollection`.

    It lets a plain array carry row attributes. Users only ever see its values.
    """

    __slots__ = ()

    def __init__(self, values: Array, *, row_attrs: Mapping[str, ArrayLike] | None = None) -> None:
        self._values = checked_values(values)
        self._shape = RaggedShape._unchecked((), len(self._values))
        self._row_attrs = checked_attrs(row_attrs, len(self._values))
        self._metadata = NO_METADATA

    @property
    def _schema(self) -> Schema:
        """`schema`, under the name by which every container has it."""
        return self.schema


def _blank(attr: NDArray[Any]) -> NDArray[Any]:
    return np.array([""]) if is_text(attr) else np.zeros(1, attr.dtype)


def assemble(values: Array, layers: Sequence[Array], row_attrs: RowAttrs) -> Chunk:
    """Return a `Ragged`, or a `Dense` if `layers` has no row splits. Nothing is checked."""
    shape = RaggedShape._unchecked(layers, len(values))
    return KINDS["ragged" if layers else "dense"]._unchecked(values, shape, row_attrs)


def attrs_only(row_attrs: RowAttrs, rows: int) -> Chunk:
    """Return a chunk that has attributes and no values. Nothing is checked."""
    return assemble(np.empty((rows, 0), bool), (), row_attrs)


def assemble_as(
    schema: Schema, items: Sequence[Array], layers: Sequence[Array], row_attrs: RowAttrs
) -> Chunk:
    """Return a chunk of the schema's kind, which may be sparse. Nothing is checked.

    `items` are the chunk's `_item_arrays`, and `layers` the row splits of each ragged axis.
    """
    chunk = KINDS[schema.kind]._from_arrays(schema, items, layers, row_attrs)
    chunk._metadata = schema.metadata
    return chunk


def empty_chunk(schema: Schema) -> Chunk:
    """Return a chunk on the host with the given schema and no rows."""
    items = [np.empty((0, *schema.dense_shape), dtype) for dtype in schema.item_dtypes]
    attrs = {name: np.empty(0, named_dtype(dtype)) for name, dtype in schema.row_attrs}
    return assemble_as(schema, items, [np.zeros(1, np.int64)] * schema.ragged_axes, attrs)


def public_form(chunk: object) -> Any:
    """Return a chunk as users get it: a `Dense` as its plain array, and any other unchanged."""
    return chunk.values if isinstance(chunk, Dense) else chunk


def checked_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `dtype` in native byte order.

    Raise a TypeError unless it is boolean or numeric. Long doubles are refused too.
    """
    if dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        raise TypeError(
            f"Expected values that are booleans or numbers of up to 64 bits, got dtype {dtype}. "
            "Text belongs in row_attrs, and rows of unequal length go through Ragged.from_rows."
        )
    return dtype.newbyteorder("=")


def checked_values(values: Any) -> Array:
    """Convert a user's values to a NumPy or CuPy array, without a copy where possible.

    The result has at least one axis, and a dtype that passes `checked_dtype`. Scalars are refused,
    and so are lazy arrays, sparse matrices and arrays with masked entries.
    """
    if type(values) is not np.ndarray and device_of(values) == "cpu":
        if np.ma.is_masked(values):
            raise TypeError("Expected a plain array, got a masked one. Use its filled(np.nan).")
        may_be_mixed = isinstance(values, list | tuple) or is_pandas(values)
        values = exact_array(values) if may_be_mixed else np.asarray(values)
    if values.ndim == 0:
        # NumPy wraps an object that it cannot convert in an array with no axes.
        if hasattr(values.item(), "__dask_graph__"):
            raise TypeError("Expected an array in memory, got a lazy one. Compute it first.")
        if is_scipy_sparse(values.item()):
            raise TypeError(
                "Expected a dense array, got a sparse one. Use its toarray(), or CSR.from_scipy."
            )
        raise ValueError(f"Expected an array with at least one axis, got the scalar {values}.")
    return values.astype(checked_dtype(values.dtype), copy=False)
