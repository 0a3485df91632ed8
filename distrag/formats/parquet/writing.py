"""Write rows to a Parquet file."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from typing import Any

import fsspec

from distrag.arrays import CSR, Dense, Ragged, empty_chunk
from distrag.device import is_array
from distrag.formats.arrow.conversion import to_arrow
from distrag.formats.arrow.schema import Column, columns_by_name, columns_of
from distrag.formats.atomic_output import writing_at_url
from distrag.formats.extras import required
from distrag.formats.files import Location
from distrag.formats.parquet.dataset import Shard
from distrag.formats.writer_input import parts_of, would_lose
from distrag.graph import Collection, CSRCollection
from distrag.graph.runtime import config

_ENDINGS = (b"PAR1", b"PARE")  # of a plain and of an encrypted file
# Metadata in which a library describes the old columns, or itself.
_LIBRARY_KEYS = re.compile(
    rb"pandas|huggingface|ak:parameters|awkward_array_metadata|writer\.model\.name"
    rb"|(ARROW:|PARQUET:|org\.apache\.spark\.|parquet\.avro\.).*"
)


def write_parquet(
    rows: Any,
    path: Location,
    column: str = "values",
    *,
    storage_options: Mapping[str, Any] | None = None,
    **options: Any,
) -> None:
    """Write ragged or dense rows, lazy or not, to one file, as `to_arrow` converts them.

    The partitions pass through this process in turn, each as a row group or more.

    Parameters
    ----------
    rows
        A `Ragged`, an array, or a collection of either.
    path
        A path or an fsspec URL. A file there is replaced once the new one is whole. That is an
        error if the old file has a column or metadata that the new one lacks, or if it is one of
        several files in a folder or a glob that `rows` are read from.
    column
        The name of the column of values. Each attribute has a column under its own name.
    storage_options
        Passed to fsspec.
    **options
        Passed to pyarrow's ``ParquetWriter``.
    """
    if isinstance(rows, CSR | CSRCollection):
        raise TypeError("Expected ragged or dense rows for Parquet, got a sparse matrix.")
    rows = Dense(rows) if is_array(rows) else rows
    if not isinstance(rows, Ragged | Dense | Collection):
        raise TypeError(
            f"Expected a Ragged, an array or a collection, got {type(rows).__name__}. For lists, "
            "see Ragged.from_nested."
        )
    schema = to_arrow(
        empty_chunk(rows._schema) if isinstance(rows, Collection) else rows, column
    ).schema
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
    """Refuse to replace a Parquet file that holds more than the new one, of `schema`, will."""
    system, located = fsspec.url_to_fs(os.fspath(path), **storage_options)
    system.invalidate_cache()
    if not system.isfile(located):
        return
    old = Shard.at(system, located)
    if isinstance(rows, Collection) and old.origin in rows._plan.provenance.origins:
        raise FileExistsError(
            f"{path} is one of several files that these rows are read from, so replacing it would "
            "lose its rows or repeat those of the others. Write to a path outside their folder."
        )
    if not _is_parquet(old):
        return
    try:
        with old.opened() as parquet:
            columns = columns_of(old.schema(parquet))
            metadata = [parquet.metadata.metadata, *(own.metadata for own in parquet.schema_arrow)]
    except (OSError, ValueError) as error:
        raise would_lose(path, [f"something unreadable ({error})"]) from error
    keys = dict.fromkeys(k for own in metadata for k in own or () if not _LIBRARY_KEYS.fullmatch(k))
    lost = _lost(columns, columns_by_name(columns_of(schema)))
    lost += [f"the metadata {key.decode(errors='replace')!r}" for key in keys]
    if lost:
        raise would_lose(path, lost)


def _is_parquet(shard: Shard) -> bool:
    with shard.system.open(shard.path) as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 4, 0))
        return file.read() in _ENDINGS


def _lost(old: list[Column], new: Mapping[str, Column]) -> list[str]:
    """Describe what the `old` columns hold and the `new` ones do not."""
    values, readable, lost = next(iter(new.values())), columns_by_name(old), []
    # A file's only column of lists is its values, which may get another name.
    lists = [column for column in old if column.axes]
    is_renamed = len(lists) == 1 and lists[0].holds_numbers and values.name not in readable
    renamed = lists[0] if is_renamed else None
    for column in old:
        successor = values if column is renamed else new.get(column.name)
        is_plain = column.name in readable and len(column.path) == 1 and column.dtype is not None
        is_same_kind = successor is values or not column.axes
        if not (successor and is_plain and is_same_kind):
            lost.append(f"the column {column.name!r}")
        elif column.zone:
            lost.append(f"the time zone of {column.name!r}")
    return lost
