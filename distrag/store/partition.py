"""Writing one partition, and reading some of its rows."""

from __future__ import annotations

import enum
import functools
import posixpath
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, KaldiCodec, LossyCodec, assemble
from distrag.arrays.core.col_attrs import ColAttrs
from distrag.arrays.core.csr_chunk import SparseChunk, assemble_sparse
from distrag.device import Array, Device, phase, to_device, to_host, wait_for_kernels
from distrag.kernels import kaldi
from distrag.kernels.csr import Matrix
from distrag.kernels.gather import Runs
from distrag.store import json_files
from distrag.store.codecs import ZSTD, Codec
from distrag.store.folders.base import Folder
from distrag.store.manifest import Part
from distrag.store.stored_array import StoredArray, read_array, read_runs, write_array
from distrag.store.versions import reading_version


def write_partition(folder: Folder, group: str, chunk: Chunk, codec: Codec) -> Part:
    """Encode a chunk where it is, and write it to a new group."""
    if not isinstance(codec, LossyCodec):
        return write_codes(folder, group, chunk, codec)
    codes, clamped = codec._encode_checked(chunk)
    return replace(write_codes(folder, group, codes, codec), clamped=clamped)


def write_codes(folder: Folder, group: str, codes: Chunk, codec: Codec) -> Part:
    """Write rows that any lossy codec has encoded already."""

    @phase("write")
    def write(name: str, array: Array) -> StoredArray:
        return write_array(folder, f"{group}/{name}", array, zstd=codec == ZSTD)

    folder.write(f"{group}/{json_files.METADATA}", json_files.canonical(json_files.group()))
    layers, sizes, code_splits = codes.ragged_shape.layers, codes.ragged_shape.sizes, None
    if isinstance(codec, KaldiCodec):
        layout, _ = kaldi.read_layout(codes.values, layers[-1])
        if not np.isfinite(to_host(layout.headers).view(np.float32)[:, :2]).all():
            raise ValueError("Expected compressed matrices of finite values, got NaN or infinity.")
        layers, sizes = (*layers[:-1], layout.splits), (*sizes[:-1], layout.frames)
        code_splits = write("code_splits", to_host(layout.code_splits))
    wait_for_kernels(codes.values)
    return Part(
        sizes,
        write("values", codes.values),
        tuple(write(f"row_splits_{axis}", to_host(layer)) for axis, layer in enumerate(layers, 1)),
        _write_attrs(folder, f"{group}/row_attr", codes.row_attrs),
        codec,
        code_splits,
        indices=write("indices", codes._indices) if isinstance(codes, SparseChunk) else None,
        columns=codes.schema.columns,
    )


def write_col_attrs(folder: Folder, group: str, attrs: ColAttrs) -> dict[str, StoredArray]:
    """Write the attributes, if there are any, to a new group."""
    if attrs:
        folder.write(f"{group}/{json_files.METADATA}", json_files.canonical(json_files.group()))
    return _write_attrs(folder, f"{group}/col_attr", attrs)


def col_attrs_in(folder: Folder, arrays: Mapping[str, StoredArray], version: int = 0) -> ColAttrs:
    """Return attributes, of any version, that are read when they are looked up."""
    return ColAttrs(
        {name: functools.partial(_read_attr, folder, a, version) for name, a in arrays.items()}
    )


class Depth(enum.IntEnum):
    """How much of each row is read. Values that are not read have no channels, and cost nothing."""

    ATTRS = 0
    SHAPE = 1
    VALUES = 2


@phase("read")
def read_partition(
    folder: Folder,
    part: Part,
    rows: range | NDArray[np.int64],
    depth: Depth,
    row_attrs: Iterable[str],
    device: Device = "cpu",
) -> Chunk:
    """Read only the chunks that hold some rows. Values go to `device`, and stay in their codes."""
    json_files.require(folder, posixpath.dirname(part.values.path), json_files.group())
    is_one_run = isinstance(rows, range) and rows.step == 1
    items: Any = rows if is_one_run else Runs.single(np.asarray(rows, np.int64))

    def read(stored: StoredArray, device: Device = "cpu") -> Array:
        if is_one_run:
            return read_array(folder, stored, items.start, items.stop, device)
        return read_runs(folder, stored, items, device)

    attrs, layers, lists = {name: read(part.row_attrs[name]) for name in row_attrs}, [], items
    for stored, size in zip(part.row_splits * (depth > Depth.ATTRS), part.sizes[1:], strict=False):
        lists = items
        splits, items = _read_lists(folder, stored, size, lists)
        layers.append(splits)
    if depth < Depth.VALUES:
        count = len(items) if is_one_run else items.size
        return assemble(np.empty((count, 0), bool), layers, attrs)
    if part.code_splits is not None:
        layers[-1], items = _read_lists(folder, part.code_splits, part.values.shape[0], lists)
    values, layers = read(part.values, device), [to_device(splits, device) for splits in layers]
    if part.indices is None or part.columns is None:
        return assemble(values, layers, attrs)
    indices = read(part.indices, device)  # kernels trust these too
    if len(indices) and int(indices.view(f"u{indices.itemsize}").max()) >= part.columns:
        raise folder.damaged(part.indices.shard_key, f"has a column beyond the {part.columns}")
    return assemble_sparse(Matrix(values, indices, layers[0], part.columns), attrs)  # type: ignore[no-any-return]


def read_row_splits(folder: Folder, part: Part, rows: range) -> NDArray[np.int64]:
    """Read the outermost splits of some consecutive rows."""
    return _read_lists(folder, part.row_splits[0], part.sizes[1], rows)[0]


def _read_attr(folder: Folder, stored: StoredArray, version: int) -> Array:
    with reading_version(folder, version):
        return read_array(folder, stored, 0, stored.shape[0])


def _write_attrs(
    folder: Folder, prefix: str, attrs: Mapping[str, NDArray[Any]]
) -> dict[str, StoredArray]:
    # They are numbered, since their names are the user's text and no safe file names.
    return {
        name: write_array(folder, f"{prefix}_{number}", attrs[name])
        for number, name in enumerate(sorted(attrs))
    }


def _read_lists(
    folder: Folder, stored: StoredArray, size: int, lists: range | Runs
) -> tuple[NDArray[np.int64], range | Runs]:
    """Return some lists' splits and their items. Kernels trust splits, so they are checked here."""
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
