"""Write one partition as a group of Zarr arrays, and read all or some of its rows back.

The argument `chunk` is a partition in memory. A *Zarr chunk* is a piece of a stored array.
"""

from __future__ import annotations

import enum
import functools
import posixpath
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, KaldiCodec, LossyCodec, Schema, assemble_table, join
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.chunk import assemble, assemble_as
from distrag.device import Array, Device, phase, to_device, to_host, wait_for_kernels
from distrag.kernels import kaldi
from distrag.kernels.gather import Runs
from distrag.store import json_files
from distrag.store.codecs import ZSTD, Codec
from distrag.store.folders.base import Folder
from distrag.store.manifest import StoredColAttrs
from distrag.store.part import Part
from distrag.store.stored_array import StoredArray, read_array, read_runs, write_array
from distrag.store.versions import reading_version


class Codes(NamedTuple):
    """A column's rows in the form in which they are stored."""

    chunk: Chunk
    codec: Codec
    clamped: int = 0

    @classmethod
    def of(cls, chunk: Chunk, codec: Codec) -> Codes:
        """Encode a chunk on its device."""
        if not isinstance(codec, LossyCodec):
            return cls(chunk, codec)
        codes, clamped = codec._encode_checked(chunk)
        return cls(codes, codec, clamped)


def write_part(
    folder: Folder,
    group: str,
    columns: Mapping[str, Codes | Part],
    attrs: Mapping[str, NDArray[Any] | StoredArray],
) -> Part:
    """Write a partition's arrays to the new group `group`, and describe the result.

    Columns and attributes that are given as references are stored already, and are not written.
    """
    new_attrs = {name: attr for name, attr in attrs.items() if not isinstance(attr, StoredArray)}
    if new_attrs or any(isinstance(column, Codes) for column in columns.values()):
        json_files.write(folder, group, json_files.group())
    parts = {}
    # The arrays are numbered, because users' names may not be safe as file names.
    for number, (name, column) in enumerate(columns.items()):
        prefix = f"{group}/column_{number}_" if name else f"{group}/"
        parts[name] = column if isinstance(column, Part) else _write_column(folder, prefix, column)
    stored = {name: attr for name, attr in attrs.items() if isinstance(attr, StoredArray)}
    stored |= _write_attrs(folder, f"{group}/row_attr", new_attrs)
    rows = {part.sizes[0] for part in parts.values()} | {a.shape[0] for a in stored.values()}
    if len(rows) > 1:
        raise ValueError(f"Expected columns and attributes of one length, got {sorted(rows)}.")
    if "" in parts:
        return replace(parts[""], row_attrs=stored)
    fields = {name: replace(part, row_attrs={}) for name, part in parts.items()}
    return Part(tuple(rows), None, (), stored, fields=fields)


def _write_column(folder: Folder, prefix: str, column: Codes) -> Part:
    codes, codec, clamped = column

    @phase("write")
    def write(name: str, array: Array) -> StoredArray:
        return write_array(folder, prefix + name, array, zstd=codec == ZSTD)

    layers, sizes, code_splits = codes.ragged_shape.layers, codes.ragged_shape.sizes, None
    if isinstance(codec, KaldiCodec):
        # The last layer of `codes` counts bytes. Store it apart from the splits that count frames.
        layout, _ = kaldi.read_layout(codes.values, layers[-1])
        if not np.isfinite(to_host(layout.headers).view(np.float32)[:, :2]).all():
            raise ValueError("Expected compressed matrices of finite values, got NaN or infinity.")
        layers, sizes = (*layers[:-1], layout.splits), (*sizes[:-1], layout.frames)
        code_splits = write("code_splits", to_host(layout.code_splits))
    values, *indices = codes._item_arrays
    wait_for_kernels(values)
    return Part(
        sizes,
        write("values", values),
        tuple(write(f"row_splits_{axis}", to_host(layer)) for axis, layer in enumerate(layers, 1)),
        {},
        codec,
        code_splits,
        clamped,
        write("indices", indices[0]) if indices else None,
        codes.schema.columns,
    )


def joined_contents(
    folder: Folder, parts: Sequence[Part]
) -> tuple[dict[str, Codes], Mapping[str, NDArray[Any]]]:
    """Read parts with equal codecs, and return the columns and attributes of one with all rows."""
    columns = {}
    for name, first in parts[0].columns.items():
        pieces = [part.columns[name] for part in parts]
        codes = join([read_partition(folder, piece, row_attrs=()) for piece in pieces])
        columns[name] = Codes(codes, first.codec, sum(piece.clamped for piece in pieces))
    labels = join([read_partition(folder, part, depth=Depth.ATTRS) for part in parts])
    return columns, labels.row_attrs


def read_decoded(folder: Folder, part: Part, schema: Schema, rows: range | None = None) -> Any:
    """Read some rows of a part to the host, and decode them. A table's part gives a `Table`."""
    chunk = read_partition(folder, part, rows)
    if part.fields:
        fields = {
            name: read_decoded(folder, part.fields[name], s, rows) for name, s in schema.fields
        }
        return assemble_table(chunk.row_attrs, fields)
    is_lossy = isinstance(part.codec, LossyCodec)
    return part.codec._decode(chunk, schema.dense_shape) if is_lossy else chunk  # type: ignore[union-attr]


def write_col_attrs(folder: Folder, group: str, schema: Schema) -> StoredColAttrs:
    """Write the column attributes of any matrices to the new group `group`, if there are any."""
    given = {name: s.col_attrs for name, s in schema.by_column.items() if s.col_attrs}
    if given:
        json_files.write(folder, group, json_files.group())
    return {
        name: _write_attrs(folder, f"{group}/{f'column_{number}_' if name else ''}col_attr", attrs)
        for number, (name, attrs) in enumerate(given.items())
    }


def with_col_attrs(
    folder: Folder, schema: Schema, stored: StoredColAttrs, version: int = 0
) -> Schema:
    """Return a schema with stored column attributes, each of which is read when it is looked up.

    If that read fails and `version` has expired, it raises `ExpiredVersionError`.
    """

    def with_attrs(name: str, column: Schema) -> Schema:
        arrays = stored.get(name, {}).items()
        readers = {attr: functools.partial(read_attr, folder, a, version) for attr, a in arrays}
        return replace(column, col_attrs=ColAttrs(readers))

    return schema.map_columns(with_attrs)


class Depth(enum.IntEnum):
    """How much of each row to read: only its attributes, also its row splits, or also its values.

    A chunk whose values were not read has a placeholder of shape ``(items, 0)`` in their place,
    which takes no memory.
    """

    ATTRS = 0
    SHAPE = 1
    VALUES = 2


@phase("read")
def read_partition(
    folder: Folder,
    part: Part,
    rows: range | NDArray[np.int64] | None = None,
    depth: Depth = Depth.VALUES,
    row_attrs: Iterable[str] | None = None,
    device: Device = "cpu",
) -> Chunk:
    """Read some rows and row attributes of a part; by default, all of them.

    Only the Zarr chunks that hold those rows are read. The values are put on `device`, and are not
    decoded if the part has a lossy codec. A table's part gives its attributes alone. Raises
    `CorruptStoreError` if a file is damaged.
    """
    rows = range(part.sizes[0]) if rows is None else rows
    # At a URL, the time for a few rows is that of the requests.
    is_lean = folder.is_remote and len(rows) < part.sizes[0]
    if part.values and not is_lean:
        json_files.require(folder, posixpath.dirname(part.values.path), json_files.group())
    is_one_run = isinstance(rows, range) and rows.step == 1
    # The wanted positions on the current axis: first rows, then their items, down to the values.
    items: Any = rows if is_one_run else Runs.single(np.asarray(rows, np.int64))

    def read(stored: StoredArray, device: Device = "cpu") -> Array:
        if is_one_run:
            return read_array(folder, stored, items.start, items.stop, device, is_lean=is_lean)
        return read_runs(folder, stored, items, device, is_lean=is_lean)

    names = part.row_attrs if row_attrs is None else row_attrs
    attrs, layers, lists = {name: read(part.row_attrs[name]) for name in names}, [], items
    if depth >= Depth.SHAPE:
        for stored, size in zip(part.row_splits, part.sizes[1:], strict=True):
            lists = items
            splits, items = _read_lists(folder, stored, size, lists, is_lean)
            layers.append(splits)
    if depth < Depth.VALUES or part.values is None:
        count = len(items) if is_one_run else items.size
        return assemble(np.empty((count, 0), bool), layers, attrs)
    if part.code_splits is not None:  # the innermost lists hold bytes, not frames
        layers[-1], items = _read_lists(
            folder, part.code_splits, part.values.shape[0], lists, is_lean
        )
    values, layers = read(part.values, device), [to_device(splits, device) for splits in layers]
    if part.indices is None or part.width is None:
        return assemble(values, layers, attrs)
    indices = read(part.indices, device)
    # Kernels do not check bounds. As unsigned numbers, negative indices fail this test too.
    if len(indices) and int(indices.view(f"u{indices.itemsize}").max()) >= part.width:
        raise folder.damaged(part.indices.shard_key, "has a column beyond the last")
    schema = Schema(values.dtype, ragged_axes=1, dense_shape=(), columns=part.width)
    return assemble_as(schema, [values, indices], layers, attrs)


def read_row_splits(folder: Folder, part: Part, rows: range) -> NDArray[np.int64]:
    """Return the outermost row splits of consecutive rows, shifted to start at 0."""
    return _read_lists(folder, part.row_splits[0], part.sizes[1], rows)[0]


def read_attr(folder: Folder, stored: StoredArray, version: int) -> Array:
    """Read a whole attribute of a version."""
    with reading_version(folder, version):
        return read_array(folder, stored, 0, stored.shape[0])


def _write_attrs(
    folder: Folder, prefix: str, attrs: Mapping[str, NDArray[Any]]
) -> dict[str, StoredArray]:
    return {
        name: write_array(folder, f"{prefix}_{number}", attrs[name])
        for number, name in enumerate(sorted(attrs))
    }


def _read_lists(
    folder: Folder, stored: StoredArray, size: int, lists: range | Runs, is_lean: bool = False
) -> tuple[NDArray[np.int64], range | Runs]:
    """Read some lists from a stored array of row splits, whose lists have `size` items in all.

    Returns the splits of those lists alone, starting at 0, and the positions of their items on the
    next axis. Kernels do not check bounds, so splits out of range raise `CorruptStoreError` here.
    """
    last = stored.shape[0] - 1
    if isinstance(lists, range):
        splits = read_array(folder, stored, lists.start, lists.stop + 1, is_lean=is_lean)
        items = range(splits[0], splits[-1])
        is_bad: Any = len(lists) and (
            np.count_nonzero(splits[1:] < splits[:-1])
            or not 0 <= items.start <= items.stop <= size
            or (lists.start == 0 and items.start != 0)
            or (lists.stop == last and items.stop != size)
        )
    else:
        numbers = lists.positions()
        pairs = Runs.of(numbers, np.full(len(numbers), 2))
        bounds = read_runs(folder, stored, pairs, is_lean=is_lean)
        starts, stops = bounds[::2], bounds[1::2]
        is_bad = (
            np.any((starts < 0) | (stops < starts) | (stops > size))
            or np.any(starts[numbers == 0] != 0)
            or np.any(stops[numbers == last - 1] != size)
        )
    if is_bad:
        raise folder.damaged(stored.shard_key, f"does not rise from 0 to {size}")
    if isinstance(lists, range):
        return splits - items.start, items
    runs = Runs.of(starts, stops - starts)
    return runs.splits, runs
