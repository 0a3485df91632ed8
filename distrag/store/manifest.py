"""The manifest, which lists the schema and the parts of one version, and its JSON form.

Parsing checks every field, because the sizes in a manifest decide what is allocated and what
kernels index. ``docs/format.md`` specifies the JSON.
"""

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
"""The mode of a placeholder: a tombstone with which a vacuum takes a number in an empty store."""

MALFORMED = (AttributeError, LookupError, OverflowError, TypeError, ValueError)
"""The exceptions that the `from_json` methods raise for JSON of the wrong form."""

_ARRAY_PATH = re.compile(r"parts/[\w-]+/\w+", re.ASCII)


@dataclass(frozen=True)
class Part:
    """One stored partition: its sizes, its codec, and references to its arrays."""

    sizes: tuple[int, ...]
    """The number of rows, and then the total number of items on each ragged axis."""
    values: StoredArray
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
    columns: int | None = None
    """For a sparse matrix, the number of columns. It is copied from the schema."""

    @property
    def arrays(self) -> list[StoredArray]:
        """All of the part's arrays."""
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
        """Parse a part's entry, and check each array's dtype and shape against the schema."""
        codec, arrays = codecs.from_json(entry["codec"]), entry["arrays"]
        sizes = tuple(map(_count, entry["sizes"]))
        if len(sizes) != schema.ragged_axes + 1 or codecs.stored_schema(codec, schema) != schema:
            raise ValueError(f"the sizes {sizes} or the codec {codec} do not fit {schema}")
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
    """The fields of a manifest that say which write published the version.

    When a vacuum expires a version, it replaces the manifest by a *tombstone*, which has only these
    fields. So a resumed write can still tell that it has been published.
    """

    version: int
    write: str
    """The random id of the write that published it."""
    mode: str
    token: str
    """A hash of that write's input, steps, partitioning, mode and codec."""
    published: datetime.datetime | None
    name: str | None = field(default=None, kw_only=True)
    """The name that the user gave the write, as in ``resume="batch-17"``."""
    appended: tuple[int, ...] = field(default=(), kw_only=True)
    """For an append: the number of its first row, followed by the `total_sizes` of its parts."""
    made_from: tuple[int, ...] = field(default=(), kw_only=True)
    """In the mode ``"w"``: the versions of this same store that the rows were computed from."""
    is_expired: bool = field(default=False, kw_only=True)

    def is_same_write(self, token: str, resume: bool | str) -> bool:
        """Return whether this version is the result of a write with this token and ``resume``.

        A named write is recognised by its name alone, and one with ``resume=True`` by its token.
        One with ``resume=False`` is always a new write.
        """
        if isinstance(resume, str):
            return self.name == resume
        return resume and self.name is None and self.token == token

    def with_contents(
        self, schema: Schema, parts: tuple[Part, ...], col_attrs: Mapping[str, StoredArray]
    ) -> Manifest:
        """Return the manifest that has this header."""
        return Manifest(**vars(self), schema=schema, parts=parts, col_attrs=col_attrs)

    def to_json(self) -> dict[str, Any]:
        """Return the header's fields as JSON."""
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
        """Return the JSON that replaces the manifest when the version expires."""
        return Header.to_json(self) | {"expired": True}

    @classmethod
    def from_json(cls, content: Any) -> Header:
        """Parse the header of a manifest or a tombstone."""
        if content["format"] != FORMAT_VERSION:
            raise NewerFormatError(f"format version {content['format']}")
        time = datetime.datetime.fromisoformat(text) if (text := content.get("published")) else None
        return Header(
            _count(content["version"]),
            str(content["write"]),
            str(content["mode"]),
            str(content.get("token", "")),
            time,
            name=_of_type(str | None, content.get("name")),
            appended=tuple(map(_count, content.get("appended", ()))),
            made_from=tuple(map(_count, content.get("made_from", ()))),
            is_expired=_of_type(bool, content.get("expired", False)),
        )


@dataclass(frozen=True)
class Manifest(Header):
    """One version of a store: a header, the schema, and the parts in the order of their rows."""

    schema: Schema
    parts: tuple[Part, ...]
    col_attrs: Mapping[str, StoredArray]

    def to_json(self) -> dict[str, Any]:
        """Return the manifest as JSON."""
        return super().to_json() | {
            "schema": _schema_to_json(self.schema),
            "col_attrs": {name: dict(vars(array)) for name, array in self.col_attrs.items()},
            "parts": [part.to_json() for part in self.parts],
        }

    @classmethod
    def from_json(cls, content: Any) -> Manifest:
        """Parse and use up a manifest's JSON. Raises `NewerFormatError`, or one of `MALFORMED`."""
        header = Header.from_json(content)
        limits.check_partitions(len(_of_type(list, content["parts"])))
        schema = _schema_from_json(content["schema"])
        if content["col_attrs"] and schema.columns is None:
            raise NewerFormatError(f"column attributes for the kind {schema.kind!r}")
        # Freeing each entry once it is parsed spares many passes of the garbage collector.
        entries = content.pop("parts")
        entries.reverse()
        parts = tuple(Part.from_json(entries.pop(), schema) for _ in range(len(entries)))
        col_attrs = {
            name: _array(entry, _attr_type(entry["dtype"]), (schema.columns or 0,))
            for name, entry in content["col_attrs"].items()
        }
        return header.with_contents(schema, parts, col_attrs)


def total_sizes(parts: Iterable[Part]) -> tuple[int, ...]:
    """Return the sum of the parts' `sizes` on each axis, or an empty tuple for no parts."""
    return tuple(map(sum, zip(*(part.sizes for part in parts), strict=True)))


def now() -> datetime.datetime:
    """Return the time to the second. It is stored for users to read, and decides nothing."""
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
    # NumPy recomputes `dtype.name` on every access, which slows the parsing of a long manifest.
    return dtype.name


def _attr_type(name: str) -> str:
    """Return the name of a dtype, if attributes may have that dtype."""
    if named_dtype(name).kind not in "biufUMm":
        raise ValueError(f"an attribute of type {name}")
    return name


def _array(entry: Any, dtype: str, shape: tuple[int, ...]) -> StoredArray:
    """Parse a reference to an array, which must have this dtype and shape and be in ``parts/``."""
    if entry["dtype"] != dtype or tuple(map(_count, entry["shape"])) != shape:
        raise ValueError(f"expected {dtype} of shape {shape}, got {reprlib.repr(entry)}")
    zstd = _of_type(bool, entry.get("zstd", False))
    array = StoredArray(entry["path"], dtype, shape, entry["chunk_rows"], zstd)
    if not _ARRAY_PATH.fullmatch(array.path):
        raise ValueError(f"the path {array.path!r}, which is not among the store's parts")
    if not _count(array.chunk_rows, max(shape[0], 1)):
        raise ValueError(f"chunks of no rows in {array}")
    limits.require_at_most(limits.MAX_CHUNKS_IN_AN_ARRAY, array.chunk_count, "chunks in an array")
    return array


def _of_type(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        raise TypeError(f"the value {reprlib.repr(value)} has the wrong type")
    return value


def _count(value: Any, limit: int = limits.MAX_BYTES_IN_AN_ARRAY) -> int:
    if type(value) is not int or not 0 <= value <= limit:
        raise ValueError(f"the size {value!r} is not an integer from 0 to {limit:,}")
    return value
