"""The manifest, which gives the schema and the parts of one version, and its JSON form.

An append does not repeat all earlier parts. It refers to *pages*, immutable files that list them;
see ``pages.py``. ``docs/format.md`` specifies the JSON.
"""

from __future__ import annotations

import datetime
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from distrag.arrays import Schema
from distrag.arrays.core.attrs.metadata import Metadata
from distrag.arrays.core.chunk import checked_dtype
from distrag.arrays.core.schema import table_schema
from distrag.arrays.steps.sparse.construction import MAX_COLUMNS
from distrag.store import codecs, limits
from distrag.store.codecs import Codec
from distrag.store.errors import NewerFormatError
from distrag.store.part import PATH_IN_PARTS, Part, array_from_json, as_count, attr_type, of_type
from distrag.store.stored_array import StoredArray

FORMAT_VERSION = 2

# The modes of versions. The first three are those of `to_zarr`.
CREATE, REPLACE, APPEND, COMPACT, VACUUM = "w-", "w", "a", "compact", "vacuum"
UNKNOWN = "unknown"
"""The mode of a version whose manifest was damaged when a vacuum expired it."""
EMPTY = "empty"
"""The mode of a placeholder: a tombstone with which a vacuum takes a number in an empty store."""

StoredColAttrs: TypeAlias = Mapping[str, Mapping[str, StoredArray]]
"""The column attributes of sparse matrices, by the name of a table's column, or else by ""."""


class Page(NamedTuple):
    """A reference to a file that lists some parts, with what a summary needs to know of them."""

    path: str
    parts: int
    rows: int
    codecs: tuple[Codec, ...]

    @classmethod
    def of(cls, path: str, entries: Iterable[Part | Page]) -> Page:
        """Sum up some parts, and pages of further parts."""
        parts, rows, found = 0, 0, dict[Codec, None]()
        for entry in entries:
            if isinstance(entry, Page):
                parts, rows = parts + entry.parts, rows + entry.rows
                found |= dict.fromkeys(entry.codecs)
            else:
                parts, rows = parts + 1, rows + entry.sizes[0]
                found |= dict.fromkeys(column.codec for column in entry.columns.values())
        return cls(path, parts, rows, tuple(found))

    def to_json(self) -> dict[str, Any]:
        """Return the page's entry in a manifest or in another page."""
        named = list(map(codecs.to_json, self.codecs))
        return {"page": self.path, "parts": self.parts, "rows": self.rows, "codecs": named}


def entries_from_json(entries: Any, schema: Schema) -> tuple[Part | Page, ...]:
    """Parse and use up a list of parts and pages."""
    limits.check_partitions(len(of_type(list, entries)))

    def parsed(entry: Any) -> Part | Page:
        if "page" not in entry:
            return Part.from_json(entry, schema)
        if not PATH_IN_PARTS.fullmatch(entry["page"]):
            raise ValueError(f"the page {entry['page']!r}, which is not among the store's parts")
        parts = as_count(entry["parts"], limits.MAX_PARTITIONS)
        rows = as_count(entry["rows"], limits.MAX_PARTITIONS * limits.MAX_BYTES_IN_AN_ARRAY)
        return Page(entry["page"], parts, rows, tuple(map(codecs.from_json, entry["codecs"])))

    # Freeing each entry once it is parsed spares many passes of the garbage collector.
    entries.reverse()
    return tuple(parsed(entries.pop()) for _ in range(len(entries)))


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
    run_after: int | None = field(default=None, kw_only=True)
    """If all versions from ``run_after + 1`` to this one only add rows or keep them: that number.

    A search for earlier writes skips such a *run* at once. Format 1 does not have it.
    """
    is_expired: bool = field(default=False, kw_only=True)
    format: int = field(default=FORMAT_VERSION, kw_only=True)

    def followed_by(self, write: str, mode: str, token: str = "", **others: Any) -> Header:
        """Return the header of the next version."""
        run_after = None
        if mode not in (CREATE, REPLACE):
            is_in_a_run = self.run_after is not None and self.mode != UNKNOWN
            run_after = self.run_after if is_in_a_run else self.version
        return Header(self.version + 1, write, mode, token, now(), run_after=run_after, **others)

    def is_same_write(self, token: str, resume: bool | str) -> bool:
        """Return whether this version is the result of a write with this token and ``resume``.

        A named write is recognised by its name alone, and one with ``resume=True`` by its token.
        One with ``resume=False`` is always a new write.
        """
        if isinstance(resume, str):
            return self.name == resume
        return resume and self.name is None and self.token == token

    def with_contents(
        self, schema: Schema, entries: tuple[Part | Page, ...], col_attrs: StoredColAttrs
    ) -> Manifest:
        """Return the manifest that has this header."""
        return Manifest(**vars(self), schema=schema, entries=entries, col_attrs=col_attrs)

    def to_json(self) -> dict[str, Any]:
        """Return the header's fields as JSON."""
        return {
            "format": self.format,
            "version": self.version,
            "write": self.write,
            "mode": self.mode,
            "token": self.token,
            "name": self.name,
            "published": self.published and self.published.isoformat(),
            "appended": self.appended,
            "made_from": self.made_from,
            "run_after": self.run_after,
        }

    def tombstone(self) -> dict[str, Any]:
        """Return the JSON that replaces the manifest when the version expires."""
        return Header.to_json(self) | {"expired": True}

    @classmethod
    def from_json(cls, content: Any) -> Header:
        """Parse the header of a manifest or a tombstone."""
        if content["format"] not in (1, FORMAT_VERSION):
            raise NewerFormatError(f"format version {content['format']}")
        time = datetime.datetime.fromisoformat(text) if (text := content.get("published")) else None
        version, run_after = as_count(content["version"]), content.get("run_after")
        return Header(
            version,
            str(content["write"]),
            str(content["mode"]),
            str(content.get("token", "")),
            time,
            name=of_type(str | None, content.get("name")),
            appended=tuple(map(as_count, content.get("appended", ()))),
            made_from=tuple(map(as_count, content.get("made_from", ()))),
            run_after=None if run_after is None else as_count(run_after, version - 1),
            format=content["format"],
            is_expired=of_type(bool, content.get("expired", False)),
        )


@dataclass(frozen=True)
class Manifest(Header):
    """One version of a store: a header, the schema, and the parts in the order of their rows."""

    schema: Schema
    entries: tuple[Part | Page, ...]
    """The parts, of which the earlier ones may be behind a page. See `pages.parts_of`."""
    col_attrs: StoredColAttrs

    @property
    def totals(self) -> Page:
        """The numbers of parts and rows, and the codecs."""
        return Page.of("", self.entries)

    def to_json(self) -> dict[str, Any]:
        """Return the manifest as JSON."""
        col_attrs = {
            column: {name: array.to_json() for name, array in attrs.items()}
            for column, attrs in self.col_attrs.items()
        }
        return super().to_json() | {
            "schema": _schema_to_json(self.schema),
            "col_attrs": col_attrs if self.schema.fields else col_attrs.get("", {}),
            "parts": [entry.to_json() for entry in self.entries],
        }

    @classmethod
    def from_json(cls, content: Any) -> Manifest:
        """Parse and use up a manifest's JSON. Raises `NewerFormatError`, or one of `MALFORMED`."""
        header, schema = Header.from_json(content), _schema_from_json(content["schema"])
        given, col_attrs = content["col_attrs"] if schema.fields else {"": content["col_attrs"]}, {}
        for column, attrs in given.items():
            if attrs and (width := schema.by_column[column].columns) is None:
                raise NewerFormatError(f"column attributes for the kind {schema.kind!r}")
            col_attrs[column] = {
                name: array_from_json(entry, attr_type(entry["dtype"]), (width or 0,))
                for name, entry in attrs.items()
            }
        return header.with_contents(schema, entries_from_json(content["parts"], schema), col_attrs)


def now() -> datetime.datetime:
    """Return the time to the second. It is stored for users to read, and decides nothing."""
    return datetime.datetime.now(datetime.UTC).replace(microsecond=0)


def _schema_to_json(schema: Schema) -> dict[str, Any]:
    shared = {"kind": schema.kind, "row_attrs": dict(schema.row_attrs)}
    if schema.fields:
        columns = [{"name": name, **_schema_to_json(field)} for name, field in schema.fields]
        return shared | {"columns": columns}
    return {
        **shared,
        "dtype": schema.dtype.name,
        "ragged_axes": schema.ragged_axes,
        "dense_shape": schema.dense_shape,
        "metadata": dict(schema.metadata.entries),
    } | ({} if schema.columns is None else {"columns": schema.columns})


def _schema_from_json(content: Any) -> Schema:
    attrs = tuple(sorted((name, attr_type(dtype)) for name, dtype in content["row_attrs"].items()))
    if content["kind"] != "table":
        return replace(_array_schema_from_json(content), row_attrs=attrs)
    fields = {of_type(str, c["name"]): _array_schema_from_json(c) for c in content["columns"]}
    if not fields or "" in fields or len(fields) < len(content["columns"]):
        raise ValueError("a table without columns of distinct names")
    return table_schema(attrs, fields)


def _array_schema_from_json(content: Any) -> Schema:
    if content["kind"] not in ("ragged", "dense", "csr"):
        raise NewerFormatError(f"the kind {content['kind']!r}")
    schema = Schema(
        checked_dtype(np.dtype(content["dtype"])),
        as_count(content["ragged_axes"]),
        tuple(map(as_count, content["dense_shape"])),
        columns=as_count(content["columns"], MAX_COLUMNS) if content["kind"] == "csr" else None,
        metadata=Metadata.of(of_type(dict, content.get("metadata", {}))),
    )
    limits.check_schema(schema)
    is_matrix = (
        schema.ragged_axes == 1 and not schema.dense_shape and schema.dtype.char not in "eFD"
    )
    if content["kind"] != schema.kind or (schema.is_sparse and not is_matrix):
        raise ValueError(f"the kind {content['kind']!r} with {schema}")
    return schema
