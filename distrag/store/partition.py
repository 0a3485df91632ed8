"""Write one partition as a group of Zarr arrays, and read all or some of its rows back.

The argument `chunk` is a partition in memory. A *Zarr chunk* is a piece of a stored array.
"""

from __future__ import annotations

import enum
import functools
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, KaldiCodec, LossyCodec, Schema
from distrag.arrays.core.attrs.col_attrs import ColAttrs
from distrag.arrays.core.chunk import assemble, assemble_as
from distrag.device import Array, Device, phase, to_device, to_host, wait_for_kernels
from distrag.kernels import kaldi
from distrag.kernels.gather import Runs
from distrag.store import json_files
from distrag.store.codecs import ZSTD, Codec
from distrag.store.folders.base import Folder
from distrag.store.manifest import Part
from distrag.store.stored_array import StoredArray, read_array, read_runs, write_array
from distrag.store.versions import reading_version


def write_partition(folder: Folder, group: str, chunk: Chunk, codec: Codec) -> Part:
    """Encode a chunk on its device, write it to the new group `group`, and describe the result."""
    if not isinstance(codec, LossyCodec):
        return write_codes(folder, group, chunk, codec)
    codes, clamped = codec._encode_checked(chunk)
    return replace(write_codes(folder, group, codes, codec), clamped=clamped)


def write_codes(folder: Folder, group: str, codes: Chunk, codec: Codec) -> Part:
    """Like `write_partition`, for rows that are already encoded if the codec is lossy."""

    @phase("write")
    def write(name: str, array: Array) -> StoredArray:
        return write_array(folder, f"{group}/{name}", array, zstd=codec == ZSTD)

    json_files.write(folder, group, json_files.group())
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
        _write_attrs(folder, f"{group}/row_attr", codes.row_attrs),
        codec,
        code_splits,
        indices=write("indices", indices[0]) if indices else None,
        columns=codes.schema.columns,
    )


def write_col_attrs(folder: Folder, group: str, attrs: ColAttrs) -> dict[str, StoredArray]:
    """Write a matrix's column attributes to the new group `group`. With none, write nothing."""
    if attrs:
        json_files.write(folder, group, json_files.group())
    return _write_attrs(folder, f"{group}/col_attr", attrs)


def col_attrs_in(folder: Folder, arrays: Mapping[str, StoredArray], version: int = 0) -> ColAttrs:
    """Return stored column attributes, each of which is read only when it is looked up.

    If that read fails and `version` has expired, it raises `ExpiredVersionError`.
    """
    return ColAttrs(
        {name: functools.partial(_read_attr, folder, a, version) for name, a in arrays.items()}
    )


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
    decoded if the part has a lossy codec. Raises `CorruptStoreError` if a file is damaged.
    """
    json_files.require(folder, posixpath.dirname(part.values.path), json_files.group())
    rows = range(part.sizes[0]) if rows is None else rows
    is_one_run = isinstance(rows, range) and rows.step == 1
    # The wanted positions on the current axis: first rows, then their items, down to the values.
    items: Any = rows if is_one_run else Runs.single(np.asarray(rows, np.int64))

    def read(stored: StoredArray, device: Device = "cpu") -> Array:
        if is_one_run:
            return read_array(folder, stored, items.start, items.stop, device)
        return read_runs(folder, stored, items, device)

    names = part.row_attrs if row_attrs is None else row_attrs
    attrs, layers, lists = {name: read(part.row_attrs[name]) for name in names}, [], items
    if depth >= Depth.SHAPE:
        for stored, size in zip(part.row_splits, part.sizes[1:], strict=True):
            lists = items
            splits, items = _read_lists(folder, stored, size, lists)
            layers.append(splits)
    if depth < Depth.VALUES:
        count = len(items) if is_one_run else items.size
        return assemble(np.empty((count, 0), bool), layers, attrs)
    if part.code_splits is not None:  # the innermost lists hold bytes, not frames
        layers[-1], items = _read_lists(folder, part.code_splits, part.values.shape[0], lists)
    values, layers = read(part.values, device), [to_device(splits, device) for splits in layers]
    if part.indices is None or part.columns is None:
        return assemble(values, layers, attrs)
    indices = read(part.indices, device)
    # Kernels do not check bounds. As unsigned numbers, negative indices fail this test too.
    if len(indices) and int(indices.view(f"u{indices.itemsize}").max()) >= part.columns:
        raise folder.damaged(part.indices.shard_key, "has a column beyond the last")
    schema = Schema(values.dtype, ragged_axes=1, dense_shape=(), columns=part.columns)
    return assemble_as(schema, [values, indices], layers, attrs)


def read_row_splits(folder: Folder, part: Part, rows: range) -> NDArray[np.int64]:
    """Return the outermost row splits of consecutive rows, shifted to start at 0."""
    return _read_lists(folder, part.row_splits[0], part.sizes[1], rows)[0]


def _read_attr(folder: Folder, stored: StoredArray, version: int) -> Array:
    with reading_version(folder, version):
        return read_array(folder, stored, 0, stored.shape[0])


def _write_attrs(
    folder: Folder, prefix: str, attrs: Mapping[str, NDArray[Any]]
) -> dict[str, StoredArray]:
    # The arrays are numbered, because users' attribute names may not be safe as file names.
    return {
        name: write_array(folder, f"{prefix}_{number}", attrs[name])
        for number, name in enumerate(sorted(attrs))
    }


def _read_lists(
    folder: Folder, stored: StoredArray, size: int, lists: range | Runs
) -> tuple[NDArray[np.int64], range | Runs]:
    """Read some lists from a stored array of row splits, whose lists have `size` items in all.

    Returns the splits of those lists alone, starting at 0, and the positions of their items on the
    next axis. Kernels do not check bounds, so splits out of range raise `CorruptStoreError` here.
    """
    if isinstance(lists, range):
        splits = read_array(folder, stored, lists.start, lists.stop + 1)
        numbers, starts, stops = np.arange(lists.start, lists.stop), splits[:-1], splits[1:]
    else:
        numbers = lists.positions()
        bounds = read_runs(folder, stored, Runs.of(numbers, np.full(len(numbers), 2)))
        starts, stops = bounds[::2], bounds[1::2]
    if (
        np.any((starts < 0) | (stops < starts) | (stops > size))
        or np.any(starts[numbers == 0] != 0)
        or np.any(stops[numbers == stored.shape[0] - 2] != size)
    ):
        raise folder.damaged(stored.shard_key, f"does not rise from 0 to {size}")
    if isinstance(lists, range):
        return splits - splits[0], range(splits[0], splits[-1])
    runs = Runs.of(starts, stops - starts)
    return runs.splits, runs
