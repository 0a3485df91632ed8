"""What every in-memory container is: values, their rows' structure, and attributes of the rows."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from distrag.arrays.core import html
from distrag.arrays.core.attr_values import checked_attrs
from distrag.arrays.core.attrs import Attrs
from distrag.arrays.core.col_attrs import ColAttrs
from distrag.arrays.core.exact_integers import exact_array
from distrag.arrays.core.pandas_input import is_pandas
from distrag.arrays.core.schema import Schema, dtype_name, named_dtype
from distrag.arrays.core.shape import RaggedShape
from distrag.device import (
    Array,
    Device,
    device_of,
    namespace,
    to_device,
    to_host,
    using_device_of,
)
from distrag.kernels.gather import Runs

RowAttrs: TypeAlias = Mapping[str, NDArray[Any]]

_ROWS_IN_A_PREVIEW = 5
_NO_ATTRS = Attrs({})

KINDS: dict[str, type[Chunk]] = {}


class Chunk:
    """A run of rows on one device. Each partition of a collection is a chunk."""

    __slots__ = ("_row_attrs", "_shape", "_values")

    _values: Array
    _shape: RaggedShape
    _row_attrs: dict[str, NDArray[Any]]

    def __init_subclass__(cls, kind: str | None = None) -> None:
        if kind is not None:
            KINDS[kind] = cls

    @classmethod
    def _unchecked(cls, values: Array, shape: RaggedShape, row_attrs: RowAttrs) -> Self:
        chunk = cls.__new__(cls)
        chunk._values, chunk._shape, chunk._row_attrs = values, shape, dict(row_attrs)
        return chunk

    @classmethod
    def _from_arrays(
        cls, schema: Schema, items: Sequence[Array], shape: RaggedShape, row_attrs: RowAttrs
    ) -> Chunk:
        return cls._unchecked(items[0], shape, row_attrs)

    @property
    def _item_arrays(self) -> tuple[Array, ...]:
        """The arrays with one entry for each innermost item: the values, and a CSR's indices."""
        return (self._values,)

    def _with_col_attrs(self, col_attrs: ColAttrs) -> Self:
        """Return the chunk with other column attributes. Only a sparse chunk has any."""
        return self

    @property
    def values(self) -> Array:
        """All rows' values, end to end, with the dense axes last."""
        return self._values

    @property
    def ragged_shape(self) -> RaggedShape:
        """The row splits."""
        return self._shape

    @property
    def ragged_axes(self) -> int:
        """The number of ragged axes."""
        return len(self._shape.layers)

    @property
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """Names, each with one value per row. They are on the host, and read-only."""
        return Attrs(self._row_attrs) if self._row_attrs else _NO_ATTRS

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the values."""
        dtype: np.dtype[Any] = self._values.dtype
        return dtype

    @property
    def device(self) -> Device:
        """``"cpu"`` or ``"cuda"``."""
        return device_of(self._values)

    @property
    def schema(self) -> Schema:
        """The type, axes and attributes, without the sizes."""
        attrs = sorted((name, dtype_name(attr.dtype)) for name, attr in self._row_attrs.items())
        return Schema(self.dtype, self.ragged_axes, self._values.shape[1:], tuple(attrs))

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for a ragged one."""
        return self._shape.sizes[:1] + (None,) * len(self._shape.layers) + self._values.shape[1:]  # type: ignore[no-any-return]

    @property
    def ndim(self) -> int:
        """The number of axes, dense ones included."""
        return self.ragged_axes + int(self._values.ndim)

    @property
    def nbytes(self) -> int:
        """The size of the values, row splits and attributes."""
        arrays = (self._values, *self._shape.layers, *self._row_attrs.values())
        return sum(int(array.nbytes) for array in arrays)

    def __len__(self) -> int:
        return self._shape.sizes[0]

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.schema.describe(len(self))}, device={self.device}>"

    def _repr_html_(self) -> str:
        facts = {"device": self.device, "size": f"{self.nbytes:,} bytes"}
        first = self._rows(range(min(len(self), _ROWS_IN_A_PREVIEW)))
        columns: list[tuple[str, Any]] = [("row", range(len(first))), *first.row_attrs.items()]
        if self.ragged_axes:
            columns.append(("length", first.ragged_shape.lengths().tolist()))
        return html.summary(type(self).__name__, self.schema, len(self), facts) + html.table(
            columns
        )

    def to(self, device: str) -> Self:
        """Return the rows on ``"cpu"`` or ``"cuda"``, copying only if they are elsewhere."""
        shape = self._shape.to(device)
        return self._remade(lambda array: to_device(array, device), shape, self._row_attrs)

    def _remade(
        self, pick: Callable[[Array], Array], shape: RaggedShape, row_attrs: RowAttrs
    ) -> Self:
        """Return a chunk of this kind with ``pick(array)`` for each array of innermost items."""
        return self._unchecked(pick(self._values), shape, row_attrs)

    def _labelled(self, row_attrs: RowAttrs) -> Self:
        """Return the same rows with other attributes."""
        return self._remade(lambda array: array, self._shape, row_attrs)

    def _like(self, values: Array, layers: Sequence[Array] | None = None) -> Chunk:
        """Return the same rows and attributes with other values, and perhaps other lists."""
        if layers is None or layers is self._shape.layers:
            return self._unchecked(values, self._shape, self._row_attrs)
        return assemble(values, layers, self._row_attrs)

    def _value_splits(self, axis: int = 0) -> Array:
        """Return where each item on `axis` starts among the values."""
        if axis == self.ragged_axes - 1:
            return self._shape.layers[axis]
        with using_device_of(self._values):
            if axis == self.ragged_axes:
                return namespace(self._values).arange(len(self._values) + 1)
            splits = self._shape.layers[axis]
            for layer in self._shape.layers[axis + 1 :]:
                splits = layer.take(splits)
            return splits

    def _items(self, axis: int, runs: Runs) -> tuple[Array, list[Array]]:
        """Return the values and the layers under some items on `axis`."""
        layers, values = self._shape._below(axis, runs)
        return values.gather(self._values), layers

    def _attrs_of(self, rows: Array) -> dict[str, NDArray[Any]]:
        """Return the attributes of some rows. Those of row -1 are zero, or empty text."""
        if not self._row_attrs:
            return {}
        rows, attrs = to_host(rows), self._row_attrs
        if (rows < 0).any():
            attrs = {name: np.append(attr, np.zeros(1, attr.dtype)) for name, attr in attrs.items()}
        return {name: attr[rows] for name, attr in attrs.items()}

    def _take_rows(self, rows: Array) -> Self:
        """Return a copy of rows that are known to exist."""
        with using_device_of(self._values):
            layers, items = self._shape._below(0, Runs.single(to_device(rows, self.device)))
            return self._gathered(items, layers, self._attrs_of(rows))

    def _gathered(self, items: Runs, layers: Sequence[Array], row_attrs: RowAttrs) -> Self:
        """Return a copy of some innermost items, in new lists."""
        return self._remade(items.gather, RaggedShape._unchecked(layers, items.size), row_attrs)

    def _rows(self, rows: range) -> Self:
        """Return rows that are known to exist. Consecutive ones share their values with self."""
        if len(rows) > 1 and rows.step != 1:
            return self._take_rows(np.arange(rows.start, rows.stop, rows.step))
        picked = slice(rows[0], rows[-1] + 1) if rows else slice(0, 0)
        with using_device_of(self._values):
            shape, owned = self._shape._slice(picked.start, picked.stop)
        attrs = {name: attr[picked] for name, attr in self._row_attrs.items()}
        return self._remade(lambda array: array[owned], shape, attrs)


class Dense(Chunk, kind="dense"):
    """A partition of a `DenseCollection`. Users see only its values, as a plain array."""

    __slots__ = ()

    def __init__(self, values: Array, *, row_attrs: Mapping[str, ArrayLike] | None = None) -> None:
        self._values = checked_values(values)
        self._shape = RaggedShape._unchecked((), len(self._values))
        self._row_attrs = checked_attrs(row_attrs, len(self._values))


def assemble(values: Array, layers: Sequence[Array], row_attrs: RowAttrs) -> Chunk:
    """Make a chunk of parts that are known to fit together."""
    shape = RaggedShape._unchecked(layers, len(values))
    return KINDS["ragged" if layers else "dense"]._unchecked(values, shape, row_attrs)


def assemble_as(
    schema: Schema, items: Sequence[Array], layers: Sequence[Array], row_attrs: RowAttrs
) -> Chunk:
    """Make a chunk of the schema's kind. `items` are the arrays that `_item_arrays` lists."""
    shape = RaggedShape._unchecked(layers, len(items[0]))
    return KINDS[schema.kind]._from_arrays(schema, items, shape, row_attrs)


def empty_chunk(schema: Schema) -> Chunk:
    """Make a chunk with no rows, on the host."""
    items = [np.empty((0, *schema.dense_shape), dtype) for dtype in schema.item_dtypes]
    attrs = {name: np.empty(0, named_dtype(dtype)) for name, dtype in schema.row_attrs}
    return assemble_as(schema, items, [np.zeros(1, np.int64)] * schema.ragged_axes, attrs)


def public_form(chunk: Chunk) -> Any:
    """Return what users see of a chunk: a dense one is a plain array."""
    return chunk.values if isinstance(chunk, Dense) else chunk


def checked_dtype(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """Return `dtype` in native byte order, if it can hold values."""
    if dtype.kind not in "biufc" or dtype.type in (np.longdouble, np.clongdouble):
        raise TypeError(
            f"Expected values that are booleans or numbers of up to 64 bits, got dtype {dtype}. "
            "Text belongs in row_attrs, and rows of unequal length go through Ragged.from_rows."
        )
    return dtype.newbyteorder("=")


def checked_values(values: Any) -> Array:
    """Return `values` as a NumPy or CuPy array of numbers with at least one axis."""
    if type(values) is not np.ndarray and device_of(values) == "cpu":
        if np.ma.is_masked(values):
            raise TypeError("Expected a plain array, got a masked one. Use its filled(np.nan).")
        may_be_mixed = isinstance(values, list | tuple) or is_pandas(values)
        values = exact_array(values) if may_be_mixed else np.asarray(values)
    if values.ndim == 0:
        if hasattr(values.item(), "__dask_graph__"):
            raise TypeError("Expected an array in memory, got a lazy one. Compute it first.")
        if hasattr(values.item(), "asformat"):
            raise TypeError(
                "Expected a dense array, got a sparse one. Use its toarray(), or CSR.from_scipy."
            )
        raise ValueError(f"Expected an array with at least one axis, got the scalar {values}.")
    return values.astype(checked_dtype(values.dtype), copy=False)
