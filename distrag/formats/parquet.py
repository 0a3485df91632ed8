"""Parquet files with a column of lists. A partition is a run of one file's row groups."""

from __future__ import annotations

import contextlib
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import fsspec
import numpy as np

from distrag.arrays import Chunk, Dense, Schema, empty_chunk
from distrag.device import is_array
from distrag.formats.arrow import attr_names, chunk_of, to_arrow
from distrag.formats.files import Location, naming, required, writing_at_url
from distrag.formats.parts import parts_of
from distrag.graph import Collection, settings
from distrag.graph.calls import Fusion
from distrag.graph.collection import collection_of
from distrag.graph.plan import Opaque, Sizes
from distrag.graph.regroup import choose_divisions


@dataclass(frozen=True)
class _File:
    """A file as it was when it was opened."""

    system: Any
    path: str
    state: str

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield its ``ParquetFile``. An error in the block names the file."""
        if self.system.ukey(self.path) != self.state:
            raise OSError(f"{self.path} has changed since it was opened. Open it again.")
        with naming(self.path), self.system.open(self.path) as file:
            yield required("pyarrow.parquet").ParquetFile(file, page_checksum_verification=True)


def read_parquet(
    path: Location | Sequence[Location],
    column: str,
    *,
    row_attrs: Iterable[str] | None = None,
    partition_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read a column as `from_arrow` converts it, lazily. This call reads only the files' footers.

    Parameters
    ----------
    path
        A path or an fsspec URL: of a file, of a folder with ``*.parquet`` in it, or a glob; or a
        list of them. A folder's or a glob's files come in the order of their names.
    column
        The one that holds the values.
    row_attrs
        The columns to keep beside them. The default is all of numbers, booleans, text or times.
    partition_size
        Row groups are joined up to this size. One that is larger is not cut.
    storage_options
        Passed to fsspec.
    """
    paths = [path] if isinstance(path, str | os.PathLike) else list(path)
    files = [file for given in paths for file in _files_at(given, storage_options or {})]
    if not files:
        raise FileNotFoundError(f"Expected one or more Parquet files at {path!r}, found none.")
    with files[0].opened() as first:
        names = attr_names(first.schema_arrow, column, row_attrs)
        schema = chunk_of(first.schema_arrow.empty_table(), column, names).schema
    recipes, rows, items = [], [], []
    for file in files:
        with file.opened() as parquet:
            attr_names(parquet.schema_arrow, column, names)
            own = chunk_of(parquet.schema_arrow.empty_table(), column, names).schema
            schema.require(own, here=files[0].path, there="this file")
            offsets = _running_sizes(parquet, column)
        groups = np.arange(len(offsets))
        size = offsets[:, 1] * schema.dtype.itemsize + 8 * offsets[:, 0]
        cuts = choose_divisions(groups, size, partition_size=partition_size).tolist()
        recipes += [(_read, file, range(*run), column, schema) for run in itertools.pairwise(cuts)]
        rows += np.diff(offsets[cuts, 0]).tolist()
        items += (
            np.diff(offsets[cuts, 1]) * schema.dtype.itemsize // max(schema.item_bytes, 1)
        ).tolist()
    identity = (
        [(str(file.system.protocol), file.path, file.state) for file in files],
        column,
        schema,
        rows,
    )
    sizes = Sizes(np.array(rows), np.array(items)).of_the_same_rows(schema)
    return collection_of(
        Opaque("read-parquet", identity, schema, sizes, recipes, Fusion.UNLESS_SHARED)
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

    The partitions pass through this process in turn, each as a row group or more. A file at `path`
    is replaced once the new one is whole. `options` go to pyarrow's ``ParquetWriter``.
    """
    rows = Dense(rows) if is_array(rows) else rows
    schema = to_arrow(
        empty_chunk(rows._schema) if isinstance(rows, Collection) else rows, column
    ).schema
    writer_for = required("pyarrow.parquet").ParquetWriter
    with (
        writing_at_url(path, storage_options or {}) as file,
        writer_for(file, schema, **{"write_page_checksum": True, **options}) as writer,
    ):
        for table in (to_arrow(part, column) for part in parts_of(rows)):
            groups = table.nbytes // settings.partition_bytes() + 1
            writer.write_table(table, row_group_size=-(-len(table) // groups))


def _files_at(path: Location, storage_options: Mapping[str, Any]) -> list[_File]:
    system, located = fsspec.url_to_fs(os.fspath(path), **storage_options)
    if system.isdir(located):
        names = [name for name in system.find(located) if name.endswith(".parquet")]
    else:
        names = [located] if system.exists(located) else system.glob(located)
    if not names:
        raise FileNotFoundError(f"Expected one or more Parquet files at {located}, found none.")
    return [_File(system, name, system.ukey(name)) for name in sorted(names)]


def _running_sizes(parquet: Any, column: str) -> Any:
    """Return the rows, and about the values, before each row group and after the last."""
    metadata, paths = parquet.metadata, parquet.reader.column_paths
    leaf = next(at for at, path in enumerate(paths) if path[0] == column)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    sizes = [(group.num_rows, group.column(leaf).num_values) for group in groups]
    return np.cumsum([(0, 0), *sizes], axis=0)


def _read(file: _File, groups: range, column: str, schema: Schema) -> Chunk:
    names = list(dict(schema.row_attrs))
    with file.opened() as parquet:
        return chunk_of(parquet.read_row_groups(groups, [column, *names]), column, names)
