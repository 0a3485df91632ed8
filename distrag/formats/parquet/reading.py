"""Read Parquet files as a lazy collection. A partition is some consecutive rows of one file."""

from __future__ import annotations

import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from distrag.arrays import Chunk, Schema
from distrag.device import phase
from distrag.formats.arrow.schema import FrameShape, common_schema, names_to_keep
from distrag.formats.arrow.values import chunk_of
from distrag.formats.extras import required
from distrag.formats.files import Locations
from distrag.formats.parquet.dataset import Shard, shards_at
from distrag.formats.parquet.footer import Footer
from distrag.graph import DenseCollection, RaggedCollection
from distrag.graph.plans.base import FromRecipes, Sizes
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion, identity
from distrag.graph.runtime.piece_files import Pieces
from distrag.graph.runtime.tokens import token_of
from distrag.graph.shuffle.exchange import Exchange


def read_parquet(
    path: Locations,
    column: str = "values",
    *,
    frame_shape: FrameShape = None,
    row_attrs: Iterable[str] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> RaggedCollection | Any:  # With Any, callers need not rule out the rarer dense rows.
    """Read a column of Parquet files as a lazy collection, converted as by `from_arrow`.

    The result is a `RaggedCollection`, or a `DenseCollection` if the column has no ragged axis.
    This call reads the files' footers.

    Parameters
    ----------
    path
        The path or fsspec URL of a file, a folder of files or a glob; or a list of these. The files
        of a folder or a glob are sorted by name, with numbers compared by value.
    column
        The column that holds the values. A struct's field is named with a dot, as in
        ``"audio.array"``.
    frame_shape
        The sizes of the innermost lists, which then become the dense axes. With ``(13,)``, lists of
        lists give the shape (rows, ragged, 13). A list of another size raises ValueError.
    row_attrs
        The columns to keep as row attributes. The default is all columns of numbers, booleans, text
        or times that every file has.
    npartitions
        The number of partitions, of about equal size, regardless of files and row groups.
    partition_size
        Row groups are joined up to this size. A row group of more than twice this size is split by
        a single task, through temporary files in ``distrag.scratch``.
    storage_options
        Passed to fsspec.
    """
    if npartitions is not None and partition_size is not None:
        raise ValueError("Expected only one of npartitions and partition_size, got both.")
    row_attrs = names_to_keep(row_attrs, "row_attrs")
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise FileNotFoundError(f"Expected one or more Parquet files at {path!r}, found none.")
    data_sets = [shards_at(given, storage_options or {}) for given in paths]
    footers = _footers([shard for shards in data_sets for shard in shards], column, row_attrs)
    chosen = {footer.shard.path: footer.chosen for footer in footers}
    schema = common_schema(chosen, frame_shape, needs_all_attrs=row_attrs is not None)
    if row_attrs is None:
        _warn_of_columns_left_out(footers, schema)
    max_bytes = config.partition_bytes(partition_size)
    recipes, sizes = list[tuple[Any, ...]](), list[tuple[int, int]]()
    for footer in footers:
        for recipe, rows, values in _partitions(footer, schema, max_bytes):
            recipes.append(recipe)
            sizes.append((rows, values * schema.dtype.itemsize // max(schema.item_bytes, 1)))
    files = [(str(f.shard.system.protocol), f.shard.path, f.shard.state) for f in footers]
    source = files, column, schema, repr(sizes)
    known = Sizes(*np.array(sizes, np.int64).T).of_the_same_rows(schema)
    # Record the files of each folder, so that write_parquet refuses to overwrite one of them with
    # the rows of all.
    origins = [shard.origin for shards in data_sets if shards[1:] for shard in shards]
    plan = FromRecipes(
        "read-parquet", source, schema, known, recipes, Fusion.UNLESS_SHARED, origins=origins
    )
    whole = RaggedCollection(plan) if schema.ragged_axes else DenseCollection(plan)
    return whole if npartitions is None else whole.repartition(npartitions=npartitions)


@dataclass(frozen=True)
class _RowGroups:
    """Consecutive row groups of one file, with the columns to read and the schema to give them."""

    shard: Shard
    groups: range
    first_row: int
    stored_names: list[str]
    column: str
    schema: Schema

    def convert(self, table: Any, parquet: Any, skipped: int = 0) -> Chunk:
        """Convert `table`, which starts `skipped` rows into these row groups, to a chunk."""
        first = self.first_row + skipped
        table = self.shard.add_implicit_columns(table, parquet, first)
        return chunk_of(table, self.column, self.schema, first)


def _footers(shards: Sequence[Shard], column: str, row_attrs: list[str] | None) -> list[Footer]:
    """Return the footers of the files that have rows, or the first file's if none has any."""
    footers = [Footer.read(shard, column, row_attrs, even_if_empty=False) for shard in shards]
    if not any(footers):
        footers = [Footer.read(shards[0], column, row_attrs, even_if_empty=True)]
    return [footer for footer in footers if footer]


def _warn_of_columns_left_out(footers: Sequence[Footer], schema: Schema) -> None:
    others = {name for footer in footers for name in footer.chosen.others}
    if left_out := sorted(others - dict(schema.row_attrs).keys()):
        warnings.warn(
            f"The columns {left_out} are left out: an attribute holds numbers, booleans, text or "
            "times, of a compatible type in every file. Pass row_attrs to choose.",
            stacklevel=3,
        )


def _partitions(
    footer: Footer, schema: Schema, max_bytes: int
) -> Iterator[tuple[tuple[Any, ...], int, int]]:
    """Yield (recipe, rows, approximate values) for each partition of a file.

    A recipe is the (function, *arguments) that reads the partition.
    """
    shard, offsets, column = footer.shard, footer.offsets, footer.chosen.values.name
    wanted = {column, *dict(schema.row_attrs)}
    names = [stored for name, stored in footer.stored_names.items() if name in wanted]
    rows_before, values_before = offsets.T
    byte_offsets = values_before * schema.dtype.itemsize + 8 * rows_before
    groups = np.arange(len(offsets))
    cuts = choose_divisions(groups, byte_offsets, partition_size=max_bytes).tolist()
    for start, stop in itertools.pairwise(cuts):
        first_row = int(rows_before[start])
        source = _RowGroups(shard, range(start, stop), first_row, names, column, schema)
        rows, values = (offsets[stop] - offsets[start]).tolist()
        if (count := min(int(byte_offsets[stop] - byte_offsets[start]) // max_bytes, rows)) < 2:
            yield (_read, source), rows, values
            continue
        step = -(-rows // (count + 1))
        token = token_of(shard.path, shard.state, start, stop, step, column, schema)
        pieces = Call(("read-parquet-cut", token), _pieces, (step, source))
        exchange = Exchange("read-parquet", token, [pieces], is_small=False)
        for number, first in enumerate(range(0, rows, step)):
            length = min(step, rows - first)
            yield (identity, exchange.received(number)), length, values * length // rows


@phase("read")
def _read(source: _RowGroups) -> Chunk:
    with source.shard.open() as parquet:
        return source.convert(parquet.read_row_groups(source.groups, source.stored_names), parquet)


def _pieces(rows: int, source: _RowGroups) -> Iterator[Pieces]:
    """Stream row groups as partitions of `rows` rows each."""
    with source.shard.open() as parquet:
        batches = parquet.iter_batches(rows, source.groups, source.stored_names)
        for number, table in enumerate(_rebatch(rows, batches)):
            yield Pieces.whole(source.convert(table, parquet, number * rows), number)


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
