"""The plans that read Parquet files. A partition is some consecutive rows of one file."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from distrag.arrays import Chunk, Schema, attrs_only
from distrag.arrays.core.schema import TEXT
from distrag.device import phase
from distrag.formats.arrow.values import attrs_of, chunk_of
from distrag.formats.extras import required
from distrag.formats.parquet.dataset import Shard
from distrag.formats.parquet.footer import Footer
from distrag.graph.plans.base import Plan, Sizes
from distrag.graph.plans.provenance import Origin
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.plans.selection import EVERYTHING, Selection
from distrag.graph.plans.table import Zip
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange
from distrag.kernels.gather import lengths_to_splits
from distrag.store import Depth

_NAME = "read-parquet"


def plan_of_files(
    footers: Sequence[Footer], schema: Schema, max_bytes: int, origins: Sequence[Origin]
) -> Plan:
    """Return the plan of an array or a table, in partitions of about `max_bytes`."""
    fields = dict(schema.fields) or dict.fromkeys(footers[0].chosen.values, schema)
    texts = [name for name, kind in schema.row_attrs if kind == TEXT]
    partitions = [part for f in footers for part in _partitions(f, fields, texts, max_bytes)]
    rows = max(sum(len(part.rows) for part in partitions), 1)
    text_bytes = {n: sum(int(f.text_bytes[n].sum()) for f in footers) / rows for n in texts}
    name, first = next(iter(fields.items()))
    labelled = _Read(partitions, name, replace(first, row_attrs=schema.row_attrs), origins)
    labelled.text_bytes = text_bytes
    if not schema.fields:
        return labelled
    return Zip(labelled, {name: _Read(partitions, name, s, origins) for name, s in fields.items()})


class _Partition(NamedTuple):
    """Some rows of consecutive row groups of one file. Rows are numbered within the file."""

    shard: Shard
    stored_names: Mapping[str, str]
    groups: range
    rows_of_groups: range
    step: int
    """The groups are cut into partitions of this many rows, and a last one."""
    rows: range
    values: Mapping[str, int]
    """About how many values each column has in `rows`."""


@dataclass(frozen=True)
class _Source:
    """What a task reads from some row groups: a column of values, attributes, or both."""

    shard: Shard
    groups: range
    stored_names: list[str]
    column: str | None
    schema: Schema

    def convert(self, table: Any, parquet: Any, first_row: int) -> Chunk:
        """Convert `table`, the file's rows from `first_row` on, to a chunk."""
        table = self.shard.add_implicit_columns(table, parquet, first_row)
        if self.column is None:
            return attrs_only(attrs_of(table, self.schema), len(table))
        return chunk_of(table, self.column, self.schema, first_row)


class _Read(Plan):
    """One column with the attributes in `schema`. A request for attributes reads only those."""

    def __init__(
        self,
        partitions: Sequence[_Partition],
        column: str,
        schema: Schema,
        origins: Sequence[Origin],
    ) -> None:
        self._partitions, self._column = partitions, column
        self._exchanges: dict[str, Exchange] = {}
        rows, values = np.array([(len(p.rows), p.values[column]) for p in partitions], np.int64).T
        items = values * schema.dtype.itemsize // max(schema.item_bytes, 1)
        places = [(part.shard.identity, part.rows) for part in partitions]
        sizes, source = Sizes(rows, items).of_the_same_rows(schema), (repr(places), column, schema)
        super().__init__(_NAME, source, schema, sizes, origins=origins)

    def _widen(self, selection: Selection) -> Selection:
        if selection.all_rows.depth is Depth.ATTRS:
            return Selection(depth=Depth.ATTRS, row_attrs=selection.row_attrs)
        return EVERYTHING

    def _make_call(self, index: int, selection: Selection) -> Call:
        part, wanted = self._partitions[index], selection.attrs_in(self.schema)
        column = None if selection.depth is Depth.ATTRS else self._column
        attrs = tuple(attr for attr in self.schema.row_attrs if attr[0] in wanted)
        names = [stored for name, stored in part.stored_names.items() if name in (column, *wanted)]
        schema = replace(self.schema.for_tasks, row_attrs=attrs)
        source = _Source(part.shard, part.groups, names, column, schema)
        if names and part.rows != part.rows_of_groups:
            number = (part.rows.start - part.rows_of_groups.start) // part.step
            call = self._new_call(
                index, selection, identity, self._cut(part, source).received(number)
            )
        else:
            call = self._new_call(index, selection, _read, source, part.rows)
        return replace(call, fusion=Fusion.UNLESS_SHARED)

    def _cut(self, part: _Partition, source: _Source) -> Exchange:
        """Return the exchange through which one task hands out the partitions of large groups."""
        place = part.shard.identity, part.rows_of_groups, part.step
        token = token_of(repr(place), source.column, source.schema)
        if token not in self._exchanges:
            arguments = source, part.rows_of_groups.start, part.step
            pieces = Call((f"{_NAME}-cut", token), _pieces, arguments)
            self._exchanges[token] = Exchange(_NAME, token, [pieces], is_small=False)
        return self._exchanges[token]


def _partitions(
    footer: Footer, fields: Mapping[str, Schema], texts: Sequence[str], max_bytes: int
) -> Iterator[_Partition]:
    """Divide a file by the size of its columns of values, `fields`, and its text attributes."""
    sizes = [footer.values[name] * s.dtype.itemsize + 8 * footer.rows for name, s in fields.items()]
    sizes += [footer.text_bytes[name] for name in texts]
    rows_before, bytes_before = map(lengths_to_splits, (footer.rows, np.sum(sizes, axis=0)))
    cuts = choose_divisions(np.arange(len(rows_before)), bytes_before, partition_size=max_bytes)
    for start, stop in itertools.pairwise(cuts.tolist()):
        rows, groups = range(rows_before[start], rows_before[stop]), range(start, stop)
        count = min(int(bytes_before[stop] - bytes_before[start]) // max_bytes, len(rows))
        total = max(len(rows), 1)
        step = total if count < 2 else -(-total // (count + 1))
        values = {name: int(footer.values[name][start:stop].sum()) for name in fields}
        for own in (rows[first : first + step] for first in range(0, total, step)):
            share = {name: size * len(own) // total for name, size in values.items()}
            yield _Partition(footer.shard, footer.stored_names, groups, rows, step, own, share)


@phase("read")
def _read(source: _Source, rows: range) -> Chunk:
    """Read whole row groups, which hold `rows`, or any rows of columns that are not stored."""
    with source.shard.open() as parquet:
        if source.stored_names:
            table = parquet.read_row_groups(source.groups, source.stored_names)
        else:
            table = required("pyarrow").table({"": required("pyarrow").nulls(len(rows))})
        return source.convert(table, parquet, rows.start)


def _pieces(source: _Source, first_row: int, rows: int) -> Iterator[Pieces]:
    """Stream row groups as partitions of `rows` rows each."""
    with source.shard.open() as parquet:
        batches = parquet.iter_batches(rows, source.groups, source.stored_names)
        for number, table in enumerate(_rebatch(rows, batches)):
            yield Pieces.whole(source.convert(table, parquet, first_row + number * rows), number)


def _rebatch(rows: int, batches: Iterable[Any]) -> Iterator[Any]:
    """Regroup record batches of up to `rows` rows into tables of exactly `rows`, and a last one."""
    pending: Any = None
    for batch in batches:
        earlier = pending.to_batches() if pending else []
        pending = required("pyarrow").Table.from_batches([*earlier, batch])
        if len(pending) >= rows:
            yield pending[:rows]
            pending = pending[rows:] if len(pending) > rows else None
    if pending:
        yield pending
