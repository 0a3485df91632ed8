"""What a Parquet file's footer says of its columns and row groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.formats.arrow.schema import Chosen, Column, columns_by_name, columns_of
from distrag.formats.arrow.values import items_of
from distrag.formats.extras import required
from distrag.formats.parquet.dataset import Shard


@dataclass(frozen=True)
class Footer:
    """All that is needed of one file to plan reading it."""

    shard: Shard
    chosen: Chosen
    stored_names: dict[str, str]
    """For each chosen column that is stored, Parquet's own name, such as ``x.list.element``."""
    offsets: NDArray[np.int64]
    """The rows, and about the values, before each row group and after the last."""

    @classmethod
    def read(
        cls, shard: Shard, column: str, row_attrs: Sequence[str] | None, *, even_if_empty: bool
    ) -> Footer | None:
        """Choose a file's columns. A file without rows may have any, and so gives None."""
        with shard.opened() as parquet:
            if not (parquet.metadata.num_rows or even_if_empty):
                return None
            leaves = _Leaves(parquet)
            chosen = Chosen.of(shard.schema(parquet), column, row_attrs, leaves.with_nulls)
            stored = leaves.descriptions([chosen.values, *chosen.attrs.values()])
            offsets = leaves.running_sizes(chosen.values)
            times = [own.path for own in stored.values() if own.physical_type == "INT96"]
            if times and shard.int96_unit == "us" and _has_nanoseconds(shard, parquet, times):
                shard = replace(shard, int96_unit="ns")
                return cls.read(shard, column, row_attrs, even_if_empty=even_if_empty)
        return cls(shard, chosen, {name: own.path for name, own in stored.items()}, offsets)


class _Leaves:
    """The columns of an open file as Parquet stores them: one for each innermost field."""

    def __init__(self, parquet: Any) -> None:
        self._parquet, metadata = parquet, parquet.metadata
        self._groups = [metadata.row_group(at) for at in range(metadata.num_row_groups)]
        self._index = {own.path: at for at, own in enumerate(columns_of(parquet.schema_arrow))}

    def descriptions(self, columns: Sequence[Column]) -> dict[str, Any]:
        """Return pyarrow's ``ColumnSchema`` for those of the columns that are stored."""
        stored = (own for own in columns if own.path in self._index)
        return {own.name: self._parquet.schema.column(self._index[own.path]) for own in stored}

    def running_sizes(self, column: Column) -> NDArray[np.int64]:
        """Return the rows, and about the values, before each row group and after the last."""
        leaf = self._index.get(column.path, 0)
        sizes = [(group.num_rows, group.column(leaf).num_values) for group in self._groups]
        return np.cumsum([(0, 0), *sizes], axis=0)

    def with_nulls(self, column: Column) -> Column:
        """Tell from the statistics whether a column has nulls, and whether it has anything else."""
        if column.type == required("pyarrow").null():
            return replace(column, has_nulls=True, is_blank=True)
        if (leaf := self._index.get(column.path)) is None:
            return column
        nulls = entries = 0
        for chunk in (group.column(leaf) for group in self._groups if group.num_rows):
            if (statistics := chunk.statistics) is None or not statistics.has_null_count:
                return self._with_nulls_counted(column, self._parquet.schema.column(leaf))
            # Both count an empty list as one entry that is null.
            nulls, entries = nulls + statistics.null_count, entries + chunk.num_values
        return replace(column, has_nulls=nulls > 0, is_blank=nulls == entries)

    def _with_nulls_counted(self, column: Column, description: Any) -> Column:
        """Read an attribute that has no statistics, if a null would change its type."""
        is_integer = column.can_be_attr and np.dtype(column.dtype).kind in "biu"
        if not (is_integer and description.max_definition_level):
            return column
        table = self._parquet.read([description.path])
        items = items_of(table, columns_by_name(columns_of(table.schema))[column.name])
        return replace(
            column, has_nulls=items.null_count > 0, is_blank=items.null_count == len(items)
        )


def _has_nanoseconds(shard: Shard, parquet: Any, names: Sequence[str]) -> bool:
    """Tell whether some INT96 time is no whole microsecond, and all fit into nanoseconds.

    pyarrow reads such times in one unit without a check: it drops the digits below a microsecond,
    or else it wraps dates such as 9999-12-31 around.
    """
    if b"org.apache.spark.version" in (parquet.metadata.metadata or {}):  # it has microseconds
        return False

    def ticks(table: Any) -> NDArray[np.int64]:
        times = (items_of(table, own) for own in columns_of(table.schema))
        return np.concatenate([own.drop_null().cast("int64").to_numpy() for own in times])

    with replace(shard, int96_unit="ns").opened() as finer:
        whole, rest = np.divmod(ticks(finer.read(names)), 1000)
    return bool(rest.any()) and np.array_equal(whole, ticks(parquet.read(names)))
