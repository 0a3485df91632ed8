"""Read Parquet files with a column of lists. A partition is a run of one file's row groups."""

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
from distrag.formats.files import Location
from distrag.formats.parquet.dataset import Shard, shards_at
from distrag.formats.parquet.footer import Footer
from distrag.graph.collections.base import collection_of
from distrag.graph.plans.base import FromRecipes, Sizes
from distrag.graph.plans.repartition import choose_divisions
from distrag.graph.runtime import config
from distrag.graph.runtime.calls import Call, Fusion
from distrag.graph.runtime.scratch import Scratch, ScratchChunk
from distrag.graph.runtime.tokens import token_of


def read_parquet(
    path: Location | Sequence[Location],
    column: str = "values",
    *,
    frame_shape: FrameShape = None,
    row_attrs: Iterable[str] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read a column as `from_arrow` converts it, lazily. This call reads the files' footers.

    Parameters
    ----------
    path
        A path or an fsspec URL: of a file, of a folder of them, or a glob; or a list of them. A
        folder's or a glob's files come in the order of their names, with numbers compared by value.
    column
        The one that holds the values. A struct's field is named as in ``"audio.array"``.
    frame_shape
        The sizes of the innermost lists, which then become the dense axes. With ``(13,)``, lists of
        lists give the shape (rows, ragged, 13). A list of another size is an error.
    row_attrs
        The columns to keep beside the values. The default is all of numbers, booleans, text or
        times that every file has.
    npartitions
        How many partitions of about equal size to cut the rows into, whatever the row groups.
    partition_size
        Row groups are joined up to this size. One of more than twice that is cut by a single task,
        by way of ``distrag.scratch``.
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
    most, scratch = config.partition_bytes(partition_size), Scratch.lasting()
    recipes, sizes = list[tuple[Any, ...]](), list[tuple[int, int]]()
    for footer in footers:
        for recipe, rows, values in _partitions(footer, schema, most, scratch):
            recipes.append(recipe)
            sizes.append((rows, values * schema.dtype.itemsize // max(schema.item_bytes, 1)))
    files = [(str(f.shard.system.protocol), f.shard.path, f.shard.state) for f in footers]
    identity = files, column, schema, repr(sizes)
    known = Sizes(*np.array(sizes, np.int64).T).of_the_same_rows(schema)
    # So that write_parquet does not put the rows of a whole folder in the place of one shard.
    origins = [own.origin for shards in data_sets if shards[1:] for own in shards]
    plan = FromRecipes(
        "read-parquet", identity, schema, known, recipes, Fusion.UNLESS_SHARED, origins=origins
    )
    whole = collection_of(plan)
    return whole if npartitions is None else whole.repartition(npartitions=npartitions)


@dataclass(frozen=True)
class _RowGroups:
    """Consecutive row groups of one file, and how to convert them."""

    shard: Shard
    groups: range
    first_row: int
    stored_names: list[str]
    column: str
    schema: Schema

    def convert(self, table: Any, parquet: Any, skipped: int = 0) -> Chunk:
        """Convert their rows that follow the first `skipped`."""
        first = self.first_row + skipped
        return chunk_of(
            self.shard.completed(table, parquet, first), self.column, self.schema, first
        )


def _footers(shards: Sequence[Shard], column: str, row_attrs: list[str] | None) -> list[Footer]:
    """Read the footers of the files that have rows. If none has, read the first one's."""
    footers = [Footer.read(shard, column, row_attrs, even_if_empty=False) for shard in shards]
    if not any(footers):
        footers = [Footer.read(shards[0], column, row_attrs, even_if_empty=True)]
    return [footer for footer in footers if footer]


def _warn_of_columns_left_out(footers: Sequence[Footer], schema: Schema) -> None:
    others = {name for footer in footers for name in footer.chosen.others}
    if left_out := sorted(others - dict(schema.row_attrs).keys()):
        warnings.warn(
            f"The columns {left_out} are left out: an attribute holds numbers, booleans, text or "
            "times, and the same of these in every file. Pass row_attrs to choose.",
            stacklevel=3,
        )


def _partitions(
    footer: Footer, schema: Schema, most_bytes: int, scratch: Scratch
) -> Iterator[tuple[tuple[Any, ...], int, int]]:
    """Yield the recipe, the rows and about the values of each of a file's partitions."""
    shard, offsets, column = footer.shard, footer.offsets, footer.chosen.values.name
    wanted = {column, *dict(schema.row_attrs)}
    names = [stored for name, stored in footer.stored_names.items() if name in wanted]
    before = offsets[:, 1] * schema.dtype.itemsize + 8 * offsets[:, 0]
    cuts = choose_divisions(np.arange(len(offsets)), before, partition_size=most_bytes).tolist()
    for start, stop in itertools.pairwise(cuts):
        source = _RowGroups(
            shard, range(start, stop), int(offsets[start, 0]), names, column, schema
        )
        rows, values = (offsets[stop] - offsets[start]).tolist()
        if (count := min(int(before[stop] - before[start]) // most_bytes, rows)) < 2:
            yield (_read, source), rows, values
            continue
        step, name = -(-rows // (count + 1)), token_of(shard.path, start)
        key = ("read-parquet-cut", scratch.name, name)
        pieces = Call(key, _cut, (scratch, name, step, source), Fusion.BARRIER)
        for number, first in enumerate(range(0, rows, step)):
            own = min(step, rows - first)
            yield (_piece, pieces, number), own, values * own // rows


@phase("read")
def _read(source: _RowGroups) -> Chunk:
    with source.shard.opened() as parquet:
        return source.convert(parquet.read_row_groups(source.groups, source.stored_names), parquet)


@phase("read")
def _cut(scratch: Scratch, name: str, rows: int, source: _RowGroups) -> list[ScratchChunk]:
    """Stream row groups to scratch, so many rows at a time."""
    with source.shard.opened() as parquet:
        batches = parquet.iter_batches(rows, source.groups, source.stored_names)
        return [
            scratch.keep(f"{name}-{number}", source.convert(table, parquet, number * rows))
            for number, table in enumerate(_in_tables_of(rows, batches))
        ]


def _in_tables_of(rows: int, batches: Iterable[Any]) -> Iterator[Any]:
    """Join batches, of which some are short, into tables of `rows` rows and a last one."""
    held = None
    for batch in batches:
        held = required("pyarrow").Table.from_batches([*(held.to_batches() if held else ()), batch])
        if len(held) >= rows:
            yield held[:rows]
            held = held[rows:] if len(held) > rows else None
    if held:
        yield held


def _piece(pieces: Sequence[ScratchChunk], number: int) -> Chunk:
    return pieces[number].read(range(pieces[number].part.sizes[0]))
