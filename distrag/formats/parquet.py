"""Parquet files with a column of lists. A partition is a run of one file's row groups."""

from __future__ import annotations

import contextlib
import itertools
import os
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import unquote

import fsspec
import numpy as np

from distrag.arrays import CSR, Chunk, Dense, Ragged, Schema, empty_chunk
from distrag.device import is_array, phase
from distrag.formats.arrow import attr_names, chunk_of, names_to_keep, to_arrow
from distrag.formats.extras import required
from distrag.formats.files import Location, naming_file
from distrag.formats.output import writing_at_url
from distrag.formats.parts import parts_of
from distrag.graph import Collection, CSRCollection, settings
from distrag.graph.calls import Call, Fusion
from distrag.graph.collection import collection_of
from distrag.graph.plan import Opaque, Sizes
from distrag.graph.regroup import choose_divisions
from distrag.graph.scratch import Kept, Scratch
from distrag.graph.tokens import token_of

_STATE = ("size", "mtime", "ETag", "etag", "generation", "last_modified")
_BUFFER_BYTES = 1 << 20


@dataclass(frozen=True)
class _File:
    """A file as it was when it was opened."""

    system: Any
    path: str
    state: str
    labels: tuple[tuple[str, str], ...]
    """What its folders' names, as in ``speaker=a/``, say of all its rows."""

    @contextlib.contextmanager
    def opened(self) -> Iterator[Any]:
        """Yield its ``ParquetFile``. An error in the block names the file."""
        if _state_of(self.system, self.path) != self.state:
            raise OSError(f"{self.path} has changed since it was opened. Open it again.")
        options = {"buffer_size": _BUFFER_BYTES, "pre_buffer": False}  # and not a whole column's
        with naming_file(self.path), self.system.open(self.path) as file:
            yield required("pyarrow.parquet").ParquetFile(
                file, page_checksum_verification=True, **options
            )

    def labelled(self, table: Any) -> Any:
        """Add a column for each label that has none."""
        for name, text in self.labels:
            if name not in table.schema.names:
                table = table.append_column(name, required("pyarrow").repeat(text, len(table)))
        return table


def read_parquet(
    path: Location | Sequence[Location],
    column: str = "values",
    *,
    row_attrs: Iterable[str] | None = None,
    npartitions: int | None = None,
    partition_size: int | str | None = None,
    storage_options: Mapping[str, Any] | None = None,
) -> Any:
    """Read a column as `from_arrow` converts it, lazily. This call reads only the files' footers.

    Parameters
    ----------
    path
        A path or an fsspec URL: of a file, of a folder of them, or a glob; or a
        list of them. A folder's or a glob's files come in the order of their names.
    column
        The one that holds the values.
    row_attrs
        The columns to keep beside them. The default is all of numbers, booleans, text or times.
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
    files = [file for given in paths for file in _files_at(given, storage_options or {})]
    if not files:
        raise FileNotFoundError(f"Expected one or more Parquet files at {path!r}, found none.")
    with files[0].opened() as first:
        nothing = files[0].labelled(first.schema_arrow.empty_table())
        names = attr_names(nothing.schema, column, row_attrs)
        schema = chunk_of(nothing, column, names).schema
    seen = set[str]()
    most, scratch = settings.partition_bytes(partition_size), Scratch.lasting()
    recipes, sizes = list[tuple[Any, ...]](), list[tuple[int, int]]()
    for file in files:
        with file.opened() as parquet:
            nothing = file.labelled(parquet.schema_arrow.empty_table())
            own = chunk_of(nothing, column, attr_names(nothing.schema, column, names)).schema
            schema.require(own, here=files[0].path, there="this file")
            offsets = _running_sizes(parquet, column)
        seen |= {own.name for own in nothing.schema if not hasattr(own.type, "value_field")}
        for recipe, rows, values in _partitions(file, offsets, column, schema, most, scratch):
            recipes.append(recipe)
            sizes.append((rows, values * schema.dtype.itemsize // max(schema.item_bytes, 1)))
    if row_attrs is None and (lost := sorted(seen - {column, *names})):
        warnings.warn(
            f"The columns {lost} are left out: an attribute holds numbers, booleans, text or "
            "times, and is in the first file. Pass row_attrs to choose.",
            stacklevel=2,
        )
    identity = (
        [(str(f.system.protocol), f.path, f.state) for f in files],
        column,
        schema,
        repr(sizes),
    )
    known = Sizes(*np.array(sizes, np.int64).T).of_the_same_rows(schema)
    whole = collection_of(
        Opaque("read-parquet", identity, schema, known, recipes, Fusion.UNLESS_SHARED)
    )
    return whole if npartitions is None else whole.repartition(npartitions=npartitions)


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
        A path or an fsspec URL. A file there is replaced once the new one is whole.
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
    below: dict[str, list[str]] = {}
    if system.isdir(located):
        below = {name: name[len(located) :].strip("/").split("/") for name in system.find(located)}
        names = [
            name
            for name, parts in below.items()
            if not any(part.startswith(("_", ".")) for part in parts)
        ]
    else:
        names = [located] if system.exists(located) else system.glob(located)
    if not names:
        raise FileNotFoundError(f"Expected one or more Parquet files at {located}, found none.")
    return [
        _File(system, name, _state_of(system, name), _labels_in(below.get(name, [])[:-1]))
        for name in sorted(names)
    ]


def _labels_in(folders: Sequence[str]) -> tuple[tuple[str, str], ...]:
    pairs = (
        folder.replace("=__HIVE_DEFAULT_PARTITION__", "=").partition("=") for folder in folders
    )
    return tuple((unquote(name), unquote(text)) for name, mark, text in pairs if mark)


def _state_of(system: Any, path: str) -> str:
    system.invalidate_cache()  # a listing tells other things than a file's own headers do
    info = system.info(path)
    return repr([info.get(key) for key in _STATE])


def _running_sizes(parquet: Any, column: str) -> Any:
    """Return the rows, and about the values, before each row group and after the last."""
    metadata, paths = parquet.metadata, parquet.reader.column_paths
    leaf = next(at for at, path in enumerate(paths) if path[0] == column)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    sizes = [(group.num_rows, group.column(leaf).num_values) for group in groups]
    return np.cumsum([(0, 0), *sizes], axis=0)


def _partitions(
    file: _File, offsets: Any, column: str, schema: Schema, most_bytes: int, scratch: Scratch
) -> Iterator[tuple[tuple[Any, ...], int, int]]:
    """Yield the recipe, the rows and about the values of each of a file's partitions."""
    before = offsets[:, 1] * schema.dtype.itemsize + 8 * offsets[:, 0]
    cuts = choose_divisions(np.arange(len(offsets)), before, partition_size=most_bytes).tolist()
    for start, stop in itertools.pairwise(cuts):
        source, name = (file, range(start, stop), column, schema), token_of(file.path, start)
        rows, values = (offsets[stop] - offsets[start]).tolist()
        if (count := min(int(before[stop] - before[start]) // most_bytes, rows)) < 2:
            yield (_read, *source), rows, values
            continue
        step, key = -(-rows // (count + 1)), ("read-parquet-cut", scratch.name, name)
        pieces = Call(key, _cut, (scratch, name, step, *source), Fusion.BARRIER)
        for number, first in enumerate(range(0, rows, step)):
            own = min(step, rows - first)
            yield (_piece, pieces, number), own, values * own // rows


@phase("read")
def _read(file: _File, groups: range, column: str, schema: Schema) -> Chunk:
    names = list(dict(schema.row_attrs))
    with file.opened() as parquet:
        table = parquet.read_row_groups(groups, [column, *names])
        return chunk_of(file.labelled(table), column, names)


@phase("read")
def _cut(
    scratch: Scratch, name: str, rows: int, file: _File, groups: range, column: str, schema: Schema
) -> list[Kept]:
    """Stream row groups to scratch, so many rows at a time."""
    names, pieces, pa = list(dict(schema.row_attrs)), list[Kept](), required("pyarrow")

    def keep(table: Any) -> None:
        chunk = chunk_of(file.labelled(table), column, names)
        pieces.append(scratch.keep(f"{name}-{len(pieces)}", chunk))

    with file.opened() as parquet:
        held = None
        for batch in parquet.iter_batches(rows, groups, [column, *names]):  # some may be short
            held = pa.Table.from_batches([*(held.to_batches() if held else ()), batch])
            if len(held) >= rows:
                keep(held[:rows])
                held = held[rows:] if len(held) > rows else None
        if held:
            keep(held)
    return pieces


def _piece(pieces: Sequence[Kept], number: int) -> Chunk:
    return pieces[number].read(range(pieces[number].part.sizes[0]))
