"""`Part`, the description of one stored partition, and its JSON form.

Parsing checks every field, because the sizes in a part decide what is allocated and what kernels
index. ``docs/format.md`` specifies the JSON.
"""

from __future__ import annotations

import functools
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrag.arrays import FixedRange, KaldiCodec, Schema
from distrag.arrays.core.schema import named_dtype
from distrag.kernels.csr import index_type
from distrag.store import codecs, limits
from distrag.store.codecs import Codec
from distrag.store.stored_array import StoredArray

MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""The exceptions that the `from_json` methods raise for JSON of the wrong form."""

PATH_IN_PARTS = re.compile(r"parts/[\w-]+/\w+", re.ASCII)


@dataclass(frozen=True)
class Part:
    """One stored partition: its sizes, its codec, and references to its arrays.

    A table's part has no values. It has the attributes, and a further part for each column. Each
    array is named by its own path, so parts of several versions may share some.
    """

    sizes: tuple[int, ...]
    """The number of rows, and then the total number of items on each ragged axis."""
    values: StoredArray | None
    """The values or, with a lossy codec, their encoded form (the *codes*)."""
    row_splits: tuple[StoredArray, ...]
    row_attrs: Mapping[str, StoredArray]
    codec: Codec = None
    code_splits: StoredArray | None = None
    """With Kaldi's codec, the offset in `values` of each innermost list's compressed matrix."""
    clamped: int = 0
    """The number of values that were outside the codec's range."""
    indices: StoredArray | None = None
    """For a sparse matrix, the column of each value."""
    width: int | None = None
    """For a sparse matrix, the number of columns. It is copied from the schema."""
    fields: Mapping[str, Part] = field(default_factory=dict)
    """For a table, the part of each column."""

    @property
    def columns(self) -> Mapping[str, Part]:
        """A table's `fields`. Any other part is its own column, whose name is the empty string."""
        return self.fields or {"": self}

    @property
    def arrays(self) -> list[StoredArray]:
        """All of the part's arrays."""
        own = self.values, self.indices, self.code_splits, *self.row_splits
        of_fields = (array for column in self.fields.values() for array in column.arrays)
        return [*filter(None, own), *of_fields, *self.row_attrs.values()]

    def to_json(self) -> dict[str, Any]:
        """Return the part's entry in a manifest or a receipt."""
        attrs = {name: array.to_json() for name, array in self.row_attrs.items()}
        if not self.fields:
            return self._values_to_json() | {"row_attrs": attrs}
        columns = {name: column._values_to_json() for name, column in self.fields.items()}
        return {"sizes": self.sizes, "columns": columns, "row_attrs": attrs}

    def _values_to_json(self) -> dict[str, Any]:
        splits = {f"row_splits_{axis}": layer for axis, layer in enumerate(self.row_splits, 1)}
        arrays = {"values": self.values, "indices": self.indices, **splits}
        arrays["code_splits"] = self.code_splits
        return {
            "sizes": self.sizes,
            "codec": codecs.to_json(self.codec),
            "clamped": self.clamped,
            "arrays": {role: array.to_json() for role, array in arrays.items() if array},
        }

    @classmethod
    def from_json(cls, entry: Any, schema: Schema) -> Part:
        """Parse a part's entry, and check each array's dtype and shape against the schema."""
        sizes = tuple(map(as_count, entry["sizes"]))
        if len(sizes) != schema.ragged_axes + 1:
            raise ValueError(f"the sizes {sizes} do not fit {schema}")
        limits.check_part(sizes, schema)
        attrs = {
            name: array_from_json(entry["row_attrs"][name], dtype, sizes[:1])
            for name, dtype in schema.row_attrs
        }
        if schema.fields:
            fields = {name: cls.from_json(entry["columns"][name], s) for name, s in schema.fields}
            if any(column.sizes[0] != sizes[0] for column in fields.values()):
                raise ValueError(f"a column that does not have the table's {sizes[0]} rows")
            return cls(sizes, None, (), attrs, fields=fields)

        codec, arrays = codecs.from_json(entry["codec"]), entry["arrays"]
        if codecs.decoded_schema(codec, schema) != schema:
            raise ValueError(f"the codec {codec} does not fit {schema}")
        dtype = codec.dtype if isinstance(codec, FixedRange) else schema.dtype
        shape, code_splits, indices = (sizes[-1], *schema.dense_shape), None, None
        if isinstance(codec, KaldiCodec):
            dtype, shape = np.dtype(np.uint8), (as_count(arrays["values"]["shape"][0]),)
            code_splits = array_from_json(arrays["code_splits"], "int64", (sizes[-2] + 1,))
        if schema.columns is not None:
            index_name = _name_of(index_type(schema.columns))
            indices = array_from_json(arrays["indices"], index_name, sizes[1:])
        splits = tuple(
            array_from_json(arrays[f"row_splits_{axis}"], "int64", (size + 1,))
            for axis, size in enumerate(sizes[:-1], 1)
        )
        values = array_from_json(arrays["values"], _name_of(dtype), shape)
        clamped = as_count(entry.get("clamped", 0))
        return cls(
            sizes, values, splits, attrs, codec, code_splits, clamped, indices, schema.columns
        )


def total_sizes(parts: Iterable[Part]) -> tuple[int, ...]:
    """Return the sum of the parts' `sizes` on each axis, or an empty tuple for no parts."""
    return tuple(map(sum, zip(*(part.sizes for part in parts), strict=True)))


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    # NumPy recomputes `dtype.name` on every access, which slows the parsing of a long manifest.
    return dtype.name


def attr_type(name: str) -> str:
    """Return the name of a dtype, if attributes may have that dtype."""
    if named_dtype(name).kind not in "biufUMm":
        raise ValueError(f"an attribute of type {name}")
    return name


def array_from_json(entry: Any, dtype: str, shape: tuple[int, ...]) -> StoredArray:
    """Parse a reference to an array, which must have this dtype and shape and be in ``parts/``."""
    if entry["dtype"] != dtype or tuple(map(as_count, entry["shape"])) != shape:
        raise ValueError(f"expected {dtype} of shape {shape}, got {reprlib.repr(entry)}")
    zstd = of_type(bool, entry.get("zstd", False))
    size = as_count(entry.get("size", 0), 2 * limits.MAX_BYTES_IN_AN_ARRAY)
    array = StoredArray(entry["path"], dtype, shape, entry["chunk_rows"], zstd, size)
    if not PATH_IN_PARTS.fullmatch(array.path):
        raise ValueError(f"the path {array.path!r}, which is not among the store's parts")
    if not as_count(array.chunk_rows, max(shape[0], 1)):
        raise ValueError(f"chunks of no rows in {array}")
    limits.require_at_most(limits.MAX_CHUNKS_IN_AN_ARRAY, array.chunk_count, "chunks in an array")
    return array


def of_type(kind: Any, value: Any) -> Any:
    """Return a JSON value, or raise a TypeError unless it has a type."""
    if not isinstance(value, kind):
        raise TypeError(f"the value {reprlib.repr(value)} has the wrong type")
    return value


def as_count(value: Any, limit: int = limits.MAX_BYTES_IN_AN_ARRAY) -> int:
    """Return a JSON value, or raise a ValueError unless it is an integer from 0 to `limit`."""
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError(f"the size {value!r} is not an integer from 0 to {limit:,}")
    return value
