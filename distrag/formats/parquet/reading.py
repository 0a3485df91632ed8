"""Read Parquet files as a lazy collection."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Unpack, overload

from distrag.arrays import Schema
from distrag.formats.arrow.choice import ColumnNames, Request, warn_of_unread_lists
from distrag.formats.arrow.conversion import ReadOptions
from distrag.formats.arrow.schema import FrameShape, common_schema, names_to_keep
from distrag.formats.files import Locations
from distrag.formats.parquet.dataset import Shard, shards_at
from distrag.formats.parquet.footer import Footer
from distrag.formats.parquet.plan import plan_of_files
from distrag.graph import RaggedCollection, TableCollection
from distrag.graph.collections.protocol import collection_of
from distrag.graph.runtime import config


class _Options(ReadOptions, total=False):
    npartitions: int | None
    partition_size: int | str | None
    storage_options: Mapping[str, Any] | None


@overload  # With Any, callers need not rule out the rarer dense rows.
def read_parquet(
    path: Locations, column: str, **options: Unpack[_Options]
) -> RaggedCollection | Any: ...
@overload
def read_parquet(
    path: Locations, column: ColumnNames, **options: Unpack[_Options]
) -> TableCollection: ...
@overload
def read_parquet(path: Locations, column: None = None, **options: Unpack[_Options]) -> Any: ...
def read_parquet(
    path: Locations,
    column: str | ColumnNames | None = None,
    *,
    frame_shape: FrameShape = None,
    row_attrs: Iterable[str] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read Parquet files as a lazy collection, converted as by `from_arrow`.

    One column gives a `RaggedCollection`, or a `DenseCollection` if it has no ragged axis. Several
    give a `TableCollection`. This call reads the files' footers, and a job the columns it uses.

    Parameters
    ----------
    path
        The path or fsspec URL of a file, a folder of files or a glob; or a list of these. The files
        of a folder or a glob are sorted by name, with numbers compared by value.
    column
        A name gives that column's array, and a list of names a table. A struct's field is named
        with a dot, as in ``"audio.array"``. The default is a table of all columns of lists, or the
        array ``"values"`` if there is such a column. What distrag wrote as a table is one again.
    frame_shape
        The sizes of the innermost lists, which then become the dense axes. With ``(13,)``, lists of
        lists give the shape (rows, ragged, 13). A list of another size raises ValueError. A table
        takes a dict by column.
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
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    if not paths:
        raise FileNotFoundError(f"Expected one or more Parquet files at {path!r}, found none.")
    data_sets = [shards_at(given, storage_options or {}) for given in paths]
    shards = [shard for shards in data_sets for shard in shards]
    request = Request.of(column, names_to_keep(row_attrs, "row_attrs"), _schemas(shards))
    footers = _footers(shards, request)
    chosen = {footer.shard.path: footer.chosen for footer in footers}
    schema = common_schema(chosen, request, frame_shape)
    _warn_of_columns_left_out(footers, request, schema, is_named=column is not None)
    # Record the files of each folder, so that write_parquet refuses to overwrite one of them with
    # the rows of all.
    origins = [shard.origin for shards in data_sets if shards[1:] for shard in shards]
    plan = plan_of_files(footers, schema, config.partition_bytes(partition_size), origins)
    whole = collection_of(plan)
    return whole if npartitions is None else whole.repartition(npartitions=npartitions)


def _schemas(shards: Sequence[Shard]) -> Iterator[Any]:
    """Yield the Arrow schemas of the files that have rows, or the first file's if none has any."""
    has_rows, first = False, None
    for shard in shards:
        with shard.open() as parquet:
            schema, rows = shard.schema(parquet), parquet.metadata.num_rows
        first = schema if first is None else first
        if rows:
            has_rows = True
            yield schema
    if not has_rows:
        yield first


def _footers(shards: Sequence[Shard], request: Request) -> list[Footer]:
    """Return the footers of the files that have rows, or the first file's if none has any."""
    footers = [Footer.read(shard, request, even_if_empty=False) for shard in shards]
    if not any(footers):
        footers = [Footer.read(shards[0], request, even_if_empty=True)]
    return [footer for footer in footers if footer]


def _warn_of_columns_left_out(
    footers: Sequence[Footer], request: Request, schema: Schema, *, is_named: bool
) -> None:
    """Warn of what the defaults leave out. `is_named` says whether the user chose the values."""
    if not is_named:
        warn_of_unread_lists(request, (footer.chosen for footer in footers))
    scalars = {name for footer in footers for name in footer.chosen.scalars}
    if request.row_attrs is None and (left_out := sorted(scalars - dict(schema.row_attrs).keys())):
        warnings.warn(
            f"The columns {left_out} are left out: an attribute holds numbers, booleans, text or "
            "times, of a compatible type in every file. Pass row_attrs to choose.",
            stacklevel=3,
        )
