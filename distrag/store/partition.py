"""Writing one partition, and reading a run of its rows."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from distrag.arrays import Chunk, assemble
from distrag.device import to_host
from distrag.store import documents
from distrag.store.folder import Folder
from distrag.store.manifest import Part
from distrag.store.shards import read_array, write_array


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


def read_partition(
    folder: Folder, part: Part, start: int, stop: int, *, values: bool, row_attrs: Iterable[str]
) -> Chunk:
    """Read a run of rows to the host. Without `values`, they get zero channels and cost nothing."""
    documents.require(folder, posixpath.dirname(part.values.path), documents.group())
    attrs = {name: read_array(folder, part.row_attrs[name], start, stop) for name in row_attrs}
    layers = []
    for axis in range(1, len(part.sizes)):
        splits = read_row_splits(folder, part, axis, start, stop)
        start, stop = int(splits[0]), int(splits[-1])
        layers.append(splits - start)
    if not values:
        return assemble(np.empty((stop - start, 0), bool), layers, attrs)
    return assemble(read_array(folder, part.values, start, stop), layers, attrs)
