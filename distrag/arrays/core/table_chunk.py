"""`TableChunk`, the rows of a table in memory: one chunk for each column, and their attributes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray

from distrag.arrays.core import html
from distrag.arrays.core.array_of_ragged import join
from distrag.arrays.core.chunk import Chunk, RowAttrs, attrs_only, empty_chunk
from distrag.arrays.core.schema import Schema, table_schema
from distrag.device import Array, Device

RowsT = TypeVar("RowsT", bound="Chunk | TableChunk")


class TableChunk:
    """The data of a `Table`. It has the methods of a `Chunk` that pick, move and label rows."""

    __slots__ = ("_chunks", "_labels")

    _public_class: ClassVar[type[TableChunk]]

    _labels: Chunk
    """The table's attributes, on a chunk that has no values."""
    _chunks: dict[str, Chunk]
    """The columns, which have no attributes."""

    def __init_subclass__(cls) -> None:
        TableChunk._public_class = cls  # `Table` is defined in a module that imports this one

    @property
    def row_attrs(self) -> Mapping[str, NDArray[Any]]:
        """The rows' attributes: read-only NumPy arrays, by name, with one value per row."""
        return self._labels.row_attrs

    @property
    def _row_attrs(self) -> dict[str, NDArray[Any]]:
        return self._labels._row_attrs

    @property
    def schema(self) -> Schema:
        """The types of the columns and attributes: all that does not depend on the rows."""
        fields = {name: column.schema for name, column in self._chunks.items()}
        return table_schema(self._labels.schema.row_attrs, fields)

    @property
    def device(self) -> Device:
        """Where the columns are: ``"cpu"`` or ``"cuda"``."""
        return next(iter(self._chunks.values())).device

    @property
    def nbytes(self) -> int:
        """The bytes in all columns and attributes."""
        return self._labels.nbytes + sum(column.nbytes for column in self._chunks.values())

    def __len__(self) -> int:
        return len(self._labels)

    def __sizeof__(self) -> int:
        return object.__sizeof__(self) + self.nbytes

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.schema.describe(len(self))}, device={self.device}>"

    def _repr_html_(self) -> str:
        facts = {"device": self.device, "size": f"{self.nbytes:,} bytes"}
        first = self._rows(range(min(len(self), html.PREVIEW_ROWS)))
        columns: list[tuple[str, Any]] = [("row", range(len(first))), *first.row_attrs.items()]
        for name, column in first._chunks.items():
            if column.ragged_axes:
                columns.append((f"length of {name}", column.ragged_shape.lengths().tolist()))
        return html.summary(type(self).__name__, self.schema, len(self), facts) + html.table(
            columns
        )

    def to(self, device: str) -> Self:
        """Return the table on `device`, ``"cpu"`` or ``"cuda"``."""
        return self._of(self._labels, {name: c.to(device) for name, c in self._chunks.items()})  # type: ignore[no-any-return]

    @classmethod
    def _of(cls, labels: Chunk, fields: Mapping[str, Chunk]) -> Any:
        table = object.__new__(cls._public_class)
        table._labels, table._chunks = labels, dict(fields)
        return table

    def _map_columns(self, pick: Callable[[Chunk], Chunk]) -> Self:
        """Apply a function that picks rows to the attributes and to each column."""
        fields = {name: pick(column) for name, column in self._chunks.items()}
        return self._of(pick(self._labels), fields)  # type: ignore[no-any-return]

    def _rows(self, rows: range) -> Self:
        return self._map_columns(lambda chunk: chunk._rows(rows))

    def _take_rows(self, rows: Array) -> Self:
        return self._map_columns(lambda chunk: chunk._take_rows(rows))

    def _labelled(self, row_attrs: RowAttrs) -> Self:
        return self._of(self._labels._labelled(row_attrs), self._chunks)  # type: ignore[no-any-return]

    def _described_by(self, schema: Schema) -> Self:
        fields = {name: self._chunks[name]._described_by(field) for name, field in schema.fields}
        return self._of(self._labels, fields)  # type: ignore[no-any-return]

    def _row_bytes(self) -> NDArray[np.int64]:
        return sum((c._row_bytes() for c in self._chunks.values()), self._labels._row_bytes())


def assemble_table(row_attrs: RowAttrs, fields: Mapping[str, Chunk]) -> Any:
    """Return a `Table` of columns with equally many rows. Their own attributes are left out."""
    first = next(iter(fields.values()))
    columns = {name: column._labelled({}).to(first.device) for name, column in fields.items()}
    return TableChunk._of(attrs_only(row_attrs, len(first)), columns)


def columns_of(rows: Chunk | TableChunk) -> Mapping[str, Chunk]:
    """Return a table's columns. Any other rows are one column, whose name is the empty string."""
    return rows._chunks if isinstance(rows, TableChunk) else {"": rows}


def empty_rows(schema: Schema) -> Any:
    """Like `empty_chunk`, for a schema that may be a table's."""
    if not schema.fields:
        return empty_chunk(schema)
    fields = {name: empty_chunk(field) for name, field in schema.fields}
    return assemble_table(empty_chunk(replace(schema, fields=())).row_attrs, fields)


def join_rows(sources: Sequence[RowsT]) -> RowsT:
    """Like `join`, for sources that may be tables. Their columns must have the same names."""
    tables: Any = sources
    if not isinstance(sources[0], TableChunk):
        return join(tables)  # type: ignore[no-any-return]
    fields = {name: join([table._chunks[name] for table in tables]) for name in tables[0]._chunks}
    return TableChunk._of(join([table._labels for table in tables]), fields)  # type: ignore[no-any-return]
