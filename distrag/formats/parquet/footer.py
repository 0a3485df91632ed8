"""Read the columns, null counts and row group sizes from a Parquet file's footer."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.formats.arrow.choice import ChosenColumns, Request
from distrag.formats.arrow.columns import Column, columns_by_name, columns_of
from distrag.formats.arrow.values import items_of
from distrag.formats.parquet.dataset import Shard

_CHARACTER_BYTES = 4  # in NumPy's fixed-width text
_FOLDER_NAME_LENGTH = 8  # a guess, for text that comes from the names of folders


@dataclass(frozen=True)
class Footer:
    """The facts about one file that are needed to plan reading it."""

    shard: Shard
    chosen: ChosenColumns
    stored_names: dict[str, str]
    """Maps each chosen column that is stored to its Parquet path, such as ``x.list.element``."""
    rows: NDArray[np.int64]
    """The number of rows in each row group."""
    values: dict[str, NDArray[np.int64]]
    """For each column of values, about how many it has in each row group."""
    text_bytes: dict[str, NDArray[np.int64]]
    """For each attribute, about how much memory it takes in each row group if it is text."""

    @classmethod
    def read(cls, shard: Shard, request: Request, *, even_if_empty: bool) -> Footer | None:
        """Read a footer and choose the columns.

        Returns None for a file without rows, whose columns do not matter, unless `even_if_empty`.
        """
        with shard.open() as parquet:
            if not (parquet.metadata.num_rows or even_if_empty):
                return None
            columns = _StoredColumns(parquet)
            chosen = ChosenColumns.of(shard.schema(parquet), request, columns.with_nulls)
            stored = columns.descriptions([*chosen.values.values(), *chosen.attrs.values()])
            if (exact := with_int96_unit(shard, parquet, stored.values())) != shard:
                return cls.read(exact, request, even_if_empty=even_if_empty)
            return cls(
                shard,
                chosen,
                {name: leaf.path for name, leaf in stored.items()},
                columns.rows,
                {name: columns.count_values(col) for name, col in chosen.values.items()},
                {name: columns.text_bytes(col) for name, col in chosen.attrs.items()},
            )


class _StoredColumns:
    """The physical columns of an open file. Parquet stores one for each leaf of the schema."""

    def __init__(self, parquet: Any) -> None:
        self._parquet, metadata = parquet, parquet.metadata
        self._groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        self._index = {col.path: at for at, col in enumerate(columns_of(parquet.schema_arrow))}
        self.rows = np.array([group.num_rows for group in self._groups], np.int64)

    def descriptions(self, columns: Sequence[Column]) -> dict[str, Any]:
        """Return pyarrow's ``ColumnSchema`` by name, for each of `columns` that is stored."""
        stored = (col for col in columns if col.path in self._index)
        return {col.name: self._parquet.schema.column(self._index[col.path]) for col in stored}

    def count_values(self, column: Column) -> NDArray[np.int64]:
        """Return a column's number of values in each row group. An empty list counts as one."""
        if (leaf := self._index.get(column.path)) is None:
            return self.rows
        return np.array([group.column(leaf).num_values for group in self._groups], np.int64)

    def text_bytes(self, column: Column) -> NDArray[np.int64]:
        """Estimate the memory of a column in each row group, once it is read as text."""
        if (leaf := self._index.get(column.path)) is None:
            return self.rows * _CHARACTER_BYTES * _FOLDER_NAME_LENGTH
        if self._parquet.schema.column(leaf).physical_type != "BYTE_ARRAY":
            return np.zeros_like(self.rows)
        characters = [_characters(group.column(leaf)) for group in self._groups]
        return _CHARACTER_BYTES * np.array(characters, np.int64)

    def with_nulls(self, column: Column) -> Column:
        """Return `column` with `has_nulls` and `has_no_values` set from the file's statistics."""
        if column.is_untyped:
            return replace(column, has_nulls=True, has_no_values=True)
        if (leaf := self._index.get(column.path)) is None:
            return column
        nulls = entries = 0
        for chunk in (group.column(leaf) for group in self._groups if group.num_rows):
            if (statistics := chunk.statistics) is None or not statistics.has_null_count:
                return self._with_nulls_counted(column, self._parquet.schema.column(leaf))
            # Parquet counts an empty list as one entry, which is null.
            nulls, entries = nulls + statistics.null_count, entries + chunk.num_values
        return replace(column, has_nulls=nulls > 0, has_no_values=nulls == entries)

    def _with_nulls_counted(self, column: Column, description: Any) -> Column:
        """Count the nulls of a column without statistics, if a null would change its dtype."""
        is_integer = column.can_be_attr and np.dtype(column.dtype).kind in "biu"
        if not (is_integer and description.max_definition_level):
            return column
        table = self._parquet.read([description.path])
        items = items_of(table, columns_by_name(columns_of(table.schema))[column.name])
        nulls = items.null_count
        return replace(column, has_nulls=nulls > 0, has_no_values=nulls == len(items))


def _characters(chunk: Any) -> int:
    """Estimate the number of characters in one row group's text column."""
    size, statistics = int(chunk.total_uncompressed_size), chunk.statistics
    if not (chunk.has_dictionary_page and statistics and statistics.has_min_max):
        return size
    # A dictionary holds a repeated text only once. The least and the greatest serve as a sample.
    length = (len(statistics.min_raw) + len(statistics.max_raw)) / 2
    return max(size, int(length * statistics.num_values))


def with_int96_unit(shard: Shard, parquet: Any, leaves: Iterable[Any]) -> Shard:
    """Return the shard of an open file, with the unit that holds any INT96 times among `leaves`."""
    times = [leaf.path for leaf in leaves if leaf.physical_type == "INT96"]
    is_finer = times and shard.int96_unit == "us" and _has_nanoseconds(shard, parquet, times)
    return replace(shard, int96_unit="ns") if is_finer else shard


def _has_nanoseconds(shard: Shard, parquet: Any, names: Sequence[str]) -> bool:
    """Return whether the INT96 columns `names` need nanoseconds, and fit into their range.

    pyarrow converts INT96 times without a check. In microseconds it drops the finer digits, and in
    nanoseconds dates such as 9999-12-31 wrap around.
    """
    if b"org.apache.spark.version" in (parquet.metadata.metadata or {}):  # Spark has no ns
        return False

    def ticks(table: Any) -> NDArray[np.int64]:
        times = (items_of(table, col) for col in columns_of(table.schema))
        return np.concatenate([col.drop_null().cast("int64").to_numpy() for col in times])

    with replace(shard, int96_unit="ns").open() as finer:
        whole, rest = np.divmod(ticks(finer.read(names)), 1000)
    return bool(rest.any()) and np.array_equal(whole, ticks(parquet.read(names)))
