"""Writing one partition, and reading some of its rows."""

from __future__ import annotations

import enum
import posixpath
from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, assemble
from distrag.device import to_host
from distrag.kernels.gather import Runs
from distrag.store import documents
from distrag.store.folder import Folder
from distrag.store.manifest import Part
from distrag.store.shards import StoredArray, read_array, read_runs, write_array


def write_partition(folder: Folder, group: str, chunk: Chunk) -> Part:
    """Write a chunk to a new group."""
    folder.write(f"{group}/{documents.METADATA}", [documents.canonical(documents.group())])
    return Part(
        chunk.ragged_shape.sizes,
        write_array(folder, f"{group}/values", to_host(chunk.values)),
        tuple(
            write_array(folder, f"{group}/row_splits_{axis}", to_host(layer))
            for axis, layer in enumerate(chunk.ragged_shape.layers, 1)
        ),
        # Attributes are numbered, since their names are the user's text and no safe file names.
        {
            name: write_array(folder, f"{group}/row_attr_{number}", attr)
            for number, (name, attr) in enumerate(sorted(chunk.row_attrs.items()))
        },
    )


def read_row_splits(
    folder: Folder, part: Part, axis: int, start: int, stop: int
) -> NDArray[np.int64]:
    """Read the splits of a range of lists. Kernels trust splits, so they are checked here."""
    stored, size = part.row_splits[axis - 1], part.sizes[axis]
    splits = read_array(folder, stored, start, stop + 1)
    bounded = np.concatenate([[0], splits, [size]])
    if (
        np.any(bounded[1:] < bounded[:-1])
        or (start == 0 and splits[0] != 0)
        or (stop == part.sizes[axis - 1] and splits[-1] != size)
    ):
        raise folder.damaged(stored.shard_key, f"does not rise from 0 to {size}")
    return splits


class Depth(enum.IntEnum):
    """How much of each row is read. Values that are not read have no channels, and cost nothing."""

    ATTRS = 0
    SHAPE = 1
    VALUES = 2


def read_partition(
    folder: Folder,
    part: Part,
    rows: range | NDArray[np.int64],
    depth: Depth,
    row_attrs: Iterable[str],
) -> Chunk:
    """Read some rows to the host, and only the chunks that hold them."""
    documents.require(folder, posixpath.dirname(part.values.path), documents.group())
    is_one_run = isinstance(rows, range) and rows.step == 1
    items: Any = rows if is_one_run else Runs.single(np.asarray(rows, np.int64))

    def read(stored: StoredArray) -> NDArray[Any]:
        if is_one_run:
            return read_array(folder, stored, items.start, items.stop)
        return read_runs(folder, stored, items)

    attrs, layers = {name: read(part.row_attrs[name]) for name in row_attrs}, []
    for axis in range(1, len(part.sizes) if depth > Depth.ATTRS else 0):
        if is_one_run:
            splits = read_row_splits(folder, part, axis, items.start, items.stop)
            items = range(splits[0], splits[-1])
            layers.append(splits - items.start)
        else:
            items = _read_lists(folder, part, axis, items.positions())
            layers.append(items.splits)
    if depth < Depth.VALUES:
        return assemble(
            np.empty((len(items) if is_one_run else items.size, 0), bool), layers, attrs
        )
    return assemble(read(part.values), layers, attrs)


def _read_lists(folder: Folder, part: Part, axis: int, lists: NDArray[np.int64]) -> Runs:
    stored, size = part.row_splits[axis - 1], part.sizes[axis]
    bounds = read_runs(folder, stored, Runs.of(lists, np.full(len(lists), 2)))
    starts, stops = bounds[::2], bounds[1::2]
    if np.any((starts < 0) | (stops < starts) | (stops > size)):
        raise folder.damaged(stored.shard_key, f"does not rise from 0 to {size}")
    return Runs.of(starts, stops - starts)
