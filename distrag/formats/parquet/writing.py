"""Write rows to a Parquet file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec
from numpy.typing import NDArray

from distrag.arrays import CSR, Dense, Ragged, Table, empty_rows
from distrag.device import is_array
from distrag.formats.arrow.columns import Column, columns_by_name, columns_of
from distrag.formats.arrow.conversion import to_arrow
from distrag.formats.atomic_output import writing_at_url
from distrag.formats.extras import required
from distrag.formats.files import Location
from distrag.formats.parquet.dataset import Shard
from distrag.formats.writer_input import parts_of, would_lose
from distrag.graph import DenseCollection, RaggedCollection, TableCollection
from distrag.graph.collections.rows import LazyRows
from distrag.graph.runtime import config

_MAGIC_BYTES = (b"PAR1", b"PARE")  # the last bytes of a plain and of an encrypted file
# Metadata keys that libraries write, which are not the user's and need not be preserved.
# What distrag keeps under its own keys is compared entry by entry.
_LIBRARY_KEYS = re.compile(
    rb"pandas|huggingface|ak:parameters|awkward_array_metadata|writer\.model\.name"
    rb"|(ARROW:|PARQUET:|distrag\.|org\.apache\.spark\.|parquet\.avro\.).*"
)


def write_parquet(
    rows: Ragged
    | Table
    | Dense
    | NDArray[Any]
    | RaggedCollection
    | DenseCollection
    | TableCollection,
    path: Location,
    column: str | None = None,
    *,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Write ragged or dense rows, or a table, to one Parquet file, converted as by `to_arrow`.

    The partitions are computed in order and written by this process, each as one or more row
    groups.

    Parameters
    ----------
    rows
        A `Ragged`, a `Table`, an array, or a collection of one of these.
    path
        A path or an fsspec URL. An existing file is replaced once the new one is complete.
        FileExistsError is raised if the old file has a column or metadata that the new one would
        lack, or if it is one of several files in a folder or a glob that `rows` are read from.
    column
        The name for an array's values, by default ``"values"``. A table's columns and the row
        attributes have their own names.
    storage_options
        Passed to fsspec.
    **options
        Passed to pyarrow's ``ParquetWriter``.
    """
    rows = Dense(rows) if is_array(rows) else rows
    if not isinstance(rows, Ragged | Table | Dense | CSR | LazyRows):
        raise TypeError(
            f"Expected a Ragged, a Table, an array or a collection, got {type(rows).__name__}. "
            "For lists, see Ragged.from_nested."
        )
    sample: Any = empty_rows(rows._schema) if isinstance(rows, LazyRows) else rows
    schema = to_arrow(sample, column).schema
    _require_nothing_to_lose(rows, schema, path, storage_options or {})
    writer_for = required("pyarrow.parquet").ParquetWriter
    with (
        writing_at_url(path, storage_options or {}) as file,
        writer_for(file, schema, **{"write_page_checksum": True, **options}) as writer,
    ):
        for part in parts_of(rows):
            table = to_arrow(part, column).select(schema.names)  # attributes come in any order
            groups = table.nbytes // config.partition_bytes() + 1
            writer.write_table(table, row_group_size=-(-len(table) // groups))


def _require_nothing_to_lose(
    rows: Any, schema: Any, path: Location, storage_options: Mapping[str, Any]
) -> None:
    """Raise FileExistsError if replacing the file at `path` by one of `schema` would lose data."""
    system, located = fsspec.url_to_fs(os.fspath(path), **storage_options)
    system.invalidate_cache()
    if not system.isfile(located):
        return
    old = Shard.at(system, located)
    if isinstance(rows, LazyRows) and old.origin in rows._plan.provenance.origins:
        raise FileExistsError(
            f"{path} is one of several files that these rows are read from, so replacing it would "
            "lose its rows or repeat those of the others. Write to a path outside their folder."
        )
    if not _is_parquet(old):
        return
    try:
        with old.open() as parquet:
            columns = columns_of(old.schema(parquet))
            lost = _lost_columns(columns, columns_by_name(columns_of(schema)))
            metadata = [parquet.metadata.metadata, *(f.metadata for f in parquet.schema_arrow)]
    except (OSError, ValueError) as error:
        raise would_lose(path, [f"something unreadable ({error})"]) from error
    keys = dict.fromkeys(key for mapping in metadata for key in mapping or ())
    users_keys = (key.decode(errors="replace") for key in keys if not _LIBRARY_KEYS.fullmatch(key))
    lost += [f"the metadata {key!r}" for key in users_keys]
    if lost:
        raise would_lose(path, lost)


def _is_parquet(shard: Shard) -> bool:
    with shard.system.open(shard.path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 4, 0))
        return file.read() in _MAGIC_BYTES


def _lost_columns(old: list[Column], new: Mapping[str, Column]) -> list[str]:
    """List what the `old` columns hold and the `new` ones, which begin with values, do not."""
    first, readable, lost = next(iter(new.values())), columns_by_name(old), []
    # If the old file has a single column of lists, an array replaces it under any name.
    lists = [column for column in old if column.axes]
    is_renamed = len(lists) == 1 and lists[0].holds_numbers and first.name not in readable
    renamed = lists[0] if is_renamed and not first.is_table_column else None
    for column in old:
        successor = first if column is renamed else new.get(column.name)
        is_plain = column.name in readable and len(column.path) == 1 and column.dtype is not None
        has_values = successor is not None and (successor is first or successor.is_table_column)
        if not (successor and is_plain and (has_values or not column.axes)):
            lost.append(f"the column {column.name!r}")
        elif column.zone:
            lost.append(f"the time zone of {column.name!r}")
        else:
            keys = sorted(column.metadata.entries.keys() - successor.metadata.entries.keys())
            lost += [f"the metadata {key!r} of {column.name!r}" for key in keys]
    return lost
