"""What every in-memory container is: values, their rows' structure, and attributes of the rows."""

from __future__ import annotations

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from distrag.arrays.schema import Schema, dtype_name
from distrag.arrays.shape import RaggedShape
from distrag.device import (
    Array,
    Device,
    device_of,
    namespace,
    to_device,
    to_host,
    using_device_of,
)


class Chunk:
    """A run of rows on one device. Each partition of a collection is a chunk."""

    __slots__ = ("_row_attrs", "_shape", "_values")

    _values: Array
    _shape: RaggedShape
    _row_attrs: dict[str, NDArray[Any]]

    @classmethod
    def _unchecked(
        cls, values: Array, shape: RaggedShape, row_attrs: Mapping[str, NDArray[Any]]
    ) -> Self:
        chunk = cls.__new__(cls)
        chunk._values, chunk._shape, chunk._row_attrs = values, shape, dict(row_attrs)
        return chunk

    @property
    def values(self) -> Array:
        """All rows' values, end to end, with the dense axes last."""
        return self._values

    @property
    def ragged_shape(self) -> RaggedShape:
        """The row splits."""
        return self._shape

    @property
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """Names, each with one value per row. They are always on the host."""
        return MappingProxyType(self._row_attrs)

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
        return Schema(self.dtype, len(self._shape.layers), self._values.shape[1:], tuple(attrs))

    @property
    def shape(self) -> tuple[int | None, ...]:
        """The size of each axis, with None for a ragged one."""
        return self.schema.shape(len(self))

    @property
    def ndim(self) -> int:
        """The number of axes, dense ones included."""
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The size of the values, row splits and attributes."""
        arrays = (self._values, *self._shape.layers, *self._row_attrs.values())
        return sum(int(array.nbytes) for array in arrays)

    def __len__(self) -> int:
        return len(self._shape)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.schema.describe(len(self))}, device={self.device}>"

    def to(self, device: str) -> Self:
        """Return the rows on ``"cpu"`` or ``"cuda"``, copying only if they are elsewhere."""
        values = to_device(self._values, device)
        return self._unchecked(values, self._shape.to(device), self._row_attrs)

    def astype(self, dtype: DTypeLike) -> Self:
        """Return a copy with the values converted as NumPy converts them."""
        with using_device_of(self._values):
            return self._with_values(self._values.astype(checked_dtype(np.dtype(dtype))))

    def _with_values(self, values: Array) -> Self:
        return self._unchecked(values, self._shape, self._row_attrs)

    def _rows(self, rows: range) -> Self:
        """Return rows that are known to exist. Consecutive ones share their values with self."""
        with using_device_of(self._values):
            picked: Any
            if rows.step == 1 or not rows:
                picked = slice(rows.start, rows.stop) if rows else slice(0, 0)
                shape, owned = self._shape._slice(picked.start, picked.stop)
            else:
                picked = np.arange(rows.start, rows.stop, rows.step)
                shape, owned = self._shape._take(namespace(self._values).asarray(picked))
            attrs = {name: attr[picked] for name, attr in self._row_attrs.items()}
            return self._unchecked(self._values[owned], shape, attrs)


class Dense(Chunk):
    """A partition of a `DenseCollection`. Users see only its values, as a plain array."""

    __slots__ = ()

    def __init__(self, values: Array, *, row_attrs: Mapping[str, ArrayLike] | None = None) -> None:
        self._values = checked_values(values)
        self._shape = RaggedShape._unchecked((), len(self._values))
        self._row_attrs = checked_row_attrs(row_attrs, len(self._values))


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
    if np.ma.is_masked(values):
        raise TypeError("Expected a plain array, got a masked one. Use its filled(np.nan).")
    if device_of(values) == "cpu":
        values = np.asarray(values)
    if values.ndim == 0:
        raise ValueError(f"Expected an array with at least one axis, got the scalar {values}.")
    return values.astype(checked_dtype(values.dtype), copy=False)


def checked_row_attrs(
    row_attrs: Mapping[str, ArrayLike] | None, rows: int
) -> dict[str, NDArray[Any]]:
    """Return the attributes as 1-D NumPy arrays with one value for each of `rows`."""
    checked = {}
    for name, given in (row_attrs or {}).items():
        if not isinstance(name, str):
            raise TypeError(f"Expected row_attrs to have strings as names, got {name!r}.")
        attr = to_host(given)
        if attr.shape != (rows,):
            raise ValueError(
                f"Expected row_attrs[{name!r}] to have one value per row, shape ({rows},), "
                f"got shape {attr.shape}."
            )
        if attr.dtype.kind in "OT" and all(isinstance(value, str) for value in attr):
            attr = np.array(attr.tolist(), dtype=str)
        if attr.dtype.kind not in "biufUMm" or attr.dtype.type is np.longdouble:
            raise TypeError(
                f"Expected row_attrs[{name!r}] to be all strings, numbers, booleans or times, got "
                f"dtype {attr.dtype}. Decode bytes, and replace None, first."
            )
        checked[name] = attr.astype(attr.dtype.newbyteorder("="), copy=False)
    return checked
