"""What one version of a store consists of, and its form in JSON."""

from __future__ import annotations

import datetime
import functools
import re
import reprlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from distrag.arrays import FixedRange, KaldiCodec, Schema
from distrag.arrays.core.chunk import checked_dtype
from distrag.arrays.core.schema import named_dtype
from distrag.arrays.steps.sparse.construction import MAX_COLUMNS
from distrag.kernels.csr import index_type
from distrag.store import codecs, limits
from distrag.store.codecs import Codec
from distrag.store.errors import NewerFormatError
from distrag.store.stored_array import StoredArray

FORMAT_VERSION = 1

EMPTY = "empty"
"""The mode of a tombstone that only takes up a number, in a store that has no version yet."""

MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""What the parsers here raise for content that has the wrong form."""

_ARRAY_PATH = re.compile(r"parts/[\w-]+/\w+", re.ASCII)


@dataclass(frozen=True)
class Part:
    """One stored partition."""

    sizes: tuple[int, ...]
    """The number of items on axis 0 and on each ragged axis."""
    values: StoredArray
    """Under a lossy codec, the codes."""
    row_splits: tuple[StoredArray, ...]
    row_attrs: Mapping[str, StoredArray]
    codec: Codec = None
    code_splits: StoredArray | None = None
    """Where the codes of each innermost list start, if there is not one code for each value."""
    clamped: int = 0
    indices: StoredArray | None = None
    columns: int | None = None
    """The schema's, for a sparse matrix."""

    @property
    def arrays(self) -> list[StoredArray]:
        """All that it refers to."""
        arrays = self.values, self.indices, self.code_splits, *self.row_splits
        return [*filter(None, arrays), *self.row_attrs.values()]

    def to_json(self) -> dict[str, Any]:
        """Return the part's entry in a manifest or a receipt."""
        splits = {f"row_splits_{axis}": layer for axis, layer in enumerate(self.row_splits, 1)}
        arrays = {"values": self.values, "indices": self.indices, **splits}
        arrays["code_splits"] = self.code_splits
        return {
            "sizes": self.sizes,
            "codec": codecs.to_json(self.codec),
            "clamped": self.clamped,
            "arrays": {role: dict(vars(array)) for role, array in arrays.items() if array},
            "row_attrs": {name: dict(vars(array)) for name, array in self.row_attrs.items()},
        }

    @classmethod
    def from_json(cls, entry: Any, schema: Schema) -> Part:
        """Parse an entry, holding each of its arrays to the schema and the sizes."""
        codec, arrays = codecs.from_json(entry["codec"]), entry["arrays"]
        sizes = tuple(map(_count, entry["sizes"]))
        if len(sizes) != schema.ragged_axes + 1 or codecs.stored_schema(codec, schema) != schema:
            raise ValueError(f"sizes {sizes} and the codec {codec} for {schema}")
        limits.check_part(sizes, schema)
        dtype = codec.dtype if isinstance(codec, FixedRange) else schema.dtype
        shape, code_splits = (sizes[-1], *schema.dense_shape), None
        if isinstance(codec, KaldiCodec):
            dtype, shape = np.dtype(np.uint8), (_count(arrays["values"]["shape"][0]),)
            code_splits = _array(arrays["code_splits"], "int64", (sizes[-2] + 1,))
        indices = None
        if schema.columns is not None:
            indices = _array(arrays["indices"], _name_of(index_type(schema.columns)), sizes[1:])
        return cls(
            sizes,
            _array(arrays["values"], _name_of(dtype), shape),
            tuple(
                _array(arrays[f"row_splits_{axis}"], "int64", (size + 1,))
                for axis, size in enumerate(sizes[:-1], 1)
            ),
            {
                name: _array(entry["row_attrs"][name], dtype, sizes[:1])
                for name, dtype in schema.row_attrs
            },
            codec,
            code_splits,
            _count(entry.get("clamped", 0)),
            indices,
            schema.columns,
        )


@dataclass(frozen=True)
class Header:
    """How a version came about. This much of a manifest stays in its tombstone."""

    version: int
    write: str
    """The random id of the write that published it."""
    mode: str
    token: str
    published: datetime.datetime | None
    name: str | None = field(default=None, kw_only=True)
    """What the write was given as `resume`, if that was a name."""
    appended: tuple[int, ...] = field(default=(), kw_only=True)
    """For an append: its first row, and then its number of items on each axis."""
    made_from: tuple[int, ...] = field(default=(), kw_only=True)
    """For a rewrite: the versions of this store that its rows are made from."""
    is_expired: bool = field(default=False, kw_only=True)

    def settles(self, token: str, resume: bool | str) -> bool:
        """Tell whether a write with this token and `resume` has nothing left to do."""
        if isinstance(resume, str):
            return self.name == resume
        return resume and self.name is None and self.token == token

    def to_json(self) -> dict[str, Any]:
        """Return the content."""
        return {
            "format": FORMAT_VERSION,
            "version": self.version,
            "write": self.write,
            "mode": self.mode,
            "token": self.token,
            "name": self.name,
            "published": self.published and self.published.isoformat(),
            "appended": self.appended,
            "made_from": self.made_from,
        }

    def tombstone(self) -> dict[str, Any]:
        """Return what takes the manifest's place when it expires."""
        return Header.to_json(self) | {"expired": True}

    @classmethod
    def from_json(cls, content: Any) -> Header:
        """Parse a manifest or a tombstone."""
        if content["format"] != FORMAT_VERSION:
            raise NewerFormatError(f"format version {content['format']}")
        texts = str(content["write"]), str(content["mode"]), str(content.get("token", ""))
        time = datetime.datetime.fromisoformat(text) if (text := content.get("published")) else None
        return Header(
            _count(content["version"]),
            *texts,
            time,
            name=_of_type(str | None, content.get("name")),
            appended=tuple(map(_count, content.get("appended", ()))),
            made_from=tuple(map(_count, content.get("made_from", ()))),
            is_expired=_of_type(bool, content.get("expired", False)),
        )


@dataclass(frozen=True)
class Manifest(Header):
    """One version of a store."""

    schema: Schema
    parts: tuple[Part, ...]
    col_attrs: Mapping[str, StoredArray]

    def to_json(self) -> dict[str, Any]:
        """Return the content."""
        return super().to_json() | {
            "schema": _schema_to_json(self.schema),
            "col_attrs": {name: dict(vars(array)) for name, array in self.col_attrs.items()},
            "parts": [part.to_json() for part in self.parts],
        }

    @classmethod
    def from_json(cls, content: Any) -> Manifest:
        """Parse a manifest."""
        own = Header.from_json(content)
        limits.check_partitions(len(_of_type(list, content["parts"])))
        schema = _schema_from_json(content["schema"])
        if content["col_attrs"] and schema.columns is None:
            raise NewerFormatError(f"column attributes for the kind {schema.kind!r}")
        parts = tuple(Part.from_json(entry, schema) for entry in content["parts"])
        col_attrs = {
            name: _array(entry, _attr_type(entry["dtype"]), (schema.columns or 0,))
            for name, entry in content["col_attrs"].items()
        }
        return cls(**vars(own), schema=schema, parts=parts, col_attrs=col_attrs)


def total_sizes(parts: Iterable[Part]) -> tuple[int, ...]:
    """Return the number of items on each axis, or nothing for no parts."""
    return tuple(map(sum, zip(*(part.sizes for part in parts), strict=True)))


def now() -> datetime.datetime:
    """Return the time as the store notes it, for people alone."""
    return datetime.datetime.now(datetime.UTC).replace(microsecond=0)


def _schema_to_json(schema: Schema) -> dict[str, Any]:
    return {
        "kind": schema.kind,
        "dtype": schema.dtype.name,
        "ragged_axes": schema.ragged_axes,
        "dense_shape": schema.dense_shape,
        "row_attrs": dict(schema.row_attrs),
    } | ({} if schema.columns is None else {"columns": schema.columns})


def _schema_from_json(content: Any) -> Schema:
    schema = Schema(
        checked_dtype(np.dtype(content["dtype"])),
        _count(content["ragged_axes"]),
        tuple(map(_count, content["dense_shape"])),
        tuple(sorted((name, _attr_type(dtype)) for name, dtype in content["row_attrs"].items())),
        _count(content["columns"], MAX_COLUMNS) if content["kind"] == "csr" else None,
    )
    if content["kind"] != schema.kind:
        raise NewerFormatError(f"the kind {content['kind']!r}")
    limits.check_schema(schema)
    is_matrix = (
        schema.ragged_axes == 1 and not schema.dense_shape and schema.dtype.char not in "eFD"
    )
    if schema.columns is not None and not is_matrix:
        raise ValueError(f"a sparse matrix with {schema}")
    return schema


@functools.cache
def _name_of(dtype: np.dtype[Any]) -> str:
    # NumPy works the name out anew each time, which is slow enough to show in a long manifest.
    return dtype.name


def _attr_type(name: str) -> str:
    if named_dtype(name).kind not in "biufUMm":
        raise ValueError(f"an attribute of type {name}")
    return name


def _array(entry: Any, dtype: str, shape: tuple[int, ...]) -> StoredArray:
    if entry["dtype"] != dtype or tuple(map(_count, entry["shape"])) != shape:
        raise ValueError(f"{reprlib.repr(entry)}, where {dtype} of shape {shape} belongs")
    zstd = _of_type(bool, entry.get("zstd", False))
    array = StoredArray(entry["path"], dtype, shape, entry["chunk_rows"], zstd)
    if not _ARRAY_PATH.fullmatch(array.path):
        raise ValueError(f"the path {array.path!r}, which is not among the store's parts")
    if not _count(array.chunk_rows, max(shape[0], 1)):
        raise ValueError(f"the chunks of {array}")
    limits.require_at_most(limits.MAX_CHUNKS_IN_AN_ARRAY, array.chunk_count, "chunks in an array")
    return array


def _of_type(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"{reprlib.repr(value)} in a place for another type")
    return value


def _count(value: Any, most: int = limits.MAX_BYTES_IN_AN_ARRAY) -> int:
    if type(value) is not int or not 0 <= value <= most:
        raise ValueError(f"the size {value!r}")
    return value
